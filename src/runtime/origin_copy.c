#include "runtime/origin_copy.h"

#include "base/mappings.h"
#include "cairn/host.h"
#include "graph/recorder.h"
#include "graph/sanitizing.h"
#include "ir/footprint.h"
#include "memory/origins/user_file.h"
#include "memory/pager/budget.h"
#include "runtime/from_origin.h"
#include "runtime/widening.h"

/* Each stretch is a read of its own, every time that it is loaded. A small buffer would be one
 * anyway, and copying it would fault in up to 2 MiB of its mapping. The smallest are seldom
 * weights, and are spared the search for a file. */
enum { LEAST_STRETCH = 64 << 10, LEAST_BUFFER = 128 };

/* With no budget, the search for a file should take less time than the copy. */
enum { LEAST_UNBUDGETED_BYTES = 512 << 10 };

/* A copy, as **stretches** of elements that are contiguous on both sides. */
typedef struct copy {
    const cairn_tensor *out, *input;
    int64_t length;
    bool is_inner[CAIRN_MAX_RANK]; /* the axis runs within a stretch */
    cairn_origin *file;            /* NULL unless the input is mapped */
    int64_t shift;                 /* from a byte of its buffer to that of the file */
    cairn_run_list runs;
} copy;

static int64_t input_stride(const copy *self, int axis) {
    return cairn_broadcast_stride(self->input, self->out->rank, axis);
}

static void find_stretches(copy *self) {
    const cairn_tensor *out = self->out;
    self->length = 1;
    for (int axis = 0; axis < out->rank; axis++) {
        if (self->is_inner[axis] || out->shape[axis] == 1 || out->strides[axis] != self->length ||
            input_stride(self, axis) != self->length)
            continue;
        self->is_inner[axis] = true;
        self->length *= out->shape[axis];
        axis = -1;
    }
}

/* Narrowed values are left to be spilled, where each load then moves half the bytes. */
static bool may_keep_origins(copy *self) {
    const cairn_tensor *out = self->out;
    const cairn_tensor *input = self->input;
    const int64_t count = cairn_view_count(out);
    const int64_t bytes = cairn_dtype_bytes(out->dtype);
    if (count * bytes < LEAST_BUFFER || count != cairn_view_count(input) ||
        out->buffer->home != CAIRN_HOME_DEVICE || out->buffer == input->buffer ||
        (out->dtype != input->dtype &&
         !(out->dtype == CAIRN_FLOAT32 && cairn_dtype_is_16_bit_float(input->dtype))))
        return false;
    find_stretches(self);
    const cairn_footprint print = cairn_footprint_of(out);
    for (int64_t axis = 0, reach = print.run; axis < print.rank; axis++) {
        if (print.steps[axis] < reach) /* the output may overlap itself */
            return false;
        reach += (print.repeats[axis] - 1) * print.steps[axis];
    }
    return cairn_check_writable("copy", out) == CAIRN_OK &&
           (self->length * bytes >= LEAST_STRETCH ||
            (self->length == count && cairn_view_fills_buffer(out)));
}

static bool open_mapped_file(copy *self) {
    const cairn_extent extent = cairn_view_extent(self->input);
    const int64_t size = extent.end - extent.begin;
    cairn_mapped_file mapped;
    if (!cairn_find_mapped_file(self->input->buffer->data + extent.begin, (size_t)size, &mapped) ||
        cairn_user_file_open(mapped.path, &self->file) != CAIRN_OK)
        return false;
    self->shift = mapped.offset - extent.begin;
    return cairn_user_file_inode(self->file) == mapped.inode &&
           cairn_user_file_check_range(self->file, mapped.offset, size) == CAIRN_OK;
}

/* Paused work would make the wait fail, where a plain copy is simply queued behind it. */
static bool seems_to_lie_in_files(copy *self, cairn_stream *stream) {
    const cairn_tensor *input = self->input;
    if (input->buffer->home == CAIRN_HOME_CALLER)
        return open_mapped_file(self);
    return cairn_claim_origins(input->buffer, (size_t)(cairn_view_count(input) *
                                                       cairn_dtype_bytes(input->dtype))) &&
           cairn_queue_check_pause(stream->queue) == CAIRN_OK;
}

/* `run` counts the input's bytes from the stretch's start, which is byte `at` of the output. */
static cairn_status add_run(copy *self, cairn_run run, int64_t at) {
    if (self->out->dtype == self->input->dtype) {
        run.at += at;
        return cairn_run_list_add(&self->runs, run);
    }
    if (run.size % 2 != 0)
        return CAIRN_FAIL(CAIRN_UNSUPPORTED, "an element lies in two origins");
    cairn_origin *widened = NULL;
    CAIRN_TRY(cairn_widen_origin(run.origin, run.offset, self->input->dtype, &widened));
    cairn_status status =
        cairn_run_list_add(&self->runs, (cairn_run){at + 2 * run.at, 2 * run.size, widened, 0});
    cairn_origin_drop(widened);
    return status;
}

/* `to` and `from` are the offsets of the stretch's first element. */
static cairn_status add_stretch(copy *self, int64_t to, int64_t from) {
    const int64_t bytes = cairn_dtype_bytes(self->input->dtype);
    const cairn_extent source = {from * bytes, (from + self->length) * bytes};
    const int64_t at = to * cairn_dtype_bytes(self->out->dtype);
    if (self->file)
        return add_run(
            self, (cairn_run){0, self->length * bytes, self->file, source.begin + self->shift}, at);
    cairn_run_list found = {0};
    cairn_status status = cairn_find_runs(self->input->buffer, source, &found);
    for (int i = 0; status == CAIRN_OK && i < found.count; i++)
        status = add_run(self, found.runs[i], at);
    cairn_run_list_clear(&found);
    return status;
}

static cairn_status add_stretches(copy *self, int axis, int64_t to, int64_t from) {
    const cairn_tensor *out = self->out;
    if (axis == out->rank)
        return add_stretch(self, to, from);
    for (int64_t i = 0; i < (self->is_inner[axis] ? 1 : out->shape[axis]); i++)
        CAIRN_TRY(add_stretches(self, axis + 1, to + i * out->strides[axis],
                                from + i * input_stride(self, axis)));
    return CAIRN_OK;
}

static cairn_status await_copy(const copy *self, cairn_stream *stream) {
    const cairn_operand operands[] = {{*self->out, CAIRN_WRITE}, {*self->input, CAIRN_READ}};
    if (cairn_is_sanitizing())
        CAIRN_TRY(cairn_sanitize_on(stream, &(cairn_submission){"copy", operands, 2, NULL}));
    return cairn_await_overwrite(stream, self->out->buffer);
}

static cairn_status keep_origins(copy *self, cairn_stream *stream, bool *is_done) {
    CAIRN_TRY(await_copy(self, stream));
    cairn_backings_lock();
    *is_done = !atomic_load(&self->input->buffer->poison) &&
               add_stretches(self, 0, self->out->offset, self->input->offset) == CAIRN_OK &&
               cairn_overwrite_with_runs(self->out, &self->runs) == CAIRN_OK;
    cairn_backings_unlock();
    return CAIRN_OK;
}

/* If the file fails, the plain copy follows. It also does if a notice is waiting, which is for the
 * user's next wait and not for this one. */
static cairn_status read_file(copy *self, cairn_stream *stream, bool *is_done) {
    const cairn_operand written = {*self->out, CAIRN_WRITE};
    CAIRN_TRY(await_copy(self, stream));
    if (atomic_load(&stream->client.errors.status) != CAIRN_OK ||
        add_stretch(self, self->out->offset, self->input->offset) != CAIRN_OK)
        return CAIRN_OK;
    const cairn_run run = self->runs.runs[0];
    CAIRN_TRY(cairn_host_begin(stream, &written, 1));
    *is_done = run.origin->read(run.origin, run.offset, run.size, cairn_view_data(self->out)) ==
                   CAIRN_OK &&
               cairn_user_file_check(self->file) == CAIRN_OK;
    return cairn_host_end("copy", &written, 1, CAIRN_HOST_ACCESSED);
}

/* Whether it is one large stretch of the caller's memory, which copying would make resident. */
static bool is_worth_reading(copy *self) {
    const cairn_tensor *input = self->input;
    const int64_t count = cairn_view_count(input);
    const int64_t bytes = count * cairn_dtype_bytes(input->dtype);
    return bytes >= LEAST_UNBUDGETED_BYTES && input->buffer->home == CAIRN_HOME_CALLER &&
           may_keep_origins(self) && self->length == count &&
           cairn_is_absent((const char *)cairn_view_data(input) + bytes / 2);
}

cairn_status cairn_try_copying_origins(cairn_stream *stream, const cairn_tensor *out,
                                       const cairn_tensor *input, bool *is_done) {
    const bool has_budget = cairn_pager_has_budget();
    copy self = {.out = out, .input = input};
    if (!(has_budget ? may_keep_origins(&self) : is_worth_reading(&self)))
        return CAIRN_OK;
    CAIRN_TRY(cairn_stream_check(stream));
    cairn_status status = CAIRN_OK;
    if (!cairn_stream_is_capturing(stream) && seems_to_lie_in_files(&self, stream))
        status = (has_budget ? keep_origins : read_file)(&self, stream, is_done);
    cairn_run_list_clear(&self.runs);
    cairn_origin_drop(self.file);
    return status;
}
