#include "graph/signature.h"

#include <string.h>

#include "base/list.h"
#include "base/table.h"
#include "cairn/cairn.h"

/* A copy may move small elements several at a time, so a plan depends on this much alignment. */
enum { ALIGNMENT = 8 };

/* A tensor's part of the key is this many words, and then its shape and strides. */
enum { TENSOR_HEADER = 5 };

/* The distinct buffers, in order of first use. The three arrays share one allocation. */
typedef struct buffer_set {
    int count, capacity; /* the capacity is a power of two */
    int64_t *bases;      /* the byte offset of each one's first tensor */
    cairn_buffer **buffers;
    int *table; /* a hash table of 2 * capacity entries: a buffer's number plus one, or 0 */
} buffer_set;

struct cairn_signature {
    bool exact_offsets;
    int length, capacity;
    /* A tensor's record starts with its rank, and any other record with a negative word that gives
     * its length, so different lists of arguments never have the same key. */
    int64_t *key;
    buffer_set set;
};

/* The buffer's entry, or the empty one where it would go. */
static int *probe(const buffer_set *set, const cairn_buffer *buffer) {
    size_t mask = 2 * (size_t)set->capacity - 1;
    size_t at = cairn_hash_word(0, (uintptr_t)buffer) & mask;
    while (set->table[at] && set->buffers[set->table[at] - 1] != buffer)
        at = (at + 1) & mask;
    return &set->table[at];
}

static void insert(buffer_set *set, int *entry, cairn_buffer *buffer, int64_t base) {
    set->buffers[set->count] = buffer;
    set->bases[set->count] = base;
    *entry = ++set->count;
}

static cairn_status grow(buffer_set *set, int needed) {
    size_t capacity = 4;
    while (capacity < (size_t)needed)
        capacity *= 2;
    size_t each = sizeof(int64_t) + sizeof(cairn_buffer *) + 2 * sizeof(int);
    void *memory = needed < INT_MAX / 4 ? malloc(capacity * each) : NULL;
    if (!memory)
        return CAIRN_NO_HEAP("a call's signature");
    buffer_set larger = {.capacity = (int)capacity, .bases = memory};
    larger.buffers = (cairn_buffer **)(larger.bases + capacity);
    larger.table = (int *)(larger.buffers + capacity);
    memset(larger.table, 0, 2 * capacity * sizeof(int));
    for (int i = 0; i < set->count; i++)
        insert(&larger, probe(&larger, set->buffers[i]), set->buffers[i], set->bases[i]);
    free(set->bases);
    *set = larger;
    return CAIRN_OK;
}

cairn_status cairn_signature_create(int arguments, bool exact_offsets, cairn_signature **out) {
    CAIRN_REQUIRE(arguments >= 0, "a call cannot have %d arguments", arguments);
    CAIRN_REQUIRE_POINTER(out);
    cairn_signature *self = malloc(sizeof *self);
    if (!self)
        return CAIRN_NO_HEAP("a call's signature");
    *self = (cairn_signature){.exact_offsets = exact_offsets};
    cairn_status status = grow(&self->set, arguments);
    if (status == CAIRN_OK)
        status = CAIRN_RESERVE(self->key, self->capacity, (int64_t)TENSOR_HEADER * arguments + 1);
    if (status != CAIRN_OK) {
        cairn_signature_destroy(self);
        return status;
    }
    self->key[self->length++] = cairn_get_deterministic_level();
    *out = self;
    return CAIRN_OK;
}

void cairn_signature_destroy(cairn_signature *signature) {
    if (!signature)
        return;
    free(signature->key);
    free(signature->set.bases);
    free(signature);
}

cairn_status cairn_signature_add_tensor(cairn_signature *signature,
                                        const cairn_signature_tensor *tensor, int *number) {
    CAIRN_REQUIRE(tensor->buffer && tensor->rank >= 0, "a tensor needs a buffer and a rank");
    int64_t length = signature->length + TENSOR_HEADER + 2 * (int64_t)tensor->rank;
    CAIRN_TRY(CAIRN_RESERVE(signature->key, signature->capacity, length));
    buffer_set *set = &signature->set;
    if (set->count == set->capacity)
        CAIRN_TRY(grow(set, set->count + 1));
    int *entry = probe(set, tensor->buffer);
    if (!*entry) {
        __builtin_prefetch(tensor->buffer, 1); /* the call is about to check it and hold it */
        insert(set, entry, tensor->buffer, tensor->byte_offset);
    }
    *number = *entry - 1;
    int64_t base = set->bases[*number];
    int64_t *word = signature->key + signature->length;
    *word++ = tensor->rank;
    *word++ = *number;
    *word++ = tensor->type;
    *word++ = tensor->byte_offset - base;
    *word++ = signature->exact_offsets ? base : base % ALIGNMENT;
    for (int axis = 0; axis < tensor->rank; axis++) {
        *word++ = tensor->shape[axis];
        *word++ = tensor->strides[axis];
    }
    signature->length = (int)length;
    return CAIRN_OK;
}

cairn_status cairn_signature_add_words(cairn_signature *signature, const int64_t *words,
                                       int count) {
    CAIRN_REQUIRE(count >= 0, "a signature cannot take %d words", count);
    CAIRN_TRY(
        CAIRN_RESERVE(signature->key, signature->capacity, (int64_t)signature->length + 1 + count));
    signature->key[signature->length++] = -1 - count;
    for (int i = 0; i < count; i++)
        signature->key[signature->length++] = words[i];
    return CAIRN_OK;
}

cairn_buffer *const *cairn_signature_buffers(const cairn_signature *signature, int *count) {
    *count = signature->set.count;
    return signature->set.buffers;
}

cairn_status cairn_signature_bind(const cairn_signature *call, const cairn_signature *traced,
                                  cairn_binding *bindings) {
    CAIRN_REQUIRE(call->set.count <= traced->set.count,
                  "the call has %d buffers, but its trace had only %d", call->set.count,
                  traced->set.count);
    for (int i = 0; i < call->set.count; i++)
        bindings[i] =
            (cairn_binding){call->set.buffers[i], call->set.bases[i] - traced->set.bases[i]};
    return CAIRN_OK;
}

const int64_t *cairn_signature_key(const cairn_signature *signature, int *length) {
    *length = signature->length;
    return signature->key;
}
