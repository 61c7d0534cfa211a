#include "runtime/user_pools.h"

#include <stdlib.h>

#include "base/process.h"
#include "cairn/private_memory.h"

/* An allocator's pool serves work in one order, so a user's pool has one for each stream. */
typedef struct share {
    const cairn_stream *stream;
    cairn_pool *blocks;
    struct share *next;
} share;

struct cairn_user_pool {
    uint64_t number;
    pthread_mutex_t lock;
    share *shares;
};

static _Thread_local cairn_user_pool *selected[CAIRN_MAX_DEVICES];

cairn_status cairn_user_pool_create(uint64_t number, cairn_user_pool **out) {
    CAIRN_REQUIRE_POINTER(out);
    cairn_user_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return CAIRN_NO_HEAP("a memory pool");
    pool->number = number;
    pthread_mutex_init(&pool->lock, NULL);
    *out = pool;
    return CAIRN_OK;
}

void cairn_user_pool_destroy(cairn_user_pool *pool) {
    if (!pool || cairn_is_forked_child())
        return;
    for (share *next = NULL; pool->shares; pool->shares = next) {
        next = pool->shares->next;
        cairn_pool_abandon(pool->shares->blocks);
        free(pool->shares);
    }
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

cairn_status cairn_user_pool_select(int device, cairn_user_pool *pool) {
    CAIRN_TRY(cairn_check_device(device));
    selected[device] = pool;
    return CAIRN_OK;
}

static cairn_status find_or_add_share(cairn_user_pool *pool, const cairn_stream *stream,
                                      cairn_pool **out) {
    for (const share *own = pool->shares; own; own = own->next) {
        if (own->stream == stream) {
            *out = own->blocks;
            return CAIRN_OK;
        }
    }
    share *added = malloc(sizeof *added);
    cairn_status status = added ? cairn_pool_create(stream->device, CAIRN_POOL_TENSORS, out)
                                : CAIRN_NO_HEAP("a memory pool");
    if (status != CAIRN_OK) {
        free(added);
        return status;
    }
    cairn_pool_label(*out, stream, pool->number);
    *added = (share){stream, *out, pool->shares};
    pool->shares = added;
    return CAIRN_OK;
}

cairn_status cairn_selected_pool(const cairn_stream *stream, cairn_pool **out) {
    cairn_user_pool *pool = selected[stream->device];
    *out = stream->pool;
    if (!pool)
        return CAIRN_OK;
    pthread_mutex_lock(&pool->lock);
    cairn_status status = find_or_add_share(pool, stream, out);
    pthread_mutex_unlock(&pool->lock);
    return status;
}
