/* Chooses how to tile a launch. Halving it where its operands lie is best, if those tiles fit and
 * load each page only a few times. Otherwise it becomes several ops, each of which is tiled in
 * turn:
 *
 * - chunks along one axis, with the operands staged whose chunks would share pages;
 * - or the same op on row-major copies, if it is a reduction that runs against memory order;
 * - or sorts of runs, if it sorts one line;
 * - or the parts that its executor divides it into. */
#include "tiler/tiler.h"

#include "ir/footprint.h"
#include "ir/strides.h"
#include "memory/pager/pager.h"
#include "tiler/halving.h"
#include "tiler/merging.h"
#include "tiler/staging.h"

enum {
    /* Staging an operand stores it and loads it again, so it cannot beat loading it this often. */
    LOADS_PER_PAGE = 3,
    /* A copy's two sides may each lie across the end of a page. */
    LEAST_BUDGET = 4,
    /* While an operand is staged, the budget holds a slab of it and a page of each chunk. */
    BUDGET_PER_SLAB = 8,
    CHUNKS_PER_8_PAGES = 5,
    /* In choosing an axis, what a staged byte costs beside one that both halves need. */
    STAGED_PER_SHARED_BYTE = 8
};

typedef struct planner {
    cairn_tile_list *list;
    int64_t budget;
    bool is_stuck; /* some part of the op does not fit, however it is cut */
} planner;

/* A way to cut a job in two. */
typedef struct cut {
    int axis;
    int64_t bytes;   /* of both halves' operands */
    int64_t moved;   /* the bytes that staging them would copy */
    uint32_t staged; /* a bit for each operand */
} cut;

static cairn_status add_job(planner *self, cairn_job *job);

static bool is_paged(const cairn_op *op, int operand) {
    const cairn_buffer *buffer = cairn_op_tensor(op, operand)->buffer;
    return cairn_op_has(op, operand) && buffer && buffer->paged;
}

static int64_t pages_of(const cairn_job *jobs, int count) {
    int64_t pages = 0;
    for (const cairn_job *job = jobs; job < jobs + count; job++) {
        pages += cairn_pages_for(job->workspace);
        for (int i = 0; i < job->op.operand_count; i++)
            pages += is_paged(&job->op, i) ? cairn_view_pages(cairn_op_tensor(&job->op, i)) : 0;
    }
    return pages;
}

static int64_t bytes_of(const cairn_op *op) {
    int64_t bytes = 0;
    for (int i = 0; i < op->operand_count; i++)
        bytes += is_paged(op, i) ? cairn_distinct_bytes(cairn_op_tensor(op, i)) : 0;
    return bytes;
}

/* Keeps the tiles only if they fit, and load at most `limit` pages. */
static cairn_status try_halving(planner *self, cairn_job *jobs, int count, int64_t limit,
                                bool *is_kept) {
    const cairn_tile_list before = *self->list;
    cairn_traffic traffic = {.budget = self->budget, .limit = limit};
    cairn_status status = cairn_halve_launch(self->list, jobs, count, &traffic);
    cairn_traffic_end(&traffic);
    *is_kept = !cairn_traffic_is_too_much(&traffic);
    if (!*is_kept)
        cairn_tile_list_rewind(self->list, &before);
    return status;
}

/* A matmul reads its factors again for each block of its output, wherever they lie. */
static int64_t load_limit(const cairn_op *op, int64_t pages) {
    return cairn_op_is(op, CAIRN_IS_GEMM) && !cairn_op_is(op, CAIRN_TAKES_IMAGES)
               ? INT64_MAX
               : LOADS_PER_PAGE * pages;
}

/* Chunk `index` of `count` along the axis, in the slicer's latest slice. */
static void slice_chunk(cairn_slicer *slicer, int axis, int64_t index, int64_t count) {
    const cairn_iteration_axis *along = &slicer->spaces[0].axes[axis];
    const int64_t units = cairn_ceil_div(along->size, along->unit);
    cairn_region region = slicer->domain;
    region.start[axis] = units * index / count * along->unit;
    region.size[axis] =
        cairn_min(units * (index + 1) / count * along->unit, along->size) - region.start[axis];
    cairn_slice_operands(slicer, &region);
}

/* Whether the operand takes far more pages than it fills, and a copy would give the same bits. */
static bool is_worth_staging(const cairn_op *op, int operand) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    if (!is_paged(op, operand) || cairn_view_count(view) == 0)
        return false;
    const cairn_footprint print = cairn_footprint_of(view);
    if (print.rank == 0 ||
        (cairn_op_needs_unit_strides(op) && print.run == cairn_dtype_bytes(view->dtype)))
        return false;
    return 2 * cairn_view_pages(view) > 3 * cairn_pages_for((size_t)cairn_distinct_bytes(view));
}

static cut weigh_cut(cairn_slicer *slicer, int axis) {
    const cairn_op *op = &slicer->jobs->op;
    cut own = {.axis = axis};
    int64_t whole[CAIRN_MAX_KERNEL_OPERANDS] = {0};
    cairn_slice_operands(slicer, &slicer->domain);
    for (int i = 0; i < op->operand_count; i++)
        whole[i] = is_paged(op, i) ? cairn_distinct_bytes(cairn_op_tensor(op, i)) : 0;
    for (int half = 0; half < 2; half++) {
        slice_chunk(slicer, axis, half, 2);
        own.bytes += bytes_of(op);
        for (int i = 0; i < op->operand_count; i++)
            if (is_worth_staging(op, i) && cairn_distinct_bytes(cairn_op_tensor(op, i)) < whole[i])
                own.staged |= 1U << i;
    }
    for (int i = 0; i < op->operand_count; i++)
        if (own.staged >> i & 1)
            own.moved += whole[i] * (op->operands[i].access == CAIRN_READ_WRITE ? 2 : 1);
    return own;
}

static int64_t cost_of(cut own) {
    return own.bytes + own.moved / STAGED_PER_SHARED_BYTE;
}

static cut choose_cut(cairn_slicer *slicer) {
    cut best = {.axis = CAIRN_NO_AXIS};
    for (int axis = 0; axis < slicer->spaces[0].rank; axis++) {
        if (!cairn_may_cut(&slicer->spaces[0], &slicer->domain, axis))
            continue;
        const cut own = weigh_cut(slicer, axis);
        if (best.axis == CAIRN_NO_AXIS || cost_of(own) < cost_of(best))
            best = own;
    }
    return best;
}

/* For each to fit with room to spare. */
static int64_t pieces_needed(const planner *self, const cairn_job *job) {
    return cairn_ceil_div(3 * pages_of(job, 1), 2 * self->budget);
}

/* One pass can feed only so many. */
static int chunk_count(const planner *self, const cairn_slicer *slicer, cut chosen) {
    const cairn_iteration_axis *along = &slicer->spaces[0].axes[chosen.axis];
    const int64_t needed = pieces_needed(self, slicer->whole);
    const int64_t most =
        cairn_min(self->budget * CHUNKS_PER_8_PAGES / 8, cairn_ceil_div(along->size, along->unit));
    return chosen.staged ? (int)cairn_clamp(needed, 2, most) : 2;
}

/* A job that is cut into chunks. */
typedef struct chunked {
    cairn_slicer *slicer;
    uint32_t staged;
    int count;
    cairn_job **jobs;
    cairn_chunk *chunks; /* `count` for each operand */
} chunked;

static cairn_chunk *chunks_of(const chunked *work, int operand) {
    return work->chunks + (int64_t)operand * work->count;
}

static cairn_status make_chunk(planner *self, const chunked *work, int index) {
    CAIRN_TRY(cairn_stage_job(self->list, &work->slicer->jobs->op, &work->jobs[index]));
    cairn_job *job = work->jobs[index];
    for (int i = 0; i < job->op.operand_count; i++) {
        cairn_chunk *chunk = &chunks_of(work, i)[index];
        chunk->view = *cairn_op_tensor(&job->op, i);
        if (!(work->staged >> i & 1) || !is_worth_staging(&job->op, i))
            continue;
        CAIRN_TRY(cairn_stage_tensor(self->list, &chunk->view, false, &chunk->temporary));
        job->op.operands[i].tensor = chunk->temporary;
    }
    cairn_cpu_prepare_tile(job, work->slicer->whole);
    return CAIRN_OK;
}

/* Distributes the staged operands that are read, or collects those that are written. */
static cairn_status move_chunks(planner *self, const chunked *work, cairn_access access) {
    const cairn_op *op = &work->slicer->jobs->op;
    const bool collects = access == CAIRN_WRITE;
    cairn_slice_operands(work->slicer, &work->slicer->domain);
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_chunk *chunks = chunks_of(work, i);
        if (!(work->staged >> i & 1) || !(op->operands[i].access & access))
            continue;
        CAIRN_TRY(cairn_stage_chunks(self->list, op->name, cairn_op_tensor(op, i), chunks,
                                     work->count, cairn_max(self->budget / BUDGET_PER_SLAB, 1),
                                     collects));
        for (int k = 0; collects && k < work->count; k++)
            if (chunks[k].temporary.buffer)
                CAIRN_TRY(cairn_stage_free(self->list, &chunks[k].temporary));
    }
    return CAIRN_OK;
}

static cairn_status add_chunks(planner *self, cairn_slicer *slicer, cut chosen) {
    const cairn_op *op = &slicer->whole->op;
    chunked work = {slicer, chosen.staged, chunk_count(self, slicer, chosen), NULL, NULL};
    work.jobs = calloc((size_t)work.count, sizeof(cairn_job *));
    CAIRN_TRY(cairn_list_adopt(&self->list->blocks, work.jobs));
    work.chunks = calloc((size_t)work.count * (size_t)op->operand_count, sizeof *work.chunks);
    CAIRN_TRY(cairn_list_adopt(&self->list->blocks, work.chunks));
    for (int k = 0; k < work.count; k++) {
        slice_chunk(slicer, chosen.axis, k, work.count);
        CAIRN_TRY(make_chunk(self, &work, k));
    }
    CAIRN_TRY(move_chunks(self, &work, CAIRN_READ));
    for (int k = 0; k < work.count && !self->is_stuck; k++) {
        CAIRN_TRY(add_job(self, work.jobs[k]));
        for (int i = 0; i < op->operand_count; i++)
            if (op->operands[i].access == CAIRN_READ && chunks_of(&work, i)[k].temporary.buffer)
                CAIRN_TRY(cairn_stage_free(self->list, &chunks_of(&work, i)[k].temporary));
    }
    return self->is_stuck ? CAIRN_OK : move_chunks(self, &work, CAIRN_WRITE);
}

/* A reduction goes through its points in row-major order. These are its large operands, of those
 * with the most axes, that lie in another; and those that are spread thinly over their pages. */
static uint32_t operands_out_of_order(const planner *self, const cairn_slicer *slicer) {
    const cairn_op *op = &slicer->whole->op;
    int rank = 0;
    uint32_t operands = 0;
    if (!cairn_has_reduced_axes(slicer->spaces) || !cairn_op_ignores_strides(op) ||
        cairn_op_is(op, CAIRN_IS_GEMM))
        return 0;
    for (int i = 0; i < op->operand_count; i++)
        rank = is_paged(op, i) ? (int)cairn_max(rank, cairn_op_tensor(op, i)->rank) : rank;
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        if (is_paged(op, i) && cairn_view_pages(view) > self->budget / LEAST_BUDGET &&
            ((view->rank == rank && !cairn_is_row_major(view)) || is_worth_staging(op, i)))
            operands |= 1U << i;
    }
    return operands;
}

static cairn_status add_copy(planner *self, const char *name, const cairn_tensor *to,
                             const cairn_tensor *from) {
    cairn_job *copy = NULL;
    CAIRN_TRY(cairn_stage_copy(self->list, name, to, from, &copy));
    return add_job(self, copy);
}

static cairn_status add_reordered(planner *self, const cairn_job *whole, uint32_t operands) {
    const cairn_op *op = &whole->op;
    cairn_job *job = NULL;
    CAIRN_TRY(cairn_stage_job(self->list, op, &job));
    for (int i = 0; i < op->operand_count; i++) {
        cairn_tensor *own = &job->op.operands[i].tensor;
        if (!(operands >> i & 1))
            continue;
        CAIRN_TRY(cairn_stage_tensor(self->list, cairn_op_tensor(op, i), true, own));
        if (op->operands[i].access & CAIRN_READ)
            CAIRN_TRY(add_copy(self, op->name, own, cairn_op_tensor(op, i)));
    }
    cairn_cpu_prepare_tile(job, whole);
    CAIRN_TRY(add_job(self, job));
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_tensor *own = cairn_op_tensor(&job->op, i);
        if (!(operands >> i & 1))
            continue;
        if (op->operands[i].access & CAIRN_WRITE)
            CAIRN_TRY(add_copy(self, op->name, cairn_op_tensor(op, i), own));
        CAIRN_TRY(cairn_stage_free(self->list, own));
    }
    return CAIRN_OK;
}

/* Each part writes some of the outputs. The op is stuck if it has no parts. */
static cairn_status add_parts(planner *self, const cairn_job *whole) {
    uint32_t left_out[CAIRN_MAX_PARTS];
    const int count = cairn_cpu_divide(&whole->op, left_out);
    self->is_stuck |= count == 0;
    for (int k = 0; k < count; k++) {
        cairn_job *job = NULL;
        CAIRN_TRY(cairn_stage_job(self->list, &whole->op, &job));
        for (int i = 0; i < job->op.operand_count; i++)
            if (left_out[k] >> i & 1)
                job->op.operands[i] = cairn_operand_of(NULL, CAIRN_UNTOUCHED);
        cairn_cpu_prepare_tile(job, whole);
        CAIRN_TRY(add_job(self, job));
    }
    return CAIRN_OK;
}

static cairn_status add_runs(planner *self, cairn_job *sort) {
    const int64_t most = cairn_max(self->budget * CHUNKS_PER_8_PAGES / 8, 2);
    const int64_t length = cairn_view_count(cairn_op_tensor(&sort->op, CAIRN_LINE_INPUT));
    self->is_stuck |= length < 2;
    if (self->is_stuck)
        return CAIRN_OK;
    const int count = (int)cairn_clamp(pieces_needed(self, sort), 2, cairn_min(most, length));
    cairn_merge *merge = NULL;
    CAIRN_TRY(cairn_merge_create(self->list, &sort->op, count, &merge));
    for (int i = 0; i < count; i++) {
        cairn_job *run = NULL;
        CAIRN_TRY(cairn_merge_stage_run(self->list, &sort->op, merge, i, &run));
        CAIRN_TRY(add_job(self, run));
    }
    return cairn_merge_add_tiles(self->list, sort, merge);
}

static cairn_status add_large_job(planner *self, cairn_job *job, cairn_slicer *slicer) {
    const int64_t pages = pages_of(job, 1);
    const cut best = choose_cut(slicer);
    /* Otherwise both halves need much of the same, and cutting only loads that again. */
    const bool cut_helps = best.axis != CAIRN_NO_AXIS && 4 * best.bytes < 5 * bytes_of(&job->op);
    const uint32_t reordered = cut_helps ? 0 : operands_out_of_order(self, slicer);
    const int64_t limit = reordered                  ? (LOADS_PER_PAGE + 1) * pages
                          : cut_helps || best.staged ? load_limit(&job->op, pages)
                                                     : INT64_MAX;
    bool is_kept = false;
    CAIRN_TRY(try_halving(self, job, 1, limit, &is_kept));
    if (is_kept)
        return CAIRN_OK;
    if (reordered)
        return add_reordered(self, job, reordered);
    if (best.axis != CAIRN_NO_AXIS)
        return add_chunks(self, slicer, best);
    return job->op.opcode == CAIRN_OP_SORT ? add_runs(self, job) : add_parts(self, job);
}

static cairn_status add_job(planner *self, cairn_job *job) {
    if (self->is_stuck)
        return CAIRN_OK;
    if (pages_of(job, 1) <= self->budget)
        return cairn_halve_launch(self->list, job, 1, NULL);
    cairn_slicer *slicer = NULL;
    CAIRN_TRY(cairn_slicer_create(job, false, &slicer));
    cairn_status status = add_large_job(self, job, slicer);
    free(slicer);
    return status;
}

/* An op that fails before it writes has its indices checked first, as those of a gather that
 * touches nothing else. */
static cairn_status add_checks(planner *self, const cairn_job *whole) {
    const int first = self->list->count;
    cairn_job *job = NULL;
    CAIRN_TRY(cairn_stage_job(self->list, &whole->op, &job));
    job->op.opcode = CAIRN_OP_GATHER;
    job->op.operands[CAIRN_INDEXED_TABLE].access = CAIRN_UNTOUCHED;
    job->op.operands[CAIRN_INDEXED_LIST].access = CAIRN_UNTOUCHED;
    cairn_cpu_prepare(job);
    CAIRN_TRY(cairn_halve_launch(self->list, job, 1, NULL));
    for (int i = first; i < self->list->count; i++) {
        cairn_tile *tile = &self->list->tiles[i];
        if (tile->kind == CAIRN_TILE_WHOLE)
            tile->region = cairn_region_of(cairn_op_tensor(&job->op, CAIRN_INDEXED_LIST));
        tile->kind = CAIRN_TILE_CHECK;
    }
    return CAIRN_OK;
}

/* Temporaries count as reserved memory, so a limit on that may refuse them. */
static cairn_status add_staged(planner *self, cairn_job *job) {
    cairn_tile_list *list = self->list;
    const cairn_tile_list before = *list;
    self->is_stuck = false;
    cairn_status status =
        cairn_op_is(&job->op, CAIRN_FAILS_BEFORE_WRITING) ? add_checks(self, job) : CAIRN_OK;
    if (status == CAIRN_OK)
        status = add_job(self, job);
    if (status == CAIRN_OUT_OF_MEMORY || self->is_stuck) {
        cairn_tile_list_rewind(list, &before);
        return cairn_halve_launch(list, job, 1, NULL);
    }
    for (int i = before.count; i < list->count; i++)
        list->tiles[i].staged_for = job;
    return status;
}

cairn_status cairn_tile_launch(cairn_tile_list *list, cairn_job *jobs, int count) {
    planner self = {.list = list, .budget = cairn_pager_capacity()};
    if (!list->scratch || self.budget < LEAST_BUDGET || cairn_op_is(&jobs->op, CAIRN_IS_OPAQUE) ||
        cairn_op_is(&jobs->op, CAIRN_HAS_GROUPS) || cairn_op_is(&jobs->op, CAIRN_RUNS_IN_STEPS) ||
        pages_of(jobs, count) <= self.budget)
        return cairn_halve_launch(list, jobs, count, NULL);
    bool is_kept = false;
    CAIRN_TRY(
        try_halving(&self, jobs, count, load_limit(&jobs->op, pages_of(jobs, count)), &is_kept));
    for (int i = 0; !is_kept && i < count; i++)
        CAIRN_TRY(add_staged(&self, &jobs[i]));
    return CAIRN_OK;
}
