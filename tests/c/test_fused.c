/* Grouped matmuls, gates and norms with a residual, against plain loops. */
#include "support.h"

enum { ROWS = 230, K = 410, COLUMNS = 150, GROUPS = 5 };

/* Their sizes take every path of the matmul, and one is empty. */
static const double ends[GROUPS] = {1, 1, 7, 25, 220};

static int group_of(int64_t index) {
    int group = 0;
    while (group < GROUPS && (double)index >= ends[group])
        group++;
    return group;
}

TEST(each_row_takes_its_groups_weights) {
    cairn_tensor a = normal(CAIRN_FLOAT32, SHAPE(ROWS, K));
    cairn_tensor out = normal(CAIRN_FLOAT32, SHAPE(ROWS, COLUMNS));
    cairn_tensor bounds = holding(ends, CAIRN_INT32, SHAPE(GROUPS));
    cairn_tensor weights[GROUPS];
    cairn_tensor biases[GROUPS];
    const double *as = values_of(&a);
    double *wanted = zeros((int64_t)ROWS * COLUMNS);
    for (int g = 0; g < GROUPS; g++) {
        weights[g] = g % 2 ? transposed(normal(CAIRN_FLOAT32, SHAPE(COLUMNS, K)), 0, 1)
                           : normal(CAIRN_FLOAT32, SHAPE(K, COLUMNS));
        biases[g] = normal(CAIRN_FLOAT32, SHAPE(COLUMNS));
        const double *ws = values_of(&weights[g]);
        const double *bs = values_of(&biases[g]);
        for (int at = 0; at < ROWS * COLUMNS; at++)
            for (int k = 0; group_of(at / COLUMNS) == g && k < K; k++)
                wanted[at] += as[at / COLUMNS * K + k] * ws[k * COLUMNS + at % COLUMNS] +
                              (k == 0 ? bs[at % COLUMNS] : 0);
    }
    OK(cairn_grouped_matmul(stream, &out, &a, weights, biases, &bounds));
    CLOSE(&out, wanted, 1e-4);
    REFUSED(cairn_grouped_matmul(stream, &out, &a, NULL, NULL, &bounds), "NULL");
    REFUSED(cairn_grouped_matmul(stream, &out, &a, biases, NULL, &bounds), "should have shape");
    CLOSE(&out, wanted, 1e-4);
}

TEST(each_group_along_k_gives_a_matmul) {
    cairn_tensor a = transposed(normal(CAIRN_FLOAT32, SHAPE(ROWS, 20)), 0, 1);
    cairn_tensor b = normal(CAIRN_FLOAT32, SHAPE(ROWS, 3));
    cairn_tensor out = normal(CAIRN_FLOAT32, SHAPE(GROUPS, 20, 3));
    cairn_tensor bounds = holding(ends, CAIRN_INT64, SHAPE(GROUPS));
    const double *as = values_of(&a);
    const double *bs = values_of(&b);
    double *wanted = zeros((int64_t)GROUPS * 60);
    for (int k = 0; group_of(k) < GROUPS; k++)
        for (int at = 0; at < 60; at++)
            wanted[group_of(k) * 60 + at] += as[at / 3 * ROWS + k] * bs[k * 3 + at % 3];
    OK(cairn_grouped_matmul_by_depth(stream, &out, &a, &b, &bounds));
    CLOSE(&out, wanted, 1e-4);
}

TEST(a_rotation_may_be_in_place_and_its_transpose_undoes_it) {
    for (unsigned flags = 0; flags <= CAIRN_ROTARY_INTERLEAVED; flags++) {
        cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(3, 4));
        cairn_tensor cosine = holding((double[]){0.6, 0.6, 0.6, 0.6}, CAIRN_FLOAT32, SHAPE(4));
        cairn_tensor sine = holding((double[]){0.8, 0.8, 0.8, 0.8}, CAIRN_FLOAT32, SHAPE(4));
        const double *xs = values_of(&x);
        double *wanted = zeros(12);
        int step = flags ? 1 : 2;
        for (int i = 0; i < 12; i++)
            wanted[i] = 0.6 * xs[i] + (i & step ? 0.8 : -0.8) * xs[i ^ step];
        OK(cairn_rotary(stream, &x, &x, &cosine, &sine, flags));
        CLOSE(&x, wanted, 1e-6);
        OK(cairn_rotary(stream, &x, &x, &cosine, &sine, flags | CAIRN_ROTARY_TRANSPOSED));
        CLOSE(&x, xs, 1e-6);
    }
}

TEST(a_norm_adds_its_residual_and_a_gate_follows) {
    cairn_tensor x = holding((double[]){1, 2}, CAIRN_FLOAT32, SHAPE(2));
    cairn_tensor residual = holding((double[]){0, 5}, CAIRN_FLOAT32, SHAPE(2));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(2));
    cairn_tensor rstd = empty(CAIRN_FLOAT32, SHAPE(1));
    OK(cairn_add_norm_forward(stream, &out, &residual, &residual,
                              &(cairn_norm){.input = &x, .axes = 1, .rstd = &rstd}));
    CLOSE(&residual, ((double[]){1, 7}), 0);
    CLOSE(&out, ((double[]){0.2, 1.4}), 1e-6);
    OK(cairn_swiglu(stream, &out, &x, &residual));
    CLOSE(&out, ((double[]){1 / (1 + exp(-1)), 14 / (1 + exp(-2))}), 1e-6);
}

MAIN(CASE(each_row_takes_its_groups_weights), CASE(each_group_along_k_gives_a_matmul),
     CASE(a_rotation_may_be_in_place_and_its_transpose_undoes_it),
     CASE(a_norm_adds_its_residual_and_a_gate_follows))
