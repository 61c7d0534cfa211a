#include "cpu/simd/attention/cache.h"

/* A head's rows lie too far apart for the CPU to prefetch them by itself. */
enum { ROWS_AHEAD = 12 };

static cairn_key_run run_at(const cached_rows *rows, int64_t key) {
    return cairn_key_run_at(rows->op, rows->sequence, key, rows->keys.end);
}

/* Of the run's first row, in elements. */
static int64_t offset_of(const cairn_tensor *cache, int64_t group, cairn_key_run run) {
    return run.block * cache->strides[0] + group * cache->strides[1] + run.slot * cache->strides[2];
}

rows_at ISA(locate_rows)(const cached_rows *rows, int cache, int64_t count,
                         int64_t offsets[CAIRN_KEY_SPAN]) {
    const cairn_tensor *view = cairn_op_tensor(rows->op, cache);
    const int64_t bytes = float_bytes(view->dtype);
    int64_t done = 0;
    while (rows->keys.begin + done < rows->keys.end) {
        const cairn_key_run run = run_at(rows, rows->keys.begin + done);
        space_evenly(offsets + done, run.count, offset_of(view, rows->group, run) * bytes,
                     view->strides[2] * bytes);
        done += run.count;
    }
    space_evenly(offsets + done, count - done, offsets[done - 1], 0);
    return (rows_at){cairn_view_data(view), 0, offsets};
}

/* The run's rows, or if the width has two axes, one piece of each. */
static cairn_matrix matrix_of(const cairn_tensor *cache, int64_t group, cairn_key_run run,
                              int64_t piece) {
    const int64_t offset = offset_of(cache, group, run) + piece * cache->strides[3];
    cairn_matrix rows = cairn_matrix_in(cache, cache->rank, offset);
    rows.row_stride = cache->strides[2];
    rows.column_stride = cache->strides[cache->rank - 1];
    return rows;
}

static void dequantize_row(float *to, cairn_matrix codes, const float *scales, const float *offsets,
                           int64_t count) {
    const int8_t *from = (const int8_t *)codes.data;
    if (codes.column_stride != 1) {
        for (int64_t k = 0; k < count; k++)
            to[k] = ((float)from[k * codes.column_stride] + offsets[k]) * scales[k];
        return;
    }
    for (int64_t line = 0; line < count; line += CAIRN_CACHE_LINE)
        vec_prefetch_near(from, ROWS_AHEAD * codes.row_stride + line);
    SIMD
    for (int64_t k = 0; k < count; k++)
        to[k] = ((float)from[k] + offsets[k]) * scales[k];
}

/* `room` has two rows, for a key's scales and its offsets. */
static void dequantize_run(const cached_rows *rows, int cache, int64_t key, cairn_key_run run,
                           float *to, float *room) {
    const cairn_tensor *view = cairn_op_tensor(rows->op, cache);
    const int64_t width = cairn_cache_width(rows->op, cache);
    const int64_t pitch = cairn_round_up(width, LINE_FLOATS);
    const int64_t columns = view->shape[view->rank - 1];
    const cairn_matrix codes = matrix_of(view, rows->group, run, 0);
    const cairn_key_run own = cairn_scales_run(rows->op, rows->sequence, key, run);
    const bool has_offsets = cairn_op_has(rows->op, cache + CAIRN_TO_OFFSETS);
    cairn_matrix factors[2];
    for (int i = 0; i <= has_offsets; i++)
        factors[i] =
            head_matrix(rows->op, cache + CAIRN_TO_SCALES + i, own.block, rows->group, own.slot);
    memset(room + pitch, 0, (size_t)width * sizeof(float));
    for (int64_t row = 0; row < run.count; row++, to += pitch) {
        for (int i = 0; i <= has_offsets; i++)
            if (row == 0 || factors[i].row_stride != 0)
                widen_block(room + i * pitch, 0, cairn_matrix_from(factors[i], row, 0), 1, width);
        cairn_matrix piece = codes;
        piece.data += row * codes.row_stride;
        for (int64_t left = 0; left < width; left += columns) {
            dequantize_row(to + left, piece, room + left, room + pitch + left, columns);
            piece.data += left + columns < width ? view->strides[3] : 0;
        }
    }
}

static void widen_run(const cached_rows *rows, int cache, cairn_key_run run, float *to) {
    const cairn_tensor *view = cairn_op_tensor(rows->op, cache);
    const int64_t width = cairn_cache_width(rows->op, cache);
    const int64_t columns = view->shape[view->rank - 1];
    for (int64_t piece = 0; piece < width / columns; piece++)
        widen_block(to + piece * columns, cairn_round_up(width, LINE_FLOATS),
                    matrix_of(view, rows->group, run, piece), run.count, columns);
}

static void copy_run(cairn_matrix to, cairn_matrix from, int64_t rows, int64_t width) {
    for (int64_t row = 0; row < rows; row++)
        memcpy(cairn_matrix_from(to, row, 0).data, cairn_matrix_from(from, row, 0).data,
               (size_t)(width * float_bytes(to.dtype)));
}

cairn_matrix ISA(stage_rows)(const cached_rows *rows, int cache, float *room) {
    const cairn_tensor *view = cairn_op_tensor(rows->op, cache);
    const bool is_plain = has_plain_rows(rows->op, cache);
    const int64_t width = cairn_cache_width(rows->op, cache);
    const int64_t pitch = cairn_round_up(width, LINE_FLOATS);
    const cairn_matrix staged = {(char *)room, is_plain ? view->dtype : CAIRN_FLOAT32, pitch, 1};
    for (int64_t key = rows->keys.begin; key < rows->keys.end;) {
        const cairn_key_run run = run_at(rows, key);
        const cairn_matrix to = cairn_matrix_from(staged, key - rows->keys.begin, 0);
        if (view->dtype == CAIRN_INT8)
            dequantize_run(rows, cache, key, run, (float *)to.data, room + CAIRN_KEY_SPAN * pitch);
        else if (!is_plain)
            widen_run(rows, cache, run, (float *)to.data);
        else if (run.count == rows->keys.end - rows->keys.begin)
            return matrix_of(view, rows->group, run, 0);
        else
            copy_run(to, matrix_of(view, rows->group, run, 0), run.count, width);
        key += run.count;
    }
    return staged;
}
