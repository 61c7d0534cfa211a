#include "scenarios.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../every_opcode.h"
#include "base/table.h"
#include "cairn/private_updates.h"
#include "gguf/blocks.h"
#include "gguf/origin.h"
#include "ir/view.h"

enum { LAYERS = 3, ROWS = 16, MOST_WIDTH = 1024, MOST_MADE = 64 };

char scratch_folder[256];
char peer_address[64];

static cairn_stream *stream;
static cairn_tensor weights[LAYERS];
static int64_t width;
static char weights_path[PATH_MAX];
static const char *mapped_weights;
static float host[MOST_WIDTH * MOST_WIDTH];

/* What one run has made. */
static struct {
    cairn_buffer *buffers[MOST_MADE];
    int count;
    cairn_stream *side;
    cairn_event *event;
    cairn_graph *graph;
    cairn_task_group *group;
    cairn_external_event *external;
    cairn_generator *generator;
    cairn_profile *profile;
    samples samples;
    cairn_model *model;
    cairn_session *session;
    uint64_t digest;
} made;

#define MAKE(out, dtype, ...)                                                                      \
    CAIRN_TRY(make(out, dtype, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)),          \
                   (int64_t[]){__VA_ARGS__}))

static cairn_status make(cairn_tensor *out, cairn_dtype dtype, int rank, const int64_t *shape) {
    CAIRN_TRY(cairn_tensor_allocate(stream, dtype, rank, shape, out));
    made.buffers[made.count++] = out->buffer;
    return CAIRN_OK;
}

static cairn_status take_in(const cairn_tensor *result) {
    size_t size = (size_t)cairn_view_count(result) * cairn_dtype_size(result->dtype);
    CAIRN_TRY(cairn_tensor_read(stream, result, host, size));
    made.digest = cairn_hash_bytes(made.digest, host, size);
    return CAIRN_OK;
}

static float weight_at(int layer, int64_t i) {
    return (float)((i * 7 + i / 13 + layer) % 31 - 15) / 256;
}

/* The file starts with a header's worth of bytes, so that nothing in it is aligned. */
enum { HEADER = 8, FILE_BYTES = HEADER + sizeof host };

cairn_status write_weights_file(void) {
    snprintf(weights_path, sizeof weights_path, "%s/weights", scratch_folder);
    for (size_t i = 0; i < sizeof host / sizeof *host; i++)
        host[i] = weight_at(0, (int64_t)i);
    int file = open(weights_path, O_RDWR | O_CREAT, 0600);
    bool is_written = pwrite(file, host, sizeof host, HEADER) == sizeof host;
    mapped_weights = mmap(NULL, FILE_BYTES, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    CAIRN_REQUIRE(is_written && mapped_weights != MAP_FAILED, "the weights' file cannot be made");
    return CAIRN_OK;
}

cairn_status begin_scenario(const scenario *self) {
    width = self->width;
    if (width == 0)
        return CAIRN_OK;
    CAIRN_TRY(cairn_set_queue_mode(0));
    CAIRN_TRY(cairn_default_stream(&stream));
    for (int layer = 0; layer < LAYERS; layer++) {
        for (int64_t i = 0; i < width * width; i++)
            host[i] = weight_at(layer, i);
        CAIRN_TRY(cairn_tensor_allocate(stream, CAIRN_FLOAT32, 2, (int64_t[]){width, width},
                                        &weights[layer]));
        CAIRN_TRY(cairn_tensor_write(stream, &weights[layer], host, (size_t)(width * width) * 4));
    }
    return cairn_set_queue_mode(self->queue_mode);
}

cairn_status check_weights(void) {
    CAIRN_TRY(cairn_default_stream(&stream));
    for (int layer = 0; layer < LAYERS && width > 0; layer++) {
        CAIRN_TRY(cairn_tensor_read(stream, &weights[layer], host, (size_t)(width * width) * 4));
        for (int64_t i = 0; i < width * width; i++)
            CAIRN_REQUIRE(host[i] == weight_at(layer, i), "layer %d's weights have changed", layer);
    }
    return CAIRN_OK;
}

cairn_status end_scenario(void) {
    for (int layer = 0; layer < LAYERS; layer++)
        cairn_buffer_free(weights[layer].buffer);
    const cairn_setting none[] = {
        {"ram", NULL}, {"spill_dir", NULL}, {"disk_dir", NULL}, {"spill_to", NULL}, {"peer", NULL}};
    CAIRN_TRY(cairn_placement_configure(none, CAIRN_LENGTH(none), NULL, NULL));
    return cairn_memory_empty_cache();
}

/* Errors that later ops have met by now follow from the first, which is the one returned. */
cairn_status run_scenario(const scenario *self, uint64_t *digest) {
    char message[CAIRN_MESSAGE_SIZE];
    memset(&made, 0, sizeof made);
    cairn_status status = cairn_generator_create(1, &made.generator);
    if (status == CAIRN_OK)
        status = self->work();
    snprintf(message, sizeof message, "%s", cairn_last_error());
    cairn_task_update_cancel();
    cairn_external_event_destroy(made.external);
    cairn_task_group_release(made.group);
    cairn_graph_destroy(made.graph);
    cairn_session_destroy(made.session);
    cairn_model_close(made.model);
    cairn_synchronize();
    cairn_synchronize();
    end_samples(&made.samples);
    while (made.count > 0)
        cairn_buffer_free(made.buffers[--made.count]);
    if (made.side)
        cairn_stream_destroy(made.side);
    if (made.profile)
        cairn_profile_stop(made.profile);
    cairn_event_destroy(made.event);
    cairn_generator_destroy(made.generator);
    *digest = made.digest;
    return status == CAIRN_OK ? status : CAIRN_FAIL(status, "%s", message);
}

static cairn_status layer(const cairn_tensor *weight, cairn_tensor *x) {
    cairn_tensor y;
    MAKE(&y, CAIRN_FLOAT32, ROWS, width);
    CAIRN_TRY(cairn_matmul(stream, &y, x, weight, NULL, 1, 0));
    const cairn_value pair[] = {cairn_tensor_value(&y), cairn_tensor_value(x)};
    CAIRN_TRY(cairn_map(stream, CAIRN_ADD, &y, pair, 2));
    CAIRN_TRY(cairn_map(stream, CAIRN_GELU, &y, pair, 1));
    *x = y;
    return CAIRN_OK;
}

/* Has the opcodes of a language model, at any width, and frees its temporaries. */
static cairn_status model(const cairn_tensor *out) {
    const int before = made.count;
    cairn_tensor x, picks, order, mixed;
    MAKE(&x, CAIRN_FLOAT32, ROWS, width);
    MAKE(&picks, CAIRN_INT64, ROWS);
    CAIRN_TRY(cairn_integers(stream, made.generator, &picks, 0, width - 1));
    CAIRN_TRY(cairn_take(stream, &x, &weights[0], 0, &picks, 1, 0));
    for (int i = 0; i < LAYERS; i++)
        CAIRN_TRY(layer(&weights[i], &x));
    CAIRN_TRY(cairn_dropout(stream, made.generator, &x, NULL, &x, 0.25));
    CAIRN_TRY(run_opaque_ops(stream, x));
    MAKE(&mixed, CAIRN_FLOAT32, 1, 1, ROWS, width);
    cairn_tensor heads = mixed;
    heads.buffer = x.buffer;
    CAIRN_TRY(cairn_attention_forward(
        stream, NULL, &(cairn_attention){&heads, &heads, &heads, .scale = 1, .out = &mixed}));
    heads = mixed;
    MAKE(&mixed, CAIRN_FLOAT32, 1, 1, ROWS, width);
    CAIRN_TRY(attend_to_pages(stream, &mixed, &heads, &weights[0], &picks));
    x.buffer = mixed.buffer;
    MAKE(&order, CAIRN_INT64, ROWS, width);
    CAIRN_TRY(cairn_sort(stream, NULL, &order, &x, 1, true));
    CAIRN_TRY(cairn_scan(stream, CAIRN_SUM, out, &x, 1));
    CAIRN_TRY(cairn_scatter(stream, out, &x, 1, &order, CAIRN_INDEX_ACCUMULATE));
    CAIRN_TRY(cairn_softmax(stream, CAIRN_LOG_SOFTMAX, out, out, 1));
    while (made.count > before)
        cairn_buffer_free(made.buffers[--made.count]);
    return CAIRN_OK;
}

cairn_status start_up(void) {
    char path[PATH_MAX];
    cairn_tensor x;
    snprintf(path, sizeof path, "%s/trace.json", scratch_folder);
    CAIRN_TRY(cairn_profile_start(path, &made.profile));
    CAIRN_TRY(cairn_default_stream(&stream));
    MAKE(&x, CAIRN_FLOAT32, 500, 500);
    CAIRN_TRY(cairn_normal(stream, made.generator, &x, 0, 1));
    return take_in(&x);
}

cairn_status run_eagerly(void) {
    cairn_tensor out, pinned;
    CAIRN_TRY(cairn_default_stream(&stream));
    MAKE(&out, CAIRN_FLOAT32, ROWS, width);
    CAIRN_TRY(model(&out));
    CAIRN_TRY(cairn_event_create(true, &made.event));
    CAIRN_TRY(cairn_event_record(made.event, stream));
    CAIRN_TRY(cairn_stream_create(&made.side));
    CAIRN_TRY(cairn_stream_wait_event(made.side, made.event));
    CAIRN_TRY(cairn_buffer_record_stream(out.buffer, made.side));
    pinned = out;
    CAIRN_TRY(cairn_buffer_allocate_pinned(cairn_buffer_size(out.buffer), &pinned.buffer));
    made.buffers[made.count++] = pinned.buffer;
    CAIRN_TRY(cairn_copy(made.side, &pinned, &out));
    CAIRN_TRY(cairn_synchronize());
    return take_in(&pinned);
}

cairn_status capture_and_replay(void) {
    char path[PATH_MAX];
    cairn_tensor out;
    CAIRN_TRY(cairn_stream_create(&made.side));
    stream = made.side;
    MAKE(&out, CAIRN_FLOAT32, ROWS, width);
    CAIRN_TRY(cairn_graph_create(&made.graph));
    CAIRN_TRY(cairn_graph_begin(made.graph, stream, 0, CAIRN_CAPTURE_GLOBAL));
    CAIRN_TRY(model(&out));
    CAIRN_TRY(cairn_graph_end(made.graph, stream));
    for (int i = 0; i < 2; i++) {
        CAIRN_TRY(cairn_graph_replay(made.graph, stream));
        CAIRN_TRY(take_in(&out));
    }
    snprintf(path, sizeof path, "%s/graph.json", scratch_folder);
    return cairn_graph_dump(made.graph, CAIRN_DUMP_JSON, path);
}

static cairn_status capture_a_group(const cairn_tensor *x, const cairn_tensor *y) {
    CAIRN_TRY(cairn_graph_create(&made.graph));
    CAIRN_TRY(cairn_graph_begin(made.graph, made.side, 0, CAIRN_CAPTURE_GLOBAL));
    CAIRN_TRY(cairn_normal(made.side, made.generator, x, 0, 1));
    CAIRN_TRY(cairn_external_event_submit(made.side, CAIRN_EVENT_WAIT, made.external));
    CAIRN_TRY(cairn_task_group_begin(made.side));
    CAIRN_TRY(cairn_copy(made.side, y, x));
    CAIRN_TRY(cairn_task_group_end(made.side, &made.group));
    return cairn_graph_end(made.graph, made.side);
}

cairn_status update_a_held_replay(void) {
    cairn_tensor x, y;
    CAIRN_TRY(cairn_default_stream(&stream));
    CAIRN_TRY(cairn_stream_create(&made.side));
    CAIRN_TRY(cairn_external_event_create(&made.external));
    CAIRN_TRY(cairn_event_create(false, &made.event));
    MAKE(&x, CAIRN_FLOAT32, ROWS, width);
    MAKE(&y, CAIRN_FLOAT32, ROWS, width);
    CAIRN_TRY(capture_a_group(&x, &y));
    CAIRN_TRY(cairn_graph_replay(made.graph, stream));
    cairn_tensor later = y;
    CAIRN_TRY(layer(&weights[1], &later));
    CAIRN_TRY(cairn_event_record(made.event, stream));
    CAIRN_TRY(cairn_task_update_begin(made.side, made.group));
    CAIRN_TRY(cairn_matmul(made.side, &y, &x, &weights[0], NULL, 1, 0));
    CAIRN_TRY(cairn_task_update_end(made.side));
    CAIRN_TRY(cairn_external_event_submit(made.side, CAIRN_EVENT_RECORD, made.external));
    CAIRN_TRY(cairn_event_synchronize(made.event));
    return take_in(&later);
}

cairn_status trace_and_call(void) {
    cairn_tensor traced, out;
    CAIRN_TRY(cairn_default_stream(&stream));
    MAKE(&traced, CAIRN_FLOAT32, ROWS, width);
    MAKE(&out, CAIRN_FLOAT32, ROWS, width);
    CAIRN_TRY(cairn_graph_create(&made.graph));
    CAIRN_TRY(cairn_graph_begin_trace(made.graph, stream));
    CAIRN_TRY(model(&traced));
    CAIRN_TRY(
        cairn_graph_end_trace(made.graph, (cairn_buffer *[]){traced.buffer, weights[1].buffer}, 2));
    const cairn_binding arguments[] = {{out.buffer, 0}, {weights[2].buffer, 0}};
    CAIRN_TRY(cairn_graph_call(made.graph, stream, arguments, 2));
    return take_in(&out);
}

/* The weights are as large as the budget, so each pass must load some. */
static cairn_status page_to(const char *tier, const char *setting, const char *place) {
    const cairn_setting settings[] = {{"ram", "12M"}, {"spill_to", tier}, {setting, place}};
    return cairn_placement_configure(settings, CAIRN_LENGTH(settings), NULL, NULL);
}

cairn_status page_eagerly(void) {
    CAIRN_TRY(page_to("NVME_MMAP", "spill_dir", scratch_folder));
    return run_eagerly();
}

cairn_status page_replays(void) {
    CAIRN_TRY(page_to("DISK", "disk_dir", scratch_folder));
    return capture_and_replay();
}

cairn_status page_to_a_peer(void) {
    CAIRN_TRY(page_to("NETWORK_PEER", "peer", peer_address));
    return run_eagerly();
}

/* Of four experts that lie in a file, two are chosen. */
static cairn_status multiply_by_experts(const cairn_tensor *x, cairn_tensor *out) {
    enum { EXPERTS = 4 };
    cairn_tensor experts[EXPERTS], ends;
    cairn_buffer *stack = NULL;
    const int64_t height = width / EXPERTS;
    CAIRN_TRY(cairn_buffer_from_file(stream, weights_path, HEADER, sizeof host, &stack));
    made.buffers[made.count++] = stack;
    for (int64_t i = 0; i < EXPERTS; i++)
        experts[i] = (cairn_tensor){stack, i * height * width, CAIRN_FLOAT32,
                                    2,     {width, height},    {1, width}};
    MAKE(&ends, CAIRN_INT32, EXPERTS);
    MAKE(out, CAIRN_FLOAT32, ROWS, height);
    CAIRN_TRY(
        cairn_tensor_write(stream, &ends, (int32_t[]){0, 3, 3, ROWS}, EXPERTS * sizeof(int32_t)));
    return cairn_grouped_matmul(stream, out, x, experts, NULL, &ends);
}

cairn_status read_in_place(void) {
    enum { SMALL = 12 };
    cairn_tensor at_once, narrow, wide, x, out, small[SMALL];
    CAIRN_TRY(cairn_placement_configure(&(cairn_setting){"ram", NULL}, 1, NULL, NULL));
    MAKE(&at_once, CAIRN_FLOAT32, width / 4, width);
    CAIRN_TRY(cairn_tensor_write(stream, &at_once, mapped_weights + HEADER, sizeof host / 4));
    CAIRN_TRY(take_in(&at_once));
    CAIRN_TRY(page_to("NVME_MMAP", "spill_dir", scratch_folder));
    for (int i = 0; i < SMALL; i++) {
        MAKE(&small[i], CAIRN_FLOAT32, 100);
        CAIRN_TRY(cairn_fill(stream, &small[i], cairn_integer_value(i)));
    }
    MAKE(&narrow, CAIRN_BFLOAT16, width, width);
    MAKE(&wide, CAIRN_FLOAT32, width, width);
    CAIRN_TRY(cairn_tensor_write(stream, &narrow, mapped_weights + HEADER, sizeof host / 2));
    CAIRN_TRY(cairn_copy(stream, &wide, &narrow));
    CAIRN_TRY(cairn_tensor_slice(&wide, 0, 0, ROWS, &x));
    CAIRN_TRY(multiply_by_experts(&x, &out));
    CAIRN_TRY(take_in(&out));
    CAIRN_TRY(cairn_placement_release_file(weights_path));
    CAIRN_TRY(take_in(&wide));
    CAIRN_TRY(cairn_placement_configure(&(cairn_setting){"ram", "2M"}, 1, NULL, NULL));
    CAIRN_TRY(take_in(&x)); /* which evicts the small tensors */
    return take_in(&small[SMALL / 2]);
}

/* The file's bytes pass for blocks, whose halves change places. One weight is read at once, and
 * the other when it is needed. */
cairn_status read_gguf(void) {
    const int64_t rows = 64;
    const cairn_gguf_source source = {"blocks", GGUF_Q4_0, HEADER, rows};
    const cairn_gguf_run runs[] = {{0, rows / 2, 1}, {rows / 2, 0, 1}};
    const cairn_gguf_tensor tensor = {weights_path, &source, 1, 1,    rows,
                                      width,        runs,    2, NULL, true};
    cairn_quantized weight = {.format = cairn_gguf_blocks[GGUF_Q4_0].format, rows, width};
    cairn_tensor x, out;
    CAIRN_TRY(cairn_placement_configure(&(cairn_setting){"ram", NULL}, 1, NULL, NULL));
    MAKE(&x, CAIRN_BFLOAT16, rows, width);
    CAIRN_TRY(cairn_gguf_load_widened(stream, &x, &tensor));
    CAIRN_TRY(page_to("NVME_MMAP", "spill_dir", scratch_folder));
    MAKE(&weight.packed, CAIRN_UINT8, rows / CAIRN_PANEL_ROWS,
         cairn_panel_bytes(&weight.format, width));
    MAKE(&out, CAIRN_FLOAT32, rows, rows);
    CAIRN_TRY(cairn_gguf_load_packed(stream, &weight.packed, &tensor, CAIRN_CHUNK));
    CAIRN_TRY(cairn_quantized_matmul(stream, &out, &x, &weight, NULL, NULL));
    return take_in(&out);
}

/* A transpose goes through temporaries, a line is sorted in runs, and attention is split along its
 * keys. */
cairn_status stage_large_operands(void) {
    enum { SIDE = 1536, HEAD = 64, KEYS = SIDE * SIDE / HEAD, LINE = 200000 };
    cairn_tensor x, y, order, out;
    const cairn_setting settings[] = {{"ram", "8M"}, {"spill_dir", scratch_folder}};
    CAIRN_TRY(cairn_placement_configure(settings, CAIRN_LENGTH(settings), NULL, NULL));
    MAKE(&x, CAIRN_FLOAT32, SIDE, SIDE);
    MAKE(&y, CAIRN_FLOAT32, SIDE, SIDE);
    MAKE(&order, CAIRN_INT64, LINE);
    MAKE(&out, CAIRN_FLOAT32, 1, 1, 1, HEAD);
    const cairn_tensor turned = {x.buffer, 0, CAIRN_FLOAT32, 2, {SIDE, SIDE}, {1, SIDE}};
    const cairn_tensor line = {y.buffer, 0, CAIRN_FLOAT32, 1, {LINE}, {SIDE * SIDE / LINE}};
    cairn_tensor query = out;
    query.buffer = weights->buffer;
    cairn_tensor key = cairn_view_dense(CAIRN_FLOAT32, 4, (int64_t[]){1, 1, KEYS, HEAD});
    key.buffer = y.buffer;
    const cairn_attention attention = {
        .query = &query, .key = &key, .value = &key, .scale = 0x1p-22, .out = &out};
    CAIRN_TRY(cairn_arange(stream, &x, cairn_integer_value(0), cairn_integer_value(1)));
    CAIRN_TRY(cairn_copy(stream, &y, &turned));
    CAIRN_TRY(cairn_sort(stream, NULL, &order, &line, 0, true));
    CAIRN_TRY(cairn_attention_forward(stream, made.generator, &attention));
    CAIRN_TRY(take_in(&order));
    return take_in(&out);
}

cairn_status move_by_hand(void) {
    uint64_t address = 0;
    CAIRN_TRY(
        cairn_placement_configure(&(cairn_setting){"spill_dir", scratch_folder}, 1, NULL, NULL));
    CAIRN_TRY(cairn_buffer_unpin(weights[0].buffer));
    CAIRN_TRY(take_in(&weights[0])); /* which brings it back from wherever a fault left it */
    for (cairn_tier tier = CAIRN_RAM_WARM; tier <= CAIRN_DISK + CAIRN_HAVE_ZSTD; tier++)
        CAIRN_TRY(cairn_buffer_demote(weights[0].buffer, tier, NULL));
    CAIRN_TRY(cairn_buffer_promote(weights[0].buffer, CAIRN_NVME_MMAP, NULL));
    CAIRN_TRY(cairn_buffer_pin(weights[0].buffer, NULL));
    CAIRN_TRY(cairn_buffer_tier_address(weights[0].buffer, &address));
    return take_in(&weights[0]);
}

static cairn_status begin_every_opcode(cairn_tensor *x, cairn_tensor *y) {
    CAIRN_TRY(cairn_default_stream(&stream));
    MAKE(x, CAIRN_FLOAT32, SAMPLE_ROWS, SAMPLE_WIDTH);
    MAKE(y, CAIRN_FLOAT32, SAMPLE_ROWS, SAMPLE_WIDTH);
    CAIRN_TRY(cairn_normal(stream, made.generator, x, 0, 1));
    return begin_samples(&made.samples, stream);
}

cairn_status replay_every_opcode(void) {
    cairn_tensor x, y;
    CAIRN_TRY(begin_every_opcode(&x, &y));
    CAIRN_TRY(cairn_graph_create(&made.graph));
    CAIRN_TRY(cairn_graph_begin_trace(made.graph, stream));
    CAIRN_TRY(run_every_opcode(&made.samples, &y, &x));
    CAIRN_TRY(cairn_graph_end_trace(made.graph, NULL, 0));
    CAIRN_TRY(cairn_graph_replay(made.graph, stream));
    return take_in(&y);
}

cairn_status queue_every_opcode(void) {
    cairn_tensor x, y;
    CAIRN_TRY(begin_every_opcode(&x, &y));
    CAIRN_TRY(run_every_opcode(&made.samples, &y, &x));
    return take_in(&y);
}

/* The ops must load their weights, which are too small for the budget to evict. */
cairn_status page_every_opcode(void) {
    cairn_tensor x, y;
    CAIRN_TRY(page_to("NVME_MMAP", "spill_dir", scratch_folder));
    CAIRN_TRY(begin_every_opcode(&x, &y));
    CAIRN_TRY(cairn_synchronize());
    for (int i = 0; i < made.samples.made_count; i++)
        CAIRN_TRY(cairn_buffer_demote(made.samples.made[i], CAIRN_NVME_MMAP, NULL));
    CAIRN_TRY(run_every_opcode(&made.samples, &y, &x));
    return take_in(&y);
}

/* The last samples have indices, draws and state. The second call of each sees the first's. */
cairn_status save_and_call_a_model(void) {
    char path[PATH_MAX];
    cairn_named_tensor x = {"x", weights[0]};
    cairn_named_tensor y = {.name = "y"};
    x.tensor.shape[0] = SAMPLE_ROWS;
    x.tensor.shape[1] = SAMPLE_WIDTH;
    snprintf(path, sizeof path, "%s/model", scratch_folder);
    MAKE(&y.tensor, CAIRN_FLOAT32, SAMPLE_ROWS, SAMPLE_WIDTH);
    CAIRN_TRY(begin_samples(&made.samples, stream));
    CAIRN_TRY(save_samples(&made.samples, path, SAMPLE_INDEXED, SAMPLE_COUNT - SAMPLE_INDEXED));
    CAIRN_TRY(cairn_model_open(stream, path, &made.model));
    CAIRN_TRY(cairn_session_create(made.model, stream, &made.session));
    for (int call = 2 * SAMPLE_INDEXED; call < 2 * SAMPLE_COUNT; call++) {
        const cairn_entry *entry = NULL;
        CAIRN_TRY(cairn_model_find(made.model, sample_name(call / 2), &x, 1, &entry));
        CAIRN_TRY(cairn_session_call(made.session, stream, entry, &x, 1, &y, 1));
        CAIRN_TRY(take_in(&y.tensor));
    }
    return CAIRN_OK;
}

cairn_status page_a_model(void) {
    CAIRN_TRY(page_to("NVME_MMAP", "spill_dir", scratch_folder));
    return save_and_call_a_model();
}
