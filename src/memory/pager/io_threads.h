/* The I/O threads prefetch for queued ops, release unused extents, and evict what is over the
 * budget. */
#ifndef CAIRN_MEMORY_PAGER_IO_THREADS_H
#define CAIRN_MEMORY_PAGER_IO_THREADS_H

#include "base/status.h"

/* Needs the pager's lock. They last as long as the process, and sleep while there is no work. */
cairn_status cairn_start_io_threads(void);

#endif
