#include "memory/pager/budget.h"

#include <inttypes.h>

#include "base/arith.h"
#include "memory/pager/page_table.h"

enum { PAGE_MIB = CAIRN_HUGE_PAGE >> 20, ADDRESSABLE_PAGES = (1LL << 48) / CAIRN_HUGE_PAGE };

bool cairn_pager_has_budget(void) {
    return cairn_pager.frame_limit != INT64_MAX;
}

int64_t cairn_pager_capacity(void) {
    return cairn_min(cairn_pager.frame_limit, ADDRESSABLE_PAGES) - cairn_pager.pinned_pages;
}

cairn_status cairn_pager_fail_to_fit(const char *name, int64_t pages, int64_t taken) {
    return CAIRN_FAIL(CAIRN_OUT_OF_MEMORY,
                      "%s does not fit the RAM budget of %" PRId64 " MiB: it needs %" PRId64
                      " MiB at once, and %" PRId64
                      " MiB is pinned or with the host. The smallest budget that would "
                      "do is %" PRId64 " MiB",
                      name, cairn_pager.frame_limit * PAGE_MIB, pages * PAGE_MIB, taken * PAGE_MIB,
                      (pages + taken) * PAGE_MIB);
}

cairn_status cairn_pager_check_fit(const char *name, int64_t pages) {
    return pages <= cairn_pager_capacity() || pages == 0
               ? CAIRN_OK
               : cairn_pager_fail_to_fit(name, pages, cairn_pager.pinned_pages);
}
