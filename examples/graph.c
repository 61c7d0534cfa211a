/* Captures one training step of a small classifier with dropout, and trains it by replay.
 *
 *     cc graph.c $(pkg-config --cflags --libs cairn)
 */
#include <stdio.h>
#include <stdlib.h>

#include <cairn/cairn.h>

enum { BATCH = 64, INPUTS = 16, HIDDEN = 64, CLASSES = 4, STEPS = 400 };

static const double dropout = 0.1;

static cairn_stream *stream;
static cairn_generator *generator;

static void check(cairn_status status) {
    if (status != CAIRN_OK) {
        fprintf(stderr, "%s\n", cairn_last_error());
        exit(1);
    }
}

static cairn_tensor matrix(cairn_dtype dtype, int64_t rows, int64_t columns) {
    cairn_tensor tensor;
    check(cairn_tensor_allocate(stream, dtype, 2, (const int64_t[]){rows, columns}, &tensor));
    return tensor;
}

static cairn_tensor random_matrix(int64_t rows, int64_t columns, double deviation) {
    cairn_tensor tensor = matrix(CAIRN_FLOAT32, rows, columns);
    check(cairn_normal(stream, generator, &tensor, 0, deviation));
    return tensor;
}

static cairn_tensor transposed(cairn_tensor tensor) {
    check(cairn_tensor_transpose(&tensor, 0, 1, &tensor));
    return tensor;
}

static cairn_tensor product(cairn_tensor a, cairn_tensor b) {
    cairn_tensor out = matrix(CAIRN_FLOAT32, a.shape[0], b.shape[1]);
    check(cairn_matmul(stream, &out, &a, &b, NULL, 1, 0));
    return out;
}

/* x = function(x, other, number) */
static void update(cairn_tensor *x, cairn_function function, cairn_tensor *other, double number) {
    cairn_value inputs[] = {cairn_tensor_value(x), cairn_tensor_value(other),
                            cairn_real_value(number)};
    check(cairn_map(stream, function, x, inputs, other ? 3 : 1));
}

/* Each step draws a new batch. A sample's class is the largest of its first few inputs. */
static void train_step(cairn_tensor *first, cairn_tensor *second, const cairn_tensor *loss) {
    cairn_tensor x = random_matrix(BATCH, INPUTS, 1);
    cairn_tensor labels = matrix(CAIRN_INT64, BATCH, 1);
    cairn_tensor clues;
    check(cairn_tensor_slice(&x, 1, 0, CLASSES, &clues));
    check(cairn_reduce(stream, CAIRN_ARGMAX, &labels, &clues));
    labels.rank = 1;

    cairn_tensor hidden = product(x, *first);
    cairn_tensor kept = matrix(CAIRN_BOOL, BATCH, HIDDEN);
    update(&hidden, CAIRN_RELU, NULL, 0);
    check(cairn_dropout(stream, generator, &hidden, &kept, &hidden, dropout));
    cairn_tensor logits = product(hidden, *second);
    cairn_tensor count = matrix(CAIRN_FLOAT32, 1, 1);
    cairn_tensor one = matrix(CAIRN_FLOAT32, 1, 1);
    count.rank = one.rank = 0;
    cairn_cross_entropy entropy = {.input = &logits,
                                   .target = &labels,
                                   .ignore_index = -1,
                                   .reduction = CAIRN_LOSS_MEAN,
                                   .total_weight = &count};
    check(cairn_cross_entropy_forward(stream, loss, &entropy));

    cairn_tensor logits_grad = matrix(CAIRN_FLOAT32, BATCH, CLASSES);
    check(cairn_fill(stream, &one, cairn_real_value(1)));
    check(cairn_cross_entropy_backward(stream, &logits_grad, &one, &entropy));
    cairn_tensor second_grad = product(transposed(hidden), logits_grad);
    cairn_tensor hidden_grad = product(logits_grad, transposed(*second));
    update(&hidden_grad, CAIRN_DROPOUT_BACKWARD, &kept, 1 / (1 - dropout));
    update(&hidden_grad, CAIRN_THRESHOLD_BACKWARD, &hidden, 0);
    cairn_tensor first_grad = product(transposed(x), hidden_grad);
    update(first, CAIRN_SUB_SCALED, &first_grad, 0.3);
    update(second, CAIRN_SUB_SCALED, &second_grad, 0.3);

    /* What is freed before the capture ends is a temporary, which the compiler may remove. */
    cairn_tensor used[] = {x,   labels,      hidden,      kept,        logits,    count,
                           one, logits_grad, second_grad, hidden_grad, first_grad};
    for (size_t i = 0; i < sizeof used / sizeof *used; i++)
        cairn_buffer_free(used[i].buffer);
}

int main(void) {
    cairn_graph *graph = NULL;
    check(cairn_stream_create(&stream));
    check(cairn_generator_create(42, &generator));
    check(cairn_graph_create(&graph));
    cairn_tensor first = random_matrix(INPUTS, HIDDEN, 0.2);
    cairn_tensor second = random_matrix(HIDDEN, CLASSES, 0.1);
    cairn_tensor loss = matrix(CAIRN_FLOAT32, 1, 1);
    loss.rank = 0;

    check(cairn_graph_begin(graph, stream, 0, CAIRN_CAPTURE_GLOBAL));
    train_step(&first, &second, &loss);
    check(cairn_graph_end(graph, stream));

    float losses[2];
    for (int step = 0; step < STEPS; step++) {
        check(cairn_graph_replay(graph, stream));
        if (step == 0 || step == STEPS - 1)
            check(cairn_tensor_read(stream, &loss, &losses[step > 0], sizeof(float)));
    }
    printf("loss: %.3f at first, %.3f after %d replays\n", losses[0], losses[1], STEPS);

    cairn_graph_destroy(graph);
    cairn_buffer_free(first.buffer);
    cairn_buffer_free(second.buffer);
    cairn_buffer_free(loss.buffer);
    cairn_generator_destroy(generator);
    check(cairn_stream_destroy(stream));
    return losses[1] < losses[0] / 3 ? 0 : 1;
}
