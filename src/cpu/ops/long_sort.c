/* Sorting by regular sampling. Tasks first sort a range each. Samples of those results then divide
 * the items into buckets, and tasks gather, sort and write a bucket each. Items are ordered by key
 * and then by position, so the result is that of one stable sort. */
#include "cpu/ops/long_sort.h"

#include <string.h>

#include "cpu/ops/sort.h"
#include "cpu/thread_pool.h"
#include "memory/pager/pager.h"

enum {
    /* A range of top-k sorts some hundreds of items, however short it is. */
    LEAST_RANGE = 4096,
    LEAST_BUCKET = 2048,
    /* The samples, which each bucket's task sorts for itself, are the square of this. */
    MOST_RANGES = 32,
    /* Items are sorted twice, so fewer ranges gain nothing. */
    LEAST_RANGES = 3
};

typedef struct job {
    const cairn_op *op;
    const cairn_long_sort *plan;
    cairn_sort_item *workspace;
} job;

/* A RAM budget could not spare the workspace, which is twice a plain sort's. */
cairn_long_sort cairn_plan_long_sort(int64_t lines, int64_t length, int64_t wanted) {
    const int64_t count =
        cairn_min(cairn_min(cairn_thread_pool_size() / lines, length / LEAST_RANGE), MOST_RANGES);
    return (cairn_long_sort){count >= LEAST_RANGES && !cairn_pager_is_on() ? count : 0, lines,
                             length, wanted};
}

static int64_t range_start(const cairn_long_sort *plan, int64_t range) {
    return cairn_task_start(plan->length, range, plan->count);
}

static int64_t kept_by(const cairn_long_sort *plan, int64_t range) {
    return cairn_min(range_start(plan, range + 1) - range_start(plan, range), plan->wanted);
}

static int64_t capacity_of(const cairn_long_sort *plan) {
    return cairn_selection_capacity(range_start(plan, 1), plan->wanted);
}

static int64_t bucket_count(const cairn_long_sort *plan) {
    return cairn_clamp(plan->count * kept_by(plan, 0) / LEAST_BUCKET, 1, plan->count);
}

/* A line has each range's items, and then the buckets'. Each has as many spare ones after it. */
static int64_t line_items(const cairn_long_sort *plan) {
    return 2 * plan->count * (capacity_of(plan) + kept_by(plan, 0));
}

size_t cairn_long_sort_workspace(const cairn_long_sort *plan) {
    return (size_t)(plan->lines * line_items(plan)) * sizeof(cairn_sort_item);
}

static cairn_sort_item *items_of(const job *shared, int64_t number, int64_t range) {
    return shared->workspace + number * line_items(shared->plan) +
           2 * range * capacity_of(shared->plan);
}

static void sort_range(void *context, int64_t task, int worker) {
    (void)worker;
    const job *shared = context;
    const cairn_long_sort *plan = shared->plan;
    const int64_t range = task % plan->count;
    line input = line_of(shared->op, CAIRN_LINE_INPUT, task / plan->count);
    input.length = range_start(plan, range + 1);
    cairn_select_items(
        &input, range_start(plan, range), input.length,
        (cairn_sort_order){shared->op->line.descending, plan->wanted, capacity_of(plan)},
        items_of(shared, task / plan->count, range), (cairn_selection){0});
}

static int64_t count_before(const cairn_sort_item *items, int64_t count, cairn_sort_item bound) {
    int64_t low = 0;
    while (low < count) {
        const int64_t middle = low + (count - low) / 2;
        const cairn_sort_item item = items[middle];
        if (item.key != bound.key ? item.key < bound.key : item.position < bound.position)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

/* Finds the first item that may be in the bucket, and the first that is beyond it. */
static void find_bounds(const job *shared, int64_t number, int64_t bucket,
                        cairn_sort_item bounds[2]) {
    const cairn_long_sort *plan = shared->plan;
    const int64_t buckets = bucket_count(plan);
    cairn_sort_item samples[2][MOST_RANGES * MOST_RANGES];
    for (int64_t range = 0; range < plan->count; range++)
        for (int64_t i = 0; i < buckets; i++)
            samples[0][range * buckets + i] =
                items_of(shared, number, range)[i * kept_by(plan, range) / buckets];
    cairn_sort_items(samples[0], samples[1], plan->count * buckets);
    const cairn_sort_item *middles = samples[0] + plan->count / 2;
    bounds[0] = bucket > 0 ? middles[bucket * plan->count] : (cairn_sort_item){0, 0};
    bounds[1] = bucket + 1 < buckets ? middles[(bucket + 1) * plan->count]
                                     : (cairn_sort_item){UINT64_MAX, INT64_MAX};
}

static line part_of(line whole, int64_t start, int64_t count) {
    if (start >= whole.length)
        return (line){0};
    return (line){element(&whole, start), whole.dtype, cairn_min(count, whole.length - start),
                  whole.stride};
}

static void sort_bucket(void *context, int64_t task, int worker) {
    (void)worker;
    const job *shared = context;
    const cairn_long_sort *plan = shared->plan;
    const int64_t number = task / bucket_count(plan);
    cairn_sort_item bounds[2];
    find_bounds(shared, number, task % bucket_count(plan), bounds);
    int64_t firsts[MOST_RANGES];
    int64_t start = 0;
    for (int64_t range = 0; range < plan->count; range++)
        start += firsts[range] =
            count_before(items_of(shared, number, range), kept_by(plan, range), bounds[0]);
    if (start >= plan->wanted)
        return;
    cairn_sort_item *items = items_of(shared, number, plan->count) + 2 * start;
    int64_t count = 0;
    for (int64_t range = 0; range < plan->count; range++) {
        const cairn_sort_item *from = items_of(shared, number, range) + firsts[range];
        const int64_t taken = count_before(from, kept_by(plan, range) - firsts[range], bounds[1]);
        memcpy(items + count, from, (size_t)taken * sizeof *items);
        count += taken;
    }
    cairn_sort_items(items, items + count, count);
    const line input = line_of(shared->op, CAIRN_LINE_INPUT, number);
    const line values = part_of(line_of(shared->op, CAIRN_LINE_VALUES, number), start, count);
    const line indices = part_of(line_of(shared->op, CAIRN_LINE_INDICES, number), start, count);
    cairn_write_indices(&indices, items);
    cairn_write_values(&input, &values, items);
}

void cairn_run_long_sort(const cairn_op *op, const cairn_long_sort *plan, void *workspace) {
    job shared = {op, plan, workspace};
    cairn_thread_pool_run(plan->lines * plan->count, sort_range, &shared);
    cairn_thread_pool_run(plan->lines * bucket_count(plan), sort_bucket, &shared);
}
