/* Making and passing on failures. */
#ifndef CAIRN_BASE_STATUS_H
#define CAIRN_BASE_STATUS_H

#include "cairn/private.h"
#include "cairn/status.h"

enum { CAIRN_MESSAGE_SIZE = 640 };

/* Sets this thread's message. An argument may be the current message. */
void cairn_set_error(const char *format, ...) __attribute__((format(printf, 1, 2), cold));

#define CAIRN_FAIL(status, ...) (cairn_set_error(__VA_ARGS__), (status))

/* Gives CAIRN_BAD_STATE, with a reason for cairn_last_reason. */
#define CAIRN_REFUSE(reason, ...)                                                                  \
    (cairn_set_error(__VA_ARGS__), cairn_set_reason(reason), CAIRN_BAD_STATE)
void cairn_set_reason(cairn_reason given);

#define CAIRN_TRY(call)                                                                            \
    do {                                                                                           \
        cairn_status tried_ = (call);                                                              \
        if (__builtin_expect(tried_ != CAIRN_OK, 0))                                               \
            return tried_;                                                                         \
    } while (0)

#define CAIRN_REQUIRE(condition, ...)                                                              \
    do {                                                                                           \
        if (__builtin_expect(!(condition), 0))                                                     \
            return CAIRN_FAIL(CAIRN_INVALID_ARGUMENT, __VA_ARGS__);                                \
    } while (0)

#define CAIRN_REQUIRE_POINTER(pointer) CAIRN_REQUIRE(pointer, "%s: %s is NULL", __func__, #pointer)

#define CAIRN_NO_HEAP(what) CAIRN_FAIL(CAIRN_OUT_OF_MEMORY, "out of host memory for %s", what)

#endif
