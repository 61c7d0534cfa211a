#include "call.h"

#include <stdlib.h>
#include <string.h>

#include <cairn/private_model.h>

#include "print.h"

static cairn_status find_entry(model_call *call, const arguments *given) {
    for (int i = 0; !given->inputs && cairn_model_entry(call->model, i); i++) {
        call->entry = cairn_model_entry(call->model, i);
        if (!given->entry || strcmp(call->entry->name, given->entry) == 0)
            return CAIRN_OK;
    }
    /* With no inputs the name is wrong, and the library's message lists the right ones. */
    return cairn_model_find(call->model, given->entry, call->loaded, call->loaded_count,
                            &call->entry);
}

static cairn_status allocate_like(model_call *call, const cairn_named_tensor *likes, int count) {
    for (int i = 0; i < count; i++) {
        const cairn_tensor *like = &likes[i].tensor;
        cairn_named_tensor *own = &call->allocated[call->allocated_count];
        own->name = likes[i].name;
        cairn_status status =
            cairn_tensor_allocate(call->stream, like->dtype, like->rank, like->shape, &own->tensor);
        if (status != CAIRN_OK)
            return status;
        call->allocated_count++;
    }
    return CAIRN_OK;
}

int call_open(const arguments *given, model_call *out) {
    *out = (model_call){0};
    cairn_status status = cairn_default_stream(&out->stream);
    /* The inputs come first, since a mistake in their path should not wait for the weights. */
    if (status == CAIRN_OK && given->inputs)
        status = cairn_tensors_load(out->stream, given->inputs, &out->loaded, &out->loaded_count);
    if (status == CAIRN_OK)
        status = cairn_model_open(out->stream, given->model, &out->model);
    if (status == CAIRN_OK)
        status = find_entry(out, given);
    if (status != CAIRN_OK)
        return report(status);

    const cairn_entry *entry = out->entry;
    size_t most = (size_t)entry->output_count + (size_t)entry->input_count;
    out->allocated = calloc(most + 1, sizeof *out->allocated);
    if (!out->allocated)
        return print_error("out of memory", NULL);
    out->outputs = out->allocated;
    out->inputs = given->inputs ? out->loaded : out->allocated + entry->output_count;
    status = allocate_like(out, entry->outputs, entry->output_count);
    if (status == CAIRN_OK && !given->inputs)
        status = allocate_like(out, entry->inputs, entry->input_count);
    return report(status == CAIRN_OK ? call_restart(out) : status);
}

void call_close(model_call *call) {
    for (int i = 0; i < call->allocated_count; i++)
        cairn_buffer_free(call->allocated[i].tensor.buffer);
    free(call->allocated);
    if (call->loaded)
        cairn_tensors_free(call->loaded, call->loaded_count);
    cairn_session_destroy(call->session);
    cairn_model_close(call->model);
}

cairn_status call_restart(model_call *call) {
    cairn_session_destroy(call->session);
    call->session = NULL;
    cairn_status status = cairn_session_create(call->model, call->stream, &call->session);
    return status == CAIRN_OK ? cairn_stream_synchronize(call->stream) : status;
}

cairn_status call_once(const model_call *call) {
    const cairn_entry *entry = call->entry;
    cairn_status status =
        cairn_session_call(call->session, call->stream, entry, call->inputs, entry->input_count,
                           call->outputs, entry->output_count);
    return status == CAIRN_OK ? cairn_stream_synchronize(call->stream) : status;
}
