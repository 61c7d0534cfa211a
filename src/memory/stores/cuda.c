#include "memory/stores/cuda.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "base/arith.h"

#define DRIVER "libcuda.so.1"

/* The numbers are cuda.h's. */
enum { NO_DEVICE = 100, INVALID_DEVICE = 101 };

cairn_cuda_calls cairn_cuda;

static struct {
    int (*init)(unsigned flags);
    int (*error_name)(int error, const char **name);
    int (*error_text)(int error, const char **text);
    int (*get_device)(int *device, int number);
    int (*retain_context)(void **context, int device);
    int (*release_context)(int device);
} driver;

static cairn_status start_status;
static char start_message[CAIRN_MESSAGE_SIZE];

typedef struct call {
    const char *name;
    void *place;
} call;

cairn_status cairn_cuda_status(const char *action, int error) {
    const char *name = NULL;
    const char *text = NULL;
    if (error == 0)
        return CAIRN_OK;
    if (driver.error_name)
        driver.error_name(error, &name);
    if (driver.error_text)
        driver.error_text(error, &text);
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "%s: CUDA error %d: %s (%s)", action, error,
                      text ? text : "unknown", name ? name : "unnamed");
}

/* Gives the name of one that the library lacks, or NULL. */
static const char *find_calls(void *library, const call *calls, int count) {
    const char *missing = NULL;
    for (int i = 0; i < count; i++) {
        void *found = dlsym(library, calls[i].name);
        memcpy(calls[i].place, &found, sizeof found);
        missing = found || missing ? missing : calls[i].name;
    }
    return missing;
}

/* The loader's message begins with the file that is at fault, which may be one that the driver
 * needs. */
static cairn_status fail_to_load(const char *cause) {
    cause = cause ? cause : DRIVER;
    if (strncmp(cause, DRIVER ":", strlen(DRIVER ":")) == 0 && strstr(cause, strerror(ENOENT)))
        return CAIRN_FAIL(CAIRN_REFUSED, "there is no GPU: the CUDA driver is not installed (%s)",
                          cause);
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot load the CUDA driver: %s", cause);
}

static cairn_status start_driver(void) {
    const call needed[] = {{"cuInit", &driver.init},
                           {"cuGetErrorString", &driver.error_text},
                           {"cuDeviceGet", &driver.get_device},
                           {"cuDevicePrimaryCtxRetain", &driver.retain_context},
                           {"cuDevicePrimaryCtxRelease_v2", &driver.release_context},
                           {"cuCtxPushCurrent_v2", &cairn_cuda.push_context},
                           {"cuCtxPopCurrent_v2", &cairn_cuda.pop_context},
                           {"cuMemGetInfo_v2", &cairn_cuda.measure},
                           {"cuMemAlloc_v2", &cairn_cuda.allocate},
                           {"cuMemFree_v2", &cairn_cuda.free},
                           {"cuMemcpyHtoD_v2", &cairn_cuda.copy_to},
                           {"cuMemcpyDtoH_v2", &cairn_cuda.copy_from},
                           {"cuStreamSynchronize", &cairn_cuda.wait_for_stream}};
    void *library = dlopen(DRIVER, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail_to_load(dlerror());
    const char *missing = find_calls(library, needed, CAIRN_LENGTH(needed));
    find_calls(library, &(call){"cuGetErrorName", &driver.error_name}, 1);
    int error = driver.init ? driver.init(0) : 0;
    if (error == NO_DEVICE) {
        cairn_cuda_status("there is no GPU", error);
        return CAIRN_REFUSED;
    }
    CAIRN_TRY(cairn_cuda_status("cannot start the CUDA driver", error));
    if (missing)
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR,
                          "the CUDA driver has no %s: that of CUDA 11 or later is needed", missing);
    return CAIRN_OK;
}

static void start_and_remember(void) {
    start_status = start_driver();
    snprintf(start_message, sizeof start_message, "%s", cairn_last_error());
}

cairn_status cairn_cuda_find_gpu(int number, int *device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_and_remember);
    if (start_status != CAIRN_OK)
        return CAIRN_FAIL(start_status, "%s", start_message);
    int error = driver.get_device(device, number);
    if (error != INVALID_DEVICE)
        return cairn_cuda_status("cannot find the GPU", error);
    int count = 0;
    while (count < number && driver.get_device(device, count) == 0)
        count++;
    if (count == 0)
        return CAIRN_FAIL(CAIRN_REFUSED, "there is no GPU: the CUDA driver shows none");
    return CAIRN_FAIL(CAIRN_BAD_SETTING,
                      "the setting gpu, or CAIRN_GPU, is %d, but this process sees %d GPU%s, "
                      "numbered from 0",
                      number, count, count > 1 ? "s" : "");
}

cairn_status cairn_cuda_retain_context(int device, void **context) {
    int error = driver.retain_context(context, device);
    bool is_full = error == CAIRN_CUDA_OUT_OF_MEMORY;
    cairn_status status = cairn_cuda_status(
        is_full ? "the GPU has no room for a context" : "cannot make a context on the GPU", error);
    return is_full ? CAIRN_REFUSED : status;
}

void cairn_cuda_release_context(int device) {
    driver.release_context(device);
}
