/* Call signatures, and the cache of plans that they are the keys of. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "graph/signature.h"
#include "support.h"

/* A signature never looks inside a buffer, so any distinct addresses will do. */
static int64_t addresses[300];

typedef struct argument {
    int buffer;
    int64_t byte_offset, type, size, stride;
} argument;

static int add(cairn_signature *signature, argument given) {
    cairn_signature_tensor vector = {(cairn_buffer *)&addresses[given.buffer],
                                     given.byte_offset,
                                     given.type,
                                     1,
                                     &given.size,
                                     &given.stride};
    int number = -1;
    OK(cairn_signature_add_tensor(signature, &vector, &number));
    return number;
}

static cairn_signature *pair(bool exact_offsets, argument first, argument second) {
    cairn_signature *signature = NULL;
    OK(cairn_signature_create(2, exact_offsets, &signature));
    add(signature, first);
    add(signature, second);
    return signature;
}

static cairn_signature *of_words(const int64_t *words, int count) {
    cairn_signature *signature = NULL;
    OK(cairn_signature_create(1, false, &signature));
    OK(cairn_signature_add_words(signature, words, count));
    return signature;
}

/* Destroys both. */
static bool same_key(cairn_signature *a, cairn_signature *b) {
    int length = 0;
    int other_length = 0;
    const int64_t *key = cairn_signature_key(a, &length);
    const int64_t *other = cairn_signature_key(b, &other_length);
    bool same = length == other_length && memcmp(key, other, (size_t)length * sizeof *key) == 0;
    cairn_signature_destroy(a);
    cairn_signature_destroy(b);
    return same;
}

TEST(the_key_holds_layouts_and_sharing_but_not_addresses) {
    const argument a = {0, 16, 0, 4, 1};
    const argument b = {0, 48, 0, 4, 1};
    const struct {
        argument first, second;
        bool same, same_if_exact;
    } cases[] = {
        {{1, 16, 0, 4, 1}, {1, 48, 0, 4, 1}, true, true},   /* another buffer */
        {{0, 24, 0, 4, 1}, {0, 56, 0, 4, 1}, true, false},  /* shifted */
        {{0, 20, 0, 4, 1}, {0, 52, 0, 4, 1}, false, false}, /* aligned differently */
        {a, {0, 56, 0, 4, 1}, false, false},
        {a, {1, 48, 0, 4, 1}, false, false},
        {a, {0, 48, 1, 4, 1}, false, false},
        {a, {0, 48, 0, 5, 1}, false, false},
        {a, {0, 48, 0, 4, 2}, false, false},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        for (int exact = 0; exact < 2; exact++)
            assert_int_equal(
                same_key(pair(exact, a, b), pair(exact, cases[i].first, cases[i].second)),
                exact ? cases[i].same_if_exact : cases[i].same);

    int level = cairn_get_deterministic_level();
    cairn_signature *before = pair(false, a, b);
    OK(cairn_set_deterministic_level(!level));
    cairn_signature *after = pair(false, a, b);
    OK(cairn_set_deterministic_level(level));
    assert_false(same_key(before, after));

    const int64_t words[] = {7, 8};
    cairn_signature *apart = of_words(words, 1);
    OK(cairn_signature_add_words(apart, words + 1, 1));
    assert_false(same_key(apart, of_words(words, 2)));
}

TEST(buffers_are_numbered_once_and_bound_with_their_shifts) {
    enum { COUNT = sizeof addresses / sizeof *addresses };
    cairn_signature *traced = NULL;
    OK(cairn_signature_create(0, false, &traced));
    for (int round = 0; round < 2; round++)
        for (int i = 0; i < COUNT; i++)
            assert_int_equal(add(traced, (argument){i, 8 + round, 0, 1, 1}), i);
    int count = 0;
    cairn_buffer *const *buffers = cairn_signature_buffers(traced, &count);
    assert_int_equal(count, COUNT);
    for (int i = 0; i < COUNT; i++)
        assert_ptr_equal(buffers[i], &addresses[i]);

    cairn_signature *call = pair(false, (argument){5, 0, 0, 1, 1}, (argument){3, 32, 0, 1, 1});
    cairn_binding bindings[2];
    OK(cairn_signature_bind(call, traced, bindings));
    assert_true(bindings[0].buffer == buffers[5] && bindings[0].shift == -8);
    assert_true(bindings[1].buffer == buffers[3] && bindings[1].shift == 24);
    REFUSED(cairn_signature_bind(traced, call, bindings), "had only 2");
    cairn_signature_destroy(call);
    cairn_signature_destroy(traced);
}

static atomic_int live_plans;

static void free_plan(void *plan) {
    live_plans--;
    free(plan);
}

/* Gives the held entry for the key `word`. A plan is a copy of its key. */
static cairn_plan_entry *look_up(cairn_plan_cache *cache, int64_t word, bool add_if_missing) {
    cairn_signature *signature = of_words(&word, 1);
    cairn_plan_entry *entry = cairn_plan_cache_find(cache, signature);
    int64_t *plan = !entry && add_if_missing ? malloc(sizeof *plan) : NULL;
    if (plan) {
        *plan = word;
        live_plans++;
        OK(cairn_plan_cache_add(cache, signature, plan, &entry));
    }
    cairn_signature_destroy(signature);
    return entry;
}

static bool has_plan(cairn_plan_cache *cache, int64_t word, bool add_if_missing) {
    cairn_plan_entry *entry = look_up(cache, word, add_if_missing);
    bool found = entry && *(int64_t *)cairn_plan_entry_plan(entry) == word;
    cairn_plan_entry_release(entry);
    return found;
}

TEST(the_least_recently_used_plan_is_evicted_but_lives_while_it_is_held) {
    cairn_plan_cache *cache = NULL;
    OK(cairn_plan_cache_create(free_plan, &cache));
    assert_true(has_plan(cache, 0, true));
    cairn_plan_entry *held = look_up(cache, 1, true);
    for (int word = 2; word < CAIRN_PLAN_CACHE_SIZE; word++)
        assert_true(has_plan(cache, word, true));
    assert_true(has_plan(cache, 0, false));
    assert_true(has_plan(cache, CAIRN_PLAN_CACHE_SIZE, true));
    assert_false(has_plan(cache, 1, false));
    assert_true(has_plan(cache, 0, false) && has_plan(cache, 2, false));
    assert_int_equal(live_plans, CAIRN_PLAN_CACHE_SIZE + 1);

    cairn_signature *again = of_words((int64_t[]){2}, 1);
    cairn_plan_entry *untraceable = NULL;
    OK(cairn_plan_cache_add(cache, again, NULL, &untraceable));
    assert_int_equal(live_plans, CAIRN_PLAN_CACHE_SIZE);
    assert_null(cairn_plan_entry_plan(untraceable));
    assert_true(has_plan(cache, 3, false));
    cairn_plan_entry_release(untraceable);
    cairn_signature_destroy(again);

    cairn_plan_cache_destroy(cache);
    assert_int_equal(live_plans, 1);
    assert_int_equal(*(int64_t *)cairn_plan_entry_plan(held), 1);
    cairn_plan_entry_release(held);
    assert_int_equal(live_plans, 0);
}

static atomic_int wrong_plans;

static void *use_many_keys(void *cache) {
    for (int i = 0; i < 20000; i++)
        wrong_plans += !has_plan(cache, i % 3 ? i % 5 : i % 97, true);
    return NULL;
}

TEST(threads_share_a_cache) {
    cairn_plan_cache *cache = NULL;
    OK(cairn_plan_cache_create(free_plan, &cache));
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, use_many_keys, cache), 0);
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(wrong_plans, 0);
    assert_int_equal(live_plans, CAIRN_PLAN_CACHE_SIZE);
    cairn_plan_cache_destroy(cache);
    assert_int_equal(live_plans, 0);
}

MAIN(CASE(the_key_holds_layouts_and_sharing_but_not_addresses),
     CASE(buffers_are_numbered_once_and_bound_with_their_shifts),
     CASE(the_least_recently_used_plan_is_evicted_but_lives_while_it_is_held),
     CASE(threads_share_a_cache))
