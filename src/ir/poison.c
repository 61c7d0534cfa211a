#include "ir/poison.h"

#include <stdlib.h>

cairn_poison cairn_unrecorded_poison = {{.size = INT64_MAX, .count = INT64_MAX},
                                        "an op failed while the host was out of memory"};

void cairn_poison_free(cairn_poison *poison) {
    if (poison && poison != &cairn_unrecorded_poison) {
        free(poison->bytes.bits);
        free(poison);
    }
}
