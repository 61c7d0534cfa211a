#include "cairn/private_trace.h"
#include "graph/recorder.h"
#include "memory/gauges.h"

#include <stdlib.h>

static cairn_status list_uses(const cairn_capture *capture, cairn_buffer_use **out,
                              int *out_count) {
    const cairn_trace *trace = &capture->trace;
    cairn_buffer_use *uses = calloc((size_t)trace->slot_count + 1, sizeof *uses);
    if (!uses)
        return CAIRN_NO_HEAP("a list of buffers");
    for (int i = 0; i < trace->operand_count; i++) {
        const cairn_traced_operand *own = &trace->operands[i];
        if (own->slot != CAIRN_NO_SLOT && own->operand.access != CAIRN_READ)
            uses[own->slot].is_written = true;
    }
    int count = 0;
    cairn_memory_lock();
    for (int slot = 0; slot < trace->slot_count; slot++) {
        cairn_buffer *buffer = capture->buffers.items[slot];
        bool is_new = trace->slots[slot].kind == CAIRN_SLOT_TEMPORARY;
        if (!buffer->is_freed)
            uses[count++] = (cairn_buffer_use){buffer, is_new, uses[slot].is_written};
    }
    cairn_memory_unlock();
    *out = uses;
    *out_count = count;
    return CAIRN_OK;
}

cairn_status cairn_trace_list_uses(cairn_stream *stream, cairn_buffer_use **out, int *out_count) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_REQUIRE_POINTER(out_count);
    cairn_capture *capture = cairn_recording_lock(stream);
    if (!capture)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "%s: no trace is open", __func__);
    return cairn_captures_unlock(list_uses(capture, out, out_count));
}
