/* The `cairn` command: reads the command line, and starts a subcommand. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "commands.h"
#include "print.h"

static const char usage[] =
    "usage: cairn run MODEL INPUTS OUTPUTS [--entry NAME]\n"
    "       cairn inspect MODEL\n"
    "       cairn bench MODEL [INPUTS] [--entry NAME] [--seconds N]\n"
    "       cairn info | --version | --help\n"
    "\n"
    "  run           call the model once, and save its outputs\n"
    "  inspect       print the model's version, sizes, entry points and tensors\n"
    "  bench         time the model, on made-up inputs if none are given\n"
    "  info          print the CPU features, threads, settings and optional libraries in use\n"
    "\n"
    "  --entry NAME  the entry point; by default the model's first\n"
    "  --seconds N   how long to repeat the call; by default 1\n"
    "\n"
    "MODEL is a file from torch_cairn.export. INPUTS and OUTPUTS are safetensors files, whose\n"
    "tensors have the names that `inspect` shows. The exit status is 0 for success, 1 for a\n"
    "failure, and 2 for a wrong command line.\n";

enum { FILE_COUNT = 3, MOST_SECONDS = 3600 };

typedef struct command {
    const char *name;
    int (*start)(const arguments *given);
    int least_files, most_files; /* of the model, the inputs and the outputs, in that order */
    bool takes_entry, takes_seconds;
} command;

static int version_command(const arguments *given) {
    (void)given;
    printf("cairn %s\n", cairn_version());
    return SUCCEEDED;
}

static const command commands[] = {{"run", run_command, 3, 3, true, false},
                                   {"inspect", inspect_command, 1, 1, false, false},
                                   {"bench", bench_command, 1, 2, true, true},
                                   {"info", info_command, 0, 0, false, false},
                                   {"--version", version_command, 0, 0, false, false}};

static int misused(const char *problem, const char *word) {
    print_error(problem, word);
    fprintf(stderr, "\n%s", usage);
    return MISUSED;
}

static bool is_option(const char *word, const char *name) {
    return strcspn(word, "=") == strlen(name) && strncmp(word, name, strlen(name)) == 0;
}

/* Takes `--name VALUE` or `--name=VALUE`, and leaves *words at the last word that it used. */
static int read_option(const command *chosen, char ***words, arguments *out) {
    const char *word = **words;
    bool is_entry = chosen->takes_entry && is_option(word, "--entry");
    if (!is_entry && !(chosen->takes_seconds && is_option(word, "--seconds")))
        return misused("unknown option", word);
    const char *sign = strchr(word, '=');
    const char *value = sign ? sign + 1 : *++*words;
    if (!value)
        return misused("this option needs a value", word);
    if (is_entry) {
        out->entry = value;
        return SUCCEEDED;
    }
    char *rest = NULL;
    out->seconds = strtod(value, &rest);
    if (rest == value || *rest || !(out->seconds >= 0 && out->seconds <= MOST_SECONDS))
        return misused("--seconds takes a number from 0 to 3600", value);
    return SUCCEEDED;
}

static int read_arguments(const command *chosen, char **words, arguments *out) {
    static const char *const file_names[FILE_COUNT] = {"MODEL", "INPUTS", "OUTPUTS"};
    const char *files[FILE_COUNT] = {NULL};
    int count = 0;
    bool takes_options = true;
    for (; *words; words++) {
        if (takes_options && strcmp(*words, "--") == 0) {
            takes_options = false;
        } else if (takes_options && **words == '-') {
            if (read_option(chosen, &words, out) != SUCCEEDED)
                return MISUSED;
        } else if (count < chosen->most_files) {
            files[count++] = *words;
        } else {
            return misused("one argument too many", *words);
        }
    }
    if (count < FILE_COUNT && count < chosen->least_files)
        return misused("an argument is missing", file_names[count]);
    out->model = files[0];
    out->inputs = files[1];
    out->outputs = files[2];
    return SUCCEEDED;
}

static bool asks_for_help(char **words) {
    for (; *words && strcmp(*words, "--") != 0; words++)
        if (strcmp(*words, "--help") == 0 || strcmp(*words, "-h") == 0)
            return true;
    return false;
}

static int start(char **words) {
    if (!*words) {
        fputs(usage, stderr);
        return MISUSED;
    }
    if (asks_for_help(words)) {
        fputs(usage, stdout);
        return SUCCEEDED;
    }
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        if (strcmp(*words, commands[i].name) != 0)
            continue;
        arguments given = {.seconds = 1};
        int status = read_arguments(&commands[i], words + 1, &given);
        return status == SUCCEEDED ? commands[i].start(&given) : status;
    }
    return misused("unknown command", *words);
}

int main(int argc, char **argv) {
    int status = start(argv + (argc > 0));
    if (fflush(stdout) != 0 || ferror(stdout))
        return print_error("cannot write to standard output", strerror(errno));
    return status;
}
