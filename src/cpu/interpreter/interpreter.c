/* Runs a kernel op block by block, and reduces its rows in the op's reduction order. A row that
 * does not fit a block takes several sweeps, one for each level of dependent reductions, and is
 * accumulated in chunks. When rows are split, threads share each row's chunks. */
#include <string.h>

#include "base/os.h"
#include "base/process.h"
#include "cpu/interpreter/generated.h"
#include "cpu/interpreter/idioms.h"
#include "cpu/interpreter/interpreter.h"
#include "cpu/interpreter/machine.h"
#include "cpu/interpreter/registers.h"
#include "cpu/interpreter/schedule.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"

typedef struct job {
    const cairn_op *op;
    const cairn_blocking *blocking;
    char *partials; /* of split rows: a per-row register for each reduction, group and chunk */
    int sweep;      /* the current one, when rows are split */
    int64_t first_chunk, chunks; /* the range of each row's chunks to run now */
    int64_t tasks;
    _Atomic(const cairn_failure *) failure;
} job;

/* One thread's work on one group of rows. */
typedef struct row_group {
    cairn_machine machine;
    const cairn_program *program;
    bool across, has_idiom;
    cairn_sums_idiom idiom;
    int64_t rows, length;
    cairn_word lanes[CAIRN_MAX_REDUCTIONS][CAIRN_REDUCTION_LANES]; /* of a row that spans blocks */
} row_group;

static void run_block(cairn_machine *machine, cairn_kernel_block block) {
    machine->blocks[CAIRN_PER_POINT] = block;
    if (machine->blocking->schedule)
        cairn_run_schedule(machine, 0, NULL, true, true);
    else
        cairn_machine_run_points(machine);
}

static void run_pointwise(cairn_machine *machine, int64_t begin, int64_t end) {
    const cairn_blocking *blocking = machine->blocking;
    int64_t blocks_across = cairn_ceil_div(blocking->across, blocking->block_across);
    int64_t top = begin / blocks_across * blocking->block_down;
    int64_t left = begin % blocks_across * blocking->block_across;
    for (int64_t unit = begin; unit < end; unit++) {
        run_block(machine, (cairn_kernel_block){
                               top, cairn_min(blocking->block_down, blocking->down - top), left,
                               cairn_min(blocking->block_across, blocking->across - left)});
        left += blocking->block_across;
        if (left >= blocking->across) {
            left = 0;
            top += blocking->block_down;
        }
    }
}

static void enter_group(row_group *self, int64_t group) {
    const cairn_blocking *blocking = self->machine.blocking;
    int64_t size = self->across ? blocking->block_down : blocking->block_across;
    int64_t line = self->across ? blocking->down : blocking->line;
    int64_t groups = cairn_ceil_div(line, size);
    int64_t start = (group < groups ? group : group % groups) * size;
    int64_t first = start + (group < groups ? 0 : group / groups * line);
    self->rows = cairn_min(size, line - start);
    self->machine.blocks[CAIRN_PER_ROW] = self->across
                                              ? (cairn_kernel_block){first, self->rows, 0, 1}
                                              : (cairn_kernel_block){0, 1, first, self->rows};
}

static void enter_span(row_group *self, int64_t start, int64_t length) {
    cairn_kernel_block block = self->machine.blocks[CAIRN_PER_ROW];
    *(self->across ? &block.left : &block.top) = start;
    *(self->across ? &block.width : &block.height) = length;
    self->machine.blocks[CAIRN_PER_POINT] = block;
}

static int64_t longest_span(const row_group *self) {
    return self->across ? self->machine.blocking->block_across : self->machine.blocking->block_down;
}

static cairn_word *total_of(row_group *self, int position) {
    cairn_word *total =
        cairn_register(&self->machine, CAIRN_PER_ROW, self->program->instructions[position].reg);
    self->machine.values[position] = total;
    return total;
}

static cairn_word *chunk_result_of(const row_group *self, const cairn_instruction *reduce) {
    return cairn_register(&self->machine, CAIRN_PER_ROW,
                          self->program->registers[CAIRN_PER_ROW] + reduce->number);
}

/* Consecutive rows of the block go to consecutive lanes, so each run of them is one flat step. */
static void add_to_lanes_down(const row_group *self, const cairn_instruction *reduce) {
    const cairn_kernel_block *block = &self->machine.blocks[CAIRN_PER_POINT];
    const char *values = self->machine.values[reduce->arguments[0]];
    cairn_type type = self->program->instructions[reduce->arguments[0]].type;
    for (int64_t row = 0, height = 0; row < block->height; row += height) {
        int64_t lane = (block->top + row) % CAIRN_REDUCTION_LANES;
        height = cairn_min(CAIRN_REDUCTION_LANES - lane, block->height - row);
        cairn_cpu_isa->reductions->down[reduce->detail][type](
            cairn_lanes_down(&self->machine, reduce) + lane * block->width, false,
            values + row * block->width * cairn_type_bytes(type), 1, height * block->width);
    }
}

static void reduce_block(row_group *self, const cairn_instruction *reduce, cairn_word *results,
                         bool first, bool last) {
    const cairn_kernel_block *block = &self->machine.blocks[CAIRN_PER_POINT];
    const void *values = self->machine.values[reduce->arguments[0]];
    cairn_type type = self->program->instructions[reduce->arguments[0]].type;
    const cairn_reductions *reductions = cairn_cpu_isa->reductions;
    if (self->across) {
        reductions->across[reduce->detail][type](last ? results : NULL, self->lanes[reduce->number],
                                                 first, values, block->height, block->width);
    } else if (self->machine.blocking->lanes_down) {
        if (first)
            cairn_start_lanes_down(&self->machine, reduce);
        add_to_lanes_down(self, reduce);
        if (last)
            cairn_end_lanes_down(&self->machine, reduce, results);
    } else {
        reductions->down[reduce->detail][type](results, first, values, block->height, block->width);
    }
}

/* The rows fit one block, so one sweep computes every value once. */
static void run_short_rows(row_group *self) {
    enter_span(self, 0, self->length);
    if (self->machine.blocking->schedule) {
        cairn_run_schedule(&self->machine, 0, self->lanes, true, true);
        return;
    }
    for (int i = 0; i < self->program->length; i++) {
        const cairn_instruction *instruction = &self->program->instructions[i];
        if (instruction->primitive == CAIRN_P_REDUCE)
            reduce_block(self, instruction, total_of(self, i), true, true);
        else if (instruction->level != CAIRN_PER_OP && !instruction->invariant)
            cairn_machine_step(&self->machine, i);
    }
}

/* Leaves the chunk's result for each of the sweep's reductions in its spare register. */
static void run_chunk(row_group *self, int sweep, int64_t chunk) {
    int64_t begin = chunk * self->machine.op->kernel.order.chunk;
    int64_t end = cairn_min(begin + self->machine.op->kernel.order.chunk, self->length);
    if (self->has_idiom) {
        const cairn_kernel_block *group = &self->machine.blocks[CAIRN_PER_ROW];
        double *const sums[] = {&chunk_result_of(self, self->idiom.reductions[0])->real,
                                &chunk_result_of(self, self->idiom.reductions[1])->real};
        cairn_run_sums_idiom(self->machine.op, self->machine.blocking, &self->idiom, sums,
                             self->across ? group->top : group->left, self->rows, begin, end);
        return;
    }
    for (int64_t start = begin; start < end; start += longest_span(self)) {
        int64_t length = cairn_min(longest_span(self), end - start);
        enter_span(self, start, length);
        if (self->machine.blocking->schedule) {
            cairn_run_schedule(&self->machine, sweep, self->lanes, start == begin,
                               start + length == end);
            continue;
        }
        for (int i = 0; i < self->program->length; i++) {
            const cairn_instruction *instruction = &self->program->instructions[i];
            if (!(instruction->sweeps >> sweep & 1) || instruction->invariant)
                continue;
            if (instruction->primitive == CAIRN_P_REDUCE)
                reduce_block(self, instruction, chunk_result_of(self, instruction), start == begin,
                             start + length == end);
            else
                cairn_machine_step(&self->machine, i);
        }
    }
}

static bool reduces_in(const cairn_instruction *instruction, int sweep) {
    return instruction->primitive == CAIRN_P_REDUCE && instruction->depth == sweep + 1;
}

static void add_chunk(row_group *self, int position, const void *result, bool first) {
    const cairn_instruction *reduce = &self->program->instructions[position];
    if (first)
        memcpy(total_of(self, position), result, (size_t)self->rows * sizeof(cairn_word));
    else
        cairn_cpu_isa->reductions->down[reduce->detail][reduce->type](total_of(self, position),
                                                                      false, result, 1, self->rows);
}

/* Computes the per-row values that depend only on the reductions of earlier sweeps. */
static void run_row_steps(row_group *self, int sweep, bool stores) {
    for (int i = 0; i < self->program->length; i++) {
        const cairn_instruction *instruction = &self->program->instructions[i];
        if (instruction->level == CAIRN_PER_ROW && instruction->depth == sweep &&
            instruction->primitive != CAIRN_P_REDUCE &&
            (stores || instruction->primitive != CAIRN_P_STORE))
            cairn_machine_step(&self->machine, i);
    }
}

static void run_long_rows(row_group *self) {
    for (int sweep = 0; sweep < self->program->sweep_count; sweep++) {
        run_row_steps(self, sweep, true);
        if (!cairn_sweep_visits_points(self->program, sweep))
            continue;
        for (int64_t chunk = 0; chunk < self->machine.blocking->chunks; chunk++) {
            run_chunk(self, sweep, chunk);
            for (int i = 0; i < self->program->length; i++)
                if (reduces_in(&self->program->instructions[i], sweep))
                    add_chunk(self, i, chunk_result_of(self, &self->program->instructions[i]),
                              chunk == 0);
        }
    }
}

static void *partial_of(const job *shared, const cairn_instruction *reduce, int64_t group,
                        int64_t chunk) {
    const cairn_blocking *blocking = shared->blocking;
    int64_t index = (reduce->number * blocking->units + group) * blocking->chunks + chunk;
    return shared->partials + index * blocking->row_pitch;
}

/* Each thread recomputes the per-row values from the partial results of earlier sweeps. */
static void restore_row_values(row_group *self, const job *shared, int64_t group, bool stores) {
    enter_group(self, group);
    for (int sweep = 0; sweep <= shared->sweep; sweep++) {
        run_row_steps(self, sweep, stores);
        for (int i = 0; sweep < shared->sweep && i < self->program->length; i++) {
            const cairn_instruction *reduce = &self->program->instructions[i];
            for (int64_t chunk = 0; reduces_in(reduce, sweep) && chunk < shared->blocking->chunks;
                 chunk++)
                add_chunk(self, i, partial_of(shared, reduce, group, chunk), chunk == 0);
        }
    }
}

static void run_split_sweep(row_group *self, const job *shared, int64_t begin, int64_t end) {
    bool last_sweep = shared->sweep == self->program->sweep_count - 1;
    bool point_work = cairn_sweep_visits_points(self->program, shared->sweep);
    for (int64_t unit = begin; unit < end; unit++) {
        int64_t group = unit / shared->chunks;
        int64_t chunk = shared->first_chunk + unit % shared->chunks;
        if (chunk == shared->first_chunk || (unit == begin && point_work))
            restore_row_values(self, shared, group, last_sweep && chunk == 0);
        if (!point_work)
            continue;
        run_chunk(self, shared->sweep, chunk);
        for (int i = 0; i < self->program->length; i++) {
            const cairn_instruction *reduce = &self->program->instructions[i];
            if (reduces_in(reduce, shared->sweep))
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
    const cairn_blocking *blocking = shared->blocking;
    if (cairn_run_affine_idiom(shared->op, blocking, task, shared->tasks))
        return;
    char *registers = cairn_own_registers();
    if (!registers) {
        atomic_store(&shared->failure, &no_registers);
        return;
    }
    row_group self;
    cairn_machine_start(&self.machine, shared->op, blocking, registers);
    self.program = shared->op->kernel.program;
    self.across = blocking->traversal == CAIRN_REDUCE_ACROSS;
    self.length = self.across ? blocking->across : blocking->down;
    self.rows = 0;
    self.has_idiom = cairn_find_sums_idiom(shared->op, blocking, &self.idiom);
    int64_t units = blocking->units * (blocking->split ? shared->chunks : 1);
    int64_t begin = cairn_task_start(units, task, shared->tasks);
    int64_t end = cairn_task_start(units, task + 1, shared->tasks);
    if (blocking->traversal == CAIRN_POINTWISE) {
        run_pointwise(&self.machine, begin, end);
    } else if (blocking->split) {
        run_split_sweep(&self, shared, begin, end);
    } else {
        for (int64_t group = begin; group < end; group++) {
            enter_group(&self, group);
            if (blocking->schedule ? blocking->schedule->whole_rows
                                   : cairn_rows_fit_block(blocking) && !self.has_idiom)
                run_short_rows(&self);
            else
                run_long_rows(&self);
        }
    }
    if (self.machine.failure)
        atomic_store(&shared->failure, self.machine.failure);
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    const cairn_blocking *blocking = launch;
    job shared = {.op = op,
                  .blocking = blocking,
                  .partials = workspace,
                  .chunks = blocking->chunks,
                  .tasks = blocking->tasks};
    int sweeps = blocking->split ? op->kernel.program->sweep_count : 1;
    for (; blocking->units > 0 && shared.sweep < sweeps; shared.sweep++)
        cairn_thread_pool_run(blocking->tasks, run_task, &shared);
    return cairn_status_of_failure(op, atomic_load(&shared.failure));
}

static int stride_class(int64_t stride) {
    return stride == 0 || stride == 1 ? (int)stride : 2;
}

/* Generated code depends on the traversal, and on whether each operand's innermost stride is 0, 1
 * or something else. */
static bool takes_same_code(const cairn_op *op, const cairn_blocking *a, const cairn_blocking *b) {
    bool same = a->traversal == b->traversal &&
                cairn_has_one_stride_across(a) == cairn_has_one_stride_across(b);
    for (int i = 0; same && i < op->operand_count; i++)
        same = stride_class(a->axes[0].strides[i]) == stride_class(b->axes[0].strides[i]);
    return same;
}

static void prepare_tile(cairn_job *tile, const cairn_job *whole) {
    const cairn_blocking *model = whole->launch;
    const cairn_schedule *schedule = model->schedule;
    cairn_blocking *blocking = tile->launch;
    cairn_blocking_arrange(&tile->op, model->is_epilogue, blocking);
    if (schedule && takes_same_code(&tile->op, model, blocking)) {
        blocking->schedule = schedule;
        tile->op.kernel.program = schedule->program;
        tile->workspace = cairn_blocking_cut(&tile->op, blocking);
        if (!schedule->whole_rows || cairn_rows_fit_block(blocking))
            return;
        blocking->schedule = NULL;
    }
    if (schedule)
        tile->op.kernel.program = schedule->source;
    tile->workspace = cairn_blocking_cut(&tile->op, blocking);
}

/* The units are the chunks of the reduction order. A sweep with only per-row work does it along
 * with the first chunk. */
static void plan_split(const cairn_job *whole, cairn_split *out) {
    const cairn_op *op = &whole->op;
    *out = (cairn_split){.unit = op->kernel.order.chunk,
                         .partials = cairn_blocking_partials_size(op, whole->launch),
                         .sweep_count = op->kernel.program->sweep_count};
    for (int sweep = 0; sweep < out->sweep_count; sweep++) {
        out->sweeps[sweep].operands = UINT32_MAX;
        out->sweeps[sweep].is_first_only = !cairn_sweep_visits_points(op->kernel.program, sweep);
    }
}

static cairn_status run_split(const cairn_job *whole, cairn_split_range range, void *partials,
                              void *workspace) {
    (void)workspace;
    cairn_blocking *blocking = whole->launch;
    double cost = blocking->nanoseconds * (double)range.count / (double)blocking->chunks;
    int64_t tasks = cairn_thread_pool_task_count(blocking->units * range.count, cost);
    job shared = {&whole->op,  blocking,    partials, range.sweep,
                  range.first, range.count, tasks,    NULL};
    blocking->split = true;
    cairn_thread_pool_run(tasks, run_task, &shared);
    return cairn_status_of_failure(&whole->op, atomic_load(&shared.failure));
}

const cairn_failure *cairn_kernel_run_task(const cairn_op *op, const void *launch, int64_t task) {
    const cairn_blocking *blocking = launch;
    job alone = {
        .op = op, .blocking = blocking, .chunks = blocking->chunks, .tasks = blocking->tasks};
    run_task(&alone, task, 0);
    return atomic_load(&alone.failure);
}

const cairn_failure *cairn_kernel_run_epilogue(const cairn_op *op, const void *launch, int64_t top,
                                               int64_t left, int64_t rows, int64_t columns) {
    const cairn_blocking *blocking = launch;
    char *registers = cairn_own_registers();
    if (!registers)
        return &no_registers;
    cairn_machine machine;
    cairn_machine_start(&machine, op, blocking, registers);
    int64_t width = cairn_min(columns, blocking->block_across);
    int64_t height = blocking->block_down * blocking->block_across / width;
    for (int64_t row = 0; row < rows; row += height)
        for (int64_t column = 0; column < columns; column += width)
            run_block(&machine,
                      (cairn_kernel_block){top + row, cairn_min(height, rows - row), left + column,
                                           cairn_min(width, columns - column)});
    return machine.failure;
}

bool cairn_cpu_run_short(const cairn_op *op, int64_t points) {
    char *registers = cairn_own_registers();
    if (!registers)
        return false;
    cairn_blocking blocking;
    blocking.traversal = CAIRN_POINTWISE;
    blocking.across_axes = blocking.down_axes = blocking.lanes_down = 0;
    blocking.block_across = points;
    blocking.block_down = 1;
    blocking.point_pitch =
        cairn_round_up(points * op->kernel.program->point_bytes, CAIRN_CACHE_LINE);
    blocking.row_pitch = 0;
    cairn_machine machine;
    uint64_t mode = cairn_os_enter_default_float_mode();
    cairn_machine_start(&machine, op, &blocking, registers);
    cairn_machine_run_points(&machine);
    cairn_os_restore_float_mode(mode);
    cairn_count_one(CAIRN_COUNT_LAUNCHES);
    return true;
}

const cairn_executor cairn_kernel_executor = {.launch_size = cairn_blocking_size,
                                              .prepare = cairn_blocking_choose,
                                              .run = run,
                                              .prepare_tile = prepare_tile,
                                              .plan_split = plan_split,
                                              .run_split = run_split};
