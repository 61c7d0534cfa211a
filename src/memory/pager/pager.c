#include "memory/pager/pager.h"

#include "memory/pager/frames.h"
#include "memory/pager/holds.h"
#include "memory/pager/io_threads.h"

atomic_bool cairn_paging;

void cairn_pager_give_up(unsigned tiers) {
    cairn_page_table_lock();
    for (int tier = 0; tier < CAIRN_TIER_COUNT; tier++)
        if (tiers >> tier & 1)
            cairn_pager.given_up[tier] = cairn_pager.last_task;
    cairn_page_table_unlock();
}

cairn_status cairn_pager_attach(cairn_buffer *buffer) {
    cairn_page_table_lock();
    cairn_status status = cairn_record_create(buffer);
    cairn_page_table_unlock();
    return status;
}

void cairn_pager_detach(cairn_buffer *buffer) {
    cairn_paged *record = buffer->paged;
    cairn_page_table_lock();
    if (cairn_is_pinned_in_ram(record))
        cairn_record_pin_pages(record, -1);
    record->is_pinned = false;
    cairn_record_drop(record);
    cairn_page_table_unlock();
}

static void forget_pages(char *data, size_t size) {
    for (size_t at = 0; at < size; at += CAIRN_HUGE_PAGE) {
        cairn_page *page = cairn_page_at(data + at, false);
        if (!page)
            continue;
        while (page->parts || page->is_busy)
            cairn_page_table_wait();
        if (page->frame != CAIRN_NO_FRAME)
            cairn_remove_frame(page);
        cairn_page_remove(page);
    }
}

void cairn_pager_forget(char *data, size_t size) {
    cairn_page_table_lock();
    forget_pages(data, size);
    cairn_page_table_unlock();
}

static void drop_records(const cairn_list *segments) {
    for (int i = 0; i < segments->count; i++) {
        const cairn_paged_segment *segment = segments->items[i];
        for (int k = 0; k < segment->buffers.count; k++) {
            cairn_buffer *buffer = segment->buffers.items[k];
            if (buffer->paged)
                cairn_record_drop(buffer->paged);
            buffer->paged = NULL;
        }
        forget_pages(segment->data, segment->size);
    }
}

static cairn_status adopt(cairn_buffer *buffer) {
    if (buffer->opened > 0)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "Cannot start placing tensors while a host call is "
                                           "using one; set the budget before, or after");
    CAIRN_TRY(cairn_record_create(buffer));
    for (int64_t i = 0; i < buffer->paged->part_count; i++) {
        cairn_part *part = &buffer->paged->parts[i];
        if (part->page->frame == CAIRN_NO_FRAME)
            CAIRN_TRY(cairn_add_frame(part->page));
        cairn_part_set_resident(part, true);
        cairn_part_set_dirty(part, true);
    }
    return CAIRN_OK;
}

static void close_unused_pages(const cairn_paged_segment *segment) {
    for (size_t at = 0, end = 0; at < segment->size; at = end + CAIRN_HUGE_PAGE) {
        for (end = at; end < segment->size && !cairn_page_at(segment->data + end, false);)
            end += CAIRN_HUGE_PAGE;
        if (end > at)
            cairn_pages_close(segment->data + at, end - at);
    }
}

cairn_status cairn_pager_start(const cairn_list *segments) {
    cairn_page_table_lock();
    cairn_status status = cairn_start_io_threads();
    for (int i = 0; status == CAIRN_OK && i < segments->count; i++) {
        const cairn_paged_segment *segment = segments->items[i];
        for (int k = 0; status == CAIRN_OK && k < segment->buffers.count; k++)
            status = adopt(segment->buffers.items[k]);
    }
    if (status != CAIRN_OK)
        drop_records(segments);
    for (int i = 0; status == CAIRN_OK && i < segments->count; i++)
        close_unused_pages(segments->items[i]);
    atomic_store(&cairn_paging, status == CAIRN_OK);
    cairn_page_table_unlock();
    return status;
}

static bool is_plain(const cairn_paged *record) {
    bool plain = !record->is_pinned && record->holds == 0 && !record->is_moving;
    for (int64_t i = 0; plain && i < record->part_count; i++)
        plain = !cairn_part_is_away(&record->parts[i]) && !record->parts[i].is_warm;
    return plain && record->references == 1;
}

static bool may_stop(const cairn_list *segments) {
    bool may = !cairn_pager_has_budget() && cairn_pager.busy_pages == 0;
    for (int i = 0; may && i < segments->count; i++) {
        const cairn_paged_segment *segment = segments->items[i];
        for (int k = 0; may && k < segment->buffers.count; k++)
            may = is_plain(((const cairn_buffer *)segment->buffers.items[k])->paged);
    }
    for (int i = 0; may && i < segments->count; i++) {
        const cairn_paged_segment *segment = segments->items[i];
        may = cairn_pages_open(segment->data, segment->size);
    }
    return may;
}

cairn_status cairn_pager_stop_if_idle(const cairn_list *segments) {
    cairn_page_table_lock();
    if (may_stop(segments)) {
        drop_records(segments);
        atomic_store(&cairn_paging, false);
    }
    cairn_page_table_unlock();
    return CAIRN_OK;
}

/* Every operand is loaded: a host call may read what it says that it only writes, and may fail
 * before it writes. */
static cairn_status find_working_set(const cairn_operand *operands, int count,
                                     cairn_working_set *set) {
    for (int i = 0; i < count; i++)
        cairn_working_set_add(set, &operands[i].tensor, operands[i].access | CAIRN_READ);
    return cairn_working_set_settle(set);
}

cairn_status cairn_pager_open(const cairn_operand *operands, int count) {
    cairn_working_set set = {0};
    cairn_page_table_lock();
    cairn_status status = find_working_set(operands, count, &set);
    if (status == CAIRN_OK && set.count > 0)
        status = cairn_bring_in(&set, &(cairn_residency_policy){.name = "A host call",
                                                                .task = ++cairn_pager.last_task});
    for (int64_t i = 0; status == CAIRN_OK && i < set.count; i++)
        set.items[i].part->opened++;
    for (int i = 0; status == CAIRN_OK && i < count; i++)
        if (operands[i].tensor.buffer)
            operands[i].tensor.buffer->opened++;
    cairn_page_table_unlock();
    cairn_working_set_clear(&set);
    return status;
}

/* With no memory for the list, the parts stay in RAM until their buffers end. */
void cairn_pager_close(const cairn_operand *operands, int count) {
    cairn_working_set set = {0};
    cairn_page_table_lock();
    for (int i = 0; i < count; i++)
        if (operands[i].tensor.buffer && operands[i].tensor.buffer->opened > 0)
            operands[i].tensor.buffer->opened--;
    if (find_working_set(operands, count, &set) == CAIRN_OK && set.count > 0) {
        int64_t open = 0;
        for (int64_t i = 0; i < set.count; i++) {
            if (set.items[i].part->opened > 0) {
                set.items[i].part->opened--;
                set.items[open++] = set.items[i];
            }
        }
        set.count = open;
        cairn_let_go(&set);
    }
    cairn_page_table_unlock();
    cairn_working_set_clear(&set);
}
