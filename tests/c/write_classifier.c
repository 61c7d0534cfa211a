/* Writes a model file for test_install.sh, with no Python. It classifies an image of one pixel:
 * classes 0 to 2 score its red, green and blue, and classes 3 to 5 their negatives. */
#include <stdio.h>
#include <stdlib.h>

#include <cairn/cairn.h>
#include <cairn/private_model.h>

static const float weights[3][6] = {{1, 0, 0, -1, 0, 0}, {0, 1, 0, 0, -1, 0}, {0, 0, 1, 0, 0, -1}};

static void check(cairn_status status) {
    if (status != CAIRN_OK) {
        fprintf(stderr, "%s\n", cairn_last_error());
        exit(1);
    }
}

int main(int argc, char **argv) {
    if (argc != 2)
        return 2;
    cairn_stream *stream = NULL;
    cairn_graph *graph = NULL;
    cairn_tensor matrix;
    cairn_named_tensor pixels = {.name = "pixels"};
    cairn_named_tensor scores = {.name = "scores"};
    check(cairn_default_stream(&stream));
    check(cairn_tensor_allocate(stream, CAIRN_FLOAT32, 2, (int64_t[]){3, 6}, &matrix));
    check(cairn_tensor_allocate(stream, CAIRN_FLOAT32, 4, (int64_t[]){1, 3, 1, 1}, &pixels.tensor));
    check(cairn_tensor_allocate(stream, CAIRN_FLOAT32, 2, (int64_t[]){1, 6}, &scores.tensor));
    check(cairn_tensor_write(stream, &matrix, weights, sizeof weights));

    cairn_tensor row = pixels.tensor;
    row.rank = 2;
    cairn_buffer *parameters[] = {pixels.tensor.buffer, scores.tensor.buffer};
    check(cairn_graph_create(&graph));
    check(cairn_graph_begin_trace(graph, stream));
    check(cairn_matmul(stream, &scores.tensor, &row, &matrix, NULL, 1, 0));
    check(cairn_graph_end_trace(graph, parameters, 2));
    cairn_traced_entry forward = {.entry = {"forward", 1, 1, &pixels, &scores}, .graph = graph};
    check(cairn_model_save(stream, argv[1], &forward, 1, NULL, 0));

    cairn_graph_destroy(graph);
    cairn_buffer_free(matrix.buffer);
    cairn_buffer_free(pixels.tensor.buffer);
    cairn_buffer_free(scores.tensor.buffer);
    return 0;
}
