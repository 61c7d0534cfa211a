#include "memory/pager/setup.h"

#include <stdio.h>
#include <string.h>

#include "base/process.h"
#include "memory/pager/frames.h"
#include "memory/pager/options.h"
#include "memory/stores/cuda.h"

typedef struct setup {
    cairn_options options;
    cairn_store_table table;
} setup;

/* Guards these. It is taken before the store table's lock and the pager's. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_options current;
static int64_t free_on_unused_gpu = -1; /* until it is measured */

static uint64_t budget_of(const cairn_options *options, cairn_tier tier) {
    uint64_t most = CAIRN_NO_BUDGET;
    if (cairn_tier_is_cpu_memory(tier) && options->ram > 0)
        most = options->ram;
    return options->has_budget[tier] && options->budgets[tier] < most ? options->budgets[tier]
                                                                      : most;
}

static void enforce(void) {
    const cairn_options *options = &current;
    cairn_page_table_lock();
    for (cairn_tier tier = CAIRN_VRAM_HOT; tier < CAIRN_TIER_COUNT; tier++)
        cairn_registry_set_budget(cairn_pager.registry, tier, budget_of(options, tier));
    cairn_pager.frame_limit = options->ram ? (int64_t)(options->ram / CAIRN_HUGE_PAGE) : INT64_MAX;
    cairn_pager.spill_count = cairn_options_spill_order(options, cairn_pager.spill_to);
    cairn_page_table_changed();
    cairn_page_table_unlock();
}

/* It makes no context, which would take memory from a GPU that may never be needed. The default is
 * left unchecked, so that the driver is loaded only for those who use it. */
static cairn_status check_gpu(int gpu) {
    cairn_status status = gpu > 0 ? cairn_cuda_find_gpu(gpu, &(int){0}) : CAIRN_OK;
    return status == CAIRN_REFUSED ? CAIRN_OK : status;
}

/* Opens each store that was named, or that eviction will need, so that a bad one fails now. A GPU
 * that is absent or full is no fault: eviction passes over it. */
static cairn_status open_stores(setup *self, cairn_list *warnings) {
    const cairn_options *options = &self->options;
    bool wanted[CAIRN_TIER_COUNT] = {[CAIRN_NVME_MMAP] = *options->places.spill_dir != '\0',
                                     [CAIRN_DISK] = *options->places.disk_dir != '\0',
                                     [CAIRN_NETWORK_PEER] = *options->places.peer != '\0'};
    cairn_tier order[CAIRN_TIER_COUNT];
    for (int i = cairn_options_spill_order(options, order); options->ram > 0 && i-- > 0;)
        wanted[order[i]] = true;
    CAIRN_TRY(check_gpu(options->places.gpu));
    cairn_vram_try_again();
    for (cairn_tier tier = CAIRN_VRAM_HOT; tier < CAIRN_TIER_COUNT; tier++) {
        cairn_status status =
            wanted[tier] ? cairn_store_table_open(&self->table, tier, warnings) : CAIRN_OK;
        if (status != CAIRN_OK && status != CAIRN_REFUSED)
            return CAIRN_FAIL(status, "%s: %s", cairn_tier_name(tier), cairn_last_error());
    }
    return CAIRN_OK;
}

static void end_setup(setup *self) {
    cairn_store_table_clear(&self->table);
    free(self);
}

/* In place, as these structs are too large for a small stack. */
static void swap_bytes(void *first, void *second, size_t size) {
    for (size_t i = 0; i < size; i++) {
        char byte = ((char *)first)[i];
        ((char *)first)[i] = ((char *)second)[i];
        ((char *)second)[i] = byte;
    }
}

static void swap_in(setup *other) {
    pthread_mutex_lock(&lock);
    if (current.places.gpu != other->options.places.gpu)
        free_on_unused_gpu = -1;
    swap_bytes(&current, &other->options, sizeof current);
    swap_bytes(cairn_current_stores_lock(), &other->table, sizeof other->table);
    enforce();
    cairn_current_stores_unlock();
    pthread_mutex_unlock(&lock);
}

/* Drops resident parts' copies in a store that has been replaced. A buffer has one extent in
 * each tier, so it would otherwise keep using the old store. */
static void drop_replaced_copies(const cairn_store_table *table) {
    for (int i = 0; i < cairn_pager.frames.count; i++) {
        const cairn_page *page = cairn_pager.frames.items[i];
        for (cairn_part *part = page->parts; part && !page->is_busy; part = part->next) {
            if (!part->is_resident || part->missing || part->copy == CAIRN_NO_TIER ||
                part->owner->is_moving || part->owner->is_pinned ||
                cairn_holder_of_copy(part)->extents[part->copy]->store == table->stores[part->copy])
                continue;
            cairn_part_set_dirty(part, true);
            cairn_part_set_copy(part, CAIRN_NO_TIER);
        }
    }
}

static cairn_status shrink(void) {
    const cairn_store_table *table = cairn_current_stores_lock();
    cairn_page_table_lock();
    drop_replaced_copies(table);
    cairn_current_stores_unlock();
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
    next->table.places = next->options.places;
    cairn_store_table_inherit(&next->table);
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
    next->options = current;
    cairn_status status = CAIRN_OK;
    for (int i = 0; status == CAIRN_OK && i < count; i++)
        status = cairn_options_set(&next->options, settings[i]);
    if (status == CAIRN_OK)
        status = apply(next, start, warnings);
    end_setup(next);
    return status;
}

cairn_status cairn_setup_from_environment(cairn_status (*start)(void)) {
    if (!cairn_pager.registry)
        CAIRN_TRY(cairn_registry_create(UINT64_MAX, (const uint64_t[CAIRN_TIER_COUNT]){0},
                                        &cairn_pager.registry));
    setup *next = calloc(1, sizeof *next);
    if (!next)
        return CAIRN_NO_HEAP("the placement settings");
    cairn_list warnings = {0};
    cairn_status status = cairn_options_read_environment(&next->options);
    if (status == CAIRN_OK)
        status = apply(next, start, &warnings);
    end_setup(next);
    cairn_give_warnings(&warnings, NULL, NULL);
    return status;
}

/* Until a tier uses the GPU, each measurement would make a context, so the first one stands. */
static uint64_t free_on_gpu(void) {
    const cairn_store_table *table = cairn_current_stores_lock();
    bool is_used = table->stores[CAIRN_VRAM_HOT] || table->stores[CAIRN_VRAM_WARM];
    cairn_current_stores_unlock();
    if (is_used)
        return cairn_vram_free_bytes(current.places.gpu);
    if (free_on_unused_gpu < 0)
        free_on_unused_gpu = (int64_t)cairn_vram_free_bytes(current.places.gpu);
    return (uint64_t)free_on_unused_gpu;
}

/* The registry enforces only the user's budget, since what the GPU has free changes unseen. */
static cairn_tier_figures gpu_figures(cairn_tier tier) {
    pthread_mutex_lock(&lock);
    uint64_t budget = budget_of(&current, tier);
    uint64_t room = free_on_gpu();
    cairn_page_table_lock();
    room += cairn_pager.extent_bytes[tier];
    cairn_registry_set_budget(cairn_pager.registry, tier, room < budget ? room : budget);
    cairn_tier_figures figures = cairn_registry_figures(cairn_pager.registry, tier);
    cairn_registry_set_budget(cairn_pager.registry, tier, budget);
    cairn_page_table_unlock();
    pthread_mutex_unlock(&lock);
    return figures;
}

cairn_tier_figures cairn_setup_figures(cairn_tier tier) {
    if (cairn_tier_is_gpu(tier))
        return gpu_figures(tier);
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
    char gpu[16];
    cairn_tier order[CAIRN_TIER_COUNT];
    pthread_mutex_lock(&lock);
    if (current.ram > 0)
        snprintf(budget, sizeof budget, "%zu MiB", current.ram >> 20);
    int count = cairn_options_spill_order(&current, order);
    snprintf(gpu, sizeof gpu, "%d", current.places.gpu);
    snprintf(folder, sizeof folder, "%s", cairn_place_of(&current.places, CAIRN_NVME_MMAP));
    pthread_mutex_unlock(&lock);
    for (int i = 0; i < count; i++)
        snprintf(tiers + strlen(tiers), sizeof tiers - strlen(tiers), "%s%s", i ? ", " : "",
                 cairn_tier_name(order[i]));
    visit("ram budget", budget, context);
    visit("spill to", tiers, context);
    visit("spill folder", folder, context);
    visit("gpu", gpu, context);
    cairn_stores_visit_info(visit, context);
}
