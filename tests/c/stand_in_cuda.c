/* Stands in for the CUDA driver, with GPUs of 24 and 16 MiB that forked children share. Its device
 * addresses fault on the host, and it refuses what the real one would: no context, a range that is
 * not allocated, or too much memory. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define EXPORT __attribute__((visibility("default")))
#define DEVICE_BIT (1ULL << 62)

#define TRY(call)                                                                                  \
    do {                                                                                           \
        int error_ = (call);                                                                       \
        if (error_)                                                                                \
            return error_;                                                                         \
    } while (0)

enum { GPUS = 2, CONTEXT_SIZE = 1 << 20, MOST_BLOCKS = 4096, MOST_DEPTH = 4 };
enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201
};

/* Its address serves as its context. */
typedef struct gpu {
    size_t size;
    int retains;
} gpu;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static gpu gpus[GPUS] = {{24 << 20, 0}, {16 << 20, 0}};
static atomic_size_t *used; /* of each GPU, by all processes */
static struct block {
    char *data;
    size_t size;
    const gpu *owner;
} blocks[MOST_BLOCKS];
static int is_started;
static atomic_int refused_contexts;
static char failing_calls[64];
static int failure;

static _Thread_local gpu *contexts[MOST_DEPTH];
static _Thread_local int depth;

__attribute__((constructor)) static void share_gpus(void) {
    used =
        mmap(NULL, GPUS * sizeof *used, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

/* Not the driver's: the calls whose names begin so give this error from now on. */
EXPORT void stand_in_fail(const char *calls, int error) {
    pthread_mutex_lock(&lock);
    snprintf(failing_calls, sizeof failing_calls, "%s", calls);
    failure = error;
    pthread_mutex_unlock(&lock);
}

/* Nor are these. */
EXPORT int stand_in_refused_contexts(void) {
    return refused_contexts;
}

EXPORT size_t stand_in_used(int device) {
    return used[device];
}

static int check_call(const char *name) {
    pthread_mutex_lock(&lock);
    int error = strncmp(name, failing_calls, strlen(failing_calls)) == 0 ? failure : 0;
    pthread_mutex_unlock(&lock);
    return error;
}

static int check_call_in_context(const char *name) {
    return depth == 1 ? check_call(name) : INVALID_CONTEXT;
}

static int check_device(int device) {
    return !is_started ? NOT_INITIALIZED : device < 0 || device >= GPUS ? INVALID_DEVICE : 0;
}

static int take_memory(const gpu *self, size_t size) {
    if (size > self->size - used[self - gpus])
        return OUT_OF_MEMORY;
    used[self - gpus] += size;
    return 0;
}

static unsigned long long address_of(const struct block *block) {
    return (size_t)block->data | DEVICE_BIT;
}

static char *find(unsigned long long address, size_t size) {
    char *found = NULL;
    pthread_mutex_lock(&lock);
    for (const struct block *block = blocks; !found && block < blocks + MOST_BLOCKS; block++)
        if (block->data && block->owner == contexts[0] && address >= address_of(block) &&
            address + size <= address_of(block) + block->size)
            found = block->data + (address - address_of(block));
    pthread_mutex_unlock(&lock);
    return found;
}

EXPORT int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    TRY(check_call(__func__));
    if (visible && !*visible)
        return NO_DEVICE;
    is_started = 1;
    return flags ? INVALID_VALUE : 0;
}

EXPORT int cuDeviceGet(int *device, int number) {
    *device = number;
    return check_device(number);
}

EXPORT int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, (size_t)size, "a stand-in");
    return check_device(device);
}

EXPORT int cuDevicePrimaryCtxRetain(void **context, int device) {
    TRY(check_call(__func__));
    TRY(check_device(device));
    pthread_mutex_lock(&lock);
    int error = gpus[device].retains > 0 ? 0 : take_memory(&gpus[device], CONTEXT_SIZE);
    gpus[device].retains += !error;
    refused_contexts += error != 0;
    pthread_mutex_unlock(&lock);
    *context = &gpus[device];
    return error;
}

static void free_block(struct block *block) {
    used[block->owner - gpus] -= block->size;
    free(block->data);
    *block = (struct block){0};
}

/* A context's memory ends with it. */
EXPORT int cuDevicePrimaryCtxRelease_v2(int device) {
    TRY(check_device(device));
    pthread_mutex_lock(&lock);
    int error = gpus[device].retains > 0 ? 0 : INVALID_CONTEXT;
    if (!error && --gpus[device].retains == 0) {
        used[device] -= CONTEXT_SIZE;
        for (struct block *block = blocks; block < blocks + MOST_BLOCKS; block++)
            if (block->owner == &gpus[device])
                free_block(block);
    }
    pthread_mutex_unlock(&lock);
    return error;
}

EXPORT int cuCtxPushCurrent_v2(void *context) {
    gpu *self = context;
    TRY(check_call(__func__));
    pthread_mutex_lock(&lock);
    int is_alive = self >= gpus && self < gpus + GPUS && self->retains > 0;
    pthread_mutex_unlock(&lock);
    if (!is_alive || depth == MOST_DEPTH)
        return INVALID_CONTEXT;
    contexts[depth++] = self;
    return 0;
}

EXPORT int cuCtxPopCurrent_v2(void **context) {
    if (depth == 0)
        return INVALID_CONTEXT;
    *context = contexts[--depth];
    return 0;
}

EXPORT int cuMemGetInfo_v2(size_t *free_bytes, size_t *all_bytes) {
    TRY(check_call_in_context(__func__));
    *all_bytes = contexts[0]->size;
    *free_bytes = *all_bytes - used[contexts[0] - gpus];
    return 0;
}

EXPORT int cuMemAlloc_v2(unsigned long long *address, size_t size) {
    TRY(check_call_in_context(__func__));
    pthread_mutex_lock(&lock);
    struct block *block = blocks;
    while (block < blocks + MOST_BLOCKS && block->data)
        block++;
    int error = block == blocks + MOST_BLOCKS ? OUT_OF_MEMORY : take_memory(contexts[0], size);
    if (!error) {
        *block = (struct block){malloc(size), size, contexts[0]};
        *address = address_of(block);
    }
    pthread_mutex_unlock(&lock);
    return error;
}

EXPORT int cuMemFree_v2(unsigned long long address) {
    TRY(check_call_in_context(__func__));
    int error = INVALID_VALUE;
    pthread_mutex_lock(&lock);
    for (struct block *block = blocks; error && block < blocks + MOST_BLOCKS; block++) {
        if (block->data && address_of(block) == address) {
            free_block(block);
            error = 0;
        }
    }
    pthread_mutex_unlock(&lock);
    return error;
}

static int copy(void *to, const void *from, size_t size) {
    if (!to || !from)
        return INVALID_VALUE;
    memcpy(to, from, size);
    return 0;
}

EXPORT int cuMemcpyHtoD_v2(unsigned long long to, const void *from, size_t size) {
    TRY(check_call_in_context(__func__));
    return copy(find(to, size), from, size);
}

EXPORT int cuMemcpyDtoH_v2(void *to, unsigned long long from, size_t size) {
    TRY(check_call_in_context(__func__));
    return copy(to, find(from, size), size);
}

EXPORT int cuStreamSynchronize(void *stream) {
    return stream ? INVALID_VALUE : check_call_in_context(__func__);
}

static const struct error {
    int number;
    const char *name, *text;
} errors[] = {{OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
              {46, "CUDA_ERROR_DEVICE_UNAVAILABLE", "the GPU is busy"},
              {NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "no GPU is visible"},
              {700, "CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal address"},
              {803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "the kernel's driver is another"},
              {999, "CUDA_ERROR_UNKNOWN", "unknown error"},
              {0, NULL, NULL}};

static const struct error *find_error(int number) {
    const struct error *error = errors;
    while (error->name && error->number != number)
        error++;
    return error;
}

EXPORT int cuGetErrorName(int error, const char **name) {
    *name = find_error(error)->name;
    return *name ? 0 : INVALID_VALUE;
}

EXPORT int cuGetErrorString(int error, const char **text) {
    *text = find_error(error)->text;
    return *text ? 0 : INVALID_VALUE;
}
