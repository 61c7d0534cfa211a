/* A new opcode fails here until the fault sweeps and the long runs have it. */
#include "every_opcode.h"
#include "ir/opcode.h"
#include "support.h"

static int submitted[CAIRN_OPCODE_COUNT];

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
cairn_status __real_cairn_stream_submit(cairn_stream *on, cairn_op *op, cairn_generator *drawn);

cairn_status __wrap_cairn_stream_submit(cairn_stream *on, cairn_op *op, cairn_generator *drawn) {
    submitted[op->opcode]++;
    return __real_cairn_stream_submit(on, op, drawn);
}
// NOLINTEND(bugprone-reserved-identifier)

TEST(each_opcode_is_there_and_replays_with_the_same_bits) {
    const cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(SAMPLE_ROWS, SAMPLE_WIDTH));
    const cairn_tensor eager = empty(CAIRN_FLOAT32, SHAPE(SAMPLE_ROWS, SAMPLE_WIDTH));
    const cairn_tensor replayed = empty(CAIRN_FLOAT32, SHAPE(SAMPLE_ROWS, SAMPLE_WIDTH));
    cairn_graph *graph = NULL;
    samples all;
    OK(begin_samples(&all, stream));
    OK(run_every_opcode(&all, &eager, &x));
    OK(cairn_graph_create(&graph));
    OK(cairn_graph_begin_trace(graph, stream));
    memset(submitted, 0, sizeof submitted);
    OK(run_every_opcode(&all, &replayed, &x));
    OK(cairn_graph_end_trace(graph, NULL, 0));
    OK(cairn_graph_replay(graph, stream));
    const double *expected = values_of(&eager);
    for (int i = 0; i < SAMPLE_SIZE; i++)
        assert_true(isfinite(expected[i]));
    CLOSE(&replayed, expected, 0);
    cairn_graph_destroy(graph);
    end_samples(&all);
    for (cairn_opcode opcode = 0; opcode < CAIRN_OPCODE_COUNT; opcode++)
        if (submitted[opcode] == 0)
            fail_msg("every_opcode.c has no %s op", cairn_opcodes[opcode].name);
}

MAIN(CASE(each_opcode_is_there_and_replays_with_the_same_bits))
