#include "graph/dump.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/table.h"
#include "cpu/generate.h"
#include "graph/steps.h"

typedef struct writer {
    FILE *out;
    const cairn_executable *executable;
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

/* A dump shows two traces: the source, and the plan's code. */
static bool is_planned(const writer *self, const cairn_trace *trace) {
    return trace != self->executable->source;
}

static int launch_length(const writer *self, const cairn_trace *trace, int op) {
    return is_planned(self, trace) ? self->executable->plan.ops[op].launch_length : 1;
}

static int origin_of(const writer *self, int op, int number) {
    const cairn_plan *plan = &self->executable->plan;
    return plan->origins[plan->ops[op].first_origin + number];
}

static void put_operands(const writer *self, const cairn_trace *trace, int op, const char *label,
                         cairn_access access) {
    const cairn_traced_operand *operands = cairn_operands_of(trace, op);
    fprintf(self->out, ", \"%s\": [", label);
    for (int i = 0, count = 0; i < trace->ops[op].op.operand_count; i++) {
        const cairn_tensor *view = &operands[i].operand.tensor;
        if (!(operands[i].operand.access & access) || operands[i].slot == CAIRN_NO_SLOT)
            continue;
        fprintf(self->out,
                "%s{\"buffer\": %d, \"dtype\": \"%s\", \"offset\": %" PRId64
                ", \"shape\": %s, \"strides\": %s}",
                comma(count++), operands[i].slot, cairn_dtype_name(view->dtype), view->offset,
                CAIRN_SHAPE_OF(view), cairn_describe_shape(view->rank, view->strides).text);
    }
    fputs("]", self->out);
}

static void put_op(writer *self, const cairn_trace *trace, int op) {
    fputs("{\"name\": \"", self->out);
    put_text(self, trace->ops[op].op.name);
    fprintf(self->out, "\", \"opcode\": \"%s\"", cairn_info_of(&trace->ops[op].op)->name);
    if (is_planned(self, trace)) {
        const cairn_job *job = &self->executable->jobs[op];
        fputs(", \"from\": [", self->out);
        for (int i = 0; i < self->executable->plan.ops[op].origin_count; i++)
            fprintf(self->out, "%s%d", comma(i), origin_of(self, op, i));
        fputs("], \"sources\": [", self->out);
        for (int i = 0; cairn_cpu_source(job, i); i++)
            fprintf(self->out, "%s%d", comma(i), number_of_source(self, cairn_cpu_source(job, i)));
        fputs("]", self->out);
    }
    put_operands(self, trace, op, "reads", CAIRN_READ);
    put_operands(self, trace, op, "writes", CAIRN_WRITE);
    fputs("}", self->out);
}

static void put_json(writer *self) {
    const cairn_trace *before = self->executable->source;
    const cairn_plan *plan = &self->executable->plan;
    fputs("{\"before\": [", self->out);
    for (int i = 0; i < before->op_count; i++) {
        fprintf(self->out, "%s\n  ", comma(i));
        put_op(self, before, i);
    }
    fputs("],\n\"after\": [", self->out);
    for (int i = 0; i < plan->code.op_count;) {
        fprintf(self->out, "%s\n  [", comma(i));
        for (int end = i + plan->ops[i].launch_length; i < end; i++) {
            put_op(self, &plan->code, i);
            fputs(i + 1 < end ? ",\n   " : "]", self->out);
        }
    }
    fprintf(self->out, "],\n\"arena\": {\"bytes\": %zu, \"temporaries\": [", plan->arena_size);
    for (int i = 0, count = 0; i < before->slot_count; i++)
        if (plan->slots[i].arena_offset >= 0)
            fprintf(self->out, "%s\n  {\"buffer\": %d, \"offset\": %" PRId64 ", \"bytes\": %zu}",
                    comma(count++), i, plan->slots[i].arena_offset, before->slots[i].size);
    fputs("]},\n\"sources\": [", self->out);
    for (int i = 0; i < self->sources.count; i++) {
        fprintf(self->out, "%s\n  \"int loop_%d", comma(i), i);
        put_text(self, ((const source *)self->sources.items[i])->text);
        fputs("\"", self->out);
    }
    fputs("]}\n", self->out);
}

static void draw_label(writer *self, const cairn_trace *trace, int op) {
    if (!is_planned(self, trace)) {
        put_text(self, trace->ops[op].op.name);
        return;
    }
    for (int i = 0; i < self->executable->plan.ops[op].origin_count; i++) {
        fputs(i > 0 ? "\\n" : "", self->out);
        put_text(self, self->executable->source->ops[origin_of(self, op, i)].op.name);
    }
    const cairn_job *job = &self->executable->jobs[op];
    for (int i = 0; cairn_cpu_source(job, i); i++)
        fprintf(self->out, "\\n(loop_%d)", number_of_source(self, cairn_cpu_source(job, i)));
}

/* An arrow comes from the latest writer of each slot that the op reads. `writers` counts from 1. */
static void draw_arrows(const writer *self, const char *prefix, int node, const cairn_trace *trace,
                        int op, int *writers) {
    const cairn_traced_operand *begin = cairn_operands_of(trace, op);
    const cairn_traced_operand *end = begin + trace->ops[op].op.operand_count;
    for (const cairn_traced_operand *own = begin; own < end; own++) {
        bool reads = own->slot != CAIRN_NO_SLOT && (own->operand.access & CAIRN_READ);
        int from = reads ? writers[own->slot] - 1 : -1;
        if (from < 0 || from == node)
            continue;
        int64_t offset = self->executable->plan.slots[own->slot].arena_offset;
        fprintf(self->out, "    %s%d -> %s%d [label=\"%s %s", prefix, from, prefix, node,
                cairn_dtype_name(own->operand.tensor.dtype), CAIRN_SHAPE_OF(&own->operand.tensor));
        if (offset >= 0)
            fprintf(self->out, "\\narena + %" PRId64, offset);
        fputs("\"];\n", self->out);
    }
    for (const cairn_traced_operand *own = begin; own < end; own++)
        if (own->slot != CAIRN_NO_SLOT && (own->operand.access & CAIRN_WRITE))
            writers[own->slot] = node + 1;
}

static void draw_trace(writer *self, const char *prefix, const cairn_trace *trace) {
    int *writers = calloc((size_t)self->executable->source->slot_count + 1, sizeof *writers);
    if (!writers) {
        self->status = CAIRN_NO_HEAP("a picture");
        return;
    }
    for (int first = 0, end = 0, node = 0; first < trace->op_count; first = end, node++) {
        end = first + launch_length(self, trace, first);
        fprintf(self->out, "    %s%d [label=\"", prefix, node);
        for (int op = first; op < end; op++) {
            draw_label(self, trace, op);
            fputs(op + 1 < end ? "\\n+\\n" : "\"];\n", self->out);
        }
        for (int op = first; op < end; op++)
            draw_arrows(self, prefix, node, trace, op, writers);
    }
    free(writers);
}

static void put_graphviz(writer *self) {
    const cairn_plan *plan = &self->executable->plan;
    int launches = 0;
    for (int i = 0; i < plan->code.op_count; i++)
        launches += plan->ops[i].launch_length > 0;
    fprintf(self->out,
            "digraph plan {\n  node [shape=box];\n  edge [fontsize=9];\n"
            "  subgraph cluster_before {\n    label=\"before: %d ops\";\n",
            self->executable->source->op_count);
    draw_trace(self, "op", self->executable->source);
    fprintf(self->out,
            "  }\n  subgraph cluster_after {\n"
            "    label=\"after: %d launches, and an arena of %zu bytes\";\n",
            launches, plan->arena_size);
    draw_trace(self, "launch", &plan->code);
    fputs("  }\n  subgraph cluster_source {\n    label=\"generated source\";\n", self->out);
    for (int i = 0; i < self->sources.count; i++) {
        fprintf(self->out, "    loop%d [fontname=monospace, fontsize=7, label=\"int loop_%d", i, i);
        put_text(self, ((const source *)self->sources.items[i])->text);
        fputs("\"];\n", self->out);
        if (i > 0)
            fprintf(self->out, "    loop%d -> loop%d [style=invis];\n", i - 1, i);
    }
    fputs("  }\n}\n", self->out);
}

static void put_executable(writer *self, const cairn_executable *executable) {
    self->executable = executable;
    (self->format == CAIRN_DUMP_JSON ? put_json : put_graphviz)(self);
    cairn_table_clear(&self->numbers);
    cairn_list_clear(&self->sources, free);
}

/* JSON gets a list of the subgraphs, and Graphviz one picture after another. */
static void put_steps(writer *self, const cairn_replayer *last) {
    const cairn_list *steps = &last->capture->steps;
    const bool is_list = self->format == CAIRN_DUMP_JSON && steps->count > 0;
    fputs(is_list ? "[" : "", self->out);
    cairn_backlogs_lock();
    for (int i = 0; i < steps->count; i++) {
        const cairn_task_group *subgraph = ((const cairn_step *)steps->items[i])->subgraph;
        if (subgraph)
            put_executable(self, subgraph->ops->executable);
        fputs(subgraph && is_list ? "," : "", self->out);
    }
    cairn_backlogs_unlock();
    put_executable(self, last->executable);
    fputs(is_list ? "]\n" : "", self->out);
}

cairn_status cairn_dump(const cairn_replayer *replayer, cairn_dump_format format,
                        const char *path) {
    CAIRN_REQUIRE_POINTER(path);
    CAIRN_REQUIRE((unsigned)format <= CAIRN_DUMP_GRAPHVIZ, "%d is not a format", (int)format);
    writer self = {.out = fopen(path, "we"), .format = format};
    bool failed = !self.out;
    if (self.out) {
        put_steps(&self, replayer);
        failed = ferror(self.out);
        failed |= fclose(self.out) != 0;
    }
    if (failed)
        self.status =
            CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot write \"%s\": %s", path, strerror(errno));
    return self.status;
}
