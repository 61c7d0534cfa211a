#include "compiler/order.h"

/* A move this short, or one that keeps this few extra bytes alive, is always allowed. */
enum { NEAR_STEPS = 24, SMALL_BYTES = 4096 };

typedef struct cairn_place {
    int moved_to; /* its own position while the step is still there */
    int obstacle; /* the latest earlier step that it may conflict with */
    int listed;   /* one past the last position whose `before` list holds it */
    bool blocked; /* a later step conflicts with it */
} place;

/* The steps that have used a slot. Both fields count from 1, so that 0 means none. */
typedef struct cairn_users {
    int writer, first_reader; /* the latest write, and the reads since */
} users;

typedef struct cairn_reader {
    int position, next;
} reader;

static int current_position(cairn_order *order, int position) {
    place *places = order->places;
    while (places[position].moved_to != position)
        position = places[position].moved_to = places[places[position].moved_to].moved_to;
    return position;
}

static void add_conflict(cairn_order *order, int position) {
    position = current_position(order, position);
    if (position != order->position && order->places[position].listed != order->position + 1) {
        order->places[position].listed = order->position + 1;
        order->before[order->before_count++] = position;
    }
}

static void note_use(cairn_order *order, const cairn_operand *operand) {
    users *slot = &order->users[cairn_slot_of(operand)];
    if (slot->writer)
        add_conflict(order, slot->writer - 1);
    if (operand->access & CAIRN_WRITE) {
        for (int at = slot->first_reader; at; at = order->readers[at].next)
            add_conflict(order, order->readers[at].position);
        *slot = (users){order->position + 1, 0};
    } else {
        order->readers[++order->reader_count] = (reader){order->position, slot->first_reader};
        slot->first_reader = order->reader_count;
    }
}

static int latest_first(const void *a, const void *b) {
    return *(const int *)b - *(const int *)a;
}

static void begin_visit(cairn_order *order, int position) {
    order->position = position;
    order->before_count = 0;
    order->inherited = CAIRN_NOWHERE;
    order->places[position] = (place){.moved_to = position, .obstacle = CAIRN_NOWHERE};
    for (const cairn_node *node = cairn_step_at(order, position); node; node = node->next)
        for (int i = 0; i < node->op.operand_count; i++)
            if (cairn_has_slot(&node->operands[i]))
                note_use(order, &node->operands[i]);
    qsort(order->before, (size_t)order->before_count, sizeof(int), latest_first);
}

int cairn_latest_obstacle(const cairn_order *order) {
    return (int)cairn_max(order->before_count ? order->before[0] : CAIRN_NOWHERE, order->inherited);
}

static void end_visit(cairn_order *order) {
    int position = current_position(order, order->position);
    place *own = &order->places[position];
    own->obstacle =
        (int)cairn_max(own->obstacle, cairn_min(cairn_latest_obstacle(order), position - 1));
    for (int i = 0; i < order->before_count; i++)
        order->places[order->before[i]].blocked = true;
}

/* The bytes of temporaries that the step writes, less those that it reads. */
static int64_t growth_of(const cairn_node *step) {
    int64_t growth = 0;
    for (const cairn_node *node = step; node; node = node->next)
        for (int i = 0; i < node->op.operand_count; i++)
            if (cairn_is_temporary(&node->operands[i]))
                growth += (int64_t)node->operands[i].tensor.buffer->size *
                          (node->operands[i].access == CAIRN_WRITE ? 1 : -1);
    return growth;
}

bool cairn_may_sink(const cairn_order *order, int earlier) {
    return !order->places[earlier].blocked &&
           (order->position - earlier <= NEAR_STEPS ||
            -growth_of(cairn_step_at(order, earlier)) <= SMALL_BYTES);
}

bool cairn_may_hoist(const cairn_order *order, int earlier) {
    if (earlier < cairn_latest_obstacle(order))
        return false;
    const cairn_node *node = cairn_step_at(order, order->position);
    /* Its inputs may be needed later anyway, so only its outputs count as kept alive. */
    int64_t written = 0;
    for (int i = 0; i < node->op.operand_count; i++)
        if (cairn_is_temporary(&node->operands[i]) && node->operands[i].access == CAIRN_WRITE)
            written += (int64_t)node->operands[i].tensor.buffer->size;
    return order->position - earlier <= NEAR_STEPS || written <= SMALL_BYTES;
}

static void move(cairn_order *order, int from, int to, cairn_node *joined) {
    int earlier = (int)cairn_min(from, to);
    int kept = 0;
    for (int i = 0; i < order->before_count; i++)
        if (order->before[i] != earlier)
            order->before[kept++] = order->before[i];
    order->before_count = kept;
    order->places[from].moved_to = to;
    order->work->steps.items[from] = NULL;
    order->work->steps.items[to] = joined;
}

void cairn_sink(cairn_order *order, int earlier, cairn_node *joined) {
    order->inherited = (int)cairn_max(order->inherited, order->places[earlier].obstacle);
    move(order, earlier, order->position, joined);
}

void cairn_hoist(cairn_order *order, int earlier, cairn_node *joined) {
    move(order, order->position, earlier, joined);
}

cairn_status cairn_walk_in_order(cairn_compilation *work,
                                 cairn_status (*visit)(cairn_order *order, void *context),
                                 void *context) {
    size_t steps = (size_t)work->steps.count + 1;
    size_t operands = 1;
    for (int i = 0; i < work->steps.count; i++)
        for (const cairn_node *node = work->steps.items[i]; node; node = node->next)
            operands += (size_t)node->op.operand_count;
    cairn_order order = {.work = work,
                         .before = calloc(steps, sizeof(int)),
                         .places = calloc(steps, sizeof(place)),
                         .users = cairn_for_slots(work, sizeof(users)),
                         .readers = calloc(operands, sizeof(reader))};
    cairn_status status = order.before && order.places && order.users && order.readers
                              ? CAIRN_OK
                              : CAIRN_NO_HEAP("the compiler");
    for (int i = 0; i < work->steps.count && status == CAIRN_OK; i++) {
        begin_visit(&order, i);
        status = visit(&order, context);
        end_visit(&order);
    }
    cairn_list_compact(&work->steps);
    free(order.before);
    free(order.places);
    free(order.users);
    free(order.readers);
    return status;
}
