/* A unit of work is one span of one key head's keys. The mask says how many spans are in use, so
 * they are shared among the threads only when the op runs. */
#include "cpu/ops/decoding.h"

#include "cpu/simd/attention/kernels.h"
#include "cpu/thread_pool.h"

enum {
    /* From here on, the blocked kernel repays packing the keys. */
    MOST_QUERIES = 16,
    /* Groups take turns if their spans' results would need more than this together. */
    MOST_PARTIAL_BYTES = 2 << 20,
    /* A task's first span is not prefetched, so tasks are longer than other ops'. */
    LEAST_TASK_NS = 40000
};

/* Some consecutive groups, whose spans are all attended to and then merged. */
typedef struct turn {
    const cairn_op *op;
    int64_t first_group, groups, spans, in_use, tasks;
    char *partials, *scratch;
    size_t partial_size, scratch_size;
} turn;

static bool has_contiguous_rows(const cairn_op *op, int operand) {
    return cairn_op_tensor(op, operand)->strides[3] == 1;
}

bool cairn_is_decoding(const cairn_op *op) {
    const int64_t *query = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape;
    return op->opcode == CAIRN_OP_ATTENTION && !op->attention.fixed_order &&
           !op->attention.is_blocked && op->attention.dropout == 0 && query[2] <= MOST_QUERIES &&
           cairn_shape_count(3, query) > 0 && has_contiguous_rows(op, CAIRN_ATTENTION_KEY) &&
           has_contiguous_rows(op, CAIRN_ATTENTION_VALUE);
}

static int64_t group_count(const cairn_op *op) {
    return cairn_shape_count(2, cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->shape);
}

static int64_t span_count(int64_t keys) {
    return cairn_max(cairn_ceil_div(keys, CAIRN_KEY_SPAN), 1);
}

/* How many spans' results the workspace holds. */
static int64_t capacity(const cairn_op *op, size_t partial_size) {
    int64_t spans = span_count(cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->shape[2]);
    return cairn_clamp((int64_t)(MOST_PARTIAL_BYTES / partial_size), spans,
                       spans * group_count(op));
}

size_t cairn_decoding_workspace(const cairn_op *op) {
    const cairn_decoding_kernels *kernels = cairn_cpu_isa->decoding;
    size_t partial_size = kernels->partial_size(op);
    int64_t units = capacity(op, partial_size);
    return (size_t)units * partial_size +
           kernels->scratch_size(op) * (size_t)cairn_thread_pool_workers(units);
}

static float *partial_of(const turn *self, int64_t unit) {
    return (float *)(self->partials + (size_t)unit * self->partial_size);
}

static cairn_key_span span_of(const turn *self, int64_t unit) {
    return (cairn_key_span){self->first_group + unit / self->spans, unit % self->spans};
}

static void merge_group(const turn *self, int64_t group) {
    cairn_cpu_isa->decoding->merge_spans(self->op, self->first_group + group,
                                         partial_of(self, group * self->spans), self->spans);
}

static void attend(void *context, int64_t task, int worker) {
    const turn *self = context;
    int64_t units = self->groups * self->spans;
    int64_t end = cairn_task_start(units, task + 1, self->tasks);
    for (int64_t unit = cairn_task_start(units, task, self->tasks); unit < end; unit++) {
        cairn_key_span next = span_of(self, unit + 1);
        cairn_cpu_isa->decoding->attend_span(
            self->op, span_of(self, unit), unit + 1 < end ? &next : NULL, self->in_use,
            partial_of(self, unit), self->scratch + (size_t)worker * self->scratch_size);
        if (self->spans == 1)
            merge_group(self, unit);
    }
}

static void merge(void *context, int64_t task, int worker) {
    (void)worker;
    const turn *self = context;
    int64_t end = cairn_task_start(self->groups, task + 1, self->tasks);
    for (int64_t group = cairn_task_start(self->groups, task, self->tasks); group < end; group++)
        merge_group(self, group);
}

/* In nanoseconds. Reading the cache from memory costs about as much as four rows' arithmetic. */
static double cost_of(const cairn_op *op, int64_t groups, int64_t keys) {
    const int64_t *query = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape;
    const int64_t *value = cairn_op_tensor(op, CAIRN_ATTENTION_VALUE)->shape;
    int64_t sharing = query[1] / value[1];
    double rows = (double)(sharing * query[2]);
    return (double)groups * (rows + 4) * (double)(keys + 32) * (double)(query[3] + value[3]) *
           0.35 / cairn_cpu_isa->lanes;
}

static void run_turn(turn *self) {
    int64_t units = self->groups * self->spans;
    double cost = cost_of(self->op, self->groups, self->in_use);
    int64_t threads = cairn_thread_pool_size();
    int64_t each = cairn_max((int64_t)(cost / LEAST_TASK_NS) / threads, 1);
    self->tasks = cairn_thread_pool_task_count(cairn_min(units, each * threads), cost);
    if (self->tasks > 1 && 2 * self->tasks > units && units <= threads)
        self->tasks = units; /* or else a few tasks would be twice as long as the rest */
    cairn_thread_pool_run(self->tasks, attend, self);
    if (self->spans == 1)
        return;
    self->tasks = cairn_thread_pool_task_count(self->groups,
                                               (double)units * (double)self->partial_size * 0.1);
    cairn_thread_pool_run(self->tasks, merge, self);
}

void cairn_decode(const cairn_op *op, void *workspace) {
    const cairn_decoding_kernels *kernels = cairn_cpu_isa->decoding;
    turn self = {.op = op,
                 .in_use = kernels->keys_in_use(op),
                 .partials = workspace,
                 .partial_size = kernels->partial_size(op),
                 .scratch_size = kernels->scratch_size(op)};
    int64_t room = capacity(op, self.partial_size);
    self.spans = span_count(self.in_use);
    self.scratch = self.partials + (size_t)room * self.partial_size;
    for (; self.first_group < group_count(op); self.first_group += self.groups) {
        self.groups = cairn_min(room / self.spans, group_count(op) - self.first_group);
        run_turn(&self);
    }
}

/* A split keeps each span's result, and merges them at the end. Where those would take too much
 * room, it goes through the keys first for their peaks alone. */
enum { FINDING_PEAKS, ADDING, FINISHING };

static int64_t all_spans(const cairn_op *op) {
    return span_count(cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->shape[2]);
}

/* A split's memory has the groups' results, and then for each worker its scratch and one span's. */
typedef struct split {
    turn all;
    bool keeps_spans;
    size_t results_size, size;
    int sweep;
    int64_t first, count; /* spans */
} split;

static split split_of(const cairn_op *op) {
    const cairn_decoding_kernels *kernels = cairn_cpu_isa->decoding;
    split self = {.all = {.op = op,
                          .groups = group_count(op),
                          .spans = all_spans(op),
                          .in_use = cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->shape[2],
                          .partial_size = kernels->partial_size(op)}};
    turn *all = &self.all;
    all->scratch_size = kernels->scratch_size(op) + all->partial_size;
    const size_t scratch = all->scratch_size * (size_t)cairn_thread_pool_size();
    const size_t per_span = (size_t)all->groups * all->partial_size;
    self.keeps_spans = per_span * (size_t)all->spans + scratch <= MOST_PARTIAL_BYTES;
    self.results_size = per_span * (size_t)(self.keeps_spans ? all->spans : 1);
    self.size = self.results_size + scratch;
    return self;
}

void cairn_plan_decoding_split(const cairn_op *op, cairn_split *out) {
    const split self = split_of(op);
    const uint32_t inputs = cairn_operands_with(op, CAIRN_READ);
    *out = (cairn_split){.unit = CAIRN_KEY_SPAN, .partials = self.size};
    if (!self.keeps_spans)
        out->sweeps[out->sweep_count++].operands = inputs & ~(1U << CAIRN_ATTENTION_VALUE);
    out->sweeps[out->sweep_count++].operands = inputs;
    out->sweeps[out->sweep_count].is_first_only = true;
    out->sweeps[out->sweep_count++].operands = cairn_operands_with(op, CAIRN_WRITE);
}

/* Goes through the range's spans of one group, in order. */
static void sweep_group(const split *self, int64_t group, char *scratch) {
    const cairn_decoding_kernels *kernels = cairn_cpu_isa->decoding;
    const turn *all = &self->all;
    float *merged = partial_of(all, group);
    float *own = (float *)(scratch + all->scratch_size - all->partial_size);
    for (cairn_key_span span = {group, self->first}; span.index < self->first + self->count;
         span.index++) {
        if (self->sweep == FINDING_PEAKS) {
            kernels->raise_peaks(all->op, span, merged, own, scratch);
            continue;
        }
        kernels->attend_span(all->op, span, NULL, all->in_use, own, scratch);
        kernels->add_span(all->op, span, merged, own);
    }
}

static int64_t split_units(const split *self) {
    return self->all.groups * (self->keeps_spans && self->sweep == ADDING ? self->count : 1);
}

static void run_split_task(void *context, int64_t task, int worker) {
    const cairn_decoding_kernels *kernels = cairn_cpu_isa->decoding;
    const split *self = context;
    const turn *all = &self->all;
    char *scratch = all->scratch + (size_t)worker * all->scratch_size;
    const int64_t end = cairn_task_start(split_units(self), task + 1, all->tasks);
    for (int64_t unit = cairn_task_start(split_units(self), task, all->tasks); unit < end; unit++) {
        if (self->sweep == FINISHING && self->keeps_spans) {
            merge_group(all, unit);
        } else if (self->sweep == FINISHING) {
            kernels->finish_group(all->op, unit, partial_of(all, unit));
        } else if (self->keeps_spans) {
            const cairn_key_span span = {unit / self->count, self->first + unit % self->count};
            kernels->attend_span(all->op, span, NULL, all->in_use,
                                 partial_of(all, span.group * all->spans + span.index), scratch);
        } else {
            sweep_group(self, unit, scratch);
        }
    }
}

void cairn_run_decoding_split(const cairn_op *op, cairn_split_range range, void *partials) {
    split self = split_of(op);
    self.sweep = range.sweep + (self.keeps_spans ? ADDING : FINDING_PEAKS);
    self.first = range.first;
    self.count = range.count;
    self.all.partials = partials;
    self.all.scratch = self.all.partials + self.results_size;
    self.all.tasks = cairn_thread_pool_task_count(
        split_units(&self), cost_of(op, self.all.groups, range.count * CAIRN_KEY_SPAN));
    cairn_thread_pool_run(self.all.tasks, run_split_task, &self);
}
