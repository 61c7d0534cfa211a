/* Sessions, and their calls. */
#include "base/process.h"
#include "graph/graph.h"
#include "graph/recorder.h"
#include "model/header.h"
#include "model/loaded.h"
#include "model/ports.h"
#include "stream/generator.h"
#include "stream/stream.h"

struct cairn_session {
    cairn_model *model;
    cairn_generator *generator;
    int count;
    cairn_buffer *state[]; /* for each of the model's buffers; NULL for a weight */
};

/* One call. */
typedef struct call {
    cairn_stream *stream;
    cairn_binding *bindings;
    cairn_list copies; /* of tensors that cannot be bound as they are */
} call;

void cairn_session_destroy(cairn_session *session) {
    if (!session)
        return;
    for (int i = 0; i < session->count; i++)
        cairn_buffer_free(session->state[i]);
    cairn_generator_destroy(session->generator);
    free(session);
}

static cairn_status fill_state(cairn_stream *stream, const cairn_model_buffer *own,
                               cairn_buffer *state) {
    const cairn_tensor bytes = {state, 0, CAIRN_UINT8, 1, {own->size}, {1}};
    const cairn_tensor first = {own->buffer, 0, CAIRN_UINT8, 1, {own->size}, {1}};
    return own->buffer ? cairn_copy(stream, &bytes, &first)
                       : cairn_fill(stream, &bytes, cairn_integer_value(0));
}

/* It waits, so that the first call may be on any stream. A small file can ask for any amount of
 * state, so none is touched until there is room for all. */
static cairn_status start(cairn_session *self, cairn_stream *stream) {
    const cairn_model_table *table = &self->model->table;
    bool has_state = false;
    CAIRN_TRY(cairn_generator_create(0, &self->generator));
    cairn_generator_assign(self->generator, table->key);
    for (int i = 0; i < self->count; i++) {
        has_state |= table->buffers[i].is_state;
        if (table->buffers[i].is_state)
            CAIRN_TRY(
                cairn_buffer_allocate(stream, (size_t)table->buffers[i].size, &self->state[i]));
    }
    for (int i = 0; i < self->count; i++)
        if (self->state[i])
            CAIRN_TRY(fill_state(stream, &table->buffers[i], self->state[i]));
    return has_state ? cairn_stream_synchronize(stream) : CAIRN_OK;
}

cairn_status cairn_session_create(cairn_model *model, cairn_stream *stream, cairn_session **out) {
    CAIRN_REQUIRE_POINTER(model);
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(cairn_refuse_under_capture(stream, "make a model's session"));
    const int count = model->table.buffer_count;
    cairn_session *self = calloc(1, sizeof *self + (size_t)count * sizeof(cairn_buffer *));
    if (!self)
        return CAIRN_NO_HEAP("a session");
    self->model = model;
    self->count = count;
    cairn_status status = start(self, stream);
    if (status == CAIRN_OK)
        *out = self;
    else
        cairn_session_destroy(self);
    return status;
}

cairn_generator *cairn_session_generator(cairn_session *session) {
    return session ? session->generator : NULL;
}

static cairn_tensor bound_tensor(const call *self, const cairn_entry_point *point, int port) {
    cairn_tensor tensor = point->ports[port].tensor;
    tensor.buffer = self->bindings[port].buffer;
    return tensor;
}

/* An output may share its buffer with no other port, so it is bound only if it fills that. `given`
 * is NULL for an output that the caller does not want. */
static cairn_status bind(call *self, const cairn_entry_point *point, int port,
                         const cairn_tensor *given) {
    const bool is_input = port < point->entry.input_count;
    const int64_t size = cairn_dense_bytes(&point->ports[port].tensor);
    cairn_binding *binding = &self->bindings[port];
    if (given)
        CAIRN_TRY(cairn_check_view(point->ports[port].name, given));
    if (given && !is_input)
        CAIRN_TRY(cairn_check_writable(point->ports[port].name, given));
    bool binds = given && size > 0 && given->buffer->home == CAIRN_HOME_DEVICE &&
                 cairn_is_dense(given) && (is_input || (int64_t)given->buffer->size == size);
    const int64_t shift = binds ? given->offset * cairn_dtype_bytes(given->dtype) : 0;
    for (int other = 0; binds && !is_input && other < port; other++)
        binds = self->bindings[other].buffer != given->buffer;
    if (binds && shift % (int64_t)sizeof(int64_t) == 0) {
        *binding = (cairn_binding){given->buffer, shift};
        return CAIRN_OK;
    }
    CAIRN_TRY(CAIRN_RESERVE(self->copies.items, self->copies.capacity, self->copies.count + 1));
    CAIRN_TRY(cairn_buffer_allocate(self->stream, (size_t)size, &binding->buffer));
    self->copies.items[self->copies.count++] = binding->buffer;
    const cairn_tensor copy = bound_tensor(self, point, port);
    return is_input ? cairn_copy(self->stream, &copy, given) : CAIRN_OK;
}

static cairn_status bind_buffers(const call *self, const cairn_session *session,
                                 const cairn_entry_point *point, cairn_binding *bindings) {
    for (int i = 0; i < point->buffer_count; i++) {
        cairn_buffer *state = session->state[point->buffers[i]];
        if (state)
            CAIRN_TRY(cairn_buffer_record_stream(state, self->stream));
        bindings[i].buffer =
            state ? state : session->model->table.buffers[point->buffers[i]].buffer;
    }
    return CAIRN_OK;
}

static cairn_status run(call *self, cairn_session *session, cairn_entry_point *point,
                        const cairn_entry *given) {
    const int inputs = point->entry.input_count;
    const int ports = inputs + point->entry.output_count;
    cairn_graph *graph = NULL;
    CAIRN_TRY(cairn_model_graph(session->model, point, &graph));
    for (int i = 0; i < ports; i++)
        CAIRN_TRY(bind(self, point, i,
                       cairn_tensor_named(i < inputs ? given->inputs : given->outputs,
                                          i < inputs ? given->input_count : given->output_count,
                                          point->ports[i].name)));
    CAIRN_TRY(bind_buffers(self, session, point, self->bindings + ports));
    CAIRN_TRY(cairn_graph_call_drawing(graph, self->stream, self->bindings,
                                       ports + point->buffer_count, session->generator));
    for (int i = inputs; i < ports; i++) {
        const cairn_tensor result = bound_tensor(self, point, i);
        const cairn_tensor *wanted =
            cairn_tensor_named(given->outputs, given->output_count, point->ports[i].name);
        if (wanted && wanted->buffer != result.buffer)
            CAIRN_TRY(cairn_copy(self->stream, wanted, &result));
    }
    return CAIRN_OK;
}

static void free_buffer(void *buffer) {
    cairn_buffer_free(buffer);
}

cairn_status cairn_session_call(cairn_session *session, cairn_stream *stream,
                                const cairn_entry *entry, const cairn_named_tensor *inputs,
                                int input_count, const cairn_named_tensor *outputs,
                                int output_count) {
    CAIRN_REQUIRE_POINTER(session);
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(cairn_check_may_wait());
    const cairn_model_table *table = &session->model->table;
    const uintptr_t distance = (uintptr_t)entry - (uintptr_t)table->entries;
    const size_t index = distance / sizeof *table->entries;
    CAIRN_REQUIRE(index < (size_t)table->entry_count && entry == &table->entries[index].entry,
                  "the entry point is not one of this session's model's");
    CAIRN_TRY(cairn_check_ports(entry, false, inputs, input_count));
    CAIRN_TRY(cairn_check_ports(entry, true, outputs, output_count));
    CAIRN_TRY(cairn_refuse_under_capture(stream, "call a model"));
    cairn_entry_point *point = &table->entries[index];
    const int count = entry->input_count + entry->output_count + point->buffer_count;
    call self = {.stream = stream, .bindings = calloc((size_t)count + 1, sizeof(cairn_binding))};
    if (!self.bindings)
        return CAIRN_NO_HEAP("a call");
    cairn_status status = run(&self, session, point,
                              &(cairn_entry){NULL, input_count, output_count, inputs, outputs});
    cairn_list_clear(&self.copies, free_buffer);
    free(self.bindings);
    return status;
}
