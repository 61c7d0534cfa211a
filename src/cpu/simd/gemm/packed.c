/* The GEMM for many rows. A block of b is packed to stay in L2, and is multiplied by one panel of
 * `a` after another. Where packing b would transpose much more data than `a` has, the output's
 * transpose is computed instead, which reads b in place and changes no bit. K counts words
 * here, except in a cairn_gemm. */
#include "cpu/simd/gemm/pack.h"
#include "cpu/simd/gemm/paths.h"

enum {
    MAX_BLOCK_ROWS = 2112, /* bounds the running sums; b is packed again for each such block */
    MAX_BLOCK_COLUMNS = 512,
    LEAST_BLOCK_FLOATS = 64 * CAIRN_PACKED_K_BLOCK,
    /* The rows of a transposed GEMM that are written out together. */
    BAND_ROWS = 8 * PANEL_ROWS,
    BAND_PITCH = BAND_ROWS + LINE_FLOATS,
    /* Up to this many rows read b so few times that packing it costs more than it saves. */
    MOST_ROWS_FOR_B_IN_PLACE = 48,
    /* A packed b's next block is prefetched evenly over the last so many rows of this one. */
    PREFETCHING_ROWS = 20 * PANEL_ROWS,
    MOST_SHALLOW_WORDS = 128,
    /* A shallow GEMM's epilogue takes at least so many results at a time. */
    LEAST_REPORTED_FLOATS = 1536,
    /* Rows that are a multiple of this apart share a set of L1, which cannot hold a panel's. */
    L1_WAY_BYTES = 4096
};

_Static_assert(MAX_BLOCK_ROWS % BAND_ROWS == 0, "a band lies in one block");

/* A rectangle of cache lines to prefetch. Each microkernel call takes a part, and a burst runs
 * across. */
typedef struct prefetches {
    const char *start;
    int64_t across, gap, down, step;
    int64_t done_across, done_down;
} prefetches;

typedef struct block {
    cairn_gemm gemm;                /* as it is computed, which may be transposed */
    const cairn_gemm *untransposed; /* as it was given, if it is transposed; otherwise NULL */
    word_format format;
    int64_t words; /* all of K */
    int64_t top, left, k, rows, columns, k_size, pitch;
    int64_t packed_from;    /* the columns before this one are read in place */
    int64_t direct_columns; /* the microkernel writes so many straight to the output */
    bool column_major;
    float *panel, *strip, *band, *packed, *running;
    prefetches next_a, next_b;
    int64_t next_k, next_left; /* where the next block starts */
    int64_t prefetching_from;  /* the first row whose tiles prefetch it, if b is packed */
} block;

/* Whether its rows are contiguous 32-bit words. */
static bool is_plain(cairn_matrix matrix) {
    return cairn_dtype_bytes(matrix.dtype) == 4 && matrix.column_stride == 1;
}

/* The elements in `words` words from word `k` on. */
static int64_t elements_in(const block *self, int64_t k, int64_t words) {
    int64_t depth = word_depth(self->format);
    return cairn_min(words * depth, self->gemm.k_size - k * depth);
}

static cairn_matrix b_from(const block *self, int64_t k, int64_t column) {
    return cairn_matrix_from(self->gemm.b, k * word_depth(self->format), column);
}

/* The part from word k on of a packed b's strip that starts at `column`. Words of several elements
 * pass for floats. */
static cairn_matrix strip_from(const block *self, int64_t k, int64_t column) {
    int64_t width = cairn_min(TILE_COLUMNS, self->gemm.columns - column);
    cairn_matrix strip = {b_from(self, 0, column).data,
                          self->format == ONE_FLOAT ? self->gemm.b.dtype : CAIRN_FLOAT32, width, 1};
    return cairn_matrix_from(strip, k, 0);
}

static int64_t block_floats(void) {
    return cairn_clamp(l2_floats(), LEAST_BLOCK_FLOATS,
                       MAX_BLOCK_COLUMNS * (int64_t)CAIRN_PACKED_K_BLOCK);
}

static int64_t widest_block(int64_t floats, int64_t k_size) {
    return cairn_min(floats / cairn_min(k_size, CAIRN_PACKED_K_BLOCK) / 64 * 64, MAX_BLOCK_COLUMNS);
}

/* Rows of sums are a line longer than they need be, so that they do not share cache sets. */
static int64_t sums_pitch(int64_t width) {
    return cairn_round_up(width, cairn_max(TILE_COLUMNS, LINE_FLOATS)) + LINE_FLOATS;
}

static int64_t floats_for(int64_t rows, int64_t columns, int64_t k_size, bool is_transposed) {
    int64_t pitch = sums_pitch(cairn_min(columns, MAX_BLOCK_COLUMNS));
    int64_t running = cairn_round_up(cairn_min(rows, MAX_BLOCK_ROWS), PANEL_ROWS) *
                      sums_pitch(cairn_min(columns, widest_block(block_floats(), k_size)));
    return PANEL_FLOATS + pitch * (is_transposed ? BAND_ROWS + BAND_PITCH : PANEL_ROWS) +
           cairn_min(block_floats(), pitch * k_size) +
           (k_size > CAIRN_PACKED_K_BLOCK ? running : 0);
}

int64_t ISA(packed_floats)(int64_t rows, int64_t columns, int64_t k_size) {
    return cairn_max(cairn_max(floats_for(rows, columns, k_size, false),
                               floats_for(columns, cairn_min(rows, columns), k_size, true)),
                     ISA(streamed_floats)(rows, k_size));
}

/* The cache lines of a matrix's top left corner, if it has contiguous rows or columns. */
static prefetches lines_of(cairn_matrix matrix, int64_t rows, int64_t columns) {
    bool along_rows = matrix.column_stride == 1;
    if (rows <= 0 || (!along_rows && matrix.row_stride != 1))
        return (prefetches){0};
    int64_t bytes = cairn_dtype_bytes(matrix.dtype);
    int64_t runs = along_rows ? rows : columns;
    int64_t stride = (along_rows ? matrix.row_stride : matrix.column_stride) * bytes;
    int64_t skew = (int64_t)((uintptr_t)matrix.data % CAIRN_CACHE_LINE);
    int64_t lines = cairn_ceil_div(skew + (along_rows ? columns : rows) * bytes, CAIRN_CACHE_LINE);
    if (lines <= 2) /* a panel of a column-major `a`: its first line came with the panel before */
        return (prefetches){matrix.data + (lines - 1) * CAIRN_CACHE_LINE - skew,
                            1,
                            stride,
                            cairn_ceil_div(runs, BURST_LINES),
                            BURST_LINES * stride,
                            0,
                            0};
    if (runs <= PANEL_ROWS)
        return (prefetches){matrix.data, runs, stride, lines, CAIRN_CACHE_LINE, 0, 0};
    return (prefetches){matrix.data, lines, CAIRN_CACHE_LINE, runs, stride, 0, 0};
}

static bool take_bursts(prefetches *from, int64_t most, bursts *out) {
    if (from->done_down >= from->down)
        return false;
    *out = (bursts){from->start + from->done_across * from->gap + from->done_down * from->step,
                    from->gap, from->step, cairn_min(most, from->down - from->done_down)};
    from->done_across += BURST_LINES;
    if (from->done_across >= from->across) {
        from->done_across = 0;
        from->done_down += most;
    }
    return true;
}

/* Where a panel's sums go. Those of all of the block's rows are kept only if K takes several
 * blocks. */
static float *sums_of(const block *self, int64_t row) {
    if (self->k_size < self->words)
        return self->running + row * self->pitch;
    return self->strip + (self->untransposed ? row % BAND_ROWS * self->pitch : 0);
}

/* Sets where the register tile at (i, j) of a panel writes its results. */
static void set_destination(const block *self, register_tile *work, int64_t row, int64_t i,
                            int64_t j, bool is_direct) {
    const cairn_gemm *gemm = &self->gemm;
    work->to = sums_of(self, row) + i * self->pitch + j;
    work->to_pitch = self->pitch;
    work->alpha = 1;
    work->bias = NULL;
    if (!is_direct)
        return;
    int64_t top = self->top + row + i;
    work->to_pitch = gemm->out.row_stride;
    work->to = (float *)gemm->out.data + top * work->to_pitch + self->left + j;
    work->alpha = gemm->alpha;
    if (gemm->beta != 0)
        work->bias = (const float *)gemm->bias.data + top * work->bias_pitch + self->left + j;
}

/* Gives a panel of `a`, which it packs unless it can be read in place, and sets its pitch. */
static const char *enter_panel(block *self, register_tile *work, int64_t row, int64_t rows,
                               int64_t k) {
    const cairn_gemm *gemm = &self->gemm;
    const int64_t k_size = work->k_size;
    const word_format format = self->format;
    const int64_t elements = elements_in(self, self->k + k, k_size);
    const cairn_matrix a =
        cairn_matrix_from(gemm->a, self->top + row, (self->k + k) * word_depth(format));
    const int64_t a_step = a.row_stride * factor_bytes(format);
    const bool in_place =
        format != TWO_INT16 && a.dtype == factor_dtype(format) && a.column_stride == 1 &&
        elements == k_size * word_depth(format) && rows % ROW_STEP == 0 &&
        (a_step % L1_WAY_BYTES != 0 || self->columns <= 2 * (int64_t)TILE_COLUMNS);
    if (!in_place)
        ISA(pack_a)
    (self->panel, a, gemm->rows - self->top - row, elements, self->column_major, format);
    self->next_a = row + rows < self->rows
                       ? lines_of(cairn_matrix_from(a, rows, 0),
                                  cairn_min(PANEL_ROWS, self->rows - row - rows), elements)
                       : (prefetches){0};
    work->a_pitch = in_place ? a_step : ROW_PITCH * (int64_t)sizeof(float);
    return in_place ? a.data : (const char *)self->panel;
}

/* Points the register tile at the strip of b that starts at the block's column j. */
static void set_strip(const block *self, register_tile *work, int64_t k, int64_t j) {
    const cairn_gemm *gemm = &self->gemm;
    work->b_pitch = TILE_COLUMNS;
    if (j >= self->packed_from) {
        work->b = self->packed + (j - self->packed_from) * self->k_size + k * TILE_COLUMNS;
    } else if (gemm->b_is_packed) {
        cairn_matrix strip = strip_from(self, self->k + k, self->left + j);
        work->b_pitch = strip.row_stride;
        work->b = (const float *)strip.data;
    } else {
        work->b_pitch = gemm->b.row_stride;
        work->b = (const float *)b_from(self, self->k + k, self->left + j).data;
    }
}

/* The tiles of a block's last rows share the prefetching of a packed b's next block, which so
 * streams from memory at an even, low rate. This gives the bytes between their prefetches, or 0. */
static int64_t run_gap(const block *self, int64_t row, int64_t k, int64_t prefetches_a_tile) {
    const int64_t words = cairn_min(self->words - self->next_k - k, CAIRN_PACKED_K_BLOCK);
    const int64_t count =
        cairn_ceil_div(self->rows - self->prefetching_from, TILE_ROWS) * prefetches_a_tile;
    if (!self->gemm.b_is_packed || self->next_left >= self->gemm.columns ||
        row < self->prefetching_from || words <= 0 || count == 0)
        return 0;
    const int64_t bytes = words * TILE_COLUMNS * float_bytes(strip_from(self, 0, 0).dtype);
    return cairn_min((uint32_t)(bytes + count - 1) / (uint32_t)count, CAIRN_CACHE_LINE);
}

/* Multiplies one panel over one K block, which is summed by itself. */
static void multiply_panel(block *self, int64_t row, int64_t k, int64_t direct_columns) {
    const cairn_gemm *gemm = &self->gemm;
    const cairn_indirect_matrix *indirect = gemm->indirect;
    const int64_t rows = cairn_min(PANEL_ROWS, self->rows - row);
    const int64_t k_size = cairn_min(CAIRN_PACKED_K_BLOCK, self->k_size - k);
    const int64_t burst_count = cairn_ceil_div(k_size, BURST_STEPS);
    const word_format format = self->format;
    /* Fetched any sooner, the next block would push this one out of the cache. */
    const bool prefetches_b = self->rows - row <= 3 * (int64_t)PANEL_ROWS;
    register_tile work = {.steps = indirect ? indirect->steps + self->k + k : NULL,
                          .k_size = k_size,
                          .earlier_pitch = self->pitch,
                          .bias_pitch = gemm->bias.row_stride,
                          .beta = gemm->beta};
    const char *panel =
        indirect ? (const char *)indirect->data : enter_panel(self, &work, row, rows, k);
    tile_shapes *tiles = indirect             ? &ISA(indirect_tiles)[format]
                         : self->column_major ? &ISA(column_major_tiles)
                                              : &ISA(row_major_tiles)[format];
    int32_t offsets[PANEL_ROWS]; /* a short tile repeats its last row */
    for (int64_t i = 0; indirect && i < PANEL_ROWS; i++)
        offsets[i] = indirect->rows[self->top + row + cairn_min(i, rows - 1)];
    uint32_t starts[PANEL_ROWS] = {0};
    for (int64_t i = 0; format == FOUR_INT8 && i < rows; i++)
        starts[i] = starting_sum(panel + i * work.a_pitch, k_size);
    const int64_t prefetches_a_tile = k_size / UNROLLED_STEPS * RUN_LINES;
    const int64_t gap = run_gap(self, row, k, prefetches_a_tile);
    const int64_t run_bytes = prefetches_a_tile * gap;
    const float *earlier = self->k + k > 0 ? sums_of(self, row) : NULL;
    for (int64_t j = 0; j < self->columns; j += TILE_COLUMNS) {
        int64_t vectors = cairn_ceil_div(cairn_min(self->columns - j, TILE_COLUMNS), VEC_LANES);
        set_strip(self, &work, k, j);
        work.run_gap = self->next_left + j < gemm->columns ? gap : 0;
        if (work.run_gap)
            work.run = (uintptr_t)strip_from(self, self->next_k + k, self->next_left + j).data +
                       (uintptr_t)((row - self->prefetching_from) / TILE_ROWS * run_bytes);
        for (int64_t i = 0; i < rows; i += TILE_ROWS) {
            work.a = panel + i * (self->column_major ? (int64_t)sizeof(float) : work.a_pitch);
            work.starts = starts + i;
            work.rows = offsets + i;
            work.earlier = earlier ? earlier + i * self->pitch + j : NULL;
            set_destination(self, &work, row, i, j, j < direct_columns);
            if (!take_bursts(&self->next_a, burst_count, &work.ahead) &&
                !(prefetches_b && take_bursts(&self->next_b, burst_count, &work.ahead)))
                work.ahead.count = 0;
            int64_t steps = (cairn_min(rows - i, TILE_ROWS) - 1) / ROW_STEP;
            (*tiles)[steps][vectors - 1](&work);
            work.run += (uintptr_t)run_bytes;
        }
    }
}

static void finish_band(const block *self, int64_t end) {
    int64_t row = (end - 1) / BAND_ROWS * BAND_ROWS;
    cairn_matrix sums = {(char *)sums_of(self, row), CAIRN_FLOAT32, 1, self->pitch};
    widen_block(self->band, BAND_PITCH, sums, self->columns, end - row);
    ISA(finish_block)
    (self->untransposed, self->left, self->top + row, self->band, BAND_PITCH, self->columns,
     end - row);
}

/* With a short K, setting each panel up would cost much of its time. So if `a` is read in place and
 * all of b is in the cache, the whole panels run in this plain loop. Gives the rows that it took.
 */
static int64_t multiply_shallow(const block *self) {
    const cairn_gemm *gemm = &self->gemm;
    const cairn_indirect_matrix *indirect = gemm->indirect;
    if (self->words > MOST_SHALLOW_WORDS || self->format != ONE_FLOAT || self->untransposed ||
        self->columns < gemm->columns ||
        !(indirect || (is_plain(gemm->a) && gemm->a.row_stride <= MOST_SHALLOW_WORDS)))
        return 0;
    const int64_t end = self->rows - self->rows % PANEL_ROWS;
    const int64_t direct = self->direct_columns;
    tile_shapes *tiles =
        indirect ? &ISA(indirect_tiles)[ONE_FLOAT] : &ISA(row_major_tiles)[ONE_FLOAT];
    register_tile work = {.a = indirect ? (const char *)indirect->data : NULL,
                          .steps = indirect ? indirect->steps : NULL,
                          .a_pitch = gemm->a.row_stride * (int64_t)sizeof(float),
                          .k_size = self->words,
                          .bias_pitch = gemm->bias.row_stride,
                          .beta = gemm->beta};
    for (int64_t row = 0, reported = 0; row < end;) {
        for (int64_t j = 0; j < self->columns; j += TILE_COLUMNS) {
            const uint64_t width = (uint64_t)cairn_min(self->columns - j, TILE_COLUMNS);
            set_strip(self, &work, 0, j);
            for (int64_t i = 0; i < PANEL_ROWS; i += TILE_ROWS) {
                if (indirect)
                    work.rows = indirect->rows + self->top + row + i;
                else
                    work.a = gemm->a.data + (self->top + row + i) * work.a_pitch;
                set_destination(self, &work, row, i, j, j < direct);
                (*tiles)[TILE_ROWS / ROW_STEP - 1][(width - 1) / VEC_LANES](&work);
            }
        }
        if (direct < self->columns)
            ISA(write_block)
        (gemm, self->top + row, direct, self->strip + direct, self->pitch, PANEL_ROWS,
         self->columns - direct);
        row += PANEL_ROWS;
        if (gemm->written &&
            (row == end || (row - reported) * self->columns >= LEAST_REPORTED_FLOATS)) {
            gemm->written(gemm->context, self->top + reported, 0, row - reported, self->columns);
            reported = row;
        }
    }
    return end;
}

static void multiply_block(block *self) {
    const cairn_gemm *gemm = &self->gemm;
    const bool is_last = self->k + self->k_size == self->words;
    for (int64_t row = multiply_shallow(self); row < self->rows; row += PANEL_ROWS) {
        int64_t rows = cairn_min(PANEL_ROWS, self->rows - row);
        int64_t direct = is_last && rows % ROW_STEP == 0 ? self->direct_columns : 0;
        for (int64_t k = 0; k < self->k_size; k += CAIRN_PACKED_K_BLOCK)
            multiply_panel(self, row, k, k + CAIRN_PACKED_K_BLOCK >= self->k_size ? direct : 0);
        if (is_last && !self->untransposed) {
            ISA(write_block)
            (gemm, self->top + row, self->left + direct, sums_of(self, row) + direct, self->pitch,
             rows, self->columns - direct);
            if (gemm->written)
                gemm->written(gemm->context, self->top + row, self->left, rows, self->columns);
        } else if (is_last && ((row + rows) % BAND_ROWS == 0 || row + rows == self->rows)) {
            finish_band(self, row + rows);
        }
    }
}

/* Copies the strips of a packed b that need widening or padding. */
static void copy_strips(const block *self) {
    for (int64_t j = self->packed_from; j < self->columns; j += TILE_COLUMNS) {
        cairn_matrix strip = strip_from(self, self->k, self->left + j);
        ISA(pack_b)
        (self->packed + (j - self->packed_from) * self->k_size, strip, self->k_size,
         strip.row_stride, ONE_FLOAT);
    }
}

static void enter_block(block *self, int64_t width, int64_t span) {
    const cairn_gemm *gemm = &self->gemm;
    self->columns = cairn_min(width, gemm->columns - self->left);
    self->k_size = cairn_min(span, self->words - self->k);
    int64_t whole = self->columns - (self->columns % VEC_LANES ? self->columns % TILE_COLUMNS : 0);
    bool is_direct =
        !self->untransposed && is_plain(gemm->out) && (gemm->beta == 0 || is_plain(gemm->bias));
    self->direct_columns = is_direct ? whole : 0;
    /* Rows that lie far apart would share cache sets. */
    bool is_compact = self->k_size * cairn_abs(gemm->b.row_stride) <= block_floats() / 2;
    bool is_in_place = gemm->b_is_packed ? gemm->b.dtype == factor_dtype(self->format)
                                         : is_plain(gemm->b) && is_compact &&
                                               self->rows <= MOST_ROWS_FOR_B_IN_PLACE;
    self->packed_from = is_in_place ? whole : 0;
    if (gemm->b_is_packed)
        copy_strips(self);
    else if (self->packed_from < self->columns)
        ISA(pack_b)
    (self->packed, b_from(self, self->k, self->left + self->packed_from),
     elements_in(self, self->k, self->k_size), self->columns - self->packed_from, self->format);
    bool has_more_k = self->k + span < self->words;
    self->next_k = has_more_k ? self->k + span : 0;
    self->next_left = has_more_k ? self->left : self->left + width;
    self->next_b = self->next_left < gemm->columns && !gemm->b_is_packed
                       ? lines_of(b_from(self, self->next_k, self->next_left),
                                  elements_in(self, self->next_k, span),
                                  cairn_min(width, gemm->columns - self->next_left))
                       : (prefetches){0};
}

/* Computing the transpose means transposing `a` and the output instead of b. */
static bool should_transpose(const cairn_gemm *gemm, int64_t words) {
    return !gemm->indirect && !gemm->b_is_packed && gemm->b.row_stride == 1 &&
           gemm->b.column_stride != 1 && gemm->rows >= VEC_LANES &&
           (double)gemm->rows * (double)(words + gemm->columns) <
               0.8 * (double)gemm->columns * (double)words;
}

void ISA(multiply_packed)(const cairn_gemm *given, float *scratch, word_format format) {
    const int64_t streamed = ISA(multiply_streamed)(given, scratch, format);
    if (streamed == given->columns)
        return;
    block self;
    self.format = format;
    self.next_a = (prefetches){0};
    self.words = cairn_ceil_div(given->k_size, word_depth(format));
    self.untransposed = should_transpose(given, self.words) ? given : NULL;
    self.gemm = self.untransposed ? cairn_gemm_transposed(given) : *given;
    const cairn_gemm *gemm = &self.gemm;
    /* With few rows, the next block of a packed b arrives all the while that this one is in use. */
    bool holds_two = gemm->b_is_packed && gemm->rows <= PREFETCHING_ROWS;
    int64_t floats = cairn_max(block_floats() / (holds_two ? 2 : 1), LEAST_BLOCK_FLOATS);
    int64_t blocks = cairn_ceil_div(gemm->columns, widest_block(floats, self.words));
    int64_t width = cairn_round_up(cairn_ceil_div(gemm->columns, blocks), TILE_COLUMNS);
    int64_t span = cairn_max(floats / width / CAIRN_PACKED_K_BLOCK, 1) * CAIRN_PACKED_K_BLOCK;
    self.column_major = format == ONE_FLOAT && !gemm->indirect && gemm->a.row_stride == 1 &&
                        gemm->a.column_stride != 1;
    self.pitch = sums_pitch(width);
    self.panel = scratch;
    self.strip = scratch + PANEL_FLOATS;
    self.band = self.strip + (self.untransposed ? BAND_ROWS : PANEL_ROWS) * self.pitch;
    self.packed = self.band + (self.untransposed ? BAND_PITCH * self.pitch : 0);
    self.running = self.packed + cairn_min(self.words, span) * width;
    for (self.top = 0; self.top < gemm->rows; self.top += MAX_BLOCK_ROWS) {
        self.rows = cairn_min(MAX_BLOCK_ROWS, gemm->rows - self.top);
        self.prefetching_from =
            cairn_max(self.rows - PREFETCHING_ROWS, 0) / PANEL_ROWS * PANEL_ROWS;
        for (self.left = streamed; self.left < gemm->columns; self.left += width) {
            for (self.k = 0; self.k < self.words; self.k += span) {
                enter_block(&self, width, span);
                multiply_block(&self);
            }
        }
    }
}
