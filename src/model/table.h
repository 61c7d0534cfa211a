/* A model file's table, read and checked. */
#ifndef CAIRN_MODEL_TABLE_H
#define CAIRN_MODEL_TABLE_H

#include "cairn/graph.h"
#include "model/records.h"

typedef struct cairn_entry_point {
    cairn_entry entry;
    const char *note;
    cairn_named_tensor *ports; /* its inputs, and then its outputs */
    int *buffers;              /* the number of each that it uses */
    int buffer_count, op_count;
    int first_word; /* of its temporaries and ops, which are read again when it is first called */
    _Atomic(cairn_graph *) graph;
} cairn_entry_point;

/* Zero is its initial state. Names and messages lie in its words. */
typedef struct cairn_model_table {
    cairn_words words;
    cairn_random_key key;
    bool draws;
    cairn_model_buffer *buffers;
    cairn_entry_point *entries;
    int buffer_count, entry_count;
    cairn_list programs, failures;
} cairn_model_table;

/* Fills in the rest from the words. After it, no trace can touch memory outside its slots, or write
 * an input or a weight. A table that is unsound gives CAIRN_INVALID_ARGUMENT or CAIRN_UNSUPPORTED.
 */
cairn_status cairn_model_table_read(cairn_model_table *self);

/* The trace's parameters are the ports, and then the buffers. Clear it after a failure too. */
cairn_status cairn_model_table_trace(const cairn_model_table *self, const cairn_entry_point *point,
                                     cairn_trace *out);

/* It leaves the buffers' memory and the graphs alone. */
void cairn_model_table_clear(cairn_model_table *self);

#endif
