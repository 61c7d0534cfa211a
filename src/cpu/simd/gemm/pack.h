/* Copies `a` and b into words, in the order in which the microkernel reads them. `k_size` counts
 * elements. */
#ifndef CAIRN_CPU_SIMD_GEMM_PACK_H
#define CAIRN_CPU_SIMD_GEMM_PACK_H

#include "cpu/simd/gemm/microkernel.h"

/* Packs into strips of TILE_COLUMNS, each in the order of k, and padded to whole vectors. */
void ISA(pack_b)(float *packed, cairn_matrix b, int64_t k_size, int64_t columns,
                 word_format format);

/* Widens b into the strips that b_is_packed describes, with no padding. */
void ISA(pack_strips)(float *packed, cairn_matrix b, int64_t k_size, int64_t columns);

/* Packs up to PANEL_ROWS rows, padded to a multiple of ROW_STEP. `readable` counts the rows of `a`
 * from here on: where they exist, whole vectors load faster. */
void ISA(pack_a)(float *panel, cairn_matrix a, int64_t readable, int64_t k_size, bool column_major,
                 word_format format);

#endif
