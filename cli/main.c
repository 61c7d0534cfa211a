/* The `cairn` command. */
#include <stdio.h>
#include <string.h>

#include <cairn/cairn.h>

static const char usage[] =
    "usage: cairn COMMAND\n"
    "\n"
    "  info       print the CPU features, threads, settings and optional libraries in use\n"
    "  --version  print the version\n"
    "  --help     print this\n";

static void print_fact(const char *name, const char *value, void *context) {
    (void)context;
    printf("%-22s %s\n", name, value);
}

/* A move to the GPU says why it cannot be used. */
static const char *why_no_gpu(void) {
    cairn_stream *stream = NULL;
    cairn_buffer *buffer = NULL;
    cairn_status status = cairn_default_stream(&stream);
    if (status == CAIRN_OK)
        status = cairn_buffer_allocate(stream, 1, &buffer);
    if (status == CAIRN_OK)
        status = cairn_buffer_promote(buffer, CAIRN_VRAM_HOT, NULL);
    cairn_buffer_free(buffer);
    return status == CAIRN_OK || status == CAIRN_REFUSED ? "none" : cairn_last_error();
}

/* Looking for a GPU loads its driver, which is too slow for the facts that programs ask for. */
static void print_gpu(void) {
    cairn_tier_figures figures = {0};
    char text[64] = "";
    if (cairn_placement_figures(CAIRN_VRAM_HOT, &figures) == CAIRN_OK && figures.budget > 0)
        snprintf(text, sizeof text, "%llu MiB free", (unsigned long long)figures.budget >> 20);
    print_fact("gpu memory", *text ? text : why_no_gpu(), NULL);
}

int main(int argc, char **argv) {
    const char *command = argc == 2 ? argv[1] : "";
    if (strcmp(command, "info") == 0) {
        if (cairn_visit_info(print_fact, NULL) != CAIRN_OK) {
            fprintf(stderr, "cairn: %s\n", cairn_last_error());
            return 1;
        }
        print_gpu();
    } else if (strcmp(command, "--version") == 0) {
        printf("cairn %s\n", cairn_version());
    } else if (strcmp(command, "--help") == 0 || strcmp(command, "-h") == 0) {
        fputs(usage, stdout);
    } else {
        fputs(usage, stderr);
        return 2;
    }
    return 0;
}
