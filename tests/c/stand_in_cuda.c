/* Stands in for the CUDA driver, with a GPU of 24 MiB. Its device addresses fault on the host, and
 * it refuses what the real one would: no context, a range that is not allocated, or too much
 * memory. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define DEVICE_BIT (1ULL << 62)

enum { SIZE = 24 << 20, MOST_BLOCKS = 4096 };
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block {
    char *data;
    size_t size;
} blocks[MOST_BLOCKS];
static size_t used;
static int is_started;
static _Atomic int read_error;
static _Thread_local int depth;

static unsigned long long address_of(const struct block *block) {
    return (size_t)block->data | DEVICE_BIT;
}

static char *find(unsigned long long address, size_t size) {
    char *found = NULL;
    pthread_mutex_lock(&lock);
    for (const struct block *block = blocks; !found && block < blocks + MOST_BLOCKS; block++)
        if (block->data && address >= address_of(block) &&
            address + size <= address_of(block) + block->size)
            found = block->data + (address - address_of(block));
    pthread_mutex_unlock(&lock);
    return found;
}

EXPORT int cuInit(unsigned flags) {
    is_started = 1;
    return flags ? INVALID_VALUE : 0;
}

EXPORT int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return is_started ? 0 : NOT_INITIALIZED;
}

EXPORT int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    *bytes = SIZE;
    return device ? INVALID_VALUE : 0;
}

EXPORT int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = blocks;
    return device ? INVALID_VALUE : 0;
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int device) {
    return device ? INVALID_VALUE : 0;
}

EXPORT int cuCtxPushCurrent_v2(void *context) {
    depth += context == blocks;
    return context == blocks ? 0 : INVALID_CONTEXT;
}

EXPORT int cuCtxPopCurrent_v2(void **context) {
    *context = blocks;
    return depth-- > 0 ? 0 : INVALID_CONTEXT;
}

EXPORT int cuMemAlloc_v2(unsigned long long *address, size_t size) {
    if (depth != 1)
        return INVALID_CONTEXT;
    pthread_mutex_lock(&lock);
    struct block *block = blocks;
    while (block < blocks + MOST_BLOCKS && block->data)
        block++;
    int error = block == blocks + MOST_BLOCKS || size > SIZE - used ? OUT_OF_MEMORY : 0;
    if (!error) {
        *block = (struct block){malloc(size), size};
        *address = address_of(block);
        used += size;
    }
    pthread_mutex_unlock(&lock);
    return error;
}

EXPORT int cuMemFree_v2(unsigned long long address) {
    int error = depth == 1 ? INVALID_VALUE : INVALID_CONTEXT;
    pthread_mutex_lock(&lock);
    for (struct block *block = blocks; depth == 1 && block < blocks + MOST_BLOCKS; block++) {
        if (block->data && address_of(block) == address) {
            used -= block->size;
            free(block->data);
            block->data = NULL;
            error = 0;
        }
    }
    pthread_mutex_unlock(&lock);
    return error;
}

EXPORT int cuMemcpyHtoD_v2(unsigned long long to, const void *from, size_t size) {
    char *place = find(to, size);
    if (depth != 1 || !place)
        return depth != 1 ? INVALID_CONTEXT : INVALID_VALUE;
    memcpy(place, from, size);
    return 0;
}

EXPORT int cuMemcpyDtoH_v2(void *to, unsigned long long from, size_t size) {
    const char *place = find(from, size);
    if (depth != 1 || !place)
        return depth != 1 ? INVALID_CONTEXT : INVALID_VALUE;
    memcpy(to, place, size);
    return read_error;
}

/* Not the driver's: copies to the host give this error from now on. */
EXPORT void stand_in_fail_reads(int error) {
    read_error = error;
}

EXPORT int cuStreamSynchronize(void *stream) {
    return depth == 1 && !stream ? 0 : INVALID_CONTEXT;
}

EXPORT int cuGetErrorString(int error, const char **text) {
    *text = error == OUT_OF_MEMORY ? "out of memory" : "invalid argument";
    return 0;
}
