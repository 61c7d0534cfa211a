/* A scatter that adds into a 16-bit table keeps its sums in float32, and rounds each element once.
 * Rounded after every addition, a bfloat16 sum of ones would stop growing at 256. */
#ifndef CAIRN_OPS_WIDE_SUMS_H
#define CAIRN_OPS_WIDE_SUMS_H

#include "ops/launch.h"

/* Whether the op adds to a 16-bit table, and may reach one of its elements twice. */
bool cairn_needs_wide_sums(const cairn_op *op);

/* Launches such an op as several, of which only the last writes the table. Their time and memory
 * are in proportion to the list, however large the table is. */
cairn_status cairn_launch_wide_sums(cairn_stream *stream, const cairn_op *op);

#endif
