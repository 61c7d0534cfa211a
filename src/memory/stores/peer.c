/* NETWORK_PEER: each part is a value on one of several servers, which take them in turn. Keys start
 * with a random word. They are deleted at exit, and expire by themselves after a crash. */
#include "memory/stores/store.h"

#if CAIRN_HAVE_HIREDIS
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/os.h"
#include "base/process.h"
#include "memory/stores/probe.h"

enum {
    MAX_SERVERS = 64,
    LIFE_SECONDS = 24 * 3600,
    RENEW_SECONDS = 3600,
    RENEW_AGAIN_SECONDS = 60, /* after a renewal that failed */
    PREFIX_SIZE = 40,
    KEY_SIZE = 104
};

typedef struct peer_store {
    cairn_store store;
    char prefix[PREFIX_SIZE];
    int count;
    cairn_server servers[];
} peer_store;

/* A SET that went unanswered may still reach the server, even after a later one. So the part's next
 * write goes to a key with a new version, where the old bytes cannot land. Versions start at 1. */
typedef struct part_keys {
    _Atomic uint32_t stored; /* the version that holds the bytes */
    _Atomic uint32_t latest; /* the highest that was ever sent */
    bool is_in_doubt;        /* a SET of `latest` may be on its way */
} part_keys;

typedef struct peer_extent {
    cairn_store_extent extent;
    peer_store *peer;
    uint64_t number;
    int64_t parts;
    struct peer_extent *older, *newer;
    int sweeps; /* sweeps now visiting this extent, which keep it in the list */
    part_keys keys[];
} peer_extent;

typedef struct key {
    char text[KEY_SIZE];
} key;

/* Guards the list of all peer stores' extents. It is never held during a request to a server. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t swept = PTHREAD_COND_INITIALIZER;
static peer_extent *newest;
static uint64_t last_number;
static bool has_keeper;

static cairn_server *server_of(const peer_extent *own, int64_t index) {
    return &own->peer->servers[(own->number + (uint64_t)index) % (uint64_t)own->peer->count];
}

static key key_of(const peer_extent *own, int64_t index, uint32_t version) {
    key found;
    snprintf(found.text, sizeof found.text, "%s:%" PRIu64 ":%" PRId64 ":%" PRIu32,
             own->peer->prefix, own->number, index, version);
    return found;
}

/* A key that cannot be deleted expires. */
static cairn_status delete_versions(const peer_extent *own, int64_t index, uint32_t first,
                                    uint32_t last) {
    for (uint32_t version = first; version <= last; version++)
        CAIRN_TRY(cairn_server_ask(server_of(own, index),
                                   &(cairn_request){.purpose = CAIRN_TO_CLEAN}, "DEL %s",
                                   key_of(own, index, version).text));
    return CAIRN_OK;
}

static cairn_status delete_part(const peer_extent *own, int64_t index) {
    return delete_versions(own, index, 1, atomic_load(&own->keys[index].latest));
}

static cairn_status expire_later(const peer_extent *own, int64_t index, cairn_request *request) {
    return cairn_server_ask(server_of(own, index), request, "EXPIRE %s %d",
                            key_of(own, index, atomic_load(&own->keys[index].stored)).text,
                            LIFE_SECONDS);
}

/* It warns once for each outage. */
static cairn_status renew_part(const peer_extent *own, int64_t index) {
    if (atomic_load(&own->keys[index].stored) == 0)
        return CAIRN_OK;
    atomic_bool *has_warned = &server_of(own, index)->has_warned;
    cairn_status status = expire_later(own, index, &(cairn_request){.purpose = CAIRN_TO_WRITE});
    if (status == CAIRN_OK)
        atomic_store(has_warned, false);
    else
        cairn_warn_once(has_warned,
                        "cannot renew the keys on a peer (%s). Its tensors will expire within a "
                        "day unless it recovers; Cairn tries again every minute",
                        cairn_last_error());
    return status;
}

typedef cairn_status (*part_visitor)(const peer_extent *own, int64_t index);

static uint64_t new_sweep(void) {
    static _Atomic uint64_t last_sweep;
    return atomic_fetch_add(&last_sweep, 1) + 1;
}

/* A sweep visits every key, to renew or delete it. It skips a server that has failed once, so
 * that the server costs one time-out. */
static bool sweep_extent(const peer_extent *own, uint64_t sweep, part_visitor visit) {
    bool all_went_well = true;
    for (int64_t index = 0; index < own->parts; index++) {
        cairn_server *server = server_of(own, index);
        if (atomic_load(&server->failed_sweep) == sweep || visit(own, index) != CAIRN_OK) {
            atomic_store(&server->failed_sweep, sweep);
            all_went_well = false;
        }
    }
    return all_went_well;
}

static bool sweep_all(part_visitor visit) {
    const uint64_t sweep = new_sweep();
    bool all_went_well = true;
    pthread_mutex_lock(&lock);
    for (peer_extent *own = newest; own; own = own->older) {
        own->sweeps++;
        pthread_mutex_unlock(&lock);
        all_went_well &= sweep_extent(own, sweep, visit);
        pthread_mutex_lock(&lock);
        own->sweeps--;
        pthread_cond_broadcast(&swept);
    }
    pthread_mutex_unlock(&lock);
    return all_went_well;
}

bool cairn_renew_peer_keys(void) {
    return sweep_all(renew_part);
}

static void *keep_renewing(void *unused) {
    (void)unused;
    for (bool renewed = true;; renewed = cairn_renew_peer_keys())
        sleep(renewed ? RENEW_SECONDS : RENEW_AGAIN_SECONDS);
    return NULL;
}

/* After every exit handler, since those may still use their tensors. */
__attribute__((destructor)) static void clean_up(void) {
    if (!cairn_is_forked_child())
        sweep_all(delete_part);
}

static cairn_status reserve(cairn_store *store, size_t size, int64_t parts,
                            cairn_store_extent **out) {
    (void)size;
    peer_extent *own = calloc(1, sizeof *own + (size_t)parts * sizeof *own->keys);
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
    *out = &own->extent;
    return CAIRN_OK;
}

static cairn_status write_slice(cairn_store_extent *extent, cairn_slice slice) {
    peer_extent *own = (peer_extent *)extent;
    part_keys *keys = &own->keys[slice.index];
    uint32_t version = atomic_load(&keys->latest);
    version += version == 0 || keys->is_in_doubt;
    atomic_store(&keys->latest, version);
    cairn_request request = {.purpose = CAIRN_TO_WRITE};
    cairn_status status = cairn_server_ask(server_of(own, slice.index), &request, "SET %s %b EX %d",
                                           key_of(own, slice.index, version).text, slice.data,
                                           slice.size, LIFE_SECONDS);
    keys->is_in_doubt = request.may_run_later;
    CAIRN_TRY(status);
    uint32_t before = atomic_exchange(&keys->stored, version);
    delete_versions(own, slice.index, before ? before : 1, version - 1);
    return CAIRN_OK;
}

static cairn_status lost(const cairn_server *server, const char *how) {
    return CAIRN_FAIL(CAIRN_INVALID_DATA, "the bytes %s the server at %s:%d", how,
                      server->address.host, server->address.port);
}

static cairn_status get(const peer_extent *own, cairn_slice slice, bool *is_missing) {
    cairn_server *server = server_of(own, slice.index);
    cairn_request request = {.purpose = CAIRN_TO_READ, .keeps_reply = true};
    cairn_status status = cairn_server_ask(
        server, &request, "GET %s",
        key_of(own, slice.index, atomic_load(&own->keys[slice.index].stored)).text);
    if (status != CAIRN_OK)
        return request.trouble == CAIRN_TROUBLE_BAD_VALUE ? lost(server, "came back damaged from")
                                                          : status;
    const redisReply *reply = request.reply;
    *is_missing = reply->type == REDIS_REPLY_NIL;
    if (*is_missing)
        status = lost(server, "are missing from");
    else if (reply->type != REDIS_REPLY_STRING)
        status = cairn_server_fail(server, "its answer to GET is not a value");
    else if ((size_t)reply->len != slice.size)
        status = lost(server, "came back damaged from");
    else
        memcpy(slice.data, reply->str, slice.size);
    freeReplyObject(request.reply);
    return status;
}

/* After a failover, a replica that has not caught up may lack a key that the primary has. Only a
 * primary accepts EXPIRE, so that finds one before the bytes are called lost. */
static cairn_status read_slice(cairn_store_extent *extent, cairn_slice slice) {
    const peer_extent *own = (peer_extent *)extent;
    bool is_missing = false;
    cairn_status status = get(own, slice, &is_missing);
    if (!is_missing)
        return status;
    CAIRN_TRY(expire_later(own, slice.index, &(cairn_request){.purpose = CAIRN_TO_WRITE}));
    return get(own, slice, &is_missing);
}

static cairn_outage *outages_of(cairn_store_extent *extent, int64_t index) {
    return server_of((peer_extent *)extent, index)->outages;
}

static void release(cairn_store_extent *extent) {
    peer_extent *own = (peer_extent *)extent;
    sweep_extent(own, new_sweep(), delete_part);
    pthread_mutex_lock(&lock);
    while (own->sweeps > 0)
        pthread_cond_wait(&swept, &lock);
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
    uint64_t word[2];
    if (getrandom(word, sizeof word, 0) != sizeof word)
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "the system gave no random bytes for the keys");
    snprintf(peer->prefix, sizeof peer->prefix, "cairn:%016" PRIx64 "%016" PRIx64, word[0],
             word[1]);
    for (int i = 0; i < peer->count; i++)
        CAIRN_TRY(cairn_probe_server(&peer->servers[i], peer->prefix, warnings));
    pthread_mutex_lock(&lock);
    cairn_status status =
        has_keeper ? CAIRN_OK : cairn_os_start_thread("cairn-peer", keep_renewing, NULL);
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
bool cairn_renew_peer_keys(void) {
    return true;
}

cairn_status cairn_open_peer_store(const char *addresses, cairn_list *warnings, cairn_store **out) {
    (void)warnings, (void)out;
    return CAIRN_FAIL(CAIRN_BAD_SETTING, "%s",
                      *addresses ? "Cairn was built without hiredis (libhiredis-dev)"
                                 : "no server is given: set peer, or CAIRN_PEER");
}
#endif
