/* What this folder's files offer its table. */
#ifndef CAIRN_CPU_SIMD_CONVOLUTION_PARTS_H
#define CAIRN_CPU_SIMD_CONVOLUTION_PARTS_H

#include "cpu/simd/convolution/kernels.h"
#include "cpu/simd/parts.h"

void ISA(gather_pixels)(float *staged, int64_t pitch, cairn_channels tensor, cairn_pixel_list list);
void ISA(scatter_pixels)(float *staged, int64_t pitch, cairn_channels tensor,
                         cairn_pixel_list list);
void ISA(depthwise)(const cairn_depthwise *work);
size_t ISA(winograd_scratch_size)(int64_t squares, int64_t channels);
bool ISA(winograd)(const cairn_winograd *work, float *scratch);

#endif
