/* Model files from C: what is saved gives eager's bits, and what is not sound is refused. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "samples.h"
#include "support.h"

#include "fuzz/damage.h"

enum { ROWS = SAMPLE_ROWS, WIDTH = SAMPLE_WIDTH };

static char folder[] = "/var/tmp/cairn-model-XXXXXX";
static char path[sizeof folder + 8];
static samples all;
static cairn_model *model;
static cairn_session *session;

static cairn_named_tensor random_x(void) {
    return (cairn_named_tensor){"x", normal(CAIRN_FLOAT32, SHAPE(ROWS, WIDTH))};
}

static cairn_named_tensor empty_y(void) {
    return (cairn_named_tensor){"y", empty(CAIRN_FLOAT32, SHAPE(ROWS, WIDTH))};
}

static void open_model(void) {
    OK(cairn_model_open(stream, path, &model));
    OK(cairn_session_create(model, stream, &session));
}

static void close_model(void) {
    cairn_session_destroy(session);
    cairn_model_close(model);
    session = NULL;
    model = NULL;
}

static int start_model_test(void **state) {
    start_test(state);
    OK(begin_samples(&all, stream));
    OK(save_samples(&all, path, 0, SAMPLE_COUNT));
    return 0;
}

static int end_model_test(void **state) {
    close_model();
    end_samples(&all);
    return end_placed_test(state);
}

static cairn_status call(cairn_session *own, cairn_stream *on, sample which,
                         const cairn_named_tensor *x, const cairn_named_tensor *y) {
    const cairn_entry *entry = NULL;
    CAIRN_TRY(cairn_model_find(model, sample_name(which), x, 1, &entry));
    return cairn_session_call(own, on, entry, x, 1, y, 1);
}

static const double *eager(sample which, const cairn_named_tensor *x) {
    const cairn_tensor y = empty_y().tensor;
    OK(run_sample(&all, which, &y, &x->tensor));
    return values_of(&y);
}

/* The state and the generator move on in both. */
static void expect_eager_bits(void) {
    for (int round = 0; round < 3; round++) {
        const cairn_named_tensor x = random_x();
        const cairn_named_tensor y = empty_y();
        for (sample which = 0; which < SAMPLE_COUNT; which++) {
            OK(call(session, stream, which, &x, &y));
            CLOSE(&y.tensor, eager(which, &x), 0);
        }
    }
}

TEST(every_opcode_gives_eagers_bits) {
    open_model();
    expect_eager_bits();
}

TEST(so_it_does_under_a_budget_after_the_file_is_deleted) {
    CONFIGURE({"ram", "16M"}, {"spill_dir", folder});
    open_model();
    assert_int_equal(unlink(path), 0);
    expect_eager_bits();
}

TEST(entry_points_are_listed) {
    open_model();
    for (sample which = 0; which < SAMPLE_COUNT; which++) {
        const cairn_entry *entry = cairn_model_entry(model, (int)which);
        assert_string_equal(entry->name, sample_name(which));
        assert_true(entry->input_count == 1 && entry->output_count == 1);
        assert_string_equal(entry->inputs->name, "x");
        assert_string_equal(entry->outputs->name, "y");
        assert_true(cairn_view_has_shape(&entry->outputs->tensor, SHAPE(ROWS, WIDTH)));
    }
    assert_null(cairn_model_entry(model, SAMPLE_COUNT));
    assert_null(cairn_model_entry(model, -1));
    const cairn_model_facts facts = cairn_model_describe(model);
    assert_true(facts.draws && facts.state_count == 1);
    assert_int_equal(facts.state_bytes, SAMPLE_SIZE * sizeof(float));
}

TEST(tensors_may_have_any_layout_and_overlap) {
    const cairn_named_tensor x = random_x();
    cairn_named_tensor turned = {"x", transposed(empty(CAIRN_FLOAT32, SHAPE(WIDTH, ROWS)), 0, 1)};
    cairn_named_tensor y = {"y", sliced(empty(CAIRN_FLOAT32, SHAPE(ROWS, 50)), 1, 3, WIDTH)};
    open_model();
    OK(cairn_copy(stream, &turned.tensor, &x.tensor));
    OK(call(session, stream, SAMPLE_PRODUCTS, &turned, &y));
    const double *expected = eager(SAMPLE_PRODUCTS, &x);
    CLOSE(&y.tensor, expected, 0);

    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(ROWS, WIDTH), &y.tensor));
    OK(cairn_copy(stream, &y.tensor, &x.tensor));
    OK(call(session, stream, SAMPLE_PRODUCTS, &(cairn_named_tensor){"x", y.tensor}, &y));
    CLOSE(&y.tensor, expected, 0);
    cairn_buffer_free(y.tensor.buffer);
}

TEST(state_starts_as_it_was_saved) {
    const cairn_named_tensor x = random_x();
    const cairn_named_tensor y = empty_y();
    eager(SAMPLE_COUNTS, &x);
    OK(save_samples(&all, path, SAMPLE_COUNTS, 1));
    const double *twice = eager(SAMPLE_COUNTS, &x);
    open_model();
    for (int i = 0; i < 2; i++) {
        OK(call(session, stream, SAMPLE_COUNTS, &x, &y));
        cairn_session_destroy(session);
        CLOSE(&y.tensor, twice, 0);
        OK(cairn_session_create(model, stream, &session));
    }
}

enum { THREADS = 3, ROUNDS = 2 };

typedef struct client {
    pthread_t thread;
    cairn_named_tensor x, y[ROUNDS][SAMPLE_COUNT];
    cairn_status status;
} client;

static void *be_client(void *context) {
    client *self = context;
    cairn_stream *own = NULL;
    cairn_session *mine = NULL;
    self->status = cairn_stream_create(&own);
    if (self->status == CAIRN_OK)
        self->status = cairn_session_create(model, own, &mine);
    for (int i = 0; i < ROUNDS * SAMPLE_COUNT && self->status == CAIRN_OK; i++)
        self->status = call(mine, own, i % SAMPLE_COUNT, &self->x,
                            &self->y[i / SAMPLE_COUNT][i % SAMPLE_COUNT]);
    cairn_session_destroy(mine);
    if (self->status == CAIRN_OK)
        self->status = cairn_stream_synchronize(own);
    cairn_stream_destroy(own);
    return NULL;
}

/* They race to compile each entry point. */
TEST(threads_have_sessions_of_their_own) {
    client clients[THREADS];
    const cairn_named_tensor x = random_x();
    open_model();
    for (client *own = clients; own < clients + THREADS; own++) {
        own->x = x;
        for (int i = 0; i < ROUNDS * SAMPLE_COUNT; i++)
            own->y[i / SAMPLE_COUNT][i % SAMPLE_COUNT] = empty_y();
    }
    OK(cairn_synchronize());
    for (client *own = clients; own < clients + THREADS; own++)
        assert_int_equal(pthread_create(&own->thread, NULL, be_client, own), 0);
    for (client *own = clients; own < clients + THREADS; own++)
        pthread_join(own->thread, NULL);
    for (int i = 0; i < ROUNDS * SAMPLE_COUNT; i++) {
        const double *expected = eager(i % SAMPLE_COUNT, &x);
        for (client *own = clients; own < clients + THREADS; own++) {
            OK(own->status);
            CLOSE(&own->y[i / SAMPLE_COUNT][i % SAMPLE_COUNT].tensor, expected, 0);
        }
    }
}

TEST(wrong_tensors_are_refused_and_change_no_state) {
    const cairn_named_tensor x = random_x();
    const cairn_named_tensor y = empty_y();
    const cairn_tensor narrow = sliced(x.tensor, 1, 0, 5);
    const cairn_tensor integers = empty(CAIRN_INT32, SHAPE(ROWS, WIDTH));
    cairn_tensor outside = x.tensor;
    outside.offset += 1000;
    const struct {
        cairn_named_tensor tensors[2];
        int count;
        const char *text;
    } wrong[] = {{{{"z", x.tensor}}, 1, "no input \"z\""},
                 {{{NULL, x.tensor}}, 1, "NULL"},
                 {{{"x", narrow}}, 1, "float32 [8, 32], not float32 [8, 5]"},
                 {{{"x", integers}}, 1, "not int32"},
                 {{{"x", outside}}, 1, "outside its buffer"},
                 {{x, x}, 2, "twice"},
                 {{x}, 0, "missing"}};
    open_model();
    const cairn_entry *entry = cairn_model_entry(model, SAMPLE_COUNTS);
    for (int i = 0; i < CAIRN_LENGTH(wrong); i++)
        REFUSED(cairn_session_call(session, stream, entry, wrong[i].tensors, wrong[i].count, &y, 1),
                wrong[i].text);
    REFUSED(call(session, stream, SAMPLE_COUNTS, &x, &x), "no output \"x\"");
    REFUSED(call(session, stream, SAMPLE_COUNTS, &x, &(cairn_named_tensor){"y", outside}),
            "outside its buffer");
    const cairn_entry copy = *entry;
    REFUSED(cairn_session_call(session, stream, &copy, &x, 1, &y, 1), "not one of");
    REFUSED(cairn_model_find(model, "train", &x, 1, &entry), "no entry point \"train\"");
    OK(call(session, stream, SAMPLE_COUNTS, &x, &y));
    CLOSE(&y.tensor, values_of(&x.tensor), 0);
}

static cairn_bytes read_model(void) {
    cairn_bytes bytes;
    assert_true(cairn_read_file(path, SIZE_MAX, &bytes));
    return bytes;
}

static cairn_status open_bytes(char *data, size_t size) {
    unlink(path);
    const int file = open(path, O_WRONLY | O_CREAT, 0600);
    assert_true(cairn_write_all(file, (cairn_bytes){data, size}));
    close(file);
    return cairn_model_open(stream, path, &model);
}

/* Every one of the first and last bytes, and a sample of the rest. */
static size_t next_place(size_t at, size_t size) {
    return at + (at < 24 || at + 600 > size ? 1 : at < 1200 ? 7 : 499);
}

TEST(a_cut_or_lengthened_file_is_refused) {
    const cairn_bytes sound = read_model();
    for (size_t size = 0; size < sound.size; size = next_place(size, sound.size + 590))
        FAILS(open_bytes(sound.data, size), CAIRN_INVALID_DATA, "cut short");
    FAILS(open_bytes(sound.data, sound.size - 1), CAIRN_INVALID_DATA, "cut short");
    OK(open_bytes(sound.data, sound.size));
    close_model();
    assert_int_equal(truncate(path, (off_t)sound.size + 1), 0);
    FAILS(cairn_model_open(stream, path, &model), CAIRN_INVALID_DATA, "too long");
    free(sound.data);
}

TEST(a_flipped_bit_is_found) {
    const cairn_bytes sound = read_model();
    for (size_t at = 0; at < sound.size; at = next_place(at, sound.size + 590)) {
        sound.data[at] = (char)(sound.data[at] ^ 1 << at % 8);
        const cairn_status status = open_bytes(sound.data, sound.size);
        FAILS(status, status == CAIRN_UNSUPPORTED ? status : CAIRN_INVALID_DATA, path);
        sound.data[at] = (char)(sound.data[at] ^ 1 << at % 8);
    }
    free(sound.data);
}

TEST(under_a_budget_a_damaged_weight_is_found_when_it_is_read) {
    const cairn_named_tensor x = random_x();
    const cairn_named_tensor y = empty_y();
    const cairn_bytes bytes = read_model();
    bytes.data[bytes.size - 1] ^= 1;
    CONFIGURE({"ram", "16M"}, {"spill_dir", folder});
    cairn_status status = open_bytes(bytes.data, bytes.size);
    free(bytes.data);
    if (status == CAIRN_OK)
        status = cairn_session_create(model, stream, &session);
    for (sample which = 0; status == CAIRN_OK && which < SAMPLE_COUNT; which++) {
        status = call(session, stream, which, &x, &y);
        status = status == CAIRN_OK ? cairn_stream_synchronize(stream) : status;
    }
    FAILS(status, CAIRN_INVALID_DATA, "is damaged");
}

TEST(a_newer_file_or_another_kind_is_refused) {
    static const char key[] = "_version\":\"";
    const cairn_bytes bytes = read_model();
    char *version = memmem(bytes.data, bytes.size, key, strlen(key));
    assert_non_null(version);
    version[strlen(key)] = '9';
    FAILS(open_bytes(bytes.data, bytes.size), CAIRN_UNSUPPORTED, "version 9");
    memset(bytes.data, 0x7F, sizeof(uint64_t));
    FAILS(open_bytes(bytes.data, bytes.size), CAIRN_INVALID_DATA, "header of at most");
    free(bytes.data);

    OK(cairn_tensors_save(stream, path, &(cairn_named_tensor){"weights", all.weights}, 1));
    FAILS(cairn_model_open(stream, path, &model), CAIRN_INVALID_DATA, "no model in it");
    assert_int_not_equal(cairn_model_open(stream, folder, &model), CAIRN_OK);
    assert_int_equal(unlink(path), 0);
    assert_int_not_equal(cairn_model_open(stream, path, &model), CAIRN_OK);
    assert_int_equal(mkfifo(path, 0600), 0);
    assert_int_not_equal(cairn_model_open(stream, path, &model), CAIRN_OK);
    assert_int_equal(unlink(path), 0);
}

static cairn_status open_with_word(model_parts *parts, int place, int64_t word) {
    const int64_t old = parts->words[place];
    parts->words[place] = word;
    put_together(parts, path, NULL);
    parts->words[place] = old;
    return cairn_model_open(stream, path, &model);
}

/* Its one buffer is state, with no tensor. */
TEST(an_inconsistent_table_is_refused_though_its_checksums_are_right) {
    enum { OFFSET = 1, BUFFERS, NAME_LENGTH, SIZE = 5, IS_STATE, PROGRAMS = 8 };
    static const struct {
        int place;
        int64_t word;
        const char *text;
    } edits[] = {{OFFSET, 3, "multiple of 4"},
                 {BUFFERS, (1 << 18) + 1, "from 0 to 262144"},
                 {BUFFERS, 1 << 18, "ends too soon"},
                 {NAME_LENGTH, 5, "its length"},
                 {SIZE, 8, "outside its buffer"},
                 {SIZE, INT64_MAX, "a buffer's size"},
                 {IS_STATE, 0, "writes an input or a weight"},
                 {PROGRAMS, -1, "the number of programs"}};
    static model_parts parts;
    OK(save_samples(&all, path, SAMPLE_COUNTS, 1));
    take_apart(path, &parts);
    for (int i = 0; i < CAIRN_LENGTH(edits); i++)
        FAILS(open_with_word(&parts, edits[i].place, edits[i].word), CAIRN_INVALID_DATA,
              edits[i].text);
    parts.word_count++;
    FAILS(open_with_word(&parts, OFFSET, 0), CAIRN_INVALID_DATA, "goes on after");
    parts.word_count--;
    OK(open_with_word(&parts, SIZE, INT64_C(1) << 40));
    cairn_memory_set_limit(CAIRN_ALL_DEVICES, 1 << 30);
    FAILS(cairn_session_create(model, stream, &session), CAIRN_OUT_OF_MEMORY, "out of memory");
    cairn_memory_set_limit(CAIRN_ALL_DEVICES, SIZE_MAX);
    cairn_header_clear(&parts.header);
}

static const char *do_nothing(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count, (void)context;
    return NULL;
}

static cairn_status save_one_op(const char *name, bool calls_host) {
    const cairn_operand written = {all.state, CAIRN_WRITE};
    cairn_traced_entry traced = {.entry.name = name};
    OK(cairn_graph_create(&traced.graph));
    OK(cairn_graph_begin_trace(traced.graph, stream));
    OK(calls_host ? cairn_host_call(stream, "print", &written, 1, do_nothing, NULL)
                  : cairn_fill(stream, &all.state, cairn_integer_value(1)));
    OK(cairn_graph_end_trace(traced.graph, NULL, 0));
    const cairn_status status = cairn_model_save(stream, path, &traced, 1, NULL, 0);
    cairn_graph_destroy(traced.graph);
    return status;
}

TEST(a_failed_save_leaves_the_file_whole) {
    char long_name[2000] = "";
    memset(long_name, 'a', sizeof long_name - 1);
    FAILS(save_one_op("forward", true), CAIRN_UNSUPPORTED, "print");
    REFUSED(save_one_op(long_name, false), "length");
    assert_int_equal(entries_in(folder), 1);
    open_model();
    assert_non_null(cairn_model_entry(model, SAMPLE_COUNT - 1));
}

#define MODEL_CASE(name) cmocka_unit_test_setup_teardown(name, start_model_test, end_model_test)

int main(void) {
    const struct CMUnitTest tests[] = {
        MODEL_CASE(a_failed_save_leaves_the_file_whole),
        MODEL_CASE(every_opcode_gives_eagers_bits),
        MODEL_CASE(so_it_does_under_a_budget_after_the_file_is_deleted),
        MODEL_CASE(entry_points_are_listed),
        MODEL_CASE(tensors_may_have_any_layout_and_overlap),
        MODEL_CASE(state_starts_as_it_was_saved),
        MODEL_CASE(threads_have_sessions_of_their_own),
        MODEL_CASE(wrong_tensors_are_refused_and_change_no_state),
        MODEL_CASE(a_cut_or_lengthened_file_is_refused),
        MODEL_CASE(a_flipped_bit_is_found),
        MODEL_CASE(under_a_budget_a_damaged_weight_is_found_when_it_is_read),
        MODEL_CASE(an_inconsistent_table_is_refused_though_its_checksums_are_right),
        MODEL_CASE(a_newer_file_or_another_kind_is_refused)};
    if (!mkdtemp(folder))
        return 1;
    snprintf(path, sizeof path, "%s/model", folder);
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    remove_tree(folder);
    return failed;
}
