/* The executor: all that the rest of the library knows about running ops on this CPU. */
#ifndef CAIRN_CPU_CPU_H
#define CAIRN_CPU_CPU_H

#include "base/settings.h"
#include "cairn/runtime.h"
#include "ir/timeline.h"
#include "ir/trace.h"

/* Chooses the instruction set and the team's size, before any op is prepared. */
cairn_status cairn_cpu_start(const cairn_settings *settings);

void cairn_cpu_visit_info(cairn_info_visitor visit, void *context);

/* A launch holds the choice of kernel and tiling for one valid op. It is plain bytes, aligned for
 * int64_t, and holds no address. */
size_t cairn_cpu_launch_size(const cairn_op *op);

/* Fills in the launch, and returns the bytes of workspace that running it needs. */
size_t cairn_cpu_prepare(const cairn_op *op, void *launch);

/* Runs the op to its end, with the team's help if it is free. The workspace is aligned to a cache
 * line, and carries nothing from op to op. */
cairn_status cairn_cpu_run(const cairn_op *op, const void *launch, void *workspace);

/* Runs a short op, which needs no launch. False if there was no memory to run it in. */
bool cairn_cpu_run_short(const cairn_op *op, int64_t points);

/* Gives each node of a plan's steps its launch, with generated code where that can be had, and
 * finds the workspace that serves them all. */
cairn_status cairn_cpu_prepare_steps(const cairn_list *steps, size_t *workspace);

/* Runs the step's nodes that are not skipped, as one launch. */
cairn_status cairn_cpu_run_step(const cairn_node *step, void *workspace);

/* One of the functions that were generated for a node, from its parameters on; NULL past the last.
 */
const char *cairn_cpu_source(const cairn_node *node, int number);

/* How a product may be cut without changing a bit. Rows and columns are as it is worked out. */
typedef struct cairn_product_order {
    int64_t block;   /* this much depth is summed by itself, and then added to the total */
    bool is_swapped; /* the transposed product is the one worked out */
    bool may_cut_rows;
} cairn_product_order;

/* Fixes the order in the op, so that pieces which are copied from it keep that. */
cairn_product_order cairn_cpu_fix_product(cairn_op *op);

/* Scales one product's sums, adds its bias and writes it. `pitch` is a multiple of 16. */
void cairn_cpu_finish_product(const cairn_op *op, float *sums, int64_t pitch);

/* Runs a kernel with long rows some chunks at a time. The passes go in order, and the chunks'
 * results stay in `partials`, whose size the first call gives. */
size_t cairn_cpu_prepare_chunks(const cairn_op *op, void *launch);
cairn_status cairn_cpu_run_chunks(const cairn_op *op, const void *launch, void *partials, int pass,
                                  int64_t first, int64_t count);

/* Checks a gather's or scatter's indices, and flags each huge page of the table that they pick
 * from. The first page starts at byte `base` of the table's buffer. The table is not touched.
 * With no flags, it only checks. */
cairn_status cairn_cpu_find_picks(const cairn_op *op, const void *launch, int64_t base,
                                  atomic_bool *picked);

/* Then runs it for just the elements that lie in those bytes of the table's buffer. */
void cairn_cpu_run_window(const cairn_op *op, const void *launch, cairn_extent window);

/* Lends a thread that is about to wait for `ticket` to the ops that are running. It already has a
 * core, where a helper that wakes beside it may not get one for milliseconds. May return early. */
void cairn_cpu_help_until(cairn_point point, int64_t deadline);

#endif
