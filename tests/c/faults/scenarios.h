/* The work that faults are swept through. It frees what it makes, however it ends. */
#ifndef CAIRN_TESTS_SCENARIOS_H
#define CAIRN_TESTS_SCENARIOS_H

#include "base/status.h"
#include "cairn/cairn.h"

typedef struct scenario {
    const char *name;
    int queue_mode;
    int64_t width; /* of the square weights; 0 for none, and a runtime that has yet to start */
    cairn_status (*work)(void);
} scenario;

/* Set before the work begins. */
extern char scratch_folder[256];
extern char peer_address[64];

/* Once, before read_in_place and read_gguf are swept. */
cairn_status write_weights_file(void);

/* Makes the tensors that must outlast every fault. */
cairn_status begin_scenario(const scenario *self);

/* Gives a digest of the work's results. */
cairn_status run_scenario(const scenario *self, uint64_t *digest);

/* Fails unless those tensors can be read, and are as they were. */
cairn_status check_weights(void);

cairn_status end_scenario(void);

cairn_status start_up(void);
cairn_status run_eagerly(void);
cairn_status capture_and_replay(void);
cairn_status update_a_held_replay(void);
cairn_status trace_and_call(void);
cairn_status page_eagerly(void);
cairn_status page_replays(void);
cairn_status read_in_place(void);
cairn_status read_gguf(void);
cairn_status stage_large_operands(void);
cairn_status move_by_hand(void);
cairn_status page_to_a_peer(void);
cairn_status queue_every_opcode(void);
cairn_status replay_every_opcode(void);
cairn_status page_every_opcode(void);
cairn_status save_and_call_a_model(void);
cairn_status page_a_model(void);

#endif
