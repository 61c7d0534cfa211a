#include "stream/error_slot.h"

#include <stdio.h>

static void keep(cairn_error_slot *slot, cairn_status status, bool is_notice) {
    pthread_mutex_lock(&slot->lock);
    if (atomic_load(&slot->status) == CAIRN_OK || (slot->is_notice && !is_notice)) {
        snprintf(slot->message, sizeof slot->message, "%s", cairn_last_error());
        slot->is_notice = is_notice;
        atomic_store(&slot->status, status);
    }
    pthread_mutex_unlock(&slot->lock);
}

void cairn_keep_error(cairn_error_slot *slot, cairn_status status) {
    keep(slot, status, false);
}

void cairn_keep_notice(cairn_error_slot *slot, cairn_status status) {
    keep(slot, status, true);
}

void cairn_drop_notice(cairn_error_slot *slot) {
    pthread_mutex_lock(&slot->lock);
    if (slot->is_notice)
        atomic_store(&slot->status, CAIRN_OK);
    pthread_mutex_unlock(&slot->lock);
}

static cairn_status take(cairn_error_slot *slot, bool notices_too) {
    if (atomic_load(&slot->status) == CAIRN_OK)
        return CAIRN_OK;
    pthread_mutex_lock(&slot->lock);
    cairn_status status =
        notices_too || !slot->is_notice ? atomic_exchange(&slot->status, CAIRN_OK) : CAIRN_OK;
    if (status != CAIRN_OK)
        cairn_set_error("%s. That op was queued by an earlier call; set ASCEND_LAUNCH_BLOCKING=1 "
                        "to get its error from that call",
                        slot->message);
    pthread_mutex_unlock(&slot->lock);
    return status;
}

cairn_status cairn_take_error_or_notice(cairn_error_slot *slot) {
    return take(slot, true);
}

cairn_status cairn_take_error(cairn_error_slot *slot) {
    return take(slot, false);
}
