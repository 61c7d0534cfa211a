/* The subcommands. Each says what went wrong on standard error, and gives the exit status. */
#ifndef CAIRN_CLI_COMMANDS_H
#define CAIRN_CLI_COMMANDS_H

enum { SUCCEEDED = 0, FAILED = 1, MISUSED = 2 };

/* What was not given is NULL. */
typedef struct arguments {
    const char *model, *inputs, *outputs;
    const char *entry;
    double seconds;
} arguments;

int info_command(const arguments *given);
int run_command(const arguments *given);
int inspect_command(const arguments *given);
int bench_command(const arguments *given);

#endif
