#include "memory/bounce.h"

#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *spare; /* each starts with the address of the next */

cairn_status cairn_bounce_take(char **out) {
    pthread_mutex_lock(&lock);
    *out = spare;
    if (spare)
        spare = *(char **)spare;
    pthread_mutex_unlock(&lock);
    if (!*out)
        *out = cairn_pages_map(CAIRN_BOUNCE_SIZE, CAIRN_MAP_DEVICE);
    return *out ? CAIRN_OK : CAIRN_NO_HEAP("a bounce buffer");
}

void cairn_bounce_give_back(char *bounce) {
    if (!bounce)
        return;
    pthread_mutex_lock(&lock);
    *(char **)bounce = spare;
    spare = bounce;
    pthread_mutex_unlock(&lock);
}
