#include "stream/bindings.h"

#include <inttypes.h>

/* Up to this many, a table on the stack finds buffers that are given twice. */
enum { STACK_TABLE = 1024 };

static cairn_status check_one(const cairn_slot *slot, const cairn_binding *binding, int number) {
    const cairn_buffer *buffer = binding->buffer;
    CAIRN_REQUIRE(buffer && buffer->home == CAIRN_HOME_DEVICE,
                  "argument %d of the graph should be a buffer of device memory", number);
    int64_t shift = binding->shift;
    if (slot->reach.begin == slot->reach.end)
        return CAIRN_OK;
    CAIRN_REQUIRE(shift >= -slot->reach.begin && shift <= (int64_t)buffer->size - slot->reach.end,
                  "argument %d of the graph has %zu bytes, but the graph uses bytes %" PRId64
                  " to %" PRId64 ", shifted by %" PRId64,
                  number, buffer->size, slot->reach.begin, slot->reach.end, shift);
    CAIRN_REQUIRE(shift % slot->alignment == 0,
                  "the shift of the graph's argument %d should be a multiple of %d", number,
                  slot->alignment);
    return CAIRN_OK;
}

typedef struct user {
    const cairn_buffer *buffer;
    bool writes;
} user;

/* `size` is a power of two, above the number of buffers. */
static bool claim(user *table, size_t size, const cairn_buffer *buffer, bool writes) {
    size_t at = cairn_hash_word(0, (uintptr_t)buffer) & (size - 1);
    while (table[at].buffer && table[at].buffer != buffer)
        at = (at + 1) & (size - 1);
    bool clashes = table[at].buffer && (table[at].writes || writes);
    table[at] = (user){buffer, writes};
    return !clashes;
}

static cairn_status check_apart(const cairn_list *slots, const cairn_binding *bindings) {
    user small[STACK_TABLE];
    size_t size = 4;
    while (size < 2 * (size_t)slots->count)
        size *= 2;
    user *table = size <= STACK_TABLE ? small : malloc(size * sizeof *table);
    if (!table)
        return CAIRN_NO_HEAP("a graph's arguments");
    for (size_t i = 0; i < size; i++)
        table[i].buffer = NULL;
    bool apart = true;
    for (int i = 0; apart && i < slots->count; i++) {
        const cairn_slot *slot = slots->items[i];
        bool bound = slot->standing == CAIRN_BOUND;
        apart = claim(table, size, bound ? bindings[slot->parameter].buffer : slot->real,
                      slot->is_written);
    }
    if (table != small)
        free(table);
    CAIRN_REQUIRE(apart, "a buffer that the graph writes stands for two that were traced apart");
    return CAIRN_OK;
}

cairn_status cairn_check_bindings(const cairn_recording *recording, const cairn_binding *bindings,
                                  int count) {
    CAIRN_REQUIRE(count == recording->parameter_count && (bindings || count == 0),
                  "the graph takes %d arguments, not %d", recording->parameter_count,
                  bindings ? count : 0);
    if (count == 0)
        return CAIRN_OK;
    for (int i = 0; i < recording->shared_slots.count; i++) {
        const cairn_slot *slot = recording->shared_slots.items[i];
        if (slot->standing == CAIRN_BOUND)
            CAIRN_TRY(check_one(slot, &bindings[slot->parameter], slot->parameter));
    }
    return check_apart(&recording->shared_slots, bindings);
}

void cairn_bind(cairn_recording *recording, const cairn_binding *bindings) {
    for (int i = 0; recording->parameter_count > 0 && i < recording->shared_slots.count; i++) {
        cairn_slot *slot = recording->shared_slots.items[i];
        if (slot->standing != CAIRN_BOUND)
            continue;
        slot->real = bindings[slot->parameter].buffer;
        if (slot->reach.begin == slot->reach.end)
            continue;
        slot->shift = bindings[slot->parameter].shift;
        slot->buffer.data = slot->real->data + slot->shift;
    }
}
