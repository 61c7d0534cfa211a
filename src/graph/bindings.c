#include "graph/bindings.h"

#include <inttypes.h>

#include "base/table.h"

/* Up to this many, a table on the stack finds buffers that are given twice. */
enum { STACK_TABLE = 1024 };

static cairn_status check_one(const cairn_planned_slot *slot, const cairn_binding *binding,
                              int number) {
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

static cairn_status check_apart(const cairn_capture *capture, const cairn_executable *executable,
                                const cairn_binding *bindings) {
    user small[STACK_TABLE];
    size_t size = 4;
    while (size < 2 * (size_t)executable->shared_slot_count)
        size *= 2;
    user *table = size <= STACK_TABLE ? small : malloc(size * sizeof *table);
    if (!table)
        return CAIRN_NO_HEAP("a graph's arguments");
    for (size_t i = 0; i < size; i++)
        table[i].buffer = NULL;
    bool apart = true;
    for (int i = 0; apart && i < executable->shared_slot_count; i++) {
        int slot = executable->shared_slots[i];
        const cairn_slot *own = &capture->trace.slots[slot];
        apart = claim(table, size,
                      own->kind == CAIRN_SLOT_PARAMETER ? bindings[own->parameter].buffer
                                                        : capture->buffers.items[slot],
                      executable->plan.slots[slot].is_written);
    }
    if (table != small)
        free(table);
    CAIRN_REQUIRE(apart, "a buffer that the graph writes stands for two that were traced apart");
    return CAIRN_OK;
}

cairn_status cairn_check_bindings(const cairn_capture *capture, const cairn_executable *executable,
                                  const cairn_binding *bindings, int count) {
    CAIRN_REQUIRE(count == capture->parameter_count && (bindings || count == 0),
                  "the graph takes %d arguments, not %d", capture->parameter_count,
                  bindings ? count : 0);
    if (count == 0)
        return CAIRN_OK;
    for (int i = 0; i < executable->shared_slot_count; i++) {
        int slot = executable->shared_slots[i];
        const cairn_slot *own = &capture->trace.slots[slot];
        if (own->kind == CAIRN_SLOT_PARAMETER)
            CAIRN_TRY(check_one(&executable->plan.slots[slot], &bindings[own->parameter],
                                own->parameter));
    }
    return check_apart(capture, executable, bindings);
}
