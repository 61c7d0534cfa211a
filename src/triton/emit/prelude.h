/* The start of each kernel's source. The build embeds this file, with the text of each header in
 * place of its #include. */
#include "cpu/codegen/scalars.h"

#include "triton/run/frame.h"

typedef int8_t I8;
typedef int16_t I16;
typedef uint8_t U8;
typedef uint16_t U16;
typedef uint32_t U32;
typedef uint64_t U64;

#define LIKELY(condition) __builtin_expect(condition, 1)

/* A choice by masking cannot become a branch, which would keep a loop from being vectorised. */
#define DEFINE_CHOICE(Type)                                                                        \
    ALWAYS_INLINE Type choose_##Type(I32 condition, Type chosen, Type otherwise) {                 \
        const Type mask = (Type)(0 - (Type)condition);                                             \
        return (chosen & mask) | (otherwise & ~mask);                                              \
    }

DEFINE_CHOICE(I8)
DEFINE_CHOICE(I16)
DEFINE_CHOICE(I32)
DEFINE_CHOICE(I64)
DEFINE_CHOICE(U8)
DEFINE_CHOICE(U16)
#define choose_F32 maths_choose

ALWAYS_INLINE F64 choose_F64(I32 condition, F64 chosen, F64 otherwise) {
    return maths_double(choose_I64(condition, maths_bits64(chosen), maths_bits64(otherwise)));
}

/* The scale is applied in two halves, so that the ends of the range work. */
ALWAYS_INLINE F32 power_of_two(F32 x) {
    const int vanishes = x < -150.0F;
    const F32 bounded = maths_choose(vanishes, 0.0F, maths_choose(x > 128.0F, 128.0F, x));
    const F32 shifted = bounded + MATHS_ROUNDER;
    const I32 power = (I32)(maths_bits(shifted) - maths_bits(MATHS_ROUNDER));
    const U32 half = (U32)(power >> 1);
    static const float series[] = {0.000153533623F,
                                   0.00133988739F,
                                   0.00961843692F,
                                   0.0555033237F,
                                   0.240226477F,
                                   0.693147182F,
                                   1.0F};
    const F32 scaled = MATHS_POLYNOMIAL(bounded - (shifted - MATHS_ROUNDER), series) *
                       maths_float((half + 127) << 23) *
                       maths_float(((U32)power - half + 127) << 23);
    return maths_choose(vanishes, 0.0F, scaled);
}

ALWAYS_INLINE U64 reverse_bits(U64 bits) {
    bits = (bits & 0x5555555555555555) << 1 | (bits >> 1 & 0x5555555555555555);
    bits = (bits & 0x3333333333333333) << 2 | (bits >> 2 & 0x3333333333333333);
    return __builtin_bswap64((bits & 0x0F0F0F0F0F0F0F0F) << 4 | (bits >> 4 & 0x0F0F0F0F0F0F0F0F));
}

#define DEFINE_CALL(Type)                                                                          \
    ALWAYS_INLINE Type call_##Type(tt_frame *f, int primitive, Type a, Type b) {                   \
        f->services->call(primitive, sizeof a, &a, &a, &b, 1);                                     \
        return a;                                                                                  \
    }

DEFINE_CALL(F32)
DEFINE_CALL(F64)

ALWAYS_INLINE int stays(tt_box box, I64 down, I64 across, U64 below, U64 above) {
    const U64 tame = UINT64_C(1) << 36; /* such steps cannot overflow in a box */
    if ((U64)down + tame > 2 * tame || (U64)across + tame > 2 * tame)
        return 0;
    const I64 rows = box.rows - 1, columns = box.columns - 1;
    return (U64)((down > 0 ? down : 0) * rows + (across > 0 ? across : 0) * columns) <= above &&
           (U64)((down < 0 ? -down : 0) * rows + (across < 0 ? -across : 0) * columns) <= below;
}

typedef struct tt_rectangle {
    I32 top, left, rows, columns;
} tt_rectangle;

/* What boxes have yet to cover. A box takes the top left corner of `now`. What lies to its right
 * comes next, and what lies below that waits. */
typedef struct tt_cover {
    tt_rectangle now, waiting, waiting_longer;
} tt_cover;

ALWAYS_INLINE tt_box next_box(const tt_cover *cover, I32 most_rows, I32 most_columns) {
    return (tt_box){cover->now.rows > most_rows ? most_rows : cover->now.rows,
                    cover->now.columns > most_columns ? most_columns : cover->now.columns};
}

/* While a rectangle waits, a narrow box takes all the rows or one, so no more than two ever wait.
 */
ALWAYS_INLINE void take_box(tt_cover *cover, tt_box *box) {
    const tt_rectangle now = cover->now;
    const int is_narrow = box->columns < now.columns;
    if (is_narrow && box->rows < now.rows && cover->waiting.rows > 0)
        box->rows = 1;
    const tt_rectangle below = {now.top + box->rows, now.left, now.rows - box->rows, now.columns};
    const tt_rectangle right = {now.top, now.left + box->columns, box->rows,
                                now.columns - box->columns};
    if (is_narrow && below.rows > 0)
        *cover = (tt_cover){right, below, cover->waiting};
    else if (is_narrow || below.rows > 0)
        cover->now = is_narrow ? right : below;
    else
        *cover = (tt_cover){cover->waiting, cover->waiting_longer};
}

/* Each keep_ function shrinks the box until something holds throughout it. */
ALWAYS_INLINE void keep_near(tt_frame *f, tt_box *box, tt_affine a, U64 below, U64 above) {
    if (!LIKELY(stays(*box, a.down, a.across, below, above)))
        *box = f->services->narrow(*box, a.down, a.across, below, above);
}

ALWAYS_INLINE void keep_within(tt_frame *f, tt_box *box, tt_affine a, I64 low, I64 high) {
    const int starts_within = a.at >= low && a.at <= high;
    keep_near(f, box, a, starts_within ? (U64)a.at - (U64)low : 0,
              starts_within ? (U64)high - (U64)a.at : 0);
}

/* The value keeps its side of the pivot, and does not wrap round past `most`. */
ALWAYS_INLINE void keep_below(tt_frame *f, tt_box *box, tt_affine a, I64 pivot, I64 most) {
    const int is_below = a.at < pivot;
    keep_near(f, box, a, (U64)a.at - (U64)(is_below ? ~most : pivot),
              (U64)(is_below ? pivot - 1 : most) - (U64)a.at);
}

ALWAYS_INLINE void keep_above(tt_frame *f, tt_box *box, tt_affine a, I64 pivot, I64 most) {
    const int is_above = a.at > pivot;
    keep_near(f, box, a, (U64)a.at - (U64)(is_above ? pivot + 1 : ~most),
              (U64)(is_above ? most : pivot) - (U64)a.at);
}

ALWAYS_INLINE void keep_quotient(tt_frame *f, tt_box *box, tt_affine a, I64 divisor, I64 rest,
                                 I64 most) {
    const I64 first = rest < 0 ? rest + (divisor - 1) : rest;
    const I64 last = a.at < 0 ? -rest : divisor - 1 - rest;
    const U64 below = (U64)a.at - (U64)~most, above = (U64)most - (U64)a.at;
    keep_near(f, box, a,
              divisor <= 0         ? 0
              : (U64)first < below ? (U64)first
                                   : below,
              divisor <= 0        ? 0
              : (U64)last < above ? (U64)last
                                  : above);
}

/* An element fits at any offset below this. */
ALWAYS_INLINE U64 limit_of(tt_bounds bounds, int size) {
    return bounds.size < (U64)size ? 0 : bounds.size - size + 1;
}

/* Whether the box is in bounds, once it has shrunk to be wholly in or out. */
ALWAYS_INLINE int reaches(tt_frame *f, int site, tt_bounds bounds, tt_box *box, tt_affine a,
                          int size, int is_quiet) {
    const U64 offset = (U64)a.at - bounds.low;
    const U64 limit = limit_of(bounds, size);
    if (LIKELY(offset < limit && stays(*box, a.down, a.across, offset, limit - 1 - offset)))
        return 1;
    const tt_clipped clipped =
        f->services->clip(f, is_quiet ? ~site : site, *box, a.at, a.down, a.across);
    *box = clipped.box;
    return clipped.is_inside;
}

static const U64 nothing;

/* Where one element is to be read or written: at its address, or `spare` if its mask is false. Out
 * of bounds, it is `stray`. Nothing branches on the mask, which may be data. */
ALWAYS_INLINE void *place_of(tt_frame *f, int site, tt_bounds bounds, I64 at, int size, I32 mask,
                             const void *spare, const void *stray) {
    const U64 offset = ((U64)at - bounds.low) & (0 - (U64)mask);
    if (!LIKELY(offset < limit_of(bounds, size)) && mask &&
        !f->services->clip(f, site, (tt_box){1, 1}, at, 0, 0).is_inside)
        return (void *)stray;
    return (void *)choose_I64(mask, at, (I64)spare);
}

/* Gives the box with contiguous rows: where it lies, or else copied to the stage. */
ALWAYS_INLINE tt_affine read_box(tt_frame *f, tt_box box, int is_inside, tt_affine a, int size,
                                 const void *fill, char *stage) {
    if (LIKELY(is_inside && a.across == size))
        return a;
    if (!is_inside && __builtin_memcmp(fill, &(U64){0}, size) == 0)
        return (tt_affine){(I64)f->services->zeros, 0, size};
    if (!is_inside)
        a = (tt_affine){(I64)fill, 0, 0};
    box.rows = a.down == 0 ? 1 : box.rows;
    f->services->gather(stage, box, a.at, a.down, a.across, size);
    return (tt_affine){(I64)stage, a.down == 0 ? 0 : box.columns * size, size};
}

#define ROW_OF(Type, a) ((Type *)((a).at + i * (a).down))

/* Whether the GEMM can read it. */
ALWAYS_INLINE int is_matrix(tt_affine a, int size) {
    return a.down > 0 && a.across > 0 && (a.down == size || a.across == size) &&
           (a.at | a.down | a.across) % size == 0;
}
