/* GGUF tensors as origins. The Python tests compare each type with the gguf package's values. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "gguf/blocks.h"
#include "gguf/origin.h"
#include "support.h"

enum { START = 96, FILE_BYTES = 6 << 20, COLUMNS = 512, HALF = 21, EXPERTS = 2 };

static char path[64];
static uint8_t contents[FILE_BYTES];

static void write_file(void) {
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(contents, 1, FILE_BYTES, file), FILE_BYTES);
    assert_int_equal(fclose(file), 0);
}

/* One bit of each odd byte is clear, so every scale and every float is finite. */
static int start_with_a_file(void **state) {
    uint32_t seed = 1;
    for (int i = 0; i < FILE_BYTES; i++) {
        seed = seed * 1664525 + 1013904223;
        contents[i] = (uint8_t)(seed >> 24) & (i % 2 ? 0xBF : 0xFF);
    }
    snprintf(path, sizeof path, "/var/tmp/cairn-test-%d.gguf", getpid());
    write_file();
    return start_test(state);
}

static int end_with_a_file(void **state) {
    unlink(path);
    return end_placed_test(state);
}

/* Each expert has its rows of one source, and then those of another backwards. */
static cairn_gguf_tensor fused(int type) {
    static cairn_gguf_source sources[2];
    static const cairn_gguf_run runs[] = {
        {0, 0, 1}, {HALF, 3L * HALF - 1, -1}, {2L * HALF, HALF, 1}, {3L * HALF, 4L * HALF - 1, -1}};
    sources[0] = (cairn_gguf_source){"gate", type, START + (1 << 20), (int64_t)EXPERTS * HALF};
    sources[1] = (cairn_gguf_source){"up", type, START, (int64_t)EXPERTS * HALF};
    return (cairn_gguf_tensor){path, sources, 2, EXPERTS, 2L * HALF, COLUMNS, runs, 4, NULL, false};
}

/* The whole file as one matrix. */
static cairn_gguf_tensor large(int type) {
    static cairn_gguf_source source;
    static const cairn_gguf_run run = {0, 0, 1};
    const int64_t rows = (FILE_BYTES - START) / cairn_gguf_row_bytes(type, COLUMNS);
    source = (cairn_gguf_source){"table", type, START, rows};
    return (cairn_gguf_tensor){path, &source, 1, 1, rows, COLUMNS, &run, 1, NULL, true};
}

static cairn_quantized room_for(const cairn_gguf_tensor *tensor, int group) {
    cairn_quantized weight = {.rows = tensor->rows, .columns = tensor->columns};
    int64_t shape[2];
    assert_true(cairn_gguf_packed_format(tensor->sources->type, &weight.format));
    weight.format.group = group;
    OK(cairn_packed_shape(&weight.format, weight.rows, weight.columns, shape));
    weight.packed = empty(CAIRN_UINT8, SHAPE(tensor->matrices * shape[0], shape[1]));
    return weight;
}

TEST(rows_come_from_where_their_runs_say) {
    const cairn_gguf_tensor tensor = fused(GGUF_Q8_0);
    cairn_tensor out = empty(CAIRN_FLOAT64, SHAPE(EXPERTS, 2, HALF, COLUMNS));
    OK(cairn_gguf_load_widened(stream, &out, &tensor));
    double *expected = zeros(cairn_view_count(&out));
    for (int64_t i = 0; i < cairn_view_count(&out); i++) {
        const int64_t row = i / COLUMNS % HALF, is_up = i / COLUMNS / HALF % 2;
        const int64_t number = i / COLUMNS / HALF / 2 * HALF + (is_up ? HALF - 1 - row : row);
        const uint8_t *block =
            contents + tensor.sources[is_up].start + (number * COLUMNS + i % COLUMNS) / 32 * 34;
        expected[i] = maths_from_f16(half_at(block)) * (double)(int8_t)block[2 + i % 32];
    }
    CLOSE(&out, expected, 0);
}

static void expect_packed_as_widened(const cairn_gguf_tensor *tensor, int group) {
    cairn_quantized weight = room_for(tensor, group);
    cairn_tensor widened = empty(CAIRN_FLOAT32, SHAPE(EXPERTS, tensor->rows, COLUMNS));
    OK(cairn_gguf_load_packed(stream, &weight.packed, tensor, group));
    OK(cairn_gguf_load_widened(stream, &widened, tensor));
    const double *expected = values_of(&widened);
    const cairn_tensor stack = weight.packed;
    for (int64_t expert = 0; expert < EXPERTS; expert++) {
        cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(tensor->rows, COLUMNS));
        const int64_t panels = stack.shape[0] / EXPERTS;
        weight.packed = sliced(stack, 0, expert * panels, panels);
        OK(cairn_dequantize(stream, &out, &weight, NULL));
        CLOSE(&out, expected + expert * tensor->rows * COLUMNS, 0);
    }
}

TEST(panels_hold_the_values_of_the_blocks) {
    int64_t order[COLUMNS];
    for (int64_t i = 0; i < COLUMNS; i++)
        order[i] = (i / 64 * 3 + 1) % 8 * 64 + i % 64;
    cairn_weight_format format;
    for (int type = -1; type <= GGUF_TYPE_COUNT; type++) {
        if (!cairn_gguf_packed_format(type, &format))
            continue;
        cairn_gguf_tensor tensor = fused(type);
        expect_packed_as_widened(&tensor, format.group);
        tensor.column_order = order;
        expect_packed_as_widened(&tensor, (int)cairn_min(format.group, 64));
    }
}

/* The buffers start with different bytes, so one that is left unwritten shows. */
static void expect_ranges_of_the_whole(cairn_gguf_tensor tensor, cairn_dtype dtype) {
    cairn_origin *origin;
    int64_t size;
    const int group = cairn_gguf_blocks[tensor.sources->type].format.group;
    OK(cairn_gguf_open(&tensor, dtype, group, &origin, &size));
    char *whole = calloc(1, (size_t)size);
    OK(origin->read(origin, 0, size, whole));
    const int64_t cuts[] = {0, 1, 8, size / 3, size / 3 + 5, size / 2, size - 1, size, size};
    for (int i = 1; i < CAIRN_LENGTH(cuts); i++) {
        const size_t length = (size_t)(cuts[i] - cuts[i - 1]);
        char *part = memset(malloc(length + 2), 0x55, length + 2);
        OK(origin->read(origin, cuts[i - 1], (int64_t)length, part + 1));
        assert_true(memcmp(part + 1, whole + cuts[i - 1], length) == 0);
        assert_true(part[0] == 0x55 && part[length + 1] == 0x55);
        free(part);
    }
    REFUSED(origin->read(origin, size - 1, 2, whole), "has no 2 bytes");
    free(whole);
    cairn_origin_drop(origin);
}

TEST(any_range_is_a_part_of_the_whole) {
    for (int type = 0; type < GGUF_TYPE_COUNT; type++) {
        if (cairn_gguf_blocks[type].is_packable)
            expect_ranges_of_the_whole(fused(type), CAIRN_UINT8);
        for (int dtype = CAIRN_FLOAT16; cairn_gguf_can_widen(type) && dtype <= CAIRN_FLOAT64;
             dtype++)
            expect_ranges_of_the_whole(fused(type), dtype);
    }
    expect_ranges_of_the_whole(large(GGUF_Q6_K), CAIRN_UINT8);
    expect_ranges_of_the_whole(large(GGUF_F32), CAIRN_BFLOAT16);
    const cairn_gguf_source wide = {"a panel over 2 MiB", GGUF_Q8_0, START, 20};
    expect_ranges_of_the_whole((cairn_gguf_tensor){path, &wide, 1, 1, 20, 1 << 17,
                                                   &(cairn_gguf_run){0, 19, -1}, 1, NULL, true},
                               CAIRN_UINT8);
}

static cairn_status multiply(const cairn_quantized *weight, const cairn_tensor *x,
                             const cairn_tensor *out) {
    CAIRN_TRY(cairn_quantized_matmul(stream, out, x, weight, NULL, NULL));
    return cairn_stream_synchronize(stream);
}

TEST(under_a_budget_a_weight_stays_in_its_file) {
    const cairn_gguf_tensor tensor = large(GGUF_Q4_K);
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(1, COLUMNS));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1, tensor.rows));
    cairn_quantized weights[4] = {room_for(&tensor, 256)};
    OK(cairn_gguf_load_packed(stream, &weights[0].packed, &tensor, 256));
    OK(multiply(&weights[0], &x, &out));
    const double *expected = values_of(&out);
    CONFIGURE({"ram", "12M"});
    OK(cairn_buffer_demote(weights[0].packed.buffer, CAIRN_NVME_MMAP, NULL));
    const uint64_t stored = cairn_placement_count(CAIRN_BYTES_STORED);
    const uint64_t loaded = cairn_placement_count(CAIRN_BYTES_LOADED);
    for (int i = 1; i < 4; i++) {
        weights[i] = weights[0];
        OK(cairn_tensor_allocate(stream, CAIRN_UINT8, 2, weights[0].packed.shape,
                                 &weights[i].packed));
        OK(cairn_gguf_load_packed(stream, &weights[i].packed, &tensor, 256));
    }
    assert_int_equal(cairn_placement_count(CAIRN_BYTES_LOADED), loaded);
    unlink(path);
    for (int i = 0; i < 6; i++) {
        OK(multiply(&weights[1 + i % 3], &x, &out));
        CLOSE(&out, expected, 0);
    }
    assert_true(cairn_placement_count(CAIRN_BYTES_STORED) - stored < 1 << 20);
    for (int i = 1; i < 4; i++)
        cairn_buffer_free(weights[i].packed.buffer);
}

TEST(a_bad_scale_is_found_when_it_is_read) {
    cairn_gguf_tensor tensor = large(GGUF_Q4_1);
    tensor.rows = 100;
    contents[START + 20 * 1000 + 3] = 0x7C; /* an offset */
    write_file();
    cairn_quantized weight = room_for(&tensor, 32);
    FAILS(cairn_gguf_load_packed(stream, &weight.packed, &tensor, 32), CAIRN_INVALID_DATA,
          "a scale of the tensor table is NaN or infinite");
    CONFIGURE({"ram", "12M"});
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(1, COLUMNS));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1, tensor.rows));
    OK(cairn_tensor_allocate(stream, CAIRN_UINT8,
                             SHAPE(weight.packed.shape[0], weight.packed.shape[1]),
                             &weight.packed));
    OK(cairn_gguf_load_packed(stream, &weight.packed, &tensor, 32));
    FAILS(multiply(&weight, &x, &out), CAIRN_INVALID_DATA, "table is NaN or infinite");
    cairn_buffer_free(weight.packed.buffer);
}

TEST(what_lies_outside_the_file_or_the_tensor_is_refused) {
    const cairn_gguf_tensor good = fused(GGUF_Q4_K);
    const cairn_tensor out = room_for(&good, 256).packed;
    const cairn_gguf_run runs[][2] = {{{1, 0, 1}, {2, 0, 1}},  {{0, 0, 1}, {0, 0, 1}},
                                      {{0, 0, 1}, {1, 2, 1}},  {{0, 0, 1}, {1, 0, -1}},
                                      {{0, -1, 1}, {1, 0, 1}}, {{0, 0, 1}, {1, 0, INT64_MAX}},
                                      {{0, 0, 0}, {84, 0, 0}}};
    cairn_gguf_tensor bad = good;
    for (int i = 0; i < CAIRN_LENGTH(runs); i++) {
        bad.runs = runs[i], bad.run_count = 2;
        REFUSED(cairn_gguf_load_packed(stream, &out, &bad, 256), "run");
    }
    int64_t order[COLUMNS] = {[7] = COLUMNS};
    bad = good, bad.column_order = order;
    REFUSED(cairn_gguf_load_packed(stream, &out, &bad, 256), "has no column 512");
    order[7] = 0;
    REFUSED(cairn_gguf_load_packed(stream, &out, &bad, 256), "in groups of 256");
    REFUSED(cairn_gguf_load_packed(stream, &out, &good, 0), "in groups of 0");
    REFUSED(cairn_gguf_load_packed(stream, &out, &good, 128), "bytes, unlike uint8");
    REFUSED(cairn_gguf_load_widened(stream, &out, &good), "not a float dtype");
    bad = good, bad.columns = 288;
    REFUSED(cairn_gguf_load_packed(stream, &out, &bad, 256), "42 rows of 288 columns");
    cairn_gguf_source sources[] = {good.sources[0], good.sources[1]};
    bad = good, bad.sources = sources;
    sources[1].type = 99;
    REFUSED(cairn_gguf_load_packed(stream, &out, &bad, 256), "up has the unknown type 99");
    sources[1].type = GGUF_Q5_K;
    REFUSED(cairn_gguf_load_packed(stream, &out, &bad, 256), "up cannot stay packed");
    assert_int_equal(truncate(path, good.sources[0].start + 100), 0);
    assert_int_not_equal(cairn_gguf_load_packed(stream, &out, &good, 256), CAIRN_OK);
    assert_non_null(strstr(cairn_last_error(), path));
}

#define WITH_A_FILE(name) cmocka_unit_test_setup_teardown(name, start_with_a_file, end_with_a_file)

MAIN(WITH_A_FILE(rows_come_from_where_their_runs_say),
     WITH_A_FILE(panels_hold_the_values_of_the_blocks),
     WITH_A_FILE(any_range_is_a_part_of_the_whole),
     WITH_A_FILE(under_a_budget_a_weight_stays_in_its_file),
     WITH_A_FILE(a_bad_scale_is_found_when_it_is_read),
     WITH_A_FILE(what_lies_outside_the_file_or_the_tensor_is_refused))
