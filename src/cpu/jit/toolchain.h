/* Running the system's C compiler. No shell is involved. */
#ifndef CAIRN_CPU_JIT_TOOLCHAIN_H
#define CAIRN_CPU_JIT_TOOLCHAIN_H

#include <sys/types.h>

#include "base/files.h"
#include "base/status.h"

typedef struct cairn_toolchain {
    char path[PATH_MAX];
    char identity[PATH_MAX + 64]; /* changes when the compiler does, without running it */
} cairn_toolchain;

/* `name` is a path, or a program to look for along PATH. */
cairn_status cairn_toolchain_find(const char *name, cairn_toolchain *out);

typedef struct cairn_compiler_process {
    pid_t process;
    int output; /* the end of a pipe that takes all that it prints */
} cairn_compiler_process;

cairn_status cairn_toolchain_start(const cairn_toolchain *toolchain, const char *flags,
                                   const char *source, const char *object,
                                   cairn_compiler_process *out);

/* Waits for the compiler, and kills it after a timeout. A failure's message has the start of its
 * output. */
cairn_status cairn_toolchain_finish(const cairn_toolchain *toolchain,
                                    cairn_compiler_process compiler, const char *object);

#endif
