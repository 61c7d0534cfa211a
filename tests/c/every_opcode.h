/* Work that has every opcode, for the fault sweeps and the long runs. */
#ifndef CAIRN_TESTS_EVERY_OPCODE_H
#define CAIRN_TESTS_EVERY_OPCODE_H

#include "samples.h"

/* Like run_sample. The same x always gives the same y, and no other tensor is written. */
cairn_status run_every_opcode(samples *self, const cairn_tensor *y, const cairn_tensor *x);

/* A host call and a dispatch, which change a float32 matrix's first column. */
cairn_status run_opaque_ops(cairn_stream *on, cairn_tensor x);

/* `out` and `heads` are [1, 1, rows, width]. The cache is a square float32 matrix with a row to a
 * block, and `picks`, which has as many elements as `heads` has rows, is the table. */
cairn_status attend_to_pages(cairn_stream *on, const cairn_tensor *out, const cairn_tensor *heads,
                             const cairn_tensor *cache, const cairn_tensor *picks);

#endif
