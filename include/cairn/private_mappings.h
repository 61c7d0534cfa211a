/* Mapped files, for the PyTorch adapter. Like private.h, this header is not installed. */
#ifndef CAIRN_PRIVATE_MAPPINGS_H
#define CAIRN_PRIVATE_MAPPINGS_H

#include <stdint.h>

#include "cairn/status.h"

CAIRN_BEGIN_DECLS

/* The byte at a readable address. One in a clean mapping of a file is read from the file, since a
 * page fault there makes Linux read ahead, and map up to 2 MiB. Safe from any thread. */
CAIRN_API uint8_t cairn_peek_byte(const uint8_t *address);

CAIRN_END_DECLS
#endif
