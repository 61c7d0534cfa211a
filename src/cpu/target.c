/* What cairn_cpu_start has chosen. It has its own file so that kernels need not depend on
 * startup.c. */
#include "cpu/simd/isa.h"

const cairn_isa *cairn_cpu_isa;
size_t cairn_cpu_l2_size;
unsigned cairn_cpu_features;

const cairn_microkernel *cairn_microkernel_for(cairn_factors factors) {
    const cairn_microkernel *const *row = cairn_cpu_isa->microkernels;
    while (*row && ((*row)->factors != factors || ((*row)->needs & ~cairn_cpu_features)))
        row++;
    return *row;
}
