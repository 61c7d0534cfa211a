#include "cpu/weights.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"
#include "memory/pager/pager.h"

enum {
    /* A weight is packed for so many launches in a row that could read it so. Once is not enough: a
     * tied embedding and a prompt before its tokens are such launches too. */
    LEAST_STREAK = 2,
    /* Packing and unpacking cost about as much as packed launches save in this many. */
    REPAYING_STREAK = 64,
    /* After a packing that has not paid, the next one needs a streak this many times as long. */
    BACK_OFF = 4,
    LONGEST_STREAK = 1 << 20
};

/* A row-major [rows, words] matrix that starts `offset` bytes into its buffer. */
typedef struct matrix {
    int64_t offset, rows, words, word_size;
} matrix;

typedef struct cairn_weight {
    matrix wanted;     /* by the streak's launches; it is what is packed, if anything is */
    int streak, wait;  /* launches in a row so far, and those needed */
    int holders;       /* of its present form */
    int plain_waiters; /* no new holder joins the packed form while there are any */
    bool is_changing;
} weight;

/* These guard every weight's record. The lock is released while bytes move. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

/* Word i belongs at i * rows, modulo one less than their number. Each cycle of that permutation is
 * rotated from its least index. */
static void rotate_cycles(char *data, int64_t rows, int64_t columns, size_t word_size) {
    const int64_t last = rows * columns - 1;
    for (int64_t start = 1; start < last; start++) {
        int64_t at = start * rows % last;
        while (at > start)
            at = at * rows % last;
        if (at < start)
            continue;
        char *first = data + (size_t)start * word_size;
        for (at = start * rows % last; at != start; at = at * rows % last) {
            char *other = data + (size_t)at * word_size;
            uint32_t kept = 0;
            memcpy(&kept, other, word_size);
            memcpy(other, first, word_size);
            memcpy(first, &kept, word_size);
        }
    }
}

static void transpose_halves(uint16_t *to, const uint16_t *from, int64_t rows, int64_t columns) {
    enum { BAND = 8 }; /* rows that L1 holds even if they share a set */
    for (int64_t top = 0; top < rows; top += BAND)
        for (int64_t column = 0; column < columns; column++)
            for (int64_t row = top; row < cairn_min(top + BAND, rows); row++)
                to[column * rows + row] = from[row * columns + column];
}

void cairn_transpose_in_place(void *data, int64_t rows, int64_t columns, int word_size,
                              void *scratch) {
    if (!scratch) {
        rotate_cycles(data, rows, columns, (size_t)word_size);
        return;
    }
    memcpy(scratch, data, (size_t)(rows * columns * word_size));
    if (word_size == 2)
        transpose_halves(data, scratch, rows, columns);
    else
        cairn_cpu_isa->transfers->load[CAIRN_FLOAT32](
            data, scratch, &(cairn_grid){columns, rows, 1, columns, rows});
}

typedef struct change {
    char *data;
    matrix matrix;
    bool packs;
    int64_t strip_rows, strips, tasks;
} change;

static void transpose_strips(void *context, int64_t task, int worker) {
    (void)worker;
    const change *self = context;
    const int64_t words = self->matrix.words;
    const int64_t strip_bytes = self->strip_rows * words * self->matrix.word_size;
    void *scratch = malloc((size_t)strip_bytes);
    int64_t end = cairn_task_start(self->strips, task + 1, self->tasks);
    for (int64_t strip = cairn_task_start(self->strips, task, self->tasks); strip < end; strip++) {
        int64_t rows = cairn_min(self->strip_rows, self->matrix.rows - strip * self->strip_rows);
        cairn_transpose_in_place(self->data + strip * strip_bytes, self->packs ? rows : words,
                                 self->packs ? words : rows, (int)self->matrix.word_size, scratch);
    }
    free(scratch);
}

/* Needs the lock, and no holders. */
static void change_form(cairn_buffer *buffer) {
    weight *self = buffer->weight;
    change work = {buffer->data + self->wanted.offset, self->wanted, !buffer->is_packed,
                   .strip_rows = cairn_microkernel_for(CAIRN_FACTORS_FLOAT)->tile_columns};
    work.strips = cairn_ceil_div(work.matrix.rows, work.strip_rows);
    work.tasks = cairn_thread_pool_workers(work.strips);
    self->is_changing = true;
    pthread_mutex_unlock(&lock);
    cairn_thread_pool_run(work.tasks, transpose_strips, &work);
    pthread_mutex_lock(&lock);
    self->is_changing = false;
    buffer->is_packed = work.packs;
    pthread_cond_broadcast(&changed);
}

/* Needs the lock. */
static void make_plain(cairn_buffer *buffer) {
    weight *self = buffer->weight;
    self->plain_waiters++;
    while (self->is_changing || (buffer->is_packed && self->holders > 0))
        pthread_cond_wait(&changed, &lock);
    if (buffer->is_packed) {
        bool has_paid = self->streak - self->wait >= REPAYING_STREAK;
        self->wait = has_paid ? LEAST_STREAK
                              : (int)cairn_min((int64_t)self->wait * BACK_OFF, LONGEST_STREAK);
        change_form(buffer);
    }
    self->plain_waiters--;
}

cairn_status cairn_weight_create(cairn_buffer *buffer) {
    if (buffer->weight)
        return CAIRN_OK;
    weight *self = malloc(sizeof *self);
    if (!self)
        return CAIRN_NO_HEAP("a weight's record");
    *self = (weight){.wait = LEAST_STREAK};
    buffer->weight = self;
    return CAIRN_OK;
}

void cairn_weight_hold_plain(cairn_buffer *buffer) {
    weight *self = buffer->weight;
    pthread_mutex_lock(&lock);
    make_plain(buffer);
    self->streak = 0;
    self->holders++;
    pthread_mutex_unlock(&lock);
}

/* Whether it is one matrix whose columns follow each other, and are whole, aligned words. */
static bool find_matrix(const cairn_tensor *b, int word_size, matrix *out) {
    const int64_t bytes = cairn_dtype_bytes(b->dtype);
    const int64_t k_size = b->shape[b->rank - 2];
    const int64_t columns = b->shape[b->rank - 1];
    for (int axis = 0; axis < b->rank - 2; axis++)
        if (cairn_broadcast_stride(b, b->rank, axis) != 0)
            return false;
    *out = (matrix){b->offset * bytes, columns, k_size * bytes / word_size, word_size};
    return cairn_view_count(b) > 0 && k_size > 1 && columns > 1 && b->strides[b->rank - 2] == 1 &&
           b->strides[b->rank - 1] == k_size && k_size * bytes % word_size == 0 &&
           out->offset % word_size == 0;
}

void cairn_weight_hold_either(const cairn_tensor *b, int word_size) {
    cairn_buffer *buffer = b->buffer;
    weight *self = buffer->weight;
    matrix wanted;
    if (!find_matrix(b, word_size, &wanted) || cairn_pager_is_on()) {
        cairn_weight_hold_plain(buffer);
        return;
    }
    pthread_mutex_lock(&lock);
    while (self->is_changing)
        pthread_cond_wait(&changed, &lock);
    if (self->plain_waiters > 0 || memcmp(&wanted, &self->wanted, sizeof wanted) != 0) {
        make_plain(buffer);
        self->wanted = wanted;
        self->streak = 0;
    }
    self->streak += self->streak < 2 * LONGEST_STREAK;
    if (!buffer->is_packed && self->streak >= self->wait && self->holders == 0 &&
        buffer->opened == 0)
        change_form(buffer);
    self->holders++;
    pthread_mutex_unlock(&lock);
}

void cairn_weight_release(cairn_buffer *buffer) {
    weight *self = buffer->weight;
    pthread_mutex_lock(&lock);
    if (--self->holders == 0 && self->plain_waiters > 0)
        pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

void cairn_weight_unpack(cairn_buffer *buffer) {
    if (!buffer || !buffer->weight)
        return;
    cairn_weight_hold_plain(buffer);
    cairn_weight_release(buffer);
}
