/* A model that has been opened. */
#ifndef CAIRN_MODEL_LOADED_H
#define CAIRN_MODEL_LOADED_H

#include <pthread.h>

#include "model/table.h"

struct cairn_model {
    cairn_model_table table; /* a state's buffer there has its first bytes, unless those are 0 */
    int version, device;
    pthread_mutex_t lock;  /* for compiling */
    atomic_int references; /* the user's, and each graph's, whose end may be put off */
};

/* The entry point's graph, compiled now if need be. */
cairn_status cairn_model_graph(cairn_model *model, cairn_entry_point *point, cairn_graph **out);

#endif
