#include "memory/bounce.h"

#include <pthread.h>
#include <sys/mman.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *spare; /* each starts with the address of the next */

cairn_status cairn_bounce_take(char **out) {
    pthread_mutex_lock(&lock);
    *out = spare;
    if (spare)
        spare = *(char **)spare;
    pthread_mutex_unlock(&lock);
    if (*out)
        return CAIRN_OK;
    *out = cairn_pages_map(2 * CAIRN_HUGE_PAGE, CAIRN_MAP_DEVICE);
    if (!*out)
        return CAIRN_NO_HEAP("a bounce buffer");
    madvise(*out + CAIRN_HUGE_PAGE, CAIRN_HUGE_PAGE, MADV_NOHUGEPAGE); /* little of it is used */
    return CAIRN_OK;
}

void cairn_bounce_give_back(char *bounce) {
    if (!bounce)
        return;
    pthread_mutex_lock(&lock);
    *(char **)bounce = spare;
    spare = bounce;
    pthread_mutex_unlock(&lock);
}
