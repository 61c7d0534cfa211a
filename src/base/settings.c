#include "base/settings.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/arith.h"
#include "base/os.h"
#include "cairn/private.h"

enum { VALUE_SIZE = CAIRN_SETTING_SIZE, USUAL_CACHE_SIZE = 256 << 20 };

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

/* A lone quote stays, because a folder's name or a password may end in one. */
bool cairn_trim_setting(const char *text, char value[CAIRN_SETTING_SIZE]) {
    static const char spaces[] = " \t\r\n";
    text = text ? text : "";
    const char *end = text + strlen(text);
    for (;; text++, end--) {
        while (text < end && strchr(spaces, *text))
            text++;
        while (text < end && strchr(spaces, end[-1]))
            end--;
        if (end - text < 2 || *text != end[-1] || !strchr("\"'", *text))
            break;
    }
    snprintf(value, VALUE_SIZE, "%.*s", (int)cairn_min(end - text, VALUE_SIZE - 1), text);
    return end > text;
}

static const choice *find_choice(const choice *choices, const char *value) {
    while (choices->text && strcasecmp(value, choices->text) != 0)
        choices++;
    return choices->text ? choices : NULL;
}

bool cairn_means_none(const char *value) {
    const choice *chosen = find_choice(switches, value);
    return chosen ? !chosen->value : strcasecmp(value, "none") == 0;
}

static bool read_value(const char *name, char value[VALUE_SIZE]) {
    return cairn_trim_setting(getenv(name), value);
}

/* Leaves *out alone when the variable is unset. */
static cairn_status read_choice(const char *name, const choice *choices, const char *expected,
                                int *out) {
    char value[VALUE_SIZE];
    if (!read_value(name, value))
        return CAIRN_OK;
    const choice *chosen = find_choice(choices, value);
    if (!chosen)
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s should be %s, not \"%s\"", name, expected, value);
    *out = chosen->value;
    return CAIRN_OK;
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

/* Adds the next number in a list to those seen. NULL if there is none, or it is not new. */
static const char *read_device(const char *text, long *seen, int count) {
    char *rest = NULL;
    seen[count] = strtol(text, &rest, 10);
    for (int i = 0; i < count; i++)
        if (seen[i] == seen[count])
            return NULL;
    if (rest == text || seen[count] < 0)
        return NULL;
    rest += strspn(rest, " ");
    return *rest == ',' ? rest + 1 : *rest ? NULL : rest;
}

cairn_status cairn_read_device_count(int *out) {
    static const char name[] = "ASCEND_RT_VISIBLE_DEVICES";
    char value[VALUE_SIZE];
    long seen[CAIRN_MAX_DEVICES] = {0};
    int count = 0;
    const char *rest = read_value(name, value) && strcmp(value, "-1") != 0 ? value : "";
    while (rest && *rest)
        rest = count < CAIRN_MAX_DEVICES ? read_device(rest, seen, count++) : NULL;
    if (!rest)
        return CAIRN_FAIL(CAIRN_BAD_SETTING,
                          "%s should list up to %d different numbers, such as 0,1, not \"%s\"",
                          name, CAIRN_MAX_DEVICES, value);
    *out = getenv(name) ? count : 1;
    return CAIRN_OK;
}

cairn_status cairn_settings_read(cairn_settings *out) {
    int mode = 1;
    int per_stream = 0;
    int blocking = 0;
    int sanitizer = 0;
    int isa = CAIRN_ISA_AUTO;
    int threads = 1;
    int devices = 1;
    CAIRN_TRY(read_choice("ASCEND_LAUNCH_BLOCKING", switches, "0 or 1", &blocking));
    if (!blocking)
        CAIRN_TRY(read_choice("TASK_QUEUE_ENABLE", queue_modes, "0, 1 or 2", &mode));
    CAIRN_TRY(read_choice("PER_STREAM_QUEUE", switches, "0 or 1", &per_stream));
    CAIRN_TRY(read_choice("TORCH_NPU_SANITIZER", switches, "0 or 1", &sanitizer));
    CAIRN_TRY(read_choice("CAIRN_ISA", isas, "auto, baseline, avx2 or avx512", &isa));
    CAIRN_TRY(read_threads(&threads));
    CAIRN_TRY(cairn_read_device_count(&devices));
    *out = (cairn_settings){.queue_mode = blocking ? 0 : mode,
                            .per_stream_queue = per_stream,
                            .launch_blocking = blocking,
                            .sanitizer = sanitizer,
                            .threads = threads,
                            .devices = devices,
                            .isa = (cairn_isa_choice)isa};
    return CAIRN_OK;
}

const char *cairn_read_decimal(const char *text, double *out) {
    char *rest = NULL;
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    if (!plain)
        return NULL;
    *out = strtod_l(text, &rest, plain);
    freelocale(plain);
    return rest > text && isfinite(*out) && *out >= 0 ? rest : NULL;
}

cairn_status cairn_parse_size(const char *name, const char *value, size_t whole, size_t *out) {
    static const char units[] = "kmgt";
    double size = 0;
    const char *rest = cairn_read_decimal(value, &size);
    rest = rest ? rest + strspn(rest, " ") : NULL;
    if (rest && *rest == '%' && whole > 0 && size <= 100) {
        size *= (double)whole / 100;
        rest++;
    } else if (rest) {
        const char *unit = *rest ? strchr(units, tolower((unsigned char)*rest)) : NULL;
        if (unit) {
            size *= (double)(UINT64_C(1024) << 10 * (unit - units));
            rest += tolower((unsigned char)rest[1]) == 'i' ? 2 : 1;
        }
        rest += tolower((unsigned char)*rest) == 'b';
    }
    if (!rest || *rest || size >= 0x1p62)
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s should be a size such as %s, not \"%s\"", name,
                          whole > 0 ? "500M, 1.5GiB or 50%" : "500M or 1.5GiB", value);
    *out = (size_t)size;
    return CAIRN_OK;
}

static cairn_status expand_home(const char *name, const char *value, char out[PATH_MAX]) {
    const char *home = getenv("HOME");
    bool at_home = value[0] == '~';
    if (at_home && value[1] != '/' && value[1] != '\0')
        return CAIRN_FAIL(
            CAIRN_BAD_SETTING,
            "%s: only ~/ stands for a home folder; give the whole path in place of \"%s\"", name,
            value);
    if (at_home && (!home || !*home))
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s starts with ~, but HOME is not set", name);
    if (snprintf(out, PATH_MAX, "%s%s", at_home ? home : "", value + at_home) >= PATH_MAX - 1)
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s is too long for a path", name);
    return CAIRN_OK;
}

cairn_status cairn_parse_path(const char *name, const char *value, char out[PATH_MAX]) {
    if (find_choice(switches, value))
        return CAIRN_FAIL(
            CAIRN_BAD_SETTING,
            "%s should be a path, not the switch \"%s\"; write ./%s if that is its name", name,
            value, value);
    return expand_home(name, value, out);
}

/* These two leave `out` alone when the variable is unset. */
static cairn_status read_size(const char *name, size_t *out) {
    char value[VALUE_SIZE];
    return read_value(name, value) ? cairn_parse_size(name, value, 0, out) : CAIRN_OK;
}

static cairn_status read_path(const char *name, char out[PATH_MAX]) {
    char value[VALUE_SIZE];
    return read_value(name, value) ? cairn_parse_path(name, value, out) : CAIRN_OK;
}

cairn_status cairn_read_profile_path(char out[PATH_MAX]) {
    static const char name[] = "CAIRN_TRACE";
    char value[VALUE_SIZE];
    out[0] = '\0';
    return read_value(name, value) && !cairn_means_none(value) ? cairn_parse_path(name, value, out)
                                                               : CAIRN_OK;
}

static cairn_status read_cache_folder(char out[PATH_MAX]) {
    const char *caches = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    out[0] = '\0';
    if (caches && *caches == '/')
        snprintf(out, PATH_MAX, "%s/cairn", caches);
    else if (home && *home)
        snprintf(out, PATH_MAX, "%s/.cache/cairn", home);
    return read_path("CAIRN_CACHE_DIR", out);
}

cairn_status cairn_jit_settings_read(cairn_jit_settings *out) {
    *out = (cairn_jit_settings){.compiler = "cc", .cache_size = USUAL_CACHE_SIZE};
    CAIRN_TRY(read_cache_folder(out->cache_folder));
    char value[VALUE_SIZE];
    if (read_value("CAIRN_CC", value))
        CAIRN_TRY(
            expand_home("CAIRN_CC", strcasecmp(value, "none") == 0 ? "" : value, out->compiler));
    return read_size("CAIRN_CACHE_SIZE", &out->cache_size);
}

/* Reads "rtol=1e-3" or "atol=1e-3", and any comma after it. NULL if it is neither. */
static const char *read_tolerance(const char *text, cairn_accuracy_check *out) {
    bool relative = strncasecmp(text, "rtol", 4) == 0;
    if (!relative && strncasecmp(text, "atol", 4) != 0)
        return NULL;
    text += 4 + strspn(text + 4, " ");
    text = *text == '=' ? cairn_read_decimal(text + 1, relative ? &out->rtol : &out->atol) : NULL;
    if (relative)
        out->rtol_float16 = out->rtol_bfloat16 = out->rtol;
    return text ? text + strspn(text, ", ") : NULL;
}

cairn_status cairn_get_accuracy_check(cairn_accuracy_check *out) {
    static const char name[] = "INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL";
    char value[VALUE_SIZE];
    int is_on = 0;
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(read_choice("INDUCTOR_ASCEND_CHECK_ACCURACY", switches, "0 or 1", &is_on));
    *out = (cairn_accuracy_check){is_on, 1.3e-6, 1e-3, 1.6e-2, 1e-5, ""};
    if (!is_on)
        return CAIRN_OK;
    const char *rest = read_value(name, value) ? value : "";
    while (rest && *rest)
        rest = read_tolerance(rest, out);
    if (!rest)
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s should be like rtol=1e-3,atol=1e-5, not \"%s\"",
                          name, value);
    CAIRN_TRY(read_cache_folder(value));
    if (*value &&
        snprintf(out->folder, sizeof out->folder, "%s/accuracy", value) >= (int)sizeof out->folder)
        out->folder[0] = '\0';
    return CAIRN_OK;
}
