/* A histogram of integers: a kernel finds each element's bin, and a scatter counts them. Nothing is
 * read on the host, so routing tokens to experts neither waits nor stops a capture. */
#include <inttypes.h>

#include "cairn/index.h"
#include "cairn/private.h"
#include "cairn/reduce.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"
#include "ops/scratch.h"

enum { BIN, ELEMENT, LOW, HIGH, BIN_COUNT };

static const char name[] = "histogram";

/* The difference of two int64 may need all 64 bits. */
static cairn_ssa unsigned_as_real(cairn_writer *w, cairn_ssa value) {
    cairn_ssa real = as_type(w, value, CAIRN_F64);
    return choose(w, less(w, value, number(w, 0)), plus(w, real, number_like(w, real, 0x1p64)),
                  real);
}

/* floor(offset * bins / span), whose product may overflow. An estimate in float64 is off by one at
 * most. The remainder that it leaves says which way, and fits int64 unless the span is vast. */
static cairn_ssa scale_to_bins(cairn_writer *w, cairn_ssa offset, cairn_ssa span) {
    cairn_ssa bins = get(w, BIN_COUNT);
    cairn_ssa real_span = unsigned_as_real(w, span);
    cairn_ssa product = times(w, unsigned_as_real(w, offset), as_type(w, bins, CAIRN_F64));
    cairn_ssa estimate = working(w, over(w, product, real_span));
    cairn_ssa remainder = minus(w, times(w, offset, bins), times(w, estimate, span));
    cairn_ssa error = minus(w, working(w, at_most(w, span, remainder)),
                            working(w, less(w, remainder, number(w, 0))));
    cairn_ssa fits = less(w, real_span, number_like(w, real_span, 0x1p62));
    return choose(w, fits, plus(w, estimate, error), estimate);
}

/* Elements that are out of range go to one more bin, after the last. */
static void write_bin(cairn_writer *w) {
    w->type = CAIRN_I64;
    cairn_ssa element = get(w, ELEMENT);
    cairn_ssa low = get(w, LOW);
    cairn_ssa high = get(w, HIGH);
    cairn_ssa margin = working(w, equal(w, low, high));
    cairn_ssa start = minus(w, low, margin);
    cairn_ssa bin =
        scale_to_bins(w, minus(w, element, start), minus(w, plus(w, high, margin), start));
    cairn_ssa last = minus(w, get(w, BIN_COUNT), number(w, 1));
    cairn_ssa inside = both(w, at_most(w, low, element), at_most(w, element, high));
    put(w, BIN, choose(w, inside, binary(w, CAIRN_P_MIN, bin, last), get(w, BIN_COUNT)));
}

static cairn_status find_extreme(cairn_stream *stream, cairn_scratch *scratch,
                                 cairn_reduction which, const cairn_tensor *input,
                                 cairn_tensor *out) {
    int64_t shape[CAIRN_MAX_RANK];
    for (int axis = 0; axis < CAIRN_MAX_RANK; axis++)
        shape[axis] = 1;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, input->dtype, input->rank, shape, out));
    return cairn_reduce(stream, which, out, input);
}

static cairn_status find_bins(cairn_stream *stream, cairn_scratch *scratch,
                              const cairn_tensor *bins, const cairn_tensor *input,
                              const int64_t range[2], int64_t bin_count) {
    cairn_value bounds[] = {cairn_integer_value(range[0]), cairn_integer_value(range[1])};
    cairn_tensor extremes[2];
    for (int i = 0; i < 2 && range[0] == range[1]; i++) {
        CAIRN_TRY(find_extreme(stream, scratch, i ? CAIRN_MAX : CAIRN_MIN, input, &extremes[i]));
        bounds[i] = cairn_tensor_value(&extremes[i]);
    }
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, write_bin, 0, input, 0);
    cairn_kernel_output(&kernel, bins, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, input);
    cairn_kernel_value(&kernel, bounds[0]);
    cairn_kernel_value(&kernel, bounds[1]);
    cairn_kernel_integer(&kernel, bin_count);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

static cairn_status count_elements(cairn_stream *stream, cairn_scratch *scratch,
                                   const cairn_tensor *out, const cairn_tensor *input,
                                   const int64_t range[2]) {
    int64_t bin_count = out->shape[0];
    cairn_tensor bins;
    cairn_tensor counts;
    cairn_tensor one;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_INT64, input->rank, input->shape, &bins));
    CAIRN_TRY(
        cairn_scratch_tensor(scratch, stream, CAIRN_INT64, 1, (int64_t[]){bin_count + 1}, &counts));
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_INT64, 0, input->shape, &one));
    CAIRN_TRY(find_bins(stream, scratch, &bins, input, range, bin_count));
    CAIRN_TRY(cairn_fill(stream, &counts, cairn_integer_value(0)));
    CAIRN_TRY(cairn_fill(stream, &one, cairn_integer_value(1)));
    CAIRN_TRY(cairn_put(stream, &counts, &one, 0, &bins, 1, CAIRN_INDEX_ACCUMULATE));
    counts.shape[0] = bin_count;
    return cairn_copy(stream, out, &counts);
}

cairn_status cairn_histogram(cairn_stream *stream, const cairn_tensor *out,
                             const cairn_tensor *input, int64_t low, int64_t high) {
    CAIRN_CHECK_TENSORS(name, out, input);
    CAIRN_TRY(cairn_check_writable(name, out));
    CAIRN_REQUIRE(out->rank == 1 && out->shape[0] > 0,
                  "%s: the output should be a vector of one bin or more, not %s", name,
                  CAIRN_SHAPE_OF(out));
    CAIRN_REQUIRE(!cairn_dtype_is_float(input->dtype) && input->dtype != CAIRN_BOOL,
                  "%s: the input should hold integers, not %s", name,
                  cairn_dtype_name(input->dtype));
    CAIRN_REQUIRE(low <= high, "%s: the range from %" PRId64 " to %" PRId64 " is backwards", name,
                  low, high);
    if (cairn_view_count(input) == 0)
        return cairn_fill(stream, out, cairn_integer_value(0));
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch,
                             count_elements(stream, &scratch, out, input, (int64_t[]){low, high}));
}
