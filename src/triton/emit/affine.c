#include "triton/emit/affine.h"

#include <inttypes.h>

#include "triton/emit/expressions.h"

static tt_term known(tt_nest *nest, int64_t value) {
    return (tt_term){cairn_tt_format(nest->arena, "(I64)%" PRIu64 "U", (uint64_t)value), true,
                     value};
}

static tt_term defined(tt_nest *nest, const char *type, const char *value) {
    return (tt_term){.text = cairn_tt_define(nest, &nest->per_box, type, value)};
}

static bool is_zero(tt_term term) {
    return term.is_known && term.value == 0;
}

/* Wraps round as the element does. */
static tt_term arithmetic(tt_nest *nest, tt_element element, tt_term a, char sign, tt_term b) {
    if (sign == '*' && (is_zero(a) || is_zero(b)))
        return known(nest, 0);
    if (!a.is_known || !b.is_known)
        return defined(nest, tt_info(element).c_type,
                       cairn_tt_format(nest->arena, "(U64)%s %c (U64)%s", a.text, sign, b.text));
    const uint64_t x = (uint64_t)a.value;
    const uint64_t y = (uint64_t)b.value;
    const uint64_t result = sign == '+' ? x + y : sign == '-' ? x - y : x * y;
    return known(nest, element == TT_I32 ? (int32_t)result : (int64_t)result);
}

static tt_terms combined(tt_nest *nest, tt_element element, tt_terms a, char sign, tt_terms b) {
    a.at = arithmetic(nest, element, a.at, sign, b.at);
    a.down = arithmetic(nest, element, a.down, sign, b.down);
    a.across = arithmetic(nest, element, a.across, sign, b.across);
    return a;
}

static tt_terms scaled(tt_nest *nest, tt_element element, tt_terms a, tt_term factor) {
    return combined(nest, element, a, '*', (tt_terms){factor, factor, factor});
}

static tt_term chosen(tt_nest *nest, const char *condition, tt_term a, tt_term b) {
    if (a.is_known && b.is_known && a.value == b.value)
        return a;
    return defined(nest, "I64",
                   cairn_tt_format(nest->arena, "%s ? %s : %s", condition, a.text, b.text));
}

static tt_terms steps_of_choice(tt_nest *nest, const char *condition, tt_terms a, tt_terms b) {
    a.down = chosen(nest, condition, a.down, b.down);
    a.across = chosen(nest, condition, a.across, b.across);
    return a;
}

const char *cairn_tt_affine(const tt_nest *nest, tt_terms terms) {
    return cairn_tt_format(nest->arena, "(tt_affine){%s, %s, %s}", terms.at.text, terms.down.text,
                           terms.across.text);
}

static void keep(tt_nest *nest, const char *what, tt_terms terms, const char *arguments) {
    nest->shrinks = true;
    nest->box_cost += 5;
    cairn_tt_append(nest->arena, &nest->per_box, "keep_%s(f, &box, %s, %s);\n", what,
                    cairn_tt_affine(nest, terms), arguments);
}

static const char *greatest(const tt_use *use) {
    return use->node->type.element == TT_I32 ? "INT32_MAX" : "INT64_MAX";
}

/* Keeps the result of comparing `a` with `b` the same. */
static void keep_order(tt_nest *nest, const tt_use *a, const tt_use *b, tt_rule rule) {
    if (a->form == TT_STEADY) {
        keep_order(nest, b, a, rule == TT_BELOW ? TT_ABOVE : rule == TT_ABOVE ? TT_BELOW : rule);
        return;
    }
    tt_terms terms = a->terms;
    const char *limits = cairn_tt_format(nest->arena, "%s, %s", b->terms.at.text, greatest(a));
    if (b->form != TT_STEADY) {
        /* Within these bounds neither wraps round, and nor does their difference. */
        const char *bounds = a->node->type.element == TT_I32 ? "~INT32_MAX, INT32_MAX"
                                                             : "-INT64_MAX / 4, INT64_MAX / 4";
        keep(nest, "within", a->terms, bounds);
        keep(nest, "within", b->terms, bounds);
        terms = combined(nest, TT_I64, a->terms, '-', b->terms);
        limits = "0, INT64_MAX";
    }
    if (rule != TT_ABOVE)
        keep(nest, "below", terms, limits);
    if (rule != TT_BELOW)
        keep(nest, "above", terms, limits);
}

static void keep_quotient(tt_nest *nest, const tt_use *a, const tt_use *b) {
    const char *divisor = b->terms.at.text;
    keep(nest, "quotient", a->terms,
         cairn_tt_format(nest->arena, "%s, %s > 0 ? %s %% %s : 0, %s", divisor, divisor,
                         a->terms.at.text, divisor, greatest(a)));
}

static tt_terms steps_of_cast(tt_nest *nest, const tt_use *use, tt_terms terms) {
    if (use->node->type.element == TT_I32)
        return scaled(nest, TT_I32, terms, known(nest, 1));
    if (use->operands[0]->node->type.element == TT_I64)
        return terms;
    if (use->node->function->rule == TT_SIGNED_CAST)
        keep(nest, "within", terms, "~INT32_MAX, INT32_MAX");
    else
        keep(nest, "below", terms, "0, INT32_MAX");
    return terms;
}

static tt_terms steps_of_extreme(tt_nest *nest, const tt_use *use) {
    const tt_use *a = use->operands[0];
    const tt_use *b = use->operands[1];
    keep_order(nest, a, b, TT_BELOW);
    const char *condition =
        cairn_tt_format(nest->arena, "%s %s %s", a->terms.at.text,
                        use->node->function->rule == TT_LEAST ? "<" : ">=", b->terms.at.text);
    return steps_of_choice(nest, condition, a->terms, b->terms);
}

/* For a function with an affine argument. Only the steps of the result count. */
static tt_terms steps_of_function(tt_nest *nest, const tt_use *use, tt_terms steady) {
    const tt_use *a = use->operands[0];
    const tt_use *b = use->operands[1];
    const tt_element element = use->node->type.element;
    const tt_rule rule = use->node->function->rule;
    switch (rule) {
    case TT_SUM:
    case TT_DIFFERENCE:
        return combined(nest, element, a->terms, rule == TT_SUM ? '+' : '-', b->terms);
    case TT_PRODUCT:
        return b->form == TT_STEADY ? scaled(nest, element, a->terms, b->terms.at)
                                    : scaled(nest, element, b->terms, a->terms.at);
    case TT_SHIFT: {
        const char *power =
            cairn_tt_call(nest->arena, use->node, element, (const char *[]){"1", b->terms.at.text});
        return scaled(nest, element, a->terms, defined(nest, tt_c_type(use->node), power));
    }
    case TT_QUOTIENT:
    case TT_REMAINDER:
        keep_quotient(nest, a, b);
        return rule == TT_QUOTIENT ? steady : a->terms;
    case TT_LEAST:
    case TT_GREATEST:
        return steps_of_extreme(nest, use);
    case TT_CHOICE:
        return steps_of_choice(nest, a->terms.at.text, b->terms, use->operands[2]->terms);
    case TT_SIGNED_CAST:
    case TT_UNSIGNED_CAST:
        return steps_of_cast(nest, use, a->terms);
    default:
        keep_order(nest, a, b, rule);
        return steady;
    }
}

/* The operands have their terms. */
static tt_terms steps_of(tt_nest *nest, const tt_use *use) {
    const bool is_range = use->form == TT_AFFINE && !use->has_affine_operand;
    const tt_terms terms = {.down = known(nest, is_range && use->level == TT_PER_ROW),
                            .across = known(nest, is_range && use->level == TT_PER_ELEMENT)};
    return use->has_affine_operand ? steps_of_function(nest, use, terms) : terms;
}

tt_terms cairn_tt_terms(tt_nest *nest, tt_use *use) {
    if (!use || use->terms.at.text)
        return use ? use->terms : (tt_terms){0};
    const tt_node *node = use->node;
    const char *operands[TT_MOST_OPERANDS];
    for (int i = 0; i < TT_MOST_OPERANDS; i++)
        operands[i] = cairn_tt_terms(nest, use->operands[i]).at.text;
    tt_terms terms = steps_of(nest, use);
    const char *value = cairn_tt_element_of(nest, use, operands);
    terms.at = node->type.rank == 0 && use->is_read ? (tt_term){.text = value}
                                                    : defined(nest, tt_c_type(node), value);
    terms.at.is_known = node->kind == TT_CONSTANT;
    terms.at.value = node->number;
    return use->terms = terms;
}
