#include "ir/validity.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "ir/footprint.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool is_poisoned(const cairn_tensor *view) {
    return view->buffer && atomic_load_explicit(&view->buffer->poison, memory_order_acquire);
}

cairn_coverage cairn_find_invalid(const cairn_tensor *view, char cause[CAIRN_MESSAGE_SIZE]) {
    if (!is_poisoned(view))
        return CAIRN_COVERS_NONE;
    pthread_mutex_lock(&lock);
    const cairn_poison *poison = atomic_load(&view->buffer->poison);
    cairn_coverage found = poison ? cairn_byteset_covers(&poison->bytes, view) : CAIRN_COVERS_NONE;
    if (found != CAIRN_COVERS_NONE)
        snprintf(cause, CAIRN_MESSAGE_SIZE, "%s", poison->cause);
    pthread_mutex_unlock(&lock);
    return found;
}

cairn_status cairn_fail_invalid_read(const char *cause) {
    return CAIRN_FAIL(CAIRN_INVALID_DATA,
                      "this tensor is invalid until it is overwritten, because it comes from an "
                      "op that failed (%s)",
                      cause);
}

static void clear_poison(const cairn_tensor *view) {
    cairn_buffer *buffer = view->buffer;
    pthread_mutex_lock(&lock);
    cairn_poison *poison = atomic_load(&buffer->poison);
    if (poison && poison != &cairn_unrecorded_poison)
        cairn_byteset_remove(&poison->bytes, view);
    if (poison && (poison->bytes.count == 0 || cairn_view_fills_buffer(view))) {
        atomic_store(&buffer->poison, NULL);
        cairn_poison_free(poison);
    }
    pthread_mutex_unlock(&lock);
}

void cairn_mark_written(const cairn_operand *operands, int count) {
    for (int i = 0; i < count; i++) {
        const cairn_tensor *view = &operands[i].tensor;
        if (!(operands[i].access & CAIRN_WRITE) || cairn_view_count(view) == 0)
            continue;
        atomic_fetch_add_explicit(&view->buffer->version, 1, memory_order_relaxed);
        if (operands[i].access == CAIRN_WRITE && is_poisoned(view))
            clear_poison(view);
    }
}

void cairn_mark_invalid(const cairn_tensor *view, const char *cause) {
    if (cairn_view_count(view) == 0)
        return;
    atomic_fetch_add_explicit(&view->buffer->version, 1, memory_order_relaxed);
    pthread_mutex_lock(&lock);
    cairn_poison *poison = atomic_load(&view->buffer->poison);
    if (!poison && (poison = malloc(sizeof *poison)) != NULL)
        poison->bytes = (cairn_byteset){.size = (int64_t)view->buffer->size};
    if (poison && poison != &cairn_unrecorded_poison) {
        cairn_byteset_add(&poison->bytes, view);
        snprintf(poison->cause, sizeof poison->cause, "%s", cause);
    }
    atomic_store(&view->buffer->poison, poison ? poison : &cairn_unrecorded_poison);
    pthread_mutex_unlock(&lock);
}
