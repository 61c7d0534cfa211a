#include "memory/pager/options.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/files.h"
#include "base/os.h"

/* Each reader gets an empty value for the default. */
static cairn_status read_ram(cairn_options *options, const char *name, char *value) {
    options->ram = 0;
    if (!*value)
        return CAIRN_OK;
    CAIRN_TRY(cairn_parse_size(name, value, cairn_os_memory_size(), &options->ram));
    if (options->ram == 0)
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s should be above 0, or none for no budget", name);
    return CAIRN_OK;
}

/* A file may be made there long after the program has changed its folder. */
static cairn_status read_folder(char out[PATH_MAX], const char *name, const char *value) {
    char path[PATH_MAX];
    char here[PATH_MAX];
    CAIRN_TRY(cairn_parse_path(name, value, path));
    if (!*path || *path == '/')
        memcpy(out, path, strlen(path) + 1);
    else if (!getcwd(here, sizeof here) || !cairn_join_path(out, here, path))
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s cannot be found from the current folder", name);
    return CAIRN_OK;
}

static cairn_status read_spill_dir(cairn_options *options, const char *name, char *value) {
    return read_folder(options->places.spill_dir, name, value);
}

static cairn_status read_disk_dir(cairn_options *options, const char *name, char *value) {
    return read_folder(options->places.disk_dir, name, value);
}

static cairn_status read_peer(cairn_options *options, const char *name, char *value) {
    (void)name;
    snprintf(options->places.peer, sizeof options->places.peer, "%s", value);
    return CAIRN_OK;
}

/* A launcher gives every rank the same variables, apart from its own, such as LOCAL_RANK. */
static cairn_status read_gpu(cairn_options *options, const char *name, char *value) {
    static const char rank[] = "LOCAL_RANK";
    bool is_rank = strcasecmp(value, rank) == 0;
    if (is_rank && !cairn_trim_setting(getenv(rank), value))
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s is %s, but that variable is not set", name, rank);
    char *rest = NULL;
    long gpu = strtol(value, &rest, 10);
    if (*rest || gpu < 0 || gpu > INT_MAX)
        return CAIRN_FAIL(CAIRN_BAD_SETTING,
                          "%s should be a GPU's number, from 0, or %s, %s \"%s\"", name, rank,
                          is_rank ? "but that variable is" : "not", value);
    options->places.gpu = (int)gpu;
    return CAIRN_OK;
}

static cairn_status read_tier(const char *name, const char *text, cairn_tier *out) {
    char word[CAIRN_SETTING_SIZE];
    cairn_trim_setting(text, word);
    for (*out = CAIRN_VRAM_HOT; *out < CAIRN_TIER_COUNT; (*out)++)
        if (strcasecmp(word, cairn_tier_name(*out)) == 0)
            return CAIRN_OK;
    return CAIRN_FAIL(CAIRN_BAD_SETTING,
                      "%s: \"%s\" is not a tier. They are VRAM_HOT, VRAM_WARM, RAM_HOT, RAM_WARM, "
                      "NVME_MMAP, DISK, DISK_COMPRESSED and NETWORK_PEER",
                      name, word);
}

static cairn_status read_spill_to(cairn_options *options, const char *name, char *value) {
    char *rest = NULL;
    unsigned seen = 0;
    options->spill_count = 0;
    for (char *word = strtok_r(value, ", ", &rest); word; word = strtok_r(NULL, ", ", &rest)) {
        cairn_tier tier = CAIRN_RAM_HOT;
        CAIRN_TRY(read_tier(name, word, &tier));
        if (cairn_tier_is_cpu_memory(tier) || (seen >> tier & 1))
            return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s should list tiers outside RAM, once each",
                              name);
        seen |= 1U << tier;
        options->spill_to[options->spill_count++] = tier;
    }
    return CAIRN_OK;
}

static cairn_status read_budgets(cairn_options *options, const char *name, char *value) {
    char *rest = NULL;
    memset(options->has_budget, 0, sizeof options->has_budget);
    for (char *pair = strtok_r(value, ",", &rest); pair; pair = strtok_r(NULL, ",", &rest)) {
        char size[CAIRN_SETTING_SIZE];
        char *sign = strchr(pair, '=');
        cairn_tier tier = CAIRN_RAM_HOT;
        if (!sign)
            return CAIRN_FAIL(CAIRN_BAD_SETTING,
                              "%s should be like DISK=20G,VRAM_HOT=4G, not \"%s\"", name, pair);
        *sign = '\0';
        CAIRN_TRY(read_tier(name, pair, &tier));
        if (tier == CAIRN_RAM_HOT)
            return CAIRN_FAIL(CAIRN_BAD_SETTING,
                              "%s: RAM_HOT's budget is the setting ram, or CAIRN_RAM_BUDGET", name);
        cairn_trim_setting(sign + 1, size);
        CAIRN_TRY(cairn_parse_size(name, size, 0, &options->budgets[tier]));
        options->has_budget[tier] = true;
    }
    return CAIRN_OK;
}

static const struct reader {
    const char *name, *variable;
    cairn_status (*read)(cairn_options *options, const char *name, char *value);
} readers[] = {{"ram", "CAIRN_RAM_BUDGET", read_ram},
               {"spill_dir", "CAIRN_SPILL_DIR", read_spill_dir},
               {"disk_dir", "CAIRN_DISK_DIR", read_disk_dir},
               {"peer", "CAIRN_PEER", read_peer},
               {"spill_to", "CAIRN_SPILL_TO", read_spill_to},
               {"budgets", "CAIRN_TIER_BUDGETS", read_budgets},
               {"gpu", "CAIRN_GPU", read_gpu}};

static cairn_status read_text(cairn_options *options, const struct reader *reader, const char *name,
                              const char *text) {
    char value[CAIRN_SETTING_SIZE];
    cairn_trim_setting(text, value);
    if (strlen(value) == sizeof value - 1)
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s is too long", name);
    /* A RAM budget of 0 is more likely a mistake than a wish for no bound. */
    if (cairn_means_none(value) && (reader->read != read_ram || strcmp(value, "0") != 0))
        value[0] = '\0';
    return reader->read(options, name, value);
}

cairn_status cairn_options_set(cairn_options *options, cairn_setting setting) {
    CAIRN_REQUIRE(setting.name, "a setting's name is NULL");
    for (int i = 0; i < CAIRN_LENGTH(readers); i++)
        if (strcmp(setting.name, readers[i].name) == 0)
            return read_text(options, &readers[i], setting.name, setting.value);
    return CAIRN_FAIL(CAIRN_BAD_SETTING,
                      "there is no placement setting \"%s\". They are ram, spill_dir, disk_dir, "
                      "peer, gpu, spill_to and budgets",
                      setting.name);
}

cairn_status cairn_options_read_environment(cairn_options *options) {
    for (int i = 0; i < CAIRN_LENGTH(readers); i++)
        CAIRN_TRY(
            read_text(options, &readers[i], readers[i].variable, getenv(readers[i].variable)));
    return CAIRN_OK;
}

const char *cairn_setting_of_tier(cairn_tier tier) {
    static const char *const names[CAIRN_TIER_COUNT] = {[CAIRN_NVME_MMAP] = "spill_dir",
                                                        [CAIRN_DISK] = "disk_dir",
                                                        [CAIRN_DISK_COMPRESSED] = "disk_dir",
                                                        [CAIRN_NETWORK_PEER] = "peer"};
    return names[tier];
}

unsigned cairn_tiers_unset_by(const cairn_setting *settings, int count) {
    unsigned tiers = 0;
    for (int i = 0; i < count; i++) {
        char value[CAIRN_SETTING_SIZE];
        if (!settings[i].name ||
            (cairn_trim_setting(settings[i].value, value) && !cairn_means_none(value)))
            continue;
        for (cairn_tier tier = CAIRN_NVME_MMAP; tier < CAIRN_TIER_COUNT; tier++)
            tiers |= (unsigned)(strcmp(settings[i].name, cairn_setting_of_tier(tier)) == 0) << tier;
    }
    return tiers;
}

int cairn_options_spill_order(const cairn_options *options, cairn_tier out[CAIRN_TIER_COUNT]) {
    int count = 0;
    for (; count < options->spill_count; count++)
        out[count] = options->spill_to[count];
    if (count > 0)
        return count;
    if (*options->places.spill_dir || (!*options->places.disk_dir && !*options->places.peer))
        out[count++] = CAIRN_NVME_MMAP;
    if (*options->places.disk_dir)
        out[count++] = CAIRN_DISK;
    if (*options->places.peer)
        out[count++] = CAIRN_NETWORK_PEER;
    return count;
}
