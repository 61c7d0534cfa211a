/* An access plan tells the pager which parts a queued task will use, tile by tile, and keeps its
 * buffers' records alive until it has run. Each planned use is a **visit**. Visits are only advice:
 * they guide eviction and prefetch. */
#ifndef CAIRN_MEMORY_PAGER_ACCESS_PLAN_H
#define CAIRN_MEMORY_PAGER_ACCESS_PLAN_H

#include "memory/pager/working_set.h"

typedef struct cairn_access_plan cairn_access_plan;

/* Gives the plan the next task number, so plans must begin in the order that their tasks run. */
cairn_status cairn_access_plan_begin(cairn_access_plan **out);

/* For the visits of the outer plan's next tile that are known only once it runs. It must end before
 * that tile is passed. */
cairn_status cairn_access_plan_begin_within(cairn_access_plan *outer, cairn_access_plan **out);

uint64_t cairn_access_plan_task(const cairn_access_plan *plan);

cairn_status cairn_access_plan_keep(cairn_access_plan *plan, const cairn_buffer *buffer);

/* Adds the task's next tile. The pager sees the tiles once the plan is published, which happens
 * once. */
cairn_status cairn_access_plan_add(cairn_access_plan *plan, const cairn_working_set *set);
void cairn_access_plan_publish(cairn_access_plan *plan);

/* Says that the next tile has started, so that its visits are no longer ahead. */
void cairn_access_plan_pass(cairn_access_plan *plan);

/* Accepts NULL. */
void cairn_access_plan_end(cairn_access_plan *plan);

#endif
