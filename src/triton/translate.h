/* Runs the passes that make a kernel of Triton's IR. */
#ifndef CAIRN_TRITON_TRANSLATE_H
#define CAIRN_TRITON_TRANSLATE_H

#include "cpu/jit/jit.h"
#include "triton/run/sites.h"

typedef struct tt_kernel {
    cairn_triton_kernel outside; /* its routine still lacks a function */
    const char *ttir;
    tt_site *sites;
    /* For operands that are apart, and for those that overlap. Most often they are the same. */
    cairn_routine *routines[2];
    atomic_bool has_warned;
    tt_arena arena; /* holds all of this */
} tt_kernel;

cairn_status cairn_tt_translate(const char *ttir, tt_kernel **out);
void cairn_tt_free_kernel(tt_kernel *kernel);

#endif
