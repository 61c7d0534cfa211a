/* The RAM budget, for the PyTorch adapter. Like private.h, this header is not installed. */
#ifndef CAIRN_PRIVATE_BUDGET_H
#define CAIRN_PRIVATE_BUDGET_H

#include "cairn/host.h"

CAIRN_BEGIN_DECLS

/* The bytes that one op can count on: the RAM budget, less what is pinned. UINT64_MAX if there is
 * no budget. It takes no lock, and does not start the runtime. */
CAIRN_API uint64_t cairn_budget_room(void);

CAIRN_END_DECLS
#endif
