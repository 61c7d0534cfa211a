#include "tiler/admission.h"

#include "ir/paged_attention.h"
#include "memory/pager/holds.h"
#include "memory/pager/pager.h"

/* Beyond those for planning. It is work enough for many threads, and keeps the sets small. */
enum { MOST_STEP_PAGES = 64 };

void cairn_add_planning_operands(const cairn_op *op, cairn_working_set *set) {
    for (int i = CAIRN_PAGED_TABLE; i <= CAIRN_PAGED_KEY_ENDS; i++)
        if (cairn_op_has(op, i))
            cairn_working_set_add(set, cairn_op_tensor(op, i), CAIRN_READ);
}

/* A step writes only some of an output's part, so the rest must be loaded. */
static void touch(cairn_steps *steps, const cairn_operand *slice) {
    cairn_working_set_add(&((cairn_admission *)steps)->offered, &slice->tensor,
                          slice->access | CAIRN_READ);
}

/* If the heap runs out, the set says so when it is held. */
static bool admit(cairn_steps *steps) {
    cairn_admission *self = (cairn_admission *)steps;
    cairn_working_set_join(&self->offered, &self->parts);
    const bool fits = cairn_working_set_settle(&self->offered) == CAIRN_OK &&
                      cairn_unpinned_pages(&self->offered) <= self->most_pages;
    const bool is_admitted = fits || self->is_empty;
    if (is_admitted) {
        const cairn_working_set earlier = self->parts;
        self->parts = self->offered;
        self->offered = earlier;
    }
    cairn_working_set_reset(&self->offered);
    self->is_empty = false;
    return is_admitted;
}

void cairn_begin_admission(cairn_admission *self, const cairn_working_set *planning) {
    self->steps.touch = touch;
    self->steps.admit = admit;
    self->most_pages =
        cairn_min(cairn_unpinned_pages(planning) + MOST_STEP_PAGES, cairn_pager_capacity() * 3 / 4);
    self->is_empty = true;
    cairn_working_set_reset(&self->parts);
    cairn_working_set_join(&self->parts, planning);
}

void cairn_admission_clear(cairn_admission *self) {
    cairn_working_set_clear(&self->parts);
    cairn_working_set_clear(&self->offered);
}
