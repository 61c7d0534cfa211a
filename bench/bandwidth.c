/* Reads memory as fast as it can, and does nothing with it. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64), aligned(8)));

uint64_t read_all(const void *data, size_t size, size_t streams);

/* The streams lie far apart, and are walked side by side. */
uint64_t read_all(const void *data, size_t size, size_t streams) {
    const line *lines = data;
    size_t length = size / sizeof(line) / streams;
    uint64_t seen = 0;
    for (size_t i = 0; i < length; i++)
        for (size_t stream = 0; stream < streams; stream++)
            seen |= lines[stream * length + i][0];
    return seen;
}
