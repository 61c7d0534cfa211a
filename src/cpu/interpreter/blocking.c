#include "cpu/interpreter/blocking.h"

#include "cpu/thread_pool.h"

enum {
    /* A block's per-point registers should sit in L1, beside the memory that streams through. */
    L1_SHARE = 20 << 10,
    /* Larger blocks save no more dispatch time, and overlap memory traffic with arithmetic less. */
    MAX_BLOCK = 1024,
    /* Generated code overlaps the two by itself, so its blocks only need to amortise the calls. */
    MAX_GENERATED_BLOCK = 8192,
    /* Block widths are multiples of this, which suits every vector width and Philox's groups. */
    BLOCK_UNIT = 64,
    /* A row whose registers fit this is read once, not once for each sweep. That is worth leaving
     * L1. */
    POINT_BYTES = 88 << 10,
    ROW_BYTES = 24 << 10,
    TINY_AXIS = 4,
    LONG_AXIS = 16,
    /* A block's height when some operand is contiguous downwards: a cache line of floats. */
    TRANSPOSED_DOWN = 16,
    /* Fewer contiguous points than this fill too little of a vector to lie across by themselves. */
    LEAST_LINE = 8,
    /* The rows of accumulators for this many columns stay in L1. */
    MOST_LANED_COLUMNS = 64,
    /* Generated code that sums down columns reads eight rows side by side. Runs of this many floats
     * come from memory a tenth faster than those of MAX_BLOCK. */
    STREAMED_COLUMNS = 2048,
    STREAMED_ROWS = 8
};

_Static_assert(POINT_BYTES + ROW_BYTES + CAIRN_MAX_INSTRUCTIONS * (CAIRN_CACHE_LINE + 8) <=
                   CAIRN_REGISTER_BYTES,
               "rounded registers of all levels must fit");

size_t cairn_blocking_size(const cairn_op *op) {
    return sizeof(cairn_blocking) + (size_t)(op->kernel.rank + 2) * sizeof(cairn_axis);
}

/* The axes in `mask` that are not of size 1, the last one first. */
static int collect_axes(const cairn_op *op, uint32_t mask, cairn_axis *axes) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    int count = 0;
    for (int axis = kernel->rank - 1; axis >= 0; axis--) {
        if (!(mask >> axis & 1) || kernel->shape[axis] == 1)
            continue;
        axes[count].size = kernel->shape[axis];
        for (int i = 0; i < op->operand_count; i++)
            axes[count].strides[i] =
                cairn_broadcast_stride(cairn_op_tensor(op, i), kernel->rank, axis);
        count++;
    }
    return count;
}

/* Whether `axis` should be the inner loop. The first operand with different strides, neither 0,
 * decides. */
static bool belongs_inside(const cairn_axis *axis, const cairn_axis *other, int operands) {
    for (int i = 0; i < operands; i++) {
        int64_t stride = cairn_abs(axis->strides[i]);
        int64_t other_stride = cairn_abs(other->strides[i]);
        if (stride && other_stride && stride != other_stride)
            return stride < other_stride;
    }
    return false;
}

/* Axes that are not reduced may go in any order, and memory order is fastest. Random bits are cheap
 * only in row-major order. */
static int collect_kept_axes(const cairn_op *op, cairn_axis *axes) {
    int count = collect_axes(op, ~op->kernel.reduced, axes);
    for (int i = 1; i < count && op->kernel.program->random_count == 0; i++) {
        for (int j = i; j > 0 && belongs_inside(&axes[j], &axes[j - 1], op->operand_count); j--) {
            cairn_axis moved = axes[j];
            axes[j] = axes[j - 1];
            axes[j - 1] = moved;
        }
    }
    return cairn_join_axes(axes, count, op->operand_count);
}

/* A row of a few points costs more than the same points do when they are strided, as they are in a
 * pixel shuffle. So a long axis that lies just outside such rows goes across in their place. */
static void pass_over_tiny_axes(cairn_axis *axes, int count) {
    int tiny = 0;
    for (int64_t points = 1; tiny < count && axes[tiny].size <= TINY_AXIS && points < LONG_AXIS;)
        points *= axes[tiny++].size;
    if (tiny == 0 || tiny == count || axes[tiny].size < LONG_AXIS)
        return;
    cairn_axis moved = axes[tiny];
    for (; tiny > 0; tiny--)
        axes[tiny] = axes[tiny - 1];
    axes[0] = moved;
}

static int collect_reduced_axes(const cairn_op *op, cairn_axis *axes) {
    int count = collect_axes(op, op->kernel.reduced, axes);
    for (int axis = 0; axis < count; axis++) {
        if (axes[axis].size == 0) {
            axes[0] = axes[axis];
            return 1;
        }
    }
    return cairn_join_axes(axes, count, op->operand_count);
}

static int64_t points_along(const cairn_axis *axes, int count) {
    int64_t points = 1;
    for (int axis = 0; axis < count; axis++)
        points *= axes[axis].size;
    return points;
}

/* Whether more of the op's memory is contiguous along a kept axis than along its rows. */
static bool is_contiguous_across_rows(const cairn_op *op) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    int64_t balance = 0;
    for (int i = 0; kernel->program->random_count == 0 && i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        int contiguous = 0;
        bool is_per_point = false;
        for (int axis = 0; cairn_op_has(op, i) && axis < kernel->rank; axis++) {
            int64_t stride = cairn_broadcast_stride(view, kernel->rank, axis);
            bool is_reduced = kernel->reduced >> axis & 1;
            is_per_point |= is_reduced && stride != 0;
            if (stride == 1)
                contiguous = is_reduced ? -1 : kernel->shape[axis] >= LEAST_LINE;
        }
        balance += is_per_point ? contiguous * cairn_view_count(view) : 0;
    }
    return balance > 0;
}

void cairn_blocking_arrange(const cairn_op *op, bool is_epilogue, cairn_blocking *blocking) {
    const cairn_program *program = op->kernel.program;
    cairn_axis *axes = blocking->axes;
    blocking->schedule = NULL;
    blocking->is_epilogue = is_epilogue;
    blocking->lanes_down = 0;
    if (is_epilogue) {
        blocking->traversal = CAIRN_POINTWISE;
        uint32_t last = 1U << (op->kernel.rank - 1);
        blocking->across_axes =
            cairn_join_axes(axes, collect_axes(op, last, axes), op->operand_count);
        blocking->down_axes =
            cairn_join_axes(axes + 1, collect_axes(op, ~last, axes + 1), op->operand_count);
    } else if (op->kernel.reduced == 0 && program->registers[CAIRN_PER_ROW] == 0) {
        int count = collect_kept_axes(op, axes);
        if (program->random_count == 0)
            pass_over_tiny_axes(axes, count);
        blocking->traversal = CAIRN_POINTWISE;
        blocking->across_axes = 1;
        blocking->down_axes =
            count > 1 ? count - 1 : cairn_join_axes(axes + 1, 0, op->operand_count);
    } else if (op->kernel.order.lanes > 1 && !is_contiguous_across_rows(op)) {
        blocking->traversal = CAIRN_REDUCE_ACROSS;
        blocking->across_axes = collect_reduced_axes(op, axes);
        blocking->down_axes = collect_kept_axes(op, axes + blocking->across_axes);
    } else {
        blocking->traversal = CAIRN_REDUCE_DOWN;
        blocking->lanes_down = op->kernel.order.lanes > 1 ? op->kernel.order.lanes : 0;
        blocking->across_axes = collect_kept_axes(op, axes);
        blocking->down_axes = collect_reduced_axes(op, axes + blocking->across_axes);
    }
    blocking->across = points_along(axes, blocking->across_axes);
    blocking->down = points_along(axes + blocking->across_axes, blocking->down_axes);
    blocking->line = cairn_max(blocking->across, 1);
    if (blocking->traversal == CAIRN_REDUCE_DOWN &&
        axes[0].size >= (blocking->lanes_down ? LEAST_LINE : BLOCK_UNIT))
        blocking->line = axes[0].size;
}

bool cairn_operand_is_transposed(const cairn_blocking *blocking, int operand) {
    const cairn_axis *down = &blocking->axes[blocking->across_axes];
    return cairn_abs(down->strides[operand]) == 1 && down->size >= TRANSPOSED_DOWN &&
           cairn_abs(blocking->axes[0].strides[operand]) >= TRANSPOSED_DOWN;
}

static bool is_transposed(const cairn_op *op, const cairn_blocking *blocking) {
    for (int i = 0; i < op->operand_count; i++)
        if (cairn_op_has(op, i) && cairn_operand_is_transposed(blocking, i))
            return true;
    return false;
}

/* A length of about `most` or less that divides `length` evenly, so that the last block is not
 * tiny. */
static int64_t even_length(int64_t length, int64_t most) {
    if (length <= most)
        return cairn_max(length, 1);
    int64_t unit = most >= BLOCK_UNIT ? BLOCK_UNIT : 1;
    most -= most % unit;
    return cairn_round_up(cairn_ceil_div(length, cairn_ceil_div(length, most)), unit);
}

/* Threads share a row only by its long chunks, so each gets columns of its own if it can. */
static int64_t laned_width(const cairn_blocking *blocking) {
    int64_t lines = cairn_max(blocking->across / blocking->line, 1);
    int64_t parts = cairn_max(cairn_ceil_div(blocking->line, MOST_LANED_COLUMNS),
                              cairn_ceil_div(cairn_thread_pool_size(), lines));
    return cairn_min(cairn_round_up(cairn_ceil_div(blocking->line, parts), CAIRN_CACHE_LINE / 4),
                     blocking->line);
}

/* With no per-point registers, the per-row ones may take their place. */
static bool streams_columns(const cairn_op *op, const cairn_blocking *blocking, int64_t row_cost) {
    return blocking->traversal == CAIRN_REDUCE_DOWN && blocking->schedule &&
           !blocking->lanes_down && op->kernel.program->registers[CAIRN_PER_POINT] == 0 &&
           row_cost * STREAMED_COLUMNS <= POINT_BYTES && !is_transposed(op, blocking) &&
           blocking->line >= INT64_C(4) * STREAMED_COLUMNS * cairn_thread_pool_size();
}

static void size_blocks(const cairn_op *op, cairn_blocking *blocking) {
    const cairn_program *program = op->kernel.program;
    int64_t point_cost = cairn_max(program->registers[CAIRN_PER_POINT], 1) * program->point_bytes;
    int64_t row_cost =
        (program->registers[CAIRN_PER_ROW] + cairn_spare_registers(program, blocking)) * INT64_C(8);
    int64_t most_rows = ROW_BYTES / cairn_max(row_cost, 8);
    if (blocking->lanes_down)
        most_rows = INT64_C(1) << (63 - __builtin_clzll(
                                            (uint64_t)cairn_min(most_rows, MOST_LANED_COLUMNS)));
    int64_t capacity = POINT_BYTES / point_cost;
    int64_t usual = cairn_clamp(L1_SHARE / point_cost, BLOCK_UNIT, MAX_BLOCK);
    if (blocking->schedule && program->registers[CAIRN_PER_POINT] == 0)
        usual = MAX_GENERATED_BLOCK;
    else if (blocking->schedule)
        usual = INT64_C(1) << (63 - __builtin_clzll(
                                        (uint64_t)cairn_max(L1_SHARE / point_cost, BLOCK_UNIT)));
    if (usual > capacity)
        usual = BLOCK_UNIT / 2;
    else
        usual -= usual % BLOCK_UNIT;
    int64_t widest = usual;
    if (blocking->traversal == CAIRN_REDUCE_ACROSS) {
        if (program->sweep_count > 1 &&
            blocking->across <= cairn_min(capacity, op->kernel.order.chunk))
            widest = blocking->across;
    } else if (is_transposed(op, blocking)) {
        widest = cairn_clamp(usual / TRANSPOSED_DOWN, TRANSPOSED_DOWN, MAX_BLOCK / TRANSPOSED_DOWN);
    }
    if (blocking->traversal == CAIRN_REDUCE_DOWN)
        widest = cairn_min(widest, cairn_min(most_rows, MAX_BLOCK));
    if (streams_columns(op, blocking, row_cost)) {
        widest = STREAMED_COLUMNS;
        usual = widest * STREAMED_ROWS;
    }
    /* A point's lane depends on its position in its row, so rows are cut only at multiples of the
     * lane count. */
    blocking->block_across = blocking->traversal == CAIRN_REDUCE_ACROSS
                                 ? cairn_min(blocking->across, widest)
                                 : even_length(blocking->line, widest);
    if (blocking->lanes_down)
        blocking->block_across = cairn_min(laned_width(blocking), widest);
    blocking->block_down = cairn_max(cairn_min(usual / blocking->block_across, blocking->down), 1);
    int64_t rows = 0;
    if (blocking->traversal == CAIRN_REDUCE_ACROSS)
        rows = blocking->block_down = cairn_min(blocking->block_down, most_rows);
    else if (blocking->traversal == CAIRN_REDUCE_DOWN)
        rows = blocking->block_across;
    blocking->row_pitch = cairn_round_up(rows * 8, CAIRN_CACHE_LINE);
    blocking->point_pitch = cairn_round_up(
        blocking->block_across * blocking->block_down * program->point_bytes, CAIRN_CACHE_LINE);
}

/* A rough cost for each point, which only decides how far to share the work. */
static double nanoseconds_per_point(const cairn_program *program) {
    return 0.06 * program->length + 0.5 * program->random_count;
}

size_t cairn_blocking_choose(const cairn_op *op, void *launch) {
    cairn_blocking_arrange(op, false, launch);
    return cairn_blocking_cut(op, launch);
}

size_t cairn_blocking_cut(const cairn_op *op, cairn_blocking *blocking) {
    const cairn_program *program = op->kernel.program;
    size_blocks(op, blocking);
    int64_t blocks_across =
        blocking->across / blocking->line * cairn_ceil_div(blocking->line, blocking->block_across);
    int64_t blocks_down = cairn_ceil_div(blocking->down, blocking->block_down);
    double cost =
        (double)blocking->across * (double)blocking->down * nanoseconds_per_point(program);
    blocking->nanoseconds = cost;
    blocking->split = false;
    blocking->chunks = 1;
    blocking->units = blocks_across * blocks_down;
    if (blocking->traversal != CAIRN_POINTWISE) {
        bool across = blocking->traversal == CAIRN_REDUCE_ACROSS;
        int64_t length = across ? blocking->across : blocking->down;
        blocking->units = across ? blocks_down : blocks_across;
        blocking->chunks = cairn_max(cairn_ceil_div(length, op->kernel.order.chunk), 1);
        blocking->split = blocking->chunks > 1 &&
                          blocking->units < 4 * (int64_t)cairn_thread_pool_size() &&
                          cairn_thread_pool_task_count(blocking->chunks, cost) > 1;
    }
    blocking->tasks = cairn_thread_pool_task_count(
        blocking->units * (blocking->split ? blocking->chunks : 1), cost);
    return blocking->split ? cairn_blocking_partials_size(op, blocking) : 0;
}
