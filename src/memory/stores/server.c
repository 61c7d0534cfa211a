#include "base/status.h"

#if CAIRN_HAVE_HIREDIS
#include "memory/stores/server.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/arith.h"
#include "base/os.h"

enum {
    FIRST_PAUSE_NS = 5000000,
    /* The longest pause between a request's tries. */
    LONGEST_PAUSE_NS = 100000000,
    /* A request that ends this late was suspended, as by Ctrl-Z, and gets its time again. */
    SUSPENDED_NS = 1000000000,
    /* After a time-out, optional requests fail at once for this many more, so a server that
     * hangs costs them at most a tenth of the time. */
    TIMEOUTS_SHUNNED = 9,
    /* These troubles may be permanent. Once one has outlasted a time-out, later requests that
     * meet it fail at once, so that eviction moves on to the next tier without delay. */
    MAY_LAST = CAIRN_TROUBLE_UNREACHABLE | CAIRN_TROUBLE_READONLY,
    /* On a connection that was idle, these say nothing about what a new one would find. */
    MAY_BE_STALE = MAY_LAST | CAIRN_TROUBLE_TIMEOUT | CAIRN_TROUBLE_REFUSED
};

static const unsigned waited_out[] = {[CAIRN_TO_READ] = CAIRN_TROUBLE_LOADING | MAY_LAST,
                                      [CAIRN_TO_WRITE] = CAIRN_TROUBLE_LOADING | MAY_LAST,
                                      [CAIRN_TO_CHECK] = CAIRN_TROUBLE_LOADING,
                                      [CAIRN_TO_CLEAN] = 0};

cairn_status cairn_server_fail(const cairn_server *server, const char *cause) {
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "the server at %s:%d: %s", server->address.host,
                      server->address.port, cause);
}

static int64_t timeout_ns(const cairn_server *server) {
    return (int64_t)(server->address.timeout * 1e9);
}

static cairn_connection *take_idle(cairn_server *server) {
    pthread_mutex_lock(&server->lock);
    cairn_connection *idle =
        server->idle.count > 0 ? server->idle.items[--server->idle.count] : NULL;
    pthread_mutex_unlock(&server->lock);
    return idle;
}

static void close_connection(void *connection) {
    cairn_connection_close(connection);
}

void cairn_server_hang_up(cairn_server *server) {
    pthread_mutex_lock(&server->lock);
    cairn_list_clear(&server->idle, close_connection);
    pthread_mutex_unlock(&server->lock);
}

/* Takes the connection, and keeps it for later if all went well. */
static cairn_trouble ask_on(cairn_server *server, cairn_connection *connection,
                            cairn_request *request, cairn_bytes command, int64_t deadline,
                            int64_t silence_ns) {
    cairn_trouble trouble =
        cairn_connection_ask(connection, command, deadline, silence_ns, &request->reply);
    request->may_run_later |=
        (trouble & (CAIRN_TROUBLE_UNREACHABLE | CAIRN_TROUBLE_TIMEOUT | CAIRN_TROUBLE_NO_MEMORY)) !=
        0;
    pthread_mutex_lock(&server->lock);
    if (trouble || cairn_list_add(&server->idle, connection) != CAIRN_OK)
        cairn_connection_close(connection);
    pthread_mutex_unlock(&server->lock);
    return trouble;
}

/* A firewall may have dropped an idle connection without a word, so it gets only half of the time
 * to show life. If it is stale, then so probably are the others. */
static cairn_trouble try_once(cairn_server *server, cairn_request *request, cairn_bytes command,
                              int64_t deadline) {
    cairn_connection *connection = take_idle(server);
    if (connection) {
        cairn_trouble trouble =
            ask_on(server, connection, request, command, deadline, timeout_ns(server) / 2);
        if (!(trouble & MAY_BE_STALE))
            return trouble;
        cairn_server_hang_up(server);
        if (cairn_has_passed(deadline))
            return trouble;
    }
    cairn_trouble trouble = cairn_connection_open(&server->address, deadline, &connection);
    return trouble ? trouble : ask_on(server, connection, request, command, deadline, CAIRN_NEVER);
}

static cairn_trouble keep_trying(cairn_server *server, cairn_request *request, cairn_bytes command,
                                 int64_t deadline) {
    cairn_trouble trouble = try_once(server, request, command, deadline);
    for (int64_t pause = FIRST_PAUSE_NS;
         trouble & waited_out[request->purpose] & ~atomic_load(&server->lasting);
         pause = cairn_min(2 * pause, LONGEST_PAUSE_NS)) {
        char cause[CAIRN_MESSAGE_SIZE];
        snprintf(cause, sizeof cause, "%s", cairn_last_error());
        cairn_os_sleep_until(cairn_min(cairn_os_now_ns() + pause, deadline));
        cairn_trouble next = cairn_has_passed(deadline)
                                 ? CAIRN_TROUBLE_TIMEOUT
                                 : try_once(server, request, command, deadline);
        if (next == CAIRN_TROUBLE_TIMEOUT) {
            atomic_fetch_or(&server->lasting, trouble & MAY_LAST);
            return CAIRN_FAIL(trouble, "it timed out: %s", cause);
        }
        trouble = next;
    }
    return trouble;
}

static cairn_trouble ask(cairn_server *server, cairn_request *request, cairn_bytes command) {
    int64_t began = cairn_os_now_ns();
    if (request->purpose == CAIRN_TO_CLEAN && began < atomic_load(&server->shunned_until))
        return CAIRN_FAIL(CAIRN_TROUBLE_TIMEOUT, "it timed out a moment ago");
    int64_t deadline = began + timeout_ns(server);
    cairn_trouble trouble = keep_trying(server, request, command, deadline);
    if (trouble == CAIRN_TROUBLE_TIMEOUT && cairn_has_passed(deadline + SUSPENDED_NS))
        trouble = keep_trying(server, request, command, cairn_os_now_ns() + timeout_ns(server));
    atomic_store(&server->shunned_until,
                 trouble == CAIRN_TROUBLE_TIMEOUT
                     ? cairn_os_now_ns() + TIMEOUTS_SHUNNED * timeout_ns(server)
                     : 0);
    /* A replica serves reads, so one that succeeds says nothing about writes. */
    if (!trouble)
        atomic_fetch_and(&server->lasting,
                         request->purpose == CAIRN_TO_READ ? CAIRN_TROUBLE_READONLY : 0);
    return trouble;
}

cairn_status cairn_server_ask(cairn_server *server, cairn_request *request, const char *format,
                              ...) {
    char *command = NULL;
    va_list arguments;
    va_start(arguments, format);
    int size = redisvFormatCommand(&command, format, arguments);
    va_end(arguments);
    request->trouble = CAIRN_TROUBLE_NO_MEMORY;
    if (size >= 0) {
        request->trouble = ask(server, request, (cairn_bytes){command, (size_t)size});
        redisFreeCommand(command);
    }
    if (request->trouble == CAIRN_TROUBLE_NO_MEMORY)
        return CAIRN_NO_HEAP("a request to a peer");
    if (request->trouble)
        return cairn_server_fail(server, cairn_last_error());
    if (!request->keeps_reply)
        freeReplyObject(request->reply);
    return CAIRN_OK;
}
#endif
