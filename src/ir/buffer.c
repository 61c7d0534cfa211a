#include "ir/buffer.h"

#include <stdlib.h>

#include "ir/poison.h"

cairn_status cairn_buffer_create(cairn_home home, size_t size, cairn_buffer **out) {
    cairn_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return CAIRN_NO_HEAP("a buffer");
    *buffer = (cairn_buffer){.size = size, .home = home, .holds = 1};
    *out = buffer;
    return CAIRN_OK;
}

void cairn_buffer_drop(cairn_buffer *buffer) {
    if (atomic_fetch_sub_explicit(&buffer->holds, 1, memory_order_acq_rel) == 1) {
        cairn_poison_free(atomic_load(&buffer->poison));
        free(atomic_load(&buffer->weight));
        free(buffer);
    }
}

void cairn_clear_stamps(const cairn_operand *operands, int count) {
    for (int i = 0; i < count; i++)
        if ((operands[i].access & CAIRN_WRITE) && operands[i].tensor.buffer)
            cairn_buffer_clear_stamp(operands[i].tensor.buffer);
}

uint64_t cairn_buffer_stamp(cairn_buffer *buffer) {
    static _Atomic uint64_t latest;
    uint64_t stamp = atomic_load(&buffer->stamp);
    if (stamp != 0)
        return stamp;
    uint64_t fresh = atomic_fetch_add(&latest, 1) + 1;
    return atomic_compare_exchange_strong(&buffer->stamp, &stamp, fresh) ? fresh : stamp;
}

cairn_status cairn_buffer_wrap(void *data, size_t size, cairn_buffer **out) {
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_REQUIRE(data || size == 0, "cairn_buffer_wrap: data is NULL");
    CAIRN_REQUIRE(size <= PTRDIFF_MAX, "cairn_buffer_wrap: %zu bytes is too large", size);
    CAIRN_TRY(cairn_buffer_create(CAIRN_HOME_CALLER, size, out));
    (*out)->data = data;
    return CAIRN_OK;
}

void *cairn_buffer_address(const cairn_buffer *buffer) {
    return buffer ? buffer->data : NULL;
}

size_t cairn_buffer_size(const cairn_buffer *buffer) {
    return buffer ? buffer->size : 0;
}
