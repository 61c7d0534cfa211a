/* Waiting for streams and devices, and switching the queue mode. Capture refuses all of these. */
#include "base/process.h"
#include "graph/recorder.h"
#include "stream/startup.h"

cairn_status cairn_stream_destroy(cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE(!cairn_stream_is_default(stream), "the default stream cannot be destroyed");
    CAIRN_TRY(cairn_refuse_under_capture(stream, "destroy a stream"));
    CAIRN_TRY(cairn_stream_finish(stream));
    if (cairn_is_sanitizing())
        cairn_order_host_after_strand(&stream->strand);
    cairn_status status = cairn_take_error_or_notice(&stream->client.errors);
    atomic_store(&stream->in_use, false);
    return status;
}

cairn_status cairn_stream_synchronize(cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(cairn_refuse_under_capture(stream, "wait for a stream"));
    CAIRN_TRY(cairn_stream_finish(stream));
    if (cairn_is_sanitizing())
        cairn_order_host_after_strand(&stream->strand);
    return cairn_take_error_or_notice(&stream->client.errors);
}

cairn_status cairn_stream_query(cairn_stream *stream, bool *idle) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(idle);
    CAIRN_TRY(cairn_refuse_under_capture(stream, "query a stream"));
    *idle = !cairn_backlog_holds(&stream->backlog) &&
            cairn_timeline_reached(cairn_queue_timeline(stream->queue),
                                   atomic_load(&stream->client.last_ticket));
    if (cairn_is_sanitizing() && *idle)
        cairn_order_host_after_strand(&stream->strand);
    /* A caller that polls goes on to read the results, just as one that waits does. */
    return *idle ? cairn_take_error_or_notice(&stream->client.errors)
                 : cairn_queue_check_pause(stream->queue);
}

static bool is_on(const cairn_stream *stream, int device) {
    return device == CAIRN_ALL_DEVICES || stream->device == device;
}

cairn_status cairn_device_synchronize(int device) {
    CAIRN_TRY(cairn_check_may_wait());
    CAIRN_TRY(device == CAIRN_ALL_DEVICES ? CAIRN_OK : cairn_start_device(device));
    CAIRN_TRY(cairn_check_may_synchronize());
    for (cairn_stream *stream = cairn_streams(); stream; stream = stream->next)
        if (is_on(stream, device))
            CAIRN_TRY(cairn_stream_finish(stream));
    if (cairn_is_sanitizing())
        cairn_order_host_after_device(device);
    for (cairn_stream *stream = cairn_streams(); stream; stream = stream->next)
        if (is_on(stream, device))
            CAIRN_TRY(cairn_take_error_or_notice(&stream->client.errors));
    return CAIRN_OK;
}

cairn_status cairn_synchronize(void) {
    return cairn_device_synchronize(CAIRN_ALL_DEVICES);
}

/* Each launch reads the mode once, and every mode runs an op after those before it in its queue.
 * So a switch has nothing to wait for. */
cairn_status cairn_set_queue_mode(int mode) {
    CAIRN_REQUIRE(mode >= 0 && mode <= 2, "TASK_QUEUE_ENABLE should be 0, 1 or 2, not %d", mode);
    CAIRN_TRY(cairn_runtime_start());
    if (cairn_any_recording_is_open())
        return CAIRN_REFUSE(CAIRN_REASON_UNDER_CAPTURE,
                            "Cannot change TASK_QUEUE_ENABLE during NPU graph capture");
    cairn_runtime_set_queue_mode(mode);
    return CAIRN_OK;
}
