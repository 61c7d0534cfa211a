/* Writes a weight's panels, from floats or from given codes. No multiplication here is fused with
 * an addition, so every CPU writes the same bytes. */
#include "cpu/simd/gemm/blocks.h"
#include "cpu/simd/quantized/panel.h"

/* Adds a quad's codes to a chunk whose bytes started as zeros. It undoes read_quad. */
static void write_quad(char *codes, int64_t quad, int bits, vec_bits four) {
    vec_bits parts[] = {bits == 8 ? four : (four & 0x0F0F0F0F) << (quad % 2 * 4),
                        (four >> 4 & 0x03030303) << (bits == 5 ? quad : quad % 4 * 2)};
    const int64_t lines[] = {bits == 8 ? quad : quad / 2, bits == 5 ? 4 : 4 + quad / 4};
    for (int i = 0; i < (bits == 5 || bits == 6 ? 2 : 1); i++) {
        vec_bits line;
        memcpy(&line, codes + lines[i] * CAIRN_QUAD_BYTES, sizeof line);
        line |= parts[i];
        memcpy(codes + lines[i] * CAIRN_QUAD_BYTES, &line, sizeof line);
    }
}

static bool is_finite(vec values) {
    return vec_sum(values * 0) == 0;
}

/* One group of the rows that a vector holds. */
typedef struct group {
    const float *values; /* [count][VEC_LANES] */
    int64_t count;
    const cairn_weight_format *format;
    vec lowest, highest; /* the steps that a code can stand for */
    vec unit;            /* the inverse of the values' size, which keeps squares in range */
} group;

typedef struct fit {
    vec scale, offset, error;
} fit;

ALWAYS_INLINE vec inverse_of(vec scale) {
    vec_ints is_usable = (vec)((vec_bits)scale & INT32_MAX) > 0x1p-120F;
    return vec_choose(is_usable, 1 / scale, vec_splat(0));
}

ALWAYS_INLINE vec nearest_step(const group *self, vec steps) {
    return vec_round(-vec_max(-vec_max(steps, self->lowest), -self->highest));
}

static vec as_stored(vec value, cairn_dtype dtype) {
    return dtype == CAIRN_FLOAT32 ? value : vec_widen(vec_narrow(value, dtype), dtype);
}

static void try_fit(const group *self, vec scale, vec offset, fit *best) {
    scale = as_stored(scale, self->format->scale_dtype);
    offset = as_stored(offset, self->format->scale_dtype);
    vec inverse = inverse_of(scale);
    vec error = {0};
    for (int64_t i = 0; i < self->count; i++) {
        vec value = vec_load(self->values + i * VEC_LANES) - offset;
        vec miss = (value - nearest_step(self, value * inverse) * scale) * self->unit;
        error += miss * miss;
    }
    vec_ints is_better = error < best->error;
    *best = (fit){vec_choose(is_better, scale, best->scale),
                  vec_choose(is_better, offset, best->offset),
                  vec_choose(is_better, error, best->error)};
}

/* Keeps the best fit's codes, and tries the least-squares line through them. */
static void refit(const group *self, fit *best) {
    vec inverse = inverse_of(best->scale);
    vec steps = {0};
    vec squares = {0};
    vec misses = {0};
    vec products = {0};
    for (int64_t i = 0; i < self->count; i++) {
        vec exact = (vec_load(self->values + i * VEC_LANES) - best->offset) * inverse;
        vec step = nearest_step(self, exact);
        steps += step;
        squares += step * step;
        misses += exact - step;
        products += step * (exact - step);
    }
    float share = self->format->has_offsets ? 1 / (float)self->count : 0;
    vec slope = (products - steps * misses * share) * inverse_of(squares - steps * steps * share);
    try_fit(self, best->scale + best->scale * slope,
            best->offset + best->scale * (misses - slope * steps) * share, best);
}

/* A scale's sign is free, so the value furthest from 0 takes the side that has one more step. The
 * search moves it from beyond that side's end to well inside it. With more bits clipping pays less,
 * and the moves are longer, so that each gives another bfloat16 scale. */
static void search_scales(const group *self, vec least, vec most, fit *best) {
    vec furthest = vec_choose(most > -least, most, least);
    const int first = self->format->bits - 8;
    const float move = self->format->bits == 8 ? 0.75F : 0.25F;
    for (int moves = first; moves <= first + 10; moves++)
        try_fit(self, furthest / (self->lowest + (float)moves * move), vec_splat(0), best);
}

/* Each end of the values' range may lie beyond the codes' by some thirds of a step. */
static void search_ranges(const group *self, vec least, vec most, fit *best) {
    for (int below = -1; below <= 2; below++) {
        for (int above = -1; above <= 2; above++) {
            vec steps = self->highest + (float)(below + above) / 3;
            vec scale = most / steps - least / steps;
            try_fit(self, scale, least + scale * ((float)below / 3), best);
        }
    }
}

/* Its error is not finite if the values are not, or if no scale can be stored for them. */
static fit best_fit(group *self) {
    vec least = vec_load(self->values);
    vec most = least;
    for (int64_t i = 1; i < self->count; i++) {
        vec value = vec_load(self->values + i * VEC_LANES);
        least = -vec_max(-least, -value);
        most = vec_max(most, value);
    }
    self->unit = inverse_of(vec_max(most, -least));
    fit best = {.error = vec_splat(__builtin_inff())};
    (self->format->has_offsets ? search_ranges : search_scales)(self, least, most, &best);
    for (int round = 0; round < 2 && is_finite(best.error); round++)
        refit(self, &best);
    return best;
}

static void store_factors(char *to, vec factors, cairn_dtype dtype) {
    vec_halves halves = vec_narrow(factors, dtype);
    memcpy(to, dtype == CAIRN_FLOAT32 ? (void *)&factors : (void *)&halves,
           (size_t)(VEC_LANES * float_bytes(dtype)));
}

/* `lane` is the first of the vector's rows in the panel, and the others are padding from `rows`. */
static void write_group(char *to, const group *self, fit best, int64_t lane, int64_t rows) {
    const cairn_weight_format *format = self->format;
    const cairn_panel_layout layout = cairn_layout_of(format);
    const int64_t bytes = float_bytes(format->scale_dtype);
    const vec zero = {0};
    vec_ints is_row = {0};
    for (int64_t i = 0; i < rows; i++)
        is_row[i] = -1;
    store_factors(to + lane * bytes, vec_choose(is_row, best.scale, zero), format->scale_dtype);
    if (format->has_offsets)
        store_factors(to + (CAIRN_PANEL_ROWS + lane) * bytes, vec_choose(is_row, best.offset, zero),
                      format->scale_dtype);
    vec inverse = inverse_of(best.scale);
    for (int64_t first = 0; first < self->count; first += 4) {
        vec_bits four = {0};
        for (int64_t i = first; i < cairn_min(first + 4, self->count); i++) {
            vec steps = (vec_load(self->values + i * VEC_LANES) - best.offset) * inverse;
            vec_ints code =
                __builtin_convertvector(nearest_step(self, steps) - self->lowest, vec_ints);
            four |= (vec_bits)(code & is_row) << (i % 4 * 8);
        }
        write_quad(to + layout.group_header + first / CAIRN_CHUNK * layout.chunk + lane * 4,
                   first % CAIRN_CHUNK / 4, format->bits, four);
    }
}

bool ISA(quantize_panel)(char *panel, cairn_matrix values, int64_t rows, int64_t columns,
                         const cairn_weight_format *format, void *scratch) {
    const cairn_panel_layout layout = cairn_layout_of(format);
    const int zero_point = cairn_zero_point(format);
    group self = {.values = scratch,
                  .format = format,
                  .lowest = vec_splat((float)-zero_point),
                  .highest = vec_splat((float)((1 << format->bits) - 1 - zero_point))};
    memset(panel, 0, (size_t)cairn_panel_bytes(format, columns));
    for (int64_t left = 0; left < columns; left += format->group) {
        self.count = cairn_min(format->group, columns - left);
        for (int64_t lane = 0; lane < rows; lane += VEC_LANES) {
            int64_t own_rows = cairn_min(rows - lane, VEC_LANES);
            if (own_rows < VEC_LANES)
                memset(scratch, 0, (size_t)self.count * sizeof(vec));
            widen_block(scratch, VEC_LANES, cairn_transposed(cairn_matrix_from(values, lane, left)),
                        self.count, own_rows);
            fit best = best_fit(&self);
            if (!is_finite(best.error))
                return false;
            write_group(panel + place_of_chunk(&layout, left / CAIRN_CHUNK).group, &self, best,
                        lane, own_rows);
        }
    }
    return true;
}

/* Copies a column of a list to a header. False if a float in it is not finite. */
static bool copy_column(char *to, cairn_matrix list, int64_t rows, int64_t column) {
    int64_t bytes = cairn_dtype_bytes(list.dtype);
    bool is_sound = true;
    for (int64_t row = 0; row < rows; row++) {
        const char *from = cairn_matrix_from(list, row, column).data;
        for (int64_t i = 0; i < bytes; i++)
            to[row * bytes + i] = from[i];
        is_sound &= list.dtype == CAIRN_INT8 || scalar_load_as(from, list.dtype) * 0 == 0;
    }
    return is_sound;
}

static bool copy_codes(char *to, cairn_matrix codes, int64_t rows, int64_t columns, int bits) {
    uint8_t quads[CAIRN_QUADS][CAIRN_PANEL_ROWS][4] = {0};
    bool is_whole = codes.column_stride == 1 && columns == CAIRN_CHUNK;
    for (int64_t row = 0; row < rows; row++) {
        const uint8_t *from = (const uint8_t *)codes.data + row * codes.row_stride;
        for (int64_t quad = 0; is_whole && quad < CAIRN_QUADS; quad++)
            memcpy(quads[quad][row], from + quad * 4, 4);
        for (int64_t i = 0; !is_whole && i < columns; i++)
            quads[i / 4][row][i % 4] = from[i * codes.column_stride];
    }
    vec_bits seen = {0};
    for (int64_t i = 0; i < (int64_t)CAIRN_QUADS * PANEL_VECTORS; i++) {
        vec_bits four;
        memcpy(&four, (const char *)quads + i * VEC_BYTES, sizeof four);
        write_quad(to + i % PANEL_VECTORS * VEC_BYTES, i / PANEL_VECTORS, bits, four);
        seen |= four;
    }
    uint32_t all = 0;
    for (int i = 0; i < VEC_LANES; i++)
        all |= seen[i];
    return (all & ~(0x01010101 * ((1U << bits) - 1))) == 0;
}

bool ISA(pack_panel)(char *panel, const cairn_matrix *lists, int64_t rows, int64_t columns,
                     const cairn_weight_format *format) {
    const cairn_panel_layout layout = cairn_layout_of(format);
    chunk_place place = place_of_chunk(&layout, 0);
    bool is_sound = true;
    memset(panel, 0, (size_t)cairn_panel_bytes(format, columns));
    for (int64_t left = 0; left < columns; left += CAIRN_CHUNK, next_chunk(&place, &layout)) {
        int64_t count = cairn_min(CAIRN_CHUNK, columns - left);
        for (int list = 0; list <= format->has_offsets; list++) {
            if (left % format->group == 0)
                is_sound &=
                    copy_column(panel + place.group + list * layout.group_header / 2,
                                lists[CAIRN_PACK_SCALES + list], rows, left / format->group);
            for (int64_t i = 0; format->subgroup && i * format->subgroup < count; i++)
                copy_column(panel + place.chunk + (list + i) * CAIRN_PANEL_ROWS,
                            lists[CAIRN_PACK_SUBSCALES + list], rows, left / format->subgroup + i);
        }
        is_sound &= copy_codes(panel + place.chunk + layout.chunk_header,
                               cairn_matrix_from(lists[CAIRN_PACK_SOURCE], 0, left), rows, count,
                               format->bits);
    }
    return is_sound;
}
