/* One Redis or Valkey server, with the idle connections to it. Safe from any thread. */
#ifndef CAIRN_PLACEMENT_STORES_SERVER_H
#define CAIRN_PLACEMENT_STORES_SERVER_H

#include <hiredis/hiredis.h>
#include <pthread.h>

#include "base/list.h"
#include "placement/stores/address.h"
#include "placement/stores/store.h"

typedef struct cairn_server {
    cairn_address address;
    pthread_mutex_t lock;
    cairn_list idle;
    _Atomic int64_t shunned_until; /* after a failure, what can be left undone is not tried */
    cairn_outage outages[2];
} cairn_server;

/* `format` is hiredis's. A reply that is an error fails. The caller frees any other, unless `reply`
 * is NULL. A command may be sent twice. */
cairn_status cairn_server_ask(cairn_server *server, redisReply **reply, const char *format, ...);

void cairn_server_hang_up(cairn_server *server);

#endif
