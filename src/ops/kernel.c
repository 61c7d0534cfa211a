#include "ops/kernel.h"

#include <stdlib.h>
#include <string.h>

/* A model uses a few hundred programs, and tests of every dtype a few thousand. */
enum { CACHE_BITS = 11 };

typedef struct entry {
    cairn_signature signature;
    cairn_program *program;
    struct entry *next;
} entry;

/* Entries are only ever added at the head, so readers need no lock. */
static _Atomic(entry *) cache[1 << CACHE_BITS];

_Static_assert(sizeof(cairn_signature) == 2 * sizeof(uint64_t) + CAIRN_MAX_ARGUMENTS,
               "signatures are hashed and compared as whole words");

static _Atomic(entry *) *bucket_of(const cairn_signature *signature) {
    uint64_t words[sizeof *signature / sizeof(uint64_t)];
    memcpy(words, signature, sizeof words);
    uint64_t hash = 0;
    for (int i = 0; i < CAIRN_LENGTH(words); i++)
        hash = (hash ^ hash >> 32 ^ words[i]) * UINT64_C(0x9E3779B97F4A7C15);
    return &cache[hash >> (64 - CACHE_BITS)];
}

static cairn_status write_program(const cairn_signature *signature, cairn_program **out) {
    cairn_writer writer = {.signature = *signature};
    signature->recipe(&writer);
    return cairn_build_finish(&writer.builder, out);
}

/* Two threads may both add a program that is missing, which does no harm. */
static cairn_status find_program(const cairn_signature *signature, const cairn_program **out) {
    _Atomic(entry *) *bucket = bucket_of(signature);
    entry *found = atomic_load(bucket);
    while (found && memcmp(&found->signature, signature, sizeof *signature) != 0)
        found = found->next;
    if (!found) {
        cairn_program *program = NULL;
        CAIRN_TRY(write_program(signature, &program));
        found = malloc(sizeof *found);
        if (!found) {
            free(program);
            return CAIRN_NO_HEAP("a kernel program");
        }
        *found = (entry){*signature, program, atomic_load(bucket)};
        while (!atomic_compare_exchange_weak(bucket, &found->next, found)) {
        }
    }
    *out = found->program;
    return CAIRN_OK;
}

void cairn_kernel_begin(cairn_kernel *kernel, const char *name, cairn_recipe recipe,
                        uint64_t variant, const cairn_tensor *domain, uint32_t reduced) {
    kernel->signature = (cairn_signature){.recipe = recipe, .variant = variant};
    kernel->argument_count = kernel->scalar_count = 0;
    kernel->op.opcode = CAIRN_OP_KERNEL;
    kernel->op.name = name;
    kernel->op.operands = kernel->operands;
    kernel->op.operand_count = 0;
    kernel->op.random = (cairn_random_key){0, 0};
    kernel->op.kernel.rank = domain->rank;
    kernel->op.kernel.reduced = reduced;
    memcpy(kernel->op.kernel.shape, domain->shape, sizeof domain->shape);
}

static void add_argument(cairn_kernel *kernel, cairn_role role, cairn_level level,
                         cairn_dtype dtype) {
    kernel->signature.arguments[kernel->argument_count++] =
        (cairn_argument){role & 3U, level & 3U, dtype & 15U};
}

static void add_operand(cairn_kernel *kernel, const cairn_tensor *tensor, cairn_access access,
                        cairn_level level) {
    if (!tensor) {
        kernel->argument_count++;
        return;
    }
    cairn_operand *operand = &kernel->operands[kernel->op.operand_count++];
    operand->tensor = *tensor;
    operand->access = access;
    add_argument(kernel, access == CAIRN_UNTOUCHED ? CAIRN_ROLE_INDEX : CAIRN_ROLE_TENSOR, level,
                 tensor->dtype);
}

cairn_level cairn_level_of(const cairn_kernel_attributes *kernel, const cairn_tensor *tensor) {
    cairn_level level = CAIRN_PER_OP;
    for (int own = 0; own < tensor->rank; own++) {
        int axis = own + kernel->rank - tensor->rank;
        if (tensor->shape[own] == 1)
            continue;
        if (kernel->reduced == 0 || axis < 0 || (kernel->reduced >> axis & 1))
            return CAIRN_PER_POINT;
        level = CAIRN_PER_ROW;
    }
    return level;
}

void cairn_kernel_input(cairn_kernel *kernel, const cairn_tensor *tensor) {
    add_operand(kernel, tensor, CAIRN_READ,
                tensor ? cairn_level_of(&kernel->op.kernel, tensor) : CAIRN_PER_OP);
}

void cairn_kernel_output(cairn_kernel *kernel, const cairn_tensor *tensor, cairn_level level) {
    add_operand(kernel, tensor, CAIRN_WRITE, level);
}

void cairn_kernel_value(cairn_kernel *kernel, cairn_value value) {
    if (value.tensor) {
        cairn_kernel_input(kernel, value.tensor);
        return;
    }
    bool real = cairn_dtype_is_float(value.dtype);
    kernel->op.kernel.scalars[kernel->scalar_count++] =
        real ? (cairn_word){.real = value.real} : (cairn_word){.integer = value.integer};
    add_argument(kernel, CAIRN_ROLE_NUMBER, CAIRN_PER_OP, real ? CAIRN_FLOAT64 : CAIRN_INT64);
}

void cairn_kernel_index(cairn_kernel *kernel, const cairn_tensor *layout) {
    add_operand(kernel, layout, CAIRN_UNTOUCHED, CAIRN_PER_POINT);
}

void cairn_kernel_counter(cairn_kernel *kernel, uint32_t axes) {
    const cairn_kernel_attributes *attributes = &kernel->op.kernel;
    int64_t shape[CAIRN_MAX_RANK];
    for (int axis = 0; axis < attributes->rank; axis++)
        shape[axis] = axes >> axis & 1 ? attributes->shape[axis] : 1;
    cairn_tensor layout = cairn_view_dense(CAIRN_INT64, attributes->rank, shape);
    cairn_kernel_index(kernel, &layout);
}

cairn_status cairn_kernel_finish(cairn_kernel *kernel) {
    CAIRN_TRY(find_program(&kernel->signature, &kernel->op.kernel.program));
    cairn_op_choose_reduction_order(&kernel->op, !cairn_strides_may_matter());
    return CAIRN_OK;
}
