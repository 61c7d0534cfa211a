#include "graph/run.h"

#include <stdio.h>

#include "base/kernel_log.h"
#include "base/spans.h"
#include "cpu/cpu.h"
#include "cpu/weights.h"
#include "graph/accuracy.h"
#include "ir/taint.h"

enum {
    PREFETCHED_JOBS = 2,   /* a GEMM and its epilogue */
    MOST_CACHED_JOBS = 128 /* about 2.5 KB each */
};

typedef struct run {
    cairn_frame *frame;
    const cairn_random_key *keys;
    cairn_tile_runner *tiles;
    bool is_careful; /* something is invalid, so validity is followed op by op */
    cairn_status status;
    char message[CAIRN_MESSAGE_SIZE];
} run;

static void keep_failure(run *self, cairn_status status) {
    self->is_careful = true;
    if (self->status == CAIRN_OK) {
        self->status = status;
        snprintf(self->message, sizeof self->message, "%s", cairn_last_error());
    }
}

/* Outputs count as written before they are, because an epilogue reads its own launch's. */
static void check_inputs(run *self, cairn_job *job) {
    cairn_taint taint;
    cairn_find_taint(&job->op, &taint);
    job->skipped = taint.skips;
    job->mutes_checks = taint.mutes_checks;
    cairn_status status = cairn_apply_taint(&job->op, &taint);
    if (status != CAIRN_OK)
        keep_failure(self, status);
}

static void note_failure(run *self, const cairn_job *job, cairn_status status) {
    if (status == CAIRN_OK || (job->mutes_checks && cairn_is_failed_check(&job->op, status)))
        return;
    keep_failure(self, status);
    cairn_apply_failure(&job->op, status);
}

static void run_launch(run *self, int first, int count, int number) {
    const cairn_executable *executable = self->frame->executable;
    cairn_job *jobs = &self->frame->jobs[first];
    for (int i = 0; i < count; i++) {
        const cairn_traced_op *traced = &executable->plan.code.ops[first + i];
        if (traced->key != CAIRN_NO_KEY)
            jobs[i].op.random = cairn_key_of(traced, self->keys);
        if (jobs[i].skipped || jobs[i].mutes_checks) /* other threads read this cache line */
            jobs[i].skipped = jobs[i].mutes_checks = false;
        if (self->is_careful)
            check_inputs(self, &jobs[i]);
    }
    char *arena = self->frame->arena;
    void *workspace = arena ? arena + executable->workspace_offset : NULL;
    int64_t began = cairn_span_begin();
    int64_t logged_from = cairn_kernel_begin();
    cairn_status status = CAIRN_OK;
    if (self->tiles)
        status = cairn_run_tiles(self->tiles, jobs, count);
    else if (executable->check)
        status = cairn_run_and_check(self->frame, first, number, self->keys, workspace);
    else
        status = cairn_cpu_run(jobs, count, workspace);
    cairn_kernel_end(logged_from, jobs->op.name, jobs->op.opcode == CAIRN_OP_HOST_CALL);
    cairn_span_end(began, CAIRN_TRACK_QUEUE, jobs->op.name);
    for (int i = 0; status != CAIRN_OK && i < count; i++)
        note_failure(self, &jobs[i], self->tiles ? jobs[i].status : status);
}

/* A long plan's jobs do not stay in the cache from one run to the next. So each launch first asks
 * for the next one's operands and configuration, and for the job after that. */
static void prefetch_ahead(const cairn_frame *frame, int first, int count) {
    const cairn_trace *code = &frame->executable->plan.code;
    const int next = first + count;
    for (int i = next; i < cairn_min(next + PREFETCHED_JOBS, code->op_count); i++)
        cairn_cpu_prefetch(&frame->jobs[i]);
    for (int i = next + PREFETCHED_JOBS; i < cairn_min(next + 2 * PREFETCHED_JOBS, code->op_count);
         i++) {
        cairn_prefetch_bytes(&frame->jobs[i], sizeof(cairn_job));
        __builtin_prefetch(&code->ops[i].key);
    }
}

/* The accuracy checker reads the slots' memory between launches, so their weights stay plain. */
static void visit_checked_weights(const cairn_frame *frame, void (*visit)(cairn_buffer *buffer)) {
    const cairn_executable *executable = frame->executable;
    for (int i = 0; executable->check && i < executable->shared_slot_count; i++) {
        cairn_buffer *buffer = frame->slots[executable->shared_slots[i]].buffer;
        if (buffer->weight)
            visit(buffer);
    }
}

cairn_status cairn_run_frame(cairn_frame *frame, const cairn_random_key *keys,
                             cairn_tile_runner *tiles) {
    const cairn_executable *executable = frame->executable;
    const cairn_plan *plan = &executable->plan;
    run self;
    self.frame = frame;
    self.keys = keys;
    self.tiles = tiles;
    self.is_careful = false;
    self.status = CAIRN_OK;
    for (int i = 0; i < executable->shared_slot_count; i++) {
        int slot = executable->shared_slots[i];
        cairn_buffer *buffer = frame->slots[slot].buffer;
        self.is_careful |= atomic_load_explicit(&buffer->poison, memory_order_acquire) != NULL;
        if (plan->slots[slot].is_written)
            atomic_fetch_add_explicit(&buffer->version, 1, memory_order_relaxed);
    }
    visit_checked_weights(frame, cairn_weight_hold_plain);
    for (int i = 0, number = 0; i < plan->code.op_count; i += plan->ops[i].launch_length) {
        if (plan->code.op_count > MOST_CACHED_JOBS)
            prefetch_ahead(frame, i, plan->ops[i].launch_length);
        run_launch(&self, i, plan->ops[i].launch_length, number++);
    }
    visit_checked_weights(frame, cairn_weight_release);
    frame->has_poison = self.is_careful;
    return self.status == CAIRN_OK ? CAIRN_OK : CAIRN_FAIL(self.status, "%s", self.message);
}

void cairn_fail_frame(cairn_frame *frame, cairn_status status) {
    for (int i = 0; i < frame->executable->plan.code.op_count; i++)
        cairn_apply_failure(&frame->jobs[i].op, status);
    frame->has_poison = true;
}
