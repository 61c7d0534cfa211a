#include "arguments.h"

#include <float.h>
#include <math.h>

#include "ir/view.h"

enum { MOST_ELEMENTS = 4096 };

// clang-format off
static const int64_t extremes[] = {
    -1, -2, 0, 1, 13, 255, 2049, INT32_MAX, INT32_MIN, INT64_C(1) << 27, INT64_C(1) << 28,
    INT64_C(1) << 32, INT64_C(1) << 40, CAIRN_MAX_ELEMENTS, -CAIRN_MAX_ELEMENTS,
    CAIRN_MAX_ELEMENTS + 1, INT64_C(1) << 62, INT64_MAX, INT64_MIN, INT64_MIN + 1};
// clang-format on

int64_t integer(source *from, int usual) {
    return one_in(&from->in, 16) ? PICK(&from->in, extremes) : below(&from->in, usual);
}

double real(source *from) {
    static const double usual[] = {0.5, 0, 1, 0.1, 0.9};
    static const double odd[] = {-1,   2,       -0.0,     1e-320,    1e19, -1e19,
                                 1e39, DBL_MAX, INFINITY, -INFINITY, NAN};
    return one_in(&from->in, 8) ? PICK(&from->in, odd) : PICK(&from->in, usual);
}

void begin_call(source *from) {
    static const int64_t sizes[] = {2, 1, 3, 4, 0, 2, 1, 6, 7, 16, 17, 33};
    for (int i = 0; i < LETTERS; i++)
        from->sizes[i] = one_in(&from->in, 64) ? PICK(&from->in, extremes) : PICK(&from->in, sizes);
    from->dtype =
        below(&from->in, 2) ? (cairn_dtype)below(&from->in, CAIRN_FLOAT64 + 1) : CAIRN_FLOAT32;
    from->count = 0;
    from->first_buffer = below(&from->in, BUFFERS);
}

static void lay_out(source *from, cairn_tensor *view) {
    const int style = below(&from->in, 8);
    int64_t stride = style == 1 ? 2 : 1;
    for (int i = 0; i < view->rank; i++) {
        int axis = style == 2 ? i : view->rank - 1 - i;
        if (view->shape[axis] < 0 || view->shape[axis] > MOST_ELEMENTS || stride > MOST_ELEMENTS) {
            view->strides[axis] = 0;
            continue;
        }
        view->strides[axis] = style == 3 ? -stride : stride;
        view->offset += style == 3 ? stride * cairn_max(view->shape[axis] - 1, 0) : 0;
        stride *= cairn_max(view->shape[axis], 1);
    }
    /* It ends with its buffer, so that one element too many is caught. */
    if (style >= 6)
        view->offset = BUFFER_BYTES / cairn_dtype_bytes(view->dtype) - stride;
}

static void spoil(source *from, cairn_tensor *view) {
    const int axis =
        below(&from->in, CAIRN_MAX_RANK) % (int)cairn_clamp(view->rank, 1, CAIRN_MAX_RANK);
    switch (below(&from->in, 8)) {
    case 0:
        view->dtype = (cairn_dtype)integer(from, CAIRN_FLOAT64 + 2);
        break;
    case 1:
        view->rank = (int)integer(from, CAIRN_MAX_RANK + 2);
        break;
    case 2:
        view->shape[axis] = one_in(&from->in, 2) ? PICK(&from->in, extremes) : below(&from->in, 4);
        break;
    case 3:
        view->strides[axis] =
            one_in(&from->in, 2) ? PICK(&from->in, extremes) : below(&from->in, 4);
        break;
    case 4:
        view->offset = one_in(&from->in, 2) ? PICK(&from->in, extremes) : below(&from->in, 9);
        break;
    case 5:
        view->buffer = NULL;
        break;
    default:
        view->buffer = from->buffers[below(&from->in, BUFFERS)];
    }
}

const cairn_tensor *tensor(source *from, const char *axes) {
    require(from->count < MOST_TENSORS, "a call has room for its tensors");
    cairn_tensor *view = &from->tensors[from->count];
    *view = (cairn_tensor){from->buffers[(from->first_buffer + from->count++) % BUFFERS],
                           .dtype = from->dtype};
    static const cairn_dtype named[] = {
        ['I'] = CAIRN_INT64, ['N'] = CAIRN_INT32, ['S'] = CAIRN_INT8,
        ['U'] = CAIRN_UINT8, ['B'] = CAIRN_BOOL,  ['F'] = CAIRN_FLOAT32};
    if (*axes >= 'A' && *axes <= 'Z')
        view->dtype = named[(int)*axes++];
    for (int axis = 0; axis < CAIRN_MAX_RANK; axis++)
        view->shape[axis] = 1;
    for (; *axes; axes++)
        view->shape[view->rank++] = *axes >= 'a' ? from->sizes[*axes - 'a'] : *axes - '0';
    lay_out(from, view);
    while (one_in(&from->in, 12))
        spoil(from, view);
    from->is_heavy |=
        cairn_check_view("", view) == CAIRN_OK && cairn_view_count(view) > MOST_ELEMENTS;
    return one_in(&from->in, 128) ? NULL : view;
}

const cairn_tensor *tensor_or_none(source *from, const char *axes) {
    return below(&from->in, 2) ? NULL : tensor(from, axes);
}

cairn_value value(source *from, const char *axes) {
    if (axes && below(&from->in, 3) < 2)
        return cairn_tensor_value(tensor(from, axes));
    cairn_value number = {.dtype = one_in(&from->in, 4)
                                       ? (cairn_dtype)integer(from, CAIRN_FLOAT64 + 2)
                                       : from->dtype};
    number.real = real(from);
    number.integer = integer(from, 4);
    return number;
}
