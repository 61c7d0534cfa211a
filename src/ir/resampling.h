/* Which pixels a resample op combines. Along each spatial axis, an output of the forward op takes
 * an interval of its inputs, whose two ends never move back from one output to the next. So each
 * input reaches an interval of outputs too, and the backward op gathers from those. Positions here
 * count from the start of the whole op, also in a tile. */
#ifndef CAIRN_IR_RESAMPLING_H
#define CAIRN_IR_RESAMPLING_H

#include "ir/op.h"

/* Bounds an image's pixels and a window's numbers, so that positions fit a lane and their products
 * fit 64 bits. */
#define CAIRN_MAX_PIXELS INT32_MAX

enum { CAIRN_MAX_INTERPOLATED_TAPS = 4 };

typedef struct cairn_interval {
    int64_t begin, end;
} cairn_interval;

static inline bool cairn_filter_pools(cairn_filter filter) {
    return filter == CAIRN_FILTER_MAX || filter == CAIRN_FILTER_AVERAGE;
}

static inline bool cairn_filter_blends(cairn_filter filter) {
    return filter == CAIRN_FILTER_LINEAR || filter == CAIRN_FILTER_CUBIC;
}

/* The inputs from an output's first tap to its last. For a filter that blends, `weights` is NULL
 * or gets the weight of each. */
cairn_interval cairn_inputs_of(const cairn_resample_attributes *resample, int axis, int64_t output,
                               float weights[CAIRN_MAX_INTERPOLATED_TAPS]);

/* What an output's window counts for in an average's divisor, along this axis. */
int64_t cairn_window_count(const cairn_resample_attributes *resample, int axis, int64_t output);

/* The part of SOURCE that a part of OUT reads, forward or backward. That part is not empty. */
cairn_interval cairn_source_of(const cairn_resample_attributes *resample, int axis,
                               cairn_interval written);

#endif
