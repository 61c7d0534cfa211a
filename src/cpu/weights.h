/* Weights that are packed in place: see cairn_buffer_allow_packing, and b_is_packed in cairn_gemm.
 * Whoever touches a weight's bytes holds it meanwhile, and its form changes only while nobody does.
 * Safe from any thread. Nothing here can fail. */
#ifndef CAIRN_CPU_WEIGHTS_H
#define CAIRN_CPU_WEIGHTS_H

#include "ir/view.h"

/* Makes the buffer a weight, unless it is one. No launch may be running. */
cairn_status cairn_weight_create(cairn_buffer *buffer);

/* Unpacks it, after waiting for those that hold it packed. */
void cairn_weight_hold_plain(cairn_buffer *buffer);

/* For a launch that can read the [..., K, N] matrix `b` either way, with words of `word_size` bytes
 * if it is packed. The buffer's is_packed then says which. The launch takes this hold last, so that
 * it never waits while others wait for it. */
void cairn_weight_hold_either(const cairn_tensor *b, int word_size);

void cairn_weight_release(cairn_buffer *buffer);

/* Unpacks any buffer, for the host once it has opened it, or for the pager before it starts. */
void cairn_weight_unpack(cairn_buffer *buffer);

/* Transposes a row-major matrix of 2-byte or 4-byte words where it lies. `scratch` has the same
 * size, or is NULL, which is far slower. */
void cairn_transpose_in_place(void *data, int64_t rows, int64_t columns, int word_size,
                              void *scratch);

#endif
