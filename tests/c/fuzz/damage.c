#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "memory/origins/user_file.h"
#include "model/checksums.h"
#include "model/records.h"

#include "damage.h"

enum { CHECKSUMS, TABLE, WORD = sizeof(int64_t), MOST_EDITS = 6, LONGEST_NAME = 31 };

void take_apart(const char *path, model_parts *out) {
    cairn_origin *file = NULL;
    require(cairn_user_file_open(path, &file) == CAIRN_OK &&
                cairn_header_read(file, &out->header) == CAIRN_OK,
            "a sample can be read");
    const cairn_stored_tensor *table = &out->header.tensors[TABLE];
    const int64_t size = cairn_dense_bytes(&table->named.tensor);
    const int64_t rest = cairn_user_file_size(file) - table->start - size;
    require(size <= (int64_t)sizeof out->words && rest <= MOST_DATA &&
                out->header.count <= MOST_STORED &&
                file->read(file, table->start, size, (char *)out->words) == CAIRN_OK &&
                file->read(file, table->start + size, rest, out->data) == CAIRN_OK,
            "a sample is small");
    out->word_count = (int)(size / WORD);
    out->data_size = (size_t)rest;
    cairn_origin_drop(file);
}

static int up_to(input *in, int bound) {
    const int low = below(in, 256);
    return (low + 256 * below(in, 256)) % bound;
}

static int64_t changed(input *in, int64_t old) {
    static const int64_t extremes[] = {INT64_MIN,  INT64_MAX,  INT32_MAX,    INT32_MIN,
                                       1 << 16,    1 << 24,    1LL << 31,    1LL << 32,
                                       1LL << 40,  1LL << 48,  -(1LL << 48), 0x7FC00000,
                                       0x7F800000, 0x4F000000, 0xBF800000,   0x3FF0000000000000};
    const uint64_t bits = (uint64_t)old;
    switch (below(in, 9)) {
    case 0:
        return (int64_t)(bits - 1);
    case 1:
        return (int64_t)(bits + 1);
    case 2:
        return old / 2;
    case 3:
        return below(in, 2);
    case 4:
        return below(in, 12) - 1;
    case 5:
        return below(in, 256);
    case 6:
        return (int64_t)(0 - bits);
    case 7:
        return (int64_t)(bits << below(in, 20));
    default:
        return PICK(in, extremes);
    }
}

static bool starts_name(const model_parts *parts, int at) {
    const int64_t length = parts->words[at];
    if (length < 2 || length > LONGEST_NAME || at + length / WORD + 1 >= parts->word_count)
        return false;
    const char *text = (const char *)&parts->words[at + 1];
    return text[0] >= 'A' && text[1] >= '0' && strnlen(text, LONGEST_NAME + 1) == (size_t)length;
}

/* Nearly every record starts with a name, so a span from one name to a later one is likely to be
 * some whole instructions or ops. */
typedef struct span {
    int first, count;
} span;

static span pick_span(input *in, const model_parts *parts, int names) {
    int first = up_to(in, parts->word_count);
    while (first > 0 && !starts_name(parts, first))
        first--;
    int end = first + 1;
    while (end < parts->word_count && (!starts_name(parts, end) || --names > 0))
        end++;
    return (span){first, end - first};
}

static void replace(model_parts *parts, span old, const int64_t *words, int count) {
    static int64_t kept[MOST_WORDS];
    const int after = parts->word_count - old.first - old.count;
    const int total = old.first + count + after;
    if (total < 1 || total > MOST_WORDS)
        return;
    memcpy(kept, words, (size_t)count * WORD);
    memmove(&parts->words[old.first + count], &parts->words[old.first + old.count],
            (size_t)after * WORD);
    memcpy(&parts->words[old.first], kept, (size_t)count * WORD);
    parts->word_count = total;
}

static void rename_primitive(input *in, model_parts *parts) {
    static const char *const names[] = {
#define PRIMITIVE(name, arity) #name,
#include "ir/primitives.def"
        "CONSTANT", "SCALAR", "LOAD", "STORE", "INDEX", "RANDOM", "NARROW", "REDUCE", "CHECK"};
    const char *name = PICK(in, names);
    const int first = pick_span(in, parts, 1).first;
    int64_t words[2 + LONGEST_NAME / WORD] = {(int64_t)strlen(name)};
    memcpy(words + 1, name, (size_t)words[0]);
    if (starts_name(parts, first))
        replace(parts, (span){first, 2 + (int)parts->words[first] / WORD}, words,
                2 + (int)words[0] / WORD);
}

/* A size or a slot appears in many places, and a change to all of them may be consistent. */
static void change_alike(input *in, model_parts *parts, span where) {
    const int64_t old = parts->words[where.first + up_to(in, where.count)];
    const int64_t word = changed(in, old);
    const int spared = one_in(in, 2) ? below(in, 256) : 0;
    for (int at = where.first, found = 0; at < where.first + where.count; at++)
        if (parts->words[at] == old && !(spared >> found++ % 8 & 1))
            parts->words[at] = word;
}

static void change_values(input *in, model_parts *parts) {
    const int count = 1 << below(in, 8);
    const int64_t word = changed(in, 0x7F7F7F7F7F7F7F7F);
    const int words = (int)(parts->data_size / WORD);
    for (int i = 0, at = words > 0 ? up_to(in, words) : 0; i < count && at < words; i++, at++)
        memcpy(parts->data + (size_t)at * WORD, &word, WORD);
}

static void edit(input *in, model_parts *parts) {
    const int kind = below(in, 16);
    if (kind < 8) {
        int64_t *word = &parts->words[up_to(in, parts->word_count)];
        *word = changed(in, *word);
    } else if (kind < 12) {
        change_alike(in, parts, pick_span(in, parts, kind == 11 ? MOST_WORDS : 1));
    } else if (kind == 12) {
        const int names = 1 + below(in, 2);
        const span from = pick_span(in, parts, names);
        replace(parts, pick_span(in, parts, names), &parts->words[from.first], from.count);
    } else if (kind == 13) {
        rename_primitive(in, parts);
    } else if (kind == 14) {
        change_values(in, parts);
    } else {
        const int at = up_to(in, parts->word_count);
        const int count = below(in, 2);
        replace(parts, (span){at, 1 - count}, &(int64_t){changed(in, 1)}, count);
    }
}

static void edit_header(input *in, cairn_bytes header) {
    static const char letters[] = "0123456789-.e\"\\{}[],: BFIU";
    for (int edits = 1 + below(in, 4); edits > 0; edits--) {
        const int at = up_to(in, (int)header.size);
        header.data[at] = (char)(one_in(in, 4) ? below(in, 256) : PICK(in, letters));
    }
}

void put_together(const model_parts *parts, const char *path, input *header_edits) {
    static char body[sizeof parts->words + sizeof parts->data];
    uint64_t checksums[2 + sizeof body / CAIRN_BLOCK_BYTES];
    cairn_named_tensor tensors[MOST_STORED] = {0};
    const size_t table_size = (size_t)parts->word_count * WORD;
    const int64_t size = (int64_t)(table_size + parts->data_size);
    const int64_t count = cairn_checksum_count(size);
    memcpy(body, parts->words, table_size);
    memcpy(body + table_size, parts->data, parts->data_size);
    for (int i = 0; i < parts->header.count; i++)
        tensors[i] = parts->header.tensors[i].named;
    tensors[CHECKSUMS].tensor.shape[0] = count;
    tensors[TABLE].tensor.shape[0] = parts->word_count;
    cairn_bytes header;
    require(cairn_header_make(tensors, parts->header.count, CAIRN_MODEL_VERSION, &header) ==
                CAIRN_OK,
            "a header can be made");
    if (header_edits)
        edit_header(header_edits, header);
    for (int64_t at = 0; at < size; at += CAIRN_BLOCK_BYTES)
        checksums[1 + at / CAIRN_BLOCK_BYTES] =
            cairn_model_checksum(body + at, (size_t)cairn_min(size - at, CAIRN_BLOCK_BYTES));
    checksums[0] = cairn_first_checksum(header, checksums, count);

    unlink(path);
    const int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    require(cairn_write_all(file, header) &&
                cairn_write_all(file, (cairn_bytes){(char *)checksums, (size_t)count * WORD}) &&
                cairn_write_all(file, (cairn_bytes){body, (size_t)size}) && close(file) == 0,
            "the file can be written");
    free(header.data);
}

bool write_damaged(input *in, model_parts *parts, const char *path) {
    const bool edits_header = one_in(in, 16);
    const int edits = in->size == 0 ? 0 : 1 + (one_in(in, 2) ? below(in, MOST_EDITS) : 0);
    for (int i = 0; i < edits && !edits_header; i++)
        edit(in, parts);
    put_together(parts, path, edits_header ? in : NULL);
    return edits > 0 || edits_header;
}
