#include "every_opcode.h"

#include "cairn/private_attention.h"
#include "sample_parts.h"

enum { ROWS = SAMPLE_ROWS, WIDTH = SAMPLE_WIDTH };

static const char *double_first(const cairn_operand *operands, int count, void *context) {
    (void)count, (void)context;
    *(float *)cairn_view_data(&operands[0].tensor) *= 2;
    return NULL;
}

static const char *scale_row(const cairn_instance *instance) {
    float *rows = (float *)instance->ranges[0].data;
    rows[instance->index[0] * instance->operands[0].tensor.strides[0]] *= (float)*instance->scalars;
    return NULL;
}

cairn_status run_opaque_ops(cairn_stream *on, cairn_tensor x) {
    static const cairn_dispatch_routine routine = {"triple", scale_row, .nanoseconds = 1};
    CAIRN_TRY(cairn_host_call(on, "double", &(cairn_operand){x, CAIRN_READ_WRITE}, 1, double_first,
                              NULL));
    x.shape[1] = 1;
    return cairn_dispatch(on, &routine, (int32_t[]){(int32_t)x.shape[0], 1, 1},
                          &(cairn_operand){x, CAIRN_READ_WRITE}, 1, &(uint64_t){3}, 1);
}

cairn_status attend_to_pages(cairn_stream *on, const cairn_tensor *out, const cairn_tensor *heads,
                             const cairn_tensor *cache, const cairn_tensor *picks) {
    const int64_t rows = heads->shape[2];
    const cairn_tensor blocks = AS(*cache, cache->shape[0], 1, 1, cache->shape[1]);
    const cairn_tensor table = AS(*picks, 1, rows);
    const cairn_paged_attention attention = {.query = heads,
                                             .key.data = &blocks,
                                             .value.data = &blocks,
                                             .table = &table,
                                             .keys = {.ends = (int64_t[]){rows - 1}, .count = 1},
                                             .scale = 1,
                                             .before = rows,
                                             .after = rows,
                                             .out = out};
    return cairn_paged_attention_forward(on, &attention);
}

static cairn_status image_gradients(samples *self) {
    const cairn_tensor image = AS(self->x, 1, 4, 8, 8);
    const cairn_tensor weight = AS(self->weights, 4, 4, 3, 3);
    const cairn_convolution same = {{1, 1}, {1, 1}, {1, 1}, .groups = 1};
    cairn_tensor to_image, to_weight, to_small;
    MAKE(&to_image, CAIRN_FLOAT32, 1, 4, 8, 8);
    MAKE(&to_weight, CAIRN_FLOAT32, 4, 4, 3, 3);
    MAKE(&to_small, CAIRN_FLOAT32, 1, 4, 3, 5);
    CAIRN_TRY(cairn_convolution_backward(self->stream, &to_image, &to_weight, NULL, &image, &image,
                                         &weight, &same));
    CAIRN_TRY(cairn_interpolate_backward(self->stream, &to_small, &to_image,
                                         &(cairn_interpolation){.mode = CAIRN_LINEAR}));
    CAIRN_TRY(keep(self, &to_weight));
    return keep(self, &to_small);
}

static cairn_status attention_gradients(samples *self) {
    const cairn_tensor heads = AS(self->x, 1, 1, ROWS, WIDTH);
    const cairn_tensor cache = AS(self->weights, WIDTH, WIDTH);
    cairn_tensor out, sums, grads[3];
    MAKE(&out, CAIRN_FLOAT32, 1, 1, ROWS, WIDTH);
    MAKE(&sums, CAIRN_FLOAT32, 1, 1, ROWS);
    for (int i = 0; i < CAIRN_LENGTH(grads); i++)
        MAKE(&grads[i], CAIRN_FLOAT32, 1, 1, ROWS, WIDTH);
    const cairn_attention described = {&heads,       &heads,      &heads,
                                       .scale = 0.1, .out = &out, .logsumexp = &sums};
    CAIRN_TRY(cairn_attention_forward(self->stream, NULL, &described));
    CAIRN_TRY(
        cairn_attention_backward(self->stream, grads, grads + 1, grads + 2, &heads, &described));
    CAIRN_TRY(attend_to_pages(self->stream, &out, grads, &cache, &self->picks));
    CAIRN_TRY(keep(self, &grads[1]));
    CAIRN_TRY(keep(self, &grads[2]));
    return keep(self, &out);
}

static cairn_status quantized_gradients(samples *self) {
    const int64_t groups = self->ends.shape[0];
    const cairn_tensor values = AS(self->weights, WIDTH, WIDTH);
    const cairn_tensor grad = AS(self->x, ROWS, WIDTH / groups);
    cairn_quantized stack = self->packed[0];
    cairn_tensor out;
    MAKE(&stack.packed, CAIRN_UINT8, stack.packed.shape[0], stack.packed.shape[1]);
    MAKE(&out, CAIRN_FLOAT32, ROWS, WIDTH);
    CAIRN_TRY(cairn_quantize(self->stream, &stack, &values));
    stack.rows = WIDTH / groups;
    stack.packed = AS(stack.packed, groups, 1, stack.packed.shape[1]);
    CAIRN_TRY(cairn_quantized_matmul_backward(self->stream, &out, &grad, &stack, &self->ends));
    return keep(self, &out);
}

/* A draw searches its odds. Only the last of these is not 0. */
static cairn_status certain_draws(samples *self) {
    cairn_tensor odds, choices;
    MAKE(&odds, CAIRN_FLOAT32, 1, 2);
    MAKE(&choices, CAIRN_INT64, 1, WIDTH);
    CAIRN_TRY(cairn_arange(self->stream, &odds, cairn_integer_value(0), cairn_integer_value(1)));
    CAIRN_TRY(cairn_multinomial(self->stream, self->generator, &choices, &odds, true));
    return keep(self, &choices);
}

static cairn_status run_all(samples *self, const cairn_tensor *y, const cairn_tensor *x) {
    cairn_tensor part;
    MAKE(&part, CAIRN_FLOAT32, ROWS, WIDTH);
    CAIRN_TRY(cairn_copy(self->stream, y, x));
    for (sample which = 0; which < SAMPLE_DRAWS; which++) {
        CAIRN_TRY(run_sample(self, which, &part, x));
        self->y = *y;
        CAIRN_TRY(keep(self, &part));
    }
    CAIRN_TRY(image_gradients(self));
    CAIRN_TRY(attention_gradients(self));
    CAIRN_TRY(quantized_gradients(self));
    CAIRN_TRY(certain_draws(self));
    return run_opaque_ops(self->stream, *y);
}

cairn_status run_every_opcode(samples *self, const cairn_tensor *y, const cairn_tensor *x) {
    const int before = self->made_count;
    const cairn_status status = run_all(self, y, x);
    free_down_to(self, before);
    return status;
}
