#include "cpu/simd/resampling.h"

#include "cpu/simd/parts.h"

enum { OUT = CAIRN_RESAMPLE_OUT, SOURCE = CAIRN_RESAMPLE_SOURCE, INDICES = CAIRN_RESAMPLE_INDICES };

ALWAYS_INLINE int64_t pixel_offset(const cairn_pixels *pixels, int64_t d, int64_t h, int64_t w) {
    return pixels->origin + d * pixels->strides[0] + h * pixels->strides[1] +
           w * pixels->strides[2];
}

/* These two move up to a vector of elements, `stride` apart. An int64 has 32 bits in its lane. */

ALWAYS_INLINE vec load_lanes(const char *from, int64_t stride, int64_t count, cairn_dtype dtype) {
    if (dtype != CAIRN_INT64 && stride == 1)
        return vec_load_some(from, count, dtype);
    uint32_t lanes[VEC_LANES] = {0};
    if (stride == 1 && count == VEC_LANES) {
        SIMD
        for (int i = 0; i < VEC_LANES; i++)
            lanes[i] = (uint32_t)((const int64_t *)from)[i];
    } else {
        ROLLED for (int64_t i = 0; i < count; i++) {
            if (dtype == CAIRN_INT64)
                lanes[i] = (uint32_t)((const int64_t *)from)[i * stride];
            else
                ((float *)lanes)[i] = scalar_load_as(from + i * stride * float_bytes(dtype), dtype);
        }
    }
    return vec_load((const float *)lanes);
}

ALWAYS_INLINE void store_lanes(char *to, vec value, int64_t stride, int64_t count,
                               cairn_dtype dtype) {
    if (dtype != CAIRN_INT64 && stride == 1) {
        vec_store_some(to, value, count, dtype);
        return;
    }
    uint32_t lanes[VEC_LANES];
    vec_store((float *)lanes, value);
    if (stride == 1 && count == VEC_LANES) {
        SIMD
        for (int i = 0; i < VEC_LANES; i++)
            ((int64_t *)to)[i] = lanes[i];
        return;
    }
    ROLLED for (int64_t i = 0; i < count; i++) {
        if (dtype == CAIRN_INT64)
            ((int64_t *)to)[i * stride] = lanes[i];
        else
            scalar_store_as(to + i * stride * float_bytes(dtype), ((float *)lanes)[i], dtype);
    }
}

/* Pixels that lie evenly spaced in an operand. */
typedef struct run {
    char *data;
    float *staged;
    int64_t length, stride;
    int64_t channels, channel_stride;
} run;

/* A square of pixels by channels, which may lack some of either. */
ALWAYS_INLINE void move_square(char *data, float *staged, const run *along, int64_t pixels,
                               int64_t channels, bool stages, cairn_dtype dtype) {
    const int64_t plane = along->channel_stride * cairn_dtype_bytes(dtype);
    const int64_t pitch = along->channels;
    vec square[VEC_LANES];
    UNROLLED for (int64_t i = 0; i < VEC_LANES; i++) {
        square[i] = (vec){0};
        if (stages && i < channels)
            square[i] = load_lanes(data + i * plane, 1, pixels, dtype);
        if (!stages && i < pixels)
            square[i] = vec_load_some(staged + i * pitch, channels, CAIRN_FLOAT32);
    }
    vec_transpose(square);
    UNROLLED for (int64_t i = 0; i < VEC_LANES; i++) {
        if (stages && i < pixels)
            vec_store_some(staged + i * pitch, square[i], channels, CAIRN_FLOAT32);
        if (!stages && i < channels)
            store_lanes(data + i * plane, square[i], 1, pixels, dtype);
    }
}

static __attribute__((noinline)) void transpose_in_memory(vec square[VEC_LANES]) {
    vec_transpose(square);
}

/* The same in loops, since unrolled copies for each dtype and edge are slow to compile. */
ALWAYS_INLINE void move_any_square(char *data, float *staged, const run *along, int64_t pixels,
                                   int64_t channels, bool stages, cairn_dtype dtype) {
    const int64_t plane = along->channel_stride * cairn_dtype_bytes(dtype);
    const int64_t pitch = along->channels;
    vec square[VEC_LANES];
    ROLLED for (int64_t i = 0; i < VEC_LANES; i++) {
        if (i >= (stages ? channels : pixels))
            square[i] = (vec){0};
        else
            square[i] = stages ? load_lanes(data + i * plane, 1, pixels, dtype)
                               : vec_load_some(staged + i * pitch, channels, CAIRN_FLOAT32);
    }
    transpose_in_memory(square);
    const int64_t results = stages ? pixels : channels;
    ROLLED for (int64_t i = 0; i < results; i++) {
        if (stages)
            vec_store_some(staged + i * pitch, square[i], channels, CAIRN_FLOAT32);
        else
            store_lanes(data + i * plane, square[i], 1, pixels, dtype);
    }
}

ALWAYS_INLINE void move_run(const run *along, bool stages, cairn_dtype dtype) {
    const int64_t bytes = cairn_dtype_bytes(dtype);
    const bool is_planar = along->stride == 1 && along->channel_stride != 1;
    for (int64_t pixel = 0; pixel < along->length; pixel += is_planar ? VEC_LANES : 1) {
        for (int64_t channel = 0; channel < along->channels; channel += VEC_LANES) {
            char *data =
                along->data + (pixel * along->stride + channel * along->channel_stride) * bytes;
            float *staged = along->staged + pixel * along->channels + channel;
            int64_t pixels = cairn_min(along->length - pixel, VEC_LANES);
            int64_t channels = cairn_min(along->channels - channel, VEC_LANES);
            if (is_planar && dtype == CAIRN_FLOAT32 && pixels == VEC_LANES && channels == VEC_LANES)
                move_square(data, staged, along, VEC_LANES, VEC_LANES, stages, dtype);
            else if (is_planar)
                move_any_square(data, staged, along, pixels, channels, stages, dtype);
            else if (stages)
                vec_store_some(staged, load_lanes(data, along->channel_stride, channels, dtype),
                               channels, CAIRN_FLOAT32);
            else
                store_lanes(data, vec_load_some(staged, channels, CAIRN_FLOAT32),
                            along->channel_stride, channels, dtype);
        }
    }
}

/* Rows that follow each other in memory are joined, so that narrow ones still fill the squares. */
ALWAYS_INLINE void move_box(float *staged, const cairn_pixels *pixels, const cairn_pixel_box *box,
                            int64_t channels, bool stages) {
    int64_t counts[] = {box->size[0], box->size[1]};
    run along = {.staged = staged,
                 .length = box->size[2],
                 .stride = pixels->strides[2],
                 .channels = channels,
                 .channel_stride = channels > 1 ? pixels->channel_stride : 1};
    for (int axis = 1; axis >= 0; axis--) {
        if (along.length == 1)
            along.stride = pixels->strides[axis];
        if (counts[axis] != 1 && pixels->strides[axis] != along.length * along.stride)
            break;
        along.length *= counts[axis];
        counts[axis] = 1;
    }
    for (int64_t d = 0; along.length > 0 && d < counts[0]; d++) {
        for (int64_t h = 0; h < counts[1]; h++, along.staged += along.length * channels) {
            along.data = pixels->data +
                         pixel_offset(pixels, box->start[0] + d, box->start[1] + h, box->start[2]) *
                             cairn_dtype_bytes(pixels->dtype);
            if (pixels->dtype == CAIRN_INT64)
                move_run(&along, stages, CAIRN_INT64);
            else
                WITH_FLOAT_DTYPE(pixels->dtype, move_run, &along, stages);
        }
    }
}

static void stage(float *staged, const cairn_pixels *from, const cairn_pixel_box *box,
                  int64_t channels) {
    move_box(staged, from, box, channels, true);
}

static void unstage(float *staged, const cairn_pixels *to, const cairn_pixel_box *box,
                    int64_t channels) {
    move_box(staged, to, box, channels, false);
}

/* One written pixel, and some vectors of its channels, each with `lanes` in use. */
typedef struct target {
    int64_t d, h, w, channel;
    cairn_taps taps[CAIRN_SPATIAL_AXES];
    int64_t vectors, lanes;
} target;

ALWAYS_INLINE float *channels_at(const cairn_resampled_box *box, int operand, int64_t d, int64_t h,
                                 int64_t w, const target *at) {
    const cairn_pixels *pixels = &box->operands[operand];
    return (float *)pixels->data + (pixel_offset(pixels, d, h, w) + at->channel);
}

ALWAYS_INLINE vec load(const float *channels, int64_t vector, const target *at) {
    return vec_load_some(channels + vector * VEC_LANES, at->lanes, CAIRN_FLOAT32);
}

ALWAYS_INLINE void store(const cairn_resampled_box *box, int operand, const vec *values,
                         const target *at) {
    float *channels = channels_at(box, operand, at->d, at->h, at->w, at);
    UNROLLED for (int64_t i = 0; i < at->vectors; i++)
        vec_store_some(channels + i * VEC_LANES, values[i], at->lanes, CAIRN_FLOAT32);
}

ALWAYS_INLINE vec_bits index_of(const cairn_resampled_box *box, int64_t d, int64_t h, int64_t w) {
    return (vec_bits){0} + (uint32_t)(((uint64_t)d * (uint64_t)box->input_height + (uint64_t)h) *
                                          (uint64_t)box->input_width +
                                      (uint64_t)w);
}

/* In each lane, `yes` if x is NaN or above `best`. */
ALWAYS_INLINE vec if_better(vec x, vec best, vec yes, vec no) {
    vec_bits better = (vec_bits)(x > best) | (vec_bits)(x != x); // NOLINT(*-redundant-expression)
    return (vec)(((vec_bits)yes & better) | ((vec_bits)no & ~better));
}

ALWAYS_INLINE void take_maximum(const cairn_resampled_box *box, const target *at, bool has_index) {
    const cairn_taps *taps = at->taps;
    const int64_t *steps = box->dilations;
    vec best[CAIRN_RESAMPLED_VECTORS];
    vec indices[CAIRN_RESAMPLED_VECTORS];
    UNROLLED for (int64_t i = 0; i < at->vectors; i++) {
        best[i] = vec_splat(-__builtin_inff());
        indices[i] = (vec)index_of(box, taps[0].first, taps[1].first, taps[2].first);
    }
    for (int64_t a = 0, d = taps[0].first; a < taps[0].count; a++, d += steps[0]) {
        for (int64_t b = 0, h = taps[1].first; b < taps[1].count; b++, h += steps[1]) {
            for (int64_t c = 0, w = taps[2].first; c < taps[2].count; c++, w += steps[2]) {
                const float *source = channels_at(box, SOURCE, d, h, w, at);
                UNROLLED for (int64_t i = 0; i < at->vectors; i++) {
                    vec x = load(source, i, at);
                    indices[i] = if_better(x, best[i], (vec)index_of(box, d, h, w), indices[i]);
                    best[i] = if_better(x, best[i], x, best[i]);
                }
            }
        }
    }
    store(box, OUT, best, at);
    if (has_index)
        store(box, INDICES, indices, at);
}

/* Adds one row of taps to the sums. */
ALWAYS_INLINE void add_row(vec *sums, const cairn_resampled_box *box, const target *at, int64_t d,
                           int64_t h, float row_weight, cairn_tap_combiner combiner) {
    const cairn_taps *taps = &at->taps[2];
    for (int64_t c = 0, w = taps->first; c < taps->count; c++, w++) {
        const float *source = channels_at(box, SOURCE, d, h, w, at);
        UNROLLED for (int64_t i = 0; i < at->vectors; i++) {
            vec x = load(source, i, at);
            if (combiner == CAIRN_TAPS_SUM_OF_PICKS) {
                vec_bits picks = (vec_bits)load(channels_at(box, INDICES, d, h, w, at), i, at);
                x = (vec)((vec_bits)x & (vec_bits)(picks == index_of(box, at->d, at->h, at->w)));
            }
            sums[i] = combiner == CAIRN_TAPS_WEIGHTED_SUM
                          ? vec_fma(x, vec_splat(row_weight * taps->weights[c]), sums[i])
                          : sums[i] + x;
        }
    }
}

ALWAYS_INLINE void take_sum(const cairn_resampled_box *box, const target *at,
                            cairn_tap_combiner combiner) {
    const cairn_taps *taps = at->taps;
    vec sums[CAIRN_RESAMPLED_VECTORS];
    UNROLLED for (int64_t i = 0; i < at->vectors; i++) sums[i] = vec_splat(box->zero);
    for (int64_t a = 0; a < taps[0].count; a++)
        for (int64_t b = 0; b < taps[1].count; b++)
            add_row(sums, box, at, taps[0].first + a, taps[1].first + b,
                    combiner == CAIRN_TAPS_WEIGHTED_SUM ? taps[0].weights[a] * taps[1].weights[b]
                                                        : 1,
                    combiner);
    float divisor =
        combiner == CAIRN_TAPS_SUM ? taps[0].divisor * taps[1].divisor * taps[2].divisor : 1;
    if (divisor != 1) {
        UNROLLED for (int64_t i = 0; i < at->vectors; i++) sums[i] /= divisor;
    }
    store(box, OUT, sums, at);
}

ALWAYS_INLINE void combine_row(const cairn_resampled_box *box, target at, int64_t vectors,
                               int64_t lanes, cairn_tap_combiner combiner) {
    at.vectors = vectors;
    at.lanes = lanes;
    for (int64_t w = 0; w < box->written.size[2]; w++) {
        at.w = box->written.start[2] + w;
        at.taps[2] = box->taps[2][w];
        if (combiner == CAIRN_TAPS_MAX || combiner == CAIRN_TAPS_MAX_AND_INDEX)
            take_maximum(box, &at, combiner == CAIRN_TAPS_MAX_AND_INDEX);
        else
            take_sum(box, &at, combiner);
    }
}

/* The box is a copy, which the stores cannot alias. */
ALWAYS_INLINE void combine(const cairn_resampled_box box, cairn_tap_combiner combiner) {
    const int64_t group = (int64_t)CAIRN_RESAMPLED_VECTORS * VEC_LANES;
    for (int64_t d = 0; d < box.written.size[0]; d++) {
        for (int64_t h = 0; h < box.written.size[1]; h++) {
            target at = {.d = box.written.start[0] + d,
                         .h = box.written.start[1] + h,
                         .taps = {box.taps[0][d], box.taps[1][h]}};
            for (; at.channel + group <= box.channels; at.channel += group)
                combine_row(&box, at, CAIRN_RESAMPLED_VECTORS, VEC_LANES, combiner);
            for (; at.channel + VEC_LANES <= box.channels; at.channel += VEC_LANES)
                combine_row(&box, at, 1, VEC_LANES, combiner);
            if (at.channel < box.channels)
                combine_row(&box, at, 1, (box.channels - at.channel) % VEC_LANES, combiner);
        }
    }
}

#define COMBINERS(ROW) ROW(MAX) ROW(MAX_AND_INDEX) ROW(SUM) ROW(WEIGHTED_SUM) ROW(SUM_OF_PICKS)
#define DEFINE_COMBINER(name)                                                                      \
    static void combine_##name(const cairn_resampled_box *box) {                                   \
        combine(*box, CAIRN_TAPS_##name);                                                          \
    }
#define LIST_COMBINER(name) [CAIRN_TAPS_##name] = combine_##name,

COMBINERS(DEFINE_COMBINER)

const cairn_resampling_kernels ISA(resampling) = {stage, unstage, {COMBINERS(LIST_COMBINER)}};
