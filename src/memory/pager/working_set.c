#include "memory/pager/working_set.h"

#include "ir/footprint.h"
#include "memory/pager/page_table.h"

typedef struct walk {
    const cairn_buffer *buffer;
    cairn_footprint print;
    int solid_axes; /* these leave no gap of a page, so they touch every page that they span */
    int64_t span;
    cairn_working_set *set; /* NULL to count only */
    cairn_access access;
    int64_t pages;
} walk;

static bool grow(cairn_working_set *set) {
    int64_t capacity = 2 * set->capacity + 16;
    cairn_part_use *items = realloc(set->items, (size_t)capacity * sizeof *items);
    set->has_failed |= !items;
    if (items) {
        set->items = items;
        set->capacity = capacity;
    }
    return items != NULL;
}

void cairn_working_set_add_bytes(cairn_working_set *set, const cairn_buffer *buffer,
                                 cairn_extent extent, cairn_access access) {
    cairn_paged *record = buffer ? buffer->paged : NULL;
    if (!record || extent.begin == extent.end)
        return;
    int64_t first = cairn_page_number(record->data);
    int64_t last = cairn_page_number(buffer->data + extent.end - 1);
    for (int64_t page = cairn_page_number(buffer->data + extent.begin); page <= last; page++)
        if (set->count < set->capacity || grow(set))
            set->items[set->count++] =
                (cairn_part_use){&record->parts[page - first], access, CAIRN_ALL_CHUNKS};
}

void cairn_working_set_join(cairn_working_set *set, const cairn_working_set *other) {
    set->has_failed |= other->has_failed;
    for (int64_t i = 0; i < other->count; i++)
        if (set->count < set->capacity || grow(set))
            set->items[set->count++] = other->items[i];
}

static void walk_axes(walk *self, int axes, int64_t begin) {
    if (axes > self->solid_axes) {
        for (int64_t i = 0; i < self->print.repeats[axes - 1]; i++)
            walk_axes(self, axes - 1, begin + i * self->print.steps[axes - 1]);
    } else if (self->set) {
        cairn_working_set_add_bytes(self->set, self->buffer,
                                    (cairn_extent){begin, begin + self->span}, self->access);
    } else {
        const char *start = self->buffer->data + begin;
        self->pages += cairn_page_number(start + self->span - 1) - cairn_page_number(start) + 1;
    }
}

static int64_t walk_view(const cairn_tensor *view, cairn_working_set *set, cairn_access access) {
    if (!view->buffer || cairn_view_count(view) == 0)
        return 0;
    walk self = {view->buffer, cairn_footprint_of(view), .set = set, .access = access};
    self.span = self.print.run;
    for (; self.solid_axes < self.print.rank; self.solid_axes++) {
        int64_t step = self.print.steps[self.solid_axes];
        if (step - self.span >= (int64_t)CAIRN_HUGE_PAGE)
            break;
        self.span += (self.print.repeats[self.solid_axes] - 1) * step;
    }
    walk_axes(&self, self.print.rank, self.print.extent.begin);
    return self.pages;
}

void cairn_working_set_add(cairn_working_set *set, const cairn_tensor *view, cairn_access access) {
    if (view->buffer && view->buffer->paged)
        walk_view(view, set, access);
}

int64_t cairn_view_pages(const cairn_tensor *view) {
    return walk_view(view, NULL, CAIRN_READ);
}

static int by_address(const void *first, const void *second) {
    const cairn_part *a = ((const cairn_part_use *)first)->part;
    const cairn_part *b = ((const cairn_part_use *)second)->part;
    if (a->data != b->data)
        return (uintptr_t)a->data < (uintptr_t)b->data ? -1 : 1;
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

cairn_status cairn_working_set_settle(cairn_working_set *set) {
    if (set->has_failed)
        return CAIRN_NO_HEAP("a list of pages");
    if (set->count > 1)
        qsort(set->items, (size_t)set->count, sizeof *set->items, by_address);
    int64_t kept = 0;
    set->pages = 0;
    for (int64_t i = 0; i < set->count; i++) {
        cairn_part_use *last = kept > 0 ? &set->items[kept - 1] : NULL;
        if (last && last->part == set->items[i].part) {
            last->access |= set->items[i].access;
            last->chunks |= set->items[i].chunks;
            continue;
        }
        set->pages += !last || last->part->page != set->items[i].part->page;
        set->items[kept++] = set->items[i];
    }
    set->count = kept;
    return CAIRN_OK;
}

void cairn_working_set_narrow(cairn_working_set *set, const cairn_tensor *view) {
    const cairn_extent extent = cairn_view_extent(view);
    for (cairn_part_use *use = set->items; use < set->items + set->count; use++) {
        if (use->part->owner != view->buffer->paged)
            continue;
        const int64_t shift = view->buffer->data - use->part->page->address;
        use->chunks = cairn_chunks_spanning(cairn_max(extent.begin + shift, 0),
                                            cairn_min(extent.end + shift, CAIRN_HUGE_PAGE));
    }
}

void cairn_working_set_clear(cairn_working_set *set) {
    free(set->items);
    *set = (cairn_working_set){0};
}
