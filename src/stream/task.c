#include "stream/task.h"

#include <stdlib.h>

#include "base/os.h"
#include "cpu/cpu.h"
#include "ir/taint.h"
#include "memory/pager/pager.h"
#include "paged/paged.h"
#include "stream/replay.h"

void cairn_stamp_drop(cairn_stamp *stamp) {
    if (stamp && atomic_fetch_sub(&stamp->holds, 1) == 1)
        free(stamp);
}

static void *launch_of(cairn_task *task) {
    return task->op.operands + task->op.operand_count;
}

size_t cairn_task_size(const cairn_op *op) {
    return sizeof(cairn_task) + (size_t)op->operand_count * sizeof(cairn_operand) +
           cairn_cpu_launch_size(op);
}

void cairn_task_set_op(cairn_task *task, const cairn_op *op) {
    task->kind = CAIRN_TASK_OP;
    task->prepared = false;
    task->workspace = NULL;
    task->op = *op;
    task->op.operands = (cairn_operand *)(task + 1);
    for (int i = 0; i < op->operand_count; i++) {
        task->op.operands[i] = op->operands[i];
        if (op->operands[i].tensor.buffer)
            cairn_buffer_hold(op->operands[i].tensor.buffer);
    }
}

cairn_status cairn_task_prepare(cairn_task *task, cairn_pool *pool, bool may_wait,
                                cairn_block **block) {
    size_t size = cairn_cpu_prepare(&task->op, launch_of(task));
    if (size > 0) {
        cairn_status status = cairn_pool_take(pool, size, may_wait, block);
        if (status != CAIRN_OK)
            return CAIRN_FAIL(status, "%s, for the workspace of %s", cairn_last_error(),
                              task->op.name);
        task->workspace = (*block)->data;
    }
    task->prepared = true;
    return CAIRN_OK;
}

static cairn_status foresee_op(cairn_task *task) {
    const cairn_op *op = &task->op;
    for (int i = 0; i < op->operand_count; i++)
        CAIRN_TRY(cairn_access_plan_keep(task->access_plan, op->operands[i].tensor.buffer));
    cairn_pass pass;
    cairn_pass_begin(&pass, task->access_plan, NULL, false);
    cairn_status status = cairn_pass_op(&pass, op);
    cairn_pass_end(&pass);
    CAIRN_TRY(status);
    CAIRN_TRY(cairn_pager_check_fit(op->name, pass.most));
    cairn_access_plan_publish(task->access_plan);
    return CAIRN_OK;
}

/* A replay's visits wait until it starts, which is when its slots get their addresses. */
cairn_status cairn_task_foresee(cairn_task *task) {
    CAIRN_TRY(cairn_access_plan_begin(&task->access_plan));
    if (task->kind == CAIRN_TASK_OP)
        return foresee_op(task);
    for (int i = 0; i < task->replay.binding_count; i++)
        CAIRN_TRY(cairn_access_plan_keep(task->access_plan, cairn_task_bindings(task)[i].buffer));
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

bool cairn_task_may_pause(const cairn_task *task) {
    if (!task->access_plan || task->kind == CAIRN_TASK_REPLAY)
        return task->access_plan != NULL;
    for (int i = 0; i < task->op.operand_count; i++) {
        const cairn_buffer *buffer = task->op.operands[i].tensor.buffer;
        if (buffer && buffer->home == CAIRN_HOME_CALLER)
            return false;
    }
    return task->op.opcode != CAIRN_OP_HOST_CALL && overwrites_data(&task->op);
}

static void begin_pass(cairn_pass *pass, const cairn_task *task, const cairn_runner *runner) {
    cairn_pass_begin(pass, task->access_plan, runner->workspace,
                     runner->was_queued || task->kind == CAIRN_TASK_REPLAY);
    pass->policy.timeline = runner->timeline;
}

/* Passes a failure on. Otherwise it reports why the work ran past the budget, if it did. */
static cairn_status end_pass(cairn_pass *pass, const cairn_task *task, const cairn_runner *runner,
                             cairn_status status) {
    const cairn_residency_policy *policy = &pass->policy;
    cairn_pass_end(pass);
    if (policy->has_paused)
        cairn_stream_drop_notice(task->stream);
    if (status != CAIRN_OK || policy->deferred_error == CAIRN_OK)
        return status;
    cairn_set_error("%s", policy->message);
    if (!runner->was_queued)
        return policy->deferred_error;
    cairn_stream_keep_notice(task->stream, policy->deferred_error);
    return CAIRN_OK;
}

/* An op that fails inside its own call before it writes has simply changed nothing. */
static cairn_status mark_outputs(const cairn_op *op, const cairn_taint *taint, cairn_status status,
                                 bool spoils_outputs) {
    if (status == CAIRN_OK || (taint->mutes_checks && cairn_is_failed_check(op, status)))
        return cairn_apply_taint(op, NULL, taint);
    if (spoils_outputs)
        cairn_apply_failure(op, NULL, status);
    return status;
}

static cairn_status run_paged_op(cairn_task *task, const cairn_runner *runner,
                                 const cairn_taint *taint) {
    cairn_pass pass;
    begin_pass(&pass, task, runner);
    pass.overwrites_data = overwrites_data(&task->op);
    cairn_status status = cairn_pass_op(&pass, &task->op);
    status = mark_outputs(&task->op, taint, status, runner->was_queued || pass.has_written);
    return end_pass(&pass, task, runner, status);
}

static cairn_status run_op(cairn_task *task, const cairn_runner *runner) {
    const cairn_op *op = &task->op;
    cairn_taint taint;
    cairn_find_taint(op, NULL, &taint);
    if (taint.skips)
        return cairn_apply_taint(op, NULL, &taint);
    if (task->access_plan)
        return run_paged_op(task, runner, &taint);
    cairn_block *block = NULL;
    cairn_status status =
        task->prepared ? CAIRN_OK : cairn_task_prepare(task, runner->workspace, false, &block);
    if (status == CAIRN_OK)
        status = cairn_cpu_run(op, launch_of(task), task->workspace);
    if (block)
        cairn_pool_give_back(block);
    /* A scatter fails before it writes. */
    return mark_outputs(op, &taint, status, runner->was_queued || op->opcode != CAIRN_OP_SCATTER);
}

static void end_access_plan(cairn_task *task) {
    if (!task->access_plan)
        return;
    cairn_access_plan_end(task->access_plan);
    task->access_plan = NULL;
}

static cairn_status run_replay(cairn_task *task, const cairn_runner *runner) {
    cairn_recording *recording = task->replay.recording;
    const cairn_random_key *keys = cairn_task_keys(task);
    const cairn_binding *bindings = cairn_task_bindings(task);
    if (!task->access_plan)
        return cairn_replay_run(recording, keys, bindings, task->replay.workspace);
    cairn_pass pass;
    begin_pass(&pass, task, runner);
    return end_pass(&pass, task, runner, cairn_replay_run_paged(recording, keys, bindings, &pass));
}

static cairn_status run_wait(cairn_point point, cairn_timeline *own) {
    if (!own)
        return cairn_timeline_wait(point.timeline, point.ticket);
    while (!cairn_timeline_wait_until(point.timeline, point.ticket, cairn_next_pause_check()))
        cairn_timeline_share_pause(own, point.timeline);
    cairn_timeline_resume(own);
    return CAIRN_OK;
}

cairn_status cairn_task_run(cairn_task *task, const cairn_runner *runner) {
    if (task->kind == CAIRN_TASK_WAIT)
        return run_wait(task->wait, runner->timeline);
    if (task->kind == CAIRN_TASK_STAMP) {
        task->stamp->nanoseconds = cairn_os_now_ns();
        return CAIRN_OK;
    }
    cairn_status status =
        task->kind == CAIRN_TASK_OP ? run_op(task, runner) : run_replay(task, runner);
    end_access_plan(task);
    if (task->kind == CAIRN_TASK_REPLAY)
        atomic_fetch_sub(&task->replay.recording->replays, 1);
    return status;
}

void cairn_task_clear(cairn_task *task) {
    end_access_plan(task);
    if (task->kind == CAIRN_TASK_STAMP)
        cairn_stamp_drop(task->stamp);
    for (int i = 0; task->kind == CAIRN_TASK_REPLAY && i < task->replay.binding_count; i++)
        cairn_buffer_drop(cairn_task_bindings(task)[i].buffer);
    for (int i = 0; task->kind == CAIRN_TASK_OP && i < task->op.operand_count; i++)
        if (task->op.operands[i].tensor.buffer)
            cairn_buffer_drop(task->op.operands[i].tensor.buffer);
}
