/* Writing a page's small parts as one bundle, which page_table.h defines. */
#ifndef CAIRN_MEMORY_PAGER_BUNDLES_H
#define CAIRN_MEMORY_PAGER_BUNDLES_H

#include "memory/pager/page_table.h"

/* Cleans the page's small parts, if enough are dirty and a tier takes them. It needs the pager's
 * lock, and may release it meanwhile. The caller has marked the page busy. */
void cairn_try_bundling(cairn_page *page, uint64_t task);

#endif
