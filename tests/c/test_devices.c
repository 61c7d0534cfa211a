/* Several devices, and profiles of them. ASCEND_RT_VISIBLE_DEVICES lists two. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/files.h"
#include "support.h"

TEST(a_device_that_is_not_listed_is_refused) {
    int count = 0;
    cairn_stream *other = NULL;
    OK(cairn_device_count(&count));
    assert_int_equal(count, 2);
    REFUSED(cairn_device_default_stream(2, &other), "Invalid device npu:2");
    REFUSED(cairn_device_stream_create(-1, &other), "Invalid device");
    REFUSED(cairn_device_synchronize(2), "Invalid device");
    assert_int_equal(cairn_memory_limit(CAIRN_MAX_DEVICES), 0);
}

TEST(one_device_runs_while_another_is_held_up) {
    cairn_stream *second = NULL;
    cairn_tensor x;
    gate held;
    float value = 0;
    OK(cairn_device_default_stream(1, &second));
    OK(cairn_tensor_allocate(second, CAIRN_FLOAT32, SHAPE(1), &x));
    OK(cairn_fill(second, &x, cairn_integer_value(1)));
    gate_close(&held, stream);
    OK(cairn_fill(second, &x, cairn_integer_value(7)));
    OK(cairn_device_synchronize(1));
    OK(cairn_tensor_read(second, &x, &value, sizeof value));
    gate_open(&held);
    assert_true(value == 7);
    assert_int_equal(cairn_memory_gauge(1, CAIRN_ALLOCATIONS).current, 1);
    assert_int_equal(cairn_memory_gauge(0, CAIRN_ALLOCATIONS).current, 0);
    cairn_buffer_free(x.buffer);
}

enum { FILLS = 3000 };

static void *fill_often(void *device) {
    cairn_stream *own = NULL;
    cairn_tensor x;
    OK(cairn_device_stream_create(*(int *)device, &own));
    OK(cairn_tensor_allocate(own, CAIRN_FLOAT32, SHAPE(8), &x));
    cairn_set_op_label("a \"label\"");
    for (int i = 0; i < FILLS; i++)
        OK(cairn_fill(own, &x, cairn_integer_value(i)));
    OK(cairn_stream_destroy(own));
    cairn_buffer_free(x.buffer);
    return NULL;
}

static int count_of(const char *word, cairn_bytes text) {
    int count = 0;
    size_t length = strlen(word);
    for (size_t at = 0; at + length <= text.size; at++)
        count += text.data[at] == *word && memcmp(text.data + at, word, length) == 0;
    return count;
}

TEST(a_profile_has_every_op_of_every_thread) {
    char path[] = "/tmp/cairn-profile-XXXXXX";
    cairn_profile *whole = NULL;
    cairn_profile *brief = NULL;
    pthread_t threads[2];
    int devices[] = {0, 1};
    close(mkstemp(path));
    OK(cairn_profile_start(path, &whole));
    FAILS(cairn_profile_start(path, &brief), CAIRN_BAD_STATE, "another profile");
    for (int i = 0; i < 2; i++)
        pthread_create(&threads[i], NULL, fill_often, &devices[i]);
    for (int i = 0; i < 50; i++) {
        OK(cairn_profile_start("/dev/full", &brief));
        FAILS(cairn_profile_stop(brief), CAIRN_SYSTEM_ERROR, "No space");
    }
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    OK(cairn_profile_stop(whole));
    REFUSED(cairn_profile_stop(whole), "not an open profile");
    cairn_bytes text;
    assert_true(cairn_read_file(path, 1 << 24, &text));
    assert_int_equal(count_of("\"queue\",\"name\":\"a ?label?\"", text), 2 * FILLS);
    assert_int_equal(count_of("{\"name\":\"queue ", text), 2);
    assert_memory_equal(text.data + text.size - 3, "}]\n", 3);
    free(text.data);
    unlink(path);
}

MAIN(CASE(a_device_that_is_not_listed_is_refused), CASE(one_device_runs_while_another_is_held_up),
     CASE(a_profile_has_every_op_of_every_thread))
