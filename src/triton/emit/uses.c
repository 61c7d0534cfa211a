#include "triton/emit/uses.h"

#include <string.h>

#include "base/arith.h"

/* A smaller divisor would cut boxes so short that taking each element by itself is faster. */
enum { LEAST_CUTTING_DIVISOR = 8 };

static tt_level level_of_axes(const tt_nest *nest, const tt_use *use) {
    tt_level level = TT_PER_BOX;
    for (int axis = 0; axis < use->node->type.rank; axis++) {
        if (use->axes.of[axis] >= 0 && use->axes.of[axis] == nest->column_axis)
            return TT_PER_ELEMENT;
        if (use->axes.of[axis] >= 0 && use->axes.of[axis] == nest->row_axis)
            level = TT_PER_ROW;
    }
    return level;
}

static bool is_index_type(const tt_node *node) {
    return node->type.element == TT_I32 || node->type.element == TT_I64;
}

/* For a function of arguments that are not irregular, nor all steady. */
static tt_form form_of_function(const tt_use *use) {
    const tt_use *a = use->operands[0];
    const tt_use *b = use->operands[1];
    switch (use->node->function->rule) {
    case TT_SUM:
    case TT_DIFFERENCE:
    case TT_LEAST:
    case TT_GREATEST:
        return TT_AFFINE;
    case TT_PRODUCT:
        return a->form == TT_STEADY || b->form == TT_STEADY ? TT_AFFINE : TT_IRREGULAR;
    case TT_SHIFT:
        return b->form == TT_STEADY ? TT_AFFINE : TT_IRREGULAR;
    case TT_QUOTIENT:
    case TT_REMAINDER:
        if (b->form != TT_STEADY ||
            (b->node->kind == TT_CONSTANT && b->node->number < LEAST_CUTTING_DIVISOR))
            return TT_IRREGULAR;
        return use->node->function->rule == TT_QUOTIENT ? TT_STEADY : TT_AFFINE;
    case TT_BELOW:
    case TT_ABOVE:
    case TT_EQUAL:
        return TT_STEADY;
    case TT_CHOICE:
    case TT_SIGNED_CAST:
    case TT_UNSIGNED_CAST:
        return is_index_type(use->node) ? TT_AFFINE : TT_IRREGULAR;
    default:
        return TT_IRREGULAR;
    }
}

static void classify(tt_nest *nest, tt_use *use) {
    const tt_node *node = use->node;
    if (use->is_read || node->kind == TT_RANGE || node->kind == TT_GATHER) {
        use->level = level_of_axes(nest, use);
        use->form = use->level == TT_PER_BOX ? TT_STEADY : TT_IRREGULAR;
        if (node->kind == TT_RANGE && use->form == TT_IRREGULAR)
            use->form = TT_AFFINE;
    }
    if (use->is_read || node->kind == TT_RANGE)
        return;
    tt_form form = TT_STEADY;
    for (int i = node->kind == TT_GATHER; i < node->operands.count; i++) {
        const tt_use *operand = use->operands[i] =
            cairn_tt_use(nest, tt_operand(node, i), use->axes);
        use->level = operand && operand->level > use->level ? operand->level : use->level;
        form = operand && operand->form > form ? operand->form : form;
    }
    use->has_affine_operand = form == TT_AFFINE;
    if (form == TT_AFFINE)
        use->form = node->kind == TT_APPLY ? form_of_function(use) : TT_IRREGULAR;
    else if (form == TT_IRREGULAR)
        use->form = form;
}

tt_use *cairn_tt_use(tt_nest *nest, tt_node *node, tt_axes axes) {
    if (!node)
        return NULL;
    const bool is_read = node != nest->root && node->schedule.place != TT_LAZY;
    if (node->kind == TT_VIEW && !is_read) {
        tt_axes inner = node->axes;
        for (int axis = 0; axis < tt_operand(node, 0)->type.rank; axis++)
            if (inner.of[axis] >= 0)
                inner.of[axis] = axes.of[inner.of[axis]];
        return cairn_tt_use(nest, tt_operand(node, 0), inner);
    }
    for (int axis = 0; axis < TT_MAX_RANK; axis++)
        if (axis >= node->type.rank || node->type.shape[axis] == 1)
            axes.of[axis] = TT_AT_ZERO;
    tt_use **uses = &node->schedule.uses;
    for (tt_use *use = *uses; use && use->attempt == nest->attempt; use = use->next)
        if (memcmp(use->axes.of, axes.of, sizeof axes.of) == 0)
            return use;
    tt_use *use = TT_NEW(nest->arena, tt_use);
    *use = (tt_use){
        .node = node, .axes = axes, .is_read = is_read, .attempt = nest->attempt, .next = *uses};
    *uses = use;
    classify(nest, use);
    return use;
}
