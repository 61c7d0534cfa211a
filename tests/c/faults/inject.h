/* Makes the library's calls to the system fail. The linker's --wrap sends them here, so the library
 * has no code for it. */
#ifndef CAIRN_TESTS_INJECT_H
#define CAIRN_TESTS_INJECT_H

#include <stdbool.h>

typedef enum fault_kind {
    FAULT_ALLOCATION,
    FAULT_MAPPING,
    FAULT_THREAD,
    FAULT_FILE,
    FAULT_COMPILER,
    FAULT_PEER,
    FAULT_KINDS
} fault_kind;

typedef struct fault {
    fault_kind kind;
    int number; /* of the call that fails, from 1, on whichever thread */
    bool lasts; /* every later one fails too */
} fault;

void arm(fault wanted);

/* Gives the calls of that kind that were made meanwhile. */
int disarm(void);

#endif
