/* Ops on operands several times the budget, whatever their layout, give the bits that they give
 * with no budget, and load a small multiple of their operands. */
#include <stdio.h>
#include <stdlib.h>

#include "support.h"

enum { MOST_RESULTS = 4 };

typedef struct results {
    int count;
    cairn_tensor tensors[MOST_RESULTS];
} results;

typedef results (*computation)(const void *context);

/* Of the tensors that the computation has made, and the count of loads when its op began. */
static int64_t operand_bytes;
static uint64_t loaded_before;

/* `order` has the axes' digits, from the outermost in memory. */
static cairn_tensor blank(cairn_dtype dtype, const char *order, int rank, const int64_t *shape) {
    cairn_tensor made = empty(dtype, rank, shape);
    int64_t stride = 1;
    for (int i = rank - 1; i >= 0; i--) {
        made.strides[order[i] - '0'] = stride;
        stride *= shape[order[i] - '0'];
    }
    operand_bytes += stride * cairn_dtype_bytes(dtype);
    return made;
}

static cairn_tensor flat(cairn_tensor view) {
    view.shape[0] = cairn_view_count(&view);
    view.rank = 1;
    view.strides[0] = 1;
    return view;
}

static cairn_tensor filled(cairn_dtype dtype, const char *order, int rank, const int64_t *shape) {
    const cairn_tensor made = blank(dtype, order, rank, shape);
    const cairn_tensor all = flat(made);
    OK(dtype == CAIRN_BOOL ? cairn_bernoulli(stream, generator, &all, cairn_real_value(0.7))
                           : cairn_uniform(stream, generator, &all, -1, 1));
    return made;
}

static cairn_tensor below(int64_t high, const char *order, int rank, const int64_t *shape) {
    const cairn_tensor made = blank(CAIRN_INT64, order, rank, shape);
    const cairn_tensor all = flat(made);
    OK(cairn_integers(stream, generator, &all, 0, high - 1));
    return made;
}

static void start_counting(void) {
    OK(cairn_synchronize());
    loaded_before = cairn_placement_count(CAIRN_BYTES_LOADED);
}

static size_t size_of(const cairn_tensor *tensor) {
    return (size_t)(cairn_view_count(tensor) * cairn_dtype_bytes(tensor->dtype));
}

static void *bytes_of(cairn_tensor tensor) {
    void *bytes = malloc(size_of(&tensor) + 1);
    assert_non_null(bytes);
    tensor = flat(tensor);
    OK(cairn_tensor_read(stream, &tensor, bytes, size_of(&tensor)));
    return bytes;
}

/* `most` bounds the bytes loaded, as a multiple of the operands'. */
static void expect_within(int mebibytes, double most, computation compute, const void *context) {
    void *expected[MOST_RESULTS] = {0};
    char budget[16];
    snprintf(budget, sizeof budget, "%dM", mebibytes);
    for (int is_limited = 0; is_limited < 2; is_limited++) {
        CONFIGURE({"ram", is_limited ? budget : NULL});
        OK(cairn_generator_set(stream, generator, (cairn_generator_state){.seed = 3}));
        operand_bytes = 0;
        const results got = compute(context);
        OK(cairn_synchronize());
        const double loaded = (double)(cairn_placement_count(CAIRN_BYTES_LOADED) - loaded_before);
        for (int i = 0; i < got.count; i++) {
            void *bytes = bytes_of(got.tensors[i]);
            if (!is_limited) {
                expected[i] = bytes;
                continue;
            }
            assert_true(memcmp(bytes, expected[i], size_of(&got.tensors[i])) == 0);
            free(bytes);
            free(expected[i]);
        }
        free_tensors();
        if (!is_limited)
            continue;
        print_message("%.0f MiB of operands under %s: loaded %.1f times\n",
                      (double)operand_bytes / (1 << 20), budget, loaded / (double)operand_bytes);
        assert_true(operand_bytes > (int64_t)mebibytes << 20);
        assert_true(loaded <= most * (double)operand_bytes);
        assert_true(cairn_placement_count(CAIRN_PEAK_RESIDENT_BYTES) <= (uint64_t)mebibytes << 20);
    }
}

typedef enum mask_kind { NO_MASK, RANDOM_MASK, BIAS_PER_HEAD, HALF_FULL_CACHE } mask_kind;

typedef struct attention_case {
    int budget;
    double most;
    cairn_dtype dtype;
    const char *order;
    int64_t batch, heads, groups, queries, keys, width;
    mask_kind mask;
    bool causal, differentiates;
    double dropout;
} attention_case;

static cairn_tensor mask_for(const attention_case *own) {
    if (own->mask == BIAS_PER_HEAD)
        return filled(own->dtype, "012", SHAPE(own->heads, 1, own->keys));
    const cairn_tensor mask =
        filled(CAIRN_BOOL, "01", SHAPE(own->mask == RANDOM_MASK ? own->queries : 1, own->keys));
    const cairn_tensor unused = sliced(mask, 1, own->keys / 2, own->keys - own->keys / 2);
    if (own->mask == HALF_FULL_CACHE)
        OK(cairn_fill(stream, &unused, cairn_integer_value(0)));
    return mask;
}

static results attend(const void *context) {
    const attention_case *own = context;
    const cairn_dtype dtype = own->dtype;
    const char *order = own->order;
    cairn_tensor query =
        filled(dtype, order, SHAPE(own->batch, own->heads, own->queries, own->width));
    cairn_tensor key = filled(dtype, order, SHAPE(own->batch, own->groups, own->keys, own->width));
    cairn_tensor value = filled(dtype, order, 4, key.shape);
    cairn_tensor mask = mask_for(own);
    cairn_tensor out = blank(dtype, order, 4, query.shape);
    cairn_tensor logsumexp = blank(CAIRN_FLOAT32, "012", 3, query.shape);
    cairn_tensor random_key = empty(CAIRN_INT64, SHAPE(2));
    const cairn_attention attention = {.query = &query,
                                       .key = &key,
                                       .value = &value,
                                       .mask = own->mask == NO_MASK ? NULL : &mask,
                                       .scale = 0.9,
                                       .dropout = own->dropout,
                                       .causal = own->causal,
                                       .diagonal = own->keys - own->queries,
                                       .out = &out,
                                       .logsumexp = &logsumexp,
                                       .random_key = own->dropout > 0 ? &random_key : NULL};
    start_counting();
    OK(cairn_attention_forward(stream, generator, &attention));
    if (!own->differentiates)
        return (results){2, {out, logsumexp}};
    cairn_tensor grad_out = filled(dtype, order, 4, query.shape);
    results all = {4,
                   {blank(dtype, order, 4, query.shape), blank(dtype, order, 4, key.shape),
                    blank(dtype, order, 4, key.shape), out}};
    start_counting();
    OK(cairn_attention_backward(stream, &all.tensors[0], &all.tensors[1], &all.tensors[2],
                                &grad_out, &attention));
    return all;
}

#define EXPECT_EACH(cases, compute)                                                                \
    for (int i = 0; i < CAIRN_LENGTH(cases); i++)                                                  \
    expect_within((cases)[i].budget, (cases)[i].most, compute, &(cases)[i])

/* In the third, the spans' results are too many to keep. In the last, one span is too large. */
TEST(decoding_goes_through_a_long_cache) {
    static const attention_case cases[] = {
        {16, 1.2, CAIRN_FLOAT32, "0123", 1, 2, 1, 1, 60001, 72, HALF_FULL_CACHE, false, false, 0},
        {16, 1.2, CAIRN_BFLOAT16, "0213", 2, 16, 8, 2, 9003, 64, BIAS_PER_HEAD, true, false, 0},
        {16, 1.7, CAIRN_FLOAT32, "0213", 1, 16, 2, 13, 33001, 64, RANDOM_MASK, true, false, 0},
        {16, 4, CAIRN_FLOAT32, "0213", 1, 40, 40, 1, 1003, 128, NO_MASK, false, false, 0}};
    EXPECT_EACH(cases, attend);
}

/* The third's last block has as few queries as a decoding op. */
TEST(attention_is_cut_along_keys_and_queries) {
    static const attention_case cases[] = {
        {16, 1.2, CAIRN_FLOAT32, "0123", 1, 2, 1, 101, 40001, 96, HALF_FULL_CACHE, true, false, 0},
        {16, 1.2, CAIRN_BFLOAT16, "0213", 1, 4, 4, 20, 30001, 64, RANDOM_MASK, false, false, 0.2},
        {16, 2, CAIRN_FLOAT32, "0213", 1, 2, 1, 96 * 400 + 3, 70, 64, RANDOM_MASK, false, false, 0},
        {16, 2, CAIRN_FLOAT16, "0123", 3, 4, 2, 12001, 33, 64, NO_MASK, false, false, 0.5}};
    EXPECT_EACH(cases, attend);
}

TEST(the_gradients_of_one_long_head_are_found_apart) {
    static const attention_case cases[] = {
        {20, 2, CAIRN_FLOAT32, "0123", 1, 2, 1, 21, 30001, 72, HALF_FULL_CACHE, true, true, 0.2},
        {16, 4, CAIRN_BFLOAT16, "0213", 1, 2, 2, 3, 40001, 64, BIAS_PER_HEAD, false, true, 0},
        {20, 4, CAIRN_FLOAT32, "0123", 1, 2, 1, 20001, 37, 64, RANDOM_MASK, false, true, 0.3}};
    EXPECT_EACH(cases, attend);
}

typedef enum matrix_op {
    TRANSPOSE,
    DROP_TRANSPOSED,
    DOT_TRANSPOSED,
    SCAN,
    SORT,
    TOP,
    SCATTER,
    GATHER,
    ADD_ROWS
} matrix_op;

typedef struct matrix_case {
    int budget;
    double most;
    matrix_op op;
    int64_t shape[2];
    int axis;
} matrix_case;

static results work_on_lines(const matrix_case *own, cairn_tensor x) {
    int64_t shape[] = {own->shape[0], own->shape[1]};
    shape[own->axis] = own->op == TOP ? 7 : shape[own->axis];
    const cairn_tensor out = blank(CAIRN_FLOAT32, "01", 2, shape);
    if (own->op == SCAN) {
        start_counting();
        OK(cairn_scan(stream, CAIRN_SUM, &out, &x, own->axis));
        return (results){1, {out}};
    }
    const cairn_tensor indices = blank(CAIRN_INT64, "01", 2, shape);
    start_counting();
    OK(cairn_sort(stream, &out, &indices, &x, own->axis, true));
    return (results){2, {out, indices}};
}

/* The indices of single elements are transposed. */
static results work_on_table(const matrix_case *own, cairn_tensor table) {
    const int64_t size = own->shape[own->axis];
    const cairn_tensor list = filled(CAIRN_FLOAT32, "01", 2, own->shape);
    const cairn_tensor index =
        own->op == ADD_ROWS ? below(size, "0", 1, &size) : below(size, "10", 2, own->shape);
    start_counting();
    if (own->op == GATHER)
        OK(cairn_gather(stream, &list, &table, own->axis, &index, 0));
    else if (own->op == SCATTER)
        OK(cairn_scatter(stream, &table, &list, own->axis, &index, 0));
    else
        OK(cairn_put(stream, &table, &list, own->axis, &index, 1, CAIRN_INDEX_ACCUMULATE));
    return (results){2, {table, list}};
}

static results work_on_matrix(const void *context) {
    const matrix_case *own = context;
    const cairn_tensor x = filled(CAIRN_FLOAT32, "01", 2, own->shape);
    if (own->op >= SCAN)
        return (own->op >= SCATTER ? work_on_table : work_on_lines)(own, x);
    const cairn_tensor other = filled(CAIRN_FLOAT32, "10", 2, own->shape);
    const cairn_tensor total = empty(CAIRN_FLOAT32, SHAPE(1, 1));
    start_counting();
    if (own->op == DOT_TRANSPOSED) {
        OK(cairn_reduce(stream, CAIRN_SUM, &total, &other));
        return (results){1, {total}};
    }
    OK(own->op == TRANSPOSE ? cairn_copy(stream, &other, &x)
                            : cairn_dropout(stream, generator, &other, NULL, &x, 0.3));
    return (results){1, {other}};
}

TEST(kernels_work_against_memory_order) {
    static const matrix_case cases[] = {{8, 4, TRANSPOSE, {2501, 2003}, 0},
                                        {12, 4, DROP_TRANSPOSED, {3001, 2003}, 0},
                                        {12, 4, DOT_TRANSPOSED, {2501, 2003}, 0}};
    EXPECT_EACH(cases, work_on_matrix);
}

TEST(lines_may_run_along_an_outer_axis) {
    static const matrix_case cases[] = {{12, 1, SCAN, {2501, 2003}, 0},
                                        {12, 3, SCAN, {3, 1700001}, 0},
                                        {16, 3, SORT, {1301, 2003}, 0},
                                        {16, 3, TOP, {4001, 2003}, 0},
                                        {16, 3, TOP, {1, 8000001}, 1}};
    EXPECT_EACH(cases, work_on_matrix);
}

typedef struct sort_case {
    int budget;
    double most;
    cairn_dtype dtype;
    int64_t length, lines, wanted;
    bool has_values, has_indices, descending;
} sort_case;

/* Many keys are equal, among them NaNs and zeros of both signs. */
static results sort_columns(const void *context) {
    const sort_case *own = context;
    const cairn_tensor x = filled(own->dtype, "01", SHAPE(own->length, own->lines));
    const double specials[] = {NAN, -0.0, -NAN, 0.0};
    for (int i = 0; i < CAIRN_LENGTH(specials); i++) {
        cairn_tensor some = sliced(x, 0, i, own->length / 11 - 1);
        some.strides[0] *= 11;
        OK(cairn_fill(stream, &some, cairn_real_value(specials[i])));
    }
    results all = {0};
    const cairn_tensor *outputs[2] = {NULL, NULL};
    for (int i = !own->has_values; i < 1 + own->has_indices; i++) {
        all.tensors[all.count] =
            blank(i ? CAIRN_INT64 : own->dtype, "01", SHAPE(own->wanted, own->lines));
        outputs[i] = &all.tensors[all.count++];
    }
    start_counting();
    OK(cairn_sort(stream, outputs[0], outputs[1], &x, 0, own->descending));
    return all;
}

TEST(a_long_line_is_sorted_in_runs) {
    static const sort_case cases[] = {
        {16, 4, CAIRN_BFLOAT16, 2000003, 1, 2000003, true, true, false},
        {8, 8, CAIRN_FLOAT64, 500003, 2, 500003, false, true, true},
        {16, 4, CAIRN_FLOAT32, 4000001, 1, 300007, true, false, true}};
    EXPECT_EACH(cases, sort_columns);
}

TEST(scatters_and_gathers_do_not_thrash) {
    static const matrix_case cases[] = {
        {12, 6, SCATTER, {1801, 2003}, 0},  {12, 6, SCATTER, {1801, 2003}, 1},
        {12, 6, GATHER, {1801, 2003}, 0},   {12, 6, ADD_ROWS, {20001, 403}, 0},
        {12, 6, ADD_ROWS, {403, 10001}, 1}, {16, 6, SCATTER, {5000001, 1}, 0}};
    EXPECT_EACH(cases, work_on_matrix);
}

TEST(a_staged_scatter_with_a_bad_index_changes_nothing) {
    CONFIGURE({"ram", "8M"});
    const cairn_tensor table = filled(CAIRN_FLOAT32, "01", SHAPE(1801, 2003));
    const cairn_tensor list = filled(CAIRN_FLOAT32, "01", 2, table.shape);
    const cairn_tensor index = below(2003, "10", 2, table.shape);
    const cairn_tensor last = sliced(sliced(index, 0, 1800, 1), 1, 2002, 1);
    void *before = bytes_of(table);
    OK(cairn_fill(stream, &last, cairn_integer_value(2003)));
    OK(cairn_set_queue_mode(0));
    FAILS(cairn_scatter(stream, &table, &list, 1, &index, 0), CAIRN_OUT_OF_RANGE, "index 2003");
    void *after = bytes_of(table);
    assert_true(memcmp(before, after, size_of(&table)) == 0);
    free(before);
    free(after);
}

typedef enum image_op { FORWARD, TO_INPUT, TO_WEIGHT, POOL } image_op;

typedef struct image_case {
    int budget;
    double most;
    image_op op;
    int64_t batch, inputs, outputs, side, taps, stride;
} image_case;

/* Each channel is a plane. */
static results work_on_images(const void *context) {
    const image_case *own = context;
    const int64_t side = (own->side - own->taps + 2) / own->stride + 1;
    const cairn_tensor x =
        filled(CAIRN_FLOAT32, "0123", SHAPE(own->batch, own->inputs, own->side, own->side));
    const cairn_tensor y =
        filled(CAIRN_FLOAT32, "0123", SHAPE(own->batch, own->outputs, side, side));
    const cairn_tensor weight =
        filled(CAIRN_FLOAT32, "0123", SHAPE(own->outputs, own->inputs, own->taps, own->taps));
    const cairn_convolution how = {
        .stride = {own->stride, own->stride}, .padding = {1, 1}, .dilation = {1, 1}, .groups = 1};
    const cairn_pooling pooling = {.taps = {own->taps, own->taps},
                                   .stride = {own->stride, own->stride},
                                   .padding = {1, 1},
                                   .dilation = {1, 1}};
    const cairn_tensor gradient =
        empty(CAIRN_FLOAT32, 4, own->op == TO_INPUT ? x.shape : weight.shape);
    start_counting();
    if (own->op == POOL)
        OK(cairn_pooling_forward(stream, &y, &x, &pooling));
    else if (own->op == FORWARD)
        OK(cairn_convolution_forward(stream, &y, &x, &weight, NULL, &how));
    else
        OK(cairn_convolution_backward(stream, own->op == TO_INPUT ? &gradient : NULL,
                                      own->op == TO_WEIGHT ? &gradient : NULL, NULL, &y, &x,
                                      &weight, &how));
    return (results){1, {own->op == TO_INPUT || own->op == TO_WEIGHT ? gradient : y}};
}

TEST(convolutions_work_through_planes_and_large_weights) {
    static const image_case cases[] = {
        {16, 4, FORWARD, 1, 24, 24, 561, 3, 1},   {16, 4, TO_INPUT, 1, 32, 24, 561, 3, 2},
        {16, 5, TO_WEIGHT, 1, 24, 24, 561, 3, 1}, {16, 4, FORWARD, 1, 900, 1001, 5, 3, 1},
        {16, 4, TO_INPUT, 1, 900, 1001, 5, 3, 1}, {16, 4, TO_WEIGHT, 1, 900, 1001, 5, 3, 1},
        {16, 2, POOL, 1, 3, 3, 1801, 3, 2}};
    EXPECT_EACH(cases, work_on_images);
}

/* Replays dropout into a transposed output, whose random key is known only as it runs. */
static results replay_dropout(const void *context) {
    const cairn_tensor x = filled(CAIRN_FLOAT32, "01", 2, context);
    const cairn_tensor out = blank(CAIRN_FLOAT32, "10", 2, context);
    cairn_graph *graph = NULL;
    cairn_stream *side = NULL;
    OK(cairn_graph_create(&graph));
    OK(cairn_stream_create(&side));
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
    OK(cairn_dropout(side, generator, &out, NULL, &x, 0.3));
    OK(cairn_graph_end(graph, side));
    start_counting();
    OK(cairn_graph_replay(graph, stream));
    cairn_graph_destroy(graph);
    OK(cairn_stream_destroy(side));
    return (results){1, {out}};
}

TEST(a_replay_stages_its_operands_too) {
    expect_within(8, 4, replay_dropout, (const int64_t[]){2501, 2003});
}

MAIN(PLACED(decoding_goes_through_a_long_cache), PLACED(attention_is_cut_along_keys_and_queries),
     PLACED(the_gradients_of_one_long_head_are_found_apart),
     PLACED(kernels_work_against_memory_order), PLACED(lines_may_run_along_an_outer_axis),
     PLACED(a_long_line_is_sorted_in_runs), PLACED(scatters_and_gathers_do_not_thrash),
     PLACED(a_staged_scatter_with_a_bad_index_changes_nothing),
     PLACED(convolutions_work_through_planes_and_large_weights),
     PLACED(a_replay_stages_its_operands_too))
