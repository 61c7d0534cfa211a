#include "memory/stores/spill.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/files.h"
#include "base/pages.h"

/* The heap never touches its memory, so it can allocate file offsets, as addresses from this
 * made-up base. */
#define BASE ((uintptr_t)CAIRN_IO_UNIT)
#define FILE_SPAN ((size_t)1 << 60)

static off_t start_of(const cairn_block *block) {
    return (off_t)((uintptr_t)block->data - BASE);
}

static cairn_status fail(const cairn_spill *spill, const char *deed) {
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot %s a spill file in %s: %s", deed, spill->folder,
                      strerror(errno));
}

/* Some file systems cannot make a file with no name. */
static int make_file(const char *folder) {
    int file = open(folder, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
    char path[PATH_MAX];
    if (file >= 0 || (errno != EOPNOTSUPP && errno != EISDIR) ||
        !cairn_join_path(path, folder, "cairn-spill-XXXXXX"))
        return file;
    file = mkostemp(path, O_CLOEXEC);
    if (file >= 0)
        unlink(path);
    return file;
}

static cairn_status start(cairn_spill *spill, cairn_list *warnings) {
    if (!cairn_make_folders(spill->folder))
        return fail(spill, "make");
    spill->file = make_file(spill->folder);
    if (spill->file < 0)
        return fail(spill, "make");
    spill->is_direct = fcntl(spill->file, F_SETFL, O_DIRECT) == 0;
    /* What the kernel read ahead would stay in the page cache. */
    posix_fadvise(spill->file, 0, 0, POSIX_FADV_RANDOM);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (!cairn_heap_add_segment(&spill->heap, (char *)BASE, FILE_SPAN))
        return CAIRN_NO_HEAP("a spill file");
    struct statfs facts;
    if (fstatfs(spill->file, &facts) != 0 ||
        (facts.f_type != TMPFS_MAGIC && facts.f_type != RAMFS_MAGIC))
        return CAIRN_OK;
    return cairn_add_warning(warnings,
                             "The spill folder %s is on tmpfs, so what is spilled there still "
                             "takes RAM. Choose a folder on a disk.",
                             spill->folder);
}

cairn_status cairn_spill_open(const cairn_store_kind *kind, const char *folder,
                              cairn_list *warnings, cairn_store **out) {
    cairn_spill *spill = calloc(1, sizeof *spill);
    if (!spill)
        return CAIRN_NO_HEAP("a spill file");
    spill->store = (cairn_store){.kind = kind, .holds = 1};
    spill->file = -1;
    pthread_mutex_init(&spill->lock, NULL);
    snprintf(spill->folder, sizeof spill->folder, "%s", folder);
    cairn_status status = start(spill, warnings);
    if (status == CAIRN_OK)
        *out = &spill->store;
    else
        cairn_spill_close(&spill->store);
    return status;
}

void cairn_spill_close(cairn_store *store) {
    cairn_spill *spill = (cairn_spill *)store;
    cairn_block *whole = NULL;
    cairn_heap_remove_idle(&spill->heap, &whole);
    free(whole);
    if (spill->file >= 0)
        close(spill->file);
    pthread_mutex_destroy(&spill->lock);
    free(spill);
}

/* In whole pages of the system's, so that each block can be mapped. */
cairn_status cairn_spill_take(cairn_spill *spill, size_t size, cairn_block **out) {
    int64_t unit = cairn_max(sysconf(_SC_PAGESIZE), CAIRN_IO_UNIT);
    size = (size_t)cairn_round_up((int64_t)size, unit);
    pthread_mutex_lock(&spill->lock);
    *out = cairn_heap_take(&spill->heap, size);
    /* With no memory to split a block, the heap gives it whole, which may be all of the file. */
    if (*out && (*out)->size > size) {
        cairn_heap_give_back(*out);
        *out = NULL;
    }
    pthread_mutex_unlock(&spill->lock);
    return *out ? CAIRN_OK : CAIRN_NO_HEAP("a place in a spill file");
}

void cairn_spill_give_back(cairn_spill *spill, cairn_block *block) {
    fallocate(spill->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start_of(block),
              (off_t)block->size);
    pthread_mutex_lock(&spill->lock);
    cairn_heap_give_back(block);
    pthread_mutex_unlock(&spill->lock);
}

static void forget_cached(const cairn_spill *spill, off_t at, size_t size) {
    /* The kernel drops only whole folios, which are as large as the file system's unit or more. */
    off_t start = at - at % (off_t)CAIRN_HUGE_PAGE;
    off_t end = cairn_round_up(at + (off_t)size, CAIRN_HUGE_PAGE);
    if (!spill->is_direct)
        posix_fadvise(spill->file, start, end - start, POSIX_FADV_DONTNEED);
}

/* A file system may accept O_DIRECT and then refuse transfers, as when its unit is larger than
 * CAIRN_IO_UNIT. The file then goes through the page cache from that transfer on. */
static ssize_t transfer(cairn_spill *spill, char *data, size_t size, off_t at, bool writes) {
    for (bool may_be_direct = true;;) {
        ssize_t moved =
            writes ? pwrite(spill->file, data, size, at) : pread(spill->file, data, size, at);
        if (moved < 0 && errno == EINVAL && may_be_direct) {
            may_be_direct = false;
            atomic_store(&spill->is_direct, false);
            fcntl(spill->file, F_SETFL, 0);
        } else if (moved >= 0 || errno != EINTR) {
            return moved;
        }
    }
}

cairn_status cairn_spill_write(cairn_spill *spill, const cairn_block *block, size_t offset,
                               const char *data, size_t size) {
    off_t at = start_of(block) + (off_t)offset;
    if (size > CAIRN_IO_UNIT && fallocate(spill->file, 0, at, (off_t)size) != 0 &&
        errno != EOPNOTSUPP && errno != EINTR)
        return fail(spill, "write");
    for (size_t done = 0; done < size;) {
        ssize_t put = transfer(spill, (char *)data + done, size - done, at + (off_t)done, true);
        if (put < 0)
            return fail(spill, "write");
        done += (size_t)put;
    }
    /* A cached write has not succeeded until it is on the disk. */
    if (!spill->is_direct && fdatasync(spill->file) != 0)
        return fail(spill, "write");
    forget_cached(spill, at, size);
    return CAIRN_OK;
}

cairn_status cairn_spill_read(cairn_spill *spill, const cairn_block *block, size_t offset,
                              char *data, size_t size) {
    off_t at = start_of(block) + (off_t)offset;
    for (size_t done = 0; done < size;) {
        ssize_t got = transfer(spill, data + done, size - done, at + (off_t)done, false);
        if (got == 0)
            return CAIRN_FAIL(CAIRN_INVALID_DATA, "bytes are missing from the spill file in %s",
                              spill->folder);
        if (got < 0)
            return fail(spill, "read");
        done += (size_t)got;
    }
    forget_cached(spill, at, size);
    return CAIRN_OK;
}

cairn_status cairn_spill_map(cairn_spill *spill, const cairn_block *block, void **out) {
    void *mapped = mmap(NULL, block->size, PROT_READ, MAP_SHARED, spill->file, start_of(block));
    if (mapped == MAP_FAILED)
        return fail(spill, "map");
    madvise(mapped, block->size, MADV_DONTFORK);
    *out = mapped;
    return CAIRN_OK;
}
