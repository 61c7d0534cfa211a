/* What generated code leaves to the library. */
#ifndef CAIRN_TRITON_RUN_SERVICES_H
#define CAIRN_TRITON_RUN_SERVICES_H

#include "triton/run/frame.h"

extern const tt_services cairn_tt_services;

#endif
