/* Winograd's F(4x4, 3x3): 36 products give 16 outputs, for which the direct method takes 144.
 *
 * The weight is transformed here, a block at a time. A stored transform would be four times its
 * size, and reading that from memory costs more than making it. */
#include "cpu/simd/convolution/parts.h"
#include "cpu/simd/gemm/pack.h"

enum {
    SIDE = 4,
    POINTS = 6,
    PRODUCTS = POINTS * POINTS,
    TAPS = 9,
    /* The channels that are summed together, which fixes the bits. */
    K_BLOCK = 64,
    /* With a line to spare, the planes of the 36 products do not share cache sets. */
    WEIGHT_PLANE = K_BLOCK * TILE_COLUMNS + LINE_FLOATS
};

/* The points are 0, A, -A, B, -B and infinity. These have a third of the error of 1 and 2. */
#define A 0.625F
#define B 1.5F

typedef struct transformed {
    const cairn_winograd *work;
    int64_t down, across, squares;
    int64_t input_plane, sums_plane;
    float *inputs;  /* [block of channels][product][square][channel] */
    float *sums;    /* [product][square][column of a strip] */
    float *weights; /* [one row of products][channel][column of a strip] */
    float *packed;  /* a block of a weight that is not read in place */
} transformed;

/* A block of channels of one strip of the weight. The pitches count floats. */
typedef struct weight_block {
    const float *data;
    int64_t channel_pitch, tap_pitch;
} weight_block;

ALWAYS_INLINE vec times_plus(float factor, vec x, vec y) {
    return vec_fma(vec_splat(factor), x, y);
}

ALWAYS_INLINE void transform_input(vec d[POINTS]) {
    vec even_a = times_plus(-B * B, d[2], d[4]);
    vec odd_a = times_plus(-B * B, d[1], d[3]);
    vec even_b = times_plus(-A * A, d[2], d[4]);
    vec odd_b = times_plus(-A * A, d[1], d[3]);
    d[0] = times_plus(A * A * B * B, d[0], times_plus(-A * A - B * B, d[2], d[4]));
    d[5] = times_plus(A * A * B * B, d[1], times_plus(-A * A - B * B, d[3], d[5]));
    d[1] = times_plus(A, odd_a, even_a);
    d[2] = times_plus(-A, odd_a, even_a);
    d[3] = times_plus(B, odd_b, even_b);
    d[4] = times_plus(-B, odd_b, even_b);
}

/* Three taps' polynomial at one of the points. */
ALWAYS_INLINE vec transform_taps(const vec g[3], int point) {
    if (point == 0 || point == POINTS - 1)
        return g[point ? 2 : 0];
    const float size = point <= 2 ? A : B;
    return times_plus(point % 2 ? size : -size, g[1], times_plus(size * size, g[2], g[0]));
}

/* Leaves four outputs first. Lagrange's denominators are here, where they cost least. */
ALWAYS_INLINE void transform_output(vec m[POINTS]) {
    const float for_a = 1 / (2 * A * A * (A * A - B * B));
    const float for_b = 1 / (2 * B * B * (B * B - A * A));
    vec even_a = (m[1] + m[2]) * for_a;
    vec odd_a = (m[1] - m[2]) * (for_a * A);
    vec even_b = (m[3] + m[4]) * for_b;
    vec odd_b = (m[3] - m[4]) * (for_b * B);
    m[0] = times_plus(1 / (A * A * B * B), m[0], even_a + even_b);
    m[1] = odd_a + odd_b;
    m[2] = times_plus(A * A, even_a, even_b * (B * B));
    m[3] = times_plus(A * A, odd_a, times_plus(B * B, odd_b, m[5]));
}

static void transform_patch(float *to, int64_t plane, const float *from, int64_t row_pitch,
                            int64_t pitch) {
    vec columns[POINTS][POINTS];
    UNROLLED for (int64_t x = 0; x < POINTS; x++) {
        UNROLLED for (int64_t y = 0; y < POINTS; y++) columns[x][y] =
            vec_load(from + y * row_pitch + x * pitch);
        transform_input(columns[x]);
    }
    UNROLLED for (int64_t y = 0; y < POINTS; y++) {
        vec row[POINTS];
        UNROLLED for (int x = 0; x < POINTS; x++) row[x] = columns[x][y];
        transform_input(row);
        UNROLLED for (int x = 0; x < POINTS; x++, to += opaque(plane)) vec_store(to, row[x]);
    }
}

static void transform_inputs(const transformed *self, int64_t first, int64_t channels) {
    const cairn_winograd *work = self->work;
    const int64_t row_pitch = (self->across * SIDE + 2) * work->pitch;
    float *to = self->inputs + first / K_BLOCK * PRODUCTS * self->input_plane;
    for (int64_t row = 0; row < work->images * self->down; row++) {
        const float *from = work->staged + (row * SIDE + row / self->down * 2) * row_pitch + first;
        for (int64_t x = 0; x < self->across; x++, to += K_BLOCK, from += SIDE * work->pitch)
            for (int64_t c = 0; c < channels; c += VEC_LANES)
                transform_patch(to + c, self->input_plane, from + c, row_pitch, work->pitch);
    }
    /* The rest of a short tile's rows. */
    for (int64_t product = 0; product < PRODUCTS && self->squares % ROW_STEP; product++)
        memset(to + product * self->input_plane, 0, K_BLOCK * sizeof(float));
}

ALWAYS_INLINE void transform_weight_row(float *to, weight_block from, int64_t channels,
                                        int64_t width, int point) {
    for (int64_t c = 0; c < channels; c++, to += TILE_COLUMNS, from.data += from.channel_pitch) {
        for (int64_t j = 0; j < width; j += VEC_LANES) {
            vec row[3];
            UNROLLED for (int64_t x = 0; x < 3; x++) {
                vec column[3];
                UNROLLED for (int64_t y = 0; y < 3; y++) column[y] =
                    vec_load(from.data + (3 * y + x) * from.tap_pitch + j);
                row[x] = transform_taps(column, point);
            }
            UNROLLED for (int64_t x = 0; x < POINTS; x++)
                vec_store(to + x * WEIGHT_PLANE + j, transform_taps(row, (int)x));
        }
    }
}

static void transform_weights(float *to, weight_block from, int64_t channels, int64_t width,
                              int point) {
    UNROLLED for (int constant = 0; constant < POINTS; constant++) {
        if (constant == point)
            transform_weight_row(to, from, channels, width, constant);
    }
}

/* The strip that starts at column `left`. */
static cairn_matrix strip_of(const cairn_winograd *work, int64_t left) {
    cairn_matrix strip = cairn_matrix_from(work->weight, 0, left);
    if (!work->is_packed)
        return strip;
    return (cairn_matrix){strip.data, strip.dtype, cairn_min(TILE_COLUMNS, work->columns - left),
                          1};
}

static weight_block packed_block(const cairn_winograd *work, int64_t left, int64_t first) {
    cairn_matrix strip = strip_of(work, left);
    int64_t channel_pitch = (work->taps_are_inner ? TAPS : 1) * strip.row_stride;
    return (weight_block){(const float *)strip.data + first * channel_pitch, channel_pitch,
                          (work->taps_are_inner ? 1 : work->channels) * strip.row_stride};
}

static weight_block read_weights(const transformed *self, int64_t left, int64_t width,
                                 int64_t first, int64_t channels) {
    const cairn_winograd *work = self->work;
    if ((work->is_packed || work->is_part_of_strip) && width % VEC_LANES == 0)
        return packed_block(work, left, first);
    cairn_matrix strip = strip_of(work, left);
    if (work->taps_are_inner) {
        ISA(pack_b)
        (self->packed, cairn_matrix_from(strip, first * TAPS, 0), channels * TAPS, width,
         ONE_FLOAT);
        return (weight_block){self->packed, (int64_t)TAPS * TILE_COLUMNS, TILE_COLUMNS};
    }
    for (int64_t tap = 0; tap < TAPS; tap++)
        ISA(pack_b)
    (self->packed + tap * WEIGHT_PLANE, cairn_matrix_from(strip, tap * work->channels + first, 0),
     channels, width, ONE_FLOAT);
    return (weight_block){self->packed, TILE_COLUMNS, WEIGHT_PLANE};
}

/* The next block of a packed weight is nine runs, which the tiles' calls prefetch in turn. */
static bursts next_bursts(const cairn_winograd *work, weight_block next, int64_t call) {
    enum {
        BURST_BYTES = BURST_LINES * CAIRN_CACHE_LINE,
        CALL_FLOATS = K_BLOCK / BURST_STEPS * BURST_LINES * LINE_FLOATS,
        RUN_CALLS = K_BLOCK * TILE_COLUMNS / CALL_FLOATS
    };
    if (!next.data || call >= (int64_t)TAPS * RUN_CALLS)
        return (bursts){0};
    int64_t gap = work->taps_are_inner ? (int64_t)K_BLOCK * TILE_COLUMNS : next.tap_pitch;
    uintptr_t start = (uintptr_t)next.data +
                      (uintptr_t)(call / RUN_CALLS * gap + call % RUN_CALLS * CALL_FLOATS) * 4;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a short block's runs end outside the weight
    return (bursts){(const char *)start, CAIRN_CACHE_LINE, BURST_BYTES, K_BLOCK / BURST_STEPS};
}

static void prefetch_now(bursts lines) {
    for (int64_t i = 0; i < lines.count * BURST_LINES; i++)
        vec_prefetch(lines.start, i * CAIRN_CACHE_LINE);
}

/* A part of a strip skips lines, which the hardware does not foresee. Each product asks for its
 * share of the next block's. */
static void prefetch_part(weight_block next, int64_t width, int64_t product) {
    enum { ROWS = TAPS * K_BLOCK / PRODUCTS };
    for (int64_t row = product * ROWS; row < (product + 1) * ROWS; row++) {
        const int64_t place = row / TAPS * next.channel_pitch + row % TAPS * next.tap_pitch;
        for (int64_t j = 0; j < width; j += LINE_FLOATS)
            vec_prefetch(next.data, (place + j) * (int64_t)sizeof(float));
    }
}

static void multiply_block(const transformed *self, int64_t left, int64_t width, int64_t first) {
    const cairn_winograd *work = self->work;
    const int64_t channels = cairn_min(K_BLOCK, work->channels - first);
    const weight_block weights = read_weights(self, left, width, first, channels);
    const bool is_last = first + channels == work->channels;
    weight_block next = {0};
    if (work->is_packed && (!is_last || left + width < work->columns))
        next = packed_block(work, is_last ? left + width : left, is_last ? 0 : first + channels);
    register_tile tile = {.a_pitch = K_BLOCK * sizeof(float),
                          .b_pitch = TILE_COLUMNS,
                          .k_size = channels,
                          .earlier_pitch = TILE_COLUMNS,
                          .to_pitch = TILE_COLUMNS,
                          .alpha = 1};
    const float *inputs = self->inputs + first / K_BLOCK * PRODUCTS * self->input_plane;
    for (int64_t product = 0, call = 0; product < PRODUCTS; product++) {
        if (product % POINTS == 0)
            transform_weights(self->weights, weights, channels, width, (int)(product / POINTS));
        if (work->is_part_of_strip && !is_last)
            prefetch_part(packed_block(work, left, first + channels), width, product);
        tile.b = self->weights + product % POINTS * WEIGHT_PLANE;
        for (int64_t row = 0; row < self->squares; row += TILE_ROWS) {
            tile.a = (const char *)(inputs + product * self->input_plane + row * K_BLOCK);
            tile.to = self->sums + product * self->sums_plane + row * TILE_COLUMNS;
            tile.earlier = first > 0 ? tile.to : NULL;
            tile.ahead = next_bursts(work, next, call++);
            if (self->squares <= TILE_ROWS) /* too few calls to fetch it all */
                prefetch_now(next_bursts(work, next, call++));
            int64_t steps = (cairn_min(self->squares - row, TILE_ROWS) - 1) / ROW_STEP;
            ISA(row_major_tiles)[ONE_FLOAT][steps][(width - 1) / VEC_LANES](&tile);
        }
    }
}

/* Writes the square's first `rows` by `columns` outputs. Gives 0 in the lanes where all are
 * finite. */
static vec write_square(const transformed *self, float *to, const float *from, vec bias,
                        int64_t rows, int64_t columns) {
    const int64_t pitch = self->work->to_pitch;
    const int64_t row_pitch = self->work->width * pitch;
    const int64_t plane = self->sums_plane;
    vec lines[POINTS][POINTS];
    vec check = vec_splat(0);
    UNROLLED for (int y = 0; y < POINTS; y++) {
        UNROLLED for (int x = 0; x < POINTS; x++, from += opaque(plane)) lines[y][x] =
            vec_load(from);
        transform_output(lines[y]);
    }
    UNROLLED for (int64_t x = 0; x < SIDE; x++) {
        vec column[POINTS];
        UNROLLED for (int y = 0; y < POINTS; y++) column[y] = lines[y][x];
        transform_output(column);
        check += ((column[0] + column[1]) + (column[2] + column[3])) * 0;
        UNROLLED for (int64_t y = 0; y < SIDE; y++) {
            if (y < rows && x < columns)
                vec_store(to + y * row_pitch + x * pitch, column[y] + bias);
        }
    }
    return check;
}

static vec write_outputs(const transformed *self, int64_t left, int64_t width) {
    const cairn_winograd *work = self->work;
    const float *from = self->sums;
    vec check = vec_splat(0);
    for (int64_t row = 0; row < work->images * self->down; row++) {
        int64_t y = row % self->down * SIDE;
        float *to = work->to + (row / self->down * work->height + y) * work->width * work->to_pitch;
        for (int64_t x = 0; x < work->width; x += SIDE, from += TILE_COLUMNS)
            for (int64_t j = 0; j < width; j += VEC_LANES)
                check += write_square(self, to + x * work->to_pitch + left + j, from + j,
                                      work->bias ? vec_load(work->bias + left + j) : vec_splat(0),
                                      work->height - y, work->width - x);
    }
    return check;
}

/* Gives the floats that the scratch needs. */
static int64_t size_planes(transformed *self, int64_t channels) {
    int64_t rows = cairn_round_up(self->squares, ROW_STEP);
    self->input_plane = rows * K_BLOCK + LINE_FLOATS;
    self->sums_plane = rows * TILE_COLUMNS + LINE_FLOATS;
    return (int64_t)(TAPS + POINTS) * WEIGHT_PLANE +
           PRODUCTS * (self->sums_plane + cairn_ceil_div(channels, K_BLOCK) * self->input_plane);
}

size_t ISA(winograd_scratch_size)(int64_t squares, int64_t channels) {
    return (size_t)size_planes(&(transformed){.squares = squares}, channels) * sizeof(float);
}

bool ISA(winograd)(const cairn_winograd *work, float *scratch) {
    transformed self = {.work = work,
                        .down = cairn_ceil_div(work->height, SIDE),
                        .across = cairn_ceil_div(work->width, SIDE)};
    self.squares = work->images * self.down * self.across;
    size_planes(&self, work->channels);
    self.packed = scratch;
    self.weights = self.packed + (int64_t)TAPS * WEIGHT_PLANE;
    self.sums = self.weights + (int64_t)POINTS * WEIGHT_PLANE;
    self.inputs = self.sums + PRODUCTS * self.sums_plane;
    vec check = vec_splat(0);
    for (int64_t left = 0; left < work->columns; left += TILE_COLUMNS) {
        int64_t width = cairn_min(TILE_COLUMNS, work->columns - left);
        for (int64_t first = 0; first < work->channels; first += K_BLOCK) {
            if (left == 0)
                transform_inputs(&self, first, cairn_min(K_BLOCK, work->channels - first));
            multiply_block(&self, left, width, first);
        }
        check += write_outputs(&self, left, width);
    }
    return vec_sum(check) == 0;
}
