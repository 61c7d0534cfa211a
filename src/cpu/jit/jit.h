/* Turns C source into code in this process, with the system's compiler and a cache on disk. All of
 * it is safe from any thread. Routines and their code are never freed, so no worker can be left
 * inside code that has gone. */
#ifndef CAIRN_CPU_JIT_JIT_H
#define CAIRN_CPU_JIT_JIT_H

#include <stdatomic.h>

#include "base/list.h"
#include "base/settings.h"

typedef void (*cairn_code)(void);

typedef struct cairn_routine {
    _Atomic(cairn_code) code; /* NULL until it is built */
    int batch;                /* the number of the latest build that included it */
    char text[];              /* a function that returns int, from its parameter list on */
} cairn_routine;

/* Interns a function's source: equal texts give the same routine. */
cairn_status cairn_jit_routine(const char *text, cairn_routine **out);

/* Compiles those of the routines that have no code, each after `prelude`. `flags` are separated by
 * spaces. A failure leaves some without code. */
cairn_status cairn_jit_build(const cairn_jit_settings *settings, const char *flags,
                             const char *prelude, const cairn_list *routines);

#endif
