/* Depthwise convolution, with a channel in each lane. Its rows are pixels and K is the taps, or the
 * other way round for the weight's gradient. */
#include "cpu/simd/convolution/parts.h"

/* Enough sums to hide an FMA's latency, each with a pointer in a register; and 3 by 3 taps. */
enum { TALL_TILE = 9, SHORT_TILE = 5 };

ALWAYS_INLINE void write_tile(const cairn_depthwise *work, vec *sums, int64_t top, int64_t c,
                              int64_t rows, int height, int64_t channels) {
    const int64_t to_pitch = work->to_pitch;
    const int64_t addend_pitch = work->addend_pitch;
    const float *addend = work->addend ? work->addend + top * addend_pitch + c : NULL;
    const cairn_pixel *places = work->places;
    float *to = work->to + c;
    UNROLLED for (int i = 0; i < height; i++) {
        if (i >= rows)
            break;
        if (addend)
            sums[i] += vec_load_some(addend + i * addend_pitch, channels, CAIRN_FLOAT32);
        vec_store_some(to + (places ? places[top + i].place : (top + i) * to_pitch), sums[i],
                       channels, CAIRN_FLOAT32);
    }
}

/* Rows past the last repeat it. */
ALWAYS_INLINE void run_tile(const cairn_depthwise *work, int64_t top, int64_t c, int height,
                            bool is_whole, bool has_groups) {
    const int64_t rows = is_whole ? height : work->rows - top;
    const float *starts[TALL_TILE];
    vec sums[TALL_TILE];
    UNROLLED for (int i = 0; i < height; i++) {
        starts[i] = work->x.data + work->x.rows[top + cairn_min(i, rows - 1)] + c;
        sums[i] = vec_splat(0);
    }
    const vec_bits firsts = (vec_bits){VEC_XOR(0)} & (uint32_t)-work->group;
    const int64_t factor_pitch = work->factor_pitch;
    const float *factor = work->factors + c;
    const int32_t *const end = work->x.steps + work->k_size;
    ROLLED for (const int32_t *step = work->x.steps; step < end; step++, factor += factor_pitch) {
        const int64_t offset = opaque(has_groups ? *step & -CAIRN_CHANNEL_BLOCK : *step);
        const vec_bits picks = firsts + (uint32_t)(*step & (CAIRN_CHANNEL_BLOCK - 1));
        const vec by = vec_load(factor);
        UNROLLED for (int i = 0; i < height; i++) {
            vec x = vec_load(starts[i] + offset);
            sums[i] = vec_fma(has_groups ? vec_pick(x, picks) : x, by, sums[i]);
        }
    }
    if (work->channels - c >= VEC_LANES)
        write_tile(work, sums, top, c, rows, height, VEC_LANES);
    else
        write_tile(work, sums, top, c, rows, height, work->channels - c);
}

void ISA(depthwise)(const cairn_depthwise *work) {
    for (int64_t top = 0; top < work->rows; top += TALL_TILE) {
        for (int64_t c = 0; c < work->channels; c += VEC_LANES) {
            if (work->group > 1)
                run_tile(work, top, c, TALL_TILE, false, true);
            else if (work->rows - top >= TALL_TILE)
                run_tile(work, top, c, TALL_TILE, true, false);
            else if (work->rows - top > SHORT_TILE)
                run_tile(work, top, c, TALL_TILE, false, false);
            else
                run_tile(work, top, c, SHORT_TILE, false, false);
        }
    }
}
