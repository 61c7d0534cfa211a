#include "triton/emit/emit.h"

#include <inttypes.h>

#include "base/arith.h"
#include "triton/emit/collectives.h"
#include "triton/emit/expressions.h"
#include "triton/emit/nest.h"
#include "triton/schedule.h"

#define WRITE(...) cairn_tt_append(writer->arena, &writer->text, __VA_ARGS__)
#define NAME(node) cairn_tt_variable(writer->arena, node)

/* A block that a loop carries has a spare one, `w`, which takes its next value. */
static void declare(tt_writer *writer, const tt_node *node) {
    const tt_schedule *plan = &node->schedule;
    const char *type = tt_c_type(node);
    const int64_t half = cairn_round_up(tt_bytes(&node->type), CAIRN_CACHE_LINE);
    if (node->kind == TT_POINTER_PARAMETER)
        WRITE("const tt_bounds bounds%" PRId64 " = f->bounds[%" PRId64 "];\n", node->number,
              node->number);
    if (node->is_dot_factor)
        WRITE("tt_affine m%d;\n", plan->position);
    if (node->kind == TT_DOT)
        WRITE("I64 earlier%d[2] = {0};\n", plan->position);
    if (node->kind == TT_LABEL && node->jumps.count > 1)
        WRITE("U64 changes%d;\n", plan->position);
    if (!tt_has_value(node) || plan->place == TT_LAZY)
        return;
    if (plan->place == TT_VARIABLE)
        WRITE("%s %s;\n", type, NAME(node));
    else
        WRITE("%s *%s = (void *)(scratch + %" PRId64 ");\n", type, NAME(node), plan->offset);
    if (plan->place == TT_STORED && node->kind == TT_PHI)
        WRITE("%s *w%d = (void *)(scratch + %" PRId64 ");\n", type, plan->position,
              plan->offset + half);
}

static const char *from_bits(tt_writer *writer, const tt_node *node, const char *bits) {
    const tt_element element = node->type.element;
    const char *function = element == TT_F32   ? "maths_float"
                           : element == TT_F64 ? "maths_double"
                                               : "";
    return cairn_tt_format(writer->arena, "%s(%s)", function, bits);
}

static const char *scalar_value(tt_writer *writer, const tt_node *node) {
    tt_arena *arena = writer->arena;
    const char *arguments[TT_MOST_OPERANDS];
    switch (node->kind) {
    case TT_POINTER_PARAMETER:
        return cairn_tt_format(arena, "bounds%" PRId64 ".low", node->number);
    case TT_SCALAR_PARAMETER:
        return from_bits(writer, node,
                         cairn_tt_format(arena, "f->scalars[%" PRId64 "]", node->number));
    case TT_GRID_QUERY:
        return cairn_tt_format(arena, "f->%s[%" PRId64 "]", node->text, node->number);
    case TT_CONSTANT:
        return from_bits(writer, node,
                         cairn_tt_format(arena, "%#" PRIx64 "U", (uint64_t)node->number));
    default:
        for (int i = 0; i < node->operands.count; i++)
            arguments[i] = NAME(tt_operand(node, i));
        return cairn_tt_call(arena, node, tt_operand(node, 0)->type.element, arguments);
    }
}

/* Whether a loop reads memory, and writes it only through atomics. If a round changes neither that
 * nor what the loop carries, it is waiting for a program that cannot run until it ends. */
static bool may_be_waiting(const tt_node *jump) {
    if (jump->label->schedule.position > jump->schedule.position)
        return false;
    bool reads = false;
    for (const tt_node *node = jump->label; node != jump; node = node->next) {
        if (node->kind == TT_STORE)
            return false;
        reads |= node->kind == TT_LOAD || node->kind == TT_ATOMIC;
    }
    return reads;
}

/* All the new values are computed before any phi changes. */
static void write_jump(tt_writer *writer, const tt_node *jump) {
    tt_text assignments = {0};
    tt_text same_scalars = {0}; /* these are compared first, as they cost least */
    tt_text same_blocks = {0};
    if (tt_operand(jump, 0))
        WRITE("if (%s) ", NAME(tt_operand(jump, 0)));
    WRITE("{\n");
    for (int i = 0; i < jump->label->phis.count; i++) {
        const tt_node *phi = tt_at(jump->label->phis, i);
        tt_node *value = tt_operand(jump, 1 + i);
        if (!phi || value == phi)
            continue;
        const char *spare = cairn_tt_format(writer->arena, "w%d", phi->schedule.position);
        if (phi->type.rank == 0) {
            WRITE("const %s next%d = %s;\n", tt_c_type(phi), i, NAME(value));
            cairn_tt_append(writer->arena, &same_scalars,
                            " && !__builtin_memcmp(&next%d, &(%s){%s}, %d)", i, tt_c_type(phi),
                            NAME(phi), tt_size(phi));
        } else {
            if (value->schedule.home != phi)
                cairn_tt_write_copy(writer, value, spare);
            WRITE("void *next%d = %s;\n", i, spare);
            cairn_tt_append(writer->arena, &same_blocks,
                            " && !__builtin_memcmp(next%d, %s, %" PRId64 ")", i, NAME(phi),
                            tt_bytes(&phi->type));
            cairn_tt_append(writer->arena, &assignments, "%s = %s;\n", spare, NAME(phi));
        }
        cairn_tt_append(writer->arena, &assignments, "%s = next%d;\n", NAME(phi), i);
    }
    const int label = jump->label->schedule.position;
    if (may_be_waiting(jump))
        WRITE("if (changes == changes%d%s%s) return %d;\n", label, tt_string(same_scalars),
              tt_string(same_blocks), jump->site + 1);
    WRITE("%sgoto label%d;\n}\n", tt_string(assignments), label);
}

static void write_copy(tt_writer *writer, const tt_node *copy) {
    tt_node *source = tt_operand(copy, 0);
    const char *matrix = cairn_tt_format(writer->arena, "m%d", copy->schedule.position);
    if (copy->schedule.place != TT_ALIAS && copy->is_dot_factor) {
        cairn_tt_write_factor(writer, copy, matrix);
    } else if (copy->schedule.place != TT_ALIAS) {
        cairn_tt_write_copy(writer, source, NAME(copy));
    } else if (!copy->is_dot_factor) {
        WRITE("%s = %s;\n", NAME(copy), NAME(source));
    } else {
        const bool is_turned = tt_is_turned(source);
        const tt_node *block = is_turned ? tt_operand(source, 0) : source;
        const int size = tt_size(copy);
        const int pitch = block->type.shape[1] * size;
        WRITE("%s = (tt_affine){(I64)%s, %d, %d};\n", matrix, NAME(block), is_turned ? size : pitch,
              is_turned ? pitch : size);
    }
}

static void write_node(tt_writer *writer, tt_node *node);

static void write_body(tt_writer *writer, const tt_body *body) {
    for (tt_node *node = body->first; node != body->last; node = node->next)
        write_node(writer, node);
}

static void write_node(tt_writer *writer, tt_node *node) {
    const tt_schedule *plan = &node->schedule;
    if (plan->place == TT_LAZY || node->kind == TT_PHI || node->kind == TT_RESULT ||
        node->kind == TT_ARGUMENT)
        return;
    if (plan->home)
        WRITE("%s = w%d;\n", NAME(node), plan->home->schedule.position);
    if (node->kind == TT_LABEL && node->jumps.count > 1)
        WRITE("label%d: changes%d = changes;\n", plan->position, plan->position);
    else if (node->kind == TT_LABEL)
        WRITE("label%d:;\n", plan->position);
    else if (node->kind == TT_JUMP)
        write_jump(writer, node);
    else if (node->kind == TT_COPY)
        write_copy(writer, node);
    else if (node->kind == TT_PRINT)
        WRITE("f->services->print(f, %d, %s);\n", node->site,
              tt_operand(node, 0) ? NAME(tt_operand(node, 0)) : "0");
    else if (node->body || node->kind == TT_DOT || node->kind == TT_HISTOGRAM)
        cairn_tt_write_collective(writer, node, write_body);
    else if (node->kind <= TT_CONSTANT || (node->kind == TT_APPLY && node->type.rank == 0))
        WRITE("%s = %s;\n", NAME(node), scalar_value(writer, node));
    else
        cairn_tt_write_node(writer, node);
}

tt_source cairn_tt_emit(tt_module *module, bool parameters_may_overlap) {
    tt_writer *writer = &(tt_writer){.arena = module->arena};
    writer->scratch_size = writer->blocks_size = cairn_tt_schedule(module, parameters_may_overlap);
    WRITE("(tt_frame *f) {\nenum { top, left = 0, i = 0, j = 0 };\n"
          "char *const scratch = f->scratch;\nU64 changes = 0;\nint in_place;\n");
    for (const tt_node *node = module->first; node; node = node->next)
        declare(writer, node);
    for (tt_node *node = module->first; node; node = node->next)
        if (!node->is_in_body)
            write_node(writer, node);
    WRITE("return 0;\n}\n");
    return (tt_source){writer->text.data, writer->scratch_size};
}
