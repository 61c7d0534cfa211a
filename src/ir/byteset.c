#include "ir/byteset.h"

#include <stdlib.h>

#include "ir/footprint.h"

enum { WORD_BITS = 64 };

typedef enum action { LOOK, ADD, REMOVE } action;

/* What a walk over a view found before it changed anything. */
typedef struct tally {
    int64_t members, others;
} tally;

static void walk_run(const cairn_byteset *set, int64_t begin, int64_t end, action wanted,
                     tally *found) {
    for (int64_t length = 0; begin < end; begin += length) {
        length = cairn_min(end - begin, WORD_BITS - begin % WORD_BITS);
        uint64_t *word = &set->bits[begin / WORD_BITS];
        uint64_t mask = UINT64_MAX >> (WORD_BITS - length) << (begin % WORD_BITS);
        uint64_t members = (set->is_inverted ? ~*word : *word) & mask;
        int count = __builtin_popcountll(members);
        found->members += count;
        found->others += length - count;
        if (wanted != LOOK)
            *word ^= wanted == ADD ? mask ^ members : members;
    }
}

static void walk_axes(const cairn_byteset *set, const cairn_footprint *print, int axes,
                      int64_t begin, action wanted, tally *found) {
    if (axes == 0) {
        walk_run(set, begin, begin + print->run, wanted, found);
        return;
    }
    for (int64_t i = 0; i < print->repeats[axes - 1]; i++)
        walk_axes(set, print, axes - 1, begin + i * print->steps[axes - 1], wanted, found);
}

static tally walk(const cairn_byteset *set, const cairn_tensor *view, action wanted) {
    tally found = {0, 0};
    cairn_footprint print = cairn_footprint_of(view);
    walk_axes(set, &print, print.rank, print.extent.begin, wanted, &found);
    return found;
}

cairn_coverage cairn_byteset_covers(const cairn_byteset *set, const cairn_tensor *view) {
    if (set->count == 0 || cairn_view_count(view) == 0)
        return CAIRN_COVERS_NONE;
    if (set->count == set->size)
        return CAIRN_COVERS_ALL;
    tally found = walk(set, view, LOOK);
    if (found.members == 0)
        return CAIRN_COVERS_NONE;
    return found.others == 0 ? CAIRN_COVERS_ALL : CAIRN_COVERS_SOME;
}

static void clear(cairn_byteset *set) {
    free(set->bits);
    *set = (cairn_byteset){.size = set->size};
}

static void fill(cairn_byteset *set) {
    clear(set);
    set->count = set->size;
    set->is_inverted = true;
}

static bool make_bitmap(cairn_byteset *set) {
    if (!set->bits)
        set->bits = calloc((size_t)set->size / WORD_BITS + 1, sizeof *set->bits);
    return set->bits != NULL;
}

void cairn_byteset_add(cairn_byteset *set, const cairn_tensor *view) {
    if (set->count == set->size || cairn_view_count(view) == 0)
        return;
    if (cairn_view_fills_buffer(view) || !make_bitmap(set))
        fill(set);
    else
        set->count += walk(set, view, ADD).others;
}

void cairn_byteset_remove(cairn_byteset *set, const cairn_tensor *view) {
    if (set->count == 0 || cairn_view_count(view) == 0)
        return;
    if (cairn_view_fills_buffer(view))
        clear(set);
    else if (make_bitmap(set))
        set->count -= walk(set, view, REMOVE).members;
}
