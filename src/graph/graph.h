/* What model files need of graphs, beside cairn/graph.h. */
#ifndef CAIRN_GRAPH_GRAPH_H
#define CAIRN_GRAPH_GRAPH_H

#include "cairn/graph.h"
#include "graph/capture.h"

/* What the graph has traced, until it is reset. NULL unless a trace has ended. */
const cairn_capture *cairn_graph_trace(const cairn_graph *graph);

/* Makes a traced graph of valid ops. Their slots are the parameters in order, and then temporaries.
 * It may take the trace over, and then leaves it empty. After success alone, it calls
 * release(context) when it no longer needs the trace's programs. */
cairn_status cairn_graph_from_trace(int device, cairn_trace *trace, void (*release)(void *context),
                                    void *context, cairn_graph **out);

/* cairn_graph_call for such a graph, whose ops draw from `generator`. */
cairn_status cairn_graph_call_drawing(cairn_graph *graph, cairn_stream *stream,
                                      const cairn_binding *arguments, int count,
                                      cairn_generator *generator);

#endif
