/* Attention for serving, for the PyTorch adapter. Like private.h, this header is not installed. */
#ifndef CAIRN_PRIVATE_ATTENTION_H
#define CAIRN_PRIVATE_ATTENTION_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* Which positions of an axis each sequence has. With neither `tensor` nor `ends`, it has all. */
typedef struct cairn_lengths {
    /* int32 or int64, and read when the op runs: [sequences] ends, or [sequences, 2] starts and
     * ends. */
    const cairn_tensor *tensor;
    /* Or `count` ends, which the call checks and copies, so that a graph keeps them. */
    const int64_t *ends;
    int64_t count;
    /* Each sequence starts where the one before ends, and not at 0. An end of 0 is an empty one. */
    bool is_packed;
} cairn_lengths;

/* Keys or values: [blocks, groups, block size, width], or with the width in two axes. They have the
 * query's dtype, or are int8 codes that stand for (code + offset) * scale. */
typedef struct cairn_cache {
    const cairn_tensor *data;
    /* NULL, or floating [blocks, groups, block size, width], with 1 for any axis that they share.
     */
    const cairn_tensor *scales, *offsets;
} cairn_cache;

/* Attention for sequences of different lengths, whose keys and values are read where they lie.
 * Sequence s has its queries in batch item s, or if they are packed in the only one. Without a
 * table, the same goes for its keys and the blocks. */
typedef struct cairn_paged_attention {
    const cairn_tensor *query; /* [batch, heads, queries, width] */
    cairn_cache key, value;
    /* Both NULL, or more of the width of each query and each key, which lies apart. */
    const cairn_tensor *query_rope, *key_rope;
    /* NULL, or int32 or int64 [sequences, any]: each sequence's blocks, in order. Only the entries
     * and the keys that some query may see are read. */
    const cairn_tensor *table;
    cairn_lengths queries, keys;
    /* The scales' and offsets' axes are sequences and their keys, in place of blocks and slots. */
    bool scales_follow_sequences;
    /* NULL, or [sequences, heads, queries, keys], where the first three may be 1 and the last two
     * longer than is needed. Packed sequences each read it from its corner. A floating mask is
     * added to the scaled scores; any other hides a key where it is not 0. */
    const cairn_tensor *mask;
    const cairn_tensor
        *sinks; /* NULL, or floating [heads]: the score of one more key, of value 0 */
    double scale;
    /* A sequence's query i sees its keys from i - before to i + after. With `aligns_ends` those are
     * shifted so that the last query is level with the last key. */
    int64_t before, after;
    bool aligns_ends;

    /* A query that sees no key, or is in no sequence, gives 0 and -infinity. */
    const cairn_tensor *out;       /* floating [batch, heads, queries, value width] */
    const cairn_tensor *logsumexp; /* NULL, or float32 [batch, heads, queries] */
} cairn_paged_attention;

/* When the op runs, a length that does not fit gives CAIRN_INVALID_ARGUMENT, and a block that the
 * cache lacks CAIRN_OUT_OF_RANGE. */
CAIRN_API cairn_status cairn_paged_attention_forward(cairn_stream *stream,
                                                     const cairn_paged_attention *attention);

CAIRN_END_DECLS
#endif
