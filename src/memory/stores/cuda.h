/* NVIDIA's CUDA driver, loaded at run time. All of this is safe from any thread. */
#ifndef CAIRN_MEMORY_STORES_CUDA_H
#define CAIRN_MEMORY_STORES_CUDA_H

#include <stddef.h>

#include "base/status.h"

typedef unsigned long long cairn_gpu_address;

/* Each call gives 0, or the number of an error. They are set once a GPU has been found. */
typedef struct cairn_cuda_calls {
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*measure)(size_t *free_bytes, size_t *all_bytes);
    int (*allocate)(cairn_gpu_address *address, size_t size);
    int (*free)(cairn_gpu_address address);
    int (*copy_to)(cairn_gpu_address to, const void *from, size_t size);
    int (*copy_from)(void *to, cairn_gpu_address from, size_t size);
    int (*wait_for_stream)(void *stream);
} cairn_cuda_calls;

extern cairn_cuda_calls cairn_cuda;

enum { CAIRN_CUDA_OUT_OF_MEMORY = 2 };

/* CAIRN_OK for 0. Any other is a CAIRN_SYSTEM_ERROR, with the driver's own name and text for it. */
cairn_status cairn_cuda_status(const char *action, int error);

/* The first call loads the driver, which is slow. CAIRN_REFUSED if the machine has no driver or no
 * GPU, and CAIRN_BAD_SETTING if it has only others. */
cairn_status cairn_cuda_find_gpu(int number, int *device);

/* The primary context, which the CUDA runtime uses too. It is slow to make, and takes some hundreds
 * of MiB of the GPU until it is released. CAIRN_REFUSED if there is no room for it. */
cairn_status cairn_cuda_retain_context(int device, void **context);
void cairn_cuda_release_context(int device);

#endif
