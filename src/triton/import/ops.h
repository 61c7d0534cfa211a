/* Imports the statements that neither have a region nor end one. */
#ifndef CAIRN_TRITON_IMPORT_OPS_H
#define CAIRN_TRITON_IMPORT_OPS_H

#include "triton/import/syntax.h"
#include "triton/module.h"

/* Gives the statement's results. */
tt_array cairn_tt_import_op(tt_module *module, const tt_statement *statement, tt_array operands);

int cairn_tt_axis_of(tt_module *module, const tt_statement *statement, int rank);

#endif
