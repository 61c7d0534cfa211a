/* Graphs: capture a stream's work once, and replay it with one call.
 *
 * Capture runs nothing. Its end compiles the ops, and a replay gives the bits that launching them
 * one by one would, with fresh random numbers. Addresses and numbers are fixed at capture, so new
 * input is copied into the captured tensors.
 *
 * A graph keeps the memory of every buffer that it uses, freed or not, until it is reset. A buffer
 * that is both allocated and freed during the capture is a temporary, and may never be written.
 *
 * Under capture, whatever would wait for the stream or use lent memory fails with CAIRN_BAD_STATE,
 * and the capture goes on. Another stream joins the capture by waiting for an event recorded in it,
 * and the first stream must wait for that one in turn before the end. */
#ifndef CAIRN_GRAPH_H
#define CAIRN_GRAPH_H

#include "cairn/memory.h"

CAIRN_BEGIN_DECLS

typedef struct cairn_graph cairn_graph;

/* On which threads cairn_synchronize is refused while the capture lasts. */
typedef enum cairn_capture_mode {
    CAIRN_CAPTURE_GLOBAL = 0,       /* all */
    CAIRN_CAPTURE_THREAD_LOCAL = 1, /* the one that began it */
    CAIRN_CAPTURE_RELAXED = 2       /* none */
} cairn_capture_mode;

CAIRN_API cairn_status cairn_graph_create(cairn_graph **out);

/* Resets the graph first. Accepts NULL. */
CAIRN_API void cairn_graph_destroy(cairn_graph *graph);

/* Refused in queue mode 2, and on the default stream. Graphs with the same `pool` share the memory
 * of their temporaries, and their replays take turns; 0 gives the graph a pool of its own. */
CAIRN_API cairn_status cairn_graph_begin(cairn_graph *graph, cairn_stream *stream, uint64_t pool,
                                         cairn_capture_mode mode);

/* Waits for the work on the device. Any failure but the wrong stream leaves the graph reset. */
CAIRN_API cairn_status cairn_graph_end(cairn_graph *graph, cairn_stream *stream);

/* Queues the graph as one task, on any stream. Each generator that the graph draws from gives its
 * seed and offset now, and moves on. */
CAIRN_API cairn_status cairn_graph_replay(cairn_graph *graph, cairn_stream *stream);

/* Tracing makes a graph whose inputs and outputs are given at each call. It records all that this
 * thread launches, on any stream and in any queue mode, and leaves other threads alone. Its
 * temporaries live in the queue's workspace, so an idle graph holds no memory for them. */
CAIRN_API cairn_status cairn_graph_begin_trace(cairn_graph *graph, cairn_stream *stream);

/* `parameters` are distinct buffers of device memory, from before the trace or from during it. The
 * graph does not keep them. A failure leaves the graph reset. */
CAIRN_API cairn_status cairn_graph_end_trace(cairn_graph *graph, cairn_buffer *const *parameters,
                                             int count);

typedef struct cairn_binding {
    cairn_buffer *buffer;
    int64_t shift; /* bytes by which its tensors start later than the traced ones did */
} cairn_binding;

/* Replays a traced graph with a buffer for each parameter, which may be freed at once, as after
 * any op. A buffer that is written cannot stand for two parameters. */
CAIRN_API cairn_status cairn_graph_call(cairn_graph *graph, cairn_stream *stream,
                                        const cairn_binding *arguments, int count);

/* Abandons a capture, or waits for queued replays. The graph may then capture again. */
CAIRN_API cairn_status cairn_graph_reset(cairn_graph *graph);

/* A number that no pool has had yet. */
CAIRN_API uint64_t cairn_graph_new_pool(void);
CAIRN_API cairn_status cairn_graph_pool(cairn_graph *graph, uint64_t *pool);

typedef enum cairn_dump_format { CAIRN_DUMP_JSON = 0, CAIRN_DUMP_GRAPHVIZ = 1 } cairn_dump_format;

/* Writes the ops before and after compiling, the arena and the generated source. It is for people
 * to read, and its layout may change. */
CAIRN_API cairn_status cairn_graph_dump(cairn_graph *graph, cairn_dump_format format,
                                        const char *path);

/* True too for any stream while this thread traces. False for NULL. */
CAIRN_API bool cairn_stream_is_capturing(cairn_stream *stream);

/* Has the graph that is capturing `stream` call release(context) when it is reset, which is how
 * long a captured host call's context must last. After a failure, nothing is called. */
CAIRN_API cairn_status cairn_capture_adopt(cairn_stream *stream, void (*release)(void *context),
                                           void *context);

CAIRN_END_DECLS
#endif
