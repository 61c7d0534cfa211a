/* Whole files and folders. A function that fails leaves the reason in errno. */
#ifndef CAIRN_BASE_FILES_H
#define CAIRN_BASE_FILES_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct cairn_bytes {
    char *data;
    size_t size;
} cairn_bytes;

bool cairn_join_path(char out[PATH_MAX], const char *folder, const char *name);

/* Only a regular file of at most `limit` bytes. The caller frees the data. */
bool cairn_read_file(const char *path, size_t limit, cairn_bytes *out);

bool cairn_write_all(int file, cairn_bytes bytes);

/* Makes a new file, for this user alone, from the parts in order. */
bool cairn_write_file(const char *path, const cairn_bytes *parts, int count);

/* Makes whichever of the path's folders are missing. */
bool cairn_make_folders(const char *path);

/* Makes a folder for this user alone, whose name starts with `prefix`. */
bool cairn_make_unique_folder(char out[PATH_MAX], const char *parent, const char *prefix);

const char *cairn_temporary_folder(void);

/* Removes a folder that holds only files. */
void cairn_remove_folder(const char *path);

#endif
