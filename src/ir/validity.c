#include "ir/validity.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "ir/view.h"

/* Past this many, regions merge: that can only call more bytes invalid, never fewer. */
enum { MAX_REGIONS = 16 };

typedef struct region {
    cairn_extent extent;
    /* The failed view, if it had gaps and is still whole; rank -1 otherwise. Writing this same view
     * mends the region, although it does not cover the extent. */
    cairn_tensor view;
} region;

struct cairn_damage {
    int count;
    region regions[MAX_REGIONS];
    char cause[CAIRN_MESSAGE_SIZE];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Stands for a wholly invalid buffer when there is no memory for a record. */
static cairn_damage unrecorded = {
    1, {{{0, INT64_MAX}, {.rank = -1}}}, "an op failed while the host was out of memory"};

static bool is_damaged(const cairn_tensor *view) {
    return view->buffer && atomic_load_explicit(&view->buffer->damage, memory_order_acquire);
}

static bool extents_meet(cairn_extent a, cairn_extent b) {
    return cairn_max(a.begin, b.begin) < cairn_min(a.end, b.end);
}

static bool find_cause(const cairn_tensor *view, char cause[CAIRN_MESSAGE_SIZE]) {
    cairn_extent extent = cairn_view_extent(view);
    bool found = false;
    pthread_mutex_lock(&lock);
    const cairn_damage *damage = atomic_load(&view->buffer->damage);
    for (int i = 0; damage && i < damage->count; i++)
        found |= extents_meet(extent, damage->regions[i].extent);
    if (found)
        snprintf(cause, CAIRN_MESSAGE_SIZE, "%s", damage->cause);
    pthread_mutex_unlock(&lock);
    return found;
}

bool cairn_inputs_are_valid(const cairn_operand *operands, int count,
                            char cause[CAIRN_MESSAGE_SIZE]) {
    for (int i = 0; i < count; i++) {
        const cairn_tensor *view = &operands[i].tensor;
        if ((operands[i].access & CAIRN_READ) && is_damaged(view) && find_cause(view, cause))
            return false;
    }
    return true;
}

cairn_status cairn_fail_invalid_read(const char *cause) {
    return CAIRN_FAIL(CAIRN_INVALID_DATA,
                      "this tensor is invalid until it is overwritten, because it comes from an "
                      "op that failed (%s)",
                      cause);
}

static void add_region(cairn_damage *damage, const region *added) {
    if (added->extent.begin >= added->extent.end)
        return;
    if (damage->count < MAX_REGIONS) {
        damage->regions[damage->count++] = *added;
        return;
    }
    region *last = &damage->regions[MAX_REGIONS - 1];
    last->extent.begin = cairn_min(last->extent.begin, added->extent.begin);
    last->extent.end = cairn_max(last->extent.end, added->extent.end);
    last->view.rank = -1;
}

static void remove_view(cairn_damage *damage, const cairn_tensor *view) {
    const cairn_damage before = *damage;
    cairn_extent written = cairn_view_extent(view);
    bool dense = cairn_view_is_dense(view);
    damage->count = 0;
    for (int i = 0; i < before.count; i++) {
        const region *old = &before.regions[i];
        if (cairn_same_shape(&old->view, view) && cairn_views_coincide(&old->view, view))
            continue;
        if (dense && extents_meet(old->extent, written)) {
            add_region(damage, &(region){{old->extent.begin, written.begin}, {.rank = -1}});
            add_region(damage, &(region){{written.end, old->extent.end}, {.rank = -1}});
        } else {
            add_region(damage, old);
        }
    }
}

static void mend(const cairn_tensor *view) {
    cairn_buffer *buffer = view->buffer;
    pthread_mutex_lock(&lock);
    cairn_damage *damage = atomic_load(&buffer->damage);
    if (damage && damage != &unrecorded)
        remove_view(damage, view);
    bool whole = cairn_view_is_dense(view) &&
                 (size_t)(cairn_view_count(view) * cairn_dtype_bytes(view->dtype)) == buffer->size;
    if (damage && (whole || damage->count == 0)) {
        atomic_store(&buffer->damage, NULL);
        cairn_damage_free(damage);
    }
    pthread_mutex_unlock(&lock);
}

void cairn_mark_written(const cairn_operand *operands, int count) {
    for (int i = 0; i < count; i++) {
        const cairn_tensor *view = &operands[i].tensor;
        if (!(operands[i].access & CAIRN_WRITE) || !view->buffer)
            continue;
        atomic_fetch_add_explicit(&view->buffer->version, 1, memory_order_relaxed);
        if (operands[i].access == CAIRN_WRITE && is_damaged(view))
            mend(view);
    }
}

void cairn_mark_invalid(const cairn_tensor *view, const char *cause) {
    if (cairn_view_count(view) == 0)
        return;
    atomic_fetch_add_explicit(&view->buffer->version, 1, memory_order_relaxed);
    pthread_mutex_lock(&lock);
    cairn_damage *damage = atomic_load(&view->buffer->damage);
    if (!damage)
        damage = calloc(1, sizeof *damage);
    if (damage && damage != &unrecorded) {
        remove_view(damage, view);
        add_region(damage, &(region){cairn_view_extent(view), *view});
        snprintf(damage->cause, sizeof damage->cause, "%s", cause);
    }
    atomic_store(&view->buffer->damage, damage ? damage : &unrecorded);
    pthread_mutex_unlock(&lock);
}

void cairn_damage_free(cairn_damage *damage) {
    if (damage != &unrecorded)
        free(damage);
}
