/* Reading a packed weight's panels. A vector's lanes are rows of a panel. */
#ifndef CAIRN_CPU_SIMD_QUANTIZED_PANEL_H
#define CAIRN_CPU_SIMD_QUANTIZED_PANEL_H

#include "cpu/simd/dots.h"
#include "cpu/simd/parts.h"
#include "ir/quantized.h"

enum { PANEL_VECTORS = CAIRN_PANEL_ROWS / VEC_LANES, VEC_BYTES = VEC_LANES * 4 };

/* A chunk's place in any panel of a weight, as offsets in bytes. */
typedef struct chunk_place {
    int64_t group, chunk;
    int64_t left; /* chunks in the group, with this one */
} chunk_place;

ALWAYS_INLINE chunk_place place_of_chunk(const cairn_panel_layout *layout, int64_t chunk) {
    int64_t within = chunk % layout->chunks_per_group;
    int64_t group =
        chunk / layout->chunks_per_group * layout->group_header + (chunk - within) * layout->chunk;
    return (chunk_place){group, group + layout->group_header + within * layout->chunk,
                         layout->chunks_per_group - within};
}

ALWAYS_INLINE void next_chunk(chunk_place *place, const cairn_panel_layout *layout) {
    place->chunk += layout->chunk;
    if (--place->left == 0)
        *place = (chunk_place){place->chunk, place->chunk + layout->group_header,
                               layout->chunks_per_group};
}

/* Defines a function that gives quad `quad` of a chunk, for the rows whose codes start at `codes`.
 */
#define DEFINE_QUAD_READER(name, type)                                                             \
    ALWAYS_INLINE type name(const char *codes, int64_t quad, int bits) {                           \
        type low;                                                                                  \
        type high;                                                                                 \
        memcpy(&low, codes + (bits == 8 ? quad : quad / 2) * CAIRN_QUAD_BYTES, sizeof low);        \
        if (bits == 8)                                                                             \
            return low;                                                                            \
        low = low >> (quad % 2 * 4) & 0x0F0F0F0F;                                                  \
        if (bits == 4)                                                                             \
            return low;                                                                            \
        memcpy(&high, codes + (bits == 5 ? 4 : 4 + quad / 4) * CAIRN_QUAD_BYTES, sizeof high);     \
        int64_t from = bits == 5 ? quad : quad % 4 * 2;                                            \
        high = from > 4 ? high >> (from - 4) : high << (4 - from);                                 \
        return low | (high & (bits == 5 ? 0x10101010 : 0x30303030));                               \
    }

DEFINE_QUAD_READER(read_quads, vec_bits)
DEFINE_QUAD_READER(read_quad, uint32_t)

/* Calls function(arguments..., bits) with the bits as a constant, so that it is specialised. */
#define WITH_BITS(bits, function, ...)                                                             \
    ((bits) == 4   ? function(__VA_ARGS__, 4)                                                      \
     : (bits) == 8 ? function(__VA_ARGS__, 8)                                                      \
     : (bits) == 6 ? function(__VA_ARGS__, 6)                                                      \
                   : function(__VA_ARGS__, 5))

/* Adding this to a float of less than 2^22 rounds it to an integer, which is then in the low bits.
 */
#define ROUNDER 0x1.8p23F

ALWAYS_INLINE vec vec_round(vec value) {
    return value + ROUNDER - ROUNDER;
}

ALWAYS_INLINE vec vec_choose(vec_ints condition, vec when_true, vec when_false) {
    return (vec)(((vec_ints)when_true & condition) | ((vec_ints)when_false & ~condition));
}

/* A rotation flips these signs and then applies Sylvester's Hadamard matrix, unscaled. The signs
 * keep a chunk's mean from landing on one value. */
ALWAYS_INLINE float rotation_sign(int64_t column) {
    return ((column & 3) == 3) != ((column & 12) == 12) ? -1.0F : 1.0F;
}

/* The Hadamard transform across `count` vectors, in each lane. */
ALWAYS_INLINE void butterflies(vec *values, int count) {
    UNROLLED for (int round = 0; round < __builtin_ctz((unsigned)count); round++) {
        UNROLLED for (int i = 0; i < count; i++) {
            if (i >> round & 1)
                continue;
            vec other = values[i | 1 << round];
            values[i | 1 << round] = values[i] - other;
            values[i] += other;
        }
    }
}

/* cairn_quantized_kernels, in isa.h, says what these do. */
void ISA(quantize_activations)(cairn_activations *out, cairn_matrix row, int64_t columns,
                               const cairn_weight_format *format);
void ISA(dequantize_row)(cairn_matrix out, const char *panel, int64_t row, int64_t columns,
                         const cairn_weight_format *format);
bool ISA(quantize_panel)(char *panel, cairn_matrix values, int64_t rows, int64_t columns,
                         const cairn_weight_format *format, void *scratch);
bool ISA(pack_panel)(char *panel, const cairn_matrix *lists, int64_t rows, int64_t columns,
                     const cairn_weight_format *format);

#endif
