/* Shares attention over a paged cache among the thread pool. The lengths are known only when the op
 * runs, so it plans then, a step at a time. A step has some tiles of queries, each with some of its
 * spans of keys.
 *
 * One task takes a short tile whole. A long one is split: tasks share its spans and keep each one's
 * result, and those are folded afterwards. Only a step's last tile can be left unfinished, and the
 * next step starts from its sums. */
#include <string.h>

#include "cpu/ops/query_tiles.h"
#include "cpu/thread_pool.h"

enum {
    /* A step ends by waiting for its last task, so it has many tiles for each thread. */
    MOST_ENTRIES = 1024,
    TASKS_PER_THREAD = 8,
    /* A task's first span is not prefetched, so tasks are longer than other ops'. */
    LEAST_TASK_NS = 20000,
    /* A step has room for the results of so many spans for each thread, and at least these bytes.
     */
    SPANS_PER_THREAD = 2,
    LEAST_ROOM = 512 << 10
};

typedef struct entry {
    cairn_query_tile tile;
    int64_t first_span, spans;
    /* NULL if one task takes it. Otherwise the results of its spans, after any sums so far. */
    float *results;
    int64_t first_task, tasks;
} entry;

/* It starts the workspace. The room for results comes next, and then each worker's scratch. */
typedef struct plan {
    const cairn_op *op;
    cairn_tile_cursor cursor;
    int64_t next_span; /* of the cursor's tile */
    double long_tile;  /* the cost from which a tile is split */
    int threads, count;
    int64_t pitch, room, used; /* in floats */
    float *results;
    char *scratch;
    size_t scratch_size;
    atomic_int_fast64_t next_task;
    int64_t tasks, quota; /* the second is the most that one of the pool's tasks takes */
    void (*run_task)(const struct plan *self, const entry *own, int64_t task, float *scratch);
    entry entries[MOST_ENTRIES];
} plan;

static int64_t tile_floats(const cairn_op *op) {
    const int64_t rows = cairn_shape_count(2, cairn_op_tensor(op, CAIRN_PAGED_QUERY)->shape + 1);
    return cairn_min(rows, CAIRN_MOST_TILE_ROWS) * cairn_partial_pitch(op);
}

static int64_t room_for(const cairn_op *op, int threads) {
    return cairn_max(LEAST_ROOM / sizeof(float),
                     (1 + (int64_t)SPANS_PER_THREAD * threads) * tile_floats(op));
}

/* A tile's sums, one span's results, and then the kernel's own. */
static size_t scratch_for(const cairn_op *op) {
    return 2 * (size_t)tile_floats(op) * sizeof(float) +
           cairn_cpu_isa->paged_attention->scratch_size(op);
}

static size_t plan_bytes(void) {
    return (size_t)cairn_round_up(sizeof(plan), CAIRN_CACHE_LINE);
}

static size_t workspace_for(const cairn_op *op, int threads) {
    return plan_bytes() + (size_t)room_for(op, threads) * sizeof(float) +
           (size_t)threads * scratch_for(op);
}

static int threads_within(const cairn_op *op, size_t bytes) {
    int threads = cairn_thread_pool_size();
    while (threads > 1 && workspace_for(op, threads) > bytes)
        threads = threads * 3 / 4;
    return threads;
}

static size_t fit_workspace(const cairn_op *op, size_t bytes) {
    return workspace_for(op, threads_within(op, bytes));
}

/* In nanoseconds. Reading the cache from memory costs about as much as four rows' arithmetic. */
static double cost_of(const cairn_op *op, const cairn_query_tile *tile, int64_t spans) {
    const int64_t keys = cairn_min(tile->keys.end - tile->keys.begin, spans * CAIRN_KEY_SPAN);
    const int64_t width = cairn_cache_width(op, CAIRN_PAGED_KEY) +
                          cairn_cache_width(op, CAIRN_PAGED_KEY_ROPE) +
                          cairn_cache_width(op, CAIRN_PAGED_VALUE);
    return (double)(tile->groups * (tile->rows + 4)) * (double)(keys + 32) * (double)width * 0.35 /
           cairn_cpu_isa->lanes;
}

static double task_cost(const plan *self, double all) {
    const double share = all / (double)(self->threads * TASKS_PER_THREAD);
    return self->threads == 1 ? all : share > LEAST_TASK_NS ? share : LEAST_TASK_NS;
}

/* Checks all the lengths and blocks before anything is written. */
static cairn_status begin_plan(const cairn_op *op, plan *self, size_t size) {
    double cost = 0;
    cairn_tile_cursor cursor = {0};
    for (const cairn_query_tile *tile = &cursor.tile;;) {
        CAIRN_TRY(cairn_next_tile(op, &cursor));
        if (tile->rows == 0)
            break;
        if (tile->first_group == 0)
            CAIRN_TRY(cairn_check_blocks(op, &tile->sequence, tile->keys.begin, tile->keys.end));
        cost += cost_of(op, tile, cairn_tile_spans(tile));
    }
    self->op = op;
    self->cursor = (cairn_tile_cursor){0};
    self->next_span = 0;
    self->threads = threads_within(op, size);
    self->long_tile = task_cost(self, cost);
    self->pitch = cairn_partial_pitch(op);
    self->room = room_for(op, self->threads);
    self->results = (float *)((char *)self + plan_bytes());
    self->scratch = (char *)(self->results + self->room);
    self->scratch_size = scratch_for(op);
    return cairn_next_tile(op, &self->cursor);
}

static int64_t rows_of(const entry *own) {
    return own->tile.groups * own->tile.rows;
}

/* How many of the cursor's next spans the step has pages for. */
static int64_t admitted_spans(const plan *self, cairn_steps *steps, int64_t wanted) {
    for (int64_t taken = 0; steps->touch && taken < wanted; taken++) {
        cairn_touch_span(self->op, &self->cursor.tile, self->next_span + taken, steps);
        if (!steps->admit(steps))
            return taken;
    }
    return wanted;
}

/* Adds as much of the cursor's tile as fits, and says whether that is the rest of it. */
static bool add_entry(plan *self, cairn_steps *steps) {
    entry own = {.tile = self->cursor.tile, .first_span = self->next_span};
    const int64_t left = cairn_tile_spans(&own.tile) - own.first_span;
    const int64_t size = rows_of(&own) * self->pitch;
    const bool continues = own.first_span > 0;
    const int64_t most = (self->room - self->used) / size - continues;
    bool is_split = continues || (left * own.tile.groups > 1 &&
                                  cost_of(self->op, &own.tile, left) > self->long_tile);
    own.spans = admitted_spans(self, steps, is_split ? cairn_min(left, most) : left);
    is_split |= own.spans < left;
    if (is_split) {
        own.spans = cairn_min(own.spans, most);
        own.results = self->results + self->used;
        self->used += (own.spans + continues) * size;
    }
    if (own.spans > 0)
        self->entries[self->count++] = own;
    self->next_span = own.spans < left ? own.first_span + own.spans : 0;
    return own.spans == left;
}

static cairn_status plan_step(const cairn_op *op, cairn_steps *steps) {
    plan *self = steps->workspace;
    if (steps->taken == 0)
        CAIRN_TRY(begin_plan(op, self, steps->workspace_size));
    self->count = 0;
    self->used = 0;
    while (self->cursor.tile.rows > 0 && self->count < MOST_ENTRIES && add_entry(self, steps))
        CAIRN_TRY(cairn_next_tile(op, &self->cursor));
    steps->is_last = self->cursor.tile.rows == 0;
    return CAIRN_OK;
}

/* A unit is one group's part of one span. */
static cairn_key_span span_of(const entry *own, int64_t unit) {
    return (cairn_key_span){unit % own->tile.groups, own->first_span + unit / own->tile.groups};
}

static void attend(const plan *self, const entry *own, int64_t task, float *scratch) {
    const cairn_paged_kernels *kernels = cairn_cpu_isa->paged_attention;
    const cairn_query_tile *tile = &own->tile;
    const int64_t size = tile->rows * self->pitch;
    const int64_t units = own->spans * tile->groups;
    const int64_t end = cairn_task_start(units, task + 1, own->tasks);
    float *sums =
        own->results ? own->results + (own->first_span > 0) * tile->groups * size : scratch;
    float *partial = scratch + tile_floats(self->op);
    for (int64_t unit = cairn_task_start(units, task, own->tasks); unit < end; unit++) {
        const cairn_key_span span = span_of(own, unit);
        const cairn_key_span next = span_of(own, unit + 1);
        const bool is_kept = own->results || span.index == 0;
        kernels->attend(self->op, tile, span, unit + 1 < end ? &next : NULL,
                        is_kept ? sums + unit * size : partial, partial + tile_floats(self->op));
        if (!is_kept)
            kernels->fold(self->op, sums + span.group * size, partial, tile->rows);
    }
    if (!own->results)
        kernels->finish(self->op, tile, 0, rows_of(own), sums);
}

static int64_t results_of(const entry *own) {
    return own->results ? own->spans + (own->first_span > 0) : 0;
}

static bool is_finished(const entry *own) {
    return own->first_span + own->spans == cairn_tile_spans(&own->tile);
}

// NOLINTNEXTLINE(readability-non-const-parameter): it has attend's type
static void merge(const plan *self, const entry *own, int64_t task, float *scratch) {
    (void)scratch;
    const cairn_paged_kernels *kernels = cairn_cpu_isa->paged_attention;
    const int64_t first = cairn_task_start(rows_of(own), task, own->tasks);
    const int64_t rows = cairn_task_start(rows_of(own), task + 1, own->tasks) - first;
    float *sums = own->results + first * self->pitch;
    for (int64_t i = 1; i < results_of(own); i++)
        kernels->fold(self->op, sums, sums + i * rows_of(own) * self->pitch, rows);
    if (is_finished(own))
        kernels->finish(self->op, &own->tile, first, rows, sums);
}

static const entry *entry_with(const plan *self, int64_t task) {
    int low = 0;
    for (int high = self->count - 1; low < high;) {
        const int middle = (low + high + 1) / 2;
        if (self->entries[middle].first_task <= task)
            low = middle;
        else
            high = middle - 1;
    }
    return &self->entries[low];
}

/* The workers claim tasks here, since there may be scratch for fewer than the pool has. */
static void work(void *context, int64_t unused, int worker) {
    (void)unused;
    plan *self = context;
    float *scratch = (float *)(self->scratch + (size_t)worker * self->scratch_size);
    for (int64_t taken = 0; taken < self->quota; taken++) {
        const int64_t task = atomic_fetch_add(&self->next_task, 1);
        if (task >= self->tasks)
            return;
        const entry *own = entry_with(self, task);
        self->run_task(self, own, task - own->first_task, scratch);
    }
}

static double entry_cost(const plan *self, const entry *own) {
    return self->run_task == attend ? cost_of(self->op, &own->tile, own->spans)
                                    : (double)(results_of(own) * rows_of(own) * self->pitch) * 0.3;
}

static int64_t entry_units(const plan *self, const entry *own) {
    if (self->run_task == attend)
        return own->results ? own->spans * own->tile.groups : 1;
    return own->results ? rows_of(own) : 0;
}

static void share_tasks(plan *self) {
    double cost = 0;
    for (int i = 0; i < self->count; i++)
        cost += entry_cost(self, &self->entries[i]);
    if (cost == 0)
        return;
    self->tasks = 0;
    for (entry *own = self->entries; own < self->entries + self->count; own++) {
        own->first_task = self->tasks;
        own->tasks = cairn_min((int64_t)(entry_cost(self, own) / task_cost(self, cost)) + 1,
                               entry_units(self, own));
        self->tasks += own->tasks;
    }
    atomic_store(&self->next_task, 0);
    const int64_t worth = cairn_thread_pool_task_count(self->tasks, cost);
    const int64_t count = worth < cairn_thread_pool_size() || worth == 1 ? worth : self->tasks;
    const bool lacks_scratch = self->threads < cairn_thread_pool_workers(count);
    self->quota = lacks_scratch ? self->tasks : cairn_ceil_div(self->tasks, count);
    cairn_thread_pool_run(lacks_scratch ? self->threads : count, work, self);
}

static void run_step(cairn_steps *steps) {
    plan *self = steps->workspace;
    self->run_task = attend;
    share_tasks(self);
    self->run_task = merge;
    share_tasks(self);
    const entry *last = self->count > 0 ? &self->entries[self->count - 1] : NULL;
    if (last && !is_finished(last))
        memmove(self->results, last->results,
                (size_t)(rows_of(last) * self->pitch) * sizeof(float));
}

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return 0;
}

static size_t prepare(const cairn_op *op, void *launch) {
    (void)launch;
    return fit_workspace(op, SIZE_MAX);
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    (void)launch;
    cairn_steps steps = {.workspace = workspace, .workspace_size = SIZE_MAX};
    for (; !steps.is_last; steps.taken++) {
        CAIRN_TRY(plan_step(op, &steps));
        run_step(&steps);
    }
    return CAIRN_OK;
}

const cairn_executor cairn_paged_attention_executor = {.launch_size = launch_size,
                                                       .prepare = prepare,
                                                       .run = run,
                                                       .fit_workspace = fit_workspace,
                                                       .plan_step = plan_step,
                                                       .run_step = run_step};
