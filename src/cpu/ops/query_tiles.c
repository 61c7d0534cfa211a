#include "cpu/ops/query_tiles.h"

/* Moves to the next sequence or gap that has queries. It has none if they are all taken. */
static cairn_status next_sequence(const cairn_op *op, cairn_tile_cursor *self) {
    const int64_t *shape = cairn_op_tensor(op, CAIRN_PAGED_QUERY)->shape;
    while (!self->has_ahead && self->read < cairn_sequence_count(op)) {
        CAIRN_TRY(cairn_read_sequence(op, self->read++, &self->ahead));
        self->has_ahead = self->ahead.queries > 0;
    }
    if (self->query == shape[2]) {
        self->item++;
        self->query = 0;
    }
    const bool is_in_item = self->has_ahead && self->ahead.item == self->item;
    const int64_t gap = (is_in_item ? self->ahead.first_query : shape[2]) - self->query;
    if (self->item >= shape[0]) {
        self->tile.sequence = (cairn_sequence){0};
    } else if (gap > 0) {
        self->tile.sequence =
            (cairn_sequence){.item = self->item, .first_query = self->query, .queries = gap};
    } else {
        self->tile.sequence = self->ahead;
        self->has_ahead = false;
    }
    self->query += self->tile.sequence.queries;
    return CAIRN_OK;
}

static cairn_key_range keys_seen_by(const cairn_op *op, const cairn_query_tile *tile) {
    const cairn_sequence *sequence = &tile->sequence;
    const int64_t sharing = cairn_heads_per_group(op);
    const int64_t first = cairn_level_key(op, sequence, tile->top / sharing);
    const int64_t last = cairn_level_key(op, sequence, (tile->top + tile->rows - 1) / sharing);
    const int64_t begin = cairn_clamp(first - op->paged_attention.before, 0, sequence->keys);
    return (cairn_key_range){
        begin, cairn_clamp(last + op->paged_attention.after + 1, begin, sequence->keys)};
}

/* A sequence with few rows has several groups in a tile, since their keys are likely neighbours. */
cairn_status cairn_next_tile(const cairn_op *op, cairn_tile_cursor *cursor) {
    cairn_query_tile *tile = &cursor->tile;
    const int64_t groups = cairn_op_tensor(op, CAIRN_PAGED_KEY)->shape[1];
    tile->top += tile->rows;
    if (tile->top == tile->sequence.queries * cairn_heads_per_group(op)) {
        tile->top = 0;
        tile->first_group += tile->groups;
        if (tile->first_group == groups || tile->groups == 0) {
            tile->first_group = 0;
            CAIRN_TRY(next_sequence(op, cursor));
        }
    }
    const int64_t rows = tile->sequence.queries * cairn_heads_per_group(op);
    if (rows == 0) {
        tile->rows = tile->groups = 0;
        return CAIRN_OK;
    }
    tile->rows = cairn_min(rows - tile->top, CAIRN_MOST_TILE_ROWS);
    tile->groups = cairn_clamp(CAIRN_MOST_TILE_ROWS / rows, 1, groups - tile->first_group);
    tile->keys = keys_seen_by(op, tile);
    return CAIRN_OK;
}

/* `ranges` has a first index and a count for each of the operand's first `axes` axes. */
static void touch_slice(const cairn_op *op, int operand, int axes, const int64_t ranges[][2],
                        cairn_steps *steps) {
    if (!cairn_op_has(op, operand))
        return;
    cairn_operand slice = op->operands[operand];
    for (int axis = 0; axis < axes; axis++) {
        if (slice.tensor.shape[axis] == 1)
            continue;
        slice.tensor.offset += ranges[axis][0] * slice.tensor.strides[axis];
        slice.tensor.shape[axis] = ranges[axis][1];
    }
    steps->touch(steps, &slice);
}

static void touch_keys(const cairn_op *op, const cairn_query_tile *tile, cairn_key_range keys,
                       cairn_steps *steps) {
    while (keys.begin < keys.end) {
        const cairn_key_run run = cairn_key_run_at(op, &tile->sequence, keys.begin, keys.end);
        for (int i = CAIRN_PAGED_KEY_ROPE; i <= CAIRN_PAGED_VALUE_OFFSETS; i++) {
            const bool is_cache = i <= CAIRN_PAGED_KEY || i == CAIRN_PAGED_VALUE;
            const cairn_key_run own =
                is_cache ? run : cairn_scales_run(op, &tile->sequence, keys.begin, run);
            const int64_t ranges[][2] = {
                {own.block, 1}, {tile->first_group, tile->groups}, {own.slot, own.count}};
            touch_slice(op, i, CAIRN_LENGTH(ranges), ranges, steps);
        }
        keys.begin += run.count;
    }
}

void cairn_touch_span(const cairn_op *op, const cairn_query_tile *tile, int64_t span,
                      cairn_steps *steps) {
    const cairn_sequence *sequence = &tile->sequence;
    const cairn_key_range keys = cairn_keys_of_span(tile, span);
    const int64_t sharing = cairn_heads_per_group(op);
    const int64_t head = tile->first_group * sharing;
    const int64_t query = tile->top / sharing;
    const int64_t queries = cairn_ceil_div(tile->top + tile->rows, sharing) - query;
    const int64_t rows[][2] = {{sequence->item, 1},
                               {head, tile->groups * sharing},
                               {sequence->first_query + query, queries}};
    const int64_t scores[][2] = {
        {sequence->index, 1},
        {head, tile->groups * sharing},
        {cairn_first_mask_row(op, sequence) + query, queries},
        {cairn_first_mask_column(op, sequence) + keys.begin, keys.end - keys.begin}};
    for (int i = CAIRN_PAGED_QUERY; i <= CAIRN_PAGED_LOGSUMEXP; i++)
        touch_slice(op, i, CAIRN_LENGTH(rows), rows, steps);
    touch_slice(op, CAIRN_PAGED_SINKS, 1, &rows[1], steps);
    if (keys.begin < keys.end)
        touch_slice(op, CAIRN_PAGED_MASK, CAIRN_LENGTH(scores), scores, steps);
    touch_keys(op, tile, keys, steps);
}
