/* Splits the printed form of Triton's IR into statements. MLIR prints one on each line, and each op
 * has a syntax of its own, so a line is only sorted into its names, types, strings and the rest. */
#ifndef CAIRN_TRITON_IMPORT_SYNTAX_H
#define CAIRN_TRITON_IMPORT_SYNTAX_H

#include "triton/arena.h"
#include "triton/types.h"

/* Scopes of the arena's names. Each call of a function has a positive one. */
enum { TT_LOCATION_SCOPE = -1, TT_FUNCTION_SCOPE = -2 };

typedef struct tt_written_type {
    tt_type type;
    bool is_pointer, points_to_pointer;
    tt_element pointee;
} tt_written_type;

typedef struct tt_statement {
    const char *op; /* or a label such as "^bb1", or "}" */
    tt_array results;
    tt_array names;        /* of values and labels */
    tt_array source_names; /* what the kernel's source calls each of those, or NULL */
    tt_array types, strings;
    const char *symbol;
    const char *words;        /* all that follows the op, less strings and locations */
    const char *unknown_type; /* the first one that Cairn does not have */
    const char *location;
    struct tt_statement *next;
    struct tt_statement *closer; /* of the region that it opens */
} tt_statement;

/* Gives the first statement, and binds each function's name to its header. */
tt_statement *cairn_tt_parse(tt_arena *arena, const char *text);

/* What follows `key = ` in the statement, or "". */
const char *cairn_tt_attribute(const tt_statement *statement, const char *key);

/* Writes "file:line" for the innermost place outside Triton's own library. It cannot fail. */
void cairn_tt_describe_location(const tt_arena *arena, const char *location, char *out,
                                size_t size);

static inline bool tt_starts_with(const char *text, const char *start) {
    return __builtin_strncmp(text, start, __builtin_strlen(start)) == 0;
}

#endif
