#include "tiler/slicer.h"

#include "ir/footprint.h"
#include "memory/pager/pager.h"

enum { SMALL_TABLE_PAGES = 2 };

bool cairn_is_lent(const cairn_operand *operand) {
    const cairn_buffer *buffer = operand->tensor.buffer;
    return operand->access == CAIRN_READ && buffer && buffer->home == CAIRN_HOME_CALLER &&
           cairn_pager_has_budget();
}

static bool is_paged(const cairn_operand *operand) {
    return operand->access != CAIRN_UNTOUCHED && operand->tensor.buffer &&
           operand->tensor.buffer->paged;
}

uint32_t cairn_overwritten_operands(const cairn_op *op) {
    uint32_t mask = 0;
    for (int i = 0; !cairn_op_is(op, CAIRN_IS_OPAQUE) && i < op->operand_count; i++) {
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

static int large_indirect_operand(const cairn_op *op, const cairn_iteration_space *space) {
    int operand = space->indirect_operand;
    bool is_large = operand != CAIRN_NO_OPERAND && is_paged(&op->operands[operand]) &&
                    cairn_view_pages(cairn_op_tensor(op, operand)) > SMALL_TABLE_PAGES;
    return is_large ? operand : CAIRN_NO_OPERAND;
}

int cairn_large_indirect_operand(const cairn_op *op) {
    cairn_iteration_space space;
    /* Only an op that can fail, on a bad index, has an indirect operand. */
    if (!cairn_op_is(op, CAIRN_MAY_FAIL))
        return CAIRN_NO_OPERAND;
    cairn_op_iterate(op, &space);
    return large_indirect_operand(op, &space);
}

int64_t cairn_pages_per_pick(const cairn_slicer *self) {
    if (self->indirect == CAIRN_NO_OPERAND)
        return 0;
    return 1 + cairn_pages_for((size_t)self->spaces[0].indirect_run);
}

static void add_operand(const cairn_operand *operand, bool is_overwritten, cairn_working_set *set) {
    if (operand->access != CAIRN_UNTOUCHED)
        cairn_working_set_add(set, &operand->tensor,
                              is_overwritten ? CAIRN_WRITE : operand->access | CAIRN_READ);
}

void cairn_add_op(const cairn_op *op, cairn_working_set *set) {
    uint32_t overwritten = cairn_overwritten_operands(op);
    for (int i = 0; i < op->operand_count; i++, overwritten >>= 1)
        add_operand(&op->operands[i], overwritten & 1, set);
}

void cairn_add_slice(const cairn_slicer *self, uint32_t operands, cairn_working_set *set) {
    for (int i = 0; i < CAIRN_SLICED_OPERANDS; i++)
        if ((operands & self->touched) >> i & 1)
            add_operand(&self->operands[i], self->overwritten >> i & 1, set);
}

bool cairn_has_reduced_axes(const cairn_iteration_space *space) {
    for (int axis = 0; axis < space->rank; axis++)
        if (space->axes[axis].kind == CAIRN_AXIS_REDUCED)
            return true;
    return false;
}

bool cairn_may_cut(const cairn_iteration_space *space, const cairn_region *region, int axis) {
    const cairn_iteration_axis *axes = space->axes;
    bool may = region->size[axis] > axes[axis].unit &&
               (axes[axis].kind == CAIRN_AXIS_PARALLEL || axes[axis].kind == CAIRN_AXIS_ORDERED);
    for (int outer = 0; axes[axis].kind == CAIRN_AXIS_ORDERED && outer < axis; outer++)
        may &= axes[outer].kind != CAIRN_AXIS_ORDERED || region->size[outer] == 1;
    return may;
}

cairn_status cairn_slicer_create(const cairn_job *jobs, bool has_epilogue, cairn_slicer **out) {
    int count = has_epilogue ? 2 : 1;
    size_t first_size = cairn_cpu_launch_size(&jobs[0].op);
    size_t second_size = has_epilogue ? cairn_cpu_launch_size(&jobs[1].op) : 0;
    cairn_slicer *self = malloc(sizeof *self + first_size + second_size);
    if (!self)
        return CAIRN_NO_HEAP("an op's tiles");
    self->whole = jobs;
    self->count = count;
    self->touched = self->overwritten = 0;
    for (int k = 0; k < count; k++) {
        int first = k * CAIRN_FIRST_EPILOGUE_OPERAND;
        cairn_job *job = &self->jobs[k];
        *job = jobs[k];
        cairn_op_iterate(&job->op, &self->spaces[k]);
        cairn_cpu_fix_order(&job->op, &self->spaces[k]);
        self->overwritten |= cairn_overwritten_operands(&job->op) << first;
        for (int i = 0; i < job->op.operand_count; i++)
            if (is_paged(&job->op.operands[i]) || cairn_is_lent(&job->op.operands[i]))
                self->touched |= 1U << (first + i);
        job->op.operands = &self->operands[first];
        job->launch = (char *)(self + 1) + (k > 0 ? first_size : 0);
    }
    self->indirect = large_indirect_operand(&jobs->op, &self->spaces[0]);
    if (self->indirect != CAIRN_NO_OPERAND)
        self->touched &= ~(1U << self->indirect);
    for (int axis = 0; axis < self->spaces[0].rank; axis++) {
        self->domain.start[axis] = 0;
        self->domain.size[axis] = self->spaces[0].axes[axis].size;
    }
    *out = self;
    return CAIRN_OK;
}

static void narrow(cairn_op *op, const cairn_op *whole, const cairn_iteration_space *space,
                   const int64_t *starts, const int64_t *sizes) {
    for (int i = 0; i < op->operand_count; i++) {
        op->operands[i] = whole->operands[i];
        cairn_tensor *view = &op->operands[i].tensor;
        for (int axis = 0; axis < space->rank; axis++) {
            cairn_index_map map = space->axes[axis].maps[i];
            if (map.axis == CAIRN_NO_AXIS || space->axes[axis].size == sizes[axis])
                continue;
            view->offset += starts[axis] / map.divisor * map.stride * view->strides[map.axis];
            view->shape[map.axis] = cairn_ceil_div(sizes[axis], map.divisor) * map.stride;
        }
    }
    for (int axis = 0; cairn_op_is(op, CAIRN_HAS_PROGRAM) && axis < space->rank; axis++)
        op->kernel.shape[axis] = sizes[axis];
    if (space->narrow)
        space->narrow(op, whole, starts, sizes);
}

void cairn_slice_operands(cairn_slicer *self, const cairn_region *region) {
    for (int k = 0; k < self->count; k++)
        narrow(&self->jobs[k].op, &self->whole[k].op, &self->spaces[k], region->start,
               region->size);
}

size_t cairn_slice(cairn_slicer *self, const cairn_region *region) {
    size_t workspace = 0;
    cairn_slice_operands(self, region);
    for (int k = 0; k < self->count; k++) {
        cairn_cpu_prepare_tile(&self->jobs[k], &self->whole[k]);
        workspace = (size_t)cairn_max((int64_t)workspace, (int64_t)self->jobs[k].workspace);
    }
    return workspace;
}
