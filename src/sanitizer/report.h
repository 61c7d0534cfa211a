/* What the sanitizer remembers of an op, and how it reports two that conflict. */
#ifndef CAIRN_SANITIZER_REPORT_H
#define CAIRN_SANITIZER_REPORT_H

#include "sanitizer/order.h"

/* One call's place in the order of work, and in the program. The sanitizer's lock guards it. */
typedef struct cairn_call_site {
    int holds;
    const cairn_strand *strand;
    uint64_t epoch, capture;
    int64_t stream_id;
    bool is_replay;
    bool is_deferred; /* its call has returned, so it cannot be refused */
    char lines[];
} cairn_call_site;

enum { CAIRN_USE_NAME_SIZE = 63 };

/* An op's read or write. A replay's ops share one site. */
typedef struct cairn_op_use {
    cairn_call_site *site;
    bool writes;
    char name[CAIRN_USE_NAME_SIZE];
} cairn_op_use;

/* With one hold and no epoch yet, or NULL if there is no memory. It runs the locator, so the caller
 * holds neither the sanitizer's lock, the captures' nor the backlogs'. */
cairn_call_site *cairn_call_site_create(const cairn_strand *strand, bool is_replay);

/* The same for a later part of that call's work. A site with one hold needs no lock. */
cairn_call_site *cairn_call_site_defer(const cairn_call_site *site);
void cairn_call_site_drop(cairn_call_site *site);

static inline bool cairn_precedes(const cairn_call_site *site, const cairn_vector_clock *point) {
    return site->epoch <= cairn_epoch_in(point, site->strand);
}

/* Whether the call may run at the same time as the strand's next op. */
static inline bool cairn_may_run_beside(const cairn_call_site *site, const cairn_strand *strand) {
    return site->capture == strand->capture && !cairn_precedes(site, &strand->clock);
}

/* These give CAIRN_BAD_STATE. `view` is what the later op uses. */
cairn_status cairn_report_race(const cairn_op_use *later, const cairn_tensor *view,
                               const cairn_op_use *earlier, bool is_first_of_many);
cairn_status cairn_report_reuse(const cairn_op_use *later, const cairn_tensor *view,
                                const cairn_op_use *earlier, bool lacks_record_stream);

#endif
