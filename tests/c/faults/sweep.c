/* Fails the Nth call of each kind, for every N, in a new process each time: first that call alone,
 * and then all from it on. The work must give an error or the right bits, leave the weights whole,
 * work when it is tried again, and leak nothing. The heap's leaks are AddressSanitizer's to find.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../support.h"
#include "inject.h"
#include "scenarios.h"

enum { PATIENCE_SECONDS = 60, QUICK_TRIES = 3 };

static const char *const kind_names[] = {"allocation", "mapping",  "thread",
                                         "file",       "compiler", "peer"};

/* What a child tells its parent. */
static struct outcome {
    uint64_t digest;
    int calls;
    bool gave_error;
} * outcome;

static int64_t injected[FAULT_KINDS], reported[FAULT_KINDS];
static char kernel_cache[sizeof scratch_folder + 8];

static void require(bool condition, const char *otherwise) {
    if (condition)
        return;
    fprintf(stderr, "%s. The last error: %s\n", otherwise, cairn_last_error());
    _exit(1);
}

static void require_nothing_left(int descriptors) {
    require(end_scenario() == CAIRN_OK, "The settings cannot be put back");
    for (cairn_gauge_kind kind = CAIRN_ALLOCATED_BYTES; kind <= CAIRN_PINNED_BYTES; kind++)
        require(cairn_memory_gauge(CAIRN_ALL_DEVICES, kind).current == 0, "Device memory leaked");
    for (cairn_tier tier = CAIRN_RAM_HOT; tier < CAIRN_TIER_COUNT; tier++)
        require(bytes_in(tier) == 0, "A tier's bytes leaked");
    /* An I/O thread closes a store, once it has released the last extent there. */
    for (int waits = 0; waits < 5000 && entries_in("/proc/self/fd") != descriptors; waits++)
        usleep(1000);
    require(entries_in("/proc/self/fd") == descriptors, "A descriptor leaked");
    require(waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD, "A child process leaked");
}

static void be_child(const scenario *work, fault wanted, const uint64_t *expected) {
    uint64_t digest = 0;
    const int descriptors = entries_in("/proc/self/fd");
    for (int number = SIGILL; number <= SIGSEGV; number++)
        signal(number, SIG_DFL); /* cmocka would go on to the next test */
    alarm(PATIENCE_SECONDS);
    require(begin_scenario(work) == CAIRN_OK, "The weights cannot be made");
    arm(wanted);
    cairn_status status = run_scenario(work, &digest);
    outcome->calls = disarm();
    outcome->gave_error = status != CAIRN_OK;
    require(status == CAIRN_OK || outcome->calls >= wanted.number, "It failed with no fault");
    require(status == CAIRN_OK || status == CAIRN_OUT_OF_MEMORY || status == CAIRN_SYSTEM_ERROR ||
                status == CAIRN_INVALID_DATA,
            "The status does not fit the fault");
    require(status != CAIRN_OK || !expected || digest == *expected, "It gave wrong results");
    require(check_weights() == CAIRN_OK, "The weights are lost");
    require(run_scenario(work, &outcome->digest) == CAIRN_OK, "The next try failed");
    require(!expected || outcome->digest == *expected, "The next try gave wrong results");
    require_nothing_left(descriptors);
    exit(0);
}

/* The child's output is shown only if it fails, since warnings are in order. */
static bool try_fault(const scenario *work, fault wanted, const uint64_t *expected) {
    int state = 0;
    FILE *said = tmpfile();
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        dup2(fileno(said), STDERR_FILENO);
        be_child(work, wanted, expected);
    }
    assert_int_equal(waitpid(child, &state, 0), child);
    if (state != 0) {
        fprintf(stderr, "%s: %s %d%s ended with status %#x\n", work->name, kind_names[wanted.kind],
                wanted.number, wanted.lasts ? " and later" : "", (unsigned)state);
        rewind(said);
        for (int letter = getc(said); letter != EOF; letter = getc(said))
            putc(letter, stderr);
    }
    fclose(said);
    return state == 0;
}

static void empty_kernel_cache(void) {
    remove_tree(kernel_cache);
}

/* Gives how many tries went wrong. A quick sweep takes a few calls, evenly spread. */
static int sweep_kind(const scenario *work, fault_kind kind, bool is_cold) {
    int wrong = 0;
    if (is_cold)
        empty_kernel_cache();
    assert_true(try_fault(work, (fault){kind, INT32_MAX, false}, NULL));
    const uint64_t expected = outcome->digest;
    const int calls = outcome->calls;
    assert_true(calls > 0);
    const int64_t before = injected[kind];
    const int step = (int)quick_or_soak(calls / QUICK_TRIES + 1, 1);
    for (int number = 1 + step / 2, seen = calls; number <= seen; number += step) {
        for (int lasts = 0; lasts <= 1; lasts++) {
            if (is_cold)
                empty_kernel_cache();
            wrong += !try_fault(work, (fault){kind, number, lasts}, &expected);
            injected[kind] += outcome->calls >= number;
            reported[kind] += outcome->gave_error;
            seen = (int)cairn_max(seen, lasts ? 0 : cairn_min(outcome->calls, 2L * calls));
        }
    }
    assert_true(injected[kind] > before);
    return wrong;
}

#define SWEEP(work, ...) sweep(work, (fault_kind[]){__VA_ARGS__, FAULT_KINDS})

static void sweep(scenario work, const fault_kind *kinds) {
    int wrong = 0;
    assert_true(try_fault(&work, (fault){*kinds, INT32_MAX, false}, NULL)); /* fills the cache */
    for (; *kinds != FAULT_KINDS; kinds++)
        wrong += sweep_kind(&work, *kinds, false);
    assert_int_equal(wrong, 0);
}

TEST(starting_up) {
    SWEEP(((scenario){"start", 1, 0, start_up}), FAULT_ALLOCATION, FAULT_MAPPING, FAULT_THREAD,
          FAULT_FILE);
}

TEST(eager_work) {
    for (int mode = 0; mode <= 2; mode++)
        SWEEP(((scenario){"eager", mode, 64, run_eagerly}), FAULT_ALLOCATION, FAULT_MAPPING);
}

TEST(graphs) {
    SWEEP(((scenario){"capture", 1, 64, capture_and_replay}), FAULT_ALLOCATION, FAULT_MAPPING,
          FAULT_THREAD, FAULT_FILE);
    SWEEP(((scenario){"update", 1, 64, update_a_held_replay}), FAULT_ALLOCATION);
    SWEEP(((scenario){"trace", 1, 64, trace_and_call}), FAULT_ALLOCATION, FAULT_MAPPING);
}

TEST(compiling) {
    const scenario work = {"cold compile", 1, 64, capture_and_replay};
    assert_int_equal(sweep_kind(&work, FAULT_COMPILER, true) + sweep_kind(&work, FAULT_FILE, true),
                     0);
}

TEST(paging) {
    for (int mode = 0; mode <= 1; mode++)
        SWEEP(((scenario){"paged eager", mode, 1024, page_eagerly}), FAULT_ALLOCATION,
              FAULT_MAPPING, FAULT_THREAD, FAULT_FILE);
    SWEEP(((scenario){"paged replay", 1, 1024, page_replays}), FAULT_ALLOCATION, FAULT_MAPPING,
          FAULT_FILE);
    SWEEP(((scenario){"moves", 1, 768, move_by_hand}), FAULT_ALLOCATION, FAULT_MAPPING,
          FAULT_THREAD, FAULT_FILE);
}

TEST(files) {
    OK(write_weights_file());
    for (int mode = 0; mode <= 1; mode++)
        SWEEP(((scenario){"in place", mode, 1024, read_in_place}), FAULT_ALLOCATION, FAULT_MAPPING,
              FAULT_FILE);
    SWEEP(((scenario){"GGUF", 1, 256, read_gguf}), FAULT_ALLOCATION, FAULT_FILE);
}

TEST(models) {
    SWEEP(((scenario){"model", 1, 64, save_and_call_a_model}), FAULT_ALLOCATION, FAULT_FILE);
    SWEEP(((scenario){"paged model", 1, 64, page_a_model}), FAULT_ALLOCATION, FAULT_MAPPING,
          FAULT_FILE);
}

TEST(opcodes) {
    SWEEP(((scenario){"queued opcodes", 1, 64, queue_every_opcode}), FAULT_ALLOCATION);
    SWEEP(((scenario){"replayed opcodes", 1, 64, replay_every_opcode}), FAULT_ALLOCATION);
    SWEEP(((scenario){"paged opcodes", 1, 64, page_every_opcode}), FAULT_ALLOCATION, FAULT_MAPPING,
          FAULT_FILE);
}

TEST(staging) {
    SWEEP(((scenario){"staging", 1, 64, stage_large_operands}), FAULT_ALLOCATION, FAULT_FILE);
}

/* On loopback, at a port that was free a moment ago. It ends with this process at the latest. */
static pid_t start_server(void) {
    char port[8];
    struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(probe, (struct sockaddr *)&place, sizeof place), 0);
    assert_int_equal(getsockname(probe, (struct sockaddr *)&place, &(socklen_t){sizeof place}), 0);
    close(probe);
    snprintf(port, sizeof port, "%d", ntohs(place.sin_port));
    snprintf(peer_address, sizeof peer_address, "redis://127.0.0.1:%s", port);
    pid_t server = fork();
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execlp("redis-server", "redis-server", "--bind", "127.0.0.1", "--port", port, "--dir",
               scratch_folder, "--save", "", "--logfile", "/dev/null", (char *)NULL);
        _exit(1);
    }
    for (bool is_up = false; !is_up; usleep(10000)) {
        assert_int_equal(waitpid(server, NULL, WNOHANG), 0);
        probe = socket(AF_INET, SOCK_STREAM, 0);
        is_up = connect(probe, (struct sockaddr *)&place, sizeof place) == 0;
        close(probe);
    }
    return server;
}

TEST(a_peer) {
    if (!CAIRN_HAVE_HIREDIS)
        skip();
    pid_t server = start_server();
    SWEEP(((scenario){"peer", 1, 1024, page_to_a_peer}), FAULT_PEER, FAULT_ALLOCATION,
          FAULT_THREAD);
    kill(server, SIGKILL);
    waitpid(server, NULL, 0);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(starting_up), cmocka_unit_test(eager_work),
                                       cmocka_unit_test(graphs),      cmocka_unit_test(compiling),
                                       cmocka_unit_test(paging),      cmocka_unit_test(files),
                                       cmocka_unit_test(staging),     cmocka_unit_test(a_peer),
                                       cmocka_unit_test(models),      cmocka_unit_test(opcodes)};
    snprintf(scratch_folder, sizeof scratch_folder, "/var/tmp/cairn-faults-XXXXXX");
    outcome =
        mmap(NULL, sizeof *outcome, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (outcome == MAP_FAILED || !mkdtemp(scratch_folder))
        return 1;
    snprintf(kernel_cache, sizeof kernel_cache, "%s/cache", scratch_folder);
    setenv("CAIRN_CACHE_DIR", kernel_cache, 1);
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    remove_tree(scratch_folder);
    for (int kind = 0; kind < FAULT_KINDS; kind++)
        printf("%s: %ld faults, of which %ld gave an error\n", kind_names[kind],
               (long)injected[kind], (long)reported[kind]);
    return failed;
}
