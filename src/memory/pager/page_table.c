#include "memory/pager/page_table.h"

/* Pages are found through two levels of tables, which cover 48 bits of address. */
enum { LEAF_SIZE = 1 << 13, ROOT_SIZE = 1 << 14 };

cairn_page_table cairn_pager = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER,
                                .work = PTHREAD_COND_INITIALIZER,
                                .frame_limit = INT64_MAX};

static cairn_page **leaves[ROOT_SIZE];

static cairn_page **place_of(const char *address, bool makes) {
    int64_t number = cairn_page_number(address);
    if (number / LEAF_SIZE >= ROOT_SIZE)
        return NULL;
    cairn_page ***leaf = &leaves[number / LEAF_SIZE];
    if (!*leaf && makes)
        *leaf = calloc(LEAF_SIZE, sizeof(cairn_page *));
    return *leaf ? &(*leaf)[number % LEAF_SIZE] : NULL;
}

cairn_page *cairn_page_at(char *address, bool makes) {
    cairn_page **place = place_of(address, makes);
    if (place && !*place && makes && (*place = malloc(sizeof **place)) != NULL)
        **place = (cairn_page){.address = address - (uintptr_t)address % CAIRN_HUGE_PAGE,
                               .frame = CAIRN_NO_FRAME};
    return place ? *place : NULL;
}

void cairn_page_remove(cairn_page *page) {
    cairn_page **place = place_of(page->address, false);
    if (place)
        *place = NULL;
    free(page);
}

void cairn_page_set_busy(cairn_page *page, bool is_busy) {
    page->is_busy = is_busy;
    cairn_pager.busy_pages += is_busy ? 1 : -1;
    if (!is_busy)
        cairn_page_table_changed();
}

void cairn_page_hold(cairn_page *page, int change) {
    cairn_pager.held_pages += (page->holds + change > 0) - (page->holds > 0);
    page->holds += change;
}

void cairn_page_set_awaited(cairn_page *page, bool is_awaited) {
    cairn_pager.awaited_pages += is_awaited - page->is_awaited;
    page->is_awaited = is_awaited;
}

/* A part has one registry entry while it is in RAM, and another while it has a copy. */
static uint64_t id_of(const cairn_part *part, bool of_copy) {
    return (uintptr_t)part + of_copy;
}

/* Adds the part to the registry even if that exceeds the tier's budget, since its bytes are
 * already there. */
static void enter(const cairn_part *part, cairn_tier tier) {
    cairn_registry *registry = cairn_pager.registry;
    uint64_t id = id_of(part, !cairn_tier_is_cpu_memory(tier));
    uint64_t home = (uintptr_t)part->data;
    if (cairn_registry_add(registry, id, tier, part->size, home, cairn_pager.clock) !=
        CAIRN_VERDICT_NO_BUDGET)
        return;
    uint64_t budget = cairn_registry_figures(registry, tier).budget;
    cairn_registry_set_budget(registry, tier, CAIRN_NO_BUDGET);
    cairn_registry_add(registry, id, tier, part->size, home, cairn_pager.clock);
    cairn_registry_set_budget(registry, tier, budget);
}

static cairn_backing **link_after(cairn_backing *previous) {
    return previous ? &previous->next : &cairn_pager.backings;
}

void cairn_backing_insert(cairn_backing *backing, cairn_backing *previous) {
    backing->previous = previous;
    backing->next = *link_after(previous);
    *link_after(previous) = backing;
    if (backing->next)
        backing->next->previous = backing;
}

void cairn_backing_remove(const cairn_backing *backing) {
    *link_after(backing->previous) = backing->next;
    if (backing->next)
        backing->next->previous = backing->previous;
}

static void drop_backing(cairn_part *part) {
    cairn_backing *backing = part->backing;
    if (!backing)
        return;
    cairn_backing_remove(backing);
    for (int i = 0; i < backing->count; i++) {
        cairn_pager.counts[CAIRN_BYTES_IN_FILES] -= (uint64_t)backing->runs[i].size;
        cairn_origin_drop(backing->runs[i].origin);
    }
    free(backing->runs);
    free(backing);
    part->backing = NULL;
}

void cairn_part_set_dirty(cairn_part *part, bool is_dirty) {
    if (is_dirty)
        drop_backing(part);
    part->page->dirty += is_dirty - part->is_dirty;
    part->is_dirty = is_dirty;
}

void cairn_part_set_resident(cairn_part *part, bool is_resident) {
    if (part->is_resident == is_resident)
        return;
    part->page->resident += is_resident ? 1 : -1;
    part->page->hot += is_resident ? 1 : -!part->is_warm;
    part->is_resident = is_resident;
    part->is_warm = false;
    part->missing = 0;
    cairn_part_set_dirty(part, false);
    if (is_resident)
        enter(part, CAIRN_RAM_HOT);
    else
        cairn_registry_remove(cairn_pager.registry, id_of(part, false));
}

void cairn_part_set_warm(cairn_part *part, bool is_warm) {
    if (!part->is_resident || part->is_warm == is_warm)
        return;
    part->page->hot += is_warm ? -1 : 1;
    part->is_warm = is_warm;
    cairn_registry_remove(cairn_pager.registry, id_of(part, false));
    enter(part, is_warm ? CAIRN_RAM_WARM : CAIRN_RAM_HOT);
}

void cairn_part_touch(cairn_part *part) {
    cairn_part_set_warm(part, false);
    cairn_registry_touch(cairn_pager.registry, id_of(part, false), cairn_pager.clock);
}

void cairn_store_extent_drop(cairn_paged *record, int tier) {
    cairn_store_extent *extent = record->extents[tier];
    if (--extent->users > 0)
        return;
    record->extents[tier] = NULL;
    cairn_pager.extent_bytes[tier] -= record->size;
    extent->next = cairn_pager.dead_extents;
    cairn_pager.dead_extents = extent;
    pthread_cond_signal(&cairn_pager.work);
}

static void drop_copy(cairn_part *part) {
    drop_backing(part);
    if (part->copy == CAIRN_NO_TIER)
        return;
    cairn_registry_remove(cairn_pager.registry, id_of(part, true));
    cairn_store_extent_drop(cairn_holder_of_copy(part), part->copy);
    if (part->bundle && !part->bundle->extents[part->copy])
        free(part->bundle);
    part->bundle = NULL;
    part->copy = CAIRN_NO_TIER;
}

static void add_copy(cairn_part *part, int tier) {
    part->copy = tier;
    cairn_holder_of_copy(part)->extents[tier]->users++;
    enter(part, (cairn_tier)tier);
}

void cairn_part_set_copy(cairn_part *part, int tier) {
    if (part->copy == tier && !part->bundle && !part->backing)
        return;
    drop_copy(part);
    if (tier != CAIRN_NO_TIER)
        add_copy(part, tier);
}

void cairn_part_set_bundle(cairn_part *part, cairn_paged *bundle, size_t offset) {
    drop_copy(part);
    part->bundle = bundle;
    part->offset_in_bundle = offset;
    add_copy(part, bundle->parts->copy);
}

cairn_status cairn_part_set_backing(cairn_part *part, cairn_run *runs, int count) {
    cairn_backing *backing = malloc(sizeof *backing);
    if (!backing)
        return CAIRN_NO_HEAP("the page table");
    drop_copy(part);
    *backing = (cairn_backing){.part = part, .runs = runs, .count = count};
    cairn_backing_insert(backing, NULL);
    part->backing = backing;
    for (int i = 0; i < count; i++)
        cairn_pager.counts[CAIRN_BYTES_IN_FILES] += (uint64_t)runs[i].size;
    return CAIRN_OK;
}

cairn_status cairn_record_create(cairn_buffer *buffer) {
    char *end = buffer->data + buffer->size;
    int64_t count = cairn_page_number(end - 1) - cairn_page_number(buffer->data) + 1;
    const size_t chunks = buffer->size / CAIRN_CHUNK_BYTES + 2;
    cairn_paged *record =
        calloc(1, sizeof *record + (size_t)count * sizeof(cairn_part) + chunks * sizeof(uint64_t));
    if (!record)
        return CAIRN_NO_HEAP("the page table");
    record->data = buffer->data;
    record->size = buffer->size;
    record->references = 1;
    record->home = CAIRN_NO_TIER;
    uint64_t *checksums = (uint64_t *)(record->parts + count);
    for (char *data = buffer->data; data < end; record->part_count++) {
        cairn_page *page = cairn_page_at(data, true);
        if (!page) {
            cairn_record_drop(record);
            return CAIRN_NO_HEAP("the page table");
        }
        cairn_part *part = &record->parts[record->part_count];
        *part = (cairn_part){.page = page,
                             .owner = record,
                             .next = page->parts,
                             .data = data,
                             .checksums = checksums,
                             .copy = CAIRN_NO_TIER};
        part->size = (size_t)cairn_min(end - data, page->address + CAIRN_HUGE_PAGE - data);
        if (part->next)
            part->next->previous = part;
        page->parts = part;
        data += part->size;
        checksums += __builtin_popcountll(cairn_chunks_of(part));
    }
    buffer->paged = record;
    return CAIRN_OK;
}

void cairn_record_pin_pages(cairn_paged *record, int change) {
    for (int64_t i = 0; i < record->part_count; i++) {
        cairn_page *page = record->parts[i].page;
        cairn_pager.pinned_pages += (page->pins + change > 0) - (page->pins > 0);
        page->pins += change;
        cairn_page_hold(page, change);
    }
}

void cairn_record_drop(cairn_paged *record) {
    if (--record->references > 0)
        return;
    for (int64_t i = 0; i < record->part_count; i++) {
        cairn_part *part = &record->parts[i];
        cairn_page_hold(part->page, -part->opened);
        cairn_part_set_resident(part, false);
        cairn_part_set_copy(part, CAIRN_NO_TIER);
        *(part->previous ? &part->previous->next : &part->page->parts) = part->next;
        if (part->next)
            part->next->previous = part->previous;
    }
    free(record);
    cairn_page_table_changed();
}
