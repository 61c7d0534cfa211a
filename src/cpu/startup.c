#include "cpu/startup.h"

#include <stdio.h>
#include <string.h>

#include "base/os.h"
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

static unsigned find_features(void) {
    enum { AVX_VNNI_BIT = 1 << 4 };
    unsigned words[4] = {0};
    __get_cpuid_count(7, 1, &words[0], &words[1], &words[2], &words[3]);
    const bool has_bf16 = __builtin_cpu_supports("avx512bf16");
    const bool is_recent_amd = has_bf16 && __builtin_cpu_is("amd");
    return (has_avx2() && (words[0] & AVX_VNNI_BIT) ? CAIRN_AVX_VNNI : 0) |
           (__builtin_cpu_supports("avx512vnni") ? CAIRN_AVX512_VNNI : 0) |
           (has_bf16 ? CAIRN_AVX512_BF16 : 0) |
           (is_recent_amd ? CAIRN_FAST_BF16 | CAIRN_FAST_SINGLE_STREAM : 0);
}

static void describe_features(char *text, size_t size) {
    snprintf(text, size, "x86-64%s%s%s%s%s", has_avx2() ? " avx2 fma f16c" : "",
             cairn_cpu_features & CAIRN_AVX_VNNI ? " avxvnni" : "",
             has_avx512() ? " avx512f avx512bw avx512dq avx512vl" : "",
             cairn_cpu_features & CAIRN_AVX512_VNNI ? " avx512vnni" : "",
             cairn_cpu_features & CAIRN_AVX512_BF16 ? " avx512bf16" : "");
}
#else
static const cairn_isa *isa_if_present(cairn_isa_choice choice) {
    return choice == CAIRN_ISA_BASELINE ? &cairn_isa_baseline : NULL;
}

static unsigned find_features(void) {
    return 0;
}

static void describe_features(char *text, size_t size) {
#ifdef __aarch64__
    snprintf(text, size, "aarch64 neon");
#else
    snprintf(text, size, "none that Cairn uses");
#endif
}
#endif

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
    cairn_cpu_features = find_features();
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
