/* Host calls: queued ones, and those that the caller runs itself between begin and end. */
#include "base/kernel_log.h"
#include "base/process.h"
#include "base/spans.h"
#include "cpu/weights.h"
#include "graph/recorder.h"
#include "graph/sanitizing.h"
#include "ir/validity.h"
#include "memory/pager/pager.h"
#include "runtime/submit.h"

/* When this thread last began to touch device memory, if a profile was open. */
static _Thread_local int64_t host_began;

/* The same for the log of kernels, with the call that it was in. */
static _Thread_local int64_t host_logged_from;
static _Thread_local cairn_kernel_site host_site;

static cairn_status check_operands(const char *name, const cairn_operand *operands, int count) {
    CAIRN_REQUIRE(name, "a host call needs a name");
    return cairn_check_operands(name, operands, count);
}

cairn_status cairn_host_call(cairn_stream *stream, const char *name, const cairn_operand *operands,
                             int count, cairn_host_function function, void *context) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(check_operands(name, operands, count));
    CAIRN_REQUIRE_POINTER(function);
    cairn_op op = {.opcode = CAIRN_OP_HOST_CALL,
                   .name = name,
                   .operands = (cairn_operand *)operands,
                   .operand_count = count,
                   .host = {function, context}};
    return cairn_stream_submit(stream, &op, NULL);
}

cairn_status cairn_host_begin(cairn_stream *stream, const cairn_operand *operands, int count) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(check_operands(__func__, operands, count));
    CAIRN_TRY(cairn_refuse_under_capture(stream, "read or write a tensor from the host"));
    if (cairn_is_sanitizing())
        CAIRN_TRY(cairn_sanitizer_check(stream, operands, count));
    for (int i = 0; i < count; i++)
        if (operands[i].tensor.buffer)
            CAIRN_TRY(cairn_note_unrecorded_use(operands[i].tensor.buffer));
    CAIRN_TRY(cairn_stream_catch_up(stream));
    CAIRN_TRY(cairn_stream_synchronize(stream));
    char cause[CAIRN_MESSAGE_SIZE];
    for (int i = 0; i < count; i++)
        if ((operands[i].access & CAIRN_READ) &&
            cairn_find_invalid(&operands[i].tensor, cause) != CAIRN_COVERS_NONE)
            return cairn_fail_invalid_read(cause);
    CAIRN_TRY(cairn_pager_open(operands, count));
    for (int i = 0; i < count; i++)
        cairn_weight_unpack(operands[i].tensor.buffer);
    host_began = cairn_span_begin();
    host_logged_from = cairn_kernel_begin();
    if (host_logged_from)
        host_site = cairn_queue_site(stream->queue);
    return CAIRN_OK;
}

cairn_status cairn_host_end(const char *name, const cairn_operand *operands, int count,
                            cairn_host_outcome outcome) {
    CAIRN_TRY(cairn_refuse_forked_child());
    CAIRN_TRY(check_operands(name, operands, count));
    CAIRN_REQUIRE((unsigned)outcome <= CAIRN_HOST_FAILED, "%s: %d is not an outcome", name,
                  (int)outcome);
    cairn_pager_close(operands, count);
    cairn_clear_stamps(operands, count);
    if (outcome != CAIRN_HOST_ACCESSED) {
        cairn_count_one(CAIRN_COUNT_HOST_CALLS);
        cairn_span_end(host_began, CAIRN_TRACK_CALLER, name);
        if (host_logged_from)
            cairn_kernel_log_add(host_logged_from, name, host_site, true);
    }
    host_began = host_logged_from = 0;
    for (int i = 0; i < count && outcome != CAIRN_HOST_REFUSED; i++) {
        if (outcome == CAIRN_HOST_FAILED && (operands[i].access & CAIRN_WRITE))
            cairn_mark_invalid(&operands[i].tensor, name);
        else
            cairn_mark_written(&operands[i], 1);
    }
    return CAIRN_OK;
}
