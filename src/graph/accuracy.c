#include "graph/accuracy.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/files.h"
#include "cpu/axes.h"
#include "cpu/cpu.h"
#include "cpu/simd/isa.h"

/* A process that is wrong at every step must not fill the disk. */
enum { MAX_SAVED_STEPS = 16 };

/* A private copy of what a slot held before the step. */
typedef struct shadow {
    cairn_buffer buffer;
    _Alignas(cairn_word) char bytes[];
} shadow;

typedef struct check {
    const cairn_frame *frame;
    const cairn_plan *plan;
    const cairn_accuracy_check *settings;
    int first, end;     /* the launch's ops */
    cairn_list unfused; /* shadows that the traced ops work on */
    cairn_list inputs;  /* shadows that stay as they were */
} check;

typedef struct difference {
    int64_t count, total;
    double absolute, relative;
} difference;

/* The address that the slot's offsets count from, in this run. */
static const char *data_of(const check *self, int slot) {
    const cairn_binding *binding = &self->frame->slots[slot];
    return binding->buffer->data + binding->shift;
}

static cairn_status shadow_of(const check *self, cairn_list *shadows, int slot,
                              cairn_buffer **out) {
    slot = self->plan->slots[slot].replacement;
    for (int i = 0; i < shadows->count; i++) {
        *out = &((shadow *)shadows->items[i])->buffer;
        if ((*out)->slot == slot)
            return CAIRN_OK;
    }
    size_t size = self->frame->executable->source->slots[slot].size;
    shadow *made = calloc(1, sizeof *made + size);
    CAIRN_TRY(cairn_list_adopt(shadows, made));
    made->buffer = (cairn_buffer){.data = made->bytes, .size = size, .slot = slot};
    cairn_extent reach = self->plan->slots[slot].reach;
    if (reach.begin < reach.end)
        memcpy(made->bytes + reach.begin, data_of(self, slot) + reach.begin,
               (size_t)(reach.end - reach.begin));
    *out = &made->buffer;
    return CAIRN_OK;
}

/* The launch's operands lie together in the plan's list. */
static const cairn_traced_operand *operands_begin(const check *self) {
    return cairn_operands_of(&self->plan->code, self->first);
}

static const cairn_traced_operand *operands_end(const check *self) {
    const cairn_trace *code = &self->plan->code;
    return cairn_operands_of(code, self->end - 1) + code->ops[self->end - 1].op.operand_count;
}

static bool is_input(const cairn_traced_operand *traced) {
    return traced->operand.access == CAIRN_READ && traced->slot != CAIRN_NO_SLOT;
}

/* Shadows lie as the plan's temporaries do. */
static cairn_status use_planned_layouts(const check *self, cairn_op *op,
                                        const cairn_traced_operand *traced) {
    const cairn_planned_slot *slots = self->plan->slots;
    for (int i = 0; i < op->operand_count; i++) {
        if (traced[i].slot == CAIRN_NO_SLOT)
            continue;
        cairn_split_axes_for(op, i, slots[traced[i].slot].transposition);
        if (!cairn_transpose_view(&op->operands[i].tensor, slots[traced[i].slot].transposition))
            return CAIRN_FAIL(CAIRN_UNSUPPORTED, "%s cannot run unfused in the plan's layout",
                              op->name);
    }
    return CAIRN_OK;
}

static cairn_status run_on_shadows(check *self, int number, const cairn_random_key *keys) {
    const cairn_trace *source = self->frame->executable->source;
    const cairn_traced_operand *traced = cairn_operands_of(source, number);
    cairn_operand operands[CAIRN_MAX_KERNEL_OPERANDS];
    cairn_op op = source->ops[number].op;
    op.operands = operands;
    if (source->ops[number].key != CAIRN_NO_KEY)
        op.random = cairn_key_of(&source->ops[number], keys);
    for (int i = 0; i < op.operand_count; i++) {
        operands[i] = traced[i].operand;
        if (traced[i].slot != CAIRN_NO_SLOT)
            CAIRN_TRY(shadow_of(self, &self->unfused, traced[i].slot, &operands[i].tensor.buffer));
    }
    CAIRN_TRY(use_planned_layouts(self, &op, traced));
    return cairn_cpu_run_uncounted(&op);
}

static int ascending(const void *a, const void *b) {
    return *(const int *)a - *(const int *)b;
}

static cairn_status run_unfused(check *self, const cairn_random_key *keys) {
    cairn_buffer *unused = NULL;
    for (const cairn_traced_operand *own = operands_begin(self); own < operands_end(self); own++)
        if (is_input(own))
            CAIRN_TRY(shadow_of(self, &self->inputs, own->slot, &unused));
    const cairn_planned_op *last = &self->plan->ops[self->end - 1];
    int begin = self->plan->ops[self->first].first_origin;
    size_t count = (size_t)(last->first_origin + last->origin_count - begin);
    int *origins = malloc(count * sizeof *origins);
    if (!origins)
        return CAIRN_NO_HEAP("the accuracy checker");
    qsort(memcpy(origins, self->plan->origins + begin, count * sizeof *origins), count,
          sizeof *origins, ascending);
    cairn_status status = CAIRN_OK;
    for (size_t i = 0; i < count && status == CAIRN_OK; i++)
        status = run_on_shadows(self, origins[i], keys);
    free(origins);
    return status;
}

static double widen(const char *element, cairn_dtype dtype) {
    union {
        int32_t small;
        int64_t large;
        float single;
        double real;
    } held = {0};
    cairn_grid one = cairn_run_of(1, 1);
    cairn_cpu_isa->transfers->load[dtype](&held, element, &one);
    const double values[CAIRN_TYPE_COUNT] = {held.small, (double)held.large, held.single,
                                             held.real};
    return values[cairn_dtype_type(dtype)];
}

static int64_t byte_of(const cairn_tensor *view, int64_t position) {
    return (view->offset + cairn_batch_offset(view, view, view->rank, position)) *
           cairn_dtype_bytes(view->dtype);
}

static void compare(const cairn_accuracy_check *settings, const cairn_tensor *view,
                    const char *actual, const char *expected, difference *found) {
    double rtol = view->dtype == CAIRN_FLOAT16    ? settings->rtol_float16
                  : view->dtype == CAIRN_BFLOAT16 ? settings->rtol_bfloat16
                                                  : settings->rtol;
    found->total += cairn_view_count(view);
    for (int64_t i = 0; i < cairn_view_count(view); i++) {
        int64_t at = byte_of(view, i);
        if (memcmp(actual + at, expected + at, cairn_dtype_size(view->dtype)) == 0)
            continue;
        double got = widen(actual + at, view->dtype);
        double wanted = widen(expected + at, view->dtype);
        double gap = isnan(got - wanted) ? INFINITY : fabs(got - wanted);
        bool close = (isnan(got) && isnan(wanted)) ||
                     (isfinite(gap) && gap <= settings->atol + rtol * fabs(wanted));
        if (close && cairn_dtype_is_float(view->dtype))
            continue;
        found->count++;
        found->absolute = fmax(found->absolute, gap);
        found->relative = fmax(found->relative, isfinite(gap) ? gap / fabs(wanted) : gap);
    }
}

/* Writes the header or the data of a safetensors file, which PyTorch's users can load. */
static void put_inputs(check *self, FILE *out, bool header) {
    static const char *const names[CAIRN_DTYPE_COUNT] = {"BOOL", "U8",  "I8",   "I16", "I32",
                                                         "I64",  "F16", "BF16", "F32", "F64"};
    int64_t used = 0;
    int count = 0;
    for (const cairn_traced_operand *own = operands_begin(self); own < operands_end(self); own++) {
        const cairn_tensor *view = &own->operand.tensor;
        cairn_buffer *saved = NULL;
        if (!is_input(own) || shadow_of(self, &self->inputs, own->slot, &saved) != CAIRN_OK)
            continue;
        int64_t end = used + cairn_view_count(view) * cairn_dtype_bytes(view->dtype);
        if (header)
            fprintf(out,
                    "%s\"input_%d\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%" PRId64
                    ",%" PRId64 "]}",
                    count ? "," : "", count, names[view->dtype], CAIRN_SHAPE_OF(view), used, end);
        for (int64_t k = 0; !header && k < cairn_view_count(view); k++)
            fwrite(saved->data + byte_of(view, k), cairn_dtype_size(view->dtype), 1, out);
        used = end;
        count++;
    }
}

static bool save_inputs(check *self, char path[PATH_MAX]) {
    static atomic_int saved;
    char name[64];
    int number = atomic_load(&saved) < MAX_SAVED_STEPS ? atomic_fetch_add(&saved, 1) : -1;
    snprintf(name, sizeof name, "kernel-%d-%d.safetensors", (int)getpid(), number);
    FILE *out = number >= 0 && *self->settings->folder &&
                        cairn_make_folders(self->settings->folder) &&
                        cairn_join_path(path, self->settings->folder, name)
                    ? fopen(path, "we")
                    : NULL;
    if (!out)
        return false;
    fputs("........{", out);
    put_inputs(self, out, true);
    fputs("}", out);
    uint64_t header_size = (uint64_t)ftell(out) - sizeof header_size;
    put_inputs(self, out, false);
    bool failed = fseek(out, 0, SEEK_SET) != 0;
    fwrite(&header_size, sizeof header_size, 1, out);
    failed |= ferror(out);
    return fclose(out) == 0 && !failed;
}

static void report(check *self, int position, const cairn_planned_op *op, difference found) {
    char path[PATH_MAX];
    bool saved = save_inputs(self, path);
    flockfile(stdout);
    printf("CHECK ACCURACY FAILED! Kernel: launch %d (", position);
    const cairn_traced_op *source = self->frame->executable->source->ops;
    for (int i = 0; i < op->origin_count; i++)
        printf("%s%s", source[self->plan->origins[op->first_origin + i]].op.name,
               i + 1 < op->origin_count ? ", " : ")");
    printf(" differs from its ops run unfused in %" PRId64 " of %" PRId64
           " elements. Greatest absolute difference: %g. Greatest relative difference: %g. %s%s\n",
           found.count, found.total, found.absolute, found.relative,
           saved ? "Its inputs are in " : "Its inputs were not saved.", saved ? path : "");
    fflush(stdout);
    funlockfile(stdout);
}

static void compare_outputs(check *self, int position, int op) {
    const cairn_traced_operand *traced = cairn_operands_of(&self->plan->code, op);
    difference found = {0};
    for (int i = 0; i < self->plan->code.ops[op].op.operand_count; i++) {
        cairn_buffer *expected = NULL;
        if (traced[i].operand.access == CAIRN_WRITE &&
            shadow_of(self, &self->unfused, traced[i].slot, &expected) == CAIRN_OK)
            compare(self->settings, &traced[i].operand.tensor, data_of(self, traced[i].slot),
                    expected->data, &found);
    }
    if (found.count > 0)
        report(self, position, &self->plan->ops[op], found);
}

cairn_status cairn_run_and_check(const cairn_frame *frame, int first, int number,
                                 const cairn_random_key *keys, void *workspace) {
    const cairn_plan *plan = &frame->executable->plan;
    int count = plan->ops[first].launch_length;
    check self = {frame, plan, frame->executable->check, first, .end = first + count};
    bool checks = plan->ops[first].is_fused || count > 1;
    for (int i = first; i < self.end; i++)
        checks &= !frame->jobs[i].skipped;
    cairn_status unfused = checks ? run_unfused(&self, keys) : CAIRN_OK;
    cairn_status status = cairn_cpu_run(&frame->jobs[first], count, workspace);
    if (status == CAIRN_OK && unfused != CAIRN_OK)
        printf("The accuracy of launch %d was not checked: %s\n", number, cairn_last_error());
    for (int i = first; checks && i < self.end; i++)
        if (status == CAIRN_OK && unfused == CAIRN_OK && plan->ops[i].is_fused)
            compare_outputs(&self, number, i);
    cairn_list_clear(&self.unfused, free);
    cairn_list_clear(&self.inputs, free);
    return status;
}
