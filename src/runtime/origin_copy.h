/* Copies from files. Under a RAM budget, a copy of what lies in a file only gives its
 * output that origin. The input is a private mapping of the file, or a tensor that was loaded from
 * one and has not been used yet, which a loader may still stack, join or widen. With no budget, a
 * large copy from a mapping reads the file, so that the mapping's pages never become resident. */
#ifndef CAIRN_RUNTIME_ORIGIN_COPY_H
#define CAIRN_RUNTIME_ORIGIN_COPY_H

#include "cairn/tensor.h"

/* The tensors are sound, and the input broadcasts to the output. Unless this fails or sets
 * *is_done, the caller must copy. It waits for the stream only if the input seems to lie in a file.
 */
cairn_status cairn_try_copying_origins(cairn_stream *stream, const cairn_tensor *out,
                                       const cairn_tensor *input, bool *is_done);

#endif
