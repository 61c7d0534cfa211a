#include "base/pages.h"

#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux 5.7 and 5.4 have these. An older one refuses them. */
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif
#ifndef MADV_PAGEOUT
#define MADV_PAGEOUT 21
#endif

enum { PAGEMAP_FILE_BIT = 61 };

static void advise(void *address, size_t size, cairn_mapping kind) {
    madvise(address, size, MADV_HUGEPAGE);
    if (kind != CAIRN_MAP_HOST)
        madvise(address, size, MADV_DONTFORK);
}

void *cairn_pages_map(size_t size, cairn_mapping kind) {
    /* Huge pages need an aligned address, so map one more and trim both ends. */
    char *raw = mmap(NULL, size + CAIRN_HUGE_PAGE,
                     kind == CAIRN_MAP_RESERVED ? PROT_NONE : PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (raw == MAP_FAILED)
        return NULL;
    size_t lead = -(uintptr_t)raw % CAIRN_HUGE_PAGE;
    char *start = raw + lead;
    if (lead)
        munmap(raw, lead);
    munmap(start + size, CAIRN_HUGE_PAGE - lead);
    advise(start, size, kind);
    return start;
}

void cairn_pages_unmap(void *address, size_t size) {
    munmap(address, size);
}

bool cairn_pages_open(void *address, size_t size) {
    return mprotect(address, size, PROT_READ | PROT_WRITE) == 0;
}

/* A new mapping, unlike a change of protection, can join its closed neighbours again. */
void cairn_pages_close(void *address, size_t size) {
    if (mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
        MAP_FAILED) {
        advise(address, size, CAIRN_MAP_RESERVED);
        return;
    }
    mprotect(address, size, PROT_NONE);
    madvise(address, size, MADV_DONTNEED);
}

/* The source stays mapped throughout, so that no other thread's mmap can take its address. */
bool cairn_page_hand_over(void *from, void *to) {
    bool moved = mremap(from, CAIRN_HUGE_PAGE, CAIRN_HUGE_PAGE,
                        MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, to) != MAP_FAILED;
    cairn_pages_close(from, CAIRN_HUGE_PAGE);
    if (moved)
        return true;
    cairn_pages_close(to, CAIRN_HUGE_PAGE); /* the failed call may have unmapped it */
    return cairn_pages_open(to, CAIRN_HUGE_PAGE);
}

static bool is_from_file(uintptr_t page_number) {
    uint64_t entry = 0;
    int map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (map < 0)
        return false;
    ssize_t got = pread(map, &entry, sizeof entry, (off_t)(page_number * sizeof entry));
    close(map);
    return got == sizeof entry && (entry >> PAGEMAP_FILE_BIT & 1);
}

void cairn_pages_shed_if_mapped(const void *address, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t lead = (uintptr_t)address % page;
    if (is_from_file((uintptr_t)address / page))
        madvise((char *)address - lead, lead + size, MADV_PAGEOUT);
}
