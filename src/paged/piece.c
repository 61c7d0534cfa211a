#include "paged/piece.h"

#include <stdio.h>

#include "ir/footprint.h"
#include "ir/taint.h"
#include "memory/pager/pager.h"

/* Only a host call has more, and its masks are empty. */
enum { MASKED_OPERANDS = 32 };

static bool is_in(uint32_t mask, int operand) {
    return operand < MASKED_OPERANDS && (mask >> operand & 1);
}

void cairn_pass_begin(cairn_pass *pass, cairn_access_plan *access_plan, cairn_pool *scratch,
                      bool may_overrun) {
    *pass = (cairn_pass){
        .access_plan = access_plan,
        .scratch = scratch,
        .room = cairn_pager_room(),
        .policy = {.task = cairn_access_plan_task(access_plan), .may_overrun = may_overrun}};
}

void cairn_pass_end(cairn_pass *pass) {
    cairn_working_set_clear(&pass->needs);
}

/* A small block never crosses a page. Large ones of whole pages all start on one. */
cairn_status cairn_pass_allocate(const cairn_pass *pass, size_t size, cairn_buffer **out) {
    *out = NULL;
    if (!pass->scratch || size == 0)
        return CAIRN_OK;
    if (size > CAIRN_SMALL_BLOCK)
        size = (size_t)cairn_pages_for(size) * CAIRN_HUGE_PAGE;
    return cairn_pool_allocate_at_once(pass->scratch, size, out);
}

cairn_status cairn_count_needs(cairn_pass *pass, int64_t *pages) {
    CAIRN_TRY(cairn_working_set_settle(&pass->needs));
    *pages = cairn_unpinned_pages(&pass->needs);
    return CAIRN_OK;
}

static cairn_status foresee(cairn_pass *pass, const cairn_piece *piece) {
    int64_t pages = 0;
    CAIRN_TRY(cairn_count_needs(pass, &pages));
    pages += cairn_pages_for(piece->workspace) + cairn_pages_for(piece->carried_size);
    pass->most = cairn_max(pass->most, pages);
    return piece->is_unforeseen ? CAIRN_OK : cairn_access_plan_add(pass->access_plan, &pass->needs);
}

static void add_whole(cairn_pass *pass, const cairn_buffer *buffer) {
    if (buffer)
        cairn_working_set_add_bytes(&pass->needs, buffer, (cairn_extent){0, (int64_t)buffer->size},
                                    CAIRN_READ_WRITE);
}

static cairn_status run(cairn_pass *pass, const cairn_piece *piece, cairn_buffer *workspace) {
    add_whole(pass, workspace);
    add_whole(pass, piece->carried);
    CAIRN_TRY(cairn_working_set_settle(&pass->needs));
    pass->policy.may_overrun |= pass->has_written && pass->overwrites_data;
    CAIRN_TRY(cairn_hold(&pass->needs, &pass->policy));
    if (!piece->is_unforeseen)
        cairn_access_plan_pass(pass->access_plan);
    cairn_status status = piece->run(piece->context, workspace ? workspace->data : NULL);
    pass->has_written |= !piece->keeps_outputs;
    cairn_release(&pass->needs);
    if (!pass->op || !cairn_is_failed_check(pass->op, status))
        return status;
    pass->failed_check = status;
    snprintf(pass->check_message, sizeof pass->check_message, "%s", cairn_last_error());
    return CAIRN_OK;
}

cairn_status cairn_do_piece(cairn_pass *pass, cairn_piece piece) {
    cairn_buffer *workspace = NULL;
    cairn_status status = cairn_pass_allocate(pass, piece.workspace, &workspace);
    if (status == CAIRN_OK)
        status = pass->scratch ? run(pass, &piece, workspace) : foresee(pass, &piece);
    cairn_buffer_free(workspace);
    cairn_working_set_reset(&pass->needs);
    return status;
}

uint32_t cairn_overwritten_operands(const cairn_op *op) {
    uint32_t mask = 0;
    if (op->opcode == CAIRN_OP_HOST_CALL || op->opcode == CAIRN_OP_SCATTER)
        return mask;
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        bool is_so = op->operands[i].access == CAIRN_WRITE && cairn_view_count(view) > 0 &&
                     view->buffer->paged && cairn_footprint_of(view).rank == 0;
        for (int k = 0; is_so && k < op->operand_count; k++)
            is_so = !(op->operands[k].access & CAIRN_READ) ||
                    !cairn_views_may_overlap(view, cairn_op_tensor(op, k));
        mask |= (uint32_t)is_so << i;
    }
    return mask;
}

void cairn_add_operands(cairn_pass *pass, const cairn_op *op, uint32_t overwritten,
                        uint32_t skipped) {
    for (int i = 0; i < op->operand_count; i++)
        if (cairn_op_has(op, i) && !is_in(skipped, i))
            cairn_working_set_add(&pass->needs, cairn_op_tensor(op, i),
                                  is_in(overwritten, i) ? CAIRN_WRITE
                                                        : op->operands[i].access | CAIRN_READ);
}

void cairn_discard_operands(cairn_pass *pass, const cairn_op *op, uint32_t overwritten) {
    for (int i = 0; pass->scratch && i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        if (is_in(overwritten, i))
            pass->has_written |= cairn_discard(view->buffer, cairn_view_extent(view));
    }
}
