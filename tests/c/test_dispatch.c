/* The caller's own routine, run over a grid as one op. */
#include <fenv.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "cairn/private_triton.h"
#include "cpu/thread_pool.h"
#include "memory/pager/pager.h"
#include "support.h"

#define GRID(...) ((const int32_t[3]){__VA_ARGS__})
#define OPERANDS(...)                                                                              \
    (const cairn_operand[]){__VA_ARGS__},                                                          \
        (int)(sizeof((const cairn_operand[]){__VA_ARGS__}) / sizeof(cairn_operand))
#define SCALARS(...)                                                                               \
    (const uint64_t[]){__VA_ARGS__},                                                               \
        (int)(sizeof((const uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t))
#define NONE NULL, 0

/* So that every grid with two instances is shared. */
#define SLOW 1e6

static float *floats(const cairn_instance *instance, int operand) {
    return (float *)instance->ranges[operand].data;
}

static int64_t number_of(const cairn_instance *instance) {
    const int32_t *index = instance->index;
    return ((int64_t)index[2] * instance->grid[1] + index[1]) * instance->grid[0] + index[0];
}

/* out[i] = scalars[0] * x[i], where i counts along the operands' ranges. */
static const char *scale(const cairn_instance *instance) {
    int64_t i = number_of(instance);
    floats(instance, 0)[i] = (float)instance->scalars[0] * floats(instance, 1)[i];
    return NULL;
}

static const cairn_dispatch_routine scaling = {"scale", scale, .nanoseconds = SLOW};

static cairn_status scale_into(cairn_tensor out, cairn_access access, cairn_tensor x, int32_t count,
                               uint64_t factor) {
    return cairn_dispatch(stream, &scaling, GRID(count, 1, 1),
                          OPERANDS({out, access}, {x, CAIRN_READ}), SCALARS(factor));
}

static cairn_status read_all(const cairn_tensor *tensor) {
    return cairn_tensor_read(stream, tensor, zeros(cairn_view_count(tensor)),
                             (size_t)cairn_view_count(tensor) * sizeof(float));
}

static cairn_tensor counting(int64_t count) {
    double *values = zeros(count);
    for (int64_t i = 0; i < count; i++)
        values[i] = (double)i + 1;
    return holding(values, CAIRN_FLOAT32, SHAPE(count));
}

enum { SCRATCH = 100 };

/* Adds its index, which it first keeps in all of its scratch memory, to its own element. */
static const char *add_index(const cairn_instance *instance) {
    const int32_t *index = instance->index;
    volatile int32_t *scratch = instance->scratch;
    if ((uintptr_t)scratch % 64 != 0)
        return "the scratch memory is not aligned";
    for (int i = 0; i < SCRATCH; i++)
        scratch[i] = 1 + index[0] + 1000 * index[1] + 100000 * index[2];
    for (int i = 0; i < SCRATCH; i++)
        if (scratch[i] != scratch[0])
            return "the scratch memory is shared";
    floats(instance, 0)[number_of(instance)] += (float)scratch[SCRATCH - 1];
    return NULL;
}

TEST(each_point_runs_once_in_every_mode_whatever_the_estimate) {
    const int32_t grids[][3] = {{1, 1, 1}, {2, 1, 1}, {1, 1, 7}, {37, 5, 3}, {701, 13, 2}};
    const double estimates[] = {0, 50, SLOW, INFINITY};
    for (int i = 0; i < CAIRN_LENGTH(grids) * CAIRN_LENGTH(estimates); i++) {
        const int32_t *grid = grids[i / CAIRN_LENGTH(estimates)];
        const cairn_dispatch_routine routine = {"add_index",
                                                add_index,
                                                NULL,
                                                sizeof(int32_t[SCRATCH]),
                                                estimates[i % CAIRN_LENGTH(estimates)],
                                                false};
        double *expected = zeros((int64_t)grid[0] * grid[1] * grid[2]);
        cairn_tensor out = holding(expected, CAIRN_FLOAT32, SHAPE(grid[2], grid[1], grid[0]));
        OK(cairn_set_queue_mode(i % 3));
        OK(cairn_dispatch(stream, &routine, grid, OPERANDS({out, CAIRN_READ_WRITE}), NONE));
        for (int z = 0, at = 0; z < grid[2]; z++)
            for (int y = 0; y < grid[1]; y++)
                for (int x = 0; x < grid[0]; x++)
                    expected[at++] = 1 + x + 1000 * y + 100000 * z;
        CLOSE(&out, expected, 0);
    }
}

static const char *sum_products(const cairn_instance *instance) {
    float sum = 0;
    for (int i = 1; i < instance->operand_count; i++)
        sum += *floats(instance, i) * (float)instance->scalars[i];
    *floats(instance, 0) = sum;
    return instance->scalar_count == instance->operand_count ? NULL : "the counts differ";
}

static void dispatch_many(cairn_tensor out, cairn_tensor x) {
    enum { MANY = 300 };
    cairn_operand *operands = calloc(MANY, sizeof *operands);
    uint64_t *scalars = calloc(MANY, sizeof *scalars);
    cairn_dispatch_routine *routine = malloc(sizeof *routine);
    *routine = (cairn_dispatch_routine){"sum_products", sum_products, .nanoseconds = 1};
    operands[0] = (cairn_operand){out, CAIRN_WRITE};
    for (int i = 1; i < MANY; i++) {
        operands[i] = (cairn_operand){sliced(x, 0, i - 1, 1), CAIRN_READ};
        scalars[i] = (uint64_t)i;
    }
    OK(cairn_dispatch(stream, routine, GRID(1, 1, 1), operands, MANY, scalars, MANY));
    for (int i = 0; i < MANY; i++)
        ((volatile uint64_t *)scalars)[i] = 0;
    free(operands);
    free(scalars);
    free(routine);
}

TEST(hundreds_of_arguments_are_copied_by_the_queue_and_by_a_graph) {
    const double sum_of_squares[] = {299.0 * 300 * 599 / 6};
    cairn_tensor x = counting(299);
    for (int mode = 1; mode <= 2; mode++) {
        cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1));
        gate held;
        OK(cairn_set_queue_mode(mode));
        gate_close(&held, stream);
        dispatch_many(out, x);
        gate_open(&held);
        CLOSE(&out, sum_of_squares, 0);
    }
    cairn_graph *graph = NULL;
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1));
    OK(cairn_graph_create(&graph));
    OK(cairn_graph_begin_trace(graph, stream));
    dispatch_many(out, x);
    OK(cairn_graph_end_trace(graph, NULL, 0));
    OK(cairn_graph_call(graph, stream, NULL, 0));
    CLOSE(&out, sum_of_squares, 0);
    cairn_graph_destroy(graph);
}

TEST(it_counts_as_one_launch_and_changes_the_stamp_of_what_it_writes) {
    cairn_tensor x = counting(64);
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(64));
    OK(cairn_synchronize());
    const uint64_t before[] = {cairn_count(CAIRN_COUNT_LAUNCHES),
                               cairn_count(CAIRN_COUNT_HOST_CALLS), cairn_buffer_stamp(x.buffer),
                               cairn_buffer_stamp(out.buffer)};
    OK(scale_into(out, CAIRN_WRITE, x, 0, 2));
    assert_int_equal(cairn_buffer_stamp(out.buffer), before[3]);
    OK(scale_into(out, CAIRN_WRITE, x, 64, 2));
    OK(cairn_synchronize());
    assert_int_equal(cairn_count(CAIRN_COUNT_LAUNCHES), before[0] + 1);
    assert_int_equal(cairn_count(CAIRN_COUNT_HOST_CALLS), before[1]);
    assert_int_equal(cairn_buffer_stamp(x.buffer), before[2]);
    assert_int_not_equal(cairn_buffer_stamp(out.buffer), before[3]);
}

typedef struct description {
    cairn_instance instance;
    cairn_byte_range ranges[3];
} description;

static const char *describe(const cairn_instance *instance) {
    description *seen = instance->context;
    seen->instance = *instance;
    memcpy(seen->ranges, instance->ranges,
           (size_t)instance->operand_count * sizeof(cairn_byte_range));
    return NULL;
}

static description described(const cairn_operand *operands, int count) {
    description seen;
    const cairn_dispatch_routine routine = {"describe", describe, &seen, .nanoseconds = 1};
    OK(cairn_dispatch(stream, &routine, GRID(1, 1, 1), operands, count, NONE));
    OK(cairn_synchronize());
    return seen;
}

TEST(ranges_run_from_the_lowest_byte_to_the_highest_and_overlap_goes_by_them) {
    cairn_tensor whole = counting(12);
    const char *start = cairn_view_data(&whole);
    cairn_tensor backwards = {whole.buffer, whole.offset + 8, CAIRN_FLOAT32, 2, {5, 3}, {0, -3}};
    cairn_tensor nothing = {NULL, 0, CAIRN_FLOAT32, 1, {0}, {1}};
    description seen = described(OPERANDS({backwards, CAIRN_READ_WRITE}, {nothing, CAIRN_WRITE},
                                          {sliced(whole, 0, 9, 3), CAIRN_READ_WRITE}));
    assert_int_equal(seen.instance.operand_count, 3);
    assert_ptr_equal(seen.ranges[0].data, start + 8);
    assert_int_equal(seen.ranges[0].size, 28);
    assert_true(!seen.ranges[1].data && seen.ranges[1].size == 0);
    assert_false(seen.instance.operands_overlap);
    cairn_operand in_a_gap = {sliced(whole, 0, 3, 1), CAIRN_READ};
    assert_false(described(OPERANDS(in_a_gap, {backwards, CAIRN_READ})).instance.operands_overlap);
    assert_true(
        described(OPERANDS(in_a_gap, {backwards, CAIRN_READ_WRITE})).instance.operands_overlap);
}

/* Instances from scalars[0] on fail, each with its own message, and the lowest takes longest. */
static const char *fail_from(const cairn_instance *instance) {
    int64_t late = number_of(instance) - (int64_t)instance->scalars[0];
    if (late == 0)
        usleep(2000);
    snprintf(instance->scratch, 32, "%d%% late", (int)late);
    return late >= 0 ? instance->scratch : NULL;
}

static const cairn_dispatch_routine failing = {"fail%s", fail_from, NULL, 32, SLOW, false};

static void spoil(cairn_tensor tensor, cairn_access access) {
    OK(cairn_dispatch(stream, &failing, GRID(1, 1, 1), OPERANDS({tensor, access}), SCALARS(0)));
    FAILS(cairn_synchronize(), CAIRN_HOST_CALL_FAILED, "late");
}

TEST(the_lowest_failure_is_reported_and_spoils_only_what_may_be_written) {
    for (int mode = 0; mode <= 2; mode++) {
        cairn_tensor x = counting(2);
        cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(2));
        OK(cairn_set_queue_mode(mode));
        cairn_status status =
            cairn_dispatch(stream, &failing, GRID(10, 10, 3),
                           OPERANDS({out, CAIRN_READ_WRITE}, {x, CAIRN_READ}), SCALARS(123));
        FAILS(mode == 0 ? status : cairn_synchronize(), CAIRN_HOST_CALL_FAILED,
              "fail%s, instance (3, 2, 1): 0% late");
        OK(read_all(&x));
        OK(scale_into(out, CAIRN_READ_WRITE, x, 2, 3));
        FAILS(read_all(&out), CAIRN_INVALID_DATA, "0% late");
        OK(scale_into(out, CAIRN_WRITE, x, 2, 3));
        CLOSE(&out, ((const double[]){3, 6}), 0);
    }
}

TEST(the_gaps_in_a_view_count_unless_it_is_only_written) {
    cairn_tensor whole = counting(6);
    cairn_tensor ends = {whole.buffer, whole.offset, CAIRN_FLOAT32, 1, {2}, {4}};
    cairn_tensor gap = sliced(whole, 0, 1, 3);
    cairn_tensor beyond = sliced(whole, 0, 5, 1);
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(5));
    spoil(ends, CAIRN_WRITE);
    OK(read_all(&gap));
    OK(cairn_fill(stream, &ends, cairn_real_value(0)));
    spoil(ends, CAIRN_READ_WRITE);
    FAILS(read_all(&gap), CAIRN_INVALID_DATA, "late");
    OK(read_all(&beyond));
    OK(cairn_fill(stream, &ends, cairn_real_value(0)));
    OK(scale_into(out, CAIRN_WRITE, ends, 5, 1));
    FAILS(read_all(&out), CAIRN_INVALID_DATA, "late");
}

static const char *try_to_launch(const cairn_instance *instance) {
    const cairn_tensor *out = &instance->operands[0].tensor;
    bool is_refused = cairn_fill(stream, out, cairn_real_value(1)) == CAIRN_BAD_STATE &&
                      cairn_stream_synchronize(stream) == CAIRN_BAD_STATE;
    usleep(200);
    volatile float three = 3;
    return is_refused && 1 / three == 0x1.555556p-2F ? NULL : "it is not a kernel's environment";
}

TEST(on_any_thread_a_routine_cannot_launch_and_rounds_to_nearest) {
    const cairn_dispatch_routine routine = {"launch", try_to_launch, .nanoseconds = SLOW};
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1));
    OK(cairn_set_queue_mode(0));
    fesetround(FE_DOWNWARD);
    cairn_status status =
        cairn_dispatch(stream, &routine, GRID(32, 1, 1), OPERANDS({out, CAIRN_READ_WRITE}), NONE);
    fesetround(FE_TONEAREST);
    OK(status);
    OK(cairn_fill(stream, &out, cairn_real_value(1)));
}

/* The context counts the instances so far, with no atomic operation. */
static const char *count_in_order(const cairn_instance *instance) {
    volatile int64_t *count = instance->context;
    int64_t seen = *count;
    if (number_of(instance) % 1000 == 0)
        usleep(100);
    *count = seen + 1;
    return seen % 6000 == number_of(instance) ? NULL : "it is out of order";
}

TEST(grids_in_order_take_turns_even_on_different_queues) {
    int64_t count = 0;
    const cairn_dispatch_routine routine = {"count", count_in_order, &count, 0, SLOW, true};
    cairn_stream *side = NULL;
    OK(cairn_stream_create(&side));
    for (int i = 0; i < 8; i++)
        OK(cairn_dispatch(i % 2 ? stream : side, &routine, GRID(10, 20, 30), NONE, NONE));
    OK(cairn_stream_destroy(side));
    OK(cairn_synchronize());
    assert_int_equal(count, 8 * 6000);
}

/* After a slow first instance, each of the others waits until two have run side by side. */
static const char *meet(const cairn_instance *instance) {
    atomic_int *arrived = instance->context;
    if (number_of(instance) == 0)
        return usleep(1000) == 0 ? NULL : "it could not sleep";
    atomic_fetch_add(arrived, 1);
    for (int tries = 0; tries < 30000 && atomic_load(arrived) < 2; tries++)
        usleep(1000);
    return atomic_load(arrived) < 2 ? "no other thread came" : NULL;
}

TEST(a_grid_that_proves_slower_than_its_estimate_is_shared) {
    atomic_int arrived = 0;
    const cairn_dispatch_routine routine = {"meet", meet, &arrived, .nanoseconds = 0};
    assert_true(cairn_thread_pool_size() > 1);
    OK(cairn_dispatch(stream, &routine, GRID(3, 1, 1), NONE, NONE));
    OK(cairn_synchronize());
}

TEST(bad_arguments_are_refused_and_nothing_runs) {
    cairn_tensor x = counting(2);
    cairn_tensor outside = {x.buffer, 0, CAIRN_FLOAT32, 1, {1 << 20}, {1}};
    const int32_t *one = GRID(1, 1, 1);
    const cairn_operand own = {x, CAIRN_READ_WRITE};
    REFUSED(cairn_dispatch(NULL, &scaling, one, NONE, NONE), "stream");
    REFUSED(cairn_dispatch(stream, NULL, one, NONE, NONE), "routine");
    REFUSED(cairn_dispatch(stream, &scaling, NULL, NONE, NONE), "grid");
    REFUSED(cairn_dispatch(stream, &scaling, GRID(0, -1, 1), &own, 1, NONE),
            "(0, -1, 1) has a neg");
    REFUSED(cairn_dispatch(stream, &scaling, GRID(INT32_MAX, INT32_MAX, 5), &own, 1, NONE), "2^40");
    REFUSED(cairn_dispatch(stream, &scaling, one, NULL, 1, NONE), "operands are missing");
    REFUSED(cairn_dispatch(stream, &scaling, one, &own, -1, NONE), "operands are missing");
    REFUSED(cairn_dispatch(stream, &scaling, one, &own, INT32_MAX, NONE), "at most 4096");
    REFUSED(cairn_dispatch(stream, &scaling, one, &own, 1, NULL, 1), "scalars are missing");
    REFUSED(scale_into(outside, CAIRN_WRITE, x, 1, 1), "outside its buffer");
    REFUSED(scale_into(x, (cairn_access)0, x, 1, 1), "kind of access");
    const struct {
        cairn_dispatch_routine routine;
        const char *text;
    } bad[] = {{{NULL, scale, .nanoseconds = 1}, "name"},
               {{"own", NULL, .nanoseconds = 1}, "own: the function is NULL"},
               {{"own", scale, .scratch_size = SIZE_MAX}, "scratch"},
               {{"own", scale, .nanoseconds = NAN}, "nanoseconds"}};
    for (int i = 0; i < CAIRN_LENGTH(bad); i++)
        REFUSED(cairn_dispatch(stream, &bad[i].routine, one, &own, 1, NONE), bad[i].text);
    OK(cairn_dispatch(stream, &scaling, GRID(INT32_MAX, INT32_MAX, 0), &own, 1, NONE));
    CLOSE(&x, ((const double[]){1, 2}), 0);
}

static const char *refuse_overlap(const cairn_instance *instance) {
    return instance->operands_overlap ? "they overlap" : scale(instance);
}

static bool file_has(const char *path, const char *text) {
    static char contents[1 << 16];
    FILE *file = fopen(path, "re");
    assert_non_null(file);
    contents[fread(contents, 1, sizeof contents - 1, file)] = '\0';
    fclose(file);
    return strstr(contents, text) != NULL;
}

/* out = -(3 * -x), through two temporaries. The routine reads the first one's gaps. */
static void trace_between_kernels(cairn_graph *graph, const cairn_dispatch_routine *routine) {
    cairn_tensor made[4]; /* x, the temporaries, and out */
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(3), &made[0]));
    OK(cairn_graph_begin_trace(graph, stream));
    for (int i = 1; i < 4; i++)
        OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(3), &made[i]));
    cairn_tensor ends = {made[1].buffer, 0, CAIRN_FLOAT32, 1, {2}, {2}};
    OK(cairn_map(stream, CAIRN_NEG, &made[1], (cairn_value[]){cairn_tensor_value(&made[0])}, 1));
    OK(cairn_dispatch(stream, routine, GRID(3, 1, 1),
                      OPERANDS({made[2], CAIRN_WRITE}, {ends, CAIRN_READ}), SCALARS(3)));
    OK(cairn_map(stream, CAIRN_NEG, &made[3], (cairn_value[]){cairn_tensor_value(&made[2])}, 1));
    cairn_buffer_free(made[1].buffer);
    cairn_buffer_free(made[2].buffer);
    OK(cairn_graph_end_trace(graph, (cairn_buffer *[]){made[0].buffer, made[3].buffer}, 2));
    cairn_buffer_free(made[0].buffer);
    cairn_buffer_free(made[3].buffer);
}

TEST(a_traced_grid_takes_each_calls_buffers_and_shows_by_name) {
    const cairn_dispatch_routine routine = {"my \"own\"", refuse_overlap, .nanoseconds = SLOW};
    char path[] = "/tmp/cairn-dispatch-XXXXXX";
    cairn_graph *graph = NULL;
    cairn_profile *profile = NULL;
    close(mkstemp(path));
    OK(cairn_graph_create(&graph));
    trace_between_kernels(graph, &routine);
    cairn_tensor x = counting(4);
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(6));
    OK(cairn_profile_start(path, &profile));
    for (int64_t i = 0; i < 2; i++) {
        const cairn_binding arguments[] = {{x.buffer, (x.offset + i) * 4},
                                           {out.buffer, (out.offset + 3 * i) * 4}};
        OK(cairn_graph_call(graph, stream, arguments, 2));
    }
    CLOSE(&out, ((const double[]){3, 6, 9, 6, 9, 12}), 0);
    OK(cairn_profile_stop(profile));
    assert_true(file_has(path, "\"name\":\"my ?own?\""));
    OK(cairn_graph_dump(graph, CAIRN_DUMP_JSON, path));
    assert_true(file_has(path, "\"my \\\"own\\\"\", \"opcode\": \"dispatch\""));
    unlink(path);
    cairn_graph_destroy(graph);
}

/* Without the pager, which packs nothing, the weight is packed afterwards. */
static cairn_tensor packed_weight(void) {
    cairn_tensor weight = counting(INT64_C(70) * 20);
    cairn_tensor by_columns = {weight.buffer, weight.offset, CAIRN_FLOAT32, 2, {20, 70}, {1, 20}};
    cairn_tensor input = normal(CAIRN_FLOAT32, SHAPE(30, 20));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(30, 70));
    OK(cairn_buffer_allow_packing(weight.buffer));
    for (int i = 0; i < 2; i++)
        OK(cairn_matmul(stream, &out, &input, &by_columns, NULL, 1, 0));
    OK(cairn_synchronize());
    assert_true(weight.buffer->is_packed || cairn_pager_is_on());
    return weight;
}

TEST(a_routine_sees_a_packed_weight_plain) {
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(3));
    OK(scale_into(out, CAIRN_WRITE, packed_weight(), 3, 1));
    CLOSE(&out, ((const double[]){1, 2, 3}), 0);
}

/* Adds the middle of the second operand's range to the middle of the first one's. */
static const char *add_middles(const cairn_instance *instance) {
    floats(instance, 0)[instance->ranges[0].size / 8] +=
        floats(instance, 1)[instance->ranges[1].size / 8];
    return NULL;
}

TEST(under_a_budget_whole_ranges_are_loaded_or_the_grid_is_refused) {
    const cairn_dispatch_routine routine = {"add_middles", add_middles, .nanoseconds = 1};
    const int64_t length = INT64_C(2) << 20;
    cairn_tensor tensors[4];
    cairn_tensor ends[4];
    CONFIGURE({"ram", "28M"});
    for (int i = 0; i < 4; i++) {
        ends[i] = tensors[i] = empty(CAIRN_FLOAT32, SHAPE(i == 3 ? 4 * length : length));
        ends[i].strides[0] = ends[i].shape[0] - 1;
        ends[i].shape[0] = 2;
        OK(cairn_fill(stream, &tensors[i], cairn_real_value(i + 1)));
    }
    for (int i = 1; i < 3; i++)
        OK(cairn_dispatch(stream, &routine, GRID(1, 1, 1),
                          OPERANDS({ends[0], CAIRN_READ_WRITE}, {ends[i], CAIRN_READ}), NONE));
    FAILS(cairn_dispatch(stream, &routine, GRID(1, 1, 1),
                         OPERANDS({ends[0], CAIRN_READ_WRITE}, {ends[3], CAIRN_READ}), NONE),
          CAIRN_OUT_OF_MEMORY, "add_middles");
    OK(cairn_fill(stream, &tensors[3], cairn_real_value(0))); /* which evicts the others */
    cairn_tensor middle = sliced(tensors[0], 0, length / 2 - 1, 3);
    CLOSE(&middle, ((const double[]){1, 6, 1}), 0);
}

/* Copies the float at the address scalars[1] to scalars[0], if it may reach both. */
static const char *copy_by_address(const cairn_instance *instance) {
    const cairn_reachable_memory *memory = NULL;
    float *found[2] = {NULL, NULL};
    memcpy(&memory, &instance->scalars[2], sizeof(void *));
    for (size_t i = 0; i < memory->count; i++) {
        const cairn_byte_range *range = &memory->ranges[i];
        if (i > 0 && (uintptr_t)range[-1].data + range[-1].size > (uintptr_t)range->data)
            return "the ranges are out of order";
        for (int k = 0; k < 2; k++)
            if (instance->scalars[k] - (uintptr_t)range->data < range->size)
                found[k] = (float *)(range->data + (instance->scalars[k] - (uintptr_t)range->data));
    }
    if (!found[0] || !found[1])
        return "it is out of reach";
    *found[0] = *found[1];
    return NULL;
}

static cairn_status copy_through_tables(const cairn_tensor *to, const void *from) {
    const cairn_triton_kernel kernel = {{"tables", copy_by_address, .nanoseconds = 1},
                                        .has_pointer_tables = true,
                                        .writes_through_tables = true};
    return cairn_triton_dispatch(stream, &kernel, GRID(1, 1, 1), NONE,
                                 SCALARS((uintptr_t)cairn_view_data(to), (uintptr_t)from));
}

TEST(pointer_tables_reach_live_valid_buffers_and_a_failure_spoils_none) {
    cairn_tensor out = counting(1);
    cairn_tensor spare;
    if (cairn_pager_is_on()) {
        FAILS(copy_through_tables(&out, NULL), CAIRN_BAD_STATE, "tables: a kernel that makes");
        return;
    }
    cairn_tensor second = sliced(packed_weight(), 0, 1, 1);
    uint64_t stamp = cairn_buffer_stamp(out.buffer);
    OK(copy_through_tables(&out, cairn_view_data(&second)));
    assert_int_not_equal(cairn_buffer_stamp(out.buffer), stamp);
    CLOSE(&out, (const double[]){2}, 0);

    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(1), &spare));
    const void *address = cairn_view_data(&spare);
    OK(cairn_fill(stream, &spare, cairn_real_value(7)));
    OK(copy_through_tables(&out, address));
    spoil(spare, CAIRN_WRITE);
    FAILS(copy_through_tables(&out, address), CAIRN_HOST_CALL_FAILED, "out of reach");
    cairn_buffer_free(spare.buffer);
    FAILS(copy_through_tables(&out, address), CAIRN_HOST_CALL_FAILED, "out of reach");
    CLOSE(&out, (const double[]){7}, 0);

    cairn_graph *graph = NULL;
    OK(cairn_graph_create(&graph));
    OK(cairn_graph_begin_trace(graph, stream));
    FAILS(copy_through_tables(&out, NULL), CAIRN_BAD_STATE, "Cannot launch tables during");
    assert_int_equal(cairn_last_reason(), CAIRN_REASON_UNDER_CAPTURE);
    cairn_graph_destroy(graph);
    CONFIGURE({"ram", "28M"});
    FAILS(copy_through_tables(&out, NULL), CAIRN_BAD_STATE, "under a RAM budget");
}

MAIN(CASE(each_point_runs_once_in_every_mode_whatever_the_estimate),
     CASE(hundreds_of_arguments_are_copied_by_the_queue_and_by_a_graph),
     CASE(it_counts_as_one_launch_and_changes_the_stamp_of_what_it_writes),
     CASE(ranges_run_from_the_lowest_byte_to_the_highest_and_overlap_goes_by_them),
     CASE(the_lowest_failure_is_reported_and_spoils_only_what_may_be_written),
     CASE(the_gaps_in_a_view_count_unless_it_is_only_written),
     CASE(on_any_thread_a_routine_cannot_launch_and_rounds_to_nearest),
     CASE(grids_in_order_take_turns_even_on_different_queues),
     CASE(a_grid_that_proves_slower_than_its_estimate_is_shared),
     CASE(bad_arguments_are_refused_and_nothing_runs),
     CASE(a_traced_grid_takes_each_calls_buffers_and_shows_by_name),
     CASE(a_routine_sees_a_packed_weight_plain),
     PLACED(pointer_tables_reach_live_valid_buffers_and_a_failure_spoils_none),
     PLACED(under_a_budget_whole_ranges_are_loaded_or_the_grid_is_refused))
