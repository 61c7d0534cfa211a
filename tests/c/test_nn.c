/* What C callers reach and the PyTorch tests do not. */
#include "support.h"

enum { ROWS = 6, CLASSES = 37, IGNORED = -100 };

TEST(cross_entropy_takes_logits) {
    const double targets[ROWS] = {3, 0, IGNORED, 36, 3, 20};
    cairn_tensor logits = normal(CAIRN_FLOAT32, SHAPE(ROWS, CLASSES));
    cairn_tensor target = holding(targets, CAIRN_INT64, SHAPE(ROWS));
    cairn_tensor weight = empty(CAIRN_FLOAT32, SHAPE(CLASSES));
    cairn_tensor loss = empty(CAIRN_FLOAT32, 0, NULL);
    cairn_tensor total = empty(CAIRN_FLOAT32, 0, NULL);
    cairn_tensor pull = holding((const double[]){2}, CAIRN_FLOAT32, 0, NULL);
    cairn_tensor grad = empty(CAIRN_FLOAT32, SHAPE(ROWS, CLASSES));
    OK(cairn_uniform(stream, generator, &weight, 1, 2));
    const double *x = values_of(&logits);
    const double *weights = values_of(&weight);
    double *gradient = zeros((int64_t)ROWS * CLASSES);
    double sum = 0;
    double mean = 0;
    for (int row = 0; row < ROWS; row++)
        sum += targets[row] == IGNORED ? 0 : weights[(int)targets[row]];
    for (int row = 0; row < ROWS; row++) {
        if (targets[row] == IGNORED)
            continue;
        double share = weights[(int)targets[row]] / sum;
        double exponentials = 0;
        for (int i = 0; i < CLASSES; i++)
            exponentials += exp(x[row * CLASSES + i]);
        mean += share * (log(exponentials) - x[row * CLASSES + (int)targets[row]]);
        for (int i = 0; i < CLASSES; i++)
            gradient[row * CLASSES + i] =
                2 * share * (exp(x[row * CLASSES + i]) / exponentials - (i == targets[row]));
    }
    cairn_cross_entropy entropy = {&logits, &target,         &weight, false,
                                   IGNORED, CAIRN_LOSS_MEAN, &total};
    OK(cairn_cross_entropy_forward(stream, &loss, &entropy));
    OK(cairn_cross_entropy_backward(stream, &grad, &pull, &entropy));
    CLOSE(&loss, &mean, 1e-6);
    CLOSE(&total, &sum, 1e-6);
    CLOSE(&grad, gradient, 1e-6);
}

/* The same numbers as one row of pixels, [1, classes, pixels], and as a row for each pixel. */
TEST(cross_entropy_takes_each_pixel_as_a_row) {
    const double targets[ROWS] = {3, 0, IGNORED, 36, 3, 20};
    cairn_tensor weight = normal(CAIRN_FLOAT32, SHAPE(CLASSES));
    cairn_tensor total = empty(CAIRN_FLOAT32, 0, NULL);
    cairn_tensor image = normal(CAIRN_FLOAT32, SHAPE(1, CLASSES, ROWS));
    cairn_tensor labels = holding(targets, CAIRN_INT64, SHAPE(1, ROWS));
    cairn_tensor target = holding(targets, CAIRN_INT64, SHAPE(ROWS));
    cairn_tensor turned;
    OK(cairn_tensor_transpose(&image, 1, 2, &turned));
    cairn_tensor rows = holding(values_of(&turned), CAIRN_FLOAT32, SHAPE(ROWS, CLASSES));
    for (int is_log = 0; is_log < 2; is_log++) {
        cairn_cross_entropy entropy = {&rows,   &target,         &weight, is_log,
                                       IGNORED, CAIRN_LOSS_NONE, &total};
        cairn_tensor loss = empty(CAIRN_FLOAT32, SHAPE(ROWS));
        cairn_tensor grad = empty(CAIRN_FLOAT32, SHAPE(ROWS, CLASSES));
        OK(cairn_cross_entropy_forward(stream, &loss, &entropy));
        OK(cairn_cross_entropy_backward(stream, &grad, &loss, &entropy));
        entropy.input = &image;
        entropy.target = &labels;
        cairn_tensor image_loss = empty(CAIRN_FLOAT32, SHAPE(1, ROWS));
        cairn_tensor image_grad = empty(CAIRN_FLOAT32, SHAPE(1, CLASSES, ROWS));
        OK(cairn_cross_entropy_forward(stream, &image_loss, &entropy));
        OK(cairn_cross_entropy_backward(stream, &image_grad, &image_loss, &entropy));
        OK(cairn_tensor_transpose(&image_grad, 1, 2, &turned));
        CLOSE(&image_loss, values_of(&loss), 1e-5);
        CLOSE(&turned, values_of(&grad), 1e-5);
    }
}

TEST(softmax_works_in_place_on_rows_of_any_length) {
    const int64_t lengths[] = {1, 7, 100, 3000, 70001};
    for (int i = 0; i < CAIRN_LENGTH(lengths); i++) {
        cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(2, lengths[i]));
        double *wanted = values_of(&x);
        double sums[2] = {0, 0};
        for (int64_t at = 0; at < 2 * lengths[i]; at++)
            sums[at / lengths[i]] += exp(wanted[at]);
        for (int64_t at = 0; at < 2 * lengths[i]; at++)
            wanted[at] -= log(sums[at / lengths[i]]);
        OK(cairn_softmax(stream, CAIRN_LOG_SOFTMAX, &x, &x, 1));
        CLOSE(&x, wanted, 1e-6);
    }
}

TEST(adamw_takes_plain_numbers) {
    cairn_tensor parameter = normal(CAIRN_FLOAT32, SHAPE(5000));
    cairn_tensor grad = normal(CAIRN_FLOAT32, SHAPE(5000));
    cairn_tensor mean = holding(zeros(5000), CAIRN_FLOAT32, SHAPE(5000));
    cairn_tensor variance = holding(zeros(5000), CAIRN_FLOAT32, SHAPE(5000));
    double *wanted = values_of(&parameter);
    const double *grads = values_of(&grad);
    cairn_step step = {&parameter, &grad, cairn_real_value(0.1), 0.5, false, NULL, NULL};
    for (int count = 1; count <= 3; count++) {
        cairn_adam adam = {&mean, &variance, NULL, cairn_integer_value(count),
                           0.9,   0.99,      1e-8, true};
        OK(cairn_adam_step(stream, &step, &adam));
        /* With a steady gradient, the corrected moments are the gradient and its square. */
        for (int i = 0; i < 5000; i++)
            wanted[i] = wanted[i] * 0.95 - 0.1 * grads[i] / (fabs(grads[i]) + 1e-8);
    }
    CLOSE(&parameter, wanted, 1e-6);
}

MAIN(CASE(cross_entropy_takes_logits), CASE(cross_entropy_takes_each_pixel_as_a_row),
     CASE(softmax_works_in_place_on_rows_of_any_length), CASE(adamw_takes_plain_numbers))
