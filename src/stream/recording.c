#include "stream/recording.h"

#include "base/process.h"
#include "stream/generator.h"

typedef struct possession {
    void (*release)(void *context);
    void *context;
} possession;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_recording *recordings;
static uint64_t last_number;
static atomic_int open_count;            /* of captures, not of traces */
static _Thread_local uint64_t own_trace; /* a number, because another thread may end it */

static cairn_recording *lock_own_trace(void) {
    cairn_recording *trace = cairn_recording_lock_numbered(own_trace);
    if (trace && trace->is_open)
        return trace;
    if (trace)
        pthread_mutex_unlock(&lock);
    own_trace = 0;
    return NULL;
}

cairn_recording *cairn_recording_lock(cairn_stream *stream) {
    cairn_recording *trace = own_trace ? lock_own_trace() : NULL;
    if (trace)
        return trace;
    if (!atomic_load_explicit(&stream->recording, memory_order_relaxed))
        return NULL;
    pthread_mutex_lock(&lock);
    cairn_recording *recording = atomic_load(&stream->recording);
    if (!recording)
        pthread_mutex_unlock(&lock);
    return recording;
}

cairn_recording *cairn_recording_lock_numbered(uint64_t number) {
    if (number == 0 || cairn_is_forked_child())
        return NULL;
    pthread_mutex_lock(&lock);
    cairn_recording *recording = recordings;
    while (recording && recording->number != number)
        recording = recording->next;
    if (!recording)
        pthread_mutex_unlock(&lock);
    return recording;
}

cairn_status cairn_recording_unlock(cairn_status status) {
    pthread_mutex_unlock(&lock);
    return status;
}

bool cairn_stream_is_capturing(cairn_stream *stream) {
    if (stream && own_trace && lock_own_trace())
        return cairn_recording_unlock(CAIRN_OK) == CAIRN_OK;
    return stream && atomic_load(&stream->recording);
}

bool cairn_any_recording_is_open(void) {
    return atomic_load(&open_count) > 0;
}

cairn_status cairn_check_may_synchronize(void) {
    if (!cairn_any_recording_is_open())
        return CAIRN_OK;
    bool refused = false;
    pthread_mutex_lock(&lock);
    for (const cairn_recording *open = recordings; open; open = open->next)
        refused |=
            open->member_count > 0 && open->mode != CAIRN_CAPTURE_RELAXED &&
            (open->mode == CAIRN_CAPTURE_GLOBAL || pthread_equal(open->thread, pthread_self()));
    pthread_mutex_unlock(&lock);
    if (refused)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "Cannot synchronize the device during NPU graph "
                                           "capture: captured work runs only when it is replayed");
    return CAIRN_OK;
}

static int member_number(const cairn_recording *recording, const cairn_stream *stream) {
    int number = 0;
    while (number < recording->member_count && recording->members[number] != stream)
        number++;
    return number;
}

cairn_clock *cairn_recording_clock(cairn_recording *recording, const cairn_stream *stream) {
    return &recording->clocks[member_number(recording, stream)];
}

static void tick(cairn_recording *recording, const cairn_stream *stream) {
    int number = member_number(recording, stream);
    recording->clocks[number].ticks[number]++;
}

cairn_status cairn_recording_join(cairn_recording *recording, cairn_stream *stream,
                                  const cairn_clock *clock) {
    if (recording->number == own_trace)
        return CAIRN_OK;
    if (member_number(recording, stream) == recording->member_count) {
        if (atomic_load(&stream->recording))
            return CAIRN_FAIL(CAIRN_BAD_STATE, "this stream is already part of another capture");
        if (recording->member_count == CAIRN_MAX_RECORDED_STREAMS)
            return CAIRN_FAIL(CAIRN_BAD_STATE, "a capture can span at most %d streams",
                              CAIRN_MAX_RECORDED_STREAMS);
        recording->members[recording->member_count++] = stream;
        atomic_store(&stream->recording, recording);
        tick(recording, stream);
    }
    uint32_t *own = cairn_recording_clock(recording, stream)->ticks;
    for (int i = 0; i < recording->member_count; i++)
        own[i] = own[i] > clock->ticks[i] ? own[i] : clock->ticks[i];
    return CAIRN_OK;
}

cairn_status cairn_recording_open(cairn_stream *stream, cairn_pool *pool, cairn_capture_mode mode,
                                  cairn_recording **out) {
    if (own_trace && lock_own_trace())
        return cairn_recording_unlock(
            CAIRN_FAIL(CAIRN_BAD_STATE, "this thread is already tracing"));
    cairn_recording *recording = calloc(1, sizeof *recording);
    cairn_clock *clocks = calloc(CAIRN_MAX_RECORDED_STREAMS, sizeof *clocks);
    cairn_status status = recording && clocks ? CAIRN_OK : CAIRN_NO_HEAP("a capture");
    pthread_mutex_lock(&lock);
    if (recording && clocks) {
        *recording = (cairn_recording){.number = ++last_number,
                                       .next = recordings,
                                       .is_open = true,
                                       .clocks = clocks,
                                       .pool = pool,
                                       .mode = mode,
                                       .thread = pthread_self()};
        status = stream ? cairn_recording_join(recording, stream, clocks) : CAIRN_OK;
    }
    if (status == CAIRN_OK) {
        *out = recordings = recording;
        atomic_fetch_add(&open_count, stream != NULL);
        own_trace = stream ? 0 : last_number;
    } else {
        free(recording);
        free(clocks);
    }
    return cairn_recording_unlock(status);
}

static bool stands_for(const void *slot, const void *buffer) {
    return ((const cairn_slot *)slot)->real == buffer;
}

static void make_visible(cairn_slot *slot) {
    if (slot->standing == CAIRN_TEMPORARY && cairn_buffer_keep(slot->real))
        slot->standing = CAIRN_VISIBLE;
}

/* The recording's own buffers count as temporaries until its end shows which have outlived it. */
static cairn_status find_slot(cairn_recording *recording, cairn_buffer *buffer, cairn_slot **out) {
    uint64_t hash = cairn_hash_word(0, (uintptr_t)buffer);
    *out = cairn_table_find(&recording->slots_by_buffer, hash, stands_for, buffer);
    if (*out)
        return CAIRN_OK;
    CAIRN_TRY(cairn_listing_add_slot(&recording->plan.source, buffer, out));
    cairn_buffer_hold(buffer);
    (*out)->standing = CAIRN_TEMPORARY;
    if (atomic_load(&buffer->made_in) != recording->number)
        make_visible(*out);
    return cairn_table_put(&recording->slots_by_buffer, hash, stands_for, buffer, *out);
}

cairn_status cairn_note_unrecorded_use(cairn_buffer *buffer) {
    uint64_t number = atomic_load_explicit(&buffer->made_in, memory_order_relaxed);
    if (number == 0)
        return CAIRN_OK;
    cairn_recording *recording = cairn_recording_lock_numbered(number);
    atomic_store(&buffer->made_in, 0);
    if (!recording)
        return CAIRN_OK;
    cairn_slot *slot = NULL;
    cairn_status status = recording->is_open ? find_slot(recording, buffer, &slot) : CAIRN_OK;
    if (slot)
        make_visible(slot);
    return cairn_recording_unlock(status);
}

static cairn_status fill_in(cairn_recording *recording, cairn_node *node,
                            cairn_generator *generator) {
    for (int i = 0; i < node->op.operand_count; i++) {
        cairn_tensor *view = &node->operands[i].tensor;
        cairn_slot *slot = NULL;
        if (!view->buffer)
            continue;
        if (view->buffer->home == CAIRN_HOME_CALLER)
            return CAIRN_FAIL(CAIRN_BAD_STATE,
                              "Cannot copy to or from ordinary host memory during NPU graph "
                              "capture, because that blocks; use pinned memory and a non-blocking "
                              "copy, or copy outside the capture");
        CAIRN_TRY(find_slot(recording, view->buffer, &slot));
        view->buffer = &slot->buffer;
    }
    int draws = cairn_op_draw_count(&node->op);
    return draws > 0 ? cairn_record_draws(recording, generator, draws, node) : CAIRN_OK;
}

cairn_status cairn_recording_add(cairn_recording *recording, cairn_stream *stream,
                                 const cairn_op *op, cairn_generator *generator) {
    cairn_listing *listing = &recording->plan.source;
    cairn_node *node = NULL;
    CAIRN_TRY(cairn_listing_add(listing, op, &node));
    cairn_status status = fill_in(recording, node, generator);
    if (status == CAIRN_OK) {
        tick(recording, stream);
    } else {
        listing->nodes.count--;
        cairn_node_free(node);
    }
    return status;
}

cairn_status cairn_capture_adopt(cairn_stream *stream, void (*release)(void *context),
                                 void *context) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(release);
    cairn_recording *recording = cairn_recording_lock(stream);
    if (!recording)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "%s: the stream is not being captured", __func__);
    possession *adopted = malloc(sizeof *adopted);
    if (adopted)
        *adopted = (possession){release, context};
    return cairn_recording_unlock(cairn_list_adopt(&recording->adopted, adopted));
}

/* Returns whether all their work leads back to the first. */
static bool release_streams(cairn_recording *recording) {
    bool joined = true;
    for (int i = 0; i < recording->member_count; i++) {
        joined &= recording->clocks[0].ticks[i] == recording->clocks[i].ticks[i];
        atomic_store(&recording->members[i]->recording, NULL);
    }
    atomic_fetch_sub(&open_count, recording->member_count > 0);
    recording->member_count = 0;
    recording->is_open = false;
    cairn_table_clear(&recording->slots_by_buffer);
    free(recording->clocks);
    recording->clocks = NULL;
    return joined;
}

static cairn_status make_parameter(cairn_recording *recording, cairn_buffer *buffer) {
    cairn_slot *slot = NULL;
    int number = recording->parameter_count++;
    CAIRN_REQUIRE(buffer && buffer->home == CAIRN_HOME_DEVICE,
                  "parameter %d should be a buffer of device memory", number);
    CAIRN_TRY(find_slot(recording, buffer, &slot));
    CAIRN_REQUIRE(slot->standing != CAIRN_BOUND, "parameter %d is given twice", number);
    if (slot->standing == CAIRN_VISIBLE)
        cairn_buffer_let_go(buffer);
    cairn_buffer_drop(buffer);
    slot->standing = CAIRN_BOUND;
    slot->parameter = number;
    return CAIRN_OK;
}

cairn_status cairn_recording_close(cairn_recording *recording, cairn_buffer *const *parameters,
                                   int count) {
    const cairn_list *slots = &recording->plan.source.slots;
    cairn_status status = CAIRN_OK;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < count && status == CAIRN_OK; i++)
        status = make_parameter(recording, parameters[i]);
    bool joined = release_streams(recording);
    for (int i = 0; i < slots->count; i++)
        make_visible(slots->items[i]);
    pthread_mutex_unlock(&lock);
    if (!joined)
        return CAIRN_FAIL(CAIRN_BAD_STATE,
                          "A side stream joined the capture but was not joined back: the capturing "
                          "stream must wait for it before the capture ends");
    return status;
}

static void release_possession(void *item) {
    possession *adopted = item;
    adopted->release(adopted->context);
    free(adopted);
}

static void free_key_source(void *item) {
    cairn_generator_destroy(((cairn_key_source *)item)->generator);
    free(item);
}

void cairn_recording_destroy(cairn_recording *recording) {
    pthread_mutex_lock(&lock);
    release_streams(recording);
    cairn_recording **link = &recordings;
    while (*link != recording)
        link = &(*link)->next;
    *link = recording->next;
    pthread_mutex_unlock(&lock);
    const cairn_list *slots = &recording->plan.source.slots;
    for (int i = 0; i < slots->count; i++) {
        const cairn_slot *slot = slots->items[i];
        if (slot->standing == CAIRN_VISIBLE)
            cairn_buffer_let_go(slot->real);
        if (slot->standing != CAIRN_BOUND)
            cairn_buffer_drop(slot->real);
    }
    cairn_list_clear(&recording->shared_slots, NULL);
    free(recording->check);
    cairn_plan_clear(&recording->plan);
    cairn_list_clear(&recording->key_sources, free_key_source);
    cairn_list_clear(&recording->adopted, release_possession);
    free(recording);
}
