/* Which steps must stay in order, for passes that walk forwards and join each step to earlier ones.
 * Two steps conflict if one writes a buffer that the other touches. */
#ifndef CAIRN_COMPILER_ORDER_H
#define CAIRN_COMPILER_ORDER_H

#include "compiler/compilation.h"

enum { CAIRN_NOWHERE = -1 };

typedef struct cairn_order {
    cairn_compilation *work;
    int position; /* of the step in hand */
    /* The earlier steps that it conflicts with, the latest first. */
    int *before, before_count;
    int inherited; /* the latest step that any step sunk into it conflicts with */

    struct cairn_place *places;
    struct cairn_users *users;
    struct cairn_reader *readers;
    int reader_count;
} cairn_order;

/* Calls `visit` for each step. It may sink earlier steps into that one, and may then hoist that one
 * into an earlier step. It puts the joined nodes in the steps' list itself. */
cairn_status cairn_walk_in_order(cairn_compilation *work,
                                 cairn_status (*visit)(cairn_order *order, void *context),
                                 void *context);

static inline cairn_node *cairn_step_at(const cairn_order *order, int position) {
    return order->work->steps.items[position];
}

/* Both refuse a long move that would keep more temporaries alive. */
bool cairn_may_sink(const cairn_order *order, int earlier);
bool cairn_may_hoist(const cairn_order *order, int earlier);

/* The latest step that the one in hand cannot pass, or CAIRN_NOWHERE. */
int cairn_latest_obstacle(const cairn_order *order);

/* Each takes `earlier` off the `before` list, puts `joined` in the place of both steps, and frees
 * nothing. */
void cairn_sink(cairn_order *order, int earlier, cairn_node *joined);
void cairn_hoist(cairn_order *order, int earlier, cairn_node *joined);

#endif
