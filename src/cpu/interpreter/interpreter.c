/* Runs a kernel op tile by tile, and folds its rows in the order that its tree fixes. */
#include <string.h>

#include "base/os.h"
#include "base/process.h"
#include "cpu/interpreter/interpreter.h"
#include "cpu/interpreter/machine.h"
#include "cpu/interpreter/registers.h"
#include "cpu/interpreter/schedule.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"

typedef struct job {
    const cairn_op *op;
    const cairn_tiling *tiling;
    char *partials; /* of a split sweep: a per-row register for each reduction, group and chunk */
    int pass;       /* of a split sweep */
    int64_t first_chunk, chunks; /* those of each row that it runs now */
    int64_t tasks;
    _Atomic(const cairn_failure *) failure;
} job;

/* One thread's work on one group of rows. */
typedef struct sweep {
    cairn_machine machine;
    const cairn_program *program;
    bool across;
    int64_t rows, length;
    cairn_word lanes[CAIRN_MAX_REDUCTIONS][CAIRN_REDUCTION_LANES]; /* of a row that spans tiles */
} sweep;

static void run_tile(cairn_machine *machine, cairn_tile tile) {
    machine->tiles[CAIRN_PER_POINT] = tile;
    if (machine->tiling->script)
        cairn_machine_follow_script(machine, 0, NULL, true, true);
    else
        cairn_machine_run_points(machine);
}

static void run_pointwise(cairn_machine *machine, int64_t begin, int64_t end) {
    const cairn_tiling *tiling = machine->tiling;
    int64_t tiles_across = cairn_ceil_div(tiling->across, tiling->tile_across);
    int64_t top = begin / tiles_across * tiling->tile_down;
    int64_t left = begin % tiles_across * tiling->tile_across;
    for (int64_t unit = begin; unit < end; unit++) {
        run_tile(machine, (cairn_tile){top, cairn_min(tiling->tile_down, tiling->down - top), left,
                                       cairn_min(tiling->tile_across, tiling->across - left)});
        left += tiling->tile_across;
        if (left >= tiling->across) {
            left = 0;
            top += tiling->tile_down;
        }
    }
}

static void enter_group(sweep *self, int64_t group) {
    const cairn_tiling *tiling = self->machine.tiling;
    int64_t size = self->across ? tiling->tile_down : tiling->tile_across;
    int64_t first = group * size;
    self->rows = cairn_min(size, (self->across ? tiling->down : tiling->across) - first);
    self->machine.tiles[CAIRN_PER_ROW] = self->across ? (cairn_tile){first, self->rows, 0, 1}
                                                      : (cairn_tile){0, 1, first, self->rows};
}

static void enter_span(sweep *self, int64_t start, int64_t length) {
    cairn_tile tile = self->machine.tiles[CAIRN_PER_ROW];
    *(self->across ? &tile.left : &tile.top) = start;
    *(self->across ? &tile.width : &tile.height) = length;
    self->machine.tiles[CAIRN_PER_POINT] = tile;
}

static int64_t longest_span(const sweep *self) {
    return self->across ? self->machine.tiling->tile_across : self->machine.tiling->tile_down;
}

static cairn_word *total_of(sweep *self, int position) {
    cairn_word *total =
        cairn_register(&self->machine, CAIRN_PER_ROW, self->program->instructions[position].reg);
    self->machine.values[position] = total;
    return total;
}

static cairn_word *chunk_result_of(const sweep *self, const cairn_instruction *reduce) {
    return cairn_register(&self->machine, CAIRN_PER_ROW,
                          self->program->registers[CAIRN_PER_ROW] + reduce->slot);
}

static void fold_tile(sweep *self, const cairn_instruction *reduce, cairn_word *results, bool first,
                      bool last) {
    const cairn_tile *tile = &self->machine.tiles[CAIRN_PER_POINT];
    const void *values = self->machine.values[reduce->arguments[0]];
    cairn_type type = self->program->instructions[reduce->arguments[0]].type;
    const cairn_folds *folds = cairn_cpu_isa->folds;
    if (self->across)
        folds->across[reduce->detail][type](last ? results : NULL, self->lanes[reduce->slot], first,
                                            values, tile->height, tile->width);
    else
        folds->down[reduce->detail][type](results, first, values, tile->height, tile->width);
}

/* The rows fit one tile, so every value is worked out once. */
static void run_short_rows(sweep *self) {
    enter_span(self, 0, self->length);
    if (self->machine.tiling->script) {
        cairn_machine_follow_script(&self->machine, 0, self->lanes, true, true);
        return;
    }
    for (int i = 0; i < self->program->length; i++) {
        const cairn_instruction *instruction = &self->program->instructions[i];
        if (instruction->primitive == CAIRN_P_REDUCE)
            fold_tile(self, instruction, total_of(self, i), true, true);
        else if (instruction->level != CAIRN_PER_OP && !instruction->invariant)
            cairn_machine_step(&self->machine, i);
    }
}

/* Leaves the chunk's result for each of the pass's reductions in its spare register. */
static void run_chunk(sweep *self, int pass, int64_t chunk) {
    int64_t begin = chunk * self->machine.op->kernel.order.chunk;
    int64_t end = cairn_min(begin + self->machine.op->kernel.order.chunk, self->length);
    for (int64_t start = begin; start < end; start += longest_span(self)) {
        int64_t length = cairn_min(longest_span(self), end - start);
        enter_span(self, start, length);
        if (self->machine.tiling->script) {
            cairn_machine_follow_script(&self->machine, pass, self->lanes, start == begin,
                                        start + length == end);
            continue;
        }
        for (int i = 0; i < self->program->length; i++) {
            const cairn_instruction *instruction = &self->program->instructions[i];
            if (!(instruction->passes >> pass & 1) || instruction->invariant)
                continue;
            if (instruction->primitive == CAIRN_P_REDUCE)
                fold_tile(self, instruction, chunk_result_of(self, instruction), start == begin,
                          start + length == end);
            else
                cairn_machine_step(&self->machine, i);
        }
    }
}

static bool reduces_in(const cairn_instruction *instruction, int pass) {
    return instruction->primitive == CAIRN_P_REDUCE && instruction->depth == pass + 1;
}

static void add_chunk(sweep *self, int position, const void *result, bool first) {
    const cairn_instruction *reduce = &self->program->instructions[position];
    if (first)
        memcpy(total_of(self, position), result, (size_t)self->rows * sizeof(cairn_word));
    else
        cairn_cpu_isa->folds->down[reduce->detail][reduce->type](total_of(self, position), false,
                                                                 result, 1, self->rows);
}

/* The per-row values that the reductions before `pass` make known. */
static void run_row_steps(sweep *self, int pass, bool stores) {
    for (int i = 0; i < self->program->length; i++) {
        const cairn_instruction *instruction = &self->program->instructions[i];
        if (instruction->level == CAIRN_PER_ROW && instruction->depth == pass &&
            instruction->primitive != CAIRN_P_REDUCE &&
            (stores || instruction->primitive != CAIRN_P_STORE))
            cairn_machine_step(&self->machine, i);
    }
}

static void run_long_rows(sweep *self) {
    for (int pass = 0; pass < self->program->pass_count; pass++) {
        run_row_steps(self, pass, true);
        if (!cairn_pass_visits_points(self->program, pass))
            continue;
        for (int64_t chunk = 0; chunk < self->machine.tiling->chunks; chunk++) {
            run_chunk(self, pass, chunk);
            for (int i = 0; i < self->program->length; i++)
                if (reduces_in(&self->program->instructions[i], pass))
                    add_chunk(self, i, chunk_result_of(self, &self->program->instructions[i]),
                              chunk == 0);
        }
    }
}

static void *partial_of(const job *shared, const cairn_instruction *reduce, int64_t group,
                        int64_t chunk) {
    const cairn_tiling *tiling = shared->tiling;
    int64_t index = (reduce->slot * tiling->units + group) * tiling->chunks + chunk;
    return shared->partials + index * tiling->row_pitch;
}

/* Each thread works the per-row values out again, from the partial results of earlier passes. */
static void catch_up(sweep *self, const job *shared, int64_t group, bool stores) {
    enter_group(self, group);
    for (int pass = 0; pass <= shared->pass; pass++) {
        run_row_steps(self, pass, stores);
        for (int i = 0; pass < shared->pass && i < self->program->length; i++) {
            const cairn_instruction *reduce = &self->program->instructions[i];
            for (int64_t chunk = 0; reduces_in(reduce, pass) && chunk < shared->tiling->chunks;
                 chunk++)
                add_chunk(self, i, partial_of(shared, reduce, group, chunk), chunk == 0);
        }
    }
}

static void run_split_pass(sweep *self, const job *shared, int64_t begin, int64_t end) {
    bool last_pass = shared->pass == self->program->pass_count - 1;
    bool point_work = cairn_pass_visits_points(self->program, shared->pass);
    for (int64_t unit = begin; unit < end; unit++) {
        int64_t group = unit / shared->chunks;
        int64_t chunk = shared->first_chunk + unit % shared->chunks;
        if (chunk == shared->first_chunk || (unit == begin && point_work))
            catch_up(self, shared, group, last_pass && chunk == 0);
        if (!point_work)
            continue;
        run_chunk(self, shared->pass, chunk);
        for (int i = 0; i < self->program->length; i++) {
            const cairn_instruction *reduce = &self->program->instructions[i];
            if (reduces_in(reduce, shared->pass))
                memcpy(partial_of(shared, reduce, group, chunk), chunk_result_of(self, reduce),
                       (size_t)self->rows * sizeof(cairn_word));
        }
    }
}

static const cairn_failure no_registers = {CAIRN_OUT_OF_MEMORY,
                                           "out of host memory for a thread's registers"};

static void run_task(void *context, int64_t task, int worker) {
    (void)worker;
    job *shared = context;
    const cairn_tiling *tiling = shared->tiling;
    char *registers = cairn_own_registers();
    if (!registers) {
        atomic_store(&shared->failure, &no_registers);
        return;
    }
    sweep self;
    cairn_machine_start(&self.machine, shared->op, tiling, registers);
    self.program = shared->op->kernel.program;
    self.across = tiling->sweep == CAIRN_REDUCE_ACROSS;
    self.length = self.across ? tiling->across : tiling->down;
    self.rows = 0;
    int64_t units = tiling->units * (tiling->split ? shared->chunks : 1);
    int64_t begin = cairn_task_start(units, task, shared->tasks);
    int64_t end = cairn_task_start(units, task + 1, shared->tasks);
    if (tiling->sweep == CAIRN_POINTWISE) {
        run_pointwise(&self.machine, begin, end);
    } else if (tiling->split) {
        run_split_pass(&self, shared, begin, end);
    } else {
        for (int64_t group = begin; group < end; group++) {
            enter_group(&self, group);
            if (tiling->script ? tiling->script->whole_rows : cairn_rows_fit_tile(tiling))
                run_short_rows(&self);
            else
                run_long_rows(&self);
        }
    }
    if (self.machine.failure)
        atomic_store(&shared->failure, self.machine.failure);
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    const cairn_tiling *tiling = launch;
    job shared = {.op = op,
                  .tiling = tiling,
                  .partials = workspace,
                  .chunks = tiling->chunks,
                  .tasks = tiling->tasks};
    int passes = tiling->split ? op->kernel.program->pass_count : 1;
    for (; tiling->units > 0 && shared.pass < passes; shared.pass++)
        cairn_thread_pool_run(tiling->tasks, run_task, &shared);
    return cairn_status_of_failure(op, atomic_load(&shared.failure));
}

static int stride_class(int64_t stride) {
    return stride == 0 || stride == 1 ? (int)stride : 2;
}

/* Generated code depends on the sweep, and on whether each operand's innermost stride is 0 or 1. */
static bool takes_same_code(const cairn_op *op, const cairn_tiling *a, const cairn_tiling *b) {
    bool same = a->sweep == b->sweep && (a->across_axes == 1) == (b->across_axes == 1);
    for (int i = 0; same && i < op->operand_count; i++)
        same = stride_class(a->axes[0].strides[i]) == stride_class(b->axes[0].strides[i]);
    return same;
}

static void prepare_tile(cairn_job *tile, const cairn_job *whole) {
    const cairn_tiling *model = whole->launch;
    const cairn_schedule *script = model->script;
    cairn_tiling *tiling = tile->launch;
    cairn_tiling_arrange(&tile->op, model->is_epilogue, tiling);
    if (script && takes_same_code(&tile->op, model, tiling)) {
        tiling->script = script;
        tile->op.kernel.program = script->program;
        tile->workspace = cairn_tiling_cut(&tile->op, tiling);
        if (!script->whole_rows || cairn_rows_fit_tile(tiling))
            return;
        tiling->script = NULL;
    }
    if (script)
        tile->op.kernel.program = script->source;
    tile->workspace = cairn_tiling_cut(&tile->op, tiling);
}

/* The units are the chunks of the reduction's order. A pass that visits no points does its rows'
 * work with the first of them. */
static void plan_split(const cairn_job *whole, cairn_split *out) {
    const cairn_op *op = &whole->op;
    *out = (cairn_split){.unit = op->kernel.order.chunk,
                         .partials = cairn_tiling_partials_size(op, whole->launch),
                         .sweep_count = op->kernel.program->pass_count};
    for (int pass = 0; pass < out->sweep_count; pass++) {
        out->sweeps[pass].operands = UINT32_MAX;
        out->sweeps[pass].is_first_only = !cairn_pass_visits_points(op->kernel.program, pass);
    }
}

static cairn_status run_split(const cairn_job *whole, cairn_split_range range, void *partials,
                              void *workspace) {
    (void)workspace;
    cairn_tiling *tiling = whole->launch;
    double cost = tiling->nanoseconds * (double)range.count / (double)tiling->chunks;
    int64_t tasks = cairn_thread_pool_task_count(tiling->units * range.count, cost);
    job shared = {&whole->op, tiling, partials, range.sweep, range.first, range.count, tasks, NULL};
    tiling->split = true;
    cairn_thread_pool_run(tasks, run_task, &shared);
    return cairn_status_of_failure(&whole->op, atomic_load(&shared.failure));
}

const cairn_failure *cairn_kernel_run_task(const cairn_op *op, const void *launch, int64_t task) {
    const cairn_tiling *tiling = launch;
    job alone = {.op = op, .tiling = tiling, .chunks = tiling->chunks, .tasks = tiling->tasks};
    run_task(&alone, task, 0);
    return atomic_load(&alone.failure);
}

const cairn_failure *cairn_kernel_run_block(const cairn_op *op, const void *launch, int64_t top,
                                            int64_t left, int64_t rows, int64_t columns) {
    const cairn_tiling *tiling = launch;
    char *registers = cairn_own_registers();
    if (!registers)
        return &no_registers;
    cairn_machine machine;
    cairn_machine_start(&machine, op, tiling, registers);
    int64_t width = cairn_min(columns, tiling->tile_across);
    int64_t height = tiling->tile_down * tiling->tile_across / width;
    for (int64_t row = 0; row < rows; row += height)
        for (int64_t column = 0; column < columns; column += width)
            run_tile(&machine, (cairn_tile){top + row, cairn_min(height, rows - row), left + column,
                                            cairn_min(width, columns - column)});
    return machine.failure;
}

bool cairn_cpu_run_short(const cairn_op *op, int64_t points) {
    char *registers = cairn_own_registers();
    if (!registers)
        return false;
    cairn_tiling tiling;
    tiling.sweep = CAIRN_POINTWISE;
    tiling.across_axes = tiling.down_axes = 0;
    tiling.tile_across = points;
    tiling.tile_down = 1;
    tiling.point_pitch = cairn_round_up(points * op->kernel.program->point_bytes, CAIRN_CACHE_LINE);
    tiling.row_pitch = 0;
    cairn_machine machine;
    uint64_t mode = cairn_os_enter_default_float_mode();
    cairn_machine_start(&machine, op, &tiling, registers);
    cairn_machine_run_points(&machine);
    cairn_os_restore_float_mode(mode);
    cairn_count_one(CAIRN_COUNT_LAUNCHES);
    return true;
}

const cairn_executor cairn_kernel_executor = {.launch_size = cairn_tiling_size,
                                              .prepare = cairn_tiling_choose,
                                              .run = run,
                                              .prepare_tile = prepare_tile,
                                              .plan_split = plan_split,
                                              .run_split = run_split};
