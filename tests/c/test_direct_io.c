/* A file system whose direct I/O has a larger unit than Cairn's. The linker sends pread and pwrite
 * through this file, which refuses what such a one would. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>

#include "support.h"

enum { UNIT = 64 << 10 };

static atomic_bool checks_writes;
static atomic_int refusals;

static bool refuses(int file, size_t size, off_t at) {
    if (!(fcntl(file, F_GETFL) & O_DIRECT) || (size | (size_t)at) % UNIT == 0)
        return false;
    atomic_fetch_add(&refusals, 1);
    errno = EINVAL;
    return true;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
ssize_t __real_pread(int file, void *data, size_t size, off_t at);
ssize_t __real_pwrite(int file, const void *data, size_t size, off_t at);

ssize_t __wrap_pread(int file, void *data, size_t size, off_t at) {
    return refuses(file, size, at) ? -1 : __real_pread(file, data, size, at);
}

ssize_t __wrap_pwrite(int file, const void *data, size_t size, off_t at) {
    return checks_writes && refuses(file, size, at) ? -1 : __real_pwrite(file, data, size, at);
}
// NOLINTEND(bugprone-reserved-identifier)

/* Each tier has a file of its own, which has not fallen back yet. */
static void round_trip(cairn_tier tier) {
    atomic_store(&refusals, 0);
    for (int i = 0; i < 2; i++) {
        cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(700001));
        const double *expected = values_of(&x);
        OK(cairn_buffer_demote(x.buffer, tier, NULL));
        CLOSE(&x, expected, 0);
    }
    if (refusals == 0)
        skip(); /* the folder has no direct I/O */
}

TEST(a_read_falls_back_to_the_page_cache) {
    round_trip(CAIRN_NVME_MMAP);
}

TEST(a_write_falls_back_to_the_page_cache) {
    checks_writes = true;
    round_trip(CAIRN_DISK);
    if (CAIRN_HAVE_ZSTD)
        round_trip(CAIRN_DISK_COMPRESSED);
}

MAIN(PLACED(a_read_falls_back_to_the_page_cache), PLACED(a_write_falls_back_to_the_page_cache))
