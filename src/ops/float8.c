/* Conversions between tensors and the codes of 8-bit floats, in integer arithmetic on float32's
 * bits. */
#include "ops/checks.h"
#include "ops/formula.h"
#include "ops/launch.h"

enum { OUT, INPUT };
enum { FRACTION_BITS = 23, FLOAT32_BIAS = 127, INFINITY_BITS = 0x7F800000, SIGN = 0x80 };

/* The bits of float32's NaN that PyTorch decodes each format's to. */
enum { QUIET_BIT = 0x400000, E4M3FN_NAN = 0x7FF00000, UNSIGNED_NAN = 0x7F800001 };

typedef struct layout {
    int fraction_bits, bias;
    int overflow; /* the code that too large a magnitude gets */
} layout;

static const layout layouts[] = {[CAIRN_FLOAT8_E4M3FN] = {3, 7, 0x7E},
                                 [CAIRN_FLOAT8_E5M2] = {2, 15, 0x7C},
                                 [CAIRN_FLOAT8_E4M3FNUZ] = {3, 8, SIGN},
                                 [CAIRN_FLOAT8_E5M2FNUZ] = {2, 16, SIGN}};

/* Such a format's only NaN has the code that -0 would have. */
static bool has_one_zero(const layout *format) {
    return format->overflow == SIGN;
}

static cairn_ssa with(cairn_writer *w, cairn_primitive primitive, cairn_ssa a, double b) {
    return binary(w, primitive, a, number_like(w, a, b));
}

static cairn_ssa reinterpreted(cairn_writer *w, cairn_ssa value) {
    return unary(w, CAIRN_P_REINTERPRET, value);
}

/* Ties round up, except the one below the least exponent's own value. */
static cairn_ssa encode_exponent(cairn_writer *w, cairn_ssa size) {
    cairn_ssa is_subnormal = with(w, CAIRN_P_LT, size, 1 << FRACTION_BITS);
    cairn_ssa raised = with(w, CAIRN_P_ADD, minus(w, size, is_subnormal), 1 << (FRACTION_BITS - 1));
    return with(w, CAIRN_P_MIN, with(w, CAIRN_P_SHIFT_RIGHT, raised, FRACTION_BITS), UINT8_MAX);
}

/* Rounds to nearest, and ties to even. */
static cairn_ssa encode_magnitude(cairn_writer *w, const layout *format, cairn_ssa real) {
    const int dropped = FRACTION_BITS - format->fraction_bits;
    cairn_ssa size = reinterpreted(w, real);
    cairn_ssa odd = with(w, CAIRN_P_AND, with(w, CAIRN_P_SHIFT_RIGHT, size, dropped), 1);
    int offset = (1 << (dropped - 1)) - 1 - ((FLOAT32_BIAS - format->bias) << FRACTION_BITS);
    cairn_ssa normal =
        with(w, CAIRN_P_SHIFT_RIGHT, with(w, CAIRN_P_ADD, plus(w, size, odd), offset), dropped);
    /* Floats of this size have the spacing of the subnormals, so the addition does the rounding. */
    cairn_ssa rounder = number_like(w, real, ldexp(1, 1 - format->bias + dropped));
    cairn_ssa subnormal =
        minus(w, reinterpreted(w, plus(w, real, rounder)), reinterpreted(w, rounder));
    cairn_ssa is_small = with(w, CAIRN_P_LT, real, ldexp(1, 1 - format->bias));
    return with(w, CAIRN_P_MIN, choose(w, is_small, subnormal, normal), format->overflow);
}

static void write_encoding(cairn_writer *w) {
    w->type = CAIRN_I32;
    cairn_ssa x = as_type(w, raw(w, INPUT), CAIRN_F32);
    if (variant(w) == CAIRN_FLOAT8_E8M0FNU) {
        put(w, OUT, encode_exponent(w, reinterpreted(w, magnitude(w, x))));
        return;
    }
    const layout *format = &layouts[variant(w)];
    cairn_ssa code = encode_magnitude(w, format, magnitude(w, x));
    cairn_ssa sign =
        with(w, CAIRN_P_AND, with(w, CAIRN_P_SHIFT_RIGHT, reinterpreted(w, x), 24), SIGN);
    if (has_one_zero(format))
        sign = choose(w, is_zero(w, code), code, sign);
    else
        code = choose(w, unequal(w, x, x), number(w, SIGN - 1), code);
    put(w, OUT, either(w, code, sign));
}

static cairn_ssa decode_exponent(cairn_writer *w, cairn_ssa code) {
    cairn_ssa bits = with(w, CAIRN_P_SHIFT_LEFT, code, FRACTION_BITS);
    return choose(w, with(w, CAIRN_P_EQ, code, UINT8_MAX), number(w, UNSIGNED_NAN),
                  with(w, CAIRN_P_MAX, bits, 1 << (FRACTION_BITS - 1)));
}

static cairn_ssa decode_signed(cairn_writer *w, const layout *format, cairn_ssa code) {
    cairn_ssa size = with(w, CAIRN_P_AND, code, SIGN - 1);
    cairn_ssa moved = with(w, CAIRN_P_SHIFT_LEFT, size, FRACTION_BITS - format->fraction_bits);
    cairn_ssa normal = with(w, CAIRN_P_ADD, moved, (FLOAT32_BIAS - format->bias) << FRACTION_BITS);
    cairn_ssa subnormal = with(w, CAIRN_P_MUL, as_type(w, size, CAIRN_F32),
                               ldexp(1, 1 - format->bias - format->fraction_bits));
    cairn_ssa bits = choose(w, with(w, CAIRN_P_LT, size, 1 << format->fraction_bits),
                            reinterpreted(w, subnormal), normal);
    if (!has_one_zero(format)) {
        bool is_ieee = variant(w) == CAIRN_FLOAT8_E5M2;
        if (is_ieee)
            bits = choose(w, with(w, CAIRN_P_EQ, size, format->overflow), number(w, INFINITY_BITS),
                          bits);
        cairn_ssa nan =
            is_ieee ? with(w, CAIRN_P_OR, moved, INFINITY_BITS | QUIET_BIT) : number(w, E4M3FN_NAN);
        bits = choose(w, with(w, CAIRN_P_LE, size, format->overflow), bits, nan);
    }
    bits = either(w, bits, with(w, CAIRN_P_SHIFT_LEFT, minus(w, code, size), 24));
    return has_one_zero(format)
               ? choose(w, with(w, CAIRN_P_EQ, code, SIGN), number(w, UNSIGNED_NAN), bits)
               : bits;
}

static void write_decoding(cairn_writer *w) {
    w->type = CAIRN_I32;
    cairn_ssa code = get(w, INPUT);
    cairn_ssa bits = variant(w) == CAIRN_FLOAT8_E8M0FNU
                         ? decode_exponent(w, code)
                         : decode_signed(w, &layouts[variant(w)], code);
    put(w, OUT, reinterpreted(w, bits));
}

static cairn_status convert(cairn_stream *stream, cairn_float8_format format,
                            const cairn_tensor *out, const cairn_tensor *input, bool encodes) {
    const char *name = encodes ? "float8_encode" : "float8_decode";
    CAIRN_CHECK_TENSORS(name, out, input);
    CAIRN_REQUIRE((unsigned)format <= CAIRN_FLOAT8_E8M0FNU, "%s: %d is not a format", name,
                  (int)format);
    cairn_dtype codes = (encodes ? out : input)->dtype;
    CAIRN_REQUIRE(codes == CAIRN_UINT8, "%s: the codes should be uint8, not %s", name,
                  cairn_dtype_name(codes));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, encodes ? write_encoding : write_decoding, format, out, 0);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, input);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

cairn_status cairn_float8_encode(cairn_stream *stream, cairn_float8_format format,
                                 const cairn_tensor *codes, const cairn_tensor *input) {
    return convert(stream, format, codes, input, true);
}

cairn_status cairn_float8_decode(cairn_stream *stream, cairn_float8_format format,
                                 const cairn_tensor *out, const cairn_tensor *codes) {
    return convert(stream, format, out, codes, false);
}
