#include "stream/task.h"

#include <stdlib.h>

#include "base/os.h"
#include "cpu/cpu.h"
#include "ir/validity.h"
#include "paged/paged.h"
#include "placement/pager.h"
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
        CAIRN_TRY(cairn_forecast_keep(task->forecast, op->operands[i].tensor.buffer));
    cairn_pass pass;
    cairn_pass_begin(&pass, task->forecast, NULL, false);
    CAIRN_TRY(cairn_pass_end(&pass, cairn_pass_op(&pass, op)));
    CAIRN_TRY(cairn_pager_check_fit(op->name, pass.most));
    cairn_forecast_publish(task->forecast);
    return CAIRN_OK;
}

/* A replay's visits wait until it starts, which is when its slots get their addresses. */
cairn_status cairn_task_foresee(cairn_task *task) {
    CAIRN_TRY(cairn_forecast_begin(&task->forecast));
    if (task->kind == CAIRN_TASK_OP)
        return foresee_op(task);
    for (int i = 0; i < task->replay.binding_count; i++)
        CAIRN_TRY(cairn_forecast_keep(task->forecast, cairn_task_bindings(task)[i].buffer));
    return CAIRN_OK;
}

static cairn_status run_paged_op(cairn_task *task, cairn_pool *workspace_pool, bool was_queued) {
    const cairn_op *op = &task->op;
    cairn_pass pass;
    cairn_pass_begin(&pass, task->forecast, workspace_pool, was_queued);
    cairn_status status = cairn_pass_op(&pass, op);
    if (status == CAIRN_OK)
        cairn_mark_written(op->operands, op->operand_count);
    else if (was_queued || pass.has_written)
        cairn_invalidate_outputs(op->operands, op->operand_count, cairn_last_error());
    return cairn_pass_end(&pass, status);
}

static cairn_status run_op(cairn_task *task, cairn_pool *workspace_pool, bool was_queued) {
    const cairn_op *op = &task->op;
    char cause[CAIRN_MESSAGE_SIZE];
    if (!cairn_inputs_are_valid(op->operands, op->operand_count, cause))
        return cairn_invalidate_outputs(op->operands, op->operand_count, cause)
                   ? cairn_fail_invalid_read(cause)
                   : CAIRN_OK;
    if (task->forecast)
        return run_paged_op(task, workspace_pool, was_queued);
    cairn_block *block = NULL;
    cairn_status status =
        task->prepared ? CAIRN_OK : cairn_task_prepare(task, workspace_pool, false, &block);
    if (status == CAIRN_OK)
        status = cairn_cpu_run(op, launch_of(task), task->workspace);
    if (block)
        cairn_pool_give_back(block);
    /* A scatter fails before it writes. If its own call says so, the table is simply unchanged. */
    if (status == CAIRN_OK)
        cairn_mark_written(op->operands, op->operand_count);
    else if (was_queued || op->opcode != CAIRN_OP_SCATTER)
        cairn_invalidate_outputs(op->operands, op->operand_count, cairn_last_error());
    return status;
}

static void end_forecast(cairn_task *task) {
    if (!task->forecast)
        return;
    cairn_forecast_end(task->forecast);
    task->forecast = NULL;
}

static cairn_status run_replay(cairn_task *task, cairn_pool *workspace_pool) {
    cairn_recording *recording = task->replay.recording;
    const cairn_random_key *keys = cairn_task_keys(task);
    const cairn_binding *bindings = cairn_task_bindings(task);
    cairn_status status =
        task->forecast
            ? cairn_replay_run_paged(recording, keys, bindings, task->forecast, workspace_pool)
            : cairn_replay_run(recording, keys, bindings, task->replay.workspace);
    end_forecast(task);
    atomic_fetch_sub(&recording->replays, 1);
    return status;
}

cairn_status cairn_task_run(cairn_task *task, cairn_pool *workspace_pool, bool was_queued) {
    if (task->kind == CAIRN_TASK_OP) {
        cairn_status status = run_op(task, workspace_pool, was_queued);
        end_forecast(task);
        return status;
    }
    if (task->kind == CAIRN_TASK_REPLAY)
        return run_replay(task, workspace_pool);
    if (task->kind == CAIRN_TASK_WAIT)
        cairn_timeline_wait(task->wait.timeline, task->wait.ticket);
    else
        task->stamp->nanoseconds = cairn_os_now_ns();
    return CAIRN_OK;
}

void cairn_task_clear(cairn_task *task) {
    end_forecast(task);
    if (task->kind == CAIRN_TASK_STAMP)
        cairn_stamp_drop(task->stamp);
    for (int i = 0; task->kind == CAIRN_TASK_REPLAY && i < task->replay.binding_count; i++)
        cairn_buffer_drop(cairn_task_bindings(task)[i].buffer);
    for (int i = 0; task->kind == CAIRN_TASK_OP && i < task->op.operand_count; i++)
        if (task->op.operands[i].tensor.buffer)
            cairn_buffer_drop(task->op.operands[i].tensor.buffer);
}
