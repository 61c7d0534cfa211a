#include "support.h"

enum { BATCH = 2, HEADS = 4, GROUPS = 2, WIDTH = 19, VALUE_WIDTH = 24 };
enum { QUERY, KEY, VALUE, OUT, PARTS };

typedef struct problem {
    int64_t queries, keys, diagonal;
    bool causal, masked;
    double dropout;
    int64_t hidden[2]; /* how many keys the mask hides from all, at the start and at the end */
} problem;

typedef struct reference {
    problem size;
    const double *mask, *factors; /* what dropout multiplies each weight by */
    double *values[PARTS], *grads[PARTS];
} reference;

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static void add_scaled(double *to, const double *from, double factor, int count) {
    for (int i = 0; i < count; i++)
        to[i] += factor * from[i];
}

static void solve_row(const reference *r, int64_t row, double *weights) {
    int64_t keys = r->size.keys;
    int64_t query = row % r->size.queries;
    int64_t first = row / r->size.queries / (HEADS / GROUPS) * keys;
    const double *q = r->values[QUERY] + row * WIDTH;
    const double *grad = r->grads[OUT] + row * VALUE_WIDTH;
    double *out = r->values[OUT] + row * VALUE_WIDTH;
    double total = 0;
    for (int64_t j = 0; j < keys; j++) {
        bool seen = (!r->size.causal || j <= query + r->size.diagonal) &&
                    (!r->size.masked || r->mask[query * keys + j] != 0);
        total += weights[j] =
            seen ? exp(0.25 * dot(q, r->values[KEY] + (first + j) * WIDTH, WIDTH)) : 0;
    }
    for (int64_t j = 0; total > 0 && j < keys; j++)
        add_scaled(out, r->values[VALUE] + (first + j) * VALUE_WIDTH,
                   weights[j] / total * r->factors[row * keys + j], VALUE_WIDTH);
    for (int64_t j = 0; total > 0 && j < keys; j++) {
        double weight = weights[j] / total;
        double factor = r->factors[row * keys + j];
        double pull = factor * dot(grad, r->values[VALUE] + (first + j) * VALUE_WIDTH, VALUE_WIDTH);
        double score_grad = 0.25 * weight * (pull - dot(grad, out, VALUE_WIDTH));
        add_scaled(r->grads[VALUE] + (first + j) * VALUE_WIDTH, grad, weight * factor, VALUE_WIDTH);
        add_scaled(r->grads[KEY] + (first + j) * WIDTH, q, score_grad, WIDTH);
        add_scaled(r->grads[QUERY] + row * WIDTH, r->values[KEY] + (first + j) * WIDTH, score_grad,
                   WIDTH);
    }
}

/* Attention's mask is the one that plain dropout gives rows padded to a multiple of 64. */
static const double *dropout_factors(problem size) {
    cairn_tensor ones =
        empty(CAIRN_FLOAT32, SHAPE(size.queries * BATCH * HEADS, cairn_round_up(size.keys, 64)));
    OK(cairn_fill(stream, &ones, cairn_real_value(1)));
    OK(cairn_generator_set(NULL, generator, (cairn_generator_state){5, 8, 0}));
    OK(cairn_dropout(stream, generator, &ones, NULL, &ones, size.dropout));
    OK(cairn_generator_set(NULL, generator, (cairn_generator_state){5, 8, 0}));
    ones = sliced(ones, 1, 0, size.keys);
    return values_of(&ones);
}

static void check_attention(problem size, cairn_dtype dtype, double tolerance) {
    const int64_t shapes[PARTS][4] = {{BATCH, size.queries, HEADS, WIDTH},
                                      {BATCH, size.keys, GROUPS, WIDTH},
                                      {BATCH, size.keys, GROUPS, VALUE_WIDTH},
                                      {BATCH, size.queries, HEADS, VALUE_WIDTH}};
    cairn_tensor parts[PARTS];
    cairn_tensor grads[PARTS];
    reference r = {.size = size};
    for (int i = 0; i < PARTS; i++) {
        parts[i] = transposed(normal(dtype, 4, shapes[i]), 1, 2);
        grads[i] = normal(dtype, 4, parts[i].shape);
        r.values[i] = i == OUT ? zeros(cairn_view_count(&parts[i])) : values_of(&parts[i]);
        r.grads[i] = i == OUT ? values_of(&grads[i]) : zeros(cairn_view_count(&parts[i]));
    }
    cairn_tensor mask = empty(CAIRN_BOOL, SHAPE(size.queries, size.keys));
    cairn_tensor logsumexp = empty(CAIRN_FLOAT32, SHAPE(BATCH, HEADS, size.queries));
    cairn_tensor key = empty(CAIRN_INT64, SHAPE(2));
    OK(cairn_bernoulli(stream, generator, &mask, cairn_real_value(0.6)));
    for (int i = 0; i < 2; i++) {
        cairn_tensor part = sliced(mask, 1, i ? size.keys - size.hidden[1] : 0, size.hidden[i]);
        OK(cairn_fill(stream, &part, cairn_integer_value(0)));
    }
    r.mask = values_of(&mask);
    r.factors = dropout_factors(size);
    double *weights = zeros(size.keys);
    for (int64_t row = 0; row < size.queries * BATCH * HEADS; row++)
        solve_row(&r, row, weights);

    cairn_attention attention = {.query = &parts[QUERY],
                                 .key = &parts[KEY],
                                 .value = &parts[VALUE],
                                 .mask = size.masked ? &mask : NULL,
                                 .scale = 0.25,
                                 .dropout = size.dropout,
                                 .causal = size.causal,
                                 .diagonal = size.diagonal,
                                 .out = &parts[OUT],
                                 .logsumexp = &logsumexp,
                                 .random_key = &key};
    OK(cairn_attention_forward(stream, generator, &attention));
    OK(cairn_attention_backward(stream, &grads[QUERY], &grads[KEY], &grads[VALUE], &grads[OUT],
                                &attention));
    CLOSE(&parts[OUT], r.values[OUT], tolerance);
    for (int i = 0; i < OUT; i++)
        CLOSE(&grads[i], r.grads[i], tolerance);
}

TEST(forward_and_backward_match_the_formula) {
    static const problem problems[] = {
        {1, 1, 0, false, false, 0, {0}},         {1, 700, 0, false, true, 0, {0}},
        {0, 5, 0, false, false, 0, {0}},         {5, 0, 0, false, false, 0, {0}},
        {7, 3, 0, true, true, 0, {0}},           {131, 131, 0, true, false, 0, {0}},
        {100, 600, 500, true, true, 0.25, {0}},  {120, 33, -87, true, false, 0, {0}},
        {9, 70, 0, false, false, 0.5, {0}},      {3, 4, 0, false, false, 1, {0}},
        {1, 1100, 0, false, true, 0, {0, 1091}}, {20, 1100, 0, false, true, 0.25, {600, 130}},
        {5, 40, 0, false, true, 0, {40, 0}}};
    for (int i = 0; i < CAIRN_LENGTH(problems); i++) {
        check_attention(problems[i], CAIRN_FLOAT32, 2e-5);
        check_attention(problems[i], i % 2 ? CAIRN_FLOAT16 : CAIRN_BFLOAT16, i % 2 ? 3e-3 : 2e-2);
    }
}

/* Blocks that run together share the packing of their keys, of which each sees more. */
TEST(a_block_of_queries_has_the_same_bits_alone) {
    enum { QUERIES = 320, KEYS = 530, BLOCK = 96, DIAGONAL = 300 };
    const cairn_dtype dtypes[] = {CAIRN_FLOAT32, CAIRN_FLOAT16};
    for (int i = 0; i < CAIRN_LENGTH(dtypes); i++) {
        cairn_tensor query = normal(dtypes[i], SHAPE(1, 6, QUERIES, 5));
        cairn_tensor key = normal(dtypes[i], SHAPE(1, 1, KEYS, 5));
        cairn_tensor value = normal(dtypes[i], SHAPE(1, 1, KEYS, i ? 16 : 67));
        cairn_tensor together = empty(dtypes[i], SHAPE(1, 6, QUERIES, value.shape[3]));
        cairn_tensor apart = empty(dtypes[i], 4, together.shape);
        cairn_attention attention = {&query,          &key,        &value,
                                     .scale = 0.5,    .causal = 1, .diagonal = DIAGONAL,
                                     .out = &together};
        OK(cairn_attention_forward(stream, NULL, &attention));
        for (int64_t top = 0; top < QUERIES; top += BLOCK) {
            cairn_tensor some = sliced(query, 2, top, cairn_min(BLOCK, QUERIES - top));
            cairn_tensor out = sliced(apart, 2, top, some.shape[2]);
            attention.query = &some;
            attention.out = &out;
            attention.diagonal = DIAGONAL + top;
            OK(cairn_attention_forward(stream, NULL, &attention));
        }
        CLOSE(&together, values_of(&apart), 0);
    }
}

TEST(the_unused_end_of_a_cache_is_not_read) {
    cairn_tensor query = normal(CAIRN_FLOAT32, SHAPE(1, 2, 1, 16));
    cairn_tensor cache = normal(CAIRN_FLOAT32, SHAPE(1, 2, 900, 16));
    cairn_tensor mask = holding(zeros(900), CAIRN_BFLOAT16, SHAPE(900));
    cairn_tensor outs[] = {empty(CAIRN_FLOAT32, 4, query.shape),
                           empty(CAIRN_FLOAT32, 4, query.shape)};
    cairn_tensor used = sliced(cache, 2, 0, 37);
    cairn_tensor unused = sliced(cache, 2, 37, 863);
    cairn_tensor hidden = sliced(mask, 0, 37, 863);
    OK(cairn_fill(stream, &unused, cairn_real_value(NAN)));
    OK(cairn_fill(stream, &hidden, cairn_real_value(-INFINITY)));
    for (int i = 0; i < 2; i++) {
        const cairn_tensor *keys = i ? &cache : &used;
        cairn_attention attention = {.query = &query,
                                     .key = keys,
                                     .value = keys,
                                     .mask = i ? &mask : NULL,
                                     .scale = 0.25,
                                     .out = &outs[i]};
        OK(cairn_attention_forward(stream, generator, &attention));
    }
    CLOSE(&outs[1], values_of(&outs[0]), 0);
}

/* A step of decoding. Batch item i uses `used - 100 i` keys of the cache. */
typedef struct step {
    int64_t batch, heads, groups, queries, keys, used, width, value_width;
} step;

/* The mask has a bias for each head, or else hides the first keys too, as left padding does. */
static cairn_tensor cache_mask(step size, cairn_dtype dtype) {
    cairn_tensor mask = dtype == CAIRN_BOOL
                            ? empty(dtype, SHAPE(size.batch, 1, 1, size.keys))
                            : normal(dtype, SHAPE(size.batch, size.heads, size.queries, size.keys));
    OK(dtype == CAIRN_BOOL ? cairn_fill(stream, &mask, cairn_integer_value(0)) : CAIRN_OK);
    for (int64_t item = 0; item < size.batch; item++) {
        int64_t used = cairn_max(size.used - 100 * item, 0);
        cairn_tensor own = sliced(mask, 0, item, 1);
        cairn_tensor part = dtype == CAIRN_BOOL ? sliced(own, 3, used / 2, used - used / 2)
                                                : sliced(own, 3, used, size.keys - used);
        OK(cairn_fill(stream, &part, cairn_real_value(dtype == CAIRN_BOOL ? 1 : -INFINITY)));
    }
    return mask;
}

static void check_step(step size, cairn_dtype dtype, cairn_dtype mask_dtype, double tolerance) {
    cairn_tensor query = normal(dtype, SHAPE(size.batch, size.heads, size.queries, size.width));
    cairn_tensor key = normal(dtype, SHAPE(size.batch, size.groups, size.keys, size.width));
    cairn_tensor value = transposed(
        normal(dtype, SHAPE(size.batch, size.keys, size.groups, size.value_width)), 1, 2);
    cairn_tensor out = empty(dtype, SHAPE(size.batch, size.heads, size.queries, size.value_width));
    cairn_tensor logsumexp = empty(CAIRN_FLOAT32, 3, out.shape);
    cairn_tensor mask = cache_mask(size, mask_dtype);
    const double *inputs[] = {values_of(&query), values_of(&key), values_of(&value)};
    const double *masks = values_of(&mask);
    double *wanted = zeros(cairn_view_count(&out));
    double *logarithms = zeros(cairn_view_count(&logsumexp));
    double *weights = zeros(size.keys);
    for (int64_t row = 0; row < size.batch * size.heads * size.queries; row++) {
        int64_t first = row / size.queries / (size.heads / size.groups) * size.keys;
        double total = 0;
        for (int64_t j = 0; j < size.keys; j++) {
            double bias = mask_dtype == CAIRN_BOOL
                              ? log(masks[row / size.queries / size.heads * size.keys + j])
                              : masks[row * size.keys + j];
            double score = dot(inputs[QUERY] + row * size.width,
                               inputs[KEY] + (first + j) * size.width, (int)size.width);
            total += weights[j] = exp(0.25 * score + bias);
        }
        for (int64_t j = 0; total > 0 && j < size.keys; j++)
            add_scaled(wanted + row * size.value_width,
                       inputs[VALUE] + (first + j) * size.value_width, weights[j] / total,
                       (int)size.value_width);
        logarithms[row] = total > 0 ? log(total) : 0;
    }
    cairn_attention attention = {
        &query, &key, &value, &mask, 0.25, .out = &out, .logsumexp = &logsumexp};
    OK(cairn_attention_forward(stream, NULL, &attention));
    CLOSE(&out, wanted, tolerance);
    CLOSE(&logsumexp, logarithms, 2e-5);
}

TEST(decoding_matches_the_formula) {
    static const step steps[] = {{1, 6, 2, 1, 700, 600, 64, 64},  {3, 2, 2, 1, 300, 157, 80, 96},
                                 {2, 4, 1, 1, 520, 513, 128, 33}, {1, 2, 1, 1, 256, 256, 7, 256},
                                 {1, 7, 1, 3, 300, 290, 96, 130}, {1, 64, 8, 16, 1030, 770, 1, 1}};
    for (int i = 0; i < CAIRN_LENGTH(steps); i++) {
        check_step(steps[i], CAIRN_FLOAT32, i % 2 ? CAIRN_BOOL : CAIRN_FLOAT32, 2e-5);
        check_step(steps[i], CAIRN_BFLOAT16, i % 2 ? CAIRN_BFLOAT16 : CAIRN_BOOL, 4e-3);
        check_step(steps[i], CAIRN_FLOAT16, i % 3 ? CAIRN_BOOL : CAIRN_FLOAT16, 1e-3);
    }
}

/* A head alone runs on one thread, and sees only the keys in use. Together, the heads' partial
 * results are too large to keep at once. */
TEST(a_decoded_head_has_the_same_bits_in_any_batch_and_cache) {
    const step size = {3, 64, 8, 4, 2400, 2100, 8, 100};
    cairn_tensor query = normal(CAIRN_FLOAT32, SHAPE(3, 64, 4, 8));
    cairn_tensor key = normal(CAIRN_FLOAT32, SHAPE(3, 8, size.keys, 8));
    cairn_tensor value = normal(CAIRN_FLOAT32, SHAPE(size.keys, 100));
    value = (cairn_tensor){value.buffer,           value.offset,  value.dtype, 4,
                           {3, 8, size.keys, 100}, {0, 0, 100, 1}};
    cairn_tensor mask = cache_mask(size, CAIRN_BOOL);
    cairn_tensor whole = empty(CAIRN_FLOAT32, SHAPE(3, 64, 4, 100));
    cairn_tensor alone = empty(CAIRN_FLOAT32, SHAPE(1, 1, 4, 100));
    OK(cairn_attention_forward(stream, NULL,
                               &(cairn_attention){&query, &key, &value, &mask, 1, .out = &whole}));
    for (int64_t item = 0; item < 3; item++) {
        int64_t head = 30 * item;
        int64_t used = size.used - 100 * item;
        const cairn_tensor own[] = {
            sliced(sliced(query, 0, item, 1), 1, head, 1),
            sliced(sliced(sliced(key, 0, item, 1), 1, head / 8, 1), 2, 0, used),
            sliced(sliced(sliced(value, 0, item, 1), 1, head / 8, 1), 2, 0, used),
            sliced(sliced(mask, 0, item, 1), 3, 0, used),
            sliced(sliced(whole, 0, item, 1), 1, head, 1)};
        OK(cairn_attention_forward(
            stream, NULL, &(cairn_attention){own, own + 1, own + 2, own + 3, 1, .out = &alone}));
        CLOSE(&alone, values_of(&own[4]), 0);
    }
}

MAIN(CASE(forward_and_backward_match_the_formula), CASE(a_block_of_queries_has_the_same_bits_alone),
     CASE(the_unused_end_of_a_cache_is_not_read), CASE(decoding_matches_the_formula),
     CASE(a_decoded_head_has_the_same_bits_in_any_batch_and_cache))
