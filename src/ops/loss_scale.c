/* Loss scaling, for training in float16. */
#include "cairn/optim.h"
#include "ops/checks.h"
#include "ops/formula.h"
#include "ops/launch.h"
#include "ops/scratch.h"

enum { OUT };

static cairn_status check_number(const char *name, const char *what, const cairn_tensor *number,
                                 cairn_dtype dtype) {
    CAIRN_TRY(cairn_check_view(name, number));
    CAIRN_REQUIRE(cairn_view_count(number) == 1 && number->dtype == dtype,
                  "%s: %s should be one %s, not %s of shape %s", name, what,
                  cairn_dtype_name(dtype), cairn_dtype_name(number->dtype), CAIRN_SHAPE_OF(number));
    return CAIRN_OK;
}

static cairn_tensor element_of(const cairn_tensor *vector, int64_t position) {
    return (cairn_tensor){
        .buffer = vector->buffer, .offset = vector->offset + position, .dtype = vector->dtype};
}

/* Gives 0, or NaN unless all is finite. Sums are in float64, so only float64's own can overflow. */
static void write_probe(cairn_writer *w) {
    enum { GRAD = 1 };
    work_like(w, GRAD);
    cairn_ssa x = get(w, GRAD);
    cairn_ssa sum = row_sum(w, w->type == CAIRN_F64 ? minus(w, x, x) : x);
    put(w, OUT, minus(w, sum, sum));
}

static void write_found(cairn_writer *w) {
    enum { FOUND = 1, PROBES };
    w->type = CAIRN_F32;
    put(w, OUT, choose(w, truth(w, row_sum(w, get(w, PROBES))), number(w, 1), get(w, FOUND)));
}

static cairn_status unscale(cairn_stream *stream, const cairn_tensor *grads, int64_t count,
                            cairn_tensor factor, cairn_tensor found, cairn_scratch *scratch) {
    cairn_tensor probes;
    cairn_kernel kernel;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_FLOAT32, 1, &count, &probes));
    for (int64_t i = 0; i < count; i++) {
        cairn_tensor grad = grads[i].rank > 0 ? grads[i] : cairn_view_unsqueezed(&grads[i], 0);
        cairn_tensor probe = element_of(&probes, i);
        cairn_kernel_begin(&kernel, "unscale", write_probe, 0, &grad, (1U << grad.rank) - 1);
        cairn_kernel_output(&kernel, &probe, CAIRN_PER_ROW);
        cairn_kernel_input(&kernel, &grad);
        CAIRN_TRY(cairn_kernel_launch(&kernel, stream, NULL));
        const cairn_value factors[] = {cairn_tensor_value(&grad), cairn_tensor_value(&factor)};
        CAIRN_TRY(cairn_map(stream, CAIRN_MUL, &grad, factors, 2));
    }
    cairn_kernel_begin(&kernel, "unscale", write_found, 0, &probes, 1);
    cairn_kernel_output(&kernel, &found, CAIRN_PER_ROW);
    cairn_kernel_input(&kernel, &found);
    cairn_kernel_input(&kernel, &probes);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

cairn_status cairn_unscale(cairn_stream *stream, const cairn_tensor *grads, int count,
                           const cairn_tensor *found_inf, const cairn_tensor *inverse_scale) {
    static const char name[] = "unscale";
    CAIRN_REQUIRE(grads && count > 0, "%s: needs at least one gradient", name);
    CAIRN_TRY(check_number(name, "found_inf", found_inf, CAIRN_FLOAT32));
    CAIRN_TRY(check_number(name, "the inverse scale", inverse_scale, CAIRN_FLOAT32));
    for (int i = 0; i < count; i++) {
        CAIRN_TRY(cairn_check_view(name, &grads[i]));
        CAIRN_TRY(cairn_check_float(name, &grads[i]));
        CAIRN_TRY(cairn_check_writable(name, &grads[i]));
    }
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch, unscale(stream, grads, count, element_of(inverse_scale, 0),
                                               element_of(found_inf, 0), &scratch));
}

static void write_scale_update(cairn_writer *w) {
    enum { NEW_STREAK = 1, SCALE, STREAK, FOUND, GROWTH, BACKOFF, INTERVAL };
    w->type = CAIRN_F64;
    cairn_ssa failed = truth(w, raw(w, FOUND));
    cairn_ssa streak = as_type(w, raw(w, STREAK), CAIRN_I64);
    streak = plus(w, streak, number_like(w, streak, 1));
    cairn_ssa is_due = equal(w, streak, raw(w, INTERVAL));
    cairn_ssa grown = working(w, as_type(w, times(w, get(w, SCALE), get(w, GROWTH)), CAIRN_F32));
    cairn_ssa grows = both(w, is_due, less(w, magnitude(w, grown), number(w, INFINITY)));
    put(w, OUT,
        choose(w, failed, times(w, get(w, SCALE), get(w, BACKOFF)),
               choose(w, grows, grown, get(w, SCALE))));
    put(w, NEW_STREAK, choose(w, either(w, failed, is_due), number_like(w, streak, 0), streak));
}

cairn_status cairn_update_scale(cairn_stream *stream, const cairn_tensor *scale,
                                const cairn_tensor *streak, const cairn_tensor *found_inf,
                                double growth, double backoff, int64_t interval) {
    static const char name[] = "update_scale";
    CAIRN_TRY(check_number(name, "the scale", scale, CAIRN_FLOAT32));
    CAIRN_TRY(check_number(name, "the streak", streak, CAIRN_INT32));
    CAIRN_TRY(check_number(name, "found_inf", found_inf, CAIRN_FLOAT32));
    const cairn_tensor numbers[] = {element_of(scale, 0), element_of(streak, 0),
                                    element_of(found_inf, 0)};
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, write_scale_update, 0, &numbers[0], 0);
    cairn_kernel_output(&kernel, &numbers[0], CAIRN_PER_POINT);
    cairn_kernel_output(&kernel, &numbers[1], CAIRN_PER_POINT);
    for (int i = 0; i < CAIRN_LENGTH(numbers); i++)
        cairn_kernel_input(&kernel, &numbers[i]);
    cairn_kernel_real(&kernel, growth);
    cairn_kernel_real(&kernel, backoff);
    cairn_kernel_integer(&kernel, interval);
    return cairn_kernel_launch(&kernel, stream, NULL);
}
