/* Memory planning: gives each temporary an offset in the arena, from its first use to its last. */
#include <string.h>

#include "base/heap.h"
#include "compiler/compilation.h"
#include "ir/footprint.h"

/* The heap allocator never touches its memory, so it can hand out offsets from a made-up
 * address. */
#define BASE ((uintptr_t)CAIRN_CACHE_LINE)
#define ADDRESS_SPACE ((size_t)1 << 61)

typedef struct lifetime {
    int last_step;
    int last_uses; /* how many nodes of that step use it */
    const cairn_node *last_node;
    cairn_block *block;
} lifetime;

typedef struct planner {
    cairn_compilation *work;
    lifetime *lifetimes;
    cairn_heap heap;
} planner;

static lifetime *lifetime_of(const planner *self, const cairn_operand *operand) {
    return &self->lifetimes[cairn_slot_of(operand)];
}

static void find_lifetimes(planner *self) {
    for (int step = 0; step < self->work->steps.count; step++) {
        for (const cairn_node *node = self->work->steps.items[step]; node; node = node->next) {
            for (int i = 0; i < node->op.operand_count; i++) {
                if (!cairn_is_temporary(&node->operands[i]))
                    continue;
                lifetime *life = lifetime_of(self, &node->operands[i]);
                /* An epilogue runs on each block as its matmul writes it, so the two are one
                 * use. */
                bool matmul = cairn_op_is(&node->op, CAIRN_IS_GEMM) &&
                              node->operands[i].access == CAIRN_WRITE;
                if (life->last_step != step)
                    life->last_uses = 0;
                if (!matmul) {
                    life->last_uses += life->last_node != node;
                    life->last_node = node;
                }
                life->last_step = step;
            }
        }
    }
}

static bool is_laid_out_like(const cairn_tensor *a, const cairn_tensor *b) {
    return a->buffer->size == b->buffer->size && a->offset == b->offset && a->dtype == b->dtype &&
           cairn_same_shape(a, b) &&
           memcmp(a->strides, b->strides, (size_t)a->rank * sizeof(int64_t)) == 0;
}

/* Finds an input whose memory `output` can take: this is its last use, and each point reads it just
 * where it writes `output`. That saves memory, and writes to lines already in the cache. An
 * epilogue prefers its GEMM's output, so that the launch writes one buffer. */
static lifetime *find_reusable_input(const planner *self, const cairn_node *node, int step,
                                     const cairn_operand *output) {
    const cairn_op *op = &node->op;
    if (!node->is_fusible || output->access != CAIRN_WRITE ||
        !cairn_view_fills_buffer(&output->tensor) ||
        cairn_view_count(&output->tensor) != cairn_shape_count(op->kernel.rank, op->kernel.shape))
        return NULL;
    const cairn_node *first = self->work->steps.items[step];
    lifetime *found = NULL;
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_operand *input = &op->operands[i];
        if (input->access != CAIRN_READ || !cairn_is_temporary(input))
            continue;
        lifetime *life = lifetime_of(self, input);
        bool fits = life->block && life->last_step == step && life->last_uses == 1 &&
                    is_laid_out_like(&input->tensor, &output->tensor);
        for (int j = 0; fits && j < op->operand_count; j++)
            fits = j == i || op->operands[j].tensor.buffer != input->tensor.buffer;
        if (fits && (!found || input->tensor.buffer == first->operands->tensor.buffer))
            found = life;
    }
    return found;
}

static cairn_status place(planner *self, const cairn_node *node, int step,
                          const cairn_operand *operand) {
    cairn_plan *plan = self->work->plan;
    cairn_planned_slot *slot = &plan->slots[cairn_slot_of(operand)];
    lifetime *life = lifetime_of(self, operand);
    lifetime *reused = find_reusable_input(self, node, step, operand);
    size_t size = (size_t)cairn_round_up(cairn_max((int64_t)operand->tensor.buffer->size, 1),
                                         CAIRN_CACHE_LINE);
    life->block = reused ? reused->block : cairn_heap_take(&self->heap, size);
    if (reused)
        reused->block = NULL;
    if (!life->block)
        return CAIRN_NO_HEAP("the compiler");
    slot->arena_offset = (int64_t)((uintptr_t)life->block->data - BASE);
    plan->arena_size =
        (size_t)cairn_max((int64_t)plan->arena_size, slot->arena_offset + (int64_t)size);
    return CAIRN_OK;
}

static void end_lifetime(lifetime *life) {
    if (life->block)
        cairn_heap_give_back(life->block);
    life->block = NULL;
}

static cairn_status place_step(planner *self, int step) {
    const cairn_node *first = self->work->steps.items[step];
    for (const cairn_node *node = first; node; node = node->next)
        for (int i = 0; i < node->op.operand_count; i++)
            if (cairn_is_temporary(&node->operands[i]) &&
                self->work->plan->slots[cairn_slot_of(&node->operands[i])].arena_offset < 0)
                CAIRN_TRY(place(self, node, step, &node->operands[i]));
    for (const cairn_node *node = first; node; node = node->next)
        for (int i = 0; i < node->op.operand_count; i++)
            if (cairn_is_temporary(&node->operands[i]) &&
                lifetime_of(self, &node->operands[i])->last_step == step)
                end_lifetime(lifetime_of(self, &node->operands[i]));
    return CAIRN_OK;
}

cairn_status cairn_plan_memory(cairn_compilation *work) {
    planner self = {.work = work, .lifetimes = cairn_for_slots(work, sizeof(lifetime))};
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (!self.lifetimes || !cairn_heap_add_segment(&self.heap, (char *)BASE, ADDRESS_SPACE)) {
        free(self.lifetimes);
        return CAIRN_NO_HEAP("the compiler");
    }
    find_lifetimes(&self);
    cairn_status status = CAIRN_OK;
    for (int step = 0; step < work->steps.count && status == CAIRN_OK; step++)
        status = place_step(&self, step);
    for (int i = 0; i < work->source->slot_count; i++)
        end_lifetime(&self.lifetimes[i]);
    cairn_block *whole = NULL;
    cairn_heap_remove_idle(&self.heap, &whole);
    free(whole);
    free(self.lifetimes);
    return status;
}
