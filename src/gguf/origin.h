/* A tensor of a GGUF file as an origin, whose bytes are a packed weight or an array of floats. */
#ifndef CAIRN_GGUF_ORIGIN_H
#define CAIRN_GGUF_ORIGIN_H

#include "cairn/private_gguf.h"
#include "memory/origins/origin.h"

/* With CAIRN_UINT8 it is packed in groups of this size. With a float dtype it is widened. Only the
 * file's size is looked at. `out_size` is the origin's bytes. */
cairn_status cairn_gguf_open(const cairn_gguf_tensor *tensor, cairn_dtype dtype, int group,
                             cairn_origin **out, int64_t *out_size);

#endif
