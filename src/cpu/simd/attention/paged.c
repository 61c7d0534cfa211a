/* A sequence with few rows sweeps its blocks where they lie, as decoding does. One with many runs
 * the packed path over them, a span at a time. */
#include "cpu/simd/attention/paged.h"

#include "cpu/simd/attention/cache.h"

/* From here on, a sequence's rows repay packing its keys. */
enum { MOST_SWEPT_ROWS = 24 };

/* One group's rows against one span, and the scratch for them. */
typedef struct span_work {
    const cairn_op *op;
    const cairn_query_tile *tile;
    cached_rows cached, next; /* the second may have no keys */
    int64_t rows, keys;
    /* The scores start so far into their rows, which gives each key its usual lane in the totals.
     */
    int64_t skipped;
    bool is_swept;
    float *scores, *queries, *staged;
    void *gemm_scratch;
} span_work;

static int64_t widest_row(const cairn_op *op) {
    const int64_t keys = cairn_max(cairn_cache_width(op, CAIRN_PAGED_KEY),
                                   cairn_cache_width(op, CAIRN_PAGED_KEY_ROPE));
    return cairn_round_up(cairn_max(keys, cairn_cache_width(op, CAIRN_PAGED_VALUE)), LINE_FLOATS);
}

static size_t scratch_size(const cairn_op *op) {
    const int64_t rows = cairn_most_group_rows(op);
    const int64_t width = widest_row(op);
    const cairn_dtype dtypes[] = {CAIRN_FLOAT32, cairn_op_tensor(op, CAIRN_PAGED_QUERY)->dtype};
    size_t most = 0;
    for (int i = 0; i < 4; i++) {
        const size_t size =
            ISA(gemm).scratch_size(CAIRN_PATH_PACKED, dtypes[i / 2], rows,
                                   i % 2 ? width : CAIRN_KEY_SPAN, i % 2 ? CAIRN_KEY_SPAN : width);
        most = size > most ? size : most;
    }
    return (size_t)(rows * (SCORES_PITCH + width) + (CAIRN_KEY_SPAN + 2) * width) * sizeof(float) +
           most;
}

/* `row` counts in one group of the tile. The query's number is within its sequence. */
static query_index row_index(const cairn_op *op, const cairn_query_tile *tile, int64_t group,
                             int64_t row) {
    const int64_t sharing = cairn_heads_per_group(op);
    return (query_index){tile->sequence.item, group * sharing + (tile->top + row) % sharing,
                         (tile->top + row) / sharing};
}

static query_index in_batch(const cairn_query_tile *tile, query_index at) {
    at.query += tile->sequence.first_query;
    return at;
}

/* `order` is the dtype of the keys that a sweep will read. */
static void load_queries(const span_work *self, int operand, int64_t pitch, cairn_dtype order) {
    for (int64_t row = 0; row < self->rows; row++) {
        const query_index at = row_index(self->op, self->tile, self->cached.group, row);
        ISA(load_query)
        (self->queries + row * pitch, query_row(self->op, operand, in_batch(self->tile, at)),
         cairn_op_tensor(self->op, operand)->shape[3], order);
    }
}

/* Sweeps `cache`, and meanwhile prefetches the one that comes next. */
static sweep sweep_of(const span_work *self, int cache, int64_t offsets[2][CAIRN_KEY_SPAN]) {
    const cairn_op *op = self->op;
    const int64_t padded = cairn_round_up(self->keys, VEC_LANES);
    sweep work = {.keys = self->keys,
                  .width = cairn_cache_width(op, cache),
                  .scores = self->scores + self->skipped,
                  .scale = op->paged_attention.scale};
    if (has_plain_rows(op, cache)) {
        work.dtype = cairn_op_tensor(op, cache)->dtype;
        work.read = ISA(locate_rows)(&self->cached, cache, padded, offsets[0]);
    } else {
        const cairn_matrix staged = ISA(stage_rows)(&self->cached, cache, self->staged);
        work.dtype = staged.dtype;
        work.read = (rows_at){staged.data, 0, offsets[0]};
        space_evenly(offsets[0], padded, 0, staged.row_stride * (int64_t)sizeof(float));
    }
    const cached_rows *ahead = cache == CAIRN_PAGED_VALUE ? &self->next : &self->cached;
    const int following = cache == CAIRN_PAGED_VALUE ? CAIRN_PAGED_KEY : CAIRN_PAGED_VALUE;
    work.ahead = ahead->keys.begin < ahead->keys.end && has_plain_rows(op, following)
                     ? ISA(locate_rows)(ahead, following, padded, offsets[1])
                     : work.read;
    return work;
}

/* Rows of floats as the first factor of `other`. They take its dtype if that multiplies faster. */
static cairn_matrix factor_for(cairn_matrix other, bool may_narrow, float *rows, int64_t pitch,
                               const int64_t sizes[2]) {
    if (!may_narrow || ISA(gemm).depth(other.dtype) == 1)
        return (cairn_matrix){(char *)rows, CAIRN_FLOAT32, pitch, 1};
    for (int64_t row = 0; row < sizes[0]; row++)
        narrow_row(rows + row * pitch, sizes[1]);
    return (cairn_matrix){(char *)rows, other.dtype, 2 * pitch, 1};
}

static void score(const span_work *self, int queries, int cache, bool adds) {
    const int64_t width = cairn_cache_width(self->op, cache);
    const int64_t pitch = cairn_round_up(width, LINE_FLOATS);
    if (self->is_swept) {
        int64_t offsets[2][CAIRN_KEY_SPAN];
        sweep work = sweep_of(self, cache, offsets);
        load_queries(self, queries, pitch, work.dtype);
        work.vectors = self->queries;
        work.pitch = pitch;
        work.adds = adds;
        ISA(score_keys)(&work, self->rows);
        return;
    }
    const cairn_matrix keys = cairn_transposed(ISA(stage_rows)(&self->cached, cache, self->staged));
    const cairn_matrix out = {(char *)(self->scores + self->skipped), CAIRN_FLOAT32, SCORES_PITCH,
                              1};
    load_queries(self, queries, pitch, CAIRN_FLOAT32);
    const cairn_matrix rows =
        factor_for(keys, true, self->queries, pitch, (const int64_t[]){self->rows, width});
    const cairn_gemm gemm = {
        self->rows,  self->keys, width, rows,
        keys,        out,        out,   .alpha = self->op->paged_attention.scale,
        .beta = adds};
    ISA(gemm).multiply(CAIRN_PATH_PACKED, &gemm, self->gemm_scratch);
}

static void hide(float *scores, int64_t begin, int64_t end) {
    SIMD
    for (int64_t i = begin; i < end; i++)
        scores[i] = -__builtin_inff();
}

/* `scores` are those of the sequence's keys from `left` on. */
static void add_mask(const span_work *self, query_index at, int64_t left, float *scores,
                     int64_t count) {
    _Alignas(CAIRN_CACHE_LINE) float loaded[CAIRN_KEY_SPAN];
    const cairn_sequence *sequence = &self->tile->sequence;
    const cairn_matrix mask = head_matrix(self->op, CAIRN_PAGED_MASK, sequence->index, at.head,
                                          cairn_first_mask_row(self->op, sequence) + at.query);
    const bool is_added = cairn_dtype_bytes(mask.dtype) > 1;
    widen_block(loaded, 0,
                cairn_matrix_from(mask, 0, cairn_first_mask_column(self->op, sequence) + left), 1,
                count);
    SIMD
    for (int64_t i = 0; i < count; i++) {
        const float kept = maths_choose(maths_bits(loaded[i]) == 0, scores[i], -__builtin_inff());
        scores[i] = is_added ? scores[i] + loaded[i] : kept;
    }
}

/* What a row may not see scores -infinity, and so does its padding at both ends. */
static void mask_row(const span_work *self, int64_t row) {
    const cairn_paged_attention_attributes *own = &self->op->paged_attention;
    const query_index at = row_index(self->op, self->tile, self->cached.group, row);
    const int64_t left = self->cached.keys.begin;
    const int64_t level = cairn_level_key(self->op, &self->tile->sequence, at.query) - left;
    const int64_t begin = cairn_clamp(level - own->before, 0, self->keys);
    const int64_t end = cairn_clamp(level + own->after + 1, begin, self->keys);
    float *scores = self->scores + row * SCORES_PITCH;
    hide(scores, 0, self->skipped + begin);
    hide(scores, self->skipped + end, cairn_round_up(self->skipped + self->keys, VEC_LANES));
    if (cairn_op_has(self->op, CAIRN_PAGED_MASK) && begin < end)
        add_mask(self, at, left + begin, scores + self->skipped + begin, end - begin);
}

static void weigh(const span_work *self, float *partials) {
    const int64_t pitch = cairn_partial_pitch(self->op);
    for (int64_t row = 0; row < self->rows; row++) {
        float *peak = partials + (row + 1) * pitch - LINE_FLOATS;
        peak[0] = -__builtin_inff();
        mask_row(self, row);
        ISA(weigh_scores)
        ((score_rows){self->scores + row * SCORES_PITCH, 1, self->skipped + self->keys, 0},
         &peak[0], &peak[1]);
    }
}

/* In the fixed order the weights stay floats, since where a pair of bfloat16 starts would matter.
 */
static void sum_values(const span_work *self, float *partials) {
    const int64_t pitch = cairn_partial_pitch(self->op);
    if (self->is_swept) {
        int64_t offsets[2][CAIRN_KEY_SPAN];
        sweep work = sweep_of(self, CAIRN_PAGED_VALUE, offsets);
        work.vectors = partials;
        work.pitch = pitch;
        ISA(sum_values)(&work, self->rows);
        return;
    }
    const cairn_matrix values = ISA(stage_rows)(&self->cached, CAIRN_PAGED_VALUE, self->staged);
    const cairn_matrix out = {(char *)partials, CAIRN_FLOAT32, pitch, 1};
    const cairn_matrix weights =
        factor_for(values, !self->op->paged_attention.fixed_order, self->scores + self->skipped,
                   SCORES_PITCH, (const int64_t[]){self->rows, self->keys});
    const int64_t width = cairn_cache_width(self->op, CAIRN_PAGED_VALUE);
    const cairn_gemm gemm = {self->rows, width, self->keys, weights, values, out, out, .alpha = 1};
    ISA(gemm).multiply(CAIRN_PATH_PACKED, &gemm, self->gemm_scratch);
}

static cached_rows rows_of_span(const cairn_op *op, const cairn_query_tile *tile,
                                cairn_key_span span) {
    return (cached_rows){op, &tile->sequence, tile->first_group + span.group,
                         cairn_keys_of_span(tile, span.index)};
}

static void attend(const cairn_op *op, const cairn_query_tile *tile, cairn_key_span span,
                   const cairn_key_span *next, float *partials, void *scratch) {
    span_work self = {op, tile, rows_of_span(op, tile, span), .rows = tile->rows};
    self.keys = self.cached.keys.end - self.cached.keys.begin;
    if (self.keys == 0) {
        const int64_t pitch = cairn_partial_pitch(op);
        memset(partials, 0, (size_t)(self.rows * pitch) * sizeof(float));
        for (int64_t row = 1; row <= self.rows; row++)
            partials[row * pitch - LINE_FLOATS] = -__builtin_inff();
        return;
    }
    if (next)
        self.next = rows_of_span(op, tile, *next);
    self.skipped = self.cached.keys.begin % LINE_FLOATS;
    self.is_swept = !op->paged_attention.fixed_order &&
                    tile->sequence.queries * cairn_heads_per_group(op) <= MOST_SWEPT_ROWS;
    self.scores = scratch;
    self.queries = self.scores + self.rows * SCORES_PITCH;
    self.staged = self.queries + self.rows * widest_row(op);
    self.gemm_scratch = self.staged + (CAIRN_KEY_SPAN + 2) * widest_row(op);
    score(&self, CAIRN_PAGED_QUERY, CAIRN_PAGED_KEY, false);
    if (cairn_op_has(op, CAIRN_PAGED_KEY_ROPE))
        score(&self, CAIRN_PAGED_QUERY_ROPE, CAIRN_PAGED_KEY_ROPE, true);
    weigh(&self, partials);
    sum_values(&self, partials);
}

/* Adds another peak and total to a row's, and gives what each side's weights are multiplied by. */
static void join_softmaxes(float own[2], const float other[2], float factors[2]) {
    const float peak = other[0] > own[0] ? other[0] : own[0];
    factors[0] = own[0] == peak ? 1 : maths_exp(own[0] - peak);
    factors[1] = other[0] == peak ? 1 : maths_exp(other[0] - peak);
    own[0] = peak;
    own[1] = own[1] * factors[0] + other[1] * factors[1];
}

static void fold(const cairn_op *op, float *sums, const float *partials, int64_t rows) {
    const int64_t width = cairn_cache_width(op, CAIRN_PAGED_VALUE);
    const int64_t pitch = cairn_partial_pitch(op);
    for (int64_t row = 0; row < rows; row++, sums += pitch, partials += pitch) {
        float factors[2];
        join_softmaxes(sums + pitch - LINE_FLOATS, partials + pitch - LINE_FLOATS, factors);
        SIMD
        for (int64_t i = 0; i < width; i++)
            sums[i] = sums[i] * factors[0] + partials[i] * factors[1];
    }
}

static void finish(const cairn_op *op, const cairn_query_tile *tile, int64_t first, int64_t rows,
                   float *sums) {
    const int64_t width = cairn_cache_width(op, CAIRN_PAGED_VALUE);
    const int64_t pitch = cairn_partial_pitch(op);
    const cairn_tensor *sinks = cairn_op_tensor(op, CAIRN_PAGED_SINKS);
    for (int64_t row = first; row < first + rows; row++, sums += pitch) {
        const query_index at = in_batch(
            tile, row_index(op, tile, tile->first_group + row / tile->rows, row % tile->rows));
        float *softmax = sums + pitch - LINE_FLOATS;
        float factors[2] = {1, 1};
        if (cairn_op_has(op, CAIRN_PAGED_SINKS)) {
            const int64_t offset = at.head * sinks->strides[0] * float_bytes(sinks->dtype);
            const float sink = scalar_load_as(cairn_view_data(sinks) + offset, sinks->dtype);
            join_softmaxes(softmax, (const float[]){sink, 1}, factors);
        }
        scale_row(sums, width, softmax[1] == 0 ? 0 : factors[0] / softmax[1]);
        store_block(query_row(op, CAIRN_PAGED_OUT, at), sums, 1, width);
        if (cairn_op_has(op, CAIRN_PAGED_LOGSUMEXP))
            *statistic_of(op, CAIRN_PAGED_LOGSUMEXP, at) =
                softmax[1] == 0 ? -__builtin_inff() : softmax[0] + maths_log(softmax[1]);
    }
}

const cairn_paged_kernels ISA(paged_attention) = {scratch_size, attend, fold, finish};
