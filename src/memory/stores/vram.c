/* VRAM_HOT and VRAM_WARM: the first GPU's memory, through the CUDA driver, loaded at run time. */
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "base/arith.h"
#include "memory/stores/store.h"

/* Each call gives 0, or the number of an error. */
static struct {
    int (*init)(unsigned flags);
    int (*get_device)(int *device, int ordinal);
    int (*total_memory)(size_t *bytes, int device);
    int (*retain_context)(void **context, int device);
    int (*release_context)(int device);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*allocate)(unsigned long long *address, size_t size);
    int (*free)(unsigned long long address);
    int (*copy_to)(unsigned long long to, const void *from, size_t size);
    int (*copy_from)(void *to, unsigned long long from, size_t size);
    int (*wait_for_stream)(void *stream);
    int (*error_text)(int error, const char **text);
} cuda;

static int gpu;
static size_t gpu_size;

typedef struct vram_store {
    cairn_store store;
    void *context; /* the primary one, which the CUDA runtime uses too */
} vram_store;

typedef struct vram_extent {
    cairn_store_extent extent;
    unsigned long long address;
} vram_extent;

static void load_driver(void) {
    const struct {
        const char *name;
        void *place;
    } calls[] = {{"cuInit", &cuda.init},
                 {"cuDeviceGet", &cuda.get_device},
                 {"cuDeviceTotalMem_v2", &cuda.total_memory},
                 {"cuDevicePrimaryCtxRetain", &cuda.retain_context},
                 {"cuDevicePrimaryCtxRelease_v2", &cuda.release_context},
                 {"cuCtxPushCurrent_v2", &cuda.push_context},
                 {"cuCtxPopCurrent_v2", &cuda.pop_context},
                 {"cuMemAlloc_v2", &cuda.allocate},
                 {"cuMemFree_v2", &cuda.free},
                 {"cuMemcpyHtoD_v2", &cuda.copy_to},
                 {"cuMemcpyDtoH_v2", &cuda.copy_from},
                 {"cuStreamSynchronize", &cuda.wait_for_stream},
                 {"cuGetErrorString", &cuda.error_text}};
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    for (int i = 0; i < CAIRN_LENGTH(calls); i++) {
        void *found = library ? dlsym(library, calls[i].name) : NULL;
        if (!found)
            return;
        memcpy(calls[i].place, &found, sizeof found);
    }
    if (cuda.init(0) != 0 || cuda.get_device(&gpu, 0) != 0 ||
        cuda.total_memory(&gpu_size, gpu) != 0)
        gpu_size = 0;
}

size_t cairn_vram_size(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_driver);
    return gpu_size;
}

static cairn_status status_of(int error) {
    const char *text = NULL;
    if (error == 0)
        return CAIRN_OK;
    cuda.error_text(error, &text);
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "CUDA error %d: %s", error, text ? text : "unknown");
}

static cairn_status enter(const cairn_store *store) {
    return status_of(cuda.push_context(((const vram_store *)store)->context));
}

/* The thread gets back whatever context it had. */
static cairn_status leave(int error) {
    void *popped = NULL;
    cuda.pop_context(&popped);
    return status_of(error);
}

static cairn_status reserve(cairn_store *store, size_t size, int64_t parts,
                            cairn_store_extent **out) {
    (void)parts;
    vram_extent *own = calloc(1, sizeof *own);
    cairn_status status = own ? enter(store) : CAIRN_NO_HEAP("a place in GPU memory");
    if (status == CAIRN_OK)
        status = leave(cuda.allocate(&own->address, size));
    if (status == CAIRN_OK)
        *out = &own->extent;
    else
        free(own);
    return status;
}

/* A copy from pageable memory may return before it has reached the GPU. */
static cairn_status write_slice(cairn_store_extent *extent, cairn_slice slice) {
    CAIRN_TRY(enter(extent->store));
    int error =
        cuda.copy_to(((vram_extent *)extent)->address + slice.offset, slice.data, slice.size);
    return leave(error ? error : cuda.wait_for_stream(NULL));
}

/* An uncorrectable ECC error, or a fault that has ended the context, such as a kernel's illegal
 * address. The numbers are cuda.h's. */
static bool has_lost_memory(int error) {
    static const int fatal[] = {214, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721};
    for (int i = 0; i < CAIRN_LENGTH(fatal); i++)
        if (error == fatal[i])
            return true;
    return false;
}

static cairn_status read_slice(cairn_store_extent *extent, cairn_slice slice) {
    CAIRN_TRY(enter(extent->store));
    int error =
        cuda.copy_from(slice.data, ((vram_extent *)extent)->address + slice.offset, slice.size);
    cairn_status status = leave(error);
    return has_lost_memory(error) ? CAIRN_INVALID_DATA : status;
}

static void release(cairn_store_extent *extent) {
    if (enter(extent->store) == CAIRN_OK)
        leave(cuda.free(((vram_extent *)extent)->address));
    free(extent);
}

static void close_store(cairn_store *store) {
    cuda.release_context(gpu);
    free(store);
}

static cairn_status locate(cairn_store_extent *extent, uint64_t *address) {
    *address = ((vram_extent *)extent)->address;
    return CAIRN_OK;
}

cairn_status cairn_open_vram_store(cairn_store **out) {
    static const cairn_store_kind kind = {.reserve = reserve,
                                          .write = write_slice,
                                          .read = read_slice,
                                          .release = release,
                                          .close = close_store,
                                          .locate = locate,
                                          .is_memory = true};
    if (cairn_vram_size() == 0)
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "there is no GPU, or no CUDA driver");
    void *context = NULL;
    CAIRN_TRY(status_of(cuda.retain_context(&context, gpu)));
    vram_store *own = malloc(sizeof *own);
    if (!own) {
        cuda.release_context(gpu);
        return CAIRN_NO_HEAP("the GPU's store");
    }
    *own = (vram_store){{.kind = &kind, .holds = 1}, context};
    *out = &own->store;
    return CAIRN_OK;
}
