/* The audit of a kernel: its shape, its reduction order, and how its program uses each operand. */
#include "model/audit_parts.h"
#include "ops/kernel.h"

/* The format fixes these, since they decide a sum's bits. */
enum { LANED_CHUNK = 16384, PLAIN_CHUNK = 256, MAX_CHUNKS = 64 };

static cairn_status audit_order(const cairn_op *op) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    int64_t length = 1;
    for (int axis = 0; axis < kernel->rank; axis++)
        length *= kernel->reduced >> axis & 1 ? kernel->shape[axis] : 1;
    const bool is_laned =
        kernel->order.lanes == CAIRN_REDUCTION_LANES && length >= CAIRN_REDUCTION_LANES;
    const int64_t chunk = cairn_round_up(cairn_max(cairn_ceil_div(length, MAX_CHUNKS), 1),
                                         is_laned ? LANED_CHUNK : PLAIN_CHUNK);
    CAIRN_REQUIRE((is_laned || kernel->order.lanes == 1) && kernel->order.chunk == chunk,
                  "%s: its reduction order does not fit its rows", op->name);
    return CAIRN_OK;
}

static bool is_bounded(int64_t value) {
    return cairn_is_within(value, -CAIRN_MAX_ELEMENTS, CAIRN_MAX_ELEMENTS);
}

/* No buffer bounds an index, but its arithmetic must not overflow. */
static cairn_status audit_index(const cairn_op *op, const cairn_tensor *view) {
    CAIRN_TRY(cairn_check_shape(op->name, view->rank, view->shape));
    bool fits = cairn_dtype_is_known(view->dtype) && is_bounded(view->offset);
    for (int axis = 0; fits && axis < view->rank; axis++) {
        int64_t reach = 0;
        fits = is_bounded(view->strides[axis]) &&
               !__builtin_mul_overflow(view->shape[axis] - 1, view->strides[axis], &reach) &&
               is_bounded(reach);
    }
    CAIRN_REQUIRE(fits, "%s: an index counts too far", op->name);
    return CAIRN_OK;
}

static cairn_status audit_operand(const cairn_op *op, int number) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    const cairn_tensor *view = cairn_op_tensor(op, number);
    const cairn_access access = op->operands[number].access;
    if (access == CAIRN_UNTOUCHED)
        CAIRN_TRY(audit_index(op, view));
    CAIRN_REQUIRE(cairn_view_broadcasts_to(view, kernel->rank, kernel->shape),
                  "%s: the shape %s does not broadcast to %s", op->name, CAIRN_SHAPE_OF(view),
                  cairn_describe_shape(kernel->rank, kernel->shape).text);
    bool fits = access != CAIRN_READ_WRITE;
    int stores = 0;
    for (int i = 0; i < kernel->program->length; i++) {
        const cairn_instruction *use = &kernel->program->instructions[i];
        if (!cairn_names_operand(use) || use->number != number)
            continue;
        if (use->primitive == CAIRN_P_STORE)
            stores++;
        else if (use->primitive == CAIRN_P_LOAD)
            fits &= access == CAIRN_READ && use->level == cairn_level_of(kernel, view);
        else
            fits &= access == CAIRN_UNTOUCHED;
    }
    CAIRN_REQUIRE(fits && stores == (access == CAIRN_WRITE),
                  "%s: operand %d does not fit the program's use of it", op->name, number);
    return CAIRN_OK;
}

cairn_status cairn_audit_kernel(const cairn_op *op) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    CAIRN_REQUIRE(cairn_is_within(op->operand_count, kernel->program->operand_count,
                                  CAIRN_MAX_KERNEL_OPERANDS),
                  "%s: the operands do not fit the program", op->name);
    CAIRN_TRY(cairn_check_shape(op->name, kernel->rank, kernel->shape));
    CAIRN_REQUIRE(kernel->reduced >> kernel->rank == 0, "%s: it reduces an axis that it lacks",
                  op->name);
    CAIRN_TRY(audit_order(op));
    for (int i = 0; i < op->operand_count; i++)
        CAIRN_TRY(audit_operand(op, i));
    return CAIRN_OK;
}
