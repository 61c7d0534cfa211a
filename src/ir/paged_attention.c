#include "ir/paged_attention.h"

#include <inttypes.h>

#include "ir/validate.h"

/* Far beyond any head, and it keeps the scratch for a span of keys within reason. */
enum { MOST_WIDTH = 1 << 16 };

static const int64_t *shape_of(const cairn_op *op, int operand) {
    return cairn_op_tensor(op, operand)->shape;
}

int64_t cairn_sequence_count(const cairn_op *op) {
    for (int operand = CAIRN_PAGED_QUERY_ENDS; operand <= CAIRN_PAGED_KEY_ENDS; operand++)
        if (cairn_op_has(op, operand))
            return shape_of(op, operand)[0];
    return shape_of(op, CAIRN_PAGED_QUERY)[0];
}

static cairn_status require_floats(const cairn_op *op, const char *role, int operand) {
    const cairn_dtype dtype = cairn_op_tensor(op, operand)->dtype;
    CAIRN_REQUIRE(cairn_dtype_type(dtype) == CAIRN_F32,
                  "%s: %s should be float32, bfloat16 or float16, not %s", op->name, role,
                  cairn_dtype_name(dtype));
    return CAIRN_OK;
}

static cairn_status require_integers(const cairn_op *op, const char *role, int operand) {
    const cairn_dtype dtype = cairn_op_tensor(op, operand)->dtype;
    CAIRN_REQUIRE(dtype == CAIRN_INT32 || dtype == CAIRN_INT64,
                  "%s: %s should be int32 or int64, not %s", op->name, role,
                  cairn_dtype_name(dtype));
    return CAIRN_OK;
}

static cairn_status validate_ends(const cairn_op *op, const char *role, int operand,
                                  bool is_packed) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    if (!cairn_op_has(op, operand)) {
        CAIRN_REQUIRE(!is_packed, "%s: packed sequences need %s", op->name, role);
        return CAIRN_OK;
    }
    CAIRN_TRY(require_integers(op, role, operand));
    CAIRN_REQUIRE(view->rank == 1 || (view->rank == 2 && view->shape[1] == 2 && !is_packed),
                  "%s: %s cannot have shape %s", op->name, role, CAIRN_SHAPE_OF(view));
    CAIRN_REQUIRE(view->shape[0] == cairn_sequence_count(op),
                  "%s: %s are for %" PRId64 " sequences, but there are %" PRId64, op->name, role,
                  view->shape[0], cairn_sequence_count(op));
    return CAIRN_OK;
}

static cairn_status validate_sequences(const cairn_op *op) {
    const cairn_paged_attention_attributes *own = &op->paged_attention;
    CAIRN_TRY(
        validate_ends(op, "the queries' lengths", CAIRN_PAGED_QUERY_ENDS, own->packs_queries));
    CAIRN_TRY(validate_ends(op, "the keys' lengths", CAIRN_PAGED_KEY_ENDS, own->packs_keys));
    const int64_t count = cairn_sequence_count(op);
    const int64_t batch = shape_of(op, CAIRN_PAGED_QUERY)[0];
    const int64_t blocks = shape_of(op, CAIRN_PAGED_KEY)[0];
    CAIRN_REQUIRE(cairn_max(count, batch) <= CAIRN_MAX_SEQUENCES,
                  "%s: there may be %d sequences at most", op->name, CAIRN_MAX_SEQUENCES);
    CAIRN_REQUIRE(own->packs_queries ? batch == 1 : count <= batch,
                  "%s: a batch of %" PRId64 " does not hold the queries of %" PRId64 " sequences",
                  op->name, batch, count);
    if (!cairn_op_has(op, CAIRN_PAGED_TABLE)) {
        CAIRN_REQUIRE(own->packs_keys ? blocks == 1 : count <= blocks,
                      "%s: a batch of %" PRId64 " does not hold the keys of %" PRId64 " sequences",
                      op->name, blocks, count);
        return CAIRN_OK;
    }
    const cairn_tensor *table = cairn_op_tensor(op, CAIRN_PAGED_TABLE);
    CAIRN_REQUIRE(table->rank == 2, "%s: the block table needs two axes, not shape %s", op->name,
                  CAIRN_SHAPE_OF(table));
    CAIRN_REQUIRE(cairn_op_has(op, CAIRN_PAGED_KEY_ENDS) && !own->packs_keys,
                  "%s: a block table needs each sequence's count of keys", op->name);
    CAIRN_TRY(cairn_check_shape(
        op->name, 2, (const int64_t[]){table->shape[1], shape_of(op, CAIRN_PAGED_KEY)[2]}));
    return require_integers(op, "the block table", CAIRN_PAGED_TABLE);
}

/* Where they follow sequences, cairn_read_sequence checks the first and third axes. */
static cairn_status validate_scales(const cairn_op *op, const char *role, int operand, int cache) {
    if (!cairn_op_has(op, operand))
        return CAIRN_OK;
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    const int64_t *keys = shape_of(op, cache);
    const bool is_open = op->paged_attention.scales_follow_sequences && view->rank == 4;
    const int64_t shape[] = {is_open ? view->shape[0] : keys[0], keys[1],
                             is_open ? view->shape[2] : keys[2], cairn_cache_width(op, cache)};
    CAIRN_REQUIRE(view->rank == 4 && cairn_view_broadcasts_to(view, 4, shape),
                  "%s: scales or offsets of shape %s do not fit %s, %s", op->name,
                  CAIRN_SHAPE_OF(view), role, cairn_describe_shape(4, shape).text);
    return require_floats(op, "scales and offsets", operand);
}

/* `queries` is the operand that has the same width. */
static cairn_status validate_cache(const cairn_op *op, const char *role, int cache, int queries) {
    const cairn_tensor *view = cairn_op_tensor(op, cache);
    const int64_t *keys = shape_of(op, CAIRN_PAGED_KEY);
    const int64_t shape[] = {keys[0], keys[1], keys[2], shape_of(op, queries)[3]};
    CAIRN_REQUIRE((view->rank == 4 || view->rank == 5) && view->shape[0] == shape[0] &&
                      view->shape[1] == shape[1] && view->shape[2] == shape[2] &&
                      cairn_cache_width(op, cache) == shape[3],
                  "%s: %s should have shape %s, not %s", op->name, role,
                  cairn_describe_shape(4, shape).text, CAIRN_SHAPE_OF(view));
    CAIRN_REQUIRE(shape[3] > 0 && shape[3] <= MOST_WIDTH, "%s: %s cannot have a width of %" PRId64,
                  op->name, role, shape[3]);
    const bool may_be_scaled = cache != CAIRN_PAGED_KEY_ROPE;
    const bool is_scaled = may_be_scaled && cairn_op_has(op, cache + CAIRN_TO_SCALES);
    const cairn_dtype dtype =
        is_scaled ? CAIRN_INT8 : cairn_op_tensor(op, CAIRN_PAGED_QUERY)->dtype;
    CAIRN_REQUIRE(view->dtype == dtype, "%s: %s scales, %s should be %s, not %s", op->name,
                  is_scaled ? "with" : "without", role, cairn_dtype_name(dtype),
                  cairn_dtype_name(view->dtype));
    if (!may_be_scaled)
        return CAIRN_OK;
    CAIRN_REQUIRE(is_scaled || !cairn_op_has(op, cache + CAIRN_TO_OFFSETS),
                  "%s: %s have offsets but no scales", op->name, role);
    CAIRN_TRY(validate_scales(op, role, cache + CAIRN_TO_SCALES, cache));
    return validate_scales(op, role, cache + CAIRN_TO_OFFSETS, cache);
}

/* It has the query's shape, but for its width. */
static cairn_status require_rows(const cairn_op *op, const char *role, int operand,
                                 cairn_dtype dtype) {
    const int64_t *query = shape_of(op, CAIRN_PAGED_QUERY);
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    const int64_t shape[] = {query[0], query[1], query[2], view->rank == 4 ? view->shape[3] : 0};
    return cairn_require_like(op, role, operand, dtype, 4, shape);
}

static cairn_status validate_extras(const cairn_op *op) {
    const cairn_tensor *query = cairn_op_tensor(op, CAIRN_PAGED_QUERY);
    CAIRN_REQUIRE(cairn_op_has(op, CAIRN_PAGED_QUERY_ROPE) ==
                      cairn_op_has(op, CAIRN_PAGED_KEY_ROPE),
                  "%s: query_rope and key_rope go together", op->name);
    if (cairn_op_has(op, CAIRN_PAGED_QUERY_ROPE)) {
        CAIRN_TRY(require_rows(op, "query_rope", CAIRN_PAGED_QUERY_ROPE, query->dtype));
        CAIRN_TRY(validate_cache(op, "key_rope", CAIRN_PAGED_KEY_ROPE, CAIRN_PAGED_QUERY_ROPE));
    }
    if (cairn_op_has(op, CAIRN_PAGED_LOGSUMEXP))
        CAIRN_TRY(cairn_require_like(op, "logsumexp", CAIRN_PAGED_LOGSUMEXP, CAIRN_FLOAT32, 3,
                                     query->shape));
    if (cairn_op_has(op, CAIRN_PAGED_SINKS)) {
        CAIRN_TRY(require_floats(op, "the sinks", CAIRN_PAGED_SINKS));
        CAIRN_TRY(cairn_require_like(op, "the sinks", CAIRN_PAGED_SINKS,
                                     cairn_op_tensor(op, CAIRN_PAGED_SINKS)->dtype, 1,
                                     &query->shape[1]));
    }
    if (!cairn_op_has(op, CAIRN_PAGED_MASK))
        return CAIRN_OK;
    const cairn_tensor *mask = cairn_op_tensor(op, CAIRN_PAGED_MASK);
    CAIRN_REQUIRE(mask->rank == 4 && (mask->shape[1] == 1 || mask->shape[1] == query->shape[1]),
                  "%s: a mask of shape %s does not fit %" PRId64 " heads", op->name,
                  CAIRN_SHAPE_OF(mask), query->shape[1]);
    return cairn_dtype_bytes(mask->dtype) == 1 ? CAIRN_OK
                                               : require_floats(op, "the mask", CAIRN_PAGED_MASK);
}

cairn_status cairn_validate_paged_attention(const cairn_op *op) {
    const cairn_tensor *query = cairn_op_tensor(op, CAIRN_PAGED_QUERY);
    const cairn_tensor *key = cairn_op_tensor(op, CAIRN_PAGED_KEY);
    CAIRN_REQUIRE(query->rank == 4 && key->rank >= 4, "%s: the query and the keys need four axes",
                  op->name);
    CAIRN_TRY(cairn_check_factor(op->name, query->dtype));
    const int64_t heads = query->shape[1];
    const int64_t groups = key->shape[1];
    CAIRN_REQUIRE(groups > 0 && heads >= groups && heads % groups == 0,
                  "%s: %" PRId64 " query heads cannot share %" PRId64 " key heads", op->name, heads,
                  groups);
    CAIRN_TRY(require_floats(op, "the output", CAIRN_PAGED_OUT));
    CAIRN_TRY(require_rows(op, "the output", CAIRN_PAGED_OUT,
                           cairn_op_tensor(op, CAIRN_PAGED_OUT)->dtype));
    CAIRN_TRY(validate_cache(op, "the keys", CAIRN_PAGED_KEY, CAIRN_PAGED_QUERY));
    CAIRN_TRY(validate_cache(op, "the values", CAIRN_PAGED_VALUE, CAIRN_PAGED_OUT));
    CAIRN_TRY(validate_extras(op));
    return validate_sequences(op);
}

static int64_t integer_at(const cairn_tensor *view, int64_t row, int64_t column) {
    const int64_t at = row * view->strides[0] + (view->rank > 1 ? column * view->strides[1] : 0);
    const void *data = cairn_view_data(view);
    return view->dtype == CAIRN_INT32 ? ((const int32_t *)data)[at] : ((const int64_t *)data)[at];
}

/* An axis of `size` positions. `first` and `count` come in as the previous sequence's. */
static cairn_status read_range(const cairn_op *op, int operand, int64_t index, int64_t size,
                               int64_t *first, int64_t *count) {
    const bool of_keys = operand == CAIRN_PAGED_KEY_ENDS;
    const bool is_packed =
        of_keys ? op->paged_attention.packs_keys : op->paged_attention.packs_queries;
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    int64_t start = is_packed && index > 0 ? *first + *count : 0;
    int64_t end = cairn_op_has(op, operand) ? integer_at(view, index, 1) : size;
    if (view->rank == 2)
        start = integer_at(view, index, 0);
    if (is_packed && end == 0)
        end = start;
    if (start < 0 || start > end || end > size)
        return CAIRN_FAIL(CAIRN_INVALID_ARGUMENT,
                          "%s: sequence %" PRId64 " has its %s from %" PRId64 " to %" PRId64
                          ", but there is room for %" PRId64,
                          op->name, index, of_keys ? "keys" : "queries", start, end, size);
    *first = start;
    *count = end - start;
    return CAIRN_OK;
}

static int64_t room_for_keys(const cairn_op *op, int64_t index) {
    const int64_t *table = shape_of(op, CAIRN_PAGED_TABLE);
    const int64_t blocks = !cairn_op_has(op, CAIRN_PAGED_TABLE) ? 1
                           : index < table[0]                   ? table[1]
                                                                : 0;
    return blocks * shape_of(op, CAIRN_PAGED_KEY)[2];
}

static bool reaches(const cairn_op *op, int operand, int axis, int64_t end) {
    return shape_of(op, operand)[axis] == 1 || shape_of(op, operand)[axis] >= end;
}

static bool covers(const cairn_op *op, int operand, const cairn_sequence *own) {
    if (!cairn_op_has(op, operand) || own->queries == 0 || own->keys == 0)
        return true;
    if (operand != CAIRN_PAGED_MASK)
        return !op->paged_attention.scales_follow_sequences ||
               (reaches(op, operand, 0, own->index + 1) &&
                reaches(op, operand, 2, own->first_key + own->keys));
    return reaches(op, operand, 0, own->index + 1) &&
           reaches(op, operand, 2, cairn_first_mask_row(op, own) + own->queries) &&
           shape_of(op, operand)[3] >= cairn_first_mask_column(op, own) + own->keys;
}

cairn_status cairn_read_sequence(const cairn_op *op, int64_t index, cairn_sequence *sequence) {
    static const int covering[] = {CAIRN_PAGED_MASK, CAIRN_PAGED_KEY_SCALES,
                                   CAIRN_PAGED_KEY_OFFSETS, CAIRN_PAGED_VALUE_SCALES,
                                   CAIRN_PAGED_VALUE_OFFSETS};
    sequence->index = index;
    sequence->item = op->paged_attention.packs_queries ? 0 : index;
    CAIRN_TRY(read_range(op, CAIRN_PAGED_QUERY_ENDS, index, shape_of(op, CAIRN_PAGED_QUERY)[2],
                         &sequence->first_query, &sequence->queries));
    CAIRN_TRY(read_range(op, CAIRN_PAGED_KEY_ENDS, index, room_for_keys(op, index),
                         &sequence->first_key, &sequence->keys));
    for (int i = 0; i < CAIRN_LENGTH(covering); i++)
        if (!covers(op, covering[i], sequence))
            return CAIRN_FAIL(CAIRN_INVALID_ARGUMENT,
                              "%s: sequence %" PRId64 " has %" PRId64 " queries and %" PRId64
                              " keys, which %s of shape %s cannot cover",
                              op->name, index, sequence->queries, sequence->keys,
                              covering[i] == CAIRN_PAGED_MASK ? "a mask" : "scales",
                              CAIRN_SHAPE_OF(cairn_op_tensor(op, covering[i])));
    return CAIRN_OK;
}

cairn_status cairn_check_blocks(const cairn_op *op, const cairn_sequence *sequence, int64_t begin,
                                int64_t end) {
    if (!cairn_op_has(op, CAIRN_PAGED_TABLE) || begin >= end)
        return CAIRN_OK;
    const int64_t *cache = shape_of(op, CAIRN_PAGED_KEY);
    const int64_t last = (sequence->first_key + end - 1) / cache[2];
    for (int64_t column = (sequence->first_key + begin) / cache[2]; column <= last; column++) {
        const int64_t block =
            integer_at(cairn_op_tensor(op, CAIRN_PAGED_TABLE), sequence->index, column);
        if (block < 0 || block >= cache[0])
            return CAIRN_FAIL(CAIRN_OUT_OF_RANGE,
                              "%s: the block table has %" PRId64 " at [%" PRId64 ", %" PRId64
                              "], which is out of bounds for a cache of %" PRId64 " blocks",
                              op->name, block, sequence->index, column, cache[0]);
    }
    return CAIRN_OK;
}

/* The clamp keeps even a table that another stream is writing from leading outside the cache. */
cairn_key_run cairn_key_run_at(const cairn_op *op, const cairn_sequence *sequence, int64_t begin,
                               int64_t end) {
    const int64_t position = sequence->first_key + begin;
    if (!cairn_op_has(op, CAIRN_PAGED_TABLE))
        return (cairn_key_run){op->paged_attention.packs_keys ? 0 : sequence->index, position,
                               end - begin};
    const int64_t *cache = shape_of(op, CAIRN_PAGED_KEY);
    const int64_t slot = position % cache[2];
    const int64_t block =
        integer_at(cairn_op_tensor(op, CAIRN_PAGED_TABLE), sequence->index, position / cache[2]);
    return (cairn_key_run){cairn_clamp(block, 0, cache[0] - 1), slot,
                           cairn_min(cache[2] - slot, end - begin)};
}
