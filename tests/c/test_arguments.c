/* Bad arguments give a status and a message, and change nothing. */
#include "support.h"

TEST(a_view_must_lie_in_its_buffer) {
    const cairn_tensor good = normal(CAIRN_FLOAT32, SHAPE(4, 5));
    const double *before = values_of(&good);
    const struct {
        cairn_tensor view;
        const char *text;
    } rows[] = {
        {{good.buffer, 1000, CAIRN_FLOAT32, 1, {1}, {1}}, "outside its buffer"},
        {{good.buffer, 0, CAIRN_FLOAT32, 1, {2}, {-1}}, "outside its buffer"},
        {{good.buffer, INT64_MAX, CAIRN_FLOAT32, 0, {0}, {0}}, "offset"},
        {{good.buffer, 0, CAIRN_FLOAT32, 1, {3}, {INT64_MIN}}, "stride"},
        {{good.buffer, 0, CAIRN_FLOAT32, 2, {INT64_MAX, 4}, {0, 0}}, "too many elements"},
        {{good.buffer, 0, CAIRN_FLOAT32, 1, {-1}, {1}}, "negative size"},
        {{good.buffer, 0, CAIRN_FLOAT32, 13, {1}, {1}}, "rank should be 0 to 12"},
        {{good.buffer, 0, (cairn_dtype)10, 1, {1}, {1}}, "not a dtype"},
        {{good.buffer, 0, CAIRN_FLOAT32, 1, {2}, {0}}, "share memory"},
        {{NULL, 0, CAIRN_FLOAT32, 1, {1}, {1}}, "no buffer"},
    };
    for (int i = 0; i < CAIRN_LENGTH(rows); i++)
        REFUSED(cairn_fill(stream, &rows[i].view, cairn_real_value(1)), rows[i].text);
    REFUSED(cairn_fill(stream, NULL, cairn_real_value(1)), "NULL");
    REFUSED(cairn_fill(NULL, &good, cairn_real_value(1)), "stream is NULL");
    CLOSE(&good, before, 0);
}

TEST(operands_must_fit_each_other) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(4, 5));
    cairn_tensor y = normal(CAIRN_FLOAT32, SHAPE(4, 4));
    cairn_tensor wide = normal(CAIRN_FLOAT64, SHAPE(4, 4));
    cairn_tensor whole = empty(CAIRN_INT64, SHAPE(4, 5));
    const cairn_value pair[] = {cairn_tensor_value(&x), cairn_tensor_value(&y)};
    float few[3];
    REFUSED(cairn_map(stream, CAIRN_ADD, &x, pair, 2), "[4, 4] does not broadcast to [4, 5]");
    REFUSED(cairn_map(stream, CAIRN_ADD, &x, pair, 1), "takes 2 inputs");
    REFUSED(cairn_map(stream, (cairn_function)999, &x, pair, 1), "999");
    REFUSED(cairn_map(stream, CAIRN_EXP, &whole, pair, 1), "cannot be stored as int64");
    FAILS(cairn_map(stream, CAIRN_BITWISE_NOT, &x, pair, 1), CAIRN_UNSUPPORTED, "float32");
    REFUSED(cairn_matmul(stream, &y, &x, &y, NULL, 1, 0), "cannot be multiplied");
    REFUSED(cairn_matmul(stream, &y, &y, &wide, NULL, 1, 0), "should be float32, not float64");
    FAILS(cairn_matmul(stream, &wide, &wide, &wide, NULL, 1, 0), CAIRN_UNSUPPORTED, "float64");
    REFUSED(cairn_reduce(stream, CAIRN_SUM, &y, &x), "does not reduce");
    REFUSED(cairn_softmax(stream, CAIRN_SOFTMAX, &x, &x, 2), "no axis 2");
    REFUSED(cairn_gather(stream, &x, &y, 1, &x, 0), "should be int64");
    REFUSED(cairn_gather(stream, &x, &y, 0, &whole, 0), "reaches outside");
    REFUSED(cairn_sort(stream, &x, NULL, &y, 1, false), "should have shape");
    REFUSED(cairn_concat(stream, &x, &y, 1, 1), "do not add up");
    REFUSED(cairn_tensor_slice(&x, 1, 3, 3, &x), "do not fit");
    REFUSED(cairn_tensor_read(stream, &x, few, sizeof few), "has 80 bytes");
    REFUSED(cairn_attention_forward(
                stream, NULL, &(cairn_attention){.query = &x, .key = &x, .value = &x, .out = &y}),
            "four axes");
    REFUSED(cairn_norm_forward(stream, &x, &(cairn_norm){.input = &x, .axes = 1, .rstd = &y}),
            "should have shape [4, 1]");
}

TEST(an_op_of_several_launches_refuses_before_the_first) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(2, 2));
    cairn_tensor out = normal(CAIRN_FLOAT32, SHAPE(2));
    cairn_tensor wide = normal(CAIRN_FLOAT64, SHAPE(2, 2));
    cairn_tensor wide_out = normal(CAIRN_FLOAT64, SHAPE(2, 2));
    cairn_tensor rstd = normal(CAIRN_FLOAT32, SHAPE(2, 1));
    cairn_tensor ends = holding((double[]){2}, CAIRN_INT64, SHAPE(1));
    const double *before[] = {values_of(&out), values_of(&wide_out)};
    cairn_tensor repeating = x;
    repeating.strides[0] = 0;
    const cairn_norm norm = {.input = &x, .weight = &out, .axes = 1, .rstd = &rstd};
    REFUSED(cairn_norm_backward(stream, &repeating, &out, NULL, &x, &norm), "share memory");
    REFUSED(cairn_norm_backward(stream, &x, &out, NULL, &x, &norm), "may overlap");
    FAILS(cairn_grouped_matmul(stream, &wide_out, &wide, &wide, NULL, &ends), CAIRN_UNSUPPORTED,
          "float64");
    ends.shape[0] = INT64_C(1) << 40;
    ends.strides[0] = 0;
    REFUSED(cairn_grouped_matmul_by_depth(stream, &x, &x, &x, &ends), "65536 groups at most");
    CLOSE(&out, before[0], 0);
    CLOSE(&wide_out, before[1], 0);
}

TEST(an_empty_tensor_with_countless_rows_costs_nothing) {
    const cairn_tensor x = {NULL, 0, CAIRN_FLOAT32, 2, {INT64_C(1) << 48, 0}, {0, 1}};
    OK(cairn_softmax(stream, CAIRN_LOG_SOFTMAX, &x, &x, 1));
    OK(cairn_synchronize());
}

TEST(a_refused_draw_leaves_the_generator_alone) {
    cairn_tensor x = empty(CAIRN_FLOAT32, SHAPE(2, 3));
    cairn_tensor bytes = empty(CAIRN_UINT8, SHAPE(300));
    cairn_generator_state now = {1, 6, 0};
    REFUSED(cairn_uniform(stream, generator, &x, 1, 0), "not a range");
    REFUSED(cairn_normal(stream, generator, &x, 0, NAN), "deviation");
    REFUSED(cairn_dropout(stream, generator, &x, NULL, &x, 1.5), "from 0 to 1");
    REFUSED(cairn_integers(stream, generator, &bytes, 0, 256), "uint8");
    REFUSED(cairn_permutation(stream, generator, &bytes), "cannot count");
    REFUSED(cairn_normal(stream, NULL, &x, 0, 1), "generator is NULL");
    REFUSED(cairn_generator_set(NULL, generator, now), "offset must be a multiple of 4");
    OK(cairn_generator_get(NULL, generator, &now));
    assert_true(now.seed == 7 && now.offset == 0);
}

TEST(handles_and_switches_are_checked) {
    cairn_stream *gone = NULL;
    OK(cairn_stream_create(&gone));
    OK(cairn_stream_destroy(gone));
    REFUSED(cairn_stream_synchronize(gone), "destroyed");
    REFUSED(cairn_stream_destroy(stream), "default stream");
    REFUSED(cairn_event_record(NULL, stream), "NULL");
    REFUSED(cairn_set_queue_mode(3), "TASK_QUEUE_ENABLE should be 0, 1 or 2");
    REFUSED(cairn_set_deterministic_level(-1), "0, 1, 2 or 3");
}

MAIN(CASE(a_view_must_lie_in_its_buffer), CASE(operands_must_fit_each_other),
     CASE(an_op_of_several_launches_refuses_before_the_first),
     CASE(an_empty_tensor_with_countless_rows_costs_nothing),
     CASE(a_refused_draw_leaves_the_generator_alone), CASE(handles_and_switches_are_checked))
