#include "ir/dtype.h"

static const struct {
    const char *name;
    int precision;
    int64_t low, high; /* the unbroken range of whole numbers */
} facts[CAIRN_DTYPE_COUNT] = {
    [CAIRN_BOOL] = {"bool", 0, 0, 1},
    [CAIRN_UINT8] = {"uint8", 0, 0, UINT8_MAX},
    [CAIRN_INT8] = {"int8", 0, INT8_MIN, INT8_MAX},
    [CAIRN_INT16] = {"int16", 0, INT16_MIN, INT16_MAX},
    [CAIRN_INT32] = {"int32", 0, INT32_MIN, INT32_MAX},
    [CAIRN_INT64] = {"int64", 0, INT64_MIN, INT64_MAX},
    [CAIRN_FLOAT16] = {"float16", 11, -(1 << 11), 1 << 11},
    [CAIRN_BFLOAT16] = {"bfloat16", 8, -(1 << 8), 1 << 8},
    [CAIRN_FLOAT32] = {"float32", 24, -(1 << 24), 1 << 24},
    [CAIRN_FLOAT64] = {"float64", 53, -(INT64_C(1) << 53), INT64_C(1) << 53},
};

size_t cairn_dtype_size(cairn_dtype dtype) {
    return cairn_dtype_is_known(dtype) ? (size_t)cairn_dtype_bytes(dtype) : 0;
}

const char *cairn_dtype_name(cairn_dtype dtype) {
    return cairn_dtype_is_known(dtype) ? facts[dtype].name : "an unknown dtype";
}

cairn_dtype cairn_dtype_promote(cairn_dtype a, cairn_dtype b) {
    cairn_dtype low = a < b ? a : b;
    cairn_dtype high = a < b ? b : a;
    if (low == CAIRN_UINT8 && high == CAIRN_INT8)
        return CAIRN_INT16;
    if (low == CAIRN_FLOAT16 && high == CAIRN_BFLOAT16)
        return CAIRN_FLOAT32;
    return high;
}

int cairn_dtype_precision(cairn_dtype dtype) {
    return facts[dtype].precision;
}

bool cairn_dtype_holds_range(cairn_dtype dtype, int64_t low, int64_t high) {
    return low >= facts[dtype].low && high <= facts[dtype].high;
}
