/* Quantised weights. A product is two ops: one quantises the activations, and layers that read the
 * same input share it after CSE; the other multiplies. */
#include "ir/quantized.h"
#include "cairn/elementwise.h"
#include "cairn/matmul.h"
#include "ops/checks.h"
#include "ops/grouped.h"
#include "ops/launch.h"

/* The input's gradient widens this many weights at a time, which bounds its memory. */
enum { BAND_VALUES = 2 << 20, LEAST_BAND_ROWS = 384 };

cairn_status cairn_packed_shape(const cairn_weight_format *format, int64_t rows, int64_t columns,
                                int64_t out_shape[2]) {
    CAIRN_REQUIRE_POINTER(format);
    CAIRN_REQUIRE_POINTER(out_shape);
    CAIRN_TRY(cairn_check_weight_format("packed_shape", format, rows, columns));
    out_shape[0] = cairn_ceil_div(rows, CAIRN_PANEL_ROWS);
    out_shape[1] = cairn_panel_bytes(format, columns);
    return CAIRN_OK;
}

/* With `ends`, the weight is a stack of matrices. */
static cairn_status check_weight(const char *name, const cairn_quantized *weight,
                                 const cairn_tensor *ends) {
    CAIRN_REQUIRE(weight, "%s: the weight is NULL", name);
    CAIRN_CHECK_TENSORS(name, &weight->packed);
    CAIRN_REQUIRE(!ends || (weight->packed.rank == 3 && weight->packed.shape[0] == ends->shape[0]),
                  "%s: the ends %s need a packed weight for each group, not %s", name,
                  CAIRN_SHAPE_OF(ends), CAIRN_SHAPE_OF(&weight->packed));
    const cairn_tensor own = ends ? cairn_slice_of_group(&weight->packed, 0) : weight->packed;
    return cairn_check_packed(name, &own, &weight->format, weight->rows, weight->columns);
}

static cairn_status launch(cairn_stream *stream, cairn_opcode opcode, const char *name,
                           const cairn_quantized *weight, cairn_operand *operands, int count) {
    cairn_op op = {
        .opcode = opcode,
        .name = name,
        .operands = operands,
        .operand_count = count,
        .quantized = {weight->format, weight->rows, weight->columns, !cairn_strides_may_matter()}};
    return cairn_launch(stream, &op, NULL);
}

static cairn_status pack(cairn_stream *stream, const char *name, const cairn_quantized *out,
                         const cairn_weight_codes *from) {
    CAIRN_TRY(check_weight(name, out, NULL));
    CAIRN_CHECK_TENSORS(name, from->codes);
    CAIRN_CHECK_OPTIONAL(name, from->offsets, from->subscales, from->suboffsets);
    CAIRN_TRY(cairn_check_shaped(name, from->codes, 2, (int64_t[]){out->rows, out->columns}));
    cairn_operand operands[CAIRN_PACK_OPERANDS] = {
        [CAIRN_PACK_OUT] = cairn_operand_of(&out->packed, CAIRN_WRITE),
        [CAIRN_PACK_SOURCE] = cairn_operand_of(from->codes, CAIRN_READ),
        [CAIRN_PACK_SCALES] = cairn_operand_of(from->scales, CAIRN_READ),
        [CAIRN_PACK_OFFSETS] = cairn_operand_of(from->offsets, CAIRN_READ),
        [CAIRN_PACK_SUBSCALES] = cairn_operand_of(from->subscales, CAIRN_READ),
        [CAIRN_PACK_SUBOFFSETS] = cairn_operand_of(from->suboffsets, CAIRN_READ)};
    return launch(stream, CAIRN_OP_PACK, name, out, operands, CAIRN_PACK_OPERANDS);
}

cairn_status cairn_quantize(cairn_stream *stream, const cairn_quantized *out,
                            const cairn_tensor *values) {
    return pack(stream, "quantize", out, &(cairn_weight_codes){.codes = values});
}

cairn_status cairn_pack_codes(cairn_stream *stream, const cairn_quantized *out,
                              const cairn_weight_codes *codes) {
    CAIRN_REQUIRE_POINTER(codes);
    CAIRN_CHECK_TENSORS("pack_codes", codes->scales);
    return pack(stream, "pack_codes", out, codes);
}

cairn_status cairn_dequantize(cairn_stream *stream, const cairn_tensor *out,
                              const cairn_quantized *weight, const cairn_tensor *indices) {
    static const char name[] = "dequantize";
    CAIRN_CHECK_TENSORS(name, out);
    CAIRN_CHECK_OPTIONAL(name, indices);
    CAIRN_TRY(check_weight(name, weight, NULL));
    cairn_operand operands[CAIRN_DEQUANTIZE_OPERANDS] = {
        [CAIRN_DEQUANTIZE_OUT] = cairn_operand_of(out, CAIRN_WRITE),
        [CAIRN_DEQUANTIZE_WEIGHT] = cairn_operand_of(&weight->packed, CAIRN_READ),
        [CAIRN_DEQUANTIZE_INDICES] = cairn_operand_of(indices, CAIRN_READ)};
    if (weight->columns == 0 && !indices)
        return cairn_check_shaped(name, out, 2, (int64_t[]){weight->rows, 0});
    return launch(stream, CAIRN_OP_DEQUANTIZE, name, weight, operands, CAIRN_DEQUANTIZE_OPERANDS);
}

/* `inputs` is [M, columns] and `outputs` is [M, rows]. `written` is one of the two. */
static cairn_status check_product(const char *name, const cairn_tensor *inputs,
                                  const cairn_tensor *outputs, const cairn_tensor *written,
                                  const cairn_quantized *weight, const cairn_tensor *ends) {
    CAIRN_CHECK_TENSORS(name, inputs, outputs);
    CAIRN_CHECK_OPTIONAL(name, ends);
    CAIRN_TRY(ends ? cairn_check_ends_and_output(ends, written)
                   : cairn_check_writable(name, written));
    CAIRN_TRY(check_weight(name, weight, ends));
    CAIRN_TRY(cairn_check_factor(name, inputs->dtype));
    CAIRN_TRY(cairn_check_factor(name, outputs->dtype));
    CAIRN_TRY(cairn_check_shaped(name, inputs, 2, (int64_t[]){inputs->shape[0], weight->columns}));
    CAIRN_TRY(cairn_check_shaped(name, outputs, 2, (int64_t[]){inputs->shape[0], weight->rows}));
    CAIRN_REQUIRE(!cairn_views_may_overlap(written, &weight->packed),
                  "%s: the output overlaps the weight", name);
    return CAIRN_OK;
}

static const char matmul_name[] = "quantized_matmul";
static const char backward_name[] = "quantized_matmul_backward";

/* The op names only what matters to the activations, so that more layers can share it. */
static cairn_status quantize_activations(cairn_stream *stream, cairn_scratch *scratch,
                                         const cairn_tensor *x, const cairn_quantized *weight,
                                         cairn_tensor *out) {
    const cairn_quantized kind = {.format = {.bits = weight->format.bits,
                                             .has_offsets = weight->format.has_offsets,
                                             .is_rotated = weight->format.is_rotated},
                                  .columns = weight->columns};
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_INT32, 2,
                                   (int64_t[]){x->shape[0], cairn_activation_words(x->shape[1])},
                                   out));
    cairn_operand operands[] = {[CAIRN_PACK_OUT] = cairn_operand_of(out, CAIRN_WRITE),
                                [CAIRN_PACK_SOURCE] = cairn_operand_of(x, CAIRN_READ)};
    return launch(stream, CAIRN_OP_QUANTIZE_ACTIVATIONS, matmul_name, &kind, operands,
                  CAIRN_LENGTH(operands));
}

static cairn_status multiply(cairn_stream *stream, cairn_scratch *scratch, const cairn_tensor *out,
                             const cairn_tensor *x, const cairn_quantized *weight,
                             const cairn_tensor *bias, const cairn_tensor *ends) {
    cairn_tensor activations;
    cairn_tensor bounds;
    CAIRN_TRY(quantize_activations(stream, scratch, x, weight, &activations));
    cairn_operand operands[CAIRN_GROUP_OPERANDS] = {
        [CAIRN_MATMUL_OUT] = cairn_operand_of(out, ends ? CAIRN_READ_WRITE : CAIRN_WRITE),
        [CAIRN_MATMUL_A] = cairn_operand_of(&activations, CAIRN_READ),
        [CAIRN_MATMUL_B] = cairn_operand_of(&weight->packed, CAIRN_READ),
        [CAIRN_MATMUL_BIAS] = cairn_operand_of(bias, CAIRN_READ)};
    if (!ends)
        return launch(stream, CAIRN_OP_QUANTIZED_MATMUL, matmul_name, weight, operands,
                      CAIRN_MATMUL_OPERANDS);
    CAIRN_TRY(cairn_make_bounds(stream, scratch, ends, &bounds));
    CAIRN_TRY(cairn_fill(stream, out, cairn_integer_value(0)));
    operands[CAIRN_GROUP_BOUNDS] = cairn_operand_of(&bounds, CAIRN_READ);
    return launch(stream, CAIRN_OP_QUANTIZED_GROUP_MATMUL, matmul_name, weight, operands,
                  CAIRN_GROUP_OPERANDS);
}

cairn_status cairn_quantized_matmul(cairn_stream *stream, const cairn_tensor *out,
                                    const cairn_tensor *x, const cairn_quantized *weight,
                                    const cairn_tensor *bias, const cairn_tensor *ends) {
    CAIRN_TRY(check_product(matmul_name, x, out, out, weight, ends));
    CAIRN_CHECK_OPTIONAL(matmul_name, bias);
    CAIRN_TRY(cairn_check_shaped(matmul_name, bias, 1, &weight->rows));
    CAIRN_REQUIRE(!bias || !ends, "%s: a grouped product takes no bias", matmul_name);
    CAIRN_REQUIRE(!bias || bias->dtype == out->dtype, "%s: the bias should be %s, not %s",
                  matmul_name, cairn_dtype_name(out->dtype), cairn_dtype_name(bias->dtype));
    if (weight->columns == 0)
        return bias ? cairn_copy(stream, out, bias)
                    : cairn_fill(stream, out, cairn_integer_value(0));
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch, multiply(stream, &scratch, out, x, weight, bias, ends));
}

/* Widens the weight a band of rows at a time, and adds up the bands' products in float32. */
static cairn_status multiply_by_bands(cairn_stream *stream, cairn_scratch *scratch,
                                      const cairn_tensor *grad_x, const cairn_tensor *grad,
                                      const cairn_quantized *weight) {
    const int64_t bands =
        cairn_ceil_div(weight->rows, cairn_max(BAND_VALUES / weight->columns, LEAST_BAND_ROWS));
    const int64_t height = cairn_round_up(cairn_ceil_div(weight->rows, bands), CAIRN_PANEL_ROWS);
    cairn_tensor widened;
    cairn_tensor sums = *grad_x;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, grad->dtype, 2,
                                   (int64_t[]){height, weight->columns}, &widened));
    if (bands > 1)
        CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_FLOAT32, 2, grad_x->shape, &sums));
    for (int64_t top = 0; top < weight->rows; top += height) {
        cairn_quantized band = *weight;
        cairn_tensor part;
        band.rows = widened.shape[0] = cairn_min(height, weight->rows - top);
        CAIRN_TRY(cairn_tensor_slice(&weight->packed, 0, top / CAIRN_PANEL_ROWS,
                                     cairn_ceil_div(band.rows, CAIRN_PANEL_ROWS), &band.packed));
        CAIRN_TRY(cairn_tensor_slice(grad, 1, top, band.rows, &part));
        CAIRN_TRY(cairn_dequantize(stream, &widened, &band, NULL));
        CAIRN_TRY(cairn_matmul(stream, &sums, &part, &widened, &sums, 1, top > 0 ? 1 : 0));
    }
    return bands > 1 ? cairn_copy(stream, grad_x, &sums) : CAIRN_OK;
}

static cairn_status multiply_by_groups(cairn_stream *stream, cairn_scratch *scratch,
                                       const cairn_tensor *grad_x, const cairn_tensor *grad,
                                       const cairn_quantized *weight, const cairn_tensor *ends) {
    cairn_tensor widened;
    cairn_tensor bounds;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, grad->dtype, 2,
                                   (int64_t[]){weight->rows, weight->columns}, &widened));
    CAIRN_TRY(cairn_make_bounds(stream, scratch, ends, &bounds));
    CAIRN_TRY(cairn_fill(stream, grad_x, cairn_integer_value(0)));
    cairn_operand operands[CAIRN_GROUP_OPERANDS] = {
        [CAIRN_MATMUL_OUT] = cairn_operand_of(grad_x, CAIRN_READ_WRITE),
        [CAIRN_MATMUL_A] = cairn_operand_of(grad, CAIRN_READ),
        [CAIRN_MATMUL_B] = cairn_operand_of(&weight->packed, CAIRN_READ),
        [CAIRN_GROUP_WIDENED] = cairn_operand_of(&widened, CAIRN_WRITE),
        [CAIRN_GROUP_BOUNDS] = cairn_operand_of(&bounds, CAIRN_READ)};
    return launch(stream, CAIRN_OP_QUANTIZED_GROUP_BACKWARD, backward_name, weight, operands,
                  CAIRN_GROUP_OPERANDS);
}

cairn_status cairn_quantized_matmul_backward(cairn_stream *stream, const cairn_tensor *grad_x,
                                             const cairn_tensor *grad,
                                             const cairn_quantized *weight,
                                             const cairn_tensor *ends) {
    const char *name = backward_name;
    CAIRN_TRY(check_product(name, grad_x, grad, grad_x, weight, ends));
    CAIRN_REQUIRE(grad_x->dtype == grad->dtype, "%s: both gradients should be %s", name,
                  cairn_dtype_name(grad->dtype));
    CAIRN_REQUIRE(!ends || !cairn_views_may_overlap(grad_x, grad),
                  "%s: the output overlaps an input", name);
    if (weight->rows == 0 || cairn_view_count(grad_x) == 0)
        return cairn_fill(stream, grad_x, cairn_integer_value(0));
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch,
                             ends ? multiply_by_groups(stream, &scratch, grad_x, grad, weight, ends)
                                  : multiply_by_bands(stream, &scratch, grad_x, grad, weight));
}
