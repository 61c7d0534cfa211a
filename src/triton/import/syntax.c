#include "triton/import/syntax.h"

#include <stdio.h>
#include <string.h>

#include "base/arith.h"

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_$."
#define NAME WORD "-#"

enum { MOST_RESULTS = 4096, MOST_LOCATION_STEPS = 256, PATH_SIZE = 4096 };

/* Reads the string that starts at `at`, of which `out` takes what fits. Gives what follows it. */
static const char *read_string(const char *at, char *out, size_t size) {
    size_t length = 0;
    for (at++; *at && *at != '"'; at++) {
        char byte = *at;
        if (byte == '\\' && strspn(at + 1, "0123456789ABCDEF") >= 2) {
            byte = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        } else if (byte == '\\' && at[1]) {
            byte = *++at;
        }
        if (length + 1 < size)
            out[length++] = byte;
    }
    if (size > 0)
        out[length] = '\0';
    return *at ? at + 1 : at;
}

static const char *take_string(tt_arena *arena, const char **at) {
    size_t size = (size_t)(read_string(*at, NULL, 0) - *at);
    char *text = cairn_tt_allocate(arena, size);
    *at = read_string(*at, text, size);
    return text;
}

static const char *take(tt_arena *arena, const char **at, size_t length) {
    *at += length;
    return memcpy(cairn_tt_allocate(arena, length + 1), *at - length, length);
}

static const char *take_name(tt_arena *arena, const char **at) {
    return take(arena, at, 1 + strspn(*at + 1, NAME));
}

static const char *take_word_or_string(tt_arena *arena, const char **at) {
    return **at == '"' ? take_string(arena, at) : take(arena, at, strspn(*at, WORD));
}

/* Takes all up to the bracket that closes the first one. */
static const char *take_bracketed(tt_arena *arena, const char **at, char opening, char closing) {
    const char *end = *at;
    for (int depth = 0; *end;) {
        char byte = *end;
        end = byte == '"' ? read_string(end, NULL, 0) : end + 1;
        depth += byte == opening;
        if (byte == closing && --depth == 0)
            break;
    }
    return take(arena, at, (size_t)(end - *at));
}

static bool read_element(const char *at, tt_element *out) {
    size_t length = strspn(at, WORD);
    for (int element = 0; element < TT_ELEMENT_COUNT; element++) {
        const char *name = tt_info((tt_element)element).name;
        *out = (tt_element)element;
        if (strlen(name) == length && tt_starts_with(at, name))
            return true;
    }
    return false;
}

static bool read_type(const char *at, tt_written_type *out) {
    tt_type *type = &out->type;
    if (tt_starts_with(at, "tensor<")) {
        for (at += strlen("tensor<"); *at >= '1' && *at <= '9';) {
            char *end = NULL;
            long size = strtol(at, &end, 10);
            if (*end != 'x' || type->rank == TT_MAX_RANK || (size & (size - 1)) != 0 ||
                size > TT_MAX_BLOCK / tt_count(type))
                return false;
            type->shape[type->rank++] = (int32_t)size;
            at = end + 1;
        }
    }
    if (!tt_starts_with(at, "!tt.ptr<"))
        return read_element(at, &type->element);
    at += strlen("!tt.ptr<");
    type->element = out->pointee = TT_I64;
    out->is_pointer = true;
    out->points_to_pointer = tt_starts_with(at, "!tt.ptr<");
    return out->points_to_pointer || read_element(at, &out->pointee);
}

static bool starts_type(const char *at) {
    size_t letters = strspn(at, "bfi");
    return *at == '!' || tt_starts_with(at, "tensor<") ||
           (letters > 0 && at[letters] >= '1' && at[letters] <= '9');
}

static void take_type(tt_arena *arena, const char **at, tt_statement *statement) {
    size_t length = 1 + strspn(*at + 1, WORD);
    const char *text =
        (*at)[length] == '<' ? take_bracketed(arena, at, '<', '>') : take(arena, at, length);
    tt_written_type *type = TT_NEW(arena, tt_written_type);
    if (!read_type(text, type) && !statement->unknown_type)
        statement->unknown_type = text;
    cairn_tt_push(arena, &statement->types, type);
}

static void take_location(tt_arena *arena, const char **at, tt_statement *statement) {
    statement->location = take_bracketed(arena, at, '(', ')');
    const char *name = statement->location + strlen("loc(");
    tt_array *names = &statement->source_names;
    if (*name == '"' && *read_string(name, NULL, 0) != ':' && names->count > 0)
        names->items[names->count - 1] = (void *)take_string(arena, &name);
}

/* `%x:2` stands for `%x#0` and `%x#1`. */
static void take_results(tt_arena *arena, const char **at, tt_statement *statement) {
    while (**at == '%') {
        const char *name = take_name(arena, at);
        char *end = (char *)*at;
        long count = **at == ':' ? strtol(*at + 1, &end, 10) : 0;
        TT_EXPECT(arena, count <= MOST_RESULTS);
        for (long i = 0; i < cairn_max(count, 1); i++)
            cairn_tt_push(arena, &statement->results,
                          count ? cairn_tt_format(arena, "%s#%ld", name, i) : name);
        *at = end + strspn(end, ", =");
    }
}

/* Types come after the first colon, and never in the braces round attributes. */
static void take_rest(tt_arena *arena, const char *at, tt_statement *statement) {
    tt_text words = {0};
    bool has_colon = false;
    for (int braces = 0; *at && !tt_starts_with(at, "//");) {
        if (*at == '"') {
            cairn_tt_push(arena, &statement->strings, take_string(arena, &at));
        } else if (*at == '%' || *at == '^') {
            cairn_tt_push(arena, &statement->names, take_name(arena, &at));
            cairn_tt_push(arena, &statement->source_names, NULL);
        } else if (*at == '@') {
            at++;
            statement->symbol = take_word_or_string(arena, &at);
        } else if (tt_starts_with(at, "loc(")) {
            take_location(arena, &at, statement);
        } else if (has_colon && braces == 0 && starts_type(at)) {
            take_type(arena, &at, statement);
        } else {
            braces += (*at == '{') - (*at == '}');
            has_colon |= *at == ':' && braces == 0;
            size_t length = (size_t)cairn_max((int64_t)strspn(at, WORD), 1);
            cairn_tt_append(arena, &words, "%s", take(arena, &at, length));
        }
    }
    statement->words = tt_string(words);
}

static tt_statement *read_statement(tt_arena *arena, const char *at) {
    tt_statement *statement = TT_NEW(arena, tt_statement);
    take_results(arena, &at, statement);
    statement->op = *at == '}'   ? take(arena, &at, 1)
                    : *at == '^' ? take_name(arena, &at)
                                 : take_word_or_string(arena, &at);
    take_rest(arena, at, statement);
    if (strcmp(statement->op, "tt.func") == 0 && statement->symbol)
        cairn_tt_bind(arena, TT_FUNCTION_SCOPE, statement->symbol, statement);
    return statement;
}

tt_statement *cairn_tt_parse(tt_arena *arena, const char *text) {
    tt_statement *first = NULL;
    tt_statement **link = &first;
    tt_array open = {0};
    while (*(text += strspn(text, " \r\n"))) {
        const char *line = take(arena, &text, strcspn(text, "\r\n"));
        if (*line == '#') {
            const char *name = take_name(arena, &line);
            cairn_tt_bind(arena, TT_LOCATION_SCOPE, name, line);
            continue;
        }
        tt_statement *statement = *link = read_statement(arena, line);
        link = &statement->next;
        if (*line == '}') {
            TT_EXPECT(arena, open.count > 0);
            tt_statement *opener = open.items[--open.count];
            opener->closer = statement;
        }
        if (line[strlen(line) - 1] == '{')
            cairn_tt_push(arena, &open, statement);
    }
    TT_EXPECT(arena, first && open.count == 0);
    /* A location follows its statement's last region. */
    for (tt_statement *statement = first; statement; statement = statement->next)
        for (const tt_statement *closer = statement->closer; closer; closer = closer->closer)
            statement->location = closer->location;
    return first;
}

const char *cairn_tt_attribute(const tt_statement *statement, const char *key) {
    for (const char *at = statement->words; (at = strstr(at, key)); at++)
        if (tt_starts_with(at + strlen(key), " = "))
            return at + strlen(key) + strlen(" = ");
    return "";
}

/* A call site lists the callee first. True once a place of the user's is found. */
static bool find_place(const tt_arena *arena, const char *at, int *steps, char *out, size_t size) {
    while (at && *(at += strcspn(at, "\"#")) && ++*steps < MOST_LOCATION_STEPS) {
        if (*at == '#') {
            char alias[32];
            int length = (int)strspn(at, NAME);
            snprintf(alias, sizeof alias, "%.*s", length, at);
            if (find_place(arena, cairn_tt_look_up(arena, TT_LOCATION_SCOPE, alias), steps, out,
                           size))
                return true;
            at += length;
            continue;
        }
        const char *end = read_string(at, NULL, 0);
        if (*end == ':') {
            read_string(at, out, size - sizeof ":-2147483648");
            bool is_users = !strstr(out, "/triton/language/");
            sprintf(out + strlen(out), ":%d", (int)strtol(end + 1, NULL, 10));
            if (is_users)
                return true;
        }
        at = end;
    }
    return false;
}

void cairn_tt_describe_location(const tt_arena *arena, const char *location, char *out,
                                size_t size) {
    char place[PATH_SIZE] = "an unknown line";
    find_place(arena, location, &(int){0}, place, sizeof place);
    size_t length = strlen(place);
    snprintf(out, size, "%s", place + (length < size ? 0 : length + 1 - size));
}
