/* A model file taken apart, edits that damage it, and putting it together with right checksums. */
#ifndef CAIRN_TESTS_FUZZ_DAMAGE_H
#define CAIRN_TESTS_FUZZ_DAMAGE_H

#include "model/header.h"

#include "input.h"

enum { MOST_WORDS = 4096, MOST_DATA = 16 << 10, MOST_STORED = 12 };

typedef struct model_parts {
    cairn_header header; /* of the sound file; copies share it */
    int word_count;
    size_t data_size;
    int64_t words[MOST_WORDS]; /* the table */
    char data[MOST_DATA];      /* the tensors after it */
} model_parts;

void take_apart(const char *path, model_parts *out);

/* `header_edits` may be NULL. */
void put_together(const model_parts *parts, const char *path, input *header_edits);

/* Edits the table, the tensors' values or the header, and writes the result. Gives whether there
 * was any edit. */
bool write_damaged(input *in, model_parts *parts, const char *path);

#endif
