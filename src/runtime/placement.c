/* The public calls of the pager, which must first let queued work end. */
#include "cairn/placement.h"

#include "base/process.h"
#include "cpu/weights.h"
#include "graph/recorder.h"
#include "memory/origins/user_file.h"
#include "memory/pager/backings.h"
#include "memory/pager/moves.h"
#include "memory/pager/options.h"
#include "memory/pager/pager.h"
#include "memory/pager/setup.h"
#include "memory/segments.h"
#include "stream/startup.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Tiles read parts of a weight, so none is packed while the pager is on. */
static cairn_status unpack_and_start(void *unused) {
    (void)unused;
    cairn_memory_visit_buffers(cairn_weight_unpack);
    return cairn_memory_start_paging();
}

static cairn_status stop_if_idle(void *unused) {
    (void)unused;
    return cairn_memory_stop_paging_if_idle();
}

static cairn_status start_pager(void) {
    return cairn_pager_is_on() ? CAIRN_OK : cairn_while_queues_rest(unpack_and_start, NULL);
}

static cairn_status leave(cairn_status status) {
    pthread_mutex_unlock(&lock);
    return status;
}

/* Errors of queued work stay with their streams. It gives up the tiers in `unwanted` first. */
static cairn_status enter(unsigned unwanted) {
    CAIRN_TRY(cairn_runtime_start());
    CAIRN_TRY(cairn_check_may_wait());
    CAIRN_TRY(cairn_check_may_synchronize());
    cairn_pager_give_up(unwanted);
    CAIRN_TRY(cairn_timelines_await());
    pthread_mutex_lock(&lock);
    cairn_status status = cairn_timelines_wait();
    return status == CAIRN_OK ? status : leave(status);
}

cairn_status cairn_placement_configure(const cairn_setting *settings, int count,
                                       cairn_warning_handler warn, void *context) {
    CAIRN_REQUIRE(count == 0 || (count > 0 && settings), "the settings are missing");
    CAIRN_TRY(enter(cairn_tiers_unset_by(settings, count)));
    cairn_list warnings = {0};
    cairn_status status = cairn_setup_change(settings, count, start_pager, &warnings);
    if (cairn_pager_is_on() && !cairn_pager_has_budget())
        cairn_while_queues_rest(stop_if_idle, NULL);
    leave(status);
    cairn_give_warnings(&warnings, warn, context);
    return status;
}

static cairn_status check_buffer(const cairn_buffer *buffer) {
    CAIRN_REQUIRE(buffer && buffer->home == CAIRN_HOME_DEVICE,
                  "only a buffer of device memory has a tier");
    return cairn_refuse_forked_child();
}

cairn_status cairn_buffer_tier(cairn_buffer *buffer, cairn_tier *out) {
    CAIRN_TRY(check_buffer(buffer));
    CAIRN_REQUIRE_POINTER(out);
    *out = cairn_tier_of(buffer);
    return CAIRN_OK;
}

/* After success the pager is on, and the lock is held. */
static cairn_status enter_with(cairn_buffer *buffer, cairn_verdict *verdict) {
    *verdict = buffer ? CAIRN_VERDICT_INVALID : CAIRN_VERDICT_NULL;
    CAIRN_TRY(check_buffer(buffer));
    if (buffer->size == 0)
        return CAIRN_FAIL(CAIRN_REFUSED, "the tensor has no bytes to place");
    CAIRN_TRY(enter(0));
    cairn_status status = start_pager();
    return status == CAIRN_OK ? status : leave(status);
}

static cairn_status move(cairn_buffer *buffer, cairn_tier tier, cairn_verdict direction,
                         cairn_verdict *verdict) {
    cairn_verdict unwanted;
    verdict = verdict ? verdict : &unwanted;
    CAIRN_TRY(enter_with(buffer, verdict));
    if (!cairn_tier_name(tier))
        return leave(CAIRN_FAIL(CAIRN_REFUSED, "%d is not a tier", (int)tier));
    if (cairn_tier_is_gpu(tier))
        cairn_vram_try_again();
    return leave(cairn_move(buffer, tier, direction, verdict));
}

cairn_status cairn_buffer_promote(cairn_buffer *buffer, cairn_tier tier, cairn_verdict *verdict) {
    return move(buffer, tier, CAIRN_VERDICT_PROMOTED, verdict);
}

cairn_status cairn_buffer_demote(cairn_buffer *buffer, cairn_tier tier, cairn_verdict *verdict) {
    return move(buffer, tier, CAIRN_VERDICT_DEMOTED, verdict);
}

/* A tensor with no bytes is as good as pinned, so a loop over a model's need not leave it out. */
cairn_status cairn_buffer_pin(cairn_buffer *buffer, cairn_verdict *verdict) {
    cairn_verdict unwanted;
    verdict = verdict ? verdict : &unwanted;
    *verdict = CAIRN_VERDICT_OK;
    if (buffer && buffer->size == 0)
        return check_buffer(buffer);
    CAIRN_TRY(enter_with(buffer, verdict));
    return leave(cairn_pin(buffer, verdict));
}

cairn_status cairn_buffer_unpin(cairn_buffer *buffer) {
    CAIRN_TRY(check_buffer(buffer));
    CAIRN_TRY(enter(0));
    if (buffer->paged)
        cairn_unpin(buffer);
    return leave(CAIRN_OK);
}

cairn_status cairn_buffer_tier_address(cairn_buffer *buffer, uint64_t *out) {
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(enter_with(buffer, &(cairn_verdict){0}));
    return leave(cairn_locate_in_tier(buffer, out));
}

cairn_status cairn_placement_release_file(const char *path) {
    CAIRN_REQUIRE_POINTER(path);
    struct stat facts;
    if (cairn_is_forked_child() || !cairn_pager_is_on() || stat(path, &facts) != 0 ||
        !cairn_user_file_is_open(&facts))
        return CAIRN_OK;
    cairn_status status = cairn_release_backings(&facts);
    return status == CAIRN_OK
               ? status
               : CAIRN_FAIL(status, "Tensors are read from %s, and cannot be moved out of it: %s",
                            path, cairn_last_error());
}

cairn_status cairn_placement_figures(cairn_tier tier, cairn_tier_figures *out) {
    CAIRN_REQUIRE(cairn_tier_name(tier), "%d is not a tier", (int)tier);
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(cairn_runtime_start());
    *out = cairn_setup_figures(tier);
    if (tier == CAIRN_RAM_HOT && !cairn_pager_is_on()) {
        out->bytes = (uint64_t)cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_ALLOCATED_BYTES).current;
        out->count = (uint64_t)cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_ALLOCATIONS).current;
    }
    return CAIRN_OK;
}
