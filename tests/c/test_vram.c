/* The VRAM tiers, against whichever driver the process finds: the stand-in, or with `make test-gpu`
 * a real one. An argument chooses the cases whose names hold it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vram_support.h"

/* The numbers are cuda.h's. */
enum { OUT_OF_MEMORY = 2, UNAVAILABLE = 46, ILLEGAL_ADDRESS = 700, MISMATCH = 803, UNKNOWN = 999 };

/* A real driver hands memory out in units of this size. */
#define GPU_PAGE (2 * MIB)

#define NO_BUDGET(tensor, tier, text)                                                              \
    do {                                                                                           \
        cairn_verdict verdict_ = CAIRN_VERDICT_OK;                                                 \
        FAILS(cairn_buffer_promote((tensor).buffer, tier, &verdict_), CAIRN_REFUSED, text);        \
        CHECK(verdict_ == CAIRN_VERDICT_NO_BUDGET);                                                \
    } while (0)

static cairn_status to_gpu(cairn_tensor tensor) {
    return cairn_buffer_promote(tensor.buffer, CAIRN_VRAM_HOT, NULL);
}

static cairn_status to_ram(cairn_tensor tensor) {
    return cairn_buffer_demote(tensor.buffer, CAIRN_RAM_HOT, NULL);
}

static uint64_t pin_on_gpu(cairn_tensor tensor) {
    uint64_t address = 0;
    OK(to_gpu(tensor));
    OK(cairn_buffer_pin(tensor.buffer, NULL));
    OK(cairn_buffer_tier_address(tensor.buffer, &address));
    return address;
}

/* Other programs, such as a desktop, may be using the GPU too. */
static bool is_about(uint64_t bytes, size_t expected) {
    return bytes + GPU_PAGE >= expected && bytes <= expected + GPU_PAGE;
}

static void there_is_a_gpu(void) {
    char name[128];
    if (to_gpu(patterned(4, 0)) != CAIRN_OK) {
        printf("%s\n", cairn_last_error());
        exit(FAILED);
    }
    name_gpu(name, sizeof name);
    printf("GPU 0 of %d is %s, with %zu MiB free\n", gpu_count(), name, free_on_gpu(0) / MIB);
}

static void buffers_move_to_the_gpu_and_ops_bring_them_back(void) {
    static const size_t sizes[] = {4, 4100, MIB / 2, MIB / 2 + 4, MIB + 12, 2 * MIB, 5200004};
    for (uint32_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        patterned(700, 0); /* so that a small one does not begin its page */
        cairn_tensor x = patterned(sizes[i], i);
        cairn_verdict verdict;
        OK(cairn_buffer_promote(x.buffer, CAIRN_VRAM_WARM, &verdict));
        OK(cairn_buffer_promote(x.buffer, CAIRN_VRAM_HOT, &verdict));
        CHECK(verdict == CAIRN_VERDICT_PROMOTED && tier_of(x) == CAIRN_VRAM_HOT);
        CHECK(figures_of(CAIRN_VRAM_HOT).bytes == cairn_buffer_size(x.buffer));
        CHECK(figures_of(CAIRN_VRAM_WARM).bytes == 0);
        CHECK(has_pattern(x, i) && tier_of(x) == CAIRN_RAM_HOT);
        free_tensors();
    }
}

static void a_pinned_buffer_has_a_device_address_that_follows_writes(void) {
    const size_t last = 700000;
    cairn_tensor x = patterned(4 * (last + 1), 1);
    uint64_t address = 0;
    FAILS(cairn_buffer_tier_address(x.buffer, &address), CAIRN_BAD_STATE, "pinned");
    CHECK(read_on_gpu(0, pin_on_gpu(x) + 4 * last) == pattern_at(last, 1));
    OK(cairn_fill(stream(), &x, cairn_integer_value(5)));
    OK(cairn_buffer_tier_address(x.buffer, &address));
    CHECK(read_on_gpu(0, address + 4 * last) == 5 && tier_of(x) == CAIRN_VRAM_HOT);
}

/* Makes 8 tensors, and checks them once all are made. */
static void go_through_memory(size_t bytes_each) {
    cairn_tensor tensors[8];
    for (uint32_t i = 0; i < 8; i++)
        tensors[i] = patterned(bytes_each, 100 + i);
    for (uint32_t i = 0; i < 8; i++)
        CHECK(has_pattern(tensors[i], 100 + i));
    OK(cairn_synchronize());
}

static void eviction_fills_the_tiers_budget_and_then_the_next_tier(void) {
    CONFIGURE({"ram", "8M"}, {"spill_to", "VRAM_WARM,DISK"}, {"budgets", "VRAM_WARM=10M"});
    go_through_memory(3200000);
    cairn_tier_figures figures = figures_of(CAIRN_VRAM_WARM);
    CHECK(figures.bytes >= 6 * MIB && figures.bytes <= 10 * MIB && figures.budget == 10 * MIB);
    CHECK(figures_of(CAIRN_DISK).bytes > 0);
    NO_BUDGET(patterned(12000000, 1), CAIRN_VRAM_WARM, "no room");
}

static void eviction_passes_over_the_gpu_for_a_tensor_that_would_overfill_it(void) {
    CONFIGURE({"ram", "8M"}, {"spill_to", "VRAM_WARM,DISK"}, {"budgets", "VRAM_WARM=4M"});
    cairn_tensor large = patterned(20000000, 1);
    OK(cairn_synchronize());
    CHECK(figures_of(CAIRN_VRAM_WARM).bytes == 0 && tier_of(large) == CAIRN_DISK);
}

static void many_small_tensors_spill_to_the_gpu(void) {
    static cairn_tensor tensors[1000];
    CONFIGURE({"ram", "6M"}, {"spill_to", "VRAM_WARM"});
    for (uint32_t i = 0; i < 1000; i++)
        tensors[i] = patterned(10000 + 4 * (size_t)i, i);
    CHECK(figures_of(CAIRN_VRAM_WARM).bytes > 4 * MIB);
    for (uint32_t i = 0; i < 1000; i++)
        CHECK(has_pattern(tensors[i], i));
}

static void the_two_tiers_share_what_is_free(void) {
    start_neighbour();
    cairn_tensor first = patterned(14 * MIB, 1);
    cairn_tensor second = patterned(14 * MIB, 2);
    OK(to_gpu(patterned(4, 0)));
    neighbour_fills_gpu(18 * MIB);
    size_t room = free_on_gpu(0);
    CHECK(is_about(figures_of(CAIRN_VRAM_WARM).budget, room));
    OK(to_gpu(first));
    CHECK(is_about(figures_of(CAIRN_VRAM_WARM).budget + 14 * MIB, room));
    CHECK(is_about(figures_of(CAIRN_VRAM_HOT).budget, room));
    NO_BUDGET(second, CAIRN_VRAM_WARM, "GPU 0 has no room for 14.0 MiB");
    CHECK(tier_of(second) == CAIRN_RAM_HOT);
    OK(to_ram(first));
    OK(cairn_buffer_promote(second.buffer, CAIRN_VRAM_WARM, NULL));
    CHECK(has_pattern(first, 1) && has_pattern(second, 2));
    end_neighbour();
}

static void a_gpu_that_another_process_fills_has_no_budget_and_loses_nothing(void) {
    start_neighbour();
    CONFIGURE({"ram", "8M"}, {"spill_to", "VRAM_WARM,DISK"});
    cairn_tensor kept = patterned(3 * MIB, 1);
    cairn_tensor late = patterned(3 * MIB, 2);
    OK(to_gpu(kept));
    neighbour_fills_gpu(0);
    NO_BUDGET(late, CAIRN_VRAM_HOT, "no room");
    go_through_memory(3 * MIB);
    CHECK(figures_of(CAIRN_VRAM_WARM).bytes == 0 && figures_of(CAIRN_DISK).bytes > 0);
    CHECK(has_pattern(kept, 1) && has_pattern(late, 2));
    end_neighbour();
    go_through_memory(3 * MIB);
    CHECK(figures_of(CAIRN_VRAM_WARM).bytes > 0);
}

static void a_gpu_with_no_room_for_a_context_has_no_budget(void) {
    start_neighbour();
    neighbour_fills_gpu(0);
    CONFIGURE({"ram", "8M"}, {"spill_to", "VRAM_WARM,DISK"});
    go_through_memory(2 * MIB);
    CHECK(figures_of(CAIRN_VRAM_WARM).budget == 0 && figures_of(CAIRN_DISK).bytes > 0);
    cairn_tensor x = patterned(MIB, 1);
    NO_BUDGET(x, CAIRN_VRAM_HOT, "CUDA_ERROR_OUT_OF_MEMORY");
    end_neighbour();
    OK(to_gpu(x));
    CHECK(has_pattern(x, 1) && figures_of(CAIRN_VRAM_WARM).budget > 0);
}

static void eviction_does_not_ask_a_full_gpu_for_a_context_at_each_page(void) {
    make_driver_fail("", 0);
    start_neighbour();
    neighbour_fills_gpu(0);
    CONFIGURE({"ram", "8M"}, {"spill_to", "VRAM_WARM,DISK"});
    patterned(48 * MIB, 1);
    CHECK(stand_in_refused_contexts() < 16);
    end_neighbour();
}

static void a_full_gpu_with_no_next_tier_is_out_of_memory(void) {
    make_driver_fail("cuMemAlloc", OUT_OF_MEMORY);
    cairn_tensor x = patterned(12 * MIB, 1);
    NO_BUDGET(x, CAIRN_VRAM_HOT, "no room");
    FAILS(TRY_SETTINGS({"ram", "8M"}, {"spill_to", "VRAM_WARM"}), CAIRN_OUT_OF_MEMORY,
          "VRAM_WARM: GPU 0 has no room");
    CHECK(has_pattern(x, 1));
}

static void a_bad_choice_of_gpu_is_named(void) {
    static const char *const bad[] = {"-1", "one", "1.5", "0,1", "cuda:1", "99999999999"};
    char beyond[16];
    unsetenv("LOCAL_RANK");
    setenv("CAIRN_GPU", "first", 1);
    FAILS(TRY_SETTINGS({"ram", NULL}), CAIRN_BAD_SETTING, "CAIRN_GPU should be a GPU's number");
    setenv("CAIRN_GPU", "4000", 1);
    FAILS(TRY_SETTINGS({"ram", NULL}), CAIRN_BAD_SETTING,
          "CAIRN_GPU, is 4000, but this process sees");
    unsetenv("CAIRN_GPU");
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        FAILS(TRY_SETTINGS({"gpu", bad[i]}), CAIRN_BAD_SETTING, bad[i]);
    FAILS(TRY_SETTINGS({"gpu", "LOCAL_RANK"}), CAIRN_BAD_SETTING, "not set");
    snprintf(beyond, sizeof beyond, "%d", gpu_count());
    FAILS(TRY_SETTINGS({"gpu", beyond}), CAIRN_BAD_SETTING, "numbered from 0");
    CHECK(read_on_gpu(0, pin_on_gpu(patterned(4, 9))) == pattern_at(0, 9));
}

static void a_rank_chooses_its_gpu(void) {
    if (gpu_count() < 2)
        skip("this needs two GPUs");
    setenv("CAIRN_GPU", "local_rank", 1);
    setenv("LOCAL_RANK", "1", 1);
    OK(to_gpu(patterned(4, 0)));
    size_t before = free_on_gpu(1);
    CHECK(read_on_gpu(1, pin_on_gpu(patterned(6 * MIB, 1))) == pattern_at(0, 1));
    CHECK(is_about(free_on_gpu(1) + 6 * MIB, before));
    CHECK(is_about(figures_of(CAIRN_VRAM_WARM).budget, free_on_gpu(1)));
}

static void tensors_stay_on_an_earlier_gpu_until_they_move(void) {
    CHECK(stand_in_used(0) == 0);
    cairn_tensor away = patterned(3 * MIB, 1);
    cairn_tensor cached = patterned(3 * MIB, 2);
    uint64_t address = pin_on_gpu(away);
    OK(to_gpu(cached));
    CHECK(has_pattern(cached, 2));
    CONFIGURE({"gpu", "1"});
    CHECK(stand_in_used(1) == 0 && read_on_gpu(0, address) == pattern_at(0, 1));
    CHECK(read_on_gpu(1, pin_on_gpu(cached)) == pattern_at(0, 2));
    OK(cairn_buffer_unpin(away.buffer));
    OK(to_ram(away));
    CHECK(has_pattern(away, 1) && stand_in_used(0) == 0);
    OK(cairn_buffer_unpin(cached.buffer));
    OK(to_ram(cached));
    CONFIGURE({"gpu", NULL});
    CHECK(stand_in_used(1) == 0);
}

static void asking_for_figures_leaves_the_gpu_as_it_was(void) {
    CHECK(stand_in_used(0) == 0);
    CHECK(figures_of(CAIRN_VRAM_HOT).budget == free_on_gpu(0));
    CONFIGURE({"gpu", "1"});
    CHECK(figures_of(CAIRN_VRAM_WARM).budget == free_on_gpu(1));
    CHECK(stand_in_used(0) == 0 && stand_in_used(1) == 0);
}

static void with_no_gpu_the_tiers_have_no_budget(void) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    CONFIGURE({"ram", "8M"}, {"gpu", "1"}, {"spill_to", "VRAM_WARM,DISK"});
    go_through_memory(2 * MIB);
    CHECK(figures_of(CAIRN_VRAM_WARM).budget == 0 && figures_of(CAIRN_DISK).bytes > 0);
    NO_BUDGET(patterned(4, 0), CAIRN_VRAM_HOT, "there is no GPU");
}

static void a_driver_that_cannot_start_says_why(void) {
    static const char cause[] =
        "CUDA error 803: the kernel's driver is another (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)";
    make_driver_fail("cuInit", MISMATCH);
    cairn_tensor x = patterned(MIB, 1);
    CHECK(figures_of(CAIRN_VRAM_HOT).budget == 0);
    FAILS(to_gpu(x), CAIRN_SYSTEM_ERROR, cause);
    FAILS(TRY_SETTINGS({"gpu", "1"}), CAIRN_SYSTEM_ERROR, cause);
    FAILS(TRY_SETTINGS({"ram", "8M"}, {"spill_to", "VRAM_WARM,DISK"}), CAIRN_SYSTEM_ERROR, cause);
    CHECK(has_pattern(x, 1));
}

static void each_call_on_the_way_to_the_gpu_reports_its_own_error(void) {
    static const char *const calls[] = {"cuDevicePrimaryCtxRetain",
                                        "cuCtxPushCurrent",
                                        "cuMemGetInfo",
                                        "cuMemAlloc",
                                        "cuMemcpyHtoD",
                                        "cuStreamSynchronize"};
    make_driver_fail("", 0);
    cairn_tensor x = patterned(3 * MIB, 1);
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        make_driver_fail(calls[i], UNAVAILABLE);
        FAILS(to_gpu(x), CAIRN_SYSTEM_ERROR,
              "CUDA error 46: the GPU is busy (CUDA_ERROR_DEVICE_UNAVAILABLE)");
        CHECK(tier_of(x) == CAIRN_RAM_HOT);
    }
    make_driver_fail("cuMemAlloc", 12345);
    FAILS(to_gpu(x), CAIRN_SYSTEM_ERROR, "CUDA error 12345");
    make_driver_fail("", 0);
    OK(to_gpu(x));
    CHECK(has_pattern(x, 1));
}

static void only_a_dead_context_counts_as_lost_bytes(void) {
    make_driver_fail("", 0);
    cairn_tensor x = patterned(MIB, 1);
    OK(to_gpu(x));
    make_driver_fail("cuMemcpyDtoH", UNKNOWN);
    FAILS(to_ram(x), CAIRN_SYSTEM_ERROR, "CUDA_ERROR_UNKNOWN");
    make_driver_fail("", 0);
    CHECK(has_pattern(x, 1));
    OK(to_gpu(x));
    make_driver_fail("cuMemcpyDtoH", ILLEGAL_ADDRESS);
    FAILS(to_ram(x), CAIRN_INVALID_DATA, "CUDA_ERROR_ILLEGAL_ADDRESS");
}

#define CASE(name)                                                                                 \
    { #name, name }

static const struct {
    const char *name;
    void (*body)(void);
} cases[] = {CASE(buffers_move_to_the_gpu_and_ops_bring_them_back),
             CASE(a_pinned_buffer_has_a_device_address_that_follows_writes),
             CASE(eviction_fills_the_tiers_budget_and_then_the_next_tier),
             CASE(eviction_passes_over_the_gpu_for_a_tensor_that_would_overfill_it),
             CASE(many_small_tensors_spill_to_the_gpu),
             CASE(the_two_tiers_share_what_is_free),
             CASE(a_gpu_that_another_process_fills_has_no_budget_and_loses_nothing),
             CASE(a_gpu_with_no_room_for_a_context_has_no_budget),
             CASE(eviction_does_not_ask_a_full_gpu_for_a_context_at_each_page),
             CASE(a_full_gpu_with_no_next_tier_is_out_of_memory),
             CASE(a_bad_choice_of_gpu_is_named),
             CASE(a_rank_chooses_its_gpu),
             CASE(tensors_stay_on_an_earlier_gpu_until_they_move),
             CASE(asking_for_figures_leaves_the_gpu_as_it_was),
             CASE(with_no_gpu_the_tiers_have_no_budget),
             CASE(a_driver_that_cannot_start_says_why),
             CASE(each_call_on_the_way_to_the_gpu_reports_its_own_error),
             CASE(only_a_dead_context_counts_as_lost_bytes),
             CASE(print_rates)};

int main(int argc, char **argv) {
    static const char *const settings[] = {"CAIRN_RAM_BUDGET", "CAIRN_SPILL_TO",
                                           "CAIRN_TIER_BUDGETS", "CAIRN_GPU"};
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        unsetenv(settings[i]);
    setvbuf(stdout, NULL, _IONBF, 0);
    if (run_case(there_is_a_gpu) != PASSED) {
        puts("FAILED: this test needs an NVIDIA GPU, and a driver that works");
        return FAILED;
    }
    int passed = 0;
    int skipped = 0;
    int failed = 0;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (argc > 1 && !strstr(cases[i].name, argv[1]))
            continue;
        puts(cases[i].name);
        outcome own = run_case(cases[i].body);
        *(own == PASSED ? &passed : own == SKIPPED ? &skipped : &failed) += 1;
        if (own == FAILED)
            puts("  FAILED");
    }
    printf("%d passed, %d skipped, %d failed\n", passed, skipped, failed);
    return failed > 0 || passed == 0 ? FAILED : PASSED;
}
