/* What the test of the VRAM tiers needs, with only libc and Cairn's public calls. Each case has a
 * process of its own, which a failed check ends. */
#ifndef CAIRN_TESTS_VRAM_SUPPORT_H
#define CAIRN_TESTS_VRAM_SUPPORT_H

#include <cairn/cairn.h>

#define MIB ((size_t)1 << 20)

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) expect_status(call, CAIRN_OK, "", __FILE__, __LINE__)
#define FAILS(call, status, text) expect_status(call, status, text, __FILE__, __LINE__)
void check(bool holds, const char *text, const char *file, int line);
void expect_status(cairn_status got, cairn_status wanted, const char *text, const char *file,
                   int line);

#define TRY_SETTINGS(...)                                                                          \
    cairn_placement_configure((cairn_setting[]){__VA_ARGS__},                                      \
                              sizeof((cairn_setting[]){__VA_ARGS__}) / sizeof(cairn_setting),      \
                              NULL, NULL)
#define CONFIGURE(...) OK(TRY_SETTINGS(__VA_ARGS__))

typedef enum outcome { PASSED = 0, FAILED = 1, SKIPPED = 77 } outcome;

/* A case that does not fail must leave every tier empty once its tensors are freed. */
outcome run_case(void (*body)(void));
_Noreturn void skip(const char *reason);

cairn_stream *stream(void);
cairn_tier tier_of(cairn_tensor tensor);
cairn_tier_figures figures_of(cairn_tier tier);

/* Tensors last until free_tensors, or the end of the case. */
cairn_tensor matrix(int64_t rows, int64_t columns);
void free_tensors(void);

/* A tensor whose words differ from each other and from those of every other seed. */
cairn_tensor patterned(size_t bytes, uint32_t seed);
uint32_t pattern_at(size_t index, uint32_t seed);
bool has_pattern(cairn_tensor tensor, uint32_t seed);

/* These go to the driver itself, as a user's own code would. */
void name_gpu(char *name, int size);
int gpu_count(void);
size_t free_on_gpu(int gpu);
uint32_t read_on_gpu(int gpu, uint64_t address);

/* Another process, which takes all of GPU 0 that it can, bar `left` bytes, until it is ended. It
 * must be started before this process uses the driver. */
void start_neighbour(void);
void neighbour_fills_gpu(size_t left);
void end_neighbour(void);

/* The stand-in's own calls. With a real driver they skip the case. */
void make_driver_fail(const char *calls, int error);
int stand_in_refused_contexts(void);
size_t stand_in_used(int gpu);

void print_rates(void);

#endif
