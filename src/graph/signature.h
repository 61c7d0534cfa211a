/* The signature of a call to a traced function: its cache key, and its distinct buffers. */
#ifndef CAIRN_GRAPH_SIGNATURE_H
#define CAIRN_GRAPH_SIGNATURE_H

#include "cairn/private.h"

/* Two calls can share a plan exactly when these words are equal. */
const int64_t *cairn_signature_key(const cairn_signature *signature, int *length);

#endif
