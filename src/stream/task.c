#include "stream/task.h"

#include <stdlib.h>

#include "base/os.h"
#include "cpu/cpu.h"
#include "ir/validity.h"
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

static cairn_status run_op(cairn_task *task, cairn_pool *workspace_pool, bool was_queued) {
    const cairn_op *op = &task->op;
    char cause[CAIRN_MESSAGE_SIZE];
    if (!cairn_inputs_are_valid(op->operands, op->operand_count, cause))
        return cairn_invalidate_outputs(op->operands, op->operand_count, cause)
                   ? cairn_fail_invalid_read(cause)
                   : CAIRN_OK;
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

cairn_status cairn_task_run(cairn_task *task, cairn_pool *workspace_pool, bool was_queued) {
    if (task->kind == CAIRN_TASK_OP)
        return run_op(task, workspace_pool, was_queued);
    if (task->kind == CAIRN_TASK_REPLAY) {
        cairn_status status = cairn_replay_run(task->replay.recording, cairn_task_keys(task),
                                               cairn_task_bindings(task), task->replay.workspace);
        atomic_fetch_sub(&task->replay.recording->replays, 1);
        return status;
    }
    if (task->kind == CAIRN_TASK_WAIT)
        cairn_timeline_wait(task->wait.timeline, task->wait.ticket);
    else
        task->stamp->nanoseconds = cairn_os_now_ns();
    return CAIRN_OK;
}

void cairn_task_clear(cairn_task *task) {
    if (task->kind == CAIRN_TASK_STAMP)
        cairn_stamp_drop(task->stamp);
    for (int i = 0; task->kind == CAIRN_TASK_REPLAY && i < task->replay.binding_count; i++)
        cairn_buffer_drop(cairn_task_bindings(task)[i].buffer);
    for (int i = 0; task->kind == CAIRN_TASK_OP && i < task->op.operand_count; i++)
        if (task->op.operands[i].tensor.buffer)
            cairn_buffer_drop(task->op.operands[i].tensor.buffer);
}
