/* Builds a module's values, and checks that their operands fit. */
#ifndef CAIRN_TRITON_VALUES_H
#define CAIRN_TRITON_VALUES_H

#include "triton/module.h"

tt_node *cairn_tt_constant(tt_module *module, tt_element element, int64_t bits);
tt_node *cairn_tt_range(tt_module *module, int64_t start, int32_t size);

/* Of `shape`, only the sizes count. */
tt_node *cairn_tt_view(tt_module *module, tt_node *source, const tt_type *shape, tt_axes axes);
tt_node *cairn_tt_splat(tt_module *module, tt_node *scalar, const tt_type *shape);
tt_node *cairn_tt_copy(tt_module *module, tt_node *source);
tt_node *cairn_tt_reshape(tt_module *module, tt_node *source, const tt_type *shape);

/* Applies a function that a statement may name. Narrow floats and I1 go through a wider type. */
tt_node *cairn_tt_compute(tt_module *module, const char *name, int count,
                          tt_node *const *arguments);
tt_node *cairn_tt_select(tt_module *module, tt_node *condition, tt_node *chosen,
                         tt_node *otherwise);

/* `is_unsigned` is about the integer that it converts from, or else the one that it converts to. */
tt_node *cairn_tt_convert(tt_module *module, tt_node *value, tt_element to, bool is_unsigned);
tt_node *cairn_tt_round_to_zero(tt_module *module, tt_node *value, tt_element to);
tt_node *cairn_tt_bitcast(tt_module *module, tt_node *value, tt_element to);
tt_node *cairn_tt_to_pointer(tt_module *module, tt_node *integer);

#endif
