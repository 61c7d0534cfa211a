/* An origin that widens another's 16-bit floats to float32, as a copy would. */
#ifndef CAIRN_RUNTIME_WIDENING_H
#define CAIRN_RUNTIME_WIDENING_H

#include "cairn/tensor.h"
#include "memory/origins/origin.h"

/* Its first element is the one at byte `start` of `source`, to which it takes a reference. */
cairn_status cairn_widen_origin(cairn_origin *source, int64_t start, cairn_dtype dtype,
                                cairn_origin **out);

#endif
