/* The settings that the environment gives. */
#ifndef CAIRN_BASE_SETTINGS_H
#define CAIRN_BASE_SETTINGS_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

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

/* These are read each time that a graph is compiled. */
typedef struct cairn_jit_settings {
    char compiler[PATH_MAX];     /* empty if no code is to be generated */
    char cache_folder[PATH_MAX]; /* empty if the user has no home */
    size_t cache_size;
} cairn_jit_settings;

cairn_status cairn_jit_settings_read(cairn_jit_settings *out);

#endif
