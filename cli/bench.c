/* `cairn bench`. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "call.h"
#include "print.h"

enum {
    LEAST_CALLS = 5,     /* so that the median is never the call that packs the weights */
    MOST_CALLS = 1 << 16 /* the samples count towards the peak memory */
};

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* getrusage would count the process that this one replaced, which may be Python. 0 if unknown. */
static int64_t peak_resident_bytes(void) {
    static const char field[] = "VmHWM:";
    FILE *status = fopen("/proc/self/status", "r");
    if (!status)
        return 0;
    int64_t kibibytes = 0;
    for (char line[256]; kibibytes == 0 && fgets(line, sizeof line, status);)
        if (strncmp(line, field, strlen(field)) == 0)
            kibibytes = strtoll(line + strlen(field), NULL, 10);
    fclose(status);
    return kibibytes * 1024;
}

/* Floats lie in [0, 1), which suits pixels, probabilities and square roots. Masks keep everything,
 * and other integers are `integer`. */
static cairn_status make_up_inputs(const model_call *call, int integer) {
    cairn_generator *generator = NULL;
    cairn_status status = cairn_generator_create(0, &generator);
    for (int i = 0; i < call->entry->input_count && status == CAIRN_OK; i++) {
        const cairn_tensor *input = &call->inputs[i].tensor;
        if (input->dtype == CAIRN_BOOL || strstr(call->inputs[i].name, "mask"))
            status = cairn_fill(call->stream, input, cairn_integer_value(1));
        else if (input->dtype >= CAIRN_FLOAT16)
            status = cairn_uniform(call->stream, generator, input, 0, 1);
        else
            status = cairn_fill(call->stream, input, cairn_integer_value(integer));
    }
    cairn_generator_destroy(generator);
    return status == CAIRN_OK ? cairn_stream_synchronize(call->stream) : status;
}

static bool is_about_values(cairn_status status) {
    return status == CAIRN_OUT_OF_RANGE || status == CAIRN_BAD_VALUE;
}

static cairn_status time_call(const model_call *call, double *seconds) {
    double start = seconds_now();
    cairn_status status = call_once(call);
    *seconds = seconds_now() - start;
    return status;
}

/* 0 is an index of any axis. A divisor or a length needs 1 instead. */
static int time_made_up_call(model_call *call, double *seconds) {
    cairn_status status = make_up_inputs(call, 0);
    if (status == CAIRN_OK)
        status = time_call(call, seconds);
    if (is_about_values(status)) {
        double refused = *seconds; /* which has the time to compile */
        status = call_restart(call);
        if (status == CAIRN_OK)
            status = make_up_inputs(call, 1);
        if (status == CAIRN_OK)
            status = time_call(call, seconds);
        *seconds += refused;
    }
    if (is_about_values(status))
        return print_error("the model refuses made-up inputs, so give it a file of inputs",
                           cairn_last_error());
    return report(status);
}

/* These inputs have worked once, so if values are refused now the cause is the model's state, such
 * as a cache that is full. */
static cairn_status time_later_call(model_call *call, double *seconds, int *sessions) {
    cairn_status status = time_call(call, seconds);
    if (!is_about_values(status))
        return status;
    ++*sessions;
    status = call_restart(call);
    return status == CAIRN_OK ? time_call(call, seconds) : status;
}

static int compare_seconds(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

static cairn_status print_steady_calls(model_call *call, double duration) {
    static double samples[MOST_CALLS];
    int count = 0;
    int sessions = 1;
    double end = seconds_now() + duration;
    while (count < LEAST_CALLS || (count < MOST_CALLS && seconds_now() < end)) {
        cairn_status status = time_later_call(call, &samples[count++], &sessions);
        if (status != CAIRN_OK)
            return status;
    }
    qsort(samples, (size_t)count, sizeof *samples, compare_seconds);
    double median = (samples[(count - 1) / 2] + samples[count / 2]) / 2;
    print_fact("steady call", "%.4f ms, the median of %d (%.4f to %.4f)", median * 1e3, count,
               samples[0] * 1e3, samples[count - 1] * 1e3);
    if (sessions > 1)
        print_fact("sessions", "%d, since the model's state filled", sessions);
    return CAIRN_OK;
}

static int print_calls(model_call *call, const arguments *given) {
    double first = 0;
    int status = given->inputs ? report(time_call(call, &first)) : time_made_up_call(call, &first);
    if (status != SUCCEEDED)
        return status;
    bool has_compiled = cairn_count(CAIRN_COUNT_COMPILATIONS) > 0;
    print_fact("first call", "%.3f ms%s", first * 1e3,
               has_compiled ? ", with a cold kernel cache" : "");
    return report(print_steady_calls(call, given->seconds));
}

int bench_command(const arguments *given) {
    model_call call;
    double start = seconds_now();
    int status = call_open(given, &call);
    double opening = seconds_now() - start;
    if (status == SUCCEEDED) {
        print_entry(call.entry);
        print_fact("inputs", "%s", given->inputs ? "from the file" : "made up");
        print_fact("open", "%.3f ms", opening * 1e3);
        status = print_calls(&call, given);
    }
    int64_t peak = peak_resident_bytes();
    if (status == SUCCEEDED)
        print_fact("peak memory", "%s", peak > 0 ? size_as_text(peak).text : "unknown");
    call_close(&call);
    return status;
}
