/* Ops that fail when they run, and what they leave behind. */
#include "ir/timeline.h"
#include "support.h"

static cairn_status take_out_of_range(const cairn_tensor *out, const cairn_tensor *table,
                                      const cairn_tensor *index) {
    return cairn_take(stream, out, table, 0, index, 1, 0);
}

static cairn_status read_all(const cairn_tensor *tensor) {
    return cairn_tensor_read(stream, tensor, zeros(cairn_view_count(tensor)),
                             (size_t)cairn_view_count(tensor) * sizeof(float));
}

/* Fails on `out`, which has shape [2], and takes the stream's error. */
static void spoil(const cairn_tensor *out) {
    cairn_tensor table = normal(CAIRN_FLOAT32, SHAPE(3));
    cairn_tensor index = holding((const double[]){0, 3}, CAIRN_INT64, SHAPE(2));
    OK(take_out_of_range(out, &table, &index));
    FAILS(cairn_stream_synchronize(stream), CAIRN_OUT_OF_RANGE, "ASCEND_LAUNCH_BLOCKING=1");
}

TEST(a_failure_spreads_to_what_is_computed_from_it_and_no_further) {
    for (int mode = 1; mode <= 2; mode++) {
        cairn_tensor table = holding((const double[]){1, 2, 3}, CAIRN_FLOAT32, SHAPE(3));
        cairn_tensor index = holding((const double[]){0, 7}, CAIRN_INT64, SHAPE(2));
        cairn_tensor failed = empty(CAIRN_FLOAT32, SHAPE(2));
        cairn_tensor derived = empty(CAIRN_FLOAT32, SHAPE(2));
        cairn_event *event = NULL;
        gate held;
        OK(cairn_set_queue_mode(mode));
        OK(cairn_event_create(true, &event));
        gate_close(&held, stream);
        OK(take_out_of_range(&failed, &table, &index));
        OK(cairn_copy(stream, &derived, &failed));
        OK(cairn_map(stream, CAIRN_NEG, &table, (cairn_value[]){cairn_tensor_value(&table)}, 1));
        OK(cairn_event_record(event, stream));
        gate_open(&held);
        FAILS(cairn_event_synchronize(event), CAIRN_OUT_OF_RANGE,
              "take: index 7 is out of bounds for dimension 0 with size 3");
        OK(cairn_event_synchronize(event));
        cairn_event_destroy(event);
        CLOSE(&table, ((const double[]){-1, -2, -3}), 0);
        FAILS(read_all(&failed), CAIRN_INVALID_DATA, "index 7");
        FAILS(read_all(&derived), CAIRN_INVALID_DATA, "index 7");
        OK(cairn_fill(stream, &derived, cairn_real_value(4)));
        CLOSE(&derived, ((const double[]){4, 4}), 0);
        FAILS(read_all(&failed), CAIRN_INVALID_DATA, "index 7");
    }
}

TEST(the_next_launch_reports_a_failure_and_does_not_run) {
    cairn_tensor x = holding((const double[]){6, 0}, CAIRN_INT32, SHAPE(2));
    cairn_tensor out = empty(CAIRN_INT32, SHAPE(2));
    const cairn_value inputs[] = {cairn_integer_value(1), cairn_tensor_value(&x)};
    OK(cairn_map(stream, CAIRN_REMAINDER, &out, inputs, 2));
    cairn_timelines_wait();
    FAILS(cairn_fill(stream, &x, cairn_integer_value(9)), CAIRN_BAD_VALUE, "ZeroDivisionError");
    CLOSE(&x, ((const double[]){6, 0}), 0);
    OK(cairn_set_queue_mode(0));
    FAILS(cairn_map(stream, CAIRN_REMAINDER, &out, inputs, 2), CAIRN_BAD_VALUE, "remainder");
    FAILS(read_all(&out), CAIRN_INVALID_DATA, "remainder");
}

TEST(only_the_bytes_that_failed_are_invalid) {
    cairn_tensor whole = normal(CAIRN_FLOAT32, SHAPE(6));
    cairn_tensor middle = sliced(whole, 0, 2, 2);
    cairn_tensor start = sliced(whole, 0, 0, 2);
    spoil(&middle);
    OK(read_all(&start));
    for (int i = 3; i >= 2; i--) {
        cairn_tensor one = sliced(whole, 0, i, 1);
        FAILS(read_all(&whole), CAIRN_INVALID_DATA, "take");
        OK(cairn_fill(stream, &one, cairn_real_value(1)));
    }
    OK(read_all(&whole));

    cairn_tensor beside = start;
    middle.strides[0] = beside.strides[0] = 3;
    spoil(&middle);
    OK(read_all(&beside));
    OK(cairn_map(stream, CAIRN_ABS, &middle, (cairn_value[]){cairn_tensor_value(&middle)}, 1));
    FAILS(read_all(&whole), CAIRN_INVALID_DATA, "take");
    OK(cairn_fill(stream, &middle, cairn_real_value(1)));
    OK(read_all(&whole));
}

TEST(a_recycled_block_is_not_invalid) {
    cairn_tensor first;
    cairn_tensor second;
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(2), &first));
    void *address = cairn_buffer_address(first.buffer);
    spoil(&first);
    cairn_buffer_free(first.buffer);
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(2), &second));
    assert_ptr_equal(cairn_buffer_address(second.buffer), address);
    OK(read_all(&second));
    cairn_buffer_free(second.buffer);
}

TEST(a_queued_copy_to_the_host_reports_invalid_data) {
    cairn_tensor failed = empty(CAIRN_FLOAT32, SHAPE(2));
    cairn_tensor pinned = cairn_view_dense(CAIRN_FLOAT32, SHAPE(2));
    spoil(&failed);
    OK(cairn_buffer_allocate_pinned(8, &pinned.buffer));
    OK(cairn_copy(stream, &pinned, &failed));
    FAILS(cairn_stream_synchronize(stream), CAIRN_INVALID_DATA, "take");
    cairn_buffer_free(pinned.buffer);
}

static const char *try_to_wait(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count;
    *(cairn_status *)context = cairn_stream_synchronize(stream);
    return "the printer is on fire";
}

TEST(a_host_call_may_fail_but_may_not_wait) {
    cairn_operand out = {empty(CAIRN_FLOAT32, SHAPE(2)), CAIRN_WRITE};
    cairn_status inside = CAIRN_OK;
    OK(cairn_host_call(stream, "print", &out, 1, try_to_wait, &inside));
    FAILS(cairn_synchronize(), CAIRN_HOST_CALL_FAILED, "print: the printer is on fire");
    assert_int_equal(inside, CAIRN_BAD_STATE);
    OK(cairn_host_begin(stream, &out, 1));
    out.access = CAIRN_READ;
    FAILS(cairn_host_begin(stream, &out, 1), CAIRN_INVALID_DATA, "on fire");
}

MAIN(CASE(a_failure_spreads_to_what_is_computed_from_it_and_no_further),
     CASE(the_next_launch_reports_a_failure_and_does_not_run),
     CASE(only_the_bytes_that_failed_are_invalid), CASE(a_recycled_block_is_not_invalid),
     CASE(a_queued_copy_to_the_host_reports_invalid_data),
     CASE(a_host_call_may_fail_but_may_not_wait))
