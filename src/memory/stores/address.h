/* A peer's address: redis://[[user]:password@]host[:port][/database][?timeout=seconds] */
#ifndef CAIRN_MEMORY_STORES_ADDRESS_H
#define CAIRN_MEMORY_STORES_ADDRESS_H

#include <stddef.h>

#include "base/status.h"

enum { CAIRN_ADDRESS_PART = 256 };

typedef struct cairn_address {
    char host[CAIRN_ADDRESS_PART], user[CAIRN_ADDRESS_PART], password[CAIRN_ADDRESS_PART];
    int port, database;
    double timeout;
} cairn_address;

/* A message never repeats the text, which may hold a password. */
cairn_status cairn_parse_address(const char *text, size_t length, cairn_address *out);

#endif
