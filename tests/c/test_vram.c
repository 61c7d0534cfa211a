/* The VRAM tiers, against whichever driver the process finds: the stand-in, or with `make test-gpu`
 * a real one. It reads device addresses through the driver itself. */
#include <dlfcn.h>

#include "memory/stores/store.h"
#include "support.h"

static void find_call(const char *name, void *call) {
    void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    assert_non_null(found);
    memcpy(call, &found, sizeof found);
}

static float read_on_gpu(uint64_t address) {
    int (*retain)(void **, int);
    int (*push)(void *);
    int (*copy)(void *, unsigned long long, size_t);
    int (*pop)(void **);
    find_call("cuDevicePrimaryCtxRetain", &retain);
    find_call("cuCtxPushCurrent_v2", &push);
    find_call("cuMemcpyDtoH_v2", &copy);
    find_call("cuCtxPopCurrent_v2", &pop);
    void *context = NULL;
    float value = 0;
    assert_int_equal(retain(&context, 0), 0);
    assert_int_equal(push(context), 0);
    assert_int_equal(copy(&value, address, sizeof value), 0);
    assert_int_equal(pop(&context), 0);
    return value;
}

TEST(a_buffer_moves_to_the_gpu_and_an_op_brings_it_back) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(1300001));
    const double *expected = values_of(&x);
    cairn_verdict verdict;
    OK(cairn_buffer_promote(x.buffer, CAIRN_VRAM_WARM, &verdict));
    OK(cairn_buffer_promote(x.buffer, CAIRN_VRAM_HOT, &verdict));
    assert_int_equal(verdict, CAIRN_VERDICT_PROMOTED);
    assert_int_equal(tier_of(&x), CAIRN_VRAM_HOT);
    assert_int_equal(bytes_in(CAIRN_VRAM_HOT), cairn_buffer_size(x.buffer));
    assert_int_equal(bytes_in(CAIRN_VRAM_WARM) + bytes_in(CAIRN_RAM_HOT), 0);
    CLOSE(&x, expected, 0);
    assert_int_equal(tier_of(&x), CAIRN_RAM_HOT);
}

TEST(a_pinned_buffer_has_a_device_address_that_follows_writes) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(700001));
    const double *expected = values_of(&x);
    uint64_t address = 0;
    uint64_t last = (uint64_t)(x.offset + 700000) * sizeof(float);
    OK(cairn_buffer_promote(x.buffer, CAIRN_VRAM_HOT, NULL));
    FAILS(cairn_buffer_tier_address(x.buffer, &address), CAIRN_BAD_STATE, "pinned");
    OK(cairn_buffer_pin(x.buffer, NULL));
    OK(cairn_buffer_tier_address(x.buffer, &address));
    assert_true(read_on_gpu(address + last) == expected[700000]);
    OK(cairn_fill(stream, &x, cairn_integer_value(5)));
    OK(cairn_buffer_tier_address(x.buffer, &address));
    assert_true(read_on_gpu(address + last) == 5);
    assert_int_equal(tier_of(&x), CAIRN_VRAM_HOT);
}

TEST(eviction_fills_the_gpu_and_then_the_next_tier) {
    CONFIGURE({"ram", "8M"}, {"spill_to", "VRAM_WARM,DISK"}, {"budgets", "VRAM_WARM=10M"});
    cairn_tensor tensors[8];
    const double *expected[8];
    for (int i = 0; i < 8; i++) {
        tensors[i] = normal(CAIRN_FLOAT32, SHAPE(800000));
        expected[i] = values_of(&tensors[i]);
    }
    assert_in_range(bytes_in(CAIRN_VRAM_WARM), 6 << 20, 10 << 20);
    assert_true(bytes_in(CAIRN_DISK) > 0);
    for (int i = 0; i < 8; i++)
        CLOSE(&tensors[i], expected[i], 0);
    cairn_verdict verdict;
    cairn_tensor large = normal(CAIRN_FLOAT32, SHAPE(3000000));
    FAILS(cairn_buffer_promote(large.buffer, CAIRN_VRAM_WARM, &verdict), CAIRN_REFUSED, "no room");
    assert_int_equal(verdict, CAIRN_VERDICT_NO_BUDGET);
}

TEST(eviction_passes_over_the_gpu_for_a_tensor_that_would_overfill_it) {
    CONFIGURE({"ram", "8M"}, {"spill_to", "VRAM_WARM,DISK"}, {"budgets", "VRAM_WARM=4M"});
    cairn_tensor large = normal(CAIRN_FLOAT32, SHAPE(5000000));
    OK(cairn_synchronize());
    assert_int_equal(bytes_in(CAIRN_VRAM_WARM), 0);
    assert_int_equal(tier_of(&large), CAIRN_DISK);
}

TEST(a_full_gpu_is_named_and_loses_nothing) {
    cairn_tier_figures figures;
    OK(cairn_placement_figures(CAIRN_VRAM_HOT, &figures));
    assert_true(figures.budget > 0);
    if (figures.budget > 64 << 20)
        skip();
    cairn_tensor first = normal(CAIRN_FLOAT32, SHAPE((int64_t)figures.budget / 6));
    cairn_tensor second = normal(CAIRN_FLOAT32, SHAPE((int64_t)figures.budget / 6));
    const double *expected = values_of(&second);
    OK(cairn_buffer_promote(first.buffer, CAIRN_VRAM_HOT, NULL));
    FAILS(cairn_buffer_promote(second.buffer, CAIRN_VRAM_WARM, NULL), CAIRN_SYSTEM_ERROR,
          "VRAM_WARM: CUDA error 2: out of memory");
    assert_int_equal(tier_of(&second), CAIRN_RAM_HOT);
    CLOSE(&second, expected, 0);
}

TEST(only_a_dead_context_counts_as_lost_bytes) {
    enum { OUT_OF_MEMORY = 2, ILLEGAL_ADDRESS = 700 };
    void (*fail_reads)(int);
    if (!dlsym(dlopen("libcuda.so.1", RTLD_NOW), "stand_in_fail_reads"))
        skip();
    find_call("stand_in_fail_reads", &fail_reads);
    char bytes[64] = {0};
    const cairn_slice slice = {.size = sizeof bytes, .data = bytes};
    cairn_store *store = NULL;
    cairn_store_extent *extent = NULL;
    OK(cairn_open_vram_store(&store));
    OK(store->kind->reserve(store, sizeof bytes, 1, &extent));
    extent->store = store;
    OK(store->kind->write(extent, slice));
    fail_reads(OUT_OF_MEMORY);
    FAILS(store->kind->read(extent, slice), CAIRN_SYSTEM_ERROR, "CUDA error 2");
    fail_reads(ILLEGAL_ADDRESS);
    FAILS(store->kind->read(extent, slice), CAIRN_INVALID_DATA, "CUDA error 700");
    fail_reads(0);
    store->kind->release(extent);
    cairn_store_drop(store);
}

MAIN(CASE(only_a_dead_context_counts_as_lost_bytes),
     PLACED(a_buffer_moves_to_the_gpu_and_an_op_brings_it_back),
     PLACED(a_pinned_buffer_has_a_device_address_that_follows_writes),
     PLACED(eviction_fills_the_gpu_and_then_the_next_tier),
     PLACED(eviction_passes_over_the_gpu_for_a_tensor_that_would_overfill_it),
     PLACED(a_full_gpu_is_named_and_loses_nothing))
