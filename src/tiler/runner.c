#include "tiler/runner.h"

#include <stdio.h>

#include "base/mappings.h"
#include "ir/footprint.h"
#include "ir/taint.h"
#include "memory/pager/pager.h"
#include "tiler/admission.h"
#include "tiler/members.h"
#include "tiler/merging.h"

enum { LEAST_SHED = 64 << 10 };

static void add_buffer(cairn_working_set *set, const cairn_buffer *buffer) {
    if (buffer)
        cairn_working_set_add_bytes(set, buffer, (cairn_extent){0, (int64_t)buffer->size},
                                    CAIRN_READ_WRITE);
}

static cairn_status hold(cairn_tile_runner *self, cairn_working_set *set) {
    self->policy.may_overrun |= self->has_written && self->overwrites_data;
    CAIRN_TRY(cairn_working_set_settle(set));
    return cairn_hold(set, &self->policy);
}

static void shed_lent_pages(const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        if (!cairn_is_lent(&op->operands[i]) || cairn_view_count(view) == 0)
            continue;
        cairn_footprint print = cairn_footprint_of(view);
        const int64_t size = print.extent.end - print.extent.begin;
        if (size >= LEAST_SHED)
            cairn_shed_if_mapped(view->buffer->data + print.extent.begin, (size_t)size,
                                 print.rank > 0);
    }
}

/* Tells the pager not to load bytes that the jobs are about to overwrite. */
static void discard_outputs(cairn_tile_runner *self, const cairn_job *jobs, int count) {
    for (const cairn_job *job = jobs; job < jobs + count; job++) {
        uint32_t overwritten = job->skipped ? 0 : cairn_overwritten_operands(&job->op);
        for (int i = 0; overwritten; i++, overwritten >>= 1) {
            const cairn_tensor *view = cairn_op_tensor(&job->op, i);
            if (overwritten & 1)
                self->has_written |= cairn_discard(view->buffer, cairn_view_extent(view));
        }
    }
}

static cairn_status compute(const cairn_tile_runner *self, const cairn_tile *tile,
                            void *workspace) {
    const cairn_job *jobs = tile->kind == CAIRN_TILE_WHOLE ? tile->jobs : self->slicer->jobs;
    if (tile->kind != CAIRN_TILE_SPLIT) {
        cairn_status status = cairn_cpu_run(jobs, tile->job_count, workspace);
        shed_lent_pages(&jobs->op);
        return status;
    }
    CAIRN_TRY(cairn_cpu_run_split(jobs, tile->range, self->partials->data,
                                  self->partials->data + tile->partials));
    return tile->job_count > 1 && tile->writes ? cairn_cpu_run(&jobs[1], 1, NULL) : CAIRN_OK;
}

/* `is_planned` says that the access plan has the tile, and is to hear when it starts. */
static cairn_status run_direct(cairn_tile_runner *self, cairn_tile *tile, bool *is_planned) {
    cairn_buffer *workspace = NULL;
    if (tile->kind == CAIRN_TILE_SPLIT && tile->range.sweep == 0 && tile->range.first == 0) {
        cairn_buffer_free(self->partials);
        CAIRN_TRY(
            cairn_allocate_paged(self->scratch, tile->partials + tile->workspace, &self->partials));
    }
    if (tile->kind != CAIRN_TILE_SPLIT)
        CAIRN_TRY(cairn_allocate_paged(self->scratch, tile->workspace, &workspace));
    add_buffer(&tile->parts, workspace);
    add_buffer(&tile->parts, tile->kind == CAIRN_TILE_SPLIT ? self->partials : NULL);
    cairn_status status = hold(self, &tile->parts);
    if (status == CAIRN_OK) {
        if (*is_planned)
            cairn_access_plan_pass(self->plan);
        *is_planned = false;
        status = compute(self, tile, workspace ? workspace->data : NULL);
        self->has_written |=
            tile->writes &&
            (status == CAIRN_OK || !cairn_op_is(&tile->jobs->op, CAIRN_FAILS_BEFORE_WRITING));
        cairn_release(&tile->parts);
    }
    cairn_buffer_free(workspace);
    return status;
}

static cairn_status find_pages(cairn_tile_runner *self, cairn_tile *tile, int64_t base,
                               atomic_bool *picked) {
    CAIRN_TRY(hold(self, &tile->parts));
    cairn_status status = cairn_cpu_find_pages(self->slicer->jobs, base, picked);
    cairn_release(&tile->parts);
    return status;
}

/* `bytes` are those of the indirect operand, from the start of its first page. */
static cairn_status run_windows(cairn_tile_runner *self, const cairn_tile *tile, cairn_extent bytes,
                                const atomic_bool *picked, cairn_working_set *set) {
    const int64_t size = CAIRN_HUGE_PAGE;
    const cairn_operand *table = &self->slicer->operands[self->slicer->indirect];
    const int64_t run = self->slicer->spaces[0].indirect_run;
    int64_t first_byte = cairn_view_extent(&table->tensor).begin;
    /* Each window walks all the indices, so it is as large as leaves room for prefetch. */
    int64_t most =
        cairn_max(cairn_pager_capacity() * 7 / 8 - cairn_unpinned_pages(&tile->parts), 1);
    for (cairn_extent window = {bytes.begin, bytes.begin}; window.end < bytes.end;) {
        int64_t taken = 0;
        cairn_working_set_reset(set);
        for (window.begin = window.end; window.end < bytes.end && taken < most;
             window.end += size) {
            if (!atomic_load_explicit(&picked[(window.end - bytes.begin) / size],
                                      memory_order_relaxed))
                continue;
            cairn_extent page = {cairn_max(window.end, first_byte),
                                 cairn_min(window.end + size + run, bytes.end)};
            cairn_working_set_add_bytes(set, table->tensor.buffer, page,
                                        table->access | CAIRN_READ);
            taken += cairn_pages_per_pick(self->slicer);
        }
        if (taken == 0)
            break;
        cairn_add_slice(self->slicer, UINT32_MAX, set);
        CAIRN_TRY(hold(self, set));
        cairn_cpu_run_window(self->slicer->jobs, window);
        self->has_written = true;
        cairn_release(set);
    }
    return CAIRN_OK;
}

/* Finds the pages that the indices pick, and runs the tile once for each window of those. */
static cairn_status run_indirect(cairn_tile_runner *self, cairn_tile *tile, bool *is_planned) {
    const cairn_tensor *table = &self->slicer->operands[self->slicer->indirect].tensor;
    cairn_extent bytes = cairn_view_extent(table);
    bytes.begin -= (int64_t)((uintptr_t)(table->buffer->data + bytes.begin) % CAIRN_HUGE_PAGE);
    atomic_bool *picked =
        calloc((size_t)cairn_pages_for((size_t)(bytes.end - bytes.begin)), sizeof *picked);
    if (!picked)
        return CAIRN_NO_HEAP("a list of pages");
    cairn_status status = find_pages(self, tile, bytes.begin, picked);
    cairn_access_plan_pass(self->plan);
    *is_planned = false;
    cairn_working_set set = {0};
    if (status == CAIRN_OK)
        status = run_windows(self, tile, bytes, picked, &set);
    cairn_working_set_clear(&set);
    free(picked);
    return status;
}

static cairn_status run_merge(cairn_tile_runner *self, cairn_tile *tile) {
    cairn_merge *merge = tile->merge;
    while (merge->out.done < merge->out.length) {
        cairn_working_set_reset(&tile->parts);
        cairn_merge_next_windows(merge, &tile->parts);
        CAIRN_TRY(hold(self, &tile->parts));
        cairn_merge_windows(&merge->out, merge->runs, merge->count, merge->descending);
        self->has_written = true;
        cairn_release(&tile->parts);
    }
    return CAIRN_OK;
}

static cairn_status take_step(cairn_tile_runner *self, cairn_tile *tile, cairn_admission *step) {
    CAIRN_TRY(hold(self, &tile->parts));
    cairn_begin_admission(step, &tile->parts);
    const cairn_status status = cairn_cpu_plan_step(&tile->jobs->op, &step->steps);
    cairn_release(&tile->parts);
    CAIRN_TRY(status);
    CAIRN_TRY(hold(self, &step->parts));
    cairn_cpu_run_step(&tile->jobs->op, &step->steps);
    self->has_written = true;
    cairn_release(&step->parts);
    return CAIRN_OK;
}

/* Each step holds just the pages that it touches, so no other block of a cache is loaded. */
static cairn_status run_steps(cairn_tile_runner *self, cairn_tile *tile) {
    cairn_buffer *workspace = NULL;
    CAIRN_TRY(cairn_allocate_paged(self->scratch, tile->workspace, &workspace));
    add_buffer(&tile->parts, workspace);
    cairn_admission step = {
        .steps = {.workspace = workspace->data, .workspace_size = tile->workspace}};
    cairn_status status = CAIRN_OK;
    for (; status == CAIRN_OK && !step.steps.is_last; step.steps.taken++)
        status = take_step(self, tile, &step);
    cairn_admission_clear(&step);
    cairn_buffer_free(workspace);
    return status;
}

static cairn_status run_tile(cairn_tile_runner *self, cairn_tile *tile, bool *is_planned) {
    if (tile->kind == CAIRN_TILE_WHOLE)
        return run_direct(self, tile, is_planned);
    if (tile->kind == CAIRN_TILE_MERGE)
        return run_merge(self, tile);
    if (tile->kind == CAIRN_TILE_STEPS)
        return run_steps(self, tile);
    cairn_slice(self->slicer, &tile->region);
    if (tile->replaces)
        self->has_written |=
            cairn_discard(tile->replaces->buffer, cairn_view_extent(tile->replaces));
    if (tile->kind == CAIRN_TILE_CHECK)
        return self->policy.may_overrun ? CAIRN_OK : find_pages(self, tile, 0, NULL);
    return (tile->has_windows ? run_indirect : run_direct)(self, tile, is_planned);
}

/* Inside its own call, an op that fails before it writes must do so for all of its tiles. */
static cairn_status check_first(cairn_tile_runner *self, cairn_tile *tiles, int count) {
    if (count == 1 || self->policy.may_overrun ||
        !cairn_op_is(&tiles->jobs->op, CAIRN_FAILS_BEFORE_WRITING))
        return CAIRN_OK;
    for (int i = 0; i < count; i++) {
        cairn_slice(self->slicer, &tiles[i].region);
        CAIRN_TRY(find_pages(self, &tiles[i], 0, NULL));
    }
    return CAIRN_OK;
}

static cairn_job *launch_of(const cairn_tile *tile) {
    return tile->staged_for ? tile->staged_for : tile->jobs;
}

static int launch_length(const cairn_tile *tile) {
    return tile->staged_for ? 1 : tile->job_count;
}

static bool is_skipped(const cairn_tile *tile) {
    for (int i = 0; i < launch_length(tile); i++)
        if (!launch_of(tile)[i].skipped)
            return false;
    return true;
}

static void leave_jobs(cairn_tile_runner *self) {
    cairn_buffer_free(self->partials);
    free(self->slicer);
    self->partials = NULL;
    self->slicer = NULL;
}

/* A replay gives a job its random key only as it runs. */
static cairn_status enter_jobs(cairn_tile_runner *self, const cairn_tile *tile) {
    leave_jobs(self);
    if (tile->staged_for && tile->jobs != tile->staged_for)
        tile->jobs->op.random = tile->staged_for->op.random;
    return tile->kind == CAIRN_TILE_WHOLE || tile->kind == CAIRN_TILE_STEPS
               ? CAIRN_OK
               : cairn_slicer_create(tile->jobs, tile->job_count > 1, &self->slicer);
}

static cairn_status begin_launch(cairn_tile_runner *self, cairn_tile *tiles, int count) {
    CAIRN_TRY(enter_jobs(self, tiles));
    if (!tiles->staged_for)
        CAIRN_TRY(check_first(self, tiles, count));
    discard_outputs(self, launch_of(tiles), launch_length(tiles));
    return CAIRN_OK;
}

static void free_temporary(const cairn_tile_runner *self, const cairn_tile *tile) {
    void **place = &self->list->temporaries.items[tile->temporary];
    cairn_buffer_free(*place);
    *place = NULL;
}

/* The tiles are all of one launch. A kernel runs every one although a check fails, just as it runs
 * every point. */
static cairn_status run_jobs(cairn_tile_runner *self, cairn_tile *tiles, int count) {
    const cairn_op *op = &launch_of(tiles)->op;
    const bool runs = !is_skipped(tiles);
    cairn_status status = runs ? begin_launch(self, tiles, count) : CAIRN_OK;
    cairn_status failed_check = CAIRN_OK;
    char message[CAIRN_MESSAGE_SIZE];
    for (int i = 0; i < count; i++) {
        bool is_planned = self->plan != NULL;
        const bool computes = runs && tiles[i].kind != CAIRN_TILE_FREE;
        if (computes && status == CAIRN_OK && i > 0 && tiles[i].jobs != tiles[i - 1].jobs)
            status = enter_jobs(self, &tiles[i]);
        if (computes && status == CAIRN_OK)
            status = run_tile(self, &tiles[i], &is_planned);
        if (is_planned)
            cairn_access_plan_pass(self->plan);
        if (tiles[i].kind == CAIRN_TILE_FREE)
            free_temporary(self, &tiles[i]);
        if (cairn_is_failed_check(op, status)) {
            snprintf(message, sizeof message, "%s", cairn_last_error());
            failed_check = status;
            status = CAIRN_OK;
        }
    }
    leave_jobs(self);
    return status == CAIRN_OK && failed_check != CAIRN_OK ? CAIRN_FAIL(failed_check, "%s", message)
                                                          : status;
}

/* Bytes that a tier has lost spoil only the kernels that read them, and not their whole launch. */
static cairn_status run_apart(cairn_tile_runner *self, cairn_job *jobs, int count) {
    cairn_status status = CAIRN_OK;
    for (cairn_job *job = jobs; job < jobs + count; job++) {
        cairn_tile alone = {
            .jobs = job, .job_count = 1, .writes = true, .workspace = job->workspace};
        cairn_add_op(&job->op, &alone.parts);
        job->status = job->skipped ? CAIRN_OK : run_direct(self, &alone, &(bool){false});
        status = job->status == CAIRN_OK ? status : job->status;
        cairn_working_set_clear(&alone.parts);
    }
    return status;
}

/* Whether the tiles that have run so far left the matmul's inputs as they were. */
static bool may_run_again(const cairn_job jobs[2]) {
    const cairn_op *matmul = &jobs->op;
    for (const cairn_job *job = jobs; job < jobs + 2; job++)
        for (int out = 0; out < job->op.operand_count; out++)
            for (int in = 0; in < matmul->operand_count; in++)
                if (job->op.operands[out].access & CAIRN_WRITE &&
                    matmul->operands[in].access & CAIRN_READ &&
                    cairn_views_may_overlap(cairn_op_tensor(&job->op, out),
                                            cairn_op_tensor(matmul, in)))
                    return false;
    return true;
}

/* The lost bytes may be the epilogue's alone, so the matmul gets a try by itself. */
static cairn_status run_without_epilogue(const cairn_tile_runner *self, cairn_job *matmul) {
    cairn_tile_list list = {.scratch = self->scratch};
    cairn_tile_runner alone = *self;
    alone.list = &list;
    alone.plan = NULL;
    cairn_status status = cairn_tile_launch(&list, matmul, 1);
    if (status == CAIRN_OK)
        status = run_jobs(&alone, list.tiles, list.count);
    cairn_tile_list_clear(&list);
    return status;
}

static cairn_status run_members(cairn_tile_runner *self, cairn_member_list *members) {
    cairn_tile_runner inner = *self;
    inner.list = &members->tiles;
    inner.next = 0;
    CAIRN_TRY(cairn_access_plan_begin_within(self->plan, &inner.plan));
    cairn_status status = cairn_publish_tiles(inner.list, inner.plan);
    for (int i = 0; status == CAIRN_OK && i < members->count; i++)
        status = cairn_run_tiles(&inner, &members->jobs[i], 1);
    cairn_access_plan_end(inner.plan);
    self->policy = inner.policy;
    self->has_written = inner.has_written;
    return status;
}

/* The bounds say which weights are needed, so only now can those be cut up and prefetched. */
static cairn_status run_groups(cairn_tile_runner *self, cairn_tile *tile) {
    cairn_member_list members = {0};
    cairn_status status = is_skipped(tile) ? CAIRN_OK : hold(self, &tile->parts);
    if (status == CAIRN_OK && !is_skipped(tile)) {
        status = cairn_list_members(&tile->jobs->op, &members);
        cairn_release(&tile->parts);
    }
    if (status == CAIRN_OK)
        status = cairn_tile_members(&members);
    if (status == CAIRN_OK)
        status = run_members(self, &members);
    cairn_member_list_clear(&members);
    cairn_access_plan_pass(self->plan);
    return status;
}

cairn_status cairn_run_tiles(cairn_tile_runner *self, cairn_job *jobs, int count) {
    cairn_status result = CAIRN_OK;
    for (cairn_job *job = jobs; job < jobs + count;) {
        cairn_tile *tiles = &self->list->tiles[self->next];
        int first = self->next;
        while (self->next < self->list->count && launch_of(&self->list->tiles[self->next]) == job)
            self->next++;
        self->policy.name = job->op.name;
        cairn_status status = tiles->kind == CAIRN_TILE_GROUPS
                                  ? run_groups(self, tiles)
                                  : run_jobs(self, tiles, self->next - first);
        for (int i = 0; i < launch_length(tiles); i++)
            job[i].status = status;
        if (status == CAIRN_INVALID_DATA && launch_length(tiles) > 1) {
            if (!cairn_op_is(&job->op, CAIRN_IS_GEMM))
                status = run_apart(self, job, tiles->job_count);
            else if (may_run_again(job))
                job->status = run_without_epilogue(self, job);
        }
        result = status == CAIRN_OK ? result : status;
        job += launch_length(tiles);
    }
    return result;
}
