/* Writes the nest of loops that computes one block, or has one effect. It tries each likely choice
 * of axes, and keeps the cheapest. */
#ifndef CAIRN_TRITON_EMIT_NEST_H
#define CAIRN_TRITON_EMIT_NEST_H

#include "triton/emit/uses.h"

/* Computes a node that is kept, or runs a store, an atomic or an assertion. */
void cairn_tt_write_node(tt_writer *writer, tt_node *node);

/* Copies a value to the block that the variable `to` points to. */
void cairn_tt_write_copy(tt_writer *writer, tt_node *value, const char *to);

/* Sets a dot's tt_affine `matrix` to where the copy's source lies, or else to a copy of it. */
void cairn_tt_write_factor(tt_writer *writer, const tt_node *copy, const char *matrix);

#endif
