#include "model/words.h"

#include <inttypes.h>
#include <string.h>

#include "base/list.h"

bool cairn_words_note(cairn_words *words, cairn_status status) {
    if (words->status == CAIRN_OK)
        words->status = status;
    return words->status == CAIRN_OK;
}

static cairn_status make_room(cairn_words *words, int count) {
    if (words->is_reading) {
        CAIRN_REQUIRE(count <= words->count - words->next, "its table ends too soon");
        return CAIRN_OK;
    }
    CAIRN_REQUIRE(count <= CAIRN_MOST_WORDS - words->count,
                  "the traces take more than the %d MiB that a model file allows",
                  CAIRN_MOST_WORDS >> 17);
    return CAIRN_RESERVE(words->items, words->capacity, words->count + count);
}

/* The next words, which are 0 if they are to be written. NULL after any failure. */
static int64_t *take(cairn_words *words, int count) {
    if (words->status != CAIRN_OK || !cairn_words_note(words, make_room(words, count)))
        return NULL;
    int *end = words->is_reading ? &words->next : &words->count;
    int64_t *first = words->items + *end;
    *end += count;
    return words->is_reading ? first : memset(first, 0, (size_t)count * sizeof *first);
}

int64_t cairn_code_word(cairn_words *words, const char *what, int64_t value, int64_t least,
                        int64_t most) {
    int64_t *word = take(words, 1);
    if (word && !words->is_reading)
        *word = value;
    if (word && (*word < least || *word > most))
        words->status = CAIRN_FAIL(CAIRN_INVALID_ARGUMENT,
                                   "%s should be from %" PRId64 " to %" PRId64 ", not %" PRId64,
                                   what, least, most, *word);
    if (!words->is_reading)
        return value;
    return word && words->status == CAIRN_OK ? *word : least;
}

void cairn_code_count(cairn_words *words, const char *what, int *count, int most) {
    CAIRN_CODE(words, *count, what, 0, most);
    if (words->is_reading && words->status == CAIRN_OK &&
        !cairn_words_note(words, make_room(words, *count)))
        *count = 0;
}

void cairn_code_flag(cairn_words *words, bool *flag) {
    CAIRN_CODE(words, *flag, "a flag", 0, 1);
}

void cairn_code_bits(cairn_words *words, void *number, size_t size) {
    int64_t word = 0;
    memcpy(&word, number, size);
    word = cairn_code_word(words, "a number", word, INT64_MIN, INT64_MAX);
    memcpy(number, &word, size);
}

void cairn_code_long_text(cairn_words *words, const char **text, int most) {
    size_t length = words->is_reading ? 0 : strlen(*text);
    CAIRN_CODE(words, length, "the length of a text", 0, most);
    char *bytes = (char *)take(words, (int)(length / sizeof(int64_t) + 1));
    if (!words->is_reading) {
        if (bytes)
            memcpy(bytes, *text, length + 1);
        return;
    }
    if (bytes && strnlen(bytes, length + 1) != length)
        words->status = CAIRN_FAIL(CAIRN_INVALID_ARGUMENT, "a text does not have its length");
    *text = words->status == CAIRN_OK ? bytes : "";
}

void cairn_code_shape(cairn_words *words, int *rank, int64_t *shape) {
    CAIRN_CODE(words, *rank, "a rank", 0, CAIRN_MAX_RANK);
    for (int axis = 0; axis < *rank; axis++)
        CAIRN_CODE(words, shape[axis], "the size of an axis", 0, CAIRN_MAX_ELEMENTS);
    if (words->status == CAIRN_OK)
        words->status = cairn_check_shape("a tensor", *rank, shape);
}
