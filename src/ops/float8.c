/* Conversions between tensors and the codes of 8-bit floats. */
#include "ops/checks.h"
#include "ops/formula.h"
#include "ops/launch.h"

enum { OUT, INPUT };
enum { FRACTION_BITS = 23, UNSIGNED_NAN = 0x7F800001 };

static const struct {
    cairn_primitive encode, decode;
} signed_formats[] = {[CAIRN_FLOAT8_E4M3FN] = {CAIRN_P_TO_E4M3FN, CAIRN_P_FROM_E4M3FN},
                      [CAIRN_FLOAT8_E5M2] = {CAIRN_P_TO_E5M2, CAIRN_P_FROM_E5M2},
                      [CAIRN_FLOAT8_E4M3FNUZ] = {CAIRN_P_TO_E4M3FNUZ, CAIRN_P_FROM_E4M3FNUZ},
                      [CAIRN_FLOAT8_E5M2FNUZ] = {CAIRN_P_TO_E5M2FNUZ, CAIRN_P_FROM_E5M2FNUZ}};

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

static void write_encoding(cairn_writer *w) {
    w->type = CAIRN_F32;
    cairn_ssa x = get(w, INPUT);
    put(w, OUT,
        variant(w) == CAIRN_FLOAT8_E8M0FNU ? encode_exponent(w, reinterpreted(w, magnitude(w, x)))
                                           : unary(w, signed_formats[variant(w)].encode, x));
}

static cairn_ssa decode_exponent(cairn_writer *w, cairn_ssa code) {
    cairn_ssa bits = with(w, CAIRN_P_SHIFT_LEFT, code, FRACTION_BITS);
    return choose(w, with(w, CAIRN_P_EQ, code, UINT8_MAX), number(w, UNSIGNED_NAN),
                  with(w, CAIRN_P_MAX, bits, 1 << (FRACTION_BITS - 1)));
}

static void write_decoding(cairn_writer *w) {
    w->type = CAIRN_I32;
    cairn_ssa code = get(w, INPUT);
    put(w, OUT,
        variant(w) == CAIRN_FLOAT8_E8M0FNU ? reinterpreted(w, decode_exponent(w, code))
                                           : unary(w, signed_formats[variant(w)].decode, code));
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
