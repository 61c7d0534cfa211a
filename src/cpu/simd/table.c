#include "cpu/simd/convolution/parts.h"
#include "cpu/simd/dots.h"
#include "cpu/simd/idioms.h"
#include "cpu/simd/resampling.h"

extern const cairn_idiom_kernels ISA(idioms);
extern const cairn_resampling_kernels ISA(resampling);

static const cairn_microkernel *const microkernels[] = {
    &ISA(float32_fma).row,
#ifdef CAIRN_FOR_AVX512
    &ISA(bfloat16_dot).row,
#endif
#ifdef VEC_VNNI
    &ISA(int8_vnni).row,
#endif
    &ISA(int8_pairs).row,
#ifdef VEC_VNNI
    &ISA(quantized_vnni),
#endif
    &ISA(quantized_pairs),  NULL,
};

static const cairn_convolution_kernels convolution = {ISA(gather_pixels), ISA(scatter_pixels),
                                                      ISA(depthwise), ISA(winograd_scratch_size),
                                                      ISA(winograd)};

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
    .microkernels = microkernels,
    .convolution = &convolution,
    .quantized = &ISA(quantized),
    .attention = &ISA(attention),
    .decoding = &ISA(decoding),
    .paged_attention = &ISA(paged_attention),
    .resampling = &ISA(resampling),
    .idioms = &ISA(idioms),
    .fold = ISA(fold),
    .philox = ISA(philox),
    .random_bits = ISA(random_bits),
};
