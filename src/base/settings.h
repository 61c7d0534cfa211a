/* The settings that the environment gives. */
#ifndef CAIRN_BASE_SETTINGS_H
#define CAIRN_BASE_SETTINGS_H

#include <stdbool.h>

#include "base/status.h"

enum { CAIRN_MAX_THREADS = 1024 };

typedef enum cairn_isa_choice {
    CAIRN_ISA_AUTO,
    CAIRN_ISA_BASELINE,
    CAIRN_ISA_AVX2,
    CAIRN_ISA_AVX512
} cairn_isa_choice;

typedef struct cairn_settings {
    int queue_mode;
    bool per_stream_queue;
    bool launch_blocking;
    int threads;
    cairn_isa_choice isa;
} cairn_settings;

/* Letter case, outer spaces and quotes do not matter, and an empty value counts as unset. */
cairn_status cairn_settings_read(cairn_settings *out);

#endif
