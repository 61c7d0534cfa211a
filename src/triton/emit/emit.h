/* Writes a module as one C function. Its text has nothing of the user's in it but numbers. */
#ifndef CAIRN_TRITON_EMIT_EMIT_H
#define CAIRN_TRITON_EMIT_EMIT_H

#include "triton/module.h"

typedef struct tt_source {
    const char *text; /* from the parameter list on */
    int64_t scratch_size;
} tt_source;

/* The text of emit/prelude.h. */
extern const char cairn_triton_prelude[];

tt_source cairn_tt_emit(tt_module *module, bool parameters_may_overlap);

#endif
