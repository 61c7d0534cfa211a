#include "cpu/ops/merge.h"

#include <string.h>

#include "base/os.h"
#include "cpu/ops/line.h"

_Static_assert((int)CAIRN_KEYS_AHEAD <= (int)STRIP, "a run's keys are read at once");

static line line_in(const cairn_tensor *vector) {
    return (line){cairn_view_data(vector), vector->dtype, vector->shape[0], vector->strides[0]};
}

static void read_keys(cairn_sorted_run *run, bool descending) {
    const line values = line_in(&run->values);
    const int64_t count = cairn_min(CAIRN_KEYS_AHEAD, run->end - run->done);
    cairn_word words[CAIRN_KEYS_AHEAD];
    read_wide(&values, run->done, count, words);
    run->keys_from = run->done;
    for (int64_t i = 0; i < count; i++) {
        const uint64_t key = key_of(words[i], cairn_dtype_is_float(values.dtype));
        run->keys[i] = descending ? ~key : key;
    }
}

/* Of equal keys, the earlier run's comes first. */
static bool comes_before(const cairn_sorted_run *runs, int a, int b) {
    const uint64_t own = runs[a].keys[runs[a].done - runs[a].keys_from];
    const uint64_t other = runs[b].keys[runs[b].done - runs[b].keys_from];
    return own != other ? own < other : a < b;
}

/* Place i of the binary heap is in runs[i].heap. */
static void sift_down(cairn_sorted_run *runs, int size, int place) {
    const int moved = runs[place].heap;
    for (int child = 2 * place + 1; child < size; place = child, child = 2 * place + 1) {
        child += child + 1 < size && comes_before(runs, runs[child + 1].heap, runs[child].heap);
        if (!comes_before(runs, runs[child].heap, moved))
            break;
        runs[place].heap = runs[child].heap;
    }
    runs[place].heap = moved;
}

static void move_first(cairn_sorted_run *to, cairn_sorted_run *from) {
    const line values[] = {line_in(&to->values), line_in(&from->values)};
    const line indices[] = {line_in(&to->indices), line_in(&from->indices)};
    if (values[0].data)
        memcpy(element(&values[0], to->done), element(&values[1], from->done),
               (size_t)cairn_dtype_bytes(values[0].dtype));
    if (indices[0].data)
        *(int64_t *)element(&indices[0], to->done) =
            from->base + *(const int64_t *)element(&indices[1], from->done);
    to->done++;
    from->done++;
}

void cairn_merge_windows(cairn_sorted_run *out, cairn_sorted_run *inputs, int count,
                         bool descending) {
    const uint64_t mode = cairn_os_enter_default_float_mode();
    int size = 0;
    for (int i = 0; i < count; i++) {
        if (inputs[i].done < inputs[i].end) {
            read_keys(&inputs[i], descending);
            inputs[size++].heap = i;
        }
    }
    for (int place = size / 2 - 1; place >= 0; place--)
        sift_down(inputs, size, place);
    while (out->done < out->end) {
        cairn_sorted_run *first = &inputs[inputs->heap];
        move_first(out, first);
        if (first->done == first->length)
            inputs->heap = inputs[--size].heap;
        else if (first->done == first->end)
            break;
        else if (first->done == first->keys_from + CAIRN_KEYS_AHEAD)
            read_keys(first, descending);
        sift_down(inputs, size, 0);
    }
    cairn_os_restore_float_mode(mode);
}
