/* Scan, sort and search: ops that take each line along the last axis by itself. */
#include <string.h>

#include "cpu/executor.h"
#include "cpu/ops/line.h"
#include "cpu/ops/long_sort.h"
#include "cpu/ops/sort.h"
#include "cpu/thread_pool.h"

typedef struct config {
    int64_t lines, tasks;
    int64_t capacity; /* the items that a sort holds at once */
    cairn_long_sort ranges;
} config;

typedef struct job {
    const cairn_op *op;
    const config *config;
    void (*run_line)(const struct job *self, int64_t number, int worker);
    cairn_sort_item *workspace;
    int64_t begin, end; /* the points of each line to run now */
    /* For a split: what each line has from the points before those. */
    cairn_word *totals;
    char *selections;
} job;

static void write_wide(const line *to, int64_t start, int64_t count, const cairn_word *values) {
    cairn_type type = cairn_dtype_type(to->dtype);
    cairn_grid grid = cairn_run_of(count, to->stride);
    int32_t narrow[STRIP];
    bool wide = cairn_type_bytes(type) == 8;
    if (!wide)
        cairn_cpu_isa->loops->of[type == CAIRN_F32 ? CAIRN_P_TO_F32 : CAIRN_P_TO_I32]
                                [cairn_type_widened(type)](narrow, values, NULL, NULL, count);
    cairn_cpu_isa->transfers->store[to->dtype](element(to, start),
                                               wide ? (const void *)values : narrow, &grid);
}

static void scan_line(const job *shared, int64_t number, int worker) {
    (void)worker;
    line input = line_of(shared->op, CAIRN_LINE_INPUT, number);
    line out = line_of(shared->op, CAIRN_LINE_VALUES, number);
    bool product = shared->op->line.reducer == CAIRN_REDUCE_PRODUCT;
    bool is_float = cairn_dtype_is_float(input.dtype);
    double real = shared->begin > 0 ? shared->totals[number].real : product;
    uint64_t integer = shared->begin > 0 ? (uint64_t)shared->totals[number].integer : product;
    for (int64_t start = shared->begin; start < shared->end; start += STRIP) {
        cairn_word words[STRIP];
        int64_t count = cairn_min(STRIP, shared->end - start);
        read_wide(&input, start, count, words);
        for (int64_t i = 0; i < count; i++) {
            if (is_float) {
                words[i].real = real = product ? real * words[i].real : real + words[i].real;
            } else {
                uint64_t next = (uint64_t)words[i].integer;
                integer = product ? integer * next : integer + next;
                words[i].integer = (int64_t)integer;
            }
        }
        write_wide(&out, start, count, words);
    }
    if (shared->totals)
        shared->totals[number] =
            is_float ? (cairn_word){.real = real} : (cairn_word){.integer = (int64_t)integer};
}

/* Appends the positions of the elements that have this truth, until `indices` is full. Each is
 * written before it is known to be wanted, which needs no branch that the data could mispredict. */
static int64_t list_truths(const line *input, bool truth, const line *indices, int64_t listed) {
    enum { WORD = sizeof(uint64_t) };
    const uint8_t *in = (const uint8_t *)input->data;
    int64_t *out = (int64_t *)indices->data;
    const int64_t length = input->length;
    const int64_t wanted = indices->length;
    const int64_t step = indices->stride;
    int64_t at = 0;
    for (; truth && input->stride == 1 && at + WORD <= length; at += WORD) {
        uint64_t word = 0;
        memcpy(&word, in + at, WORD);
        if (word == 0)
            continue;
        if (listed + WORD > wanted)
            break;
#pragma GCC unroll 8
        for (int i = 0; i < WORD; i++) {
            out[listed * step] = at + i;
            listed += in[at + i] != 0;
        }
    }
    for (; at < length && listed < wanted; at++) {
        out[listed * step] = at;
        listed += (in[at * input->stride] != 0) == truth;
    }
    return listed;
}

static bool only_orders_truths(const cairn_op *op) {
    return cairn_op_tensor(op, CAIRN_LINE_INPUT)->dtype == CAIRN_BOOL &&
           !cairn_op_has(op, CAIRN_LINE_VALUES);
}

static void order_truths(const job *shared, int64_t number, int worker) {
    (void)worker;
    line input = line_of(shared->op, CAIRN_LINE_INPUT, number);
    line indices = line_of(shared->op, CAIRN_LINE_INDICES, number);
    bool first = shared->op->line.descending;
    if (!input.data || !indices.data)
        return;
    list_truths(&input, !first, &indices, list_truths(&input, first, &indices, 0));
}

static cairn_sort_order order_of(const job *shared, int64_t wanted) {
    return (cairn_sort_order){shared->op->line.descending, wanted, shared->config->capacity};
}

static void sort_line(const job *shared, int64_t number, int worker) {
    line input = line_of(shared->op, CAIRN_LINE_INPUT, number);
    line values = line_of(shared->op, CAIRN_LINE_VALUES, number);
    line indices = line_of(shared->op, CAIRN_LINE_INDICES, number);
    cairn_sort_item *items = shared->workspace + 2 * shared->config->capacity * worker;
    const int64_t wanted = cairn_max(values.length, indices.length);
    cairn_select_items(&input, 0, input.length, order_of(shared, wanted), items,
                       (cairn_selection){0});
    cairn_write_indices(&indices, items);
    cairn_write_values(&input, &values, items);
}

/* A split keeps each line's selection, with its items after it. */
static size_t selection_size(const config *chosen) {
    return sizeof(cairn_selection) + 2 * (size_t)chosen->capacity * sizeof(cairn_sort_item);
}

static cairn_selection *selection_of(const job *shared, int64_t number) {
    return (cairn_selection *)(shared->selections +
                               (size_t)number * selection_size(shared->config));
}

static void select_from_range(const job *shared, int64_t number, int worker) {
    (void)worker;
    const line input = line_of(shared->op, CAIRN_LINE_INPUT, number);
    const int64_t wanted = cairn_max(line_of(shared->op, CAIRN_LINE_VALUES, number).length,
                                     line_of(shared->op, CAIRN_LINE_INDICES, number).length);
    cairn_selection *best = selection_of(shared, number);
    *best = cairn_select_items(&input, shared->begin, shared->end, order_of(shared, wanted),
                               (cairn_sort_item *)(best + 1),
                               shared->begin > 0 ? *best : (cairn_selection){0});
}

/* A key has lost a zero's sign and a NaN's bits, so the values come from the input again. */
static void write_from_range(const job *shared, int64_t number, int worker) {
    (void)worker;
    const line input = line_of(shared->op, CAIRN_LINE_INPUT, number);
    const line values = line_of(shared->op, CAIRN_LINE_VALUES, number);
    const line indices = line_of(shared->op, CAIRN_LINE_INDICES, number);
    const cairn_sort_item *items = (const cairn_sort_item *)(selection_of(shared, number) + 1);
    if (shared->begin == 0)
        cairn_write_indices(&indices, items);
    for (int64_t i = 0; i < values.length; i++)
        if (items[i].position >= shared->begin && items[i].position < shared->end)
            memcpy(element(&values, i), element(&input, items[i].position),
                   (size_t)cairn_dtype_bytes(input.dtype));
}

static void search_line(const job *shared, int64_t number, int worker) {
    (void)worker;
    line sorted = line_of(shared->op, CAIRN_LINE_INPUT, number);
    line needles = line_of(shared->op, CAIRN_LINE_VALUES, number);
    line counts = line_of(shared->op, CAIRN_LINE_INDICES, number);
    for (int64_t i = 0; i < needles.length; i++) {
        double needle = *(const double *)element(&needles, i);
        int64_t low = 0;
        for (int64_t high = sorted.length; low < high;) {
            int64_t middle = low + (high - low) / 2;
            if (*(const double *)element(&sorted, middle) <= needle)
                low = middle + 1;
            else
                high = middle;
        }
        *(int64_t *)element(&counts, i) = low;
    }
}

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return sizeof(config);
}

static const cairn_tensor *output_of(const cairn_op *op) {
    return cairn_op_tensor(op, cairn_op_has(op, CAIRN_LINE_VALUES) ? CAIRN_LINE_VALUES
                                                                   : CAIRN_LINE_INDICES);
}

static int64_t line_length(const cairn_tensor *view) {
    return view->shape[view->rank - 1];
}

static config share_lines(const cairn_op *op, double nanoseconds_per_output) {
    const cairn_tensor *input = cairn_op_tensor(op, CAIRN_LINE_INPUT);
    int64_t outputs = cairn_view_count(output_of(op));
    int64_t lines = cairn_shape_count(input->rank - 1, input->shape);
    double cost = 2.0 * (double)cairn_view_count(input) + nanoseconds_per_output * (double)outputs;
    return (config){lines, outputs > 0 ? cairn_thread_pool_task_count(lines, cost) : 0, 0, {0}};
}

static size_t prepare_scan(const cairn_op *op, void *launch) {
    *(config *)launch = share_lines(op, 0);
    return 0;
}

static size_t prepare_search(const cairn_op *op, void *launch) {
    *(config *)launch = share_lines(op, 20);
    return 0;
}

static size_t prepare_sort(const cairn_op *op, void *launch) {
    config *chosen = launch;
    *chosen = share_lines(op, 20);
    if (chosen->tasks == 0 || only_orders_truths(op))
        return 0;
    const int64_t length = line_length(cairn_op_tensor(op, CAIRN_LINE_INPUT));
    const int64_t wanted = line_length(output_of(op));
    chosen->capacity = cairn_selection_capacity(length, wanted);
    chosen->ranges = cairn_plan_long_sort(chosen->lines, length, wanted);
    if (chosen->ranges.count > 0)
        return cairn_long_sort_workspace(&chosen->ranges);
    return 2 * (size_t)chosen->capacity * sizeof(cairn_sort_item) *
           (size_t)cairn_thread_pool_workers(chosen->tasks);
}

static void run_task(void *context, int64_t task, int worker) {
    const job *shared = context;
    const config *chosen = shared->config;
    int64_t end = cairn_task_start(chosen->lines, task + 1, chosen->tasks);
    for (int64_t i = cairn_task_start(chosen->lines, task, chosen->tasks); i < end; i++)
        shared->run_line(shared, i, worker);
}

static cairn_status run_lines(job shared) {
    cairn_thread_pool_run(shared.config->tasks, run_task, &shared);
    return CAIRN_OK;
}

static cairn_status run_scan(const cairn_op *op, const void *launch, void *workspace) {
    (void)workspace;
    return run_lines((job){op, launch, scan_line, .end = line_length(output_of(op))});
}

static cairn_status run_sort(const cairn_op *op, const void *launch, void *workspace) {
    const config *chosen = launch;
    if (chosen->ranges.count > 0) {
        cairn_run_long_sort(op, &chosen->ranges, workspace);
        return CAIRN_OK;
    }
    return run_lines((job){op, launch, only_orders_truths(op) ? order_truths : sort_line,
                           .workspace = workspace});
}

static cairn_status run_search(const cairn_op *op, const void *launch, void *workspace) {
    (void)workspace;
    return run_lines((job){op, launch, .run_line = search_line});
}

/* A scan adds in order, so it may stop at any point and go on from each line's total. */
static void plan_scan_split(const cairn_job *whole, cairn_split *out) {
    size_t lines = (size_t)((const config *)whole->launch)->lines;
    *out = (cairn_split){.unit = 1,
                         .partials = lines * sizeof(cairn_word),
                         .sweep_count = 1,
                         .sweeps = {{UINT32_MAX, false}}};
}

static cairn_status run_scan_split(const cairn_job *whole, cairn_split_range range, void *partials,
                                   void *workspace) {
    (void)workspace;
    return run_lines((job){&whole->op, whole->launch, scan_line, .begin = range.first,
                           .end = range.first + range.count, .totals = partials});
}

enum { SELECTING, WRITING };

/* Only a sort that keeps few of its items, as top-k does, gains by a split. */
static void plan_sort_split(const cairn_job *whole, cairn_split *out) {
    const cairn_op *op = &whole->op;
    const config *chosen = whole->launch;
    const int64_t length = line_length(cairn_op_tensor(op, CAIRN_LINE_INPUT));
    *out =
        (cairn_split){.unit = chosen->capacity > 0 && chosen->capacity < length ? 1 : length,
                      .partials = (size_t)chosen->lines * selection_size(chosen),
                      .sweep_count = 2,
                      .sweeps = {[SELECTING] = {1U << CAIRN_LINE_INPUT, false},
                                 [WRITING] = {UINT32_MAX, !cairn_op_has(op, CAIRN_LINE_VALUES)}}};
}

static cairn_status run_sort_split(const cairn_job *whole, cairn_split_range range, void *partials,
                                   void *workspace) {
    (void)workspace;
    return run_lines((job){
        &whole->op, whole->launch, range.sweep == SELECTING ? select_from_range : write_from_range,
        .begin = range.first, .end = range.first + range.count, .selections = partials});
}

const cairn_executor cairn_scan_executor = {.launch_size = launch_size,
                                            .prepare = prepare_scan,
                                            .run = run_scan,
                                            .plan_split = plan_scan_split,
                                            .run_split = run_scan_split};
const cairn_executor cairn_sort_executor = {.launch_size = launch_size,
                                            .prepare = prepare_sort,
                                            .run = run_sort,
                                            .plan_split = plan_sort_split,
                                            .run_split = run_sort_split};
const cairn_executor cairn_search_executor = {
    .launch_size = launch_size, .prepare = prepare_search, .run = run_search};
