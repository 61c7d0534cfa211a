#include "base/process.h"
#include "cpu/executor.h"

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return 0;
}

static size_t prepare(const cairn_op *op, void *launch) {
    (void)op, (void)launch;
    return 0;
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    (void)launch, (void)workspace;
    cairn_set_in_host_function(true);
    const char *failure = op->host.function(op->operands, op->operand_count, op->host.context);
    cairn_set_in_host_function(false);
    cairn_count_one(CAIRN_COUNT_HOST_CALLS);
    return failure ? CAIRN_FAIL(CAIRN_HOST_CALL_FAILED, "%s: %s", op->name, failure) : CAIRN_OK;
}

const cairn_executor cairn_host_call_executor = {
    .launch_size = launch_size, .prepare = prepare, .run = run};
