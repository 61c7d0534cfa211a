/* Tensors that are read from their own files. */
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support.h"

enum { MIB = 1 << 20, FILE_SIZE = 24 * MIB, HEADER = 1208 };

static char folder[] = "/var/tmp/cairn-origins-XXXXXX";
static char path[sizeof folder + 16], other[sizeof folder + 16];
static char contents[FILE_SIZE], seen[2 * FILE_SIZE];
static uint64_t counted[CAIRN_WAITING_NS + 1];

UNSANITIZED static void make_contents(void) {
    uint64_t state = 1;
    for (size_t i = 0; i < FILE_SIZE / 2; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        ((uint16_t *)contents)[i] = (uint16_t)(state >> 40 & 0xBFFF); /* no NaN as any float */
    }
}

static void write_file(const char *name, const char *bytes, size_t size) {
    int file = open(name, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    assert_int_equal(write(file, bytes, size), size);
    close(file);
}

static void overwrite(int64_t at) {
    int file = open(path, O_WRONLY);
    assert_int_equal(pwrite(file, "something else", 14, at), 14);
    close(file);
}

/* Since it was last asked. */
static uint64_t added(cairn_placement_counter counter) {
    uint64_t before = counted[counter];
    counted[counter] = cairn_placement_count(counter);
    return counted[counter] - before;
}

static void begin(const char *budget) {
    write_file(path, contents, FILE_SIZE);
    CONFIGURE({"ram", budget});
    added(CAIRN_BYTES_LOADED);
    added(CAIRN_BYTES_STORED);
}

static cairn_tensor from_file(int64_t offset, int64_t size) {
    cairn_tensor bytes = {NULL, 0, CAIRN_UINT8, 1, {size}, {1}};
    OK(cairn_buffer_from_file(stream, path, (uint64_t)offset, (size_t)size, &bytes.buffer));
    return bytes;
}

static cairn_tensor allocated(cairn_dtype dtype, int rank, const int64_t *shape) {
    cairn_tensor tensor;
    OK(cairn_tensor_allocate(stream, dtype, rank, shape, &tensor));
    return tensor;
}

static size_t size_of(const cairn_tensor *tensor) {
    return (size_t)cairn_view_count(tensor) * cairn_dtype_size(tensor->dtype);
}

static cairn_status read_back(cairn_tensor tensor) {
    return cairn_tensor_read(stream, &tensor, seen, size_of(&tensor));
}

static void expect_bytes(cairn_tensor tensor, int64_t offset) {
    OK(read_back(tensor));
    assert_int_equal(memcmp(seen, contents + offset, size_of(&tensor)), 0);
}

static char *map_file(int flags) {
    int file = open(path, O_RDWR);
    char *mapped = mmap(NULL, FILE_SIZE, PROT_READ | PROT_WRITE, flags, file, 0);
    close(file);
    assert_ptr_not_equal(mapped, MAP_FAILED);
    return mapped;
}

static cairn_tensor written_from(const char *data, cairn_dtype dtype, int rank,
                                 const int64_t *shape) {
    cairn_tensor tensor = allocated(dtype, rank, shape);
    OK(cairn_tensor_write(stream, &tensor, data, size_of(&tensor)));
    return tensor;
}

TEST(any_range_is_read_when_needed_and_never_spilled) {
    static const int64_t ranges[][2] = {
        {0, FILE_SIZE}, {HEADER, 20L * MIB + 3}, {4095, 2}, {FILE_SIZE - 70001, 70001}, {7, 0}};
    begin("8M");
    const int descriptors = entries_in("/proc/self/fd");
    for (int i = 0; i < CAIRN_LENGTH(ranges); i++) {
        cairn_tensor bytes = from_file(ranges[i][0], ranges[i][1]);
        assert_int_equal(added(CAIRN_BYTES_LOADED), 0);
        assert_int_equal(cairn_placement_count(CAIRN_BYTES_IN_FILES), ranges[i][1]);
        assert_int_equal(tier_of(&bytes), ranges[i][1] ? CAIRN_NVME_MMAP : CAIRN_RAM_HOT);
        for (int round = 0; round < 2; round++)
            expect_bytes(bytes, ranges[i][0]);
        assert_true(added(CAIRN_BYTES_LOADED) >= (uint64_t)ranges[i][1]);
        OK(cairn_synchronize());
        cairn_buffer_free(bytes.buffer);
    }
    assert_int_equal(added(CAIRN_BYTES_STORED), 0);
    assert_true(added(CAIRN_LOADING_NS) > 0 && added(CAIRN_WAITING_NS) > 0);
    assert_int_equal(entries_in("/proc/self/fd"), descriptors);
}

TEST(with_no_budget_the_file_is_read_at_once) {
    begin(NULL);
    cairn_tensor bytes = from_file(HEADER, 20L * MIB);
    write_file(path, "", 0);
    expect_bytes(bytes, HEADER);
    cairn_buffer_free(bytes.buffer);
}

TEST(bad_files_and_ranges_are_refused) {
    cairn_buffer *buffer = NULL;
    begin("8M");
    REFUSED(cairn_buffer_from_file(stream, path, 1, FILE_SIZE, &buffer), "cannot hold");
    REFUSED(cairn_buffer_from_file(stream, path, UINT64_MAX, 2, &buffer), "cannot hold");
    REFUSED(cairn_buffer_from_file(stream, path, 2, SIZE_MAX, &buffer), "cannot hold");
    REFUSED(cairn_buffer_from_file(stream, folder, 0, 1, &buffer), "not a regular file");
    REFUSED(cairn_buffer_from_file(stream, NULL, 0, 1, &buffer), "NULL");
    FAILS(cairn_buffer_from_file(stream, other, 0, 1, &buffer), CAIRN_SYSTEM_ERROR, "No such");
    assert_int_equal(mkfifo(other, 0600), 0);
    REFUSED(cairn_buffer_from_file(stream, other, 0, 1, &buffer), "not a regular file");
    OK(cairn_placement_release_file(other));
    unlink(other);
    assert_null(buffer);
}

TEST(a_write_moves_only_its_own_parts_and_leaves_the_file_alone) {
    begin("8M");
    cairn_tensor bytes = from_file(0, FILE_SIZE);
    cairn_tensor some = sliced(bytes, 0, 5L * MIB, 100);
    OK(cairn_fill(stream, &some, cairn_integer_value(7)));
    for (int round = 0; round < 2; round++) {
        OK(read_back(bytes));
        assert_true(seen[5L * MIB] == 7 && seen[5L * MIB + 99] == 7);
        memcpy(seen + 5L * MIB, contents + 5L * MIB, 100);
        assert_int_equal(memcmp(seen, contents, FILE_SIZE), 0);
    }
    assert_true(added(CAIRN_BYTES_STORED) <= 2L * MIB);
    cairn_buffer_free(bytes.buffer);
    bytes = from_file(0, FILE_SIZE);
    expect_bytes(bytes, 0);
    cairn_buffer_free(bytes.buffer);
}

TEST(a_file_may_be_linked_moved_protected_replaced_and_deleted) {
    begin("8M");
    cairn_tensor bytes = from_file(0, FILE_SIZE);
    for (int64_t step = 0; step < 6; step++) {
        usleep(20000);
        if (step == 4)
            write_file(path, "new", 3);
        assert_int_equal(step == 0   ? link(path, other)
                         : step == 1 ? unlink(other)
                         : step == 2 ? chmod(path, 0400)
                         : step == 5 ? unlink(other)
                                     : rename(path, other),
                         0);
        expect_bytes(sliced(bytes, 0, step * 4 * MIB, 4L * MIB), step * 4 * MIB);
    }
    expect_bytes(bytes, 0);
    cairn_buffer_free(bytes.buffer);
}

typedef enum change { WRITTEN, BACKDATED, CUT_SHORT, MAPPED_BEFORE, CHANGES } change;

TEST(a_file_that_changes_in_place_gives_an_error) {
    for (change how = WRITTEN; how < CHANGES; how++) {
        struct stat facts;
        begin("8M");
        char *shared = map_file(MAP_SHARED);
        shared[20L * MIB] = contents[20L * MIB];
        stat(path, &facts);
        cairn_tensor bytes = from_file(0, FILE_SIZE);
        if (how == MAPPED_BEFORE)
            shared[20L * MIB] ^= 1;
        else if (how == CUT_SHORT)
            assert_int_equal(truncate(path, MIB), 0);
        else
            overwrite(20L * MIB);
        if (how == BACKDATED)
            utimensat(AT_FDCWD, path, (struct timespec[]){facts.st_atim, facts.st_mtim}, 0);
        FAILS(read_back(bytes), CAIRN_INVALID_DATA, "changed in place");
        OK(cairn_fill(stream, &bytes, cairn_integer_value(1)));
        OK(read_back(bytes));
        munmap(shared, FILE_SIZE);
        cairn_buffer_free(bytes.buffer);
    }
}

TEST(what_was_read_before_a_change_is_known_by_its_checksum) {
    begin("8M");
    cairn_tensor bytes = from_file(0, FILE_SIZE);
    expect_bytes(bytes, 0);
    OK(cairn_buffer_demote(bytes.buffer, CAIRN_NVME_MMAP, NULL));
    assert_int_equal(added(CAIRN_BYTES_STORED), 0);
    overwrite(20L * MIB);
    expect_bytes(sliced(bytes, 0, 0, 16L * MIB), 0);
    FAILS(read_back(bytes), CAIRN_INVALID_DATA, "changed in place");
    cairn_buffer_free(bytes.buffer);
}

static atomic_bool has_released;

static void *release(void *status) {
    *(cairn_status *)status = cairn_placement_release_file(path);
    has_released = true;
    return NULL;
}

TEST(a_released_file_may_be_written) {
    pthread_t thread;
    cairn_status status = CAIRN_BAD_STATE;
    begin("8M");
    cairn_tensor bytes = from_file(HEADER, 20L * MIB);
    cairn_tensor freed = from_file(0, 6L * MIB);
    expect_bytes(sliced(bytes, 0, 0, MIB), HEADER);
    pthread_create(&thread, NULL, release, &status);
    cairn_buffer_free(freed.buffer);
    expect_bytes(bytes, HEADER);
    pthread_join(thread, NULL);
    OK(status);
    assert_int_equal(cairn_placement_count(CAIRN_BYTES_IN_FILES), 0);
    write_file(path, "", 0);
    expect_bytes(bytes, HEADER);
    cairn_buffer_free(bytes.buffer);
}

TEST(a_copy_that_is_made_during_a_release_is_released_too) {
    pthread_t thread;
    cairn_status status = CAIRN_BAD_STATE;
    begin("8M");
    cairn_tensor source = from_file(HEADER, MIB);
    cairn_tensor released_first = from_file(0, FILE_SIZE);
    cairn_tensor copy = allocated(CAIRN_UINT8, SHAPE(MIB));
    has_released = false;
    pthread_create(&thread, NULL, release, &status);
    while (cairn_placement_count(CAIRN_BYTES_IN_FILES) == FILE_SIZE + MIB && !has_released)
        sched_yield();
    OK(cairn_copy(stream, &copy, &source));
    pthread_join(thread, NULL);
    OK(status);
    write_file(path, "", 0);
    expect_bytes(copy, HEADER);
    cairn_buffer_free(source.buffer);
    cairn_buffer_free(released_first.buffer);
    cairn_buffer_free(copy.buffer);
}

TEST(it_moves_between_tiers_like_any_buffer) {
    begin("32M");
    cairn_tensor bytes = from_file(HEADER, 5L * MIB);
    OK(cairn_buffer_demote(bytes.buffer, CAIRN_DISK, NULL));
    cairn_tensor pinned = from_file(HEADER, 5L * MIB);
    OK(cairn_buffer_pin(pinned.buffer, NULL));
    write_file(path, "", 0);
    expect_bytes(bytes, HEADER);
    assert_int_equal(memcmp(cairn_buffer_address(pinned.buffer), contents + HEADER, 5L * MIB), 0);
    cairn_buffer_free(bytes.buffer);
    cairn_buffer_free(pinned.buffer);
}

TEST(a_copy_from_a_private_mapping_reads_nothing) {
    begin("8M");
    char *mapped = map_file(MAP_PRIVATE);
    cairn_tensor x = written_from(mapped + HEADER, CAIRN_FLOAT32, SHAPE(5, MIB));
    munmap(mapped, FILE_SIZE);
    assert_int_equal(cairn_placement_count(CAIRN_BYTES_IN_FILES), 20L * MIB);
    expect_bytes(x, HEADER);
    assert_int_equal(added(CAIRN_BYTES_STORED), 0);
    cairn_buffer_free(x.buffer);
}

TEST(a_mapping_that_is_shared_or_was_written_is_copied) {
    begin("8M");
    for (int is_shared = 0; is_shared < 2; is_shared++) {
        char *mapped = map_file(is_shared ? MAP_SHARED : MAP_PRIVATE);
        mapped[3L * MIB] = (char)~contents[3L * MIB];
        cairn_tensor x = written_from(mapped, CAIRN_UINT8, SHAPE(12L * MIB));
        assert_int_equal(cairn_placement_count(CAIRN_BYTES_IN_FILES), 0);
        OK(read_back(x));
        assert_true(seen[3L * MIB] != contents[3L * MIB]);
        assert_int_equal(memcmp(seen, mapped, 12L * MIB), 0);
        munmap(mapped, FILE_SIZE);
        cairn_buffer_free(x.buffer);
    }
}

/* As a loader builds a stack of experts, each of two matrices. */
TEST(stacking_joining_and_widening_keep_the_origins) {
    enum { EXPERTS = 9, LENGTH = 300004 };
    begin("8M");
    char *mapped = map_file(MAP_PRIVATE);
    for (cairn_dtype dtype = CAIRN_FLOAT16; dtype <= CAIRN_BFLOAT16; dtype++) {
        cairn_tensor results[2];
        for (int in_place = 0; in_place < 2; in_place++) {
            cairn_tensor halves[2], each[EXPERTS];
            added(CAIRN_BYTES_LOADED);
            for (int64_t half = 0; half < 2; half++) {
                for (int64_t i = 0; i < EXPERTS; i++)
                    each[i] = written_from((in_place ? mapped : contents) + HEADER +
                                               (2 * i + half) * 3 * LENGTH,
                                           dtype, SHAPE(1, LENGTH));
                halves[half] = allocated(dtype, SHAPE(EXPERTS, LENGTH));
                OK(cairn_concat(stream, &halves[half], each, EXPERTS, 0));
                for (int i = 0; i < EXPERTS; i++)
                    cairn_buffer_free(each[i].buffer);
            }
            results[in_place] = allocated(CAIRN_FLOAT32, SHAPE(EXPERTS, 2L * LENGTH));
            OK(cairn_concat(stream, &results[in_place], halves, 2, 1));
            OK(cairn_synchronize());
            cairn_buffer_free(halves[0].buffer);
            cairn_buffer_free(halves[1].buffer);
        }
        const size_t size = size_of(results);
        assert_int_equal(added(CAIRN_BYTES_LOADED), 0);
        assert_int_equal(cairn_placement_count(CAIRN_BYTES_IN_FILES), size);
        OK(cairn_tensor_read(stream, &results[0], seen + size, size));
        OK(read_back(results[1]));
        assert_int_equal(memcmp(seen, seen + size, size), 0);
        cairn_buffer_free(results[0].buffer);
        cairn_buffer_free(results[1].buffer);
    }
    munmap(mapped, FILE_SIZE);
}

TEST(a_copy_into_a_tensor_keeps_the_rest_of_it) {
    begin("16M");
    char *mapped = map_file(MAP_PRIVATE);
    for (int in_place = 0; in_place < 2; in_place++) {
        cairn_tensor x = written_from(in_place ? mapped : contents, CAIRN_UINT8, SHAPE(6L * MIB));
        cairn_tensor middle = sliced(x, 0, MIB + 5, 4L * MIB);
        expect_bytes(x, 0);
        OK(cairn_tensor_write(stream, &middle, mapped + 9L * MIB, 4L * MIB));
        expect_bytes(sliced(x, 0, 0, MIB + 5), 0);
        expect_bytes(middle, 9L * MIB);
        expect_bytes(sliced(x, 0, 5L * MIB + 5, MIB - 5), 5L * MIB + 5);
        cairn_buffer_free(x.buffer);
    }
    munmap(mapped, FILE_SIZE);
}

/* As autocast does with a weight at each step. */
TEST(a_tensor_that_is_only_ever_copied_comes_into_ram) {
    begin("32M");
    cairn_tensor weight = from_file(0, 4L * MIB);
    for (int step = 0; step < 5; step++) {
        cairn_tensor copy = allocated(CAIRN_UINT8, SHAPE(4L * MIB));
        OK(cairn_copy(stream, &copy, &weight));
        expect_bytes(copy, 0);
        cairn_buffer_free(copy.buffer);
    }
    assert_int_equal(added(CAIRN_BYTES_LOADED), 8L * MIB);
    cairn_buffer_free(weight.buffer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        PLACED(any_range_is_read_when_needed_and_never_spilled),
        PLACED(with_no_budget_the_file_is_read_at_once),
        PLACED(bad_files_and_ranges_are_refused),
        PLACED(a_write_moves_only_its_own_parts_and_leaves_the_file_alone),
        PLACED(a_file_may_be_linked_moved_protected_replaced_and_deleted),
        PLACED(a_file_that_changes_in_place_gives_an_error),
        PLACED(what_was_read_before_a_change_is_known_by_its_checksum),
        PLACED(a_released_file_may_be_written),
        PLACED(a_copy_that_is_made_during_a_release_is_released_too),
        PLACED(it_moves_between_tiers_like_any_buffer),
        PLACED(a_copy_from_a_private_mapping_reads_nothing),
        PLACED(a_mapping_that_is_shared_or_was_written_is_copied),
        PLACED(stacking_joining_and_widening_keep_the_origins),
        PLACED(a_copy_into_a_tensor_keeps_the_rest_of_it),
        PLACED(a_tensor_that_is_only_ever_copied_comes_into_ram)};
    if (!mkdtemp(folder))
        return 1;
    snprintf(path, sizeof path, "%s/weights", folder);
    snprintf(other, sizeof other, "%s/other", folder);
    make_contents();
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    remove_tree(folder);
    return failed;
}
