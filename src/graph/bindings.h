/* A traced graph's parameters: slots that each call binds to buffers of its own. */
#ifndef CAIRN_GRAPH_BINDINGS_H
#define CAIRN_GRAPH_BINDINGS_H

#include "cairn/graph.h"
#include "graph/capture.h"
#include "graph/executable.h"

/* Checks that the executable, run with these, stays inside them and meets no new overlap. */
cairn_status cairn_check_bindings(const cairn_capture *capture, const cairn_executable *executable,
                                  const cairn_binding *bindings, int count);

#endif
