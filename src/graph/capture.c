#include "graph/capture.h"

#include <pthread.h>

#include "base/process.h"
#include "memory/allocator.h"

typedef struct possession {
    void (*release)(void *context);
    void *context;
} possession;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_capture *captures;
static uint64_t last_number;

void cairn_captures_lock(void) {
    pthread_mutex_lock(&lock);
}

cairn_status cairn_captures_unlock(cairn_status status) {
    pthread_mutex_unlock(&lock);
    return status;
}

cairn_capture *cairn_capture_lock_numbered(uint64_t number) {
    if (number == 0 || cairn_is_forked_child())
        return NULL;
    pthread_mutex_lock(&lock);
    cairn_capture *capture = captures;
    while (capture && capture->number != number)
        capture = capture->next;
    if (!capture)
        pthread_mutex_unlock(&lock);
    return capture;
}

cairn_capture *cairn_captures(void) {
    return captures;
}

cairn_status cairn_capture_create(cairn_capture **out) {
    cairn_capture *capture = malloc(sizeof *capture);
    if (!capture)
        return CAIRN_NO_HEAP("a capture");
    *capture = (cairn_capture){.number = ++last_number, .next = captures};
    *out = captures = capture;
    return CAIRN_OK;
}

cairn_status cairn_capture_keep(cairn_capture *capture, void (*release)(void *context),
                                void *context) {
    possession *adopted = malloc(sizeof *adopted);
    if (adopted)
        *adopted = (possession){release, context};
    return cairn_list_adopt(&capture->adopted, adopted);
}

static void release_possession(void *item) {
    possession *adopted = item;
    adopted->release(adopted->context);
    free(adopted);
}

static void free_key_source(void *item) {
    cairn_generator_destroy(((cairn_key_source *)item)->generator);
    free(item);
}

static void unlist(cairn_capture *capture) {
    pthread_mutex_lock(&lock);
    cairn_capture **link = &captures;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    pthread_mutex_unlock(&lock);
}

void cairn_capture_destroy(cairn_capture *capture) {
    if (capture->number != 0)
        unlist(capture);
    for (int slot = 0; slot < capture->buffers.count; slot++) {
        cairn_buffer *buffer = capture->buffers.items[slot];
        if (capture->trace.slots[slot].kind == CAIRN_SLOT_EXTERNAL)
            cairn_buffer_let_go(buffer);
        if (buffer)
            cairn_buffer_drop(buffer);
    }
    cairn_list_clear(&capture->buffers, NULL);
    cairn_trace_clear(&capture->trace);
    cairn_list_clear(&capture->key_sources, free_key_source);
    cairn_list_clear(&capture->adopted, release_possession);
    free(capture);
}
