#include "base/pages.h"

#include <stdint.h>
#include <sys/mman.h>

/* Linux 5.7 has it. An older one refuses it. */
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif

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

void cairn_page_make_small(void *address) {
    madvise(address, CAIRN_HUGE_PAGE, MADV_NOHUGEPAGE);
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
