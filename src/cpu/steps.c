/* Preparing and running a plan's steps. */
#include <stdio.h>

#include "base/os.h"
#include "base/process.h"
#include "cpu/codegen/emit.h"
#include "cpu/cpu.h"
#include "cpu/executor.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"

/* As for the library's own loops, none of these lets the compiler change a result. */
#define COMPILER_FLAGS                                                                             \
    "-O2 -w -std=gnu11 -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing " \
    "-fno-builtin -fopenmp-simd -fpeel-loops -fno-asynchronous-unwind-tables -fno-stack-protector"

/* What starting on a kernel costs, however small it is. */
enum { KERNEL_START_NS = 200 };

static bool is_epilogue(const cairn_node *step, const cairn_node *node) {
    return node != step && step->op.opcode == CAIRN_OP_MATMUL;
}

static const cairn_script *script_of(const cairn_node *node) {
    return node->op.opcode == CAIRN_OP_KERNEL && node->launch
               ? ((const cairn_tiling *)node->launch)->script
               : NULL;
}

static cairn_status write_scripts(const cairn_list *steps, cairn_list *routines) {
    for (int i = 0; i < steps->count; i++) {
        for (cairn_node *node = steps->items[i]; node; node = node->next) {
            cairn_tiling *tiling = NULL;
            if (!node->own_program)
                continue;
            CAIRN_TRY(cairn_write_script(&node->op, is_epilogue(steps->items[i], node), &tiling));
            node->launch = tiling;
            for (int k = 0; k < cairn_script_length(tiling->script); k++)
                if (tiling->script->actions[k].routine)
                    CAIRN_TRY(cairn_list_add(routines, tiling->script->actions[k].routine));
        }
    }
    return CAIRN_OK;
}

static cairn_status generate_code(const cairn_list *steps) {
    cairn_jit_settings settings;
    CAIRN_TRY(cairn_jit_settings_read(&settings));
    if (!*settings.compiler)
        return CAIRN_OK;
    char flags[512];
    cairn_list routines = {0};
    snprintf(flags, sizeof flags, "%s %s", COMPILER_FLAGS, cairn_cpu_isa->compiler_flags);
    cairn_status status = write_scripts(steps, &routines);
    if (status == CAIRN_OK)
        cairn_jit_build(&settings, flags, cairn_prelude, &routines);
    cairn_list_clear(&routines, NULL);
    return status;
}

static bool is_built(const cairn_script *script) {
    bool any = false;
    for (int i = 0; script && i < cairn_script_length(script); i++) {
        if (script->actions[i].routine && !atomic_load(&script->actions[i].routine->code))
            return false;
        any |= script->actions[i].routine != NULL;
    }
    return any;
}

static cairn_status prepare_node(const cairn_node *step, cairn_node *node, size_t *workspace) {
    if (is_built(script_of(node))) {
        node->op.kernel.program = script_of(node)->program;
        *workspace = cairn_tiling_cut(&node->op, node->launch);
        return CAIRN_OK;
    }
    free(node->launch);
    node->launch = malloc(cairn_cpu_launch_size(&node->op) + 1);
    if (!node->launch)
        return CAIRN_NO_HEAP("a launch");
    if (is_epilogue(step, node)) {
        cairn_tiling_arrange(&node->op, true, node->launch);
        *workspace = cairn_tiling_cut(&node->op, node->launch);
    } else {
        *workspace = cairn_cpu_prepare(&node->op, node->launch);
    }
    return CAIRN_OK;
}

cairn_status cairn_cpu_prepare_steps(const cairn_list *steps, size_t *workspace) {
    CAIRN_TRY(generate_code(steps));
    *workspace = 0;
    for (int i = 0; i < steps->count; i++) {
        for (cairn_node *node = steps->items[i]; node; node = node->next) {
            CAIRN_TRY(prepare_node(steps->items[i], node, &node->workspace));
            *workspace = node->workspace > *workspace ? node->workspace : *workspace;
        }
    }
    return CAIRN_OK;
}

const char *cairn_cpu_source(const cairn_node *node, int number) {
    const cairn_script *script = script_of(node);
    for (int i = 0; script && i < cairn_script_length(script); i++)
        if (script->actions[i].routine && number-- == 0)
            return script->actions[i].routine->text;
    return NULL;
}

/* Siblings' tasks are laid end to end by cost, and each of the team's takes an equal length. */
typedef struct family {
    const cairn_node *first;
    int64_t cost, shares;
    _Atomic(const cairn_failure *) failure;
} family;

static int64_t task_cost(const cairn_node *node) {
    const cairn_tiling *tiling = node->launch;
    return (int64_t)tiling->nanoseconds / tiling->tasks + KERNEL_START_NS;
}

/* A kernel whose threads share rows has passes, with a wait after each. It runs by itself. */
static int64_t shared_tasks(const cairn_node *node) {
    const cairn_tiling *tiling = node->launch;
    return node->skipped || tiling->split ? 0 : tiling->tasks;
}

static void run_share(void *context, int64_t share, int worker) {
    (void)worker;
    family *self = context;
    int64_t begin = cairn_task_start(self->cost, share, self->shares);
    int64_t end = cairn_task_start(self->cost, share + 1, self->shares);
    int64_t at = 0;
    for (const cairn_node *node = self->first; node && at < end; node = node->next) {
        int64_t cost = task_cost(node);
        for (int64_t task = 0; task < shared_tasks(node); task++, at += cost) {
            bool is_mine = at + cost / 2 >= begin && at + cost / 2 < end;
            const cairn_failure *failure =
                is_mine ? cairn_kernel_run_task(&node->op, node->launch, task) : NULL;
            if (failure)
                atomic_store(&self->failure, failure);
        }
    }
}

static cairn_status run_siblings(const cairn_node *first, void *workspace) {
    family self = {.first = first};
    int64_t tasks = 0;
    for (const cairn_node *node = first; node; node = node->next) {
        tasks += shared_tasks(node);
        self.cost += shared_tasks(node) * task_cost(node);
        if (!node->skipped && shared_tasks(node) == 0)
            CAIRN_TRY(cairn_kernel_executor.run(&node->op, node->launch, workspace));
    }
    self.shares = cairn_thread_pool_task_count(tasks, (double)self.cost);
    cairn_thread_pool_run(self.shares, run_share, &self);
    return cairn_status_of_failure(&first->op, atomic_load(&self.failure));
}

cairn_status cairn_cpu_run_step(const cairn_node *step, void *workspace) {
    bool runs = false;
    bool generated = false;
    for (const cairn_node *node = step; node; node = node->next) {
        runs |= !node->skipped;
        generated |= !node->skipped && script_of(node);
    }
    if (generated)
        cairn_count_one(CAIRN_COUNT_COMPILED_LAUNCHES);
    if (!runs)
        return CAIRN_OK;
    if (!step->next || (is_epilogue(step, step->next) && step->next->skipped))
        return cairn_cpu_run(&step->op, step->launch, workspace);
    uint64_t mode = cairn_os_enter_default_float_mode();
    cairn_status status = step->op.opcode == CAIRN_OP_MATMUL
                              ? cairn_run_matmul(&step->op, step->launch, workspace,
                                                 &step->next->op, step->next->launch)
                              : run_siblings(step, workspace);
    cairn_os_restore_float_mode(mode);
    cairn_count_one(CAIRN_COUNT_LAUNCHES);
    return status;
}
