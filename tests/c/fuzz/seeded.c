/* Stands in for libFuzzer, with any compiler: `target COUNT` tries that many inputs from fixed
 * seeds, and `target FILE` tries one that libFuzzer has saved. */
#include <unistd.h>

#include "base/files.h"
#include "input.h"

enum { LONGEST = 400, PATIENCE_SECONDS = 30 };

int main(int count, char **arguments) {
    cairn_bytes saved;
    require(count == 2, "there is one argument");
    if (cairn_read_file(arguments[1], SIZE_MAX, &saved)) {
        LLVMFuzzerTestOneInput((const uint8_t *)saved.data, saved.size);
        free(saved.data);
        return 0;
    }
    long inputs = strtol(arguments[1], NULL, 10);
    require(inputs > 0, "the argument is a count or a file");
    for (unsigned number = 0; number < inputs; number++) {
        uint8_t data[LONGEST];
        unsigned seed = number;
        size_t size = (size_t)rand_r(&seed) % LONGEST;
        for (size_t i = 0; i < size; i++)
            data[i] = (uint8_t)(rand_r(&seed) >> 8);
        alarm(PATIENCE_SECONDS);
        LLVMFuzzerTestOneInput(data, size);
    }
    return 0;
}
