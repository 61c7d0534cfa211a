/* This runs on I/O threads beside a model's own work, so each type gets a loop of its own, which
 * moves eight codes at a time. */
#include "gguf/repack.h"

ALWAYS_INLINE void put_quad(char *codes, int64_t line, uint64_t four) {
    uint32_t word = (uint32_t)four;
    memcpy(codes + line * CAIRN_QUAD_BYTES, &word, sizeof word);
}

/* A word holds two quads. This lays the second over the first, `shift` bits up in each byte. */
ALWAYS_INLINE uint64_t overlaid(uint64_t quads, int shift) {
    return quads | quads >> (32 - shift);
}

/* `codes` is the row's place in the chunk's first line. */
ALWAYS_INLINE void put_codes(char *codes, const uint64_t *words, int bits) {
    if (bits == 8) {
        for (int64_t quad = 0; quad < CAIRN_QUADS; quad++)
            put_quad(codes, quad, words[quad / 2] >> (quad % 2 * 32));
        return;
    }
    uint64_t high[CHUNK_WORDS];
    for (int64_t i = 0; i < CHUNK_WORDS; i++) {
        put_quad(codes, i, overlaid(words[i] & EACH_BYTE(15), 4));
        high[i] = words[i] >> 4 & EACH_BYTE(3);
    }
    if (bits == 5)
        put_quad(codes, 4, overlaid(high[0] | high[1] << 2 | high[2] << 4 | high[3] << 6, 1));
    for (int64_t i = 0; bits == 6 && i < 2; i++)
        put_quad(codes, 4 + i, overlaid(high[2 * i] | high[2 * i + 1] << 4, 2));
}

ALWAYS_INLINE void put_subfactors(char *header, const cairn_gguf_chunk *chunk,
                                  const cairn_weight_format *format) {
    if (!format->subgroup)
        return;
    header[0] = (char)chunk->subscales[0];
    if (format->has_offsets)
        header[CAIRN_PANEL_ROWS] = (char)chunk->suboffsets[0];
    else if (format->subgroup < CAIRN_CHUNK)
        header[CAIRN_PANEL_ROWS] = (char)chunk->subscales[1];
}

ALWAYS_INLINE bool put_half(char *to, uint16_t half) {
    memcpy(to, &half, sizeof half);
    return (half & 0x7C00) != 0x7C00;
}

ALWAYS_INLINE int repack_as(cairn_gguf_type type, const cairn_gguf_packing *packing,
                            const uint8_t *const *rows, int count, char *to) {
    const cairn_weight_format *format = &cairn_gguf_blocks[type].format;
    const cairn_panel_layout layout = cairn_layout_of(format);
    const int64_t *order = packing->column_order;
    for (int64_t left = 0; left < packing->columns; left += CAIRN_CHUNK) {
        const uint32_t number = (uint32_t)(order ? order[left] : left) / CAIRN_CHUNK;
        /* A group's size is a power of two. */
        const bool starts_group = format->group == CAIRN_CHUNK || !(left & (packing->group - 1));
        char *header = to;
        to += starts_group ? layout.group_header : 0;
        for (int64_t row = 0; row < count; row++) {
            const cairn_gguf_chunk chunk = cairn_gguf_decode(type, rows[row], number);
            if (starts_group && !put_half(header + 2 * row, chunk.scale))
                return (int)row;
            if (starts_group && format->has_offsets &&
                !put_half(header + 2 * (CAIRN_PANEL_ROWS + row), chunk.offset))
                return (int)row;
            put_subfactors(to + row, &chunk, format);
            put_codes(to + layout.chunk_header + 4 * row, chunk.codes, format->bits);
        }
        to += layout.chunk;
    }
    return -1;
}

int cairn_gguf_repack(const cairn_gguf_packing *packing, const uint8_t *const *rows, int count,
                      char *panel) {
    if (count < CAIRN_PANEL_ROWS) {
        cairn_weight_format format = cairn_gguf_blocks[packing->type].format;
        format.group = packing->group;
        memset(panel, 0, (size_t)cairn_panel_bytes(&format, packing->columns));
    }
    switch (packing->type) {
    case GGUF_Q4_0:
        return repack_as(GGUF_Q4_0, packing, rows, count, panel);
    case GGUF_Q4_1:
        return repack_as(GGUF_Q4_1, packing, rows, count, panel);
    case GGUF_Q5_0:
        return repack_as(GGUF_Q5_0, packing, rows, count, panel);
    case GGUF_Q5_1:
        return repack_as(GGUF_Q5_1, packing, rows, count, panel);
    case GGUF_Q8_0:
        return repack_as(GGUF_Q8_0, packing, rows, count, panel);
    case GGUF_Q4_K:
        return repack_as(GGUF_Q4_K, packing, rows, count, panel);
    case GGUF_Q5_K:
        return repack_as(GGUF_Q5_K, packing, rows, count, panel);
    default:
        return repack_as(GGUF_Q6_K, packing, rows, count, panel);
    }
}
