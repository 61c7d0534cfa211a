/* Draws two random matrices on two streams, multiplies them and times the product.
 *
 *     cc streams.c $(pkg-config --cflags --libs cairn)
 */
#include <stdio.h>
#include <stdlib.h>

#include <cairn/cairn.h>

enum { SIDE = 512 };

static void check(cairn_status status) {
    if (status != CAIRN_OK) {
        fprintf(stderr, "%s\n", cairn_last_error());
        exit(1);
    }
}

static cairn_tensor matrix(cairn_stream *stream, int64_t side) {
    cairn_tensor tensor;
    check(cairn_tensor_allocate(stream, CAIRN_FLOAT32, 2, (const int64_t[]){side, side}, &tensor));
    return tensor;
}

int main(void) {
    cairn_stream *first = NULL;
    cairn_stream *second = NULL;
    cairn_generator *generator = NULL;
    cairn_event *drawn = NULL;
    cairn_event *start = NULL;
    cairn_event *end = NULL;
    check(cairn_default_stream(&first));
    check(cairn_stream_create(&second));
    check(cairn_generator_create(42, &generator));
    check(cairn_event_create(false, &drawn));
    check(cairn_event_create(true, &start));
    check(cairn_event_create(true, &end));

    cairn_tensor a = matrix(first, SIDE);
    cairn_tensor b = matrix(second, SIDE);
    check(cairn_normal(first, generator, &a, 0, 1));
    check(cairn_normal(second, generator, &b, 0, 1));

    /* The first stream uses what the second made. It waits for it, and says so to the allocator. */
    check(cairn_event_record(drawn, second));
    check(cairn_stream_wait_event(first, drawn));
    check(cairn_buffer_record_stream(b.buffer, first));

    cairn_tensor product = matrix(first, SIDE);
    check(cairn_event_record(start, first));
    check(cairn_matmul(first, &product, &a, &b, NULL, 1, 0));
    check(cairn_event_record(end, first));

    /* Buffers may be freed while their ops are still queued. */
    cairn_buffer_free(a.buffer);
    cairn_buffer_free(b.buffer);

    cairn_tensor spread = matrix(first, 1);
    float variance = 0;
    double milliseconds = 0;
    check(cairn_variance(first, &spread, &product, 1, false));
    check(cairn_tensor_read(first, &spread, &variance, sizeof variance));
    check(cairn_event_elapsed(start, end, &milliseconds));
    printf("variance %.0f, expected about %d; the product took %.2f ms\n", variance, SIDE,
           milliseconds);

    cairn_buffer_free(product.buffer);
    cairn_buffer_free(spread.buffer);
    cairn_event_destroy(drawn);
    cairn_event_destroy(start);
    cairn_event_destroy(end);
    cairn_generator_destroy(generator);
    check(cairn_stream_destroy(second));
    return variance > 0.9 * SIDE && variance < 1.1 * SIDE ? 0 : 1;
}
