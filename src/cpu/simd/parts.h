/* What this folder's files offer each other. ISA() adds the instruction set's suffix to a name. */
#ifndef CAIRN_CPU_SIMD_PARTS_H
#define CAIRN_CPU_SIMD_PARTS_H

#include "cpu/simd/isa.h"
#include "cpu/simd/vec.h"

#define ISA_JOINED(name, suffix) cairn_##name##_##suffix
#define ISA_EXPANDED(name, suffix) ISA_JOINED(name, suffix)
#define ISA(name) ISA_EXPANDED(name, CAIRN_ISA_SUFFIX)

#if defined(CAIRN_HAVE_SLEEF) && VEC_LANES > 4
#define USE_SLEEF 1
#endif

extern const cairn_primitive_loops ISA(loops);
extern const cairn_transfers ISA(transfers);
extern const cairn_reductions ISA(reductions);
extern const cairn_gemm_kernels ISA(gemm);
extern const cairn_dense_microkernel ISA(float32_fma), ISA(bfloat16_dot), ISA(int8_vnni),
    ISA(int8_pairs);
extern const cairn_quantized_kernels ISA(quantized);
extern const cairn_microkernel ISA(quantized_vnni), ISA(quantized_pairs);
extern const struct cairn_attention_kernels ISA(attention);
extern const struct cairn_decoding_kernels ISA(decoding);
extern const struct cairn_paged_kernels ISA(paged_attention);

void ISA(fold)(int fold, float *out, const float *in, int64_t rows, int64_t columns);
void ISA(philox)(uint32_t *out, uint64_t seed, uint64_t high_words, uint64_t first_group);
void ISA(random_bits)(uint32_t *out, cairn_random_key key, uint64_t index, int64_t count);

#endif
