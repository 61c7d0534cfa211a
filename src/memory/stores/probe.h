/* Finding out, before any tensor depends on a server, whether it can serve as a peer. */
#ifndef CAIRN_MEMORY_STORES_PROBE_H
#define CAIRN_MEMORY_STORES_PROBE_H

#include "memory/stores/server.h"

/* Tries every command that the peer store sends, on keys that start with `prefix`. */
cairn_status cairn_probe_server(cairn_server *server, const char *prefix, cairn_list *warnings);

#endif
