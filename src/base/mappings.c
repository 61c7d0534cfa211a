#include "base/mappings.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arith.h"
#include "cairn/private_mappings.h"

/* Linux 5.4 has it. An older one refuses it. */
#ifndef MADV_PAGEOUT
#define MADV_PAGEOUT 21
#endif

/* The bits of an entry of /proc/self/pagemap. */
#define PRESENT (UINT64_C(1) << 63)
#define SWAPPED (UINT64_C(1) << 62)
#define FROM_FILE (UINT64_C(1) << 61)

typedef enum pages {
    UNKNOWN, /* a process that has changed its user may not read its own pagemap */
    ANONYMOUS,
    ABSENT,
    OF_A_FILE /* those that are not absent */
} pages;

static pages kind_of_pages(const void *address, size_t size) {
    const uintptr_t unit = (uintptr_t)sysconf(_SC_PAGESIZE);
    const int64_t end = (int64_t)(((uintptr_t)address + size - 1) / unit + 1);
    int map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (map < 0)
        return UNKNOWN;
    uint64_t entries[512];
    pages kind = ABSENT;
    for (int64_t page = (int64_t)((uintptr_t)address / unit); kind >= ABSENT && page < end;) {
        ssize_t wanted = cairn_min(end - page, CAIRN_LENGTH(entries)) * (ssize_t)sizeof *entries;
        if (pread(map, entries, (size_t)wanted, page * (off_t)sizeof *entries) != wanted)
            kind = UNKNOWN;
        for (int i = 0; kind >= ABSENT && i < CAIRN_LENGTH(entries) && page < end; i++, page++)
            if (entries[i] & (PRESENT | SWAPPED))
                kind = entries[i] & FROM_FILE ? OF_A_FILE : ANONYMOUS;
    }
    close(map);
    return kind;
}

bool cairn_is_absent(const void *address) {
    return kind_of_pages(address, 1) == ABSENT;
}

static char *next_field(char *line) {
    line += strcspn(line, " ");
    return line + strspn(line, " ");
}

/* Reads "begin-end perms offset device inode path", up to the mapping that holds the address. */
static bool find_mapping(FILE *maps, uintptr_t address, size_t size, cairn_mapped_file *out) {
    char line[PATH_MAX + 128];
    while (fgets(line, sizeof line, maps)) {
        char *rest = NULL;
        const uintptr_t begin = strtoull(line, &rest, 16);
        const uintptr_t end = *rest == '-' ? strtoull(rest + 1, NULL, 16) : 0;
        if (end <= address)
            continue;
        char *perms = next_field(line);
        char *offset = next_field(perms);
        char *inode = next_field(next_field(offset));
        char *path = next_field(inode);
        out->offset = strtoll(offset, NULL, 16) + (int64_t)(address - begin);
        out->inode = strtoull(inode, NULL, 10);
        snprintf(out->path, sizeof out->path, "%.*s", (int)strcspn(path, "\n"), path);
        for (char *escape = out->path; (escape = strstr(escape, "\\012")) != NULL;) {
            *escape++ = '\n';
            memmove(escape, escape + 3, strlen(escape + 3) + 1);
        }
        return begin <= address && size <= end - address && perms[0] == 'r' && perms[3] == 'p' &&
               *path == '/';
    }
    return false;
}

/* Reads on in smaps, through the figures of the mapping that was just found. */
static bool has_no_private_pages(FILE *smaps) {
    char line[128];
    int zeros = 0;
    while (fgets(line, sizeof line, smaps) && strncmp(line, "VmFlags:", 8) != 0)
        if (strncmp(line, "Anonymous:", 10) == 0 || strncmp(line, "Swap:", 5) == 0)
            zeros += *next_field(line) == '0';
    return zeros == 2;
}

static bool look_up(const void *address, size_t size, bool counts_pages, cairn_mapped_file *out) {
    FILE *maps = fopen(counts_pages ? "/proc/self/smaps" : "/proc/self/maps", "re");
    if (!maps)
        return false;
    bool found = find_mapping(maps, (uintptr_t)address, size, out) &&
                 (!counts_pages || has_no_private_pages(maps));
    fclose(maps);
    return found;
}

/* Each source costs far more than the one before it. */
bool cairn_find_mapped_file(const void *address, size_t size, cairn_mapped_file *out) {
    pages kind = kind_of_pages(address, size);
    return kind != ANONYMOUS && look_up(address, size, false, out) &&
           (kind != UNKNOWN || look_up(address, size, true, out));
}

static bool read_byte(const cairn_mapped_file *mapped, uint8_t *out) {
    struct stat facts;
    if (stat(mapped->path, &facts) != 0 || !S_ISREG(facts.st_mode))
        return false;
    int file = open(mapped->path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    if (file < 0)
        return false;
    bool was_read = fstat(file, &facts) == 0 && facts.st_ino == mapped->inode &&
                    posix_fadvise(file, 0, 0, POSIX_FADV_RANDOM) == 0 &&
                    pread(file, out, 1, mapped->offset) == 1;
    close(file);
    return was_read;
}

uint8_t cairn_peek_byte(const uint8_t *address) {
    cairn_mapped_file mapped;
    uint8_t byte = 0;
    return cairn_find_mapped_file(address, 1, &mapped) && read_byte(&mapped, &byte) ? byte
                                                                                    : *address;
}

/* Paging out frees the page cache too, but Linux allows it only for the user's own files. Pages
 * that the range shares with its neighbours are not dropped, as another thread may be writing
 * those. */
void cairn_shed_if_mapped(const void *address, size_t size, bool has_gaps) {
    const size_t unit = (size_t)sysconf(_SC_PAGESIZE);
    const size_t lead = (uintptr_t)address % unit;
    const size_t ragged = (unit - lead) % unit;
    if (size < 2 * unit || kind_of_pages(address, size) != OF_A_FILE)
        return;
    madvise((char *)address - lead, lead + size, MADV_PAGEOUT);
    if (!has_gaps)
        madvise((char *)address + ragged, (size - ragged) / unit * unit, MADV_DONTNEED);
}
