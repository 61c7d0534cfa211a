/* A model file may hold any program that the builder takes, and few of those are like Cairn's own.
 * This invents some, with views that pass the audit, and runs them one by one and compiled. */
#include "cairn/cairn.h"
#include "ir/builder.h"
#include "model/audit.h"
#include "ops/kernel.h"
#include "ops/launch.h"

#include "input.h"

enum { KERNELS = 3, OUTPUTS = 2, INDEX = OUTPUTS + 3, OPERANDS, MOST_POINTS = 1 << 15 };

typedef struct invention {
    cairn_op op;
    cairn_operand operands[OPERANDS];
    cairn_level levels[OPERANDS];
} invention;

static cairn_stream *stream;
static cairn_generator *generator;
static long inputs, launched;

static cairn_dtype any_dtype(input *in) {
    return one_in(in, 2) ? (cairn_dtype)below(in, CAIRN_DTYPE_COUNT) : CAIRN_FLOAT32;
}

/* It has the kernel's size along `axes`, and any order of them in memory. */
static cairn_tensor view_along(input *in, const cairn_kernel_attributes *kernel, uint32_t axes) {
    cairn_tensor view = {.dtype = any_dtype(in), .rank = kernel->rank};
    const int turn = one_in(in, 3) ? below(in, CAIRN_MAX_RANK) : 0;
    int64_t stride = 1;
    for (int i = kernel->rank - 1; i >= 0; i--) {
        const int axis = (i + turn) % kernel->rank;
        view.shape[axis] = axes >> axis & 1 ? kernel->shape[axis] : 1;
        view.strides[axis] = stride;
        stride *= cairn_max(view.shape[axis], 1);
    }
    return view;
}

static void allocate(cairn_tensor *view) {
    const size_t size = (size_t)(cairn_view_count(view) * cairn_dtype_bytes(view->dtype));
    require(cairn_buffer_allocate(stream, size, &view->buffer) == CAIRN_OK &&
                cairn_fill(stream, view, cairn_integer_value(3)) == CAIRN_OK,
            "there is memory");
}

/* An input may be an output of the kernel before, so that the two can fuse. */
static void invent_operands(input *in, invention *self, const invention *before) {
    const cairn_kernel_attributes *kernel = &self->op.kernel;
    for (int i = 0; i < OPERANDS; i++) {
        cairn_operand *own = &self->operands[i];
        self->levels[i] = one_in(in, 3) ? CAIRN_PER_ROW : CAIRN_PER_POINT;
        const uint32_t axes = i >= OUTPUTS                       ? ~(uint32_t)below(in, 8)
                              : self->levels[i] == CAIRN_PER_ROW ? ~kernel->reduced
                                                                 : UINT32_MAX;
        own->tensor = view_along(in, kernel, axes);
        own->access = i < OUTPUTS ? CAIRN_WRITE : i < INDEX ? CAIRN_READ : CAIRN_UNTOUCHED;
        if (own->access == CAIRN_READ && before && !one_in(in, 2))
            own->tensor = before->operands[below(in, OUTPUTS)].tensor;
        else if (i < INDEX)
            allocate(&own->tensor);
        if (own->access == CAIRN_READ)
            self->levels[i] = cairn_level_of(kernel, &own->tensor);
    }
}

static cairn_ssa load(input *in, const invention *self, cairn_builder *builder) {
    const int number = OUTPUTS + below(in, INDEX - OUTPUTS);
    return cairn_build_load(builder, number, self->operands[number].tensor.dtype,
                            self->levels[number]);
}

static cairn_ssa apply(input *in, cairn_builder *builder, const cairn_ssa of[3]) {
    const cairn_primitive primitive = (cairn_primitive)below(in, CAIRN_ARITHMETIC_COUNT);
    cairn_type type = cairn_type_of(builder, of[0]);
    while (!cairn_primitive_result(primitive, type, &(cairn_type){0}))
        type = (cairn_type)((type + 1) % CAIRN_TYPE_COUNT);
    const cairn_ssa a = cairn_build_cast(builder, of[0], type);
    const cairn_ssa b = cairn_build_cast(builder, of[1], type);
    return cairn_build_apply(
        builder, primitive, a, b,
        cairn_build_cast(builder, of[2], primitive == CAIRN_P_SELECT ? CAIRN_I32 : type));
}

static cairn_ssa add_step(input *in, const invention *self, cairn_builder *builder,
                          const cairn_ssa of[3]) {
    static const cairn_failure failure = {CAIRN_BAD_VALUE, "a check fails"};
    static const int64_t constants[] = {0, 1, -1, 2, 64, INT32_MIN, INT64_MIN, INT64_MAX};
    const int64_t constant = PICK(in, constants);
    switch (below(in, 24)) {
    case 0:
    case 1:
    case 2:
        return load(in, self, builder);
    case 3:
        return cairn_build_integer(builder, constant, (cairn_type)below(in, CAIRN_TYPE_COUNT));
    case 4:
        return cairn_build_scalar(builder, 0, one_in(in, 2) ? CAIRN_F64 : CAIRN_I64);
    case 5:
        return cairn_build_index(builder, INDEX);
    case 6:
        return constant < 0 ? cairn_build_seeded(builder, INDEX, below(in, 255),
                                                 cairn_build_scalar(builder, 1, CAIRN_I64))
                            : cairn_build_random(builder, INDEX, below(in, 255));
    case 7:
        return cairn_build_convert(builder, of[0], any_dtype(in));
    case 8:
    case 9:
        return cairn_build_reduce(builder, (cairn_reducer)below(in, CAIRN_REDUCER_COUNT), of[0]);
    case 10:
        cairn_build_check(builder, cairn_build_cast(builder, of[0], CAIRN_I32), &failure);
        return of[0];
    default:
        return apply(in, builder, of);
    }
}

static cairn_status invent_program(input *in, invention *self) {
    cairn_builder builder = {0};
    cairn_ssa values[CAIRN_MAX_INSTRUCTIONS] = {load(in, self, &builder)};
    int count = 1;
    for (const int wanted = below(in, one_in(in, 8) ? 64 : 12); count <= wanted; count++) {
        const cairn_ssa of[] = {values[count - 1], values[below(in, count)],
                                values[below(in, count)]};
        values[count] = add_step(in, self, &builder, of);
    }
    for (int i = 0; i < OUTPUTS; i++) {
        cairn_ssa value = values[i == 0 ? count - 1 : below(in, count)];
        if (builder.instructions[value].level > self->levels[i])
            value = cairn_build_reduce(&builder, CAIRN_REDUCE_SUM, value);
        cairn_build_store(&builder, i, self->operands[i].tensor.dtype, self->levels[i], value);
    }
    return cairn_build_finish(&builder, (cairn_program **)&self->op.kernel.program);
}

static void invent(input *in, invention kernels[KERNELS]) {
    static const int64_t sizes[] = {3, 1, 2, 16, 17, 70, 300, 20000, 0};
    cairn_kernel_attributes kernel = {.rank = below(in, 4), .scalars = {{.integer = 5}}};
    for (int64_t axis = 0, points = 1; axis < kernel.rank; points *= kernel.shape[axis++])
        kernel.shape[axis] = cairn_min(PICK(in, sizes), MOST_POINTS / cairn_max(points, 1));
    for (invention *self = kernels; self < kernels + KERNELS; self++) {
        if (one_in(in, 2))
            kernel.reduced = (uint32_t)below(in, 1 << kernel.rank);
        self->op =
            (cairn_op){CAIRN_OP_KERNEL, OPERANDS, self->operands, "invented", .kernel = kernel};
        invent_operands(in, self, self > kernels ? self - 1 : NULL);
        cairn_op_choose_reduction_order(&self->op, one_in(in, 2));
        if (invent_program(in, self) != CAIRN_OK)
            self->op.kernel.program = NULL;
    }
}

static void launch(invention kernels[KERNELS]) {
    for (invention *self = kernels; self < kernels + KERNELS; self++) {
        if (!self->op.kernel.program || cairn_op_does_nothing(&self->op))
            continue;
        require(cairn_audit_op(&self->op) == CAIRN_OK, "the audit passes a sound kernel");
        launched += cairn_launch(stream, &self->op, generator) == CAIRN_OK;
    }
}

static bool reads_earlier_output(const invention *self, int number) {
    const cairn_buffer *buffer = self->operands[number].tensor.buffer;
    return buffer == self[-1].operands[0].tensor.buffer ||
           buffer == self[-1].operands[1].tensor.buffer;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static invention kernels[KERNELS];
    input in = {data, size};
    cairn_graph *graph = NULL;
    if (!stream) {
        setenv("CAIRN_CC", "none", 0);
        require(cairn_set_queue_mode(0) == CAIRN_OK && cairn_stream_create(&stream) == CAIRN_OK &&
                    cairn_generator_create(1, &generator) == CAIRN_OK,
                "the runtime starts");
    }
    invent(&in, kernels);
    launch(kernels);
    require(cairn_graph_create(&graph) == CAIRN_OK &&
                cairn_graph_begin_trace(graph, stream) == CAIRN_OK,
            "a trace begins");
    launch(kernels);
    require(cairn_graph_end_trace(graph, NULL, 0) == CAIRN_OK, "sound kernels compile");
    cairn_graph_call(graph, stream, NULL, 0);
    cairn_graph_destroy(graph);
    cairn_synchronize();
    require(++inputs != 400 || launched > 400, "kernels run");
    for (invention *self = kernels + KERNELS; self-- > kernels;) {
        free((void *)self->op.kernel.program);
        for (int i = 0; i < INDEX; i++)
            if (self == kernels || i < OUTPUTS || !reads_earlier_output(self, i))
                cairn_buffer_free(self->operands[i].tensor.buffer);
    }
    return 0;
}
