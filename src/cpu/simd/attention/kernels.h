/* One thread's part of attention. */
#ifndef CAIRN_CPU_SIMD_ATTENTION_KERNELS_H
#define CAIRN_CPU_SIMD_ATTENTION_KERNELS_H

#include "cpu/simd/isa.h"
#include "ir/attention.h"

/* Forward, up to so many blocks of one head share the packing of its keys and values. */
enum { CAIRN_MOST_QUERY_BLOCKS = 6 };

/* A call may take only a part of a block, with the bits of the whole. It starts at a multiple of
 * so many queries forward, or keys backward. */
enum { CAIRN_LEAST_QUERY_PART = 24, CAIRN_LEAST_KEY_PART = 32 };

typedef struct cairn_query_index {
    int64_t batch, head, query;
} cairn_query_index;

/* The keys [begin, end) that a call goes through. Forward, the blocked kernel's start where a block
 * does. */
typedef struct cairn_key_range {
    int64_t begin, end;
} cairn_key_range;

/* Float32 rows that a backward call adds to: for its queries, or for its range of keys.
 * Either `queries` or the other two may be NULL. */
typedef struct cairn_gradient_sums {
    float *queries, *keys, *values;
} cairn_gradient_sums;

/* The floats that a block of queries carries from one range of keys to the next: each query's
 * weighted sum of values, its peak and its total. */
static inline int64_t cairn_carried_floats(const cairn_op *op) {
    const int64_t *out = cairn_op_tensor(op, CAIRN_ATTENTION_OUT)->shape;
    return cairn_min(out[2], CAIRN_QUERY_BLOCK) * (out[3] + 2);
}

typedef struct cairn_attention_kernels {
    /* `backward` needs more than `add_gradients`. */
    size_t (*scratch_size)(const cairn_op *op, bool is_for_backward);
    /* With `carried` NULL, it takes all the keys and writes the results. Otherwise it takes the
     * range, and an empty range at the keys' end writes the results. */
    void (*forward)(const cairn_op *op, cairn_random_key key, cairn_query_index first,
                    int64_t queries, cairn_key_range keys, float *carried, void *scratch);
    void (*backward)(const cairn_op *op, cairn_random_key key, int64_t batch, int64_t group,
                     void *scratch);
    /* One step of `backward`, for one block of queries. */
    void (*add_gradients)(const cairn_op *op, cairn_random_key key, cairn_query_index first,
                          cairn_key_range keys, cairn_gradient_sums sums, void *scratch);
    /* Writes rows of a gradient. For keys and values, `first` has a key head and a key. */
    void (*store_gradient)(const cairn_op *op, int operand, cairn_query_index first, int64_t rows,
                           const float *sums);
} cairn_attention_kernels;

/* Decoding cuts the keys at multiples of this, which fixes its bits. Shorter spans would share
 * better among many threads, but each has a result to merge. */
enum { CAIRN_KEY_SPAN = 256 };

/* A group is a key head with the query heads that share it, counted through the batch. */
typedef struct cairn_key_span {
    int64_t group, index;
} cairn_key_span;

/* Attention for a few queries, with no dropout, and with each key and value contiguous. */
typedef struct cairn_decoding_kernels {
    size_t (*scratch_size)(const cairn_op *op);
    size_t (*partial_size)(const cairn_op *op); /* of one span's results */
    /* One past the last key that any query sees. It reads the mask. */
    int64_t (*keys_in_use)(const cairn_op *op);
    /* `next` is NULL, or the span to prefetch. */
    void (*attend_span)(const cairn_op *op, cairn_key_span span, const cairn_key_span *next,
                        int64_t in_use, float *partial, void *scratch);
    /* Writes a group's outputs from the results of its first `spans` spans, at least one. */
    void (*merge_spans)(const cairn_op *op, int64_t group, float *partials, int64_t spans);

    /* The same bits in three steps, which keep one `merged` result for a group, and not one for
     * each span. First each span raises its peaks, which reads no value. Then each span's result is
     * added, in order. Span 0 starts either step afresh. */
    void (*raise_peaks)(const cairn_op *op, cairn_key_span span, float *merged, float *partial,
                        void *scratch);
    void (*add_span)(const cairn_op *op, cairn_key_span span, float *merged, const float *partial);
    void (*finish_group)(const cairn_op *op, int64_t group, float *merged);
} cairn_decoding_kernels;

#endif
