#include "triton/import/import.h"

#include <string.h>

#include "triton/import/ops.h"
#include "triton/values.h"

enum { MOST_NESTING = 200, MOST_BASIC_BLOCKS = 2000 };

typedef struct importer {
    tt_module *module;
    tt_arena *arena;
    int scope, scope_count, depth;
} importer;

typedef struct basic_block {
    const tt_statement *header; /* its label, or what opens the region */
    const tt_statement *last;
    tt_node *label;
    bool is_seen;
} basic_block;

typedef struct region {
    tt_array blocks, order; /* the order is backwards */
    tt_node *exit;          /* only if it has several blocks */
    tt_array yielded;
} region;

#define EXPECT(condition) TT_EXPECT(self->arena, condition)

static tt_array import_region(importer *self, const tt_statement *opener, tt_array arguments);

static bool is(const tt_statement *statement, const char *op) {
    return strcmp(statement->op, op) == 0;
}

static tt_array slice(tt_array array, int first, int end) {
    return first < end ? (tt_array){array.items + first, end - first, end - first} : (tt_array){0};
}

static tt_array from(tt_array array, int first) {
    return slice(array, first, array.count);
}

static tt_array prepended(importer *self, tt_node *head, tt_array rest) {
    tt_array all = {0};
    cairn_tt_push(self->arena, &all, head);
    for (int i = 0; i < rest.count; i++)
        cairn_tt_push(self->arena, &all, rest.items[i]);
    return all;
}

static void bind_all(importer *self, tt_array names, tt_array values) {
    EXPECT(names.count == values.count);
    for (int i = 0; i < names.count; i++)
        cairn_tt_bind(self->arena, self->scope, names.items[i], values.items[i]);
}

static tt_array look_up_all(importer *self, tt_array names) {
    tt_array values = {0};
    for (int i = 0; i < names.count; i++) {
        tt_node *value = cairn_tt_look_up(self->arena, self->scope, names.items[i]);
        EXPECT(value);
        cairn_tt_push(self->arena, &values, value);
    }
    return values;
}

static tt_node *new_label(importer *self) {
    return cairn_tt_make(self->module, TT_LABEL, NULL, 0, NULL);
}

/* The first jump to a label gives its phis their types. */
static void jump(importer *self, tt_node *condition, tt_node *label, tt_array values) {
    EXPECT(!condition || (condition->type.rank == 0 && condition->type.element == TT_I1));
    tt_node *node = tt_add(self->module, TT_JUMP, NULL, 0, NULL);
    node->operands = prepended(self, condition, values);
    node->label = label;
    for (int i = 0; i < values.count && label->jumps.count == 0; i++) {
        tt_node *phi = cairn_tt_make(self->module, TT_PHI, &tt_at(values, i)->type, 0, NULL);
        phi->label = label;
        phi->number = i;
        phi->is_address = tt_at(values, i)->is_address;
        cairn_tt_push(self->arena, &label->phis, phi);
    }
    EXPECT(values.count == label->phis.count);
    for (int i = 0; i < values.count; i++)
        EXPECT(tt_same_type(&tt_at(values, i)->type, &tt_at(label->phis, i)->type));
    cairn_tt_push(self->arena, &label->jumps, node);
}

static void jump_unless(importer *self, tt_node *condition, tt_node *label) {
    EXPECT(condition);
    tt_node *yes = cairn_tt_constant(self->module, TT_I1, 1);
    jump(self, cairn_tt_compute(self->module, "xori", TT_NODES(condition, yes)), label,
         (tt_array){0});
}

/* Gives its phis. */
static tt_array place(importer *self, tt_node *label) {
    cairn_tt_insert(self->module, label);
    for (int i = 0; i < label->phis.count; i++)
        cairn_tt_insert(self->module, label->phis.items[i]);
    return label->phis;
}

/* Takes the pairs in `(%a = %x, %b = %y)`, starts a loop that carries them, and binds the names. */
static tt_node *begin_loop(importer *self, tt_array pairs) {
    tt_array names = {0};
    tt_array starts = {0};
    for (int i = 0; i < pairs.count; i++)
        cairn_tt_push(self->arena, i % 2 ? &starts : &names, pairs.items[i]);
    tt_node *head = new_label(self);
    jump(self, NULL, head, look_up_all(self, starts));
    bind_all(self, names, place(self, head));
    return head;
}

/* The counter stops at the bound, so that it cannot wrap round. */
static tt_array import_for(importer *self, const tt_statement *statement) {
    tt_module *module = self->module;
    EXPECT(statement->names.count >= 4);
    tt_array limits = look_up_all(self, slice(statement->names, 2, 4));
    tt_node *end = tt_at(limits, 0);
    tt_node *step = tt_at(limits, 1);
    tt_array pairs = prepended(self, statement->names.items[1], from(statement->names, 4));
    tt_node *head = begin_loop(self, prepended(self, statement->names.items[0], pairs));
    tt_node *counter = tt_at(head->phis, 0);
    tt_node *exit = new_label(self);
    const char *is_done = strstr(statement->words, "unsigned") ? "cmpi uge" : "cmpi sge";
    jump(self, cairn_tt_compute(module, is_done, TT_NODES(counter, end)), exit, (tt_array){0});
    if (step->kind != TT_CONSTANT || step->number == 0) {
        tt_node *zero = cairn_tt_constant(module, step->type.element, 0);
        tt_node *moves = cairn_tt_compute(module, "cmpi ne", TT_NODES(step, zero));
        tt_add(module, TT_ASSERT, &moves->type, 1, &moves)->text = "a range's step must not be 0";
    }
    tt_array carried = import_region(self, statement, (tt_array){0});
    tt_node *left = cairn_tt_compute(module, "subi", TT_NODES(end, counter));
    tt_node *taken = cairn_tt_compute(module, "minui", TT_NODES(left, step));
    tt_node *next = cairn_tt_compute(module, "addi", TT_NODES(counter, taken));
    jump(self, NULL, head, prepended(self, next, carried));
    place(self, exit);
    return from(head->phis, 1);
}

static tt_array import_while(importer *self, const tt_statement *statement) {
    tt_node *head = begin_loop(self, statement->names);
    tt_node *exit = new_label(self);
    tt_array checked = import_region(self, statement, (tt_array){0});
    jump_unless(self, tt_at(checked, 0), exit);
    jump(self, NULL, head, import_region(self, statement->closer, from(checked, 1)));
    place(self, exit);
    return from(checked, 1);
}

static tt_array import_if(importer *self, const tt_statement *statement) {
    tt_node *otherwise = new_label(self);
    tt_node *end = new_label(self);
    jump_unless(self, tt_at(look_up_all(self, statement->names), 0), otherwise);
    jump(self, NULL, end, import_region(self, statement, (tt_array){0}));
    place(self, otherwise);
    tt_array values = {0};
    if (statement->closer->closer)
        values = import_region(self, statement->closer, (tt_array){0});
    jump(self, NULL, end, values);
    return place(self, end);
}

static tt_array import_function(importer *self, const tt_statement *header, tt_array arguments) {
    EXPECT(header);
    int outer = self->scope;
    self->scope = ++self->scope_count;
    bind_all(self, header->names, arguments);
    tt_array results = import_region(self, header, (tt_array){0});
    self->scope = outer;
    return results;
}

static tt_array import_call(importer *self, const tt_statement *statement) {
    EXPECT(statement->symbol);
    return import_function(self,
                           cairn_tt_look_up(self->arena, TT_FUNCTION_SCOPE, statement->symbol),
                           look_up_all(self, statement->names));
}

/* A combiner takes an element of each operand, and then another of each. */
static tt_body *import_body(importer *self, const tt_statement *statement, tt_array operands,
                            int rounds) {
    tt_module *module = self->module;
    tt_body *body = TT_NEW(self->arena, tt_body);
    module->body_depth++;
    body->first = cairn_tt_insert(module, new_label(self));
    for (int i = 0; i < rounds * operands.count; i++) {
        tt_type type = {.element = tt_at(operands, i % operands.count)->type.element};
        cairn_tt_push(self->arena, &body->arguments, tt_add(module, TT_ARGUMENT, &type, 0, NULL));
    }
    body->yields = import_region(self, statement, body->arguments);
    body->last = cairn_tt_insert(module, new_label(self));
    module->body_depth--;
    return body;
}

static tt_array import_higher_order(importer *self, const tt_statement *statement, tt_kind kind) {
    tt_module *module = self->module;
    tt_array operands = look_up_all(self, statement->names);
    EXPECT(operands.count > 0);
    const tt_type given = tt_at(operands, 0)->type;
    tt_type shape = given;
    int axis = kind == TT_MAP ? 0 : cairn_tt_axis_of(module, statement, given.rank);
    if (kind == TT_MAP && !tt_starts_with(cairn_tt_attribute(statement, "pack"), "1 "))
        TT_REFUSE(self->arena, "map_elementwise is supported only with pack=1");
    for (int later = axis + 1; kind == TT_REDUCE && later < given.rank; later++)
        shape.shape[later - 1] = given.shape[later];
    shape.rank -= kind == TT_REDUCE;
    bool has_nothing_to_do = kind != TT_MAP && given.shape[axis] == 1;
    for (int i = 0; i < operands.count; i++) {
        tt_node *operand = tt_at(operands, i);
        EXPECT(tt_same_shape(&operand->type, &given));
        operands.items[i] = has_nothing_to_do ? cairn_tt_reshape(module, operand, &shape)
                                              : cairn_tt_copy(module, operand);
    }
    if (has_nothing_to_do)
        return operands;
    tt_body *body = import_body(self, statement, operands, kind == TT_MAP ? 1 : 2);
    tt_node *node = tt_add(module, kind, &given, operands.count, (tt_node **)operands.items);
    node->body = body;
    node->number = axis;
    node->is_reversed = tt_starts_with(cairn_tt_attribute(statement, "reverse"), "true");
    EXPECT(kind == TT_MAP || body->yields.count == operands.count);
    for (int i = 0; i < body->yields.count; i++) {
        const tt_type *yielded = &tt_at(body->yields, i)->type;
        EXPECT(yielded->rank == 0);
        EXPECT(kind == TT_MAP || yielded->element == tt_at(operands, i)->type.element);
        shape.element = yielded->element;
        cairn_tt_push(self->arena, &body->results, tt_add(module, TT_RESULT, &shape, 1, &node));
    }
    return body->results;
}

static tt_array import_statement(importer *self, const tt_statement *statement) {
    if (is(statement, "scf.for"))
        return import_for(self, statement);
    if (is(statement, "scf.while"))
        return import_while(self, statement);
    if (is(statement, "scf.if"))
        return import_if(self, statement);
    if (is(statement, "tt.call"))
        return import_call(self, statement);
    if (is(statement, "tt.reduce"))
        return import_higher_order(self, statement, TT_REDUCE);
    if (is(statement, "tt.scan"))
        return import_higher_order(self, statement, TT_SCAN);
    if (is(statement, "tt.map_elementwise"))
        return import_higher_order(self, statement, TT_MAP);
    return cairn_tt_import_op(self->module, statement, look_up_all(self, statement->names));
}

static const tt_statement *after(const tt_statement *statement) {
    while (statement->closer)
        statement = statement->closer;
    return statement->next;
}

static bool is_label(const char *name) {
    return *name == '^';
}

static basic_block *block_named(importer *self, const region *blocks, const char *name) {
    for (int i = 0; i < blocks->blocks.count; i++) {
        basic_block *block = blocks->blocks.items[i];
        if (is(block->header, name))
            return block;
    }
    TT_REFUSE(self->arena, "there is no label %s", name);
}

/* In `%condition, ^a(%x, %y), ^b`, the first label is taken if the condition holds. */
static void import_branch(importer *self, const region *blocks, tt_array names) {
    int first = names.count > 0 && !is_label(names.items[0]);
    tt_node *condition = tt_at(look_up_all(self, slice(names, 0, first)), 0);
    for (int end = first; first < names.count; first = end, condition = NULL) {
        for (end++; end < names.count && !is_label(names.items[end]);)
            end++;
        jump(self, condition, block_named(self, blocks, names.items[first])->label,
             look_up_all(self, slice(names, first + 1, end)));
    }
}

static void enter(importer *self, const tt_statement *statement) {
    self->module->location = statement->location;
    if (statement->unknown_type)
        TT_REFUSE(self->arena, "the type %s is not supported", statement->unknown_type);
}

static void import_block(importer *self, region *blocks, const basic_block *block) {
    const tt_statement *statement = block->header->next;
    for (; !is(statement, "}") && !is_label(statement->op); statement = after(statement)) {
        enter(self, statement);
        if (tt_starts_with(statement->op, "cf.")) {
            import_branch(self, blocks, statement->names);
        } else if (strstr(statement->op, ".return") || is(statement, "scf.yield") ||
                   is(statement, "scf.condition")) {
            blocks->yielded = look_up_all(self, statement->names);
            if (blocks->exit)
                jump(self, NULL, blocks->exit, blocks->yielded);
        } else {
            bind_all(self, statement->results, import_statement(self, statement));
        }
    }
}

static void find_blocks(importer *self, const tt_statement *opener, region *out) {
    const tt_statement *header = is_label(opener->next->op) ? opener->next : opener;
    do {
        basic_block *block = TT_NEW(self->arena, basic_block);
        *block = (basic_block){.header = header, .last = header, .label = new_label(self)};
        cairn_tt_push(self->arena, &out->blocks, block);
        if (out->blocks.count > MOST_BASIC_BLOCKS)
            TT_REFUSE(self->arena, "a function has more than %d branches", MOST_BASIC_BLOCKS);
        for (header = header->next; !is(header, "}") && !is_label(header->op);
             header = after(header))
            block->last = header;
    } while (!is(header, "}"));
}

/* Lists each block after those that it branches to. */
static void order_blocks(importer *self, region *blocks, basic_block *block) {
    if (block->is_seen)
        return;
    block->is_seen = true;
    const tt_array *names = &block->last->names;
    for (int i = names->count - 1; i >= 0; i--)
        if (is_label(names->items[i]))
            order_blocks(self, blocks, block_named(self, blocks, names->items[i]));
    cairn_tt_push(self->arena, &blocks->order, block);
}

/* Gives the values that the region yields. `arguments` are for the names in its first label. */
static tt_array import_region(importer *self, const tt_statement *opener, tt_array arguments) {
    EXPECT(opener && opener->closer);
    if (++self->depth > MOST_NESTING)
        TT_REFUSE(self->arena, "calls, loops and branches nest more than %d deep", MOST_NESTING);
    const char *location = self->module->location;
    region blocks = {0};
    find_blocks(self, opener, &blocks);
    EXPECT(blocks.blocks.items);
    basic_block *entry = blocks.blocks.items[0];
    order_blocks(self, &blocks, entry);
    blocks.exit = blocks.order.count > 1 ? new_label(self) : NULL;
    for (int i = blocks.order.count - 1; i >= 0; i--) {
        const basic_block *block = blocks.order.items[i];
        tt_array values = block == entry ? arguments : place(self, block->label);
        if (block->header != opener)
            bind_all(self, block->header->names, values);
        import_block(self, &blocks, block);
    }
    EXPECT(entry->label->jumps.count == 0);
    self->depth--;
    self->module->location = location;
    return blocks.exit ? place(self, blocks.exit) : blocks.yielded;
}

/* A float arrives as a double. */
static tt_node *add_parameter(importer *self, const tt_written_type *written, const char *name,
                              int64_t number) {
    const tt_element element = written->type.element;
    EXPECT(written->type.rank == 0);
    tt_node *node =
        tt_add(self->module, written->is_pointer ? TT_POINTER_PARAMETER : TT_SCALAR_PARAMETER,
               &(tt_type){.element = tt_is_float(element) ? TT_F64 : TT_I64}, 0, NULL);
    node->text = name;
    node->number = number;
    node->is_address = written->is_pointer;
    cairn_tt_push(self->arena, &self->module->parameters, node);
    return cairn_tt_convert(self->module, node, element, false);
}

void cairn_tt_import(tt_module *module, const char *text) {
    importer *self = &(importer){.module = module, .arena = module->arena};
    const tt_statement *header = cairn_tt_parse(self->arena, text);
    while (header && !(is(header, "tt.func") && tt_starts_with(header->words, " public")))
        header = header->next;
    EXPECT(header && header->symbol && header->types.count == header->names.count);
    module->name = header->symbol;
    enter(self, header);
    tt_array arguments = {0};
    int64_t counts[2] = {0};
    for (int i = 0; i < header->names.count; i++) {
        const tt_written_type *type = header->types.items[i];
        const char *name = header->source_names.items[i];
        name = name ? name : (const char *)header->names.items[i] + 1;
        cairn_tt_push(self->arena, &arguments,
                      add_parameter(self, type, name, counts[type->is_pointer]++));
    }
    import_function(self, header, arguments);
}
