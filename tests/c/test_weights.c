/* Weights that are packed in place. Each is compared with a twin that may not be packed. */
#include <pthread.h>
#include <stdlib.h>

#include "cairn/private.h"
#include "cpu/weights.h"
#include "support.h"

typedef struct layer {
    cairn_tensor weight, twin, input, out, expected;
} layer;

static size_t bytes_of(const cairn_tensor *tensor) {
    return (size_t)cairn_view_count(tensor) * cairn_dtype_size(tensor->dtype);
}

static bool have_same_bits(cairn_stream *on, const cairn_tensor *a, const cairn_tensor *b) {
    size_t size = bytes_of(a);
    char *both = malloc(2 * size);
    bool same = both && cairn_tensor_read(on, a, both, size) == CAIRN_OK &&
                cairn_tensor_read(on, b, both + size, size) == CAIRN_OK &&
                memcmp(both, both + size, size) == 0;
    free(both);
    return same;
}

static cairn_status linear(cairn_stream *on, const cairn_tensor *out, const cairn_tensor *input,
                           cairn_tensor weight) {
    CAIRN_TRY(cairn_tensor_transpose(&weight, 0, 1, &weight));
    return cairn_matmul(on, out, input, &weight, NULL, 1, 0);
}

static layer layer_of(cairn_dtype dtype, int64_t rows, int64_t outputs, int64_t inputs) {
    layer self = {empty(dtype, SHAPE(outputs, inputs)), normal(dtype, SHAPE(outputs, inputs)),
                  normal(dtype, SHAPE(rows, inputs)), empty(dtype, SHAPE(rows, outputs)),
                  empty(dtype, SHAPE(rows, outputs))};
    OK(cairn_copy(stream, &self.weight, &self.twin));
    OK(cairn_buffer_allow_packing(self.weight.buffer));
    OK(linear(stream, &self.expected, &self.input, self.twin));
    return self;
}

static bool is_packed(const layer *self) {
    OK(cairn_stream_synchronize(stream));
    return self->weight.buffer->is_packed;
}

static void multiply(const layer *self, int times) {
    for (int i = 0; i < times; i++)
        OK(linear(stream, &self->out, &self->input, self->weight));
    assert_true(have_same_bits(stream, &self->out, &self->expected));
}

static layer packed_layer(void) {
    layer self = layer_of(CAIRN_FLOAT32, 30, 70, 20);
    multiply(&self, 2);
    assert_true(is_packed(&self));
    return self;
}

TEST(a_matrix_is_transposed_in_place_with_or_without_scratch) {
    enum { MOST = 64 * 37 };
    const int64_t shapes[][2] = {{1, 1}, {1, 9}, {7, 1}, {5, 5}, {64, 37}, {37, 64}, {16, 32}};
    for (size_t i = 0; i < 4 * sizeof shapes / sizeof *shapes; i++) {
        const int64_t rows = shapes[i / 4][0];
        const int64_t columns = shapes[i / 4][1];
        const uint32_t signalling_nan = 0x7F800001;
        uint32_t words[MOST];
        uint16_t halves[MOST];
        uint32_t scratch[MOST];
        for (uint32_t at = 0; at < MOST; at++)
            words[at] = signalling_nan + (halves[at] = (uint16_t)at);
        cairn_transpose_in_place(i & 1 ? (void *)words : halves, rows, columns, i & 1 ? 4 : 2,
                                 i & 2 ? scratch : NULL);
        for (int64_t at = 0; at < rows * columns; at++)
            assert_int_equal(i & 1 ? words[at] - signalling_nan : halves[at],
                             at % rows * columns + at / rows);
    }
}

TEST(a_packed_weight_gives_the_same_bits_and_comes_back_whole) {
    const int64_t sizes[][3] = {{25, 64, 16}, {49, 100, 38},  {31, 17, 402},
                                {26, 176, 2}, {40, 650, 130}, {260, 200, 810}};
    const cairn_dtype dtypes[] = {CAIRN_FLOAT32, CAIRN_BFLOAT16, CAIRN_FLOAT16};
    for (size_t i = 0; i < 3 * sizeof sizes / sizeof *sizes; i++) {
        layer self = layer_of(dtypes[i % 3], sizes[i / 3][0], sizes[i / 3][1], sizes[i / 3][2]);
        multiply(&self, 2);
        assert_true(is_packed(&self));
        assert_true(have_same_bits(stream, &self.weight, &self.twin));
        assert_false(is_packed(&self));
        free_tensors();
    }
    layer odd = layer_of(CAIRN_BFLOAT16, 30, 70, 21); /* its rows end in half a word */
    multiply(&odd, 3);
    assert_true(have_same_bits(stream, &odd.weight, &odd.twin));
}

/* The rows are the first of a product that is too tall to be streamed. */
static void check_first_rows(const layer *self, int64_t rows) {
    const cairn_tensor input = sliced(self->input, 0, 0, rows);
    const cairn_tensor out = sliced(self->out, 0, 0, rows);
    const cairn_tensor expected = sliced(self->expected, 0, 0, rows);
    const cairn_tensor weights[] = {self->twin, self->weight};
    for (int i = 0; i < 2; i++) {
        OK(cairn_fill(stream, &out, cairn_real_value(0)));
        OK(linear(stream, &out, &input, weights[i]));
        assert_true(have_same_bits(stream, &out, &expected));
    }
}

TEST(few_rows_stream_a_weight_in_either_form_with_the_same_bits) {
    const int64_t sizes[][2] = {{64, 2}, {70, 50}, {300, 384}, {131, 1606}, {17, 902}};
    const int64_t rows[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 17, 19, 21, 24, 25, 47, 48};
    const cairn_dtype dtypes[] = {CAIRN_FLOAT32, CAIRN_BFLOAT16, CAIRN_FLOAT16};
    OK(cairn_set_deterministic_level(2));
    for (size_t i = 0; i < 3 * sizeof sizes / sizeof *sizes; i++) {
        layer self = layer_of(dtypes[i % 3], 50, sizes[i / 3][0], sizes[i / 3][1]);
        multiply(&self, 2);
        for (size_t j = 0; j < sizeof rows / sizeof *rows; j++)
            check_first_rows(&self, rows[j]);
        assert_true(is_packed(&self));
        free_tensors();
    }
    OK(cairn_set_deterministic_level(0));
}

TEST(an_optimised_model_packs_its_large_weights_for_few_rows) {
    cairn_set_optimizing(true);
    layer large = layer_of(CAIRN_FLOAT32, 8, 400, 400);
    layer small = layer_of(CAIRN_FLOAT32, 8, 200, 200);
    multiply(&large, 3);
    multiply(&small, 3);
    cairn_set_optimizing(false);
    assert_true(is_packed(&large));
    assert_false(is_packed(&small));
    OK(linear(stream, &large.out, &large.input, large.weight));
    assert_false(is_packed(&large));
}

static const char *compare_on_host(const cairn_operand *operands, int count, void *context) {
    (void)count;
    (void)context;
    return memcmp(cairn_view_data(&operands[0].tensor), cairn_view_data(&operands[1].tensor),
                  bytes_of(&operands[0].tensor)) == 0
               ? NULL
               : "they differ";
}

TEST(every_other_use_sees_the_plain_weight) {
    layer self = packed_layer();
    cairn_tensor row = sliced(self.weight, 0, 3, 1);
    cairn_tensor twin_row = sliced(self.twin, 0, 3, 1);
    cairn_tensor copy = empty(CAIRN_FLOAT32, SHAPE(1, 20));
    OK(cairn_stream_synchronize(stream));
    OK(cairn_copy(stream, &copy, &row)); /* short enough to skip the queue */
    assert_true(have_same_bits(stream, &copy, &twin_row));

    self = packed_layer();
    const cairn_operand both[] = {{self.weight, CAIRN_READ}, {self.twin, CAIRN_READ}};
    OK(cairn_host_call(stream, "compare", both, 2, compare_on_host, NULL));
    assert_false(is_packed(&self));

    self = packed_layer();
    row = sliced(self.weight, 0, 3, 1);
    twin_row = sliced(self.twin, 0, 3, 1);
    OK(cairn_copy(stream, &row, &copy));
    OK(cairn_copy(stream, &twin_row, &copy));
    assert_true(have_same_bits(stream, &self.weight, &self.twin));

    /* Products with few rows, with a part of the weight, and with the weight as both factors. */
    for (int kind = 0; kind < 3; kind++) {
        self = packed_layer();
        const cairn_tensor sides[] = {self.weight, self.twin};
        cairn_tensor outs[2];
        for (int i = 0; i < 2; i++) {
            cairn_tensor weight = kind == 1 ? sliced(sides[i], 0, 5, 60) : sides[i];
            cairn_tensor input = kind == 2 ? sides[i] : sliced(self.input, 0, 0, kind ? 30 : 1);
            outs[i] = empty(CAIRN_FLOAT32, SHAPE(input.shape[0], weight.shape[0]));
            for (int again = 0; again < 10; again++)
                OK(linear(stream, &outs[i], &input, weight));
        }
        assert_true(have_same_bits(stream, &outs[0], &outs[1]));
        assert_true(have_same_bits(stream, &self.weight, &self.twin));
    }
}

TEST(a_weight_stays_plain_while_the_host_has_it_or_the_pager_is_on) {
    layer self = packed_layer();
    const cairn_operand both[] = {{self.weight, CAIRN_READ}, {self.twin, CAIRN_READ}};
    OK(cairn_host_begin(stream, both, 2));
    multiply(&self, 20);
    assert_null(compare_on_host(both, 2, NULL));
    OK(cairn_host_end("compare", both, 2, CAIRN_HOST_ACCESSED));
    multiply(&self, 1);
    assert_true(is_packed(&self));

    CONFIGURE({"ram", "64M"});
    assert_false(is_packed(&self));
    multiply(&self, 40);
    assert_false(is_packed(&self));
    assert_true(have_same_bits(stream, &self.weight, &self.twin));
}

TEST(a_weight_that_is_wanted_in_both_forms_rarely_changes) {
    layer self = layer_of(CAIRN_FLOAT32, 30, 70, 20);
    int packings = 0;
    for (int round = 0; round < 20; round++) {
        multiply(&self, 10);
        packings += is_packed(&self);
        assert_true(have_same_bits(stream, &self.weight, &self.twin));
    }
    assert_int_equal(packings, 2);
    multiply(&self, 100);
    assert_true(is_packed(&self));
    assert_true(have_same_bits(stream, &self.weight, &self.twin));
    multiply(&self, 2);
    assert_true(is_packed(&self));
}

enum { USERS = 3, LAYERS = 12 };

typedef struct user {
    const layer *layers;
    cairn_tensor out;
    int number;
    pthread_barrier_t *together;
    bool is_right;
} user;

/* Each thread reads the weight itself at another moment, while the others multiply. */
static void *use_layers(void *context) {
    user *self = context;
    cairn_stream *own = NULL;
    self->is_right = cairn_stream_create(&own) == CAIRN_OK;
    for (const layer *each = self->layers; each < self->layers + LAYERS; each++) {
        pthread_barrier_wait(self->together);
        for (int i = 0; i < 12; i++) {
            self->is_right &= linear(own, &self->out, &each->input, each->weight) == CAIRN_OK &&
                              have_same_bits(own, &self->out, &each->expected);
            const cairn_operand both[] = {{each->weight, CAIRN_READ}, {each->twin, CAIRN_READ}};
            if (i == 0 && self->number == 0)
                self->is_right &= cairn_buffer_allow_packing(each->input.buffer) == CAIRN_OK;
            if (i == 2 + 4 * self->number && self->number != 1)
                self->is_right &= have_same_bits(own, &each->weight, &each->twin);
            else if (i == 2 + 4 * self->number)
                self->is_right &= cairn_host_begin(own, both, 2) == CAIRN_OK &&
                                  !compare_on_host(both, 2, NULL) &&
                                  cairn_host_end("", both, 2, CAIRN_HOST_ACCESSED) == CAIRN_OK;
        }
    }
    self->is_right &= cairn_stream_destroy(own) == CAIRN_OK;
    return NULL;
}

TEST(threads_may_multiply_by_a_weight_and_read_it_at_once) {
    layer layers[LAYERS];
    user users[USERS];
    pthread_t threads[USERS];
    pthread_barrier_t together;
    pthread_barrier_init(&together, NULL, USERS);
    for (int i = 0; i < LAYERS; i++)
        layers[i] = layer_of(CAIRN_FLOAT32, 26, 130, 40);
    for (int i = 0; i < USERS; i++)
        users[i] = (user){layers, empty(CAIRN_FLOAT32, SHAPE(26, 130)), i, &together, false};
    OK(cairn_stream_synchronize(stream));
    for (int i = 0; i < USERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, use_layers, &users[i]), 0);
    for (int i = 0; i < USERS; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&together);
    for (int i = 0; i < USERS; i++)
        assert_true(users[i].is_right);
}

TEST(only_device_memory_may_be_packed) {
    cairn_buffer *pinned = NULL;
    OK(cairn_buffer_allocate_pinned(64, &pinned));
    REFUSED(cairn_buffer_allow_packing(pinned), "device memory");
    REFUSED(cairn_buffer_allow_packing(NULL), "device memory");
    cairn_buffer_free(pinned);
}

MAIN(CASE(a_matrix_is_transposed_in_place_with_or_without_scratch),
     CASE(a_packed_weight_gives_the_same_bits_and_comes_back_whole),
     CASE(few_rows_stream_a_weight_in_either_form_with_the_same_bits),
     CASE(an_optimised_model_packs_its_large_weights_for_few_rows),
     CASE(every_other_use_sees_the_plain_weight),
     PLACED(a_weight_stays_plain_while_the_host_has_it_or_the_pager_is_on),
     CASE(a_weight_that_is_wanted_in_both_forms_rarely_changes),
     CASE(threads_may_multiply_by_a_weight_and_read_it_at_once),
     CASE(only_device_memory_may_be_packed))
