/* Decides how much of an op that runs in steps (cairn_steps) goes into each, by its pages. */
#ifndef CAIRN_TILER_ADMISSION_H
#define CAIRN_TILER_ADMISSION_H

#include "tiler/slicer.h"

/* Zero is its initial state. */
typedef struct cairn_admission {
    cairn_steps steps;
    cairn_working_set parts; /* of the step so far */
    cairn_working_set offered;
    int64_t most_pages;
    bool is_empty;
} cairn_admission;

/* Adds the operands that planning a step reads. */
void cairn_add_planning_operands(const cairn_op *op, cairn_working_set *set);

/* Starts a step, whose parts are so far those of `planning`. */
void cairn_begin_admission(cairn_admission *self, const cairn_working_set *planning);

void cairn_admission_clear(cairn_admission *self);

#endif
