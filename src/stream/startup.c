#include "stream/startup.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/os.h"
#include "base/process.h"
#include "base/spans.h"
#include "cpu/startup.h"
#include "ir/timeline.h"
#include "memory/allocator.h"
#include "memory/pager/pager.h"
#include "memory/pager/setup.h"
#include "memory/segments.h"
#include "sanitizer/order.h"

enum { NOT_STARTED = -1 };

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_settings settings;
static atomic_int queue_mode = NOT_STARTED;
static atomic_bool exiting;

/* Work that is launched later, by other exit handlers, runs on the thread that launches it. */
static void drain_at_exit(void) {
    if (cairn_check_may_wait() != CAIRN_OK)
        return;
    atomic_store(&exiting, true);
    atomic_store(&queue_mode, 0);
    cairn_pager_give_up(~0U);
    cairn_timelines_wait();
    cairn_stop_process_profile();
}

static cairn_status start_locked(void) {
    if (atomic_load(&queue_mode) != NOT_STARTED)
        return CAIRN_OK;
    CAIRN_TRY(cairn_settings_read(&settings));
    CAIRN_TRY(cairn_cpu_start(&settings));
    cairn_watch_for_fork();
    CAIRN_TRY(cairn_start_process_profile());
    CAIRN_TRY(cairn_setup_from_environment(cairn_memory_start_paging));
    if (atexit(drain_at_exit) != 0)
        return CAIRN_NO_HEAP("an exit handler");
    if (settings.sanitizer)
        cairn_sanitizer_switch(true);
    atomic_store(&queue_mode, settings.queue_mode);
    return CAIRN_OK;
}

cairn_status cairn_runtime_start(void) {
    CAIRN_TRY(cairn_refuse_forked_child());
    if (atomic_load(&queue_mode) != NOT_STARTED)
        return CAIRN_OK;
    pthread_mutex_lock(&start_lock);
    cairn_status status = start_locked();
    pthread_mutex_unlock(&start_lock);
    return status;
}

const cairn_settings *cairn_runtime_settings(void) {
    return &settings;
}

int cairn_runtime_queue_mode(void) {
    return atomic_load(&queue_mode);
}

cairn_status cairn_device_count(int *count) {
    CAIRN_REQUIRE_POINTER(count);
    if (atomic_load(&queue_mode) == NOT_STARTED)
        return cairn_read_device_count(count);
    *count = settings.devices;
    return CAIRN_OK;
}

cairn_status cairn_check_device(int device) {
    int count = 0;
    CAIRN_TRY(cairn_device_count(&count));
    CAIRN_REQUIRE(device >= 0 && device < count,
                  "Invalid device npu:%d: the device count is %d. ASCEND_RT_VISIBLE_DEVICES lists "
                  "the devices, as in 0,1",
                  device, count);
    return CAIRN_OK;
}

cairn_status cairn_get_queue_mode(int *mode) {
    CAIRN_REQUIRE_POINTER(mode);
    *mode = atomic_load(&queue_mode);
    if (*mode != NOT_STARTED)
        return CAIRN_OK;
    CAIRN_TRY(cairn_runtime_start());
    *mode = atomic_load(&queue_mode);
    return CAIRN_OK;
}

void cairn_runtime_set_queue_mode(int mode) {
    if (!settings.launch_blocking && !atomic_load(&exiting))
        atomic_store(&queue_mode, mode);
}

cairn_status cairn_start_device(int device) {
    CAIRN_TRY(cairn_runtime_start());
    return cairn_check_device(device);
}

static void visit_number(cairn_info_visitor visit, void *context, const char *name, size_t number,
                         const char *unit) {
    char text[64];
    snprintf(text, sizeof text, "%zu%s", number, unit);
    visit(name, text, context);
}

cairn_status cairn_visit_info(cairn_info_visitor visit, void *context) {
    CAIRN_REQUIRE_POINTER(visit);
    CAIRN_TRY(cairn_runtime_start());
    visit("version", cairn_version(), context);
    cairn_cpu_visit_info(visit, context);
    visit_number(visit, context, "devices", (size_t)settings.devices, "");
    visit_number(visit, context, "task queue mode", (size_t)cairn_runtime_queue_mode(), "");
    visit("queue per stream", settings.per_stream_queue ? "yes" : "no", context);
    visit("launch blocking", settings.launch_blocking ? "yes" : "no", context);
    visit("sanitizer", cairn_is_sanitizing() ? "yes" : "no", context);
    visit_number(visit, context, "deterministic level", (size_t)cairn_get_deterministic_level(),
                 "");
    visit_number(visit, context, "memory limit", cairn_memory_limit(CAIRN_ALL_DEVICES) >> 20,
                 " MiB");
    visit("huge pages", cairn_os_huge_page_policy(), context);
    cairn_setup_visit_info(visit, context);
    visit("JSON library", CAIRN_HAVE_JANSSON ? "Jansson" : "none, so no model files", context);
    return CAIRN_OK;
}
