#include "base/status.h"

#if CAIRN_HAVE_HIREDIS
#include "memory/stores/connection.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/os.h"
#include "base/pages.h"

enum {
    /* Well within the few minutes after which NATs and load balancers forget a connection. */
    KEEPALIVE_IDLE_SECONDS = 30,
    KEEPALIVE_INTERVAL_SECONDS = 10,
    KEEPALIVE_PROBES = 3,
    /* If the kernel took a whole value at once, a slow upload would look like silence. */
    MOST_UNSENT_BYTES = 256 << 10,
    LONGEST_REPLY = 2 * CAIRN_HUGE_PAGE,
    READ_SIZE = 16 << 10
};

struct cairn_connection {
    int socket;
    redisReader *reader;
};

static cairn_trouble system_trouble(int error) {
    return error == ETIMEDOUT ? CAIRN_FAIL(CAIRN_TROUBLE_TIMEOUT, "it timed out")
                              : CAIRN_FAIL(CAIRN_TROUBLE_UNREACHABLE, "%s", strerror(error));
}

static cairn_trouble no_memory(void) {
    return CAIRN_FAIL(CAIRN_TROUBLE_NO_MEMORY, "out of host memory for a connection");
}

/* A socket that is ready counts even after the deadline: this process may have been suspended. */
static cairn_trouble await(int socket, short event, int64_t deadline, int64_t silence_ns) {
    int64_t began = cairn_os_now_ns();
    deadline = began + cairn_min(deadline - began, silence_ns);
    for (;;) {
        int64_t left = cairn_max(deadline - cairn_os_now_ns(), 0);
        int ready = poll(&(struct pollfd){socket, event, 0}, 1, (int)cairn_ceil_div(left, 1000000));
        if (ready > 0)
            return CAIRN_TROUBLE_NONE;
        if (ready == 0 || errno != EINTR)
            return system_trouble(ready == 0 ? ETIMEDOUT : errno);
    }
}

static void tune(int socket) {
    static const struct {
        int level, name, value;
    } options[] = {{IPPROTO_TCP, TCP_NODELAY, 1},
                   {IPPROTO_TCP, TCP_NOTSENT_LOWAT, MOST_UNSENT_BYTES},
                   {IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS},
                   {IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECONDS},
                   {IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES},
                   {SOL_SOCKET, SO_KEEPALIVE, 1}};
    for (int i = 0; i < CAIRN_LENGTH(options); i++)
        setsockopt(socket, options[i].level, options[i].name, &options[i].value, sizeof(int));
    setsockopt(socket, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
}

static cairn_trouble connect_to(cairn_connection *self, const struct addrinfo *place,
                                int64_t deadline) {
    if (self->socket >= 0)
        close(self->socket);
    self->socket = socket(place->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (self->socket < 0)
        return system_trouble(errno);
    tune(self->socket);
    if (connect(self->socket, place->ai_addr, place->ai_addrlen) != 0 && errno != EINPROGRESS)
        return system_trouble(errno);
    int error = 0;
    cairn_trouble trouble = await(self->socket, POLLOUT, deadline, CAIRN_NEVER);
    getsockopt(self->socket, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    return error ? system_trouble(error) : trouble;
}

/* The name is looked up each time, as a failover may have moved it. Its addresses share the time.
 */
static cairn_trouble dial(cairn_connection *self, const cairn_address *address, int64_t deadline) {
    char port[16];
    struct addrinfo *places = NULL;
    snprintf(port, sizeof port, "%d", address->port);
    int error =
        getaddrinfo(address->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &places);
    if (error)
        return CAIRN_FAIL(CAIRN_TROUBLE_UNREACHABLE, "%s", gai_strerror(error));
    cairn_trouble trouble = CAIRN_TROUBLE_UNREACHABLE;
    for (const struct addrinfo *place = places; place && trouble; place = place->ai_next) {
        int64_t now = cairn_os_now_ns();
        trouble = connect_to(self, place, place->ai_next ? now + (deadline - now) / 2 : deadline);
    }
    freeaddrinfo(places);
    return trouble;
}

static cairn_trouble greet_with(cairn_connection *self, int64_t deadline, const char *format, ...) {
    char *command = NULL;
    redisReply *reply = NULL;
    va_list arguments;
    va_start(arguments, format);
    int size = redisvFormatCommand(&command, format, arguments);
    va_end(arguments);
    if (size < 0)
        return no_memory();
    cairn_trouble trouble = cairn_connection_ask(self, (cairn_bytes){command, (size_t)size},
                                                 deadline, CAIRN_NEVER, &reply);
    if (!trouble)
        freeReplyObject(reply);
    redisFreeCommand(command);
    return trouble;
}

static cairn_trouble start(cairn_connection *self, const cairn_address *address, int64_t deadline) {
    cairn_trouble trouble = self->reader ? dial(self, address, deadline) : no_memory();
    if (!trouble && *address->user)
        trouble = greet_with(self, deadline, "AUTH %s %s", address->user, address->password);
    else if (!trouble && *address->password)
        trouble = greet_with(self, deadline, "AUTH %s", address->password);
    if (!trouble && address->database != 0)
        trouble = greet_with(self, deadline, "SELECT %d", address->database);
    return trouble;
}

cairn_trouble cairn_connection_open(const cairn_address *address, int64_t deadline,
                                    cairn_connection **out) {
    cairn_connection *self = malloc(sizeof *self);
    if (!self)
        return no_memory();
    *self = (cairn_connection){.socket = -1, .reader = redisReaderCreate()};
    cairn_trouble trouble = start(self, address, deadline);
    if (trouble)
        cairn_connection_close(self);
    else
        *out = self;
    return trouble;
}

static cairn_trouble send_all(int socket, cairn_bytes command, int64_t deadline,
                              int64_t silence_ns) {
    cairn_trouble trouble = CAIRN_TROUBLE_NONE;
    for (size_t done = 0; !trouble && done < command.size;) {
        ssize_t put = send(socket, command.data + done, command.size - done, MSG_NOSIGNAL);
        if (put >= 0)
            done += (size_t)put;
        else if (errno == EAGAIN)
            trouble = await(socket, POLLOUT, deadline, silence_ns);
        else if (errno != EINTR)
            trouble = system_trouble(errno);
    }
    return trouble;
}

static cairn_trouble parse(redisReader *reader, const char *bytes, size_t size, void **reply) {
    if (redisReaderFeed(reader, bytes, size) == REDIS_OK &&
        redisReaderGetReply(reader, reply) == REDIS_OK)
        return CAIRN_TROUBLE_NONE;
    return reader->err == REDIS_ERR_OOM ? no_memory()
                                        : CAIRN_FAIL(CAIRN_TROUBLE_REFUSED, "%s", reader->errstr);
}

static cairn_trouble receive(cairn_connection *self, int64_t deadline, int64_t silence_ns,
                             void **reply) {
    char bytes[READ_SIZE];
    cairn_trouble trouble = CAIRN_TROUBLE_NONE;
    for (size_t done = 0; !trouble && !*reply;) {
        if (done > LONGEST_REPLY)
            return CAIRN_FAIL(CAIRN_TROUBLE_BAD_VALUE, "its reply is too long");
        ssize_t got = recv(self->socket, bytes, sizeof bytes, 0);
        if (got > 0) {
            done += (size_t)got;
            trouble = parse(self->reader, bytes, (size_t)got, reply);
        } else if (got == 0) {
            trouble = CAIRN_FAIL(CAIRN_TROUBLE_UNREACHABLE, "it closed the connection");
        } else if (errno == EAGAIN) {
            trouble = await(self->socket, POLLIN, deadline, silence_ns);
        } else if (errno != EINTR) {
            trouble = system_trouble(errno);
        }
    }
    return trouble;
}

static cairn_trouble classify(const char *error) {
    static const struct {
        const char *start;
        cairn_trouble trouble;
        const char *meaning;
    } known[] = {{"LOADING ", CAIRN_TROUBLE_LOADING, ""},
                 {"BUSY ", CAIRN_TROUBLE_LOADING, ""},
                 {"ERR max number of clients", CAIRN_TROUBLE_LOADING, ""},
                 {"READONLY ", CAIRN_TROUBLE_READONLY, ""},
                 {"MASTERDOWN ", CAIRN_TROUBLE_READONLY, "it is a replica: "},
                 {"OOM ", CAIRN_TROUBLE_FULL, ""},
                 {"WRONGTYPE ", CAIRN_TROUBLE_BAD_VALUE, ""},
                 {"NOPERM ", CAIRN_TROUBLE_REFUSED,
                  "its user needs GET, SET, EXPIRE and DEL on cairn:* keys: "},
                 {"MOVED ", CAIRN_TROUBLE_REFUSED, "it is a node of a cluster: "},
                 {"CROSSSLOT ", CAIRN_TROUBLE_REFUSED, "it is a node of a cluster: "},
                 {"CLUSTERDOWN ", CAIRN_TROUBLE_REFUSED, "it is a node of a cluster: "},
                 {"", CAIRN_TROUBLE_REFUSED, ""}};
    int i = 0;
    while (strncmp(error, known[i].start, strlen(known[i].start)) != 0)
        i++;
    /* A server repeats the arguments of a command that it does not know, such as a password. */
    const char *echo = strstr(error, ", with args");
    return CAIRN_FAIL(known[i].trouble, "%s%.*s", known[i].meaning,
                      (int)(echo ? (size_t)(echo - error) : strlen(error)), error);
}

cairn_trouble cairn_connection_ask(cairn_connection *connection, cairn_bytes command,
                                   int64_t deadline, int64_t silence_ns, redisReply **reply) {
    void *received = NULL;
    cairn_trouble trouble = send_all(connection->socket, command, deadline, silence_ns);
    if (!trouble)
        trouble = receive(connection, deadline, silence_ns, &received);
    redisReply *got = received;
    if (got && got->type == REDIS_REPLY_ERROR) {
        trouble = classify(got->str);
        freeReplyObject(got);
    } else {
        *reply = got;
    }
    return trouble;
}

void cairn_connection_close(cairn_connection *connection) {
    if (!connection)
        return;
    if (connection->socket >= 0)
        close(connection->socket);
    if (connection->reader)
        redisReaderFree(connection->reader);
    free(connection);
}
#endif
