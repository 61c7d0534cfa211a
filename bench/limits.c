/* Loops that only read memory, or only multiply and add, as fast as the machine can. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64), aligned(8)));

#if defined(__AVX512F__)
typedef float vector __attribute__((vector_size(64)));
#elif defined(__AVX__)
typedef float vector __attribute__((vector_size(32)));
#else
typedef float vector __attribute__((vector_size(16)));
#endif

/* Enough to hide an FMA's latency, and few enough to stay in sixteen registers. */
enum { CHAINS = 12 };

uint64_t read_all(const void *data, size_t size, size_t streams);
double multiply_all(size_t rounds, float factor);

/* The streams lie far apart, and are walked side by side. */
uint64_t read_all(const void *data, size_t size, size_t streams) {
    const line *lines = data;
    size_t length = size / sizeof(line) / streams;
    uint64_t seen = 0;
    for (size_t i = 0; i < length; i++)
        for (size_t stream = 0; stream < streams; stream++)
            seen |= lines[stream * length + i][0];
    return seen;
}

/* Gives the count of operations. `factor` is between 0 and 1, so every sum stays positive. */
double multiply_all(size_t rounds, float factor) {
    vector sums[CHAINS];
    for (int i = 0; i < CHAINS; i++)
        sums[i] = (vector){0} + (float)i;
    for (size_t round = 0; round < rounds; round++)
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++)
            sums[i] = sums[i] * factor + factor;
    for (int i = 1; i < CHAINS; i++)
        sums[0] += sums[i];
    float total = 0;
    for (size_t lane = 0; lane < sizeof(vector) / sizeof(float); lane++)
        total += sums[0][lane];
    return total > 0 ? 2.0 * (double)rounds * sizeof sums / sizeof(float) : 0;
}
