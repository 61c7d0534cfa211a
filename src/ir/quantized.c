/* The `validate` column for the opcodes of quantised weights. */
#include "ir/quantized.h"

#include <inttypes.h>

#include "ir/validate.h"

cairn_status cairn_check_weight_format(const char *name, const cairn_weight_format *format,
                                       int64_t rows, int64_t columns) {
    int bits = format->bits;
    CAIRN_REQUIRE((bits >= 4 && bits <= 6) || bits == 8,
                  "%s: weights have 4, 5, 6 or 8 bits, not %d", name, bits);
    CAIRN_REQUIRE(format->group > 0 && format->group % CAIRN_CHUNK == 0,
                  "%s: the group size should be a positive multiple of 32, not %d", name,
                  format->group);
    CAIRN_REQUIRE(format->subgroup == 0 || format->subgroup == CAIRN_CHUNK ||
                      (format->subgroup == CAIRN_CHUNK / 2 && bits == 6 && !format->has_offsets),
                  "%s: the subgroup size should be 0, 32, or 16 with 6 bits and no offsets; not %d",
                  name, format->subgroup);
    CAIRN_REQUIRE(cairn_dtype_is_known(format->scale_dtype) &&
                      cairn_dtype_type(format->scale_dtype) == CAIRN_F32,
                  "%s: scales should be float32, bfloat16 or float16", name);
    CAIRN_REQUIRE(rows >= 0 && rows <= CAIRN_MAX_ELEMENTS && columns >= 0 &&
                      columns <= CAIRN_MAX_QUANTIZED_COLUMNS,
                  "%s: a weight cannot have %" PRId64 " rows and %" PRId64
                  " columns; it has %d columns at most",
                  name, rows, columns, CAIRN_MAX_QUANTIZED_COLUMNS);
    return CAIRN_OK;
}

cairn_status cairn_check_packed(const char *name, const cairn_tensor *packed,
                                const cairn_weight_format *format, int64_t rows, int64_t columns) {
    CAIRN_TRY(cairn_check_weight_format(name, format, rows, columns));
    const int64_t shape[] = {cairn_ceil_div(rows, CAIRN_PANEL_ROWS),
                             cairn_panel_bytes(format, columns)};
    CAIRN_REQUIRE(packed->dtype == CAIRN_UINT8 && cairn_view_has_shape(packed, 2, shape),
                  "%s: a weight of %" PRId64 " rows and %" PRId64
                  " columns, with %d bits and a group size of %d, is packed as uint8 %s, not %s %s",
                  name, rows, columns, format->bits, format->group,
                  cairn_describe_shape(2, shape).text, cairn_dtype_name(packed->dtype),
                  CAIRN_SHAPE_OF(packed));
    CAIRN_REQUIRE(cairn_view_count(packed) == 0 || packed->strides[1] == 1,
                  "%s: each panel of a packed weight should be contiguous", name);
    return CAIRN_OK;
}

static cairn_status require_packed(const cairn_op *op, int operand, int64_t rows) {
    return cairn_check_packed(op->name, cairn_op_tensor(op, operand), &op->quantized.format, rows,
                              op->quantized.columns);
}

static cairn_status require_float_matrix(const cairn_op *op, const char *role, int operand) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    CAIRN_REQUIRE(view->rank == 2, "%s: %s should be a matrix, not %s", op->name, role,
                  CAIRN_SHAPE_OF(view));
    return cairn_check_factor(op->name, view->dtype);
}

static cairn_status require_activations(const cairn_op *op, int operand, int64_t rows) {
    return cairn_require_like(op, "the activations", operand, CAIRN_INT32, 2,
                              (int64_t[]){rows, cairn_activation_words(op->quantized.columns)});
}

/* `size` is the columns that share an element, or 0 if the format has no such list. */
static cairn_status require_list(const cairn_op *op, const char *role, int operand,
                                 cairn_dtype dtype, int64_t size) {
    CAIRN_REQUIRE(cairn_op_has(op, operand) == (size > 0), "%s: this format %s %s", op->name,
                  size > 0 ? "needs" : "does not take", role);
    if (size == 0)
        return CAIRN_OK;
    return cairn_require_like(op, role, operand, dtype, 2,
                              (int64_t[]){cairn_op_tensor(op, CAIRN_PACK_SOURCE)->shape[0],
                                          cairn_ceil_div(op->quantized.columns, size)});
}

cairn_status cairn_validate_pack(const cairn_op *op) {
    const cairn_weight_format *format = &op->quantized.format;
    const cairn_tensor *source = cairn_op_tensor(op, CAIRN_PACK_SOURCE);
    CAIRN_TRY(require_packed(op, CAIRN_PACK_OUT, source->shape[0]));
    if (!cairn_op_has(op, CAIRN_PACK_SCALES)) {
        CAIRN_REQUIRE(format->subgroup % CAIRN_CHUNK == 0,
                      "%s: subgroups of 16 can only be packed from codes", op->name);
        return require_float_matrix(op, "the weight", CAIRN_PACK_SOURCE);
    }
    CAIRN_REQUIRE(!format->is_rotated, "%s: a rotated format can only be made from floats",
                  op->name);
    const cairn_dtype dtype = format->scale_dtype;
    const int64_t offsets = format->has_offsets;
    CAIRN_TRY(require_list(op, "the codes", CAIRN_PACK_SOURCE, CAIRN_UINT8, 1));
    CAIRN_TRY(require_list(op, "the scales", CAIRN_PACK_SCALES, dtype, format->group));
    CAIRN_TRY(require_list(op, "the offsets", CAIRN_PACK_OFFSETS, dtype, offsets * format->group));
    CAIRN_TRY(
        require_list(op, "the subscales", CAIRN_PACK_SUBSCALES, CAIRN_INT8, format->subgroup));
    return require_list(op, "the suboffsets", CAIRN_PACK_SUBOFFSETS, CAIRN_INT8,
                        offsets * format->subgroup);
}

cairn_status cairn_validate_dequantize(const cairn_op *op) {
    const cairn_tensor *indices = cairn_op_tensor(op, CAIRN_DEQUANTIZE_INDICES);
    bool has_indices = cairn_op_has(op, CAIRN_DEQUANTIZE_INDICES);
    CAIRN_TRY(require_packed(op, CAIRN_DEQUANTIZE_WEIGHT, op->quantized.rows));
    CAIRN_REQUIRE(!has_indices || (indices->rank == 1 && (indices->dtype == CAIRN_INT64 ||
                                                          indices->dtype == CAIRN_INT32)),
                  "%s: the indices should be one row of int64 or int32, not %s %s", op->name,
                  cairn_dtype_name(indices->dtype), CAIRN_SHAPE_OF(indices));
    cairn_dtype dtype = cairn_op_tensor(op, CAIRN_DEQUANTIZE_OUT)->dtype;
    CAIRN_TRY(cairn_check_factor(op->name, dtype));
    return cairn_require_like(
        op, "the output", CAIRN_DEQUANTIZE_OUT, dtype, 2,
        (int64_t[]){has_indices ? indices->shape[0] : op->quantized.rows, op->quantized.columns});
}

cairn_status cairn_validate_activations(const cairn_op *op) {
    CAIRN_TRY(require_float_matrix(op, "the input", CAIRN_PACK_SOURCE));
    return require_activations(op, CAIRN_PACK_OUT,
                               cairn_op_tensor(op, CAIRN_PACK_SOURCE)->shape[0]);
}

cairn_status cairn_validate_quantized_matmul(const cairn_op *op) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    CAIRN_TRY(require_float_matrix(op, "the output", CAIRN_MATMUL_OUT));
    CAIRN_TRY(require_activations(op, CAIRN_MATMUL_A, out->shape[0]));
    CAIRN_TRY(require_packed(op, CAIRN_MATMUL_B, out->shape[1]));
    if (!cairn_op_has(op, CAIRN_MATMUL_BIAS))
        return CAIRN_OK;
    return cairn_require_like(op, "the bias", CAIRN_MATMUL_BIAS, out->dtype, 1, &out->shape[1]);
}
