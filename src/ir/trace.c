#include "ir/trace.h"

#include <string.h>

#include "ir/validity.h"

/* A model's ops have few names, and use the same ones close together. */
enum { RECENT_NAMES = 32 };

cairn_node *cairn_node_create(const cairn_op *op) {
    cairn_node *node = malloc(sizeof *node + (size_t)op->operand_count * sizeof(cairn_operand));
    if (!node)
        return NULL;
    *node = (cairn_node){.op = *op, .key = CAIRN_NO_KEY};
    node->op.operands = node->operands;
    for (int i = 0; i < op->operand_count; i++)
        node->operands[i] = op->operands[i];
    return node;
}

void cairn_node_free(void *node) {
    for (cairn_node *member = node, *next = NULL; member; member = next) {
        next = member->next;
        free(member->own_program);
        free(member->launch);
        free(member);
    }
}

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

cairn_status cairn_listing_add(cairn_listing *listing, const cairn_op *op, cairn_node **out) {
    if (listing->nodes.count == CAIRN_MAX_LISTED_OPS)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "%s: a graph holds at most %d ops", op->name,
                          CAIRN_MAX_LISTED_OPS);
    const char *name = op->name;
    CAIRN_TRY(keep_name(&listing->names, &name));
    cairn_node *node = cairn_node_create(op);
    CAIRN_TRY(cairn_list_adopt(&listing->nodes, node));
    node->op.name = name;
    *out = node;
    return CAIRN_OK;
}

cairn_status cairn_listing_add_slot(cairn_listing *listing, cairn_buffer *real, cairn_slot **out) {
    cairn_slot *slot = malloc(sizeof *slot);
    CAIRN_TRY(cairn_list_adopt(&listing->slots, slot));
    *slot = (cairn_slot){.buffer = {.data = real->data, .size = real->size, .home = real->home},
                         .number = listing->slots.count - 1,
                         .real = real,
                         .arena_offset = -1};
    *out = slot;
    return CAIRN_OK;
}

static void free_slot(void *item) {
    cairn_slot *slot = item;
    cairn_poison_free(atomic_load(&slot->buffer.poison));
    free(slot);
}

void cairn_listing_clear(cairn_listing *listing) {
    cairn_list_clear(&listing->nodes, cairn_node_free);
    cairn_list_clear(&listing->slots, free_slot);
    cairn_list_clear(&listing->names, free);
}
