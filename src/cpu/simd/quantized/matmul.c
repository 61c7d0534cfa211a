/* One thread's product of quantised activations and a packed weight.
 *
 * Each lane sums one output. For each chunk in turn, it takes the codes' exact dot product, scales
 * that and adds it in float32. Every tile keeps this order, so the tiles' shapes change no bit.
 *
 * Few rows are bound by memory, and decode the weight in registers as it streams by. Many rows
 * first unpack a strip of it to bytes and floats, which stays in L1 while the rows pass. */
#include "cpu/simd/gemm/blocks.h"
#include "cpu/simd/quantized/panel.h"

enum {
    /* The panels that one row reads at once. Far-apart streams get more bandwidth than one. */
    STREAMS = VEC_LANES == 16  ? 4
              : VEC_LANES == 8 ? 2
                               : 1,
    FEW_ROWS = 4, /* the height of the other streaming tile */
    STRIP_PANELS = VEC_LANES == 16 ? 2 : 1,
    STRIP_VECTORS = STRIP_PANELS * PANEL_VECTORS,
    STRIP_COLUMNS = STRIP_PANELS * CAIRN_PANEL_ROWS,
    TILE_ROWS = VEC_LANES == 16  ? 6
                : VEC_LANES == 8 ? 4
                                 : 2,
    MOST_VECTORS = 4,
    MOST_ROWS = 6,
    LEAST_ROWS_TO_UNPACK = 33,
    /* An unpacked strip takes half of L1. */
    STRIP_CHUNKS = 28 / STRIP_PANELS,
    /* The sums that are finished together, which repays a call of the epilogue. */
    BLOCK_ROWS = 264,
    BLOCK_COLUMNS = 128,
    BLOCK_PITCH = BLOCK_COLUMNS + LINE_FLOATS,
    STREAMED_COLUMNS = 2048,
    STREAMED_PITCH = STREAMED_COLUMNS + STREAMS * CAIRN_PANEL_ROWS + LINE_FLOATS,
    PREFETCH_BYTES = 6 << 10 /* that are on their way, over all streams */
};

/* What multiplies a chunk's dot products and its activations' sum. With 6 bits, each half of the
 * chunk has a scale. */
typedef struct factors {
    vec scales[2], offset;
} factors;

typedef struct unpacked_chunk {
    vec_bits quads[CAIRN_QUADS][STRIP_VECTORS];
    factors of[STRIP_VECTORS];
} unpacked_chunk;

/* The constants that a tile is specialised for. */
typedef struct tile_kind {
    int rows, vectors, bits;
    bool has_vnni, is_unpacked;
} tile_kind;

typedef struct tile {
    const cairn_activations *rows[MOST_ROWS];
    const char *panels[STREAMS]; /* for a streaming tile */
    const unpacked_chunk *strip; /* for the other */
    int64_t ahead;               /* bytes from what it reads to what it prefetches */
    int64_t chunks;
    cairn_weight_format format;
    cairn_panel_layout layout;
    float *sums;
    int64_t pitch, spacing; /* floats from row to row, and from panel to panel */
    bool continues;         /* the sums hold earlier chunks' */
} tile;

ALWAYS_INLINE vec load_factors(const char *header, int64_t lane, cairn_dtype dtype) {
    if (dtype == CAIRN_FLOAT32) {
        vec factor;
        memcpy(&factor, header + lane * 4, sizeof factor);
        return factor;
    }
    return dtype == CAIRN_BFLOAT16 ? vec_load_as(header + lane * 2, CAIRN_BFLOAT16)
                                   : vec_load_as(header + lane * 2, CAIRN_FLOAT16);
}

ALWAYS_INLINE vec load_subfactors(const char *from) {
    return __builtin_convertvector(vec_load_signed_bytes(from), vec);
}

/* Reads the scales and offsets of the group that the chunk is in. */
ALWAYS_INLINE void read_group(factors *out, const tile *self, chunk_place place, int vectors) {
    UNROLLED for (int64_t j = 0; j < vectors; j++) {
        const char *header = self->panels[j / PANEL_VECTORS] + place.group;
        int64_t lane = j % PANEL_VECTORS * VEC_LANES;
        out[j].scales[0] = load_factors(header, lane, self->format.scale_dtype);
        out[j].offset = self->format.has_offsets ? load_factors(header, CAIRN_PANEL_ROWS + lane,
                                                                self->format.scale_dtype)
                                                 : vec_splat(0);
    }
}

ALWAYS_INLINE factors factors_of_chunk(const factors *group, const tile *self, chunk_place place,
                                       int64_t vector, int bits) {
    const char *header =
        self->panels[vector / PANEL_VECTORS] + place.chunk + vector % PANEL_VECTORS * VEC_LANES;
    factors out = {{group[vector].scales[0], group[vector].scales[0]}, group[vector].offset};
    if (self->format.subgroup) {
        bool has_halves = bits == 6 && self->format.subgroup < CAIRN_CHUNK;
        out.scales[0] *= load_subfactors(header);
        out.scales[1] *= load_subfactors(header + (has_halves ? CAIRN_PANEL_ROWS : 0));
        /* Without offsets this reads codes, and the result goes unused. */
        out.offset *= load_subfactors(header + CAIRN_PANEL_ROWS);
    }
    return out;
}

ALWAYS_INLINE vec_bits load_weights(const tile *self, int64_t chunk, int64_t codes, int64_t quad,
                                    int64_t vector, tile_kind kind) {
    if (kind.is_unpacked)
        return self->strip[chunk].quads[quad][vector];
    return read_quads(self->panels[vector / PANEL_VECTORS] + codes +
                          vector % PANEL_VECTORS * VEC_BYTES,
                      quad, kind.bits);
}

ALWAYS_INLINE vec_bits broadcast_quad(const cairn_activations *from, int64_t quad) {
    uint32_t four;
    memcpy(&four, from->codes + quad * 4, sizeof four);
    return four + (vec_bits){0};
}

/* Adds `count` quads from `first` on. Without VNNI, sums stay in int16 for as many quads as that
 * can hold. Two products of whole bytes overflow it unless the weight's sign moves to the other. */
ALWAYS_INLINE void add_quads(vec_ints dots[MOST_ROWS][MOST_VECTORS], const tile *self,
                             int64_t chunk, int64_t codes, int64_t first, int count,
                             tile_kind kind) {
    const int depth = kind.bits == 8 ? 1 : 8 >> (kind.bits - 4);
    const bool moves_sign = kind.bits == 8 && !kind.has_vnni;
    vec_shorts pairs[MOST_ROWS][MOST_VECTORS];
    UNROLLED for (int step = 0; step < count; step++) {
        vec_bits weights[MOST_VECTORS];
        UNROLLED for (int j = 0; j < kind.vectors; j++) weights[j] =
            load_weights(self, chunk, codes, first + step, j, kind) ^ (moves_sign ? 0x80808080 : 0);
        UNROLLED for (int i = 0; i < kind.rows; i++) {
            vec_bits four = broadcast_quad(self->rows[i] + chunk, first + step);
            UNROLLED for (int j = 0; j < kind.vectors; j++) {
                if (kind.has_vnni) {
                    dots[i][j] = vec_dot_bytes(dots[i][j], weights[j], four);
                    continue;
                }
                vec_shorts pair = moves_sign
                                      ? vec_dot_byte_pairs(vec_flip_bytes(weights[j], weights[j]),
                                                           vec_flip_bytes(four, weights[j]))
                                      : vec_dot_byte_pairs(weights[j], four);
                pairs[i][j] = step % depth == 0 ? pair : pairs[i][j] + pair;
                VEC_KEEP(pairs[i][j]);
                if (step % depth == depth - 1)
                    dots[i][j] += vec_dot_shorts(pairs[i][j], 1 + (vec_shorts){0});
                if (step % depth == depth - 1)
                    VEC_KEEP(dots[i][j]);
            }
        }
    }
}

ALWAYS_INLINE void add_chunk(vec sums[MOST_ROWS][MOST_VECTORS], const tile *self, int64_t chunk,
                             chunk_place place, const factors *group, tile_kind kind) {
    const int parts = kind.bits == 6 ? 2 : 1;
    UNROLLED for (int part = 0; part < parts; part++) {
        const int start = kind.bits == 8 && !kind.has_vnni ? 1 : part;
        vec_ints dots[MOST_ROWS][MOST_VECTORS];
        UNROLLED for (int i = 0; i < kind.rows; i++) {
            UNROLLED for (int j = 0; j < kind.vectors; j++) dots[i][j] =
                self->rows[i][chunk].starts[start] + (vec_ints){0};
        }
        add_quads(dots, self, chunk, place.chunk + self->layout.chunk_header,
                  (int64_t)part * CAIRN_QUADS / 2, CAIRN_QUADS / parts, kind);
        UNROLLED for (int j = 0; j < kind.vectors; j++) {
            const factors own = kind.is_unpacked
                                    ? self->strip[chunk].of[j]
                                    : factors_of_chunk(group, self, place, j, kind.bits);
            UNROLLED for (int i = 0; i < kind.rows; i++) sums[i][j] =
                vec_fma(__builtin_convertvector(dots[i][j], vec),
                        own.scales[part] * self->rows[i][chunk].scale, sums[i][j]);
            if (part == parts - 1 && self->format.has_offsets) {
                UNROLLED for (int i = 0; i < kind.rows; i++) sums[i][j] =
                    vec_fma(own.offset, vec_splat(self->rows[i][chunk].sum), sums[i][j]);
            }
        }
    }
}

ALWAYS_INLINE float *sums_at(const tile *self, int64_t row, int64_t vector) {
    return self->sums + row * self->pitch + vector / PANEL_VECTORS * self->spacing +
           vector % PANEL_VECTORS * VEC_LANES;
}

ALWAYS_INLINE void prefetch_ahead(const tile *self, int64_t chunk, chunk_place place,
                                  tile_kind kind) {
    if (kind.is_unpacked) {
        UNROLLED for (int i = 0; i < kind.rows; i++)
            vec_prefetch_near(self->rows[i] + chunk, self->ahead);
        return;
    }
    UNROLLED for (int j = 0; j < kind.vectors / PANEL_VECTORS; j++) {
        UNROLLED for (int64_t line = 0; line <= kind.bits; line++)
            vec_prefetch_near(self->panels[j] + place.chunk, self->ahead + line * CAIRN_CACHE_LINE);
    }
}

ALWAYS_INLINE void multiply_tile(const tile *self, tile_kind kind) {
    vec sums[MOST_ROWS][MOST_VECTORS];
    UNROLLED for (int i = 0; i < kind.rows; i++) {
        UNROLLED for (int j = 0; j < kind.vectors; j++) sums[i][j] =
            kind.is_unpacked && self->continues ? vec_load(sums_at(self, i, j)) : vec_splat(0);
    }
    factors group[MOST_VECTORS] = {0};
    chunk_place place = {0, self->layout.group_header, self->layout.chunks_per_group};
    for (int64_t chunk = 0; chunk < self->chunks; chunk++, next_chunk(&place, &self->layout)) {
        if (self->ahead)
            prefetch_ahead(self, chunk, place, kind);
        if (!kind.is_unpacked && place.left == self->layout.chunks_per_group)
            read_group(group, self, place, kind.vectors);
        add_chunk(sums, self, chunk, place, group, kind);
    }
    UNROLLED for (int i = 0; i < kind.rows; i++) {
        UNROLLED for (int j = 0; j < kind.vectors; j++) vec_store(sums_at(self, i, j), sums[i][j]);
    }
}

/* The tiles for one number of bits. */
typedef struct tiles {
    void (*one_row)(const tile *self), (*two_rows)(const tile *self), (*few_rows)(const tile *self);
    void (*unpacked)(const tile *self);
} tiles;

#define DEFINE_TILE(name, ...)                                                                     \
    static void name(const tile *self) {                                                           \
        multiply_tile(self, (tile_kind){__VA_ARGS__});                                             \
    }
#define DEFINE_TILES(name, bits, has_vnni)                                                         \
    DEFINE_TILE(name##_one_row, 1, MOST_VECTORS, bits, has_vnni, false)                            \
    DEFINE_TILE(name##_two_rows, 2, STRIP_VECTORS, bits, has_vnni, false)                          \
    DEFINE_TILE(name##_few_rows, FEW_ROWS, STRIP_VECTORS, bits, has_vnni, false)                   \
    DEFINE_TILE(name##_unpacked, TILE_ROWS, STRIP_VECTORS, bits, has_vnni, true)                   \
    static const tiles name = {name##_one_row, name##_two_rows, name##_few_rows, name##_unpacked};

static tile start_tile(const cairn_gemm *gemm, int64_t pitch) {
    return (tile){.chunks = cairn_ceil_div(gemm->k_size, CAIRN_CHUNK),
                  .format = *gemm->format,
                  .layout = cairn_layout_of(gemm->format),
                  .pitch = pitch,
                  .spacing = CAIRN_PANEL_ROWS};
}

/* A tile that reaches past the last row or panel repeats it, and those sums go unread. */
static void set_rows(tile *self, const cairn_gemm *gemm, int64_t top, int64_t chunk) {
    for (int64_t i = 0; i < MOST_ROWS; i++)
        self->rows[i] = (const cairn_activations *)cairn_matrix_from(
                            gemm->a, cairn_min(top + i, gemm->rows - 1), 0)
                            .data +
                        chunk;
}

static const char *panel_at(const cairn_gemm *gemm, int64_t column) {
    return gemm->b.data +
           cairn_min(column, gemm->columns - 1) / CAIRN_PANEL_ROWS * gemm->b.row_stride;
}

static void multiply_streaming(const cairn_gemm *gemm, const tiles *own, float *sums) {
    const int64_t streams = gemm->rows == 1 ? STREAMS : STRIP_PANELS;
    tile work = start_tile(gemm, STREAMED_PITCH);
    for (int64_t left = 0; left < gemm->columns; left += STREAMED_COLUMNS) {
        int64_t columns = cairn_min(STREAMED_COLUMNS, gemm->columns - left);
        work.spacing = cairn_round_up(cairn_ceil_div(columns, streams), CAIRN_PANEL_ROWS);
        for (int64_t first = 0; first < work.spacing; first += CAIRN_PANEL_ROWS) {
            for (int64_t j = 0; j < streams; j++)
                work.panels[j] =
                    panel_at(gemm, left + cairn_min(first + j * work.spacing, columns - 1));
            for (int64_t top = 0; top < gemm->rows; top += FEW_ROWS) {
                set_rows(&work, gemm, top, 0);
                work.sums = sums + top * work.pitch + first;
                /* A second pass over these panels fetches the next ones. */
                work.ahead = gemm->rows <= FEW_ROWS ? PREFETCH_BYTES / streams
                             : top == FEW_ROWS      ? gemm->b.row_stride
                                                    : 0;
                (gemm->rows == 1         ? own->one_row
                 : gemm->rows - top <= 2 ? own->two_rows
                                         : own->few_rows)(&work);
            }
        }
        ISA(finish_block)(gemm, 0, left, sums, work.pitch, gemm->rows, columns);
    }
}

ALWAYS_INLINE void unpack(unpacked_chunk *strip, const tile *self, int64_t first_chunk, int bits) {
    const tile_kind kind = {.bits = bits};
    const cairn_panel_layout *layout = &self->layout;
    chunk_place place = place_of_chunk(layout, first_chunk);
    for (int64_t chunk = 0; chunk < self->chunks; chunk++, next_chunk(&place, layout)) {
        factors group[STRIP_VECTORS];
        read_group(group, self, place, STRIP_VECTORS);
        for (int64_t j = 0; j < STRIP_VECTORS; j++) {
            UNROLLED for (int quad = 0; quad < CAIRN_QUADS; quad++) strip[chunk].quads[quad][j] =
                load_weights(self, chunk, place.chunk + layout->chunk_header, quad, j, kind);
            strip[chunk].of[j] = factors_of_chunk(group, self, place, j, bits);
        }
    }
}

/* Prefetches share `index` of `count` of the `size` bytes at `start` in each of a strip's panels.
 */
static void prefetch_share(const tile *self, int64_t start, int64_t size, int64_t index,
                           int64_t count) {
    const int64_t share = cairn_round_up(cairn_ceil_div(size, count), CAIRN_CACHE_LINE);
    for (int64_t at = index * share; at < (index + 1) * share; at += CAIRN_CACHE_LINE)
        UNROLLED for (int j = 0; j < STRIP_PANELS; j++) vec_prefetch(self->panels[j], start + at);
}

static void prefetch_output(const cairn_gemm *gemm, int64_t top, int64_t left) {
    const int64_t bytes = float_bytes(gemm->out.dtype);
    const char *corner = cairn_matrix_from(gemm->out, top, left).data;
    for (int64_t at = 0; at < STRIP_COLUMNS * bytes; at += CAIRN_CACHE_LINE)
        UNROLLED for (int64_t i = 0; i < TILE_ROWS; i++)
            vec_prefetch(corner, i * gemm->out.row_stride * bytes + at);
}

/* While the rows pass one span of K, the next span and the output come in from memory. */
static void multiply_strip(const cairn_gemm *gemm, const tiles *own, int64_t top, int64_t rows,
                           int64_t left, unpacked_chunk *strip, float *sums) {
    tile work = start_tile(gemm, BLOCK_PITCH);
    const int64_t chunks = work.chunks;
    const int64_t span = cairn_ceil_div(chunks, cairn_ceil_div(chunks, STRIP_CHUNKS));
    const int64_t span_bytes = place_of_chunk(&work.layout, span).chunk;
    const int64_t tile_count = cairn_ceil_div(rows, TILE_ROWS);
    work.strip = strip;
    work.ahead = TILE_ROWS * gemm->a.row_stride * 4;
    for (int64_t j = 0; j < STRIP_PANELS; j++)
        work.panels[j] = panel_at(gemm, left + j * CAIRN_PANEL_ROWS);
    for (int64_t chunk = 0; chunk < chunks; chunk += span) {
        const bool is_last = chunk + span >= chunks;
        const int64_t next = is_last ? STRIP_PANELS * gemm->b.row_stride
                                     : place_of_chunk(&work.layout, chunk + span).chunk;
        work.chunks = cairn_min(span, chunks - chunk);
        work.continues = chunk > 0;
        WITH_BITS(gemm->format->bits, unpack, strip, &work, chunk);
        for (int64_t index = 0; index < tile_count; index++) {
            const int64_t row = index * TILE_ROWS;
            prefetch_share(&work, next, span_bytes, index, tile_count);
            if (is_last)
                prefetch_output(gemm, top + row, left);
            set_rows(&work, gemm, top + row, chunk);
            work.sums = sums + row * work.pitch;
            own->unpacked(&work);
        }
    }
}

static void multiply_unpacking(const cairn_gemm *gemm, const tiles *own, unpacked_chunk *strip) {
    float *sums = (float *)(strip + STRIP_CHUNKS);
    const int64_t height = cairn_round_up(
        cairn_ceil_div(gemm->rows, cairn_ceil_div(gemm->rows, BLOCK_ROWS)), TILE_ROWS);
    for (int64_t top = 0; top < gemm->rows; top += height) {
        int64_t rows = cairn_min(height, gemm->rows - top);
        for (int64_t left = 0; left < gemm->columns; left += BLOCK_COLUMNS) {
            int64_t columns = cairn_min(BLOCK_COLUMNS, gemm->columns - left);
            for (int64_t j = 0; j < columns; j += STRIP_COLUMNS)
                multiply_strip(gemm, own, top, rows, left + j, strip, sums + j);
            ISA(finish_block)(gemm, top, left, sums, BLOCK_PITCH, rows, columns);
        }
    }
}

static size_t scratch_size(int64_t rows, int64_t columns, int64_t k_size) {
    (void)columns, (void)k_size;
    int64_t streamed = cairn_round_up(cairn_min(rows, LEAST_ROWS_TO_UNPACK - 1), FEW_ROWS) *
                       STREAMED_PITCH * (int64_t)sizeof(float);
    int64_t unpacked = STRIP_CHUNKS * (int64_t)sizeof(unpacked_chunk) +
                       cairn_round_up(cairn_min(rows, BLOCK_ROWS), TILE_ROWS) * BLOCK_PITCH *
                           (int64_t)sizeof(float);
    return (size_t)cairn_round_up(cairn_max(streamed, rows < LEAST_ROWS_TO_UNPACK ? 0 : unpacked),
                                  CAIRN_CACHE_LINE);
}

static void multiply(const cairn_gemm *gemm, const tiles *const by_bits[], void *scratch) {
    const tiles *own = by_bits[gemm->format->bits];
    if (gemm->rows < LEAST_ROWS_TO_UNPACK)
        multiply_streaming(gemm, own, scratch);
    else
        multiply_unpacking(gemm, own, scratch);
}

#define DEFINE_MICROKERNEL(name, text, needs)                                                      \
    DEFINE_TILES(name##_4, 4, (needs) != 0)                                                        \
    DEFINE_TILES(name##_5, 5, (needs) != 0)                                                        \
    DEFINE_TILES(name##_6, 6, (needs) != 0)                                                        \
    DEFINE_TILES(name##_8, 8, (needs) != 0)                                                        \
    static void name(const cairn_gemm *gemm, void *scratch) {                                      \
        multiply(gemm,                                                                             \
                 (const tiles *const[]){[4] = &name##_4, &name##_5, &name##_6, [8] = &name##_8},   \
                 scratch);                                                                         \
    }                                                                                              \
    const cairn_microkernel ISA(name) = {text,      CAIRN_FACTORS_QUANTIZED,    needs,             \
                                         TILE_ROWS, STREAMS * CAIRN_PANEL_ROWS, scratch_size,      \
                                         name};

DEFINE_MICROKERNEL(quantized_pairs, "quantised, byte pairs", 0)
#ifdef VEC_VNNI
DEFINE_MICROKERNEL(quantized_vnni, "quantised, VNNI", VEC_VNNI)
#endif
