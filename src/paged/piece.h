/* One piece of work: holding what it needs, and running it. */
#ifndef CAIRN_PAGED_PIECE_H
#define CAIRN_PAGED_PIECE_H

#include "base/pages.h"
#include "paged/paged.h"

typedef cairn_status (*cairn_piece_runner)(void *context, void *workspace);

typedef struct cairn_piece {
    cairn_piece_runner run;
    void *context;
    size_t workspace;
    /* What carries sums from piece to piece: its size, and on the second pass its memory. */
    size_t carried_size;
    cairn_buffer *carried;
    bool is_unforeseen; /* the first pass could not know of it */
    bool keeps_outputs; /* if it fails, or is the only piece to run, they are as they were */
} cairn_piece;

static inline int64_t cairn_pages_for(size_t size) {
    return (int64_t)((size + CAIRN_HUGE_PAGE - 1) / CAIRN_HUGE_PAGE);
}

/* The pass's needs are those of the piece's operands. They are used up. */
cairn_status cairn_do_piece(cairn_pass *pass, cairn_piece piece);

/* Settles the pass's needs, and counts the pages that they would take from its room. */
cairn_status cairn_count_needs(cairn_pass *pass, int64_t *pages);

/* Bit i: the op writes all the bytes that operand i spans, and reads none of them. */
uint32_t cairn_overwritten_operands(const cairn_op *op);

/* Leaves out the operands in `skipped`. */
void cairn_add_operands(cairn_pass *pass, const cairn_op *op, uint32_t overwritten,
                        uint32_t skipped);

/* On the second pass, saves those operands from being fetched. */
void cairn_discard_operands(cairn_pass *pass, const cairn_op *op, uint32_t overwritten);

#endif
