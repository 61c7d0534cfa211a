/* Gather and scatter. The table is the tensor that is indexed, and the list is the dense one.
 * Threads divide a scatter only along an axis that the table has too, so each of the table's
 * elements has one writer, which goes in row-major order. */
#include <inttypes.h>
#include <string.h>

#include "base/pages.h"
#include "cpu/axes.h"
#include "cpu/executor.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"

enum { TABLE = CAIRN_INDEXED_TABLE, LIST = CAIRN_INDEXED_LIST, FIRST = CAIRN_INDEXED_FIRST_INDEX };

/* How many table offsets are computed together, which is also the shortest line worth a task. */
enum { STRIP = 256 };

typedef struct config {
    int axis_count, shared_axis;
    bool whole_lines; /* no index changes along the innermost axis */
    int64_t tasks;
    cairn_axis axes[];
} config;

typedef struct job {
    const cairn_op *op;
    const config *config;
    bool check_only;
    bool is_windowed;
    int64_t low, high; /* the window, in elements from the table's first */
    atomic_bool
        *picked; /* if not NULL, nothing moves: each page's flag, from `low` on, is set instead */
    atomic_bool failed;
    int bad_axis; /* both set by whoever set `failed` */
    int64_t bad_index;
} job;

static size_t launch_size(const cairn_op *op) {
    return sizeof(config) + (size_t)(cairn_op_tensor(op, LIST)->rank + 1) * sizeof(cairn_axis);
}

static int collect_axes(const cairn_op *op, cairn_axis *axes) {
    const cairn_tensor *list = cairn_op_tensor(op, LIST);
    int count = 0;
    for (int axis = list->rank - 1; axis >= 0; axis--) {
        if (list->shape[axis] == 1)
            continue;
        int followed = op->indexed.follows[axis];
        axes[count].size = list->shape[axis];
        axes[count].strides[TABLE] =
            followed < 0 ? 0 : cairn_op_tensor(op, TABLE)->strides[followed];
        for (int i = LIST; i < op->operand_count; i++)
            axes[count].strides[i] =
                cairn_broadcast_stride(cairn_op_tensor(op, i), list->rank, axis);
        count++;
    }
    return cairn_join_axes(axes, count, op->operand_count);
}

static size_t prepare(const cairn_op *op, void *launch) {
    config *chosen = launch;
    chosen->axis_count = collect_axes(op, chosen->axes);
    chosen->whole_lines = true;
    for (int i = FIRST; i < op->operand_count; i++)
        chosen->whole_lines &= chosen->axes[0].strides[i] == 0;
    int64_t points = cairn_view_count(cairn_op_tensor(op, LIST));
    double cost = (double)points * (chosen->whole_lines ? 0.3 : 2.0);
    chosen->shared_axis = 0;
    chosen->tasks = points > 0;
    for (int axis = chosen->axis_count - 1; axis >= 0 && points > 0; axis--) {
        const cairn_axis *along = &chosen->axes[axis];
        int64_t tasks =
            cairn_thread_pool_task_count(axis == 0 ? along->size / STRIP : along->size, cost);
        if (tasks > chosen->tasks && (op->opcode == CAIRN_OP_GATHER || along->strides[TABLE])) {
            chosen->shared_axis = axis;
            chosen->tasks = tasks;
        }
    }
    return 0;
}

/* Adds the indices in `operand`, times the table's stride, to `count` table offsets. False if one
 * is out of bounds. */
static bool add_picks(job *shared, int operand, int64_t start, int64_t count, int64_t *offsets) {
    const cairn_op *op = shared->op;
    const cairn_tensor *index = cairn_op_tensor(op, operand);
    const char *data = cairn_view_data(index);
    int axis = op->indexed.first_axis + operand - FIRST;
    int64_t size = cairn_op_tensor(op, TABLE)->shape[axis];
    int64_t stride = cairn_op_tensor(op, TABLE)->strides[axis];
    int64_t step = shared->config->axes[0].strides[operand];
    for (int64_t i = 0, at = start; i < count; i++, at += step) {
        int64_t given =
            index->dtype == CAIRN_INT64 ? ((const int64_t *)data)[at] : ((const int32_t *)data)[at];
        int64_t pick = given < 0 && op->indexed.wrap ? given + size : given;
        if (pick < 0 || pick >= size) {
            if (!atomic_exchange(&shared->failed, true)) {
                shared->bad_axis = axis;
                shared->bad_index = given;
            }
            return false;
        }
        offsets[i] += pick * stride;
    }
    return true;
}

static int64_t bytes_of(const cairn_op *op, int operand) {
    return cairn_dtype_bytes(cairn_op_tensor(op, operand)->dtype);
}

static void transfer(const cairn_op *op, char *table, char *list, int64_t list_stride,
                     const int64_t *offsets, int64_t count) {
    cairn_dtype dtype = cairn_op_tensor(op, LIST)->dtype;
    const cairn_transfers *transfers = cairn_cpu_isa->transfers;
    if (op->opcode == CAIRN_OP_GATHER)
        transfers->gather[dtype](table, offsets, list, list_stride, count);
    else if (dtype != cairn_op_tensor(op, TABLE)->dtype)
        transfers->add_to_float32[dtype](table, offsets, list, list_stride, count);
    else if (op->indexed.accumulate)
        transfers->scatter_add[dtype](table, offsets, list, list_stride, count);
    else
        transfers->scatter[dtype](table, offsets, list, list_stride, count);
}

static void flag_pages(const job *shared, int64_t bytes, int64_t first, int64_t last) {
    const int64_t page = (int64_t)CAIRN_HUGE_PAGE / bytes;
    for (int64_t at = (first - shared->low) / page; at <= (last - shared->low) / page; at++)
        atomic_store_explicit(&shared->picked[at], true, memory_order_relaxed);
}

static void move_run(const job *shared, char *table, int64_t base, char *list, int64_t count) {
    int64_t bytes = bytes_of(shared->op, TABLE);
    int64_t begin = shared->is_windowed ? cairn_max(base, shared->low) : base;
    int64_t end = shared->is_windowed ? cairn_min(base + count, shared->high) : base + count;
    if (shared->picked)
        flag_pages(shared, bytes, base, base + count - 1);
    else if (begin < end)
        transfer(shared->op, table + begin * bytes,
                 list + (begin - base) * bytes_of(shared->op, LIST), 1, NULL, end - begin);
}

static void move_points(const job *shared, char *table, char *list, int64_t list_stride,
                        const int64_t *offsets, int64_t count) {
    int64_t bytes = bytes_of(shared->op, TABLE);
    for (int64_t i = 0; shared->picked && i < count; i++)
        flag_pages(shared, bytes, offsets[i], offsets[i]);
    for (int64_t begin = 0, end = 0; !shared->picked && begin < count; begin = end + 1) {
        end = shared->is_windowed ? begin : count;
        while (end < count && offsets[end] >= shared->low && offsets[end] < shared->high)
            end++;
        if (begin < end)
            transfer(shared->op, table, list + begin * list_stride * bytes_of(shared->op, LIST),
                     list_stride, offsets + begin, end - begin);
    }
}

static bool run_line(job *shared, const int64_t *starts, int64_t length) {
    const cairn_op *op = shared->op;
    const int64_t *strides = shared->config->axes[0].strides;
    int64_t bytes = bytes_of(op, LIST);
    char *table = cairn_view_data(cairn_op_tensor(op, TABLE));
    char *list = cairn_view_data(cairn_op_tensor(op, LIST)) + starts[LIST] * bytes;
    bool whole = shared->config->whole_lines;
    int64_t base = starts[TABLE];
    for (int i = FIRST; whole && i < op->operand_count; i++)
        if (!add_picks(shared, i, starts[i], 1, &base))
            return false;
    if (whole && shared->check_only)
        return true;
    if (whole && strides[TABLE] == 1 && strides[LIST] == 1) {
        move_run(shared, table, base, list, length);
        return true;
    }
    for (int64_t done = 0; done < length; done += STRIP) {
        int64_t offsets[STRIP];
        int64_t count = cairn_min(STRIP, length - done);
        for (int64_t i = 0; i < count; i++)
            offsets[i] = base + (done + i) * strides[TABLE];
        for (int i = FIRST; !whole && i < op->operand_count; i++)
            if (!add_picks(shared, i, starts[i] + done * strides[i], count, offsets))
                return false;
        if (!shared->check_only)
            move_points(shared, table, list + done * strides[LIST] * bytes, strides[LIST], offsets,
                        count);
    }
    return true;
}

static void run_task(void *context, int64_t task, int worker) {
    (void)worker;
    job *shared = context;
    const config *chosen = shared->config;
    int operands = shared->op->operand_count;
    int64_t sizes[CAIRN_MAX_RANK] = {0};
    int64_t places[CAIRN_MAX_RANK] = {0};
    int64_t starts[CAIRN_MAX_KERNEL_OPERANDS] = {0};
    for (int axis = 0; axis < chosen->axis_count; axis++)
        sizes[axis] = chosen->axes[axis].size;
    const cairn_axis *cut = &chosen->axes[chosen->shared_axis];
    int64_t begin = cairn_task_start(cut->size, task, chosen->tasks);
    sizes[chosen->shared_axis] = cairn_task_start(cut->size, task + 1, chosen->tasks) - begin;
    for (int i = 0; i < operands; i++)
        starts[i] = begin * cut->strides[i];
    for (int axis = 0; axis < chosen->axis_count && run_line(shared, starts, sizes[0]);) {
        for (axis = 1; axis < chosen->axis_count; axis++) {
            bool wraps = ++places[axis] == sizes[axis];
            for (int i = 0; i < operands; i++)
                starts[i] += chosen->axes[axis].strides[i] * (wraps ? 1 - sizes[axis] : 1);
            if (!wraps)
                break;
            places[axis] = 0;
        }
    }
}

static cairn_status status_of(const job *shared) {
    if (!shared->failed)
        return CAIRN_OK;
    return CAIRN_FAIL(CAIRN_OUT_OF_RANGE,
                      "%s: index %" PRId64 " is out of bounds for dimension %d with size %" PRId64,
                      shared->op->name, shared->bad_index, shared->bad_axis,
                      cairn_op_tensor(shared->op, TABLE)->shape[shared->bad_axis]);
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    (void)workspace;
    job shared = {
        .op = op, .config = launch, .check_only = cairn_op_is(op, CAIRN_FAILS_BEFORE_WRITING)};
    /* A scatter with a bad index leaves its table as it was. */
    if (shared.check_only)
        cairn_thread_pool_run(shared.config->tasks, run_task, &shared);
    shared.check_only = false;
    if (!shared.failed)
        cairn_thread_pool_run(shared.config->tasks, run_task, &shared);
    return status_of(&shared);
}

static int64_t element_at(const cairn_op *op, int64_t byte) {
    const cairn_tensor *table = cairn_op_tensor(op, TABLE);
    return byte / cairn_dtype_bytes(table->dtype) - table->offset;
}

static cairn_status find_pages(const cairn_job *whole, int64_t base, atomic_bool *picked) {
    job shared = {.op = &whole->op,
                  .config = whole->launch,
                  .check_only = !picked,
                  .low = element_at(&whole->op, base),
                  .picked = picked};
    cairn_thread_pool_run(shared.config->tasks, run_task, &shared);
    return status_of(&shared);
}

static void run_window(const cairn_job *whole, cairn_extent window) {
    job shared = {.op = &whole->op,
                  .config = whole->launch,
                  .is_windowed = true,
                  .low = element_at(&whole->op, window.begin),
                  .high = element_at(&whole->op, window.end)};
    cairn_thread_pool_run(shared.config->tasks, run_task, &shared);
}

const cairn_executor cairn_indexed_executor = {.launch_size = launch_size,
                                               .prepare = prepare,
                                               .run = run,
                                               .find_pages = find_pages,
                                               .run_window = run_window};
