#include "cpu/ops/sort.h"

#include <string.h>

/* Up to FEW_ITEMS, insertion sort beats radix sort. */
enum { FEW_ITEMS = 64, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

static void insertion_sort(cairn_sort_item *items, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        cairn_sort_item item = items[i];
        int64_t place = i;
        for (; place > 0 && items[place - 1].key > item.key; place--)
            items[place] = items[place - 1];
        items[place] = item;
    }
}

static void sort_by_digit(cairn_sort_item *to, const cairn_sort_item *from, int64_t count,
                          int shift) {
    int64_t places[DIGITS] = {0};
    for (int64_t i = 0; i < count; i++)
        places[from[i].key >> shift & (DIGITS - 1)]++;
    for (int64_t digit = 0, before = 0; digit < DIGITS; digit++) {
        before += places[digit];
        places[digit] = before - places[digit];
    }
    for (int64_t i = 0; i < count; i++)
        to[places[from[i].key >> shift & (DIGITS - 1)]++] = from[i];
}

void cairn_sort_items(cairn_sort_item *items, cairn_sort_item *spare, int64_t count) {
    if (count <= FEW_ITEMS) {
        insertion_sort(items, count);
        return;
    }
    /* Keys from narrow dtypes agree in most bits, and the radix sort skips those. */
    uint64_t varying = 0;
    for (int64_t i = 1; i < count; i++)
        varying |= items[i].key ^ items[0].key;
    cairn_sort_item *from = items;
    while (varying) {
        int shift = __builtin_ctzll(varying);
        cairn_sort_item *to = from == items ? spare : items;
        sort_by_digit(to, from, count, shift);
        varying &= ~((uint64_t)(DIGITS - 1) << shift);
        from = to;
    }
    if (from != items)
        memcpy(items, from, (size_t)count * sizeof *items);
}

cairn_selection cairn_select_items(const line *input, int64_t begin, int64_t end,
                                   cairn_sort_order order, cairn_sort_item *items,
                                   cairn_selection best) {
    const int64_t capacity = order.capacity;
    for (int64_t start = begin; start < end; start += STRIP) {
        cairn_word words[STRIP];
        int64_t count = cairn_min(STRIP, end - start);
        read_wide(input, start, count, words);
        if (best.held + count > capacity) {
            cairn_sort_items(items, items + capacity, best.held);
            best = (cairn_selection){order.wanted, true, items[order.wanted - 1].key};
        }
        for (int64_t i = 0; i < count; i++) {
            uint64_t key = key_of(words[i], cairn_dtype_is_float(input->dtype));
            key = order.descending ? ~key : key;
            if (!best.is_bounded || key < best.bound)
                items[best.held++] = (cairn_sort_item){key, start + i};
        }
    }
    if (end == input->length)
        cairn_sort_items(items, items + capacity, best.held);
    return best;
}

void cairn_write_indices(const line *indices, const cairn_sort_item *items) {
    for (int64_t i = 0; i < indices->length; i++)
        *(int64_t *)element(indices, i) = items[i].position;
}

void cairn_write_values(const line *input, const line *values, const cairn_sort_item *items) {
    for (int64_t start = 0; start < values->length; start += STRIP) {
        int64_t offsets[STRIP];
        int64_t count = cairn_min(STRIP, values->length - start);
        for (int64_t i = 0; i < count; i++)
            offsets[i] = items[start + i].position * input->stride;
        cairn_cpu_isa->transfers->gather[input->dtype](input->data, offsets, element(values, start),
                                                       values->stride, count);
    }
}
