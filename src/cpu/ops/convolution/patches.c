#include "cpu/ops/convolution/patches.h"

#include <string.h>

enum {
    WIDTH = CAIRN_CHANNEL_AXIS - 1,
    /* Pixels that are a multiple of this many floats apart would share a few sets of L1. */
    CONFLICTING_PITCH = 128
};

/* One axis of a staged image: `runs` runs of `length` positions. It is one run of all that the
 * windows span, or, where they skip much of that, a run for each tap. */
typedef struct staged_axis {
    int64_t runs, length;
    int64_t first, run_step, step; /* in the input */
    int64_t per_output, per_tap;   /* in staged positions */
} staged_axis;

int64_t cairn_box_count(const int64_t *shape, const int64_t *size) {
    int64_t count = 1;
    for (int axis = 0; axis < CAIRN_CHANNEL_AXIS; axis++)
        count *= cairn_ceil_div(shape[axis], size[axis]);
    return count;
}

cairn_box cairn_box_at(const int64_t *shape, const int64_t *size, int64_t index) {
    cairn_box box;
    for (int axis = WIDTH; axis >= 0; axis--) {
        int64_t count = cairn_ceil_div(shape[axis], size[axis]);
        box.start[axis] = index % count * size[axis];
        box.size[axis] = cairn_min(size[axis], shape[axis] - box.start[axis]);
        index /= count;
    }
    return box;
}

static int64_t first_place(const cairn_tensor *image, const cairn_box *box) {
    int64_t place = 0;
    for (int axis = 0; axis < CAIRN_CHANNEL_AXIS; axis++)
        place += box->start[axis] * image->strides[axis];
    return place;
}

cairn_pixel_list cairn_list_pixels(cairn_pixel *pixels, const cairn_tensor *image,
                                   const cairn_box *box) {
    const int64_t *strides = image->strides;
    const int64_t first = first_place(image, box);
    const int64_t width = box->size[WIDTH];
    const int64_t step = strides[WIDTH];
    int64_t count = 0;
    for (int64_t n = 0; n < box->size[0]; n++) {
        for (int64_t d = 0; d < box->size[1]; d++) {
            for (int64_t h = 0; h < box->size[2]; h++) {
                int64_t row = first + n * strides[0] + d * strides[1] + h * strides[2];
                for (int64_t w = 0; w < width; w++, count++)
                    pixels[count] = (cairn_pixel){row + w * step, count};
            }
        }
    }
    return (cairn_pixel_list){pixels, count};
}

bool cairn_box_as_matrix(const cairn_tensor *image, const cairn_box *box, cairn_matrix *out) {
    int64_t stride = 0;
    int64_t pixels = 1;
    for (int axis = WIDTH; axis >= 0; axis--) {
        if (pixels == 1)
            stride = image->strides[axis];
        else if (box->size[axis] > 1 && image->strides[axis] != stride * pixels)
            return false;
        pixels *= box->size[axis];
    }
    *out = (cairn_matrix){cairn_view_data(image) +
                              first_place(image, box) * cairn_dtype_bytes(image->dtype),
                          image->dtype, stride, image->strides[CAIRN_CHANNEL_AXIS]};
    return true;
}

/* The batch has a window too, of one tap. */
static cairn_window window_of(const cairn_op *op, int axis) {
    return axis > 0 ? op->convolution.windows[axis - 1] : (cairn_window){1, 1, 1, 0};
}

static staged_axis stage_axis(const cairn_op *op, int axis, int64_t start, int64_t size) {
    cairn_window window = window_of(op, axis);
    int64_t first = start * window.stride - window.padding;
    int64_t span = cairn_window_span(window, size);
    if (span <= window.taps * size)
        return (staged_axis){1, span, first, 0, 1, window.stride, window.dilation};
    return (staged_axis){window.taps, size, first, window.dilation, window.stride, 1, size};
}

void cairn_patches_carve(cairn_patches *self, const cairn_op *op, const int64_t *size,
                         int64_t channels, cairn_carver *carver) {
    int64_t pixels = 1;
    for (int axis = 0; axis < CAIRN_CHANNEL_AXIS; axis++) {
        staged_axis own = stage_axis(op, axis, 0, size[axis]);
        pixels *= own.runs * own.length;
    }
    int64_t taps = cairn_convolution_sizes_of(op).taps;
    bool has_blocks = op->convolution.method == CAIRN_WINOGRAD || cairn_runs_in_lanes(op);
    self->op = op;
    self->pitch = has_blocks ? cairn_round_up(channels, CAIRN_CHANNEL_BLOCK) : channels;
    self->pitch += self->pitch % CONFLICTING_PITCH ? 0 : CAIRN_CHANNEL_BLOCK;
    self->rows = cairn_carve(carver, cairn_box_pixels(size), sizeof(int32_t));
    self->steps = cairn_carve(carver, channels * taps, sizeof(int32_t));
    self->taps = cairn_carve(carver, taps, sizeof(int32_t));
    self->pixels.pixels = cairn_carve(carver, pixels, sizeof(cairn_pixel));
    self->staged = cairn_carve(carver, pixels * self->pitch, sizeof(float));
    self->depth = cairn_patch_dtype(op) == CAIRN_BFLOAT16 ? 2 : 1;
    self->words = self->depth > 1 ? cairn_carve(carver, pixels * self->pitch / 2, sizeof(float))
                                  : self->staged;
}

/* Writes the offsets of a grid of four axes, in row-major order. */
static void write_offsets(int32_t *to, const int64_t *sizes, const int64_t *strides) {
    const int64_t width = sizes[WIDTH];
    const int32_t step = (int32_t)strides[WIDTH];
    for (int64_t n = 0; n < sizes[0]; n++) {
        for (int64_t d = 0; d < sizes[1]; d++) {
            for (int64_t h = 0; h < sizes[2]; h++, to += width) {
                int32_t first = (int32_t)(n * strides[0] + d * strides[1] + h * strides[2]);
                for (int32_t w = 0; w < width; w++)
                    to[w] = first + w * step;
            }
        }
    }
}

static void write_steps(const cairn_patches *self, int64_t taps, int64_t channels, int32_t stride) {
    const bool taps_are_inner = self->op->convolution.taps_are_inner && taps > 1;
    const int32_t *offsets = self->taps;
    int32_t *to = self->steps;
    for (int32_t c = 0; taps_are_inner && c < channels; c++, to += taps)
        for (int64_t tap = 0; tap < taps; tap++)
            to[tap] = c * stride + offsets[tap];
    for (int64_t tap = 0; !taps_are_inner && tap < taps; tap++, to += channels)
        for (int32_t c = 0; c < channels; c++)
            to[c] = c * stride + offsets[tap];
}

/* Whole blocks of channels may run into the next pixel, so a line's last is not read in place. */
static int64_t margin_of(const cairn_op *op) {
    return cairn_runs_in_lanes(op) &&
           cairn_op_tensor(op, CAIRN_MATMUL_A)->shape[CAIRN_CHANNEL_AXIS] % CAIRN_CHANNEL_BLOCK;
}

/* Where the windows of a box start, if they meet no padding, and offsets from there fit 32 bits. */
static const char *find_in_place(const cairn_op *op, const cairn_box *box) {
    const cairn_tensor *input = cairn_op_tensor(op, CAIRN_MATMUL_A);
    if (input->dtype != cairn_patch_dtype(op) || op->convolution.method == CAIRN_WINOGRAD ||
        (cairn_runs_in_lanes(op) && !cairn_lanes_read_in_place(op)))
        return NULL;

    int64_t place = 0;
    int64_t reach =
        input->shape[CAIRN_CHANNEL_AXIS] * cairn_abs(input->strides[CAIRN_CHANNEL_AXIS]);
    for (int axis = 0; axis < CAIRN_CHANNEL_AXIS; axis++) {
        cairn_window window = window_of(op, axis);
        int64_t first = box->start[axis] * window.stride - window.padding;
        int64_t span = cairn_window_span(window, box->size[axis]);
        if (first < 0 || first + span + (axis == WIDTH ? margin_of(op) : 0) > input->shape[axis])
            return NULL;
        place += first * input->strides[axis];
        reach += (span - 1) * cairn_abs(input->strides[axis]);
    }
    return reach < INT32_MAX ? cairn_view_data(input) + place * cairn_dtype_bytes(input->dtype)
                             : NULL;
}

cairn_box cairn_patches_interior(const cairn_op *op, cairn_box box) {
    const cairn_tensor *input = cairn_op_tensor(op, CAIRN_MATMUL_A);
    for (int axis = 1; axis < CAIRN_CHANNEL_AXIS; axis++) {
        const cairn_window window = window_of(op, axis);
        const int64_t end = box.start[axis] + box.size[axis];
        const int64_t room = input->shape[axis] - (axis == WIDTH ? margin_of(op) : 0) +
                             window.padding - cairn_window_span(window, 1);
        box.start[axis] =
            cairn_clamp(cairn_ceil_div(window.padding, window.stride), box.start[axis], end);
        box.size[axis] =
            cairn_clamp(room < 0 ? 0 : room / window.stride + 1, box.start[axis], end) -
            box.start[axis];
    }
    return box;
}

static void clear_pixels(const cairn_patches *self, int64_t index, int64_t count) {
    if (count > 0)
        memset(self->staged + index * self->pitch, 0,
               (size_t)(count * self->pitch) * sizeof(float));
}

/* Lists the pixels of the staged image from `index` on, along `axis` and those inside it. Padding
 * is cleared instead. `inner` gives the staged pixels within one position of each axis. */
static void list_staged(cairn_patches *self, const staged_axis *axes, const int64_t *inner,
                        int axis, int64_t place, int64_t index) {
    const cairn_tensor *input = cairn_op_tensor(self->op, CAIRN_MATMUL_A);
    const staged_axis own = axes[axis];
    const int64_t stride = input->strides[axis];
    for (int64_t run = 0; run < own.runs; run++, index += own.length * inner[axis]) {
        int64_t first = own.first + run * own.run_step;
        int64_t begin = cairn_clamp(cairn_ceil_div(-first, own.step), 0, own.length);
        int64_t end =
            cairn_clamp(cairn_ceil_div(input->shape[axis] - first, own.step), begin, own.length);
        clear_pixels(self, index, begin * inner[axis]);
        clear_pixels(self, index + end * inner[axis], (own.length - end) * inner[axis]);
        for (int64_t i = begin; axis < WIDTH && i < end; i++)
            list_staged(self, axes, inner, axis + 1, place + (first + i * own.step) * stride,
                        index + i * inner[axis]);
        cairn_pixel *to = self->pixels.pixels + self->pixels.count;
        for (int64_t i = begin; axis == WIDTH && i < end; i++)
            to[i - begin] = (cairn_pixel){place + (first + i * own.step) * stride, index + i};
        self->pixels.count += axis == WIDTH ? end - begin : 0;
    }
}

void cairn_patches_enter(cairn_patches *self, const cairn_box *box, int64_t channels) {
    const cairn_op *op = self->op;
    const cairn_tensor *input = cairn_op_tensor(op, CAIRN_MATMUL_A);
    staged_axis axes[CAIRN_CHANNEL_AXIS];
    int64_t inner[CAIRN_CHANNEL_AXIS];
    int64_t taps[CAIRN_CHANNEL_AXIS];
    int64_t per_output[CAIRN_CHANNEL_AXIS];
    int64_t per_tap[CAIRN_CHANNEL_AXIS];
    self->in_place = self->depth == 1 ? (const float *)find_in_place(op, box) : NULL;
    self->staged_pixels = 1;
    for (int64_t axis = WIDTH; axis >= 0; axis--) {
        cairn_window window = window_of(op, (int)axis);
        staged_axis own = axes[axis] = stage_axis(op, (int)axis, box->start[axis], box->size[axis]);
        int64_t stride =
            self->in_place ? input->strides[axis] : self->staged_pixels * self->pitch / self->depth;
        taps[axis] = window.taps;
        per_output[axis] =
            box->size[axis] > 1 ? (self->in_place ? window.stride : own.per_output) * stride : 0;
        per_tap[axis] =
            window.taps > 1 ? (self->in_place ? window.dilation : own.per_tap) * stride : 0;
        inner[axis] = self->staged_pixels;
        self->staged_pixels *= own.runs * own.length;
    }
    write_offsets(self->rows, box->size, per_output);
    write_offsets(self->taps, taps, per_tap);
    write_steps(self, cairn_box_pixels(taps), channels / self->depth,
                self->in_place ? (int32_t)input->strides[CAIRN_CHANNEL_AXIS] : 1);
    self->pixels.count = 0;
    if (!self->in_place)
        list_staged(self, axes, inner, 0, 0, 0);
}

cairn_indirect_matrix cairn_patches_read(const cairn_patches *self, int64_t first,
                                         int64_t channels) {
    const cairn_tensor *input = cairn_op_tensor(self->op, CAIRN_MATMUL_A);
    if (self->in_place)
        return (cairn_indirect_matrix){self->in_place + first * input->strides[CAIRN_CHANNEL_AXIS],
                                       self->rows, self->steps};
    if (self->pixels.count > 0)
        cairn_cpu_isa->convolution->gather(self->staged, self->pitch,
                                           cairn_channels_of(input, first, channels), self->pixels);
    if (self->depth > 1) {
        cairn_grid all = cairn_run_of(self->staged_pixels * self->pitch, 1);
        cairn_cpu_isa->transfers->store[CAIRN_BFLOAT16](self->words, self->staged, &all);
    }
    return (cairn_indirect_matrix){self->words, self->rows, self->steps};
}

bool cairn_patches_as_matrix(const cairn_op *op, const cairn_box *box, cairn_matrix *out) {
    const char *first = cairn_convolution_sizes_of(op).taps == 1 ? find_in_place(op, box) : NULL;
    if (!first)
        return false;
    cairn_tensor picked = *cairn_op_tensor(op, CAIRN_MATMUL_A);
    cairn_box whole = {0};
    for (int axis = 0; axis < CAIRN_CHANNEL_AXIS; axis++) {
        whole.size[axis] = box->size[axis];
        picked.strides[axis] *= box->size[axis] > 1 ? window_of(op, axis).stride : 1;
    }
    bool is_matrix = cairn_box_as_matrix(&picked, &whole, out);
    out->data = (char *)first;
    return is_matrix && (out->row_stride == 1 || out->column_stride == 1);
}
