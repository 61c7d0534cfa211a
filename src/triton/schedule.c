#include "triton/schedule.h"

#include "base/arith.h"

enum {
    /* A function of coordinates and scalars with up to so many operations is never stored. */
    MOST_RECOMPUTED = 24,
    /* Bounds the recursion that writes a loop. */
    MOST_DEPTH = 256
};

typedef struct scheduler {
    tt_module *module;
    bool parameters_may_overlap;
    tt_array nodes;  /* by position */
    tt_array writes; /* those after the current node, the nearest last */
} scheduler;

static bool is_block(const tt_node *node) {
    return node && node->type.rank > 0;
}

static int weight_of(const tt_node *node) {
    if (!is_block(node) || node->kind == TT_RANGE)
        return 0;
    if (node->kind == TT_VIEW)
        return tt_operand(node, 0)->schedule.weight;
    if (node->kind != TT_APPLY || node->function->primitive)
        return MOST_RECOMPUTED + 1;
    int weight = node->function->domain == TT_ON_FLOATS ? MOST_RECOMPUTED / 3 : 1;
    for (int i = 0; i < node->operands.count; i++)
        weight += tt_operand(node, i)->schedule.weight;
    return (int)cairn_min(weight, MOST_RECOMPUTED + 1);
}

static void number_nodes(scheduler *self) {
    int segment = 0;
    for (tt_node *node = self->module->first; node; node = node->next) {
        int position = self->nodes.count;
        segment += node->kind == TT_LABEL && node->jumps.count > 0;
        node->schedule = (tt_schedule){.position = position,
                                       .segment = segment,
                                       .first = position,
                                       .last = position,
                                       .weight = weight_of(node)};
        segment += node->kind == TT_JUMP;
        cairn_tt_push(self->module->arena, &self->nodes, node);
    }
}

static bool may_alias(const scheduler *self, const tt_node *a, const tt_node *b) {
    bool shares = self->parameters_may_overlap || a->may_use_table || b->may_use_table;
    for (int i = 0; i < a->origins.count; i++)
        for (int k = 0; k < b->origins.count; k++)
            shares |= a->origins.items[i] == b->origins.items[k];
    return shares;
}

static bool is_overwritten(const scheduler *self, const tt_node *load) {
    for (int i = self->writes.count - 1; i >= 0; i--) {
        const tt_node *write = tt_at(self->writes, i);
        if (write->schedule.position > load->schedule.last)
            break;
        if (may_alias(self, load, write))
            return true;
    }
    return false;
}

static bool ends_in_its_segment(const scheduler *self, const tt_node *node) {
    return tt_at(self->nodes, node->schedule.last)->schedule.segment == node->schedule.segment;
}

static bool can_be_lazy(const scheduler *self, const tt_node *node) {
    const tt_schedule *plan = &node->schedule;
    bool is_elementwise = node->kind == TT_VIEW || node->kind == TT_APPLY ||
                          node->kind == TT_GATHER || node->kind == TT_LOAD;
    if (node->kind == TT_RANGE || !is_elementwise || plan->depth > MOST_DEPTH)
        return node->kind == TT_RANGE;
    if (node->kind == TT_VIEW || plan->weight <= MOST_RECOMPUTED ||
        (node->kind == TT_APPLY && plan->is_index))
        return true;
    return ends_in_its_segment(self, node) && (!plan->has_many_users || plan->is_index) &&
           !(node->kind == TT_LOAD && is_overwritten(self, node));
}

static void note_use(const tt_node *node, int index) {
    const tt_schedule *outer = &node->schedule;
    tt_node *operand = tt_operand(node, index);
    tt_schedule *plan = &operand->schedule;
    bool is_fused = outer->place == TT_LAZY;
    bool is_access = node->kind == TT_LOAD || tt_writes(node);
    const tt_node *user = is_fused ? outer->user : node;
    if (node->kind == TT_JUMP) /* each phi has loops of its own */
        user = tt_at(node->label->phis, index - 1);
    bool is_repeated = plan->user && plan->user != user;
    bool is_broadcast = node->kind == TT_VIEW && tt_count(&node->type) > tt_count(&operand->type);
    plan->has_many_users |= is_repeated || is_broadcast || (is_fused && outer->has_many_users);
    plan->user = user;
    plan->last = (int)cairn_max(plan->last, is_fused ? outer->last : outer->position);
    plan->depth = (int)cairn_max(plan->depth, is_fused ? outer->depth + 1 : 0);
    if (!tt_is_float(operand->type.element))
        plan->is_index |= is_access ? index <= TT_MASK : is_fused && outer->is_index;
}

static void place_values(scheduler *self) {
    for (tt_node *node = self->module->last; node; node = node->previous) {
        node->schedule.place = !is_block(node)           ? TT_VARIABLE
                               : can_be_lazy(self, node) ? TT_LAZY
                                                         : TT_STORED;
        for (int i = 0; i < node->operands.count; i++)
            if (is_block(tt_operand(node, i)))
                note_use(node, i);
        if (tt_writes(node))
            cairn_tt_push(self->module->arena, &self->writes, node);
    }
}

/* A matrix that is only transposed on its way into a dot needs no copy either. */
static void find_aliases(const scheduler *self) {
    for (tt_node *node = self->module->last; node; node = node->previous) {
        if (node->kind != TT_COPY)
            continue;
        tt_node *source = tt_operand(node, 0);
        if (node->is_dot_factor && tt_is_turned(source))
            source = tt_operand(source, 0);
        if (source->schedule.place == TT_STORED) {
            node->schedule.place = TT_ALIAS;
            source->schedule.last = (int)cairn_max(source->schedule.last, node->schedule.last);
        }
    }
}

static bool has_storage(const tt_node *node) {
    return tt_has_value(node) && node->schedule.place == TT_STORED && !node->schedule.home;
}

/* A value that is last needed to become a phi is computed straight into that phi's spare block. */
static void find_homes(const scheduler *self, const tt_node *jump) {
    for (int i = 0; i < jump->label->phis.count; i++) {
        tt_node *phi = tt_at(jump->label->phis, i);
        tt_node *value = tt_operand(jump, 1 + i);
        if (!is_block(phi))
            continue;
        int first = jump->schedule.position;
        if (has_storage(value) && value->kind != TT_PHI && value->kind != TT_RESULT &&
            value->schedule.last == first && ends_in_its_segment(self, value)) {
            value->schedule.home = phi;
            first = value->schedule.position;
        }
        phi->schedule.first = (int)cairn_min(phi->schedule.first, first);
        phi->schedule.last = (int)cairn_max(phi->schedule.last, jump->schedule.position);
    }
}

/* What a loop uses from outside must last through all its rounds. */
static void outlive_loop(const scheduler *self, const tt_node *jump) {
    const int head = jump->label->schedule.position;
    for (int i = 0; i < head && head < jump->schedule.position; i++) {
        tt_schedule *plan = &tt_at(self->nodes, i)->schedule;
        if (plan->last > head)
            plan->last = (int)cairn_max(plan->last, jump->schedule.position);
    }
}

static int64_t storage_size(const tt_node *node) {
    return cairn_round_up(tt_bytes(&node->type), CAIRN_CACHE_LINE) * (node->kind == TT_PHI ? 2 : 1);
}

/* Puts the node in the first gap among the live ones, which are in order of their offsets. */
static void fit_in(scheduler *self, tt_array *live, tt_node *node) {
    int kept = 0;
    for (int i = 0; i < live->count; i++)
        if (tt_at(*live, i)->schedule.last >= node->schedule.first)
            live->items[kept++] = live->items[i];
    live->count = kept;
    int slot = 0;
    int64_t offset = 0;
    for (; slot < kept && tt_at(*live, slot)->schedule.offset < offset + storage_size(node); slot++)
        offset = tt_at(*live, slot)->schedule.offset + storage_size(tt_at(*live, slot));
    node->schedule.offset = offset;
    cairn_tt_push(self->module->arena, live, node);
    for (int i = kept; i > slot; i--)
        live->items[i] = live->items[i - 1];
    live->items[slot] = node;
}

static int by_start(const void *first, const void *second) {
    const tt_schedule *a = &(*(tt_node *const *)first)->schedule;
    const tt_schedule *b = &(*(tt_node *const *)second)->schedule;
    return a->first != b->first ? a->first - b->first : a->position - b->position;
}

static int64_t allocate(scheduler *self) {
    tt_array stored = {0};
    tt_array live = {0};
    int64_t size = 0;
    for (tt_node *node = self->module->first; node; node = node->next) {
        if (node->kind == TT_RESULT)
            node->schedule.first = tt_operand(node, 0)->schedule.position;
        if (has_storage(node))
            cairn_tt_push(self->module->arena, &stored, node);
    }
    if (stored.count > 0)
        qsort(stored.items, (size_t)stored.count, sizeof(void *), by_start);
    for (int i = 0; i < stored.count; i++) {
        tt_node *node = tt_at(stored, i);
        fit_in(self, &live, node);
        size = cairn_max(size, node->schedule.offset + storage_size(node));
    }
    return size;
}

int64_t cairn_tt_schedule(tt_module *module, bool parameters_may_overlap) {
    scheduler self = {.module = module, .parameters_may_overlap = parameters_may_overlap};
    number_nodes(&self);
    place_values(&self);
    find_aliases(&self);
    for (const tt_node *node = module->first; node; node = node->next)
        if (node->kind == TT_JUMP)
            find_homes(&self, node);
    for (const tt_node *node = module->first; node; node = node->next)
        if (node->kind == TT_JUMP)
            outlive_loop(&self, node);
    return allocate(&self);
}
