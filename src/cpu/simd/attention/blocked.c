/* One thread's part of flash attention. Scores exist only for one block of queries and keys at a
 * time: forward keeps a running maximum and sum for each query, and backward recomputes the
 * scores. */
#include "cpu/simd/attention/rows.h"
#include "cpu/simd/gemm/pack.h"
#include "ir/strides.h"

_Static_assert((int)CAIRN_LEAST_QUERY_PART >= (int)CAIRN_MOST_UNPACKED_ROWS &&
                   (int)CAIRN_LEAST_KEY_PART >= (int)CAIRN_MOST_UNPACKED_ROWS,
               "a block that has several parts must take the packed path");

/* One block of queries of one head, and the scratch for it. */
typedef struct block {
    const cairn_op *op;
    cairn_random_key key;
    int64_t batch, head, group;
    int64_t top, rows;             /* the queries */
    int64_t whole_top, whole_rows; /* the block that those are part of */
    bool is_cut;           /* the next GEMM has only some rows of one that takes the packed path */
    int64_t left, columns; /* the current block of keys */
    int64_t end;           /* of the keys that a causal block may see */
    int64_t keys, width, value_width;
    int64_t pitch; /* of scores and gradients */
    float *scores, *gradients, *row, *sums, *key_sums, *value_sums;
    float *packed_keys, *packed_values;
    int64_t packed_columns; /* the keys in those two, or 0 */
    uint32_t *bits;
    void *gemm_scratch;
    int64_t floats; /* before gemm_scratch */
} block;

static float *reserve(block *self, float *scratch, int64_t count) {
    float *start = scratch ? scratch + self->floats : NULL;
    self->floats += cairn_round_up(count, LINE_FLOATS);
    return start;
}

/* Whether the keys and values are multiplied as float32. */
static bool is_widened(const cairn_op *op) {
    return ISA(gemm).depth(cairn_op_tensor(op, CAIRN_ATTENTION_VALUE)->dtype) == 1;
}

/* With no scratch, this only measures. `has_key_sums` is for a whole backward op. */
static block lay_out(const cairn_op *op, bool backward, bool has_key_sums, float *scratch) {
    const int64_t *query = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape;
    const int64_t *value = cairn_op_tensor(op, CAIRN_ATTENTION_VALUE)->shape;
    block self = {.op = op, .keys = value[2], .width = query[3], .value_width = value[3]};
    self.rows = cairn_min(query[2], CAIRN_QUERY_BLOCK);
    self.pitch = (cairn_ceil_div(cairn_min(self.keys, KEY_BLOCK), LINE_FLOATS) | 1) * LINE_FLOATS;
    self.scores = reserve(&self, scratch, self.rows * self.pitch);
    self.row = reserve(&self, scratch, cairn_max(self.pitch, 2 * self.value_width));
    self.bits = (uint32_t *)reserve(&self, scratch, self.pitch);
    const int64_t queries =
        cairn_min(query[2], (int64_t)CAIRN_MOST_QUERY_BLOCKS * CAIRN_QUERY_BLOCK);
    self.sums =
        reserve(&self, scratch, backward ? self.rows * self.width : queries * self.value_width);
    if (!backward && queries > CAIRN_QUERY_BLOCK && is_widened(op)) {
        self.packed_keys = reserve(&self, scratch, self.pitch * self.width);
        self.packed_values = reserve(&self, scratch, self.pitch * self.value_width);
    }
    if (backward)
        self.gradients = reserve(&self, scratch, self.rows * self.pitch);
    if (has_key_sums) {
        self.key_sums = reserve(&self, scratch, self.keys * self.width);
        self.value_sums = reserve(&self, scratch, self.keys * self.value_width);
    }
    self.gemm_scratch = reserve(&self, scratch, 0);
    return self;
}

static size_t scratch_size(const cairn_op *op, bool is_for_backward) {
    const bool backward = op->opcode == CAIRN_OP_ATTENTION_BACKWARD;
    block self = lay_out(op, backward, is_for_backward, NULL);
    int64_t side = cairn_max(cairn_max(self.width, self.value_width), self.rows);
    size_t most = 0;
    /* In each GEMM, the block of keys is one of the three dimensions. */
    const cairn_dtype dtypes[] = {CAIRN_FLOAT32, cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->dtype};
    for (int i = 0; i < 6 * CAIRN_PATH_COUNT; i++) {
        int64_t sizes[] = {side, side, side};
        sizes[i % 3] = self.pitch;
        size_t size = ISA(gemm).scratch_size((cairn_gemm_path)(i / 6), dtypes[i % 2], sizes[0],
                                             sizes[1], sizes[2]);
        most = size > most ? size : most;
    }
    return (size_t)self.floats * sizeof(float) + most;
}

static query_index index_of(const block *self, int64_t row) {
    return (query_index){self->batch, self->head, self->top + row};
}

static cairn_matrix queries_of(const block *self, int operand) {
    return query_row(self->op, operand, index_of(self, 0));
}

static cairn_matrix keys_of(const block *self, int operand) {
    return head_matrix(self->op, operand, self->batch, self->group, self->left);
}

static cairn_matrix floats(float *data, int64_t pitch) {
    return (cairn_matrix){(char *)data, CAIRN_FLOAT32, pitch, 1};
}

/* out = alpha * a b, plus out if `add` is set. The sizes are rows, columns and K. */
static cairn_gemm gemm_of(cairn_matrix out, bool add, float alpha, cairn_matrix a, cairn_matrix b,
                          const int64_t sizes[3]) {
    return (cairn_gemm){sizes[0], sizes[1], sizes[2], a, b, out, out, .alpha = alpha, .beta = add};
}

static cairn_gemm_path path_for(const block *self, const cairn_gemm *gemm) {
    return ISA(gemm).choose_path(gemm, self->op->attention.fixed_order || self->is_cut);
}

static void multiply(const block *self, cairn_matrix out, bool add, float alpha, cairn_matrix a,
                     cairn_matrix b, const int64_t sizes[3]) {
    cairn_gemm gemm = gemm_of(out, add, alpha, a, b, sizes);
    ISA(gemm).multiply(path_for(self, &gemm), &gemm, self->gemm_scratch);
}

/* Puts strips that are `k_size` long in the place of b, which changes no bit. */
static void read_strips(cairn_gemm *gemm, float *strips, int64_t k_size) {
    gemm->b = cairn_transposed(floats(strips, k_size));
    gemm->b_is_packed = gemm->b_is_cached = true;
}

/* One past the last key in [begin, end) that any of the block's queries sees, or `begin`. */
static int64_t end_of_seen(const block *self, int64_t begin, int64_t end) {
    if (!cairn_op_has(self->op, CAIRN_ATTENTION_MASK))
        return end;
    const int64_t last = self->whole_top + self->whole_rows - 1;
    const int64_t first =
        queries_of(self, CAIRN_ATTENTION_MASK).row_stride ? self->whole_top : last;
    for (int64_t query = last; query >= first && begin < end; query--)
        begin =
            ISA(end_of_seen)(self->op, (query_index){self->batch, self->head, query}, begin, end);
    return begin;
}

static int64_t padded(const block *self) {
    return cairn_round_up(self->columns, VEC_LANES);
}

static score_rows scores_of(const block *self) {
    return (score_rows){self->scores, self->rows, self->columns, self->pitch};
}

/* Keys that a query may not see, and the padding to whole vectors, score -infinity. */
static void score(const block *self) {
    cairn_gemm gemm = gemm_of(floats(self->scores, self->pitch), false, self->op->attention.scale,
                              queries_of(self, CAIRN_ATTENTION_QUERY),
                              cairn_transposed(keys_of(self, CAIRN_ATTENTION_KEY)),
                              (const int64_t[]){self->rows, self->columns, self->width});
    const cairn_gemm_path path = path_for(self, &gemm);
    if (path == CAIRN_PATH_PACKED && self->packed_columns > 0) {
        read_strips(&gemm, self->packed_keys, self->width);
        gemm.columns = cairn_min(cairn_round_up(self->columns, TILE_COLUMNS), self->packed_columns);
    }
    ISA(gemm).multiply(path, &gemm, self->gemm_scratch);
    ISA(mask_scores)(self->op, index_of(self, 0), self->left, scores_of(self));
}

static void exponentiate(float *scores, int64_t count, float shift) {
    SIMD
    for (int64_t i = 0; i < count; i++)
        scores[i] = maths_exp(scores[i] - shift);
}

static float sum_of(const float *values, int64_t count) {
    vec sum = vec_splat(0);
    for (int64_t i = 0; i < count; i += VEC_LANES)
        sum += vec_load_some(values + i, count - i, CAIRN_FLOAT32);
    return vec_sum(sum);
}

/* Leaves in self->row what each of the query's weights is multiplied by: 0, or 1 / (1 - dropout).
 */
static const float *dropout_factors(const block *self, int64_t row) {
    const cairn_attention_attributes *attention = &self->op->attention;
    const uint64_t *steps = attention->score_steps;
    const uint64_t first = attention->first_score + steps[0] * (uint64_t)self->batch +
                           steps[1] * (uint64_t)self->head +
                           steps[2] * (uint64_t)(self->top + row) + (uint64_t)self->left;
    double keep = 1 - attention->dropout;
    int64_t count = padded(self);
    ISA(random_bits)(self->bits, self->key, first, count);
    const uint32_t threshold = (uint32_t)(keep * 0x1p31 + 0.5);
    const float factor = keep > 0 ? (float)(1 / keep) : 0;
    const uint32_t *bits = self->bits;
    float *factors = self->row;
    SIMD
    for (int64_t i = 0; i < count; i++)
        factors[i] = bits[i] >> 1 < threshold ? factor : 0;
    return factors;
}

static void multiply_row(float *values, const float *factors, int64_t count) {
    SIMD
    for (int64_t i = 0; i < count; i++)
        values[i] *= factors[i];
}

static void enter_queries(block *self, int64_t head, int64_t top) {
    const int64_t *query = cairn_op_tensor(self->op, CAIRN_ATTENTION_QUERY)->shape;
    self->head = head;
    self->group = head / (query[1] / cairn_op_tensor(self->op, CAIRN_ATTENTION_KEY)->shape[1]);
    self->top = self->whole_top = top;
    self->rows = self->whole_rows = cairn_min(CAIRN_QUERY_BLOCK, query[2] - top);
    self->end = keys_seen(self->op, top + self->rows - 1);
}

/* Takes the queries from `top` up to `end`, or to the end of their block. */
static void enter_part(block *self, int64_t head, int64_t top, int64_t end) {
    enter_queries(self, head, top - top % CAIRN_QUERY_BLOCK);
    self->rows = cairn_min(self->top + self->rows, end) - top;
    self->top = top;
    self->is_cut = self->rows < self->whole_rows;
}

/* Moves to the block of keys at `left`, and says whether the queries see any. The mask may hide
 * them all, such as the unused end of a static cache. Blocks keep their usual starts, so in the
 * fixed order a query's sums do not depend on what its neighbours see. */
static bool enter_keys(block *self, int64_t left) {
    self->left = left;
    self->columns = left < self->end
                        ? end_of_seen(self, left, cairn_min(left + KEY_BLOCK, self->end)) - left
                        : 0;
    return self->columns > 0;
}

/* One step of the online softmax: turns the scores into weights, and rescales what each row has
 * summed so far to match. */
static void weigh(const block *self, float *peaks, float *totals) {
    float before[CAIRN_QUERY_BLOCK];
    float added[CAIRN_QUERY_BLOCK];
    float corrections[CAIRN_QUERY_BLOCK];
    memcpy(before, peaks, sizeof before);
    ISA(weigh_scores)(scores_of(self), peaks, added);
    SIMD
    for (int64_t row = 0; row < self->rows; row++) {
        corrections[row] =
            maths_choose(before[row] != peaks[row], maths_exp(before[row] - peaks[row]), 1);
        totals[row] = totals[row] * corrections[row] + added[row];
    }
    for (int64_t row = 0; self->left > 0 && row < self->rows; row++)
        scale_row(self->sums + row * self->value_width, self->value_width, corrections[row]);
    for (int64_t row = 0; self->op->attention.dropout > 0 && row < self->rows; row++)
        multiply_row(self->scores + row * self->pitch, dropout_factors(self, row), padded(self));
}

/* Adds the current keys' weighted values to the block's sums. */
static void attend(const block *self, float *peaks, float *totals) {
    /* As in PyTorch's kernels, the weights take the values' dtype where that multiplies faster. */
    const cairn_dtype dtype = cairn_op_tensor(self->op, CAIRN_ATTENTION_VALUE)->dtype;
    const bool narrows = !is_widened(self->op);
    const cairn_matrix weights =
        narrows ? (cairn_matrix){(char *)self->scores, dtype, 2 * self->pitch, 1}
                : floats(self->scores, self->pitch);
    score(self);
    weigh(self, peaks, totals);
    for (int64_t row = 0; narrows && row < self->rows; row++)
        narrow_row(self->scores + row * self->pitch, self->columns);
    cairn_gemm gemm = gemm_of(floats(self->sums, self->value_width), true, 1.0F, weights,
                              keys_of(self, CAIRN_ATTENTION_VALUE),
                              (const int64_t[]){self->rows, self->value_width, self->columns});
    const cairn_gemm_path path = path_for(self, &gemm);
    if (path == CAIRN_PATH_PACKED && self->packed_columns > 0)
        read_strips(&gemm, self->packed_values, self->packed_columns);
    ISA(gemm).multiply(path, &gemm, self->gemm_scratch);
}

/* Moves each block of queries to the keys at `left`, and packs those once if several see them. */
static void share_keys(block *blocks, int64_t count, int64_t left) {
    int64_t columns = 0;
    int readers = 0;
    for (int64_t i = 0; i < count; i++) {
        readers += enter_keys(&blocks[i], left);
        columns = cairn_max(columns, blocks[i].columns);
    }
    const bool packs = readers > 1 && is_widened(blocks->op);
    for (int64_t i = 0; i < count; i++)
        blocks[i].packed_columns = packs ? columns : 0;
    if (!packs)
        return;
    const cairn_matrix keys = cairn_transposed(keys_of(blocks, CAIRN_ATTENTION_KEY));
    const cairn_matrix values = keys_of(blocks, CAIRN_ATTENTION_VALUE);
    ISA(pack_strips)(blocks->packed_keys, keys, blocks->width, columns);
    ISA(pack_strips)(blocks->packed_values, values, columns, blocks->value_width);
}

/* Saves what a block has summed so far, or restores it. */
static void carry(const block *self, float *peaks, float *totals, float *carried, bool saves) {
    float *const own[] = {peaks, totals, self->sums};
    for (int i = 0; i < CAIRN_LENGTH(own); i++) {
        const int64_t count = own[i] == self->sums ? self->rows * self->value_width : self->rows;
        memcpy(saves ? carried : own[i], saves ? own[i] : carried, (size_t)count * sizeof(float));
        carried += count;
    }
}

__attribute__((nonnull(1, 7))) static void forward(const cairn_op *op, cairn_random_key key,
                                                   query_index first, int64_t queries,
                                                   cairn_key_range keys, float *carried,
                                                   void *scratch) {
    block blocks[CAIRN_MOST_QUERY_BLOCKS];
    float peaks[CAIRN_MOST_QUERY_BLOCKS][CAIRN_QUERY_BLOCK];
    float totals[CAIRN_MOST_QUERY_BLOCKS][CAIRN_QUERY_BLOCK];
    const int64_t count = cairn_ceil_div(queries, CAIRN_QUERY_BLOCK);
    int64_t end = 0;
    for (int64_t i = 0; i < count; i++) {
        block *self = &blocks[i];
        *self = lay_out(op, false, false, scratch);
        self->key = key;
        self->batch = first.batch;
        self->sums += i * CAIRN_QUERY_BLOCK * self->value_width;
        enter_part(self, first.head, first.query + i * CAIRN_QUERY_BLOCK, first.query + queries);
        end = cairn_max(end, self->end);
        for (int row = 0; row < CAIRN_QUERY_BLOCK; row++) {
            peaks[i][row] = -__builtin_inff();
            totals[i][row] = 0;
        }
        memset(self->sums, 0, (size_t)(self->rows * self->value_width) * sizeof(float));
        if (carried && keys.begin > 0)
            carry(self, peaks[i], totals[i], carried + i * cairn_carried_floats(op), false);
    }
    for (int64_t left = keys.begin; left < cairn_min(end, keys.end); left += KEY_BLOCK) {
        share_keys(blocks, count, left);
        for (int64_t i = 0; i < count; i++)
            if (blocks[i].columns > 0)
                attend(&blocks[i], peaks[i], totals[i]);
    }
    for (int64_t i = 0; i < count; i++) {
        const block *self = &blocks[i];
        if (carried && keys.begin < keys.end)
            carry(self, peaks[i], totals[i], carried + i * cairn_carried_floats(op), true);
        else
            ISA(finish_queries)(op, index_of(self, 0), self->rows, self->sums, peaks[i], totals[i]);
    }
}

/* The softmax's gradient needs each row's sum of weight times gradient, which is out . grad_out. */
static float weighted_gradient(const block *self, int64_t row) {
    float *out = self->row;
    float *grad = out + self->value_width;
    widen_block(out, 0, cairn_matrix_from(queries_of(self, CAIRN_ATTENTION_OUT), row, 0), 1,
                self->value_width);
    widen_block(grad, 0, cairn_matrix_from(queries_of(self, CAIRN_ATTENTION_GRAD_OUT), row, 0), 1,
                self->value_width);
    multiply_row(out, grad, self->value_width);
    return sum_of(out, self->value_width);
}

/* Turns the scores into the weights that forward used, and the weights' gradients into the scores'
 * gradients. */
static void differentiate_row(const block *self, int64_t row, float weighted) {
    float *weights = self->scores + row * self->pitch;
    float *gradients = self->gradients + row * self->pitch;
    int64_t count = padded(self);
    exponentiate(weights, count,
                 *statistic_of(self->op, CAIRN_ATTENTION_LOGSUMEXP, index_of(self, row)));
    for (int64_t i = self->columns; i < count; i++)
        gradients[i] = 0;
    const float *factors = self->op->attention.dropout > 0 ? dropout_factors(self, row) : NULL;
    if (factors)
        multiply_row(gradients, factors, count);
    SIMD
    for (int64_t i = 0; i < count; i++)
        gradients[i] = weights[i] * (gradients[i] - weighted);
    if (factors)
        multiply_row(weights, factors, count);
}

static void backward_queries(block *self, cairn_key_range keys) {
    float scale = self->op->attention.scale;
    cairn_matrix grad_out = queries_of(self, CAIRN_ATTENTION_GRAD_OUT);
    cairn_matrix gradients = floats(self->gradients, self->pitch);
    float weighted[CAIRN_QUERY_BLOCK] = {0};
    for (int64_t row = 0; row < self->rows; row++)
        weighted[row] = weighted_gradient(self, row);
    for (int64_t left = keys.begin - keys.begin % KEY_BLOCK; left < cairn_min(self->end, keys.end);
         left += KEY_BLOCK) {
        enter_keys(self, left);
        const int64_t whole_columns = self->columns;
        self->left = cairn_max(left, keys.begin);
        self->columns = cairn_min(left + whole_columns, keys.end) - self->left;
        if (self->columns <= 0)
            continue;
        score(self);
        multiply(self, gradients, false, 1.0F, grad_out,
                 cairn_transposed(keys_of(self, CAIRN_ATTENTION_VALUE)),
                 (const int64_t[]){self->rows, self->columns, self->value_width});
        for (int64_t row = 0; row < self->rows; row++)
            differentiate_row(self, row, weighted[row]);
        if (self->key_sums) {
            const int64_t top = self->left - keys.begin;
            self->is_cut = self->columns < whole_columns;
            multiply(self, floats(self->value_sums + top * self->value_width, self->value_width),
                     true, 1.0F, cairn_transposed(floats(self->scores, self->pitch)), grad_out,
                     (const int64_t[]){self->columns, self->value_width, self->rows});
            multiply(self, floats(self->key_sums + top * self->width, self->width), true, scale,
                     cairn_transposed(gradients), queries_of(self, CAIRN_ATTENTION_QUERY),
                     (const int64_t[]){self->columns, self->width, self->rows});
            self->is_cut = false;
        }
        if (self->sums)
            multiply(self, floats(self->sums, self->width), true, scale, gradients,
                     keys_of(self, CAIRN_ATTENTION_KEY),
                     (const int64_t[]){self->rows, self->width, self->columns});
    }
}

static void store_gradient(const cairn_op *op, int operand, query_index first, int64_t rows,
                           const float *sums) {
    store_block(query_row(op, operand, first), sums, rows, cairn_op_tensor(op, operand)->shape[3]);
}

__attribute__((nonnull)) static void add_gradients(const cairn_op *op, cairn_random_key key,
                                                   query_index first, cairn_key_range keys,
                                                   cairn_gradient_sums sums, void *scratch) {
    block self = lay_out(op, true, false, scratch);
    self.key = key;
    self.batch = first.batch;
    self.sums = sums.queries;
    self.key_sums = sums.keys;
    self.value_sums = sums.values;
    enter_queries(&self, first.head, first.query);
    backward_queries(&self, keys);
}

__attribute__((nonnull)) static void backward(const cairn_op *op, cairn_random_key key,
                                              int64_t batch, int64_t group, void *scratch) {
    const int64_t *query = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape;
    int64_t sharing = query[1] / cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->shape[1];
    block self = lay_out(op, true, true, scratch);
    self.key = key;
    self.batch = batch;
    memset(self.key_sums, 0, (size_t)(self.keys * self.width) * sizeof(float));
    memset(self.value_sums, 0, (size_t)(self.keys * self.value_width) * sizeof(float));
    for (int64_t head = group * sharing; head < (group + 1) * sharing; head++) {
        for (int64_t top = 0; top < query[2]; top += CAIRN_QUERY_BLOCK) {
            enter_queries(&self, head, top);
            memset(self.sums, 0, (size_t)(self.rows * self.width) * sizeof(float));
            backward_queries(&self, (cairn_key_range){0, self.keys});
            store_gradient(op, CAIRN_ATTENTION_GRAD_QUERY, index_of(&self, 0), self.rows,
                           self.sums);
        }
    }
    const query_index first = {batch, group, 0};
    store_gradient(op, CAIRN_ATTENTION_GRAD_KEY, first, self.keys, self.key_sums);
    store_gradient(op, CAIRN_ATTENTION_GRAD_VALUE, first, self.keys, self.value_sums);
}

const cairn_attention_kernels ISA(attention) = {scratch_size, forward, backward, add_gradients,
                                                store_gradient};
