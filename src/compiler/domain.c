#include "compiler/domain.h"

/* The most axes that a common refinement of two shapes can have. */
enum { MAX_FACTORS = 2 * CAIRN_MAX_RANK };

typedef struct factor {
    int64_t size;
    cairn_axis_source sources[2];
} factor;

static bool is_reduced(uint32_t reduced, int axis) {
    return axis >= 0 && (reduced >> axis & 1);
}

/* The operand whose memory order sets the order of the loops. It is a random index if one comes
 * first, as random bits are cheap only in index order, and otherwise an output. */
static const cairn_tensor *leading_operand(const cairn_op *op) {
    const cairn_program *program = op->kernel.program;
    int leader = 0;
    for (int i = program->length - 1; i >= 0; i--) {
        const cairn_instruction *instruction = &program->instructions[i];
        if (instruction->primitive == CAIRN_P_STORE || instruction->primitive == CAIRN_P_RANDOM)
            leader = instruction->number;
    }
    return op->operand_count > 0 ? cairn_op_tensor(op, leader) : NULL;
}

static bool goes_outside(const cairn_op *op, const cairn_tensor *leader, int axis, int other) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    if (is_reduced(kernel->reduced, axis) || is_reduced(kernel->reduced, other))
        return !is_reduced(kernel->reduced, axis);
    return leader && cairn_abs(cairn_broadcast_stride(leader, kernel->rank, axis)) >
                         cairn_abs(cairn_broadcast_stride(leader, kernel->rank, other));
}

static bool can_merge(const cairn_op *op, int outer, int inner) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    bool joins = is_reduced(kernel->reduced, outer) == is_reduced(kernel->reduced, inner);
    for (int i = 0; joins && i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        joins = cairn_broadcast_stride(view, kernel->rank, outer) ==
                cairn_broadcast_stride(view, kernel->rank, inner) * kernel->shape[inner];
    }
    return joins;
}

cairn_domain cairn_domain_of(const cairn_op *op) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    const cairn_tensor *leader = leading_operand(op);
    int axes[CAIRN_MAX_RANK];
    int count = 0;
    for (int axis = 0; axis < kernel->rank; axis++) {
        if (kernel->shape[axis] == 1)
            continue;
        int at = count++;
        for (; at > 0 && goes_outside(op, leader, axis, axes[at - 1]); at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    cairn_domain domain = {0};
    for (int i = 0, last = -1; i < count; i++) {
        if (i == 0 || !can_merge(op, axes[i - 1], axes[i]))
            domain.shape[++last] = 1;
        domain.rank = last + 1;
        domain.shape[last] *= kernel->shape[axes[i]];
        domain.sources[0][last] = (cairn_axis_source){axes[i], 1};
        if (is_reduced(kernel->reduced, axes[i]))
            domain.reduced |= 1U << last;
    }
    return domain;
}

static int64_t link_stride(const cairn_walk *walk, int axis) {
    return cairn_broadcast_stride(walk->link, walk->rank, axis);
}

/* Lists the axes on which the link's stride is not 0, by rising stride. Without `moving`, it lists
 * the broadcast axes instead, the last first. */
static int list_axes(const cairn_walk *walk, bool moving, int *axes) {
    int count = 0;
    for (int axis = walk->rank - 1; axis >= 0; axis--) {
        int64_t stride = link_stride(walk, axis);
        if (walk->shape[axis] == 1 || (stride != 0) != moving)
            continue;
        int at = count++;
        for (; at > 0 && cairn_abs(stride) < cairn_abs(link_stride(walk, axes[at - 1])); at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    return count;
}

/* Splits the moving axes, or the broadcast axes, of both ops into factors of equal size and stride.
 * If only one op has broadcast axes, the other op is repeated along them. */
static bool pair_axes(const cairn_walk walks[2], bool moving, factor *factors, int *count) {
    int axes[2][CAIRN_MAX_RANK];
    const int ends[2] = {list_axes(&walks[0], moving, axes[0]),
                         list_axes(&walks[1], moving, axes[1])};
    int next[2] = {0, 0};
    int64_t steps[2] = {1, 1};
    while (next[0] < ends[0] || next[1] < ends[1]) {
        factor made = {INT64_MAX, {{-1, 0}, {-1, 0}}};
        int64_t left[2] = {0, 0};
        int64_t strides[2] = {0, 0};
        for (int side = 0; side < 2; side++) {
            if (next[side] == ends[side]) {
                if (moving || ends[side] > 0)
                    return false;
                continue;
            }
            int axis = axes[side][next[side]];
            made.sources[side] = (cairn_axis_source){axis, steps[side]};
            left[side] = walks[side].shape[axis] / steps[side];
            strides[side] = link_stride(&walks[side], axis) * steps[side];
            made.size = cairn_min(made.size, left[side]);
        }
        if (strides[0] != strides[1] || left[0] % made.size != 0 || left[1] % made.size != 0)
            return false;
        for (int side = 0; side < 2; side++) {
            next[side] += left[side] == made.size;
            steps[side] = left[side] > made.size ? steps[side] * made.size : 1;
        }
        factors[(*count)++] = made;
    }
    return true;
}

static bool comes_before(cairn_axis_source a, cairn_axis_source b) {
    return a.axis != b.axis ? a.axis < b.axis : a.steps > b.steps;
}

/* An op that reduces must still see each of its rows once, whole and in order. */
static bool keeps_rows(const cairn_domain *domain, int side, uint32_t reduced) {
    const cairn_axis_source *previous = NULL;
    for (int axis = 0; reduced && axis < domain->rank; axis++) {
        const cairn_axis_source *source = &domain->sources[side][axis];
        bool in_row = is_reduced(reduced, source->axis);
        if (source->axis < 0 || in_row != is_reduced(domain->reduced, axis) ||
            (in_row && previous && comes_before(*source, *previous)))
            return false;
        previous = in_row ? source : previous;
    }
    return true;
}

bool cairn_find_shared_domain(cairn_walk first, cairn_walk second, cairn_domain *out) {
    const cairn_walk walks[2] = {first, second};
    factor factors[MAX_FACTORS];
    int count = 0;
    if (first.link->dtype != second.link->dtype || first.link->offset != second.link->offset ||
        !pair_axes(walks, true, factors, &count) || !pair_axes(walks, false, factors, &count) ||
        count > CAIRN_MAX_RANK)
        return false;
    int leader = second.reduced != 0;
    for (int i = 1; i < count; i++) {
        factor moved = factors[i];
        int at = i;
        for (; at > 0 && comes_before(moved.sources[leader], factors[at - 1].sources[leader]); at--)
            factors[at] = factors[at - 1];
        factors[at] = moved;
    }
    *out = (cairn_domain){.rank = count};
    for (int axis = 0; axis < count; axis++) {
        out->shape[axis] = factors[axis].size;
        out->sources[0][axis] = factors[axis].sources[0];
        out->sources[1][axis] = factors[axis].sources[1];
        out->reduced |= (uint32_t)is_reduced(walks[leader].reduced, out->sources[leader][axis].axis)
                        << axis;
    }
    return keeps_rows(out, 0, first.reduced) && keeps_rows(out, 1, second.reduced);
}

cairn_tensor cairn_view_in_domain(const cairn_domain *domain, int which, int rank,
                                  const cairn_tensor *view) {
    cairn_tensor out = {view->buffer, view->offset, view->dtype, domain->rank, {0}, {0}};
    for (int axis = 0; axis < domain->rank; axis++) {
        cairn_axis_source source = domain->sources[which][axis];
        if (source.axis >= 0)
            out.strides[axis] = cairn_broadcast_stride(view, rank, source.axis) * source.steps;
        out.shape[axis] = out.strides[axis] ? domain->shape[axis] : 1;
    }
    return out;
}
