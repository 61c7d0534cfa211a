/* What a kernel's generated code and the library give each other. The build embeds this file in the
 * prelude. */
#ifndef CAIRN_TRITON_RUN_FRAME_H
#define CAIRN_TRITON_RUN_FRAME_H

#include <stdint.h>

/* The part of a block that loops take at once. */
typedef struct tt_box {
    int32_t rows, columns;
} tt_box;

/* So that a box of the widest elements stays in the cache. */
enum { TT_MOST_BOX_ELEMENTS = 4096 };

/* The value at + down * row + across * column, throughout a box. Addresses step in bytes. */
typedef struct tt_affine {
    int64_t at, down, across;
} tt_affine;

/* The same layout as cairn_byte_range. */
typedef struct tt_bounds {
    uint64_t low, size;
} tt_bounds;

typedef struct tt_clipped {
    tt_box box;
    int is_inside;
} tt_clipped;

typedef struct tt_product {
    int element; /* the factors' tt_element */
    int64_t rows, columns, k_size;
    tt_affine a, b;
    const void *addend; /* or NULL */
    void *out, *scratch;
} tt_product;

static inline char *tt_address(int64_t at) {
    return (char *)at; /* NOLINT(performance-no-int-to-ptr) */
}

typedef struct tt_frame tt_frame;

typedef struct tt_services {
    const void *zeros; /* a box of them */
    /* Shrinks the box until a value strays no further from its first than the two rooms. */
    tt_box (*narrow)(tt_box box, int64_t down, int64_t across, uint64_t below, uint64_t above);
    /* Shrinks the box until its addresses are all in bounds, or all out of them. A read of the
     * latter warns, unless the site is given as ~site. */
    tt_clipped (*clip)(tt_frame *frame, int site, tt_box box, int64_t at, int64_t down,
                       int64_t across);
    /* Between strided memory and a row-major box. */
    void (*gather)(void *stage, tt_box box, int64_t at, int64_t down, int64_t across, int size);
    void (*scatter)(void *stage, tt_box box, int64_t at, int64_t down, int64_t across, int size);
    /* Between float16 and float32, with the CPU's own instructions. Rows are contiguous. */
    void (*convert)(int widens, tt_box box, int64_t halves, int64_t pitch, int64_t floats);
    void (*call)(int primitive, int size, void *out, const void *a, const void *b, int64_t count);
    void (*fold)(int kind, float *out, const float *in, int64_t rows, int64_t columns);
    /* `earlier` starts as 0, and keeps where this dot's factors last were. */
    void (*multiply)(const tt_product *product, int64_t earlier[2]);
    void (*print)(tt_frame *frame, int site, const void *values);
} tt_services;

/* Generated code takes one of these. It returns 0, or one more than the site that failed. */
struct tt_frame {
    const int32_t *index, *grid;
    const tt_bounds *bounds;
    const uint64_t *scalars;
    char *scratch;
    const tt_services *services;
};

#endif
