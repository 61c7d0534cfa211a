#include "tiler/traffic.h"

#include "memory/pager/page_table.h"

enum { USES_PER_BLOCK = 256 };

/* The pages in RAM form a list, in the order of their last uses. */
typedef struct cairn_page_use {
    const cairn_page *page;
    bool is_resident;
    struct cairn_page_use *older, *newer;
} use;

typedef struct cairn_use_block {
    struct cairn_use_block *earlier;
    use uses[USES_PER_BLOCK];
} use_block;

static bool is_of_page(const void *item, const void *page) {
    return ((const use *)item)->page == page;
}

static uint64_t hash_of(const cairn_page *page) {
    return cairn_hash_word(0, (uintptr_t)page);
}

static use *last_use(const cairn_traffic *self, const cairn_page *page) {
    return cairn_table_find(&self->pages, hash_of(page), is_of_page, page);
}

static cairn_status add_use(cairn_traffic *self, const cairn_page *page, use **out) {
    if (self->pages.count % USES_PER_BLOCK == 0) {
        use_block *block = malloc(sizeof *block);
        if (!block)
            return CAIRN_NO_HEAP("a list of pages");
        block->earlier = self->blocks;
        self->blocks = block;
    }
    *out = &self->blocks->uses[self->pages.count % USES_PER_BLOCK];
    **out = (use){.page = page};
    return cairn_table_put(&self->pages, hash_of(page), is_of_page, page, *out);
}

static void evict(cairn_traffic *self, use *own) {
    *(own->older ? &own->older->newer : &self->oldest) = own->newer;
    *(own->newer ? &own->newer->older : &self->newest) = own->older;
    own->is_resident = false;
    self->resident--;
}

static cairn_status touch(cairn_traffic *self, const cairn_page *page) {
    use *own = last_use(self, page);
    if (!own)
        CAIRN_TRY(add_use(self, page, &own));
    self->loads += !own->is_resident;
    if (own->is_resident)
        evict(self, own);
    *own = (use){page, true, self->newest, NULL};
    *(self->newest ? &self->newest->newer : &self->oldest) = own;
    self->newest = own;
    self->resident++;
    return CAIRN_OK;
}

/* It evicts the page that was used least recently. The pager, which sees ahead, does no worse. */
cairn_status cairn_traffic_add(cairn_traffic *self, const cairn_working_set *set, int64_t pages) {
    self->overflows |= pages > self->budget;
    while (self->oldest && set->pages > self->budget)
        evict(self, self->oldest);
    for (int64_t i = 0; i < set->count; i++)
        CAIRN_TRY(touch(self, set->items[i].part->page));
    const int64_t scratch = cairn_max(pages - set->pages, 0);
    while (self->oldest && self->resident > self->budget - scratch)
        evict(self, self->oldest);
    return CAIRN_OK;
}

void cairn_traffic_end(cairn_traffic *self) {
    cairn_table_clear(&self->pages);
    while (self->blocks) {
        use_block *earlier = self->blocks->earlier;
        free(self->blocks);
        self->blocks = earlier;
    }
}
