#include "triton/emit/expressions.h"

#include <inttypes.h>
#include <string.h>

const char *cairn_tt_variable(tt_arena *arena, const tt_node *node) {
    return cairn_tt_format(arena, "v%d", node->schedule.position);
}

static const char *meaning_of(tt_arena *arena, char letter, const tt_node *node, tt_element first) {
    const int bits = 8 * tt_info(first).size;
    switch (letter) {
    case 'T':
        return tt_c_type(node);
    case 'U':
        return cairn_tt_format(arena, "U%d", bits);
    case 'N':
        return cairn_tt_format(arena, "%d", bits);
    case 'f':
        return first == TT_F32 ? "f" : "";
    default:
        return first == TT_F64 ? "64" : "";
    }
}

const char *cairn_tt_call(tt_arena *arena, const tt_node *node, tt_element first,
                          const char *const *arguments) {
    const tt_function *function = node->function;
    if (tt_calls_library(function, first))
        return cairn_tt_format(arena, "call_%s(f, %d, %s, %s)", tt_c_type(node),
                               function->primitive, arguments[0], arguments[function->arity - 1]);
    tt_text text = {0};
    const char *at = function->expression;
    for (const char *mark = NULL; (mark = strchr(at, '$')); at = mark + 2)
        cairn_tt_append(arena, &text, "%.*s%s", (int)(mark - at), at,
                        mark[1] <= '2' ? arguments[mark[1] - '0']
                                       : meaning_of(arena, mark[1], node, first));
    return cairn_tt_format(arena, "(%s)(%s%s)", tt_c_type(node), tt_string(text), at);
}

static const char *coordinate(const tt_nest *nest, int axis) {
    if (axis < 0)
        return axis == TT_AT_ONE ? "1" : "0";
    if (axis == nest->column_axis || axis == nest->row_axis)
        return axis == nest->row_axis ? "(top + i)" : "(left + j)";
    int64_t stride = 1;
    for (int later = axis + 1; later < nest->shape.rank; later++)
        if (later != nest->column_axis && later != nest->row_axis)
            stride *= nest->shape.shape[later];
    return cairn_tt_format(nest->arena, "(o >> %d & %d)", __builtin_ctzll((uint64_t)stride),
                           nest->shape.shape[axis] - 1);
}

const char *cairn_tt_position(const tt_nest *nest, const tt_type *type, tt_axes axes, int skipped) {
    tt_text text = {0};
    for (int axis = 0; axis < type->rank; axis++)
        if (axis != skipped && axes.of[axis] != TT_AT_ZERO)
            cairn_tt_append(nest->arena, &text, "%s%s * %" PRId64, text.size ? " + " : "",
                            coordinate(nest, axes.of[axis]), tt_count_from(type, axis + 1));
    return text.size ? text.data : "0";
}

/* Only the first origin is checked in line. */
const char *cairn_tt_guard(tt_arena *arena, const tt_node *access) {
    const tt_node *origin = tt_at(access->origins, 0);
    return origin ? cairn_tt_format(arena, "f, %d, bounds%" PRId64, access->site, origin->number)
                  : cairn_tt_format(arena, "f, %d, (tt_bounds){0, 0}", access->site);
}

static const char *checked_load(tt_arena *arena, const tt_node *load, const char *const *operands) {
    const char *type = tt_c_type(load);
    const char *other = operands[TT_OTHER]
                            ? cairn_tt_format(arena, "&(%s){%s}", type, operands[TT_OTHER])
                            : "&nothing";
    return cairn_tt_format(arena, "*(%s *)place_of(%s, %s, %d, %s, %s, &nothing)", type,
                           cairn_tt_guard(arena, load), operands[TT_ADDRESSES], tt_size(load),
                           operands[TT_MASK] ? operands[TT_MASK] : "1", other);
}

/* An index that is out of range gives 0. */
static const char *gathered(const tt_nest *nest, const tt_use *use, const char *index) {
    const tt_node *source = tt_operand(use->node, 0);
    const int axis = (int)use->node->number;
    const int size = source->type.shape[axis];
    return cairn_tt_format(
        nest->arena, "choose_%s(%s >= 0 & %s < %d, %s[%s + ((I32)%s & %d) * %" PRId64 "], 0)",
        tt_c_type(source), index, index, size, cairn_tt_variable(nest->arena, source),
        cairn_tt_position(nest, &source->type, use->axes, axis), index, size - 1,
        tt_count_from(&source->type, axis + 1));
}

const char *cairn_tt_element_of(const tt_nest *nest, const tt_use *use,
                                const char *const *operands) {
    tt_arena *arena = nest->arena;
    const tt_node *node = use->node;
    if (use->is_read && node->type.rank == 0)
        return cairn_tt_variable(arena, node);
    if (use->is_read)
        return cairn_tt_format(arena, "%s[%s]", cairn_tt_variable(arena, node),
                               cairn_tt_position(nest, &node->type, use->axes, -1));
    if (node->kind == TT_RANGE)
        return cairn_tt_format(arena, "%" PRId64 " + %s", node->number,
                               coordinate(nest, use->axes.of[0]));
    if (node->kind == TT_GATHER)
        return gathered(nest, use, operands[1]);
    if (node->kind == TT_LOAD)
        return checked_load(arena, node, operands);
    return cairn_tt_call(arena, node, tt_operand(node, 0)->type.element, operands);
}

const char *cairn_tt_define(tt_nest *nest, tt_text *where, const char *type, const char *value) {
    const char *name = cairn_tt_format(nest->arena, "t%d", nest->temporaries++);
    cairn_tt_append(nest->arena, where, "const %s %s = %s;\n", type, name, value);
    return name;
}
