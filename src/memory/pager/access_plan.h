/* A task's access_plan keeps its buffers' parts from ending before it has run, and tells the pager
 * which it will visit. The visits are only advice: they guide eviction and prefetch. */
#ifndef CAIRN_MEMORY_PAGER_ACCESS_PLAN_H
#define CAIRN_MEMORY_PAGER_ACCESS_PLAN_H

#include "memory/pager/working_set.h"

typedef struct cairn_access_plan cairn_access_plan;

/* Its task comes after that of every earlier access_plan. */
cairn_status cairn_access_plan_begin(cairn_access_plan **out);
uint64_t cairn_access_plan_task(const cairn_access_plan *access_plan);

cairn_status cairn_access_plan_keep(cairn_access_plan *access_plan, const cairn_buffer *buffer);

/* Adds the next piece of the task. It counts from when the access_plan is published, which is once.
 */
cairn_status cairn_access_plan_add(cairn_access_plan *access_plan, const cairn_working_set *needs);
void cairn_access_plan_publish(cairn_access_plan *access_plan);

/* The next piece has started. */
void cairn_access_plan_pass(cairn_access_plan *access_plan);

/* Accepts NULL. */
void cairn_access_plan_end(cairn_access_plan *access_plan);

#endif
