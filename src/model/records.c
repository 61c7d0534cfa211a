#include "model/records.h"

#include <string.h>

#include "ir/opcode.h"

#define MOST CAIRN_MAX_ELEMENTS

_Static_assert(CAIRN_WINOGRAD == 2 && CAIRN_FILTER_CUBIC == 5, "model files hold these numbers");

void cairn_code_buffer(cairn_words *words, cairn_model_buffer *buffer) {
    cairn_code_text(words, &buffer->tensor);
    CAIRN_CODE(words, buffer->size, "a buffer's size", 0, CAIRN_MOST_BUFFER_BYTES);
    cairn_code_flag(words, &buffer->is_state);
    cairn_code_flag(words, &buffer->may_pack);
}

static void code_layout(cairn_words *words, cairn_tensor *view) {
    CAIRN_CODE(words, view->dtype, "a dtype", 0, CAIRN_DTYPE_COUNT - 1);
    cairn_code_shape(words, &view->rank, view->shape);
}

void cairn_code_port(cairn_words *words, cairn_named_tensor *port) {
    cairn_code_text(words, &port->name);
    code_layout(words, &port->tensor);
    if (words->status == CAIRN_OK)
        cairn_set_dense_strides(&port->tensor);
}

static void code_kernel(cairn_words *words, cairn_op_record *record, const cairn_list *programs) {
    cairn_kernel_attributes *kernel = &record->op.kernel;
    CAIRN_CODE(words, record->program, "a kernel's program", 0, programs->count - 1);
    if (words->status != CAIRN_OK)
        return;
    kernel->program = programs->items[record->program];
    cairn_code_shape(words, &kernel->rank, kernel->shape);
    CAIRN_CODE(words, kernel->reduced, "the reduced axes", 0, (1 << kernel->rank) - 1);
    CAIRN_CODE(words, kernel->order.lanes, "a reduction's lanes", 1, CAIRN_REDUCTION_LANES);
    CAIRN_CODE(words, kernel->order.chunk, "a reduction's chunk", 1, MOST);
    int count = kernel->program->scalar_count;
    CAIRN_CODE(words, count, "a kernel's count of scalars", count, count);
    for (int i = 0; i < count; i++)
        cairn_code_bits(words, &kernel->scalars[i], sizeof(cairn_word));
}

static void code_matmul(cairn_words *words, cairn_op *op) {
    cairn_code_bits(words, &op->matmul.alpha, sizeof(float));
    cairn_code_bits(words, &op->matmul.beta, sizeof(float));
    cairn_code_flag(words, &op->matmul.fixed_order);
    if (cairn_op_is(op, CAIRN_HAS_GROUPS))
        cairn_code_flag(words, &op->matmul.bounds_k);
}

static void code_window(cairn_words *words, cairn_window *window) {
    CAIRN_CODE(words, window->taps, "a window's taps", 0, MOST);
    CAIRN_CODE(words, window->stride, "a window's stride", 0, MOST);
    CAIRN_CODE(words, window->dilation, "a window's dilation", 0, MOST);
    CAIRN_CODE(words, window->padding, "a window's padding", -MOST, MOST);
}

static void code_convolution(cairn_words *words, cairn_op *op) {
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++)
        code_window(words, &op->convolution.windows[axis]);
    CAIRN_CODE(words, op->convolution.method, "a convolution's method", 0, CAIRN_WINOGRAD);
    cairn_code_flag(words, &op->convolution.taps_are_inner);
}

static void code_quantized(cairn_words *words, cairn_op *op) {
    cairn_weight_format *format = &op->quantized.format;
    CAIRN_CODE(words, format->bits, "a weight's bits", 0, 8);
    CAIRN_CODE(words, format->group, "a weight's group", 0, INT32_MAX);
    CAIRN_CODE(words, format->subgroup, "a weight's subgroup", 0, INT32_MAX);
    CAIRN_CODE(words, format->scale_dtype, "a scale's dtype", 0, CAIRN_DTYPE_COUNT - 1);
    cairn_code_flag(words, &format->has_offsets);
    cairn_code_flag(words, &format->is_rotated);
    CAIRN_CODE(words, op->quantized.rows, "a weight's rows", 0, MOST);
    CAIRN_CODE(words, op->quantized.columns, "a weight's columns", 0, MOST);
}

static void code_attention(cairn_words *words, cairn_op *op) {
    cairn_attention_attributes *attention = &op->attention;
    cairn_code_bits(words, &attention->scale, sizeof attention->scale);
    cairn_code_bits(words, &attention->dropout, sizeof attention->dropout);
    cairn_code_flag(words, &attention->causal);
    cairn_code_flag(words, &attention->fixed_order);
    cairn_code_bits(words, &attention->diagonal, sizeof attention->diagonal);
    for (int i = 0; i < CAIRN_LENGTH(attention->score_steps); i++)
        cairn_code_bits(words, &attention->score_steps[i], sizeof(uint64_t));
}

static void code_indexed(cairn_words *words, cairn_op *op) {
    cairn_indexed_attributes *indexed = &op->indexed;
    CAIRN_CODE(words, indexed->first_axis, "the first indexed axis", 0, CAIRN_MAX_RANK);
    cairn_code_flag(words, &indexed->wrap);
    cairn_code_flag(words, &indexed->accumulate);
    for (int axis = 0; axis < cairn_op_tensor(op, CAIRN_INDEXED_LIST)->rank; axis++)
        CAIRN_CODE(words, indexed->follows[axis], "a followed axis", -1, CAIRN_MAX_RANK - 1);
}

static void code_line(cairn_words *words, cairn_op *op) {
    CAIRN_CODE(words, op->line.reducer, "a reducer", 0, CAIRN_REDUCER_COUNT - 1);
    cairn_code_flag(words, &op->line.descending);
}

static void code_resample(cairn_words *words, cairn_op *op) {
    cairn_resample_attributes *resample = &op->resample;
    CAIRN_CODE(words, resample->filter, "a filter", 0, CAIRN_FILTER_CUBIC);
    cairn_code_flag(words, &resample->align_corners);
    cairn_code_flag(words, &resample->counts_padding);
    cairn_code_bits(words, &resample->divisor, sizeof resample->divisor);
    for (int i = 0; i < CAIRN_SPATIAL_AXES; i++) {
        cairn_resampled_axis *axis = &resample->axes[i];
        CAIRN_CODE(words, axis->inputs, "an axis's inputs", 0, MOST);
        CAIRN_CODE(words, axis->outputs, "an axis's outputs", 0, MOST);
        code_window(words, &axis->window);
        cairn_code_bits(words, &axis->step, sizeof axis->step);
    }
}

/* A kernel apart, a file can hold just these. */
static void (*const attribute_coders[CAIRN_OPCODE_COUNT])(cairn_words *words, cairn_op *op) = {
    [CAIRN_OP_MATMUL] = code_matmul,
    [CAIRN_OP_GROUP_MATMUL] = code_matmul,
    [CAIRN_OP_CONVOLUTION] = code_convolution,
    [CAIRN_OP_DEQUANTIZE] = code_quantized,
    [CAIRN_OP_QUANTIZE_ACTIVATIONS] = code_quantized,
    [CAIRN_OP_QUANTIZED_MATMUL] = code_quantized,
    [CAIRN_OP_QUANTIZED_GROUP_MATMUL] = code_quantized,
    [CAIRN_OP_ATTENTION] = code_attention,
    [CAIRN_OP_GATHER] = code_indexed,
    [CAIRN_OP_SCATTER] = code_indexed,
    [CAIRN_OP_SCAN] = code_line,
    [CAIRN_OP_SORT] = code_line,
    [CAIRN_OP_SEARCH] = code_line,
    [CAIRN_OP_RESAMPLE] = code_resample};

bool cairn_op_can_be_saved(const cairn_op *op) {
    if (op->opcode == CAIRN_OP_RESAMPLE && op->resample.is_backward)
        return false;
    return cairn_op_is(op, CAIRN_HAS_PROGRAM) || attribute_coders[op->opcode];
}

/* By name, so that the opcode table may change its order. */
static void code_opcode(cairn_words *words, cairn_op *op) {
    const char *name = cairn_info_of(op)->name;
    cairn_code_text(words, &name);
    for (int opcode = 0; opcode < CAIRN_OPCODE_COUNT; opcode++)
        if (strcmp(name, cairn_opcodes[opcode].name) == 0)
            op->opcode = (cairn_opcode)opcode;
    if (words->status == CAIRN_OK &&
        (strcmp(name, cairn_info_of(op)->name) != 0 || !cairn_op_can_be_saved(op)))
        words->status =
            CAIRN_FAIL(CAIRN_INVALID_ARGUMENT, "it cannot hold the opcode \"%s\"", name);
}

static void code_operand(cairn_words *words, cairn_operand *operand, int *slot, int slot_count) {
    cairn_tensor *view = &operand->tensor;
    CAIRN_CODE(words, operand->access, "an operand's access", CAIRN_UNTOUCHED, CAIRN_READ_WRITE);
    CAIRN_CODE(words, *slot, "an operand's slot", CAIRN_NO_SLOT,
               operand->access == CAIRN_UNTOUCHED ? CAIRN_NO_SLOT : slot_count - 1);
    code_layout(words, view);
    CAIRN_CODE(words, view->offset, "an offset", -MOST, MOST);
    for (int axis = 0; axis < view->rank; axis++)
        CAIRN_CODE(words, view->strides[axis], "a stride", -MOST, MOST);
}

void cairn_code_op(cairn_words *words, cairn_op_record *record, int slot_count,
                   const cairn_list *programs) {
    cairn_op *op = &record->op;
    op->operands = record->operands;
    code_opcode(words, op);
    cairn_code_text(words, &op->name);
    cairn_code_count(words, "an op's count of operands", &op->operand_count,
                     CAIRN_MAX_KERNEL_OPERANDS);
    for (int i = 0; i < op->operand_count; i++)
        code_operand(words, &record->operands[i], &record->slots[i], slot_count);
    if (words->status != CAIRN_OK)
        return;
    if (cairn_op_is(op, CAIRN_HAS_PROGRAM))
        code_kernel(words, record, programs);
    else
        attribute_coders[op->opcode](words, op);
}
