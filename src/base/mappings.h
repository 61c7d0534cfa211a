/* Finding the file behind a range of the process's memory. */
#ifndef CAIRN_BASE_MAPPINGS_H
#define CAIRN_BASE_MAPPINGS_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct cairn_mapped_file {
    char path[PATH_MAX]; /* which may name another file by now, or none */
    uint64_t inode;
    int64_t offset; /* of the range's first byte */
} cairn_mapped_file;

/* True if the range lies in one private mapping of a file, and the process has not written there,
 * so that it shows the file's own bytes. It touches none of them. */
bool cairn_find_mapped_file(const void *address, size_t size, cairn_mapped_file *out);

/* Whether the address's page is known to be neither resident nor swapped out. */
bool cairn_is_absent(const void *address);

/* Takes a range of any size out of resident memory, if it is mapped from a file. `has_gaps`
 * says that some of its bytes are not the caller's. */
void cairn_shed_if_mapped(const void *address, size_t size, bool has_gaps);

#endif
