/* Turns Triton's IR into a module. Calls are inlined, and all control flow becomes jumps. */
#ifndef CAIRN_TRITON_IMPORT_IMPORT_H
#define CAIRN_TRITON_IMPORT_IMPORT_H

#include "triton/module.h"

void cairn_tt_import(tt_module *module, const char *text);

#endif
