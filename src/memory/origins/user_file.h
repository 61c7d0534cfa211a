/* A user's file as an origin. It is held open, so it outlives its name, and under a budget it is
 * read past the page cache, which would be RAM outside the budget. */
#ifndef CAIRN_MEMORY_ORIGINS_USER_FILE_H
#define CAIRN_MEMORY_ORIGINS_USER_FILE_H

#include <stdbool.h>
#include <sys/stat.h>

#include "memory/origins/origin.h"

/* Gives a reference to a regular file. All who open it while it is unchanged share one origin. */
cairn_status cairn_user_file_open(const char *path, cairn_origin **out);

/* Fails, and names the file, unless the range lies within it. */
cairn_status cairn_user_file_check_range(const cairn_origin *file, int64_t offset, int64_t size);

/* CAIRN_INVALID_DATA if the file may have been written since it was opened. What was read before a
 * check that passes is the file's original bytes. */
cairn_status cairn_user_file_check(cairn_origin *file);

/* As they were when it was opened. */
const char *cairn_user_file_path(const cairn_origin *file);
int64_t cairn_user_file_size(const cairn_origin *file);
uint64_t cairn_user_file_inode(const cairn_origin *file);

/* Whether `facts`, from stat, are about this file. */
bool cairn_user_file_is(const cairn_origin *file, const struct stat *facts);

/* Whether any origin has that file open. */
bool cairn_user_file_is_open(const struct stat *facts);

#endif
