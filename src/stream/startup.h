/* The runtime's start and end, and its queue mode. */
#ifndef CAIRN_STREAM_STARTUP_H
#define CAIRN_STREAM_STARTUP_H

#include "base/settings.h"

/* Reads the settings, the first time that they are good. */
cairn_status cairn_runtime_start(void);

/* The same, and then fails unless there is such a device. */
cairn_status cairn_start_device(int device);

/* These need a started runtime. */
const cairn_settings *cairn_runtime_settings(void);
int cairn_runtime_queue_mode(void);
void cairn_runtime_set_queue_mode(int mode);

#endif
