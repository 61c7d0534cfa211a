#include "ir/footprint.h"

static void append_axis(cairn_footprint *print, int64_t repeats, int64_t step) {
    int last = print->rank - 1;
    if (last < 0 && step == print->run) {
        print->run *= repeats;
    } else if (last >= 0 && step == print->steps[last] * print->repeats[last]) {
        print->repeats[last] *= repeats;
    } else {
        print->repeats[print->rank] = repeats;
        print->steps[print->rank++] = step;
    }
}

cairn_footprint cairn_footprint_of(const cairn_tensor *view) {
    int64_t bytes = cairn_dtype_bytes(view->dtype);
    cairn_footprint print = {.extent = cairn_view_extent(view), .run = bytes};
    bool taken[CAIRN_MAX_RANK] = {false};
    for (int round = 0; round < view->rank; round++) {
        int next = -1;
        for (int axis = 0; axis < view->rank; axis++)
            if (!taken[axis] &&
                (next < 0 || cairn_abs(view->strides[axis]) < cairn_abs(view->strides[next])))
                next = axis;
        taken[next] = true;
        if (view->shape[next] > 1 && view->strides[next] != 0)
            append_axis(&print, view->shape[next], cairn_abs(view->strides[next]) * bytes);
    }
    return print;
}

/* How far the footprint reaches from its first byte, counting modulo `period`. */
static int64_t reach_within(const cairn_footprint *print, int64_t period) {
    int64_t reach = print->run;
    for (int axis = 0; axis < print->rank; axis++)
        reach += (print->repeats[axis] - 1) * (print->steps[axis] % period);
    return reach;
}

static bool are_apart_modulo_a_step(const cairn_footprint *a, const cairn_footprint *b) {
    for (int axis = 0; axis < a->rank; axis++) {
        int64_t period = a->steps[axis];
        int64_t gap = ((b->extent.begin - a->extent.begin) % period + period) % period;
        if (reach_within(a, period) <= gap && gap + reach_within(b, period) <= period)
            return true;
    }
    return false;
}

static bool footprints_may_meet(const cairn_footprint *a, const cairn_footprint *b) {
    return cairn_max(a->extent.begin, b->extent.begin) < cairn_min(a->extent.end, b->extent.end) &&
           !are_apart_modulo_a_step(a, b) && !are_apart_modulo_a_step(b, a);
}

bool cairn_views_may_meet(const cairn_tensor *a, const cairn_tensor *b) {
    if (!a->buffer || a->buffer != b->buffer)
        return false;
    cairn_footprint first = cairn_footprint_of(a);
    cairn_footprint second = cairn_footprint_of(b);
    return footprints_may_meet(&first, &second);
}

bool cairn_view_fills_buffer(const cairn_tensor *view) {
    cairn_footprint print = cairn_footprint_of(view);
    return print.rank == 0 && (size_t)(print.extent.end - print.extent.begin) == view->buffer->size;
}
