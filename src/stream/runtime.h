/* The runtime's start and end, and its queue mode. */
#ifndef CAIRN_STREAM_RUNTIME_H
#define CAIRN_STREAM_RUNTIME_H

#include "base/settings.h"

/* Reads the settings, the first time that they are good. */
cairn_status cairn_runtime_start(void);

/* These need a started runtime. */
const cairn_settings *cairn_runtime_settings(void);
int cairn_runtime_queue_mode(void);

#endif
