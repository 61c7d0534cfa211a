/* The settings that the environment gives. */
#ifndef CAIRN_BASE_SETTINGS_H
#define CAIRN_BASE_SETTINGS_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/status.h"

enum { CAIRN_MAX_THREADS = 1024, CAIRN_SETTING_SIZE = PATH_MAX };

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
    bool sanitizer;
    int threads, devices;
    cairn_isa_choice isa;
} cairn_settings;

/* Letter case, outer spaces and quotes do not matter, and an empty value counts as unset. */
cairn_status cairn_settings_read(cairn_settings *out);

/* As on a card, an empty ASCEND_RT_VISIBLE_DEVICES, or -1, hides every device. */
cairn_status cairn_read_device_count(int *out);

/* An empty path if the variable is unset. */
cairn_status cairn_read_profile_path(char out[PATH_MAX]);

/* These are read each time that a graph is compiled. */
typedef struct cairn_jit_settings {
    char compiler[PATH_MAX];     /* empty if no code is to be generated */
    char cache_folder[PATH_MAX]; /* empty if the user has no home */
    size_t cache_size;
} cairn_jit_settings;

cairn_status cairn_jit_settings_read(cairn_jit_settings *out);

/* Copies the text, which may be NULL, less outer spaces and quotes. False if nothing is left. */
bool cairn_trim_setting(const char *text, char value[CAIRN_SETTING_SIZE]);

/* Whether it is "none", or a switch that is off. */
bool cairn_means_none(const char *value);

/* Reads a finite number that is not negative, with a point whatever the locale, and gives what
 * follows it. NULL if there is none. */
const char *cairn_read_decimal(const char *text, double *out);

/* K, KB and KiB all mean 1,024 bytes, and so on. A percentage is of `whole`, unless that is 0. */
cairn_status cairn_parse_size(const char *name, const char *value, size_t whole, size_t *out);

/* A leading ~ stands for the home folder. A switch, such as 1 or off, is taken for a mistake. */
cairn_status cairn_parse_path(const char *name, const char *value, char out[PATH_MAX]);

#endif
