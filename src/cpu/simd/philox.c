/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
 *
 * The key is the seed. Counter words 2 and 3 are the offset divided by 4. Elements come in groups
 * of 64, which 16 counters fill with no shuffling at any vector width: element i is output word i /
 * 16 % 4 of the counter whose words 0 and 1 are i / 64 * 16 + i % 16. Stored seeds depend on this
 * layout, so it must not change. */
#include "cpu/simd/parts.h"

enum {
    ROUNDS = 10,
    GROUP_COUNTERS = 16,
    GROUP = 4 * GROUP_COUNTERS,
    /* A round's multiplications wait on the round before, so two vectors go side by side. */
    WAYS = 2,
    BATCH = WAYS * GROUP
};

ALWAYS_INLINE void run_rounds(vec_bits words[WAYS][4], uint64_t seed) {
    uint32_t keys[2] = {(uint32_t)seed, (uint32_t)(seed >> 32)};
    UNROLLED for (int round = 0; round < ROUNDS; round++) {
        UNROLLED for (int way = 0; way < WAYS; way++) {
            vec_bits *x = words[way];
            vec_bits high[2];
            vec_bits low[2];
            vec_multiply_wide(x[0], 0xD2511F53U, &high[0], &low[0]);
            vec_multiply_wide(x[2], 0xCD9E8D57U, &high[1], &low[1]);
            x[0] = high[1] ^ x[1] ^ keys[0];
            x[1] = low[1];
            x[2] = high[0] ^ x[3] ^ keys[1];
            x[3] = low[0];
        }
        keys[0] += 0x9E3779B9U;
        keys[1] += 0xBB67AE85U;
    }
}

void ISA(philox)(uint32_t *out, uint64_t seed, uint64_t high_words, uint64_t first_group) {
    static const uint32_t steps[GROUP_COUNTERS] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                   8, 9, 10, 11, 12, 13, 14, 15};
    const vec_bits zero = {0};
    for (size_t lane = 0; lane < GROUP_COUNTERS; lane += VEC_LANES) {
        vec_bits words[WAYS][4];
        vec_bits step;
        memcpy(&step, steps + lane, sizeof step);
        UNROLLED for (uint64_t way = 0; way < WAYS; way++) {
            uint64_t counter = (first_group + way) * GROUP_COUNTERS;
            words[way][0] = step + (uint32_t)counter;
            words[way][1] = zero + (uint32_t)(counter >> 32);
            words[way][2] = zero + (uint32_t)high_words;
            words[way][3] = zero + (uint32_t)(high_words >> 32);
        }
        run_rounds(words, seed);
        UNROLLED for (size_t i = 0; i < (size_t)WAYS * 4; i++)
            vec_store((float *)out + i * GROUP_COUNTERS + lane, (vec)words[i / 4][i % 4]);
    }
}

void ISA(random_bits)(uint32_t *out, cairn_random_key key, uint64_t index, int64_t count) {
    while (count > 0) {
        int64_t skipped = (int64_t)(index % GROUP);
        int64_t taken = cairn_min(BATCH - skipped, count);
        if (taken == BATCH) {
            ISA(philox)(out, key.seed, key.offset / 4, index / GROUP);
        } else {
            uint32_t batch[BATCH];
            ISA(philox)(batch, key.seed, key.offset / 4, index / GROUP);
            memcpy(out, batch + skipped, (size_t)taken * sizeof *out);
        }
        out += taken;
        index += (uint64_t)taken;
        count -= taken;
    }
}
