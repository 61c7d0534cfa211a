/* Dependencies between steps, for passes that walk forwards and merge each step with earlier ones.
 * Two steps conflict if one writes a buffer that the other reads or writes. To sink is to move an
 * earlier step down to the current one, and to hoist is to move the current step up. */
#ifndef CAIRN_COMPILER_ORDER_H
#define CAIRN_COMPILER_ORDER_H

#include "compiler/compilation.h"

enum { CAIRN_NOWHERE = -1 };

typedef struct cairn_order {
    cairn_compilation *work;
    int position; /* of the current step */
    /* The earlier steps that it conflicts with, the latest first. */
    int *before, before_count;
    int inherited; /* the latest step that any step sunk into it conflicts with */

    struct cairn_place *places;
    struct cairn_users *users;
    struct cairn_reader *readers;
    int reader_count;
} cairn_order;

/* Calls `visit` for each step. It may sink earlier steps into that one, and may then hoist that one
 * into an earlier step. */
cairn_status cairn_walk_in_order(cairn_compilation *work,
                                 cairn_status (*visit)(cairn_order *order, void *context),
                                 void *context);

static inline cairn_node *cairn_step_at(const cairn_order *order, int position) {
    return order->work->steps.items[position];
}

/* Both refuse a move past a conflict, and a long move that would keep more temporaries alive. */
bool cairn_may_sink(const cairn_order *order, int earlier);
bool cairn_may_hoist(const cairn_order *order, int earlier);

/* The latest step that the current one cannot be moved before, or CAIRN_NOWHERE. */
int cairn_latest_obstacle(const cairn_order *order);

/* Each replaces the current step and `earlier` with `joined`, and takes `earlier` off the `before`
 * list. Neither frees a node. */
void cairn_sink(cairn_order *order, int earlier, cairn_node *joined);
void cairn_hoist(cairn_order *order, int earlier, cairn_node *joined);

#endif
