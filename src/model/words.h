/* A model file's table is a list of int64 words. One function describes each kind of record in it,
 * and both writes and reads that, so the two cannot drift apart. The first failure is kept, and
 * reading then gives each field its least value. */
#ifndef CAIRN_MODEL_WORDS_H
#define CAIRN_MODEL_WORDS_H

#include "ir/view.h"

enum { CAIRN_MOST_WORDS = 8 << 20, CAIRN_MOST_TEXT = 1024 };

/* Zero is an empty list to write to. */
typedef struct cairn_words {
    int64_t *items;
    int count, capacity;
    bool is_reading;
    int next; /* to read */
    cairn_status status;
} cairn_words;

/* Writes the value and gives it back, or gives the next word. `what` names it in a failure. */
int64_t cairn_code_word(cairn_words *words, const char *what, int64_t value, int64_t least,
                        int64_t most);

#define CAIRN_CODE(words, field, what, least, most)                                                \
    ((field) = (__typeof__(field))cairn_code_word(words, what, (int64_t)(field), least, most))

/* A count of records, which also cannot exceed the words that are left. */
void cairn_code_count(cairn_words *words, const char *what, int *count, int most);

void cairn_code_flag(cairn_words *words, bool *flag);

/* Any bits of a number of four or eight bytes. */
void cairn_code_bits(cairn_words *words, void *number, size_t size);

/* A text that was read lies in the words themselves. */
void cairn_code_long_text(cairn_words *words, const char **text, int most);

static inline void cairn_code_text(cairn_words *words, const char **text) {
    cairn_code_long_text(words, text, CAIRN_MOST_TEXT);
}

/* A rank and its sizes. */
void cairn_code_shape(cairn_words *words, int *rank, int64_t *shape);

/* Keeps the status, unless there was a failure before. Gives whether all is well. */
bool cairn_words_note(cairn_words *words, cairn_status status);

#endif
