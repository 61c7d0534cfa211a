/* Conversions to and from scaled integers, each in one pass. */
#include "cairn/private_int8.h"
#include "ops/checks.h"
#include "ops/formula.h"
#include "ops/launch.h"

enum { OUT, INPUT, OWN };

/* A program's variant is the width of its integers, and this flag. */
enum { BITS_MASK = 15, DIVIDES = 16 };

static void work_in_floats(cairn_writer *w) {
    w->type = dtype_of(w, INPUT) == CAIRN_FLOAT64 ? CAIRN_F64 : CAIRN_F32;
}

static double largest_integer(const cairn_writer *w) {
    const int bits = (int)(variant(w) & BITS_MASK);
    return (1 << (bits - (dtype_of(w, OUT) == CAIRN_INT8))) - 1;
}

static cairn_ssa saturated(cairn_writer *w, cairn_ssa value) {
    const double most = largest_integer(w);
    const double least = dtype_of(w, OUT) == CAIRN_INT8 ? -most - 1 : 0;
    return clamped(w, unary(w, CAIRN_P_ROUND, value), number(w, least), number(w, most));
}

static void write_rescaling(cairn_writer *w) {
    enum { BIAS = OWN, SCALE, ROW_SCALE, SHIFT };
    work_in_floats(w);
    cairn_ssa y = working(w, has(w, BIAS) ? plus(w, raw(w, INPUT), raw(w, BIAS)) : raw(w, INPUT));
    if (has(w, SCALE))
        y = binary(w, variant(w) & DIVIDES ? CAIRN_P_DIV : CAIRN_P_MUL, y, get(w, SCALE));
    if (has(w, ROW_SCALE))
        y = times(w, y, get(w, ROW_SCALE));
    if (has(w, SHIFT))
        y = plus(w, y, get(w, SHIFT));
    put(w, OUT, cairn_dtype_is_float(dtype_of(w, OUT)) ? y : saturated(w, y));
}

static void write_quantized_rows(cairn_writer *w) {
    enum { SMOOTHING = OWN, SCALES };
    work_in_floats(w);
    cairn_ssa x = has(w, SMOOTHING) ? times(w, get(w, INPUT), get(w, SMOOTHING)) : get(w, INPUT);
    cairn_ssa peak = working(w, reduce_row(w, CAIRN_REDUCE_MAX, magnitude(w, x)));
    cairn_ssa scale = over(w, peak, number(w, largest_integer(w)));
    put(w, SCALES, scale);
    put(w, OUT, saturated(w, over(w, x, choose(w, is_zero(w, scale), number(w, 1), scale))));
}

static cairn_status check_bits(const char *name, int bits) {
    CAIRN_REQUIRE(bits >= 2 && bits <= 8, "%s: integers have 2 to 8 bits, not %d", name, bits);
    return CAIRN_OK;
}

cairn_status cairn_rescale(cairn_stream *stream, const cairn_tensor *out,
                           const cairn_rescaling *rescaling) {
    const char *name = "rescale";
    CAIRN_REQUIRE_POINTER(rescaling);
    const cairn_tensor *input = rescaling->input;
    CAIRN_CHECK_TENSORS(name, out, input);
    CAIRN_CHECK_OPTIONAL(name, rescaling->bias, rescaling->scale, rescaling->row_scale,
                         rescaling->shift);
    CAIRN_TRY(check_bits(name, rescaling->bits));
    CAIRN_REQUIRE(cairn_dtype_is_float(out->dtype) || out->dtype == CAIRN_INT8 ||
                      out->dtype == CAIRN_UINT8,
                  "%s: the output should be floating, int8 or uint8, not %s", name,
                  cairn_dtype_name(out->dtype));
    CAIRN_REQUIRE(!rescaling->bias || rescaling->bias->dtype == input->dtype,
                  "%s: the bias should be %s", name, cairn_dtype_name(input->dtype));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, write_rescaling,
                       (uint64_t)rescaling->bits | (rescaling->divides ? DIVIDES : 0), out, 0);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, input);
    cairn_kernel_input(&kernel, rescaling->bias);
    cairn_kernel_input(&kernel, rescaling->scale);
    cairn_kernel_input(&kernel, rescaling->row_scale);
    cairn_kernel_input(&kernel, rescaling->shift);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

cairn_status cairn_quantize_rows(cairn_stream *stream, const cairn_tensor *out,
                                 const cairn_tensor *scales, const cairn_tensor *input,
                                 const cairn_tensor *smoothing, int bits) {
    const char *name = "quantize_rows";
    CAIRN_CHECK_TENSORS(name, out, scales, input);
    CAIRN_CHECK_OPTIONAL(name, smoothing);
    CAIRN_TRY(check_bits(name, bits));
    CAIRN_TRY(cairn_check_float(name, input));
    CAIRN_REQUIRE(input->rank > 0 && input->shape[input->rank - 1] > 0,
                  "%s: the rows of %s have no values", name, CAIRN_SHAPE_OF(input));
    CAIRN_REQUIRE(out->dtype == CAIRN_INT8 && scales->dtype == CAIRN_FLOAT32,
                  "%s: the outputs should be int8 and float32", name);
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, write_quantized_rows, (uint64_t)bits, input,
                       1U << (input->rank - 1));
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, input);
    cairn_kernel_input(&kernel, smoothing);
    cairn_kernel_output(&kernel, scales, CAIRN_PER_ROW);
    return cairn_kernel_launch(&kernel, stream, NULL);
}
