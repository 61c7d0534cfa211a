#include "base/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/arith.h"
#include "base/os.h"

enum { VALUE_SIZE = 64 };

typedef struct choice {
    const char *text;
    int value;
} choice;

static const choice queue_modes[] = {{"0", 0}, {"1", 1}, {"2", 2}, {NULL, 0}};
static const choice switches[] = {{"0", 0},  {"1", 1},  {"false", 0}, {"true", 1}, {"off", 0},
                                  {"on", 1}, {"no", 0}, {"yes", 1},   {NULL, 0}};
static const choice isas[] = {{"auto", CAIRN_ISA_AUTO},      {"baseline", CAIRN_ISA_BASELINE},
#ifdef __aarch64__
                              {"neon", CAIRN_ISA_BASELINE},
#endif
                              {"avx2", CAIRN_ISA_AVX2},      {"avx512", CAIRN_ISA_AVX512},
                              {"avx-512", CAIRN_ISA_AVX512}, {NULL, 0}};

static bool read_value(const char *name, char value[VALUE_SIZE]) {
    static const char padding[] = " \t\r\n\"'";
    const char *text = getenv(name);
    if (!text)
        return false;
    text += strspn(text, padding);
    size_t length = strlen(text);
    while (length > 0 && strchr(padding, text[length - 1]))
        length--;
    snprintf(value, VALUE_SIZE, "%.*s", (int)cairn_min((int64_t)length, VALUE_SIZE - 1), text);
    return length > 0;
}

/* Leaves *out alone when the variable is unset. */
static cairn_status read_choice(const char *name, const choice *choices, const char *expected,
                                int *out) {
    char value[VALUE_SIZE];
    if (!read_value(name, value))
        return CAIRN_OK;
    for (; choices->text; choices++) {
        if (strcasecmp(value, choices->text) == 0) {
            *out = choices->value;
            return CAIRN_OK;
        }
    }
    return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s should be %s, not \"%s\"", name, expected, value);
}

static cairn_status read_threads(int *out) {
    char value[VALUE_SIZE];
    if (!read_value("CAIRN_NUM_THREADS", value)) {
        *out = (int)cairn_min(cairn_os_core_count(), CAIRN_MAX_THREADS);
        return CAIRN_OK;
    }
    char *rest = NULL;
    long threads = strtol(value, &rest, 10);
    if (*rest || threads < 1 || threads > CAIRN_MAX_THREADS)
        return CAIRN_FAIL(CAIRN_BAD_SETTING,
                          "CAIRN_NUM_THREADS should be a whole number from 1 to %d, not \"%s\"",
                          CAIRN_MAX_THREADS, value);
    *out = (int)threads;
    return CAIRN_OK;
}

cairn_status cairn_settings_read(cairn_settings *out) {
    int mode = 1;
    int per_stream = 0;
    int blocking = 0;
    int isa = CAIRN_ISA_AUTO;
    int threads = 1;
    CAIRN_TRY(read_choice("ASCEND_LAUNCH_BLOCKING", switches, "0 or 1", &blocking));
    if (!blocking)
        CAIRN_TRY(read_choice("TASK_QUEUE_ENABLE", queue_modes, "0, 1 or 2", &mode));
    CAIRN_TRY(read_choice("PER_STREAM_QUEUE", switches, "0 or 1", &per_stream));
    CAIRN_TRY(read_choice("CAIRN_ISA", isas, "auto, baseline, avx2 or avx512", &isa));
    CAIRN_TRY(read_threads(&threads));
    *out = (cairn_settings){.queue_mode = blocking ? 0 : mode,
                            .per_stream_queue = per_stream,
                            .launch_blocking = blocking,
                            .threads = threads,
                            .isa = (cairn_isa_choice)isa};
    return CAIRN_OK;
}
