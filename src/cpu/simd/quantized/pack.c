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

/* The values that share a scale, a group or a subgroup, of the rows that a vector holds. */
typedef struct run {
    const float *values; /* [count][VEC_LANES] */
    int64_t count;
    const cairn_weight_format *format;
    vec lowest, highest; /* the steps that a code can stand for */
    vec least, most;     /* of the values */
    vec unit;            /* the inverse of the values' size, which keeps squares in range */
    vec group_scale, group_offset; /* a subgroup's are int8 multiples of these */
} run;

typedef struct fit {
    vec scale, offset, error;
} fit;

ALWAYS_INLINE vec magnitude_of(vec value) {
    return (vec)((vec_bits)value & INT32_MAX);
}

ALWAYS_INLINE vec inverse_of(vec scale) {
    return vec_choose(magnitude_of(scale) > 0x1p-120F, 1 / scale, vec_splat(0));
}

ALWAYS_INLINE vec nearest_between(vec value, vec lowest, vec highest) {
    return vec_round(-vec_max(-vec_max(value, lowest), -highest));
}

ALWAYS_INLINE vec nearest_step(const run *self, vec steps) {
    return nearest_between(steps, self->lowest, self->highest);
}

static vec rounded_to(vec value, cairn_dtype dtype) {
    return dtype == CAIRN_FLOAT32 ? value : vec_widen(vec_narrow(value, dtype), dtype);
}

static vec subfactor(vec value, vec whole) {
    return nearest_between(value * inverse_of(whole), vec_splat(-127), vec_splat(127));
}

/* Beside a much larger subgroup, one step of its scale serves better than none. */
static vec storable_scale(const run *self, vec scale) {
    if (!self->format->subgroup)
        return rounded_to(scale, self->format->scale_dtype);
    vec multiple = subfactor(scale, self->group_scale);
    return vec_choose(multiple == 0, vec_splat(1), multiple) * self->group_scale;
}

static vec storable_offset(const run *self, vec offset) {
    return self->format->subgroup ? subfactor(offset, self->group_offset) * self->group_offset
                                  : rounded_to(offset, self->format->scale_dtype);
}

static void try_fit(const run *self, vec scale, vec offset, fit *best) {
    scale = storable_scale(self, scale);
    offset = storable_offset(self, offset);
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
static void refit(const run *self, fit *best) {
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

static vec furthest_from_zero(const run *self) {
    return vec_choose(self->most > -self->least, self->most, self->least);
}

static vec nearest_to_zero(const run *self) {
    return vec_choose(self->most > -self->least, self->least, self->most);
}

/* The scale with which the codes just span the values. Without offsets, the value furthest from 0
 * takes the side that has one more step. With them, code 0 stands for the end that is nearer to 0,
 * so that an outlier does not make the offsets coarse. */
static vec spanning_scale(const run *self) {
    if (!self->format->has_offsets)
        return furthest_from_zero(self) / self->lowest;
    return furthest_from_zero(self) / self->highest - nearest_to_zero(self) / self->highest;
}

/* Moves the furthest value from beyond the codes' end to well inside it. With more bits clipping
 * pays less, and the moves are longer, so that each gives another bfloat16 scale. */
static void search_scales(const run *self, fit *best) {
    const int first = self->format->bits - 8;
    const float move = self->format->bits == 8 ? 0.75F : 0.25F;
    for (int moves = first; moves <= first + 10; moves++)
        try_fit(self, furthest_from_zero(self) / (self->lowest + (float)moves * move), vec_splat(0),
                best);
}

/* Each end of the values' range may lie beyond the codes' by some thirds of a step. */
static void search_ranges(const run *self, fit *best) {
    const vec span = spanning_scale(self);
    const vec middle = self->least / 2 + self->most / 2;
    try_fit(self, span, nearest_to_zero(self), best); /* which keeps a run of zeros exact */
    for (int near = -1; near <= 2; near++) {
        for (int far = -1; far <= 2; far++) {
            vec scale = storable_scale(
                self, span * (self->highest / (self->highest + (float)(near + far) / 3)));
            try_fit(self, scale, middle - scale * (self->highest / 2 + (float)(far - near) / 6),
                    best);
        }
    }
}

static void enter_run(run *self, const float *values, int64_t count) {
    self->values = values;
    self->count = count;
    self->least = self->most = vec_load(values);
    for (int64_t i = 1; i < count; i++) {
        vec value = vec_load(values + i * VEC_LANES);
        self->least = -vec_max(-self->least, -value);
        self->most = vec_max(self->most, value);
    }
}

/* Its error is not finite if the values are not, or if no scale can be stored for them. */
static fit best_fit(const run *self) {
    fit best = {.error = vec_splat(__builtin_inff())};
    (self->format->has_offsets ? search_ranges : search_scales)(self, &best);
    for (int round = 0; round < 2 && is_finite(best.error); round++)
        refit(self, &best);
    return best;
}

/* The largest subgroup takes a little less than int8's range, which leaves its search some room. */
static void choose_group_factors(run *self, const float *values, int64_t count) {
    vec scale = {0};
    vec offset = {0};
    for (int64_t first = 0; first < count; first += CAIRN_CHUNK) {
        enter_run(self, values + first * VEC_LANES, cairn_min(CAIRN_CHUNK, count - first));
        scale = vec_max(scale, magnitude_of(spanning_scale(self)));
        offset = vec_max(offset, magnitude_of(nearest_to_zero(self)));
    }
    self->group_scale = rounded_to(scale / 124, self->format->scale_dtype);
    self->group_offset = rounded_to(self->format->has_offsets ? offset / 124 : vec_splat(0),
                                    self->format->scale_dtype);
}

/* The part of a panel that a vector's rows write. Lanes past the weight's end write zeros. */
typedef struct lanes {
    int64_t first;
    vec_ints is_row;
} lanes;

static void write_header(char *to, lanes own, vec scale, vec offset,
                         const cairn_weight_format *format) {
    const int64_t bytes = float_bytes(format->scale_dtype);
    for (int64_t list = 0; list <= format->has_offsets; list++) {
        vec factors = vec_choose(own.is_row, list ? offset : scale, vec_splat(0));
        vec_halves halves = vec_narrow(factors, format->scale_dtype);
        memcpy(to + (list * CAIRN_PANEL_ROWS + own.first) * bytes,
               bytes == 4 ? (void *)&factors : (void *)&halves, (size_t)(VEC_LANES * bytes));
    }
}

static void write_subheader(char *to, lanes own, const run *self, fit best) {
    const vec multiples[] = {subfactor(best.scale, self->group_scale),
                             subfactor(best.offset, self->group_offset)};
    for (int64_t list = 0; list <= self->format->has_offsets; list++)
        vec_store_bytes((int8_t *)to + list * CAIRN_PANEL_ROWS + own.first,
                        __builtin_convertvector(multiples[list], vec_ints) & own.is_row);
}

static void write_codes(char *chunks, lanes own, const run *self, fit best) {
    const cairn_panel_layout layout = cairn_layout_of(self->format);
    const vec inverse = inverse_of(best.scale);
    for (int64_t first = 0; first < self->count; first += 4) {
        vec_bits four = {0};
        for (int64_t i = first; i < cairn_min(first + 4, self->count); i++) {
            vec steps = (vec_load(self->values + i * VEC_LANES) - best.offset) * inverse;
            vec_ints code =
                __builtin_convertvector(nearest_step(self, steps) - self->lowest, vec_ints);
            four |= (vec_bits)(code & own.is_row) << (i % 4 * 8);
        }
        write_quad(chunks + first / CAIRN_CHUNK * layout.chunk + layout.chunk_header +
                       own.first * 4,
                   first % CAIRN_CHUNK / 4, self->format->bits, four);
    }
}

static bool quantize_group(char *to, lanes own, const float *values, int64_t count,
                           const cairn_weight_format *format) {
    const cairn_panel_layout layout = cairn_layout_of(format);
    const int zero_point = cairn_zero_point(format);
    const int64_t length = format->subgroup ? format->subgroup : count;
    run self = {.format = format,
                .lowest = vec_splat((float)-zero_point),
                .highest = vec_splat((float)((1 << format->bits) - 1 - zero_point))};
    if (format->subgroup) {
        choose_group_factors(&self, values, count);
        write_header(to, own, self.group_scale, self.group_offset, format);
    }
    for (int64_t first = 0; first < count; first += length) {
        char *chunks = to + layout.group_header + first / CAIRN_CHUNK * layout.chunk;
        enter_run(&self, values + first * VEC_LANES, cairn_min(length, count - first));
        self.unit = inverse_of(vec_max(magnitude_of(furthest_from_zero(&self)), self.group_scale));
        fit best = best_fit(&self);
        if (!is_finite(best.error))
            return false;
        if (format->subgroup)
            write_subheader(chunks, own, &self, best);
        else
            write_header(to, own, best.scale, best.offset, format);
        write_codes(chunks, own, &self, best);
    }
    return true;
}

/* Divides by 32 too, so that the product with a rotated input is unchanged. */
static void rotate_columns(vec *columns, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        columns[i] *= rotation_sign(i) / CAIRN_CHUNK;
    for (int64_t i = 0; i < count; i += CAIRN_CHUNK)
        butterflies(columns + i, CAIRN_CHUNK);
}

bool ISA(quantize_panel)(char *panel, cairn_matrix values, int64_t rows, int64_t columns,
                         const cairn_weight_format *format, void *scratch) {
    const cairn_panel_layout layout = cairn_layout_of(format);
    memset(panel, 0, (size_t)cairn_panel_bytes(format, columns));
    for (int64_t left = 0; left < columns; left += format->group) {
        int64_t count = cairn_min(format->group, columns - left);
        int64_t coded = format->is_rotated ? cairn_round_up(count, CAIRN_CHUNK) : count;
        for (int64_t lane = 0; lane < rows; lane += VEC_LANES) {
            int64_t own_rows = cairn_min(rows - lane, VEC_LANES);
            lanes own = {.first = lane};
            for (int64_t i = 0; i < own_rows; i++)
                own.is_row[i] = -1;
            if (own_rows < VEC_LANES || coded > count)
                memset(scratch, 0, (size_t)coded * sizeof(vec));
            widen_block(scratch, VEC_LANES, cairn_transposed(cairn_matrix_from(values, lane, left)),
                        count, own_rows);
            if (format->is_rotated)
                rotate_columns(scratch, coded);
            if (!quantize_group(panel + place_of_chunk(&layout, left / CAIRN_CHUNK).group, own,
                                scratch, coded, format))
                return false;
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
