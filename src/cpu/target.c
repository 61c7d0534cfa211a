/* What cairn_cpu_start has chosen. It has its own file so that kernels need not depend on
 * startup.c. */
#include "cpu/simd/isa.h"

const cairn_isa *cairn_cpu_isa;
size_t cairn_cpu_l2_size;
