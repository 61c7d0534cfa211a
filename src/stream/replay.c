/* A plan's operands name slots. Validity is kept on the real buffers behind the visible ones, and
 * is looked at op by op only once something is invalid. */
#include "stream/replay.h"

#include <stdio.h>
#include <time.h>

#include "base/process.h"
#include "base/spans.h"
#include "cpu/check.h"
#include "cpu/cpu.h"
#include "ir/taint.h"
#include "ir/validity.h"
#include "stream/bindings.h"

typedef struct run {
    bool careful;
    cairn_pass *pass; /* NULL unless the pager is on */
    cairn_status status;
    char message[CAIRN_MESSAGE_SIZE];
} run;

static size_t workspace_offset(const cairn_recording *recording) {
    return (size_t)cairn_round_up((int64_t)recording->plan.arena_size, CAIRN_CACHE_LINE);
}

static cairn_status read_check(cairn_recording *recording) {
    cairn_accuracy_check check;
    CAIRN_TRY(cairn_get_accuracy_check(&check));
    if (!check.is_on)
        return CAIRN_OK;
    recording->check = malloc(sizeof check);
    if (!recording->check)
        return CAIRN_NO_HEAP("the accuracy checker");
    *recording->check = check;
    return CAIRN_OK;
}

cairn_status cairn_recording_compile(cairn_recording *recording) {
    const cairn_list *steps = &recording->plan.steps;
    size_t workspace = 0;
    CAIRN_TRY(read_check(recording));
    CAIRN_TRY(cairn_compile(&recording->plan));
    CAIRN_TRY(cairn_cpu_prepare_steps(steps, &workspace));
    recording->memory_size = workspace_offset(recording) + workspace;
    const cairn_list *slots = &recording->plan.source.slots;
    for (int i = 0; i < slots->count; i++)
        if (((const cairn_slot *)slots->items[i])->standing != CAIRN_TEMPORARY)
            CAIRN_TRY(cairn_list_add(&recording->shared_slots, slots->items[i]));
    return CAIRN_OK;
}

static void reset_temporaries(cairn_recording *recording, char *arena) {
    const cairn_list *slots = &recording->plan.source.slots;
    for (int i = 0; i < slots->count; i++) {
        cairn_slot *slot = slots->items[i];
        if (slot->arena_offset >= 0)
            slot->buffer.data = arena + slot->arena_offset;
        cairn_poison_free(atomic_exchange(&slot->buffer.poison, NULL));
    }
    recording->placed_at = arena;
}

static cairn_operand real_operand(const cairn_operand *operand) {
    cairn_operand real = *operand;
    const cairn_slot *slot = cairn_slot_of(operand);
    if (slot && slot->standing != CAIRN_TEMPORARY) {
        real.tensor.buffer = slot->real;
        real.tensor.offset += slot->shift / cairn_dtype_bytes(real.tensor.dtype);
    }
    return real;
}

static void keep_failure(run *self, cairn_status status) {
    self->careful = true;
    if (self->status == CAIRN_OK) {
        self->status = status;
        snprintf(self->message, sizeof self->message, "%s", cairn_last_error());
    }
}

/* Outputs count as written before they are, because an epilogue reads its own step's. */
static void check_inputs(run *self, cairn_node *node) {
    cairn_taint taint;
    cairn_find_taint(&node->op, real_operand, &taint);
    node->skipped = taint.skips;
    node->mutes_checks = taint.mutes_checks;
    cairn_status status = cairn_apply_taint(&node->op, real_operand, &taint);
    if (status != CAIRN_OK)
        keep_failure(self, status);
}

static void note_failures(run *self, const cairn_node *step) {
    for (const cairn_node *node = step; node; node = node->next) {
        if (node->status == CAIRN_OK ||
            (node->mutes_checks && cairn_is_failed_check(&node->op, node->status)))
            continue;
        keep_failure(self, node->status);
        cairn_apply_failure(&node->op, real_operand, node->status);
    }
}

static void run_step(run *self, const cairn_recording *recording, int position,
                     const cairn_random_key *keys, void *workspace) {
    cairn_node *step = recording->plan.steps.items[position];
    const char *name = step->op.name;
    for (cairn_node *node = step; node; node = node->next) {
        if (node->key != CAIRN_NO_KEY)
            node->op.random = cairn_key_of(node, keys);
        if (node->skipped || node->mutes_checks)
            node->skipped = node->mutes_checks = false;
        if (self->careful)
            check_inputs(self, node);
    }
    int64_t began = cairn_span_begin();
    cairn_status status = CAIRN_OK;
    if (self->pass)
        status = cairn_pass_step(self->pass, step);
    else if (recording->check)
        status =
            cairn_cpu_check_step(&recording->plan, position, keys, workspace, recording->check);
    else
        status = cairn_cpu_run_step(step, workspace);
    cairn_span_end(began, CAIRN_TRACK_QUEUE, name);
    if (status == CAIRN_OK)
        return;
    if (!self->pass)
        cairn_fail_step(step, status);
    note_failures(self, step);
}

static void place_slots(cairn_recording *recording, const cairn_binding *bindings, char *arena) {
    cairn_bind(recording, bindings);
    if (arena != recording->placed_at || recording->has_damage)
        reset_temporaries(recording, arena);
}

static cairn_status run_steps(cairn_recording *recording, const cairn_random_key *keys,
                              cairn_pass *pass, void *workspace) {
    run self;
    self.careful = false;
    self.pass = pass;
    self.status = CAIRN_OK;
    for (int i = 0; i < recording->shared_slots.count; i++) {
        const cairn_slot *slot = recording->shared_slots.items[i];
        self.careful |= atomic_load_explicit(&slot->real->poison, memory_order_acquire) != NULL;
        if (slot->is_written)
            atomic_fetch_add_explicit(&slot->real->version, 1, memory_order_relaxed);
    }
    for (int i = 0; i < recording->plan.steps.count; i++)
        run_step(&self, recording, i, keys, workspace);
    recording->has_damage = self.careful;
    return self.status == CAIRN_OK ? CAIRN_OK : CAIRN_FAIL(self.status, "%s", self.message);
}

cairn_status cairn_replay_run(cairn_recording *recording, const cairn_random_key *keys,
                              const cairn_binding *bindings, char *workspace) {
    pthread_mutex_lock(&recording->arena->lock);
    char *arena = workspace ? workspace : recording->arena->data;
    place_slots(recording, bindings, arena);
    cairn_status status =
        run_steps(recording, keys, NULL, arena ? arena + workspace_offset(recording) : NULL);
    pthread_mutex_unlock(&recording->arena->lock);
    return status;
}

/* A access_plan is only advice, so running out of memory for it stops nothing. */
static void foresee(const cairn_recording *recording, const cairn_buffer *arena,
                    cairn_access_plan *access_plan) {
    const cairn_list *slots = &recording->plan.source.slots;
    for (int i = 0; i < slots->count; i++) {
        cairn_slot *slot = slots->items[i];
        const cairn_buffer *real = slot->standing == CAIRN_TEMPORARY ? arena : slot->real;
        slot->buffer.paged = real ? real->paged : NULL;
    }
    cairn_pass pass;
    cairn_pass_begin(&pass, access_plan, NULL, true);
    cairn_status status = cairn_access_plan_keep(access_plan, arena);
    for (int i = 0; status == CAIRN_OK && i < recording->plan.steps.count; i++)
        status = cairn_pass_step(&pass, recording->plan.steps.items[i]);
    cairn_pass_end(&pass);
    cairn_access_plan_publish(access_plan);
}

static void invalidate_all(const cairn_recording *recording, cairn_status status) {
    for (int i = 0; i < recording->plan.steps.count; i++)
        for (const cairn_node *node = recording->plan.steps.items[i]; node; node = node->next)
            cairn_apply_failure(&node->op, real_operand, status);
}

/* Another queue's replay may be paused with the lock, and this queue is then paused too. */
static void lock_arena(cairn_arena *arena, cairn_timeline *own) {
    for (;;) {
        struct timespec soon;
        clock_gettime(CLOCK_REALTIME, &soon);
        soon.tv_sec++;
        if (pthread_mutex_timedlock(&arena->lock, &soon) == 0)
            break;
        cairn_timeline *holder = atomic_load(&arena->holder);
        if (holder)
            cairn_timeline_share_pause(own, holder);
    }
    cairn_timeline_resume(own);
    atomic_store(&arena->holder, own);
}

cairn_status cairn_replay_run_paged(cairn_recording *recording, const cairn_random_key *keys,
                                    const cairn_binding *bindings, cairn_pass *pass) {
    static atomic_bool has_said;
    if (recording->check)
        cairn_warn_once(&has_said, "fused kernels are not checked while tensors are being placed");
    cairn_buffer *arena = NULL;
    lock_arena(recording->arena, pass->policy.timeline);
    cairn_status status = cairn_pass_allocate(pass, recording->plan.arena_size, &arena);
    if (status == CAIRN_OK) {
        place_slots(recording, bindings, cairn_buffer_address(arena));
        foresee(recording, arena, pass->access_plan);
        status = run_steps(recording, keys, pass, NULL);
    } else {
        cairn_bind(recording, bindings);
        invalidate_all(recording, status);
        recording->has_damage = true;
    }
    pthread_mutex_unlock(&recording->arena->lock);
    cairn_buffer_free(arena);
    return status;
}
