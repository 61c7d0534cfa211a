/* The packed forms of quantised weights and activations. docs/quantization.md describes a weight's,
 * which is a stored format. */
#ifndef CAIRN_IR_QUANTIZED_H
#define CAIRN_IR_QUANTIZED_H

#include "ir/op.h"

enum {
    CAIRN_PANEL_ROWS = 16,
    CAIRN_CHUNK = 32, /* columns */
    /* A quad is four columns of a panel, a byte each: one operand of a dot instruction. */
    CAIRN_QUADS = CAIRN_CHUNK / 4,
    CAIRN_QUAD_BYTES = CAIRN_PANEL_ROWS * 4,
    CAIRN_MAX_QUANTIZED_COLUMNS = 1 << 24
};

/* A chunk of a row of activations, prepared for one format of weights. */
typedef struct cairn_activations {
    int8_t codes[CAIRN_CHUNK]; /* -127 to 127 */
    float scale;
    float sum; /* of the values that the codes stand for, which a weight's offset multiplies */
    /* Where an integer sum starts, so that it takes the weights' zero point off. With 6 bits there
     * is one for each half of the chunk. With 8, the second is for weights read as signed. */
    int32_t starts[2];
} cairn_activations;

/* Sizes in bytes. A panel is a list of groups; a group is a header and its chunks; and a chunk is a
 * header and its codes. */
typedef struct cairn_panel_layout {
    int64_t group_header, chunk_header, chunk;
    int64_t chunks_per_group;
} cairn_panel_layout;

static inline cairn_panel_layout cairn_layout_of(const cairn_weight_format *format) {
    int64_t lists = format->has_offsets ? 2 : 1;
    int64_t chunk_header =
        format->subgroup ? lists * CAIRN_PANEL_ROWS * CAIRN_CHUNK / format->subgroup : 0;
    return (cairn_panel_layout){
        lists * CAIRN_PANEL_ROWS * cairn_dtype_bytes(format->scale_dtype), chunk_header,
        chunk_header + (int64_t)format->bits * CAIRN_QUAD_BYTES, format->group / CAIRN_CHUNK};
}

static inline int64_t cairn_panel_bytes(const cairn_weight_format *format, int64_t columns) {
    cairn_panel_layout layout = cairn_layout_of(format);
    return cairn_ceil_div(columns, format->group) * layout.group_header +
           cairn_ceil_div(columns, CAIRN_CHUNK) * layout.chunk;
}

/* The int32 words of a row of activations. */
static inline int64_t cairn_activation_words(int64_t columns) {
    return cairn_ceil_div(columns, CAIRN_CHUNK) * (int64_t)(sizeof(cairn_activations) / 4);
}

static inline int cairn_zero_point(const cairn_weight_format *format) {
    return format->has_offsets ? 0 : 1 << (format->bits - 1);
}

cairn_status cairn_check_weight_format(const char *name, const cairn_weight_format *format,
                                       int64_t rows, int64_t columns);

/* Checks that `packed` can be a weight of this format and size. */
cairn_status cairn_check_packed(const char *name, const cairn_tensor *packed,
                                const cairn_weight_format *format, int64_t rows, int64_t columns);

#endif
