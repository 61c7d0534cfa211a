#include "cairn/private_budget.h"

#include "base/pages.h"
#include "memory/pager/budget.h"

uint64_t cairn_budget_room(void) {
    if (!cairn_pager_has_budget())
        return UINT64_MAX;
    int64_t frames = cairn_pager_capacity();
    return frames > 0 ? (uint64_t)frames * CAIRN_HUGE_PAGE : 0;
}
