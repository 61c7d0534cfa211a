#include <stdlib.h>

#include "base/pages.h"
#include "cairn/private_memory.h"
#include "stream/queue.h"
#include "support.h"

#define MIB ((size_t)1 << 20)

static int64_t current(cairn_gauge_kind kind) {
    return cairn_memory_gauge(CAIRN_ALL_DEVICES, kind).current;
}

static cairn_buffer *allocate(cairn_stream *on, size_t size) {
    cairn_buffer *buffer = NULL;
    OK(cairn_buffer_allocate(on, size, &buffer));
    return buffer;
}

TEST(blocks_never_overlap_and_all_go_back) {
    enum { SLOTS = 200 };
    cairn_buffer *live[SLOTS] = {NULL};
    uint64_t random = 1;
    for (int round = 0; round < 5000; round++) {
        random = random * 6364136223846793005U + 1442695040888963407U;
        uint64_t slot = (random >> 33) % SLOTS;
        size_t size = 1 + (random >> 20) % ((size_t)1 << (random >> 59) % 24);
        cairn_buffer_free(live[slot]);
        live[slot] = allocate(stream, size);
        const char *start = cairn_buffer_address(live[slot]);
        assert_int_equal((uintptr_t)start % 512, 0);
        for (uint64_t other = 0; other < SLOTS; other++) {
            const char *rival = cairn_buffer_address(live[other]);
            assert_true(other == slot || !rival || start + size <= rival ||
                        rival + cairn_buffer_size(live[other]) <= start);
        }
    }
    for (int slot = 0; slot < SLOTS; slot++)
        cairn_buffer_free(live[slot]);
    assert_true(current(CAIRN_RESERVED_BYTES) > 0);
    OK(cairn_memory_empty_cache());
    assert_int_equal(current(CAIRN_RESERVED_BYTES), 0);
    assert_int_equal(current(CAIRN_SEGMENTS), 0);
}

TEST(segments_start_on_huge_pages) {
    OK(cairn_memory_empty_cache());
    cairn_buffer *buffer = allocate(stream, 30 * MIB + 1);
    assert_int_equal((uintptr_t)cairn_buffer_address(buffer) % CAIRN_HUGE_PAGE, 0);
    assert_int_equal(current(CAIRN_ALLOCATED_BYTES), 30 * MIB + 512);
    assert_int_equal(current(CAIRN_RESERVED_BYTES), 32 * MIB);
    cairn_buffer_free(buffer);
}

/* Each op writes a new tensor from the last, which is then freed. */
static void run_chain(int length) {
    cairn_tensor last;
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(32, 32), &last));
    OK(cairn_fill(stream, &last, cairn_real_value(1.0 / 32)));
    for (int i = 1; i < length; i++) {
        cairn_tensor next;
        OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(32, 32), &next));
        OK(cairn_matmul(stream, &next, &last, &last, NULL, 1, 0));
        cairn_buffer_free(last.buffer);
        last = next;
    }
    cairn_buffer_free(last.buffer);
}

TEST(a_full_ring_peaks_where_mode_zero_does) {
    int64_t peaks[3][2];
    for (int mode = 0; mode <= 2; mode++) {
        gate held;
        OK(cairn_set_queue_mode(mode));
        OK(cairn_memory_empty_cache());
        cairn_memory_reset_peaks(CAIRN_ALL_DEVICES);
        if (mode > 0)
            gate_close(&held, stream);
        run_chain(CAIRN_RING_CAPACITY - 1);
        if (mode > 0)
            gate_open(&held);
        OK(cairn_synchronize());
        peaks[mode][0] = cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_ALLOCATED_BYTES).peak;
        peaks[mode][1] = cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_RESERVED_BYTES).peak;
        assert_memory_equal(peaks[mode], peaks[0], sizeof peaks[0]);
    }
    assert_int_equal(peaks[0][0], 2 * sizeof(float[32][32]));
}

TEST(a_recorded_block_waits_for_the_other_stream) {
    cairn_stream *side = NULL;
    gate held;
    OK(cairn_stream_create(&side));
    cairn_buffer *shared = allocate(stream, 4096);
    void *address = cairn_buffer_address(shared);
    gate_close(&held, side);
    OK(cairn_buffer_record_stream(shared, side));
    cairn_buffer_free(shared);
    cairn_buffer *early = allocate(stream, 4096);
    int64_t waiting = current(CAIRN_ACTIVE_BYTES) - current(CAIRN_ALLOCATED_BYTES);
    gate_open(&held);
    OK(cairn_stream_destroy(side));
    cairn_buffer *late = allocate(stream, 4096);
    assert_int_equal(waiting, 4096);
    assert_ptr_not_equal(cairn_buffer_address(early), address);
    assert_ptr_equal(cairn_buffer_address(late), address);
    cairn_buffer_free(early);
    cairn_buffer_free(late);
}

TEST(pinned_memory_outlasts_its_queued_copy) {
    cairn_tensor out = empty(CAIRN_INT32, SHAPE(1));
    cairn_tensor pinned = cairn_view_dense(CAIRN_INT32, SHAPE(1));
    gate held;
    gate_close(&held, stream);
    for (int value = 1; value <= 2; value++) {
        OK(cairn_buffer_allocate_pinned(4, &pinned.buffer));
        *(int *)cairn_buffer_address(pinned.buffer) = value;
        assert_true(cairn_is_pinned(cairn_buffer_address(pinned.buffer)));
        if (value == 1)
            OK(cairn_copy(stream, &out, &pinned));
        cairn_buffer_free(pinned.buffer);
    }
    gate_open(&held);
    CLOSE(&out, (const double[]){1}, 0);
    assert_false(cairn_is_pinned(cairn_buffer_address(out.buffer)));
}

TEST(the_limit_empties_the_cache_before_it_refuses) {
    cairn_buffer *buffer = NULL;
    OK(cairn_memory_empty_cache());
    cairn_memory_set_limit(CAIRN_ALL_DEVICES, 64 * MIB);
    cairn_buffer_free(allocate(stream, 40 * MIB));
    cairn_buffer *large = allocate(stream, 50 * MIB);
    FAILS(cairn_buffer_allocate(stream, 20 * MIB, &buffer), CAIRN_OUT_OF_MEMORY, "20.00 MiB");
    FAILS(cairn_buffer_allocate(stream, SIZE_MAX, &buffer), CAIRN_OUT_OF_MEMORY, "out of memory");
    cairn_buffer_free(large);
    cairn_buffer_free(allocate(stream, 20 * MIB));
    assert_true(current(CAIRN_RESERVED_BYTES) <= (int64_t)(64 * MIB));
    cairn_memory_set_limit(CAIRN_ALL_DEVICES, cairn_memory_total());
}

TEST(missing_workspace_fails_the_call_or_in_mode_two_the_op) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(64, 64));
    cairn_tensor y = empty(CAIRN_FLOAT32, SHAPE(64, 64));
    OK(cairn_memory_empty_cache());
    cairn_memory_set_limit(CAIRN_ALL_DEVICES, (size_t)current(CAIRN_RESERVED_BYTES));
    FAILS(cairn_matmul(stream, &y, &x, &x, NULL, 1, 0), CAIRN_OUT_OF_MEMORY, "workspace of matmul");
    OK(cairn_set_queue_mode(2));
    OK(cairn_matmul(stream, &y, &x, &x, NULL, 1, 0));
    FAILS(cairn_synchronize(), CAIRN_OUT_OF_MEMORY, "workspace of matmul");
    cairn_memory_set_limit(CAIRN_ALL_DEVICES, cairn_memory_total());
    FAILS(cairn_host_begin(stream, &(cairn_operand){y, CAIRN_READ}, 1), CAIRN_INVALID_DATA,
          "memory");
    OK(cairn_matmul(stream, &y, &x, &x, NULL, 1, 0));
    OK(cairn_host_begin(stream, &(cairn_operand){y, CAIRN_READ}, 1));
}

TEST(growing_shapes_do_not_fill_the_cache) {
    OK(cairn_memory_empty_cache());
    cairn_memory_reset_peaks(CAIRN_ALL_DEVICES);
    for (size_t size = 20; size <= 200; size += 2)
        cairn_buffer_free(allocate(stream, size * MIB));
    assert_true(cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_RESERVED_BYTES).peak <
                (int64_t)(1024 * MIB));
}

TEST(a_users_pool_keeps_its_blocks_apart_and_may_end_before_them) {
    OK(cairn_memory_empty_cache());
    const int64_t reserved = current(CAIRN_RESERVED_BYTES);
    cairn_user_pool *pool = NULL;
    OK(cairn_user_pool_create(77, &pool));
    OK(cairn_user_pool_select(0, pool));
    cairn_buffer *inside = allocate(stream, 100);
    OK(cairn_user_pool_select(0, NULL));
    cairn_buffer *outside = allocate(stream, 100);
    cairn_user_pool_destroy(pool);
    cairn_block_info *blocks = NULL;
    int count = 0;
    int64_t total = 0;
    int found = 0;
    OK(cairn_memory_list_blocks(&blocks, &count));
    for (int i = 0; i < count; i++) {
        total += (int64_t)blocks[i].size;
        if (blocks[i].pool == 77 && blocks[i].state == CAIRN_BLOCK_ALLOCATED) {
            assert_ptr_equal(blocks[i].address, cairn_buffer_address(inside));
            found++;
        }
    }
    free(blocks);
    assert_int_equal(found, 1);
    assert_int_equal(total, current(CAIRN_RESERVED_BYTES));
    cairn_buffer_free(inside);
    cairn_buffer_free(outside);
    OK(cairn_memory_empty_cache());
    assert_int_equal(current(CAIRN_RESERVED_BYTES), reserved);
}

MAIN(CASE(blocks_never_overlap_and_all_go_back), CASE(segments_start_on_huge_pages),
     CASE(a_full_ring_peaks_where_mode_zero_does),
     CASE(a_recorded_block_waits_for_the_other_stream),
     CASE(pinned_memory_outlasts_its_queued_copy),
     CASE(the_limit_empties_the_cache_before_it_refuses),
     CASE(missing_workspace_fails_the_call_or_in_mode_two_the_op),
     CASE(growing_shapes_do_not_fill_the_cache),
     CASE(a_users_pool_keeps_its_blocks_apart_and_may_end_before_them))
