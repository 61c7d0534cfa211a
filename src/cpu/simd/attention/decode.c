/* One thread's part of attention for a few queries, as in flash decoding. It is bound by memory, so
 * a span of keys and values is read once, in place, for all the query heads that share it. Each
 * span has a softmax of its own, and the spans' results are merged in order. */
#include "cpu/simd/attention/sweeps.h"

_Static_assert((int)CAIRN_KEY_SPAN <= (int)KEY_BLOCK, "a row holds a span's scores");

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
    return (rows_at){matrix.data, matrix.row_stride * float_bytes(matrix.dtype), NULL};
}

static size_t scratch_size(const cairn_op *op) {
    return (size_t)(SCORES_PITCH + cairn_round_up(sizes_of(op).width, LINE_FLOATS)) * SWEEP_ROWS *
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
    const int64_t height = sweep_height(size.rows);
    const int64_t query_pitch = cairn_round_up(size.width, LINE_FLOATS);
    float *scores = scratch;
    float *queries = scores + (int64_t)SWEEP_ROWS * SCORES_PITCH;
    for (int64_t top = 0; top < size.rows; top += height, partial += height * size.pitch) {
        int64_t rows = cairn_min(height, size.rows - top);
        query_index at[SWEEP_ROWS];
        int64_t end = left;
        for (int64_t i = 0; i < rows; i++) {
            at[i] = index_of(&size, span.group, top + i);
            end = ISA(end_of_seen)(op, at[i], end, cairn_min(left + CAIRN_KEY_SPAN, in_use));
            ISA(load_query)
            (queries + i * query_pitch, query_row(op, CAIRN_ATTENTION_QUERY, at[i]), size.width,
             dtype);
        }
        sweep work = {keys,    values,      end - left,          size.width, scores,
                      queries, query_pitch, op->attention.scale, dtype,      false};
        ISA(score_keys)(&work, rows);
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
        ISA(sum_values)(&work, rows);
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
