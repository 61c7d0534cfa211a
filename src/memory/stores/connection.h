/* One TCP connection to a Redis or Valkey server. hiredis parses the replies, but the socket is
 * Cairn's own, so that one deadline bounds a whole exchange. For one thread at a time. */
#ifndef CAIRN_MEMORY_STORES_CONNECTION_H
#define CAIRN_MEMORY_STORES_CONNECTION_H

#include <hiredis/hiredis.h>

#include "base/files.h"
#include "memory/stores/address.h"

typedef struct cairn_connection cairn_connection;

/* Why an exchange failed. This thread's last error has the details. */
typedef enum cairn_trouble {
    CAIRN_TROUBLE_NONE = 0,
    CAIRN_TROUBLE_UNREACHABLE = 1 << 0, /* the connection was refused, or broke */
    CAIRN_TROUBLE_TIMEOUT = 1 << 1,
    CAIRN_TROUBLE_LOADING = 1 << 2,  /* it is starting, or too busy for now */
    CAIRN_TROUBLE_READONLY = 1 << 3, /* it is a replica, perhaps since a failover */
    CAIRN_TROUBLE_FULL = 1 << 4,
    CAIRN_TROUBLE_REFUSED = 1 << 5,   /* any other error that it answers with */
    CAIRN_TROUBLE_BAD_VALUE = 1 << 6, /* the key holds what Cairn cannot have stored */
    CAIRN_TROUBLE_NO_MEMORY = 1 << 7  /* in this process */
} cairn_trouble;

/* Connects, logs in and selects the database. Only looking up the name can outlast the deadline. */
cairn_trouble cairn_connection_open(const cairn_address *address, int64_t deadline,
                                    cairn_connection **out);

/* Sends a command in the wire format, and reads a reply that the caller frees. It times out at the
 * deadline, or once no byte has moved for `silence_ns`. After any trouble, close the connection. */
cairn_trouble cairn_connection_ask(cairn_connection *connection, cairn_bytes command,
                                   int64_t deadline, int64_t silence_ns, redisReply **reply);

/* Accepts NULL. Whatever is still unsent is dropped. */
void cairn_connection_close(cairn_connection *connection);

#endif
