/* Moves, pins, eviction and faults, on the file tiers. */
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "memory/pager/pager.h"
#include "memory/stores/address.h"
#include "memory/stores/cuda.h"
#include "memory/stores/store.h"
#include "support.h"

enum { MIB = 1 << 20, MIB_FLOATS = MIB / 4 };

#define REFUSED_AS(why, call, text)                                                                \
    do {                                                                                           \
        cairn_verdict verdict;                                                                     \
        FAILS(call, CAIRN_REFUSED, text);                                                          \
        assert_int_equal(verdict, CAIRN_VERDICT_##why);                                            \
    } while (0)

TEST(a_buffer_goes_down_every_tier_and_its_neighbours_stay) {
    static const int64_t lengths[] = {1, 1021, 700001, 1600003};
    for (int i = 0; i < CAIRN_LENGTH(lengths); i++) {
        cairn_tensor below = normal(CAIRN_FLOAT32, SHAPE(lengths[i]));
        cairn_tensor x = normal(CAIRN_BFLOAT16, SHAPE(lengths[i]));
        const double *expected[] = {values_of(&below), values_of(&x)};
        const void *address = cairn_buffer_address(x.buffer);
        for (cairn_tier tier = CAIRN_RAM_WARM; tier <= CAIRN_DISK_COMPRESSED; tier++) {
            cairn_verdict verdict;
            OK(cairn_buffer_demote(x.buffer, tier, &verdict));
            assert_int_equal(verdict, CAIRN_VERDICT_DEMOTED);
            assert_int_equal(tier_of(&x), tier);
            assert_int_equal(tier_of(&below), CAIRN_RAM_HOT);
            assert_int_equal(bytes_in(tier), cairn_buffer_size(x.buffer));
        }
        OK(cairn_buffer_promote(x.buffer, CAIRN_NVME_MMAP, NULL));
        OK(cairn_buffer_promote(x.buffer, CAIRN_RAM_HOT, NULL));
        assert_int_equal(bytes_in(CAIRN_NVME_MMAP) + bytes_in(CAIRN_DISK_COMPRESSED), 0);
        assert_ptr_equal(cairn_buffer_address(x.buffer), address);
        CLOSE(&below, expected[0], 0);
        CLOSE(&x, expected[1], 0);
    }
}

TEST(refusals_give_their_verdict_and_change_nothing) {
    CONFIGURE({"ram", "8M"}, {"budgets", "DISK=1M, RAM_WARM=1M"});
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(2L * MIB_FLOATS));
    cairn_tensor large = normal(CAIRN_FLOAT32, SHAPE(9L * MIB_FLOATS));
    OK(cairn_buffer_pin(x.buffer, NULL));
    REFUSED_AS(REFUSED_HOTLOCK, cairn_buffer_demote(x.buffer, CAIRN_NVME_MMAP, &verdict), "pinned");
    REFUSED_AS(NO_BUDGET, cairn_buffer_pin(large.buffer, &verdict), "smallest budget");
    FAILS(cairn_placement_configure(&(cairn_setting){"ram", "2M"}, 1, NULL, NULL),
          CAIRN_OUT_OF_MEMORY, "smallest budget that would do is 4 MiB");
    OK(cairn_buffer_unpin(x.buffer));
    REFUSED_AS(INVALID, cairn_buffer_promote(x.buffer, CAIRN_DISK, &verdict), "no hotter");
    REFUSED_AS(INVALID, cairn_buffer_demote(x.buffer, CAIRN_RAM_HOT, &verdict), "no colder");
    REFUSED_AS(INVALID, cairn_buffer_demote(x.buffer, (cairn_tier)8, &verdict), "not a tier");
    REFUSED_AS(NO_BUDGET, cairn_buffer_demote(x.buffer, CAIRN_DISK, &verdict), "DISK has no room");
    REFUSED_AS(NO_BUDGET, cairn_buffer_demote(x.buffer, CAIRN_RAM_WARM, &verdict), "no room");
    if (cairn_cuda_find_gpu(0, &(int){0}) == CAIRN_REFUSED)
        REFUSED_AS(NO_BUDGET, cairn_buffer_promote(x.buffer, CAIRN_VRAM_HOT, &verdict), "no GPU");
    REFUSED(cairn_buffer_pin(NULL, NULL), "device memory");
    cairn_operand open = {x, CAIRN_READ};
    OK(cairn_host_begin(stream, &open, 1));
    REFUSED_AS(REFUSED_HOTLOCK, cairn_buffer_demote(x.buffer, CAIRN_NVME_MMAP, &verdict), "host");
    OK(cairn_host_end("test", &open, 1, CAIRN_HOST_ACCESSED));
    assert_int_equal(tier_of(&x), CAIRN_RAM_HOT);
    assert_int_equal(bytes_in(CAIRN_DISK), 0);
}

TEST(warm_buffers_leave_first_and_pinned_ones_never) {
    CONFIGURE({"ram", "16M"});
    cairn_tensor tensors[3];
    for (int i = 0; i < 3; i++)
        tensors[i] = normal(CAIRN_FLOAT32, SHAPE(4L * MIB_FLOATS - 128));
    OK(cairn_buffer_pin(tensors[0].buffer, NULL));
    OK(cairn_buffer_demote(tensors[2].buffer, CAIRN_RAM_WARM, NULL));
    cairn_tensor more = normal(CAIRN_FLOAT32, SHAPE(6L * MIB_FLOATS - 128));
    OK(cairn_synchronize());
    assert_int_equal(tier_of(&tensors[1]), CAIRN_RAM_HOT);
    assert_int_equal(tier_of(&tensors[2]), CAIRN_NVME_MMAP);
    more = normal(CAIRN_FLOAT32, SHAPE(40L * MIB_FLOATS));
    OK(cairn_synchronize());
    assert_int_equal(tier_of(&tensors[0]), CAIRN_RAM_HOT);
    assert_int_equal(tier_of(&more), CAIRN_NVME_MMAP);
}

TEST(a_buffer_pinned_in_a_spill_file_is_read_in_place) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(600001));
    const double *expected = values_of(&x);
    uint64_t address = 0;
    OK(cairn_buffer_demote(x.buffer, CAIRN_NVME_MMAP, NULL));
    OK(cairn_buffer_pin(x.buffer, NULL));
    for (int round = 0; round < 2; round++) {
        OK(cairn_buffer_tier_address(x.buffer, &address));
        const float *mapped =
            (const float *)address + x.offset; // NOLINT(performance-no-int-to-ptr)
        for (int i = 0; i < 600001; i += 1000)
            assert_true(mapped[i] == (round ? 2 : expected[i]));
        OK(cairn_fill(stream, &x, cairn_integer_value(2)));
        assert_int_equal(tier_of(&x), CAIRN_NVME_MMAP);
    }
}

static cairn_status read_float(const cairn_tensor *tensor, float *out) {
    cairn_tensor last = sliced(*tensor, 0, tensor->shape[0] - 1, 1);
    return cairn_tensor_read(stream, &last, out, sizeof *out);
}

/* Each round writes some of them, so that bundles are replaced while others still use them. */
TEST(small_tensors_leave_and_return_in_bundles) {
    enum { COUNT = 1500, ROUNDS = 3 };
    static cairn_tensor tensors[COUNT];
    for (cairn_tier tier = CAIRN_DISK; tier <= CAIRN_DISK + CAIRN_HAVE_ZSTD; tier++) {
        CONFIGURE({"ram", "6M"}, {"spill_to", cairn_tier_name(tier)});
        for (int64_t i = 0; i < COUNT; i++)
            OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(1 + i * 37 % 5000), &tensors[i]));
        for (int round = 0; round < ROUNDS; round++)
            for (int i = 0; i < COUNT; i += 1 + round * round * 20)
                OK(cairn_fill(stream, &tensors[i], cairn_integer_value(i + round)));
        OK(cairn_synchronize());
        assert_int_equal(tier_of(&tensors[COUNT / 2]), tier);
        OK(cairn_buffer_promote(tensors[COUNT / 2].buffer, CAIRN_NVME_MMAP, NULL));
        for (int i = 0; i < COUNT; i++) {
            float value = 0;
            OK(read_float(&tensors[i], &value));
            assert_int_equal(value, i + (i % 81 == 0 ? 2 : i % 21 == 0));
            cairn_buffer_free(tensors[i].buffer);
        }
    }
}

enum { LAYERS = 32, WIDTH = 1024, CYCLES = 4 };

static void run_layers(cairn_stream *on, const cairn_tensor *weights, const cairn_tensor *pair) {
    for (int i = 0; i < LAYERS; i++)
        OK(cairn_matmul(on, &pair[(i + 1) % 2], &pair[i % 2], &weights[i], NULL, 0.03, 0));
}

/* LRU would load all 128 MiB in each cycle. No policy can load less than 64. */
TEST(a_cycle_loads_little_more_than_what_does_not_fit) {
    CONFIGURE({"ram", "64M"});
    cairn_tensor weights[LAYERS];
    const cairn_tensor pair[] = {normal(CAIRN_FLOAT32, SHAPE(1, WIDTH)),
                                 normal(CAIRN_FLOAT32, SHAPE(1, WIDTH))};
    for (int i = 0; i < LAYERS; i++)
        weights[i] = normal(CAIRN_FLOAT32, SHAPE(WIDTH - 1, WIDTH + 1));
    for (int i = 0; i < LAYERS; i++) {
        weights[i].shape[0] = weights[i].shape[1] = WIDTH;
        weights[i].strides[0] = WIDTH - 1;
    }
    cairn_graph *graph = NULL;
    cairn_stream *side = NULL;
    OK(cairn_graph_create(&graph));
    OK(cairn_stream_create(&side));
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
    run_layers(side, weights, pair);
    OK(cairn_graph_end(graph, side));
    for (int way = 0; way < 3; way++) {
        uint64_t loaded = 0;
        OK(cairn_set_queue_mode(way > 0));
        for (int cycle = -2; cycle < CYCLES; cycle++) {
            if (cycle == 0)
                loaded = cairn_placement_count(CAIRN_BYTES_LOADED);
            if (way == 2)
                OK(cairn_graph_replay(graph, stream));
            else
                run_layers(stream, weights, pair);
            OK(cairn_synchronize());
        }
        loaded = cairn_placement_count(CAIRN_BYTES_LOADED) - loaded;
        assert_in_range(loaded / CYCLES, 64 * MIB, 88 * MIB);
    }
    cairn_graph_destroy(graph);
    OK(cairn_stream_destroy(side));
}

TEST(queued_ops_are_fetched_for_while_the_stream_is_busy) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(MIB_FLOATS));
    cairn_tensor y = empty(CAIRN_FLOAT32, SHAPE(MIB_FLOATS));
    OK(cairn_buffer_demote(x.buffer, CAIRN_DISK, NULL));
    uint64_t before = cairn_placement_count(CAIRN_BYTES_PREFETCHED);
    gate held;
    gate_close(&held, stream);
    OK(cairn_copy(stream, &y, &x));
    for (int waits = 0; tier_of(&x) != CAIRN_RAM_HOT && waits < 60000; waits++)
        usleep(1000);
    uint64_t early = cairn_placement_count(CAIRN_BYTES_PREFETCHED) - before;
    gate_open(&held);
    OK(cairn_synchronize());
    assert_int_equal(early, cairn_buffer_size(x.buffer));
}

TEST(a_freed_buffer_serves_its_queued_ops_after_its_block_is_reused) {
    CONFIGURE({"ram", "8M"});
    cairn_tensor sums = empty(CAIRN_FLOAT64, SHAPE(6));
    gate held;
    gate_close(&held, stream);
    for (int i = 0; i < 6; i++) {
        cairn_tensor own;
        cairn_tensor sum = sliced(sums, 0, i, 1);
        OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE((12L - i) * MIB_FLOATS), &own));
        OK(cairn_fill(stream, &own, cairn_integer_value(i + 1)));
        OK(cairn_reduce(stream, CAIRN_MEAN, &sum, &own));
        cairn_buffer_free(own.buffer);
    }
    gate_open(&held);
    CLOSE(&sums, ((double[]){1, 2, 3, 4, 5, 6}), 0);
    assert_int_equal(bytes_in(CAIRN_NVME_MMAP) / MIB, 0);
}

static const char *do_nothing(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count, (void)context;
    return NULL;
}

TEST(an_op_that_cannot_fit_names_a_budget_that_does) {
    CONFIGURE({"ram", "4M"});
    cairn_operand whole = {normal(CAIRN_FLOAT32, SHAPE(11L * MIB_FLOATS)), CAIRN_READ_WRITE};
    FAILS(cairn_host_call(stream, "whole", &whole, 1, do_nothing, NULL), CAIRN_OUT_OF_MEMORY,
          "smallest budget that would do is 12 MiB");
    FAILS(cairn_host_begin(stream, &whole, 1), CAIRN_OUT_OF_MEMORY, "would do is 12 MiB");
    CONFIGURE({"ram", "12 MiB"});
    OK(cairn_host_call(stream, "whole", &whole, 1, do_nothing, NULL));
}

static void limit_file_size(rlim_t bytes) {
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &limit), 0);
    limit.rlim_cur = bytes < limit.rlim_max ? bytes : limit.rlim_max;
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

TEST(a_full_disk_loses_nothing) {
    CONFIGURE({"ram", "8M"});
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(5L * MIB_FLOATS));
    cairn_tensor y = empty(CAIRN_FLOAT32, SHAPE(5L * MIB_FLOATS));
    const double *expected = values_of(&x);
    limit_file_size(0);
    cairn_status demoted = cairn_buffer_demote(x.buffer, CAIRN_DISK, NULL);
    bool is_named = strstr(cairn_last_error(), "DISK: cannot write a spill file in") &&
                    strstr(cairn_last_error(), "File too large");
    cairn_status queued = cairn_copy(stream, &y, &x);
    cairn_status finished = cairn_synchronize();
    bool is_explained = strstr(cairn_last_error(), "Cannot evict to NVME_MMAP") != NULL;
    const double *got[] = {values_of(&x), values_of(&y)};
    limit_file_size(RLIM_INFINITY);
    assert_true(demoted == CAIRN_SYSTEM_ERROR && is_named);
    assert_true(queued == CAIRN_OK && finished == CAIRN_SYSTEM_ERROR && is_explained);
    for (int i = 0; i < 2; i++)
        assert_memory_equal(got[i], expected, 5L * MIB_FLOATS * sizeof(double));
    assert_int_equal(bytes_in(CAIRN_DISK), 0);
    CONFIGURE({"ram", "8M"});
    assert_true(cairn_placement_count(CAIRN_RESIDENT_BYTES) <= 8L * MIB);
}

TEST(an_op_that_runs_at_once_fails_unchanged_when_the_tiers_are_full) {
    CONFIGURE({"ram", "4M"}, {"budgets", "NVME_MMAP=0"});
    OK(cairn_set_queue_mode(0));
    cairn_tensor x;
    cairn_tensor y;
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(4L * MIB_FLOATS), &x));
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(4L * MIB_FLOATS), &y));
    OK(cairn_fill(stream, &x, cairn_integer_value(3)));
    FAILS(cairn_fill(stream, &y, cairn_integer_value(4)), CAIRN_OUT_OF_MEMORY,
          "NVME_MMAP: its budget of 0.0 MiB is used up");
    assert_true(values_of(&x)[4L * MIB_FLOATS - 1] == 3);
    cairn_buffer_free(x.buffer);
    OK(cairn_fill(stream, &y, cairn_integer_value(4)));
    cairn_buffer_free(y.buffer);
}

/* Opens the spill file that this process has in the folder. */
static int open_spill_file(const char *folder) {
    DIR *files = opendir("/proc/self/fd");
    int found = -1;
    for (const struct dirent *entry = files ? readdir(files) : NULL; entry;
         entry = readdir(files)) {
        char target[PATH_MAX] = "";
        struct stat facts;
        if (found < 0 && readlinkat(dirfd(files), entry->d_name, target, sizeof target - 1) > 0 &&
            strstr(target, folder) && fstatat(dirfd(files), entry->d_name, &facts, 0) == 0 &&
            facts.st_size > 0)
            found = openat(dirfd(files), entry->d_name, O_RDWR);
    }
    if (files)
        closedir(files);
    assert_true(found >= 0);
    return found;
}

TEST(damaged_or_missing_bytes_are_never_used) {
    for (int round = 0; round < 4; round++) {
        char folder[] = "spill-XXXXXX";
        assert_non_null(mkdtemp(folder));
        CONFIGURE({"spill_dir", folder});
        cairn_tier tier = round % 2 ? CAIRN_DISK_COMPRESSED : CAIRN_NVME_MMAP;
        cairn_tensor x;
        cairn_tensor y = empty(CAIRN_FLOAT32, SHAPE(100000));
        OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(100000), &x));
        OK(cairn_normal(stream, generator, &x, 0, 1));
        OK(cairn_buffer_demote(x.buffer, tier, NULL));
        int file = open_spill_file(folder);
        struct stat facts;
        assert_int_equal(fstat(file, &facts), 0);
        assert_true(facts.st_nlink == 0 && (facts.st_mode & 077) == 0);
        assert_true(round < 2 ? pwrite(file, "damage", 6, 50000) == 6 : ftruncate(file, 0) == 0);
        close(file);
        assert_int_equal(rmdir(folder), 0);
        OK(cairn_copy(stream, &y, &x));
        FAILS(cairn_synchronize(), CAIRN_INVALID_DATA, round < 2 ? "damaged" : "missing");
        FAILS(cairn_host_begin(stream, &(cairn_operand){y, CAIRN_READ}, 1), CAIRN_INVALID_DATA,
              cairn_tier_name(tier));
        OK(cairn_fill(stream, &x, cairn_integer_value(1)));
        assert_true(values_of(&x)[50000] == 1);
        cairn_buffer_free(x.buffer);
    }
}

TEST(a_matmul_survives_the_loss_of_its_epilogues_input) {
    char folder[] = "spill-XXXXXX";
    assert_non_null(mkdtemp(folder));
    CONFIGURE({"spill_dir", folder});
    cairn_tensor a = normal(CAIRN_FLOAT32, SHAPE(300, 16));
    cairn_tensor b = normal(CAIRN_FLOAT32, SHAPE(16, 300));
    cairn_tensor lost;
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(300, 300), &lost));
    OK(cairn_normal(stream, generator, &lost, 0, 1));
    cairn_tensor product = empty(CAIRN_FLOAT32, SHAPE(300, 300));
    cairn_tensor sum = empty(CAIRN_FLOAT32, SHAPE(300, 300));
    OK(cairn_matmul(stream, &product, &a, &b, NULL, 1, 0));
    const double *expected = values_of(&product);
    OK(cairn_fill(stream, &product, cairn_integer_value(0)));

    cairn_graph *graph = NULL;
    cairn_stream *side = NULL;
    cairn_value terms[] = {cairn_tensor_value(&product), cairn_tensor_value(&lost)};
    OK(cairn_stream_create(&side));
    OK(cairn_graph_create(&graph));
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
    OK(cairn_matmul(side, &product, &a, &b, NULL, 1, 0));
    OK(cairn_map(side, CAIRN_ADD, &sum, terms, 2));
    OK(cairn_graph_end(graph, side));

    OK(cairn_buffer_demote(lost.buffer, CAIRN_NVME_MMAP, NULL));
    int file = open_spill_file(folder);
    assert_int_equal(ftruncate(file, 0), 0);
    close(file);
    assert_int_equal(rmdir(folder), 0);
    cairn_status status = cairn_graph_replay(graph, stream);
    FAILS(status == CAIRN_OK ? cairn_synchronize() : status, CAIRN_INVALID_DATA, "missing");
    CLOSE(&product, expected, 0);
    FAILS(cairn_host_begin(stream, &(cairn_operand){sum, CAIRN_READ}, 1), CAIRN_INVALID_DATA,
          "missing");
    cairn_graph_destroy(graph);
    cairn_buffer_free(lost.buffer);
    OK(cairn_stream_destroy(side));
}

static void keep_warning(const char *message, void *context) {
    snprintf(context, CAIRN_MESSAGE_SIZE, "%s", message);
}

static uint64_t budget_for(const char *size) {
    cairn_tier_figures figures;
    CONFIGURE({"ram", size});
    OK(cairn_placement_figures(CAIRN_RAM_HOT, &figures));
    return figures.budget;
}

TEST(settings_are_read_as_people_type_them) {
    assert_int_equal(budget_for("2G"), 2048L * MIB);
    assert_int_equal(budget_for(" '1.5 GiB' "), 1536L * MIB);
    assert_int_equal(budget_for("512mb"), 512L * MIB);
    assert_int_equal(budget_for("50 %"), cairn_memory_total() / 2);
    static const cairn_setting bad[][2] = {
        {{"ram", "lots"}, {"such as 500M", NULL}},
        {{"ram", "-1G"}, {"such as", NULL}},
        {{"ram", "101%"}, {"such as", NULL}},
        {{"ram", "0"}, {"above 0", NULL}},
        {{"rom", "1G"}, {"no placement setting", NULL}},
        {{"spill_to", "RAM_WARM"}, {"outside RAM", NULL}},
        {{"spill_to", "tape"}, {"not a tier", NULL}},
        {{"spill_to", "NETWORK_PEER"}, {"no server is given", NULL}},
        {{"budgets", "DISK"}, {"like DISK=20G", NULL}},
        {{"peer", "rediss://host"}, {"no TLS", NULL}}};
    for (int i = 0; i < CAIRN_LENGTH(bad); i++)
        FAILS(cairn_placement_configure(bad[i], 1, NULL, NULL), CAIRN_BAD_SETTING, bad[i][1].name);
    FAILS(cairn_placement_configure(&(cairn_setting){"spill_dir", "/dev/null/x"}, 1, NULL, NULL),
          CAIRN_SYSTEM_ERROR, "NVME_MMAP: cannot make a spill file in /dev/null/x");
    assert_true(cairn_pager_is_on());
    assert_int_equal(budget_for("None"), UINT64_MAX);
    assert_false(cairn_pager_is_on());
    char warning[CAIRN_MESSAGE_SIZE] = "";
    OK(cairn_placement_configure(&(cairn_setting){"spill_dir", "/dev/shm"}, 1, keep_warning,
                                 warning));
    assert_non_null(strstr(warning, "tmpfs"));
}

static cairn_status parse(const char *text, cairn_address *out) {
    return cairn_parse_address(text, strlen(text), out);
}

TEST(a_peers_address_has_the_usual_parts) {
    cairn_address got;
    OK(parse("redis://me:p%2Cw@d@[::1]:7000/3?timeout=0.5", &got));
    assert_true(!strcmp(got.user, "me") && !strcmp(got.password, "p,w@d") &&
                !strcmp(got.host, "::1"));
    assert_true(got.port == 7000 && got.database == 3 && got.timeout == 0.5);
    OK(parse("localhost", &got));
    assert_true(!strcmp(got.host, "localhost") && got.port == 6379 && !*got.password);
    static const char *const bad[] = {
        "redis://", "redis://:secret@", "h:0",  "h:70000", "h:x", "[::1",
        "h/db",     "h?timeout=0",      "h?x=1"};
    for (int i = 0; i < CAIRN_LENGTH(bad); i++) {
        FAILS(parse(bad[i], &got), CAIRN_BAD_SETTING, "should be like");
        assert_null(strstr(cairn_last_error(), "secret"));
    }
}

enum { WORKERS = 3, ROUNDS = 12, COUNTERS = 3 * MIB_FLOATS / 2 };

/* Gives NULL, or why it failed. */
static void *count_up(void *context) {
    const cairn_tensor *x = context;
    cairn_stream *own = NULL;
    const cairn_value terms[] = {cairn_tensor_value(x), cairn_integer_value(1)};
    cairn_status status = cairn_stream_create(&own);
    for (int i = 0; status == CAIRN_OK && i < ROUNDS; i++) {
        status = cairn_map(own, CAIRN_ADD, x, terms, 2);
        if (status == CAIRN_OK && i % 3 == 0)
            status = cairn_stream_synchronize(own);
    }
    if (status == CAIRN_OK)
        status = cairn_stream_destroy(own);
    return status == CAIRN_OK ? NULL : strdup(cairn_last_error());
}

TEST(streams_moves_and_budgets_may_all_change_at_once) {
    cairn_tensor tensors[WORKERS];
    pthread_t threads[WORKERS];
    for (int i = 0; i < WORKERS; i++) {
        tensors[i] = empty(CAIRN_FLOAT32, SHAPE(2, COUNTERS));
        OK(cairn_fill(stream, &tensors[i], cairn_integer_value(i)));
    }
    OK(cairn_stream_synchronize(stream));
    for (int i = 0; i < WORKERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, count_up, &tensors[i]), 0);
    for (int round = 0; round < ROUNDS; round++) {
        CONFIGURE({"ram", round % 2 ? "6M" : "8M"});
        cairn_status status =
            cairn_buffer_demote(tensors[round % WORKERS].buffer, CAIRN_DISK, NULL);
        assert_true(status == CAIRN_OK || status == CAIRN_REFUSED);
    }
    for (int i = 0; i < WORKERS; i++) {
        void *failure = NULL;
        pthread_join(threads[i], &failure);
        assert_string_equal(failure ? failure : "", "");
        const double *values = values_of(&tensors[i]);
        for (int k = 0; k < 2 * COUNTERS; k += 997)
            assert_true(values[k] == i + ROUNDS);
    }
}

MAIN(PLACED(a_buffer_goes_down_every_tier_and_its_neighbours_stay),
     PLACED(refusals_give_their_verdict_and_change_nothing),
     PLACED(warm_buffers_leave_first_and_pinned_ones_never),
     PLACED(a_buffer_pinned_in_a_spill_file_is_read_in_place),
     PLACED(small_tensors_leave_and_return_in_bundles),
     PLACED(a_cycle_loads_little_more_than_what_does_not_fit),
     PLACED(queued_ops_are_fetched_for_while_the_stream_is_busy),
     PLACED(a_freed_buffer_serves_its_queued_ops_after_its_block_is_reused),
     PLACED(an_op_that_cannot_fit_names_a_budget_that_does), PLACED(a_full_disk_loses_nothing),
     PLACED(an_op_that_runs_at_once_fails_unchanged_when_the_tiers_are_full),
     PLACED(damaged_or_missing_bytes_are_never_used),
     PLACED(a_matmul_survives_the_loss_of_its_epilogues_input),
     PLACED(settings_are_read_as_people_type_them), CASE(a_peers_address_has_the_usual_parts),
     PLACED(streams_moves_and_budgets_may_all_change_at_once))
