/* VRAM_HOT and VRAM_WARM: a GPU's memory. The driver says at each allocation what is free, so the
 * two tiers share it with each other and with other programs. */
#include "base/arith.h"
#include "base/os.h"
#include "memory/stores/cuda.h"
#include "memory/stores/store.h"

/* A GPU that is too full for a context may be slow to say so, and eviction would ask for each
 * page. */
enum { FULL_GPU_PAUSE_NS = 2000000000 };

typedef struct vram_store {
    cairn_store store;
    int gpu, device;
    void *context;
} vram_store;

typedef struct vram_extent {
    cairn_store_extent extent;
    cairn_gpu_address address;
} vram_extent;

static _Atomic int64_t full_until;

static cairn_status enter(void *context) {
    return cairn_cuda_status("cannot use the GPU's context", cairn_cuda.push_context(context));
}

/* The thread gets back whatever context it had. */
static void leave(void) {
    void *popped = NULL;
    cairn_cuda.pop_context(&popped);
}

static cairn_status measure(size_t *free_bytes) {
    size_t all_bytes = 0;
    return cairn_cuda_status("cannot measure the GPU's memory",
                             cairn_cuda.measure(free_bytes, &all_bytes));
}

/* It looks first, since some drivers would give host memory in place of what the GPU lacks. */
static cairn_status allocate(int gpu, size_t size, cairn_gpu_address *out) {
    size_t free_bytes = 0;
    CAIRN_TRY(measure(&free_bytes));
    int error = size > free_bytes ? CAIRN_CUDA_OUT_OF_MEMORY : cairn_cuda.allocate(out, size);
    if (error == CAIRN_CUDA_OUT_OF_MEMORY)
        return CAIRN_FAIL(CAIRN_REFUSED, "GPU %d has no room for %.1f MiB: it has %.1f MiB free",
                          gpu, (double)size / 0x1p20, (double)free_bytes / 0x1p20);
    return cairn_cuda_status("cannot allocate GPU memory", error);
}

static cairn_status reserve(cairn_store *store, size_t size, int64_t parts,
                            cairn_store_extent **out) {
    (void)parts;
    const vram_store *self = (vram_store *)store;
    vram_extent *own = calloc(1, sizeof *own);
    cairn_status status = own ? enter(self->context) : CAIRN_NO_HEAP("a place in GPU memory");
    if (status == CAIRN_OK) {
        status = allocate(self->gpu, size, &own->address);
        leave();
    }
    if (status == CAIRN_OK)
        *out = &own->extent;
    else
        free(own);
    return status;
}

/* A copy from pageable memory may return before it has reached the GPU. */
static cairn_status write_slice(cairn_store_extent *extent, cairn_slice slice) {
    CAIRN_TRY(enter(((vram_store *)extent->store)->context));
    int error =
        cairn_cuda.copy_to(((vram_extent *)extent)->address + slice.offset, slice.data, slice.size);
    error = error ? error : cairn_cuda.wait_for_stream(NULL);
    leave();
    return cairn_cuda_status("cannot copy to the GPU", error);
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
    CAIRN_TRY(enter(((vram_store *)extent->store)->context));
    int error = cairn_cuda.copy_from(slice.data, ((vram_extent *)extent)->address + slice.offset,
                                     slice.size);
    leave();
    cairn_status status = cairn_cuda_status("cannot copy from the GPU", error);
    return has_lost_memory(error) ? CAIRN_INVALID_DATA : status;
}

static void release(cairn_store_extent *extent) {
    if (cairn_cuda.push_context(((vram_store *)extent->store)->context) == 0) {
        cairn_cuda.free(((vram_extent *)extent)->address);
        leave();
    }
    free(extent);
}

static void close_store(cairn_store *store) {
    cairn_cuda_release_context(((vram_store *)store)->device);
    free(store);
}

static cairn_status locate(cairn_store_extent *extent, uint64_t *address) {
    *address = ((vram_extent *)extent)->address;
    return CAIRN_OK;
}

static cairn_status take_context(int gpu, int *device, void **context) {
    CAIRN_TRY(cairn_cuda_find_gpu(gpu, device));
    if (cairn_os_now_ns() < full_until)
        return CAIRN_FAIL(CAIRN_REFUSED, "the GPU has no room for a context");
    cairn_status status = cairn_cuda_retain_context(*device, context);
    if (status == CAIRN_REFUSED)
        full_until = cairn_os_now_ns() + FULL_GPU_PAUSE_NS;
    return status;
}

void cairn_vram_try_again(void) {
    full_until = 0;
}

size_t cairn_vram_free_bytes(int gpu) {
    int device = 0;
    void *context = NULL;
    size_t free_bytes = 0;
    if (cairn_cuda_find_gpu(gpu, &device) != CAIRN_OK ||
        cairn_cuda_retain_context(device, &context) != CAIRN_OK)
        return 0;
    if (enter(context) == CAIRN_OK) {
        free_bytes = measure(&free_bytes) == CAIRN_OK ? free_bytes : 0;
        leave();
    }
    cairn_cuda_release_context(device);
    return free_bytes;
}

cairn_status cairn_open_vram_store(int gpu, cairn_store **out) {
    static const cairn_store_kind kind = {.reserve = reserve,
                                          .write = write_slice,
                                          .read = read_slice,
                                          .release = release,
                                          .close = close_store,
                                          .locate = locate,
                                          .is_memory = true};
    int device = 0;
    void *context = NULL;
    CAIRN_TRY(take_context(gpu, &device, &context));
    vram_store *self = malloc(sizeof *self);
    if (!self) {
        cairn_cuda_release_context(device);
        return CAIRN_NO_HEAP("the GPU's store");
    }
    *self =
        (vram_store){{.kind = &kind, .holds = 1}, .gpu = gpu, .device = device, .context = context};
    *out = &self->store;
    return CAIRN_OK;
}
