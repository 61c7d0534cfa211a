#include "compiler/fuse_pair.h"

#include <string.h>

#include "compiler/simplify.h"
#include "ir/footprint.h"

enum { MAX_STORES = 2 * CAIRN_MAX_KERNEL_OPERANDS, MAX_DRAW = UINT8_MAX, DRAW_STEP = 4 };

typedef struct store {
    cairn_tensor view;
    cairn_ssa value;
    unsigned guards; /* bit k: the value is invalid if a check of kernel k fails */
} store;

typedef struct fuser {
    const cairn_domain *domain;
    cairn_draft draft;
    bool refused;
    unsigned checkers; /* bit k: kernel k has checks */
    unsigned guards;   /* as in `store`, for the instruction being copied */
    int key;
    uint64_t counter;
    int operand_count, store_count;
    cairn_operand operands[CAIRN_MAX_KERNEL_OPERANDS]; /* as the draft numbers them */
    store stores[MAX_STORES];
} fuser;

static bool coincide(const cairn_tensor *a, const cairn_tensor *b) {
    return a->buffer == b->buffer && a->dtype == b->dtype && a->offset == b->offset &&
           memcmp(a->strides, b->strides, (size_t)a->rank * sizeof(int64_t)) == 0;
}

static uint32_t moving_axes(const cairn_tensor *view) {
    uint32_t axes = 0;
    for (int axis = 0; axis < view->rank; axis++)
        axes |= (uint32_t)(view->strides[axis] != 0) << axis;
    return axes;
}

static uint32_t all_axes(const fuser *self) {
    return (1U << self->domain->rank) - 1;
}

static int operand_for(fuser *self, const cairn_tensor *view, cairn_access access) {
    for (int i = 0; i < self->operand_count; i++)
        if (self->operands[i].access == access && coincide(&self->operands[i].tensor, view))
            return i;
    if (self->operand_count == CAIRN_MAX_KERNEL_OPERANDS) {
        self->refused = true;
        return 0;
    }
    self->operands[self->operand_count] = (cairn_operand){*view, access};
    return self->operand_count++;
}

/* Finds the pending store of exactly these elements. Any other overlap prevents the fusion. */
static store *find_store(fuser *self, const cairn_tensor *view) {
    store *found = NULL;
    for (int i = 0; i < self->store_count; i++) {
        if (coincide(&self->stores[i].view, view))
            found = &self->stores[i];
        else
            self->refused |= cairn_views_may_meet(&self->stores[i].view, view);
    }
    return found;
}

static cairn_ssa load(fuser *self, const cairn_tensor *view) {
    const store *earlier = find_store(self, view);
    if (earlier) {
        self->guards = earlier->guards;
        return cairn_draft_convert(&self->draft, earlier->value, view->dtype);
    }
    uint32_t moving = moving_axes(view);
    uint32_t reduced = self->domain->reduced;
    cairn_level level = reduced && !(moving & reduced) ? CAIRN_PER_ROW : CAIRN_PER_POINT;
    return cairn_build_load(&self->draft.builder, operand_for(self, view, CAIRN_READ), view->dtype,
                            moving ? level : CAIRN_PER_OP);
}

/* A program's stores come last, so they are never forwarded to its own loads. */
static void add_store(fuser *self, const cairn_tensor *view, cairn_ssa value) {
    store *place = find_store(self, view);
    *(place ? place : &self->stores[self->store_count++]) = (store){*view, value, self->guards};
}

static cairn_ssa draw(fuser *self, const cairn_node *node, const cairn_tensor *index, int own) {
    uint64_t number = (node->counter - self->counter) / DRAW_STEP + (uint64_t)own;
    self->refused |= node->key != self->key || number > MAX_DRAW;
    return cairn_build_random(&self->draft.builder, operand_for(self, index, CAIRN_UNTOUCHED),
                              (int)(number & MAX_DRAW));
}

static cairn_ssa copy_transfer(fuser *self, const cairn_node *node, int which,
                               const cairn_instruction *instruction, cairn_ssa argument) {
    cairn_tensor view = cairn_view_in_domain(self->domain, which, node->op.kernel.rank,
                                             cairn_op_tensor(&node->op, instruction->number));
    if (instruction->primitive == CAIRN_P_LOAD)
        return load(self, &view);
    if (instruction->primitive == CAIRN_P_RANDOM && instruction->arity > 0)
        return cairn_build_seeded(&self->draft.builder, operand_for(self, &view, CAIRN_UNTOUCHED),
                                  instruction->detail, argument);
    if (instruction->primitive == CAIRN_P_RANDOM)
        return draw(self, node, &view, instruction->detail);
    if (instruction->primitive == CAIRN_P_INDEX)
        return cairn_build_index(&self->draft.builder, operand_for(self, &view, CAIRN_UNTOUCHED));
    self->guards |= instruction->survives_checks ? 0 : self->checkers & 1U << which;
    add_store(self, &view, argument);
    return 0;
}

/* The builder infers each value's level again, so the old program's EXPANDs are dropped. */
static cairn_ssa copy_instruction(fuser *self, const cairn_node *node, int which,
                                  const cairn_instruction *instruction, const cairn_ssa *given) {
    cairn_builder *builder = &self->draft.builder;
    switch (instruction->primitive) {
    case CAIRN_P_CONSTANT:
        return cairn_type_is_float(instruction->type)
                   ? cairn_build_real(builder, instruction->constant.real, instruction->type)
                   : cairn_build_integer(builder, instruction->constant.integer, instruction->type);
    case CAIRN_P_SCALAR:
        return cairn_draft_scalar(&self->draft, node->op.kernel.scalars[instruction->number],
                                  instruction->type);
    case CAIRN_P_LOAD:
    case CAIRN_P_STORE:
    case CAIRN_P_INDEX:
    case CAIRN_P_RANDOM:
        return copy_transfer(self, node, which, instruction, given[0]);
    case CAIRN_P_NARROW:
        return cairn_draft_convert(&self->draft, given[0], instruction->detail);
    case CAIRN_P_EXPAND:
        return given[0];
    case CAIRN_P_REDUCE:
        return cairn_draft_reduce(&self->draft, instruction->detail, given[0]);
    case CAIRN_P_CHECK:
        self->checkers |= 1U << which;
        cairn_build_check(builder, given[0], instruction->failure);
        return 0;
    default:
        return cairn_draft_apply(&self->draft, instruction->primitive, given);
    }
}

static bool is_sound(const fuser *self) {
    return !self->refused && !self->draft.builder.mistake;
}

static void copy_program(fuser *self, const cairn_node *node, int which) {
    const cairn_program *program = node->op.kernel.program;
    cairn_ssa values[CAIRN_MAX_INSTRUCTIONS] = {0};
    unsigned guards[CAIRN_MAX_INSTRUCTIONS] = {0};
    for (int i = 0; i < program->length && is_sound(self); i++) {
        const uint8_t *arguments = program->instructions[i].arguments;
        const cairn_ssa given[] = {values[arguments[0]], values[arguments[1]],
                                   values[arguments[2]]};
        self->guards = 0;
        for (int k = 0; k < program->instructions[i].arity; k++)
            self->guards |= guards[arguments[k]];
        values[i] = copy_instruction(self, node, which, &program->instructions[i], given);
        guards[i] = self->guards;
    }
}

/* A store may overlap another operand only element for element, since only the loads of the same
 * point are sure to come before it. */
static void write_store(fuser *self, const store *pending) {
    const cairn_tensor *view = &pending->view;
    uint32_t moving = moving_axes(view);
    bool per_point = moving == all_axes(self);
    self->refused |= !per_point && moving != (all_axes(self) & ~self->domain->reduced);
    for (int i = 0; i < self->operand_count; i++) {
        const cairn_tensor *other = &self->operands[i].tensor;
        self->refused |= cairn_views_may_meet(view, other) && !(per_point && coincide(view, other));
    }
    /* A failure does not say which check failed, so a store depends on all of them or on none. */
    self->refused |= pending->guards != 0 && pending->guards != self->checkers;
    cairn_builder *builder = &self->draft.builder;
    cairn_ssa added =
        cairn_build_store(builder, operand_for(self, view, CAIRN_WRITE), view->dtype,
                          per_point ? CAIRN_PER_POINT : CAIRN_PER_ROW, pending->value);
    builder->instructions[added].survives_checks = self->checkers && !pending->guards;
}

/* Gives the op only the operands and scalars that the program still uses, the outputs first. */
static void renumber(const fuser *self, cairn_program *program, cairn_op *op) {
    int places[CAIRN_MAX_KERNEL_OPERANDS] = {0}; /* each one more than the new number */
    int scalars = 0;
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < program->length; i++) {
            cairn_instruction *instruction = &program->instructions[i];
            int old = instruction->number;
            if (round == 0 && instruction->primitive == CAIRN_P_SCALAR) {
                op->kernel.scalars[scalars] = self->draft.scalars[old];
                instruction->number = (uint8_t)scalars++;
            } else if (cairn_names_operand(instruction) &&
                       (instruction->primitive == CAIRN_P_STORE) == (round == 0)) {
                if (!places[old]) {
                    op->operands[op->operand_count] = self->operands[old];
                    places[old] = ++op->operand_count;
                }
                instruction->number = (uint8_t)(places[old] - 1);
            }
        }
    }
    program->operand_count = op->operand_count;
    program->scalar_count = scalars;
}

static void set_shape(cairn_op *op, const cairn_domain *domain) {
    op->kernel.rank = domain->rank;
    op->kernel.reduced = domain->reduced;
    memcpy(op->kernel.shape, domain->shape, sizeof domain->shape);
}

void cairn_move_to_domain(cairn_node *node, const cairn_domain *domain, int which) {
    for (int i = 0; i < node->op.operand_count; i++)
        node->operands[i].tensor =
            cairn_view_in_domain(domain, which, node->op.kernel.rank, &node->operands[i].tensor);
    set_shape(&node->op, domain);
}

static cairn_status finish(fuser *self, const char *name, cairn_reduction_order order,
                           cairn_node **out) {
    cairn_program *program = NULL;
    CAIRN_TRY(cairn_build_finish(&self->draft.builder, &program));
    cairn_operand operands[CAIRN_MAX_KERNEL_OPERANDS];
    cairn_op op = {.opcode = CAIRN_OP_KERNEL, .name = name, .operands = operands};
    op.kernel.program = program;
    op.kernel.order = order;
    set_shape(&op, self->domain);
    renumber(self, program, &op);
    cairn_node *node = cairn_node_create(&op);
    if (!node) {
        free(program);
        return CAIRN_NO_HEAP("a fused kernel");
    }
    node->owned_program = program;
    node->is_fusible = true;
    node->key = program->draw_count > 0 ? self->key : CAIRN_NO_KEY;
    node->counter = self->counter;
    cairn_domain simplest = cairn_domain_of(&node->op);
    cairn_move_to_domain(node, &simplest, 0);
    *out = node;
    return CAIRN_OK;
}

static bool reduces(const cairn_node *node) {
    return node && node->op.kernel.program->reduction_count > 0;
}

/* Fails if the two kernels need different orders. A reduction over one element gives the same
 * result in every order. */
static bool choose_reduction_order(const cairn_domain *domain, const cairn_node *first,
                                   const cairn_node *second, cairn_reduction_order *out) {
    const cairn_kernel_attributes *a = &first->op.kernel;
    const cairn_kernel_attributes *b = second ? &second->op.kernel : a;
    bool a_reduces = reduces(first) && (a->reduced || !domain->reduced);
    bool b_reduces = reduces(second) && (b->reduced || !domain->reduced);
    *out = a_reduces || (a->reduced && !b_reduces) ? a->order : b->order;
    if (a_reduces != reduces(first) || b_reduces != reduces(second))
        return false;
    return !a_reduces || !b_reduces ||
           (a->order.lanes == b->order.lanes && a->order.chunk == b->order.chunk);
}

static int count_reductions(const cairn_node *node) {
    return node ? node->op.kernel.program->reduction_count : 0;
}

cairn_status cairn_fuse_pair(const cairn_domain *domain, const cairn_node *first,
                             const cairn_node *second, cairn_is_live is_live, const void *context,
                             cairn_node **out) {
    *out = NULL;
    cairn_reduction_order order;
    if (!choose_reduction_order(domain, first, second, &order) ||
        count_reductions(first) + count_reductions(second) > CAIRN_MAX_REDUCTIONS)
        return CAIRN_OK;
    bool second_leads = second && second->key != CAIRN_NO_KEY &&
                        (first->key == CAIRN_NO_KEY || second->counter < first->counter);
    const cairn_node *drawer = second_leads ? second : first;
    fuser self = {.domain = domain, .key = drawer->key, .counter = drawer->counter};
    copy_program(&self, first, 0);
    if (second)
        copy_program(&self, second, 1);
    for (int i = 0; i < self.store_count && is_sound(&self); i++)
        if (is_live(context, self.stores[i].view.buffer))
            write_store(&self, &self.stores[i]);
    return is_sound(&self) ? finish(&self, first->op.name, order, out) : CAIRN_OK;
}

cairn_status cairn_rewrite_kernel(void **step, cairn_is_live is_live, const void *context) {
    cairn_node *node = *step;
    cairn_node *rewritten = NULL;
    cairn_domain domain = cairn_domain_of(&node->op);
    CAIRN_TRY(cairn_fuse_pair(&domain, node, NULL, is_live, context, &rewritten));
    if (rewritten) {
        rewritten->origins = node->origins;
        rewritten->last_origin = node->last_origin;
        cairn_node_free(node);
        *step = rewritten;
    }
    return CAIRN_OK;
}
