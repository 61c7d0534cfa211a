/* What an op and a replay both need while the pager is on. */
#ifndef CAIRN_STREAM_PAGED_TASK_H
#define CAIRN_STREAM_PAGED_TASK_H

#include "stream/task.h"
#include "tiler/runner.h"

/* Zero is its initial state, in which it stays while the pager is off. */
typedef struct cairn_paged_work {
    cairn_access_plan *plan;
    cairn_tile_list tiles;
} cairn_paged_work;

/* `must_finish` says that a failure would lose data, even before the first write. */
cairn_tile_runner cairn_begin_paged_run(cairn_paged_work *work, const cairn_runner *runner,
                                        bool must_finish);

/* Passes a failure on. Otherwise it reports why the work ran past the budget, if it did. */
cairn_status cairn_end_paged_run(const cairn_tile_runner *tiles, const cairn_task *task,
                                 const cairn_runner *runner, cairn_status status);

void cairn_paged_work_clear(cairn_paged_work *work);

#endif
