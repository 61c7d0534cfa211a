#include "stream/paged_task.h"

cairn_tile_runner cairn_begin_paged_run(cairn_paged_work *work, const cairn_runner *runner,
                                        bool must_finish) {
    work->tiles.scratch = runner->workspace;
    return (cairn_tile_runner){.list = &work->tiles,
                               .plan = work->plan,
                               .scratch = runner->workspace,
                               .policy = {.task = cairn_access_plan_task(work->plan),
                                          .may_overrun = must_finish,
                                          .timeline = runner->timeline}};
}

cairn_status cairn_end_paged_run(const cairn_tile_runner *tiles, const cairn_task *task,
                                 const cairn_runner *runner, cairn_status status) {
    const cairn_residency_policy *policy = &tiles->policy;
    if (policy->has_paused)
        cairn_drop_notice(&task->client->errors);
    if (status != CAIRN_OK || policy->deferred_error == CAIRN_OK)
        return status;
    cairn_set_error("%s", policy->message);
    if (!runner->was_queued)
        return policy->deferred_error;
    cairn_keep_notice(&task->client->errors, policy->deferred_error);
    return CAIRN_OK;
}

void cairn_paged_work_clear(cairn_paged_work *work) {
    if (!work->plan)
        return;
    cairn_access_plan_end(work->plan);
    cairn_tile_list_clear(&work->tiles);
    work->plan = NULL;
}
