#include "graph/recorder.h"

#include "base/process.h"
#include "graph/random_keys.h"
#include "ir/opcode.h"

/* An entry of slots_by_buffer. */
typedef struct known_buffer {
    const cairn_buffer *buffer;
    int slot;
} known_buffer;

static atomic_int open_count;            /* of the captures that record streams */
static _Thread_local uint64_t own_trace; /* a number, because another thread may end it */

static cairn_capture *lock_own_trace(void) {
    cairn_capture *trace = cairn_capture_lock_numbered(own_trace);
    if (trace && trace->recorder)
        return trace;
    if (trace)
        cairn_captures_unlock(CAIRN_OK);
    own_trace = 0;
    return NULL;
}

cairn_capture *cairn_recording_lock(cairn_stream *stream) {
    cairn_capture *trace = own_trace ? lock_own_trace() : NULL;
    if (trace)
        return trace;
    if (!atomic_load_explicit(&stream->capture, memory_order_relaxed))
        return NULL;
    cairn_captures_lock();
    cairn_capture *capture = atomic_load(&stream->capture);
    if (!capture)
        cairn_captures_unlock(CAIRN_OK);
    return capture;
}

bool cairn_stream_is_capturing(cairn_stream *stream) {
    if (stream && own_trace && lock_own_trace())
        return cairn_captures_unlock(CAIRN_OK) == CAIRN_OK;
    return stream && atomic_load(&stream->capture);
}

bool cairn_any_recording_is_open(void) {
    return atomic_load(&open_count) > 0;
}

cairn_status cairn_refuse_under_capture(cairn_stream *stream, const char *deed) {
    if (cairn_stream_is_capturing(stream))
        return CAIRN_REFUSE(CAIRN_REASON_UNDER_CAPTURE,
                            "Cannot %s during NPU graph capture: the stream is capturing, and its "
                            "work runs only when the graph is replayed",
                            deed);
    return CAIRN_OK;
}

cairn_status cairn_check_may_synchronize(void) {
    if (!cairn_any_recording_is_open())
        return CAIRN_OK;
    bool refused = false;
    cairn_captures_lock();
    for (const cairn_capture *capture = cairn_captures(); capture; capture = capture->next) {
        const cairn_recorder *open = capture->recorder;
        refused |=
            cairn_records_streams(capture) && open->mode != CAIRN_CAPTURE_RELAXED &&
            (open->mode == CAIRN_CAPTURE_GLOBAL || pthread_equal(open->thread, pthread_self()));
    }
    cairn_captures_unlock(CAIRN_OK);
    if (refused)
        return CAIRN_REFUSE(CAIRN_REASON_UNDER_CAPTURE,
                            "Cannot synchronize the device during NPU graph capture: captured "
                            "work runs only when it is replayed");
    return CAIRN_OK;
}

static int member_number(const cairn_recorder *recorder, const cairn_stream *stream) {
    int number = 0;
    while (number < recorder->member_count && recorder->members[number] != stream)
        number++;
    return number;
}

cairn_clock *cairn_recording_clock(cairn_capture *capture, const cairn_stream *stream) {
    return &capture->recorder->clocks[member_number(capture->recorder, stream)];
}

static void tick(cairn_recorder *recorder, const cairn_stream *stream) {
    int number = member_number(recorder, stream);
    recorder->clocks[number].ticks[number]++;
}

cairn_status cairn_recording_join(cairn_capture *capture, cairn_stream *stream,
                                  const cairn_clock *clock) {
    cairn_recorder *recorder = capture->recorder;
    if (capture->number == own_trace)
        return CAIRN_OK;
    if (member_number(recorder, stream) == recorder->member_count) {
        if (atomic_load(&stream->capture))
            return CAIRN_FAIL(CAIRN_BAD_STATE, "this stream is already part of another capture");
        if (recorder->member_count == CAIRN_MAX_RECORDED_STREAMS)
            return CAIRN_FAIL(CAIRN_BAD_STATE, "a capture can span at most %d streams",
                              CAIRN_MAX_RECORDED_STREAMS);
        atomic_fetch_add(&open_count, recorder->member_count == 0);
        recorder->members[recorder->member_count++] = stream;
        atomic_store(&stream->capture, capture);
        atomic_store(&stream->captured_strand.capture, capture->number);
        tick(recorder, stream);
    }
    uint32_t *own = cairn_recording_clock(capture, stream)->ticks;
    for (int i = 0; i < recorder->member_count; i++)
        own[i] = own[i] > clock->ticks[i] ? own[i] : clock->ticks[i];
    return CAIRN_OK;
}

static cairn_status open_locked(cairn_stream *stream, cairn_pool *pool, cairn_capture_mode mode,
                                cairn_capture **out) {
    CAIRN_TRY(cairn_capture_create(out));
    cairn_recorder *recorder = (*out)->recorder = calloc(1, sizeof *recorder);
    if (!recorder)
        return CAIRN_NO_HEAP("a capture");
    recorder->pool = pool;
    recorder->mode = mode;
    recorder->thread = pthread_self();
    own_trace = stream ? 0 : (*out)->number;
    return stream ? cairn_recording_join(*out, stream, recorder->clocks) : CAIRN_OK;
}

cairn_status cairn_recording_open(cairn_stream *stream, cairn_pool *pool, cairn_capture_mode mode,
                                  cairn_capture **out) {
    if (own_trace && lock_own_trace())
        return cairn_captures_unlock(CAIRN_FAIL(CAIRN_BAD_STATE, "this thread is already tracing"));
    cairn_captures_lock();
    return cairn_captures_unlock(open_locked(stream, pool, mode, out));
}

static void make_external(cairn_capture *capture, int slot) {
    cairn_slot *own = &capture->trace.slots[slot];
    if (own->kind == CAIRN_SLOT_TEMPORARY && cairn_buffer_keep(capture->buffers.items[slot]))
        own->kind = CAIRN_SLOT_EXTERNAL;
}

static bool is_entry_for(const void *entry, const void *buffer) {
    return ((const known_buffer *)entry)->buffer == buffer;
}

/* The capture's own buffers count as temporaries until its end shows which have outlived it. */
static cairn_status find_slot(cairn_capture *capture, cairn_buffer *buffer, int *out) {
    cairn_recorder *recorder = capture->recorder;
    uint64_t hash = cairn_hash_word(0, (uintptr_t)buffer);
    known_buffer *entry = cairn_table_find(&recorder->slots_by_buffer, hash, is_entry_for, buffer);
    *out = entry ? entry->slot : capture->buffers.count;
    if (entry)
        return CAIRN_OK;
    entry = malloc(sizeof *entry);
    CAIRN_TRY(cairn_list_adopt(&recorder->entries, entry));
    *entry = (known_buffer){buffer, *out};
    CAIRN_TRY(CAIRN_RESERVE(capture->buffers.items, capture->buffers.capacity, *out + 1));
    CAIRN_TRY(CAIRN_RESERVE(capture->trace.slots, capture->trace.slot_capacity, *out + 1));
    CAIRN_TRY(cairn_table_put(&recorder->slots_by_buffer, hash, is_entry_for, buffer, entry));
    capture->buffers.items[capture->buffers.count++] = buffer;
    capture->trace.slots[capture->trace.slot_count++] =
        (cairn_slot){buffer->size, CAIRN_SLOT_TEMPORARY, buffer->home == CAIRN_HOME_PINNED, 0};
    cairn_buffer_hold(buffer);
    if (atomic_load(&buffer->made_in) != capture->number)
        make_external(capture, *out);
    return CAIRN_OK;
}

cairn_status cairn_note_unrecorded_use(cairn_buffer *buffer) {
    uint64_t number = atomic_load_explicit(&buffer->made_in, memory_order_relaxed);
    if (number == 0)
        return CAIRN_OK;
    cairn_capture *capture = cairn_capture_lock_numbered(number);
    atomic_store(&buffer->made_in, 0);
    if (!capture)
        return CAIRN_OK;
    int slot = CAIRN_NO_SLOT;
    cairn_status status = capture->recorder ? find_slot(capture, buffer, &slot) : CAIRN_OK;
    if (status == CAIRN_OK && capture->recorder)
        make_external(capture, slot);
    return cairn_captures_unlock(status);
}

static cairn_status fill_in_last_op(cairn_capture *capture, const cairn_op *op,
                                    cairn_generator *generator) {
    int last = capture->trace.op_count - 1;
    for (int i = 0; i < op->operand_count; i++) {
        cairn_buffer *buffer = op->operands[i].tensor.buffer;
        if (buffer && buffer->home == CAIRN_HOME_CALLER)
            return CAIRN_REFUSE(CAIRN_REASON_UNDER_CAPTURE,
                                "Cannot copy to or from ordinary host memory during NPU graph "
                                "capture, because that blocks; use pinned memory and a "
                                "non-blocking copy, or copy outside the capture");
        if (buffer)
            CAIRN_TRY(
                find_slot(capture, buffer, &cairn_operands_of(&capture->trace, last)[i].slot));
    }
    int draws = cairn_op_draw_count(op);
    return draws > 0 ? cairn_record_draws(capture, generator, draws, &capture->trace.ops[last])
                     : CAIRN_OK;
}

cairn_status cairn_recording_add(cairn_capture *capture, cairn_stream *stream, const cairn_op *op,
                                 cairn_generator *generator) {
    const cairn_stream *grouping = capture->recorder->group_stream;
    if (grouping && grouping != stream)
        return CAIRN_FAIL(CAIRN_BAD_STATE,
                          "%s: a task group is open on another stream of this capture", op->name);
    CAIRN_TRY(cairn_trace_add_op(&capture->trace, op));
    cairn_status status = fill_in_last_op(capture, op, generator);
    if (status == CAIRN_OK)
        tick(capture->recorder, stream);
    else
        cairn_trace_remove_last_op(&capture->trace);
    return status;
}

static void forget_slots(cairn_recorder *recorder) {
    cairn_table_clear(&recorder->slots_by_buffer);
    cairn_list_clear(&recorder->entries, free);
}

void cairn_recording_cut(cairn_capture *capture, cairn_capture *part) {
    for (int slot = 0; slot < capture->trace.slot_count; slot++) {
        cairn_buffer *buffer = capture->buffers.items[slot];
        uint64_t own = capture->number;
        make_external(capture, slot);
        atomic_compare_exchange_strong(&buffer->made_in, &own, 0);
    }
    part->trace = capture->trace;
    part->buffers = capture->buffers;
    capture->trace = (cairn_trace){0};
    capture->buffers = (cairn_list){0};
    forget_slots(capture->recorder);
}

cairn_status cairn_capture_adopt(cairn_stream *stream, void (*release)(void *context),
                                 void *context) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(release);
    cairn_capture *capture = cairn_recording_lock(stream);
    if (!capture)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "%s: the stream is not being captured", __func__);
    return cairn_captures_unlock(cairn_capture_keep(capture, release, context));
}

/* Returns whether all of its streams' work leads back to the first. */
static bool end_recorder(cairn_capture *capture) {
    cairn_recorder *recorder = capture->recorder;
    bool joined = true;
    for (int i = 0; i < recorder->member_count; i++) {
        joined &= recorder->clocks[0].ticks[i] == recorder->clocks[i].ticks[i];
        atomic_store(&recorder->members[i]->capture, NULL);
        if (cairn_is_sanitizing())
            cairn_order_host_after_strand(&recorder->members[i]->captured_strand);
    }
    atomic_fetch_sub(&open_count, recorder->member_count > 0);
    forget_slots(recorder);
    free(recorder);
    capture->recorder = NULL;
    return joined;
}

static cairn_status make_parameter(cairn_capture *capture, cairn_buffer *buffer) {
    int slot = CAIRN_NO_SLOT;
    int number = capture->parameter_count++;
    CAIRN_REQUIRE(buffer && buffer->home == CAIRN_HOME_DEVICE,
                  "parameter %d should be a buffer of device memory", number);
    CAIRN_TRY(find_slot(capture, buffer, &slot));
    cairn_slot *own = &capture->trace.slots[slot];
    CAIRN_REQUIRE(own->kind != CAIRN_SLOT_PARAMETER, "parameter %d is given twice", number);
    if (own->kind == CAIRN_SLOT_EXTERNAL)
        cairn_buffer_let_go(buffer);
    cairn_buffer_drop(buffer);
    capture->buffers.items[slot] = NULL;
    own->kind = CAIRN_SLOT_PARAMETER;
    own->parameter = number;
    return CAIRN_OK;
}

cairn_status cairn_recording_close(cairn_capture *capture, cairn_buffer *const *parameters,
                                   int count) {
    cairn_status status = CAIRN_OK;
    cairn_captures_lock();
    for (int i = 0; i < count && status == CAIRN_OK; i++)
        status = make_parameter(capture, parameters[i]);
    if (capture->recorder->group_stream)
        status = CAIRN_FAIL(
            CAIRN_BAD_STATE,
            "The capture ended inside a task group: graph_task_group_end must come first");
    if (!end_recorder(capture))
        status = CAIRN_FAIL(CAIRN_BAD_STATE,
                            "A side stream joined the capture but was not joined back: the "
                            "capturing stream must wait for it before the capture ends");
    for (int slot = 0; slot < capture->trace.slot_count; slot++)
        make_external(capture, slot);
    return cairn_captures_unlock(status);
}

void cairn_recording_abandon(cairn_capture *capture) {
    cairn_captures_lock();
    if (capture->recorder)
        end_recorder(capture);
    cairn_captures_unlock(CAIRN_OK);
}
