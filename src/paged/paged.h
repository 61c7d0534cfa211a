/* Running ops while the pager is on. An op that would take too much of the budget runs in pieces,
 * which give the bits that it would give whole.
 *
 * A task's ops pass through here twice, and are cut alike: first to fill in its access_plan, and
 * then to run. */
#ifndef CAIRN_PAGED_PAGED_H
#define CAIRN_PAGED_PAGED_H

#include "ir/trace.h"
#include "memory/allocator.h"
#include "memory/pager/access_plan.h"
#include "memory/pager/holds.h"

typedef struct cairn_pass {
    cairn_access_plan *access_plan;
    cairn_pool *scratch; /* NULL on the first pass */
    int64_t room;        /* pages */
    int64_t most;        /* that any piece of the first pass needs */
    bool has_written;
    bool overwrites_data; /* so once it has written, stopping would lose something */
    const cairn_op *op;   /* in hand; NULL for a whole step */
    /* A kernel runs all its pieces although a check fails, as it runs all its points. */
    cairn_status failed_check;
    char check_message[CAIRN_MESSAGE_SIZE];
    cairn_residency_policy policy;
    cairn_working_set needs; /* of the piece in hand */
} cairn_pass;

void cairn_pass_begin(cairn_pass *pass, cairn_access_plan *access_plan, cairn_pool *scratch,
                      bool may_overrun);

void cairn_pass_end(cairn_pass *pass);

cairn_status cairn_pass_op(cairn_pass *pass, const cairn_op *op);

/* A step that must be cut runs its nodes one by one, through the interpreter. If it fails, each
 * node's status says whether that one did. */
cairn_status cairn_pass_step(cairn_pass *pass, cairn_node *step);

/* Paged memory for the pass's own use, which ends with cairn_buffer_free. On the first pass, and
 * for no bytes, it is NULL. */
cairn_status cairn_pass_allocate(const cairn_pass *pass, size_t size, cairn_buffer **out);

#endif
