/* `cairn info`. */
#include "commands.h"
#include "print.h"

static void visit_fact(const char *name, const char *value, void *context) {
    (void)context;
    print_fact(name, "%s", value);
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
    if (cairn_placement_figures(CAIRN_VRAM_HOT, &figures) == CAIRN_OK && figures.budget > 0)
        print_fact("gpu memory", "%llu MiB free", (unsigned long long)figures.budget >> 20);
    else
        print_fact("gpu memory", "%s", why_no_gpu());
}

int info_command(const arguments *given) {
    (void)given;
    cairn_status status = cairn_visit_info(visit_fact, NULL);
    if (status == CAIRN_OK)
        print_gpu();
    return report(status);
}
