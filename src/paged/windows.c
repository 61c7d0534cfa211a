#include "paged/windows.h"

#include "memory/pager/pager.h"

enum { SMALL_TABLE_PAGES = 2 };

typedef struct window {
    cairn_cutter *cutter;
    cairn_extent bytes; /* of the table's buffer */
    atomic_bool *picked;
} window;

bool cairn_needs_windows(const cairn_op *op) {
    if (op->opcode != CAIRN_OP_GATHER && op->opcode != CAIRN_OP_SCATTER)
        return false;
    const cairn_tensor *table = cairn_op_tensor(op, CAIRN_INDEXED_TABLE);
    return table->buffer && table->buffer->paged && cairn_view_pages(table) > SMALL_TABLE_PAGES;
}

static cairn_status find_picks(void *context, void *workspace) {
    (void)workspace;
    const window *self = context;
    return cairn_cpu_find_picks(&self->cutter->piece, self->cutter->launch, self->bytes.begin,
                                self->picked);
}

static cairn_status run_window(void *context, void *workspace) {
    (void)workspace;
    const window *self = context;
    cairn_cpu_run_window(&self->cutter->piece, self->cutter->launch, self->bytes);
    return CAIRN_OK;
}

static void add_list_and_indices(const cairn_cutter *cutter) {
    cairn_add_operands(cutter->pass, &cutter->piece, cutter->overwritten, cutter->windowed);
}

static cairn_status do_windows(window *self, cairn_extent extent, int64_t pages, int64_t most) {
    const int64_t size = CAIRN_HUGE_PAGE;
    cairn_cutter *cutter = self->cutter;
    const cairn_operand *table = &cutter->operands[CAIRN_INDEXED_TABLE];
    int64_t base = self->bytes.begin;
    for (int64_t page = 0; page < pages;) {
        int64_t taken = 0;
        self->bytes.begin = base + page * size;
        for (; page < pages && taken < most; page++) {
            if (!atomic_load_explicit(&self->picked[page], memory_order_relaxed))
                continue;
            cairn_extent own = {cairn_max(base + page * size, extent.begin),
                                cairn_min(base + (page + 1) * size, extent.end)};
            cairn_working_set_add_bytes(&cutter->pass->needs, table->tensor.buffer, own,
                                        table->access | CAIRN_READ);
            taken++;
        }
        self->bytes.end = base + page * size;
        if (taken == 0)
            break;
        add_list_and_indices(cutter);
        CAIRN_TRY(
            cairn_do_piece(cutter->pass, (cairn_piece){run_window, self, .is_unforeseen = true}));
        cutter->pass->policy.may_overrun |= (table->access & CAIRN_WRITE) != 0;
    }
    return CAIRN_OK;
}

cairn_status cairn_do_in_windows(cairn_cutter *self, int64_t others) {
    cairn_pass *pass = self->pass;
    const cairn_tensor *table = cairn_op_tensor(&self->piece, CAIRN_INDEXED_TABLE);
    cairn_extent extent = cairn_view_extent(table);
    int64_t lead = (int64_t)((uintptr_t)(table->buffer->data + extent.begin) % CAIRN_HUGE_PAGE);
    int64_t pages = cairn_pages_for((size_t)(lead + extent.end - extent.begin));
    window own = {
        self, {extent.begin - lead, extent.end}, calloc((size_t)pages, sizeof(atomic_bool))};
    if (!own.picked)
        return CAIRN_NO_HEAP("a list of pages");
    add_list_and_indices(self);
    cairn_status status =
        cairn_do_piece(pass, (cairn_piece){find_picks, &own, .keeps_outputs = true});
    pass->most = cairn_max(pass->most, others + 1);
    /* Each window walks all the indices, so it is as large as leaves room for prefetch. */
    if (status == CAIRN_OK && pass->scratch)
        status = do_windows(&own, extent, pages, cairn_max(pass->room / 2 - others, 1));
    free(own.picked);
    return status;
}
