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

TEST(groups_of_int8_factors_give_exact_sums) {
    double as[ROWS * K];
    double ws[GROUPS][K * COLUMNS];
    double *wanted = zeros((int64_t)ROWS * COLUMNS);
    cairn_tensor weights[GROUPS];
    for (int i = 0; i < ROWS * K; i++)
        as[i] = i * 37 % 256 - 128;
    for (int g = 0; g < GROUPS; g++) {
        for (int i = 0; i < K * COLUMNS; i++)
            ws[g][i] = (i + g) * 91 % 256 - 128;
        weights[g] = holding(ws[g], CAIRN_INT8, SHAPE(K, COLUMNS));
        for (int at = 0; at < ROWS * COLUMNS; at++)
            for (int k = 0; group_of(at / COLUMNS) == g && k < K; k++)
                wanted[at] += as[at / COLUMNS * K + k] * ws[g][k * COLUMNS + at % COLUMNS];
    }
    cairn_tensor a = holding(as, CAIRN_INT8, SHAPE(ROWS, K));
    cairn_tensor out = holding(zeros((int64_t)ROWS * COLUMNS), CAIRN_INT32, SHAPE(ROWS, COLUMNS));
    cairn_tensor floats = normal(CAIRN_FLOAT32, SHAPE(ROWS, COLUMNS));
    cairn_tensor bounds = holding(ends, CAIRN_INT32, SHAPE(GROUPS));
    OK(cairn_grouped_matmul(stream, &out, &a, weights, NULL, &bounds));
    CLOSE(&out, wanted, 0);
    FAILS(cairn_grouped_matmul(stream, &floats, &a, weights, NULL, &bounds), CAIRN_UNSUPPORTED,
          "int8");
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

static double logistic(double x) {
    return 1 / (1 + exp(-x));
}

/* One unit's inputs are four gates, three hidden gates and a state. Gives its hidden state, and
 * its next state in `next`. */
static double plain_cell(cairn_cell_kind kind, const double x[8], double *next) {
    *next = 0;
    if (kind == CAIRN_CELL_LSTM) {
        *next = logistic(x[1]) * x[7] + logistic(x[0]) * tanh(x[2]);
        return logistic(x[3]) * tanh(*next);
    }
    if (kind != CAIRN_CELL_GRU)
        return kind == CAIRN_CELL_TANH ? tanh(x[0]) : fmax(x[0], 0);
    double kept = logistic(x[1] + x[5]);
    *next = kept * x[7] + (1 - kept) * tanh(x[2] + logistic(x[0] + x[4]) * x[6]);
    return *next;
}

enum { CELL_ROWS = 3, WIDTH = 21, UNITS = CELL_ROWS * WIDTH, CELL_INPUTS = 8 };

/* Where input `i` of a unit is, in a matrix with a row of all inputs for each sequence. */
static int input_at(int unit, int i) {
    return (unit / WIDTH * CELL_INPUTS + i) * WIDTH + unit % WIDTH;
}

static void check_cell(cairn_cell_kind kind, int64_t gate_count) {
    const bool is_gru = kind == CAIRN_CELL_GRU;
    cairn_tensor all[2];
    cairn_tensor gates[2];
    cairn_tensor hidden_gates[2];
    cairn_tensor states[2];
    for (int i = 0; i < 2; i++) { /* values, and then gradients */
        all[i] = normal(CAIRN_FLOAT32, SHAPE(CELL_ROWS, (int64_t)CELL_INPUTS * WIDTH));
        gates[i] = sliced(all[i], 1, 0, gate_count * WIDTH);
        hidden_gates[i] = sliced(all[i], 1, 4L * WIDTH, 3L * WIDTH);
        states[i] = sliced(all[i], 1, 7L * WIDTH, WIDTH);
    }
    OK(cairn_fill(stream, &all[1], cairn_real_value(0)));
    cairn_tensor hidden = empty(CAIRN_FLOAT32, SHAPE(CELL_ROWS, WIDTH));
    cairn_tensor next = empty(CAIRN_FLOAT32, SHAPE(CELL_ROWS, WIDTH));
    cairn_tensor pull = normal(CAIRN_FLOAT32, SHAPE(CELL_ROWS, WIDTH));
    const double *xs = values_of(&all[0]);
    const double *pulls = values_of(&pull);
    double *hiddens = zeros(UNITS);
    double *nexts = zeros(UNITS);
    double *slopes = zeros((int64_t)UNITS * CELL_INPUTS);
    for (int at = 0; at < UNITS * CELL_INPUTS; at++) {
        int unit = at / CELL_INPUTS;
        double x[CELL_INPUTS];
        for (int i = 0; i < CELL_INPUTS; i++)
            x[i] = xs[input_at(unit, i)];
        hiddens[unit] = plain_cell(kind, x, &nexts[unit]);
        x[at % CELL_INPUTS] += 1e-7;
        double moved_next = 0;
        double moved = plain_cell(kind, x, &moved_next);
        slopes[input_at(unit, at % CELL_INPUTS)] =
            pulls[unit] * (moved - hiddens[unit] + moved_next - nexts[unit]) / 1e-7;
    }
    const cairn_cell cell = {kind, gates, is_gru ? hidden_gates : NULL,
                             gate_count > 1 ? states : NULL};
    OK(cairn_cell_forward(stream, &hidden, kind == CAIRN_CELL_LSTM ? &next : NULL, &cell));
    CLOSE(&hidden, hiddens, 1e-6);
    if (kind == CAIRN_CELL_LSTM)
        CLOSE(&next, nexts, 1e-6);
    OK(cairn_cell_backward(stream, &gates[1], is_gru ? &hidden_gates[1] : NULL,
                           cell.state ? &states[1] : NULL, &pull, cell.state ? &pull : NULL,
                           &cell));
    CLOSE(&all[1], slopes, 1e-5);
}

TEST(cells_and_their_gradients_agree_with_plain_ones) {
    check_cell(CAIRN_CELL_TANH, 1);
    check_cell(CAIRN_CELL_RELU, 1);
    check_cell(CAIRN_CELL_GRU, 3);
    check_cell(CAIRN_CELL_LSTM, 4);
}

TEST(a_cell_names_the_tensor_that_does_not_fit) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(2, 3));
    cairn_cell cell = {CAIRN_CELL_LSTM, &x, NULL, &x};
    REFUSED(cairn_cell_forward(stream, &x, NULL, &cell), "`next_state` should not be NULL");
    REFUSED(cairn_cell_forward(stream, &x, &x, &cell), "4 times its columns");
    cell.kind = CAIRN_CELL_TANH;
    REFUSED(cairn_cell_forward(stream, &x, NULL, &cell), "`state` should be NULL");
    REFUSED(cairn_cell_backward(stream, &x, NULL, NULL, &x, NULL, NULL), "NULL");
}

MAIN(CASE(cells_and_their_gradients_agree_with_plain_ones),
     CASE(a_cell_names_the_tensor_that_does_not_fit), CASE(each_row_takes_its_groups_weights),
     CASE(groups_of_int8_factors_give_exact_sums), CASE(each_group_along_k_gives_a_matmul),
     CASE(a_rotation_may_be_in_place_and_its_transpose_undoes_it),
     CASE(a_norm_adds_its_residual_and_a_gate_follows))
