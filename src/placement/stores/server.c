#include "base/status.h"

#if CAIRN_HAVE_HIREDIS
#include "placement/stores/server.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>

#include "base/os.h"

/* So a server that hangs takes at most a tenth of the time with what can be left undone. */
enum { TIMEOUTS_SHUNNED = 9 };

static cairn_status fail(const cairn_server *server, const char *cause) {
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "the server at %s:%d: %s", server->address.host,
                      server->address.port, cause);
}

static bool has_timed_out(const redisContext *link) {
    return link->err != REDIS_ERR_EOF && (errno == EAGAIN || errno == ETIMEDOUT);
}

/* Takes the reply, which is NULL if the connection failed. */
static cairn_status judge(const cairn_server *server, const redisContext *link, redisReply *reply,
                          redisReply **kept) {
    if (!reply)
        return fail(server, has_timed_out(link) ? "it timed out" : link->errstr);
    cairn_status status = reply->type == REDIS_REPLY_ERROR ? fail(server, reply->str) : CAIRN_OK;
    if (status == CAIRN_OK && kept)
        *kept = reply;
    else
        freeReplyObject(reply);
    return status;
}

static cairn_status greet(const cairn_server *server, redisContext *link, struct timeval timeout) {
    const cairn_address *address = &server->address;
    if (link->err || redisSetTimeout(link, timeout) != REDIS_OK)
        return fail(server, link->errstr);
    fcntl(link->fd, F_SETFD, FD_CLOEXEC);
    if (*address->user)
        CAIRN_TRY(judge(server, link,
                        redisCommand(link, "AUTH %s %s", address->user, address->password), NULL));
    else if (*address->password)
        CAIRN_TRY(judge(server, link, redisCommand(link, "AUTH %s", address->password), NULL));
    return address->database == 0
               ? CAIRN_OK
               : judge(server, link, redisCommand(link, "SELECT %d", address->database), NULL);
}

static cairn_status dial(const cairn_server *server, redisContext **out) {
    long microseconds = (long)(server->address.timeout * 1e6);
    struct timeval timeout = {microseconds / 1000000, microseconds % 1000000};
    redisContext *link =
        redisConnectWithTimeout(server->address.host, server->address.port, timeout);
    if (!link)
        return CAIRN_NO_HEAP("a connection");
    cairn_status status = greet(server, link, timeout);
    if (status == CAIRN_OK)
        *out = link;
    else
        redisFree(link);
    return status;
}

static redisContext *take_idle(cairn_server *server) {
    pthread_mutex_lock(&server->lock);
    redisContext *link = server->idle.count > 0 ? server->idle.items[--server->idle.count] : NULL;
    pthread_mutex_unlock(&server->lock);
    return link;
}

static void put_by(cairn_server *server, redisContext *link) {
    pthread_mutex_lock(&server->lock);
    if (link->err || cairn_list_add(&server->idle, link) != CAIRN_OK)
        redisFree(link);
    pthread_mutex_unlock(&server->lock);
}

static cairn_status ask(cairn_server *server, redisReply **reply, const char *format,
                        va_list given) {
    for (;;) {
        redisContext *link = take_idle(server);
        bool was_idle = link != NULL;
        if (!was_idle)
            CAIRN_TRY(dial(server, &link));
        va_list arguments;
        va_copy(arguments, given);
        errno = 0;
        redisReply *got = redisvCommand(link, format, arguments);
        va_end(arguments);
        /* A server may have closed a connection while it was idle. */
        bool was_stale = !got && was_idle && link->err && !has_timed_out(link);
        cairn_status status = judge(server, link, got, reply);
        put_by(server, link);
        if (!was_stale)
            return status;
    }
}

cairn_status cairn_server_ask(cairn_server *server, redisReply **reply, const char *format, ...) {
    int64_t began = cairn_os_now_ns();
    va_list arguments;
    va_start(arguments, format);
    cairn_status status = ask(server, reply, format, arguments);
    va_end(arguments);
    int64_t now = cairn_os_now_ns();
    atomic_store(&server->shunned_until,
                 status == CAIRN_OK ? 0 : now + TIMEOUTS_SHUNNED * (now - began));
    return status;
}

void cairn_server_hang_up(cairn_server *server) {
    for (redisContext *link = take_idle(server); link; link = take_idle(server))
        redisFree(link);
    cairn_list_clear(&server->idle, NULL);
}
#endif
