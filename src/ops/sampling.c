/* Drawing positions: permutations, and samples in proportion to weights. */
#include <inttypes.h>
#include <math.h>

#include "cairn/reduce.h"
#include "ops/checks.h"
#include "ops/draws.h"
#include "ops/launch.h"
#include "ops/scratch.h"

enum { CATEGORY_AXIS = 1 };

static cairn_status shuffle(cairn_stream *stream, cairn_generator *generator,
                            const cairn_tensor *out, cairn_scratch *scratch) {
    cairn_tensor keys;
    cairn_tensor order = *out;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_INT64, 1, out->shape, &keys));
    if (out->dtype != CAIRN_INT64)
        CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_INT64, 1, out->shape, &order));
    CAIRN_TRY(cairn_integers(stream, generator, &keys, INT64_MIN, INT64_MAX));
    CAIRN_TRY(cairn_sort(stream, NULL, &order, &keys, 0, false));
    return out->dtype == CAIRN_INT64 ? CAIRN_OK : cairn_copy(stream, out, &order);
}

cairn_status cairn_permutation(cairn_stream *stream, cairn_generator *generator,
                               const cairn_tensor *out) {
    CAIRN_TRY(cairn_check_view("permutation", out));
    CAIRN_REQUIRE(out->rank == 1, "permutation: the output should have one axis");
    CAIRN_REQUIRE(cairn_dtype_holds_range(out->dtype, 0, out->shape[0] - 1),
                  "permutation: %s cannot count to %" PRId64, cairn_dtype_name(out->dtype),
                  out->shape[0]);
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch, shuffle(stream, generator, out, &scratch));
}

/* Each weight over its row's largest, which neither overflows nor vanishes later. */
static cairn_ssa checked_weights(cairn_writer *w) {
    static const cairn_failure bad_weight = {
        CAIRN_BAD_VALUE, "probability tensor contains either `inf`, `nan` or element < 0"};
    static const cairn_failure no_weight = {
        CAIRN_BAD_VALUE, "invalid multinomial distribution (sum of probabilities <= 0)"};
    work_like(w, DRAW_OUT);
    cairn_ssa weight = get(w, DRAW_OWN);
    cairn_ssa peak = working(w, reduce_row(w, CAIRN_REDUCE_MAX, weight));
    require(w, unequal(w, peak, number(w, 0)), &no_weight);
    require(w, both(w, at_most(w, number(w, 0), weight), less(w, weight, number(w, INFINITY))),
            &bad_weight);
    return over(w, weight, peak);
}

static void write_weights(cairn_writer *w) {
    put(w, DRAW_OUT, checked_weights(w));
}

/* Categories race with exponential times, and the first to finish are the sample. */
static void write_speeds(cairn_writer *w) {
    cairn_ssa weight = checked_weights(w);
    put(w, DRAW_OUT, over(w, weight, unit_exponential(w, 0)));
}

static void write_needles(cairn_writer *w) {
    w->type = CAIRN_F64;
    put(w, DRAW_OUT, times(w, unit_uniform(w, 0), get(w, DRAW_OWN)));
}

static cairn_status search_running_sums(cairn_stream *stream, cairn_generator *generator,
                                        const cairn_tensor *out, const cairn_tensor *sums,
                                        cairn_scratch *scratch) {
    cairn_tensor totals;
    cairn_tensor needles;
    CAIRN_TRY(cairn_scan(stream, CAIRN_SUM, sums, sums, CATEGORY_AXIS));
    CAIRN_TRY(cairn_tensor_slice(sums, CATEGORY_AXIS, sums->shape[CATEGORY_AXIS] - 1, 1, &totals));
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_FLOAT64, 2, out->shape, &needles));
    cairn_kernel kernel;
    begin_draw(&kernel, "multinomial", write_needles, 0, &needles, 0);
    cairn_kernel_input(&kernel, &totals);
    CAIRN_TRY(cairn_kernel_launch(&kernel, stream, generator));
    cairn_operand operands[CAIRN_LINE_OPERANDS] = {cairn_operand_of(sums, CAIRN_READ),
                                                   cairn_operand_of(&needles, CAIRN_READ),
                                                   cairn_operand_of(out, CAIRN_WRITE)};
    cairn_op op = {.opcode = CAIRN_OP_SEARCH,
                   .name = "multinomial",
                   .operands = operands,
                   .operand_count = CAIRN_LINE_OPERANDS};
    return cairn_launch(stream, &op, NULL);
}

static cairn_status sample(cairn_stream *stream, cairn_generator *generator,
                           const cairn_tensor *out, const cairn_tensor *weights, bool races,
                           cairn_scratch *scratch) {
    cairn_dtype dtype = races ? cairn_type_dtype(cairn_dtype_type(weights->dtype)) : CAIRN_FLOAT64;
    cairn_tensor scores;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, dtype, 2, weights->shape, &scores));
    cairn_kernel kernel;
    begin_draw(&kernel, "multinomial", races ? write_speeds : write_weights, 0, &scores,
               1U << CATEGORY_AXIS);
    cairn_kernel_input(&kernel, weights);
    CAIRN_TRY(cairn_kernel_launch(&kernel, stream, generator));
    if (races)
        return cairn_sort(stream, NULL, out, &scores, CATEGORY_AXIS, true);
    return search_running_sums(stream, generator, out, &scores, scratch);
}

cairn_status cairn_multinomial(cairn_stream *stream, cairn_generator *generator,
                               const cairn_tensor *out, const cairn_tensor *weights,
                               bool replacement) {
    CAIRN_CHECK_TENSORS("multinomial", out, weights);
    CAIRN_REQUIRE_POINTER(generator);
    CAIRN_TRY(cairn_check_float("multinomial", weights));
    CAIRN_REQUIRE(weights->rank == 2 && out->rank == 2 && out->shape[0] == weights->shape[0] &&
                      out->dtype == CAIRN_INT64,
                  "multinomial: takes weights [rows, categories] and an int64 [rows, samples]");
    int64_t categories = weights->shape[CATEGORY_AXIS];
    int64_t samples = out->shape[CATEGORY_AXIS];
    CAIRN_REQUIRE(categories > 0 && (replacement || samples <= categories),
                  "multinomial: cannot draw %" PRId64 " samples from %" PRId64 " categories",
                  samples, categories);
    cairn_scratch scratch = {0};
    return cairn_scratch_end(
        &scratch, sample(stream, generator, out, weights, !replacement || samples == 1, &scratch));
}
