/* Each op that the samples launch must pass a model file's audit, and must fail it once any one of
 * the things that only its builder guarantees is spoiled. */
#include "ir/opcode.h"
#include "model/audit.h"
#include "model/records.h"
#include "samples.h"
#include "support.h"

static int audited[CAIRN_OPCODE_COUNT];
static int convolutions[CAIRN_WINOGRAD + 1];

#define SPOIL(change, text)                                                                        \
    do {                                                                                           \
        cairn_operand operands[CAIRN_MAX_KERNEL_OPERANDS] = {0};                                   \
        cairn_op op = *sound;                                                                      \
        op.operands = memcpy(operands, op.operands, (size_t)op.operand_count * sizeof *operands);  \
        (void)(change);                                                                            \
        REFUSED(cairn_audit_op(&op), text);                                                        \
    } while (0)

static void spoil_operands(const cairn_op *sound) {
    SPOIL(op.operand_count = 0, "operands");
    for (int i = 0; i < sound->operand_count; i++) {
        if (sound->operands[i].access == CAIRN_READ)
            SPOIL(operands[i].access = CAIRN_WRITE, "");
        else if (sound->operands[i].access != CAIRN_UNTOUCHED)
            SPOIL(operands[i].access = CAIRN_READ, "");
        else
            SPOIL(operands[i].tensor.offset = INT64_MAX, "");
    }
}

static void spoil_kernel(const cairn_op *sound) {
    SPOIL(op.kernel.rank = CAIRN_MAX_RANK + 1, "rank");
    SPOIL(op.kernel.shape[0] = -1, "negative");
    SPOIL(op.kernel.reduced |= 1U << op.kernel.rank, "an axis that it lacks");
    SPOIL(op.kernel.order.chunk = 0, "reduction order");
    SPOIL(op.kernel.order.lanes = 2, "reduction order");
    if (sound->kernel.reduced == 0)
        SPOIL(op.kernel.order.lanes = CAIRN_REDUCTION_LANES, "reduction order");
    SPOIL(operands[op.operand_count++] = operands[0], "the program's use");
}

static void spoil_convolution(const cairn_op *sound) {
    convolutions[sound->convolution.method]++;
    SPOIL(op.convolution.windows[1].stride = 0, "window");
    SPOIL(op.convolution.windows[1].taps = INT32_MAX, "window");
    SPOIL(op.convolution.windows[2].dilation = INT64_MAX, "window");
    SPOIL(op.convolution.windows[2].padding = -1, "window");
    SPOIL(op.convolution.method = (cairn_convolution_method)3, "method");
    SPOIL(operands[CAIRN_MATMUL_B].tensor.rank = 0, "a matrix");
}

static void spoil_resample(const cairn_op *sound) {
    SPOIL(op.resample.is_backward = true, "cannot hold");
    SPOIL(op.resample.axes[2].out_start = 1, "a window or a step");
    SPOIL(op.resample.axes[2].step = NAN, "a window or a step");
    SPOIL(op.resample.axes[2].step = -1, "a window or a step");
    SPOIL(op.resample.axes[2].window.stride = -1, "a window or a step");
    SPOIL(op.resample.axes[2].inputs++, "shape");
    SPOIL(operands[CAIRN_RESAMPLE_SOURCE].tensor.shape[2] = 0, "pixels");
}

static void spoil_indexed(const cairn_op *sound) {
    SPOIL(op.indexed.first_axis = -1, "do not fit");
    SPOIL(op.indexed.first_axis = 2, "do not fit");
    SPOIL(op.indexed.follows[0] = CAIRN_MAX_RANK, "cannot follow");
    SPOIL(op.indexed.follows[0] = op.indexed.follows[1] = -1, "nothing walks");
    SPOIL(op.indexed.follows[0] = op.indexed.follows[1] = op.indexed.first_axis, "cannot follow");
}

static void spoil(const cairn_op *sound) {
    switch (sound->opcode) {
    case CAIRN_OP_KERNEL:
        spoil_kernel(sound);
        break;
    case CAIRN_OP_MATMUL:
    case CAIRN_OP_GROUP_MATMUL:
        SPOIL(op.matmul.path = 1, "the executor's");
        SPOIL(op.matmul.bounds_k ^= true, "");
        break;
    case CAIRN_OP_CONVOLUTION:
        spoil_convolution(sound);
        break;
    case CAIRN_OP_QUANTIZE_ACTIVATIONS:
        SPOIL(op.quantized.columns--, "does not fit");
        SPOIL(op.quantized.format.bits = 40, "bits");
        SPOIL(operands[CAIRN_PACK_OUT].tensor.strides[1] = -1, "row-major");
        break;
    case CAIRN_OP_QUANTIZED_MATMUL:
    case CAIRN_OP_QUANTIZED_GROUP_MATMUL:
        SPOIL(op.quantized.columns = INT64_MAX, "columns");
        SPOIL(operands[CAIRN_MATMUL_A].tensor.strides[1] = 0, "row-major");
        break;
    case CAIRN_OP_ATTENTION:
        SPOIL(op.attention.diagonal = INT64_MAX, "diagonal");
        SPOIL(op.attention.first_score = 1, "numbered");
        SPOIL(operands[CAIRN_ATTENTION_QUERY].tensor = operands[CAIRN_ATTENTION_OUT].tensor,
              "overlaps");
        break;
    case CAIRN_OP_GATHER:
    case CAIRN_OP_SCATTER:
        spoil_indexed(sound);
        break;
    case CAIRN_OP_SCAN:
        SPOIL(op.line.reducer = CAIRN_REDUCE_MAX, "sums or multiplies");
        break;
    case CAIRN_OP_SORT:
        SPOIL(operands[1] = operands[2] = cairn_operand_of(NULL, CAIRN_WRITE), "does nothing");
        break;
    case CAIRN_OP_RESAMPLE:
        spoil_resample(sound);
        break;
    default:
        break;
    }
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
cairn_status __real_cairn_stream_submit(cairn_stream *on, cairn_op *op, cairn_generator *drawn);

cairn_status __wrap_cairn_stream_submit(cairn_stream *on, cairn_op *op, cairn_generator *drawn) {
    if (cairn_op_can_be_saved(op)) {
        OK(cairn_audit_op(op));
        audited[op->opcode]++;
        spoil_operands(op);
        spoil(op);
    } else {
        REFUSED(cairn_audit_op(op), "cannot hold");
    }
    return __real_cairn_stream_submit(on, op, drawn);
}
// NOLINTEND(bugprone-reserved-identifier)

TEST(sound_ops_pass_and_spoiled_ones_fail) {
    const cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(SAMPLE_ROWS, SAMPLE_WIDTH));
    const cairn_tensor y = empty(CAIRN_FLOAT32, SHAPE(SAMPLE_ROWS, SAMPLE_WIDTH));
    samples all;
    OK(begin_samples(&all, stream));
    for (sample which = 0; which < SAMPLE_COUNT; which++)
        OK(run_sample(&all, which, &y, &x));
    end_samples(&all);
    for (cairn_opcode opcode = 0; opcode < CAIRN_OPCODE_COUNT; opcode++)
        if (audited[opcode] == 0 && cairn_op_can_be_saved(&(cairn_op){.opcode = opcode}))
            fail_msg("no sample has a %s op", cairn_opcodes[opcode].name);
    for (int method = 0; method < CAIRN_LENGTH(convolutions); method++)
        assert_true(convolutions[method] > 0);
}

MAIN(CASE(sound_ops_pass_and_spoiled_ones_fail))
