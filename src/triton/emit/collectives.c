#include "triton/emit/collectives.h"

#include <inttypes.h>
#include <string.h>

#include "base/arith.h"
#include "cpu/simd/folds.h"
#include "triton/emit/expressions.h"
#include "triton/run/products.h"

#define WRITE(...) cairn_tt_append(writer->arena, &writer->text, __VA_ARGS__)
#define NAME(node) cairn_tt_variable(writer->arena, node)

/* A block, as [outer, length, inner] round the node's axis. */
typedef struct lines {
    int outer, length, inner;
} lines;

static lines lines_of(const tt_node *node) {
    const int axis = (int)node->number;
    return (lines){(int)(tt_count(&node->type) / tt_count_from(&node->type, axis)),
                   node->type.shape[axis], (int)tt_count_from(&node->type, axis + 1)};
}

/* Scratch memory that lasts for this node. `end` is where the free part starts. */
static const char *take_scratch(tt_writer *writer, int64_t *end, int64_t bytes) {
    const char *start = cairn_tt_format(writer->arena, "(void *)(scratch + %" PRId64 ")", *end);
    *end += cairn_round_up(bytes, CAIRN_CACHE_LINE);
    writer->scratch_size = cairn_max(writer->scratch_size, *end);
    return start;
}

static const char *pragma_for(const tt_body *body) {
    for (const tt_node *node = body->first; node != body->last; node = node->next)
        if (node->kind == TT_JUMP || node->kind == TT_LOAD || node->kind == TT_ASSERT ||
            node->kind == TT_PRINT || tt_writes(node) ||
            (node->function && node->function->primitive))
            return "";
    return "SIMD ";
}

/* Sets the body's arguments from `first` on, each to `<array><k>[index]`. */
static void pass(tt_writer *writer, const tt_node *node, int first, const char *array,
                 const char *index) {
    for (int k = 0; k < node->operands.count; k++)
        WRITE("%s = %s%d[%s];\n", NAME(tt_at(node->body->arguments, first + k)), array, k, index);
}

static void keep_yields(tt_writer *writer, const tt_body *body, const char *index) {
    for (int k = 0; k < body->yields.count; k++)
        WRITE("to%d[%s] = %s;\n", k, index, NAME(tt_at(body->yields, k)));
}

static void name_operands(tt_writer *writer, const tt_node *node) {
    for (int k = 0; k < node->operands.count; k++)
        WRITE("const %s *from%d = %s;\n", tt_c_type(tt_operand(node, k)), k,
              NAME(tt_operand(node, k)));
}

/* A scalar result goes through an array, so that its variable's address is never taken. */
static void name_results(tt_writer *writer, const tt_body *body) {
    for (int k = 0; k < body->results.count; k++) {
        const tt_node *result = tt_at(body->results, k);
        if (result->type.rank == 0)
            WRITE("%s to%d[1];\n", tt_c_type(result), k);
        else
            WRITE("%s *to%d = %s;\n", tt_c_type(result), k, NAME(result));
    }
}

static void finish_results(tt_writer *writer, const tt_body *body) {
    for (int k = 0; k < body->results.count; k++)
        if (tt_at(body->results, k)->type.rank == 0)
            WRITE("%s = to%d[0];\n", NAME(tt_at(body->results, k)), k);
}

/* The library's fold that does what the body does, or -1. */
static int fold_of(const tt_node *node) {
    static const char *const functions[CAIRN_FOLD_COUNT] = {"addf", "maxnumf", "minnumf",
                                                            "maximumf", "minimumf"};
    const tt_array arguments = node->body->arguments;
    const tt_node *yielded = tt_at(node->body->yields, 0);
    const lines shape = lines_of(node);
    if (arguments.count != 2 || yielded->kind != TT_APPLY || yielded->type.element != TT_F32 ||
        shape.inner > 1 || shape.length < CAIRN_LEAST_FOLDED || *pragma_for(node->body) == '\0')
        return -1;
    const int swap = tt_operand(yielded, 0) != tt_at(arguments, 0);
    for (int fold = 0; fold < CAIRN_FOLD_COUNT; fold++)
        if (strcmp(functions[fold], yielded->function->name) == 0 &&
            tt_operand(yielded, swap) == tt_at(arguments, 0) &&
            tt_operand(yielded, 1 - swap) == tt_at(arguments, 1))
            return fold;
    return -1;
}

/* Combines neighbours until one is left, so the combiner need not commute. */
static void write_reduction(tt_writer *writer, const tt_node *node, tt_body_writer write_body) {
    const lines shape = lines_of(node);
    const int count = node->operands.count;
    if (fold_of(node) >= 0) {
        WRITE("f->services->fold(%d, to0, from0, %d, %d);\n", fold_of(node), shape.outer,
              shape.length);
        return;
    }
    int64_t end = writer->blocks_size;
    for (int k = 0; k < count; k++) {
        const tt_node *operand = tt_operand(node, k);
        WRITE("%s *const result%d = to%d, *spare%d = %s;\n", tt_c_type(operand), k, k, k,
              take_scratch(writer, &end, tt_bytes(&operand->type)));
    }
    WRITE("for (I32 pairs = %d; pairs >= %d; pairs /= 2) {\n", shape.outer * shape.length / 2,
          shape.outer);
    for (int k = 0; k < count; k++)
        WRITE("%s *const to%d = pairs == %d ? result%d : spare%d;\n",
              tt_c_type(tt_operand(node, k)), k, shape.outer, k, k);
    const char *pragma = pragma_for(node->body);
    WRITE("enum { inner = %d };\n%sfor (I32 pair = 0; pair < pairs; pair++)", shape.inner,
          shape.inner == 1 ? pragma : "");
    if (shape.inner > 1)
        WRITE("\n%sfor (I32 j = 0; j < inner; j++)", pragma);
    WRITE(" {\n");
    pass(writer, node, 0, "from", "2 * pair * inner + j");
    pass(writer, node, count, "from", "(2 * pair + 1) * inner + j");
    write_body(writer, node->body);
    keep_yields(writer, node->body, "pair * inner + j");
    WRITE("}\n");
    for (int k = 0; k < count; k++)
        WRITE("from%d = to%d;\nspare%d += pairs * inner;\n", k, k, k);
    WRITE("}\n");
}

static void write_scan(tt_writer *writer, const tt_node *node, tt_body_writer write_body) {
    const lines shape = lines_of(node);
    WRITE("enum { inner = %d, length = %d, step = %d };\n", shape.inner, shape.length,
          node->is_reversed ? -shape.inner : shape.inner);
    WRITE("for (I32 line = 0; line < %d; line++) {\nI32 at = (line * length + %d) * inner;\n"
          "for (I32 j = 0; j < inner; j++) {\n",
          shape.outer, node->is_reversed ? shape.length - 1 : 0);
    for (int k = 0; k < node->operands.count; k++)
        WRITE("to%d[at + j] = from%d[at + j];\n", k, k);
    WRITE("}\nfor (I32 done = 1; done < length; done++, at += step)\n"
          "%sfor (I32 j = 0; j < inner; j++) {\n",
          shape.inner > 1 ? pragma_for(node->body) : "");
    pass(writer, node, 0, "to", "at + j");
    pass(writer, node, node->operands.count, "from", "at + step + j");
    write_body(writer, node->body);
    keep_yields(writer, node->body, "at + step + j");
    WRITE("}\n}\n");
}

static void write_map(tt_writer *writer, const tt_node *node, tt_body_writer write_body) {
    WRITE("%sfor (I32 at = 0; at < %" PRId64 "; at++) {\n", pragma_for(node->body),
          tt_count(&node->type));
    pass(writer, node, 0, "from", "at");
    write_body(writer, node->body);
    keep_yields(writer, node->body, "at");
    WRITE("}\n");
}

static void write_histogram(tt_writer *writer, const tt_node *node) {
    const int bins = node->type.shape[0];
    WRITE("for (I32 bin = 0; bin < %d; bin++)\n%s[bin] = 0;\n", bins, NAME(node));
    WRITE("for (I32 at = 0; at < %" PRId64 "; at++)\nif ((U64)from0[at] < %d && %s)\n"
          "%s[(I32)from0[at]]++;\n",
          tt_count(&tt_operand(node, 0)->type), bins, node->operands.count > 1 ? "from1[at]" : "1",
          NAME(node));
}

static const char *factor_of(tt_writer *writer, const tt_node *copy) {
    if (copy->is_dot_factor)
        return cairn_tt_format(writer->arena, "m%d", copy->schedule.position);
    return cairn_tt_format(writer->arena, "{(I64)(%s + batch * %" PRId64 "), %d, %d}", NAME(copy),
                           tt_count_from(&copy->type, 1), copy->type.shape[2] * tt_size(copy),
                           tt_size(copy));
}

static void write_dot(tt_writer *writer, const tt_node *node) {
    const tt_node *a = tt_operand(node, 0);
    const int last = node->type.rank - 1;
    const tt_product sizes = {.element = (int)a->type.element,
                              .rows = node->type.shape[last - 1],
                              .columns = node->type.shape[last],
                              .k_size = a->type.shape[last]};
    WRITE("for (I32 batch = 0; batch < %d; batch++) {\nconst I32 at = batch * %" PRId64 ";\n",
          last == 2 ? node->type.shape[0] : 1, sizes.rows * sizes.columns);
    WRITE("f->services->multiply(&(tt_product){%d, %" PRId64 ", %" PRId64 ", %" PRId64 ", %s, %s, ",
          sizes.element, sizes.rows, sizes.columns, sizes.k_size, factor_of(writer, a),
          factor_of(writer, tt_operand(node, 1)));
    if (tt_operand(node, 2))
        WRITE("%s + at, ", NAME(tt_operand(node, 2)));
    else
        WRITE("0, ");
    WRITE("%s + at, %s}, earlier%d);\n}\n", NAME(node),
          take_scratch(writer, &(int64_t){writer->blocks_size}, cairn_tt_product_scratch(&sizes)),
          node->schedule.position);
}

void cairn_tt_write_collective(tt_writer *writer, const tt_node *node, tt_body_writer write_body) {
    if (node->kind == TT_DOT) {
        write_dot(writer, node);
        return;
    }
    WRITE("{\n");
    name_operands(writer, node);
    if (node->body) {
        name_results(writer, node->body);
        (node->kind == TT_REDUCE ? write_reduction
         : node->kind == TT_SCAN ? write_scan
                                 : write_map)(writer, node, write_body);
        finish_results(writer, node->body);
    } else {
        write_histogram(writer, node);
    }
    WRITE("}\n");
}
