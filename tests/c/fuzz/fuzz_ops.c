/* A program of a few calls, with views and numbers that may be anything. It runs op by op, or is
 * compiled as a graph. A refused call must change nothing, and nothing may be left allocated. Each
 * op that a model file could hold must pass the loader's audit. */
#include <string.h>

#include "base/status.h"
#include "base/table.h"
#include "model/audit.h"
#include "model/records.h"

#include "calls.h"

enum { MOST_CALLS = 6, MEMORY_LIMIT = 64 << 20 };

static cairn_stream *stream;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
cairn_status __real_cairn_stream_submit(cairn_stream *on, cairn_op *op, cairn_generator *generator);

cairn_status __wrap_cairn_stream_submit(cairn_stream *on, cairn_op *op,
                                        cairn_generator *generator) {
    require(!cairn_op_can_be_saved(op) || cairn_audit_op(op) == CAIRN_OK,
            "the audit passes what the builders make");
    return __real_cairn_stream_submit(on, op, generator);
}
// NOLINTEND(bugprone-reserved-identifier)

static void start(void) {
    setenv("CAIRN_CC", "none", 1);
    require(cairn_set_queue_mode(0) == CAIRN_OK && cairn_stream_create(&stream) == CAIRN_OK,
            "the runtime starts");
    cairn_memory_set_limit(CAIRN_ALL_DEVICES, MEMORY_LIMIT);
}

/* Small numbers make good indices, and the rest is any bits at all. */
static void fill_buffers(source *from) {
    const int style = below(&from->in, 4);
    for (int i = 0; i < BUFFERS; i++) {
        require(cairn_buffer_allocate(stream, BUFFER_BYTES, &from->buffers[i]) == CAIRN_OK,
                "there is memory");
        uint64_t *words = cairn_buffer_address(from->buffers[i]);
        for (uint64_t k = 0; k < BUFFER_BYTES / sizeof *words; k++)
            words[k] = style == 0   ? k % 2
                       : style == 1 ? k / 2 % 4
                       : style == 2 ? UINT64_C(0x3F8000003F003F00) + k
                                    : cairn_hash_word((uint64_t)i, k);
    }
}

static void take_snapshot(const source *from, char snapshot[BUFFERS][BUFFER_BYTES]) {
    for (int i = 0; i < BUFFERS; i++)
        memcpy(snapshot[i], cairn_buffer_address(from->buffers[i]), BUFFER_BYTES);
}

static void make_calls(source *from, cairn_generator *generator) {
    static char before[BUFFERS][BUFFER_BYTES];
    for (int calls = 0; calls < MOST_CALLS && from->in.size > 0; calls++) {
        take_snapshot(from, before);
        cairn_status status = call_some_op(from, stream, generator);
        for (int i = 0;
             i < BUFFERS && (status == CAIRN_INVALID_ARGUMENT || status == CAIRN_UNSUPPORTED); i++)
            require(memcmp(before[i], cairn_buffer_address(from->buffers[i]), BUFFER_BYTES) == 0,
                    "a refused call changes nothing");
    }
}

static void compile_calls(source *from, cairn_generator *generator) {
    cairn_graph *graph = NULL;
    cairn_binding arguments[2];
    require(cairn_graph_create(&graph) == CAIRN_OK &&
                cairn_graph_begin_trace(graph, stream) == CAIRN_OK,
            "a trace begins");
    const int parameters = below(&from->in, 3);
    const int temporaries = below(&from->in, BUFFERS - 2);
    for (int i = 0; i < parameters; i++) {
        arguments[i].buffer = from->buffers[one_in(&from->in, 4) ? below(&from->in, 2) : i];
        arguments[i].shift = integer(from, 2);
    }
    for (int i = BUFFERS - temporaries; i < BUFFERS; i++) {
        cairn_buffer_free(from->buffers[i]);
        require(cairn_buffer_allocate(stream, BUFFER_BYTES, &from->buffers[i]) == CAIRN_OK,
                "there is memory");
    }
    for (int calls = 0; calls < MOST_CALLS && from->in.size > 0; calls++)
        call_some_op(from, stream, generator);
    for (int i = BUFFERS - temporaries; i < BUFFERS; i++) {
        cairn_buffer_free(from->buffers[i]);
        from->buffers[i] = NULL;
    }
    if (cairn_graph_end_trace(graph, from->buffers, parameters) == CAIRN_OK && !from->is_heavy)
        cairn_graph_call(graph, stream, arguments, parameters);
    cairn_graph_destroy(graph);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static source from;
    static uint64_t inputs;
    cairn_generator *generator = NULL;
    if (!stream)
        start();
    from = (source){.in = {data, size}};
    cairn_set_deterministic_level(below(&from.in, 4));
    require(cairn_generator_create(1, &generator) == CAIRN_OK, "there is a generator");
    fill_buffers(&from);
    (one_in(&from.in, 4) ? compile_calls : make_calls)(&from, generator);
    cairn_generator_destroy(generator);
    require(++inputs != 5000 || cairn_count(CAIRN_COUNT_LAUNCHES) > 500,
            "calls get past the checks");
    for (int i = 0; i < BUFFERS; i++)
        cairn_buffer_free(from.buffers[i]);
    require(cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_ACTIVE_BYTES).current == 0,
            "nothing is left allocated");
    return 0;
}
