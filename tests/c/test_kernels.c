/* Programs and their interpreter, against plain loops. */
#include <stdlib.h>

#include "ops/launch.h"
#include "ops/recipe.h"
#include "support.h"

TEST(a_map_broadcasts_over_any_strides) {
    const int64_t sizes[][2] = {{1, 1}, {3, 5}, {0, 4}, {67, 1031}, {2100, 3}, {40, 4097}};
    for (int i = 0; i < CAIRN_LENGTH(sizes); i++) {
        int64_t rows = sizes[i][0];
        int64_t columns = sizes[i][1];
        cairn_tensor x = transposed(normal(CAIRN_FLOAT32, SHAPE(columns, rows)), 0, 1);
        cairn_tensor y = normal(CAIRN_BFLOAT16, SHAPE(2, 1, columns));
        cairn_tensor out = sliced(empty(CAIRN_FLOAT32, SHAPE(2, rows, columns + 3)), 2, 1, columns);
        OK(cairn_map(stream, CAIRN_SUB, &out,
                     (cairn_value[]){cairn_tensor_value(&x), cairn_tensor_value(&y)}, 2));
        const double *xs = values_of(&x);
        const double *ys = values_of(&y);
        double *wanted = zeros(2 * rows * columns);
        for (int64_t at = 0; at < 2 * rows * columns; at++)
            wanted[at] = (float)xs[at % (rows * columns)] -
                         (float)ys[at / (rows * columns) * columns + at % columns];
        CLOSE(&out, wanted, 0);
    }
}

TEST(an_output_may_overlap_an_input) {
    cairn_tensor line = empty(CAIRN_INT32, SHAPE(100001));
    cairn_tensor tail = sliced(line, 0, 1, 100000);
    cairn_tensor head = sliced(line, 0, 0, 100000);
    OK(cairn_arange(stream, &line, cairn_integer_value(0), cairn_integer_value(1)));
    OK(cairn_map(stream, CAIRN_ADD, &tail,
                 (cairn_value[]){cairn_tensor_value(&tail), cairn_tensor_value(&head)}, 2));
    double *wanted = zeros(100001);
    for (int i = 1; i <= 100000; i++)
        wanted[i] = 2 * i - 1;
    CLOSE(&line, wanted, 0);
}

/* The order that cairn_reduction_order describes. */
static double sum_in_order(const double *row, int64_t stride, int64_t length,
                           cairn_reduction_order order) {
    double total = 0;
    for (int64_t start = 0; start < length; start += order.chunk) {
        double lanes[CAIRN_REDUCTION_LANES] = {0};
        for (int64_t i = start; i < cairn_min(start + order.chunk, length); i++)
            lanes[(i - start) % order.lanes] += row[i * stride];
        for (int half = order.lanes / 2; half > 0; half /= 2)
            for (int lane = 0; lane < half; lane++)
                lanes[lane] += lanes[lane + half];
        total += lanes[0];
    }
    return total;
}

static void write_centring(cairn_writer *w) {
    enum { TOTAL, CENTRED, INPUT };
    work_like(w, INPUT);
    cairn_ssa total = row_sum(w, get(w, INPUT));
    put(w, TOTAL, total);
    put(w, CENTRED, minus(w, get(w, INPUT), total));
}

/* float64 shows every change of order, so this also proves that threads change no bit. */
TEST(a_reduction_keeps_to_its_order) {
    const int64_t sizes[][2] = {{1, 1},     {9, 0},    {700, 3},  {33, 17},    {1, 300007},
                                {3, 40001}, {50, 768}, {5, 5000}, {1500, 900}, {9, 17001}};
    enum { ROW_MAJOR, TRANSPOSED_INPUT, LANES_DOWN_THE_COLUMNS, LAYOUTS };
    for (int i = 0; i < LAYOUTS * CAIRN_LENGTH(sizes); i++) {
        int64_t rows = sizes[i / LAYOUTS][0];
        int64_t length = sizes[i / LAYOUTS][1];
        bool has_lanes_down = i % LAYOUTS == LANES_DOWN_THE_COLUMNS;
        if (has_lanes_down) /* a chunk then spans every row, and must still fit a RAM budget */
            rows = cairn_min(rows, 300);
        OK(cairn_set_deterministic_level(has_lanes_down ? 2 : 0));
        cairn_tensor x = i % LAYOUTS != ROW_MAJOR
                             ? transposed(normal(CAIRN_FLOAT64, SHAPE(length, rows)), 0, 1)
                             : normal(CAIRN_FLOAT64, SHAPE(rows, length));
        cairn_tensor totals = empty(CAIRN_FLOAT64, SHAPE(rows, 1));
        cairn_tensor centred = has_lanes_down
                                   ? transposed(empty(CAIRN_FLOAT64, SHAPE(length, rows)), 0, 1)
                                   : empty(CAIRN_FLOAT64, SHAPE(rows, length));
        cairn_kernel kernel;
        cairn_kernel_begin(&kernel, "centre", write_centring, 0, &x, 2);
        cairn_kernel_output(&kernel, &totals, CAIRN_PER_ROW);
        cairn_kernel_output(&kernel, &centred, CAIRN_PER_POINT);
        cairn_kernel_input(&kernel, &x);
        OK(cairn_kernel_launch(&kernel, stream, NULL));
        double *values = values_of(&x);
        double *wanted = zeros(rows);
        for (int64_t row = 0; row < rows; row++)
            wanted[row] = sum_in_order(values + row * length, 1, length, kernel.op.kernel.order);
        for (int64_t at = 0; at < rows * length; at++)
            values[at] -= wanted[at / length];
        CLOSE(&totals, wanted, 0);
        CLOSE(&centred, values, 0);
    }
}

TEST(any_set_of_axes_reduces) {
    const int64_t shape[] = {5, 19, 3, 37};
    cairn_tensor x = transposed(normal(CAIRN_FLOAT32, SHAPE(5, 37, 3, 19)), 1, 3);
    const double *values = values_of(&x);
    for (int axes = 0; axes < 16; axes++) {
        int64_t kept[4];
        for (int axis = 0; axis < 4; axis++)
            kept[axis] = axes >> axis & 1 ? 1 : shape[axis];
        cairn_tensor sums = empty(CAIRN_FLOAT32, 4, kept);
        cairn_tensor places = empty(CAIRN_INT64, 4, kept);
        int64_t count = cairn_view_count(&sums);
        double *sum = zeros(count);
        double *best = zeros(count);
        double *place = zeros(count);
        double *seen = zeros(count);
        for (int64_t at = 0; at < cairn_view_count(&x); at++) {
            int64_t row = 0;
            for (int64_t axis = 3, rest = at; axis >= 0; rest /= shape[axis--])
                row += rest % shape[axis] % kept[axis] * sums.strides[axis];
            sum[row] += values[at];
            if (seen[row] == 0 || values[at] > best[row]) {
                best[row] = values[at];
                place[row] = seen[row];
            }
            seen[row]++;
        }
        OK(cairn_reduce(stream, CAIRN_SUM, &sums, &x));
        OK(cairn_reduce(stream, CAIRN_ARGMAX, &places, &x));
        CLOSE(&sums, sum, 1e-7);
        CLOSE(&places, place, 0);
    }
}

TEST(a_very_long_mean_stays_accurate) {
    cairn_tensor tenth = holding((const double[]){0.1}, CAIRN_FLOAT32, SHAPE(1));
    cairn_tensor mean = empty(CAIRN_FLOAT32, SHAPE(1));
    tenth.shape[0] = (1 << 25) + 12345;
    tenth.strides[0] = 0;
    OK(cairn_reduce(stream, CAIRN_MEAN, &mean, &tenth));
    CLOSE(&mean, (const double[]){0.1F}, 0);
}

TEST(level_two_sums_alike_in_every_layout) {
    cairn_tensor x = normal(CAIRN_FLOAT64, SHAPE(40, 999));
    cairn_tensor other = transposed(empty(CAIRN_FLOAT64, SHAPE(999, 40)), 0, 1);
    cairn_tensor sums[] = {empty(CAIRN_FLOAT64, SHAPE(40, 1)), empty(CAIRN_FLOAT64, SHAPE(40, 1))};
    OK(cairn_copy(stream, &other, &x));
    OK(cairn_set_deterministic_level(2));
    OK(cairn_reduce(stream, CAIRN_SUM, &sums[0], &x));
    OK(cairn_reduce(stream, CAIRN_SUM, &sums[1], &other));
    CLOSE(&sums[1], values_of(&sums[0]), 0);
}

static void write_many_live_values(cairn_writer *w) {
    enum { TERMS = 60 };
    cairn_ssa powers[TERMS];
    w->type = CAIRN_F64;
    powers[0] = get(w, 1);
    for (int i = 1; i < TERMS; i++)
        powers[i] = plus(w, powers[i - 1], powers[0]);
    cairn_ssa sum = row_sum(w, powers[0]);
    for (int i = 0; i < TERMS; i++)
        sum = plus(w, sum, powers[i]);
    put(w, 0, sum);
}

TEST(a_program_with_many_live_values_fits) {
    cairn_tensor x = empty(CAIRN_FLOAT64, SHAPE(3, 1000));
    OK(cairn_fill(stream, &x, cairn_real_value(1)));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, "many", write_many_live_values, 0, &x, 2);
    cairn_kernel_output(&kernel, &x, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, &x);
    OK(cairn_kernel_launch(&kernel, stream, NULL));
    double *wanted = zeros(3000);
    for (int i = 0; i < 3000; i++)
        wanted[i] = 1000 + 60.0 * 61 / 2;
    CLOSE(&x, wanted, 0);
}

TEST(a_faulty_program_is_refused) {
    static cairn_builder mixed;
    static cairn_builder endless;
    cairn_program *program = NULL;
    cairn_build_apply(&mixed, CAIRN_P_ADD, cairn_build_real(&mixed, 1, CAIRN_F32),
                      cairn_build_integer(&mixed, 1, CAIRN_I64), 0);
    REFUSED(cairn_build_finish(&mixed, &program), "mixes types");
    for (int i = 0; i <= CAIRN_MAX_INSTRUCTIONS; i++)
        cairn_build_integer(&endless, i, CAIRN_I32);
    REFUSED(cairn_build_finish(&endless, &program), "too many instructions");
}

MAIN(CASE(a_map_broadcasts_over_any_strides), CASE(an_output_may_overlap_an_input),
     CASE(a_reduction_keeps_to_its_order), CASE(any_set_of_axes_reduces),
     CASE(a_very_long_mean_stays_accurate), CASE(level_two_sums_alike_in_every_layout),
     CASE(a_program_with_many_live_values_fits), CASE(a_faulty_program_is_refused))
