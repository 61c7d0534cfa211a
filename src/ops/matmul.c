#include "cairn/matmul.h"
#include "cairn/private.h"
#include "cpu/simd/microkernels.h"
#include "ir/strides.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"
#include "ops/scratch.h"

enum { OUT, FIRST, SECOND, THIRD };

static void write_dot(cairn_writer *w) {
    work_like(w, OUT);
    put(w, OUT, times(w, row_sum(w, times(w, get(w, FIRST), get(w, SECOND))), get(w, THIRD)));
}

static void write_bias(cairn_writer *w) {
    work_like(w, OUT);
    put(w, OUT, times_plus(w, get(w, THIRD), get(w, SECOND), get(w, FIRST)));
}

/* A reduction over [..., M, K, N], whose order depends on K alone. */
static cairn_status multiply_doubles(cairn_stream *stream, const cairn_tensor *out,
                                     const cairn_tensor *a, const cairn_tensor *b, double alpha) {
    CAIRN_REQUIRE(a->rank >= 2 && b->rank >= 2 && out->rank >= cairn_max(a->rank, b->rank) &&
                      out->rank < CAIRN_MAX_RANK && a->dtype == out->dtype &&
                      b->dtype == out->dtype && a->shape[a->rank - 1] == b->shape[b->rank - 2] &&
                      a->shape[a->rank - 2] == out->shape[out->rank - 2] &&
                      b->shape[b->rank - 1] == out->shape[out->rank - 1],
                  "matmul: %s and %s do not multiply to float64 %s", CAIRN_SHAPE_OF(a),
                  CAIRN_SHAPE_OF(b), CAIRN_SHAPE_OF(out));
    cairn_tensor sums = cairn_view_unsqueezed(out, out->rank - 1);
    cairn_tensor rows = cairn_view_unsqueezed(a, a->rank);
    cairn_tensor columns = cairn_view_unsqueezed(b, b->rank - 2);
    cairn_tensor domain = sums;
    domain.shape[domain.rank - 2] = a->shape[a->rank - 1];
    CAIRN_TRY(cairn_check_shape("matmul", domain.rank, domain.shape));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, "matmul", write_dot, 0, &domain, 1U << (domain.rank - 2));
    cairn_kernel_output(&kernel, &sums, CAIRN_PER_ROW);
    cairn_kernel_input(&kernel, &rows);
    cairn_kernel_input(&kernel, &columns);
    cairn_kernel_real(&kernel, alpha);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

static cairn_status multiply_then_add(cairn_stream *stream, cairn_scratch *scratch,
                                      const cairn_tensor *const tensors[4], double alpha,
                                      double beta) {
    const cairn_tensor *out = tensors[OUT];
    cairn_tensor product;
    CAIRN_REQUIRE(tensors[THIRD]->dtype == out->dtype, "matmul: the bias should be %s, not %s",
                  cairn_dtype_name(out->dtype), cairn_dtype_name(tensors[THIRD]->dtype));
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, out->dtype, out->rank, out->shape, &product));
    CAIRN_TRY(cairn_matmul(stream, &product, tensors[FIRST], tensors[SECOND], NULL, alpha, 0));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, "matmul", write_bias, 0, out, 0);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, &product);
    cairn_kernel_input(&kernel, tensors[THIRD]);
    cairn_kernel_real(&kernel, beta);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

/* With few rows, a packed weight is read faster than the dot path reads a plain one. That path
 * keeps weights that are small enough to stay in a cache. It also keeps the fewest rows, where its
 * far-apart streams may be faster than a single one. Only whole pairs of bfloat16 can be packed. */
static bool should_stream(const cairn_tensor *a, const cairn_tensor *b) {
    enum { LEAST_ROWS = 4, LEAST_COLUMNS = 128, LEAST_ELEMENTS = 1 << 17 };
    if (!cairn_is_optimizing() || a->rank < 2 || b->rank != 2)
        return false;
    const int64_t rows = a->shape[a->rank - 2];
    return rows >= (cairn_cpu_features & CAIRN_FAST_SINGLE_STREAM ? 1 : LEAST_ROWS) &&
           rows <= CAIRN_MOST_UNPACKED_ROWS && b->shape[1] >= LEAST_COLUMNS &&
           cairn_view_count(b) >= LEAST_ELEMENTS && b->strides[0] == 1 &&
           b->strides[1] == b->shape[0] && b->shape[0] % 2 == 0;
}

cairn_status cairn_matmul(cairn_stream *stream, const cairn_tensor *out, const cairn_tensor *a,
                          const cairn_tensor *b, const cairn_tensor *bias, double alpha,
                          double beta) {
    CAIRN_CHECK_TENSORS("matmul", out, a, b);
    CAIRN_CHECK_OPTIONAL("matmul", bias);
    CAIRN_REQUIRE(!bias || cairn_view_broadcasts_to(bias, out->rank, out->shape),
                  "matmul: a bias of shape %s does not broadcast to %s", CAIRN_SHAPE_OF(bias),
                  CAIRN_SHAPE_OF(out));
    bool is_exact = a->dtype == CAIRN_INT8;
    CAIRN_REQUIRE(!is_exact || (alpha == 1 && (!bias || beta == 0 || beta == 1)),
                  "matmul: int8 factors need an alpha of 1 and a beta of 0 or 1, not %g and %g; "
                  "scale the result instead",
                  alpha, beta);
    /* PyTorch's linear layer adds its bias here or afterwards, as the batch's layout suits it. In
     * float32 both give the same bits anyway. */
    if (cairn_get_deterministic_level() >= 3 && !is_exact && out->dtype != CAIRN_FLOAT32) {
        cairn_scratch scratch = {0};
        if (bias && beta != 0)
            return cairn_scratch_end(&scratch,
                                     multiply_then_add(stream, &scratch,
                                                       (const cairn_tensor *[]){out, a, b, bias},
                                                       alpha, beta));
        if (out->dtype == CAIRN_FLOAT64)
            return multiply_doubles(stream, out, a, b, alpha);
    }
    cairn_operand operands[CAIRN_MATMUL_OPERANDS] = {
        [CAIRN_MATMUL_OUT] = cairn_operand_of(out, CAIRN_WRITE),
        [CAIRN_MATMUL_A] = cairn_operand_of(a, CAIRN_READ),
        [CAIRN_MATMUL_B] = cairn_operand_of(b, CAIRN_READ),
        [CAIRN_MATMUL_BIAS] = cairn_operand_of(beta == 0 ? NULL : bias, CAIRN_READ)};
    cairn_op op = {.opcode = CAIRN_OP_MATMUL,
                   .name = "matmul",
                   .operands = operands,
                   .operand_count = CAIRN_MATMUL_OPERANDS,
                   .matmul = {.alpha = (float)alpha,
                              .beta = (float)beta,
                              .fixed_order = !is_exact &&
                                             (!cairn_strides_may_matter() || should_stream(a, b))}};
    return cairn_launch(stream, &op, NULL);
}
