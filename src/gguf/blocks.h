/* GGML's types, and how their blocks come apart into codes and scales. No value changes. */
#ifndef CAIRN_GGUF_BLOCKS_H
#define CAIRN_GGUF_BLOCKS_H

#include <string.h>

#include "cpu/simd/maths.h"
#include "ir/quantized.h"

/* By GGML's numbers. */
typedef enum cairn_gguf_type {
    GGUF_F32 = 0,
    GGUF_F16 = 1,
    GGUF_Q4_0 = 2,
    GGUF_Q4_1 = 3,
    GGUF_Q5_0 = 6,
    GGUF_Q5_1 = 7,
    GGUF_Q8_0 = 8,
    GGUF_Q2_K = 10,
    GGUF_Q3_K = 11,
    GGUF_Q4_K = 12,
    GGUF_Q5_K = 13,
    GGUF_Q6_K = 14,
    GGUF_IQ4_NL = 20,
    GGUF_IQ4_XS = 23,
    GGUF_BF16 = 30,
    GGUF_MXFP4 = 39,
    GGUF_TYPE_COUNT
} cairn_gguf_type;

/* A block is one group of `format`, which says what its codes stand for. A float is a block of one
 * column, with a scale and no code. */
typedef struct cairn_gguf_block {
    int bytes;        /* 0 for an unknown type */
    bool is_packable; /* the kernels take the format, and it is about as small as the file's */
    cairn_weight_format format;
} cairn_gguf_block;

static const cairn_gguf_block cairn_gguf_blocks[GGUF_TYPE_COUNT] = {
    [GGUF_F32] = {4, false, {0, 1, 0, CAIRN_FLOAT32, false, false}},
    [GGUF_F16] = {2, false, {0, 1, 0, CAIRN_FLOAT16, false, false}},
    [GGUF_BF16] = {2, false, {0, 1, 0, CAIRN_BFLOAT16, false, false}},
    [GGUF_Q4_0] = {18, true, {4, 32, 0, CAIRN_FLOAT16, false, false}},
    [GGUF_Q4_1] = {20, true, {4, 32, 0, CAIRN_FLOAT16, true, false}},
    [GGUF_Q5_0] = {22, true, {5, 32, 0, CAIRN_FLOAT16, false, false}},
    [GGUF_Q5_1] = {24, true, {5, 32, 0, CAIRN_FLOAT16, true, false}},
    [GGUF_Q8_0] = {34, true, {8, 32, 0, CAIRN_FLOAT16, false, false}},
    [GGUF_Q2_K] = {84, false, {2, 256, 16, CAIRN_FLOAT16, true, false}},
    [GGUF_Q3_K] = {110, false, {3, 256, 16, CAIRN_FLOAT16, false, false}},
    [GGUF_Q4_K] = {144, true, {4, 256, 32, CAIRN_FLOAT16, true, false}},
    [GGUF_Q5_K] = {176, true, {5, 256, 32, CAIRN_FLOAT16, true, false}},
    [GGUF_Q6_K] = {210, true, {6, 256, 16, CAIRN_FLOAT16, false, false}},
    [GGUF_IQ4_NL] = {18, false, {8, 32, 0, CAIRN_FLOAT16, false, false}},
    [GGUF_IQ4_XS] = {136, false, {8, 256, 32, CAIRN_FLOAT16, false, false}},
    [GGUF_MXFP4] = {17, false, {8, 32, 0, CAIRN_BFLOAT16, false, false}}};

static inline int64_t cairn_gguf_row_bytes(cairn_gguf_type type, int64_t columns) {
    return columns / cairn_gguf_blocks[type].format.group * cairn_gguf_blocks[type].bytes;
}

enum { CHUNK_WORDS = CAIRN_CHUNK / 8 };
#define EACH_BYTE(value) (UINT64_C(0x0101010101010101) * (value))

/* 32 columns of one row. A subscale and a suboffset are given for each half. */
typedef struct cairn_gguf_chunk {
    uint64_t codes[CHUNK_WORDS]; /* a byte each */
    uint16_t scale, offset;      /* the block's, as bits of the format's scale type */
    int8_t subscales[2], suboffsets[2];
} cairn_gguf_chunk;

ALWAYS_INLINE uint16_t half_at(const uint8_t *bytes) {
    uint16_t half;
    memcpy(&half, bytes, sizeof half);
    return half;
}

/* The field of `bits` bits at `shift`, in each of eight bytes. */
ALWAYS_INLINE uint64_t fields_at(const uint8_t *bytes, int64_t shift, int bits) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word >> shift & EACH_BYTE((1U << bits) - 1);
}

/* Puts a field of each of 32 bytes into the codes, from their bit `place` up. */
ALWAYS_INLINE void add_fields(cairn_gguf_chunk *chunk, const uint8_t *bytes, int64_t shift,
                              int bits, int place) {
    for (int64_t i = 0; i < CHUNK_WORDS; i++)
        chunk->codes[i] |= fields_at(bytes + 8 * i, shift, bits) << place;
}

/* The low nibbles of 16 bytes, and then their high ones. */
ALWAYS_INLINE void set_nibbles(cairn_gguf_chunk *chunk, const uint8_t *bytes) {
    for (int64_t i = 0; i < CHUNK_WORDS; i++)
        chunk->codes[i] = fields_at(bytes + i % 2 * 8, i / 2 * 4, 4);
}

/* A mask of 32 fifth bits, and then the nibbles. */
ALWAYS_INLINE void set_five_bits(cairn_gguf_chunk *chunk, const uint8_t *bytes) {
    set_nibbles(chunk, bytes + 4);
    for (int64_t i = 0; i < CHUNK_WORDS; i++) {
        uint64_t spread = EACH_BYTE(bytes[i]) & UINT64_C(0x8040201008040201);
        chunk->codes[i] |= ((spread + EACH_BYTE(0x7F)) & EACH_BYTE(0x80)) >> 3;
    }
}

/* Nibbles that choose among 16 levels, which become 8-bit codes. */
ALWAYS_INLINE void set_levels(cairn_gguf_chunk *chunk, const uint8_t *bytes, const int8_t *levels) {
    uint8_t codes[CAIRN_CHUNK];
    for (int i = 0; i < CAIRN_CHUNK / 2; i++) {
        codes[i] = (uint8_t)(levels[bytes[i] & 15] + 128);
        codes[i + CAIRN_CHUNK / 2] = (uint8_t)(levels[bytes[i] >> 4] + 128);
    }
    memcpy(chunk->codes, codes, sizeof codes);
}

/* A scale, and then a minimum, which is subtracted where an offset is added. */
ALWAYS_INLINE void set_scale_and_minimum(cairn_gguf_chunk *chunk, const uint8_t *bytes) {
    chunk->scale = half_at(bytes);
    chunk->offset = half_at(bytes + 2) ^ 0x8000;
}

ALWAYS_INLINE void decode_q2_k(cairn_gguf_chunk *chunk, const uint8_t *block, int64_t index) {
    add_fields(chunk, block + 16 + index / 4 * 32, index % 4 * 2, 2, 0);
    set_scale_and_minimum(chunk, block + 80);
    for (int64_t half = 0; half < 2; half++) {
        chunk->subscales[half] = (int8_t)(block[2 * index + half] & 15);
        chunk->suboffsets[half] = (int8_t)(block[2 * index + half] >> 4);
    }
}

ALWAYS_INLINE void decode_q3_k(cairn_gguf_chunk *chunk, const uint8_t *block, int64_t index) {
    add_fields(chunk, block + 32 + index / 4 * 32, index % 4 * 2, 2, 0);
    add_fields(chunk, block, index, 1, 2);
    chunk->scale = half_at(block + 108);
    for (int64_t half = 0; half < 2; half++) {
        int64_t i = 2 * index + half;
        int low = block[96 + i % 8] >> (i / 8 * 4) & 15;
        int high = block[104 + i % 4] >> (i / 4 * 2) & 3;
        chunk->subscales[half] = (int8_t)(low + 16 * high - 32);
    }
}

/* Q4_K and Q5_K have eight 6-bit subscales and minima in 12 bytes. The last four of each lend their
 * top two bits to the bytes of the first four. */
ALWAYS_INLINE void decode_q4_k(cairn_gguf_chunk *chunk, const uint8_t *block,
                               const uint8_t *nibbles, int64_t index) {
    add_fields(chunk, nibbles + index / 2 * 32, index % 2 * 4, 4, 0);
    set_scale_and_minimum(chunk, block);
    const uint8_t *own = block + 4 + index % 4;
    int subscale = index < 4 ? own[0] & 63 : (own[8] & 15) | own[0] >> 6 << 4;
    int minimum = index < 4 ? own[4] & 63 : own[8] >> 4 | own[4] >> 6 << 4;
    chunk->subscales[0] = chunk->subscales[1] = (int8_t)subscale;
    chunk->suboffsets[0] = chunk->suboffsets[1] = (int8_t)minimum;
}

ALWAYS_INLINE void decode_q6_k(cairn_gguf_chunk *chunk, const uint8_t *block, int64_t index) {
    add_fields(chunk, block + index / 4 * 64 + index % 2 * 32, index % 4 / 2 * 4, 4, 0);
    add_fields(chunk, block + 128 + index / 4 * 32, index % 4 * 2, 2, 4);
    memcpy(chunk->subscales, block + 192 + 2 * index, 2);
    chunk->scale = half_at(block + 208);
}

static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

ALWAYS_INLINE void decode_iq4_xs(cairn_gguf_chunk *chunk, const uint8_t *block, int64_t index) {
    set_levels(chunk, block + 8 + index * 16, iq4_levels);
    chunk->scale = half_at(block);
    int low = block[4 + index / 2] >> (index % 2 * 4) & 15;
    int high = half_at(block + 2) >> (index * 2) & 3;
    chunk->subscales[0] = chunk->subscales[1] = (int8_t)(low + 16 * high - 32);
}

/* The levels are twice the 4-bit floats, so the scale is 2^(exponent - 128). */
ALWAYS_INLINE void decode_mxfp4(cairn_gguf_chunk *chunk, const uint8_t *block) {
    static const int8_t levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    set_levels(chunk, block + 1, levels);
    chunk->scale = (uint16_t)(block[0] < 2 ? 0x20 << block[0] : (block[0] - 1) << 7);
}

/* The types whose blocks are one chunk, and start with its scale. */
ALWAYS_INLINE void decode_small(cairn_gguf_chunk *chunk, cairn_gguf_type type,
                                const uint8_t *block) {
    const cairn_weight_format *format = &cairn_gguf_blocks[type].format;
    const uint8_t *codes = block + (format->has_offsets ? 4 : 2);
    chunk->scale = half_at(block);
    chunk->offset = format->has_offsets ? half_at(block + 2) : 0;
    if (type == GGUF_IQ4_NL)
        set_levels(chunk, codes, iq4_levels);
    else if (format->bits == 4)
        set_nibbles(chunk, codes);
    else if (format->bits == 5)
        set_five_bits(chunk, codes);
    else
        for (int64_t i = 0; i < CHUNK_WORDS; i++)
            chunk->codes[i] = fields_at(codes + 8 * i, 0, 8) ^ EACH_BYTE(0x80);
}

/* The chunk of this number in a row of a quantised type. */
ALWAYS_INLINE cairn_gguf_chunk cairn_gguf_decode(cairn_gguf_type type, const uint8_t *row,
                                                 uint32_t number) {
    const bool is_small = cairn_gguf_blocks[type].format.group == CAIRN_CHUNK;
    const int64_t index = number % 8;
    const uint8_t *block =
        row + (int64_t)(is_small ? number : number / 8) * cairn_gguf_blocks[type].bytes;
    cairn_gguf_chunk chunk = {.subscales = {1, 1}, .suboffsets = {1, 1}};
    switch (type) {
    case GGUF_Q2_K:
        decode_q2_k(&chunk, block, index);
        break;
    case GGUF_Q3_K:
        decode_q3_k(&chunk, block, index);
        break;
    case GGUF_Q4_K:
        decode_q4_k(&chunk, block, block + 16, index);
        break;
    case GGUF_Q5_K:
        decode_q4_k(&chunk, block, block + 48, index);
        add_fields(&chunk, block + 16, index, 1, 4);
        break;
    case GGUF_Q6_K:
        decode_q6_k(&chunk, block, index);
        break;
    case GGUF_IQ4_XS:
        decode_iq4_xs(&chunk, block, index);
        break;
    case GGUF_MXFP4:
        decode_mxfp4(&chunk, block);
        break;
    default:
        decode_small(&chunk, type, block);
    }
    return chunk;
}

#endif
