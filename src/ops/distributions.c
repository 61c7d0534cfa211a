/* Distributions whose elements are drawn one by one. */
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "ops/checks.h"
#include "ops/draws.h"
#include "ops/launch.h"

enum { FIRST = DRAW_OWN, SECOND };

static cairn_status draw_reals(cairn_stream *stream, cairn_generator *generator, const char *name,
                               cairn_recipe recipe, const cairn_tensor *out, double first,
                               double second) {
    CAIRN_TRY(cairn_check_view(name, out));
    CAIRN_TRY(cairn_check_float(name, out));
    cairn_kernel kernel;
    begin_draw(&kernel, name, recipe, first == 0 && second == 1, out, 0);
    cairn_kernel_real(&kernel, first);
    cairn_kernel_real(&kernel, second);
    return cairn_kernel_launch(&kernel, stream, generator);
}

/* A value that rounds up to the upper end wraps round to the lower. */
static void write_uniform(cairn_writer *w) {
    cairn_dtype dtype = dtype_of(w, DRAW_OUT);
    work_like(w, DRAW_OUT);
    cairn_ssa value = unit_uniform(w, 0);
    bool is_unit = variant(w) && cairn_dtype_bytes(dtype) >= 4;
    if (!is_unit) {
        cairn_ssa width = working(w, minus(w, raw(w, SECOND), raw(w, FIRST)));
        value = as_dtype(w, times_plus(w, value, width, get(w, FIRST)), dtype);
        value = choose(w, less(w, value, as_dtype(w, raw(w, SECOND), dtype)), value, get(w, FIRST));
    }
    put(w, DRAW_OUT, value);
}

static double largest_of(cairn_dtype dtype) {
    return dtype == CAIRN_FLOAT16 ? 65504 : (dtype == CAIRN_FLOAT64 ? DBL_MAX : FLT_MAX);
}

cairn_status cairn_uniform(cairn_stream *stream, cairn_generator *generator,
                           const cairn_tensor *out, double low, double high) {
    CAIRN_TRY(cairn_check_view("uniform", out));
    double largest = largest_of(out->dtype);
    CAIRN_REQUIRE(low <= high && low >= -largest && high <= largest && high - low <= largest,
                  "uniform: [%g, %g) is not a range that %s can span", low, high,
                  cairn_dtype_name(out->dtype));
    return draw_reals(stream, generator, "uniform", write_uniform, out, low, high);
}

/* Box and Muller's method. The angle covers half a turn, on which sin's series converges fast. */
static cairn_ssa wide_normal(cairn_writer *w) {
    cairn_ssa radius = unary(w, CAIRN_P_SQRT, times(w, number(w, 2), unit_exponential(w, 0)));
    cairn_ssa angle = times(w, minus(w, unit_uniform(w, 2), number(w, 0.5)), number(w, M_PI));
    cairn_ssa square = times(w, angle, angle);
    cairn_ssa series = number(w, 1);
    for (int power = 21; power > 1; power -= 2)
        series = times_plus(w, times(w, series, square), number(w, -1.0 / (power * (power - 1))),
                            number(w, 1));
    return times(w, radius, times(w, angle, series));
}

static void write_normal(cairn_writer *w) {
    work_like(w, DRAW_OUT);
    cairn_ssa value =
        w->type == CAIRN_F64 ? wide_normal(w) : unary(w, CAIRN_P_NORMAL, bits32(w, 0));
    put(w, DRAW_OUT, variant(w) ? value : times_plus(w, value, get(w, SECOND), get(w, FIRST)));
}

cairn_status cairn_normal(cairn_stream *stream, cairn_generator *generator, const cairn_tensor *out,
                          double mean, double deviation) {
    CAIRN_REQUIRE(deviation >= 0, "normal: the deviation should be 0 or more, not %g", deviation);
    return draw_reals(stream, generator, "normal", write_normal, out, mean, deviation);
}

static void write_exponential(cairn_writer *w) {
    work_like(w, DRAW_OUT);
    put(w, DRAW_OUT, over(w, unit_exponential(w, 0), get(w, FIRST)));
}

cairn_status cairn_exponential(cairn_stream *stream, cairn_generator *generator,
                               const cairn_tensor *out, double rate) {
    CAIRN_REQUIRE(rate > 0, "exponential: the rate should be above 0, not %g", rate);
    return draw_reals(stream, generator, "exponential", write_exponential, out, rate, 0);
}

/* The high word of bits * span is biased by span / 2^64 at most. A span of 0 stands for 2^64. */
static void write_integers(cairn_writer *w) {
    w->type = CAIRN_I64;
    cairn_ssa bits = bits64(w, 0);
    cairn_ssa offset = variant(w) ? bits : binary(w, CAIRN_P_MUL_HIGH, bits, get(w, SECOND));
    put(w, DRAW_OUT, plus(w, offset, get(w, FIRST)));
}

cairn_status cairn_integers(cairn_stream *stream, cairn_generator *generator,
                            const cairn_tensor *out, int64_t low, int64_t high) {
    CAIRN_TRY(cairn_check_view("integers", out));
    CAIRN_REQUIRE(low <= high && cairn_dtype_holds_range(out->dtype, low, high),
                  "integers: %" PRId64 " to %" PRId64 " is not a range that %s holds", low, high,
                  cairn_dtype_name(out->dtype));
    uint64_t span = (uint64_t)high - (uint64_t)low + 1;
    cairn_kernel kernel;
    begin_draw(&kernel, "integers", write_integers, span == 0, out, 0);
    cairn_kernel_integer(&kernel, low);
    cairn_kernel_integer(&kernel, (int64_t)span);
    return cairn_kernel_launch(&kernel, stream, generator);
}

/* True with a float64 probability, to the nearest 2^-31. */
static cairn_ssa happens(cairn_writer *w, cairn_ssa probability) {
    cairn_ssa scaled = times(w, probability, number_like(w, probability, 0x1p31));
    cairn_ssa last = minus(w, unary(w, CAIRN_P_ROUND, scaled), number_like(w, scaled, 1));
    return at_most(w, top_bits(w, bits32(w, 0), 31), as_type(w, last, CAIRN_I32));
}

static void write_bernoulli(cairn_writer *w) {
    static const cairn_failure failure = {CAIRN_BAD_VALUE, "a probability is not from 0 to 1"};
    w->type = CAIRN_F64;
    cairn_ssa probability = get(w, FIRST);
    require(w,
            both(w, at_most(w, number(w, 0), probability), at_most(w, probability, number(w, 1))),
            &failure);
    put(w, DRAW_OUT, happens(w, probability));
}

static cairn_status check_probability(const char *name, double probability) {
    CAIRN_REQUIRE(probability >= 0 && probability <= 1,
                  "%s: the probability should be from 0 to 1, not %g", name, probability);
    return CAIRN_OK;
}

cairn_status cairn_bernoulli(cairn_stream *stream, cairn_generator *generator,
                             const cairn_tensor *out, cairn_value probability) {
    CAIRN_TRY(cairn_check_view("bernoulli", out));
    CAIRN_TRY(cairn_check_value("bernoulli", probability));
    CAIRN_TRY(cairn_check_float("bernoulli", probability.tensor));
    if (!probability.tensor)
        CAIRN_TRY(check_probability("bernoulli", cairn_value_as_real(probability)));
    cairn_kernel kernel;
    begin_draw(&kernel, "bernoulli", write_bernoulli, 0, out, 0);
    cairn_kernel_value(&kernel, probability);
    return cairn_kernel_launch(&kernel, stream, generator);
}

/* It multiplies, and does not select, so that a NaN in the input stays visible. */
static void write_dropout(cairn_writer *w) {
    enum { KEEP = DRAW_OWN, SCALE, INPUT, MASK };
    work_like(w, INPUT);
    cairn_ssa kept = happens(w, raw(w, KEEP));
    put(w, MASK, kept);
    put(w, DRAW_OUT, times(w, get(w, INPUT), choose(w, kept, get(w, SCALE), number(w, 0))));
}

cairn_status cairn_dropout(cairn_stream *stream, cairn_generator *generator,
                           const cairn_tensor *out, const cairn_tensor *mask,
                           const cairn_tensor *input, double probability) {
    CAIRN_CHECK_TENSORS("dropout", out, input);
    CAIRN_CHECK_OPTIONAL("dropout", mask);
    CAIRN_TRY(cairn_check_float("dropout", input));
    CAIRN_TRY(check_probability("dropout", probability));
    CAIRN_REQUIRE(!mask || mask->dtype == CAIRN_BOOL, "dropout: the mask should be bool");
    cairn_kernel kernel;
    begin_draw(&kernel, "dropout", write_dropout, 0, out, 0);
    cairn_kernel_real(&kernel, 1 - probability);
    cairn_kernel_real(&kernel, probability < 1 ? 1 / (1 - probability) : 0);
    cairn_kernel_input(&kernel, input);
    cairn_kernel_output(&kernel, mask, CAIRN_PER_POINT);
    return cairn_kernel_launch(&kernel, stream, generator);
}
