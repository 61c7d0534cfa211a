#include "graph/pool.h"

#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_graph_memory *pools;
static _Atomic uint64_t last_number;

uint64_t cairn_graph_new_pool(void) {
    return atomic_fetch_add(&last_number, 1) + 1;
}

static cairn_status find_or_add(uint64_t number, int device, cairn_graph_memory **out) {
    for (*out = pools; *out; *out = (*out)->next)
        if ((*out)->number == number && (*out)->device == device)
            return CAIRN_OK;
    cairn_graph_memory *memory = calloc(1, sizeof *memory);
    if (!memory)
        return CAIRN_NO_HEAP("a graph's pool");
    cairn_status status = cairn_pool_create_for_graphs(device, &memory->blocks);
    if (status != CAIRN_OK) {
        free(memory);
        return status;
    }
    cairn_pool_label(memory->blocks, NULL, number);
    pthread_mutex_init(&memory->arena.lock, NULL);
    memory->number = number;
    memory->device = device;
    memory->next = pools;
    *out = pools = memory;
    return CAIRN_OK;
}

cairn_status cairn_graph_memory_join(uint64_t number, int device, cairn_graph_memory **out) {
    CAIRN_REQUIRE(number <= atomic_load(&last_number), "there is no graph pool %llu",
                  (unsigned long long)number);
    pthread_mutex_lock(&lock);
    cairn_status status = find_or_add(number ? number : cairn_graph_new_pool(), device, out);
    if (status == CAIRN_OK)
        (*out)->users++;
    pthread_mutex_unlock(&lock);
    return status;
}

void cairn_graph_memory_leave(cairn_graph_memory *memory) {
    /* First, since another thread may free the pool as soon as this user no longer counts. */
    cairn_pool_trim(memory->blocks);
    pthread_mutex_lock(&lock);
    bool is_last = --memory->users == 0;
    cairn_graph_memory **link = &pools;
    while (*link != memory)
        link = &(*link)->next;
    if (is_last)
        *link = memory->next;
    pthread_mutex_unlock(&lock);
    if (!is_last)
        return;
    if (memory->arena_buffer)
        cairn_buffer_let_go(memory->arena_buffer);
    cairn_pool_abandon(memory->blocks);
    pthread_mutex_destroy(&memory->arena.lock);
    free(memory);
}

static bool has_room(cairn_graph_memory *memory, size_t size) {
    pthread_mutex_lock(&memory->arena.lock);
    bool enough = size <= cairn_buffer_size(memory->arena_buffer);
    pthread_mutex_unlock(&memory->arena.lock);
    return enough;
}

/* Allocating may wait for replays, which need the arena's lock, so it is done without. */
static cairn_status grow_arena(cairn_graph_memory *memory, size_t size) {
    cairn_buffer *spare = NULL;
    CAIRN_TRY(cairn_pool_allocate(memory->blocks, size, &spare));
    /* Kept but freed, it counts as active and not as allocated, as a cached block would. */
    cairn_buffer_keep(spare);
    cairn_buffer_free(spare);
    cairn_status status = cairn_timelines_wait();
    if (status != CAIRN_OK) {
        cairn_buffer_let_go(spare);
        return status;
    }
    pthread_mutex_lock(&memory->arena.lock);
    if (size > cairn_buffer_size(memory->arena_buffer)) {
        cairn_buffer *larger = spare;
        spare = memory->arena_buffer;
        memory->arena_buffer = larger;
        memory->arena.data = larger->data;
    }
    pthread_mutex_unlock(&memory->arena.lock);
    if (spare)
        cairn_buffer_let_go(spare);
    return CAIRN_OK;
}

cairn_status cairn_graph_memory_settle(cairn_graph_memory *memory, size_t size) {
    /* The capture may have been given blocks that queued work was still using. */
    CAIRN_TRY(cairn_timelines_wait());
    cairn_pool_trim(memory->blocks);
    if (has_room(memory, size))
        return CAIRN_OK;
    CAIRN_TRY(grow_arena(memory, size));
    cairn_pool_trim(memory->blocks);
    return CAIRN_OK;
}
