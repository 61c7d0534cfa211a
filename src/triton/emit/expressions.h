/* C expressions for one element of a value. */
#ifndef CAIRN_TRITON_EMIT_EXPRESSIONS_H
#define CAIRN_TRITON_EMIT_EXPRESSIONS_H

#include "triton/emit/uses.h"

/* A scalar's variable, or the pointer to a stored block. */
const char *cairn_tt_variable(tt_arena *arena, const tt_node *node);

/* The node's function, of arguments whose type is that of `first`. */
const char *cairn_tt_call(tt_arena *arena, const tt_node *node, tt_element first,
                          const char *const *arguments);

/* Where the current element lies in a row-major block. Axis `skipped` counts as 0. */
const char *cairn_tt_position(const tt_nest *nest, const tt_type *type, tt_axes axes, int skipped);

/* The site and the bounds of an access, as the prelude's functions take them. */
const char *cairn_tt_guard(tt_arena *arena, const tt_node *access);

/* The current element, given those of the use's operands. */
const char *cairn_tt_element_of(const tt_nest *nest, const tt_use *use,
                                const char *const *operands);

/* Declares a constant in `where`, and gives its name. */
const char *cairn_tt_define(tt_nest *nest, tt_text *where, const char *type, const char *value);

#endif
