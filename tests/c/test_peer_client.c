/* The peer store against a scripted server on loopback, which fails as a real one does only at
 * moments that a test cannot choose. tests/python/test_peer.py has the real servers. */
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "memory/stores/store.h"
#include "support.h"

enum { MOST_LINKS = 64, TEXT_SIZE = 128 };

/* An answer is a reply in the wire format, or one of these. */
static const char hang_up[] = "hang up", silence[] = "silence", trickle[] = "trickle";
static const char done[] = "+OK\r\n", value[] = "$4\r\nabcd\r\n", missing[] = "$-1\r\n";
static const char loading[] = "-LOADING Redis is loading the dataset in memory\r\n";
static const char read_only[] = "-READONLY You can't write against a read only replica.\r\n";

static struct {
    pthread_mutex_t lock;
    pthread_t thread;
    struct pollfd links[MOST_LINKS]; /* the first one listens */
    const char *const *script;       /* the last answer is repeated */
    int answers, asked, dials;
    char keys[2][TEXT_SIZE]; /* of the first two commands since the script began */
} server = {.lock = PTHREAD_MUTEX_INITIALIZER};

static cairn_store *store;
static cairn_store_extent *extent;
static char bytes[4];

#define SCRIPT(...)                                                                                \
    do {                                                                                           \
        static const char *const script[] = {__VA_ARGS__};                                         \
        follow(script, CAIRN_LENGTH(script));                                                      \
    } while (0)

static void follow(const char *const *script, int answers) {
    pthread_mutex_lock(&server.lock);
    server.script = script;
    server.answers = answers;
    server.asked = server.dials = 0;
    pthread_mutex_unlock(&server.lock);
}

static int count_of(const int *counter) {
    pthread_mutex_lock(&server.lock);
    int count = *counter;
    pthread_mutex_unlock(&server.lock);
    return count;
}

static bool say(int link, const char *text) {
    return send(link, text, strlen(text), MSG_NOSIGNAL) > 0;
}

/* False once the link has ended. Each command is short, and arrives whole. */
static bool serve(int link) {
    char command[4 * TEXT_SIZE] = "";
    if (recv(link, command, sizeof command - 1, 0) <= 0)
        return false;
    pthread_mutex_lock(&server.lock);
    const char *answer = server.script[cairn_min(server.asked, server.answers - 1)];
    if (server.asked < 2)
        sscanf(command, "%*s %*s %*s %*s %127s", server.keys[server.asked]);
    server.asked++;
    pthread_mutex_unlock(&server.lock);
    if (answer != trickle)
        return answer != hang_up && (answer == silence || say(link, answer));
    for (bool is_open = say(link, "$1000000\r\n"); is_open; is_open = say(link, "x"))
        usleep(5000);
    return false;
}

static void *run_server(void *unused) {
    struct pollfd *links = server.links;
    while (poll(links, MOST_LINKS, -1) > 0 && !(links->revents & POLLHUP)) {
        for (int i = 1; i < MOST_LINKS; i++) {
            if (links[i].revents && !serve(links[i].fd)) {
                close(links[i].fd);
                links[i].fd = -1;
            } else if (links[i].fd < 0 && links->revents) {
                links[i].fd = accept(links->fd, NULL, NULL);
                links->revents = 0;
                pthread_mutex_lock(&server.lock);
                server.dials++;
                pthread_mutex_unlock(&server.lock);
            }
        }
    }
    for (int i = 1; i < MOST_LINKS; i++)
        if (links[i].fd >= 0)
            close(links[i].fd);
    return unused;
}

static cairn_status write_part(void) {
    memcpy(bytes, "abcd", sizeof bytes);
    return store->kind->write(extent, (cairn_slice){.size = sizeof bytes, .data = bytes});
}

static cairn_status read_part(void) {
    memset(bytes, 0, sizeof bytes);
    CAIRN_TRY(store->kind->read(extent, (cairn_slice){.size = sizeof bytes, .data = bytes}));
    assert_memory_equal(bytes, "abcd", sizeof bytes);
    return CAIRN_OK;
}

/* Leaves one part stored, and one connection idle. */
static void begin(int timeout_seconds) {
    char address[TEXT_SIZE];
    cairn_list warnings = {0};
    struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(listener, (struct sockaddr *)&place, sizeof place), 0);
    assert_int_equal(getsockname(listener, (struct sockaddr *)&place, &(socklen_t){sizeof place}),
                     0);
    assert_int_equal(listen(listener, MOST_LINKS), 0);
    for (int i = 0; i < MOST_LINKS; i++)
        server.links[i] = (struct pollfd){i == 0 ? listener : -1, POLLIN, 0};
    SCRIPT(done);
    assert_int_equal(pthread_create(&server.thread, NULL, run_server, NULL), 0);
    snprintf(address, sizeof address, "127.0.0.1:%d?timeout=%d", ntohs(place.sin_port),
             timeout_seconds);
    OK(cairn_open_peer_store(address, &warnings, &store));
    cairn_list_clear(&warnings, free);
    OK(store->kind->reserve(store, sizeof bytes, 1, &extent));
    OK(write_part());
}

static int end(void **state) {
    (void)state;
    SCRIPT(done);
    store->kind->release(extent);
    cairn_store_drop(store);
    shutdown(server.links->fd, SHUT_RDWR);
    return pthread_join(server.thread, NULL) | close(server.links->fd);
}

TEST(a_request_outlives_a_restart_and_a_failover) {
    begin(60);
    SCRIPT(hang_up, hang_up, loading, loading, value);
    OK(read_part());
    SCRIPT(read_only, read_only, done);
    OK(write_part());
    assert_int_equal(count_of(&server.dials), 2);
}

TEST(an_idle_connection_that_has_gone_silent_is_replaced) {
    begin(2);
    SCRIPT(silence, value);
    OK(read_part());
    assert_int_equal(count_of(&server.dials), 1);
}

TEST(a_trickling_reply_times_out) {
    begin(1);
    SCRIPT(trickle);
    FAILS(read_part(), CAIRN_SYSTEM_ERROR, "timed out");
    SCRIPT(value);
    OK(read_part());
}

TEST(a_long_outage_is_waited_for_once_and_ends_at_once) {
    begin(1);
    SCRIPT(hang_up);
    FAILS(read_part(), CAIRN_SYSTEM_ERROR, "timed out: it closed the connection");
    SCRIPT(hang_up, value);
    FAILS(read_part(), CAIRN_SYSTEM_ERROR, "it closed the connection");
    OK(read_part());
    SCRIPT(hang_up, hang_up, hang_up, value);
    OK(read_part());
}

TEST(only_bytes_that_are_gone_for_good_are_invalid_data) {
    begin(60);
    SCRIPT(missing, ":0\r\n", missing);
    FAILS(read_part(), CAIRN_INVALID_DATA, "missing");
    SCRIPT("$3\r\nabc\r\n");
    FAILS(read_part(), CAIRN_INVALID_DATA, "damaged");
    SCRIPT("-WRONGTYPE Operation against a key holding the wrong kind of value\r\n");
    FAILS(read_part(), CAIRN_INVALID_DATA, "damaged");
    SCRIPT("-NOAUTH Authentication required.\r\n");
    FAILS(read_part(), CAIRN_SYSTEM_ERROR, "NOAUTH");
    SCRIPT("HTTP/1.1 503 Service Unavailable\r\n");
    FAILS(read_part(), CAIRN_SYSTEM_ERROR, "Protocol error");
    SCRIPT(done);
    FAILS(read_part(), CAIRN_SYSTEM_ERROR, "not a value");
}

TEST(a_key_that_only_a_replica_lacks_is_read_from_the_primary) {
    begin(60);
    SCRIPT(missing, read_only, ":1\r\n", value);
    OK(read_part());
}

TEST(a_write_that_may_arrive_late_cannot_land_on_a_later_one) {
    char first[TEXT_SIZE];
    begin(60);
    SCRIPT(hang_up, done);
    OK(write_part());
    assert_int_equal(count_of(&server.asked), 2);
    memcpy(first, server.keys[0], sizeof first);
    SCRIPT(done);
    OK(write_part());
    assert_int_equal(count_of(&server.asked), 2); /* SET, and DEL of the earlier key */
    assert_string_not_equal(server.keys[0], first);
    assert_string_equal(server.keys[1], first);
}

TEST(connections_use_keep_alive) {
    int kept_alive = 0;
    begin(60);
    for (int file = 3; file < 2 * MOST_LINKS; file++) {
        int is_on = 0;
        getsockopt(file, SOL_SOCKET, SO_KEEPALIVE, &is_on, &(socklen_t){sizeof is_on});
        kept_alive += is_on;
    }
    assert_int_equal(kept_alive, 1);
}

/* The lines that a renewal prints. */
static int warnings_of_renewal(bool succeeds) {
    char line[2 * CAIRN_MESSAGE_SIZE];
    int lines = 0;
    FILE *said = tmpfile();
    int usual = dup(STDERR_FILENO);
    dup2(fileno(said), STDERR_FILENO);
    bool succeeded = cairn_renew_peer_keys();
    dup2(usual, STDERR_FILENO);
    close(usual);
    for (rewind(said); fgets(line, sizeof line, said); lines++)
        assert_true(strstr(line, "cannot renew") && strstr(line, "NOPERM"));
    fclose(said);
    assert_int_equal(succeeded, succeeds);
    return lines;
}

TEST(a_failure_to_renew_keys_is_said_once_for_each_outage) {
    begin(60);
    for (int outage = 0; outage < 2; outage++) {
        SCRIPT(":1\r\n");
        assert_int_equal(warnings_of_renewal(true), 0);
        assert_int_equal(count_of(&server.asked), 1);
        SCRIPT("-NOPERM this user has no permissions to run the 'expire' command\r\n");
        assert_int_equal(warnings_of_renewal(false), 1);
        assert_int_equal(warnings_of_renewal(false), 0);
    }
}

#define SERVED(name) cmocka_unit_test_teardown(name, end)

int main(void) {
    const struct CMUnitTest tests[] = {
        SERVED(a_request_outlives_a_restart_and_a_failover),
        SERVED(an_idle_connection_that_has_gone_silent_is_replaced),
        SERVED(a_trickling_reply_times_out),
        SERVED(a_long_outage_is_waited_for_once_and_ends_at_once),
        SERVED(only_bytes_that_are_gone_for_good_are_invalid_data),
        SERVED(a_key_that_only_a_replica_lacks_is_read_from_the_primary),
        SERVED(a_write_that_may_arrive_late_cannot_land_on_a_later_one),
        SERVED(connections_use_keep_alive),
        SERVED(a_failure_to_renew_keys_is_said_once_for_each_outage)};
    return CAIRN_HAVE_HIREDIS ? cmocka_run_group_tests(tests, NULL, NULL) : 77;
}
