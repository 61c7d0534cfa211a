/* One entry point of a model file, with a session and tensors, ready to be called. */
#ifndef CAIRN_CLI_CALL_H
#define CAIRN_CLI_CALL_H

#include <cairn/cairn.h>

#include "commands.h"

typedef struct model_call {
    cairn_stream *stream;
    cairn_model *model;
    cairn_session *session;
    const cairn_entry *entry;
    cairn_named_tensor *loaded; /* the inputs, if they came from a file */
    int loaded_count;
    cairn_named_tensor *allocated; /* the outputs, and then any inputs that are not loaded */
    int allocated_count;
    const cairn_named_tensor *inputs, *outputs;
} model_call;

/* The inputs' file chooses among the entry point's shapes. With no file the first is taken, and the
 * caller fills the inputs. It prints its own errors and gives an exit status. Close the call even
 * after a failure. */
int call_open(const arguments *given, model_call *out);
void call_close(model_call *call);

/* Puts the model's state back as it was exported. */
cairn_status call_restart(model_call *call);

/* Waits for the outputs. */
cairn_status call_once(const model_call *call);

#endif
