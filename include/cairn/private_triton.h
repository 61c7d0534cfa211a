/* Triton's kernels, for the PyTorch adapter. Like private.h, this header is not installed. */
#ifndef CAIRN_PRIVATE_TRITON_H
#define CAIRN_PRIVATE_TRITON_H

#include "cairn/dispatch.h"

CAIRN_BEGIN_DECLS

typedef enum cairn_parameter_kind {
    CAIRN_PARAMETER_POINTER,
    CAIRN_PARAMETER_INTEGER,
    CAIRN_PARAMETER_FLOAT
} cairn_parameter_kind;

typedef struct cairn_triton_parameter {
    const char *name;
    cairn_parameter_kind kind;
    cairn_access access; /* of a pointer: CAIRN_READ_WRITE if it may be written, else CAIRN_READ */
} cairn_triton_parameter;

/* The memory that a kernel may reach through addresses that it loads. */
typedef struct cairn_reachable_memory {
    const cairn_byte_range *ranges; /* in order of address, and apart */
    size_t count;
} cairn_reachable_memory;

/* Its routine takes the pointers as operands and the other parameters as scalars, each in order. A
 * scalar is an integer's low bits, or the bits of a double. */
typedef struct cairn_triton_kernel {
    cairn_dispatch_routine routine;
    const cairn_triton_parameter *parameters;
    int parameter_count;
    /* It makes pointers out of integers, and writes through those if `writes_through_tables`. It
     * then takes one more scalar, the address of a cairn_reachable_memory. */
    bool has_pointer_tables, writes_through_tables;
    const char *source; /* the generated C */
} cairn_triton_kernel;

/* Translates the text of a module of Triton's IR into C. Equal texts give the same kernel, which is
 * never freed. What it cannot translate gives CAIRN_INVALID_ARGUMENT, with the source line. */
CAIRN_API cairn_status cairn_triton_load(const char *ttir, const cairn_triton_kernel **out);

/* Compiles those of the kernels that have no code yet, side by side, or takes them from the kernel
 * cache. A kernel must be built before it is dispatched. */
CAIRN_API cairn_status cairn_triton_build(const cairn_triton_kernel *const *kernels, int count);

/* cairn_dispatch for a built kernel, whose launch counts as generated code. With pointer tables it
 * adds the last scalar itself, and returns only when the kernel has run. Such a kernel is refused
 * under capture and while tensors are being placed, and what it reaches through its tables is never
 * marked valid or invalid. */
CAIRN_API cairn_status cairn_triton_dispatch(cairn_stream *stream,
                                             const cairn_triton_kernel *kernel,
                                             const int32_t grid[3], const cairn_operand *operands,
                                             int operand_count, const uint64_t *scalars,
                                             int scalar_count);

CAIRN_END_DECLS
#endif
