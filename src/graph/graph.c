#include "graph/graph.h"

#include "base/process.h"
#include "graph/bindings.h"
#include "graph/dump.h"
#include "graph/pool.h"
#include "graph/random_keys.h"
#include "graph/recorder.h"
#include "graph/sanitizing.h"
#include "graph/steps.h"
#include "ir/opcode.h"
#include "stream/startup.h"

struct cairn_graph {
    pthread_mutex_t lock;
    cairn_replayer replayer; /* with no capture once it is reset */
    cairn_graph_memory *memory;
    cairn_stream *capturing; /* NULL unless a capture or trace is open */
    bool is_traced;
    cairn_graph *next; /* among those whose end is put off */
};

/* Destroyed graphs that a later call must end, because their replays could not be waited for: a
 * host call's function cannot wait, and paused or held work may take for ever. */
static _Atomic(cairn_graph *) put_off;

static void put_off_end(cairn_graph *graph) {
    graph->next = atomic_load(&put_off);
    while (!atomic_compare_exchange_weak(&put_off, &graph->next, graph)) {
    }
}

static bool is_held(const cairn_graph *graph) {
    return atomic_load(&graph->replayer.held_replays) > 0;
}

static bool may_be_replaying(const cairn_graph *graph) {
    const cairn_capture *capture = graph->replayer.capture;
    return atomic_load(&graph->replayer.replays) > 0 || (capture && capture->steps.count > 0);
}

static void reset(cairn_graph *graph) {
    cairn_replayer_clear(&graph->replayer);
    if (graph->replayer.capture) {
        cairn_recording_abandon(graph->replayer.capture);
        cairn_steps_clear(graph->replayer.capture);
        cairn_capture_destroy(graph->replayer.capture);
    }
    if (graph->memory)
        cairn_graph_memory_leave(graph->memory);
    graph->replayer.capture = NULL;
    graph->memory = NULL;
    graph->capturing = NULL;
}

static void end_those_put_off(void) {
    cairn_graph *graph = atomic_load(&put_off) ? atomic_exchange(&put_off, NULL) : NULL;
    for (cairn_graph *next = NULL; graph; graph = next) {
        next = graph->next;
        if (is_held(graph) || (may_be_replaying(graph) && !cairn_timelines_try_wait())) {
            put_off_end(graph);
            continue;
        }
        reset(graph);
        pthread_mutex_destroy(&graph->lock);
        free(graph);
    }
}

static cairn_status enter(cairn_graph *graph) {
    CAIRN_REQUIRE(graph, "the graph is NULL");
    CAIRN_TRY(cairn_check_may_wait());
    end_those_put_off();
    pthread_mutex_lock(&graph->lock);
    return CAIRN_OK;
}

static cairn_status leave(cairn_graph *graph, cairn_status status) {
    pthread_mutex_unlock(&graph->lock);
    return status;
}

cairn_status cairn_graph_create(cairn_graph **out) {
    CAIRN_REQUIRE_POINTER(out);
    cairn_graph *graph = calloc(1, sizeof *graph);
    if (!graph)
        return CAIRN_NO_HEAP("a graph");
    pthread_mutex_init(&graph->lock, NULL);
    *out = graph;
    return CAIRN_OK;
}

void cairn_graph_destroy(cairn_graph *graph) {
    if (!graph || cairn_is_forked_child())
        return;
    put_off_end(graph);
    if (!cairn_in_host_function())
        end_those_put_off();
}

cairn_status cairn_graph_reset(cairn_graph *graph) {
    CAIRN_TRY(enter(graph));
    if (is_held(graph))
        return leave(
            graph,
            CAIRN_FAIL(
                CAIRN_BAD_STATE,
                "Cannot reset a graph whose replay waits for an ExternalEvent: record that first"));
    cairn_status status = may_be_replaying(graph) ? cairn_timelines_wait() : CAIRN_OK;
    if (status == CAIRN_OK)
        reset(graph);
    return leave(graph, status);
}

static cairn_status check_empty(const cairn_graph *graph) {
    if (graph->replayer.capture)
        return CAIRN_REFUSE(CAIRN_REASON_GRAPH_IS_CAPTURED,
                            "this graph already owns a captured graph; to capture another, reset "
                            "it or make a new one");
    return CAIRN_OK;
}

static cairn_status start_recording(cairn_graph *graph, cairn_stream *stream, uint64_t pool,
                                    cairn_capture_mode mode, bool is_traced) {
    CAIRN_TRY(cairn_graph_memory_join(pool, stream->device, &graph->memory));
    cairn_status status = cairn_recording_open(is_traced ? NULL : stream, graph->memory->blocks,
                                               mode, &graph->replayer.capture);
    graph->capturing = stream;
    graph->is_traced = is_traced;
    if (status != CAIRN_OK)
        reset(graph);
    return status;
}

static cairn_status begin(cairn_graph *graph, cairn_stream *stream, uint64_t pool,
                          cairn_capture_mode mode) {
    if (cairn_runtime_queue_mode() == 2)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "Do not support TASK_QUEUE_ENABLE = 2 during NPU graph "
                                           "capture, please export TASK_QUEUE_ENABLE=1/0.");
    CAIRN_TRY(check_empty(graph));
    if (cairn_stream_is_default(stream))
        return CAIRN_FAIL(CAIRN_BAD_STATE, "NPU graphs must be captured on a non-default stream. "
                                           "They may be replayed on any.");
    return start_recording(graph, stream, pool, mode, false);
}

cairn_status cairn_graph_begin(cairn_graph *graph, cairn_stream *stream, uint64_t pool,
                               cairn_capture_mode mode) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE((unsigned)mode <= CAIRN_CAPTURE_RELAXED, "%d is not a capture mode", (int)mode);
    CAIRN_TRY(enter(graph));
    return leave(graph, begin(graph, stream, pool, mode));
}

cairn_status cairn_graph_begin_trace(cairn_graph *graph, cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(enter(graph));
    cairn_status status = check_empty(graph);
    if (status == CAIRN_OK)
        status = start_recording(graph, stream, 0, CAIRN_CAPTURE_RELAXED, true);
    return leave(graph, status);
}

static cairn_status compile(cairn_graph *graph) {
    cairn_replayer *replayer = &graph->replayer;
    CAIRN_TRY(cairn_replayer_compile(replayer));
    replayer->arena = &graph->memory->arena;
    replayer->uses_workspace = graph->is_traced;
    size_t memory_size = graph->is_traced ? 0 : replayer->executable->memory_size;
    CAIRN_TRY(cairn_steps_compile(replayer->capture, replayer->arena, &memory_size));
    return cairn_graph_memory_settle(graph->memory, memory_size);
}

/* `stream` is NULL for a trace. */
static cairn_status end(cairn_graph *graph, const cairn_stream *stream,
                        cairn_buffer *const *parameters, int count) {
    if (!graph->capturing || graph->is_traced != !stream)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "Cannot end this graph: it has no %s open.",
                          stream ? "capture" : "trace");
    if (stream && graph->capturing != stream)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "Capture must end on the same stream it began on.");
    graph->capturing = NULL;
    cairn_status status = count == 0 || (count > 0 && parameters)
                              ? cairn_recording_close(graph->replayer.capture, parameters, count)
                              : CAIRN_FAIL(CAIRN_INVALID_ARGUMENT, "the parameters are missing");
    if (status == CAIRN_OK)
        status = compile(graph);
    if (status != CAIRN_OK)
        reset(graph);
    /* On a card too, a capture waits for the device. A trace is Cairn's own, and orders nothing. */
    if (cairn_is_sanitizing() && stream)
        cairn_order_host_after_device(stream->device);
    return status;
}

cairn_status cairn_graph_end(cairn_graph *graph, cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(enter(graph));
    return leave(graph, end(graph, stream, NULL, 0));
}

cairn_status cairn_graph_end_trace(cairn_graph *graph, cairn_buffer *const *parameters, int count) {
    CAIRN_TRY(enter(graph));
    return leave(graph, end(graph, NULL, parameters, count));
}

const cairn_capture *cairn_graph_trace(const cairn_graph *graph) {
    return graph && graph->is_traced && graph->replayer.executable ? graph->replayer.capture : NULL;
}

/* With the captures' lock. Its ops draw from a generator that each call then stands in for. */
static cairn_status capture_trace(cairn_trace *trace, cairn_capture **out) {
    CAIRN_TRY(cairn_capture_create(out));
    cairn_capture *capture = *out;
    capture->trace = *trace;
    *trace = (cairn_trace){0};
    for (int slot = 0; slot < capture->trace.slot_count; slot++) {
        CAIRN_TRY(cairn_list_add(&capture->buffers, NULL));
        capture->parameter_count += capture->trace.slots[slot].kind == CAIRN_SLOT_PARAMETER;
    }
    cairn_generator *generator = NULL;
    cairn_status status = cairn_generator_create(0, &generator);
    for (int i = 0; status == CAIRN_OK && i < capture->trace.op_count; i++) {
        cairn_traced_op *traced = &capture->trace.ops[i];
        const int draws = cairn_op_draw_count(&traced->op);
        status = draws > 0 ? cairn_record_draws(capture, generator, draws, traced) : CAIRN_OK;
    }
    cairn_generator_destroy(generator);
    return status;
}

static cairn_status adopt_trace(cairn_graph *graph, int device, cairn_trace *trace,
                                void (*release)(void *context), void *context) {
    graph->is_traced = true;
    CAIRN_TRY(cairn_graph_memory_join(0, device, &graph->memory));
    cairn_captures_lock();
    CAIRN_TRY(cairn_captures_unlock(capture_trace(trace, &graph->replayer.capture)));
    CAIRN_TRY(compile(graph));
    cairn_captures_lock();
    return cairn_captures_unlock(cairn_capture_keep(graph->replayer.capture, release, context));
}

cairn_status cairn_graph_from_trace(int device, cairn_trace *trace, void (*release)(void *context),
                                    void *context, cairn_graph **out) {
    cairn_graph *graph = NULL;
    CAIRN_TRY(cairn_graph_create(&graph));
    cairn_status status = adopt_trace(graph, device, trace, release, context);
    if (status == CAIRN_OK)
        *out = graph;
    else
        cairn_graph_destroy(graph);
    return status;
}

static cairn_status check_captured(const cairn_graph *graph, const char *call) {
    if (!graph->replayer.executable)
        return CAIRN_REFUSE(CAIRN_REASON_GRAPH_IS_EMPTY,
                            "%s was called without a preceding successful capture", call);
    return CAIRN_OK;
}

static cairn_status replay_in_steps(cairn_graph *graph, cairn_stream *stream) {
    CAIRN_TRY(cairn_steps_replay(&graph->replayer, stream));
    if (cairn_is_sanitizing())
        CAIRN_TRY(cairn_take_error(&stream->client.errors));
    if (cairn_runtime_queue_mode() != 0 || cairn_backlog_holds(&stream->backlog))
        return CAIRN_OK;
    CAIRN_TRY(cairn_queue_drain_locked(stream->queue));
    return cairn_take_error(&stream->client.errors);
}

static cairn_status replay(cairn_graph *graph, cairn_stream *stream, const cairn_binding *arguments,
                           int count) {
    CAIRN_TRY(cairn_refuse_under_capture(stream, "replay a graph"));
    CAIRN_TRY(check_captured(graph, "cairn_graph_replay"));
    CAIRN_TRY(cairn_check_bindings(graph->replayer.capture, graph->replayer.executable, arguments,
                                   count));
    for (int i = 0; i < count; i++)
        CAIRN_TRY(cairn_note_unrecorded_use(arguments[i].buffer));
    CAIRN_TRY(cairn_take_error(&stream->client.errors));
    if (graph->replayer.capture->steps.count > 0 ||
        (!graph->is_traced && cairn_backlog_holds(&stream->backlog)))
        return replay_in_steps(graph, stream);
    if (cairn_is_sanitizing())
        CAIRN_TRY(cairn_sanitize_replay(stream, graph->replayer.capture, arguments, NULL));
    CAIRN_TRY(cairn_stream_catch_up(stream));
    return cairn_queue_replay(&graph->replayer, stream, arguments, cairn_runtime_queue_mode());
}

cairn_status cairn_graph_call(cairn_graph *graph, cairn_stream *stream,
                              const cairn_binding *arguments, int count) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(enter(graph));
    return leave(graph, replay(graph, stream, arguments, count));
}

cairn_status cairn_graph_call_drawing(cairn_graph *graph, cairn_stream *stream,
                                      const cairn_binding *arguments, int count,
                                      cairn_generator *generator) {
    CAIRN_TRY(enter(graph));
    const cairn_list *sources = &graph->replayer.capture->key_sources;
    cairn_generator **used =
        sources->count > 0 ? &((cairn_key_source *)sources->items[0])->generator : &generator;
    cairn_generator *own = *used;
    *used = generator;
    cairn_status status = replay(graph, stream, arguments, count);
    *used = own;
    return leave(graph, status);
}

cairn_status cairn_graph_replay(cairn_graph *graph, cairn_stream *stream) {
    return cairn_graph_call(graph, stream, NULL, 0);
}

cairn_status cairn_graph_pool(cairn_graph *graph, uint64_t *pool) {
    CAIRN_REQUIRE_POINTER(pool);
    CAIRN_TRY(enter(graph));
    cairn_status status = check_captured(graph, __func__);
    if (status == CAIRN_OK)
        *pool = graph->memory->number;
    return leave(graph, status);
}

cairn_status cairn_graph_dump(cairn_graph *graph, cairn_dump_format format, const char *path) {
    CAIRN_TRY(enter(graph));
    cairn_status status = check_captured(graph, __func__);
    return leave(graph, status == CAIRN_OK ? cairn_dump(&graph->replayer, format, path) : status);
}
