#include "triton/emit/loops.h"

#include <inttypes.h>
#include <string.h>

#include "base/arith.h"
#include "triton/emit/affine.h"
#include "triton/emit/expressions.h"

enum { USUAL_LANES = 8 };

tt_loop *cairn_tt_open_loop(tt_nest *nest) {
    tt_loop *outer = nest->loop;
    nest->loop = TT_NEW(nest->arena, tt_loop);
    nest->loop->number = ++nest->loops;
    return outer;
}

void cairn_tt_close_loop(tt_nest *nest, tt_loop *outer, const char *before, const char *pragma,
                         const char *statement) {
    const tt_loop *loop = nest->loop;
    if (nest->column_axis < 0)
        cairn_tt_append(nest->arena, &nest->loops_text, "%s{\n%s\n}\n", before, statement);
    else
        cairn_tt_append(nest->arena, &nest->loops_text,
                        "%sfor (I32 i = 0; i < rows; i++) {\n%s"
                        "%sfor (I32 j = 0; j < columns; j++) {\n%s%s\n}\n}\n",
                        before, tt_string(loop->per_row), pragma, tt_string(loop->per_element),
                        statement);
    nest->cost += 4.0 / nest->most_columns;
    nest->loop = outer;
}

const char *cairn_tt_new_stage(tt_nest *nest, const tt_node *node) {
    const char *stage = cairn_tt_format(nest->arena, "scratch + %" PRId64, nest->stage_end);
    nest->stage_end += cairn_round_up((int64_t)nest->most_rows * nest->most_columns * tt_size(node),
                                      CAIRN_CACHE_LINE);
    return stage;
}

void cairn_tt_charge_for(tt_nest *nest, const tt_type *type, tt_axes axes) {
    for (int axis = 0; axis < type->rank; axis++)
        if (axes.of[axis] == nest->column_axis && tt_count_from(type, axis + 1) > 1)
            nest->cost += TT_STRIDED_COST;
}

tt_access cairn_tt_check_box(tt_nest *nest, const tt_node *node, tt_use *addresses, tt_use *mask) {
    const bool is_quiet = mask && mask->form != TT_STEADY;
    tt_access access = {.mask = mask && !is_quiet ? cairn_tt_terms(nest, mask).at.text : "1"};
    access.terms = cairn_tt_terms(nest, addresses);
    access.addresses =
        cairn_tt_define(nest, &nest->per_box, "tt_affine", cairn_tt_affine(nest, access.terms));
    access.is_inside =
        cairn_tt_define(nest, &nest->per_box, "int",
                        cairn_tt_format(nest->arena, "%s && reaches(%s, &box, %s, %d, %d)",
                                        access.mask, cairn_tt_guard(nest->arena, node),
                                        access.addresses, tt_size(node), is_quiet));
    access.is_contiguous =
        access.terms.across.is_known && access.terms.across.value == tt_size(node);
    nest->shrinks = true;
    nest->box_cost += 15;
    nest->cost += access.is_contiguous ? 0 : TT_STRIDED_COST;
    return access;
}

static const char *staged_element(tt_nest *nest, const tt_use *use) {
    const char *row =
        cairn_tt_format(nest->arena, "ROW_OF(%s, %s)", tt_c_type(use->node), use->staged);
    const char *type = cairn_tt_format(nest->arena, "%s *", tt_c_type(use->node));
    return cairn_tt_format(nest->arena, "%s[j]",
                           cairn_tt_define(nest, &nest->loop->per_row, type, row));
}

static const char *computed_element(tt_nest *nest, tt_use *use) {
    const char *operands[TT_MOST_OPERANDS];
    for (int i = 0; i < TT_MOST_OPERANDS; i++)
        operands[i] = cairn_tt_element(nest, use->operands[i]);
    if (use->is_read && use->level == TT_PER_ELEMENT)
        cairn_tt_charge_for(nest, &use->node->type, use->axes);
    return cairn_tt_element_of(nest, use, operands);
}

/* Gives a tt_affine. */
static const char *empty_stage(tt_nest *nest, const tt_node *node) {
    return cairn_tt_define(nest, &nest->loops_text, "tt_affine",
                           cairn_tt_format(nest->arena, "{(I64)(%s), columns * %d, %d}",
                                           cairn_tt_new_stage(nest, node), tt_size(node),
                                           tt_size(node)));
}

/* Fills a new stage with what `element_of` gives for the use. */
static const char *fill_stage(tt_nest *nest, tt_use *use, const char *pragma,
                              const char *(*element_of)(tt_nest *, tt_use *)) {
    tt_loop *outer = cairn_tt_open_loop(nest);
    const char *value = element_of(nest, use);
    const char *stage = empty_stage(nest, use->node);
    cairn_tt_close_loop(nest, outer, "", pragma,
                        cairn_tt_format(nest->arena, "ROW_OF(%s, %s)[j] = %s;",
                                        tt_c_type(use->node), stage, value));
    return stage;
}

static const char *masked_element(tt_nest *nest, tt_use *use) {
    const char *mask = cairn_tt_element(nest, use->operands[TT_MASK]);
    const char *other = cairn_tt_element(nest, use->operands[TT_OTHER]);
    return cairn_tt_format(nest->arena, "choose_%s(%s, %s, %s)", tt_c_type(use->node), mask,
                           staged_element(nest, use), other ? other : "0");
}

/* An irregular mask is applied after the whole box is read. Only a box that is out of bounds then
 * has each element checked, for the warning. */
static const char *stage_load(tt_nest *nest, tt_use *use) {
    const tt_node *node = use->node;
    tt_use *mask = use->operands[TT_MASK];
    if (use->operands[TT_ADDRESSES]->form == TT_IRREGULAR) {
        nest->cost += TT_CHECKED_COST;
        return fill_stage(nest, use, "", computed_element);
    }
    const tt_access access = cairn_tt_check_box(nest, node, use->operands[TT_ADDRESSES], mask);
    const char *other = cairn_tt_terms(nest, use->operands[TT_OTHER]).at.text;
    use->staged = cairn_tt_define(
        nest, &nest->loops_text, "tt_affine",
        cairn_tt_format(nest->arena, "read_box(f, box, %s, %s, %d, &(%s){%s ? 0 : %s}, %s)",
                        access.is_inside, access.addresses, tt_size(node), tt_c_type(node),
                        access.mask, other ? other : "0", cairn_tt_new_stage(nest, node)));
    if (!mask || mask->form == TT_STEADY)
        return use->staged;
    nest->cost += TT_STRIDED_COST;
    tt_loop *outer = cairn_tt_open_loop(nest);
    const char *checked = computed_element(nest, use);
    cairn_tt_close_loop(nest, outer, cairn_tt_format(nest->arena, "if (!%s) ", access.is_inside),
                        "", cairn_tt_format(nest->arena, "%s;", checked));
    return fill_stage(nest, use, "SIMD ", masked_element);
}

static const char *stage_library_call(tt_nest *nest, tt_use *use) {
    const char *first = fill_stage(nest, use->operands[0], "SIMD ", cairn_tt_element);
    const char *second =
        use->operands[1] ? fill_stage(nest, use->operands[1], "SIMD ", cairn_tt_element) : first;
    cairn_tt_append(nest->arena, &nest->loops_text,
                    "f->services->call(%d, %d, (void *)%s.at, (void *)%s.at, (void *)%s.at, "
                    "rows * columns);\n",
                    use->node->function->primitive, tt_size(use->node), first, first, second);
    return first;
}

static bool applies(const tt_use *use, const char *function) {
    return !use->is_read && use->node->kind == TT_APPLY &&
           strcmp(use->node->function->name, function) == 0;
}

static const char *staged(tt_nest *nest, tt_use *use);

/* The C compiler cannot vectorise a conversion of float16. */
static const char *stage_conversion(tt_nest *nest, tt_use *use) {
    const bool widens = use->node->type.element == TT_F32;
    tt_use *source = use->operands[0];
    const char *from = widens && source->form != TT_STEADY ? staged(nest, source) : NULL;
    from = from ? from : fill_stage(nest, source, "SIMD ", cairn_tt_element);
    const char *to = empty_stage(nest, use->node);
    const char *halves = widens ? from : to;
    cairn_tt_append(nest->arena, &nest->loops_text,
                    "f->services->convert(%d, box, %s.at, %s.down, %s.at);\n", widens, halves,
                    halves, widens ? to : from);
    return to;
}

/* Where the use's values are in memory, if a vectorised loop cannot compute them. Otherwise NULL.
 */
static const char *staged(tt_nest *nest, tt_use *use) {
    const tt_node *node = use->node;
    if (use->level != TT_PER_ELEMENT || use->is_read || use->staged)
        return use->staged;
    if (node->kind == TT_LOAD)
        use->staged = stage_load(nest, use);
    else if (applies(use, "from f16") || applies(use, "to f16"))
        use->staged = stage_conversion(nest, use);
    else if (node->kind == TT_APPLY && tt_calls_library(node->function, node->type.element))
        use->staged = stage_library_call(nest, use);
    return use->staged;
}

const char *cairn_tt_element(tt_nest *nest, tt_use *use) {
    if (!use)
        return NULL;
    const tt_node *node = use->node;
    const bool is_load = !use->is_read && node->kind == TT_LOAD;
    if (use->level == TT_PER_BOX || (use->form == TT_STEADY && (use->terms.at.text || is_load)))
        return cairn_tt_terms(nest, use).at.text;
    if (use->loop == nest->loop->number)
        return use->element;
    const char *value = staged(nest, use) ? staged_element(nest, use) : computed_element(nest, use);
    tt_text *where = use->level == TT_PER_ROW ? &nest->loop->per_row : &nest->loop->per_element;
    nest->cost += 0.5 / (double)cairn_min(nest->most_columns, USUAL_LANES);
    use->loop = nest->loop->number;
    return use->element = cairn_tt_define(nest, where, tt_c_type(node), value);
}

const char *cairn_tt_element_apart(tt_nest *nest, tt_use *use) {
    if (use->level == TT_PER_ELEMENT && !use->is_read && use->node->kind == TT_APPLY &&
        !use->staged)
        use->staged = fill_stage(nest, use, "SIMD ", cairn_tt_element);
    return cairn_tt_element(nest, use);
}
