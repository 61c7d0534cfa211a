#include "memory/pager/backings.h"

#include "memory/bounce.h"
#include "memory/origins/user_file.h"
#include "memory/pager/copies.h"
#include "memory/pager/loads.h"
#include "memory/pager/prefetch_queue.h"

/* Taken before the pager's lock, and kept while that is released. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void cairn_backings_lock(void) {
    pthread_mutex_lock(&lock);
}

void cairn_backings_unlock(void) {
    pthread_mutex_unlock(&lock);
}

cairn_status cairn_run_list_add(cairn_run_list *list, cairn_run run) {
    cairn_run *last = list->count > 0 ? &list->runs[list->count - 1] : NULL;
    if (list->count > 0 && last->origin == run.origin && last->at + last->size == run.at &&
        last->offset + last->size == run.offset) {
        last->size += run.size;
        return CAIRN_OK;
    }
    CAIRN_TRY(CAIRN_RESERVE(list->runs, list->capacity, list->count + 1));
    list->runs[list->count++] = run;
    cairn_origin_hold(run.origin);
    return CAIRN_OK;
}

void cairn_run_list_clear(cairn_run_list *list) {
    for (int i = 0; i < list->count; i++)
        cairn_origin_drop(list->runs[i].origin);
    free(list->runs);
    *list = (cairn_run_list){0};
}

/* Adds what the run has of [begin, end), if anything, and moves it by `shift`. */
static cairn_status add_within(cairn_run_list *list, cairn_run run, int64_t begin, int64_t end,
                               int64_t shift) {
    begin = cairn_max(begin, run.at);
    end = cairn_min(end, run.at + run.size);
    if (begin >= end)
        return CAIRN_OK;
    return cairn_run_list_add(
        list, (cairn_run){begin + shift, end - begin, run.origin, run.offset + begin - run.at});
}

static cairn_part *part_at(cairn_paged *record, int64_t byte) {
    return &record->parts[cairn_page_number(record->data + byte) - cairn_page_number(record->data)];
}

static int64_t start_of(const cairn_part *part) {
    return part->data - part->owner->data;
}

static bool would_lose_data(const cairn_part *part, cairn_run run) {
    bool is_covered =
        run.at <= start_of(part) && start_of(part) + (int64_t)part->size <= run.at + run.size;
    return !is_covered && !part->backing && (part->is_resident || part->copy != CAIRN_NO_TIER);
}

static bool is_any_page_busy(cairn_paged *record, const cairn_run_list *list) {
    for (const cairn_run *run = list->runs; run < list->runs + list->count; run++)
        for (const cairn_part *part = part_at(record, run->at);
             part <= part_at(record, run->at + run->size - 1); part++)
            if (part->page->is_busy)
                return true;
    return false;
}

static bool may_back(cairn_paged *record, const cairn_run_list *list) {
    bool may = record->holds == 0 && !record->is_pinned && !record->is_moving;
    for (const cairn_run *run = list->runs; may && run < list->runs + list->count; run++)
        may = !would_lose_data(part_at(record, run->at), *run) &&
              !would_lose_data(part_at(record, run->at + run->size - 1), *run);
    return may;
}

/* The part's runs, with `run` in the place of what it covers. */
static cairn_status merge(const cairn_part *part, cairn_run run, cairn_run_list *out) {
    const int count = part->backing ? part->backing->count : 0;
    run.at -= start_of(part);
    for (int i = 0; i < count; i++)
        CAIRN_TRY(add_within(out, part->backing->runs[i], 0, run.at, 0));
    CAIRN_TRY(add_within(out, run, 0, (int64_t)part->size, 0));
    for (int i = 0; i < count; i++)
        CAIRN_TRY(add_within(out, part->backing->runs[i], run.at + run.size, INT64_MAX, 0));
    return CAIRN_OK;
}

static cairn_status back_part(cairn_part *part, cairn_run run) {
    cairn_run_list merged = {0};
    cairn_status status = merge(part, run, &merged);
    if (status == CAIRN_OK)
        status = cairn_part_set_backing(part, merged.runs, merged.count);
    if (status != CAIRN_OK) {
        cairn_run_list_clear(&merged);
        return status;
    }
    cairn_part_set_resident(part, false);
    return CAIRN_OK;
}

static cairn_status back_record(cairn_paged *record, const cairn_run_list *list) {
    while (is_any_page_busy(record, list))
        cairn_page_table_wait();
    if (!may_back(record, list))
        return CAIRN_FAIL(CAIRN_UNSUPPORTED, "the buffer cannot be read from a file");
    record->home = CAIRN_NO_TIER;
    for (const cairn_run *run = list->runs; run < list->runs + list->count; run++)
        for (cairn_part *part = part_at(record, run->at);
             part <= part_at(record, run->at + run->size - 1); part++)
            CAIRN_TRY(back_part(part, *run));
    return CAIRN_OK;
}

cairn_status cairn_back_with_runs(cairn_buffer *buffer, const cairn_run_list *list) {
    cairn_page_table_lock();
    cairn_status status = buffer->paged ? back_record(buffer->paged, list)
                                        : CAIRN_FAIL(CAIRN_UNSUPPORTED, "the pager is off");
    cairn_page_table_unlock();
    return status;
}

bool cairn_claim_origins(const cairn_buffer *buffer, size_t size) {
    cairn_page_table_lock();
    cairn_paged *record = buffer->paged;
    bool claims = record && record->parts->backing && !record->was_read &&
                  record->passed_on + size <= record->size;
    if (claims)
        record->passed_on += size;
    cairn_page_table_unlock();
    return claims;
}

static cairn_status find_runs(cairn_paged *record, cairn_extent extent, cairn_run_list *out) {
    int64_t found = extent.begin;
    for (const cairn_part *part = part_at(record, extent.begin);
         part <= part_at(record, extent.end - 1) && part->backing; part++) {
        for (int i = 0; i < part->backing->count; i++) {
            cairn_run run = part->backing->runs[i];
            run.at += start_of(part);
            if (run.at > found)
                break;
            CAIRN_TRY(add_within(out, run, found, extent.end, -extent.begin));
            found = cairn_max(found, run.at + run.size);
        }
    }
    return found >= extent.end ? CAIRN_OK
                               : CAIRN_FAIL(CAIRN_UNSUPPORTED, "the bytes are not all in files");
}

cairn_status cairn_find_runs(const cairn_buffer *buffer, cairn_extent extent, cairn_run_list *out) {
    cairn_page_table_lock();
    cairn_status status = buffer->paged ? find_runs(buffer->paged, extent, out)
                                        : CAIRN_FAIL(CAIRN_UNSUPPORTED, "the pager is off");
    cairn_page_table_unlock();
    return status;
}

static bool needs(const cairn_backing *backing, const struct stat *file) {
    for (int i = 0; i < backing->count; i++)
        if (cairn_user_file_is(backing->runs[i].origin->file, file))
            return true;
    return false;
}

/* A part that is not all in RAM goes by way of `bounce`, so that it evicts nothing, and since its
 * own memory may have a new owner. Bytes that an earlier write to the file has lost stay lost. */
static cairn_status release_part(cairn_part *part, char *bounce, uint64_t task) {
    if (!cairn_part_is_away(part)) {
        cairn_part_set_dirty(part, true);
        return CAIRN_OK;
    }
    cairn_page *page = part->page;
    char *data = bounce + (part->data - page->address);
    part->owner->references++;
    cairn_page_set_busy(page, true);
    cairn_status status = cairn_read_part(part, data, task);
    if (status == CAIRN_OK)
        status = cairn_clean_part(part, data, task);
    cairn_page_set_busy(page, false);
    cairn_prefetch_revisit(page);
    cairn_record_drop(part->owner);
    return status == CAIRN_INVALID_DATA ? CAIRN_OK : status;
}

/* The list changes whenever the lock is released, so an empty backing marks the place in it. */
cairn_status cairn_release_backings(const struct stat *file) {
    char *bounce = NULL;
    CAIRN_TRY(cairn_bounce_take(&bounce));
    cairn_status status = CAIRN_OK;
    cairn_backing mark = {0};
    cairn_backings_lock();
    cairn_page_table_lock();
    const uint64_t task = ++cairn_pager.last_task;
    for (cairn_backing_insert(&mark, NULL); status == CAIRN_OK && mark.next;) {
        cairn_backing *next = mark.next;
        if (needs(next, file) && next->part->page->is_busy) {
            cairn_page_table_wait();
            continue;
        }
        cairn_backing_remove(&mark);
        cairn_backing_insert(&mark, next);
        if (needs(next, file))
            status = release_part(next->part, bounce, task);
    }
    cairn_backing_remove(&mark);
    cairn_page_table_unlock();
    cairn_backings_unlock();
    cairn_bounce_give_back(bounce);
    return status;
}
