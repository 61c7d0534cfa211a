/* A user's own spans. On a stream, a host call at each end of the range takes the time. */
#include "cairn/private_ranges.h"

#include <stdlib.h>
#include <string.h>

#include "base/spans.h"
#include "base/status.h"
#include "cairn/graph.h"
#include "cairn/host.h"

struct cairn_range {
    atomic_int holds;     /* the user's, and one for each queued host call */
    cairn_stream *stream; /* NULL unless its beginning is queued there */
    int64_t began, began_on_queue;
    char name[];
};

static void drop_range(cairn_range *range) {
    if (atomic_fetch_sub(&range->holds, 1) == 1)
        free(range);
}

static const char *begin_on_queue(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count;
    cairn_range *range = context;
    range->began_on_queue = cairn_span_begin();
    drop_range(range);
    return NULL;
}

static const char *end_on_queue(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count;
    cairn_range *range = context;
    cairn_span_end(range->began_on_queue, CAIRN_TRACK_QUEUE, range->name);
    drop_range(range);
    return NULL;
}

static cairn_status queue_edge(cairn_range *range, cairn_host_function edge) {
    atomic_fetch_add(&range->holds, 1);
    cairn_status status = cairn_host_call(range->stream, "range", NULL, 0, edge, range);
    if (status != CAIRN_OK)
        atomic_fetch_sub(&range->holds, 1);
    return status;
}

cairn_status cairn_range_begin(const char *name, cairn_stream *stream, cairn_range **out) {
    CAIRN_REQUIRE_POINTER(name);
    CAIRN_REQUIRE_POINTER(out);
    *out = NULL;
    const int64_t now = cairn_span_begin();
    if (!now)
        return CAIRN_OK;
    const size_t size = strlen(name) + 1;
    cairn_range *range = calloc(1, sizeof *range + size);
    if (!range)
        return CAIRN_NO_HEAP("a range");
    atomic_init(&range->holds, 1);
    range->stream = cairn_stream_is_capturing(stream) ? NULL : stream;
    range->began = now;
    memcpy(range->name, name, size);
    cairn_status status = range->stream ? queue_edge(range, begin_on_queue) : CAIRN_OK;
    if (status == CAIRN_OK)
        *out = range;
    else
        drop_range(range);
    return status;
}

cairn_status cairn_range_end(cairn_range *range) {
    if (!range)
        return CAIRN_OK;
    cairn_span_end(range->began, CAIRN_TRACK_CALLER, range->name);
    cairn_status status = range->stream && !cairn_stream_is_capturing(range->stream)
                              ? queue_edge(range, end_on_queue)
                              : CAIRN_OK;
    drop_range(range);
    return status;
}
