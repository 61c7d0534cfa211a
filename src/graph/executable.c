#include "graph/executable.h"

#include "cpu/generate.h"

static cairn_status read_check(cairn_executable *self) {
    cairn_accuracy_check check;
    CAIRN_TRY(cairn_get_accuracy_check(&check));
    if (!check.is_on)
        return CAIRN_OK;
    self->check = malloc(sizeof check);
    if (!self->check)
        return CAIRN_NO_HEAP("the accuracy checker");
    *self->check = check;
    return CAIRN_OK;
}

/* Choosing a kernel needs only the operands' layouts, so any placeholder serves for all of them. */
static cairn_status prepare_jobs(cairn_executable *self, cairn_operand *operands) {
    const cairn_trace *code = &self->plan.code;
    cairn_buffer placeholder = {0};
    for (int i = 0; i < code->operand_count; i++) {
        int slot = code->operands[i].slot;
        operands[i] = code->operands[i].operand;
        if (slot == CAIRN_NO_SLOT)
            continue;
        if (self->source->slots[slot].size >= placeholder.size)
            placeholder = cairn_placeholder_for(self->source, slot);
        operands[i].tensor.buffer = &placeholder;
    }
    for (int i = 0; i < code->op_count; i++) {
        self->shares_state |= cairn_op_is(&code->ops[i].op, CAIRN_IS_HOST_CODE);
        self->jobs[i].op = code->ops[i].op;
        self->jobs[i].op.operands = &operands[code->ops[i].first_operand];
    }
    cairn_status status = cairn_cpu_prepare_plan(&self->plan, self->jobs);
    size_t workspace = 0;
    for (int i = 0; i < code->op_count; i++) {
        self->jobs[i].op.operands = NULL;
        workspace = self->jobs[i].workspace > workspace ? self->jobs[i].workspace : workspace;
    }
    self->workspace_offset =
        (size_t)cairn_round_up((int64_t)self->plan.arena_size, CAIRN_CACHE_LINE);
    self->memory_size = self->workspace_offset + workspace;
    return status;
}

static void index_slots(cairn_executable *self) {
    const cairn_slot *slots = self->source->slots;
    for (int slot = 0; slot < self->source->slot_count; slot++) {
        if (slots[slot].kind != CAIRN_SLOT_TEMPORARY)
            self->shared_slots[self->shared_slot_count++] = slot;
        self->shares_state |=
            slots[slot].kind == CAIRN_SLOT_EXTERNAL && self->plan.slots[slot].is_written;
    }
    for (int i = 0; i < self->plan.code.operand_count; i++) {
        int slot = self->plan.code.operands[i].slot;
        if (slot != CAIRN_NO_SLOT && slots[slot].kind == CAIRN_SLOT_PARAMETER)
            self->parameter_uses[self->parameter_use_count++] = i;
    }
}

static cairn_status build(cairn_executable *self) {
    CAIRN_TRY(read_check(self));
    CAIRN_TRY(cairn_compile(self->source, &self->plan));
    size_t operand_count = (size_t)self->plan.code.operand_count + 1;
    self->jobs = calloc((size_t)self->plan.code.op_count + 1, sizeof *self->jobs);
    self->shared_slots = calloc((size_t)self->source->slot_count + 1, sizeof(int));
    self->parameter_uses = calloc(operand_count, sizeof(int));
    cairn_operand *operands = calloc(operand_count, sizeof *operands);
    cairn_status status = self->jobs && self->shared_slots && self->parameter_uses && operands
                              ? prepare_jobs(self, operands)
                              : CAIRN_NO_HEAP("an executable");
    free(operands);
    if (status == CAIRN_OK)
        index_slots(self);
    return status;
}

cairn_status cairn_executable_create(const cairn_trace *source, cairn_executable **out) {
    cairn_executable *self = calloc(1, sizeof *self);
    if (!self)
        return CAIRN_NO_HEAP("an executable");
    self->source = source;
    cairn_status status = build(self);
    if (status == CAIRN_OK)
        *out = self;
    else
        cairn_executable_destroy(self);
    return status;
}

void cairn_executable_destroy(cairn_executable *executable) {
    if (!executable)
        return;
    for (int i = 0; executable->jobs && i < executable->plan.code.op_count; i++)
        free(executable->jobs[i].launch);
    cairn_plan_clear(&executable->plan);
    free(executable->jobs);
    free(executable->shared_slots);
    free(executable->parameter_uses);
    free(executable->check);
    free(executable);
}
