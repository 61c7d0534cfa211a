/* Chooses an op's pieces, by halving its domain until each takes few enough pages. */
#include "ir/footprint.h"
#include "memory/pager/pager.h"
#include "paged/depth.h"
#include "paged/windows.h"

enum {
    /* A piece's pages are lost to what could otherwise stay for the next cycle. Products stream a
     * model's weights, so their pieces are small. Other ops gain more from staying whole. */
    ROOM_PER_PRODUCT = 24,
    ROOM_PER_OTHER = 4,
    /* Below this, starting a piece costs too much beside it. */
    FEW_PAGES = 8,
    /* Cuts fall at multiples of this where they can, to fill vectors and tiles. */
    CUT_UNIT = 64,
    LEAST_SHED = 64 << 10
};

typedef struct cut {
    int axis;
    int64_t pages; /* of both halves */
    int64_t reach; /* the bytes that they span, which settles ties */
} cut;

static bool is_lent(const cairn_op *op, int operand) {
    const cairn_buffer *buffer = cairn_op_tensor(op, operand)->buffer;
    return op->operands[operand].access == CAIRN_READ && buffer &&
           buffer->home == CAIRN_HOME_CALLER && cairn_pager_has_budget();
}

/* Weights that are copied in from a mapped file would otherwise all be resident at once. */
static int64_t lent_pages(const cairn_op *op) {
    int64_t pages = 0;
    for (int i = 0; i < op->operand_count; i++)
        pages += is_lent(op, i) ? cairn_view_pages(cairn_op_tensor(op, i)) : 0;
    return pages;
}

static void shed_lent_pages(const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        if (!is_lent(op, i) || cairn_view_count(view) == 0)
            continue;
        cairn_footprint print = cairn_footprint_of(view);
        if (print.rank == 0 && print.run >= LEAST_SHED)
            cairn_pages_shed_if_mapped(view->buffer->data + print.extent.begin, (size_t)print.run);
    }
}

static int64_t usual_target(const cairn_pass *pass, const cairn_op *op) {
    int64_t share =
        pass->room / (op->opcode == CAIRN_OP_MATMUL ? ROOM_PER_PRODUCT : ROOM_PER_OTHER);
    return cairn_max(lent_pages(op) > 0 ? 0 : share, cairn_min(FEW_PAGES, pass->room / 2));
}

typedef struct prepared {
    const cairn_op *op;
    const void *launch;
} prepared;

static cairn_status run_prepared(void *context, void *workspace) {
    const prepared *self = context;
    cairn_status status = cairn_cpu_run(self->op, self->launch, workspace);
    shed_lent_pages(self->op);
    return status;
}

static bool is_in_place(const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++)
        for (int k = 0; (op->operands[i].access & CAIRN_WRITE) && k < op->operand_count; k++)
            if ((op->operands[k].access & CAIRN_READ) &&
                cairn_views_may_overlap(cairn_op_tensor(op, i), cairn_op_tensor(op, k)))
                return true;
    return false;
}

/* The pass's needs are the op's. A scatter that fails does so before it writes. */
static cairn_status do_whole(cairn_pass *pass, const cairn_op *op, const void *launch,
                             size_t workspace) {
    bool scatters = op->opcode == CAIRN_OP_SCATTER;
    CAIRN_TRY(cairn_do_piece(pass, (cairn_piece){run_prepared, &(prepared){op, launch}, workspace,
                                                 .keeps_outputs = scatters}));
    pass->has_written = true;
    return CAIRN_OK;
}

/* Leaves the box as the prepared piece, and its needs as the pass's. */
static cairn_status measure(cairn_cutter *self, const cairn_box *box, size_t *workspace,
                            int64_t *pages) {
    cairn_working_set_reset(&self->pass->needs);
    cairn_add_box(self, box);
    CAIRN_TRY(cairn_count_needs(self->pass, pages));
    *workspace = cairn_cpu_prepare(&self->piece, self->launch);
    *pages += cairn_pages_for(*workspace) + lent_pages(&self->piece) + (self->windowed != 0);
    return CAIRN_OK;
}

static cairn_status check_indices(void *context, void *workspace) {
    (void)workspace;
    const cairn_cutter *self = context;
    return cairn_cpu_find_picks(&self->piece, self->launch, 0, NULL);
}

static cairn_status do_box(cairn_cutter *self, const cairn_box *box) {
    size_t workspace = 0;
    int64_t pages = 0;
    CAIRN_TRY(measure(self, box, &workspace, &pages));
    if (self->only_checks)
        return cairn_do_piece(self->pass, (cairn_piece){check_indices, self, .is_unforeseen = true,
                                                        .keeps_outputs = true});
    return self->windowed ? cairn_do_in_windows(self, pages - 1)
                          : do_whole(self->pass, &self->piece, self->launch, workspace);
}

static cairn_box half_of(cairn_box box, int axis, bool is_upper) {
    int64_t lower = box.size[axis] / 2;
    lower -= lower > CUT_UNIT ? lower % CUT_UNIT : 0;
    box.start[axis] += is_upper ? lower : 0;
    box.size[axis] = is_upper ? box.size[axis] - lower : lower;
    return box;
}

static bool counts(const cairn_cutter *self, int operand) {
    const cairn_buffer *buffer = cairn_op_tensor(&self->whole, operand)->buffer;
    return cairn_op_has(&self->whole, operand) && !(self->windowed >> operand & 1) && buffer &&
           (buffer->paged || is_lent(&self->whole, operand));
}

static void weigh(cairn_cutter *self, cairn_box box, cut *into) {
    cairn_narrow(self, &box);
    for (int i = 0; i < self->piece.operand_count; i++) {
        if (!counts(self, i))
            continue;
        cairn_extent extent = cairn_view_extent(&self->operands[i].tensor);
        into->pages += cairn_view_pages(&self->operands[i].tensor);
        into->reach += extent.end - extent.begin;
    }
}

static cut find_cut(cairn_cutter *self, const cairn_box *box) {
    cut best = {.axis = -1};
    for (int axis = 0; axis < self->rank; axis++) {
        if (!cairn_may_cut(self, box, axis))
            continue;
        cut own = {.axis = axis};
        weigh(self, half_of(*box, axis, false), &own);
        weigh(self, half_of(*box, axis, true), &own);
        if (best.axis < 0 || own.pages < best.pages ||
            (own.pages == best.pages && own.reach < best.reach))
            best = own;
    }
    return best;
}

/* A cut that leaves both halves with most of the pages only fetches them twice. It is made only if
 * the box does not fit, and there is no way through its depth. */
static cairn_status divide(cairn_cutter *self, cairn_box box, bool is_risky) {
    size_t workspace = 0;
    int64_t pages = 0;
    int64_t ample = cairn_max(self->pass->room / 2, self->target);
    self->pass->policy.may_overrun |= is_risky && self->pass->has_written;
    CAIRN_TRY(measure(self, &box, &workspace, &pages));
    if (pages <= self->target)
        return do_box(self, &box);
    cut uncut = {0};
    weigh(self, box, &uncut);
    cut best = find_cut(self, &box);
    if (best.axis < 0 || 2 * best.pages >= 3 * uncut.pages) {
        int64_t in_depth = INT64_MAX;
        if (pages > ample)
            CAIRN_TRY(cairn_depth_cost(self, &box, &in_depth));
        if (in_depth <= ample || (best.axis < 0 && in_depth < pages)) {
            self->pass->policy.may_overrun |= is_risky;
            return cairn_do_in_depth(self, &box);
        }
        if (pages <= ample || best.axis < 0)
            return do_box(self, &box);
    }
    CAIRN_TRY(divide(self, half_of(box, best.axis, false), is_risky));
    return divide(self, half_of(box, best.axis, true), is_risky);
}

/* What the smallest box takes, wherever it lies. Aiming lower would cut the op to single points. */
static cairn_status find_least(cairn_cutter *self, int64_t *least) {
    cairn_box box = self->domain;
    for (int axis = 0; axis < self->rank; axis++)
        if (cairn_may_cut(self, &box, axis))
            box.size[axis] = 1;
    size_t workspace = 0;
    int64_t pages = 0;
    int64_t in_depth = 0;
    CAIRN_TRY(cairn_depth_cost(self, &box, &in_depth));
    CAIRN_TRY(measure(self, &box, &workspace, &pages));
    int64_t operands = 0;
    int64_t runs = 0; /* operands that may lie across the end of a page */
    for (int i = 0; i < self->piece.operand_count; i++) {
        bool is_new = counts(self, i);
        for (int k = 0; is_new && k < i; k++)
            is_new = !cairn_op_has(&self->whole, k) ||
                     !cairn_views_coincide(cairn_op_tensor(&self->whole, k),
                                           cairn_op_tensor(&self->whole, i));
        operands += is_new;
        runs += is_new && cairn_view_count(&self->operands[i].tensor) > 1;
    }
    int64_t apart = operands + cairn_pages_for(workspace) + (self->windowed != 0);
    *least = cairn_max(cairn_min(pages, in_depth), apart) + runs;
    return CAIRN_OK;
}

static cairn_status cut_up(cairn_pass *pass, const cairn_op *op, void *launch,
                           uint32_t overwritten) {
    cairn_cutter *self = malloc(sizeof *self);
    if (!self)
        return CAIRN_NO_HEAP("an op's pieces");
    *self =
        (cairn_cutter){.pass = pass, .whole = *op, .overwritten = overwritten, .launch = launch};
    self->windowed = cairn_needs_windows(op) ? 1U << CAIRN_INDEXED_TABLE : 0;
    cairn_find_domain(self);
    cairn_status status = find_least(self, &self->target);
    self->target = cairn_max(self->target, usual_target(pass, op));
    /* Inside its own call, a scatter with a bad index leaves its table as it was. */
    self->only_checks =
        op->opcode == CAIRN_OP_SCATTER && pass->scratch && !pass->policy.may_overrun;
    if (status == CAIRN_OK && self->only_checks)
        status = divide(self, self->domain, false);
    self->only_checks = false;
    if (status == CAIRN_OK)
        status = divide(self, self->domain, is_in_place(op));
    free(self);
    return status;
}

static bool has_no_output(const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++)
        if ((op->operands[i].access & CAIRN_WRITE) && cairn_view_count(cairn_op_tensor(op, i)) > 0)
            return false;
    return true;
}

static bool is_empty(const cairn_op *op) {
    if (op->opcode == CAIRN_OP_KERNEL)
        return false;
    if (op->opcode == CAIRN_OP_SCATTER)
        return cairn_view_count(cairn_op_tensor(op, CAIRN_INDEXED_LIST)) == 0;
    return op->opcode != CAIRN_OP_HOST_CALL && has_no_output(op);
}

static cairn_status pass_prepared(cairn_pass *pass, const cairn_op *op, void *launch) {
    uint32_t overwritten = cairn_overwritten_operands(op);
    size_t workspace = cairn_cpu_prepare(op, launch);
    int64_t pages = 0;
    cairn_working_set_reset(&pass->needs);
    if (is_empty(op))
        return do_whole(pass, op, launch, workspace);
    cairn_discard_operands(pass, op, overwritten);
    if (cairn_needs_windows(op))
        return cut_up(pass, op, launch, overwritten);
    cairn_add_operands(pass, op, overwritten, 0);
    CAIRN_TRY(cairn_count_needs(pass, &pages));
    if (op->opcode == CAIRN_OP_HOST_CALL ||
        pages + cairn_pages_for(workspace) + lent_pages(op) <= usual_target(pass, op))
        return do_whole(pass, op, launch, workspace);
    return cut_up(pass, op, launch, overwritten);
}

cairn_status cairn_pass_op(cairn_pass *pass, const cairn_op *op) {
    void *launch = malloc(cairn_cpu_launch_size(op) + 1);
    if (!launch)
        return CAIRN_NO_HEAP("a launch");
    pass->policy.name = op->name;
    pass->op = op;
    pass->failed_check = CAIRN_OK;
    cairn_status status = pass_prepared(pass, op, launch);
    pass->op = NULL;
    free(launch);
    if (status == CAIRN_OK && pass->failed_check != CAIRN_OK)
        return CAIRN_FAIL(pass->failed_check, "%s", pass->check_message);
    return status;
}

static cairn_status run_step(void *context, void *workspace) {
    return cairn_cpu_run_step(context, workspace);
}

static cairn_status pass_nodes(cairn_pass *pass, cairn_node *step) {
    cairn_status status = CAIRN_OK;
    for (cairn_node *node = step; node; node = node->next) {
        cairn_op op = node->op;
        if (node->own_program)
            op.kernel.program = node->own_program;
        /* An epilogue fails with its product. Siblings have nothing to do with each other. */
        if (status != CAIRN_OK && step->op.opcode == CAIRN_OP_MATMUL)
            node->status = status;
        else
            node->status = pass->scratch && node->skipped ? CAIRN_OK : cairn_pass_op(pass, &op);
        status = node->status == CAIRN_OK ? status : node->status;
    }
    return status;
}

cairn_status cairn_pass_step(cairn_pass *pass, cairn_node *step) {
    size_t workspace = 0;
    int64_t pages = 0;
    int64_t target = usual_target(pass, &step->op);
    if (cairn_needs_windows(&step->op))
        return pass_nodes(pass, step);
    cairn_working_set_reset(&pass->needs);
    for (const cairn_node *node = step; node; node = node->next) {
        cairn_add_operands(pass, &node->op, cairn_overwritten_operands(&node->op), 0);
        workspace = node->workspace > workspace ? node->workspace : workspace;
    }
    if (cairn_count_needs(pass, &pages) != CAIRN_OK || pages + cairn_pages_for(workspace) > target)
        return pass_nodes(pass, step);
    for (const cairn_node *node = step; pass->scratch && node; node = node->next)
        if (!node->skipped)
            cairn_discard_operands(pass, &node->op, cairn_overwritten_operands(&node->op));
    pass->policy.name = step->op.name;
    cairn_status status =
        cairn_do_piece(pass, (cairn_piece){run_step, step, .workspace = workspace});
    /* Bytes that a tier has lost spoil only the nodes that read them. */
    if (status == CAIRN_INVALID_DATA && step->next)
        return pass_nodes(pass, step);
    cairn_fail_step(step, status);
    return status;
}
