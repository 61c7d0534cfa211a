/* `cairn inspect`. */
#include <sys/stat.h>

#include <cairn/private_model.h>

#include "commands.h"
#include "print.h"

/* Under any RAM budget the weights stay in the file until an op needs them, and none will. */
static const cairn_setting any_budget = {"ram", "64M"};

/* Placement warns about where it would spill, and nothing is spilled here. */
static void ignore_warning(const char *message, void *context) {
    (void)message;
    (void)context;
}

static void print_model(const cairn_model *model, const char *path) {
    cairn_model_facts facts = cairn_model_describe(model);
    struct stat file;
    print_fact("format version", "%d", facts.version);
    if (stat(path, &file) == 0)
        print_fact("file size", "%s", size_as_text(file.st_size).text);
    print_fact("weights", "%s in %d tensor%s", size_as_text(facts.weight_bytes).text,
               facts.weight_count, facts.weight_count == 1 ? "" : "s");
    if (facts.state_count > 0)
        print_fact("state", "%s for each session", size_as_text(facts.state_bytes).text);
    else
        print_fact("state", "none");
    print_fact("random numbers", "%s", facts.draws ? "yes" : "no");
    for (int i = 0; cairn_model_entry(model, i); i++) {
        putchar('\n');
        print_entry(cairn_model_entry(model, i));
    }
}

int inspect_command(const arguments *given) {
    cairn_stream *stream = NULL;
    cairn_model *model = NULL;
    /* Where no spill folder can be written this fails, and the weights are read after all. */
    (void)cairn_placement_configure(&any_budget, 1, ignore_warning, NULL);
    cairn_status status = cairn_default_stream(&stream);
    if (status == CAIRN_OK)
        status = cairn_model_open(stream, given->model, &model);
    if (status != CAIRN_OK)
        return report(status);
    print_model(model, given->model);
    cairn_model_close(model);
    return SUCCEEDED;
}
