/* The registry of memory tiers, which needs no runtime. */
#include <pthread.h>

#include "support.h"

#define IS(call, verdict) assert_string_equal(cairn_verdict_name(call), #verdict)

static cairn_registry *registry;

static int start(void **state) {
    (void)state;
    const uint64_t budgets[CAIRN_TIER_COUNT] = {900, 900, 4000, 4000, 50000, 70, 0, UINT64_MAX};
    OK(cairn_registry_create(1 << 20, budgets, &registry));
    return 0;
}

static int end(void **state) {
    (void)state;
    cairn_registry_destroy(registry);
    return 0;
}

#undef CASE
#define CASE(name) cmocka_unit_test_setup_teardown(name, start, end)

static cairn_registry_entry entry_of(uint64_t id) {
    cairn_registry_entry entry = {0};
    assert_true(cairn_registry_find(registry, id, &entry));
    return entry;
}

static void assert_tier_holds(cairn_tier tier, uint64_t bytes, uint64_t count, uint64_t pressure) {
    cairn_tier_figures figures = cairn_registry_figures(registry, tier);
    assert_int_equal(figures.bytes, bytes);
    assert_int_equal(figures.count, count);
    assert_int_equal(figures.pressure_q10, pressure);
}

TEST(each_tier_is_of_one_kind_and_other_numbers_are_of_none) {
    static const char kinds[] = "-ggmmcccc-";
    for (int number = -1; number <= CAIRN_TIER_COUNT; number++) {
        cairn_tier tier = (cairn_tier)number;
        assert_int_equal(cairn_tier_name(tier) != NULL, kinds[number + 1] != '-');
        assert_int_equal(cairn_tier_is_gpu(tier), kinds[number + 1] == 'g');
        assert_int_equal(cairn_tier_is_cpu_memory(tier), kinds[number + 1] == 'm');
        assert_int_equal(cairn_tier_is_cold(tier), kinds[number + 1] == 'c');
    }
    assert_string_equal(cairn_tier_name(CAIRN_DISK_COMPRESSED), "DISK_COMPRESSED");
    assert_null(cairn_verdict_name((cairn_verdict)(CAIRN_VERDICT_NULL + 1)));
}

TEST(a_new_registry_is_empty_and_has_what_it_was_given) {
    cairn_registry *other = NULL;
    assert_int_equal(cairn_registry_capacity(registry), 1 << 20);
    assert_int_equal(cairn_registry_count(registry), 0);
    assert_int_equal(cairn_registry_figures(registry, CAIRN_VRAM_HOT).budget, 900);
    assert_int_equal(cairn_registry_figures(registry, CAIRN_RAM_WARM).budget, 4000);
    REFUSED(cairn_registry_create(0, (const uint64_t[CAIRN_TIER_COUNT]){0}, &other), "at least 1");
    assert_null(other);
}

TEST(an_entry_is_added_touched_and_removed) {
    IS(cairn_registry_add(registry, 5, CAIRN_VRAM_WARM, 450, 77, 10), OK);
    cairn_registry_entry entry = entry_of(5);
    assert_true(entry.tier == CAIRN_VRAM_WARM && entry.bytes == 450 && entry.home_address == 77);
    assert_true(!entry.pinned && entry.access_count == 0 && entry.last_touched == 10);
    assert_int_equal(cairn_registry_count(registry), 1);
    IS(cairn_registry_touch(registry, 5, 20), OK);
    IS(cairn_registry_touch(registry, 5, 30), OK);
    assert_true(entry_of(5).access_count == 2 && entry_of(5).last_touched == 30);
    assert_tier_holds(CAIRN_VRAM_WARM, 450, 1, 512);
    IS(cairn_registry_remove(registry, 5), OK);
    assert_false(cairn_registry_find(registry, 5, NULL));
    assert_tier_holds(CAIRN_VRAM_WARM, 0, 0, 0);
}

TEST(bad_entries_are_refused_and_change_nothing) {
    IS(cairn_registry_add(registry, 1, CAIRN_DISK, 70, 0, 0), OK);
    IS(cairn_registry_add(registry, 1, CAIRN_RAM_HOT, 1, 0, 0), INVALID);
    IS(cairn_registry_add(registry, 0, CAIRN_RAM_HOT, 1, 0, 0), INVALID);
    IS(cairn_registry_add(registry, 2, (cairn_tier)99, 1, 0, 0), INVALID);
    IS(cairn_registry_add(registry, 2, CAIRN_DISK, 1, 0, 0), NO_BUDGET);
    IS(cairn_registry_add(registry, 2, CAIRN_DISK_COMPRESSED, 1, 0, 0), NO_BUDGET);
    assert_int_equal(cairn_registry_count(registry), 1);
    assert_tier_holds(CAIRN_DISK, 70, 1, 1024);
    assert_tier_holds(CAIRN_RAM_HOT, 0, 0, 0);
}

TEST(a_full_table_refuses_until_an_entry_goes) {
    cairn_registry *small = NULL;
    OK(cairn_registry_create(2, (const uint64_t[CAIRN_TIER_COUNT]){9}, &small));
    IS(cairn_registry_add(small, 1, CAIRN_VRAM_HOT, 1, 0, 0), OK);
    IS(cairn_registry_add(small, 2, CAIRN_VRAM_HOT, 1, 0, 0), OK);
    IS(cairn_registry_add(small, 3, CAIRN_VRAM_HOT, 1, 0, 0), INVALID);
    IS(cairn_registry_remove(small, 1), OK);
    IS(cairn_registry_add(small, 3, CAIRN_VRAM_HOT, 1, 0, 0), OK);
    cairn_registry_destroy(small);
}

TEST(a_move_takes_its_bytes_and_its_new_home_along) {
    IS(cairn_registry_add(registry, 1, CAIRN_VRAM_WARM, 500, 11, 0), OK);
    IS(cairn_registry_promote(registry, 1, CAIRN_VRAM_HOT, 22, 5), PROMOTED);
    assert_true(entry_of(1).tier == CAIRN_VRAM_HOT && entry_of(1).home_address == 22);
    assert_tier_holds(CAIRN_VRAM_HOT, 500, 1, 568);
    assert_tier_holds(CAIRN_VRAM_WARM, 0, 0, 0);
    IS(cairn_registry_demote(registry, 1, CAIRN_RAM_WARM, 33, 6), DEMOTED);
    assert_true(entry_of(1).tier == CAIRN_RAM_WARM && entry_of(1).home_address == 33);
    assert_int_equal(entry_of(1).last_touched, 6);
    assert_tier_holds(CAIRN_VRAM_HOT, 0, 0, 0);
    assert_tier_holds(CAIRN_RAM_WARM, 500, 1, 128);
}

TEST(a_move_must_go_the_right_way_and_fit) {
    IS(cairn_registry_add(registry, 1, CAIRN_VRAM_HOT, 500, 0, 0), OK);
    IS(cairn_registry_add(registry, 2, CAIRN_RAM_HOT, 401, 11, 3), OK);
    IS(cairn_registry_promote(registry, 2, CAIRN_VRAM_HOT, 0, 9), NO_BUDGET);
    IS(cairn_registry_demote(registry, 2, CAIRN_DISK, 0, 9), NO_BUDGET);
    IS(cairn_registry_promote(registry, 2, CAIRN_RAM_HOT, 0, 9), INVALID);
    IS(cairn_registry_promote(registry, 2, CAIRN_RAM_WARM, 0, 9), INVALID);
    IS(cairn_registry_promote(registry, 2, (cairn_tier)-1, 0, 9), INVALID);
    IS(cairn_registry_demote(registry, 2, CAIRN_RAM_HOT, 0, 9), INVALID);
    IS(cairn_registry_demote(registry, 2, CAIRN_VRAM_WARM, 0, 9), INVALID);
    IS(cairn_registry_demote(registry, 2, (cairn_tier)CAIRN_TIER_COUNT, 0, 9), INVALID);
    cairn_registry_entry entry = entry_of(2);
    assert_true(entry.tier == CAIRN_RAM_HOT && entry.home_address == 11 && entry.last_touched == 3);
}

TEST(a_pin_stops_demotion_alone) {
    IS(cairn_registry_add(registry, 1, CAIRN_RAM_WARM, 10, 0, 0), OK);
    IS(cairn_registry_pin(registry, 1), OK);
    assert_true(entry_of(1).pinned);
    IS(cairn_registry_demote(registry, 1, CAIRN_NVME_MMAP, 0, 0), REFUSED_HOTLOCK);
    IS(cairn_registry_promote(registry, 1, CAIRN_RAM_HOT, 0, 0), PROMOTED);
    IS(cairn_registry_unpin(registry, 1), OK);
    IS(cairn_registry_demote(registry, 1, CAIRN_NVME_MMAP, 0, 0), DEMOTED);
}

TEST(an_unknown_id_is_invalid_and_no_registry_is_null) {
    cairn_registry *registries[] = {registry, NULL};
    for (int i = 0; i < 2; i++) {
        cairn_registry *asked = registries[i];
        cairn_verdict expected = asked ? CAIRN_VERDICT_INVALID : CAIRN_VERDICT_NULL;
        assert_int_equal(cairn_registry_touch(asked, 9, 0), expected);
        assert_int_equal(cairn_registry_promote(asked, 9, CAIRN_VRAM_HOT, 0, 0), expected);
        assert_int_equal(cairn_registry_demote(asked, 9, CAIRN_DISK, 0, 0), expected);
        assert_int_equal(cairn_registry_pin(asked, 9), expected);
        assert_int_equal(cairn_registry_unpin(asked, 9), expected);
        assert_int_equal(cairn_registry_remove(asked, 0), expected);
        assert_false(cairn_registry_find(asked, 9, NULL));
    }
    IS(cairn_registry_add(NULL, 1, CAIRN_RAM_HOT, 1, 0, 0), NULL);
    cairn_tier_figures none = cairn_registry_figures(NULL, CAIRN_VRAM_HOT);
    assert_int_equal(none.bytes | none.count | none.pressure_q10 | cairn_registry_count(NULL), 0);
}

TEST(the_largest_sizes_do_not_overflow) {
    IS(cairn_registry_add(registry, 1, CAIRN_NETWORK_PEER, UINT64_MAX - 1, 0, 0), OK);
    IS(cairn_registry_add(registry, 2, CAIRN_NETWORK_PEER, 2, 0, 0), NO_BUDGET);
    assert_tier_holds(CAIRN_NETWORK_PEER, UINT64_MAX - 1, 1, 1023);
    for (uint64_t budget = 0; budget < 2; budget++) {
        IS(cairn_registry_set_budget(registry, CAIRN_NETWORK_PEER, budget), OK);
        IS(cairn_registry_add(registry, 2, CAIRN_NETWORK_PEER, 2, 0, 0), NO_BUDGET);
        assert_tier_holds(CAIRN_NETWORK_PEER, UINT64_MAX - 1, 1, UINT64_MAX);
    }
}

enum { THREADS = 4, EACH = 1 << 18 };

/* Ids are spaced as addresses are. Every other one is removed again. */
static void *fill_and_thin(void *context) {
    uint64_t *first = context;
    uint64_t wrong = 0;
    for (uint64_t i = *first; i < *first + EACH; i++)
        wrong +=
            cairn_registry_add(registry, i << 21, CAIRN_NETWORK_PEER, 3, i, 0) != CAIRN_VERDICT_OK;
    for (uint64_t i = *first; i < *first + EACH; i += 2)
        wrong += cairn_registry_remove(registry, i << 21) != CAIRN_VERDICT_OK;
    *first = wrong;
    return NULL;
}

TEST(threads_share_a_million_entries) {
    pthread_t threads[THREADS];
    uint64_t results[THREADS];
    for (int i = 0; i < THREADS; i++) {
        results[i] = 1 + (uint64_t)i * EACH;
        pthread_create(&threads[i], NULL, fill_and_thin, &results[i]);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(results[i], 0);
    }
    uint64_t total = (uint64_t)THREADS * EACH;
    for (uint64_t i = 1; i <= total; i++) {
        cairn_registry_entry entry = {0};
        assert_int_equal(cairn_registry_find(registry, i << 21, &entry), i % 2 == 0);
        assert_int_equal(entry.home_address, i % 2 == 0 ? i : 0);
    }
    assert_tier_holds(CAIRN_NETWORK_PEER, 3 * total / 2, total / 2, 0);
}

MAIN(CASE(each_tier_is_of_one_kind_and_other_numbers_are_of_none),
     CASE(a_new_registry_is_empty_and_has_what_it_was_given),
     CASE(an_entry_is_added_touched_and_removed), CASE(bad_entries_are_refused_and_change_nothing),
     CASE(a_full_table_refuses_until_an_entry_goes),
     CASE(a_move_takes_its_bytes_and_its_new_home_along),
     CASE(a_move_must_go_the_right_way_and_fit), CASE(a_pin_stops_demotion_alone),
     CASE(an_unknown_id_is_invalid_and_no_registry_is_null),
     CASE(the_largest_sizes_do_not_overflow), CASE(threads_share_a_million_entries))
