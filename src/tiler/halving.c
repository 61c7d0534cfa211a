#include "tiler/halving.h"

#include "memory/pager/holds.h"
#include "memory/pager/pager.h"
#include "tiler/admission.h"

enum {
    /* A tile's pages are lost to what could otherwise stay in RAM until the next cycle. Matmuls
     * stream a model's weights, so their tiles are small. Other ops gain more from staying whole.
     */
    BUDGET_PER_GEMM_TILE = 24,
    BUDGET_PER_OTHER_TILE = 4,
    /* Below this, starting a tile costs too much beside it. */
    FEW_PAGES = 8,
    FEW_ELEMENTS = 2,
    TABLE_PER_POINT = 4,
    SLIVER_BYTES = 256 << 10,
    /* Cuts fall at multiples of this where they can, to fill vectors and register tiles. */
    CUT_UNIT = 64,
    /* The units of a split that are measured beforehand, where it only just fits. */
    MOST_PROBES = 256
};

typedef struct tiler {
    cairn_tile_list *list;
    cairn_traffic *traffic;
    cairn_working_set counted; /* a tile's parts, with those of its indirect operand */
    cairn_tile tile;           /* the one being measured */
    int64_t pages;             /* that it takes */
    int64_t budget;            /* the pages that are not pinned */
    int64_t target;            /* pages for a tile */
    int64_t ample;             /* and for one that no cut makes much smaller */
    int64_t straddling; /* and for a sliver, each of whose operands may cross the end of a page */
    int64_t slack;      /* the pages that a tile may take only because of where it lies */
    int64_t table_room; /* the most pages of an indirect operand that a tile may hold throughout */
    cairn_slicer *slicer;
    const cairn_iteration_space *space;
    cairn_split split;
} tiler;

typedef struct cut {
    int axis;
    int64_t pages; /* of both halves */
    int64_t reach; /* the bytes that they span, which settles ties */
} cut;

static int64_t lent_pages(const cairn_op *op) {
    int64_t pages = 0;
    for (int i = 0; i < op->operand_count; i++)
        pages += cairn_is_lent(&op->operands[i]) ? cairn_view_pages(cairn_op_tensor(op, i)) : 0;
    return pages;
}

static int64_t usual_target(const tiler *self, const cairn_op *op) {
    int64_t share = self->budget /
                    (cairn_op_is(op, CAIRN_IS_GEMM) ? BUDGET_PER_GEMM_TILE : BUDGET_PER_OTHER_TILE);
    return cairn_max(lent_pages(op) > 0 ? 0 : share, cairn_min(FEW_PAGES, self->budget / 2));
}

static void begin_tile(tiler *self, cairn_tile_kind kind) {
    cairn_working_set_reset(&self->tile.parts);
    self->tile.kind = kind;
    self->tile.writes = true;
    self->tile.has_windows = false;
    self->tile.workspace = self->tile.partials = 0;
}

static cairn_status count_pages(tiler *self) {
    cairn_tile *tile = &self->tile;
    CAIRN_TRY(cairn_working_set_settle(&tile->parts));
    self->pages =
        cairn_unpinned_pages(&tile->parts) + cairn_pages_for(tile->partials + tile->workspace);
    return CAIRN_OK;
}

/* Any page of the indirect operand's slice may be picked. */
static cairn_status count_traffic(tiler *self) {
    const cairn_slicer *slicer = self->slicer;
    if (!self->tile.has_windows)
        return cairn_traffic_add(self->traffic, &self->tile.parts, self->pages);
    cairn_working_set_reset(&self->counted);
    cairn_slice_operands(self->slicer, &self->tile.region);
    cairn_add_slice(slicer, UINT32_MAX, &self->counted);
    cairn_working_set_add(&self->counted, &slicer->operands[slicer->indirect].tensor, CAIRN_READ);
    CAIRN_TRY(cairn_working_set_settle(&self->counted));
    return cairn_traffic_add(self->traffic, &self->counted, self->pages);
}

static cairn_status add_tile(tiler *self) {
    if (self->traffic)
        CAIRN_TRY(count_traffic(self));
    return cairn_tile_list_add(self->list, &self->tile, self->pages);
}

static cairn_status measure_whole(tiler *self) {
    cairn_tile *tile = &self->tile;
    begin_tile(self, CAIRN_TILE_WHOLE);
    for (int i = 0; i < tile->job_count; i++) {
        cairn_add_op(&tile->jobs[i].op, &tile->parts);
        if (tile->jobs[i].workspace > tile->workspace)
            tile->workspace = tile->jobs[i].workspace;
    }
    return count_pages(self);
}

/* An indirect operand that is not held is fetched a window at a time, which takes at least a page.
 */
static cairn_status measure_region(tiler *self, const cairn_region *region) {
    begin_tile(self, CAIRN_TILE_SLICE);
    self->tile.region = *region;
    self->tile.workspace = cairn_slice(self->slicer, region);
    cairn_add_slice(self->slicer, UINT32_MAX, &self->tile.parts);
    if (self->slicer->indirect != CAIRN_NO_OPERAND) {
        const cairn_operand *table = &self->slicer->operands[self->slicer->indirect];
        self->tile.has_windows = cairn_view_pages(&table->tensor) > self->table_room;
        if (!self->tile.has_windows)
            cairn_working_set_add(&self->tile.parts, &table->tensor, table->access);
    }
    CAIRN_TRY(count_pages(self));
    self->pages += self->tile.has_windows ? cairn_pages_per_pick(self->slicer) : 0;
    return CAIRN_OK;
}

static int64_t reduced_points(const tiler *self) {
    int64_t points = 1;
    for (int axis = 0; axis < self->space->rank; axis++)
        if (self->space->axes[axis].kind == CAIRN_AXIS_REDUCED)
            points *= self->space->axes[axis].size;
    return points;
}

/* Covers the reduced points [begin, end) with regions, and adds what those touch. The reduced axes
 * from `axis` on hold `length` points. */
static void add_points(tiler *self, uint32_t operands, cairn_region region, int axis,
                       int64_t length, int64_t begin, int64_t end) {
    if (end - begin == length) {
        cairn_slice_operands(self->slicer, &region);
        cairn_add_slice(self->slicer, operands, &self->tile.parts);
        return;
    }
    while (self->space->axes[axis].kind != CAIRN_AXIS_REDUCED)
        axis++;
    int64_t inner = length / region.size[axis];
    while (begin < end) {
        int64_t lead = begin % inner;
        int64_t whole = lead == 0 ? (end - begin) / inner : 0;
        int64_t taken = whole > 0 ? inner : cairn_min(inner - lead, end - begin);
        region.start[axis] = begin / inner;
        region.size[axis] = cairn_max(whole, 1);
        add_points(self, operands, region, axis + 1, inner, lead, lead + taken);
        begin += taken * region.size[axis];
    }
}

static cairn_status measure_range(tiler *self, const cairn_region *region,
                                  cairn_split_range range) {
    const cairn_split *split = &self->split;
    const cairn_op *op = &self->tile.jobs->op;
    uint32_t operands = split->sweeps[range.sweep].operands & ~CAIRN_EPILOGUE_OPERANDS;
    int64_t length = reduced_points(self);
    begin_tile(self, CAIRN_TILE_SPLIT);
    self->tile.region = *region;
    self->tile.range = range;
    self->tile.workspace = split->workspace;
    self->tile.partials = (size_t)cairn_round_up((int64_t)split->partials + 1, CAIRN_CACHE_LINE);
    self->tile.writes = false;
    for (int i = 0; i < op->operand_count; i++)
        self->tile.writes |= (operands >> i & 1) && (op->operands[i].access & CAIRN_WRITE);
    /* An epilogue runs as soon as the matmul has written. */
    add_points(self, operands | (self->tile.writes ? CAIRN_EPILOGUE_OPERANDS : 0), *region, 0,
               length, range.first * split->unit,
               cairn_min((range.first + range.count) * split->unit, length));
    return count_pages(self);
}

/* Plans the region's split. Gives the pages of its thinnest tiles, or INT64_MAX if it has none. */
static cairn_status plan_split(tiler *self, const cairn_region *region, int64_t *pages) {
    *pages = INT64_MAX;
    if (!cairn_has_reduced_axes(self->space) || reduced_points(self) == 0)
        return CAIRN_OK;
    cairn_slice(self->slicer, region);
    cairn_cpu_plan_split(self->slicer->jobs, &self->split);
    if (reduced_points(self) <= self->split.unit && !self->split.helps_one_unit)
        return CAIRN_OK;
    *pages = 0;
    for (int sweep = 0; sweep < self->split.sweep_count; sweep++) {
        CAIRN_TRY(measure_range(self, region, (cairn_split_range){sweep, 0, 1}));
        *pages = cairn_max(*pages, self->pages);
    }
    return CAIRN_OK;
}

static cairn_status add_ranges(tiler *self, const cairn_region *region, cairn_split_range range) {
    if (cairn_traffic_is_too_much(self->traffic))
        return CAIRN_OK;
    CAIRN_TRY(measure_range(self, region, range));
    if (self->pages <= self->target || range.count == 1)
        return add_tile(self);
    int64_t half = range.count / 2;
    CAIRN_TRY(add_ranges(self, region, (cairn_split_range){range.sweep, range.first, half}));
    return add_ranges(self, region,
                      (cairn_split_range){range.sweep, range.first + half, range.count - half});
}

static cairn_status add_split(tiler *self, const cairn_region *region) {
    int64_t units = cairn_ceil_div(reduced_points(self), self->split.unit);
    for (int sweep = 0; sweep < self->split.sweep_count; sweep++) {
        int64_t count = self->split.sweeps[sweep].is_first_only ? 1 : units;
        CAIRN_TRY(add_ranges(self, region, (cairn_split_range){sweep, 0, count}));
    }
    return CAIRN_OK;
}

/* A unit that lies across the end of a page takes more than the first, which plan_split measures.
 */
static cairn_status split_fits(tiler *self, const cairn_region *region, int64_t first_pages,
                               bool *fits) {
    const int64_t units = cairn_ceil_div(reduced_points(self), self->split.unit);
    const int64_t most = first_pages + __builtin_popcount(self->slicer->touched);
    *fits = true;
    for (int sweep = 0; most > self->budget && sweep < self->split.sweep_count; sweep++) {
        const int64_t count = self->split.sweeps[sweep].is_first_only ? 1 : units;
        const int64_t step = cairn_ceil_div(count, MOST_PROBES);
        for (int64_t unit = 0; *fits && unit < count; unit += step) {
            CAIRN_TRY(measure_range(self, region, (cairn_split_range){sweep, unit, 1}));
            *fits = self->pages <= self->budget;
        }
    }
    return CAIRN_OK;
}

/* One side of a cut that is the first on the way to so many equal pieces. */
static cairn_region side_of(const tiler *self, cairn_region region, int axis, int64_t pieces,
                            bool is_upper) {
    const int64_t unit = self->space->axes[axis].unit;
    const int64_t size = region.size[axis];
    int64_t lower = cairn_round_up(size / pieces * (pieces / 2), unit);
    lower = lower > 0 ? lower : cairn_round_up(size / 2, unit);
    lower -= lower > CUT_UNIT && CUT_UNIT % unit == 0 ? lower % CUT_UNIT : 0;
    region.start[axis] += is_upper ? lower : 0;
    region.size[axis] = is_upper ? size - lower : lower;
    return region;
}

/* Whether an operand of the latest slice takes pages that no earlier operand does. */
static bool takes_pages(const cairn_slicer *slicer, int operand) {
    bool takes = slicer->touched >> operand & 1;
    for (int k = 0; takes && k < operand; k++)
        takes =
            !(slicer->touched >> k & 1) ||
            !cairn_views_coincide(&slicer->operands[k].tensor, &slicer->operands[operand].tensor);
    return takes;
}

static void weigh(const tiler *self, cairn_region region, cut *into) {
    cairn_slice_operands(self->slicer, &region);
    for (int i = 0; i < CAIRN_SLICED_OPERANDS; i++) {
        if (!(self->slicer->touched >> i & 1) && i != self->slicer->indirect)
            continue;
        const cairn_tensor *view = &self->slicer->operands[i].tensor;
        cairn_extent extent = cairn_view_extent(view);
        into->pages += cairn_view_pages(view);
        into->reach += extent.end - extent.begin;
        /* A window on planes of channels spans them all, but a split copies only its own part. */
        if (self->space->narrow)
            into->reach += cairn_view_count(view) * cairn_dtype_bytes(view->dtype);
    }
}

static cut find_cut(const tiler *self, const cairn_region *region) {
    cut best = {.axis = CAIRN_NO_AXIS};
    for (int axis = 0; axis < self->space->rank; axis++) {
        if (!cairn_may_cut(self->space, region, axis))
            continue;
        cut own = {.axis = axis};
        weigh(self, side_of(self, *region, axis, 2, false), &own);
        weigh(self, side_of(self, *region, axis, 2, true), &own);
        if (best.axis == CAIRN_NO_AXIS || own.pages < best.pages ||
            (own.pages == best.pages && own.reach < best.reach))
            best = own;
    }
    return best;
}

/* Whether the latest slice is so small that it must owe its pages to where it lies. */
static bool is_sliver(const cairn_slicer *slicer) {
    for (int i = 0; i < CAIRN_SLICED_OPERANDS; i++) {
        const cairn_tensor *view = &slicer->operands[i].tensor;
        if ((slicer->touched >> i & 1) &&
            cairn_view_count(view) * cairn_dtype_bytes(view->dtype) > SLIVER_BYTES)
            return false;
    }
    return true;
}

/* A cut that leaves both halves with most of the pages only fetches them twice. It is made only if
 * the region does not fit, and its reduced axes cannot be split instead. */
static cairn_status add_region(tiler *self, cairn_region region) {
    if (cairn_traffic_is_too_much(self->traffic))
        return CAIRN_OK;
    CAIRN_TRY(measure_region(self, &region));
    int64_t pages = self->pages + lent_pages(&self->slicer->jobs->op);
    int64_t pieces = 2;
    const bool has_windows = self->tile.has_windows;
    if (pages <= self->target || (pages <= self->straddling && is_sliver(self->slicer)))
        return add_tile(self);
    cut uncut = {0};
    weigh(self, region, &uncut);
    cut best = find_cut(self, &region);
    bool has_cut = best.axis != CAIRN_NO_AXIS;
    if (!has_cut || 2 * best.pages >= 3 * uncut.pages) {
        int64_t when_split = INT64_MAX;
        if (pages <= self->ample)
            return add_tile(self);
        CAIRN_TRY(plan_split(self, &region, &when_split));
        bool splits = when_split <= self->ample || (!has_cut && when_split < pages);
        if (splits && has_cut)
            CAIRN_TRY(split_fits(self, &region, when_split, &splits));
        if (splits)
            return add_split(self, &region);
        /* Each tile goes through the whole indirect operand, so they should be few. */
        if (has_windows)
            pieces = cairn_ceil_div(pages, cairn_max(self->ample - self->slack, 1));
        if (!has_cut) {
            CAIRN_TRY(measure_region(self, &region));
            return add_tile(self);
        }
    }
    CAIRN_TRY(add_region(self, side_of(self, region, best.axis, pieces, false)));
    return add_region(self, side_of(self, region, best.axis, pieces, true));
}

/* For an op with a window it lies in the middle, as padding takes no pages. */
static cairn_region smallest_region(const tiler *self) {
    cairn_region region = self->slicer->domain;
    for (int axis = 0; axis < self->space->rank; axis++) {
        if (!cairn_may_cut(self->space, &region, axis))
            continue;
        int64_t unit = self->space->axes[axis].unit;
        region.start[axis] = self->space->narrow ? (region.size[axis] / unit - 1) / 2 * unit : 0;
        region.size[axis] = unit;
    }
    return region;
}

/* An op that moves a good share of its table is likely to pick every page. Tiles then hold their
 * slices of it, which the pager can plan for. `apart` is the pages of a point that fetches one. */
static void make_room_for_table(tiler *self, int64_t apart) {
    const cairn_op *op = &self->tile.jobs->op;
    const int64_t points = cairn_shape_count(self->space->rank, self->slicer->domain.size);
    if (points >= cairn_view_count(cairn_op_tensor(op, self->slicer->indirect)) / TABLE_PER_POINT)
        self->table_room = cairn_min(self->budget / 2, self->budget - apart);
    self->ample = cairn_max(self->ample, cairn_max(self->budget * 3 / 4, self->table_room + apart));
}

/* Aiming below what the smallest region takes, wherever it lies, would cut the op to single points.
 * So would aiming just at it where a window spans much of the input, which each tile reads again.
 */
static cairn_status choose_targets(tiler *self) {
    const cairn_slicer *slicer = self->slicer;
    const cairn_region region = smallest_region(self);
    self->table_room = 0;
    int64_t when_split = 0;
    CAIRN_TRY(plan_split(self, &region, &when_split));
    CAIRN_TRY(measure_region(self, &region));
    int64_t apart = cairn_pages_for(self->tile.workspace) + cairn_pages_per_pick(slicer);
    int64_t straddlers = 0; /* operands that may lie across the end of a page */
    for (int i = 0; i < CAIRN_SLICED_OPERANDS; i++) {
        bool takes = takes_pages(slicer, i);
        apart += takes;
        straddlers += takes && cairn_view_count(&slicer->operands[i].tensor) > 1;
    }
    int64_t pages = self->pages + lent_pages(&slicer->jobs->op);
    int64_t least = cairn_max(cairn_min(pages, when_split), apart);
    self->target = cairn_max(least + straddlers, usual_target(self, &self->tile.jobs->op));
    if (least <= self->budget || (when_split < pages && when_split <= self->budget))
        self->target = cairn_min(self->target, self->budget);
    self->ample = cairn_max(self->budget / 2, self->target);
    self->straddling = cairn_min(2 * apart, self->budget);
    self->slack = cairn_min(straddlers, self->ample / 4);
    if (slicer->indirect != CAIRN_NO_OPERAND)
        make_room_for_table(self, apart);
    if (self->space->narrow)
        self->ample = cairn_max(self->ample, cairn_min(2 * least, self->budget));
    return CAIRN_OK;
}

static bool has_no_iterations(const cairn_iteration_space *space) {
    for (int axis = 0; axis < space->rank; axis++)
        if (space->axes[axis].size == 0 && space->axes[axis].kind != CAIRN_AXIS_REDUCED)
            return true;
    return false;
}

/* An op with no iterations may still touch a few numbers, such as attention's random key. */
static cairn_status add_empty_tile(tiler *self) {
    const cairn_op *op = &self->tile.jobs->op;
    begin_tile(self, CAIRN_TILE_WHOLE);
    cairn_slice_operands(self->slicer, &self->slicer->domain);
    for (int i = 0; i < op->operand_count; i++)
        if (cairn_op_has(op, i) && cairn_view_count(cairn_op_tensor(op, i)) <= FEW_ELEMENTS)
            cairn_add_slice(self->slicer, 1U << i, &self->tile.parts);
    CAIRN_TRY(count_pages(self));
    return add_tile(self);
}

static cairn_status cut_up(tiler *self) {
    const cairn_op *op = &self->tile.jobs->op;
    self->space = &self->slicer->spaces[0];
    /* Even then a kernel loads the values that are the same at every point. */
    if (has_no_iterations(self->space) && !cairn_op_is(op, CAIRN_HAS_PROGRAM))
        return add_empty_tile(self);
    CAIRN_TRY(choose_targets(self));
    return add_region(self, self->slicer->domain);
}

/* Where an epilogue splits an axis of its GEMM's output, a region of the one is no region of the
 * other. */
static bool are_cut_together(const cairn_job jobs[2]) {
    return cairn_op_is(&jobs->op, CAIRN_IS_GEMM) &&
           cairn_op_tensor(&jobs->op, CAIRN_MATMUL_OUT)->rank == jobs[1].op.kernel.rank;
}

static cairn_status add_launch(tiler *self, cairn_job *jobs, int count) {
    const cairn_op *op = &jobs->op;
    self->tile.jobs = jobs;
    self->tile.job_count = count;
    if (cairn_op_is(op, CAIRN_HAS_GROUPS)) {
        begin_tile(self, CAIRN_TILE_GROUPS);
        cairn_working_set_add(&self->tile.parts, cairn_op_tensor(op, CAIRN_GROUP_BOUNDS),
                              CAIRN_READ);
        CAIRN_TRY(count_pages(self));
        return add_tile(self);
    }
    if (cairn_large_indirect_operand(op) == CAIRN_NO_OPERAND) {
        CAIRN_TRY(measure_whole(self));
        if (cairn_op_is(op, CAIRN_IS_OPAQUE) ||
            self->pages + lent_pages(op) <= usual_target(self, op))
            return add_tile(self);
    }
    if (cairn_op_is(op, CAIRN_RUNS_IN_STEPS)) {
        begin_tile(self, CAIRN_TILE_STEPS);
        cairn_add_planning_operands(op, &self->tile.parts);
        self->tile.workspace = cairn_cpu_fit_workspace(
            op, (size_t)(self->budget / BUDGET_PER_OTHER_TILE) * CAIRN_HUGE_PAGE);
        CAIRN_TRY(count_pages(self));
        return add_tile(self);
    }
    if (count > 1 && !are_cut_together(jobs)) {
        for (int i = 0; i < count; i++)
            CAIRN_TRY(add_launch(self, &jobs[i], 1));
        return CAIRN_OK;
    }
    CAIRN_TRY(cairn_slicer_create(jobs, count > 1, &self->slicer));
    cairn_status status = cut_up(self);
    free(self->slicer);
    return status;
}

cairn_status cairn_halve_launch(cairn_tile_list *list, cairn_job *jobs, int count,
                                cairn_traffic *traffic) {
    tiler self = {.list = list, .traffic = traffic, .budget = cairn_pager_capacity()};
    cairn_status status = add_launch(&self, jobs, count);
    cairn_working_set_clear(&self.tile.parts);
    cairn_working_set_clear(&self.counted);
    return status;
}
