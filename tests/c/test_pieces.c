/* Ops on tensors larger than the budget give the bits that they give with none. */
#include <stdio.h>

#include "support.h"

typedef cairn_tensor (*computation)(const void *context);

static void set_budget(const char *size) {
    OK(cairn_placement_configure(&(cairn_setting){"ram", size}, 1, NULL, NULL));
}

static void *bytes_of(const cairn_tensor *tensor, size_t *size) {
    *size = (size_t)(cairn_view_count(tensor) * cairn_dtype_bytes(tensor->dtype));
    void *bytes = zeros((int64_t)(*size / sizeof(double)));
    OK(cairn_tensor_read(stream, tensor, bytes, *size));
    return bytes;
}

/* Each tile counts as a launch. This is where the count was when the op under test began. */
static uint64_t launches_before;

/* Leaves what has been launched so far, such as the making of inputs, out of the counts. */
static void start_counting(void) {
    OK(cairn_synchronize());
    launches_before = cairn_count(CAIRN_COUNT_LAUNCHES);
}

static void expect_same_within(int mebibytes, computation compute, const void *context) {
    uint64_t launches[2];
    char budget[16];
    size_t size = 0;
    void *results[2];
    snprintf(budget, sizeof budget, "%dM", mebibytes);
    uint64_t stored = 0;
    for (int is_limited = 0; is_limited < 2; is_limited++) {
        set_budget(is_limited ? budget : NULL);
        stored = cairn_placement_count(CAIRN_BYTES_STORED);
        OK(cairn_generator_set(stream, generator, (cairn_generator_state){.seed = 3}));
        start_counting();
        cairn_tensor result = compute(context);
        OK(cairn_synchronize());
        launches[is_limited] = cairn_count(CAIRN_COUNT_LAUNCHES) - launches_before;
        results[is_limited] = bytes_of(&result, &size);
        if (is_limited)
            assert_true(cairn_placement_count(CAIRN_PEAK_RESIDENT_BYTES) <= (uint64_t)mebibytes
                                                                                << 20);
        free_tensors();
    }
    assert_true(cairn_placement_count(CAIRN_BYTES_STORED) > stored);
    assert_true(launches[1] > launches[0]);
    assert_true(memcmp(results[0], results[1], size) == 0);
}

typedef struct product {
    cairn_dtype dtype;
    int64_t batch, rows, columns, depth;
    bool transposes[3]; /* of the output, a and b */
    bool adds_in_place;
} product;

static cairn_tensor matrices(const product *own, int64_t rows, int64_t columns, bool transposes) {
    return transposes ? transposed(normal(own->dtype, SHAPE(own->batch, columns, rows)), 1, 2)
                      : normal(own->dtype, SHAPE(own->batch, rows, columns));
}

static cairn_tensor multiply(const void *context) {
    const product *own = context;
    cairn_tensor out = matrices(own, own->rows, own->columns, own->transposes[0]);
    cairn_tensor a = matrices(own, own->rows, own->depth, own->transposes[1]);
    cairn_tensor b = matrices(own, own->depth, own->columns, own->transposes[2]);
    cairn_tensor bias = own->adds_in_place ? out : normal(own->dtype, SHAPE(own->columns));
    OK(cairn_matmul(stream, &out, &a, &b, &bias, 0.7, 1.3));
    return out;
}

TEST(products_are_cut_along_every_axis) {
    static const product cases[] = {
        {CAIRN_FLOAT32, 1, 1, 9001, 771, {false, false, true}, false},
        {CAIRN_FLOAT32, 1, 1, 3001, 2307, {false, false, false}, false},
        {CAIRN_BFLOAT16, 1, 3, 4099, 3333, {false, false, false}, true},
        {CAIRN_FLOAT32, 1, 2307, 2, 3001, {false, true, false}, false},
        {CAIRN_FLOAT16, 1, 41, 2050, 6500, {true, true, false}, true},
        {CAIRN_BFLOAT16, 1, 18, 130, 90001, {false, false, false}, false},
        {CAIRN_FLOAT32, 1, 2, 1, 3000001, {false, false, true}, false},
        {CAIRN_FLOAT32, 1, 2500, 2500, 9, {false, false, false}, true},
        {CAIRN_FLOAT32, 700, 5, 90, 101, {false, false, true}, false}};
    for (int i = 0; i < CAIRN_LENGTH(cases); i++)
        expect_same_within(20, multiply, &cases[i]);
}

/* The depth is long enough to be split. The layouts take the dot path and the packed path. */
static cairn_tensor multiply_int8(const void *context) {
    const bool *transposes = context;
    cairn_tensor a = empty(CAIRN_INT8, SHAPE(3, 700001));
    cairn_tensor b = *transposes ? transposed(empty(CAIRN_INT8, SHAPE(33, 700001)), 0, 1)
                                 : empty(CAIRN_INT8, SHAPE(700001, 33));
    cairn_tensor out = empty(CAIRN_INT32, SHAPE(3, 33));
    OK(cairn_integers(stream, generator, &a, -128, 127));
    OK(cairn_integers(stream, generator, &b, -128, 127));
    OK(cairn_integers(stream, generator, &out, -1000, 1000));
    start_counting();
    OK(cairn_matmul(stream, &out, &a, &b, &out, 1, 1));
    return out;
}

TEST(int8_products_are_split_along_k) {
    expect_same_within(20, multiply_int8, &(bool){false});
    expect_same_within(20, multiply_int8, &(bool){true});
}

static cairn_tensor blend(const void *context) {
    (void)context;
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(1500, 1501));
    cairn_tensor y = transposed(normal(CAIRN_FLOAT64, SHAPE(1501, 1500)), 0, 1);
    cairn_tensor row = normal(CAIRN_BFLOAT16, SHAPE(1501));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1500, 1501));
    OK(cairn_map(stream, CAIRN_MUL, &x,
                 (cairn_value[]){cairn_tensor_value(&x), cairn_tensor_value(&y)}, 2));
    OK(cairn_map(stream, CAIRN_MUL, &out,
                 (cairn_value[]){cairn_tensor_value(&x), cairn_tensor_value(&row)}, 2));
    OK(cairn_dropout(stream, generator, &x, NULL, &out, 0.3));
    OK(cairn_triangle(stream, &out, &x, true, -7));
    return out;
}

TEST(elementwise_ops_keep_their_indices_and_random_numbers) {
    expect_same_within(8, blend, NULL);
}

typedef struct folding {
    cairn_reduction reduction;
    int64_t shape[3], kept[3];
} folding;

static cairn_tensor fold(const void *context) {
    const folding *own = context;
    cairn_tensor input = normal(CAIRN_FLOAT32, 3, own->shape);
    cairn_tensor out =
        empty(own->reduction == CAIRN_ARGMAX ? CAIRN_INT64 : CAIRN_FLOAT32, 3, own->kept);
    OK(cairn_reduce(stream, own->reduction, &out, &input));
    return out;
}

static cairn_tensor normalise(const void *context) {
    cairn_tensor x = normal(CAIRN_FLOAT32, 2, context);
    cairn_tensor out = empty(CAIRN_FLOAT32, 2, context);
    OK(cairn_softmax(stream, CAIRN_LOG_SOFTMAX, &out, &x, 1));
    return out;
}

TEST(reductions_keep_their_order) {
    static const folding cases[] = {
        {CAIRN_SUM, {3, 1001, 1703}, {1, 1, 1}},   {CAIRN_ARGMAX, {3, 1001, 1703}, {1, 1, 1}},
        {CAIRN_MEAN, {3001, 3, 571}, {1, 3, 571}}, {CAIRN_NORM_2, {701, 5, 1403}, {1, 5, 1}},
        {CAIRN_SUM, {3001, 3, 571}, {3001, 3, 1}}, {CAIRN_MAX, {5, 1001, 1003}, {1, 1001, 1003}}};
    for (int i = 0; i < CAIRN_LENGTH(cases); i++)
        expect_same_within(16, fold, &cases[i]);
    expect_same_within(16, normalise, (const int64_t[]){2, 2500003});
    expect_same_within(16, normalise, (const int64_t[]){2500, 1003});
}

static cairn_tensor indices_below(int64_t high, int rank, const int64_t *shape) {
    cairn_tensor indices = empty(CAIRN_INT64, rank, shape);
    OK(cairn_integers(stream, generator, &indices, -high, high - 1));
    return indices;
}

static cairn_tensor look_up_and_add(const void *context) {
    int axis = *(const int *)context;
    cairn_tensor table = normal(CAIRN_FLOAT32, SHAPE(2203, 2203));
    cairn_tensor indices = indices_below(2203, SHAPE(1500));
    cairn_tensor list = empty(CAIRN_FLOAT32, SHAPE(axis ? 2203 : 1500, axis ? 1500 : 2203));
    OK(cairn_take(stream, &list, &table, axis, &indices, 1, CAIRN_INDEX_WRAP));
    indices = indices_below(2203, SHAPE(1500));
    OK(cairn_put(stream, &table, &list, axis, &indices, 1,
                 CAIRN_INDEX_WRAP | CAIRN_INDEX_ACCUMULATE));
    return table;
}

static cairn_tensor scatter_points(const void *context) {
    (void)context;
    cairn_tensor table = normal(CAIRN_FLOAT32, SHAPE(900001, 5));
    cairn_tensor indices = indices_below(900001, SHAPE(200003, 5));
    cairn_tensor list = empty(CAIRN_FLOAT32, SHAPE(200003, 5));
    OK(cairn_gather(stream, &list, &table, 0, &indices, CAIRN_INDEX_WRAP));
    indices = indices_below(900001, SHAPE(200003, 5));
    OK(cairn_scatter(stream, &table, &list, 0, &indices, CAIRN_INDEX_WRAP));
    return table;
}

TEST(gather_and_scatter_work_through_a_table) {
    for (int axis = 0; axis < 2; axis++)
        expect_same_within(16, look_up_and_add, &axis);
    expect_same_within(16, scatter_points, NULL);
}

/* The context has the table's rows, the values' rows and their width. */
static cairn_tensor add_16_bit_rows(const void *context) {
    const int64_t *sizes = context;
    cairn_tensor table = normal(CAIRN_BFLOAT16, SHAPE(sizes[0], sizes[2]));
    cairn_tensor list = normal(CAIRN_BFLOAT16, SHAPE(sizes[1], sizes[2]));
    cairn_tensor indices = indices_below(20, SHAPE(sizes[1]));
    OK(cairn_put(stream, &table, &list, 0, &indices, 1, CAIRN_INDEX_WRAP | CAIRN_INDEX_ACCUMULATE));
    return table;
}

/* The last has too many indices to sort within the budget. */
TEST(sums_of_16_bit_values_are_carried_from_piece_to_piece) {
    const int64_t sizes[][3] = {{40, 9000, 1000}, {8000, 3000, 1000}, {8000000, 400000, 1}};
    for (int i = 0; i < CAIRN_LENGTH(sizes); i++)
        expect_same_within(16, add_16_bit_rows, sizes[i]);
}

TEST(a_gather_fetches_only_what_it_picks) {
    cairn_tensor table = normal(CAIRN_FLOAT32, SHAPE(8000, 1000));
    cairn_tensor index = holding((double[]){5000}, CAIRN_INT64, SHAPE(1));
    cairn_tensor row = empty(CAIRN_FLOAT32, SHAPE(1, 1000));
    cairn_tensor original = sliced(table, 0, 5000, 1);
    const double *expected = values_of(&original);
    OK(cairn_buffer_demote(table.buffer, CAIRN_NVME_MMAP, NULL));
    uint64_t before = cairn_placement_count(CAIRN_BYTES_LOADED);
    OK(cairn_take(stream, &row, &table, 0, &index, 1, 0));
    CLOSE(&row, expected, 0);
    assert_in_range(cairn_placement_count(CAIRN_BYTES_LOADED) - before, 1, 4 << 20);

    OK(cairn_fill(stream, &index, cairn_integer_value(8000)));
    OK(cairn_set_queue_mode(0));
    FAILS(cairn_put(stream, &table, &row, 0, &index, 1, 0), CAIRN_OUT_OF_RANGE, "index 8000");
    CLOSE(&original, expected, 0);
}

static cairn_tensor scan_and_sort(const void *context) {
    (void)context;
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(3, 1400, 1001));
    cairn_tensor top = empty(CAIRN_FLOAT32, SHAPE(3, 1400, 9));
    OK(cairn_scan(stream, CAIRN_SUM, &x, &x, 2));
    OK(cairn_sort(stream, &top, NULL, &x, 2, true));
    return top;
}

static cairn_tensor attend(const void *context) {
    (void)context;
    cairn_tensor query = normal(CAIRN_FLOAT32, SHAPE(40, 4, 3, 64));
    cairn_tensor key = normal(CAIRN_FLOAT32, SHAPE(40, 2, 500, 64));
    cairn_tensor value = normal(CAIRN_FLOAT32, SHAPE(40, 2, 500, 64));
    cairn_tensor mask = normal(CAIRN_FLOAT32, SHAPE(40, 1, 1, 500));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(40, 4, 3, 64));
    cairn_attention attention = {
        .query = &query, .key = &key, .value = &value, .mask = &mask, .scale = 0.1, .out = &out};
    OK(cairn_attention_forward(stream, NULL, &attention));
    return out;
}

TEST(lines_and_attention_are_cut_between_their_items) {
    expect_same_within(12, scan_and_sort, NULL);
    expect_same_within(18, attend, NULL);
}

typedef enum mask_kind { NO_MASK, MASK_FOR_ALL, MASK_PER_ITEM, MASK_PER_HEAD } mask_kind;

typedef struct attention_case {
    cairn_dtype dtype;
    int64_t batch, heads, groups, queries, keys;
    mask_kind mask;
    bool causal;
} attention_case;

static cairn_tensor mask_for(const attention_case *own) {
    if (own->mask == MASK_PER_ITEM)
        return normal(own->dtype, SHAPE(own->batch, 1, 1, own->keys));
    cairn_tensor mask = own->mask == MASK_PER_HEAD
                            ? empty(CAIRN_BOOL, SHAPE(own->heads, own->queries, own->keys))
                            : empty(CAIRN_BOOL, SHAPE(own->queries, own->keys));
    OK(cairn_bernoulli(stream, generator, &mask, cairn_real_value(0.7)));
    return mask;
}

/* Takes a dense tensor from the front of the vector. */
static cairn_tensor carve(cairn_tensor *vector, int rank, const int64_t *shape) {
    cairn_tensor part = cairn_view_dense(vector->dtype, rank, shape);
    part.buffer = vector->buffer;
    part.offset = vector->offset;
    vector->offset += cairn_view_count(&part);
    return part;
}

/* Gives the output and the three gradients, end to end. */
static cairn_tensor attend_and_differentiate(const void *context) {
    const attention_case *own = context;
    cairn_tensor query = normal(own->dtype, SHAPE(own->batch, own->heads, own->queries, 64));
    cairn_tensor key = normal(own->dtype, SHAPE(own->batch, own->groups, own->keys, 64));
    cairn_tensor value = normal(own->dtype, 4, key.shape);
    cairn_tensor grad_out = normal(own->dtype, 4, query.shape);
    cairn_tensor mask = mask_for(own);
    cairn_tensor logsumexp = empty(CAIRN_FLOAT32, 3, query.shape);
    cairn_tensor results =
        empty(own->dtype, SHAPE(2 * (cairn_view_count(&query) + cairn_view_count(&key))));
    cairn_tensor rest = results;
    cairn_tensor out = carve(&rest, 4, query.shape);
    cairn_tensor grad_query = carve(&rest, 4, query.shape);
    cairn_tensor grad_key = carve(&rest, 4, key.shape);
    cairn_tensor grad_value = carve(&rest, 4, key.shape);
    cairn_attention attention = {.query = &query,
                                 .key = &key,
                                 .value = &value,
                                 .mask = own->mask == NO_MASK ? NULL : &mask,
                                 .scale = 0.1,
                                 .causal = own->causal,
                                 .diagonal = own->keys - own->queries,
                                 .out = &out,
                                 .logsumexp = &logsumexp};
    start_counting();
    OK(cairn_attention_forward(stream, NULL, &attention));
    OK(cairn_attention_backward(stream, &grad_query, &grad_key, &grad_value, &grad_out,
                                &attention));
    return results;
}

/* In each, the operands of the forward op alone are larger than the budget. A batch of 1 can only
 * be cut by heads. */
TEST(attention_and_its_gradients_are_cut_by_batch_and_heads) {
    static const attention_case cases[] = {
        {CAIRN_FLOAT32, 160, 1, 1, 5, 600, MASK_PER_ITEM, false},
        {CAIRN_FLOAT32, 1, 160, 160, 5, 600, NO_MASK, true},
        {CAIRN_FLOAT32, 1, 240, 80, 3, 1200, MASK_PER_HEAD, false},
        {CAIRN_BFLOAT16, 2, 640, 160, 150, 9, MASK_FOR_ALL, false},
        {CAIRN_FLOAT16, 37, 10, 5, 2, 1100, MASK_PER_ITEM, true}};
    for (int i = 0; i < CAIRN_LENGTH(cases); i++)
        expect_same_within(44, attend_and_differentiate, &cases[i]);
}

/* It has no batch to cut, and its mask is too large to hold. It still saves its random key. */
TEST(attention_on_an_empty_batch_holds_the_page_of_its_key) {
    cairn_tensor none = empty(CAIRN_FLOAT32, SHAPE(0, 1, 3000, 8));
    cairn_tensor out = empty(CAIRN_FLOAT32, 4, none.shape);
    cairn_tensor mask = empty(CAIRN_FLOAT32, SHAPE(3000, 3000));
    cairn_tensor keys = empty(CAIRN_INT64, SHAPE(1 << 20));
    cairn_tensor key = sliced(keys, 0, 1 << 19, 2);
    set_budget("16M");
    OK(cairn_fill(stream, &keys, cairn_integer_value(0)));
    OK(cairn_buffer_demote(keys.buffer, CAIRN_NVME_MMAP, NULL));
    OK(cairn_generator_set(stream, generator, (cairn_generator_state){.seed = 3, .offset = 8}));
    cairn_attention attention = {.query = &none,
                                 .key = &none,
                                 .value = &none,
                                 .mask = &mask,
                                 .dropout = 0.5,
                                 .out = &out,
                                 .random_key = &key};
    OK(cairn_attention_forward(stream, generator, &attention));
    CLOSE(&key, ((const double[]){3, 8}), 0);
}

typedef struct scan_case {
    cairn_dtype dtype;
    int64_t shape[2];
    int axis;
    bool in_place;
} scan_case;

static cairn_tensor running_sum(const void *context) {
    const scan_case *own = context;
    cairn_tensor x = empty(own->dtype, 2, own->shape);
    cairn_tensor out = own->in_place ? x : empty(own->dtype, 2, own->shape);
    OK(cairn_dtype_is_float(own->dtype) ? cairn_normal(stream, generator, &x, 0, 1)
                                        : cairn_integers(stream, generator, &x, -9, 9));
    start_counting();
    OK(cairn_scan(stream, CAIRN_SUM, &out, &x, own->axis));
    return out;
}

/* A line's total is carried in 64 bits, and not read back from the rounded output. */
TEST(a_scan_is_cut_between_its_lines_or_along_them) {
    static const scan_case cases[] = {{CAIRN_FLOAT32, {500003, 7}, 1, false},
                                      {CAIRN_FLOAT32, {1, 5000003}, 1, false},
                                      {CAIRN_BFLOAT16, {1, 9000001}, 1, true},
                                      {CAIRN_INT64, {2, 1300001}, 1, false},
                                      {CAIRN_FLOAT32, {900001, 5}, 0, true}};
    for (int i = 0; i < CAIRN_LENGTH(cases); i++)
        expect_same_within(16, running_sum, &cases[i]);
}

/* Replays out = tanh(source) * x, where the source is x itself or a product. The graph is compiled
 * to one launch, so all that it counts are that launch's tiles, and each must use generated code.
 */
static cairn_tensor replay_fused(const void *context) {
    const int64_t *sizes = context; /* M, N, and K or 0 for no product */
    cairn_tensor x = normal(CAIRN_FLOAT32, 2, sizes);
    cairn_tensor a = normal(CAIRN_FLOAT32, SHAPE(sizes[0], sizes[2]));
    cairn_tensor b = normal(CAIRN_FLOAT32, SHAPE(sizes[2], sizes[1]));
    cairn_tensor bias = normal(CAIRN_FLOAT32, SHAPE(sizes[1]));
    cairn_tensor out = empty(CAIRN_FLOAT32, 2, sizes);
    cairn_tensor hidden;
    cairn_graph *graph = NULL;
    OK(cairn_graph_create(&graph));
    OK(cairn_graph_begin_trace(graph, stream));
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, 2, sizes, &hidden));
    OK(sizes[2] > 0 ? cairn_matmul(stream, &hidden, &a, &b, &bias, 0.01, 1)
                    : cairn_copy(stream, &hidden, &x));
    OK(cairn_map(stream, CAIRN_TANH, &hidden, (cairn_value[]){cairn_tensor_value(&hidden)}, 1));
    OK(cairn_map(stream, CAIRN_MUL, &out,
                 (cairn_value[]){cairn_tensor_value(&hidden), cairn_tensor_value(&x)}, 2));
    cairn_buffer_free(hidden.buffer);
    OK(cairn_graph_end_trace(graph, NULL, 0));
    start_counting();
    uint64_t compiled = cairn_count(CAIRN_COUNT_COMPILED_LAUNCHES);
    OK(cairn_graph_replay(graph, stream));
    OK(cairn_synchronize());
    compiled = cairn_count(CAIRN_COUNT_COMPILED_LAUNCHES) - compiled;
    uint64_t launches = cairn_count(CAIRN_COUNT_LAUNCHES) - launches_before;
    /* A long K is split, and then the tiles before the last only add to partial sums. */
    assert_in_range(compiled, sizes[2] > 100 ? 1 : launches, launches);
    cairn_graph_destroy(graph);
    return out;
}

TEST(tiles_keep_their_generated_code_and_epilogue) {
    const int64_t sizes[][3] = {{2100, 2003, 0}, {2100, 2003, 9}, {3, 9001, 771}, {7, 64, 90001}};
    for (int i = 0; i < CAIRN_LENGTH(sizes); i++)
        expect_same_within(24, replay_fused, sizes[i]);
}

/* The product is a batch, or else one matrix whose rows the epilogue splits into samples. */
static cairn_tensor replay_per_sample(const void *is_batch) {
    enum { SAMPLES = 5, ROWS = 30011, COLUMNS = 24, K = 7 };
    cairn_tensor a = normal(CAIRN_FLOAT32, SHAPE(SAMPLES, ROWS, K));
    cairn_tensor b = normal(CAIRN_FLOAT32, SHAPE(K, COLUMNS));
    cairn_tensor scales = normal(CAIRN_FLOAT32, SHAPE(SAMPLES, 1, COLUMNS));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(SAMPLES, ROWS, COLUMNS));
    cairn_tensor hidden;
    cairn_graph *graph = NULL;
    OK(cairn_graph_create(&graph));
    OK(cairn_graph_begin_trace(graph, stream));
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, out.rank, out.shape, &hidden));
    cairn_tensor result = hidden;
    if (!*(const bool *)is_batch) {
        a.shape[0] = result.shape[0] = 1;
        a.shape[1] = result.shape[1] = (int64_t)SAMPLES * ROWS;
    }
    OK(cairn_matmul(stream, &result, &a, &b, NULL, 1, 0));
    OK(cairn_map(stream, CAIRN_MUL, &out,
                 (cairn_value[]){cairn_tensor_value(&hidden), cairn_tensor_value(&scales)}, 2));
    cairn_buffer_free(hidden.buffer);
    OK(cairn_graph_end_trace(graph, NULL, 0));
    start_counting();
    OK(cairn_graph_replay(graph, stream));
    cairn_graph_destroy(graph);
    return out;
}

TEST(an_epilogue_with_a_row_for_each_sample_is_cut_too) {
    expect_same_within(24, replay_per_sample, &(bool){true});
    expect_same_within(24, replay_per_sample, &(bool){false});
}

/* Its temporaries are larger than the budget too. */
static cairn_tensor replay_layer(const void *context) {
    (void)context;
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(1200, 40));
    cairn_tensor weight = normal(CAIRN_FLOAT32, SHAPE(40, 4000));
    cairn_tensor total = normal(CAIRN_FLOAT32, SHAPE(1, 4000));
    cairn_graph *graph = NULL;
    cairn_stream *side = NULL;
    cairn_tensor hidden;
    OK(cairn_graph_create(&graph));
    OK(cairn_stream_create(&side));
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
    OK(cairn_tensor_allocate(side, CAIRN_FLOAT32, SHAPE(1200, 4000), &hidden));
    OK(cairn_matmul(side, &hidden, &x, &weight, &total, 1, 0.01));
    OK(cairn_map(side, CAIRN_TANH, &hidden, (cairn_value[]){cairn_tensor_value(&hidden)}, 1));
    OK(cairn_dropout(side, generator, &hidden, NULL, &hidden, 0.2));
    OK(cairn_reduce(side, CAIRN_SUM, &total, &hidden));
    cairn_buffer_free(hidden.buffer);
    OK(cairn_graph_end(graph, side));
    for (int i = 0; i < 2; i++)
        OK(cairn_graph_replay(graph, stream));
    cairn_graph_destroy(graph);
    OK(cairn_stream_destroy(side));
    return total;
}

/* One sample with its channels last, so that only cuts between pixels shed pages. */
static cairn_tensor large_image(cairn_dtype dtype, int64_t height, int64_t width) {
    cairn_tensor made = empty(dtype, SHAPE(1, height, width, 16));
    return transposed(transposed(made, 1, 3), 2, 3);
}

static cairn_tensor pool_and_resize(const void *context) {
    (void)context;
    cairn_tensor x = large_image(CAIRN_FLOAT32, 451, 400);
    cairn_tensor pooled = large_image(CAIRN_FLOAT32, 226, 200);
    cairn_tensor indices = large_image(CAIRN_INT64, 226, 200);
    const cairn_pooling pooling = {.taps = {3, 3},
                                   .stride = {2, 2},
                                   .padding = {2, 1},
                                   .dilation = {2, 1},
                                   .indices = &indices};
    const cairn_interpolation cubic = {.mode = CAIRN_CUBIC};
    OK(cairn_uniform(stream, generator, &x, -1, 1));
    start_counting();
    OK(cairn_pooling_forward(stream, &pooled, &x, &pooling));
    OK(cairn_interpolate(stream, &x, &pooled, &cubic));
    OK(cairn_interpolate_backward(stream, &pooled, &x, &cubic));
    OK(cairn_pooling_backward(stream, &x, &pooled, &pooling));
    return x;
}

static cairn_tensor normalise_batch(const void *context) {
    (void)context;
    cairn_tensor x = large_image(CAIRN_FLOAT32, 451, 400);
    cairn_tensor out = large_image(CAIRN_FLOAT32, 451, 400);
    cairn_tensor mean = empty(CAIRN_FLOAT32, SHAPE(16));
    cairn_tensor rstd = empty(CAIRN_FLOAT32, SHAPE(16));
    const cairn_channel_norm norm = {.input = &x, .epsilon = 0.1, .mean = &mean, .rstd = &rstd};
    OK(cairn_uniform(stream, generator, &x, -1, 1));
    start_counting();
    OK(cairn_channel_norm_forward(stream, &out, &norm));
    OK(cairn_channel_norm_backward(stream, &out, NULL, NULL, &out, &norm));
    return out;
}

TEST(images_are_cut_between_their_pixels) {
    expect_same_within(16, pool_and_resize, NULL);
    expect_same_within(20, normalise_batch, NULL);
}

TEST(a_replay_is_cut_like_its_ops) {
    expect_same_within(16, replay_layer, NULL);
}

MAIN(PLACED(products_are_cut_along_every_axis), PLACED(int8_products_are_split_along_k),
     PLACED(elementwise_ops_keep_their_indices_and_random_numbers),
     PLACED(reductions_keep_their_order), PLACED(gather_and_scatter_work_through_a_table),
     PLACED(sums_of_16_bit_values_are_carried_from_piece_to_piece),
     PLACED(a_gather_fetches_only_what_it_picks), PLACED(images_are_cut_between_their_pixels),
     PLACED(lines_and_attention_are_cut_between_their_items),
     PLACED(attention_and_its_gradients_are_cut_by_batch_and_heads),
     PLACED(attention_on_an_empty_batch_holds_the_page_of_its_key),
     PLACED(a_scan_is_cut_between_its_lines_or_along_them),
     PLACED(tiles_keep_their_generated_code_and_epilogue),
     PLACED(an_epilogue_with_a_row_for_each_sample_is_cut_too),
     PLACED(a_replay_is_cut_like_its_ops))
