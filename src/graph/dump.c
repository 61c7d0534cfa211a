#include "graph/dump.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/table.h"
#include "cpu/cpu.h"

static const char *const opcode_names[CAIRN_OPCODE_COUNT] = {
    "kernel",  "matmul", "group_matmul", "attention", "attention_backward", "gather",
    "scatter", "scan",   "sort",         "search",    "host_call"};

typedef struct writer {
    FILE *out;
    const cairn_plan *plan;
    cairn_dump_format format;
    cairn_list sources; /* each distinct function, in the order of first use */
    cairn_table numbers;
    cairn_status status;
} writer;

typedef struct source {
    const char *text;
    int number;
} source;

static bool has_text(const void *item, const void *text) {
    return ((const source *)item)->text == text;
}

static int number_of_source(writer *self, const char *text) {
    uint64_t hash = cairn_hash_word(0, (uintptr_t)text);
    source *found = cairn_table_find(&self->numbers, hash, has_text, text);
    if (found || self->status != CAIRN_OK)
        return found ? found->number : 0;
    found = malloc(sizeof *found);
    self->status = cairn_list_adopt(&self->sources, found);
    if (self->status != CAIRN_OK)
        return 0;
    *found = (source){text, self->sources.count - 1};
    self->status = cairn_table_put(&self->numbers, hash, has_text, text, found);
    return found->number;
}

/* For the inside of a quoted string. A name may hold any bytes, so all but plain ASCII become '?'.
 */
static void put_text(const writer *self, const char *text) {
    for (; *text; text++) {
        if (*text == '\n')
            fputs(self->format == CAIRN_DUMP_JSON ? "\\n" : "\\l", self->out);
        else if (*text == '"' || *text == '\\')
            fprintf(self->out, "\\%c", *text);
        else
            fputc(*text >= ' ' && *text <= '~' ? *text : '?', self->out);
    }
}

static const char *comma(int position) {
    return position > 0 ? "," : "";
}

static const char *name_of_origin(const writer *self, const cairn_origin *origin) {
    return ((const cairn_node *)self->plan->source.nodes.items[origin->number])->op.name;
}

static void put_operands(const writer *self, const cairn_op *op, const char *label,
                         cairn_access access) {
    fprintf(self->out, ", \"%s\": [", label);
    for (int i = 0, count = 0; i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        if (!(op->operands[i].access & access) || !view->buffer)
            continue;
        fprintf(self->out,
                "%s{\"buffer\": %d, \"dtype\": \"%s\", \"offset\": %" PRId64
                ", \"shape\": %s, \"strides\": %s}",
                comma(count++), cairn_slot_of(&op->operands[i])->number,
                cairn_dtype_name(view->dtype), view->offset, CAIRN_SHAPE_OF(view),
                cairn_describe_shape(view->rank, view->strides).text);
    }
    fputs("]", self->out);
}

static void put_node(writer *self, const cairn_node *node) {
    fputs("{\"name\": \"", self->out);
    put_text(self, node->op.name);
    fprintf(self->out, "\", \"opcode\": \"%s\"", opcode_names[node->op.opcode]);
    if (node->origins) {
        fputs(", \"from\": [", self->out);
        for (const cairn_origin *origin = node->origins; origin; origin = origin->next)
            fprintf(self->out, "%s%d", comma(origin != node->origins), origin->number);
        fputs("], \"sources\": [", self->out);
        for (int i = 0; cairn_cpu_source(node, i); i++)
            fprintf(self->out, "%s%d", comma(i), number_of_source(self, cairn_cpu_source(node, i)));
        fputs("]", self->out);
    }
    put_operands(self, &node->op, "reads", CAIRN_READ);
    put_operands(self, &node->op, "writes", CAIRN_WRITE);
    fputs("}", self->out);
}

static void put_json(writer *self) {
    const cairn_plan *plan = self->plan;
    fputs("{\"before\": [", self->out);
    for (int i = 0; i < plan->source.nodes.count; i++) {
        fprintf(self->out, "%s\n  ", comma(i));
        put_node(self, plan->source.nodes.items[i]);
    }
    fputs("],\n\"after\": [", self->out);
    for (int i = 0; i < plan->steps.count; i++) {
        fprintf(self->out, "%s\n  [", comma(i));
        for (const cairn_node *node = plan->steps.items[i]; node; node = node->next) {
            put_node(self, node);
            fputs(node->next ? ",\n   " : "]", self->out);
        }
    }
    fprintf(self->out, "],\n\"arena\": {\"bytes\": %zu, \"temporaries\": [", plan->arena_size);
    for (int i = 0, count = 0; i < plan->source.slots.count; i++) {
        const cairn_slot *slot = plan->source.slots.items[i];
        if (slot->arena_offset >= 0)
            fprintf(self->out, "%s\n  {\"buffer\": %d, \"offset\": %" PRId64 ", \"bytes\": %zu}",
                    comma(count++), i, slot->arena_offset, slot->buffer.size);
    }
    fputs("]},\n\"sources\": [", self->out);
    for (int i = 0; i < self->sources.count; i++) {
        fprintf(self->out, "%s\n  \"int stage_%d", comma(i), i);
        put_text(self, ((const source *)self->sources.items[i])->text);
        fputs("\"", self->out);
    }
    fputs("]}\n", self->out);
}

static void draw_label(writer *self, const cairn_node *node) {
    if (!node->origins)
        put_text(self, node->op.name);
    for (const cairn_origin *origin = node->origins; origin; origin = origin->next) {
        put_text(self, name_of_origin(self, origin));
        fputs(origin->next ? "\\n" : "", self->out);
    }
    for (int i = 0; cairn_cpu_source(node, i); i++)
        fprintf(self->out, "\\n(stage_%d)", number_of_source(self, cairn_cpu_source(node, i)));
}

/* An arrow comes from the latest writer of each buffer that the node reads. */
static void draw_inputs(const writer *self, const char *prefix, int step, const cairn_op *op,
                        const int *writers) {
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_slot *slot = cairn_slot_of(&op->operands[i]);
        int from = slot && (op->operands[i].access & CAIRN_READ) ? writers[slot->number] - 1 : -1;
        if (from < 0 || from == step)
            continue;
        fprintf(self->out, "    %s%d -> %s%d [label=\"%s %s", prefix, from, prefix, step,
                cairn_dtype_name(cairn_op_tensor(op, i)->dtype),
                CAIRN_SHAPE_OF(cairn_op_tensor(op, i)));
        if (slot->arena_offset >= 0)
            fprintf(self->out, "\\narena + %" PRId64, slot->arena_offset);
        fputs("\"];\n", self->out);
    }
}

static void draw_steps(writer *self, const char *prefix, const cairn_list *steps) {
    int *writers = calloc((size_t)self->plan->source.slots.count + 1, sizeof *writers);
    if (!writers) {
        self->status = CAIRN_NO_HEAP("a picture");
        return;
    }
    for (int step = 0; step < steps->count; step++) {
        fprintf(self->out, "    %s%d [label=\"", prefix, step);
        for (const cairn_node *node = steps->items[step]; node; node = node->next) {
            draw_label(self, node);
            fputs(node->next ? "\\n+\\n" : "\"];\n", self->out);
        }
        for (const cairn_node *node = steps->items[step]; node; node = node->next) {
            draw_inputs(self, prefix, step, &node->op, writers);
            for (int i = 0; i < node->op.operand_count; i++)
                if ((node->operands[i].access & CAIRN_WRITE) && cairn_slot_of(&node->operands[i]))
                    writers[cairn_slot_of(&node->operands[i])->number] = step + 1;
        }
    }
    free(writers);
}

static void put_graphviz(writer *self) {
    const cairn_plan *plan = self->plan;
    fprintf(self->out,
            "digraph plan {\n  node [shape=box];\n  edge [fontsize=9];\n"
            "  subgraph cluster_before {\n    label=\"before: %d ops\";\n",
            plan->source.nodes.count);
    draw_steps(self, "op", &plan->source.nodes);
    fprintf(self->out,
            "  }\n  subgraph cluster_after {\n"
            "    label=\"after: %d launches, and an arena of %zu bytes\";\n",
            plan->steps.count, plan->arena_size);
    draw_steps(self, "launch", &plan->steps);
    fputs("  }\n  subgraph cluster_source {\n    label=\"generated source\";\n", self->out);
    for (int i = 0; i < self->sources.count; i++) {
        fprintf(self->out, "    stage%d [fontname=monospace, fontsize=7, label=\"int stage_%d", i,
                i);
        put_text(self, ((const source *)self->sources.items[i])->text);
        fputs("\"];\n", self->out);
        if (i > 0)
            fprintf(self->out, "    stage%d -> stage%d [style=invis];\n", i - 1, i);
    }
    fputs("  }\n}\n", self->out);
}

cairn_status cairn_dump_plan(const cairn_plan *plan, cairn_dump_format format, const char *path) {
    CAIRN_REQUIRE_POINTER(path);
    CAIRN_REQUIRE((unsigned)format <= CAIRN_DUMP_GRAPHVIZ, "%d is not a format", (int)format);
    writer self = {.out = fopen(path, "we"), .plan = plan, .format = format};
    bool failed = !self.out;
    if (self.out) {
        (format == CAIRN_DUMP_JSON ? put_json : put_graphviz)(&self);
        failed = ferror(self.out);
        failed |= fclose(self.out) != 0;
    }
    if (failed)
        self.status =
            CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot write \"%s\": %s", path, strerror(errno));
    cairn_table_clear(&self.numbers);
    cairn_list_clear(&self.sources, free);
    return self.status;
}
