#include "cpu/simd/parts.h"

const cairn_isa ISA(isa) = {
    .name = VEC_NAME,
#ifdef USE_SLEEF
    .maths_library = "SLEEF",
#elif defined(CAIRN_HAVE_SLEEF)
    .maths_library = "libm (SLEEF is used only with AVX2 and AVX-512)",
#else
    .maths_library = "libm (built without SLEEF, so sin, cos, pow and float64 maths are slower)",
#endif
    .compiler_flags = CAIRN_ISA_FLAGS,
    .lanes = VEC_LANES,
    .loops = &ISA(loops),
    .transfers = &ISA(transfers),
    .reductions = &ISA(reductions),
    .gemm = &ISA(gemm),
    .attention = &ISA(attention),
    .decoding = &ISA(decoding),
    .philox = ISA(philox),
    .random_bits = ISA(random_bits),
};
