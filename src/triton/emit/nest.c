#include "triton/emit/nest.h"

#include <inttypes.h>

#include "base/arith.h"
#include "triton/emit/affine.h"
#include "triton/emit/expressions.h"
#include "triton/emit/loops.h"
#include "triton/run/frame.h"

enum { MOST_TRIED_AXES = 4 };

typedef struct job {
    tt_node *node;
    bool computes;      /* the node itself, where others would read it */
    const char *to;     /* a block or a variable, or NULL */
    bool may_transpose; /* the block */
} job;

static tt_axes own_axes(const tt_type *type) {
    tt_axes axes;
    for (int axis = 0; axis < TT_MAX_RANK; axis++)
        axes.of[axis] = (int8_t)(axis < type->rank && type->shape[axis] > 1 ? axis : TT_AT_ZERO);
    return axes;
}

static tt_use *operand_of(tt_nest *nest, const tt_node *node, int index) {
    return cairn_tt_use(nest, tt_operand(node, index), own_axes(&nest->shape));
}

static bool is_transposed(const tt_nest *nest, const job *what) {
    return what->may_transpose && nest->column_axis == 0;
}

static const char *destination(tt_nest *nest, const job *what) {
    tt_type type = nest->shape;
    tt_axes axes = own_axes(&type);
    if (type.rank == 0)
        return what->to;
    if (is_transposed(nest, what)) {
        type = (tt_type){type.element, 2, {type.shape[1], type.shape[0]}};
        axes = (tt_axes){{axes.of[1], axes.of[0]}};
    }
    cairn_tt_charge_for(nest, &type, axes);
    return cairn_tt_format(nest->arena, "%s[%s]", what->to,
                           cairn_tt_position(nest, &type, axes, -1));
}

static void write_value(tt_nest *nest, const job *what) {
    tt_loop *outer = cairn_tt_open_loop(nest);
    const char *value =
        cairn_tt_element(nest, cairn_tt_use(nest, what->node, own_axes(&nest->shape)));
    cairn_tt_close_loop(nest, outer, "", "SIMD ",
                        cairn_tt_format(nest->arena, "%s = %s;", destination(nest, what), value));
}

static void write_assertion(tt_nest *nest, const tt_node *node) {
    tt_use *condition = operand_of(nest, node, 0);
    const char *holds = "holds";
    if (condition->form == TT_STEADY) {
        holds = cairn_tt_terms(nest, condition).at.text;
    } else {
        tt_loop *outer = cairn_tt_open_loop(nest);
        const char *value = cairn_tt_element(nest, condition);
        cairn_tt_close_loop(nest, outer, "I32 holds = 1;\n",
                            "_Pragma(\"omp simd reduction(&: holds)\") ",
                            cairn_tt_format(nest->arena, "holds &= %s;", value));
    }
    cairn_tt_append(nest->arena, &nest->loops_text, "if (!%s) return %d;\n", holds, node->site + 1);
}

/* What a store or an atomic puts in the place of `old`. */
static const char *new_value(tt_nest *nest, const tt_node *node, const char *old,
                             const char *(*element_of)(tt_nest *, tt_use *)) {
    const char *arguments[TT_MOST_OPERANDS] = {old};
    for (int i = TT_VALUES; i < node->operands.count; i++)
        arguments[1 + i - TT_VALUES] = element_of(nest, operand_of(nest, node, i));
    return node->function ? cairn_tt_call(nest->arena, node, node->type.element, arguments)
                          : arguments[1];
}

static void write_box(tt_nest *nest, const tt_node *node, const tt_access *access) {
    tt_arena *arena = nest->arena;
    const char *target = access->addresses;
    const char *stage = access->is_contiguous ? NULL : cairn_tt_new_stage(nest, node);
    const int size = tt_size(node);
    if (stage)
        target = cairn_tt_define(
            nest, &nest->loops_text, "tt_affine",
            cairn_tt_format(arena,
                            "%s.across == %d ? %s : (tt_affine){(I64)(%s), columns * %d, %d}",
                            target, size, target, stage, size, size));
    tt_loop *outer = cairn_tt_open_loop(nest);
    const char *place = cairn_tt_format(arena, "ROW_OF(%s, %s)[j]", tt_c_type(node), target);
    const char *value = new_value(nest, node, place, cairn_tt_element);
    cairn_tt_close_loop(nest, outer, cairn_tt_format(arena, "if (%s) ", access->mask), "SIMD ",
                        cairn_tt_format(arena, "%s = %s;", place, value));
    const char *to = access->addresses;
    if (node->kind == TT_ATOMIC)
        cairn_tt_append(arena, &nest->loops_text, "changes++;\n");
    if (stage)
        cairn_tt_append(arena, &nest->loops_text,
                        "if (%s && %s.across != %d)\n"
                        "f->services->scatter(%s, box, %s.at, %s.down, %s.across, %d);\n",
                        access->mask, to, size, stage, to, to, to, size);
}

static void write_each_element(tt_nest *nest, const job *what, tt_use *addresses, tt_use *mask,
                               const char *condition) {
    tt_arena *arena = nest->arena;
    const tt_node *node = what->node;
    tt_loop *outer = cairn_tt_open_loop(nest);
    const char *value = new_value(nest, node, "old", cairn_tt_element_apart);
    const char *at = cairn_tt_element(nest, addresses);
    const char *is_on = mask ? cairn_tt_element(nest, mask) : "1";
    const char *type = tt_c_type(node);
    tt_text text = {0};
    cairn_tt_append(arena, &text,
                    "%s *const place = place_of(%s, %s, %d, %s, &(%s){0}, 0);\n"
                    "if (!place) return %d;\nconst %s old = *place;\n*place = %s;",
                    type, cairn_tt_guard(arena, node), at, tt_size(node), is_on, type,
                    node->site + 1, type, value);
    if (node->kind == TT_ATOMIC)
        cairn_tt_append(arena, &text, "\nchanges += %s && *place != old;", is_on);
    if (what->to)
        cairn_tt_append(arena, &text, "\n%s = old;", destination(nest, what));
    cairn_tt_close_loop(nest, outer, condition, "", text.data);
}

/* The elements that the mask leaves out may be another program's, so they are not written back. */
static void write_through_mask(tt_nest *nest, const tt_node *node, const tt_access *access,
                               tt_use *mask) {
    tt_loop *outer = cairn_tt_open_loop(nest);
    const char *value = new_value(nest, node, NULL, cairn_tt_element_apart);
    const char *is_on = cairn_tt_element(nest, mask);
    nest->cost += TT_STRIDED_COST;
    cairn_tt_close_loop(nest, outer, cairn_tt_format(nest->arena, "if (%s) ", access->is_inside),
                        "SIMD ",
                        cairn_tt_format(nest->arena, "if (%s) ROW_OF(%s, %s)[j] = %s;", is_on,
                                        tt_c_type(node), access->addresses, value));
}

static void write_to_memory(tt_nest *nest, const job *what) {
    const tt_node *node = what->node;
    tt_use *addresses = operand_of(nest, node, TT_ADDRESSES);
    tt_use *mask = operand_of(nest, node, TT_MASK);
    if (nest->column_axis >= 0 && !what->to && addresses->form != TT_IRREGULAR) {
        const tt_access access = cairn_tt_check_box(nest, node, addresses, mask);
        const bool is_store = node->kind == TT_STORE;
        /* With any other step, an atomic may meet an address twice in a row. */
        if (tt_is_regular(addresses, mask) && (is_store || access.is_contiguous)) {
            cairn_tt_append(nest->arena, &nest->per_box, "if (%s && !%s) return %d;\n", access.mask,
                            access.is_inside, node->site + 1);
            write_box(nest, node, &access);
            return;
        }
        if (is_store && access.is_contiguous) {
            write_through_mask(nest, node, &access, mask);
            write_each_element(nest, what, addresses, mask,
                               cairn_tt_format(nest->arena, "if (!%s) ", access.is_inside));
            return;
        }
    }
    nest->cost += TT_CHECKED_COST;
    write_each_element(nest, what, addresses, mask, "");
}

static int32_t size_along(const tt_nest *nest, int axis) {
    return axis < 0 ? 1 : nest->shape.shape[axis];
}

static tt_nest new_nest(tt_writer *writer, const job *what, int column_axis, int row_axis) {
    tt_nest nest = {.writer = writer,
                    .arena = writer->arena,
                    .root = what->computes ? what->node : NULL,
                    .shape = what->node->type,
                    .column_axis = column_axis,
                    .row_axis = row_axis,
                    .attempt = ++writer->attempts,
                    .stage_end = writer->blocks_size};
    nest.most_columns = (int32_t)cairn_min(size_along(&nest, column_axis), TT_MOST_BOX_ELEMENTS);
    nest.most_rows =
        (int32_t)cairn_min(size_along(&nest, row_axis), TT_MOST_BOX_ELEMENTS / nest.most_columns);
    return nest;
}

static tt_nest attempt(tt_writer *writer, const job *what, int column_axis, int row_axis) {
    tt_nest nest = new_nest(writer, what, column_axis, row_axis);
    if (what->computes && tt_writes(what->node))
        write_to_memory(&nest, what);
    else if (what->computes && what->node->kind == TT_ASSERT)
        write_assertion(&nest, what->node);
    else
        write_value(&nest, what);
    nest.cost += nest.box_cost / (nest.most_rows * nest.most_columns);
    return nest;
}

/* The last axis before `end` that has more than one element, apart from `other`; or -1. */
static int axis_before(const tt_type *type, int end, int other) {
    int axis = end - 1;
    while (axis >= 0 && (type->shape[axis] == 1 || axis == other))
        axis--;
    return axis;
}

/* A box of one row can follow addresses that are irregular from row to row. */
static tt_nest cheapest(tt_writer *writer, const job *what) {
    const tt_type *type = &what->node->type;
    int column_axis = axis_before(type, type->rank, -1);
    tt_nest best = attempt(writer, what, column_axis, -1);
    for (int tried = 0; tried < MOST_TRIED_AXES && column_axis >= 0; tried++) {
        const int row_axis = axis_before(type, type->rank, column_axis);
        for (int has_rows = row_axis >= 0; has_rows >= (tried == 0); has_rows--) {
            tt_nest other = attempt(writer, what, column_axis, has_rows ? row_axis : -1);
            if (other.cost < best.cost * (tried == 0 ? 1.001 : 0.8))
                best = other;
        }
        column_axis = axis_before(type, column_axis, -1);
    }
    return best;
}

static void write_boxes(const tt_nest *nest, tt_text *out) {
    if (nest->row_axis < 0) {
        const int32_t size = size_along(nest, nest->column_axis);
        cairn_tt_append(nest->arena, out,
                        "for (I32 left = 0, columns; left < %d; left += columns) {\n"
                        "tt_box box = {1, left > %d ? %d - left : %d};\n%s"
                        "enum { rows = 1 };\nbox.rows = rows;\ncolumns = box.columns;\n%s}\n",
                        size, size - nest->most_columns, size, nest->most_columns,
                        tt_string(nest->per_box), tt_string(nest->loops_text));
        return;
    }
    cairn_tt_append(nest->arena, out,
                    "for (tt_cover cover = {{0, 0, %d, %d}}; cover.now.rows > 0;) {\n"
                    "const I32 top = cover.now.top, left = cover.now.left;\n"
                    "tt_box box = next_box(&cover, %d, %d);\n%s"
                    "take_box(&cover, &box);\n"
                    "const I32 rows = box.rows, columns = box.columns;\n%s}\n",
                    size_along(nest, nest->row_axis), size_along(nest, nest->column_axis),
                    nest->most_rows, nest->most_columns, tt_string(nest->per_box),
                    tt_string(nest->loops_text));
}

static void write_nest(const tt_nest *nest) {
    tt_writer *writer = nest->writer;
    const int32_t rows = size_along(nest, nest->row_axis);
    const int32_t columns = size_along(nest, nest->column_axis);
    const int64_t others = tt_count(&nest->shape) / rows / columns;
    if (others > 1)
        cairn_tt_append(nest->arena, &writer->text, "for (I32 o = 0; o < %" PRId64 "; o++)\n",
                        others);
    if (nest->shrinks || nest->stage_end > writer->blocks_size)
        write_boxes(nest, &writer->text);
    else
        cairn_tt_append(nest->arena, &writer->text, "{\nenum { rows = %d, columns = %d };\n%s%s}\n",
                        rows, columns, tt_string(nest->per_box), tt_string(nest->loops_text));
    writer->scratch_size = cairn_max(writer->scratch_size, nest->stage_end);
}

void cairn_tt_write_node(tt_writer *writer, tt_node *node) {
    const bool has_result = node->kind != TT_STORE && (node->type.rank == 0 || node->schedule.user);
    const job what = {node, true, has_result ? cairn_tt_variable(writer->arena, node) : NULL,
                      false};
    const tt_nest nest = cheapest(writer, &what);
    write_nest(&nest);
}

void cairn_tt_write_copy(tt_writer *writer, tt_node *value, const char *to) {
    const tt_nest nest = cheapest(writer, &(job){.node = value, .to = to});
    write_nest(&nest);
}

/* If the factor is a load that might be read where it lies, what follows runs only if it is not. */
static void try_in_place(tt_writer *writer, const job *what, const char *matrix) {
    tt_nest nest = new_nest(writer, what, 1, 0);
    const tt_use *use = cairn_tt_use(&nest, what->node, own_axes(&nest.shape));
    if (use->is_read || use->node->kind != TT_LOAD ||
        !tt_is_regular(use->operands[TT_ADDRESSES], use->operands[TT_MASK]))
        return;
    const tt_access access =
        cairn_tt_check_box(&nest, use->node, use->operands[TT_ADDRESSES], use->operands[TT_MASK]);
    const int32_t *shape = nest.shape.shape;
    cairn_tt_append(nest.arena, &writer->text,
                    "{\ntt_box box = {%d, %d};\n%s%s = %s;\n"
                    "in_place = %s && box.rows == %d && box.columns == %d && is_matrix(%s, %d);\n"
                    "}\nif (!in_place)\n",
                    shape[0], shape[1], tt_string(nest.per_box), matrix, access.addresses,
                    access.is_inside, shape[0], shape[1], matrix, tt_size(use->node));
}

void cairn_tt_write_factor(tt_writer *writer, const tt_node *copy, const char *matrix) {
    const job what = {copy->operands.items[0], false, cairn_tt_variable(writer->arena, copy), true};
    try_in_place(writer, &what, matrix);
    cairn_tt_append(writer->arena, &writer->text, "{\n");
    const tt_nest nest = cheapest(writer, &what);
    write_nest(&nest);
    const int size = tt_size(copy);
    const bool turned = is_transposed(&nest, &what);
    cairn_tt_append(writer->arena, &writer->text, "%s = (tt_affine){(I64)%s, %d, %d};\n}\n", matrix,
                    what.to, turned ? size : copy->type.shape[1] * size,
                    turned ? copy->type.shape[0] * size : size);
}
