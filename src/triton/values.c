#include "triton/values.h"

#include <string.h>

static tt_type with_element(const tt_type *shape, tt_element element) {
    tt_type type = *shape;
    type.element = element;
    return type;
}

tt_node *cairn_tt_constant(tt_module *module, tt_element element, int64_t bits) {
    tt_node *node = tt_add(module, TT_CONSTANT, &(tt_type){.element = element}, 0, NULL);
    node->number = element == TT_I1 ? bits & 1 : bits;
    return node;
}

tt_node *cairn_tt_range(tt_module *module, int64_t start, int32_t size) {
    tt_node *node = tt_add(module, TT_RANGE, &(tt_type){TT_I32, 1, {size}}, 0, NULL);
    node->number = start;
    return node;
}

tt_node *cairn_tt_view(tt_module *module, tt_node *source, const tt_type *shape, tt_axes axes) {
    for (int axis = 0; axis < source->type.rank; axis++) {
        int size = source->type.shape[axis];
        int8_t *followed = &axes.of[axis];
        if (size == 1)
            *followed = TT_AT_ZERO;
        TT_EXPECT(module->arena,
                  *followed < 0 || (*followed < shape->rank && shape->shape[*followed] == size));
    }
    if (tt_uniform(source))
        source = tt_uniform(source);
    if (source->type.rank == 0 && shape->rank == 0)
        return source;
    tt_type type = with_element(shape, source->type.element);
    tt_node *node = tt_add(module, TT_VIEW, &type, TT_NODES(source));
    node->axes = axes;
    node->is_address = source->is_address;
    return node;
}

tt_node *cairn_tt_splat(tt_module *module, tt_node *scalar, const tt_type *shape) {
    TT_EXPECT(module->arena, scalar->type.rank == 0);
    return cairn_tt_view(module, scalar, shape, (tt_axes){0});
}

tt_node *cairn_tt_copy(tt_module *module, tt_node *source) {
    if (source->type.rank == 0)
        source = cairn_tt_splat(module, source, &(tt_type){.rank = 1, .shape = {1}});
    tt_node *node = tt_add(module, TT_COPY, &source->type, TT_NODES(source));
    node->is_address = source->is_address;
    return node;
}

tt_node *cairn_tt_reshape(tt_module *module, tt_node *source, const tt_type *shape) {
    TT_EXPECT(module->arena, tt_count(&source->type) == tt_count(shape));
    if (tt_uniform(source))
        return cairn_tt_splat(module, tt_uniform(source), shape);
    tt_axes axes = {0};
    for (int axis = 0, next = 0; axis < source->type.rank; axis++) {
        if (source->type.shape[axis] == 1)
            continue;
        while (shape->shape[next] == 1)
            next++;
        if (shape->shape[next] != source->type.shape[axis]) {
            tt_node *node = cairn_tt_copy(module, source);
            node->type = with_element(shape, source->type.element);
            return node;
        }
        axes.of[axis] = (int8_t)next++;
    }
    return cairn_tt_view(module, source, shape, axes);
}

/* A function of uniform blocks is computed once, on their scalars. */
static tt_node *apply(tt_module *module, const char *name, tt_element result, int count,
                      tt_node *const *arguments) {
    tt_node *scalars[3];
    bool is_uniform = true;
    for (int i = 0; i < count; i++) {
        TT_EXPECT(module->arena, tt_same_shape(&arguments[i]->type, &arguments[0]->type));
        scalars[i] = tt_uniform(arguments[i]);
        is_uniform &= scalars[i] != NULL;
    }
    tt_type type = with_element(is_uniform ? &(tt_type){0} : &arguments[0]->type, result);
    tt_node *node = tt_add(module, TT_APPLY, &type, count, is_uniform ? scalars : arguments);
    node->function = cairn_tt_function(name);
    for (int i = 0; i < count; i++)
        node->is_address |= result == TT_I64 && arguments[i]->is_address;
    return is_uniform ? cairn_tt_splat(module, node, &arguments[0]->type) : node;
}

static tt_node *apply_to(tt_module *module, const char *name, tt_element result, tt_node *value) {
    return apply(module, name, result, 1, &value);
}

static tt_node *widen_float(tt_module *module, tt_node *value) {
    if (value->function && strcmp(value->function->name, "to bf16") == 0)
        return apply_to(module, "through bf16", TT_F32, tt_operand(value, 0));
    const char *name = cairn_tt_format(module->arena, "from %s", tt_info(value->type.element).name);
    return apply_to(module, name, TT_F32, value);
}

static tt_node *float_to_integer(tt_module *module, tt_node *value, tt_element to,
                                 bool is_unsigned) {
    if (to == TT_I64 && is_unsigned)
        return apply_to(module, "to u64", to, value);
    bool is_wide = to == TT_I64 || (to == TT_I32 && is_unsigned);
    value = apply_to(module, is_wide ? "to i64" : "to i32", is_wide ? TT_I64 : TT_I32, value);
    return cairn_tt_convert(module, value, to, false);
}

tt_node *cairn_tt_convert(tt_module *module, tt_node *value, tt_element to, bool is_unsigned) {
    tt_element from = value->type.element;
    if (from == to)
        return value;
    if (tt_is_narrow_float(from))
        return cairn_tt_convert(module, widen_float(module, value), to, is_unsigned);
    if (tt_is_narrow_float(to))
        return apply_to(module, cairn_tt_format(module->arena, "to %s", tt_info(to).name), to,
                        cairn_tt_convert(module, value, TT_F32, is_unsigned));
    if (tt_is_float(from) && !tt_is_float(to))
        return float_to_integer(module, value, to, is_unsigned);
    if (to == TT_I1)
        return apply_to(module, "to i1", to, value);
    if (from == TT_I1 && !is_unsigned) {
        tt_node *zero = cairn_tt_splat(module, cairn_tt_constant(module, TT_I32, 0), &value->type);
        tt_node *bit = apply_to(module, "cast", TT_I32, value);
        return cairn_tt_convert(module, apply(module, "subi", TT_I32, TT_NODES(zero, bit)), to,
                                false);
    }
    bool reads_unsigned = is_unsigned && from != TT_I1 && !tt_is_float(from);
    return apply_to(module, reads_unsigned ? "cast unsigned" : "cast", to, value);
}

tt_node *cairn_tt_bitcast(tt_module *module, tt_node *value, tt_element to) {
    tt_element from = value->type.element;
    TT_EXPECT(module->arena, tt_info(from).size == tt_info(to).size);
    if (from == to)
        return value;
    const char *name = from >= TT_F32 ? "to bits"
                       : to == TT_F32 ? "from 32 bits"
                       : to == TT_F64 ? "from 64 bits"
                                      : "cast";
    return apply_to(module, name, to, value);
}

/* Rounds to the nearest, and steps back if that is too large. */
tt_node *cairn_tt_round_to_zero(tt_module *module, tt_node *value, tt_element to) {
    if (to == TT_E4M3FNUZ || to == TT_E5M2FNUZ)
        TT_REFUSE(module->arena, "rounding to zero is not supported for %s", tt_info(to).name);
    tt_node *nearest = cairn_tt_convert(module, value, to, false);
    tt_node *back = cairn_tt_convert(module, nearest, value->type.element, false);
    tt_node *sizes[2];
    sizes[0] = cairn_tt_compute(module, "absf", 1, &back);
    sizes[1] = cairn_tt_compute(module, "absf", 1, &value);
    tt_node *grew = cairn_tt_compute(module, "cmpf ogt", 2, sizes);
    tt_node *step = cairn_tt_convert(module, grew, tt_integer_like(to), true);
    tt_node *bits = cairn_tt_bitcast(module, nearest, tt_integer_like(to));
    return cairn_tt_bitcast(module, cairn_tt_compute(module, "subi", TT_NODES(bits, step)), to);
}

tt_node *cairn_tt_to_pointer(tt_module *module, tt_node *integer) {
    TT_EXPECT(module->arena, integer->type.element == TT_I64);
    if (integer->is_address)
        return integer;
    tt_node *pointer = apply_to(module, "cast", TT_I64, integer);
    (tt_uniform(pointer) ? tt_uniform(pointer) : pointer)->is_loaded_address = true;
    return pointer;
}

tt_node *cairn_tt_select(tt_module *module, tt_node *condition, tt_node *chosen,
                         tt_node *otherwise) {
    TT_EXPECT(module->arena,
              condition->type.element == TT_I1 && chosen->type.element == otherwise->type.element);
    if (condition->type.rank == 0)
        condition = cairn_tt_splat(module, condition, &chosen->type);
    return apply(module, "select", chosen->type.element, TT_NODES(condition, chosen, otherwise));
}

tt_node *cairn_tt_compute(tt_module *module, const char *name, int count,
                          tt_node *const *arguments) {
    const tt_function *function = cairn_tt_function(name);
    if (!function || function->domain == TT_INTERNAL)
        TT_REFUSE(module->arena, "the function %s is not supported", name);
    TT_EXPECT(module->arena, count > 0 && count == function->arity);
    const tt_element element = arguments[0]->type.element;
    if (tt_is_float(element) != (function->domain == TT_ON_FLOATS))
        TT_REFUSE(module->arena, "the function %s does not take %s", name, tt_info(element).name);
    tt_element working = tt_is_narrow_float(element) ? TT_F32 : element;
    if (element == TT_I1 && function->domain != TT_ON_BITS)
        working = TT_I32;
    tt_node *widened[3];
    for (int i = 0; i < count; i++) {
        TT_EXPECT(module->arena, arguments[i]->type.element == element);
        widened[i] =
            cairn_tt_convert(module, arguments[i], working, function->domain == TT_ON_UNSIGNED);
    }
    if (strncmp(name, "cmp", 3) == 0)
        return apply(module, name, TT_I1, count, widened);
    return cairn_tt_convert(module, apply(module, name, working, count, widened), element, false);
}
