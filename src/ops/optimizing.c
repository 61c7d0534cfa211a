#include "cairn/private.h"

static _Thread_local bool is_optimizing;

bool cairn_set_optimizing(bool is_on) {
    const bool previous = is_optimizing;
    is_optimizing = is_on;
    return previous;
}

bool cairn_is_optimizing(void) {
    return is_optimizing;
}
