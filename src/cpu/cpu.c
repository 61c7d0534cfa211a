#include "cpu/cpu.h"

#include <stdlib.h>

#include "base/os.h"
#include "base/process.h"
#include "cpu/interpreter/blocking.h"
#include "cpu/interpreter/kernel_group.h"
#include "cpu/thread_pool.h"
#include "cpu/weights.h"

static const cairn_executor *executor_of(const cairn_op *op) {
    static const cairn_executor *const executors[CAIRN_OPCODE_COUNT] = {
#define OPCODE(constant, name, traits, validate, iterate, in_place, draws, same, executor)         \
    &cairn_##executor##_executor,
#include "ir/opcodes.def"
    };
    return executors[op->opcode];
}

size_t cairn_cpu_launch_size(const cairn_op *op) {
    return executor_of(op)->launch_size(op);
}

void cairn_cpu_prepare(cairn_job *job) {
    job->workspace = executor_of(&job->op)->prepare(&job->op, job->launch);
}

void cairn_cpu_prefetch(const cairn_job *job) {
    /* Of most kernels, this covers the axes in use and the schedule's own program after them. */
    enum { LAUNCH_BYTES = 1024 };
    cairn_prefetch_bytes(job->op.operands, (size_t)job->op.operand_count * sizeof(cairn_operand));
    cairn_prefetch_bytes(job->launch, cairn_op_is(&job->op, CAIRN_HAS_PROGRAM) ? LAUNCH_BYTES
                                                                               : LAUNCH_BYTES / 4);
}

static bool is_generated(const cairn_job *job) {
    if (job->op.opcode == CAIRN_OP_DISPATCH)
        return job->op.dispatch.is_generated;
    return cairn_op_is(&job->op, CAIRN_HAS_PROGRAM) &&
           ((const cairn_blocking *)job->launch)->schedule;
}

/* Kernels run in the default rounding and denormal mode, whatever the caller's is. */
static uint64_t begin_launch(bool has_generated_code) {
    cairn_count_one(CAIRN_COUNT_LAUNCHES);
    if (has_generated_code)
        cairn_count_one(CAIRN_COUNT_COMPILED_LAUNCHES);
    return cairn_os_enter_default_float_mode();
}

static cairn_status end_launch(uint64_t mode, cairn_status status) {
    cairn_os_restore_float_mode(mode);
    return status;
}

static cairn_status run_together(const cairn_job *jobs, int count, void *workspace) {
    if (count == 1)
        return executor_of(&jobs->op)->run(&jobs->op, jobs->launch, workspace);
    if (cairn_op_is(&jobs->op, CAIRN_IS_GEMM))
        return executor_of(&jobs->op)->run_with_epilogue(&jobs->op, jobs->launch, workspace,
                                                         jobs[1].skipped ? NULL : &jobs[1]);
    return cairn_run_kernel_group(jobs, count, workspace);
}

/* Visits the operands that lie in weights, apart from `left_out`, and says whether there are any.
 */
static bool visit_weights(const cairn_job *jobs, int count, const cairn_tensor *left_out,
                          void (*visit)(cairn_buffer *buffer)) {
    bool found = false;
    for (int i = 0; i < count; i++) {
        for (int k = 0; k < jobs[i].op.operand_count; k++) {
            const cairn_tensor *view = cairn_op_tensor(&jobs[i].op, k);
            if (view != left_out && view->buffer && view->buffer->weight) {
                visit(view->buffer);
                found = true;
            }
        }
    }
    return found;
}

static cairn_status run_holding_weights(const cairn_job *jobs, int count, void *workspace) {
    const cairn_executor *executor = executor_of(&jobs->op);
    const cairn_tensor *b =
        executor->packed_word_size ? cairn_op_tensor(&jobs->op, CAIRN_MATMUL_B) : NULL;
    int word_size = b && b->buffer && b->buffer->weight
                        ? executor->packed_word_size(&jobs->op, jobs->launch)
                        : 0;
    bool holds = visit_weights(jobs, count, word_size ? b : NULL, cairn_weight_hold_plain);
    if (word_size)
        cairn_weight_hold_either(b, word_size);
    cairn_status status = run_together(jobs, count, workspace);
    if (holds || word_size)
        visit_weights(jobs, count, NULL, cairn_weight_release);
    return status;
}

cairn_status cairn_cpu_run(const cairn_job *jobs, int count, void *workspace) {
    bool runs = false;
    bool has_generated_code = false;
    for (int i = 0; i < count; i++) {
        runs |= !jobs[i].skipped;
        has_generated_code |= !jobs[i].skipped && is_generated(&jobs[i]);
    }
    if (!runs)
        return CAIRN_OK;
    if (cairn_op_is(&jobs->op, CAIRN_IS_HOST_CODE))
        return run_holding_weights(jobs, count, workspace);
    uint64_t mode = begin_launch(has_generated_code);
    return end_launch(mode, run_holding_weights(jobs, count, workspace));
}

cairn_status cairn_cpu_run_uncounted(const cairn_op *op) {
    cairn_job job = {.op = *op, .launch = malloc(cairn_cpu_launch_size(op))};
    if (job.launch)
        cairn_cpu_prepare(&job);
    void *workspace = aligned_alloc(
        CAIRN_CACHE_LINE, (size_t)cairn_round_up((int64_t)job.workspace + 1, CAIRN_CACHE_LINE));
    uint64_t mode = cairn_os_enter_default_float_mode();
    cairn_status status =
        job.launch && workspace ? run_together(&job, 1, workspace) : CAIRN_NO_HEAP("a launch");
    free(job.launch);
    free(workspace);
    return end_launch(mode, status);
}

void cairn_cpu_fix_order(cairn_op *op, cairn_iteration_space *space) {
    if (executor_of(op)->fix_order)
        executor_of(op)->fix_order(op, space);
}

void cairn_cpu_prepare_tile(cairn_job *tile, const cairn_job *whole) {
    if (executor_of(&tile->op)->prepare_tile)
        executor_of(&tile->op)->prepare_tile(tile, whole);
    else
        cairn_cpu_prepare(tile);
}

int cairn_cpu_divide(const cairn_op *op, uint32_t left_out[CAIRN_MAX_PARTS]) {
    return executor_of(op)->divide ? executor_of(op)->divide(op, left_out) : 0;
}

void cairn_cpu_plan_split(const cairn_job *job, cairn_split *out) {
    executor_of(&job->op)->plan_split(job, out);
}

cairn_status cairn_cpu_run_split(const cairn_job *job, cairn_split_range range, void *partials,
                                 void *workspace) {
    uint64_t mode = begin_launch(is_generated(job));
    return end_launch(mode, executor_of(&job->op)->run_split(job, range, partials, workspace));
}

cairn_status cairn_cpu_find_pages(const cairn_job *job, int64_t base, atomic_bool *picked) {
    return executor_of(&job->op)->find_pages(job, base, picked);
}

void cairn_cpu_run_window(const cairn_job *job, cairn_extent window) {
    uint64_t mode = begin_launch(false);
    executor_of(&job->op)->run_window(job, window);
    end_launch(mode, CAIRN_OK);
}

size_t cairn_cpu_fit_workspace(const cairn_op *op, size_t bytes) {
    return executor_of(op)->fit_workspace(op, bytes);
}

cairn_status cairn_cpu_plan_step(const cairn_op *op, cairn_steps *steps) {
    return executor_of(op)->plan_step(op, steps);
}

void cairn_cpu_run_step(const cairn_op *op, cairn_steps *steps) {
    uint64_t mode = begin_launch(false);
    executor_of(op)->run_step(steps);
    end_launch(mode, CAIRN_OK);
}

typedef struct helping_wait {
    cairn_point point;
    int64_t deadline;
} helping_wait;

static bool is_over(void *context) {
    const helping_wait *self = context;
    return cairn_timeline_reached(self->point.timeline, self->point.ticket) ||
           cairn_has_passed(self->deadline);
}

void cairn_cpu_help_until(cairn_point point, int64_t deadline) {
    cairn_thread_pool_help_until(is_over, &(helping_wait){point, deadline});
}
