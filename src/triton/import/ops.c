#include "triton/import/ops.h"

#include <string.h>

#include "base/arith.h"
#include "base/settings.h"
#include "triton/values.h"

typedef struct op {
    tt_module *module;
    const tt_statement *statement;
    tt_node **in;
    int count;
    const tt_written_type
        *written; /* the statement's last type, which is most often its result's */
    const tt_type *type;
    tt_node *second_result;
} op;

#define EXPECT(condition) TT_EXPECT(self->module->arena, condition)

static tt_node *optional(const op *self, int index) {
    return index < self->count ? self->in[index] : NULL;
}

static const char *string_of(const op *self) {
    const tt_array *strings = &self->statement->strings;
    EXPECT(strings->count > 0);
    return strings->items[strings->count - 1];
}

static const char *first_word(const op *self) {
    const char *at = self->statement->words + strspn(self->statement->words, " ");
    return cairn_tt_format(self->module->arena, "%.*s", (int)strcspn(at, " ,"), at);
}

static bool says(const op *self, const char *key, const char *value) {
    return tt_starts_with(cairn_tt_attribute(self->statement, key), value);
}

/* Item `index` of an attribute such as `array<i32: 1, 0>`. */
static long item_of(const op *self, const char *key, int index) {
    const char *at = cairn_tt_attribute(self->statement, key);
    for (int i = 0; i <= index; i++) {
        at = strpbrk(at, ":,");
        EXPECT(at);
        at++;
    }
    return strtol(at, NULL, 10);
}

int cairn_tt_axis_of(tt_module *module, const tt_statement *statement, int rank) {
    const char *text = cairn_tt_attribute(statement, "axis");
    long axis = *text ? strtol(text, NULL, 10) : -1;
    TT_EXPECT(module->arena, axis >= 0 && axis < rank);
    return (int)axis;
}

/* The axes follow the result's in order, but pass over its axis `skipped`. */
static tt_axes in_order(int skipped) {
    tt_axes axes;
    for (int axis = 0; axis < TT_MAX_RANK; axis++)
        axes.of[axis] = (int8_t)(axis + (axis >= skipped));
    return axes;
}

static tt_node *decimal_constant(op *self, const char *text) {
    double value = 0;
    EXPECT(cairn_read_decimal(text + (*text == '-'), &value));
    union {
        double wide;
        float narrow;
        int64_t bits;
    } word = {0};
    value = *text == '-' ? -value : value;
    tt_element element = self->type->element == TT_F64 ? TT_F64 : TT_F32;
    if (element == TT_F64)
        word.wide = value;
    else
        word.narrow = (float)value;
    tt_node *constant = cairn_tt_constant(self->module, element, word.bits);
    return cairn_tt_convert(self->module, constant, self->type->element, false);
}

static tt_node *import_constant(op *self) {
    const char *text = first_word(self);
    text += tt_starts_with(text, "dense<") ? strlen("dense<") : 0;
    tt_element element = self->type->element;
    tt_node *scalar = NULL;
    EXPECT(*text != '[' && *text != '>');
    if (element == TT_I1)
        scalar = cairn_tt_constant(self->module, element, *text == 't');
    else if (tt_is_float(element) && !tt_starts_with(text, "0x"))
        scalar = decimal_constant(self, text);
    else
        scalar = cairn_tt_constant(self->module, element, (int64_t)strtoull(text, NULL, 0));
    return cairn_tt_splat(self->module, scalar, self->type);
}

static tt_node *import_poison(op *self) {
    tt_node *zero = cairn_tt_constant(self->module, self->type->element, 0);
    return cairn_tt_splat(self->module, zero, self->type);
}

static tt_node *import_grid_query(op *self) {
    int axis = *first_word(self) - 'x';
    EXPECT(axis >= 0 && axis < 3);
    tt_node *node = tt_add(self->module, TT_GRID_QUERY, &(tt_type){.element = TT_I32}, 0, NULL);
    node->number = axis;
    node->text = strcmp(self->statement->op, "tt.get_program_id") == 0 ? "index" : "grid";
    return node;
}

static tt_node *import_range(op *self) {
    const char *start = cairn_tt_attribute(self->statement, "start");
    EXPECT(*start && self->type->rank == 1);
    return cairn_tt_range(self->module, (int32_t)strtol(start, NULL, 10), self->type->shape[0]);
}

static tt_node *import_broadcast(op *self) {
    return cairn_tt_view(self->module, self->in[0], self->type, in_order(TT_MAX_RANK));
}

static tt_node *import_unsplat(op *self) {
    return cairn_tt_reshape(self->module, self->in[0], &(tt_type){0});
}

static tt_node *import_reshape(op *self) {
    return cairn_tt_reshape(self->module, self->in[0], self->type);
}

static tt_node *import_trans(op *self) {
    tt_axes axes = {0};
    for (int axis = 0; axis < self->type->rank; axis++) {
        long source = item_of(self, "order", axis);
        EXPECT(source >= 0 && source < self->type->rank);
        axes.of[source] = (int8_t)axis;
    }
    return cairn_tt_view(self->module, self->in[0], self->type, axes);
}

static tt_node *import_split(op *self) {
    tt_axes axes = in_order(TT_MAX_RANK);
    EXPECT(self->in[0]->type.rank == self->type->rank + 1);
    axes.of[self->type->rank] = TT_AT_ONE;
    self->second_result = cairn_tt_view(self->module, self->in[0], self->type, axes);
    axes.of[self->type->rank] = TT_AT_ZERO;
    return cairn_tt_view(self->module, self->in[0], self->type, axes);
}

/* Stacks the two operands along a new axis. */
static tt_node *stack(op *self, const tt_type *shape, int axis) {
    tt_module *module = self->module;
    EXPECT(axis >= 0);
    tt_node *is_second = cairn_tt_convert(module, cairn_tt_range(module, 0, 2), TT_I1, false);
    is_second = cairn_tt_view(module, is_second, shape, (tt_axes){{(int8_t)axis}});
    tt_node *first = cairn_tt_view(module, self->in[0], shape, in_order(axis));
    tt_node *second = cairn_tt_view(module, self->in[1], shape, in_order(axis));
    return cairn_tt_select(module, is_second, second, first);
}

static tt_node *import_join(op *self) {
    return stack(self, self->type, self->type->rank - 1);
}

static tt_node *import_cat(op *self) {
    EXPECT(self->in[0]->type.rank == 1);
    tt_type shape = {.rank = 2, .shape = {2, self->in[0]->type.shape[0]}};
    return cairn_tt_reshape(self->module, stack(self, &shape, 0), self->type);
}

static tt_node *import_cast(op *self) {
    if (says(self, "rounding", "rtz"))
        return cairn_tt_round_to_zero(self->module, self->in[0], self->type->element);
    bool is_unsigned = strstr(self->statement->op, "ui") != NULL;
    return cairn_tt_convert(self->module, self->in[0], self->type->element, is_unsigned);
}

static tt_node *import_bitcast(op *self) {
    return cairn_tt_bitcast(self->module, self->in[0], self->type->element);
}

static tt_node *import_int_to_ptr(op *self) {
    return cairn_tt_to_pointer(self->module, self->in[0]);
}

static tt_node *import_addptr(op *self) {
    tt_module *module = self->module;
    EXPECT(self->statement->types.count == 2);
    const tt_written_type *pointer = self->statement->types.items[0];
    int bytes = pointer->pointee == TT_I1 ? 1 : tt_info(pointer->pointee).size;
    tt_node *size = cairn_tt_constant(module, TT_I64, bytes);
    size = cairn_tt_splat(module, size, &self->in[1]->type);
    tt_node *offset = cairn_tt_convert(module, self->in[1], TT_I64, false);
    offset = cairn_tt_compute(module, "muli", TT_NODES(offset, size));
    return cairn_tt_compute(module, "addi", TT_NODES(self->in[0], offset));
}

static tt_node *import_select(op *self) {
    return cairn_tt_select(self->module, self->in[0], self->in[1], self->in[2]);
}

static tt_node *import_comparison(op *self) {
    const char *name = cairn_tt_format(self->module->arena, "%s %s",
                                       self->statement->op + strlen("arith."), first_word(self));
    return cairn_tt_compute(self->module, name, self->count, self->in);
}

static tt_node *import_clamp(op *self) {
    bool passes_nan = says(self, "propagateNan", "all");
    tt_node *raised =
        cairn_tt_compute(self->module, passes_nan ? "maximumf" : "maxnumf", 2, self->in);
    return cairn_tt_compute(self->module, passes_nan ? "minimumf" : "minnumf",
                            TT_NODES(raised, self->in[2]));
}

static tt_node *import_extern(op *self) {
    tt_node *result = cairn_tt_compute(self->module, string_of(self), self->count, self->in);
    return cairn_tt_convert(self->module, result, self->type->element, false);
}

static tt_node *add_access(op *self, tt_kind kind, tt_element element, int count,
                           tt_node *const *operands) {
    const tt_node *mask = operands[TT_MASK];
    tt_type type = operands[TT_ADDRESSES]->type;
    EXPECT(type.element == TT_I64 && element != TT_I1);
    EXPECT(!mask || (mask->type.element == TT_I1 && tt_same_shape(&mask->type, &type)));
    type.element = element;
    for (int i = TT_VALUES; i < count && kind != TT_LOAD; i++)
        EXPECT(tt_same_type(&operands[i]->type, &type));
    return tt_add(self->module, kind, &type, count, operands);
}

static tt_node *import_load(op *self) {
    tt_node *other = optional(self, TT_OTHER);
    tt_node *fill = other ? tt_uniform(other) : NULL;
    tt_element element = self->written->pointee;
    EXPECT(!other || other->type.element == element);
    self->module->is_in_order |= says(self, "isVolatile", "true");
    tt_node *loaded =
        add_access(self, TT_LOAD, element, TT_NODES(self->in[0], optional(self, TT_MASK), fill));
    if (other && !fill)
        loaded = cairn_tt_select(self->module, self->in[TT_MASK], loaded, other);
    return self->written->points_to_pointer ? cairn_tt_to_pointer(self->module, loaded) : loaded;
}

static tt_node *import_store(op *self) {
    add_access(self, TT_STORE, self->in[1]->type.element,
               TT_NODES(self->in[0], optional(self, 2), self->in[1]));
    return NULL;
}

static tt_node *add_atomic(op *self, const char *name, int count, tt_node *const *operands) {
    tt_node *node = add_access(self, TT_ATOMIC, operands[TT_VALUES]->type.element, count, operands);
    node->function = cairn_tt_function(name);
    self->module->is_in_order = true;
    return node;
}

static tt_node *import_atomic(op *self) {
    static const char *const names[][2] = {{"and", "andi"},     {"or", "ori"},     {"xor", "xori"},
                                           {"add", "addi"},     {"max", "maxsi"},  {"min", "minsi"},
                                           {"umax", "maxui"},   {"umin", "minui"}, {"fadd", "addf"},
                                           {"exch", "exchange"}};
    tt_element element = self->in[1]->type.element;
    int row = 0;
    while (row < CAIRN_LENGTH(names) && strcmp(names[row][0], first_word(self)) != 0)
        row++;
    EXPECT(row < CAIRN_LENGTH(names));
    const char *name = names[row][1];
    if (strcmp(name, "addf") == 0 && element < TT_F32) {
        EXPECT(element >= TT_F16);
        name = element == TT_F16 ? "add f16" : "add bf16";
    }
    return add_atomic(self, name, TT_NODES(self->in[0], optional(self, 2), self->in[1]));
}

static tt_node *import_compare_and_swap(op *self) {
    tt_element element = self->in[1]->type.element;
    tt_node *expected = cairn_tt_bitcast(self->module, self->in[1], tt_integer_like(element));
    tt_node *wanted = cairn_tt_bitcast(self->module, self->in[2], tt_integer_like(element));
    tt_node *old =
        add_atomic(self, "compare and swap", TT_NODES(self->in[0], NULL, wanted, expected));
    return cairn_tt_bitcast(self->module, old, element);
}

/* The GEMM takes 16- and 32-bit floats and int8. Doubles have a plain loop. */
static tt_node *import_dot(op *self) {
    tt_module *module = self->module;
    const tt_type *a = &self->in[0]->type;
    const tt_type *b = &self->in[1]->type;
    tt_type type = self->in[2]->type;
    const int last = type.rank - 1;
    EXPECT((last == 1 || last == 2) && a->rank == type.rank && b->rank == type.rank);
    EXPECT(a->shape[0] == type.shape[0] && b->shape[0] == (last == 1 ? a->shape[1] : a->shape[0]));
    EXPECT(a->shape[last - 1] == type.shape[last - 1] && b->shape[last] == type.shape[last] &&
           a->shape[last] == b->shape[last - 1]);
    tt_element factor = a->element == b->element ? a->element : TT_F32;
    if (!tt_is_float(factor) && factor != TT_I8)
        TT_REFUSE(module->arena, "dot does not take %s", tt_info(factor).name);
    factor = factor == TT_I8 || factor >= TT_F16 ? factor : TT_F32;
    type.element = factor == TT_I8 ? TT_I32 : factor == TT_F64 ? TT_F64 : TT_F32;
    tt_node *operands[3] = {0};
    const tt_node *start = tt_uniform(self->in[2]);
    int count = start && start->kind == TT_CONSTANT && start->number == 0 ? 2 : 3;
    for (int i = 0; i < count; i++) {
        tt_node *value =
            cairn_tt_convert(module, self->in[i], i < 2 ? factor : type.element, false);
        operands[i] = cairn_tt_copy(module, value);
        operands[i]->is_dot_factor = i < 2 && last == 1;
    }
    tt_node *product = tt_add(module, TT_DOT, &type, count, operands);
    return cairn_tt_convert(module, product, self->type->element, false);
}

/* The IR does not say whether an integer is signed, but an index is never negative. */
static tt_node *as_index(const op *self, tt_node *value) {
    return value->type.element < TT_I32 ? cairn_tt_convert(self->module, value, TT_I32, true)
                                        : value;
}

static tt_node *import_gather(op *self) {
    tt_type type = self->in[1]->type;
    const tt_type *source = &self->in[0]->type;
    int axis = cairn_tt_axis_of(self->module, self->statement, type.rank);
    EXPECT(source->rank == type.rank && !tt_is_float(type.element));
    for (int other = 0; other < type.rank; other++)
        EXPECT(other == axis || source->shape[other] == type.shape[other]);
    type.element = source->element;
    tt_node *copy = cairn_tt_copy(self->module, self->in[0]);
    tt_node *indices = as_index(self, self->in[1]);
    tt_node *node = tt_add(self->module, TT_GATHER, &type, TT_NODES(copy, indices));
    node->number = axis;
    return node;
}

static tt_node *import_histogram(op *self) {
    tt_node *copies[2];
    EXPECT(self->count <= 2 && self->type->rank == 1 && self->type->element == TT_I32);
    for (int i = 0; i < self->count; i++) {
        EXPECT(tt_same_shape(&self->in[i]->type, &self->in[0]->type));
        copies[i] = cairn_tt_copy(self->module, i == 0 ? as_index(self, self->in[i]) : self->in[i]);
    }
    return tt_add(self->module, TT_HISTOGRAM, self->type, self->count, copies);
}

static tt_node *import_assert(op *self) {
    EXPECT(self->in[0]->type.element == TT_I1);
    tt_add(self->module, TT_ASSERT, &self->in[0]->type, 1, self->in)->text = string_of(self);
    return NULL;
}

/* Each operand is printed by itself, as 64-bit values. */
static tt_node *import_print(op *self) {
    tt_module *module = self->module;
    module->is_in_order = true;
    if (self->count == 0)
        tt_add(module, TT_PRINT, NULL, 0, NULL)->text = string_of(self);
    for (int i = 0; i < self->count; i++) {
        tt_node *value = self->in[i];
        tt_element element = value->type.element;
        tt_print_format format = says(self, "hex", "true")      ? TT_PRINT_HEX
                                 : tt_is_float(element)         ? TT_PRINT_FLOAT
                                 : item_of(self, "isSigned", i) ? TT_PRINT_SIGNED
                                                                : TT_PRINT_UNSIGNED;
        if (format == TT_PRINT_HEX && tt_is_float(element))
            value = cairn_tt_bitcast(module, value, tt_integer_like(element));
        value = cairn_tt_convert(module, value, format == TT_PRINT_FLOAT ? TT_F64 : TT_I64,
                                 format != TT_PRINT_SIGNED);
        tt_node *copy = cairn_tt_copy(module, value);
        tt_node *node = tt_add(module, TT_PRINT, &value->type, 1, &copy);
        node->number = format;
        node->text = self->count == 1
                         ? string_of(self)
                         : cairn_tt_format(module->arena, "%s(operand %d) ", string_of(self), i);
    }
    return NULL;
}

static tt_node *ignore(op *self) {
    (void)self;
    return NULL;
}

static const struct {
    const char *name;
    int least_operands;
    tt_node *(*import)(op *self);
} importers[] = {
    {"arith.constant", 0, import_constant},
    {"ub.poison", 0, import_poison},
    {"tt.get_program_id", 0, import_grid_query},
    {"tt.get_num_programs", 0, import_grid_query},
    {"tt.make_range", 0, import_range},
    {"tt.splat", 1, import_broadcast},
    {"tt.broadcast", 1, import_broadcast},
    {"tt.unsplat", 1, import_unsplat},
    {"tt.expand_dims", 1, import_reshape},
    {"tt.reshape", 1, import_reshape},
    {"tt.trans", 1, import_trans},
    {"tt.split", 1, import_split},
    {"tt.join", 2, import_join},
    {"tt.cat", 2, import_cat},
    {"arith.extsi", 1, import_cast},
    {"arith.extui", 1, import_cast},
    {"arith.trunci", 1, import_cast},
    {"arith.extf", 1, import_cast},
    {"arith.truncf", 1, import_cast},
    {"arith.sitofp", 1, import_cast},
    {"arith.uitofp", 1, import_cast},
    {"arith.fptosi", 1, import_cast},
    {"arith.fptoui", 1, import_cast},
    {"tt.fp_to_fp", 1, import_cast},
    {"arith.bitcast", 1, import_bitcast},
    {"tt.bitcast", 1, import_bitcast},
    {"tt.ptr_to_int", 1, import_bitcast},
    {"tt.int_to_ptr", 1, import_int_to_ptr},
    {"tt.addptr", 2, import_addptr},
    {"arith.select", 3, import_select},
    {"arith.cmpi", 2, import_comparison},
    {"arith.cmpf", 2, import_comparison},
    {"tt.clampf", 3, import_clamp},
    {"tt.extern_elementwise", 1, import_extern},
    {"tt.load", 1, import_load},
    {"tt.store", 2, import_store},
    {"tt.atomic_rmw", 2, import_atomic},
    {"tt.atomic_cas", 3, import_compare_and_swap},
    {"tt.dot", 3, import_dot},
    {"tt.gather", 2, import_gather},
    {"tt.histogram", 1, import_histogram},
    {"tt.assert", 1, import_assert},
    {"tt.print", 0, import_print},
    {"llvm.intr.assume", 0, ignore},
    {"ttg.barrier", 0, ignore},
    {"gpu.barrier", 0, ignore},
};

static tt_node *import(op *self) {
    const char *name = self->statement->op;
    for (int i = 0; i < CAIRN_LENGTH(importers); i++) {
        if (strcmp(importers[i].name, name) == 0) {
            EXPECT(self->count >= importers[i].least_operands);
            return importers[i].import(self);
        }
    }
    const char *dot = strchr(name, '.');
    if (dot && cairn_tt_function(dot + 1))
        return cairn_tt_compute(self->module, dot + 1, self->count, self->in);
    if (strcmp(name, "tt.elementwise_inline_asm") == 0)
        TT_REFUSE(self->module->arena, "inline assembly (%s) is not supported", name);
    TT_REFUSE(self->module->arena, "the operation %s is not supported", name);
}

tt_array cairn_tt_import_op(tt_module *module, const tt_statement *statement, tt_array operands) {
    static const tt_written_type truth = {.type = {.element = TT_I1}};
    const tt_array *types = &statement->types;
    op self = {.module = module,
               .statement = statement,
               .in = (tt_node **)operands.items,
               .count = operands.count,
               .written = types->count > 0 ? types->items[types->count - 1] : &truth};
    self.type = &self.written->type;
    tt_array results = {0};
    tt_node *result = import(&self);
    if (result)
        cairn_tt_push(module->arena, &results, result);
    if (self.second_result)
        cairn_tt_push(module->arena, &results, self.second_result);
    return results;
}
