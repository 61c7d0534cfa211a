/* Loading a shared object from its bytes. It is a private copy, so whatever happens to the file
 * that they came from cannot harm this process. For one thread at a time. */
#ifndef CAIRN_CPU_JIT_LOADER_H
#define CAIRN_CPU_JIT_LOADER_H

#include "base/files.h"
#include "base/status.h"

/* The copy is made in `folder`. If code may not run from there, as on a `noexec` mount, it is made
 * in memory, or else in a temporary folder. Gives dlopen's handle, which is never closed. */
cairn_status cairn_load_object(const char *folder, cairn_bytes object, void **out);

#endif
