/* Making a kernel op. The caller lists its arguments, and a recipe writes the program for them.
 *
 * A recipe sees only the signature: each argument's role, dtype and level, and a variant number. So
 * one program serves every call with that signature, and is built once. */
#ifndef CAIRN_OPS_KERNEL_H
#define CAIRN_OPS_KERNEL_H

#include "base/process.h"
#include "ir/builder.h"
#include "ir/validate.h"

enum { CAIRN_MAX_ARGUMENTS = 24 };

typedef enum cairn_role {
    CAIRN_ROLE_ABSENT,
    CAIRN_ROLE_TENSOR,
    CAIRN_ROLE_NUMBER,
    CAIRN_ROLE_INDEX
} cairn_role;

typedef struct cairn_argument {
    uint8_t role : 2, level : 2, dtype : 4;
} cairn_argument;

struct cairn_writer;
typedef void (*cairn_recipe)(struct cairn_writer *writer);

typedef struct cairn_signature {
    cairn_recipe recipe;
    uint64_t variant;
    cairn_argument arguments[CAIRN_MAX_ARGUMENTS];
} cairn_signature;

typedef struct cairn_writer {
    cairn_signature signature;
    cairn_type type; /* in which the recipe's inputs and constants come; the recipe sets it */
    bool is_seeded;  /* draws take `seed`, and no generator's key */
    cairn_ssa seed;
    cairn_builder builder;
} cairn_writer;

typedef struct cairn_kernel {
    cairn_signature signature;
    int argument_count, scalar_count;
    cairn_op op;
    cairn_operand operands[CAIRN_MAX_KERNEL_OPERANDS];
} cairn_kernel;

/* The op covers the shape of `domain`, and reduces the axes whose bits are set in `reduced`. */
void cairn_kernel_begin(cairn_kernel *kernel, const char *name, cairn_recipe recipe,
                        uint64_t variant, const cairn_tensor *domain, uint32_t reduced);

/* Each adds the next argument. Tensors must be valid views; NULL makes the argument absent. */
void cairn_kernel_input(cairn_kernel *kernel, const cairn_tensor *tensor);
void cairn_kernel_output(cairn_kernel *kernel, const cairn_tensor *tensor, cairn_level level);
void cairn_kernel_value(cairn_kernel *kernel, cairn_value value);

/* An argument whose value is the offset that `layout` gives each point. */
void cairn_kernel_index(cairn_kernel *kernel, const cairn_tensor *layout);

/* The index that counts points in row-major order along the axes set in `axes`. */
void cairn_kernel_counter(cairn_kernel *kernel, uint32_t axes);

static inline void cairn_kernel_real(cairn_kernel *kernel, double real) {
    cairn_kernel_value(kernel, cairn_real_value(real));
}

static inline void cairn_kernel_integer(cairn_kernel *kernel, int64_t integer) {
    cairn_kernel_value(kernel, cairn_integer_value(integer));
}

/* Completes `kernel->op`: finds or builds its program, and chooses its reduction order. */
cairn_status cairn_kernel_finish(cairn_kernel *kernel);

/* From deterministic level 2 on, the bits of a result must not depend on strides. */
static inline bool cairn_strides_may_matter(void) {
    return cairn_get_deterministic_level() < 2;
}

static inline double cairn_value_as_real(cairn_value number) {
    return cairn_dtype_is_float(number.dtype) ? number.real : (double)number.integer;
}

/* How often the input's value changes: once for the op, for each row, or for each point. Work on
 * it is repeated no more often than that. */
cairn_level cairn_level_of(const cairn_kernel_attributes *kernel, const cairn_tensor *tensor);

#endif
