#include "triton/arena.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/arith.h"

enum { LEAST_CHUNK = 1 << 11, MOST_CHUNKS = 1 << 14, ALIGNMENT = 8 };

typedef struct binding {
    int scope;
    const char *name;
    const void *meaning;
} binding;

void cairn_tt_stop(tt_arena *arena, cairn_status status) {
    arena->status = status;
    longjmp(arena->start, 1);
}

void cairn_tt_free(tt_arena *arena) {
    cairn_list_clear(&arena->chunks, free);
    cairn_table_clear(&arena->names);
}

void *cairn_tt_allocate(tt_arena *arena, size_t size) {
    size = (size_t)cairn_round_up((int64_t)size + 1, ALIGNMENT);
    if (size > arena->room) {
        if (arena->chunks.count == MOST_CHUNKS)
            TT_REFUSE(arena, "the kernel is too large to translate");
        arena->room =
            (size_t)cairn_max((int64_t)size, LEAST_CHUNK << cairn_min(arena->chunks.count, 6));
        arena->unused = calloc(1, arena->room);
        if (cairn_list_adopt(&arena->chunks, arena->unused) != CAIRN_OK)
            cairn_tt_stop(arena, CAIRN_NO_HEAP("a Triton kernel"));
    }
    arena->unused += size;
    arena->room -= size;
    return arena->unused - size;
}

static void *moved(tt_arena *arena, const void *old, size_t used, size_t size) {
    void *grown = cairn_tt_allocate(arena, size);
    return used ? memcpy(grown, old, used) : grown;
}

void cairn_tt_push(tt_arena *arena, tt_array *array, const void *item) {
    if (array->count == array->capacity) {
        array->capacity = 2 * array->capacity + 3;
        array->items = moved(arena, array->items, (size_t)array->count * sizeof(void *),
                             (size_t)array->capacity * sizeof(void *));
    }
    array->items[array->count++] = (void *)item;
}

static void append_list(tt_arena *arena, tt_text *text, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    /* NOLINTNEXTLINE(*-valist.Uninitialized): the analyser loses track of va_copy */
    size_t length = (size_t)vsnprintf(NULL, 0, format, again);
    va_end(again);
    if (text->size + length >= text->capacity) {
        text->capacity = 2 * text->size + length + 1;
        text->data = moved(arena, text->data, text->size, text->capacity);
    }
    text->size += (size_t)vsnprintf(text->data + text->size, length + 1, format, arguments);
}

void cairn_tt_append(tt_arena *arena, tt_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append_list(arena, text, format, arguments);
    va_end(arguments);
}

const char *cairn_tt_format(tt_arena *arena, const char *format, ...) {
    tt_text text = {0};
    va_list arguments;
    va_start(arguments, format);
    append_list(arena, &text, format, arguments);
    va_end(arguments);
    return tt_string(text);
}

static bool has_name(const void *item, const void *key) {
    const binding *a = item;
    const binding *b = key;
    return a->scope == b->scope && strcmp(a->name, b->name) == 0;
}

static uint64_t hash_of(const binding *key) {
    return cairn_hash_bytes((uint64_t)key->scope, key->name, strlen(key->name));
}

void cairn_tt_bind(tt_arena *arena, int scope, const char *name, const void *meaning) {
    binding *made = TT_NEW(arena, binding);
    *made = (binding){scope, name, meaning};
    cairn_status status = cairn_table_put(&arena->names, hash_of(made), has_name, made, made);
    if (status != CAIRN_OK)
        cairn_tt_stop(arena, status);
}

void *cairn_tt_look_up(const tt_arena *arena, int scope, const char *name) {
    const binding key = {scope, name, NULL};
    const binding *found = cairn_table_find(&arena->names, hash_of(&key), has_name, &key);
    return found ? (void *)found->meaning : NULL;
}
