#include "paged/depth.h"

enum { VECTOR_FLOATS = 16 };

/* A box's sum is a row of units: a product's blocks, or a reduction's chunks. */
typedef struct sum {
    cairn_cutter *cutter;
    const cairn_box *box;
    int64_t length, unit, units;
    cairn_piece piece;
    int64_t first, count; /* the units in hand */
    int pass;             /* of a kernel */
    int64_t pitch;        /* of a product's carried sums */
} sum;

static bool is_product(const sum *self) {
    return self->cutter->whole.opcode == CAIRN_OP_MATMUL;
}

/* Makes the piece an op that adds one block's products to the carried sums. */
static void narrow_to_block(const sum *self, int64_t block) {
    cairn_cutter *cutter = self->cutter;
    cairn_box box = *self->box;
    box.start[cutter->rank - 1] = block * self->unit;
    box.size[cutter->rank - 1] = cairn_min(self->unit, self->length - block * self->unit);
    cairn_narrow(cutter, &box);
    cairn_tensor sums = cutter->operands[CAIRN_MATMUL_OUT].tensor;
    sums.buffer = self->piece.carried;
    sums.dtype = CAIRN_FLOAT32;
    sums.offset = 0;
    sums.strides[sums.rank - 2] = cutter->order.is_swapped ? 1 : self->pitch;
    sums.strides[sums.rank - 1] = cutter->order.is_swapped ? self->pitch : 1;
    cutter->operands[CAIRN_MATMUL_OUT] = (cairn_operand){sums, CAIRN_WRITE};
    cutter->operands[CAIRN_MATMUL_BIAS] = (cairn_operand){sums, CAIRN_READ};
    cutter->piece.matmul.alpha = 1;
    cutter->piece.matmul.beta = block > 0 ? 1 : 0;
}

static cairn_status run_blocks(void *context, void *workspace) {
    const sum *self = context;
    cairn_cutter *cutter = self->cutter;
    for (int64_t block = self->first; block < self->first + self->count; block++) {
        narrow_to_block(self, block);
        cairn_cpu_prepare(&cutter->piece, cutter->launch);
        CAIRN_TRY(cairn_cpu_run(&cutter->piece, cutter->launch, workspace));
    }
    return CAIRN_OK;
}

static cairn_status finish_product(void *context, void *workspace) {
    (void)workspace;
    const sum *self = context;
    cairn_cpu_finish_product(&self->cutter->piece, (float *)self->piece.carried->data, self->pitch);
    return CAIRN_OK;
}

static cairn_status run_chunks(void *context, void *workspace) {
    (void)workspace;
    const sum *self = context;
    cairn_cutter *cutter = self->cutter;
    cairn_narrow(cutter, self->box);
    cairn_cpu_prepare_chunks(&cutter->piece, cutter->launch);
    return cairn_cpu_run_chunks(&cutter->piece, cutter->launch, self->piece.carried->data,
                                self->pass, self->first, self->count);
}

static bool describe_product(sum *self) {
    cairn_cutter *cutter = self->cutter;
    const int64_t *sizes = self->box->size + cutter->rank - 3;
    self->length = sizes[2];
    self->unit = cutter->order.block;
    self->units = cairn_ceil_div(self->length, self->unit);
    if (self->units < 2 || cairn_shape_count(cutter->rank - 3, self->box->size) != 1)
        return false;
    self->pitch = cairn_round_up(sizes[!cutter->order.is_swapped], VECTOR_FLOATS);
    self->piece.run = run_blocks;
    self->piece.keeps_outputs = true;
    self->piece.carried_size =
        (size_t)(sizes[cutter->order.is_swapped] * self->pitch) * sizeof(float);
    for (int64_t block = 0; block < self->units; block += self->units - 1) {
        narrow_to_block(self, block);
        self->piece.workspace =
            (size_t)cairn_max((int64_t)self->piece.workspace,
                              (int64_t)cairn_cpu_prepare(&cutter->piece, cutter->launch));
    }
    return true;
}

static bool describe_reduction(sum *self) {
    cairn_cutter *cutter = self->cutter;
    const cairn_kernel_attributes *kernel = &cutter->whole.kernel;
    self->length = 1;
    for (int axis = 0; axis < kernel->rank; axis++)
        self->length *= kernel->reduced >> axis & 1 ? kernel->shape[axis] : 1;
    if (self->length == 1 || self->length <= kernel->tree.chunk)
        return false;
    self->unit = kernel->tree.chunk;
    self->units = cairn_ceil_div(self->length, self->unit);
    cairn_narrow(cutter, self->box);
    self->piece.run = run_chunks;
    self->piece.carried_size = cairn_cpu_prepare_chunks(&cutter->piece, cutter->launch) + 1;
    return true;
}

static bool describe(sum *self, cairn_cutter *cutter, const cairn_box *box) {
    *self = (sum){.cutter = cutter, .box = box, .piece.context = self};
    if (cutter->whole.opcode == CAIRN_OP_KERNEL)
        return describe_reduction(self);
    return is_product(self) && describe_product(self);
}

/* Covers the points [begin, end) of a row with boxes. The reduced axes from `axis` on hold
 * `length`. */
static void add_points(cairn_cutter *cutter, cairn_box box, int axis, int64_t length, int64_t begin,
                       int64_t end) {
    if (end - begin == length) {
        cairn_add_box(cutter, &box);
        return;
    }
    while (!(cutter->whole.kernel.reduced >> axis & 1))
        axis++;
    int64_t inner = length / box.size[axis];
    while (begin < end) {
        int64_t lead = begin % inner;
        int64_t whole = lead == 0 ? (end - begin) / inner : 0;
        int64_t taken = whole > 0 ? inner : cairn_min(inner - lead, end - begin);
        box.start[axis] = begin / inner;
        box.size[axis] = cairn_max(whole, 1);
        add_points(cutter, box, axis + 1, inner, lead, lead + taken);
        begin += taken * box.size[axis];
    }
}

static cairn_status add_units(sum *self, int64_t first, int64_t count, int64_t *pages) {
    cairn_cutter *cutter = self->cutter;
    int64_t begin = first * self->unit;
    int64_t end = cairn_min((first + count) * self->unit, self->length);
    cairn_working_set_reset(&cutter->pass->needs);
    if (is_product(self)) {
        cairn_box box = *self->box;
        box.start[cutter->rank - 1] = begin;
        box.size[cutter->rank - 1] = end - begin;
        cairn_narrow(cutter, &box);
        cairn_add_operands(cutter->pass, &cutter->piece, 0,
                           1U << CAIRN_MATMUL_OUT | 1U << CAIRN_MATMUL_BIAS);
    } else {
        add_points(cutter, *self->box, 0, self->length, begin, end);
    }
    CAIRN_TRY(cairn_count_needs(cutter->pass, pages));
    *pages += cairn_pages_for(self->piece.workspace) + cairn_pages_for(self->piece.carried_size);
    return CAIRN_OK;
}

static void add_outputs(const sum *self) {
    cairn_cutter *cutter = self->cutter;
    cairn_working_set_reset(&cutter->pass->needs);
    cairn_narrow(cutter, self->box);
    cairn_add_operands(cutter->pass, &cutter->piece, cutter->overwritten,
                       1U << CAIRN_MATMUL_A | 1U << CAIRN_MATMUL_B);
}

cairn_status cairn_depth_cost(cairn_cutter *self, const cairn_box *box, int64_t *pages) {
    sum own;
    *pages = INT64_MAX;
    if (!describe(&own, self, box))
        return CAIRN_OK;
    CAIRN_TRY(add_units(&own, 0, 1, pages));
    int64_t finishing = 0;
    if (is_product(&own)) {
        add_outputs(&own);
        CAIRN_TRY(cairn_count_needs(self->pass, &finishing));
    }
    *pages = cairn_max(*pages, finishing + cairn_pages_for(own.piece.carried_size));
    return CAIRN_OK;
}

static cairn_status do_units(sum *self, int64_t first, int64_t count) {
    int64_t pages = 0;
    CAIRN_TRY(add_units(self, first, count, &pages));
    if (pages > self->cutter->target && count > 1) {
        CAIRN_TRY(do_units(self, first, count / 2));
        return do_units(self, first + count / 2, count - count / 2);
    }
    self->first = first;
    self->count = count;
    return cairn_do_piece(self->cutter->pass, self->piece);
}

static cairn_status do_product(sum *self) {
    CAIRN_TRY(do_units(self, 0, self->units));
    add_outputs(self);
    self->piece.run = finish_product;
    self->piece.workspace = 0;
    self->piece.keeps_outputs = false;
    return cairn_do_piece(self->cutter->pass, self->piece);
}

/* A pass with nothing to do at each point has its row's work done with the first chunk. */
static cairn_status do_reduction(sum *self) {
    const cairn_program *program = self->cutter->whole.kernel.program;
    for (; self->pass < program->pass_count; self->pass++)
        CAIRN_TRY(
            do_units(self, 0, cairn_pass_visits_points(program, self->pass) ? self->units : 1));
    return CAIRN_OK;
}

cairn_status cairn_do_in_depth(cairn_cutter *self, const cairn_box *box) {
    sum own;
    if (!describe(&own, self, box))
        return CAIRN_FAIL(CAIRN_BAD_STATE, "%s has no depth to cut", self->whole.name);
    CAIRN_TRY(cairn_pass_allocate(self->pass, own.piece.carried_size, &own.piece.carried));
    cairn_status status = is_product(&own) ? do_product(&own) : do_reduction(&own);
    cairn_buffer_free(own.piece.carried);
    return status;
}
