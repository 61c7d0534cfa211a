/* NETWORK_PEER: each part is a value on one of several servers, which take them in turn. Keys start
 * with a random word. They are deleted at exit, and expire by themselves after a crash. */
#include "placement/stores/store.h"

#if CAIRN_HAVE_HIREDIS
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/os.h"
#include "base/process.h"
#include "placement/stores/server.h"

enum { MAX_SERVERS = 64, LIFE_SECONDS = 24 * 3600, RENEW_SECONDS = 3600, KEY_SIZE = 96 };

typedef struct peer_store {
    cairn_store store;
    uint64_t word[2];
    int count;
    cairn_server servers[];
} peer_store;

typedef struct peer_room {
    cairn_room room;
    peer_store *peer;
    uint64_t number;
    int64_t parts;
    struct peer_room *older, *newer;
    atomic_bool written[];
} peer_room;

typedef struct key {
    char text[KEY_SIZE];
    int server;
} key;

/* The rooms of every peer store. A sweep keeps the lock while it talks to the servers. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static peer_room *newest;
static uint64_t last_number;
static bool has_keeper;

static key key_of(const peer_room *own, int64_t index) {
    key found = {.server = (int)((own->number + (uint64_t)index) % (uint64_t)own->peer->count)};
    snprintf(found.text, sizeof found.text,
             "cairn:%016" PRIx64 "%016" PRIx64 ":%" PRIu64 ":%" PRId64, own->peer->word[0],
             own->peer->word[1], own->number, index);
    return found;
}

/* Renews or deletes a room's keys. A server that fails gets its bit in *down, and is then left
 * alone, so that it costs one timeout. */
static void sweep_room(peer_room *own, bool renews, uint64_t *down) {
    for (int64_t index = 0; index < own->parts; index++) {
        key found = key_of(own, index);
        if (!atomic_load(&own->written[index]) || (*down >> found.server & 1))
            continue;
        cairn_server *server = &own->peer->servers[found.server];
        if (!renews && cairn_os_now_ns() < atomic_load(&server->shunned_until))
            continue;
        if ((renews ? cairn_server_ask(server, NULL, "EXPIRE %s %d", found.text, LIFE_SECONDS)
                    : cairn_server_ask(server, NULL, "DEL %s", found.text)) != CAIRN_OK)
            *down |= UINT64_C(1) << found.server;
    }
}

static void sweep_all(bool renews) {
    uint64_t down = 0;
    pthread_mutex_lock(&lock);
    for (peer_room *own = newest; own; own = own->older) {
        if (own->newer && own->newer->peer != own->peer)
            down = 0;
        sweep_room(own, renews, &down);
    }
    pthread_mutex_unlock(&lock);
}

static void *keep_alive(void *unused) {
    (void)unused;
    for (;;) {
        sleep(RENEW_SECONDS);
        sweep_all(true);
    }
    return NULL;
}

/* After every exit handler, since those may still use their tensors. */
__attribute__((destructor)) static void clean_up(void) {
    if (cairn_is_forked_child())
        return;
    cairn_muted muted = cairn_os_mute_write_signals();
    sweep_all(false);
    cairn_os_unmute(&muted);
}

static cairn_status reserve(cairn_store *store, size_t size, int64_t parts, cairn_room **out) {
    (void)size;
    peer_room *own = calloc(1, sizeof *own + (size_t)parts * sizeof *own->written);
    if (!own)
        return CAIRN_NO_HEAP("a place on a peer");
    own->peer = (peer_store *)store;
    own->parts = parts;
    pthread_mutex_lock(&lock);
    own->number = ++last_number;
    own->older = newest;
    if (newest)
        newest->newer = own;
    newest = own;
    pthread_mutex_unlock(&lock);
    *out = &own->room;
    return CAIRN_OK;
}

static cairn_status write_slice(cairn_room *room, cairn_slice slice) {
    peer_room *own = (peer_room *)room;
    key found = key_of(own, slice.index);
    atomic_store(&own->written[slice.index], true);
    return cairn_server_ask(&own->peer->servers[found.server], NULL, "SET %s %b EX %d", found.text,
                            slice.data, slice.size, LIFE_SECONDS);
}

static cairn_status read_slice(cairn_room *room, cairn_slice slice) {
    const peer_room *own = (peer_room *)room;
    key found = key_of(own, slice.index);
    cairn_server *server = &own->peer->servers[found.server];
    redisReply *reply = NULL;
    CAIRN_TRY(cairn_server_ask(server, &reply, "GET %s", found.text));
    bool is_missing = reply->type != REDIS_REPLY_STRING;
    bool is_whole = !is_missing && (size_t)reply->len == slice.size;
    if (is_whole)
        memcpy(slice.data, reply->str, slice.size);
    freeReplyObject(reply);
    return is_whole ? CAIRN_OK
                    : CAIRN_FAIL(CAIRN_INVALID_DATA, "the bytes %s the server at %s:%d",
                                 is_missing ? "are missing from" : "came back damaged from",
                                 server->address.host, server->address.port);
}

static cairn_outage *outages_of(cairn_room *room, int64_t index) {
    const peer_room *own = (peer_room *)room;
    return own->peer->servers[key_of(own, index).server].outages;
}

static void release(cairn_room *room) {
    peer_room *own = (peer_room *)room;
    sweep_room(own, false, &(uint64_t){0});
    pthread_mutex_lock(&lock);
    *(own->newer ? &own->newer->older : &newest) = own->older;
    if (own->older)
        own->older->newer = own->newer;
    pthread_mutex_unlock(&lock);
    free(own);
}

static void close_store(cairn_store *store) {
    peer_store *peer = (peer_store *)store;
    for (int i = 0; i < peer->count; i++) {
        cairn_server_hang_up(&peer->servers[i]);
        pthread_mutex_destroy(&peer->servers[i].lock);
    }
    free(peer);
}

/* Every key has a time to live, so even the policies that spare other keys may take these. */
static cairn_status check_server(cairn_server *server, cairn_list *warnings) {
    static const char label[] = "maxmemory_policy:";
    CAIRN_TRY(cairn_server_ask(server, NULL, "PING"));
    redisReply *reply = NULL;
    char policy[64] = "unknown";
    if (cairn_server_ask(server, &reply, "INFO memory") == CAIRN_OK) {
        const char *line = reply->type == REDIS_REPLY_STRING ? strstr(reply->str, label) : NULL;
        if (line)
            snprintf(policy, sizeof policy, "%.*s", (int)strcspn(line + strlen(label), "\r\n"),
                     line + strlen(label));
        freeReplyObject(reply);
    }
    if (strcmp(policy, "noeviction") == 0)
        return CAIRN_OK;
    return cairn_add_warning(warnings,
                             "The peer at %s:%d may evict keys, which would lose tensors: its "
                             "maxmemory-policy is %s. Set that to noeviction.",
                             server->address.host, server->address.port, policy);
}

static cairn_status start(peer_store *peer, const char *text, cairn_list *warnings) {
    static const char between[] = ", \t";
    for (text += strspn(text, between); *text; text += strspn(text, between)) {
        if (peer->count == MAX_SERVERS)
            return CAIRN_FAIL(CAIRN_BAD_SETTING, "there may be %d peers at most", MAX_SERVERS);
        cairn_server *server = &peer->servers[peer->count++];
        pthread_mutex_init(&server->lock, NULL);
        CAIRN_TRY(cairn_parse_address(text, strcspn(text, between), &server->address));
        text += strcspn(text, between);
    }
    if (peer->count == 0)
        return CAIRN_FAIL(CAIRN_BAD_SETTING, "no server is given: set peer, or CAIRN_PEER");
    for (int i = 0; i < peer->count; i++)
        CAIRN_TRY(check_server(&peer->servers[i], warnings));
    if (getrandom(peer->word, sizeof peer->word, 0) != sizeof peer->word)
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "the system gave no random bytes for the keys");
    pthread_mutex_lock(&lock);
    cairn_status status =
        has_keeper ? CAIRN_OK : cairn_os_start_thread("cairn-peer", keep_alive, NULL);
    has_keeper = status == CAIRN_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

cairn_status cairn_open_peer_store(const char *addresses, cairn_list *warnings, cairn_store **out) {
    static const cairn_store_kind kind = {.reserve = reserve,
                                          .write = write_slice,
                                          .read = read_slice,
                                          .release = release,
                                          .close = close_store,
                                          .outages_of = outages_of};
    peer_store *peer = calloc(1, sizeof *peer + MAX_SERVERS * sizeof *peer->servers);
    if (!peer)
        return CAIRN_NO_HEAP("the peers");
    peer->store = (cairn_store){.kind = &kind, .holds = 1};
    cairn_status status = start(peer, addresses, warnings);
    if (status == CAIRN_OK)
        *out = &peer->store;
    else
        close_store(&peer->store);
    return status;
}
#else
cairn_status cairn_open_peer_store(const char *addresses, cairn_list *warnings, cairn_store **out) {
    (void)warnings, (void)out;
    return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s",
                      *addresses ? "Cairn was built without hiredis (libhiredis-dev)"
                                 : "no server is given: set peer, or CAIRN_PEER");
}
#endif
