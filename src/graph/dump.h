/* Showing a compiled plan to people. */
#ifndef CAIRN_GRAPH_DUMP_H
#define CAIRN_GRAPH_DUMP_H

#include "cairn/graph.h"
#include "graph/replay.h"

cairn_status cairn_dump(const cairn_replayer *replayer, cairn_dump_format format, const char *path);

#endif
