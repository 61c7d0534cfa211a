/* Applying an elementwise function: type promotion, broadcasting and the output's layout. */
#include <inttypes.h>

#include "ops/checks.h"
#include "ops/functions.h"
#include "ops/launch.h"
#include "ops/recipe.h"

enum { OUT, FIRST_INPUT };

typedef struct call {
    int number;
    const cairn_function_entry *entry;
    cairn_dtype common, result;
} call;

static cairn_dtype value_dtype(const cairn_value *value) {
    return value->tensor ? value->tensor->dtype : value->dtype;
}

/* PyTorch's type promotion: tensors with axes decide. Those of rank 0, and then numbers, count
 * only if their kind (bool, integer or float) is higher. */
static cairn_dtype promote(const cairn_value *inputs, int first, int end) {
    int alike = first + 1;
    while (alike < end && value_dtype(&inputs[alike]) == value_dtype(&inputs[first]))
        alike++;
    if (alike == end)
        return value_dtype(&inputs[first]);
    cairn_dtype best[3] = {CAIRN_BOOL, CAIRN_BOOL, CAIRN_BOOL};
    for (int i = first; i < end; i++) {
        int standing = inputs[i].tensor ? inputs[i].tensor->rank == 0 : 2;
        best[standing] = cairn_dtype_promote(best[standing], value_dtype(&inputs[i]));
    }
    cairn_dtype common = best[0];
    for (int standing = 1; standing < 3; standing++)
        if (cairn_dtype_kind(best[standing]) > cairn_dtype_kind(common))
            common = best[standing];
    return common;
}

static cairn_status check_parts(const call *self, const cairn_value *inputs) {
    const cairn_function_entry *entry = self->entry;
    CAIRN_REQUIRE(!(entry->flags & CAIRN_HAS_CONDITION) || value_dtype(&inputs[0]) == CAIRN_BOOL,
                  "%s: the condition should be bool", entry->name);
    if (cairn_dtype_is_float(self->common))
        return CAIRN_OK;
    for (int i = 0; i < entry->inputs; i++) {
        CAIRN_REQUIRE(!cairn_dtype_is_float(value_dtype(&inputs[i])),
                      "%s: integer tensors cannot take a floating parameter", entry->name);
        CAIRN_REQUIRE(inputs[i].tensor || cairn_dtype_holds_range(self->common, inputs[i].integer,
                                                                  inputs[i].integer),
                      "%s: %" PRId64 " does not fit in %s", entry->name, inputs[i].integer,
                      cairn_dtype_name(self->common));
    }
    return CAIRN_OK;
}

static bool takes(const cairn_function_entry *entry, cairn_dtype dtype) {
    return (entry->flags >> cairn_dtype_kind(dtype) & 1) &&
           !((entry->flags & CAIRN_REFUSES_FLOAT64) && dtype == CAIRN_FLOAT64) &&
           !((entry->flags & CAIRN_REFUSES_16_BITS) && cairn_dtype_is_16_bit_float(dtype));
}

static cairn_status resolve(cairn_function function, const cairn_value *inputs, int count,
                            call *self) {
    int number = (int)function;
    CAIRN_REQUIRE((unsigned)number < CAIRN_FUNCTION_COUNT, "%d is not an elementwise function",
                  number);
    const cairn_function_entry *entry = cairn_function_at(number);
    CAIRN_REQUIRE(inputs && count == entry->inputs, "%s: takes %d inputs, not %d", entry->name,
                  entry->inputs, inputs ? count : 0);
    for (int i = 0; i < count; i++)
        CAIRN_TRY(cairn_check_value(entry->name, inputs[i]));
    cairn_dtype common =
        promote(inputs, (entry->flags & CAIRN_HAS_CONDITION) != 0, entry->promoted);
    if ((entry->flags & CAIRN_BECOMES_FLOAT) && !cairn_dtype_is_float(common))
        common = CAIRN_FLOAT32;
    if (!takes(entry, common))
        return CAIRN_FAIL(CAIRN_UNSUPPORTED, "%s: does not take %s", entry->name,
                          cairn_dtype_name(common));
    if (function == CAIRN_POW && !inputs[1].tensor) {
        bool floating = cairn_dtype_is_float(common);
        double exponent = cairn_value_as_real(inputs[1]);
        CAIRN_REQUIRE(floating || exponent >= 0, "pow: an integer's power cannot be negative");
        number = cairn_find_power(exponent, floating);
        entry = cairn_function_at(number);
    }
    *self = (call){number, entry, common, entry->flags & CAIRN_GIVES_BOOL ? CAIRN_BOOL : common};
    return check_parts(self, inputs);
}

static void write_function(cairn_writer *w) {
    const cairn_function_entry *entry = cairn_function_at((int)(variant(w) / CAIRN_DTYPE_COUNT));
    cairn_dtype common = (cairn_dtype)(variant(w) % CAIRN_DTYPE_COUNT);
    w->type = cairn_dtype_type(common);
    cairn_ssa x[CAIRN_MAX_FUNCTION_INPUTS] = {0};
    for (int i = 0; i < entry->inputs; i++) {
        bool single = w->signature.arguments[FIRST_INPUT + i].level == CAIRN_PER_OP;
        x[i] = raw(w, FIRST_INPUT + i);
        if (i == 0 && (entry->flags & CAIRN_HAS_CONDITION))
            x[i] = truth(w, x[i]);
        else if (i >= entry->promoted || (single && i > 0 && cairn_dtype_is_float(common) &&
                                          (entry->flags & CAIRN_KEEPS_NUMBERS)))
            x[i] = working(w, x[i]);
        else
            x[i] = as_dtype(w, x[i], common);
    }
    cairn_ssa result =
        entry->formula ? entry->formula(w, x) : binary(w, entry->primitive, x[0], x[1]);
    bool rounds = dtype_of(w, OUT) != common && !(entry->flags & CAIRN_GIVES_BOOL);
    put(w, OUT, rounds ? as_dtype(w, result, common) : result);
}

cairn_status cairn_map(cairn_stream *stream, cairn_function function, const cairn_tensor *out,
                       const cairn_value *inputs, int count) {
    call self;
    CAIRN_TRY(resolve(function, inputs, count, &self));
    const char *name = self.entry->name;
    CAIRN_TRY(cairn_check_view(name, out));
    CAIRN_REQUIRE(cairn_dtype_kind(out->dtype) >= cairn_dtype_kind(self.result),
                  "%s: a %s result cannot be stored as %s", name, cairn_dtype_name(self.result),
                  cairn_dtype_name(out->dtype));
    cairn_kernel kernel;
    uint64_t choice = (uint64_t)self.number * CAIRN_DTYPE_COUNT + self.common;
    cairn_kernel_begin(&kernel, name, write_function, choice, out, 0);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    for (int i = 0; i < count; i++)
        cairn_kernel_value(&kernel, inputs[i]);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

static bool is_row_major(const cairn_tensor *view) {
    int64_t expected = 1;
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        if (view->shape[axis] != 1 && view->strides[axis] != expected)
            return false;
        expected *= view->shape[axis];
    }
    return true;
}

/* An axis of size 1 keeps its stride, and so affects the output's order of axes, unless it is
 * broadcast. */
static int64_t stride_along(const cairn_tensor *input, const cairn_tensor *out, int axis) {
    int own = axis - (out->rank - input->rank);
    return own < 0 || input->shape[own] != out->shape[axis] ? 0 : cairn_abs(input->strides[own]);
}

/* Positive if `axis` belongs outside `other`, negative if inside, and 0 if no input cares. */
static int compare_axes(const cairn_value *inputs, int count, const cairn_tensor *out, int axis,
                        int other) {
    for (int i = 0; i < count; i++) {
        if (!inputs[i].tensor)
            continue;
        int64_t stride = stride_along(inputs[i].tensor, out, axis);
        int64_t rival = stride_along(inputs[i].tensor, out, other);
        if (!stride || !rival)
            continue;
        if (stride != rival)
            return stride > rival ? 1 : -1;
        if (out->shape[axis] > out->shape[other])
            return 1;
    }
    return 0;
}

/* Programs rely on this order: a view that works after an op on PyTorch's CPU must work here. */
static void follow_input_order(const cairn_value *inputs, int count, cairn_tensor *out) {
    int order[CAIRN_MAX_RANK]; /* innermost first */
    for (int i = 0; i < out->rank; i++) {
        order[i] = out->rank - 1 - i;
        for (int moving = i, j = i - 1; j >= 0; j--) {
            int verdict = compare_axes(inputs, count, out, order[j], order[moving]);
            if (verdict < 0)
                break;
            if (verdict > 0) {
                int displaced = order[j];
                order[j] = order[moving];
                order[moving] = displaced;
                moving = j;
            }
        }
    }
    int64_t stride = 1;
    for (int i = 0; i < out->rank; i++) {
        out->strides[order[i]] = stride;
        stride *= cairn_max(out->shape[order[i]], 1);
    }
}

/* If all inputs that have axes are row-major with one shape, one of them. Otherwise NULL. */
static const cairn_tensor *shared_layout(const cairn_value *inputs, int count) {
    static const cairn_tensor single;
    const cairn_tensor *model = &single;
    for (int i = 0; i < count; i++) {
        const cairn_tensor *input = inputs[i].tensor;
        if (!input || input->rank == 0)
            continue;
        if (!is_row_major(input) || (model != &single && !cairn_same_shape(input, model)))
            return NULL;
        model = input;
    }
    return model;
}

static cairn_status broadcast(const char *name, const cairn_value *inputs, int count,
                              cairn_tensor *out) {
    *out = (cairn_tensor){0};
    for (int i = 0; i < count; i++) {
        const cairn_tensor *input = inputs[i].tensor;
        CAIRN_REQUIRE(!input || cairn_broadcast_with(out, input),
                      "%s: the shapes %s and %s do not broadcast", name, CAIRN_SHAPE_OF(out),
                      CAIRN_SHAPE_OF(input));
    }
    CAIRN_TRY(cairn_check_shape(name, out->rank, out->shape));
    follow_input_order(inputs, count, out);
    return CAIRN_OK;
}

cairn_status cairn_map_describe(cairn_function function, const cairn_value *inputs, int count,
                                cairn_tensor *out) {
    call self;
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(resolve(function, inputs, count, &self));
    cairn_tensor described;
    const cairn_tensor *model = shared_layout(inputs, count);
    if (!model)
        CAIRN_TRY(broadcast(self.entry->name, inputs, count, &described));
    *out = model ? *model : described;
    out->buffer = NULL;
    out->offset = 0;
    out->dtype = self.result;
    if (model)
        cairn_set_dense_strides(out);
    return CAIRN_OK;
}
