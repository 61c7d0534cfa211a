#include "triton/run/services.h"

#include <string.h>

#include "cpu/simd/isa.h"
#include "triton/run/products.h"
#include "triton/run/sites.h"

static inline __attribute__((always_inline)) void move_as(char *stage, tt_box box, tt_affine memory,
                                                          size_t size, bool is_read) {
    for (int64_t i = 0; i < box.rows; i++, stage += (size_t)box.columns * size) {
        char *row = tt_address(memory.at + i * memory.down);
        for (int64_t j = 0; j < box.columns; j++) {
            char *staged = stage + (size_t)j * size;
            char *place = row + j * memory.across;
            memcpy(is_read ? staged : place, is_read ? place : staged, size);
        }
    }
}

static inline __attribute__((always_inline)) void move(char *stage, tt_box box, tt_affine memory,
                                                       int size, bool is_read) {
    if (size == 1)
        move_as(stage, box, memory, 1, is_read);
    else if (size == 2)
        move_as(stage, box, memory, 2, is_read);
    else if (size == 4)
        move_as(stage, box, memory, 4, is_read);
    else
        move_as(stage, box, memory, 8, is_read);
}

/* The interpreter's load of floats copies their bits, and is quick to fill and to transpose. */
static void gather(void *stage, tt_box box, int64_t at, int64_t down, int64_t across, int size) {
    if (size == 4 && (at | down | across) % 4 == 0)
        cairn_cpu_isa->transfers->load[CAIRN_FLOAT32](
            stage, tt_address(at),
            &(cairn_grid){box.rows, box.columns, down / 4, across / 4, box.columns});
    else if (across == 0)
        move(stage, box, (tt_affine){at, down, 0}, size, true);
    else
        move(stage, box, (tt_affine){at, down, across}, size, true);
}

static void scatter(void *stage, tt_box box, int64_t at, int64_t down, int64_t across, int size) {
    move(stage, box, (tt_affine){at, down, across}, size, false);
}

static void call(int primitive, int size, void *out, const void *a, const void *b, int64_t count) {
    cairn_cpu_isa->loops->of[primitive][size == 4 ? CAIRN_F32 : CAIRN_F64](out, a, b, NULL, count);
}

static void fold(int kind, float *out, const float *in, int64_t rows, int64_t columns) {
    cairn_cpu_isa->fold(kind, out, in, rows, columns);
}

static void convert(int widens, tt_box box, int64_t halves, int64_t pitch, int64_t floats) {
    const cairn_transfers *transfers = cairn_cpu_isa->transfers;
    const cairn_grid grid = {box.rows, box.columns, pitch / 2, 1, box.columns};
    if (pitch % 2 != 0) /* through a pointer that was cast from bytes */
        for (int64_t i = 0; i < box.rows; i++)
            convert(widens, (tt_box){1, box.columns}, halves + i * pitch, 0,
                    floats + i * box.columns * 4);
    else if (widens)
        transfers->load[CAIRN_FLOAT16](tt_address(floats), tt_address(halves), &grid);
    else
        transfers->store[CAIRN_FLOAT16](tt_address(halves), tt_address(floats), &grid);
}

static int64_t zeros[TT_MOST_BOX_ELEMENTS];

const tt_services cairn_tt_services = {.zeros = zeros,
                                       .narrow = cairn_tt_narrow,
                                       .clip = cairn_tt_clip,
                                       .gather = gather,
                                       .scatter = scatter,
                                       .convert = convert,
                                       .call = call,
                                       .fold = fold,
                                       .multiply = cairn_tt_multiply,
                                       .print = cairn_tt_print};
