#include "gguf/rows.h"

#include <inttypes.h>
#include <stdlib.h>

#include "gguf/blocks.h"
#include "memory/bounce.h"
#include "memory/origins/user_file.h"
#include "memory/stores/store.h"

/* A read this long is widened to whole units of direct I/O, which need no copy. */
enum { LONG_READ = 16 * CAIRN_IO_UNIT };

bool cairn_gguf_can_widen(int type) {
    return type >= 0 && type < GGUF_TYPE_COUNT && cairn_gguf_blocks[type].bytes > 0;
}

static int64_t row_bytes_of(const cairn_gguf_tensor *tensor, const cairn_gguf_source *source) {
    return cairn_gguf_row_bytes((cairn_gguf_type)source->type, tensor->columns);
}

static cairn_status check_source(const cairn_gguf_tensor *tensor, const cairn_gguf_source *source,
                                 const cairn_origin *file) {
    CAIRN_REQUIRE_POINTER(source->name);
    CAIRN_REQUIRE(cairn_gguf_can_widen(source->type), "%s: the tensor %s has the unknown type %d",
                  tensor->path, source->name, source->type);
    CAIRN_REQUIRE(tensor->columns % cairn_gguf_blocks[source->type].format.group == 0 &&
                      source->rows > 0 && source->rows <= CAIRN_MAX_ELEMENTS / tensor->columns,
                  "%s: the tensor %s cannot have %" PRId64 " rows of %" PRId64 " columns",
                  tensor->path, source->name, source->rows, tensor->columns);
    return cairn_user_file_check_range(file, source->start,
                                       source->rows * row_bytes_of(tensor, source));
}

static cairn_status check_runs(const cairn_gguf_tensor *tensor, int64_t numbers) {
    const int64_t rows = tensor->matrices * tensor->rows;
    CAIRN_REQUIRE(tensor->runs && tensor->run_count > 0 && tensor->runs[0].first == 0,
                  "%s: a tensor's runs should start at its first row", tensor->path);
    for (int64_t i = 0; i < tensor->run_count; i++) {
        const cairn_gguf_run *run = &tensor->runs[i];
        const int64_t end = i + 1 < tensor->run_count ? run[1].first : rows;
        int64_t span = 0;
        CAIRN_REQUIRE(run->first < end && run->number >= 0 && run->number < numbers &&
                          !__builtin_mul_overflow(end - run->first - 1, run->step, &span) &&
                          span >= -run->number && span < numbers - run->number,
                      "%s: the run from row %" PRId64 " is empty, or leaves the tensor %s",
                      tensor->path, run->first, tensor->sources[0].name);
    }
    return CAIRN_OK;
}

cairn_status cairn_gguf_check_tensor(const cairn_gguf_tensor *tensor, const cairn_origin *file) {
    CAIRN_REQUIRE(tensor->sources && tensor->source_count > 0, "%s: a tensor needs a source",
                  tensor->path);
    CAIRN_REQUIRE(tensor->matrices > 0 && tensor->rows > 0 && tensor->columns > 0 &&
                      tensor->columns <= CAIRN_MAX_QUANTIZED_COLUMNS &&
                      tensor->rows <= CAIRN_MAX_ELEMENTS / tensor->columns / tensor->matrices,
                  "%s: a tensor cannot have %" PRId64 " matrices of %" PRId64 " by %" PRId64,
                  tensor->path, tensor->matrices, tensor->rows, tensor->columns);
    int64_t numbers = 0;
    for (int i = 0; i < tensor->source_count; i++) {
        CAIRN_TRY(check_source(tensor, &tensor->sources[i], file));
        numbers = cairn_min(numbers + tensor->sources[i].rows, CAIRN_MAX_ELEMENTS);
    }
    for (int64_t i = 0; tensor->column_order && i < tensor->columns; i++)
        CAIRN_REQUIRE(tensor->column_order[i] >= 0 && tensor->column_order[i] < tensor->columns,
                      "%s: the tensor %s has no column %" PRId64, tensor->path,
                      tensor->sources[0].name, tensor->column_order[i]);
    return check_runs(tensor, numbers);
}

/* Also gives the row's number within the source. */
static const cairn_gguf_source *find_row(const cairn_gguf_tensor *tensor, int64_t row,
                                         int64_t *number) {
    const cairn_gguf_run *run = tensor->runs;
    for (int64_t left = tensor->run_count; left > 1; left -= left / 2)
        run += run[left / 2].first <= row ? left / 2 : 0;
    *number = run->number + (row - run->first) * run->step;
    const cairn_gguf_source *source = tensor->sources;
    for (; *number >= source->rows; source++)
        *number -= source->rows;
    return source;
}

const cairn_gguf_source *cairn_gguf_source_of(const cairn_gguf_tensor *tensor, int64_t row) {
    int64_t number;
    return find_row(tensor, row, &number);
}

typedef struct place {
    int64_t begin, end; /* in the file */
    int64_t row;        /* in the batch */
} place;

static int by_begin(const void *one, const void *other) {
    const int64_t a = ((const place *)one)->begin;
    const int64_t b = ((const place *)other)->begin;
    return (a > b) - (a < b);
}

/* In the file's order. */
static void find_places(const cairn_gguf_tensor *tensor, int64_t first, int64_t count,
                        place *places) {
    bool is_sorted = true;
    for (int64_t i = 0; i < count; i++) {
        int64_t number;
        const cairn_gguf_source *source = find_row(tensor, first + i, &number);
        const int64_t size = row_bytes_of(tensor, source);
        places[i] = (place){source->start + number * size, source->start + (number + 1) * size, i};
        is_sorted &= i == 0 || places[i - 1].begin <= places[i].begin;
    }
    if (!is_sorted)
        qsort(places, (size_t)count, sizeof *places, by_begin);
}

/* Walks through the reads that a batch takes. */
typedef struct walk {
    const place *next, *end;
    int64_t limit;     /* the file is at least this long */
    cairn_extent read; /* the latest, which has the places before `next` */
    int64_t at;        /* where that goes in the batch's memory */
} walk;

/* A read goes through gaps of a row, since a model may want every other row of a head. */
static bool next_read(walk *self) {
    self->at += self->read.end - self->read.begin;
    if (self->next == self->end)
        return false;
    cairn_extent read = {self->next->begin, self->next->end};
    for (; self->next < self->end; self->next++) {
        if (self->next->begin - read.end > self->next->end - self->next->begin)
            break;
        read.end = cairn_max(read.end, self->next->end);
    }
    if (read.end - read.begin >= LONG_READ) {
        read.begin -= read.begin % CAIRN_IO_UNIT;
        read.end = cairn_min(cairn_round_up(read.end, CAIRN_IO_UNIT), self->limit);
        self->at = cairn_round_up(self->at, CAIRN_IO_UNIT);
    }
    self->read = read;
    return true;
}

static cairn_status read_places(const cairn_gguf_tensor *tensor, cairn_origin *file,
                                const place *places, int64_t count, cairn_gguf_batch *batch) {
    walk reads = {.next = places, .end = places + count};
    for (int i = 0; i < tensor->source_count; i++) {
        const cairn_gguf_source *source = &tensor->sources[i];
        reads.limit =
            cairn_max(reads.limit, source->start + source->rows * row_bytes_of(tensor, source));
    }
    walk all = reads;
    while (next_read(&all))
        continue;
    if ((size_t)all.at <= CAIRN_BOUNCE_SIZE)
        CAIRN_TRY(cairn_bounce_take(&batch->bounce));
    else
        batch->allocated = malloc((size_t)all.at);
    char *memory = batch->bounce ? batch->bounce : batch->allocated;
    if (!memory)
        return CAIRN_NO_HEAP("a GGUF file's rows");
    while (next_read(&reads)) {
        char *to = memory + reads.at;
        CAIRN_TRY(file->read(file, reads.read.begin, reads.read.end - reads.read.begin, to));
        for (; places < reads.next; places++)
            batch->rows[places->row] = (uint8_t *)to + (places->begin - reads.read.begin);
    }
    return CAIRN_OK;
}

cairn_status cairn_gguf_read_rows(const cairn_gguf_tensor *tensor, cairn_origin *file,
                                  int64_t first, int64_t count, cairn_gguf_batch *out) {
    *out = (cairn_gguf_batch){.rows = malloc((size_t)count * sizeof *out->rows)};
    place *places = out->rows ? calloc((size_t)count, sizeof *places) : NULL;
    if (!places)
        return CAIRN_NO_HEAP("a GGUF file's rows");
    find_places(tensor, first, count, places);
    cairn_status status = read_places(tensor, file, places, count, out);
    free(places);
    return status;
}

void cairn_gguf_release_batch(cairn_gguf_batch *batch) {
    free(batch->rows);
    free(batch->allocated);
    cairn_bounce_give_back(batch->bounce);
}
