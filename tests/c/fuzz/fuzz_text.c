/* Every parser of settings, sizes and peer addresses. They only read: nothing here opens a file or
 * a connection that the text names. */
#include <string.h>

#include "cairn/private.h"
#include "input.h"
#include "memory/pager/options.h"
#include "memory/stores/address.h"

enum { LONGEST = 3 * CAIRN_SETTING_SIZE };

// clang-format off
static const char *const words[] = {
    "redis://", "valkey://", "://", "?timeout=", "@", ":", "/", "[", "]", "%", "%2C", "%00", ",", "=",
    " ", "\"", "'", "~", "~/", "0", "1", "-1", "1.5", "1e308", "0x1p62", "9223372036854775808", "nan",
    "inf", "GiB", "k", "tb", "none", "on", "OFF", "avx2", "rtol", "atol", "DISK", "RAM_HOT", "VRAM_WARM"};
static const char *const variables[] = {
    "TASK_QUEUE_ENABLE", "PER_STREAM_QUEUE", "ASCEND_LAUNCH_BLOCKING", "ASCEND_RT_VISIBLE_DEVICES",
    "CAIRN_TRACE", "CAIRN_NUM_THREADS", "CAIRN_ISA", "CAIRN_CC", "CAIRN_CACHE_DIR", "CAIRN_CACHE_SIZE",
    "INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL", "CAIRN_RAM_BUDGET", "CAIRN_SPILL_DIR", "CAIRN_DISK_DIR",
    "CAIRN_PEER", "CAIRN_GPU", "CAIRN_SPILL_TO", "CAIRN_TIER_BUDGETS"};
// clang-format on

/* Bytes from 128 on stand for words, for long runs of a letter, and for any byte that follows. */
static void write_text(input *in, char text[LONGEST]) {
    size_t used = 0;
    for (int left = 1 + below(in, 64) % (1 + below(in, 64)); left > 0 && in->size > 0; left--) {
        const int byte = below(in, 256);
        if (byte < 128) {
            text[used++] = (char)byte;
        } else if (byte < 252) {
            used += (size_t)sprintf(text + used, "%s", words[byte % CAIRN_LENGTH(words)]);
        } else if (byte < 255 || used > CAIRN_SETTING_SIZE) {
            text[used++] = (char)below(in, 256);
        } else {
            size_t run =
                (size_t)(below(in, 2) ? 240 : CAIRN_SETTING_SIZE - 24) + (size_t)below(in, 32);
            memset(text + used, 'a', run);
            used += run;
        }
    }
    text[used] = '\0';
}

static void require_named(cairn_status status, const char *variable) {
    require(status == CAIRN_OK ||
                (status == CAIRN_BAD_SETTING && strstr(cairn_last_error(), variable)),
            "an error names its variable");
}

/* glibc keeps a copy of every value that setenv is given, but not of putenv's. */
static void read_as(const char *variable, const char *text) {
    static char entry[LONGEST + 64];
    static cairn_options options;
    static cairn_jit_settings jit;
    static cairn_accuracy_check check;
    cairn_settings settings = {.threads = 1};
    char path[PATH_MAX];
    snprintf(entry, sizeof entry, "%s=%s", variable, text);
    putenv(entry);
    require_named(cairn_settings_read(&settings), variable);
    require(settings.threads >= 1 && settings.threads <= CAIRN_MAX_THREADS &&
                settings.devices <= CAIRN_MAX_DEVICES,
            "counts are in range");
    require_named(cairn_jit_settings_read(&jit), variable);
    require_named(cairn_read_profile_path(path), variable);
    require_named(cairn_get_accuracy_check(&check), variable);
    require_named(cairn_options_read_environment(&options), variable);
    require(options.ram < (size_t)1 << 62 && options.spill_count <= CAIRN_TIER_COUNT,
            "options are in range");
    unsetenv(variable);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static char text[LONGEST];
    input in = {data, size};
    const char *variable = PICK(&in, variables);
    cairn_address address;
    write_text(&in, text);
    setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "1", 0);
    setenv("CAIRN_NUM_THREADS", "1", 0);
    read_as(variable, text);
    if (cairn_parse_address(text, strlen(text), &address) == CAIRN_OK)
        require(*address.host && address.port >= 1 && address.port <= 65535 &&
                    address.timeout > 0 && address.timeout <= 3600,
                "an address that passes is usable");
    return 0;
}
