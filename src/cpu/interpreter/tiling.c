#include "cpu/interpreter/tiling.h"

#include "cpu/thread_pool.h"

enum {
    /* A tile's per-point registers should sit in L1, beside the memory that streams through. */
    L1_SHARE = 20 << 10,
    /* Past this, dispatch costs nothing more, and large tiles overlap memory and maths less. */
    MAX_TILE = 1024,
    /* Generated code overlaps them by itself, and only has its calls to spread. */
    MAX_SCRIPTED_TILE = 8192,
    /* Tiles are cut at multiples of this, which suits every vector width and Philox's groups. */
    TILE_UNIT = 64,
    /* A row that fits this much is read once, not once for each pass. That is worth leaving L1. */
    POINT_BYTES = 88 << 10,
    ROW_BYTES = 24 << 10,
    /* A tile's height when some operand is contiguous downwards: a cache line of floats. */
    TRANSPOSED_DOWN = 16
};

_Static_assert(POINT_BYTES + ROW_BYTES + CAIRN_MAX_INSTRUCTIONS * (CAIRN_CACHE_LINE + 8) <=
                   CAIRN_REGISTER_BYTES,
               "rounded registers of all levels must fit");

size_t cairn_tiling_size(const cairn_op *op) {
    return sizeof(cairn_tiling) + (size_t)(op->kernel.rank + 2) * sizeof(cairn_axis);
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

/* The first operand that walks both axes decides. */
static bool belongs_inside(const cairn_axis *axis, const cairn_axis *other, int operands) {
    for (int i = 0; i < operands; i++) {
        int64_t stride = cairn_abs(axis->strides[i]);
        int64_t other_stride = cairn_abs(other->strides[i]);
        if (stride && other_stride && stride != other_stride)
            return stride < other_stride;
    }
    return false;
}

/* Axes that are not reduced may go in any order, and memory's is best. Random bits come cheaply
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

void cairn_tiling_arrange(const cairn_op *op, bool is_epilogue, cairn_tiling *tiling) {
    const cairn_program *program = op->kernel.program;
    cairn_axis *axes = tiling->axes;
    tiling->script = NULL;
    tiling->is_epilogue = is_epilogue;
    if (is_epilogue) {
        tiling->sweep = CAIRN_POINTWISE;
        tiling->across_axes = cairn_join_axes(axes, collect_axes(op, 2, axes), op->operand_count);
        tiling->down_axes =
            cairn_join_axes(axes + 1, collect_axes(op, 1, axes + 1), op->operand_count);
    } else if (op->kernel.reduced == 0 && program->registers[CAIRN_PER_ROW] == 0) {
        int count = collect_kept_axes(op, axes);
        tiling->sweep = CAIRN_POINTWISE;
        tiling->across_axes = 1;
        tiling->down_axes = count > 1 ? count - 1 : cairn_join_axes(axes + 1, 0, op->operand_count);
    } else if (op->kernel.order.lanes > 1) {
        tiling->sweep = CAIRN_REDUCE_ACROSS;
        tiling->across_axes = collect_reduced_axes(op, axes);
        tiling->down_axes = collect_kept_axes(op, axes + tiling->across_axes);
    } else {
        tiling->sweep = CAIRN_REDUCE_DOWN;
        tiling->across_axes = collect_kept_axes(op, axes);
        tiling->down_axes = collect_reduced_axes(op, axes + tiling->across_axes);
    }
    tiling->across = points_along(axes, tiling->across_axes);
    tiling->down = points_along(axes + tiling->across_axes, tiling->down_axes);
}

static bool is_transposed(const cairn_op *op, const cairn_tiling *tiling) {
    const cairn_axis *down = &tiling->axes[tiling->across_axes];
    for (int i = 0; i < op->operand_count; i++)
        if (cairn_op_has(op, i) && cairn_abs(down->strides[i]) == 1 &&
            cairn_abs(tiling->axes[0].strides[i]) >= TRANSPOSED_DOWN)
            return down->size >= TRANSPOSED_DOWN;
    return false;
}

/* Equal pieces of at most `most`, so that the last is no sliver. */
static int64_t even_piece(int64_t length, int64_t most) {
    if (length <= most)
        return cairn_max(length, 1);
    int64_t unit = most >= TILE_UNIT ? TILE_UNIT : 1;
    most -= most % unit;
    return cairn_round_up(cairn_ceil_div(length, cairn_ceil_div(length, most)), unit);
}

static void size_tiles(const cairn_op *op, cairn_tiling *tiling) {
    const cairn_program *program = op->kernel.program;
    int64_t point_cost = cairn_max(program->registers[CAIRN_PER_POINT], 1) * program->point_bytes;
    /* A reduction has a second register, for the chunk in hand. */
    int64_t row_cost = (program->registers[CAIRN_PER_ROW] + program->reduction_count) * INT64_C(8);
    int64_t most_rows = ROW_BYTES / cairn_max(row_cost, 8);
    int64_t room = POINT_BYTES / point_cost;
    int64_t usual = cairn_clamp(L1_SHARE / point_cost, TILE_UNIT, MAX_TILE);
    if (tiling->script && program->registers[CAIRN_PER_POINT] == 0)
        usual = MAX_SCRIPTED_TILE;
    else if (tiling->script)
        usual = INT64_C(1) << (63 - __builtin_clzll(
                                        (uint64_t)cairn_max(L1_SHARE / point_cost, TILE_UNIT)));
    if (usual > room)
        usual = TILE_UNIT / 2;
    else
        usual -= usual % TILE_UNIT;
    int64_t widest = usual;
    if (tiling->sweep == CAIRN_REDUCE_ACROSS) {
        if (program->pass_count > 1 && tiling->across <= cairn_min(room, op->kernel.order.chunk))
            widest = tiling->across;
    } else if (is_transposed(op, tiling)) {
        widest = cairn_clamp(usual / TRANSPOSED_DOWN, TRANSPOSED_DOWN, MAX_TILE / TRANSPOSED_DOWN);
    }
    if (tiling->sweep == CAIRN_REDUCE_DOWN)
        widest = cairn_min(widest, cairn_min(most_rows, MAX_TILE));
    /* Lanes follow a point's place in its row, so a laned row is cut only at multiples of them. */
    tiling->tile_across = tiling->sweep == CAIRN_REDUCE_ACROSS ? cairn_min(tiling->across, widest)
                                                               : even_piece(tiling->across, widest);
    tiling->tile_down = cairn_max(cairn_min(usual / tiling->tile_across, tiling->down), 1);
    int64_t rows = 0;
    if (tiling->sweep == CAIRN_REDUCE_ACROSS)
        rows = tiling->tile_down = cairn_min(tiling->tile_down, most_rows);
    else if (tiling->sweep == CAIRN_REDUCE_DOWN)
        rows = tiling->tile_across;
    tiling->row_pitch = cairn_round_up(rows * 8, CAIRN_CACHE_LINE);
    tiling->point_pitch = cairn_round_up(
        tiling->tile_across * tiling->tile_down * program->point_bytes, CAIRN_CACHE_LINE);
}

/* A rough cost for each point, which only decides how far to share the work. */
static double nanoseconds_per_point(const cairn_program *program) {
    return 0.06 * program->length + 0.5 * program->random_count;
}

size_t cairn_tiling_choose(const cairn_op *op, void *launch) {
    cairn_tiling_arrange(op, false, launch);
    return cairn_tiling_cut(op, launch);
}

size_t cairn_tiling_cut(const cairn_op *op, cairn_tiling *tiling) {
    const cairn_program *program = op->kernel.program;
    size_tiles(op, tiling);
    int64_t tiles_across = cairn_ceil_div(tiling->across, tiling->tile_across);
    int64_t tiles_down = cairn_ceil_div(tiling->down, tiling->tile_down);
    double cost = (double)tiling->across * (double)tiling->down * nanoseconds_per_point(program);
    tiling->nanoseconds = cost;
    tiling->split = false;
    tiling->chunks = 1;
    tiling->units = tiles_across * tiles_down;
    if (tiling->sweep != CAIRN_POINTWISE) {
        bool across = tiling->sweep == CAIRN_REDUCE_ACROSS;
        int64_t length = across ? tiling->across : tiling->down;
        tiling->units = across ? tiles_down : tiles_across;
        tiling->chunks = cairn_max(cairn_ceil_div(length, op->kernel.order.chunk), 1);
        tiling->split = tiling->chunks > 1 &&
                        tiling->units < 4 * (int64_t)cairn_thread_pool_size() &&
                        cairn_thread_pool_task_count(tiling->chunks, cost) > 1;
    }
    tiling->tasks =
        cairn_thread_pool_task_count(tiling->units * (tiling->split ? tiling->chunks : 1), cost);
    return tiling->split ? cairn_tiling_partials_size(op, tiling) : 0;
}
