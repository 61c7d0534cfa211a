/* The records of a model file's table, which docs/model-format.md lists. Each function writes its
 * record or reads it, and checks only that each number is in range. */
#ifndef CAIRN_MODEL_RECORDS_H
#define CAIRN_MODEL_RECORDS_H

#include "cairn/model.h"
#include "ir/trace.h"
#include "model/words.h"

enum {
    CAIRN_MODEL_VERSION = 1,
    CAIRN_MOST_BUFFERS = 1 << 18,
    CAIRN_MOST_PROGRAMS = 1 << 16,
    CAIRN_MOST_ENTRIES = 1 << 12,
    CAIRN_MOST_PORTS = 1 << 10, /* an entry point's inputs, or its outputs */
    CAIRN_MOST_NOTE = 1 << 20,
    CAIRN_MOST_TEMPORARIES = 1 << 20
};

#define CAIRN_MOST_BUFFER_BYTES (INT64_C(1) << 40)

/* The two tensors of a file that are not buffers. */
#define CAIRN_TABLE_TENSOR "cairn.table"
#define CAIRN_CHECKSUM_TENSOR "cairn.checksums"

/* A weight, or some state. */
typedef struct cairn_model_buffer {
    const char *tensor; /* that has its bytes; empty if they are all 0 */
    int64_t size;
    bool is_state, may_pack;
    /* These are not in the file. */
    cairn_buffer *buffer;
    const cairn_entry *last_user;
} cairn_model_buffer;

void cairn_code_buffer(cairn_words *words, cairn_model_buffer *buffer);

/* An input or an output. It is row-major. */
void cairn_code_port(cairn_words *words, cairn_named_tensor *port);

/* False for an op that a file cannot hold. */
bool cairn_op_can_be_saved(const cairn_op *op);

/* An op and its operands. A kernel names its program by its place in `programs`. The record is zero
 * before it is read. */
typedef struct cairn_op_record {
    cairn_op op;
    cairn_operand operands[CAIRN_MAX_KERNEL_OPERANDS]; /* with no buffers */
    int slots[CAIRN_MAX_KERNEL_OPERANDS];
    int program;
} cairn_op_record;

void cairn_code_op(cairn_words *words, cairn_op_record *record, int slot_count,
                   const cairn_list *programs);

#endif
