/* The cores that Cairn may use. When OpenMP's binding is on, its runtime ties the program's thread
 * to one core, and every thread or process that this one starts would inherit that. Cairn's get the
 * cores that the process had before, so that `taskset` and cpusets still hold. */
#ifndef CAIRN_BASE_AFFINITY_H
#define CAIRN_BASE_AFFINITY_H

#include <sched.h>
#include <stdbool.h>

/* A bit for each of the 8,192 cores that Linux supports. */
typedef struct cairn_cores {
    cpu_set_t sets[8];
} cairn_cores;

typedef struct cairn_unbound {
    bool openmp_binds, was_bound;
    cairn_cores before;
} cairn_unbound;

/* Between these two calls, this thread is free of OpenMP's binding. */
void cairn_affinity_unbind(cairn_unbound *out);
void cairn_affinity_rebind(const cairn_unbound *unbound);

/* The cores that this thread has while it is unbound. 0 if the system does not say. */
int cairn_affinity_core_count(void);

/* Each of Cairn's own threads calls this first, with the flag of its creator's cairn_unbound. */
void cairn_affinity_adopt_thread(bool openmp_binds);

/* OpenMP binds any thread that runs a parallel region. This undoes that on Cairn's own threads. */
void cairn_affinity_after_host_code(void);

#endif
