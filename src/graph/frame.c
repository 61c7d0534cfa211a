#include "graph/frame.h"

#include "ir/validity.h"

static void lay_out(cairn_frame *frame, void *const *buffers) {
    const cairn_executable *executable = frame->executable;
    const cairn_trace *code = &executable->plan.code;
    cairn_buffer *temporary = frame->temporaries;
    for (int slot = 0; slot < executable->source->slot_count; slot++) {
        const cairn_slot *own = &executable->source->slots[slot];
        if (own->kind == CAIRN_SLOT_EXTERNAL)
            frame->slots[slot].buffer = buffers[slot];
        if (executable->plan.slots[slot].arena_offset < 0)
            continue;
        *temporary = (cairn_buffer){.size = own->size, .home = CAIRN_HOME_DEVICE, .slot = slot};
        frame->slots[slot].buffer = temporary++;
    }
    for (int i = 0; i < code->operand_count; i++) {
        frame->operands[i] = code->operands[i].operand;
        if (code->operands[i].slot != CAIRN_NO_SLOT)
            frame->operands[i].tensor.buffer = frame->slots[code->operands[i].slot].buffer;
    }
    for (int i = 0; i < code->op_count; i++) {
        frame->jobs[i] = executable->jobs[i];
        frame->jobs[i].op.operands = &frame->operands[code->ops[i].first_operand];
    }
}

cairn_status cairn_frame_create(const cairn_executable *executable, void *const *buffers,
                                cairn_frame **out) {
    const cairn_trace *code = &executable->plan.code;
    size_t slots = (size_t)executable->source->slot_count;
    size_t temporaries = 0;
    for (size_t slot = 0; slot < slots; slot++)
        temporaries += executable->plan.slots[slot].arena_offset >= 0;
    cairn_frame *frame =
        calloc(1, sizeof *frame + (size_t)code->op_count * sizeof(cairn_job) +
                      (size_t)code->operand_count * sizeof(cairn_operand) +
                      slots * sizeof(cairn_binding) + temporaries * sizeof(cairn_buffer));
    if (!frame)
        return CAIRN_NO_HEAP("a graph's frame");
    frame->executable = executable;
    frame->jobs = (cairn_job *)(frame + 1);
    frame->operands = (cairn_operand *)(frame->jobs + code->op_count);
    frame->slots = (cairn_binding *)(frame->operands + code->operand_count);
    frame->temporaries = (cairn_buffer *)(frame->slots + slots);
    frame->temporary_count = (int)temporaries;
    lay_out(frame, buffers);
    *out = frame;
    return CAIRN_OK;
}

void cairn_frame_destroy(cairn_frame *frame) {
    for (int i = 0; i < frame->temporary_count; i++)
        cairn_poison_free(atomic_load(&frame->temporaries[i].poison));
    free(frame);
}

static void place_temporaries(cairn_frame *frame, char *arena, struct cairn_paged *arena_pages) {
    for (int i = 0; i < frame->temporary_count; i++) {
        cairn_buffer *buffer = &frame->temporaries[i];
        buffer->data =
            arena ? arena + frame->executable->plan.slots[buffer->slot].arena_offset : NULL;
        buffer->paged = arena_pages;
        cairn_poison_free(atomic_exchange(&buffer->poison, NULL));
    }
    frame->arena = arena;
    frame->arena_pages = arena_pages;
    frame->has_poison = false;
}

void cairn_frame_bind(cairn_frame *frame, const cairn_binding *arguments, char *arena,
                      struct cairn_paged *arena_pages) {
    const cairn_executable *executable = frame->executable;
    if (arena != frame->arena || arena_pages != frame->arena_pages || frame->has_poison)
        place_temporaries(frame, arena, arena_pages);
    for (int i = 0; arguments && i < executable->shared_slot_count; i++) {
        const cairn_slot *own = &executable->source->slots[executable->shared_slots[i]];
        if (own->kind == CAIRN_SLOT_PARAMETER)
            frame->slots[executable->shared_slots[i]] = arguments[own->parameter];
    }
    for (int i = 0; i < executable->parameter_use_count; i++) {
        int number = executable->parameter_uses[i];
        const cairn_traced_operand *traced = &executable->plan.code.operands[number];
        const cairn_binding *binding = &frame->slots[traced->slot];
        cairn_tensor *view = &frame->operands[number].tensor;
        view->buffer = binding->buffer;
        view->offset = traced->operand.tensor.offset;
        if (binding->shift != 0 && cairn_view_count(view) > 0)
            view->offset += binding->shift / cairn_dtype_bytes(view->dtype);
    }
}
