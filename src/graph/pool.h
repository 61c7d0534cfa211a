/* The memory that graphs capture into, and the arena that they replay in. */
#ifndef CAIRN_GRAPH_POOL_H
#define CAIRN_GRAPH_POOL_H

#include <pthread.h>

#include "cairn/graph.h"
#include "memory/allocator.h"

/* Memory for temporaries and workspace. Whoever holds the lock may use it, or replace it. */
typedef struct cairn_arena {
    pthread_mutex_t lock;
    char *data;
    _Atomic(cairn_timeline *) holder; /* whose replay has the lock, while the pager is on */
} cairn_arena;

/* It lasts while some graph uses it. */
typedef struct cairn_graph_memory {
    uint64_t number;
    int device, users;
    cairn_pool *blocks;
    cairn_arena arena;
    cairn_buffer *arena_buffer;
    struct cairn_graph_memory *next;
} cairn_graph_memory;

/* Finds or makes the pool with this number on this device; 0 makes a new one. */
cairn_status cairn_graph_memory_join(uint64_t number, int device, cairn_graph_memory **out);
void cairn_graph_memory_leave(cairn_graph_memory *memory);

/* Grows the arena to at least `size`, and gives back what a capture's temporaries took. */
cairn_status cairn_graph_memory_settle(cairn_graph_memory *memory, size_t size);

#endif
