#include "ir/opcode.h"

#include <string.h>

#include "ir/validate.h"

static cairn_in_place cairn_never_in_place(const cairn_op *op, int input) {
    (void)op, (void)input;
    return CAIRN_NOT_IN_PLACE;
}

static cairn_in_place cairn_in_place_if_pointwise(const cairn_op *op, int input) {
    (void)input;
    return op->kernel.reduced == 0 ? CAIRN_IN_PLACE_ELEMENTWISE : CAIRN_NOT_IN_PLACE;
}

static cairn_in_place cairn_in_place_bias(const cairn_op *op, int input) {
    (void)op;
    return input == CAIRN_MATMUL_BIAS ? CAIRN_IN_PLACE_ELEMENTWISE : CAIRN_NOT_IN_PLACE;
}

static cairn_in_place cairn_in_place_in_order(const cairn_op *op, int input) {
    (void)op, (void)input;
    return CAIRN_IN_PLACE_IN_ORDER;
}

static int cairn_no_draws(const cairn_op *op) {
    (void)op;
    return 0;
}

static int cairn_kernel_draws(const cairn_op *op) {
    return op->kernel.program->draw_count;
}

static int cairn_dropout_draws(const cairn_op *op) {
    return op->attention.dropout > 0;
}

static bool cairn_same_kernel(const cairn_op *a, const cairn_op *b) {
    const cairn_kernel_attributes *x = &a->kernel;
    const cairn_kernel_attributes *y = &b->kernel;
    bool same = x->program == y->program && x->rank == y->rank && x->reduced == y->reduced &&
                x->order.lanes == y->order.lanes && x->order.chunk == y->order.chunk &&
                memcmp(x->shape, y->shape, (size_t)x->rank * sizeof(int64_t)) == 0;
    for (int i = 0; same && i < x->program->scalar_count; i++)
        same = x->scalars[i].integer == y->scalars[i].integer;
    return same;
}

static bool cairn_same_matmul(const cairn_op *a, const cairn_op *b) {
    const cairn_matmul_attributes *x = &a->matmul;
    const cairn_matmul_attributes *y = &b->matmul;
    return cairn_same_bits(x->alpha, y->alpha) && cairn_same_bits(x->beta, y->beta) &&
           x->fixed_order == y->fixed_order && x->bounds_k == y->bounds_k;
}

static bool cairn_same_convolution(const cairn_op *a, const cairn_op *b) {
    const cairn_convolution_attributes *x = &a->convolution;
    const cairn_convolution_attributes *y = &b->convolution;
    return memcmp(x->windows, y->windows, sizeof x->windows) == 0 && x->method == y->method &&
           x->taps_are_inner == y->taps_are_inner && memcmp(x->box, y->box, sizeof x->box) == 0;
}

static bool cairn_same_quantized(const cairn_op *a, const cairn_op *b) {
    const cairn_weight_format *x = &a->quantized.format;
    const cairn_weight_format *y = &b->quantized.format;
    return x->bits == y->bits && x->group == y->group && x->subgroup == y->subgroup &&
           x->scale_dtype == y->scale_dtype && x->has_offsets == y->has_offsets &&
           x->is_rotated == y->is_rotated && a->quantized.rows == b->quantized.rows &&
           a->quantized.columns == b->quantized.columns &&
           a->quantized.fixed_order == b->quantized.fixed_order;
}

static bool cairn_same_attention(const cairn_op *a, const cairn_op *b) {
    const cairn_attention_attributes *x = &a->attention;
    const cairn_attention_attributes *y = &b->attention;
    return cairn_same_bits(x->scale, y->scale) && x->dropout == y->dropout &&
           x->causal == y->causal && x->diagonal == y->diagonal && x->fixed_order == y->fixed_order;
}

static bool cairn_same_paged_attention(const cairn_op *a, const cairn_op *b) {
    const cairn_paged_attention_attributes *x = &a->paged_attention;
    const cairn_paged_attention_attributes *y = &b->paged_attention;
    return cairn_same_bits(x->scale, y->scale) && x->before == y->before && x->after == y->after &&
           x->aligns_ends == y->aligns_ends && x->packs_queries == y->packs_queries &&
           x->packs_keys == y->packs_keys &&
           x->scales_follow_sequences == y->scales_follow_sequences &&
           x->fixed_order == y->fixed_order;
}

static bool cairn_same_indexed(const cairn_op *a, const cairn_op *b) {
    const cairn_indexed_attributes *x = &a->indexed;
    const cairn_indexed_attributes *y = &b->indexed;
    size_t axes = (size_t)cairn_op_tensor(a, CAIRN_INDEXED_LIST)->rank;
    return x->first_axis == y->first_axis && x->wrap == y->wrap && x->accumulate == y->accumulate &&
           memcmp(x->follows, y->follows, axes * sizeof *x->follows) == 0;
}

static bool cairn_same_line(const cairn_op *a, const cairn_op *b) {
    return a->line.reducer == b->line.reducer && a->line.descending == b->line.descending;
}

static bool cairn_same_resample(const cairn_op *a, const cairn_op *b) {
    const cairn_resample_attributes *x = &a->resample;
    const cairn_resample_attributes *y = &b->resample;
    bool same = x->filter == y->filter && x->is_backward == y->is_backward &&
                x->align_corners == y->align_corners && x->counts_padding == y->counts_padding &&
                x->divisor == y->divisor;
    for (int i = 0; same && i < CAIRN_SPATIAL_AXES; i++)
        same = x->axes[i].inputs == y->axes[i].inputs && x->axes[i].outputs == y->axes[i].outputs &&
               x->axes[i].step == y->axes[i].step &&
               memcmp(&x->axes[i].window, &y->axes[i].window, sizeof(cairn_window)) == 0;
    return same;
}

static bool cairn_never_the_same(const cairn_op *a, const cairn_op *b) {
    (void)a, (void)b;
    return false;
}

const cairn_opcode_info cairn_opcodes[CAIRN_OPCODE_COUNT] = {
#define OPCODE(constant, name, traits, validate, iterate, in_place, draws, same, executor)         \
    {name,          traits,      cairn_##validate, cairn_##iterate, cairn_##in_place,              \
     cairn_##draws, cairn_##same},
#include "ir/opcodes.def"
};

cairn_status cairn_op_validate(const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++)
        if (op->operands[i].access & CAIRN_WRITE)
            CAIRN_TRY(cairn_check_writable(op->name, cairn_op_tensor(op, i)));
    return cairn_info_of(op)->validate(op);
}

void cairn_op_iterate(const cairn_op *op, cairn_iteration_space *out) {
    out->rank = 0;
    out->indirect_operand = CAIRN_NO_OPERAND;
    out->indirect_run = 0;
    out->narrow = NULL;
    cairn_info_of(op)->iterate(op, out);
}

bool cairn_op_tolerates_overlap(const cairn_op *op, int read, int written) {
    return cairn_op_is(op, CAIRN_IS_OPAQUE) ||
           (cairn_info_of(op)->in_place(op, read) != CAIRN_NOT_IN_PLACE &&
            cairn_views_coincide(cairn_op_tensor(op, read), cairn_op_tensor(op, written)));
}
