#include "tiler/staging.h"

#include <string.h>

#include "ir/builder.h"
#include "ir/footprint.h"
#include "memory/pager/holds.h"

enum { TO, FROM };

cairn_status cairn_stage_job(cairn_tile_list *list, const cairn_op *op, cairn_job **out) {
    const size_t operand_bytes = (size_t)op->operand_count * sizeof(cairn_operand);
    cairn_job *job = malloc(sizeof *job + operand_bytes + cairn_cpu_launch_size(op));
    CAIRN_TRY(cairn_list_adopt(&list->blocks, job));
    *job = (cairn_job){.op = *op, .launch = (char *)(job + 1) + operand_bytes};
    job->op.operands = memcpy(job + 1, op->operands, operand_bytes);
    *out = job;
    return CAIRN_OK;
}

static bool moves_along(const cairn_tensor *view, int axis) {
    return view->shape[axis] > 1 && view->strides[axis] != 0;
}

static cairn_tensor without_repeats(cairn_tensor view) {
    for (int axis = 0; axis < view.rank; axis++)
        view.shape[axis] =
            view.strides[axis] == 0 ? cairn_min(view.shape[axis], 1) : view.shape[axis];
    return view;
}

int64_t cairn_distinct_bytes(const cairn_tensor *view) {
    const cairn_tensor distinct = without_repeats(*view);
    return cairn_view_count(&distinct) * cairn_dtype_bytes(view->dtype);
}

/* Whether axis `a` lies inside axis `b` in memory. */
static bool lies_inside(const cairn_tensor *view, int a, int b) {
    const int64_t own = cairn_abs(view->strides[a]);
    const int64_t other = cairn_abs(view->strides[b]);
    return own != other ? own < other : a > b;
}

bool cairn_is_row_major(const cairn_tensor *view) {
    for (int a = 0; a < view->rank; a++)
        for (int b = a + 1; b < view->rank; b++)
            if (moves_along(view, a) && moves_along(view, b) && lies_inside(view, a, b))
                return false;
    return true;
}

/* The other axes keep their strides, so that an executor sees in them what it saw before. */
cairn_status cairn_stage_tensor(cairn_tile_list *list, const cairn_tensor *like, bool is_row_major,
                                cairn_tensor *out) {
    cairn_tensor made = *like;
    made.offset = 0;
    for (int axis = 0; axis < like->rank; axis++) {
        if (!moves_along(like, axis))
            continue;
        made.strides[axis] = 1;
        for (int other = 0; other < like->rank; other++)
            if (moves_along(like, other) &&
                (is_row_major ? other > axis : lies_inside(like, other, axis)))
                made.strides[axis] *= like->shape[other];
    }
    cairn_list *all = &list->temporaries;
    CAIRN_TRY(CAIRN_RESERVE(all->items, all->capacity, all->count + 1));
    CAIRN_TRY(
        cairn_allocate_paged(list->scratch, (size_t)cairn_distinct_bytes(like), &made.buffer));
    all->items[all->count++] = made.buffer;
    *out = made;
    return CAIRN_OK;
}

cairn_status cairn_stage_free(cairn_tile_list *list, const cairn_tensor *temporary) {
    cairn_tile tile = {.kind = CAIRN_TILE_FREE, .temporary = list->temporaries.count - 1};
    while (list->temporaries.items[tile.temporary] != temporary->buffer)
        tile.temporary--;
    return cairn_tile_list_add(list, &tile, 0);
}

/* Integers of the same size carry every bit, a NaN's too. */
static cairn_dtype bits_of(cairn_dtype dtype) {
    const int64_t bytes = cairn_dtype_bytes(dtype);
    return bytes == 1   ? CAIRN_UINT8
           : bytes == 2 ? CAIRN_INT16
           : bytes == 4 ? CAIRN_INT32
                        : CAIRN_INT64;
}

cairn_status cairn_stage_copy(cairn_tile_list *list, const char *name, const cairn_tensor *to,
                              const cairn_tensor *from, cairn_job **out) {
    const cairn_dtype dtype = bits_of(to->dtype);
    cairn_builder builder = {0};
    cairn_program *program = NULL;
    cairn_build_store(&builder, TO, dtype, CAIRN_PER_POINT,
                      cairn_build_load(&builder, FROM, dtype, CAIRN_PER_POINT));
    CAIRN_TRY(cairn_build_finish(&builder, &program));
    CAIRN_TRY(cairn_list_adopt(&list->blocks, program));
    cairn_operand operands[] = {
        [TO] = {without_repeats(*to), CAIRN_WRITE}, [FROM] = {without_repeats(*from), CAIRN_READ}};
    operands[TO].tensor.dtype = operands[FROM].tensor.dtype = dtype;
    cairn_op op = {.opcode = CAIRN_OP_KERNEL,
                   .name = name,
                   .operands = operands,
                   .operand_count = CAIRN_LENGTH(operands),
                   .kernel = {.program = program, .rank = to->rank}};
    memcpy(op.kernel.shape, operands[TO].tensor.shape, sizeof op.kernel.shape);
    cairn_op_choose_reduction_order(&op, true);
    CAIRN_TRY(cairn_stage_job(list, &op, out));
    cairn_cpu_prepare(*out);
    return CAIRN_OK;
}

/* One pass over an operand. */
typedef struct pass {
    cairn_tile_list *list;
    cairn_tensor whole;
    const cairn_chunk *chunks;
    cairn_job **copies; /* for each chunk; NULL for one that has no temporary */
    int count;
    int64_t slab;
    bool collects;
} pass;

static cairn_tensor part_of(cairn_tensor view, const cairn_region *region) {
    for (int axis = 0; axis < view.rank; axis++) {
        view.offset += region->start[axis] * view.strides[axis];
        view.shape[axis] = region->size[axis];
    }
    return view;
}

/* Turns a region of the whole into that of the chunk which lies in it. False if nothing does. */
static bool enter_chunk(const pass *self, const cairn_tensor *chunk, cairn_region *region) {
    for (int axis = 0; axis < chunk->rank; axis++) {
        if (chunk->shape[axis] == self->whole.shape[axis])
            continue;
        const int64_t first = (chunk->offset - self->whole.offset) / chunk->strides[axis];
        const int64_t end =
            cairn_min(region->start[axis] + region->size[axis] - first, chunk->shape[axis]);
        region->start[axis] = cairn_max(region->start[axis] - first, 0);
        region->size[axis] = end - region->start[axis];
        return region->size[axis] > 0;
    }
    return true;
}

static cairn_status add_copy(const pass *self, int chunk, cairn_region region) {
    cairn_job *copy = self->copies[chunk];
    const cairn_tensor view = without_repeats(self->chunks[chunk].view);
    if (!copy || !enter_chunk(self, &view, &region))
        return CAIRN_OK;
    cairn_tile tile = {.jobs = copy,
                       .job_count = 1,
                       .kind = CAIRN_TILE_COPY,
                       .region = region,
                       .writes = self->collects};
    for (int i = TO; i <= FROM; i++) {
        const cairn_tensor part = part_of(*cairn_op_tensor(&copy->op, i), &region);
        cairn_working_set_add(&tile.parts, &part, i == TO ? CAIRN_READ_WRITE : CAIRN_READ);
    }
    cairn_status status = cairn_working_set_settle(&tile.parts);
    if (status == CAIRN_OK)
        status = cairn_tile_list_add(self->list, &tile, cairn_unpinned_pages(&tile.parts));
    cairn_working_set_clear(&tile.parts);
    return status;
}

static bool is_one_slab(const pass *self, const cairn_tensor *part) {
    const cairn_extent extent = cairn_view_extent(part);
    return extent.end - extent.begin <= (int64_t)CAIRN_HUGE_PAGE / 2 ||
           cairn_view_pages(part) <= self->slab;
}

static cairn_status add_slabs(const pass *self, cairn_region region) {
    const cairn_tensor part = part_of(self->whole, &region);
    if (is_one_slab(self, &part)) {
        for (int chunk = 0; chunk < self->count; chunk++)
            CAIRN_TRY(add_copy(self, chunk, region));
        return CAIRN_OK;
    }
    int outermost = CAIRN_NO_AXIS;
    for (int axis = 0; axis < part.rank; axis++)
        if (moves_along(&part, axis) &&
            (outermost == CAIRN_NO_AXIS || lies_inside(&part, outermost, axis)))
            outermost = axis;
    region.size[outermost] /= 2;
    CAIRN_TRY(add_slabs(self, region));
    region.start[outermost] += region.size[outermost];
    region.size[outermost] = part.shape[outermost] - region.size[outermost];
    return add_slabs(self, region);
}

/* Chunks that are written do not overlap. */
static bool covers_solid_whole(const pass *self) {
    int64_t count = 0;
    for (int i = 0; i < self->count; i++)
        count += self->copies[i] ? cairn_view_count(&self->chunks[i].view) : 0;
    return count == cairn_view_count(&self->whole) && cairn_footprint_of(&self->whole).rank == 0;
}

cairn_status cairn_stage_chunks(cairn_tile_list *list, const char *name, const cairn_tensor *whole,
                                const cairn_chunk *chunks, int count, int64_t slab, bool collects) {
    cairn_job **copies = calloc((size_t)count, sizeof(cairn_job *));
    CAIRN_TRY(cairn_list_adopt(&list->blocks, copies));
    for (int i = 0; i < count; i++) {
        const cairn_tensor *sides[] = {&chunks[i].temporary, &chunks[i].view};
        if (chunks[i].temporary.buffer)
            CAIRN_TRY(cairn_stage_copy(list, name, sides[collects], sides[!collects], &copies[i]));
    }
    const pass self = {list, without_repeats(*whole), chunks, copies, count, slab, collects};
    const int first = list->count;
    CAIRN_TRY(add_slabs(&self, cairn_region_of(&self.whole)));
    if (!collects || !covers_solid_whole(&self))
        return CAIRN_OK;
    cairn_tensor *replaced = malloc(sizeof *replaced);
    CAIRN_TRY(cairn_list_adopt(&list->blocks, replaced));
    *replaced = *whole;
    list->tiles[first].replaces = replaced;
    return CAIRN_OK;
}
