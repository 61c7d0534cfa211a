/* An op with groups runs its members in turn. Each is planned only then, when its size is known. */
#include "ir/groups.h"
#include "cpu/executor.h"

static const cairn_executor *executor_of(const cairn_member *member) {
    static const cairn_executor *const executors[CAIRN_OPCODE_COUNT] = {
        [CAIRN_OP_MATMUL] = &cairn_matmul_executor,
        [CAIRN_OP_QUANTIZED_MATMUL] = &cairn_quantized_matmul_executor,
        [CAIRN_OP_DEQUANTIZE] = &cairn_dequantize_executor};
    return executors[member->op.opcode];
}

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return 0;
}

/* The workspace starts with room for a member's launch. */
static size_t launch_room(const cairn_member *member) {
    return (size_t)cairn_round_up((int64_t)executor_of(member)->launch_size(&member->op),
                                  CAIRN_CACHE_LINE);
}

static size_t prepare(const cairn_op *op, void *launch) {
    (void)launch;
    cairn_member members[CAIRN_MOST_MEMBERS];
    size_t most = 0;
    for (int i = cairn_largest_members(op, members); i-- > 0;) {
        const cairn_executor *own = executor_of(&members[i]);
        size_t size = launch_room(&members[i]) +
                      (own->most_workspace ? own->most_workspace(&members[i].op) : 0);
        most = size > most ? size : most;
    }
    return most;
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    (void)launch;
    CAIRN_TRY(cairn_check_group_bounds(op));
    for (int64_t group = 0; group < cairn_group_count(op); group++) {
        cairn_member members[CAIRN_MOST_MEMBERS];
        const int count = cairn_members_of(op, group, members);
        for (const cairn_member *member = members; member < members + count; member++) {
            executor_of(member)->prepare(&member->op, workspace);
            CAIRN_TRY(executor_of(member)->run(&member->op, workspace,
                                               (char *)workspace + launch_room(member)));
        }
    }
    return CAIRN_OK;
}

const cairn_executor cairn_groups_executor = {
    .launch_size = launch_size, .prepare = prepare, .run = run};
