#include "ir/validity.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "ir/footprint.h"

/* Past this many, regions merge: that can only call more bytes invalid, never fewer. */
enum { MAX_REGIONS = 16 };

struct cairn_damage {
    int count;
    cairn_footprint regions[MAX_REGIONS];
    char cause[CAIRN_MESSAGE_SIZE];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Stands for a wholly invalid buffer when there is no memory for a record. */
static cairn_damage unrecorded = {1,
                                  {{.extent = {0, INT64_MAX / 2}, .run = INT64_MAX / 2}},
                                  "an op failed while the host was out of memory"};

static bool is_damaged(const cairn_tensor *view) {
    return view->buffer && atomic_load_explicit(&view->buffer->damage, memory_order_acquire);
}

static bool find_cause(const cairn_tensor *view, char cause[CAIRN_MESSAGE_SIZE]) {
    cairn_footprint read = cairn_footprint_of(view);
    bool found = false;
    pthread_mutex_lock(&lock);
    const cairn_damage *damage = atomic_load(&view->buffer->damage);
    for (int i = 0; damage && i < damage->count; i++)
        found |= cairn_footprints_may_meet(&read, &damage->regions[i]);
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

static void add_region(cairn_damage *damage, cairn_footprint added) {
    if (added.extent.begin >= added.extent.end)
        return;
    if (damage->count == MAX_REGIONS) {
        cairn_extent last = damage->regions[--damage->count].extent;
        added = cairn_solid_footprint(cairn_min(last.begin, added.extent.begin),
                                      cairn_max(last.end, added.extent.end));
    }
    damage->regions[damage->count++] = added;
}

/* A region ends when the same bytes are written, and shrinks when a solid write meets it. */
static void remove_view(cairn_damage *damage, const cairn_tensor *view) {
    const cairn_damage before = *damage;
    cairn_footprint written = cairn_footprint_of(view);
    damage->count = 0;
    for (int i = 0; i < before.count; i++) {
        const cairn_footprint *old = &before.regions[i];
        if (cairn_footprints_equal(old, &written))
            continue;
        if (written.rank == 0 && cairn_footprints_may_meet(old, &written)) {
            add_region(damage, cairn_solid_footprint(old->extent.begin, written.extent.begin));
            add_region(damage, cairn_solid_footprint(written.extent.end, old->extent.end));
        } else {
            add_region(damage, *old);
        }
    }
}

static void mend(const cairn_tensor *view) {
    cairn_buffer *buffer = view->buffer;
    pthread_mutex_lock(&lock);
    cairn_damage *damage = atomic_load(&buffer->damage);
    if (damage && damage != &unrecorded)
        remove_view(damage, view);
    if (damage && (cairn_view_fills_buffer(view) || damage->count == 0)) {
        atomic_store(&buffer->damage, NULL);
        cairn_damage_free(damage);
    }
    pthread_mutex_unlock(&lock);
}

void cairn_mark_written(const cairn_operand *operands, int count) {
    for (int i = 0; i < count; i++) {
        const cairn_tensor *view = &operands[i].tensor;
        if (!(operands[i].access & CAIRN_WRITE) || cairn_view_count(view) == 0)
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
        add_region(damage, cairn_footprint_of(view));
        snprintf(damage->cause, sizeof damage->cause, "%s", cause);
    }
    atomic_store(&view->buffer->damage, damage ? damage : &unrecorded);
    pthread_mutex_unlock(&lock);
}

bool cairn_invalidate_outputs(const cairn_operand *operands, int count, const char *cause) {
    bool on_host = false;
    for (int i = 0; i < count; i++) {
        const cairn_tensor *view = &operands[i].tensor;
        if (!(operands[i].access & CAIRN_WRITE) || !view->buffer)
            continue;
        if (view->buffer->home == CAIRN_HOME_DEVICE)
            cairn_mark_invalid(view, cause);
        else
            on_host = true;
    }
    return on_host;
}

void cairn_damage_free(cairn_damage *damage) {
    if (damage != &unrecorded)
        free(damage);
}
