/* One thread's part of attention for a few queries, as in flash decoding. It is bound by memory, so
 * a span of keys and values is read once, in place, for all the query heads that share it. Each
 * span has a softmax of its own, and the spans' results are merged in order. */
#include "cpu/simd/attention/rows.h"

enum {
    TILE_ROWS = VEC_REGISTERS == 32 ? 4 : 3, /* queries, of any of the heads */
    TILE_KEYS = 4,
    TILE_VECTORS = 4, /* across the values */
    PAIR = 2 * VEC_LANES,
    SCORES_PITCH = CAIRN_KEY_SPAN + LINE_FLOATS
};

_Static_assert((int)CAIRN_KEY_SPAN <= (int)KEY_BLOCK, "a row holds a span's scores");

/* Rows of keys or values. */
typedef struct rows_at {
    const char *data;
    int64_t step; /* in bytes */
} rows_at;

/* A register tile's queries, and one sweep of theirs over a span's keys or values. */
typedef struct sweep {
    rows_at read, ahead; /* each row that is read prefetches one of `ahead` */
    int64_t keys, width;
    float *scores;
    float *vectors; /* the queries, or the sums of values */
    int64_t pitch;
    float scale;
} sweep;

/* Two vectors' worth of elements. Of bfloat16 they are the even and the odd ones, which takes half
 * the instructions of widening them in order. */
ALWAYS_INLINE void load_pair(vec pair[2], const char *from, cairn_dtype dtype) {
    if (dtype == CAIRN_BFLOAT16) {
        vec_bits both = vec_load_bytes(from, sizeof(vec));
        pair[0] = (vec)(both << 16);
        pair[1] = (vec)(both & 0xFFFF0000);
    } else {
        pair[0] = vec_load_as(from, dtype);
        pair[1] = vec_load_as(from + VEC_LANES * float_bytes(dtype), dtype);
    }
}

/* Stores what has load_pair's order in the usual one. */
ALWAYS_INLINE void store_pair(float *to, const vec pair[2], cairn_dtype dtype) {
    vec_store(to,
              dtype == CAIRN_BFLOAT16 ? VEC_SHUFFLE(pair[0], pair[1], VEC_LOW_HALVES) : pair[0]);
    vec_store(to + VEC_LANES,
              dtype == CAIRN_BFLOAT16 ? VEC_SHUFFLE(pair[0], pair[1], VEC_HIGH_HALVES) : pair[1]);
}

/* Widens a query in load_pair's order, and pads it with zeros to whole vectors. */
static void load_query(float *to, cairn_matrix query, int64_t width) {
    if (width > 0)
        vec_store(to + (width - 1) / VEC_LANES * VEC_LANES, vec_splat(0));
    widen_block(to, 0, query, 1, width);
    for (int64_t k = 0; query.dtype == CAIRN_BFLOAT16 && k + PAIR <= width; k += PAIR) {
        vec low = vec_load(to + k);
        vec high = vec_load(to + k + VEC_LANES);
        vec_store(to + k, VEC_SHUFFLE(low, high, VEC_EVENS));
        vec_store(to + k + VEC_LANES, VEC_SHUFFLE(low, high, VEC_ODDS));
    }
}

ALWAYS_INLINE void prefetch_row(rows_at ahead, int64_t row, int64_t offset, int64_t bytes) {
    UNROLLED for (int64_t line = 0; line < bytes; line += CAIRN_CACHE_LINE)
        vec_prefetch(ahead.data, row * ahead.step + offset + line);
}

/* Leaves each query's products with TILE_KEYS keys as vec_sum_fours does. Keys past the last repeat
 * it. */
ALWAYS_INLINE void score_tile(vec out[TILE_ROWS][VEC_LANES / 4], int part, const sweep *work,
                              int64_t first, int rows, cairn_dtype dtype) {
    const int64_t bytes = float_bytes(dtype);
    const char *keys[TILE_KEYS];
    vec sums[TILE_ROWS][TILE_KEYS];
    UNROLLED for (int j = 0; j < TILE_KEYS; j++) {
        keys[j] = work->read.data + cairn_min(first + j, work->keys - 1) * work->read.step;
        UNROLLED for (int i = 0; i < rows; i++) sums[i][j] = vec_splat(0);
    }
    int64_t k = 0;
    for (; k + PAIR <= work->width; k += PAIR) {
        UNROLLED for (int j = 0; j < TILE_KEYS; j++) {
            vec key[2];
            load_pair(key, keys[j] + k * bytes, dtype);
            prefetch_row(work->ahead, first + j, k * bytes, PAIR * bytes);
            UNROLLED for (int64_t i = 0; i < 2 * (int64_t)rows; i++) sums[i / 2][j] =
                vec_fma(vec_load(work->vectors + i / 2 * work->pitch + k + i % 2 * VEC_LANES),
                        key[i % 2], sums[i / 2][j]);
        }
    }
    for (; k < work->width; k += VEC_LANES) {
        UNROLLED for (int j = 0; j < TILE_KEYS; j++) {
            vec key = vec_load_some(keys[j] + k * bytes, work->width - k, dtype);
            prefetch_row(work->ahead, first + j, k * bytes, 1);
            UNROLLED for (int i = 0; i < rows; i++) sums[i][j] =
                vec_fma(vec_load(work->vectors + i * work->pitch + k), key, sums[i][j]);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) out[i][part] = vec_sum_fours(sums[i]);
}

ALWAYS_INLINE void score_keys(const sweep *given, int rows, cairn_dtype dtype) {
    const sweep work = *given;
    for (int64_t first = 0; first < work.keys; first += VEC_LANES) {
        vec parts[TILE_ROWS][VEC_LANES / 4];
        ROLLED for (int part = 0; part < VEC_LANES / 4; part++)
            score_tile(parts, part, &work, first + (int64_t)part * TILE_KEYS, rows, dtype);
        UNROLLED for (int64_t i = 0; i < rows; i++) vec_store(
            work.scores + i * SCORES_PITCH + first, vec_join_fours(parts[i]) * work.scale);
    }
}

/* Sums TILE_VECTORS whole vectors of the values from column `left` on, or else at most one. */
ALWAYS_INLINE void sum_columns(const sweep *work, int64_t left, int rows, int vectors,
                               cairn_dtype dtype) {
    const int64_t bytes = float_bytes(dtype);
    const int together = vectors > 1 ? 2 : 1;
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows * vectors; i++) sums[i / vectors][i % vectors] = vec_splat(0);
    const char *from = work->read.data + left * bytes;
    for (int64_t key = 0; key < work->keys; key++, from += work->read.step) {
        prefetch_row(work->ahead, key, left * bytes, bytes * vectors * VEC_LANES);
        UNROLLED for (int j = 0; j < vectors; j += together) {
            vec values[2];
            if (vectors > 1)
                load_pair(values, from + bytes * j * VEC_LANES, dtype);
            else
                values[0] = vec_load_some(from, work->width - left, dtype);
            UNROLLED for (int64_t i = 0; i < rows; i++) {
                vec weight = vec_splat(work->scores[i * SCORES_PITCH + key]);
                UNROLLED for (int n = 0; n < together; n++) sums[i][j + n] =
                    vec_fma(weight, values[n], sums[i][j + n]);
            }
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        float *to = work->vectors + i * work->pitch + left;
        if (vectors == 1)
            vec_store(to, sums[i][0]);
        UNROLLED for (int64_t j = 0; j + 1 < vectors; j += 2)
            store_pair(to + j * VEC_LANES, &sums[i][j], dtype);
    }
}

ALWAYS_INLINE void sum_values(const sweep *given, int rows, cairn_dtype dtype) {
    enum { COLUMNS = TILE_VECTORS * VEC_LANES };
    const sweep work = *given;
    int64_t left = 0;
    for (; left + COLUMNS <= work.width; left += COLUMNS)
        sum_columns(&work, left, rows, TILE_VECTORS, dtype);
    for (; left < work.width; left += VEC_LANES)
        sum_columns(&work, left, rows, 1, dtype);
}

#if VEC_REGISTERS == 32
#define TILE_HEIGHTS(ROW) ROW(1) ROW(2) ROW(3) ROW(4)
#else
#define TILE_HEIGHTS(ROW) ROW(1) ROW(2) ROW(3)
#endif
#define DEFINE_SWEEPS(rows)                                                                        \
    static void score_keys_##rows(const sweep *work, cairn_dtype dtype) {                          \
        WITH_FLOAT_DTYPE(dtype, score_keys, work, rows);                                           \
    }                                                                                              \
    static void sum_values_##rows(const sweep *work, cairn_dtype dtype) {                          \
        WITH_FLOAT_DTYPE(dtype, sum_values, work, rows);                                           \
    }
#define LIST_SWEEPS(rows) {score_keys_##rows, sum_values_##rows},

TILE_HEIGHTS(DEFINE_SWEEPS)
static const struct {
    void (*score_keys)(const sweep *work, cairn_dtype dtype);
    void (*sum_values)(const sweep *work, cairn_dtype dtype);
} sweeps[TILE_ROWS] = {TILE_HEIGHTS(LIST_SWEEPS)};

/* The sizes of an op. A group's rows are the queries of all the heads that share its keys. */
typedef struct sizes {
    int64_t groups, sharing, queries, rows, width, value_width;
    /* A row's partial result is its sum of values, padded, and then its peak and its total. */
    int64_t peak_at, pitch;
} sizes;

static sizes sizes_of(const cairn_op *op) {
    const int64_t *query = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape;
    const int64_t *value = cairn_op_tensor(op, CAIRN_ATTENTION_VALUE)->shape;
    int64_t sharing = query[1] / value[1];
    int64_t peak_at = cairn_round_up(value[3], LINE_FLOATS);
    return (sizes){value[1], sharing,  query[2], sharing * query[2],
                   query[3], value[3], peak_at,  peak_at + LINE_FLOATS};
}

static query_index index_of(const sizes *size, int64_t group, int64_t row) {
    return (query_index){group / size->groups,
                         group % size->groups * size->sharing + row / size->queries,
                         row % size->queries};
}

static rows_at rows_of(const cairn_op *op, int operand, const sizes *size, cairn_key_span span) {
    cairn_matrix matrix = head_matrix(op, operand, span.group / size->groups,
                                      span.group % size->groups, span.index * CAIRN_KEY_SPAN);
    return (rows_at){matrix.data, matrix.row_stride * float_bytes(matrix.dtype)};
}

static size_t scratch_size(const cairn_op *op) {
    return (size_t)(SCORES_PITCH + cairn_round_up(sizes_of(op).width, LINE_FLOATS)) * TILE_ROWS *
           sizeof(float);
}

static size_t partial_size(const cairn_op *op) {
    sizes size = sizes_of(op);
    return (size_t)(size.rows * size.pitch) * sizeof(float);
}

/* Along an axis where the mask does not move, its last row stands for all. */
static int64_t first_distinct(const cairn_op *op, int axis) {
    bool moves = cairn_op_has(op, CAIRN_ATTENTION_MASK) &&
                 cairn_broadcast_stride(cairn_op_tensor(op, CAIRN_ATTENTION_MASK), 4, axis) != 0;
    return moves ? 0 : cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape[axis] - 1;
}

static int64_t keys_in_use(const cairn_op *op) {
    const int64_t *shape = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape;
    int64_t keys = cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->shape[2];
    int64_t end = 0;
    query_index at;
    for (at.batch = first_distinct(op, 0); at.batch < shape[0]; at.batch++)
        for (at.head = first_distinct(op, 1); at.head < shape[1]; at.head++)
            for (at.query = shape[2] - 1; at.query >= first_distinct(op, 2); at.query--)
                end = ISA(end_of_seen)(op, at, end, keys);
    return end;
}

/* Hidden keys have a weight of exactly 0, so it changes no bit where a sweep stops among them. */
ALWAYS_INLINE void sweep_span(const cairn_op *op, cairn_key_span span, const cairn_key_span *next,
                              int64_t in_use, float *partial, void *scratch, bool reads_values) {
    const sizes size = sizes_of(op);
    const cairn_dtype dtype = cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->dtype;
    const rows_at keys = rows_of(op, CAIRN_ATTENTION_KEY, &size, span);
    const rows_at values = rows_of(op, CAIRN_ATTENTION_VALUE, &size, span);
    const int64_t left = span.index * CAIRN_KEY_SPAN;
    const int64_t height = cairn_ceil_div(size.rows, cairn_ceil_div(size.rows, TILE_ROWS));
    const int64_t query_pitch = cairn_round_up(size.width, LINE_FLOATS);
    float *scores = scratch;
    float *queries = scores + (int64_t)TILE_ROWS * SCORES_PITCH;
    for (int64_t top = 0; top < size.rows; top += height, partial += height * size.pitch) {
        int64_t rows = cairn_min(height, size.rows - top);
        query_index at[TILE_ROWS];
        int64_t end = left;
        for (int64_t i = 0; i < rows; i++) {
            at[i] = index_of(&size, span.group, top + i);
            end = ISA(end_of_seen)(op, at[i], end, cairn_min(left + CAIRN_KEY_SPAN, in_use));
            load_query(queries + i * query_pitch, query_row(op, CAIRN_ATTENTION_QUERY, at[i]),
                       size.width);
        }
        sweep work = {keys,   values,  end - left,  size.width,
                      scores, queries, query_pitch, op->attention.scale};
        sweeps[rows - 1].score_keys(&work, dtype);
        for (int64_t i = 0; i < rows; i++) {
            float *peak = partial + i * size.pitch + size.peak_at;
            peak[0] = -__builtin_inff();
            const score_rows row = {scores + i * SCORES_PITCH, 1, work.keys, 0};
            ISA(mask_scores)(op, at[i], left, row);
            ISA(weigh_scores)(row, &peak[0], &peak[1]);
        }
        if (!reads_values)
            continue;
        work.read = values;
        work.ahead = next ? rows_of(op, CAIRN_ATTENTION_KEY, &size, *next) : values;
        work.width = size.value_width;
        work.vectors = partial;
        work.pitch = size.pitch;
        sweeps[rows - 1].sum_values(&work, dtype);
    }
}

static void attend_span(const cairn_op *op, cairn_key_span span, const cairn_key_span *next,
                        int64_t in_use, float *partial, void *scratch) {
    sweep_span(op, span, next, in_use, partial, scratch, true);
}

/* Adds one row of a span's result to `sums`, which may be that row itself, and gives its total. */
ALWAYS_INLINE float add_row(const sizes *size, float *sums, const float *row, float peak,
                            bool is_first) {
    const float own = row[size->peak_at];
    const float factor = own == peak ? 1 : maths_exp(own - peak);
    for (int64_t i = 0; i < size->value_width; i += VEC_LANES)
        vec_store(sums + i, vec_fma(vec_splat(factor), vec_load(row + i),
                                    is_first ? vec_splat(0) : vec_load(sums + i)));
    return factor * row[size->peak_at + 1];
}

static void merge_spans(const cairn_op *op, int64_t group, float *partials, int64_t spans) {
    const sizes size = sizes_of(op);
    const int64_t step = size.rows * size.pitch;
    for (int64_t row = 0; row < size.rows; row++, partials += size.pitch) {
        const float *peaks = partials + size.peak_at;
        float peak = peaks[0];
        for (int64_t span = 1; span < spans; span++)
            peak = peaks[span * step] > peak ? peaks[span * step] : peak;
        float total = 0;
        for (int64_t span = 0; span < spans; span++)
            total += add_row(&size, partials, partials + span * step, peak, span == 0);
        ISA(finish_queries)(op, index_of(&size, group, row), 1, partials, &peak, &total);
    }
}

static void raise_peaks(const cairn_op *op, cairn_key_span span, float *merged, float *partial,
                        void *scratch) {
    const sizes size = sizes_of(op);
    sweep_span(op, span, NULL, cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->shape[2], partial, scratch,
               false);
    for (int64_t at = size.peak_at; at < size.rows * size.pitch; at += size.pitch)
        if (span.index == 0 || partial[at] > merged[at])
            merged[at] = partial[at];
}

static void add_span(const cairn_op *op, cairn_key_span span, float *merged, const float *partial) {
    const sizes size = sizes_of(op);
    for (int64_t row = 0; row < size.rows; row++, merged += size.pitch, partial += size.pitch) {
        float *peak = merged + size.peak_at;
        const float total = span.index == 0 ? 0 : peak[1];
        peak[1] = total + add_row(&size, merged, partial, peak[0], span.index == 0);
    }
}

static void finish_group(const cairn_op *op, int64_t group, float *merged) {
    const sizes size = sizes_of(op);
    for (int64_t row = 0; row < size.rows; row++, merged += size.pitch) {
        const float *peak = merged + size.peak_at;
        ISA(finish_queries)(op, index_of(&size, group, row), 1, merged, &peak[0], &peak[1]);
    }
}

const cairn_decoding_kernels ISA(decoding) = {scratch_size, partial_size, keys_in_use,
                                              attend_span,  merge_spans,  raise_peaks,
                                              add_span,     finish_group};
