#include "ir/validate.h"

#include <inttypes.h>

static cairn_status require_shape(const cairn_op *op, const char *role, int operand, int rank,
                                  const int64_t *shape) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    CAIRN_REQUIRE(cairn_view_has_shape(view, rank, shape), "%s: %s should have shape %s, not %s",
                  op->name, role, cairn_describe_shape(rank, shape).text, CAIRN_SHAPE_OF(view));
    return CAIRN_OK;
}

static cairn_status require_broadcast(const cairn_op *op, int operand, int rank,
                                      const int64_t *shape) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    CAIRN_REQUIRE(cairn_view_broadcasts_to(view, rank, shape),
                  "%s: the shape %s does not broadcast to %s", op->name, CAIRN_SHAPE_OF(view),
                  cairn_describe_shape(rank, shape).text);
    return CAIRN_OK;
}

static cairn_status require_dtype(const cairn_op *op, const char *role, int operand,
                                  cairn_dtype dtype) {
    cairn_dtype actual = cairn_op_tensor(op, operand)->dtype;
    CAIRN_REQUIRE(actual == dtype, "%s: %s should be %s, not %s", op->name, role,
                  cairn_dtype_name(dtype), cairn_dtype_name(actual));
    return CAIRN_OK;
}

cairn_status cairn_require_like(const cairn_op *op, const char *role, int operand,
                                cairn_dtype dtype, int rank, const int64_t *shape) {
    CAIRN_TRY(require_dtype(op, role, operand, dtype));
    return require_shape(op, role, operand, rank, shape);
}

cairn_status cairn_check_factor(const char *name, cairn_dtype dtype) {
    if (cairn_dtype_type(dtype) != CAIRN_F32)
        return CAIRN_FAIL(CAIRN_UNSUPPORTED, "%s: takes float32, bfloat16 or float16, not %s", name,
                          cairn_dtype_name(dtype));
    return CAIRN_OK;
}

static cairn_status validate_transfer(const cairn_op *op, const cairn_instruction *instruction) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    const cairn_tensor *view = cairn_op_tensor(op, instruction->number);
    bool stores = instruction->primitive == CAIRN_P_STORE;
    CAIRN_REQUIRE(op->operands[instruction->number].access & (stores ? CAIRN_WRITE : CAIRN_READ),
                  "%s: a tensor is missing", op->name);
    CAIRN_TRY(require_dtype(op, "a tensor", instruction->number, instruction->detail));
    int64_t shape[CAIRN_MAX_RANK];
    for (int axis = 0; axis < kernel->rank; axis++) {
        bool varies = instruction->level == CAIRN_PER_POINT ||
                      (instruction->level == CAIRN_PER_ROW && !(kernel->reduced >> axis & 1));
        shape[axis] = varies ? kernel->shape[axis] : 1;
    }
    CAIRN_TRY(require_broadcast(op, instruction->number, kernel->rank, shape));
    CAIRN_REQUIRE(!stores || cairn_view_count(view) == cairn_shape_count(kernel->rank, shape),
                  "%s: an output should have shape %s, not %s", op->name,
                  cairn_describe_shape(kernel->rank, shape).text, CAIRN_SHAPE_OF(view));
    return CAIRN_OK;
}

cairn_status cairn_validate_kernel(const cairn_op *op) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    const cairn_program *program = kernel->program;
    CAIRN_REQUIRE(op->operand_count >= program->operand_count &&
                      op->operand_count <= CAIRN_MAX_KERNEL_OPERANDS,
                  "%s: the operands do not fit the program", op->name);
    for (int i = 0; i < program->length; i++) {
        const cairn_instruction *instruction = &program->instructions[i];
        if (instruction->primitive == CAIRN_P_LOAD || instruction->primitive == CAIRN_P_STORE)
            CAIRN_TRY(validate_transfer(op, instruction));
        else if (instruction->primitive == CAIRN_P_INDEX ||
                 instruction->primitive == CAIRN_P_RANDOM)
            CAIRN_TRY(require_broadcast(op, instruction->number, kernel->rank, kernel->shape));
    }
    return CAIRN_OK;
}

static cairn_status validate_product_dtype(const cairn_op *op, cairn_dtype factors) {
    if (factors == CAIRN_INT8)
        return require_dtype(op, "the product of int8 factors", CAIRN_MATMUL_OUT, CAIRN_INT32);
    if (cairn_op_tensor(op, CAIRN_MATMUL_OUT)->dtype != CAIRN_FLOAT32)
        CAIRN_TRY(require_dtype(op, "the output", CAIRN_MATMUL_OUT, factors));
    return cairn_check_factor(op->name, factors);
}

cairn_status cairn_validate_matmul(const cairn_op *op) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    const cairn_tensor *a = cairn_op_tensor(op, CAIRN_MATMUL_A);
    const cairn_tensor *b = cairn_op_tensor(op, CAIRN_MATMUL_B);
    CAIRN_REQUIRE(out->rank >= 2 && a->rank >= 2 && b->rank >= 2,
                  "%s: the factors and the output need two axes or more", op->name);
    CAIRN_TRY(require_dtype(op, "the second factor", CAIRN_MATMUL_B, a->dtype));
    CAIRN_TRY(validate_product_dtype(op, a->dtype));
    CAIRN_REQUIRE(a->shape[a->rank - 1] == b->shape[b->rank - 2],
                  "%s: shapes %s and %s cannot be multiplied", op->name, CAIRN_SHAPE_OF(a),
                  CAIRN_SHAPE_OF(b));
    cairn_tensor rows = *a;
    cairn_tensor columns = *b;
    rows.shape[a->rank - 1] = columns.shape[b->rank - 2] = 1;
    CAIRN_REQUIRE(a->shape[a->rank - 2] == out->shape[out->rank - 2] &&
                      b->shape[b->rank - 1] == out->shape[out->rank - 1] &&
                      cairn_view_broadcasts_to(&rows, out->rank, out->shape) &&
                      cairn_view_broadcasts_to(&columns, out->rank, out->shape),
                  "%s: the product of %s and %s does not have shape %s", op->name,
                  CAIRN_SHAPE_OF(a), CAIRN_SHAPE_OF(b), CAIRN_SHAPE_OF(out));
    if (!cairn_op_has(op, CAIRN_MATMUL_BIAS))
        return CAIRN_OK;
    CAIRN_TRY(require_dtype(op, "the bias", CAIRN_MATMUL_BIAS, out->dtype));
    return require_broadcast(op, CAIRN_MATMUL_BIAS, out->rank, out->shape);
}

cairn_status cairn_validate_attention(const cairn_op *op) {
    const cairn_tensor *query = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY);
    const cairn_tensor *key = cairn_op_tensor(op, CAIRN_ATTENTION_KEY);
    const cairn_tensor *value = cairn_op_tensor(op, CAIRN_ATTENTION_VALUE);
    CAIRN_REQUIRE(query->rank == 4 && key->rank == 4 && value->rank == 4,
                  "%s: the query, key and value need four axes", op->name);
    CAIRN_REQUIRE(op->attention.dropout >= 0 && op->attention.dropout <= 1,
                  "%s: dropout should be from 0 to 1, not %g", op->name, op->attention.dropout);
    cairn_dtype dtype = query->dtype;
    CAIRN_TRY(cairn_check_factor(op->name, dtype));
    int64_t batch = query->shape[0];
    int64_t heads = query->shape[1];
    int64_t groups = key->shape[1];
    CAIRN_REQUIRE(groups > 0 ? heads >= groups && heads % groups == 0 : heads == 0,
                  "%s: %" PRId64 " query heads cannot share %" PRId64 " key heads", op->name, heads,
                  groups);
    const int64_t key_shape[] = {batch, groups, key->shape[2], query->shape[3]};
    const int64_t value_shape[] = {batch, groups, key->shape[2], value->shape[3]};
    const int64_t out_shape[] = {batch, heads, query->shape[2], value->shape[3]};
    const int64_t score_shape[] = {batch, heads, query->shape[2], key->shape[2]};
    CAIRN_TRY(cairn_check_shape(op->name, 4, score_shape));
    CAIRN_TRY(cairn_require_like(op, "the key", CAIRN_ATTENTION_KEY, dtype, 4, key_shape));
    CAIRN_TRY(cairn_require_like(op, "the value", CAIRN_ATTENTION_VALUE, dtype, 4, value_shape));
    CAIRN_TRY(cairn_require_like(op, "the output", CAIRN_ATTENTION_OUT, dtype, 4, out_shape));
    if (cairn_op_has(op, CAIRN_ATTENTION_MASK)) {
        cairn_dtype mask_dtype = cairn_op_tensor(op, CAIRN_ATTENTION_MASK)->dtype;
        if (mask_dtype != CAIRN_BOOL)
            CAIRN_TRY(cairn_check_factor(op->name, mask_dtype));
        CAIRN_TRY(require_broadcast(op, CAIRN_ATTENTION_MASK, 4, score_shape));
    }
    bool backward = op->operand_count > CAIRN_ATTENTION_GRAD_OUT;
    if (backward || cairn_op_has(op, CAIRN_ATTENTION_LOGSUMEXP))
        CAIRN_TRY(cairn_require_like(op, "logsumexp", CAIRN_ATTENTION_LOGSUMEXP, CAIRN_FLOAT32, 3,
                                     out_shape));
    if ((backward && op->attention.dropout > 0) || cairn_op_has(op, CAIRN_ATTENTION_RANDOM_KEY))
        CAIRN_TRY(cairn_require_like(op, "the random key", CAIRN_ATTENTION_RANDOM_KEY, CAIRN_INT64,
                                     1, (const int64_t[]){2}));
    if (cairn_op_has(op, CAIRN_ATTENTION_STATISTICS))
        CAIRN_TRY(cairn_require_like(op, "the statistics", CAIRN_ATTENTION_STATISTICS,
                                     CAIRN_FLOAT32, 4,
                                     (const int64_t[]){batch, heads, query->shape[2], 2}));
    return CAIRN_OK;
}

static cairn_status require_gradient(const cairn_op *op, const char *role, int gradient, int of) {
    const cairn_tensor *view = cairn_op_tensor(op, of);
    return cairn_require_like(op, role, gradient, view->dtype, view->rank, view->shape);
}

cairn_status cairn_validate_attention_backward(const cairn_op *op) {
    CAIRN_TRY(cairn_validate_attention(op));
    CAIRN_TRY(require_gradient(op, "grad_out", CAIRN_ATTENTION_GRAD_OUT, CAIRN_ATTENTION_OUT));
    CAIRN_TRY(
        require_gradient(op, "grad_query", CAIRN_ATTENTION_GRAD_QUERY, CAIRN_ATTENTION_QUERY));
    CAIRN_TRY(require_gradient(op, "grad_key", CAIRN_ATTENTION_GRAD_KEY, CAIRN_ATTENTION_KEY));
    return require_gradient(op, "grad_value", CAIRN_ATTENTION_GRAD_VALUE, CAIRN_ATTENTION_VALUE);
}

cairn_status cairn_validate_indexed(const cairn_op *op) {
    const cairn_tensor *table = cairn_op_tensor(op, CAIRN_INDEXED_TABLE);
    const cairn_tensor *list = cairn_op_tensor(op, CAIRN_INDEXED_LIST);
    if (!op->indexed.accumulate || table->dtype != CAIRN_FLOAT32 ||
        !cairn_dtype_is_16_bit_float(list->dtype))
        CAIRN_TRY(require_dtype(op, "the values", CAIRN_INDEXED_LIST, table->dtype));
    for (int i = CAIRN_INDEXED_FIRST_INDEX; i < op->operand_count; i++) {
        if (cairn_op_tensor(op, i)->dtype != CAIRN_INT32)
            CAIRN_TRY(require_dtype(op, "an index", i, CAIRN_INT64));
        CAIRN_TRY(require_broadcast(op, i, list->rank, list->shape));
    }
    for (int axis = 0; axis < list->rank; axis++) {
        int followed = op->indexed.follows[axis];
        CAIRN_REQUIRE(followed < 0 || list->shape[axis] <= table->shape[followed],
                      "%s: the shape %s reaches outside the indexed tensor's, %s", op->name,
                      CAIRN_SHAPE_OF(list), CAIRN_SHAPE_OF(table));
    }
    return CAIRN_OK;
}

/* The outputs are shaped like the input, but their lines may have other lengths. */
static cairn_status validate_lines(const cairn_op *op, bool may_be_shorter, bool may_be_longer) {
    const cairn_tensor *input = cairn_op_tensor(op, CAIRN_LINE_INPUT);
    bool has_values = cairn_op_has(op, CAIRN_LINE_VALUES);
    const cairn_tensor *out =
        cairn_op_tensor(op, has_values ? CAIRN_LINE_VALUES : CAIRN_LINE_INDICES);
    CAIRN_REQUIRE(input->rank >= 1 && out->rank == input->rank,
                  "%s: the input and output need the same rank, of 1 or more", op->name);
    int last = input->rank - 1;
    cairn_tensor expected = *input;
    if (out->shape[last] < input->shape[last] ? may_be_shorter : may_be_longer)
        expected.shape[last] = out->shape[last];
    if (has_values)
        CAIRN_TRY(cairn_require_like(op, "the output", CAIRN_LINE_VALUES, input->dtype,
                                     expected.rank, expected.shape));
    if (cairn_op_has(op, CAIRN_LINE_INDICES))
        CAIRN_TRY(cairn_require_like(op, "the indices", CAIRN_LINE_INDICES, CAIRN_INT64,
                                     expected.rank, expected.shape));
    return CAIRN_OK;
}

cairn_status cairn_validate_scan(const cairn_op *op) {
    return validate_lines(op, false, false);
}

cairn_status cairn_validate_sort(const cairn_op *op) {
    return validate_lines(op, true, false);
}

cairn_status cairn_validate_search(const cairn_op *op) {
    CAIRN_TRY(validate_lines(op, true, true));
    return require_dtype(op, "the input", CAIRN_LINE_INPUT, CAIRN_FLOAT64);
}

cairn_status cairn_validate_host_call(const cairn_op *op) {
    CAIRN_REQUIRE(op->host.function, "%s: the function is NULL", op->name);
    return CAIRN_OK;
}

cairn_status cairn_validate_dispatch(const cairn_op *op) {
    const cairn_dispatch_routine *routine = &op->dispatch.routine;
    const int32_t *grid = op->dispatch.grid;
    CAIRN_REQUIRE(routine->function, "%s: the function is NULL", op->name);
    CAIRN_REQUIRE(routine->scratch_size <= CAIRN_MAX_SCRATCH,
                  "%s: an instance may have at most 1 GiB of scratch memory, not %zu bytes",
                  op->name, routine->scratch_size);
    CAIRN_REQUIRE(routine->nanoseconds >= 0, "%s: an instance cannot take %g nanoseconds", op->name,
                  routine->nanoseconds);
    bool is_negative = grid[0] < 0 || grid[1] < 0 || grid[2] < 0;
    CAIRN_REQUIRE(!is_negative && (double)grid[0] * grid[1] * grid[2] <= CAIRN_MAX_INSTANCES,
                  "%s: the grid (%" PRId32 ", %" PRId32 ", %" PRId32 ") has %s", op->name, grid[0],
                  grid[1], grid[2], is_negative ? "a negative size" : "more than 2^40 points");
    return CAIRN_OK;
}
