/* The limits that this process's control groups set, in version 1, version 2 or a mix of the two.
 * `root` stands before /proc and /sys, and is "" except in tests. INT64_MAX means no limit. */
#ifndef CAIRN_BASE_CGROUP_H
#define CAIRN_BASE_CGROUP_H

#include <stdint.h>

/* In bytes. */
int64_t cairn_cgroup_memory_limit(const char *root);

/* The CPU quota, rounded up to whole cores. */
int64_t cairn_cgroup_core_limit(const char *root);

#endif
