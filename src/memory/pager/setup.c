#include "memory/pager/setup.h"

#include <stdio.h>
#include <string.h>

#include "base/os.h"
#include "base/process.h"
#include "memory/pager/copies.h"
#include "memory/pager/frames.h"
#include "memory/pager/options.h"

/* Unlike /tmp, it is rarely in RAM. */
static const char usual_folder[] = "/var/tmp";

typedef struct setup {
    cairn_options options;
    cairn_store *stores[CAIRN_TIER_COUNT];
} setup;

/* This lock comes before the pager's. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static setup current;
static bool has_looked_for_gpu;

/* A folder or a list of servers. */
static const char *place_of(const cairn_options *options, cairn_tier tier) {
    if (tier == CAIRN_NETWORK_PEER)
        return options->peer;
    if (tier > CAIRN_NVME_MMAP && *options->disk_dir)
        return options->disk_dir;
    return !cairn_tier_is_cold(tier) ? ""
                                     : (*options->spill_dir ? options->spill_dir : usual_folder);
}

static cairn_status open_store(setup *self, cairn_tier tier, cairn_list *warnings) {
    const char *place = place_of(&self->options, tier);
    cairn_store **out = &self->stores[tier];
    if (*out)
        return CAIRN_OK;
    if (cairn_tier_is_gpu(tier))
        return cairn_open_vram_store(out);
    if (tier == CAIRN_DISK_COMPRESSED)
        return cairn_open_compressed_store(place, warnings, out);
    if (tier != CAIRN_NETWORK_PEER)
        return cairn_open_file_store(place, warnings, out);
    cairn_muted muted = cairn_os_mute_write_signals();
    cairn_status status = cairn_open_peer_store(place, warnings, out);
    cairn_os_unmute(&muted);
    return status;
}

void cairn_give_warnings(cairn_list *warnings, cairn_warning_handler warn, void *context) {
    for (int i = 0; i < warnings->count; i++) {
        if (warn)
            warn(warnings->items[i], context);
        else
            fprintf(stderr, "cairn: %s\n", (const char *)warnings->items[i]);
    }
    cairn_list_clear(warnings, free);
}

cairn_status cairn_take_store(cairn_tier tier, cairn_store **out) {
    cairn_list warnings = {0};
    pthread_mutex_lock(&lock);
    cairn_status status = open_store(&current, tier, &warnings);
    *out = cairn_store_hold(current.stores[tier]);
    pthread_mutex_unlock(&lock);
    cairn_give_warnings(&warnings, NULL, NULL);
    return status;
}

static uint64_t budget_of(const cairn_options *options, cairn_tier tier) {
    uint64_t most = CAIRN_NO_BUDGET;
    if (cairn_tier_is_gpu(tier))
        most = has_looked_for_gpu ? cairn_vram_size() : 0;
    else if (cairn_tier_is_cpu_memory(tier) && options->ram > 0)
        most = options->ram;
    return options->has_budget[tier] && options->budgets[tier] < most ? options->budgets[tier]
                                                                      : most;
}

static void enforce(void) {
    const cairn_options *options = &current.options;
    cairn_page_table_lock();
    for (cairn_tier tier = CAIRN_VRAM_HOT; tier < CAIRN_TIER_COUNT; tier++)
        cairn_registry_set_budget(cairn_pager.registry, tier, budget_of(options, tier));
    cairn_pager.frame_limit = options->ram ? (int64_t)(options->ram / CAIRN_HUGE_PAGE) : INT64_MAX;
    cairn_pager.spill_count = cairn_options_spill_order(options, cairn_pager.spill_to);
    cairn_page_table_changed();
    cairn_page_table_unlock();
}

void cairn_setup_find_gpu(void) {
    cairn_vram_size();
    pthread_mutex_lock(&lock);
    has_looked_for_gpu = true;
    enforce();
    pthread_mutex_unlock(&lock);
}

/* A folder or peer that was named, or that eviction will need, fails now if it is going to. */
static cairn_status open_stores(setup *self, cairn_list *warnings) {
    const cairn_options *options = &self->options;
    bool wanted[CAIRN_TIER_COUNT] = {[CAIRN_NVME_MMAP] = *options->spill_dir != '\0',
                                     [CAIRN_DISK] = *options->disk_dir != '\0',
                                     [CAIRN_NETWORK_PEER] = *options->peer != '\0'};
    cairn_tier order[CAIRN_TIER_COUNT];
    for (int i = cairn_options_spill_order(options, order); options->ram > 0 && i-- > 0;)
        wanted[order[i]] = true;
    for (cairn_tier tier = CAIRN_VRAM_HOT; tier < CAIRN_TIER_COUNT; tier++) {
        if (wanted[tier] && cairn_tier_is_gpu(tier)) {
            cairn_setup_find_gpu();
            wanted[tier] = cairn_vram_size() > 0;
        }
        cairn_status status = wanted[tier] ? open_store(self, tier, warnings) : CAIRN_OK;
        if (status != CAIRN_OK)
            return CAIRN_FAIL(status, "%s: %s", cairn_tier_name(tier), cairn_last_error());
    }
    return CAIRN_OK;
}

static void end_setup(setup *self) {
    for (int tier = 0; tier < CAIRN_TIER_COUNT; tier++)
        cairn_store_drop(self->stores[tier]);
    free(self);
}

static void swap_in(setup *other) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < sizeof current; i++) {
        char byte = ((char *)&current)[i];
        ((char *)&current)[i] = ((char *)other)[i];
        ((char *)other)[i] = byte;
    }
    enforce();
    pthread_mutex_unlock(&lock);
}

/* A buffer has one room in a tier, so it would keep to a folder or peer that has been replaced. */
static void drop_replaced_copies(void) {
    for (int i = 0; i < cairn_pager.frames.count; i++) {
        const cairn_page *page = cairn_pager.frames.items[i];
        for (cairn_part *part = page->parts; part && !page->is_busy; part = part->next) {
            if (!part->is_resident || part->copy == CAIRN_NO_TIER || part->owner->is_moving ||
                part->owner->is_pinned ||
                part->owner->rooms[part->copy]->store == current.stores[part->copy])
                continue;
            cairn_part_set_dirty(part, true);
            cairn_part_set_copy(part, CAIRN_NO_TIER);
        }
    }
}

static cairn_status shrink(void) {
    pthread_mutex_lock(&lock);
    cairn_page_table_lock();
    drop_replaced_copies();
    pthread_mutex_unlock(&lock);
    cairn_status status = CAIRN_OK;
    if (cairn_pager.pinned_pages > cairn_pager.frame_limit)
        status =
            CAIRN_FAIL(CAIRN_OUT_OF_MEMORY,
                       "The pinned tensors do not fit that RAM budget. The smallest budget "
                       "that would do is %lld MiB",
                       (long long)cairn_pager.pinned_pages * (long long)(CAIRN_HUGE_PAGE >> 20));
    else
        status = cairn_shed_frames(++cairn_pager.last_task);
    cairn_pager.counts[CAIRN_PEAK_RESIDENT_BYTES] =
        (uint64_t)cairn_pager.frames.count * CAIRN_HUGE_PAGE;
    cairn_page_table_unlock();
    return status;
}

/* Leaves in `next` whichever setup is not in force. */
static cairn_status apply(setup *next, cairn_status (*start)(void), cairn_list *warnings) {
    pthread_mutex_lock(&lock);
    for (cairn_tier tier = CAIRN_VRAM_HOT; tier < CAIRN_TIER_COUNT; tier++)
        if (strcmp(place_of(&next->options, tier), place_of(&current.options, tier)) == 0)
            next->stores[tier] = cairn_store_hold(current.stores[tier]);
    pthread_mutex_unlock(&lock);
    CAIRN_TRY(open_stores(next, warnings));
    if (next->options.ram > 0)
        CAIRN_TRY(start());
    swap_in(next);
    cairn_status status = shrink();
    if (status != CAIRN_OK)
        swap_in(next);
    return status;
}

cairn_status cairn_setup_change(const cairn_setting *settings, int count,
                                cairn_status (*start)(void), cairn_list *warnings) {
    setup *next = calloc(1, sizeof *next);
    if (!next)
        return CAIRN_NO_HEAP("the placement settings");
    next->options = current.options;
    cairn_status status = CAIRN_OK;
    for (int i = 0; status == CAIRN_OK && i < count; i++)
        status = cairn_options_set(&next->options, settings[i]);
    if (status == CAIRN_OK)
        status = apply(next, start, warnings);
    end_setup(next);
    return status;
}

static cairn_status start_with_no_memory(void) {
    return cairn_pager_start(&(cairn_list){0});
}

cairn_status cairn_setup_from_environment(void) {
    if (!cairn_pager.registry)
        CAIRN_TRY(cairn_registry_create(UINT64_MAX, (const uint64_t[CAIRN_TIER_COUNT]){0},
                                        &cairn_pager.registry));
    setup *next = calloc(1, sizeof *next);
    if (!next)
        return CAIRN_NO_HEAP("the placement settings");
    cairn_list warnings = {0};
    cairn_status status = cairn_options_read_environment(&next->options);
    if (status == CAIRN_OK)
        status = apply(next, start_with_no_memory, &warnings);
    end_setup(next);
    cairn_give_warnings(&warnings, NULL, NULL);
    return status;
}

cairn_tier_figures cairn_setup_figures(cairn_tier tier) {
    if (cairn_tier_is_gpu(tier))
        cairn_setup_find_gpu();
    cairn_page_table_lock();
    cairn_tier_figures figures = cairn_registry_figures(cairn_pager.registry, tier);
    cairn_page_table_unlock();
    return figures;
}

uint64_t cairn_placement_count(cairn_placement_counter counter) {
    if ((unsigned)counter >= CAIRN_LENGTH(cairn_pager.counts) || cairn_is_forked_child())
        return 0;
    cairn_page_table_lock();
    cairn_pager.counts[CAIRN_RESIDENT_BYTES] = (uint64_t)cairn_pager.frames.count * CAIRN_HUGE_PAGE;
    uint64_t count = cairn_pager.counts[counter];
    cairn_page_table_unlock();
    return count;
}

void cairn_setup_visit_info(cairn_info_visitor visit, void *context) {
    char budget[64] = "none";
    char tiers[128] = "";
    char folder[PATH_MAX];
    cairn_tier order[CAIRN_TIER_COUNT];
    pthread_mutex_lock(&lock);
    if (current.options.ram > 0)
        snprintf(budget, sizeof budget, "%zu MiB", current.options.ram >> 20);
    int count = cairn_options_spill_order(&current.options, order);
    snprintf(folder, sizeof folder, "%s", place_of(&current.options, CAIRN_NVME_MMAP));
    pthread_mutex_unlock(&lock);
    for (int i = 0; i < count; i++)
        snprintf(tiers + strlen(tiers), sizeof tiers - strlen(tiers), "%s%s", i ? ", " : "",
                 cairn_tier_name(order[i]));
    visit("ram budget", budget, context);
    visit("spill to", tiers, context);
    visit("spill folder", folder, context);
    cairn_stores_visit_info(visit, context);
}
