/* One Redis or Valkey server: its idle connections, and when a request is tried again. Safe from
 * any thread. */
#ifndef CAIRN_MEMORY_STORES_SERVER_H
#define CAIRN_MEMORY_STORES_SERVER_H

#include <pthread.h>

#include "base/list.h"
#include "memory/stores/connection.h"
#include "memory/stores/store.h"

typedef struct cairn_server {
    cairn_address address;
    pthread_mutex_t lock; /* guards `idle` */
    cairn_list idle;
    atomic_uint lasting;           /* the troubles that have outlasted a request's time-out */
    _Atomic int64_t shunned_until; /* after a time-out, optional requests fail at once */
    _Atomic uint64_t failed_sweep; /* these two are the peer store's */
    atomic_bool has_warned;
    cairn_outage outages[2];
} cairn_server;

/* A request's purpose decides which troubles it waits out. */
typedef enum cairn_purpose {
    CAIRN_TO_READ,  /* waits for a restart or a failover */
    CAIRN_TO_WRITE, /* the same */
    CAIRN_TO_CHECK, /* waits only for a server that is loading */
    CAIRN_TO_CLEAN  /* waits for nothing, and may be left undone */
} cairn_purpose;

typedef struct cairn_request {
    cairn_purpose purpose;
    bool keeps_reply;
    /* The outcome: */
    redisReply *reply; /* the caller frees it, if the request succeeded and `keeps_reply` */
    cairn_trouble trouble;
    bool may_run_later; /* a try was left unanswered, so it may yet reach the server */
} cairn_request;

/* `format` is hiredis's. The command may be sent several times, all within the address's time-out.
 * Reads and writes always try the server, so the first one after an outage succeeds. */
cairn_status cairn_server_ask(cairn_server *server, cairn_request *request, const char *format,
                              ...);

/* Names the server and the cause in this thread's error. */
cairn_status cairn_server_fail(const cairn_server *server, const char *cause);

/* Closes the idle connections. */
void cairn_server_hang_up(cairn_server *server);

#endif
