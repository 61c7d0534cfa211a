#include "support.h"

#include <stdlib.h>

#include "cairn/private_attention.h"
#include "cpu/cpu.h"
#include "ir/paged_attention.h"

enum { GROUPS = 2, WIDTH = 37, ROPE = 5, VALUE_WIDTH = 70, MOST_SEQUENCES = 5, FAR = 1 << 30 };

typedef struct problem {
    int64_t heads, block, before, after, count;
    int64_t queries[MOST_SEQUENCES], keys[MOST_SEQUENCES];
    bool has_rope, has_mask, has_sinks, is_quantized;
} problem;

/* The queries are packed, and two more are in no sequence. */
typedef struct inputs {
    problem size;
    int64_t tokens, columns, ends[MOST_SEQUENCES];
    cairn_tensor query, key, value, query_rope, key_rope, scales, offsets, table, mask, sinks;
    cairn_tensor out, logsumexp;
} inputs;

static cairn_tensor cache_of(const inputs *in, cairn_dtype dtype, int64_t width) {
    const int64_t shape[] = {in->size.count * in->columns, in->size.block, GROUPS, width};
    if (dtype != CAIRN_INT8)
        return transposed(normal(dtype, 4, shape), 1, 2);
    const int64_t count = cairn_shape_count(4, shape);
    double *codes = zeros(count);
    for (int64_t i = 0; i < count; i++)
        codes[i] = (double)(i * i % 251 - 125);
    return transposed(holding(codes, dtype, 4, shape), 1, 2);
}

/* The sequences' blocks take turns, backwards. Entries that no query may read are -1. */
static cairn_tensor table_of(const inputs *in) {
    const problem *size = &in->size;
    double *blocks = zeros(size->count * in->columns);
    for (int64_t s = 0; s < size->count; s++)
        for (int64_t i = 0; i < in->columns; i++) {
            const bool is_read =
                i * size->block < size->keys[s] &&
                (i + 1) * size->block > size->keys[s] - size->queries[s] - size->before;
            blocks[s * in->columns + i] =
                is_read ? (double)((in->columns - 1 - i) * size->count + s) : -1;
        }
    return holding(blocks, CAIRN_INT32, SHAPE(size->count, in->columns));
}

static inputs inputs_of(problem size, cairn_dtype dtype) {
    inputs in = {size, .columns = 1};
    for (int64_t s = 0; s < size.count; s++) {
        in.ends[s] = in.tokens += size.queries[s];
        in.columns = cairn_max(in.columns, cairn_ceil_div(size.keys[s], size.block));
    }
    in.tokens += 2;
    in.query = transposed(normal(dtype, SHAPE(1, in.tokens, size.heads, WIDTH)), 1, 2);
    in.query_rope = normal(dtype, SHAPE(1, size.heads, in.tokens, ROPE));
    in.key = cache_of(&in, size.is_quantized ? CAIRN_INT8 : dtype, WIDTH);
    in.value = cache_of(&in, size.is_quantized ? CAIRN_INT8 : dtype, VALUE_WIDTH);
    in.key_rope = cache_of(&in, dtype, ROPE);
    in.scales = empty(CAIRN_FLOAT32, SHAPE(in.key.shape[0], GROUPS, size.block, 1));
    OK(cairn_uniform(stream, generator, &in.scales, 0.005, 0.02));
    in.offsets = normal(dtype, SHAPE(1, GROUPS, 1, WIDTH));
    in.table = table_of(&in);
    in.mask = empty(CAIRN_BOOL,
                    SHAPE(size.count, 1, size.has_mask ? in.tokens : 1, in.columns * size.block));
    OK(cairn_bernoulli(stream, generator, &in.mask, cairn_real_value(0.4)));
    in.sinks = normal(dtype, SHAPE(size.heads));
    in.out = empty(dtype, SHAPE(1, size.heads, in.tokens, VALUE_WIDTH));
    in.logsumexp = empty(CAIRN_FLOAT32, SHAPE(1, size.heads, in.tokens));
    return in;
}

static cairn_paged_attention describe(const inputs *in) {
    const problem *size = &in->size;
    const cairn_tensor *scales = size->is_quantized ? &in->scales : NULL;
    return (cairn_paged_attention){
        .query = &in->query,
        .key = {&in->key, scales, scales ? &in->offsets : NULL},
        .value = {&in->value, scales, NULL},
        .query_rope = size->has_rope ? &in->query_rope : NULL,
        .key_rope = size->has_rope ? &in->key_rope : NULL,
        .table = &in->table,
        .queries = {.ends = in->ends, .count = size->count, .is_packed = true},
        .keys = {.ends = size->keys, .count = size->count},
        .mask = size->has_mask ? &in->mask : NULL,
        .sinks = size->has_sinks ? &in->sinks : NULL,
        .scale = 0.25,
        .before = size->before,
        .after = size->after,
        .aligns_ends = true,
        .out = &in->out,
        .logsumexp = &in->logsumexp};
}

typedef struct reference {
    const inputs *in;
    double *query, *key, *value, *query_rope, *key_rope, *scales, *offsets, *table, *mask, *sinks;
    double *out, *logsumexp;
} reference;

/* Query i of sequence s, which is past the last for the queries that are in none. */
UNSANITIZED static void solve_row(const reference *r, int64_t s, int64_t i, int64_t head) {
    const inputs *in = r->in;
    const problem *size = &in->size;
    const int64_t row = head * in->tokens + (s > 0 ? in->ends[s - 1] : 0) + i;
    const int64_t group = head / (size->heads / GROUPS);
    double *out = r->out + row * VALUE_WIDTH;
    double total = size->has_sinks ? exp(r->sinks[head]) : 0;
    for (int64_t j = 0; s < size->count && j < size->keys[s]; j++) {
        const int64_t ahead = j - (i + size->keys[s] - size->queries[s]);
        if (ahead < -size->before || ahead > size->after ||
            (size->has_mask && r->mask[(s * in->tokens + i) * in->mask.shape[3] + j] != 0))
            continue;
        const int64_t block = (int64_t)r->table[s * in->columns + j / size->block];
        const int64_t at = (block * GROUPS + group) * size->block + j % size->block;
        const double scale = size->is_quantized ? r->scales[at] : 1;
        double score = 0;
        for (int64_t k = 0; k < WIDTH; k++)
            score +=
                r->query[row * WIDTH + k] * scale *
                (r->key[at * WIDTH + k] + (size->is_quantized ? r->offsets[group * WIDTH + k] : 0));
        for (int64_t k = 0; size->has_rope && k < ROPE; k++)
            score += r->query_rope[row * ROPE + k] * r->key_rope[at * ROPE + k];
        const double weight = exp(0.25 * score);
        total += weight;
        for (int64_t k = 0; k < VALUE_WIDTH; k++)
            out[k] += weight * scale * r->value[at * VALUE_WIDTH + k];
    }
    for (int64_t k = 0; total > 0 && k < VALUE_WIDTH; k++)
        out[k] /= total;
    r->logsumexp[row] = log(total);
}

static void expect_formula(const inputs *in, double tolerance) {
    const problem *size = &in->size;
    const reference r = {in,
                         values_of(&in->query),
                         values_of(&in->key),
                         values_of(&in->value),
                         values_of(&in->query_rope),
                         values_of(&in->key_rope),
                         values_of(&in->scales),
                         values_of(&in->offsets),
                         values_of(&in->table),
                         values_of(&in->mask),
                         values_of(&in->sinks),
                         zeros(cairn_view_count(&in->out)),
                         zeros(cairn_view_count(&in->logsumexp))};
    for (int64_t s = 0; s <= size->count; s++)
        for (int64_t i = 0; i < (s < size->count ? size->queries[s] : 2); i++)
            for (int64_t head = 0; head < size->heads; head++)
                solve_row(&r, s, i, head);
    CLOSE(&in->out, r.out, tolerance);
    CLOSE(&in->logsumexp, r.logsumexp, 2e-5);
}

static cairn_status attend(const inputs *in) {
    const cairn_paged_attention attention = describe(in);
    return cairn_paged_attention_forward(stream, &attention);
}

static const problem problems[] = {
    {2, 16, FAR, 0, 5, {1, 1, 1, 0, 1}, {1, 0, 256, 9, 700}, false, false, false, false},
    {10, 128, FAR, 0, 4, {1, 45, 3, 7}, {300, 290, 530, 4}, false, false, true, false},
    {6, 1, 21, 3, 3, {70, 1, 2}, {70, 300, 270}, true, false, false, false},
    {4, 7, FAR, FAR, 3, {2, 14, 1}, {260, 33, 5}, true, true, true, true},
    {4, 300, 280, -1, 2, {1, 13}, {800, 610}, false, true, false, false},
    {2, 16, 40, 0, 2, {1, 30}, {290, 290}, false, false, false, true}};

TEST(results_match_the_formula) {
    for (int i = 0; i < 2 * CAIRN_LENGTH(problems); i++) {
        const cairn_dtype dtype = i % 2 == 0   ? CAIRN_FLOAT32
                                  : i % 6 == 5 ? CAIRN_FLOAT16
                                               : CAIRN_BFLOAT16;
        const inputs in = inputs_of(problems[i / 2], dtype);
        OK(attend(&in));
        expect_formula(&in, dtype == CAIRN_FLOAT32 ? 2e-5 : dtype == CAIRN_FLOAT16 ? 2e-3 : 1.5e-2);
        free_tensors();
        free_arrays();
    }
}

static bool admit_three(cairn_steps *steps) {
    (void)steps;
    static int asked;
    return ++asked % 4 != 0;
}

static void check_slice(cairn_steps *steps, const cairn_operand *slice) {
    (void)steps;
    OK(cairn_check_view("a slice", &slice->tensor));
}

/* With the least workspace one thread takes it, and here its steps cut the tiles anywhere. */
TEST(the_bits_depend_on_neither_threads_nor_steps) {
    const problem size = {8,     16,    FAR,   0,    3, {1, 9, 2}, {4000, 1500, 900},
                          false, false, false, false};
    const inputs in = inputs_of(size, CAIRN_FLOAT32);
    OK(attend(&in));
    const double *shared = values_of(&in.out);
    const cairn_tensor out = normal(CAIRN_FLOAT32, 4, in.out.shape);
    const cairn_tensor ends = holding((double[]){1, 10, 12}, CAIRN_INT64, SHAPE(3));
    const cairn_tensor keys = holding((double[]){4000, 1500, 900}, CAIRN_INT32, SHAPE(3));
    cairn_operand operands[CAIRN_PAGED_OPERANDS] = {
        [CAIRN_PAGED_TABLE] = {in.table, CAIRN_READ}, [CAIRN_PAGED_QUERY_ENDS] = {ends, CAIRN_READ},
        [CAIRN_PAGED_KEY_ENDS] = {keys, CAIRN_READ},  [CAIRN_PAGED_QUERY] = {in.query, CAIRN_READ},
        [CAIRN_PAGED_KEY] = {in.key, CAIRN_READ},     [CAIRN_PAGED_VALUE] = {in.value, CAIRN_READ},
        [CAIRN_PAGED_OUT] = {out, CAIRN_WRITE}};
    const cairn_op op = {CAIRN_OP_PAGED_ATTENTION, CAIRN_PAGED_OPERANDS, operands, "test",
                         .paged_attention = {0.25F, FAR, 0, true, true, false, false, false}};
    OK(cairn_stream_synchronize(stream));
    cairn_steps steps = {.workspace_size = cairn_cpu_fit_workspace(&op, 0),
                         .touch = check_slice,
                         .admit = admit_three};
    steps.workspace = aligned_alloc(CAIRN_CACHE_LINE, steps.workspace_size);
    for (; !steps.is_last; steps.taken++) {
        OK(cairn_cpu_plan_step(&op, &steps));
        cairn_cpu_run_step(&op, &steps);
    }
    free(steps.workspace);
    assert_true(steps.taken > 8);
    CLOSE(&out, shared, 0);
}

TEST(at_level_two_decoding_gives_the_bits_of_prefill) {
    OK(cairn_set_deterministic_level(2));
    inputs in = inputs_of((problem){4, 16, 290, 0, 1, {60}, {555}, false, false, false, false},
                          CAIRN_BFLOAT16);
    in.out = empty(CAIRN_FLOAT32, 4, in.out.shape);
    OK(attend(&in));
    cairn_tensor last = sliced(in.out, 2, 59, 1);
    const double *prefilled = values_of(&last);
    in.query = sliced(in.query, 2, 59, 1);
    in.logsumexp = sliced(in.logsumexp, 2, 0, 1);
    in.out = empty(CAIRN_FLOAT32, 4, last.shape);
    in.ends[0] = 1;
    OK(attend(&in));
    CLOSE(&in.out, prefilled, 0);
    OK(cairn_set_deterministic_level(0));
}

TEST(bad_lengths_and_blocks_are_errors) {
    inputs in = inputs_of(problems[0], CAIRN_FLOAT32);
    in.size.keys[2] = 705;
    REFUSED(attend(&in), "sequence 2 has its keys from 0 to 705, but there is room for 704");
    in.size.keys[2] = -1;
    REFUSED(attend(&in), "from 0 to -1");
    in.size.keys[2] = 257;
    cairn_status status = attend(&in);
    FAILS(status == CAIRN_OK ? cairn_stream_synchronize(stream) : status, CAIRN_OUT_OF_RANGE,
          "has -1 at [2, 16]");
    in.size.keys[2] = 256;
    in.ends[2] = 1;
    REFUSED(attend(&in), "its queries from 2 to 1");
    in.ends[2] = 3;
    cairn_paged_attention attention = describe(&in);
    const cairn_tensor keys = holding((double[]){1, 0, 1e15, 9, 700}, CAIRN_INT64, SHAPE(5));
    attention.keys = (cairn_lengths){.tensor = &keys};
    status = cairn_paged_attention_forward(stream, &attention);
    REFUSED(status == CAIRN_OK ? cairn_stream_synchronize(stream) : status, "room for 704");
    attention = describe(&in);
    const cairn_tensor mask = sliced(in.mask, 3, 0, 699);
    attention.mask = &mask;
    REFUSED(cairn_paged_attention_forward(stream, &attention), "cannot cover");
    OK(attend(&in));
    expect_formula(&in, 2e-5);
}

/* The table picks blocks all over 48 MiB of keys, which serve as the values too. */
TEST(a_cache_may_be_larger_than_the_budget) {
    enum { BLOCKS = 192, BLOCK = 256, SEQUENCES = 3, COLUMNS = 20 };
    const cairn_tensor cache = empty(CAIRN_FLOAT32, SHAPE(BLOCKS, GROUPS, BLOCK, 128));
    const cairn_tensor some = normal(CAIRN_FLOAT32, SHAPE(BLOCKS, 1, BLOCK, 1));
    OK(cairn_copy(stream, &cache, &some));
    double *blocks = zeros((int64_t)SEQUENCES * COLUMNS);
    for (int i = 0; i < SEQUENCES * COLUMNS; i++)
        blocks[i] = i * 37 % BLOCKS;
    const cairn_tensor table = holding(blocks, CAIRN_INT32, SHAPE(SEQUENCES, COLUMNS));
    const cairn_tensor query = normal(CAIRN_FLOAT32, SHAPE(1, 4, 22, 128));
    const cairn_tensor outs[] = {empty(CAIRN_FLOAT32, 4, query.shape),
                                 empty(CAIRN_FLOAT32, 4, query.shape)};
    cairn_paged_attention attention = {
        &query,
        {.data = &cache},
        {.data = &cache},
        .table = &table,
        .queries = {.ends = (int64_t[]){1, 21, 22}, .count = SEQUENCES, .is_packed = true},
        .keys = {.ends = (int64_t[]){5000, 3000, 700}, .count = SEQUENCES},
        .scale = 0.1,
        .before = FAR,
        .aligns_ends = true,
        .out = &outs[0]};
    OK(cairn_paged_attention_forward(stream, &attention));
    CONFIGURE({"ram", "20M"});
    attention.out = &outs[1];
    OK(cairn_paged_attention_forward(stream, &attention));
    CLOSE(&outs[1], values_of(&outs[0]), 0);
    assert_true(bytes_in(CAIRN_RAM_HOT) + bytes_in(CAIRN_RAM_WARM) <= 20 << 20);
}

MAIN(CASE(results_match_the_formula), CASE(the_bits_depend_on_neither_threads_nor_steps),
     CASE(at_level_two_decoding_gives_the_bits_of_prefill), CASE(bad_lengths_and_blocks_are_errors),
     PLACED(a_cache_may_be_larger_than_the_budget))
