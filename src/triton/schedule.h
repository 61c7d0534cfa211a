/* Decides which blocks are stored, and where. The rest are lazy, and so are fused into the loops of
 * those that use them. */
#ifndef CAIRN_TRITON_SCHEDULE_H
#define CAIRN_TRITON_SCHEDULE_H

#include "triton/module.h"

/* Fills in each node's schedule, and gives the bytes that the stored blocks take. A load is delayed
 * past a write through another parameter only if the parameters are known not to overlap. */
int64_t cairn_tt_schedule(tt_module *module, bool parameters_may_overlap);

#endif
