#include "vram_support.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_TENSORS = 4096 };

static cairn_buffer *buffers[MOST_TENSORS];
static int buffer_count;
static int neighbour_socket = -1;

void check(bool holds, const char *text, const char *file, int line) {
    if (holds)
        return;
    printf("%s:%d: %s is false\n", file, line, text);
    _exit(FAILED);
}

void expect_status(cairn_status got, cairn_status wanted, const char *text, const char *file,
                   int line) {
    if (got == wanted && (got == CAIRN_OK || strstr(cairn_last_error(), text)))
        return;
    printf("%s:%d: wanted status %d \"%s\", got %d \"%s\"\n", file, line, wanted, text, got,
           got == CAIRN_OK ? "" : cairn_last_error());
    _exit(FAILED);
}

void skip(const char *reason) {
    printf("  %s\n", reason);
    _exit(SKIPPED);
}

static outcome wait_for_child(pid_t child) {
    int status = 0;
    CHECK(waitpid(child, &status, 0) > 0);
    if (!WIFEXITED(status))
        printf("ended by signal %d\n", WTERMSIG(status));
    int code = WIFEXITED(status) ? WEXITSTATUS(status) : FAILED;
    return code == PASSED || code == SKIPPED ? (outcome)code : FAILED;
}

outcome run_case(void (*body)(void)) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child > 0)
        return wait_for_child(child);
    body();
    free_tensors();
    for (cairn_tier tier = CAIRN_VRAM_HOT; tier < CAIRN_TIER_COUNT; tier++)
        CHECK(figures_of(tier).bytes == 0);
    exit(PASSED);
}

cairn_stream *stream(void) {
    cairn_stream *own = NULL;
    OK(cairn_default_stream(&own));
    return own;
}

cairn_tier tier_of(cairn_tensor tensor) {
    cairn_tier tier = CAIRN_RAM_HOT;
    OK(cairn_buffer_tier(tensor.buffer, &tier));
    return tier;
}

cairn_tier_figures figures_of(cairn_tier tier) {
    cairn_tier_figures figures;
    OK(cairn_placement_figures(tier, &figures));
    return figures;
}

static cairn_tensor allocate(cairn_dtype dtype, int rank, const int64_t *shape) {
    cairn_tensor tensor;
    CHECK(buffer_count < MOST_TENSORS);
    OK(cairn_tensor_allocate(stream(), dtype, rank, shape, &tensor));
    buffers[buffer_count++] = tensor.buffer;
    return tensor;
}

cairn_tensor matrix(int64_t rows, int64_t columns) {
    return allocate(CAIRN_FLOAT32, 2, (const int64_t[]){rows, columns});
}

void free_tensors(void) {
    OK(cairn_synchronize());
    while (buffer_count > 0)
        cairn_buffer_free(buffers[--buffer_count]);
    OK(cairn_synchronize());
}

uint32_t pattern_at(size_t index, uint32_t seed) {
    return (uint32_t)index * 2654435761U + seed;
}

__attribute__((no_sanitize("address", "thread"))) static uint32_t *pattern(size_t count,
                                                                           uint32_t seed) {
    uint32_t *words = malloc(count * sizeof *words);
    CHECK(words != NULL);
    for (size_t i = 0; words && i < count; i++)
        words[i] = pattern_at(i, seed);
    return words;
}

cairn_tensor patterned(size_t bytes, uint32_t seed) {
    size_t count = bytes / sizeof(uint32_t);
    cairn_tensor tensor = allocate(CAIRN_INT32, 1, (const int64_t[]){(int64_t)count});
    uint32_t *words = pattern(count, seed);
    OK(cairn_tensor_write(stream(), &tensor, words, count * sizeof *words));
    free(words);
    return tensor;
}

bool has_pattern(cairn_tensor tensor, uint32_t seed) {
    size_t count = (size_t)tensor.shape[0];
    uint32_t *expected = pattern(count, seed);
    uint32_t *got = malloc(count * sizeof *got);
    OK(cairn_tensor_read(stream(), &tensor, got, count * sizeof *got));
    bool is_same = got && memcmp(got, expected, count * sizeof *got) == 0;
    free(expected);
    free(got);
    return is_same;
}

typedef void (*any_call)(void);

static any_call find_call(const char *name) {
    any_call call = NULL;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(driver != NULL);
    void *found = dlsym(driver, name);
    if (!found && strncmp(name, "stand_in", strlen("stand_in")) == 0)
        skip("only the stand-in driver can show this");
    CHECK(found != NULL);
    memcpy(&call, &found, sizeof call);
    return call;
}

/* The driver's function of this name, whose parameters have the types that follow. */
#define DRIVER(name, ...) ((int (*)(__VA_ARGS__))find_call(name))

static int device_of(int gpu) {
    int device = 0;
    CHECK(DRIVER("cuInit", unsigned)(0) == 0);
    return DRIVER("cuDeviceGet", int *, int)(&device, gpu) == 0 ? device : -1;
}

static void enter_gpu(int gpu) {
    void *context = NULL;
    CHECK(DRIVER("cuDevicePrimaryCtxRetain", void **, int)(&context, device_of(gpu)) == 0);
    CHECK(DRIVER("cuCtxPushCurrent_v2", void *)(context) == 0);
}

static void leave_gpu(int gpu) {
    void *context = NULL;
    CHECK(DRIVER("cuCtxPopCurrent_v2", void **)(&context) == 0);
    CHECK(DRIVER("cuDevicePrimaryCtxRelease_v2", int)(device_of(gpu)) == 0);
}

static size_t free_here(void) {
    size_t free_bytes = 0;
    size_t all_bytes = 0;
    CHECK(DRIVER("cuMemGetInfo_v2", size_t *, size_t *)(&free_bytes, &all_bytes) == 0);
    return free_bytes;
}

void name_gpu(char *name, int size) {
    CHECK(DRIVER("cuDeviceGetName", char *, int, int)(name, size, device_of(0)) == 0);
}

int gpu_count(void) {
    int count = 0;
    while (device_of(count) >= 0)
        count++;
    return count;
}

size_t free_on_gpu(int gpu) {
    enter_gpu(gpu);
    size_t free_bytes = free_here();
    leave_gpu(gpu);
    return free_bytes;
}

uint32_t read_on_gpu(int gpu, uint64_t address) {
    uint32_t word = 0;
    enter_gpu(gpu);
    CHECK(DRIVER("cuMemcpyDtoH_v2", void *, unsigned long long, size_t)(&word, address,
                                                                        sizeof word) == 0);
    leave_gpu(gpu);
    return word;
}

/* A real driver cannot hand out the last of what it calls free. So what is to be left is taken
 * first, and given back once all the rest has gone. */
static void fill_gpu(size_t left) {
    int (*take)(unsigned long long *, size_t) =
        DRIVER("cuMemAlloc_v2", unsigned long long *, size_t);
    unsigned long long kept = 0;
    unsigned long long address = 0;
    CHECK(left == 0 || take(&kept, left) == 0);
    for (size_t size = (size_t)1 << 40; size >= MIB / 4;)
        if (size > free_here() || take(&address, size) != 0)
            size /= 2;
    CHECK(left == 0 || DRIVER("cuMemFree_v2", unsigned long long)(kept) == 0);
}

void start_neighbour(void) {
    int ends[2];
    find_call("cuInit"); /* the stand-in shares its GPUs with children forked once it is loaded */
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    pid_t child = fork();
    CHECK(child >= 0);
    close(ends[child == 0]);
    neighbour_socket = ends[child != 0];
    if (child > 0)
        return;
    size_t left = 0;
    if (read(neighbour_socket, &left, sizeof left) == sizeof left) {
        enter_gpu(0);
        fill_gpu(left);
        CHECK(write(neighbour_socket, "", 1) == 1);
        CHECK(read(neighbour_socket, &left, 1) == 0);
        leave_gpu(0);
    }
    _exit(PASSED);
}

void neighbour_fills_gpu(size_t left) {
    CHECK(write(neighbour_socket, &left, sizeof left) == sizeof left);
    CHECK(read(neighbour_socket, &left, 1) == 1);
}

void end_neighbour(void) {
    close(neighbour_socket);
    CHECK(wait_for_child(-1) == PASSED);
}

void make_driver_fail(const char *calls, int error) {
    ((void (*)(const char *, int))find_call("stand_in_fail"))(calls, error);
}

int stand_in_refused_contexts(void) {
    return DRIVER("stand_in_refused_contexts", void)();
}

size_t stand_in_used(int gpu) {
    return ((size_t(*)(int))find_call("stand_in_used"))(gpu);
}
