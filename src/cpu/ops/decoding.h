/* Attention's forward pass for a few queries against a cache of keys. */
#ifndef CAIRN_CPU_OPS_DECODING_H
#define CAIRN_CPU_OPS_DECODING_H

#include "cpu/executor.h"

/* Whether an attention op can run this way. Its tiles get the same answer. */
bool cairn_is_decoding(const cairn_op *op);

size_t cairn_decoding_workspace(const cairn_op *op);
void cairn_decode(const cairn_op *op, void *workspace);

/* A split along the keys, whose scratch memory is part of its partial results. */
void cairn_plan_decoding_split(const cairn_op *op, cairn_split *out);
void cairn_run_decoding_split(const cairn_op *op, cairn_split_range range, void *partials);

#endif
