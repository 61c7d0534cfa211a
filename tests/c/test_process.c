/* Settings, fork and exit. This process never starts the runtime; each case's child does. */
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/settings.h"
#include "support.h"

static cairn_status read_with(const char *name, const char *value, cairn_settings *settings) {
    setenv(name, value, 1);
    cairn_status status = cairn_settings_read(settings);
    unsetenv(name);
    return status;
}

TEST(settings_are_read_as_people_type_them) {
    cairn_settings settings;
    OK(read_with("TASK_QUEUE_ENABLE", " \"2\"\r\n", &settings));
    assert_int_equal(settings.queue_mode, 2);
    OK(read_with("TASK_QUEUE_ENABLE", "", &settings));
    assert_int_equal(settings.queue_mode, 1);
    OK(read_with("ASCEND_LAUNCH_BLOCKING", "True", &settings));
    assert_true(settings.launch_blocking && settings.queue_mode == 0);
    OK(read_with("CAIRN_ISA", "AVX-512", &settings));
    assert_int_equal(settings.isa, CAIRN_ISA_AVX512);
    OK(read_with("CAIRN_NUM_THREADS", "7 ", &settings));
    assert_int_equal(settings.threads, 7);
    FAILS(read_with("TASK_QUEUE_ENABLE", "3", &settings), CAIRN_BAD_SETTING,
          "TASK_QUEUE_ENABLE should be 0, 1 or 2, not \"3\"");
    FAILS(read_with("CAIRN_NUM_THREADS", "2x", &settings), CAIRN_BAD_SETTING, "1 to 1024");
    FAILS(read_with("CAIRN_NUM_THREADS", "0", &settings), CAIRN_BAD_SETTING, "1 to 1024");
    FAILS(read_with("CAIRN_ISA", "sse9", &settings), CAIRN_BAD_SETTING, "sse9");
}

static int start_twice(void) {
    int mode = -1;
    setenv("TASK_QUEUE_ENABLE", "fast", 1);
    bool refused = cairn_default_stream(&stream) == CAIRN_BAD_SETTING;
    setenv("TASK_QUEUE_ENABLE", "2", 1);
    return !(refused && cairn_get_queue_mode(&mode) == CAIRN_OK && mode == 2);
}

TEST(a_corrected_setting_works_at_the_next_call) {
    assert_int_equal(exit_code_of(start_twice), 0);
}

static cairn_buffer *inherited;

static int use_after_fork(void) {
    cairn_buffer_free(inherited);
    return !(cairn_stream_synchronize(stream) == CAIRN_BAD_STATE &&
             strstr(cairn_last_error(), "you must use the 'spawn' start method"));
}

static int fork_with_work_in_flight(void) {
    gate held;
    start_test(NULL);
    OK(cairn_buffer_allocate(stream, 100, &inherited));
    gate_close(&held, stream);
    int code = exit_code_of(use_after_fork);
    gate_open(&held);
    return code || cairn_synchronize() != CAIRN_OK;
}

TEST(a_forked_child_is_refused_and_can_exit) {
    assert_int_equal(exit_code_of(fork_with_work_in_flight), 0);
}

static int ends[2];

static const char *write_late(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count, (void)context;
    nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    return write(ends[1], "x", 1) == 1 ? NULL : "cannot write";
}

static int exit_with_work_in_flight(void) {
    start_test(NULL);
    return cairn_host_call(stream, "late", NULL, 0, write_late, NULL) != CAIRN_OK;
}

TEST(exit_drains_the_queue) {
    char byte = 0;
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(exit_code_of(exit_with_work_in_flight), 0);
    close(ends[1]);
    assert_int_equal(read(ends[0], &byte, 1), 1);
}

MAIN(cmocka_unit_test(settings_are_read_as_people_type_them),
     cmocka_unit_test(a_corrected_setting_works_at_the_next_call),
     cmocka_unit_test(a_forked_child_is_refused_and_can_exit),
     cmocka_unit_test(exit_drains_the_queue))
