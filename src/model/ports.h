/* Matching a caller's tensors to an entry point's inputs or outputs, its **ports**. */
#ifndef CAIRN_MODEL_PORTS_H
#define CAIRN_MODEL_PORTS_H

#include "base/status.h"
#include "cairn/model.h"

/* NULL if none has the name. */
const cairn_tensor *cairn_tensor_named(const cairn_named_tensor *tensors, int count,
                                       const char *name);

/* Each tensor must be a port's, by name, dtype and shape, and no two the same one's. Every input
 * needs a tensor. It does not look at their buffers. */
cairn_status cairn_check_ports(const cairn_entry *entry, bool are_outputs,
                               const cairn_named_tensor *tensors, int count);

#endif
