#include "cpu/simd/isa.h"
#include "support.h"

enum { MANY = 200000 };

static uint64_t joined(const uint32_t *words) {
    return (uint64_t)words[1] << 32 | words[0];
}

/* The three philox4x32-10 vectors that Random123 publishes in its kat_vectors file. */
TEST(philox_gives_the_published_answers) {
    static const struct {
        uint32_t counter[4], key[2], answer[4];
    } known[] = {
        {{0, 0, 0, 0}, {0, 0}, {0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}},
        {{~0U, ~0U, ~0U, ~0U}, {~0U, ~0U}, {0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD}},
        {{0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344},
         {0xA4093822, 0x299F31D0},
         {0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}}};
    for (int i = 0; i < CAIRN_LENGTH(known); i++) {
        uint32_t out[128];
        uint64_t low = joined(known[i].counter);
        cairn_cpu_isa->philox(out, joined(known[i].key), joined(known[i].counter + 2), low / 16);
        for (uint64_t word = 0; word < 4; word++)
            assert_int_equal(out[word * 16 + low % 16], known[i].answer[word]);
    }
}

TEST(uniform_values_are_the_top_bits_of_their_counters) {
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(50001));
    OK(cairn_generator_set(NULL, generator, (cairn_generator_state){99, 40, 0}));
    OK(cairn_uniform(stream, generator, &out, 0, 1));
    double *wanted = zeros(50001);
    for (uint64_t i = 0; i < 50001; i++) {
        uint32_t words[128];
        cairn_cpu_isa->philox(words, 99, 10, i / 64);
        wanted[i] = (words[i % 64] >> 8) * 0x1p-24;
    }
    CLOSE(&out, wanted, 0);
}

TEST(a_value_depends_on_its_index_and_not_on_the_layout) {
    cairn_tensor plain = empty(CAIRN_FLOAT32, SHAPE(301, 70));
    OK(cairn_normal(stream, generator, &plain, 0, 1));
    cairn_tensor others[] = {transposed(empty(CAIRN_FLOAT32, SHAPE(70, 301)), 0, 1),
                             sliced(empty(CAIRN_FLOAT32, SHAPE(301, 90)), 1, 3, 70),
                             empty(CAIRN_FLOAT32, SHAPE(5))};
    for (int i = 0; i < CAIRN_LENGTH(others); i++) {
        OK(cairn_generator_set(NULL, generator, (cairn_generator_state){7, 0, 0}));
        OK(cairn_normal(stream, generator, &others[i], 0, 1));
        CLOSE(&others[i], values_of(&plain), 0);
    }
}

static uint64_t mixed_in(uint64_t hash, const cairn_tensor *tensor) {
    const double *values = values_of(tensor);
    for (int64_t i = 0; i < cairn_view_count(tensor); i++)
        hash =
            (hash ^ hash >> 29 ^ (uint64_t)(cairn_word){.real = values[i]}.integer) * 0x100000001B3;
    return hash;
}

/* Users store seeds, so these numbers are a format. They hold on every instruction set. */
TEST(a_seed_keeps_its_numbers) {
    uint64_t hash = 0;
    cairn_tensor whole = empty(CAIRN_INT64, SHAPE(1000));
    cairn_tensor picks = empty(CAIRN_INT64, SHAPE(4, 9));
    for (cairn_dtype dtype = CAIRN_FLOAT16; dtype <= CAIRN_FLOAT64; dtype++) {
        cairn_tensor out = normal(dtype, SHAPE(4, 250));
        hash = mixed_in(hash, &out);
        OK(cairn_dropout(stream, generator, &out, NULL, &out, 0.3));
        hash = mixed_in(hash, &out);
        OK(cairn_uniform(stream, generator, &out, -2, 5));
        hash = mixed_in(hash, &out);
        OK(cairn_exponential(stream, generator, &out, 3));
        hash = mixed_in(hash, &out);
        for (int replacement = 0; replacement < 2; replacement++) {
            OK(cairn_multinomial(stream, generator, &picks, &out, replacement));
            hash = mixed_in(hash, &picks);
        }
    }
    OK(cairn_integers(stream, generator, &whole, -5, 1000));
    hash = mixed_in(hash, &whole);
    OK(cairn_bernoulli(stream, generator, &whole, cairn_real_value(0.4)));
    hash = mixed_in(hash, &whole);
    OK(cairn_permutation(stream, generator, &whole));
    assert_int_equal(mixed_in(hash, &whole), UINT64_C(0x2DE7EB4748C045BA));
}

static double normal_cdf(double x) {
    return erfc(-(x - 1) / 2 / sqrt(2)) / 2;
}
static double uniform_cdf(double x) {
    return (x + 2) / 5;
}
static double exponential_cdf(double x) {
    return 1 - exp(-3 * x);
}

/* Kolmogorov and Smirnov's test, at a level of one in a thousand. */
static void check_distribution(const cairn_tensor *sample, double (*cdf)(double)) {
    OK(cairn_sort(stream, sample, NULL, sample, 0, false));
    const double *values = values_of(sample);
    for (int i = 0; i < MANY; i++)
        assert_true(fabs(cdf(values[i]) - (i + 0.5) / MANY) < 1.95 / sqrt(MANY));
}

TEST(real_distributions_have_their_shapes) {
    for (cairn_dtype dtype = CAIRN_FLOAT32; dtype <= CAIRN_FLOAT64; dtype++) {
        cairn_tensor sample = empty(dtype, SHAPE(MANY));
        OK(cairn_normal(stream, generator, &sample, 1, 2));
        check_distribution(&sample, normal_cdf);
        OK(cairn_uniform(stream, generator, &sample, -2, 3));
        check_distribution(&sample, uniform_cdf);
        OK(cairn_exponential(stream, generator, &sample, 3));
        check_distribution(&sample, exponential_cdf);
    }
}

/* Each of the values 0 to count - 1 within 4.5 standard deviations of its share. */
static void check_shares(const cairn_tensor *sample, const double *shares, int count) {
    const double *values = values_of(sample);
    double *seen = zeros(count);
    for (int i = 0; i < MANY; i++) {
        assert_in_range(values[i], 0, count - 1);
        seen[(int)values[i]]++;
    }
    for (int i = 0; i < count; i++)
        assert_true(fabs(seen[i] - shares[i] * MANY) <=
                    4.5 * sqrt(MANY * shares[i] * (1 - shares[i])));
}

TEST(whole_distributions_have_their_shares) {
    const double shares[] = {0.1, 0, 0.6, 0.3, 0};
    cairn_tensor sample = empty(CAIRN_INT64, SHAPE(1, MANY));
    OK(cairn_integers(stream, generator, &sample, 0, 2));
    check_shares(&sample, (const double[]){1. / 3, 1. / 3, 1. / 3}, 3);
    for (int quarters = 0; quarters <= 4; quarters++) {
        OK(cairn_bernoulli(stream, generator, &sample, cairn_real_value(quarters / 4.)));
        check_shares(&sample, (const double[]){1 - quarters / 4., quarters / 4.}, 2);
    }
    cairn_tensor weights = holding(shares, CAIRN_FLOAT32, SHAPE(1, 5));
    OK(cairn_multinomial(stream, generator, &sample, &weights, true));
    check_shares(&sample, shares, 5);
    sample = transposed(sample, 0, 1);
    weights.shape[0] = MANY;
    weights.strides[0] = 0;
    OK(cairn_multinomial(stream, generator, &sample, &weights, false));
    check_shares(&sample, shares, 5);
}

TEST(a_permutation_holds_each_position_once) {
    cairn_tensor order = empty(CAIRN_INT32, SHAPE(MANY));
    OK(cairn_permutation(stream, generator, &order));
    const double *values = values_of(&order);
    double *seen = zeros(MANY);
    int rises = 0;
    for (int i = 0; i < MANY; i++) {
        assert_true(seen[(int)values[i]]++ == 0);
        rises += i > 0 && values[i] > values[i - 1];
    }
    assert_in_range(rises, MANY / 2 - 600, MANY / 2 + 600);
}

MAIN(CASE(philox_gives_the_published_answers),
     CASE(uniform_values_are_the_top_bits_of_their_counters),
     CASE(a_value_depends_on_its_index_and_not_on_the_layout), CASE(a_seed_keeps_its_numbers),
     CASE(real_distributions_have_their_shapes), CASE(whole_distributions_have_their_shares),
     CASE(a_permutation_holds_each_position_once))
