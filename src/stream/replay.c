/* A plan's operands name slots. Validity is kept on the real buffers behind the visible ones, and
 * is looked at op by op only once something is invalid. */
#include "stream/replay.h"

#include <stdio.h>

#include "cpu/check.h"
#include "cpu/cpu.h"
#include "ir/validity.h"
#include "stream/bindings.h"

typedef struct run {
    bool careful;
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
        cairn_damage_free(atomic_exchange(&slot->buffer.damage, NULL));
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

/* Returns whether any of them is host memory, as cairn_invalidate_outputs does. */
static bool invalidate(const cairn_node *node, const char *cause) {
    bool on_host = false;
    for (int i = 0; i < node->op.operand_count; i++) {
        cairn_operand real = real_operand(&node->operands[i]);
        on_host |= cairn_invalidate_outputs(&real, 1, cause);
    }
    return on_host;
}

/* Outputs count as written before they are, because an epilogue reads its own step's. */
static void check_inputs(run *self, cairn_node *node) {
    char cause[CAIRN_MESSAGE_SIZE];
    for (int i = 0; i < node->op.operand_count && !node->skipped; i++) {
        cairn_operand real = real_operand(&node->operands[i]);
        node->skipped = !cairn_inputs_are_valid(&real, 1, cause);
    }
    for (int i = 0; i < node->op.operand_count && !node->skipped; i++) {
        cairn_operand real = real_operand(&node->operands[i]);
        cairn_mark_written(&real, 1);
    }
    if (node->skipped && invalidate(node, cause))
        keep_failure(self, cairn_fail_invalid_read(cause));
}

static void run_step(run *self, const cairn_recording *recording, int position,
                     const cairn_random_key *keys, void *workspace) {
    cairn_node *step = recording->plan.steps.items[position];
    for (cairn_node *node = step; node; node = node->next) {
        if (node->key != CAIRN_NO_KEY)
            node->op.random = cairn_key_of(node, keys);
        if (node->skipped)
            node->skipped = false;
        if (self->careful)
            check_inputs(self, node);
    }
    cairn_status status = recording->check ? cairn_cpu_check_step(&recording->plan, position, keys,
                                                                  workspace, recording->check)
                                           : cairn_cpu_run_step(step, workspace);
    if (status == CAIRN_OK)
        return;
    keep_failure(self, status);
    for (const cairn_node *node = step; node; node = node->next)
        invalidate(node, cairn_last_error());
}

cairn_status cairn_replay_run(cairn_recording *recording, const cairn_random_key *keys,
                              const cairn_binding *bindings, char *workspace) {
    run self;
    self.careful = false;
    self.status = CAIRN_OK;
    pthread_mutex_lock(&recording->arena->lock);
    char *arena = workspace ? workspace : recording->arena->data;
    cairn_bind(recording, bindings);
    if (arena != recording->placed_at || recording->has_damage)
        reset_temporaries(recording, arena);
    for (int i = 0; i < recording->shared_slots.count; i++) {
        const cairn_slot *slot = recording->shared_slots.items[i];
        self.careful |= atomic_load_explicit(&slot->real->damage, memory_order_acquire) != NULL;
        if (slot->is_written)
            atomic_fetch_add_explicit(&slot->real->version, 1, memory_order_relaxed);
    }
    for (int i = 0; i < recording->plan.steps.count; i++)
        run_step(&self, recording, i, keys, arena ? arena + workspace_offset(recording) : NULL);
    recording->has_damage = self.careful;
    pthread_mutex_unlock(&recording->arena->lock);
    return self.status == CAIRN_OK ? CAIRN_OK : CAIRN_FAIL(self.status, "%s", self.message);
}
