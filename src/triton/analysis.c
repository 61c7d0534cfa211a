#include "triton/analysis.h"

#include "triton/values.h"

/* A search of the graph, which meets each node once. */
typedef struct walk {
    tt_module *module;
    tt_array pending;
} walk;

static walk begin_walk(tt_module *module) {
    module->visits++;
    return (walk){module, {0}};
}

static void reach(walk *self, tt_node *node) {
    if (!node || node->visit == self->module->visits)
        return;
    node->visit = self->module->visits;
    cairn_tt_push(self->module->arena, &self->pending, node);
}

static tt_node *next_node(walk *self) {
    return self->pending.count > 0 ? self->pending.items[--self->pending.count] : NULL;
}

static void reach_inputs(walk *self, const tt_node *node) {
    for (int i = 0; i < (node->kind == TT_JUMP ? 1 : node->operands.count); i++)
        reach(self, tt_operand(node, i));
    for (int i = 0; node->kind == TT_PHI && i < node->label->jumps.count; i++)
        reach(self, tt_incoming(node, i));
    for (int i = 0; node->body && i < node->body->arguments.count; i++)
        reach(self, tt_at(node->body->arguments, i));
    for (int i = 0; node->body && i < node->body->results.count; i++) {
        reach(self, tt_at(node->body->yields, i));
        reach(self, tt_at(node->body->results, i));
    }
}

/* For a block plus or minus a uniform one, the position of the former. Otherwise -1. */
static int shifted_operand(const tt_node *node) {
    tt_rule rule = node->kind == TT_APPLY ? node->function->rule : TT_NO_RULE;
    if ((rule == TT_SUM || rule == TT_DIFFERENCE) && tt_uniform(tt_operand(node, 1)))
        return 0;
    return rule == TT_SUM && tt_uniform(tt_operand(node, 0)) ? 1 : -1;
}

void cairn_tt_merge_offsets(tt_module *module) {
    for (tt_node *node = module->first; node; node = node->next) {
        const int outer = node->type.rank > 0 ? shifted_operand(node) : -1;
        const tt_node *earlier = outer < 0 ? NULL : tt_operand(node, outer);
        const int inner = earlier ? shifted_operand(earlier) : -1;
        if (inner < 0)
            continue;
        module->before = node;
        tt_node *offset =
            cairn_tt_compute(module, earlier->function == node->function ? "addi" : "subi",
                             TT_NODES(tt_uniform(tt_operand(earlier, 1 - inner)),
                                      tt_uniform(tt_operand(node, 1 - outer))));
        node->function = earlier->function;
        node->operands.items[0] = tt_operand(earlier, inner);
        node->operands.items[1] = cairn_tt_splat(module, offset, &node->type);
    }
    module->before = NULL;
}

/* The one block that all the phi's values differ from by a scalar, or NULL. */
static tt_node *root_of(tt_module *module, tt_node *phi) {
    walk search = begin_walk(module);
    tt_node *root = NULL;
    for (tt_node *node = phi; node; node = next_node(&search)) {
        if (node->kind == TT_PHI)
            reach_inputs(&search, node);
        else if (shifted_operand(node) >= 0)
            reach(&search, tt_operand(node, shifted_operand(node)));
        else if (root)
            return NULL;
        else
            root = node;
    }
    return root;
}

static tt_node *offset_from_root(tt_module *module, const tt_node *value) {
    tt_node *offset = cairn_tt_constant(module, value->type.element, 0);
    for (int shifted = 0; (shifted = shifted_operand(value)) >= 0;
         value = tt_operand(value, shifted)) {
        tt_node *step = tt_uniform(tt_operand(value, 1 - shifted));
        offset = cairn_tt_compute(module, value->function->name, TT_NODES(offset, step));
    }
    return offset;
}

/* The phi becomes its root plus a scalar phi, which this gives. */
static tt_node *split_phi(tt_module *module, tt_node *phi, tt_node *root) {
    module->before = phi;
    tt_node *scalar = tt_add(module, TT_PHI, &(tt_type){.element = phi->type.element}, 0, NULL);
    scalar->label = phi->label;
    scalar->number = phi->number;
    phi->label->phis.items[phi->number] = scalar;
    cairn_tt_push(module->arena, &phi->operands, root);
    cairn_tt_push(module->arena, &phi->operands, cairn_tt_splat(module, scalar, &phi->type));
    phi->kind = TT_APPLY;
    phi->function = cairn_tt_function("addi");
    return scalar;
}

void cairn_tt_carry_offsets(tt_module *module) {
    tt_array scalars = {0};
    for (tt_node *node = module->first; node; node = node->next) {
        tt_element element = node->type.element;
        bool is_candidate =
            node->kind == TT_PHI && node->type.rank > 0 && (element == TT_I32 || element == TT_I64);
        tt_node *root = is_candidate ? root_of(module, node) : NULL;
        if (root)
            cairn_tt_push(module->arena, &scalars, split_phi(module, node, root));
    }
    for (int i = 0; i < scalars.count; i++) {
        const tt_node *phi = tt_at(scalars, i);
        for (int k = 0; k < phi->label->jumps.count; k++) {
            tt_node *jump = module->before = tt_at(phi->label->jumps, k);
            jump->operands.items[1 + phi->number] = offset_from_root(module, tt_incoming(phi, k));
        }
    }
    module->before = NULL;
}

static bool has_effects(const tt_node *node) {
    return tt_writes(node) || node->kind == TT_ASSERT || node->kind == TT_PRINT ||
           node->kind == TT_LABEL || node->kind == TT_JUMP;
}

/* A dead phi leaves NULL in its label and its jumps. */
void cairn_tt_remove_dead_code(tt_module *module) {
    walk search = begin_walk(module);
    for (tt_node *node = module->first; node; node = node->next)
        if (has_effects(node))
            reach(&search, node);
    for (const tt_node *node = NULL; (node = next_node(&search));)
        reach_inputs(&search, node);
    for (tt_node *node = module->first; node; node = node->next) {
        if (node->visit == module->visits)
            continue;
        cairn_tt_remove(module, node);
        if (node->kind != TT_PHI)
            continue;
        node->label->phis.items[node->number] = NULL;
        for (int k = 0; k < node->label->jumps.count; k++)
            tt_at(node->label->jumps, k)->operands.items[1 + node->number] = NULL;
    }
}

/* Whether a loaded integer is behind the value, and no parameter's address. */
static bool comes_from_load(tt_node *value, int depth) {
    value = tt_uniform(value) ? tt_uniform(value) : value;
    if (value->is_address || value->type.element != TT_I64 || depth == 0)
        return false;
    for (int i = 0; i < value->operands.count && value->kind == TT_APPLY; i++)
        if (comes_from_load(tt_operand(value, i), depth - 1))
            return true;
    return value->kind == TT_LOAD;
}

/* Whether an integer is sometimes a parameter's address and sometimes loaded, as down a list. */
static bool may_be_loaded(const tt_node *node) {
    enum { MOST_STEPS = 8 };
    const bool is_choice = node->kind == TT_APPLY && node->function->rule == TT_CHOICE;
    const int count = node->kind == TT_PHI ? node->label->jumps.count : is_choice ? 2 : 0;
    for (int i = 0; i < count && node->is_address; i++) {
        tt_node *value = is_choice ? tt_operand(node, 1 + i) : tt_incoming(node, i);
        if (comes_from_load(value, MOST_STEPS))
            return true;
    }
    return false;
}

static void find_origins(tt_module *module, tt_node *access) {
    walk search = begin_walk(module);
    reach(&search, tt_operand(access, TT_ADDRESSES));
    for (tt_node *node = NULL; (node = next_node(&search));) {
        bool may_hold_address = node->type.element == TT_I64 || node->body;
        if (node->kind == TT_POINTER_PARAMETER) {
            cairn_tt_push(module->arena, &access->origins, node);
            node->is_written |= tt_writes(access);
        } else if (node->is_loaded_address) {
            access->may_use_table = true;
        } else if (may_hold_address && node->kind != TT_LOAD && node->kind != TT_ATOMIC) {
            access->may_use_table |= may_be_loaded(node);
            reach_inputs(&search, node);
        }
    }
}

void cairn_tt_find_sites(tt_module *module) {
    for (tt_node *node = module->first; node; node = node->next) {
        if (node->kind == TT_LOAD || tt_writes(node))
            find_origins(module, node);
        else if (!has_effects(node) || node->kind == TT_LABEL)
            continue;
        node->site = module->sites.count;
        cairn_tt_push(module->arena, &module->sites, node);
    }
}
