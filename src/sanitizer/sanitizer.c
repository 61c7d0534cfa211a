#include "sanitizer/sanitizer.h"

#include <stdio.h>

#include "sanitizer/freed.h"

static cairn_history *pinned; /* those of pinned buffers */

/* NULL for a buffer with no block, or if there is no memory. */
static cairn_history *history_of(cairn_buffer *buffer) {
    cairn_block *block = buffer->block;
    if (!block || block->history)
        return block ? block->history : NULL;
    cairn_history *history = block->history = calloc(1, sizeof *history);
    if (!history) {
        cairn_sanitizer_out_of_memory();
        return NULL;
    }
    history->buffer = buffer;
    if (buffer->home == CAIRN_HOME_PINNED) {
        history->next_pinned = pinned;
        pinned = history;
    }
    return history;
}

/* A blocking copy lends pinned memory as it would any other. This makes the view the pinned
 * buffer's, if there is one. */
static cairn_history *find_lent(cairn_tensor *view) {
    const int64_t bytes = cairn_dtype_bytes(view->dtype);
    for (cairn_history *history = pinned; history; history = history->next_pinned) {
        const size_t start = (uintptr_t)view->buffer->data - (uintptr_t)history->buffer->data;
        if (start < history->buffer->size && view->buffer->size <= history->buffer->size - start) {
            view->buffer = history->buffer;
            view->offset += (int64_t)start / bytes;
            return history;
        }
    }
    return NULL;
}

typedef struct operand_use {
    cairn_history *history;
    cairn_tensor view;
    cairn_op_use use;
} operand_use;

/* False if the operand touches no memory that is tracked. */
static bool find_use(const cairn_submission *call, int index, cairn_call_site *site,
                     operand_use *out) {
    const cairn_operand *operand = &call->operands[index];
    cairn_buffer *buffer = operand->tensor.buffer;
    if (!buffer || !(operand->access & CAIRN_READ_WRITE) || cairn_view_count(&operand->tensor) == 0)
        return false;
    out->view = operand->tensor;
    out->history = buffer->home == CAIRN_HOME_CALLER ? find_lent(&out->view) : history_of(buffer);
    out->use = (cairn_op_use){site, operand->access & CAIRN_WRITE, ""};
    const char *scoped = site->is_deferred ? NULL : cairn_sanitizer_thread_scope()->name;
    const char *name = call->replayed ? call->replayed[index] : scoped ? scoped : call->name;
    snprintf(out->use.name, sizeof out->use.name, "%s", name);
    return out->history != NULL;
}

static cairn_status check_use(const operand_use *own) {
    const cairn_past_use *past =
        cairn_history_find_race(own->history, own->use.site->strand, &own->view, own->use.writes);
    if (past)
        return cairn_report_race(&own->use, &own->view, &past->use, past->bytes != NULL);
    return own->use.writes ? cairn_freed_check(own->history, &own->use, &own->view) : CAIRN_OK;
}

static cairn_status record_use(const operand_use *own) {
    return cairn_history_add(own->history, &own->use, &own->view);
}

/* Visits either the writes or the reads. */
static cairn_status visit_uses(const cairn_submission *call, cairn_call_site *site, bool writes,
                               cairn_status (*visit)(const operand_use *)) {
    operand_use own;
    for (int i = 0; i < call->count; i++)
        if (((call->operands[i].access & CAIRN_WRITE) != 0) == writes &&
            find_use(call, i, site, &own))
            CAIRN_TRY(visit(&own));
    return CAIRN_OK;
}

/* In this order, an op in place is reported and remembered as a write. */
static cairn_status check_and_record(cairn_strand *strand, const cairn_submission *call,
                                     cairn_call_site *site) {
    site->epoch = cairn_epoch_in(&strand->clock, strand);
    CAIRN_TRY(visit_uses(call, site, true, check_use));
    CAIRN_TRY(visit_uses(call, site, false, check_use));
    CAIRN_TRY(visit_uses(call, site, false, record_use));
    return visit_uses(call, site, true, record_use);
}

/* Takes over the hold on `site`, which is NULL if there was no memory for it. */
static cairn_status sanitize_at(cairn_strand *strand, const cairn_submission *call,
                                cairn_call_site *site) {
    if (!site)
        return CAIRN_NO_HEAP("the sanitizer's record of an op");
    cairn_sanitizer_lock();
    cairn_status status =
        cairn_strand_enter(strand) ? check_and_record(strand, call, site) : CAIRN_OK;
    cairn_call_site_drop(site);
    cairn_sanitizer_unlock();
    return status;
}

bool cairn_blocks_host(const cairn_submission *call) {
    for (int i = 0; i < call->count; i++) {
        const cairn_buffer *buffer = call->operands[i].tensor.buffer;
        if (buffer && buffer->home == CAIRN_HOME_CALLER)
            return true;
    }
    return false;
}

cairn_status cairn_sanitize(cairn_strand *strand, const cairn_submission *call) {
    const bool blocks = cairn_blocks_host(call);
    /* A capture refuses a call that blocks. */
    if (!strand || (blocks && strand->capture) || cairn_sanitizer_thread_scope()->is_checked)
        return CAIRN_OK;
    CAIRN_TRY(sanitize_at(strand, call, cairn_call_site_create(strand, call->replayed != NULL)));
    if (blocks)
        cairn_order_host_after_strand(strand);
    return CAIRN_OK;
}

cairn_status cairn_sanitize_deferred(cairn_strand *strand, const cairn_submission *call,
                                     const cairn_call_site *site) {
    return sanitize_at(strand, call, cairn_call_site_defer(site));
}

void cairn_sanitize_allocation(cairn_buffer *buffer, const cairn_strand *home) {
    cairn_sanitizer_lock();
    cairn_history *history = home ? history_of(buffer) : NULL;
    if (history) {
        history->home = home;
        history->capture = home->capture;
        history->birth = cairn_freed_count();
    }
    cairn_sanitizer_unlock();
}

static bool is_recorded(const cairn_history *history, const cairn_strand *strand) {
    for (int i = 0; i < history->recorded.count; i++)
        if (history->recorded.items[i] == strand)
            return true;
    return strand == history->home;
}

void cairn_sanitize_record_stream(cairn_buffer *buffer, cairn_strand *strand) {
    cairn_sanitizer_lock();
    cairn_history *history = strand ? history_of(buffer) : NULL;
    if (history && !is_recorded(history, strand) &&
        cairn_list_add(&history->recorded, strand) != CAIRN_OK)
        cairn_sanitizer_out_of_memory();
    cairn_sanitizer_unlock();
}

void cairn_sanitize_free(cairn_block *block, bool was_kept) {
    cairn_sanitizer_lock();
    cairn_history *history = block->history;
    block->history = NULL;
    if (history->buffer->home == CAIRN_HOME_PINNED) {
        cairn_history **link = &pinned;
        while (*link != history)
            link = &(*link)->next_pinned;
        *link = history->next_pinned;
    }
    if (!was_kept)
        cairn_freed_add(history);
    cairn_history_destroy(history);
    cairn_sanitizer_unlock();
}
