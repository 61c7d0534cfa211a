#include "memory/pager/bundles.h"

#include <string.h>

#include "memory/bounce.h"
#include "memory/pager/copies.h"

/* Fewer parts cost little more apart, and then move only when they are needed. */
enum { LEAST_DIRTY_PARTS = 8 };

/* Clean parts go too. That ends their old bundle, which would keep its space for the last one. */
static bool may_bundle(const cairn_part *part) {
    const cairn_paged *record = part->owner;
    return part->is_resident && !part->missing && !part->backing && record->part_count == 1 &&
           !record->is_pinned && !record->is_moving;
}

static cairn_status write_bundle(const cairn_list *members, char *bounce, uint64_t task) {
    cairn_paged *bundle =
        calloc(1, sizeof *bundle + sizeof(cairn_part) + CAIRN_CHUNKS_PER_PAGE * sizeof(uint64_t));
    if (!bundle)
        return CAIRN_NO_HEAP("the page table");
    for (int i = 0; i < members->count; i++) {
        const cairn_part *part = members->items[i];
        memcpy(bounce + bundle->size, part->data, part->size);
        bundle->size += part->size;
    }
    bundle->data = bounce;
    bundle->part_count = 1;
    bundle->home = CAIRN_NO_TIER;
    cairn_part *whole = bundle->parts;
    *whole = (cairn_part){.owner = bundle,
                          .data = bounce,
                          .size = bundle->size,
                          .checksums = (uint64_t *)(whole + 1),
                          .copy = CAIRN_NO_TIER};
    cairn_tier tier = CAIRN_NVME_MMAP;
    cairn_status status = cairn_spill_part(whole, bounce, task, &tier);
    if (status != CAIRN_OK) {
        free(bundle);
        return status;
    }
    whole->copy = tier;
    size_t offset = 0;
    for (int i = 0; i < members->count; i++) {
        cairn_part *part = members->items[i];
        cairn_part_set_bundle(part, bundle, offset);
        cairn_part_set_dirty(part, false);
        offset += part->size;
    }
    cairn_store_extent_drop(bundle, tier);
    return CAIRN_OK;
}

/* Whatever fails here is tried again part by part, and is reported then. */
void cairn_try_bundling(cairn_page *page, uint64_t task) {
    if (page->dirty < LEAST_DIRTY_PARTS)
        return;
    cairn_list members = {0};
    size_t size = 0;
    for (cairn_part *part = page->parts; part; part = part->next) {
        /* A freed buffer's part may still lie under its successor's. */
        if (may_bundle(part) && size + part->size <= CAIRN_HUGE_PAGE &&
            cairn_list_add(&members, part) == CAIRN_OK) {
            part->owner->references++;
            size += part->size;
        }
    }
    char *bounce = NULL;
    if (members.count >= LEAST_DIRTY_PARTS && cairn_bounce_take(&bounce) == CAIRN_OK)
        write_bundle(&members, bounce, task);
    cairn_bounce_give_back(bounce);
    for (int i = 0; i < members.count; i++)
        cairn_record_drop(((cairn_part *)members.items[i])->owner);
    cairn_list_clear(&members, NULL);
}
