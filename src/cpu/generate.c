#include "cpu/generate.h"

#include <stdio.h>

#include "base/process.h"
#include "cpu/codegen/emit.h"
#include "cpu/codegen/scheduler.h"
#include "cpu/cpu.h"
#include "cpu/simd/isa.h"

/* As for the library's own loops, none of these lets the compiler change a result. */
#define COMPILER_FLAGS                                                                             \
    "-O2 -w -std=gnu11 -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing " \
    "-fno-builtin -fopenmp-simd -fno-asynchronous-unwind-tables -fno-stack-protector"

cairn_status cairn_cpu_build(const cairn_jit_settings *settings, const char *more_flags,
                             const char *prelude, const cairn_list *routines) {
    char flags[512];
    snprintf(flags, sizeof flags, "%s %s %s", COMPILER_FLAGS, more_flags,
             cairn_cpu_isa->compiler_flags);
    return cairn_jit_build(settings, flags, prelude, routines);
}

static bool is_epilogue(const cairn_plan *plan, int op) {
    return plan->ops[op].launch_length == 0 &&
           cairn_op_is(&plan->code.ops[op - 1].op, CAIRN_IS_GEMM);
}

static const cairn_schedule *schedule_of(const cairn_job *job) {
    return cairn_op_is(&job->op, CAIRN_HAS_PROGRAM) && job->launch
               ? ((const cairn_blocking *)job->launch)->schedule
               : NULL;
}

static cairn_status write_schedules(const cairn_plan *plan, cairn_job *jobs, cairn_list *routines) {
    for (int i = 0; i < plan->code.op_count; i++) {
        cairn_blocking *blocking = NULL;
        if (!plan->ops[i].is_fused)
            continue;
        CAIRN_TRY(cairn_write_schedule(&jobs[i].op, is_epilogue(plan, i), &blocking));
        jobs[i].launch = blocking;
        for (int k = 0; k < cairn_schedule_length(blocking->schedule); k++)
            if (blocking->schedule->actions[k].routine)
                CAIRN_TRY(cairn_list_add(routines, blocking->schedule->actions[k].routine));
    }
    return CAIRN_OK;
}

static cairn_status generate_code(const cairn_plan *plan, cairn_job *jobs) {
    cairn_jit_settings settings;
    CAIRN_TRY(cairn_jit_settings_read(&settings));
    if (!*settings.compiler)
        return CAIRN_OK;
    static atomic_bool said;
    cairn_list routines = {0};
    cairn_status status = write_schedules(plan, jobs, &routines);
    if (status == CAIRN_OK &&
        cairn_cpu_build(&settings, "-fpeel-loops", cairn_prelude, &routines) != CAIRN_OK)
        cairn_warn_once(&said,
                        "%s. Kernels will be interpreted, which is slower and gives the same "
                        "results; CAIRN_CC names the compiler to use",
                        cairn_last_error());
    cairn_list_clear(&routines, NULL);
    return status;
}

static bool is_built(const cairn_schedule *schedule) {
    bool any = false;
    for (int i = 0; schedule && i < cairn_schedule_length(schedule); i++) {
        if (schedule->actions[i].routine && !atomic_load(&schedule->actions[i].routine->code))
            return false;
        any |= schedule->actions[i].routine != NULL;
    }
    return any;
}

static cairn_status prepare_job(cairn_job *job, bool as_epilogue) {
    if (is_built(schedule_of(job))) {
        job->op.kernel.program = schedule_of(job)->program;
        job->workspace = cairn_blocking_cut(&job->op, job->launch);
        return CAIRN_OK;
    }
    free(job->launch);
    job->launch = malloc(cairn_cpu_launch_size(&job->op) + 1);
    if (!job->launch)
        return CAIRN_NO_HEAP("a launch");
    if (as_epilogue) {
        cairn_blocking_arrange(&job->op, true, job->launch);
        job->workspace = cairn_blocking_cut(&job->op, job->launch);
    } else {
        cairn_cpu_prepare(job);
    }
    return CAIRN_OK;
}

cairn_status cairn_cpu_prepare_plan(const cairn_plan *plan, cairn_job *jobs) {
    CAIRN_TRY(generate_code(plan, jobs));
    for (int i = 0; i < plan->code.op_count; i++)
        CAIRN_TRY(prepare_job(&jobs[i], is_epilogue(plan, i)));
    return CAIRN_OK;
}

const char *cairn_cpu_source(const cairn_job *job, int number) {
    const cairn_schedule *schedule = schedule_of(job);
    for (int i = 0; schedule && i < cairn_schedule_length(schedule); i++)
        if (schedule->actions[i].routine && number-- == 0)
            return schedule->actions[i].routine->text;
    return NULL;
}
