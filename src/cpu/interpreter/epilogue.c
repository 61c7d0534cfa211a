#include "cpu/interpreter/epilogue.h"

#include "cpu/interpreter/interpreter.h"
#include "cpu/interpreter/machine.h"

/* The schedule's loop, if that is all of it, and it needs no index and no block of registers. */
static const cairn_action *only_loop(const cairn_op *op, const cairn_schedule *schedule) {
    const cairn_action *loop = schedule ? schedule->actions : NULL;
    if (!loop || loop->kind != CAIRN_RUN_LOOP ||
        cairn_schedule_length(schedule) != 1 + loop->arg_count ||
        loop->arg_count > CAIRN_MAX_DIRECT_ARGUMENTS ||
        op->kernel.program->registers[CAIRN_PER_POINT] > 0)
        return NULL;
    for (int i = 0; i < op->operand_count; i++)
        if (!cairn_op_has(op, i))
            return NULL;
    return loop;
}

void cairn_epilogue_begin(cairn_epilogue *self, const cairn_job *job) {
    self->job = job;
    self->code = NULL;
    atomic_init(&self->failure, NULL);
    const cairn_blocking *blocking = job ? job->launch : NULL;
    const cairn_action *loop = job ? only_loop(&job->op, blocking->schedule) : NULL;
    if (!loop)
        return;
    cairn_machine machine;
    cairn_machine_start(&machine, &job->op, blocking, (char *)self->values);
    self->code = (cairn_loop_code)atomic_load_explicit(&loop->routine->code, memory_order_relaxed);
    self->is_flat = blocking->down_axes == 1;
    self->argument_count = loop->arg_count;
    for (int i = 0; i < loop->arg_count; i++) {
        int position = loop[1 + i].position;
        const cairn_instruction *transfer = &job->op.kernel.program->instructions[position];
        struct cairn_epilogue_argument *own = &self->arguments[i];
        if (loop[1 + i].kind != CAIRN_ARG_OPERAND) {
            *own = (struct cairn_epilogue_argument){.first.at = machine.values[position]};
            continue;
        }
        own->operand = transfer->number;
        own->bytes = (int)cairn_dtype_bytes(transfer->detail);
        own->first = (cairn_loop_argument){machine.data[own->operand],
                                           blocking->axes[1].strides[own->operand],
                                           blocking->axes[0].strides[own->operand]};
        self->is_flat &= own->first.down == own->first.across * blocking->across;
    }
}

/* Calls the loop once for each run of rows that are evenly spaced in every operand. */
static void call_directly(const cairn_epilogue *self, int64_t top, int64_t left, int64_t rows,
                          int64_t columns) {
    const cairn_blocking *blocking = self->job->launch;
    const int down_axes = blocking->down_axes;
    cairn_loop_argument arguments[CAIRN_MAX_DIRECT_ARGUMENTS];
    for (int64_t end = top + rows, height = rows; top < end; top += height) {
        for (int i = 0; i < self->argument_count; i++) {
            const struct cairn_epilogue_argument *own = &self->arguments[i];
            int64_t row = down_axes == 1 ? top * own->first.down
                                         : cairn_locate(&blocking->axes[1], down_axes, own->operand,
                                                        top, &height);
            arguments[i] = own->first;
            arguments[i].at += (row + left * own->first.across) * own->bytes;
        }
        height = cairn_min(height, end - top);
        if (self->is_flat && columns == blocking->across)
            self->code(arguments, 1, height * columns, true, true);
        else
            self->code(arguments, height, columns, true, true);
    }
}

void cairn_epilogue_run(cairn_epilogue *self, int64_t top, int64_t left, int64_t rows,
                        int64_t columns) {
    if (self->code) {
        call_directly(self, top, left, rows, columns);
    } else if (self->job) {
        const cairn_failure *failure =
            cairn_kernel_run_epilogue(&self->job->op, self->job->launch, top, left, rows, columns);
        if (failure)
            atomic_store(&self->failure, failure);
    }
}

static void run_from_corner(void *context, int64_t top, int64_t left, int64_t rows,
                            int64_t columns) {
    const cairn_epilogue_corner *corner = context;
    if (corner->is_transposed) // NOLINTNEXTLINE(readability-suspicious-call-argument)
        cairn_epilogue_run(corner->epilogue, corner->top + left, corner->left + top, columns, rows);
    else
        cairn_epilogue_run(corner->epilogue, corner->top + top, corner->left + left, rows, columns);
}

void cairn_epilogue_attach(cairn_epilogue_corner *corner, cairn_gemm *gemm) {
    gemm->written = corner->epilogue->job ? run_from_corner : NULL;
    gemm->context = corner;
}
