#include "ops/index_op.h"

#include "cairn/index.h"
#include "ops/checks.h"

cairn_status cairn_index_op_begin(cairn_index_op *self, const char *name, cairn_opcode opcode,
                                  const cairn_tensor *table, const cairn_tensor *list, int axis,
                                  unsigned flags) {
    bool gathers = opcode == CAIRN_OP_GATHER;
    CAIRN_CHECK_TENSORS(name, table, list);
    CAIRN_TRY(cairn_check_axis(name, table, axis));
    CAIRN_REQUIRE(flags <= (CAIRN_INDEX_WRAP | (gathers ? 0U : CAIRN_INDEX_ACCUMULATE)),
                  "%s: does not take the flags %u", name, flags);
    CAIRN_REQUIRE(list->dtype == table->dtype, "%s: the values should be %s, not %s", name,
                  cairn_dtype_name(table->dtype), cairn_dtype_name(list->dtype));
    self->op = (cairn_op){.opcode = opcode,
                          .name = name,
                          .operands = self->operands,
                          .operand_count = CAIRN_INDEXED_FIRST_INDEX,
                          .indexed = {.first_axis = axis,
                                      .wrap = flags & CAIRN_INDEX_WRAP,
                                      .accumulate = flags & CAIRN_INDEX_ACCUMULATE}};
    self->operands[CAIRN_INDEXED_TABLE] =
        cairn_operand_of(table, gathers ? CAIRN_READ : CAIRN_READ_WRITE);
    self->operands[CAIRN_INDEXED_LIST] = cairn_operand_of(list, gathers ? CAIRN_WRITE : CAIRN_READ);
    return CAIRN_OK;
}

/* `walked` has the op's iteration shape. A gather's output must match it; a scatter's values are
 * broadcast to it. */
static cairn_status finish(cairn_index_op *self, const cairn_tensor *walked) {
    cairn_tensor *list = &self->operands[CAIRN_INDEXED_LIST].tensor;
    CAIRN_TRY(cairn_check_shape(self->op.name, walked->rank, walked->shape));
    if (self->op.opcode == CAIRN_OP_GATHER)
        CAIRN_TRY(cairn_check_shaped(self->op.name, list, walked->rank, walked->shape));
    CAIRN_REQUIRE(cairn_view_broadcasts_to(list, walked->rank, walked->shape),
                  "%s: values of shape %s do not broadcast to %s", self->op.name,
                  CAIRN_SHAPE_OF(list), CAIRN_SHAPE_OF(walked));
    cairn_tensor given = *list;
    list->rank = walked->rank;
    for (int axis = 0; axis < walked->rank; axis++) {
        list->shape[axis] = walked->shape[axis];
        list->strides[axis] = cairn_broadcast_stride(&given, walked->rank, axis);
    }
    return CAIRN_OK;
}

cairn_status cairn_index_op_pick_slices(cairn_index_op *self, const cairn_tensor *indices,
                                        int count) {
    const char *name = self->op.name;
    const cairn_tensor *table = &self->operands[CAIRN_INDEXED_TABLE].tensor;
    int before = self->op.indexed.first_axis;
    CAIRN_REQUIRE(indices && count > 0 && count <= table->rank - before,
                  "%s: %d indices from axis %d on do not fit shape %s", name, indices ? count : 0,
                  before, CAIRN_SHAPE_OF(table));
    int after = table->rank - before - count;
    cairn_tensor picks = {.rank = 0};
    for (int i = 0; i < count; i++) {
        CAIRN_TRY(cairn_check_view(name, &indices[i]));
        CAIRN_REQUIRE(cairn_broadcast_with(&picks, &indices[i]),
                      "%s: the indices do not broadcast together", name);
    }
    cairn_tensor walked = {.rank = before + picks.rank + after};
    CAIRN_REQUIRE(walked.rank <= CAIRN_MAX_RANK, "%s: the result would have over %d axes", name,
                  CAIRN_MAX_RANK);
    for (int axis = 0; axis < walked.rank; axis++) {
        int followed = axis < before ? axis : axis - picks.rank + count;
        bool picked = axis >= before && axis < before + picks.rank;
        self->op.indexed.follows[axis] = picked ? -1 : followed;
        walked.shape[axis] = picked ? picks.shape[axis - before] : table->shape[followed];
    }
    for (int i = 0; i < count; i++) {
        cairn_tensor index = indices[i];
        for (int extra = 0; extra < after; extra++)
            index = cairn_view_unsqueezed(&index, index.rank);
        self->operands[self->op.operand_count++] = cairn_operand_of(&index, CAIRN_READ);
    }
    return finish(self, &walked);
}

cairn_status cairn_index_op_pick_elements(cairn_index_op *self, const cairn_tensor *index) {
    CAIRN_TRY(cairn_check_view(self->op.name, index));
    CAIRN_REQUIRE(index->rank == self->operands[CAIRN_INDEXED_TABLE].tensor.rank,
                  "%s: the index should have the indexed tensor's rank", self->op.name);
    for (int axis = 0; axis < index->rank; axis++)
        self->op.indexed.follows[axis] = axis == self->op.indexed.first_axis ? -1 : axis;
    self->operands[self->op.operand_count++] = cairn_operand_of(index, CAIRN_READ);
    return finish(self, index);
}
