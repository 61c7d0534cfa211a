/* A sample's model file is edited, and given right checksums. It must be refused, or else run
 * without touching memory outside its buffers. Nothing may be left allocated. */
#include <string.h>
#include <unistd.h>

#include "../samples.h"
#include "model/loaded.h"
#include "ops/launch.h"

#include "damage.h"

enum {
    MEMORY_LIMIT = 64 << 20,
    MOST_POINTS = 1 << 17,
    MOST_PRODUCTS = 1 << 24,
    MOST_SLOTS = 256,
    MOST_PORTS = 8
};

static cairn_stream *stream;
static char folder[] = "/dev/shm/cairn-fuzz-XXXXXX";
static char path[sizeof folder + 8];
static model_parts sound[SAMPLE_COUNT];
static struct { long inputs, opened, ran; } tally;

static void finish(void) {
    unlink(path);
    rmdir(folder);
    fprintf(stderr, "%ld files, of which %ld opened and %ld ran\n", tally.inputs, tally.opened,
            tally.ran);
}

static void start(void) {
    samples all;
    setenv("CAIRN_CC", "none", 0);
    require(cairn_set_queue_mode(0) == CAIRN_OK && cairn_stream_create(&stream) == CAIRN_OK &&
                mkdtemp(folder) && atexit(finish) == 0 && begin_samples(&all, stream) == CAIRN_OK,
            "the runtime starts");
    cairn_memory_set_limit(CAIRN_ALL_DEVICES, MEMORY_LIMIT);
    snprintf(path, sizeof path, "%s/model", folder);
    for (sample which = 0; which < SAMPLE_COUNT; which++) {
        require(save_samples(&all, path, which, 1) == CAIRN_OK, "a sample can be saved");
        take_apart(path, &sound[which]);
    }
    end_samples(&all);
}

static double points_in(int rank, const int64_t *shape) {
    double points = 1;
    for (int axis = 0; axis < rank; axis++)
        points *= (double)cairn_max(shape[axis], 1);
    return points;
}

/* A sound file may ask for any amount of work, since a stride of 0 takes no memory. */
static bool is_light(const cairn_trace *trace) {
    for (int i = 0; i < trace->op_count; i++) {
        const cairn_op *op = &trace->ops[i].op;
        const bool is_kernel = op->opcode == CAIRN_OP_KERNEL;
        double most = is_kernel ? points_in(op->kernel.rank, op->kernel.shape) : 1;
        double first = 1;
        for (int k = op->operand_count - 1; k >= 0; k--) {
            const cairn_tensor *view = &cairn_operands_of(trace, i)[k].operand.tensor;
            first = points_in(view->rank, view->shape);
            most = first > most ? first : most;
        }
        if (most > MOST_POINTS || (!is_kernel && first * most > MOST_PRODUCTS))
            return false;
    }
    return trace->slot_count <= MOST_SLOTS;
}

static cairn_status allocate_ones(cairn_tensor *tensor) {
    CAIRN_TRY(cairn_tensor_allocate(stream, tensor->dtype, tensor->rank, tensor->shape, tensor));
    return cairn_fill(stream, tensor, cairn_integer_value(1));
}

static cairn_status call_twice(cairn_model *model, const cairn_entry_point *point) {
    const int inputs = point->entry.input_count;
    const int outputs = point->entry.output_count;
    cairn_named_tensor ports[MOST_PORTS] = {0};
    cairn_session *session = NULL;
    CAIRN_REQUIRE(inputs + outputs <= MOST_PORTS, "it has many tensors");
    cairn_status status = cairn_session_create(model, stream, &session);
    for (int i = 0; status == CAIRN_OK && i < inputs + outputs; i++) {
        ports[i] = point->ports[i];
        status = allocate_ones(&ports[i].tensor);
    }
    /* The second call may pack the weights. */
    for (int call = 0; status == CAIRN_OK && call < 2; call++)
        status = cairn_session_call(session, stream, &point->entry, ports, inputs, ports + inputs,
                                    outputs);
    for (int i = 0; i < MOST_PORTS; i++)
        cairn_buffer_free(ports[i].tensor.buffer);
    cairn_session_destroy(session);
    return status;
}

/* A graph's temporaries lie side by side. Here each has a buffer, round which a sanitizer sees any
 * stray access, and holds whatever `word` makes of it. */
static cairn_status launch_one_by_one(const cairn_trace *trace, int64_t word) {
    cairn_buffer *buffers[MOST_SLOTS] = {0};
    cairn_generator *generator = NULL;
    cairn_status status = cairn_generator_create(1, &generator);
    for (int slot = 0; status == CAIRN_OK && slot < trace->slot_count; slot++) {
        const size_t size = trace->slots[slot].size;
        status = cairn_buffer_allocate(stream, size, &buffers[slot]);
        const cairn_tensor words = {buffers[slot], 0, CAIRN_INT64, 1, {(int64_t)size / 8}, {1}};
        if (status == CAIRN_OK)
            status = cairn_fill(stream, &words, cairn_integer_value(word));
    }
    for (int i = 0; status == CAIRN_OK && i < trace->op_count; i++) {
        cairn_operand operands[CAIRN_MAX_KERNEL_OPERANDS];
        cairn_op op = trace->ops[i].op;
        op.operands = operands;
        for (int k = 0; k < op.operand_count; k++) {
            const cairn_traced_operand *own = &cairn_operands_of(trace, i)[k];
            operands[k] = own->operand;
            operands[k].tensor.buffer = own->slot == CAIRN_NO_SLOT ? NULL : buffers[own->slot];
        }
        require(cairn_launch(stream, &op, generator) != CAIRN_INVALID_ARGUMENT,
                "an op that was loaded can be launched");
    }
    for (int slot = 0; slot < trace->slot_count; slot++)
        cairn_buffer_free(buffers[slot]);
    cairn_generator_destroy(generator);
    return status;
}

static cairn_status run_entry(input *in, cairn_model *model, cairn_entry_point *point) {
    static const int64_t words[] = {0, 1, -1, 7, INT64_MIN, 0x7FFFFFFF7FFFFFFF, 0x3F8000003F800000};
    cairn_trace trace = {0};
    cairn_graph *graph = NULL;
    require(cairn_model_table_trace(&model->table, point, &trace) == CAIRN_OK,
            "a trace that was checked can be read");
    cairn_status status = cairn_model_graph(model, point, &graph);
    if (status == CAIRN_OK && is_light(&trace)) {
        tally.ran++;
        status =
            one_in(in, 2) ? launch_one_by_one(&trace, PICK(in, words)) : call_twice(model, point);
    }
    cairn_trace_clear(&trace);
    return status;
}

static void set_budget(const char *ram) {
    const cairn_setting settings[] = {{"ram", ram}, {"spill_dir", ram ? "/var/tmp" : NULL}};
    require(cairn_placement_configure(settings, CAIRN_LENGTH(settings), NULL, NULL) == CAIRN_OK,
            "the budget can be set");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static model_parts parts;
    input in = {data, size};
    if (!stream)
        start();
    parts = sound[below(&in, SAMPLE_COUNT)];
    const bool has_budget = one_in(&in, 32);
    const bool is_edited = write_damaged(&in, &parts, path);
    if (has_budget)
        set_budget("8M");
    cairn_model *model = NULL;
    cairn_status status = cairn_model_open(stream, path, &model);
    require(status == CAIRN_OK || status == CAIRN_INVALID_DATA || status == CAIRN_UNSUPPORTED,
            "a file is opened, or refused for what it holds");
    tally.inputs++;
    tally.opened += status == CAIRN_OK;
    for (int i = 0; model && i < model->table.entry_count; i++)
        status = run_entry(&in, model, &model->table.entries[i]);
    require(is_edited || status == CAIRN_OK, "a sound file runs");
    require(tally.inputs != 1000 || tally.ran > 30, "files get past the checks");
    cairn_model_close(model);
    cairn_synchronize();
    if (has_budget)
        set_budget(NULL);
    require(cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_ACTIVE_BYTES).current == 0,
            "nothing is left allocated");
    return 0;
}
