/* Choosing the instruction set and the number of threads. */
#ifndef CAIRN_CPU_STARTUP_H
#define CAIRN_CPU_STARTUP_H

#include "base/settings.h"
#include "cairn/runtime.h"

/* Before any op is prepared. */
cairn_status cairn_cpu_start(const cairn_settings *settings);

void cairn_cpu_visit_info(cairn_info_visitor visit, void *context);

#endif
