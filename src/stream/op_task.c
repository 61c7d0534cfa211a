#include "stream/op_task.h"

#include <string.h>

#include "base/kernel_log.h"
#include "base/spans.h"
#include "cpu/interpreter/interpreter.h"
#include "ir/taint.h"
#include "ir/validity.h"
#include "memory/pager/pager.h"
#include "stream/paged_task.h"

typedef struct op_task {
    cairn_task task;
    cairn_paged_work paged;
    bool is_prepared;
    void *workspace;
    cairn_job job;
    cairn_operand operands[]; /* and after them, any scalars, and the job's launch */
} op_task;

/* Chooses the kernel and takes its workspace, if it needs any. The caller gives *block back. */
static cairn_status prepare(op_task *self, cairn_pool *pool, bool may_wait, cairn_block **block) {
    cairn_cpu_prepare(&self->job);
    if (self->job.workspace > 0) {
        cairn_status status = cairn_pool_take(pool, self->job.workspace, may_wait, block);
        if (status != CAIRN_OK)
            return CAIRN_FAIL(status, "%s, for the workspace of %s", cairn_last_error(),
                              self->task.name);
        self->workspace = (*block)->data;
    }
    self->is_prepared = true;
    return CAIRN_OK;
}

/* Whether the op writes a buffer that something has written before. */
static bool overwrites_data(const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_buffer *buffer = op->operands[i].tensor.buffer;
        if ((op->operands[i].access & CAIRN_WRITE) && buffer && atomic_load(&buffer->version) > 0)
            return true;
    }
    return false;
}

/* Takes the place of `prepare` while the pager is on. An op that cannot fit the budget fails here.
 * One that uses lent memory cannot pause, as that memory is gone when its call returns. */
static cairn_status cut_into_tiles(op_task *self, cairn_pool *scratch) {
    const cairn_op *op = &self->job.op;
    CAIRN_TRY(cairn_access_plan_begin(&self->paged.plan));
    self->task.may_pause = !cairn_op_is(op, CAIRN_IS_OPAQUE) && overwrites_data(op);
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_buffer *buffer = op->operands[i].tensor.buffer;
        CAIRN_TRY(cairn_access_plan_keep(self->paged.plan, buffer));
        self->task.may_pause &= !buffer || buffer->home != CAIRN_HOME_CALLER;
    }
    cairn_cpu_prepare(&self->job);
    self->paged.tiles.scratch = scratch;
    CAIRN_TRY(cairn_tile_launch(&self->paged.tiles, &self->job, 1));
    CAIRN_TRY(cairn_pager_check_fit(op->name, self->paged.tiles.most_pages));
    return cairn_publish_tiles(&self->paged.tiles, self->paged.plan);
}

/* An op that fails inside its own call before it writes has simply changed nothing. */
static cairn_status mark_outputs(const cairn_op *op, const cairn_taint *taint, cairn_status status,
                                 bool spoils_outputs) {
    if (status == CAIRN_OK || (taint->mutes_checks && cairn_is_failed_check(op, status)))
        return cairn_apply_taint(op, taint);
    if (spoils_outputs)
        cairn_apply_failure(op, status);
    return status;
}

static cairn_status run_paged(op_task *self, const cairn_runner *runner, const cairn_taint *taint) {
    cairn_tile_runner tiles = cairn_begin_paged_run(&self->paged, runner, runner->was_queued);
    tiles.overwrites_data = overwrites_data(&self->job.op);
    cairn_status status = cairn_run_tiles(&tiles, &self->job, 1);
    status = mark_outputs(&self->job.op, taint, status, runner->was_queued || tiles.has_written);
    return cairn_end_paged_run(&tiles, &self->task, runner, status);
}

static cairn_status run_whole(op_task *self, const cairn_runner *runner, const cairn_taint *taint) {
    const cairn_op *op = &self->job.op;
    cairn_block *block = NULL;
    cairn_status status =
        self->is_prepared ? CAIRN_OK : prepare(self, runner->workspace, false, &block);
    if (status == CAIRN_OK)
        status = cairn_cpu_run(&self->job, 1, self->workspace);
    if (block)
        cairn_pool_give_back(block);
    return mark_outputs(op, taint, status,
                        runner->was_queued || !cairn_op_is(op, CAIRN_FAILS_BEFORE_WRITING));
}

static cairn_status run(cairn_task *task, const cairn_runner *runner) {
    op_task *self = (op_task *)task;
    cairn_taint taint;
    int64_t began = cairn_kernel_begin();
    cairn_find_taint(&self->job.op, &taint);
    cairn_status status = taint.skips        ? cairn_apply_taint(&self->job.op, &taint)
                          : self->paged.plan ? run_paged(self, runner, &taint)
                                             : run_whole(self, runner, &taint);
    cairn_paged_work_clear(&self->paged);
    cairn_kernel_end(began, task->name, self->job.op.opcode == CAIRN_OP_HOST_CALL);
    return status;
}

static void clear(cairn_task *task) {
    op_task *self = (op_task *)task;
    cairn_paged_work_clear(&self->paged);
    for (int i = 0; i < self->job.op.operand_count; i++)
        if (self->operands[i].tensor.buffer)
            cairn_buffer_drop(self->operands[i].tensor.buffer);
}

/* Holds the buffers' identities, and not their memory. */
static void copy_op(op_task *self, const cairn_op *op) {
    static const cairn_task_type type = {run, clear};
    self->task.type = &type;
    self->task.name = op->name;
    self->paged = (cairn_paged_work){0};
    self->is_prepared = self->job.skipped = false;
    self->workspace = NULL;
    self->job.op = *op;
    self->job.op.operands = self->operands;
    char *end = (char *)(self->operands + op->operand_count);
    size_t scalar_bytes = cairn_op_scalar_bytes(op);
    if (scalar_bytes > 0)
        self->job.op.dispatch.scalars = memcpy(end, op->dispatch.scalars, scalar_bytes);
    self->job.launch = end + scalar_bytes;
    for (int i = 0; i < op->operand_count; i++) {
        self->operands[i] = op->operands[i];
        if (op->operands[i].tensor.buffer)
            cairn_buffer_hold(op->operands[i].tensor.buffer);
    }
}

static cairn_status add_op(cairn_stream *stream, const cairn_op *op, int mode) {
    cairn_task *task = NULL;
    cairn_block *workspace = NULL;
    size_t size = sizeof(op_task) + (size_t)op->operand_count * sizeof(cairn_operand) +
                  cairn_op_scalar_bytes(op) + cairn_cpu_launch_size(op);
    CAIRN_TRY(cairn_queue_new_task(stream->queue, &stream->client, size, mode, &task));
    op_task *self = (op_task *)task;
    copy_op(self, op);
    /* In mode 0, what has just been waited for may have failed, and that comes first. */
    cairn_status status = mode == 0 ? cairn_take_error(&stream->client.errors) : CAIRN_OK;
    if (status == CAIRN_OK && cairn_pager_is_on())
        status = cut_into_tiles(self, cairn_queue_workspace(stream->queue));
    else if (status == CAIRN_OK && mode != 2)
        status = prepare(self, cairn_queue_workspace(stream->queue), true, &workspace);
    status = cairn_queue_add(stream->queue, task, mode, status);
    if (workspace)
        cairn_pool_give_back(workspace);
    return status;
}

cairn_status cairn_queue_op(cairn_stream *stream, const cairn_op *op, int mode) {
    int64_t began = cairn_span_begin();
    cairn_queue_lock(stream->queue);
    cairn_status status = add_op(stream, op, mode);
    cairn_queue_unlock(stream->queue);
    cairn_span_end(began, CAIRN_TRACK_CALLER, op->name);
    return status;
}

/* Pending errors, invalid data, weights and buffers that a capture has made all need the queued
 * path. */
static bool is_untroubled(cairn_stream *stream, const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_buffer *buffer = op->operands[i].tensor.buffer;
        if (atomic_load(&buffer->poison) || atomic_load(&buffer->made_in) ||
            atomic_load(&buffer->weight))
            return false;
    }
    return atomic_load(&stream->client.errors.status) == CAIRN_OK &&
           !atomic_load(&stream->waits_for_device) && !cairn_pager_is_on() &&
           !cairn_backlog_holds(&stream->backlog);
}

bool cairn_try_running_short(cairn_stream *stream, const cairn_op *op, int64_t points) {
    cairn_queue *queue = stream->queue;
    if (!cairn_queue_is_idle(queue))
        return false;
    cairn_queue_lock(queue);
    int64_t began = cairn_span_begin();
    int64_t logged_from = cairn_kernel_begin();
    bool has_run =
        cairn_queue_is_idle(queue) && is_untroubled(stream, op) && cairn_cpu_run_short(op, points);
    if (has_run) {
        cairn_clear_stamps(op->operands, op->operand_count);
        cairn_mark_written(op->operands, op->operand_count);
    }
    if (has_run && logged_from)
        cairn_kernel_log_add(logged_from, op->name, cairn_queue_site(queue), false);
    if (has_run && began) {
        cairn_queue_claim_spans(queue);
        cairn_span_end(began, CAIRN_TRACK_QUEUE, op->name);
        cairn_span_end(began, CAIRN_TRACK_CALLER, op->name);
    }
    cairn_queue_unlock(queue);
    return has_run;
}
