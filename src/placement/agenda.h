/* All forecasts' visits, in order, as the movers see them. Each call needs the lock. */
#ifndef CAIRN_PLACEMENT_AGENDA_H
#define CAIRN_PLACEMENT_AGENDA_H

#include "placement/books.h"

/* The first visit that is not ready, unless the movers are far enough ahead. */
const cairn_visit *cairn_agenda_next(void);
void cairn_agenda_skip(void);

/* Has the movers look at the page's visits again. */
void cairn_agenda_revisit(const cairn_page *page);

/* Wakes a mover if there is work for one. */
void cairn_agenda_nudge(void);

#endif
