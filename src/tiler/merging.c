#include "tiler/merging.h"

#include "tiler/staging.h"

static cairn_tensor vector_of(const cairn_op *sort, int operand) {
    const cairn_tensor *view = cairn_op_tensor(sort, operand);
    if (!cairn_op_has(sort, operand))
        return (cairn_tensor){0};
    const int last = view->rank - 1;
    return (cairn_tensor){view->buffer,        view->offset,         view->dtype, 1,
                          {view->shape[last]}, {view->strides[last]}};
}

static cairn_sorted_run outputs_of(const cairn_op *sort) {
    cairn_sorted_run run = {.values = vector_of(sort, CAIRN_LINE_VALUES),
                            .indices = vector_of(sort, CAIRN_LINE_INDICES)};
    run.length = cairn_max(run.values.shape[0], run.indices.shape[0]);
    return run;
}

cairn_status cairn_merge_create(cairn_tile_list *list, const cairn_op *sort, int count,
                                cairn_merge **out) {
    cairn_merge *merge = malloc(sizeof *merge + (size_t)count * sizeof *merge->runs);
    CAIRN_TRY(cairn_list_adopt(&list->blocks, merge));
    merge->count = count;
    merge->descending = sort->line.descending;
    merge->out = outputs_of(sort);
    *out = merge;
    return CAIRN_OK;
}

cairn_status cairn_merge_stage_run(cairn_tile_list *list, const cairn_op *sort, cairn_merge *merge,
                                   int index, cairn_job **out) {
    cairn_tensor input = vector_of(sort, CAIRN_LINE_INPUT);
    const int64_t first = input.shape[0] * index / merge->count;
    input.shape[0] = input.shape[0] * (index + 1) / merge->count - first;
    input.offset += first * input.strides[0];
    const int64_t length = cairn_min(input.shape[0], merge->out.length);
    CAIRN_TRY(cairn_stage_job(list, sort, out));
    cairn_op *op = &(*out)->op;
    op->operands[CAIRN_LINE_INPUT].tensor = input;
    /* Each value is followed by its index, if those are wanted, so that they share their pages. */
    const bool has_indices = cairn_op_has(op, CAIRN_LINE_INDICES);
    const int64_t step =
        has_indices ? 2 * (int64_t)sizeof(int64_t) / cairn_dtype_bytes(input.dtype) : 1;
    cairn_tensor values = cairn_view_dense(input.dtype, 1, (const int64_t[]){length * step});
    CAIRN_TRY(cairn_stage_tensor(list, &values, true, &values));
    values.shape[0] = length;
    values.strides[0] = step;
    op->operands[CAIRN_LINE_VALUES] = cairn_operand_of(&values, CAIRN_WRITE);
    if (has_indices)
        op->operands[CAIRN_LINE_INDICES].tensor =
            (cairn_tensor){values.buffer, 1, CAIRN_INT64, 1, {length}, {2}};
    cairn_cpu_prepare(*out);
    merge->runs[index] = outputs_of(op);
    merge->runs[index].base = first;
    return CAIRN_OK;
}

cairn_status cairn_merge_add_tiles(cairn_tile_list *list, cairn_job *sort, cairn_merge *merge) {
    cairn_tile tile = {.jobs = sort, .job_count = 1, .kind = CAIRN_TILE_MERGE, .merge = merge};
    CAIRN_TRY(cairn_tile_list_add(list, &tile, merge->count + CAIRN_MERGED_PAGES));
    for (int i = 0; i < merge->count; i++)
        CAIRN_TRY(cairn_stage_free(list, &merge->runs[i].values));
    return CAIRN_OK;
}

/* How many elements, from this one on, lie in its page. */
static int64_t rest_of_page(const cairn_tensor *vector, int64_t position) {
    const int64_t page = (int64_t)CAIRN_HUGE_PAGE;
    const int64_t step = vector->strides[0] * cairn_dtype_bytes(vector->dtype);
    const int64_t place =
        (int64_t)((uintptr_t)(cairn_view_data(vector) + position * step) % CAIRN_HUGE_PAGE);
    return 1 + (step > 0 ? page - 1 - place : place) / cairn_max(cairn_abs(step), 1);
}

static void next_window(cairn_sorted_run *run, cairn_access access, cairn_working_set *set) {
    cairn_tensor vectors[] = {run->values, run->indices};
    run->end = run->length;
    for (int i = 0; i < CAIRN_LENGTH(vectors) && run->done < run->length; i++)
        if (vectors[i].buffer)
            run->end = cairn_min(run->end, run->done + rest_of_page(&vectors[i], run->done));
    for (int i = 0; i < CAIRN_LENGTH(vectors); i++) {
        vectors[i].offset += run->done * vectors[i].strides[0];
        vectors[i].shape[0] = run->end - run->done;
        cairn_working_set_add(set, &vectors[i], access);
    }
}

void cairn_merge_next_windows(cairn_merge *merge, cairn_working_set *set) {
    next_window(&merge->out, CAIRN_READ_WRITE, set);
    for (int i = 0; i < merge->count; i++)
        next_window(&merge->runs[i], CAIRN_READ, set);
}
