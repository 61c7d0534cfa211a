/* What cairn_cpu_start has chosen. It is apart from that, as the kernels read it. */
#include "cpu/simd/isa.h"

const cairn_isa *cairn_cpu_isa;
size_t cairn_cpu_l2_size;
