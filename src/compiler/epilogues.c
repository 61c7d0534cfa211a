/* Gives a GEMM, such as a matmul or a convolution, an epilogue: a pointwise kernel that runs on
 * each block of the output while that is still in the cache. */
#include "compiler/fuse_pair.h"
#include "compiler/order.h"
#include "ir/footprint.h"

enum {
    /* An epilogue is vectorised along the output's rows, and shorter rows would not fill half a
     * vector. */
    LEAST_EPILOGUE_COLUMNS = 8,
    MAX_TRIES = 32
};

/* Appends an axis of `from`, or one of size 1 if that is NULL. */
static bool append_axis(cairn_domain *domain, const cairn_domain *from, int axis) {
    if (domain->rank == CAIRN_MAX_RANK)
        return false;
    for (int side = 0; side < 2; side++)
        domain->sources[side][domain->rank] =
            from ? from->sources[side][axis] : (cairn_axis_source){-1, 0};
    domain->shape[domain->rank++] = from ? from->shape[axis] : 1;
    return true;
}

/* If the kernel reads the GEMM's output element by element, gives its domain as that output's axes.
 * Any but the last is split where the kernel needs that, as for an operand with a row for each
 * sample. */
static bool reads_output(const cairn_node *matmul, const cairn_node *kernel, cairn_domain *out) {
    const cairn_tensor *result = cairn_op_tensor(&matmul->op, CAIRN_MATMUL_OUT);
    cairn_walk walk = {result->rank, result->shape, 0, result};
    int last = result->rank - 1;
    cairn_domain shared;
    bool found = false;
    for (int i = 0; !found && i < kernel->op.operand_count; i++)
        found = kernel->operands[i].access == CAIRN_READ &&
                kernel->operands[i].tensor.buffer == result->buffer &&
                cairn_find_shared_domain(walk, cairn_kernel_walk(&kernel->op, i), &shared);
    if (!found || result->shape[last] < LEAST_EPILOGUE_COLUMNS || result->strides[last] != 1 ||
        shared.sources[0][0].axis < 0 || shared.shape[shared.rank - 1] != result->shape[last])
        return false;
    *out = (cairn_domain){0};
    for (int own = 0, next = 0; found && own <= last; own++) {
        if (result->shape[own] == 1)
            found = append_axis(out, NULL, 0);
        for (; found && next < shared.rank && shared.sources[0][next].axis == own; next++)
            found = append_axis(out, &shared, next);
    }
    return found;
}

/* The kernel runs on finished blocks while the matmul still computes others. So neither may write
 * what the other touches, except the very same elements of the matmul's output. */
static bool has_no_hazard(const cairn_node *matmul, const cairn_node *kernel,
                          const cairn_domain *domain) {
    const cairn_tensor *out = cairn_op_tensor(&matmul->op, CAIRN_MATMUL_OUT);
    cairn_tensor result = cairn_view_in_domain(domain, 0, out->rank, out);
    for (int i = 0; i < kernel->op.operand_count; i++) {
        const cairn_operand *own = &kernel->operands[i];
        cairn_tensor view = cairn_view_in_domain(domain, 1, kernel->op.kernel.rank, &own->tensor);
        for (int j = 0; j < CAIRN_MATMUL_OPERANDS; j++) {
            const cairn_operand *other = &matmul->operands[j];
            if (((own->access | other->access) & CAIRN_WRITE) &&
                cairn_views_may_meet(&view, &other->tensor) &&
                !(j == CAIRN_MATMUL_OUT && cairn_views_coincide(&view, &result)))
                return false;
        }
    }
    return true;
}

static cairn_status find_matmul(cairn_order *order, void *unused) {
    (void)unused;
    cairn_node *kernel = cairn_step_at(order, order->position);
    if (!cairn_may_share_launch(kernel) || kernel->op.kernel.reduced ||
        kernel->op.kernel.program->registers[CAIRN_PER_ROW] > 0)
        return CAIRN_OK;
    for (int i = 0; i < cairn_min(order->before_count, MAX_TRIES); i++) {
        int earlier = order->before[i];
        cairn_node *matmul = cairn_step_at(order, earlier);
        bool hoists = cairn_may_hoist(order, earlier);
        cairn_domain domain;
        if (!cairn_op_is(&matmul->op, CAIRN_IS_GEMM) || matmul->next ||
            !(hoists || cairn_may_sink(order, earlier)) ||
            cairn_view_count(cairn_op_tensor(&matmul->op, CAIRN_MATMUL_OUT)) == 0 ||
            !reads_output(matmul, kernel, &domain) || !has_no_hazard(matmul, kernel, &domain))
            continue;
        cairn_move_to_domain(kernel, &domain, 1);
        matmul->next = kernel;
        (hoists ? cairn_hoist : cairn_sink)(order, earlier, matmul);
        break;
    }
    return CAIRN_OK;
}

cairn_status cairn_attach_epilogues(cairn_compilation *work) {
    return cairn_walk_in_order(work, find_matmul, NULL);
}
