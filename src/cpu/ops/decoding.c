/* A unit of work is one span of one key head's keys. The mask says how many spans are in use, so
 * they are shared among the threads only when the op runs. */
#include "cpu/ops/decoding.h"

#include "cpu/simd/isa.h"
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
           op->attention.dropout == 0 && query[2] <= MOST_QUERIES &&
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

static void run_turn(turn *self) {
    const int64_t *query = cairn_op_tensor(self->op, CAIRN_ATTENTION_QUERY)->shape;
    const int64_t *value = cairn_op_tensor(self->op, CAIRN_ATTENTION_VALUE)->shape;
    int64_t sharing = query[1] / value[1];
    int64_t units = self->groups * self->spans;
    double rows = (double)(sharing * query[2]);
    /* Reading the cache from memory costs about as much as four rows' arithmetic. */
    double cost = (double)self->groups * (rows + 4) * (double)(self->in_use + 32) *
                  (double)(query[3] + value[3]) * 0.35 / cairn_cpu_isa->lanes;
    int64_t threads = cairn_thread_pool_size();
    int64_t each = cairn_max((int64_t)(cost / LEAST_TASK_NS) / threads, 1);
    self->tasks = cairn_thread_pool_task_count(cairn_min(units, each * threads), cost);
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
