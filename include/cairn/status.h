/* How calls report failure. */
#ifndef CAIRN_STATUS_H
#define CAIRN_STATUS_H

#ifdef __cplusplus
#define CAIRN_BEGIN_DECLS extern "C" {
#define CAIRN_END_DECLS }
#else
#define CAIRN_BEGIN_DECLS
#define CAIRN_END_DECLS
#endif

#define CAIRN_API __attribute__((visibility("default")))

CAIRN_BEGIN_DECLS

typedef enum cairn_status {
    CAIRN_OK = 0,
    /* These two are always about the call that returns them, never about queued work. */
    CAIRN_INVALID_ARGUMENT = 1,
    CAIRN_UNSUPPORTED = 2,

    CAIRN_OUT_OF_MEMORY = 3,
    CAIRN_OUT_OF_RANGE = 4, /* an index held in a tensor lies outside its axis */
    CAIRN_BAD_VALUE = 5,    /* a tensor holds a value that the op refuses, such as a zero divisor */
    CAIRN_INVALID_DATA = 6, /* the data comes from an op that failed, or a tier lost it */
    CAIRN_BAD_SETTING = 7,
    CAIRN_BAD_STATE = 8, /* the call is not allowed here: after fork, in a host call or capture */
    CAIRN_HOST_CALL_FAILED = 9, /* or a dispatched routine did */
    CAIRN_SYSTEM_ERROR = 10,
    CAIRN_REFUSED = 11,    /* a move between tiers; its verdict says why */
    CAIRN_INTERRUPTED = 12 /* a wait, by cairn_set_interrupt_check's function */
} cairn_status;

/* The message of this thread's latest failure. It stays valid until the thread's next failure. */
CAIRN_API const char *cairn_last_error(void);

CAIRN_END_DECLS
#endif
