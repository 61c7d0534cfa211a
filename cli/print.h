/* What the subcommands print. A name comes from a file, so it never reaches a terminal as it is. */
#ifndef CAIRN_CLI_PRINT_H
#define CAIRN_CLI_PRINT_H

#include <stdio.h>

#include <cairn/cairn.h>

/* Control characters, and bytes that are not UTF-8, come out as \xNN. */
void print_escaped(FILE *file, const char *text);

/* One line, with the value in a column. */
__attribute__((format(printf, 2, 3))) void print_fact(const char *name, const char *format, ...);

/* The entry point's name, and a line for each of its tensors. */
void print_entry(const cairn_entry *entry);

/* Such as "86.7 MiB". */
typedef struct size_text {
    char text[32];
} size_text;
size_text size_as_text(int64_t bytes);

/* One line on standard error. `detail` may be NULL. Gives FAILED. */
int print_error(const char *problem, const char *detail);

/* Gives the exit status, and prints the library's message if that is a failure. */
int report(cairn_status status);

#endif
