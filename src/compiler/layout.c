/* Layout: makes temporaries channels-last for the ops that take images, and spreads that order
 * through the kernels between them, so that a model transposes only at its ends. */
#include "compiler/compilation.h"
#include "ir/strides.h"

/* Fewer channels than this fill too little of a vector to be the inner loop. */
enum { LEAST_CHANNELS = 8 };

typedef struct use {
    cairn_node *node;
    int operand, step;
    struct use *next;
} use;

typedef struct temporary {
    use *uses;
    bool is_image; /* an op takes it as one, and that op's wish comes before any kernel's */
    cairn_transposition wish;
    bool is_reached;
} temporary;

/* A region is the temporaries that kernels connect. It is transposed as a whole, or not at all. */
typedef struct planner {
    cairn_compilation *work;
    temporary *slots;
    use *uses;
    int *region, region_size;
    int *weighed; /* for each step, one more than the first slot of the last region to count it */
} planner;

static cairn_transposition *order_of(const planner *self, int slot) {
    return &self->work->plan->slots[slot].transposition;
}

static cairn_tensor as_planned(const planner *self, const cairn_operand *operand) {
    cairn_tensor view = operand->tensor;
    if (cairn_has_slot(operand))
        cairn_transpose_view(&view, *order_of(self, cairn_slot_of(operand)));
    return view;
}

static bool is_image(const cairn_op *op, int operand) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    return cairn_op_is(op, CAIRN_TAKES_IMAGES) && view->rank == CAIRN_IMAGE_RANK &&
           view->shape[CAIRN_CHANNEL_AXIS] > 1;
}

static int64_t step_along(const cairn_tensor *view, int rank, int axis) {
    return cairn_abs(cairn_broadcast_stride(view, rank, axis));
}

/* The view's stride along the guide's contiguous axis; 0 if it has none. */
static int64_t inner_stride(const cairn_tensor *view, const cairn_tensor *guide, int rank) {
    for (int axis = 0; axis < rank; axis++)
        if (step_along(guide, rank, axis) == 1)
            return step_along(view, rank, axis);
    return 0;
}

/* The transposition, if any, that makes the view contiguous along the same axis as the guide. */
static cairn_transposition order_like(const cairn_tensor *view, const cairn_tensor *guide,
                                      int rank) {
    int64_t pixels = inner_stride(view, guide, rank);
    int64_t guide_pixel = INT64_MAX;
    for (int axis = 0; axis < rank; axis++)
        if (step_along(view, rank, axis) > 0 && step_along(view, rank, axis) < pixels &&
            step_along(guide, rank, axis) > 0)
            guide_pixel = cairn_min(guide_pixel, step_along(guide, rank, axis));
    if (guide_pixel == INT64_MAX)
        return (cairn_transposition){0};
    /* The view may be a slice of the channels, so their number comes from the next stride. */
    int64_t elements = (int64_t)view->buffer->size / cairn_dtype_bytes(view->dtype);
    int64_t sample = elements;
    for (int axis = 0; axis < rank; axis++)
        if (step_along(view, rank, axis) > pixels &&
            (step_along(guide, rank, axis) == 0 || step_along(guide, rank, axis) > guide_pixel))
            sample = cairn_min(sample, step_along(view, rank, axis));
    if (sample / pixels < LEAST_CHANNELS || sample % pixels != 0 || elements % sample != 0)
        return (cairn_transposition){0};
    return (cairn_transposition){sample / pixels, pixels};
}

static void add_use(planner *self, use *own) {
    const cairn_op *op = &own->node->op;
    const cairn_tensor *view = cairn_op_tensor(op, own->operand);
    temporary *slot = &self->slots[view->buffer->slot];
    own->next = slot->uses;
    slot->uses = own;
    if (slot->is_image || !is_image(op, own->operand) || cairn_view_count(view) == 0)
        return;
    cairn_tensor guide = cairn_view_dense(view->dtype, view->rank, view->shape);
    slot->wish = order_like(view, &guide, view->rank);
    slot->is_image = slot->wish.channels || view->strides[CAIRN_CHANNEL_AXIS] == 1;
}

static bool has_contiguous_rows(const cairn_tensor *view) {
    return cairn_broadcast_stride(view, view->rank, view->rank - 1) == 1;
}

/* Every op must keep its bits, and no image or product may lose its contiguous rows. */
static bool may_transpose(const temporary *slot, cairn_transposition order) {
    const cairn_tensor *first = cairn_op_tensor(&slot->uses->node->op, slot->uses->operand);
    for (const use *own = slot->uses; own; own = own->next) {
        cairn_op *op = &own->node->op;
        const cairn_tensor *view = cairn_op_tensor(op, own->operand);
        if (!cairn_op_ignores_strides(op) ||
            cairn_dtype_bytes(view->dtype) != cairn_dtype_bytes(first->dtype))
            return false;
        cairn_split_axes_for(op, own->operand, order);
        cairn_tensor moved = *view;
        bool likes_rows = is_image(op, own->operand) ||
                          (cairn_op_is(op, CAIRN_IS_GEMM) && own->operand == CAIRN_MATMUL_OUT);
        if (!cairn_transpose_view(&moved, order) ||
            (likes_rows && has_contiguous_rows(view) && !has_contiguous_rows(&moved)))
            return false;
    }
    return true;
}

static void reach(planner *self, int slot, cairn_transposition order) {
    self->slots[slot].is_reached = true;
    if (order.channels && !may_transpose(&self->slots[slot], order))
        return;
    *order_of(self, slot) = order;
    self->region[self->region_size++] = slot;
}

static void spread_through(planner *self, const use *from) {
    const cairn_op *op = &from->node->op;
    for (int i = 0; cairn_op_is(op, CAIRN_HAS_PROGRAM) && i < op->operand_count; i++) {
        int slot = cairn_slot_of(&op->operands[i]);
        if (!cairn_is_temporary(&op->operands[i]) || self->slots[slot].is_reached)
            continue;
        cairn_tensor guide = as_planned(self, &op->operands[from->operand]);
        const cairn_tensor *view = cairn_op_tensor(op, i);
        cairn_transposition order = order_like(view, &guide, op->kernel.rank);
        if (order.channels || inner_stride(view, &guide, op->kernel.rank) == 1)
            reach(self, slot, self->slots[slot].is_image ? self->slots[slot].wish : order);
    }
}

/* The elements of images that become channels-last, less those that a kernel must now transpose
 * because they stay as they were. */
static int64_t gain_of(planner *self, const use *own) {
    const cairn_op *op = &own->node->op;
    cairn_tensor guide = as_planned(self, &op->operands[own->operand]);
    if (is_image(op, own->operand))
        return has_contiguous_rows(&guide) ? cairn_view_count(&guide) : 0;
    if (!cairn_op_is(op, CAIRN_HAS_PROGRAM) || self->weighed[own->step] == self->region[0] + 1)
        return 0;
    self->weighed[own->step] = self->region[0] + 1;
    int64_t gain = 0;
    for (int i = 0; i < op->operand_count; i++) {
        cairn_tensor view = as_planned(self, &op->operands[i]);
        if (view.buffer && inner_stride(&view, &guide, op->kernel.rank) > 1 &&
            inner_stride(&view, cairn_op_tensor(op, own->operand), op->kernel.rank) == 1)
            gain -= cairn_view_count(&view);
    }
    return gain;
}

static void plan_region(planner *self, int first) {
    self->region_size = 0;
    reach(self, first, self->slots[first].wish);
    for (int i = 0; i < self->region_size; i++)
        for (const use *own = self->slots[self->region[i]].uses; own; own = own->next)
            spread_through(self, own);
    double gain = 0;
    for (int i = 0; i < self->region_size; i++)
        if (order_of(self, self->region[i])->channels)
            for (const use *own = self->slots[self->region[i]].uses; own; own = own->next)
                gain += (double)gain_of(self, own);
    for (int i = 0; gain < 0 && i < self->region_size; i++)
        *order_of(self, self->region[i]) = (cairn_transposition){0};
}

static void lay_out(planner *self) {
    const cairn_compilation *work = self->work;
    use *end = self->uses;
    for (int step = 0; step < work->steps.count; step++) {
        cairn_node *node = work->steps.items[step];
        for (int i = 0; i < node->op.operand_count; i++) {
            if (!cairn_is_temporary(&node->operands[i]))
                continue;
            *end = (use){node, i, step, NULL};
            add_use(self, end++);
        }
    }
    for (int slot = 0; slot < work->source->slot_count; slot++)
        if (self->slots[slot].is_image && !self->slots[slot].is_reached)
            plan_region(self, slot);
    for (const use *own = self->uses; own < end; own++)
        own->node->operands[own->operand].tensor =
            as_planned(self, &own->node->operands[own->operand]);
    for (int slot = 0; slot < work->source->slot_count; slot++)
        *order_of(self, slot) = *order_of(self, work->plan->slots[slot].replacement);
}

cairn_status cairn_choose_layouts(cairn_compilation *work) {
    size_t operands = 1;
    bool has_images = false;
    for (int step = 0; step < work->steps.count; step++) {
        const cairn_node *node = work->steps.items[step];
        operands += (size_t)node->op.operand_count;
        has_images |= cairn_op_is(&node->op, CAIRN_TAKES_IMAGES);
    }
    if (!has_images)
        return CAIRN_OK;
    planner self = {.work = work,
                    .slots = cairn_for_slots(work, sizeof(temporary)),
                    .uses = calloc(operands, sizeof(use)),
                    .region = cairn_for_slots(work, sizeof(int)),
                    .weighed = calloc((size_t)work->steps.count + 1, sizeof(int))};
    bool has_memory = self.slots && self.uses && self.region && self.weighed;
    if (has_memory)
        lay_out(&self);
    free(self.slots);
    free(self.uses);
    free(self.region);
    free(self.weighed);
    return has_memory ? CAIRN_OK : CAIRN_NO_HEAP("the compiler");
}
