#include "sanitizer/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/message.h"
#include "ir/view.h"

/* A message holds two uses, and some prose. */
enum { LINES_SIZE = CAIRN_LONGEST_MESSAGE / 3, USE_SIZE = LINES_SIZE + 256 };

static _Atomic(cairn_locator) locator;

void cairn_sanitizer_set_locator(cairn_locator locate) {
    atomic_store(&locator, locate);
}

cairn_call_site *cairn_call_site_create(const cairn_strand *strand, bool is_replay) {
    char lines[LINES_SIZE];
    lines[0] = '\0';
    cairn_locator locate = atomic_load(&locator);
    if (locate)
        locate(lines, sizeof lines);
    size_t size = strlen(lines) + 1;
    cairn_call_site *site = malloc(sizeof *site + size);
    if (!site)
        return NULL;
    *site = (cairn_call_site){1, strand, 0, strand->capture, strand->id, is_replay, false};
    memcpy(site->lines, lines, size);
    return site;
}

cairn_call_site *cairn_call_site_defer(const cairn_call_site *site) {
    size_t size = sizeof *site + strlen(site->lines) + 1;
    cairn_call_site *copy = malloc(size);
    if (copy) {
        memcpy(copy, site, size);
        copy->is_deferred = true;
    }
    return copy;
}

void cairn_call_site_drop(cairn_call_site *site) {
    if (--site->holds == 0)
        free(site);
}

typedef struct use_text {
    char text[USE_SIZE];
} use_text;

static use_text describe(const cairn_op_use *use, const char *others, const char *deed) {
    const cairn_call_site *site = use->site;
    char stream[64] = "its process group's stream";
    if (site->strand->stream && site->stream_id == CAIRN_NO_ID)
        snprintf(stream, sizeof stream, "stream %p", (const void *)site->strand->stream);
    else if (site->strand->stream)
        snprintf(stream, sizeof stream, "stream %" PRId64 "%s", site->stream_id,
                 site->stream_id == 0 ? " (the default stream)" : "");
    use_text out;
    snprintf(out.text, sizeof out.text, "%s%s%s %s on %s of npu:%d%s\n%s", use->name, others,
             site->is_replay ? ", in a graph's replay,"
             : site->capture ? ", under capture,"
                             : "",
             deed, stream, site->strand->device, site->lines[0] ? ":" : ".", site->lines);
    return out;
}

static const char *fate_of(const cairn_op_use *later) {
    return later->site->is_deferred ? "The later op runs all the same" : "The later op has not run";
}

cairn_status cairn_report_race(const cairn_op_use *later, const cairn_tensor *view,
                               const cairn_op_use *earlier, bool is_first_of_many) {
    return CAIRN_FAIL(
        CAIRN_BAD_STATE,
        "NPU sanitizer: a data race on a tensor of %s %s. No wait orders these two uses, so a card "
        "may run them at once.\n%sEarlier, %s%s. First %s",
        cairn_dtype_name(view->dtype), CAIRN_SHAPE_OF(view),
        describe(later, "", later->writes ? "writes it" : "reads it").text,
        describe(earlier, is_first_of_many ? ", or an op after it," : "",
                 earlier->writes ? "wrote it" : "read it")
            .text,
        fate_of(later),
        earlier->site->strand->stream
            ? "make its stream wait for the other one, with wait_stream or an event"
            : "call wait() on the collective's work, with this op's stream current");
}

cairn_status cairn_report_reuse(const cairn_op_use *later, const cairn_tensor *view,
                                const cairn_op_use *earlier, bool lacks_record_stream) {
    return CAIRN_FAIL(
        CAIRN_BAD_STATE,
        "NPU sanitizer: %s. A new tensor of %s %s may lie in the memory of a freed one, which a "
        "card may still be using.\n%sEarlier, %s%s. %s",
        lacks_record_stream ? "a missing record_stream" : "a data race on reused memory",
        cairn_dtype_name(view->dtype), CAIRN_SHAPE_OF(view),
        describe(later, "", "writes the new one").text,
        describe(earlier, "", earlier->writes ? "wrote the freed one" : "read the freed one").text,
        fate_of(later),
        lacks_record_stream
            ? "Before that tensor is freed, call record_stream on it with the stream that used it, "
              "or make the stream that allocated it wait for that one"
            : "First make its stream wait for the one that allocated the new tensor");
}
