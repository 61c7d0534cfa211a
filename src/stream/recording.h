/* The recorder. While a stream is being recorded, its ops are added to a listing, and do not run.
 */
#ifndef CAIRN_STREAM_RECORDING_H
#define CAIRN_STREAM_RECORDING_H

#include "base/table.h"
#include "cairn/graph.h"
#include "compiler/plan.h"
#include "stream/stream.h"

enum { CAIRN_MAX_RECORDED_STREAMS = 64 };

/* How much of each member stream's recorded work is known to come first. */
typedef struct cairn_clock {
    uint32_t ticks[CAIRN_MAX_RECORDED_STREAMS];
} cairn_clock;

/* Where a replay gets one of its keys, and how far the recorded ops have drawn from it. */
typedef struct cairn_key_source {
    cairn_generator *generator;
    /* 0 for the generator's state at the replay. Otherwise the state was saved under the recording
     * with this number, and stands for the key of that one's latest replay. */
    uint64_t lender;
    uint64_t counter;
    int number;
    bool is_drawn_from;

    /* Only where `lender` is 0. */
    struct cairn_key_source *in_force; /* what the generator's next recorded op draws from */
    bool was_replayed;
    cairn_random_key latest;
} cairn_key_source;

/* Memory for temporaries and workspace. Whoever holds the lock may use it, or replace it. */
typedef struct cairn_arena {
    pthread_mutex_t lock;
    char *data;
    _Atomic(cairn_timeline *) holder; /* whose replay has the lock, while the pager is on */
} cairn_arena;

typedef struct cairn_recording {
    uint64_t number; /* from 1, and never used again */
    cairn_plan plan;
    cairn_list key_sources;
    cairn_list adopted;
    struct cairn_recording *next;

    /* While it is open. The recorder's lock guards these, and the lists above. */
    bool is_open;
    int member_count; /* the first is the stream that it began on; a trace has none */
    cairn_stream *members[CAIRN_MAX_RECORDED_STREAMS];
    cairn_clock *clocks;
    cairn_table slots_by_buffer;
    cairn_pool *pool;
    cairn_capture_mode mode;
    pthread_t thread;

    /* Once it is compiled. */
    int parameter_count;
    cairn_accuracy_check *check; /* NULL unless that is on */
    cairn_list shared_slots;     /* all but the temporaries */
    size_t memory_size;          /* of its arena, with the workspace */
    bool uses_workspace; /* each run takes that from its queue, and the arena is only a lock */
    cairn_arena *arena;
    char *placed_at;    /* what its temporaries' addresses go by */
    bool has_damage;    /* some temporary is marked invalid */
    atomic_int replays; /* queued or running */
} cairn_recording;

/* With no stream, it takes all that this thread launches. Buffers that are allocated meanwhile come
 * from `pool`. */
cairn_status cairn_recording_open(cairn_stream *stream, cairn_pool *pool, cairn_capture_mode mode,
                                  cairn_recording **out);

/* Lets the streams go, even if it fails because one of them was not joined. */
cairn_status cairn_recording_close(cairn_recording *recording, cairn_buffer *const *parameters,
                                   int count);

/* Takes a recording in any state, but with no replay queued. Not inside a host call. */
void cairn_recording_destroy(cairn_recording *recording);

/* The thread's trace or the stream's open recording, with the recorder's lock held; or NULL,
 * without it. */
cairn_recording *cairn_recording_lock(cairn_stream *stream);

/* The same, by number, whether it is open or not. */
cairn_recording *cairn_recording_lock_numbered(uint64_t number);

/* Passes `status` on. */
cairn_status cairn_recording_unlock(cairn_status status);

/* These need the lock. */
cairn_status cairn_recording_add(cairn_recording *recording, cairn_stream *stream,
                                 const cairn_op *op, cairn_generator *generator);
cairn_clock *cairn_recording_clock(cairn_recording *recording, const cairn_stream *stream);

/* Makes the stream a member if it is none yet, and puts its later work after `clock`'s. */
cairn_status cairn_recording_join(cairn_recording *recording, cairn_stream *stream,
                                  const cairn_clock *clock);

/* A buffer that is used outside the recording that made it cannot be one of its temporaries. */
cairn_status cairn_note_unrecorded_use(cairn_buffer *buffer);

bool cairn_any_recording_is_open(void);

/* Fails where an open recording's mode forbids waiting for the whole device. */
cairn_status cairn_check_may_synchronize(void);

#endif
