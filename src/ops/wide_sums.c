/* The sums are a float32 tensor of their own, so each op may be tiled anywhere and the bits stay
 * the same. That tensor is a copy of a small table, or of the elements picked from a large one. The
 * table is the tensor that is indexed, and the list holds the values to add. */
#include "ops/wide_sums.h"

#include "cairn/private.h"
#include "memory/pager/pager.h"
#include "ops/recipe.h"
#include "ops/scratch.h"

enum { TABLE = CAIRN_INDEXED_TABLE, LIST = CAIRN_INDEXED_LIST, FIRST = CAIRN_INDEXED_FIRST_INDEX };

enum {
    /* What summing only the picked elements costs, counted in elements of a table that is widened
     * whole: for its extra launches, for each value, and for each index that it sorts. */
    COST_OF_LAUNCHES = 16 << 10,
    COST_OF_VALUE = 2,
    COST_OF_KEY = 16,
    /* A sort holds a line's keys, its results and its workspace in RAM at once. */
    SORT_BYTES_PER_KEY = 56
};

typedef struct summing {
    cairn_stream *stream;
    const cairn_op *op;
    int first_picked, picked_rank; /* the list's axes along which the indices pick */
    int64_t picks;                 /* the points along those */
    cairn_tensor key_shape; /* the list's, with 1 for a followed axis where no index changes */
    cairn_scratch scratch;
} summing;

static summing summing_of(cairn_stream *stream, const cairn_op *op) {
    const cairn_tensor *list = cairn_op_tensor(op, LIST);
    summing self = {.stream = stream, .op = op, .picks = 1, .key_shape = *list};
    for (int axis = list->rank - 1; axis >= 0; axis--) {
        bool varies = op->indexed.follows[axis] < 0;
        if (varies) {
            self.first_picked = axis;
            self.picked_rank++;
            self.picks *= list->shape[axis];
        }
        for (int i = FIRST; i < op->operand_count; i++)
            varies |= cairn_broadcast_stride(cairn_op_tensor(op, i), list->rank, axis) != 0;
        if (!varies)
            self.key_shape.shape[axis] = 1;
    }
    return self;
}

bool cairn_needs_wide_sums(const cairn_op *op) {
    return op->indexed.accumulate &&
           cairn_dtype_is_16_bit_float(cairn_op_tensor(op, TABLE)->dtype) &&
           cairn_view_count(cairn_op_tensor(op, LIST)) > 0 && summing_of(NULL, op).picks > 1;
}

static cairn_status allocate_like(summing *self, cairn_dtype dtype, const cairn_tensor *model,
                                  cairn_tensor *out) {
    return cairn_scratch_tensor(&self->scratch, self->stream, dtype, model->rank, model->shape,
                                out);
}

/* Launches a gather or scatter through the op's own indices. */
static cairn_status launch_with(const summing *self, cairn_opcode opcode, bool accumulate,
                                const cairn_tensor *table, const cairn_tensor *list) {
    cairn_operand operands[FIRST + CAIRN_MAX_RANK];
    cairn_op op = *self->op;
    bool gathers = opcode == CAIRN_OP_GATHER;
    for (int i = FIRST; i < op.operand_count; i++)
        operands[i] = op.operands[i];
    operands[TABLE] = cairn_operand_of(table, gathers ? CAIRN_READ : CAIRN_READ_WRITE);
    operands[LIST] = cairn_operand_of(list, gathers ? CAIRN_WRITE : CAIRN_READ);
    op.opcode = opcode;
    op.operands = operands;
    op.indexed.accumulate = accumulate;
    return cairn_launch(self->stream, &op, NULL);
}

static cairn_status sum_in_whole_table(summing *self) {
    const cairn_tensor *table = cairn_op_tensor(self->op, TABLE);
    cairn_tensor sums;
    CAIRN_TRY(allocate_like(self, CAIRN_FLOAT32, table, &sums));
    CAIRN_TRY(cairn_copy(self->stream, &sums, table));
    CAIRN_TRY(launch_with(self, CAIRN_OP_SCATTER, true, &sums, cairn_op_tensor(self->op, LIST)));
    return cairn_copy(self->stream, table, &sums);
}

enum { KEY_OUT, KEY_SO_FAR, KEY_INDEX, KEY_AXIS_SIZE };

static void write_key(cairn_writer *w) {
    w->type = CAIRN_F64;
    cairn_ssa index = get(w, KEY_INDEX);
    cairn_ssa size = get(w, KEY_AXIS_SIZE);
    cairn_ssa key = choose(w, less(w, index, number(w, 0)), plus(w, index, size), index);
    put(w, KEY_OUT, has(w, KEY_SO_FAR) ? times_plus(w, get(w, KEY_SO_FAR), size, key) : key);
}

/* Two picks have the same key if all their indices agree. */
static cairn_status make_keys(summing *self, cairn_tensor *keys) {
    const cairn_op *op = self->op;
    CAIRN_TRY(allocate_like(self, CAIRN_FLOAT64, &self->key_shape, keys));
    for (int i = FIRST; i < op->operand_count; i++) {
        cairn_tensor index = *cairn_op_tensor(op, i);
        for (int axis = 0; axis < index.rank; axis++)
            index.shape[axis] = index.strides[axis] == 0 ? 1 : index.shape[axis];
        cairn_kernel kernel;
        cairn_kernel_begin(&kernel, op->name, write_key, 0, keys, 0);
        cairn_kernel_output(&kernel, keys, CAIRN_PER_POINT);
        cairn_kernel_input(&kernel, i > FIRST ? keys : NULL);
        cairn_kernel_input(&kernel, &index);
        cairn_kernel_integer(&kernel,
                             cairn_op_tensor(op, TABLE)->shape[op->indexed.first_axis + i - FIRST]);
        CAIRN_TRY(cairn_kernel_launch(&kernel, self->stream, NULL));
    }
    return CAIRN_OK;
}

/* A row-major tensor with the picked axes joined into one. */
static cairn_tensor with_picks_joined(const summing *self, cairn_tensor view) {
    view.rank -= self->picked_rank - 1;
    for (int axis = self->first_picked + 1; axis < view.rank; axis++)
        view.shape[axis] = view.shape[axis + self->picked_rank - 1];
    view.shape[self->first_picked] = self->picks;
    cairn_set_dense_strides(&view);
    return view;
}

/* `sums` has the list's shape. Each value is added at the last pick of its element. */
static cairn_status add_at_last_picks(summing *self, const cairn_tensor *sums) {
    cairn_tensor keys;
    cairn_tensor lasts;
    CAIRN_TRY(make_keys(self, &keys));
    CAIRN_TRY(allocate_like(self, CAIRN_INT64, &keys, &lasts));
    const cairn_tensor joined[] = {with_picks_joined(self, lasts), with_picks_joined(self, keys),
                                   with_picks_joined(self, *sums)};
    CAIRN_TRY(cairn_last_occurrences(self->stream, &joined[0], &joined[1], self->first_picked));
    cairn_operand operands[] = {cairn_operand_of(&joined[2], CAIRN_READ_WRITE),
                                self->op->operands[LIST], cairn_operand_of(&lasts, CAIRN_READ)};
    cairn_op op = *self->op;
    op.operands = operands;
    op.operand_count = CAIRN_LENGTH(operands);
    op.indexed.first_axis = self->first_picked;
    for (int axis = 0, next = 0; axis < sums->rank; axis++) {
        if (op.indexed.follows[axis] >= 0)
            op.indexed.follows[axis] = next++;
        else
            next = self->first_picked + 1;
    }
    return cairn_launch(self->stream, &op, NULL);
}

/* The last write to an element wins, and that is the one which holds its sum. */
static cairn_status sum_in_picked_elements(summing *self) {
    const cairn_tensor *table = cairn_op_tensor(self->op, TABLE);
    cairn_tensor picked;
    cairn_tensor sums;
    CAIRN_TRY(allocate_like(self, table->dtype, cairn_op_tensor(self->op, LIST), &picked));
    CAIRN_TRY(allocate_like(self, CAIRN_FLOAT32, &picked, &sums));
    CAIRN_TRY(launch_with(self, CAIRN_OP_GATHER, false, table, &picked));
    CAIRN_TRY(cairn_copy(self->stream, &sums, &picked));
    CAIRN_TRY(add_at_last_picks(self, &sums));
    CAIRN_TRY(cairn_copy(self->stream, &picked, &sums));
    return launch_with(self, CAIRN_OP_SCATTER, false, table, &picked);
}

static bool is_table_large(const summing *self) {
    return cairn_view_count(cairn_op_tensor(self->op, TABLE)) >
           COST_OF_LAUNCHES + COST_OF_VALUE * cairn_view_count(cairn_op_tensor(self->op, LIST)) +
               COST_OF_KEY * cairn_view_count(&self->key_shape);
}

static bool can_sort_picks(const summing *self) {
    return !cairn_pager_has_budget() || self->picks * SORT_BYTES_PER_KEY <=
                                            cairn_pager_capacity() / 2 * (int64_t)CAIRN_HUGE_PAGE;
}

cairn_status cairn_launch_wide_sums(cairn_stream *stream, const cairn_op *op) {
    CAIRN_TRY(cairn_op_validate(op));
    summing self = summing_of(stream, op);
    return cairn_scratch_end(&self.scratch, is_table_large(&self) && can_sort_picks(&self)
                                                ? sum_in_picked_elements(&self)
                                                : sum_in_whole_table(&self));
}
