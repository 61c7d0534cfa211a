/* A site is a place in a kernel that can fail, warn or print. Generated code knows it by number
 * alone, and its words stay here. */
#ifndef CAIRN_TRITON_RUN_SITES_H
#define CAIRN_TRITON_RUN_SITES_H

#include <stdatomic.h>

#include "cairn/private_triton.h"
#include "triton/module.h"
#include "triton/run/frame.h"

typedef struct tt_origin {
    int operand;
    const char *name;
} tt_origin;

typedef struct tt_site {
    tt_kind kind;
    tt_type type;
    tt_print_format format;
    const char *place, *text;
    const tt_origin *origins;
    int origin_count;
    bool may_use_table;
} tt_site;

/* One program's run. */
typedef struct tt_run {
    tt_frame frame;
    const cairn_instance *instance;
    const char *kernel;
    const tt_site *sites;
    atomic_bool *has_warned;
    int64_t stray; /* the address of a write that was out of bounds */
} tt_run;

/* Three of the services. The frame is a tt_run's. */
tt_box cairn_tt_narrow(tt_box box, int64_t down, int64_t across, uint64_t below, uint64_t above);
tt_clipped cairn_tt_clip(tt_frame *frame, int site, tt_box box, int64_t at, int64_t down,
                         int64_t across);
void cairn_tt_print(tt_frame *frame, int site, const void *values);

/* The message lasts until this thread's next call. */
const char *cairn_tt_explain(const tt_run *run, int site);

#endif
