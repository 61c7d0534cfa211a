#include "samples.h"

#include "sample_parts.h"

enum { ROWS = SAMPLE_ROWS, WIDTH = SAMPLE_WIDTH, WEIGHTS = 16 * 16 * 9, GROUPS = 2 };

static cairn_status row_ops(samples *self) {
    cairn_stream *on = self->stream;
    const cairn_tensor gain = AS(self->weights, WIDTH);
    cairn_tensor normed, mean, rstd, narrow, places, total;
    MAKE(&normed, CAIRN_FLOAT32, ROWS, WIDTH);
    MAKE(&mean, CAIRN_FLOAT32, ROWS, 1);
    MAKE(&rstd, CAIRN_FLOAT32, ROWS, 1);
    MAKE(&narrow, CAIRN_BFLOAT16, ROWS, WIDTH);
    MAKE(&places, CAIRN_INT64, 1, WIDTH);
    MAKE(&total, CAIRN_FLOAT32, 1, 1);
    CAIRN_TRY(cairn_norm_forward(on, &normed,
                                 &(cairn_norm){&self->x, &gain, &gain, 1, 1e-5, &mean, &rstd}));
    CAIRN_TRY(cairn_map(on, CAIRN_GELU, &narrow, (cairn_value[]){cairn_tensor_value(&normed)}, 1));
    CAIRN_TRY(cairn_triangle(on, &narrow, &narrow, true, 1));
    CAIRN_TRY(cairn_softmax(on, CAIRN_SOFTMAX, &narrow, &narrow, 1));
    CAIRN_TRY(cairn_reduce(on, CAIRN_ARGMAX, &places, &normed));
    const cairn_value quotient[] = {cairn_tensor_value(&places), cairn_integer_value(3)};
    CAIRN_TRY(cairn_map(on, CAIRN_DIV_FLOOR, &places, quotient, 2));
    const cairn_tensor all = AS(self->weights, WEIGHTS / 4, 4);
    CAIRN_TRY(cairn_variance(on, &total, &all, 1, true));
    CAIRN_TRY(keep(self, &total));
    CAIRN_TRY(keep(self, &places));
    return keep(self, &narrow);
}

static cairn_status products(samples *self) {
    cairn_stream *on = self->stream;
    const cairn_tensor bias = AS(self->weights, WIDTH);
    const cairn_tensor halves = AS(self->halves, 2, 16, 16);
    const cairn_tensor codes = AS(self->codes, 16, 16);
    cairn_tensor experts[GROUPS] = {AS(self->weights, WIDTH, WIDTH),
                                    AS(self->weights, WIDTH, WIDTH)};
    cairn_tensor out, narrow, exact, stack, turned;
    MAKE(&out, CAIRN_FLOAT32, ROWS, WIDTH);
    MAKE(&narrow, CAIRN_BFLOAT16, 2, 16, 16);
    MAKE(&exact, CAIRN_INT32, 16, 16);
    MAKE(&stack, CAIRN_FLOAT32, GROUPS, WIDTH, WIDTH);
    CAIRN_TRY(cairn_tensor_transpose(experts, 0, 1, &turned));
    CAIRN_TRY(cairn_matmul(on, &out, &self->x, &turned, &bias, 0.5, 2));
    CAIRN_TRY(cairn_map(on, CAIRN_RELU, &out, (cairn_value[]){cairn_tensor_value(&out)}, 1));
    CAIRN_TRY(keep(self, &out));
    CAIRN_TRY(cairn_matmul(on, &narrow, &halves, &halves, NULL, 1, 0));
    CAIRN_TRY(keep(self, &narrow));
    CAIRN_TRY(cairn_matmul(on, &exact, &codes, &codes, NULL, 1, 0));
    CAIRN_TRY(keep(self, &exact));
    experts[1].offset = (int64_t)WIDTH * WIDTH;
    CAIRN_TRY(cairn_grouped_matmul(on, &out, &self->x, experts, (cairn_tensor[]){bias, bias},
                                   &self->ends));
    CAIRN_TRY(keep(self, &out));
    CAIRN_TRY(cairn_tensor_transpose(&self->x, 0, 1, &turned));
    CAIRN_TRY(cairn_grouped_matmul_by_depth(on, &stack, &turned, &out, &self->ends));
    return keep(self, &stack);
}

static cairn_status convolve(samples *self, cairn_tensor input, cairn_tensor weight,
                             cairn_convolution how, int64_t channels, int64_t side) {
    const cairn_tensor bias = AS(weight, channels);
    cairn_tensor out;
    MAKE(&out, input.dtype, 1, channels, side, side);
    CAIRN_TRY(cairn_convolution_forward(self->stream, &out, &input, &weight, &bias, &how));
    return keep(self, &out);
}

/* By each method, and transposed. */
static cairn_status convolutions(samples *self) {
    const cairn_tensor image = AS(self->x, 1, 4, 8, 8);
    const cairn_tensor weights = self->weights;
    const cairn_convolution same = {{1, 1}, {1, 1}, {1, 1}, 1, .allows_winograd = true};
    const cairn_convolution halving = {{2, 2}, {2, 2}, {2, 2}, .groups = 2};
    const cairn_convolution depthwise = {{1, 1}, {1, 1}, {1, 1}, .groups = 4};
    const cairn_convolution doubling = {{2, 2}, {0, 0}, {1, 1}, 1, .transposed = true};
    CAIRN_TRY(convolve(self, image, AS(weights, 6, 2, 3, 3), halving, 6, 4));
    CAIRN_TRY(convolve(self, image, AS(weights, 4, 1, 3, 3), depthwise, 4, 8));
    CAIRN_TRY(convolve(self, AS(self->x, 1, 4, 3, 3), AS(weights, 4, 2, 2, 2), doubling, 2, 6));
    CAIRN_TRY(
        convolve(self, AS(self->halves, 1, 4, 10, 10), AS(self->halves, 3, 4, 3, 3), same, 3, 10));
    return convolve(self, AS(weights, 1, 16, 8, 8), AS(weights, 16, 16, 3, 3), same, 16, 8);
}

static cairn_status resampling(samples *self) {
    const cairn_tensor image = AS(self->x, 1, 4, 8, 8);
    cairn_tensor out, indices;
    MAKE(&indices, CAIRN_INT64, 1, 4, 4, 4);
    const cairn_pooling poolings[] = {
        {CAIRN_MAX_POOLING, false, {3, 3}, {2, 2}, {1, 1}, {1, 1}, .indices = &indices},
        {CAIRN_AVERAGE_POOLING, false, {3, 3}, {2, 2}, {1, 1}, {1, 1}, .counts_padding = true},
        {CAIRN_AVERAGE_POOLING, .is_adaptive = true}};
    for (int i = 0; i < CAIRN_LENGTH(poolings); i++) {
        MAKE(&out, CAIRN_FLOAT32, 1, 4, 4, 4);
        CAIRN_TRY(cairn_pooling_forward(self->stream, &out, &image, &poolings[i]));
        CAIRN_TRY(keep(self, &out));
    }
    for (cairn_interpolation_mode mode = CAIRN_NEAREST_EXACT; mode <= CAIRN_CUBIC; mode++) {
        MAKE(&out, CAIRN_FLOAT32, 1, 4, 5, 11);
        CAIRN_TRY(
            cairn_interpolate(self->stream, &out, &image,
                              &(cairn_interpolation){mode, .align_corners = mode == CAIRN_CUBIC}));
        CAIRN_TRY(keep(self, &out));
    }
    return keep(self, &indices);
}

static cairn_status quantized(samples *self) {
    const cairn_tensor bias = AS(self->weights, WIDTH);
    cairn_quantized stack = self->packed[2];
    cairn_tensor out;
    for (int i = 0; i < 2; i++) {
        MAKE(&out, CAIRN_FLOAT32, ROWS, WIDTH);
        CAIRN_TRY(
            cairn_quantized_matmul(self->stream, &out, &self->x, &self->packed[i], &bias, NULL));
        CAIRN_TRY(keep(self, &out));
    }
    CAIRN_TRY(cairn_dequantize(self->stream, &out, &stack, &self->picks));
    CAIRN_TRY(keep(self, &out));
    stack.rows = WIDTH / GROUPS;
    stack.packed = AS(stack.packed, GROUPS, 1, stack.packed.shape[1]);
    MAKE(&out, CAIRN_FLOAT16, ROWS, stack.rows);
    CAIRN_TRY(cairn_quantized_matmul(self->stream, &out, &self->x, &stack, NULL, &self->ends));
    return keep(self, &out);
}

/* A prompt, and then one step. */
static cairn_status attention(samples *self) {
    const cairn_tensor keys = AS(self->weights, 1, 1, 40, 8);
    const cairn_tensor mask = AS(self->weights, 40);
    for (int64_t queries = 16; queries > 0; queries /= 16) {
        const cairn_tensor query = AS(self->x, 1, 2, queries, 8);
        cairn_tensor out, sums;
        MAKE(&out, CAIRN_FLOAT32, 1, 2, queries, 8);
        MAKE(&sums, CAIRN_FLOAT32, 1, 2, queries);
        const cairn_attention described = {&query, &keys,       &keys, &mask, 0.35,
                                           0,      queries > 1, 24,    &out,  .logsumexp = &sums};
        CAIRN_TRY(cairn_attention_forward(self->stream, NULL, &described));
        CAIRN_TRY(keep(self, &out));
        CAIRN_TRY(keep(self, &sums));
    }
    return CAIRN_OK;
}

static cairn_status indexed(samples *self) {
    cairn_stream *on = self->stream;
    const cairn_tensor table = AS(self->weights, WIDTH, WIDTH);
    cairn_tensor rows, best, order, picked;
    MAKE(&rows, CAIRN_FLOAT32, ROWS, WIDTH);
    MAKE(&best, CAIRN_FLOAT32, ROWS, 5);
    MAKE(&order, CAIRN_INT64, ROWS, 5);
    MAKE(&picked, CAIRN_FLOAT32, ROWS, 5);
    CAIRN_TRY(cairn_take(on, &rows, &table, 0, &self->picks, 1, CAIRN_INDEX_WRAP));
    CAIRN_TRY(cairn_sort(on, &best, &order, &self->x, 1, true));
    CAIRN_TRY(cairn_gather(on, &picked, &rows, 1, &order, 0));
    CAIRN_TRY(cairn_scatter(on, &rows, &best, 1, &order, CAIRN_INDEX_ACCUMULATE));
    const cairn_tensor values = AS(self->x, ROWS);
    CAIRN_TRY(cairn_put(on, &rows, &values, 1, &self->picks, 1, 0));
    CAIRN_TRY(cairn_scan(on, CAIRN_SUM, &rows, &rows, 1));
    CAIRN_TRY(keep(self, &picked));
    return keep(self, &rows);
}

static cairn_status draws(samples *self) {
    cairn_stream *on = self->stream;
    const cairn_tensor heads = AS(self->x, 1, 2, 16, 8);
    cairn_tensor odds, choices, out;
    MAKE(&odds, CAIRN_FLOAT32, ROWS, WIDTH);
    MAKE(&choices, CAIRN_INT64, ROWS, 3);
    MAKE(&out, CAIRN_FLOAT32, 1, 2, 16, 8);
    CAIRN_TRY(cairn_dropout(on, self->generator, &odds, NULL, &self->x, 0.25));
    CAIRN_TRY(cairn_softmax(on, CAIRN_SOFTMAX, &odds, &odds, 1));
    CAIRN_TRY(cairn_multinomial(on, self->generator, &choices, &odds, true));
    CAIRN_TRY(cairn_attention_forward(
        on, self->generator,
        &(cairn_attention){&heads, &heads, &heads, NULL, 1, 0.5, .out = &out}));
    CAIRN_TRY(keep(self, &choices));
    return keep(self, &out);
}

static cairn_status counts(samples *self) {
    CAIRN_TRY(keep(self, &self->state));
    return cairn_copy(self->stream, &self->state, &self->y);
}

static const struct {
    const char *name;
    cairn_status (*run)(samples *self);
} table[SAMPLE_COUNT] = {
    {"row_ops", row_ops},       {"products", products},   {"convolutions", convolutions},
    {"resampling", resampling}, {"quantized", quantized}, {"attention", attention},
    {"indexed", indexed},       {"draws", draws},         {"counts", counts}};

const char *sample_name(sample which) {
    return table[which].name;
}

static cairn_status make_packed(samples *self) {
    static const cairn_weight_format formats[] = {{4, 32, 0, CAIRN_FLOAT16, true, false},
                                                  {8, 32, 0, CAIRN_FLOAT32, false, true},
                                                  {6, 64, 32, CAIRN_BFLOAT16, false, false}};
    const cairn_tensor values = AS(self->weights, WIDTH, WIDTH);
    for (int i = 0; i < CAIRN_LENGTH(formats); i++) {
        cairn_quantized *own = &self->packed[i];
        int64_t shape[2];
        *own = (cairn_quantized){.format = formats[i], WIDTH, WIDTH};
        CAIRN_TRY(cairn_packed_shape(&own->format, WIDTH, WIDTH, shape));
        MAKE(&own->packed, CAIRN_UINT8, shape[0], shape[1]);
        CAIRN_TRY(cairn_quantize(self->stream, own, &values));
    }
    return CAIRN_OK;
}

cairn_status begin_samples(samples *self, cairn_stream *stream) {
    static const int32_t ends[GROUPS] = {3, ROWS - 1};
    static const int64_t picks[ROWS] = {5, 0, 31, 17, 2, 16, 9, 30};
    *self = (samples){.stream = stream};
    CAIRN_TRY(cairn_generator_create(3, &self->generator));
    MAKE(&self->weights, CAIRN_FLOAT32, WEIGHTS);
    MAKE(&self->halves, CAIRN_BFLOAT16, 512);
    MAKE(&self->codes, CAIRN_INT8, 256);
    MAKE(&self->ends, CAIRN_INT32, GROUPS);
    MAKE(&self->picks, CAIRN_INT64, ROWS);
    MAKE(&self->state, CAIRN_FLOAT32, ROWS, WIDTH);
    CAIRN_TRY(cairn_uniform(stream, self->generator, &self->weights, -1, 1));
    CAIRN_TRY(cairn_uniform(stream, self->generator, &self->halves, -1, 1));
    CAIRN_TRY(cairn_integers(stream, self->generator, &self->codes, -3, 3));
    CAIRN_TRY(cairn_tensor_write(stream, &self->ends, ends, sizeof ends));
    CAIRN_TRY(cairn_tensor_write(stream, &self->picks, picks, sizeof picks));
    CAIRN_TRY(cairn_fill(stream, &self->state, cairn_integer_value(0)));
    CAIRN_TRY(cairn_buffer_allow_packing(self->weights.buffer));
    CAIRN_TRY(cairn_buffer_allow_packing(self->halves.buffer));
    return make_packed(self);
}

void end_samples(samples *self) {
    free_down_to(self, 0);
    cairn_generator_destroy(self->generator);
    self->generator = NULL;
}

cairn_status run_sample(samples *self, sample which, const cairn_tensor *y, const cairn_tensor *x) {
    const int before = self->made_count;
    self->x = *x;
    self->y = *y;
    cairn_status status = cairn_copy(self->stream, y, x);
    if (status == CAIRN_OK)
        status = table[which].run(self);
    free_down_to(self, before);
    return status;
}

static cairn_status trace_and_save(samples *self, const char *path, sample first, int count,
                                   cairn_traced_entry *entries) {
    cairn_named_tensor x = {.name = "x"};
    cairn_named_tensor y = {.name = "y"};
    MAKE(&x.tensor, CAIRN_FLOAT32, ROWS, WIDTH);
    MAKE(&y.tensor, CAIRN_FLOAT32, ROWS, WIDTH);
    cairn_buffer *const parameters[] = {x.tensor.buffer, y.tensor.buffer};
    for (int i = 0; i < count; i++) {
        entries[i].entry = (cairn_entry){sample_name(first + i), 1, 1, &x, &y};
        CAIRN_TRY(cairn_graph_create(&entries[i].graph));
        CAIRN_TRY(cairn_graph_begin_trace(entries[i].graph, self->stream));
        CAIRN_TRY(run_sample(self, first + i, &y.tensor, &x.tensor));
        CAIRN_TRY(cairn_graph_end_trace(entries[i].graph, parameters, 2));
    }
    const cairn_named_tensor names[] = {{"weights", self->weights}, {"state", self->state}};
    return cairn_model_save(self->stream, path, entries, count, names, CAIRN_LENGTH(names));
}

cairn_status save_samples(samples *self, const char *path, sample first, int count) {
    const int before = self->made_count;
    cairn_traced_entry entries[SAMPLE_COUNT] = {0};
    const cairn_status status = trace_and_save(self, path, first, count, entries);
    for (int i = 0; i < count; i++)
        cairn_graph_destroy(entries[i].graph);
    free_down_to(self, before);
    return status;
}
