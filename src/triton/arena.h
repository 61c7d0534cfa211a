/* The memory of one translation, which is freed all at once. A failure anywhere in a translation,
 * a lack of memory included, jumps back to its start. */
#ifndef CAIRN_TRITON_ARENA_H
#define CAIRN_TRITON_ARENA_H

#include <setjmp.h>

#include "base/list.h"
#include "base/table.h"

/* Zero is its initial state, apart from `start`. */
typedef struct tt_arena {
    jmp_buf start;
    cairn_status status;
    cairn_list chunks;
    char *unused;
    size_t room;
    cairn_table names;
} tt_arena;

/* Zero is the initial state of both. */
typedef struct tt_array {
    void **items;
    int count, capacity;
} tt_array;

typedef struct tt_text {
    char *data;
    size_t size, capacity;
} tt_text;

#define TT_NEW(arena, type) ((type *)cairn_tt_allocate(arena, sizeof(type)))
#define TT_REFUSE(arena, ...) cairn_tt_stop(arena, CAIRN_FAIL(CAIRN_INVALID_ARGUMENT, __VA_ARGS__))
/* For what Triton's own verifier ensures. */
#define TT_EXPECT(arena, condition)                                                                \
    ((condition) ? (void)0 : TT_REFUSE(arena, "this is not valid Triton IR"))

_Noreturn void cairn_tt_stop(tt_arena *arena, cairn_status status);
void cairn_tt_free(tt_arena *arena);

/* The memory is cleared. */
void *cairn_tt_allocate(tt_arena *arena, size_t size) __attribute__((returns_nonnull));
void cairn_tt_push(tt_arena *arena, tt_array *array, const void *item);

const char *cairn_tt_format(tt_arena *arena, const char *format, ...)
    __attribute__((format(printf, 2, 3), returns_nonnull));
void cairn_tt_append(tt_arena *arena, tt_text *text, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

static inline const char *tt_string(tt_text text) {
    return text.data ? text.data : "";
}

/* A name means what it was last bound to in its scope, or else NULL. */
void cairn_tt_bind(tt_arena *arena, int scope, const char *name, const void *meaning);
void *cairn_tt_look_up(const tt_arena *arena, int scope, const char *name);

#endif
