#include "model/loaded.h"

#include "base/process.h"
#include "cairn/matmul.h"
#include "cairn/private_model.h"
#include "graph/graph.h"
#include "graph/recorder.h"
#include "memory/allocator.h"
#include "memory/origins/user_file.h"
#include "model/checksums.h"
#include "model/header.h"
#include "runtime/from_origin.h"
#include "stream/stream.h"

/* What lasts only while a model is being opened. */
typedef struct opening {
    cairn_stream *stream;
    cairn_model *model;
    cairn_origin *file, *checked;
    cairn_header header;
} opening;

static void drop(void *context) {
    cairn_model *model = context;
    if (atomic_fetch_sub(&model->references, 1) > 1)
        return;
    cairn_model_table_clear(&model->table);
    pthread_mutex_destroy(&model->lock);
    free(model);
}

void cairn_model_close(cairn_model *model) {
    if (!model || cairn_is_forked_child())
        return;
    for (int i = 0; i < model->table.entry_count; i++)
        cairn_graph_destroy(model->table.entries[i].graph);
    for (int i = 0; i < model->table.buffer_count; i++)
        cairn_buffer_free(model->table.buffers[i].buffer);
    drop(model);
}

static const cairn_stored_tensor *find_words(const opening *self, const char *name) {
    const cairn_stored_tensor *own = cairn_header_find(&self->header, name);
    return own && own->named.tensor.dtype == CAIRN_INT64 ? own : NULL;
}

static cairn_status read_table(opening *self) {
    const cairn_stored_tensor *checksums = find_words(self, CAIRN_CHECKSUM_TENSOR);
    const cairn_stored_tensor *table = find_words(self, CAIRN_TABLE_TENSOR);
    CAIRN_REQUIRE(self->header.version > 0,
                  "it is a safetensors file with no model in it. torch_cairn.export writes one");
    CAIRN_REQUIRE(checksums == self->header.tensors && table,
                  "it should start with the tensor " CAIRN_CHECKSUM_TENSOR
                  ", and have " CAIRN_TABLE_TENSOR);
    CAIRN_TRY(cairn_open_checked(self->file, self->header.bytes,
                                 cairn_view_count(&checksums->named.tensor), &self->checked));
    const int64_t count = cairn_view_count(&table->named.tensor);
    CAIRN_REQUIRE(count <= CAIRN_MOST_WORDS, "its table is over %d MiB", CAIRN_MOST_WORDS >> 17);
    cairn_words *words = &self->model->table.words;
    words->items = malloc((size_t)(count + 1) * sizeof(int64_t));
    if (!words->items)
        return CAIRN_NO_HEAP("a model's table");
    words->count = (int)count;
    CAIRN_TRY(self->checked->read(self->checked, table->start, count * (int64_t)sizeof(int64_t),
                                  (char *)words->items));
    return cairn_model_table_read(&self->model->table);
}

/* The weights take no more memory than the file has bytes. */
static cairn_status check_buffers(const opening *self) {
    const cairn_model_table *table = &self->model->table;
    int64_t left = cairn_user_file_size(self->file);
    for (const cairn_model_buffer *own = table->buffers; own < table->buffers + table->buffer_count;
         own++) {
        if (!*own->tensor) {
            CAIRN_REQUIRE(own->is_state || own->size == 0, "a weight has no tensor");
            continue;
        }
        const cairn_stored_tensor *stored = cairn_header_find(&self->header, own->tensor);
        left -= own->size;
        CAIRN_REQUIRE(stored && stored != self->header.tensors && left >= 0 &&
                          cairn_dense_bytes(&stored->named.tensor) == own->size,
                      "it has no tensor \"%s\" of the size that its table says", own->tensor);
    }
    return CAIRN_OK;
}

static cairn_status check_file(opening *self, const char *path) {
    cairn_status status = cairn_header_read(self->file, &self->header);
    self->model->version = self->header.version;
    if (self->header.version > CAIRN_MODEL_VERSION)
        return CAIRN_FAIL(
            CAIRN_UNSUPPORTED,
            "%s is a model file of version %d, and this Cairn reads up to version %d. "
            "Install a newer Cairn",
            path, self->header.version, CAIRN_MODEL_VERSION);
    if (status == CAIRN_UNSUPPORTED)
        return status;
    if (status == CAIRN_OK)
        status = read_table(self);
    if (status == CAIRN_OK)
        status = check_buffers(self);
    if (status != CAIRN_INVALID_ARGUMENT && status != CAIRN_UNSUPPORTED)
        return status;
    return CAIRN_FAIL(CAIRN_INVALID_DATA, "%s is not a valid model file: %s", path,
                      cairn_last_error());
}

static cairn_status load_buffer(const opening *self, cairn_model_buffer *own, bool is_reserved) {
    if (own->is_state && !*own->tensor)
        return CAIRN_OK;
    const size_t size = (size_t)own->size;
    CAIRN_TRY(is_reserved ? cairn_pool_allocate_reserved(self->stream->pool, size, &own->buffer)
                          : cairn_buffer_allocate(self->stream, size, &own->buffer));
    if (own->size == 0)
        return CAIRN_OK;
    const cairn_tensor bytes = {own->buffer, 0, CAIRN_UINT8, 1, {own->size}, {1}};
    CAIRN_TRY(cairn_fill_from_origin(self->stream, &bytes, self->checked,
                                     cairn_header_find(&self->header, own->tensor)->start));
    return own->may_pack && !own->is_state ? cairn_buffer_allow_packing(own->buffer) : CAIRN_OK;
}

static cairn_status load_buffers(const opening *self) {
    const cairn_model_table *table = &self->model->table;
    int64_t total = 0;
    for (int i = 0; i < table->buffer_count; i++)
        if (*table->buffers[i].tensor)
            total += cairn_round_up(table->buffers[i].size, CAIRN_BLOCK_UNIT);
    const bool is_reserved = cairn_pool_reserve(self->stream->pool, (size_t)total);
    for (int i = 0; i < table->buffer_count; i++)
        CAIRN_TRY(load_buffer(self, &table->buffers[i], is_reserved));
    return CAIRN_OK;
}

cairn_status cairn_model_open(cairn_stream *stream, const char *path, cairn_model **out) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(path);
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(cairn_refuse_under_capture(stream, "open a model"));
    opening self = {.stream = stream, .model = calloc(1, sizeof(cairn_model))};
    if (!self.model)
        return CAIRN_NO_HEAP("a model");
    pthread_mutex_init(&self.model->lock, NULL);
    self.model->references = 1;
    self.model->device = stream->device;
    cairn_status status = cairn_user_file_open(path, &self.file);
    if (status == CAIRN_OK)
        status = check_file(&self, path);
    if (status == CAIRN_OK)
        status = load_buffers(&self);
    cairn_header_clear(&self.header);
    cairn_origin_drop(self.checked);
    cairn_origin_drop(self.file);
    if (status == CAIRN_OK)
        *out = self.model;
    else
        cairn_model_close(self.model);
    return status;
}

static cairn_status compile(cairn_model *model, cairn_entry_point *point) {
    cairn_trace trace = {0};
    cairn_graph *graph = NULL;
    cairn_status status = cairn_model_table_trace(&model->table, point, &trace);
    if (status == CAIRN_OK)
        status = cairn_graph_from_trace(model->device, &trace, drop, model, &graph);
    cairn_trace_clear(&trace);
    CAIRN_TRY(status);
    atomic_fetch_add(&model->references, 1);
    atomic_store(&point->graph, graph);
    return CAIRN_OK;
}

cairn_status cairn_model_graph(cairn_model *model, cairn_entry_point *point, cairn_graph **out) {
    cairn_status status = CAIRN_OK;
    if (!atomic_load(&point->graph)) {
        pthread_mutex_lock(&model->lock);
        status = atomic_load(&point->graph) ? CAIRN_OK : compile(model, point);
        pthread_mutex_unlock(&model->lock);
    }
    *out = atomic_load(&point->graph);
    return status;
}

const cairn_entry *cairn_model_entry(const cairn_model *model, int index) {
    return model && index >= 0 && index < model->table.entry_count
               ? &model->table.entries[index].entry
               : NULL;
}

int cairn_entry_op_count(const cairn_entry *entry) {
    return ((const cairn_entry_point *)entry)->op_count;
}

const char *cairn_entry_note(const cairn_entry *entry) {
    return ((const cairn_entry_point *)entry)->note;
}

cairn_model_facts cairn_model_describe(const cairn_model *model) {
    cairn_model_facts facts = {.version = model->version, .draws = model->table.draws};
    for (int i = 0; i < model->table.buffer_count; i++) {
        const cairn_model_buffer *own = &model->table.buffers[i];
        *(own->is_state ? &facts.state_count : &facts.weight_count) += 1;
        *(own->is_state ? &facts.state_bytes : &facts.weight_bytes) += own->size;
    }
    return facts;
}
