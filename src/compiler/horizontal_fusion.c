/* Horizontal fusion: puts small independent kernels, such as an optimiser's, into one launch. Their
 * programs stay apart. */
#include "compiler/order.h"

enum {
    /* A larger kernel keeps every thread busy by itself. */
    MAX_POINTS = 1 << 17,
    /* How many of the latest groups a kernel tries to join. */
    REACH = 8,
    MAX_KERNELS = 1024
};

typedef struct group {
    int position, size;
    cairn_node *last;
} group;

/* The latest steps that hold small kernels, the newest last. */
typedef struct recent_groups {
    int count;
    group open[REACH];
} recent_groups;

static cairn_status join_a_group(cairn_order *order, void *context) {
    recent_groups *self = context;
    cairn_node *kernel = cairn_step_at(order, order->position);
    if (!cairn_may_share_launch(kernel) ||
        cairn_shape_count(kernel->op.kernel.rank, kernel->op.kernel.shape) > MAX_POINTS)
        return CAIRN_OK;
    for (int i = 0; i < self->count; i++) {
        group *found = &self->open[i];
        if (found->position > cairn_latest_obstacle(order) && found->size < MAX_KERNELS &&
            cairn_may_hoist(order, found->position)) {
            found->last = found->last->next = kernel;
            found->size++;
            cairn_hoist(order, found->position, cairn_step_at(order, found->position));
            return CAIRN_OK;
        }
    }
    if (self->count == REACH)
        for (int i = 0; i < REACH - 1; i++)
            self->open[i] = self->open[i + 1];
    self->count += self->count < REACH;
    self->open[self->count - 1] = (group){order->position, 1, kernel};
    return CAIRN_OK;
}

cairn_status cairn_fuse_horizontally(cairn_compilation *work) {
    recent_groups open = {0};
    return cairn_walk_in_order(work, join_a_group, &open);
}
