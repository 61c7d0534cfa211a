#include "cpu/cpu.h"

#include <stdio.h>
#include <string.h>

#include "base/os.h"
#include "base/process.h"
#include "cpu/executor.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"

#ifdef __x86_64__
#include <cpuid.h>

static bool has_avx2(void) {
    unsigned words[4] = {0};
    __get_cpuid(1, &words[0], &words[1], &words[2], &words[3]);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (words[2] & bit_F16C);
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static const cairn_isa *isa_if_present(cairn_isa_choice choice) {
    if (choice == CAIRN_ISA_AVX512)
        return has_avx512() ? &cairn_isa_avx512 : NULL;
    if (choice == CAIRN_ISA_AVX2)
        return has_avx2() ? &cairn_isa_avx2 : NULL;
    return &cairn_isa_baseline;
}

static void describe_features(char *text, size_t size) {
    snprintf(text, size, "x86-64%s%s%s", has_avx2() ? " avx2 fma f16c" : "",
             has_avx512() ? " avx512f avx512bw avx512dq avx512vl" : "",
             __builtin_cpu_supports("avx512bf16") ? " avx512bf16" : "");
}
#else
static const cairn_isa *isa_if_present(cairn_isa_choice choice) {
    return choice == CAIRN_ISA_BASELINE ? &cairn_isa_baseline : NULL;
}

static void describe_features(char *text, size_t size) {
#ifdef __aarch64__
    snprintf(text, size, "aarch64 neon");
#else
    snprintf(text, size, "none that Cairn uses");
#endif
}
#endif

const cairn_isa *cairn_cpu_isa;
size_t cairn_cpu_l2_size;

cairn_status cairn_cpu_start(const cairn_settings *settings) {
    const cairn_isa *isa = NULL;
    if (settings->isa != CAIRN_ISA_AUTO)
        isa = isa_if_present(settings->isa);
    else
        for (int choice = CAIRN_ISA_AVX512; !isa; choice--)
            isa = isa_if_present((cairn_isa_choice)choice);
    if (!isa)
        return CAIRN_FAIL(CAIRN_BAD_SETTING,
                          "CAIRN_ISA asks for %s, which this CPU lacks; unset it or use baseline",
                          settings->isa == CAIRN_ISA_AVX2 ? "avx2" : "avx512");
    cairn_cpu_isa = isa;
    cairn_cpu_l2_size = cairn_os_l2_cache_size();
    cairn_thread_pool_resize(settings->threads);
    return CAIRN_OK;
}

void cairn_cpu_visit_info(cairn_info_visitor visit, void *context) {
    char text[128];
    describe_features(text, sizeof text);
    visit("cpu features", text, context);
    visit("instruction set", cairn_cpu_isa->name, context);
    snprintf(text, sizeof text, "%d", cairn_thread_pool_size());
    visit("threads", text, context);
    visit("vector maths library", cairn_cpu_isa->maths_library, context);
}

static const cairn_executor *const executors[CAIRN_OPCODE_COUNT] = {
    [CAIRN_OP_KERNEL] = &cairn_kernel_executor,
    [CAIRN_OP_MATMUL] = &cairn_matmul_executor,
    [CAIRN_OP_GROUP_MATMUL] = &cairn_group_matmul_executor,
    [CAIRN_OP_ATTENTION] = &cairn_attention_executor,
    [CAIRN_OP_ATTENTION_BACKWARD] = &cairn_attention_executor,
    [CAIRN_OP_GATHER] = &cairn_indexed_executor,
    [CAIRN_OP_SCATTER] = &cairn_indexed_executor,
    [CAIRN_OP_SCAN] = &cairn_line_executor,
    [CAIRN_OP_SORT] = &cairn_line_executor,
    [CAIRN_OP_SEARCH] = &cairn_line_executor,
};

size_t cairn_cpu_launch_size(const cairn_op *op) {
    return op->opcode == CAIRN_OP_HOST_CALL ? 0 : executors[op->opcode]->launch_size(op);
}

size_t cairn_cpu_prepare(const cairn_op *op, void *launch) {
    return op->opcode == CAIRN_OP_HOST_CALL ? 0 : executors[op->opcode]->prepare(op, launch);
}

static cairn_status run_host_call(const cairn_op *op) {
    cairn_set_in_host_function(true);
    const char *failure = op->host.function(op->operands, op->operand_count, op->host.context);
    cairn_set_in_host_function(false);
    cairn_count_one(CAIRN_COUNT_HOST_CALLS);
    return failure ? CAIRN_FAIL(CAIRN_HOST_CALL_FAILED, "%s: %s", op->name, failure) : CAIRN_OK;
}

cairn_status cairn_cpu_run(const cairn_op *op, const void *launch, void *workspace) {
    if (op->opcode == CAIRN_OP_HOST_CALL)
        return run_host_call(op);
    uint64_t mode = cairn_os_enter_default_float_mode();
    cairn_status status = executors[op->opcode]->run(op, launch, workspace);
    cairn_os_restore_float_mode(mode);
    cairn_count_one(CAIRN_COUNT_LAUNCHES);
    return status;
}

typedef struct loan {
    cairn_point point;
    int64_t deadline;
} loan;

static bool is_over(void *context) {
    const loan *self = context;
    return cairn_timeline_reached(self->point.timeline, self->point.ticket) ||
           cairn_has_passed(self->deadline);
}

void cairn_cpu_help_until(cairn_point point, int64_t deadline) {
    cairn_thread_pool_stand_in(is_over, &(loan){point, deadline});
}
