#include "tiler/members.h"

#include <stdlib.h>

#include "memory/pager/holds.h"

cairn_status cairn_list_members(const cairn_op *op, cairn_member_list *out) {
    CAIRN_TRY(cairn_check_group_bounds(op));
    cairn_member spare[CAIRN_MOST_MEMBERS];
    size_t count = 0;
    for (int64_t group = 0; group < cairn_group_count(op); group++)
        count += (size_t)cairn_members_of(op, group, spare);
    out->members = malloc((count + CAIRN_MOST_MEMBERS) * sizeof *out->members);
    out->jobs = calloc(count + CAIRN_MOST_MEMBERS, sizeof *out->jobs);
    if (!out->members || !out->jobs)
        return CAIRN_NO_HEAP("an op's groups");
    for (int64_t group = 0; group < cairn_group_count(op) && (size_t)out->count < count; group++)
        out->count += cairn_members_of(op, group, out->members + out->count);
    return CAIRN_OK;
}

/* NULL if it has none, or shares that buffer with another operand. */
static const cairn_tensor *chosen_weight(const cairn_member *member) {
    if (member->chosen < 0)
        return NULL;
    const cairn_tensor *weight = cairn_op_tensor(&member->op, member->chosen);
    for (int i = 0; i < member->op.operand_count; i++) {
        const cairn_buffer *other = member->operands[i].tensor.buffer;
        if (i != member->chosen && other && other->paged == weight->buffer->paged)
            return NULL;
    }
    return weight->buffer->paged ? weight : NULL;
}

static cairn_status tile_member(cairn_member_list *list, int number, cairn_working_set *chosen) {
    cairn_job *job = &list->jobs[number];
    job->op = list->members[number].op;
    job->launch = malloc(cairn_cpu_launch_size(&job->op));
    if (!job->launch)
        return CAIRN_NO_HEAP("a launch");
    cairn_cpu_prepare(job);
    const int first = list->tiles.count;
    CAIRN_TRY(cairn_tile_launch(&list->tiles, job, 1));
    const cairn_tensor *weight = chosen_weight(&list->members[number]);
    for (int i = first; weight && i < list->tiles.count; i++)
        cairn_working_set_narrow(&list->tiles.tiles[i].parts, weight);
    if (weight)
        cairn_working_set_add(chosen, weight, CAIRN_READ);
    return CAIRN_OK;
}

cairn_status cairn_tile_members(cairn_member_list *list) {
    cairn_working_set chosen = {0};
    cairn_status status = CAIRN_OK;
    for (int i = 0; status == CAIRN_OK && i < list->count; i++)
        status = tile_member(list, i, &chosen);
    cairn_note_chosen(&chosen);
    cairn_working_set_clear(&chosen);
    return status;
}

void cairn_member_list_clear(cairn_member_list *list) {
    cairn_tile_list_clear(&list->tiles);
    for (int i = 0; i < list->count; i++)
        free(list->jobs[i].launch);
    free(list->jobs);
    free(list->members);
    *list = (cairn_member_list){0};
}
