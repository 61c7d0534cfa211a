/* A window slides along one spatial axis of an input, as in convolution and pooling. */
#ifndef CAIRN_IR_WINDOW_H
#define CAIRN_IR_WINDOW_H

#include "ir/view.h"

/* A windowed op's images are [batch, depth, height, width, channels], with any strides. */
enum {
    CAIRN_SPATIAL_AXES = 3,
    CAIRN_CHANNEL_AXIS = 1 + CAIRN_SPATIAL_AXES,
    CAIRN_IMAGE_RANK = CAIRN_CHANNEL_AXIS + 1
};

/* Tap t of output o lies at o * stride - padding + t * dilation in the input, or outside it. The
 * padding may be negative, and the output's size alone says where the last window lies. */
typedef struct cairn_window {
    int64_t taps, stride, dilation, padding;
} cairn_window;

/* From the first tap of `count` consecutive outputs to just past their last. */
static inline int64_t cairn_window_span(cairn_window window, int64_t count) {
    return (count - 1) * window.stride + (window.taps - 1) * window.dilation + 1;
}

/* Narrows the input's `axis` to what `count` outputs from `first` on can reach, and gives their
 * window on that part. */
static inline cairn_window cairn_narrow_to_window(cairn_tensor *input, int axis,
                                                  cairn_window window, int64_t first,
                                                  int64_t count) {
    int64_t from = first * window.stride - window.padding;
    int64_t begin = cairn_clamp(from, 0, input->shape[axis]);
    int64_t end = cairn_clamp(from + cairn_window_span(window, count), begin, input->shape[axis]);
    input->offset += end > begin ? begin * input->strides[axis] : 0;
    input->shape[axis] = end - begin;
    window.padding = begin - from;
    return window;
}

/* A view of [batch, channels, up to three spatial axes] as an image. */
static inline cairn_tensor cairn_as_image(const cairn_tensor *view) {
    cairn_tensor image = *view;
    image.rank = CAIRN_IMAGE_RANK;
    for (int axis = 1; axis < CAIRN_CHANNEL_AXIS; axis++) {
        int own = axis - CAIRN_CHANNEL_AXIS + view->rank;
        image.shape[axis] = own >= 2 ? view->shape[own] : 1;
        image.strides[axis] = own >= 2 ? view->strides[own] : 0;
    }
    image.shape[CAIRN_CHANNEL_AXIS] = view->shape[1];
    image.strides[CAIRN_CHANNEL_AXIS] = view->strides[1];
    return image;
}

#endif
