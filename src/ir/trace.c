#include "ir/trace.h"

#include <string.h>

/* A model's ops have few names, and use the same ones close together. */
enum { RECENT_NAMES = 32 };

static cairn_status keep_name(cairn_list *names, const char **name) {
    int found = names->count - 1;
    int oldest = (int)cairn_max(names->count - RECENT_NAMES, 0);
    while (found >= oldest && strcmp(names->items[found], *name) != 0)
        found--;
    if (found < oldest) {
        CAIRN_TRY(cairn_list_adopt(names, strdup(*name)));
        found = names->count - 1;
    }
    *name = names->items[found];
    return CAIRN_OK;
}

static cairn_status keep_scalars(cairn_list *scalars, cairn_op *op) {
    size_t bytes = cairn_op_scalar_bytes(op);
    if (bytes == 0)
        return CAIRN_OK;
    void *copy = malloc(bytes);
    CAIRN_TRY(cairn_list_adopt(scalars, copy));
    op->dispatch.scalars = memcpy(copy, op->dispatch.scalars, bytes);
    return CAIRN_OK;
}

cairn_status cairn_trace_add_op(cairn_trace *trace, const cairn_op *op) {
    if (trace->op_count == CAIRN_MAX_TRACED_OPS)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "%s: a graph holds at most %d ops", op->name,
                          CAIRN_MAX_TRACED_OPS);
    cairn_traced_op added = {*op, trace->operand_count, CAIRN_NO_KEY, 0};
    added.op.operands = NULL;
    CAIRN_TRY(keep_name(&trace->names, &added.op.name));
    CAIRN_TRY(keep_scalars(&trace->scalars, &added.op));
    CAIRN_TRY(CAIRN_RESERVE(trace->ops, trace->op_capacity, trace->op_count + 1));
    CAIRN_TRY(CAIRN_RESERVE(trace->operands, trace->operand_capacity,
                            (int64_t)trace->operand_count + op->operand_count + 1));
    trace->ops[trace->op_count++] = added;
    for (int i = 0; i < op->operand_count; i++) {
        cairn_traced_operand *operand = &trace->operands[trace->operand_count++];
        *operand = (cairn_traced_operand){op->operands[i], CAIRN_NO_SLOT};
        operand->operand.tensor.buffer = NULL;
    }
    return CAIRN_OK;
}

void cairn_trace_remove_last_op(cairn_trace *trace) {
    trace->operand_count = trace->ops[--trace->op_count].first_operand;
}

void cairn_trace_clear(cairn_trace *trace) {
    free(trace->ops);
    free(trace->operands);
    free(trace->slots);
    cairn_list_clear(&trace->names, free);
    cairn_list_clear(&trace->scalars, free);
    *trace = (cairn_trace){0};
}

cairn_buffer cairn_placeholder_for(const cairn_trace *trace, int slot) {
    static _Alignas(CAIRN_CACHE_LINE) char anywhere[1];
    const cairn_slot *own = &trace->slots[slot];
    cairn_home home = own->kind == CAIRN_SLOT_TEMPORARY ? CAIRN_HOME_ARENA : CAIRN_HOME_DEVICE;
    return (cairn_buffer){.data = anywhere,
                          .size = own->size,
                          .home = own->is_pinned ? CAIRN_HOME_PINNED : home,
                          .slot = slot};
}
