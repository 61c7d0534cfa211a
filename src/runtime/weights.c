/* Marking a buffer as a weight. That waits for every launch, so that each one holds a weight from
 * its start to its end, or not at all. */
#include "cpu/weights.h"

#include "base/process.h"
#include "cairn/matmul.h"
#include "stream/startup.h"
#include "stream/stream.h"

static cairn_status mark(void *buffer) {
    return cairn_weight_create(buffer);
}

cairn_status cairn_buffer_allow_packing(cairn_buffer *buffer) {
    CAIRN_REQUIRE(buffer && buffer->home == CAIRN_HOME_DEVICE,
                  "cairn_buffer_allow_packing: only a buffer of device memory can be packed");
    if (buffer->weight)
        return CAIRN_OK;
    CAIRN_TRY(cairn_runtime_start());
    CAIRN_TRY(cairn_check_may_wait());
    /* Waiting with no queue locked lets other threads go on, and can be interrupted. */
    CAIRN_TRY(cairn_timelines_await());
    return cairn_while_queues_rest(mark, buffer);
}
