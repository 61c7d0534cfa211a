/* Writes the operations that take whole blocks from memory: reductions, scans, maps, histograms and
 * dots. */
#ifndef CAIRN_TRITON_EMIT_COLLECTIVES_H
#define CAIRN_TRITON_EMIT_COLLECTIVES_H

#include "triton/emit/uses.h"

typedef void (*tt_body_writer)(tt_writer *writer, const tt_body *body);

void cairn_tt_write_collective(tt_writer *writer, const tt_node *node, tt_body_writer write_body);

#endif
