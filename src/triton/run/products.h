/* A kernel's dot, on the packed path of one thread's GEMM. */
#ifndef CAIRN_TRITON_RUN_PRODUCTS_H
#define CAIRN_TRITON_RUN_PRODUCTS_H

#include "triton/run/frame.h"

/* Only the element and the sizes count. */
int64_t cairn_tt_product_scratch(const tt_product *product);

void cairn_tt_multiply(const tt_product *product, int64_t earlier[2]);

#endif
