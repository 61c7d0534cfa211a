/* Showing a compiled plan to people. */
#ifndef CAIRN_GRAPH_DUMP_H
#define CAIRN_GRAPH_DUMP_H

#include "cairn/graph.h"
#include "compiler/plan.h"

cairn_status cairn_dump_plan(const cairn_plan *plan, cairn_dump_format format, const char *path);

#endif
