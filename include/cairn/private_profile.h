/* What the PyTorch adapter gives to PyTorch's profiler: each kernel's time, and the call that
 * launched it. This header is not installed, and anything in it may change. */
#ifndef CAIRN_PRIVATE_PROFILE_H
#define CAIRN_PRIVATE_PROFILE_H

#include "cairn/memory.h"

CAIRN_BEGIN_DECLS

/* Where a kernel ran, and for whom. */
typedef struct cairn_kernel_site {
    int device, queue;
    uint64_t correlation;
} cairn_kernel_site;

/* An op, one launch of a replay, or a host call. */
typedef struct cairn_kernel_record {
    char *name;
    int64_t began, ended; /* nanoseconds of Unix time */
    cairn_kernel_site site;
    bool is_host_call;
} cairn_kernel_record;

/* While the log is on, work that this thread launches carries this number, wherever it runs. */
CAIRN_API void cairn_kernel_log_correlate(uint64_t correlation);

/* The process has one log, which keeps the kernels that begin and end while it is on. */
CAIRN_API void cairn_kernel_log_enable(bool is_on);

/* Empties the log into `visit`, which may be NULL, and may not keep a record's name. It fails if
 * records were lost for want of memory, but visits the rest. */
CAIRN_API cairn_status cairn_kernel_log_drain(void (*visit)(const cairn_kernel_record *record,
                                                            void *context),
                                              void *context);

/* The device of a buffer that has not been freed, or -1 if it holds no device's memory. */
CAIRN_API int cairn_buffer_device(const cairn_buffer *buffer);

CAIRN_END_DECLS
#endif
