/* Many rows. A block of b is packed to stay in L2. One panel of `a` at a time is packed to stay in
 * L1, while a tile of sums stays in registers. Packing widens 16-bit floats. */
#include "cpu/simd/product.h"

enum {
    TILE_ROWS = 6,
    /* Two tiles high, so that packing a column-major `a` uses most of each cache line. */
    PANEL_ROWS = 2 * TILE_ROWS,
    TILE_VECTORS = VEC_REGISTERS / 8,
    ROW_STEP = TILE_ROWS / 3, /* a short last panel runs in multiples of this */
    TILE_COLUMNS = TILE_VECTORS * VEC_LANES,
    /* A panel keeps the order that `a` has in memory, so packing it never transposes. */
    ROW_PITCH = CAIRN_PACKED_DEPTH + LINE_FLOATS,
    DEPTH_PITCH = (PANEL_ROWS + VEC_LANES - 1) / VEC_LANES * VEC_LANES,
    PANEL_FLOATS = DEPTH_PITCH * ROW_PITCH,
    MAX_BLOCK_ROWS = 2064, /* bounds the running sums; b is packed again for each such block */
    MAX_BLOCK_COLUMNS = 512,
    STEPS_PER_FETCH = 4,
    MAX_FETCHES = 1024
};

/* Lines that the next panel will need. The tiles ask for them a few at a time, as they work. */
typedef struct fetches {
    int64_t count, done;
    const char *lines[MAX_FETCHES];
} fetches;

typedef struct tile {
    const float *a, *b;
    int64_t depth;
    const float *earlier; /* NULL, or the sums of the blocks before this one */
    float *sums;
    int64_t pitch;
    fetches *ahead;
} tile;

ALWAYS_INLINE void add_step(vec sums[TILE_ROWS][TILE_VECTORS], const float *a, const float *b,
                            int rows, int vectors, bool by_depth) {
    vec across[TILE_VECTORS];
    UNROLLED for (int64_t j = 0; j < vectors; j++) across[j] = vec_load(b + j * VEC_LANES);
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        vec down = vec_splat(a[by_depth ? i : i * ROW_PITCH]);
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] =
            vec_fma(down, across[j], sums[i][j]);
    }
}

ALWAYS_INLINE void multiply_tile(const tile *work, int rows, int vectors, bool by_depth) {
    const int64_t a_step = by_depth ? DEPTH_PITCH : 1;
    const float *a = work->a;
    const float *b = work->b;
    fetches *ahead = work->ahead;
    const char *const *line = ahead->lines + ahead->done;
    const char *const *last_line = ahead->lines + ahead->count;
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int64_t j = 0; j < vectors; j++) {
            sums[i][j] = vec_splat(0);
            if (work->earlier)
                vec_fetch(work->earlier, (i * work->pitch + j * VEC_LANES) * 4);
        }
    }
    int64_t left = work->depth;
    for (; left >= STEPS_PER_FETCH; left -= STEPS_PER_FETCH) {
        if (line < last_line)
            vec_fetch(*line++, 0);
        UNROLLED for (int step = 0; step < STEPS_PER_FETCH; step++, a += a_step, b += TILE_COLUMNS)
            add_step(sums, a, b, rows, vectors, by_depth);
    }
    for (; left > 0; left--, a += a_step, b += TILE_COLUMNS)
        add_step(sums, a, b, rows, vectors, by_depth);
    ahead->done = line - ahead->lines;
    const float *earlier = work->earlier;
    float *out = work->sums;
    const int64_t pitch = work->pitch;
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        UNROLLED for (int64_t j = 0; j < vectors; j++) {
            int64_t at = i * pitch + j * VEC_LANES;
            vec_store(out + at, earlier ? vec_load(earlier + at) + sums[i][j] : sums[i][j]);
        }
    }
}

#if VEC_REGISTERS == 32
#define TILE_WIDTHS(ROW, steps) ROW(steps, 1) ROW(steps, 2) ROW(steps, 3) ROW(steps, 4)
#else
#define TILE_WIDTHS(ROW, steps) ROW(steps, 1) ROW(steps, 2)
#endif
#define TILE_SHAPES(ROW) TILE_WIDTHS(ROW, 1) TILE_WIDTHS(ROW, 2) TILE_WIDTHS(ROW, 3)
#define DEFINE_TILES(steps, vectors)                                                               \
    static void by_row_##steps##_##vectors(const tile *work) {                                     \
        multiply_tile(work, (steps)*ROW_STEP, vectors, false);                                     \
    }                                                                                              \
    static void by_depth_##steps##_##vectors(const tile *work) {                                   \
        multiply_tile(work, (steps)*ROW_STEP, vectors, true);                                      \
    }
#define LIST_TILES(steps, vectors)                                                                 \
    [(steps)-1][(vectors)-1] = {by_row_##steps##_##vectors, by_depth_##steps##_##vectors},

TILE_SHAPES(DEFINE_TILES)
static void (*const tiles[3][TILE_VECTORS][2])(const tile *) = {TILE_SHAPES(LIST_TILES)};

ALWAYS_INLINE void pack_b_rows(float *packed, cairn_matrix b, int64_t depth, int64_t columns,
                               cairn_dtype dtype) {
    enum { ROWS_AHEAD = 12 };
    const int64_t bytes = float_bytes(dtype);
    for (int64_t k = 0; k < depth; k++) {
        const char *row = b.data + k * b.row_stride * bytes;
        for (int64_t j = 0; j < columns; j += VEC_LANES) {
            vec_fetch(row, (ROWS_AHEAD * b.row_stride + j) * bytes);
            vec_store(packed + (j - j % TILE_COLUMNS) * depth + k * TILE_COLUMNS + j % TILE_COLUMNS,
                      vec_load_some(row + j * bytes, columns - j, dtype));
        }
    }
}

ALWAYS_INLINE void pack_b_columns(float *packed, cairn_matrix b, int64_t depth, int64_t columns,
                                  cairn_dtype dtype) {
    const int64_t bytes = float_bytes(dtype);
    const int64_t step = b.column_stride * bytes;
    for (int64_t j = 0; j < columns; j += VEC_LANES) {
        float *out = packed + (j - j % TILE_COLUMNS) * depth + j % TILE_COLUMNS;
        for (int64_t k = 0; k < depth; k += VEC_LANES) {
            vec square[VEC_LANES];
            UNROLLED for (int i = 0; i < VEC_LANES; i++) {
                const char *from = b.data + cairn_min(j + i, columns - 1) * step + k * bytes;
                vec_fetch(from, VEC_LANES * step);
                square[i] = vec_load_some(from, depth - k, dtype);
            }
            vec_transpose(square);
            UNROLLED for (int i = 0; i < VEC_LANES; i++) {
                if (k + i < depth)
                    vec_store(out + (k + i) * TILE_COLUMNS, square[i]);
            }
        }
    }
}

/* Into panels of TILE_COLUMNS, each in the order of k, and padded to whole vectors. */
static void pack_b(float *packed, cairn_matrix b, int64_t depth, int64_t columns) {
    if (b.column_stride == 1) {
        WITH_FLOAT_DTYPE(b.dtype, pack_b_rows, packed, b, depth, columns);
    } else if (b.row_stride == 1) {
        WITH_FLOAT_DTYPE(b.dtype, pack_b_columns, packed, b, depth, columns);
    } else {
        memset(packed, 0, (size_t)(cairn_round_up(columns, TILE_COLUMNS) * depth) * sizeof(float));
        for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
            widen_block(packed + j * depth, TILE_COLUMNS, cairn_matrix_from(b, 0, j), depth,
                        cairn_min(TILE_COLUMNS, columns - j));
    }
}

/* `readable` counts the rows of `a` from here on: where they exist, whole vectors load faster. */
ALWAYS_INLINE void pack_a_by_depth(float *panel, cairn_matrix a, int64_t readable, int64_t depth,
                                   cairn_dtype dtype) {
    for (int64_t k = 0; k < depth; k++) {
        UNROLLED for (int i = 0; i < DEPTH_PITCH; i += VEC_LANES)
            vec_store(panel + k * DEPTH_PITCH + i,
                      vec_load_some(a.data + (k * a.column_stride + i) * float_bytes(dtype),
                                    readable - i, dtype));
    }
}

static void pack_a(float *panel, cairn_matrix a, int64_t readable, int64_t depth, bool by_depth) {
    if (by_depth) {
        WITH_FLOAT_DTYPE(a.dtype, pack_a_by_depth, panel, a, readable, depth);
        return;
    }
    int64_t rows = cairn_min(readable, PANEL_ROWS);
    widen_block(panel, ROW_PITCH, a, rows, depth);
    for (int64_t row = rows; row % ROW_STEP != 0; row++)
        memset(panel + row * ROW_PITCH, 0, (size_t)depth * sizeof(float));
}

static void plan_fetches(fetches *ahead, cairn_matrix block, int64_t rows, int64_t columns) {
    if (block.column_stride != 1)
        return;
    int64_t bytes = float_bytes(block.dtype);
    for (int64_t row = 0; row < rows; row++) {
        const char *start = block.data + row * block.row_stride * bytes;
        for (int64_t at = 0; at < columns * bytes && ahead->count < MAX_FETCHES;
             at += CAIRN_CACHE_LINE)
            ahead->lines[ahead->count++] = start + at;
    }
}

static int64_t widest_block(void) {
    int64_t fitting =
        (int64_t)cairn_cpu_l2_size / 2 / (CAIRN_PACKED_DEPTH * (int64_t)sizeof(float));
    return cairn_clamp(fitting - fitting % 64, 64, MAX_BLOCK_COLUMNS);
}

/* Rows of sums are a line longer than they need be, so that they do not share cache sets. */
static int64_t sums_pitch(int64_t width) {
    return cairn_round_up(width, TILE_COLUMNS) + LINE_FLOATS;
}

int64_t ISA(packed_floats)(int64_t rows, int64_t columns, int64_t depth) {
    int64_t pitch = sums_pitch(cairn_min(columns, widest_block()));
    int64_t running = depth > CAIRN_PACKED_DEPTH
                          ? cairn_round_up(cairn_min(rows, MAX_BLOCK_ROWS), PANEL_ROWS)
                          : 0;
    return PANEL_FLOATS + pitch * (cairn_min(depth, CAIRN_PACKED_DEPTH) + PANEL_ROWS + running);
}

typedef struct block {
    const cairn_product *product;
    int64_t top, left, rows, columns, k, depth, pitch;
    float *panel, *strip, *packed, *running;
} block;

static void multiply_panel(const block *self, int64_t row) {
    const cairn_product *product = self->product;
    bool by_depth = product->a.row_stride == 1 && product->a.column_stride != 1;
    bool last = self->k + self->depth == product->depth;
    int64_t top = self->top + row;
    int64_t rows = cairn_min(PANEL_ROWS, self->rows - row);
    pack_a(self->panel, cairn_matrix_from(product->a, top, self->k), product->rows - top,
           self->depth, by_depth);

    fetches ahead;
    ahead.count = ahead.done = 0;
    if (last)
        plan_fetches(&ahead, cairn_matrix_from(product->out, top, self->left), rows, self->columns);
    int64_t next_rows = cairn_min(PANEL_ROWS, self->rows - row - rows);
    if (next_rows > 0 && by_depth)
        plan_fetches(
            &ahead,
            cairn_transposed(cairn_matrix_from(product->a, top + rows + next_rows - 1, self->k)),
            self->depth, 1);
    else if (next_rows > 0)
        plan_fetches(&ahead, cairn_matrix_from(product->a, top + rows, self->k), next_rows,
                     self->depth);

    for (int64_t j = 0; j < self->columns; j += TILE_COLUMNS) {
        int64_t vectors = cairn_ceil_div(cairn_min(self->columns - j, TILE_COLUMNS), VEC_LANES);
        for (int64_t i = 0; i < rows; i += TILE_ROWS) {
            int64_t at = (row + i) * self->pitch + j;
            tile work = {.a = self->panel + (by_depth ? i : i * ROW_PITCH),
                         .b = self->packed + j * self->depth,
                         .depth = self->depth,
                         .earlier = self->k > 0 ? self->running + at : NULL,
                         .sums = last ? self->strip + i * self->pitch + j : self->running + at,
                         .pitch = self->pitch,
                         .ahead = &ahead};
            tiles[(cairn_min(rows - i, TILE_ROWS) - 1) / ROW_STEP][vectors - 1][by_depth](&work);
        }
    }
    if (last)
        ISA(finish_block)(product, top, self->left, self->strip, self->pitch, rows, self->columns);
}

void ISA(multiply_packed)(const cairn_product *product, float *scratch) {
    int64_t blocks = cairn_ceil_div(product->columns, widest_block());
    int64_t width = cairn_round_up(cairn_ceil_div(product->columns, blocks), TILE_COLUMNS);
    block self = {.product = product, .pitch = sums_pitch(width), .panel = scratch};
    self.strip = scratch + PANEL_FLOATS;
    self.packed = self.strip + PANEL_ROWS * self.pitch;
    self.running = self.packed + cairn_min(product->depth, CAIRN_PACKED_DEPTH) * self.pitch;
    for (self.top = 0; self.top < product->rows; self.top += MAX_BLOCK_ROWS) {
        self.rows = cairn_min(MAX_BLOCK_ROWS, product->rows - self.top);
        for (self.left = 0; self.left < product->columns; self.left += width) {
            self.columns = cairn_min(width, product->columns - self.left);
            for (self.k = 0; self.k < product->depth; self.k += CAIRN_PACKED_DEPTH) {
                self.depth = cairn_min(CAIRN_PACKED_DEPTH, product->depth - self.k);
                pack_b(self.packed, cairn_matrix_from(product->b, self.k, self.left), self.depth,
                       self.columns);
                for (int64_t row = 0; row < self.rows; row += PANEL_ROWS)
                    multiply_panel(&self, row);
            }
        }
    }
}
