#include "cpu/interpreter/idioms.h"

#include <string.h>

#include "cpu/simd/idioms.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"

enum { NONE = -1 };

static const cairn_instruction *argument_of(const cairn_program *program,
                                            const cairn_instruction *instruction, int which) {
    return &program->instructions[instruction->arguments[which]];
}

/* The operand that the instruction loads or stores as floats, `stride` apart across; or NONE. */
static int operand_of(const cairn_instruction *transfer, const cairn_blocking *blocking,
                      cairn_dtype dtype, int64_t stride) {
    bool fits = (transfer->primitive == CAIRN_P_LOAD || transfer->primitive == CAIRN_P_STORE) &&
                transfer->level == CAIRN_PER_POINT && transfer->type == CAIRN_F32 &&
                transfer->detail == dtype && blocking->axes[0].strides[transfer->number] == stride;
    return fits ? transfer->number : NONE;
}

static cairn_strided_rows rows_at(const cairn_op *op, int operand, int64_t offset, int64_t stride) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    return (cairn_strided_rows){cairn_view_data(view) + offset * cairn_dtype_bytes(view->dtype),
                                stride};
}

/* The operands of an affine map, and where its loop takes each. */
typedef struct affine_operands {
    int count;
    int numbers[6];
    cairn_strided_rows *places[6];
} affine_operands;

static bool take(affine_operands *operands, int number, cairn_strided_rows *place) {
    operands->numbers[operands->count] = number;
    operands->places[operands->count++] = place;
    return number != NONE;
}

static bool find_affine_map(const cairn_program *program, const cairn_blocking *blocking,
                            cairn_affine_map *map, affine_operands *operands) {
    /* A term is two loads and their FMA. The shift's load and the store are all the rest. */
    map->terms = (program->length - 2) / 3;
    if (program->length != 3 * map->terms + 2 || map->terms < 1 || map->terms > 2 ||
        program->has_checks)
        return false;
    for (int i = 0; i < program->length - 1; i++)
        if (program->instructions[i].primitive == CAIRN_P_STORE)
            return false;
    const cairn_instruction *store = &program->instructions[program->length - 1];
    map->dtype = (cairn_dtype)store->detail;
    operands->count = 0;
    if (store->primitive != CAIRN_P_STORE ||
        !take(operands, operand_of(store, blocking, map->dtype, 1), &map->out))
        return false;
    const cairn_instruction *sum = argument_of(program, store, 0);
    for (int i = 0; i < map->terms; i++, sum = argument_of(program, sum, 2)) {
        if (sum->primitive != CAIRN_P_FMA)
            return false;
        const cairn_instruction *input = argument_of(program, sum, 0);
        const cairn_instruction *scale = argument_of(program, sum, 1);
        if (i == 0)
            map->factors_vary = operand_of(scale, blocking, CAIRN_FLOAT32, 1) != NONE;
        if (!take(operands, operand_of(input, blocking, map->dtype, 1), &map->inputs[i]) ||
            !take(operands, operand_of(scale, blocking, CAIRN_FLOAT32, map->factors_vary),
                  &map->scales[i]))
            return false;
    }
    return take(operands, operand_of(sum, blocking, CAIRN_FLOAT32, map->factors_vary), &map->shift);
}

static int64_t share_start(int64_t points, int64_t task, int64_t tasks) {
    int64_t lines = cairn_ceil_div(points, CAIRN_CACHE_LINE);
    return cairn_min(cairn_task_start(lines, task, tasks) * CAIRN_CACHE_LINE, points);
}

bool cairn_run_affine_idiom(const cairn_op *op, const cairn_blocking *blocking, int64_t task,
                            int64_t tasks) {
    cairn_affine_map map;
    affine_operands operands;
    if (blocking->traversal != CAIRN_POINTWISE || blocking->schedule ||
        !find_affine_map(op->kernel.program, blocking, &map, &operands))
        return false;
    const cairn_axis *down = &blocking->axes[1];
    int64_t across = blocking->across;
    int64_t end = share_start(across * blocking->down, task + 1, tasks);
    for (int64_t point = share_start(across * blocking->down, task, tasks); point < end;) {
        int64_t left = point % across;
        int64_t width = cairn_min(across - left, end - point);
        int64_t height = 0;
        for (int i = 0; i < operands.count; i++) {
            int number = operands.numbers[i];
            int64_t offset =
                cairn_locate(down, blocking->down_axes, number, point / across, &height);
            *operands.places[i] =
                rows_at(op, number, offset + left * blocking->axes[0].strides[number],
                        down->strides[number]);
        }
        height = width == across ? cairn_min(height, (end - point) / across) : 1;
        cairn_cpu_isa->idioms->map_affinely(&map, height, width);
        point += height * width;
    }
    return true;
}

/* The operand whose contiguous floats the instruction gives as doubles, or NONE. */
static int widened_operand(const cairn_op *op, const cairn_blocking *blocking,
                           const cairn_instruction *value) {
    if (value->primitive != CAIRN_P_TO_F64)
        return NONE;
    const cairn_instruction *load = argument_of(op->kernel.program, value, 0);
    return operand_of(load, blocking, (cairn_dtype)load->detail, 1);
}

bool cairn_find_sums_idiom(const cairn_op *op, const cairn_blocking *blocking,
                           cairn_sums_idiom *out) {
    const cairn_program *program = op->kernel.program;
    bool lies_across = blocking->traversal == CAIRN_REDUCE_ACROSS;
    if (program->reduction_count != 2 || program->has_checks || blocking->schedule ||
        blocking->lanes_down || (lies_across && blocking->across_axes > 2) ||
        blocking->across * blocking->down == 0)
        return false;
    int found = 0;
    for (int i = 0; i < program->length; i++) {
        const cairn_instruction *instruction = &program->instructions[i];
        if (instruction->primitive == CAIRN_P_STORE && instruction->level == CAIRN_PER_POINT)
            return false;
        if (instruction->primitive == CAIRN_P_REDUCE && instruction->detail == CAIRN_REDUCE_SUM)
            out->reductions[found++] = instruction;
    }
    if (found != 2)
        return false;
    const cairn_instruction *a = argument_of(program, out->reductions[0], 0);
    const cairn_instruction *product = argument_of(program, out->reductions[1], 0);
    if (product->primitive != CAIRN_P_MUL || argument_of(program, product, 0) != a)
        return false;
    out->operands[0] = widened_operand(op, blocking, a);
    out->operands[1] = widened_operand(op, blocking, argument_of(program, product, 1));
    return out->operands[0] != NONE && out->operands[1] != NONE &&
           cairn_op_tensor(op, out->operands[0])->dtype ==
               cairn_op_tensor(op, out->operands[1])->dtype;
}

/* The pair from a point on, with rows along `axis` if there is one. Gives how many points from
 * there lie along the first axis across, and along the first axis down. */
static cairn_summed_pair pair_at(const cairn_op *op, const cairn_blocking *blocking,
                                 const cairn_sums_idiom *idiom, int64_t top, int64_t left,
                                 const cairn_axis *axis, int64_t runs[2]) {
    cairn_strided_rows rows[2];
    for (int i = 0; i < 2; i++) {
        int number = idiom->operands[i];
        int64_t offset =
            cairn_locate(blocking->axes, blocking->across_axes, number, left, &runs[0]) +
            cairn_locate(&blocking->axes[blocking->across_axes], blocking->down_axes, number, top,
                         &runs[1]);
        rows[i] = rows_at(op, number, offset, axis ? axis->strides[number] : 0);
    }
    return (cairn_summed_pair){rows[0], rows[1], cairn_op_tensor(op, idiom->operands[0])->dtype};
}

void cairn_run_sums_idiom(const cairn_op *op, const cairn_blocking *blocking,
                          const cairn_sums_idiom *idiom, double *const sums[2], int64_t first,
                          int64_t count, int64_t begin, int64_t end) {
    const cairn_idiom_kernels *kernels = cairn_cpu_isa->idioms;
    int64_t runs[2] = {0};
    if (blocking->traversal == CAIRN_REDUCE_ACROSS) {
        const cairn_axis *outer = blocking->across_axes > 1 ? &blocking->axes[1] : NULL;
        for (int64_t row = 0; row < count; row++) {
            cairn_summed_pair pair = pair_at(op, blocking, idiom, first + row, 0, outer, runs);
            double both[2] = {0};
            kernels->sum_across(both, &pair, begin, end, runs[0]);
            sums[0][row] = both[0];
            sums[1][row] = both[1];
        }
        return;
    }
    for (int i = 0; i < 2; i++)
        memset(sums[i], 0, (size_t)count * sizeof(double));
    for (int64_t top = begin; top < end; top += runs[1]) {
        for (int64_t left = 0; left < count; left += runs[0]) {
            cairn_summed_pair pair = pair_at(op, blocking, idiom, top, first + left,
                                             &blocking->axes[blocking->across_axes], runs);
            kernels->sum_down((double *[]){sums[0] + left, sums[1] + left}, &pair,
                              cairn_min(runs[1], end - top), cairn_min(runs[0], count - left));
        }
    }
}
