/* Moves pixels between a tensor and a staged image. Where the tensor keeps each channel as a plane,
 * neighbouring pixels are transposed a square at a time. */
#include "cpu/simd/convolution/parts.h"

enum {
    /* Fewer neighbours or channels than this are quicker to move an element at a time. */
    LEAST_SQUARE_SIDE = VEC_LANES > 8 ? 6 : 4,
    SCALAR_PIXELS = 64,
    /* Planes are more streams than the hardware follows. */
    PREFETCH_BYTES = 4 * CAIRN_CACHE_LINE,
    RUN_PREFETCH_BYTES = 32 * CAIRN_CACHE_LINE
};

ALWAYS_INLINE void move_run(float *staged, char *place, int64_t count, bool gathers,
                            cairn_dtype dtype) {
    const int64_t bytes = float_bytes(dtype);
    int64_t c = 0;
    ROLLED for (; c + VEC_LANES <= count; c += VEC_LANES) {
        vec_prefetch(place, c * bytes + RUN_PREFETCH_BYTES);
        if (gathers)
            vec_store(staged + c, vec_load_as(place + c * bytes, dtype));
        else
            vec_store_as(place + c * bytes, vec_load(staged + c), dtype);
    }
    if (c < count && gathers)
        vec_store_some(staged + c, vec_load_some(place + c * bytes, count - c, dtype), count - c,
                       CAIRN_FLOAT32);
    else if (c < count)
        vec_store_some(place + c * bytes, vec_load_some(staged + c, count - c, CAIRN_FLOAT32),
                       count - c, dtype);
}

/* A channel at a time, as planes often share cache sets. */
ALWAYS_INLINE void move_elements(float *staged, int64_t pitch, cairn_pixel_list list, char *plane,
                                 int64_t step, int64_t channels, bool gathers, cairn_dtype dtype) {
    for (int64_t c = 0; c < channels; c++, plane += step, staged++) {
        ROLLED for (const cairn_pixel *pixel = list.pixels; pixel < list.pixels + list.count;
                    pixel++) {
            char *place = plane + pixel->place * float_bytes(dtype);
            if (gathers)
                staged[pixel->index * pitch] = scalar_load_as(place, dtype);
            else
                scalar_store_as(place, staged[pixel->index * pitch], dtype);
        }
    }
}

ALWAYS_INLINE void move_whole_square(float *staged, int64_t pitch, const cairn_pixel *pixels,
                                     char *place, int64_t step, bool gathers, cairn_dtype dtype) {
    vec square[VEC_LANES];
    UNROLLED for (int64_t i = 0; i < VEC_LANES; i++) {
        vec_prefetch(place, i * step + PREFETCH_BYTES);
        square[i] = gathers ? vec_load_as(place + i * step, dtype)
                            : vec_load(staged + pixels[i].index * pitch);
    }
    vec_transpose(square);
    UNROLLED for (int64_t i = 0; i < VEC_LANES; i++) {
        if (gathers)
            vec_store(staged + pixels[i].index * pitch, square[i]);
        else
            vec_store_as(place + i * step, square[i], dtype);
    }
}

ALWAYS_INLINE void move_part_of_square(float *staged, int64_t pitch, cairn_pixel_list list,
                                       char *place, int64_t step, int64_t channels, bool gathers,
                                       cairn_dtype dtype) {
    vec square[VEC_LANES];
    const int64_t stores = gathers ? list.count : channels;
    const int64_t loads = gathers ? channels : list.count;
    ROLLED for (int64_t i = 0; i < VEC_LANES; i++) {
        if (i >= loads)
            square[i] = vec_splat(0);
        else if (gathers)
            square[i] = vec_load_some(place + i * step, list.count, dtype);
        else
            square[i] =
                vec_load_some(staged + list.pixels[i].index * pitch, channels, CAIRN_FLOAT32);
    }
    vec_transpose(square);
    ROLLED for (int64_t i = 0; i < stores; i++) {
        if (gathers)
            vec_store_some(staged + list.pixels[i].index * pitch, square[i], channels,
                           CAIRN_FLOAT32);
        else
            vec_store_some(place + i * step, square[i], list.count, dtype);
    }
}

/* How many of the first pixels, a vector's worth at most, lie side by side in the tensor. */
static inline int64_t neighbours(const cairn_pixel *pixels, int64_t count) {
    int64_t run = 1;
    while (run < cairn_min(count, VEC_LANES) && pixels[run].place == pixels->place + run)
        run++;
    return run;
}

ALWAYS_INLINE void move_pixels(float *staged, int64_t pitch, cairn_channels tensor,
                               cairn_pixel_list list, bool gathers, cairn_dtype dtype) {
    const int64_t bytes = float_bytes(dtype);
    if (tensor.stride == 1 && tensor.count > 1) {
        for (int64_t i = 0; i < list.count;) {
            /* Pixels that follow each other on both sides are one run. */
            const cairn_pixel first = list.pixels[i];
            int64_t run = 1;
            while (pitch == tensor.count && i + run < list.count &&
                   list.pixels[i + run].index == first.index + run &&
                   list.pixels[i + run].place == first.place + run * pitch)
                run++;
            move_run(staged + first.index * pitch, tensor.data + first.place * bytes,
                     run * tensor.count, gathers, dtype);
            i += run;
        }
        return;
    }
    const int64_t step = tensor.stride * bytes;
    for (int64_t c = 0; c < tensor.count; c += VEC_LANES) {
        const int64_t channels = cairn_min(VEC_LANES, tensor.count - c);
        for (int64_t i = 0; i < list.count;) {
            cairn_pixel_list run = {
                list.pixels + i,
                channels < LEAST_SQUARE_SIDE ? 0 : neighbours(list.pixels + i, list.count - i)};
            char *place = tensor.data + c * step + run.pixels->place * bytes;
            if (run.count == VEC_LANES && channels == VEC_LANES) {
                move_whole_square(staged + c, pitch, run.pixels, place, step, gathers, dtype);
            } else if (run.count >= LEAST_SQUARE_SIDE) {
                move_part_of_square(staged + c, pitch, run, place, step, channels, gathers, dtype);
            } else {
                run.count = cairn_min(SCALAR_PIXELS, list.count - i);
                move_elements(staged + c, pitch, run, tensor.data + c * step, step, channels,
                              gathers, dtype);
            }
            i += run.count;
        }
    }
}

void ISA(gather_pixels)(float *staged, int64_t pitch, cairn_channels tensor,
                        cairn_pixel_list list) {
    WITH_FLOAT_DTYPE(tensor.dtype, move_pixels, staged, pitch, tensor, list, true);
}

void ISA(scatter_pixels)(float *staged, int64_t pitch, cairn_channels tensor,
                         cairn_pixel_list list) {
    WITH_FLOAT_DTYPE(tensor.dtype, move_pixels, staged, pitch, tensor, list, false);
}
