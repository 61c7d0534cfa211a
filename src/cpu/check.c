#include "cpu/check.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/files.h"
#include "base/os.h"
#include "cpu/axes.h"
#include "cpu/cpu.h"
#include "cpu/executor.h"
#include "cpu/simd/isa.h"

/* A process that is wrong at every step must not fill the disk. */
enum { MAX_SAVED_STEPS = 16 };

/* A private copy of what a slot held before the step. */
typedef struct shadow {
    const cairn_slot *slot;
    cairn_buffer buffer;
    _Alignas(cairn_word) char bytes[];
} shadow;

typedef struct check {
    const cairn_plan *plan;
    const cairn_node *step;
    const cairn_accuracy_check *settings;
    cairn_list recorded; /* origins, in the order of the recording */
    cairn_list unfused;  /* shadows that those work on */
    cairn_list inputs;   /* shadows that stay as they were */
} check;

typedef struct difference {
    int64_t count, total;
    double absolute, relative;
} difference;

static cairn_status shadow_of(cairn_list *shadows, const cairn_slot *slot, cairn_buffer **out) {
    slot = slot->stand_in ? slot->stand_in : slot;
    for (int i = 0; i < shadows->count; i++) {
        *out = &((shadow *)shadows->items[i])->buffer;
        if (((const shadow *)shadows->items[i])->slot == slot)
            return CAIRN_OK;
    }
    shadow *made = calloc(1, sizeof *made + slot->buffer.size);
    CAIRN_TRY(cairn_list_adopt(shadows, made));
    made->slot = slot;
    made->buffer.data = made->bytes;
    made->buffer.size = slot->buffer.size;
    size_t size = (size_t)(slot->reach.end - slot->reach.begin);
    if (size > 0)
        memcpy(made->bytes + slot->reach.begin, slot->buffer.data + slot->reach.begin, size);
    *out = &made->buffer;
    return CAIRN_OK;
}

static int in_recorded_order(const void *a, const void *b) {
    const cairn_origin *x = *(const cairn_origin *const *)a;
    const cairn_origin *y = *(const cairn_origin *const *)b;
    return x->number - y->number;
}

static cairn_status run_uncounted(const cairn_op *op) {
    const cairn_executor *executor =
        op->opcode == CAIRN_OP_KERNEL ? &cairn_kernel_executor : &cairn_matmul_executor;
    void *launch = malloc(executor->launch_size(op));
    int64_t size = launch ? (int64_t)executor->prepare(op, launch) : 0;
    void *workspace =
        aligned_alloc(CAIRN_CACHE_LINE, (size_t)cairn_round_up(size + 1, CAIRN_CACHE_LINE));
    uint64_t mode = cairn_os_enter_default_float_mode();
    cairn_status status = launch && workspace ? executor->run(op, launch, workspace)
                                              : CAIRN_NO_HEAP("the accuracy checker");
    cairn_os_restore_float_mode(mode);
    free(launch);
    free(workspace);
    return status;
}

static cairn_status run_on_shadows(check *self, const cairn_node *node,
                                   const cairn_random_key *keys) {
    cairn_operand operands[CAIRN_MAX_KERNEL_OPERANDS];
    cairn_op op = node->op;
    op.operands = operands;
    if (node->key != CAIRN_NO_KEY)
        op.random = cairn_key_of(node, keys);
    for (int i = 0; i < op.operand_count; i++) {
        operands[i] = node->operands[i];
        if (cairn_slot_of(&operands[i]))
            CAIRN_TRY(
                shadow_of(&self->unfused, cairn_slot_of(&operands[i]), &operands[i].tensor.buffer));
    }
    return run_uncounted(&op);
}

static cairn_status run_unfused(check *self, const cairn_random_key *keys) {
    for (const cairn_node *node = self->step; node; node = node->next) {
        cairn_buffer *unused = NULL;
        for (cairn_origin *origin = node->origins; origin; origin = origin->next)
            CAIRN_TRY(cairn_list_add(&self->recorded, origin));
        for (int i = 0; i < node->op.operand_count; i++)
            if (node->operands[i].access == CAIRN_READ && cairn_slot_of(&node->operands[i]))
                CAIRN_TRY(shadow_of(&self->inputs, cairn_slot_of(&node->operands[i]), &unused));
    }
    if (self->recorded.count > 1)
        qsort(self->recorded.items, (size_t)self->recorded.count, sizeof(void *),
              in_recorded_order);
    for (int i = 0; i < self->recorded.count; i++) {
        int number = ((const cairn_origin *)self->recorded.items[i])->number;
        CAIRN_TRY(run_on_shadows(self, self->plan->source.nodes.items[number], keys));
    }
    return CAIRN_OK;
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
                    const char *expected, difference *found) {
    double rtol = view->dtype == CAIRN_FLOAT16    ? settings->rtol_float16
                  : view->dtype == CAIRN_BFLOAT16 ? settings->rtol_bfloat16
                                                  : settings->rtol;
    found->total += cairn_view_count(view);
    for (int64_t i = 0; i < cairn_view_count(view); i++) {
        int64_t at = byte_of(view, i);
        if (memcmp(view->buffer->data + at, expected + at, cairn_dtype_size(view->dtype)) == 0)
            continue;
        double got = widen(view->buffer->data + at, view->dtype);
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
    for (const cairn_node *node = self->step; node; node = node->next) {
        for (int i = 0; i < node->op.operand_count; i++) {
            const cairn_tensor *view = cairn_op_tensor(&node->op, i);
            cairn_buffer *saved = NULL;
            if (node->operands[i].access != CAIRN_READ || !view->buffer ||
                shadow_of(&self->inputs, cairn_slot_of(&node->operands[i]), &saved) != CAIRN_OK)
                continue;
            int64_t end = used + cairn_view_count(view) * cairn_dtype_bytes(view->dtype);
            if (header)
                fprintf(out,
                        "%s\"input_%d\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%" PRId64
                        ",%" PRId64 "]}",
                        count ? "," : "", count, names[view->dtype], CAIRN_SHAPE_OF(view), used,
                        end);
            for (int64_t k = 0; !header && k < cairn_view_count(view); k++)
                fwrite(saved->data + byte_of(view, k), cairn_dtype_size(view->dtype), 1, out);
            used = end;
            count++;
        }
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

static void report(check *self, int position, const cairn_node *node, difference found) {
    char path[PATH_MAX];
    bool saved = save_inputs(self, path);
    flockfile(stdout);
    printf("CHECK ACCURACY FAILED! Kernel: launch %d (", position);
    for (const cairn_origin *origin = node->origins; origin; origin = origin->next)
        printf("%s%s",
               ((const cairn_node *)self->plan->source.nodes.items[origin->number])->op.name,
               origin->next ? ", " : ")");
    printf(" differs from its ops run unfused in %" PRId64 " of %" PRId64
           " elements. Greatest absolute difference: %g. Greatest relative difference: %g. %s%s\n",
           found.count, found.total, found.absolute, found.relative,
           saved ? "Its inputs are in " : "Its inputs were not saved.", saved ? path : "");
    fflush(stdout);
    funlockfile(stdout);
}

static void compare_outputs(check *self, int position, const cairn_node *node) {
    difference found = {0};
    for (int i = 0; i < node->op.operand_count; i++) {
        cairn_buffer *expected = NULL;
        if (node->operands[i].access == CAIRN_WRITE &&
            shadow_of(&self->unfused, cairn_slot_of(&node->operands[i]), &expected) == CAIRN_OK)
            compare(self->settings, cairn_op_tensor(&node->op, i), expected->data, &found);
    }
    if (found.count > 0)
        report(self, position, node, found);
}

cairn_status cairn_cpu_check_step(const cairn_plan *plan, int position,
                                  const cairn_random_key *keys, void *workspace,
                                  const cairn_accuracy_check *settings) {
    check self = {.plan = plan, .step = plan->steps.items[position], .settings = settings};
    bool checks = self.step->own_program || self.step->next;
    for (const cairn_node *node = self.step; node; node = node->next)
        checks &= !node->skipped;
    cairn_status unfused = checks ? run_unfused(&self, keys) : CAIRN_OK;
    cairn_status status = cairn_cpu_run_step(self.step, workspace);
    if (status == CAIRN_OK && unfused != CAIRN_OK)
        printf("The accuracy of launch %d was not checked: %s\n", position, cairn_last_error());
    for (const cairn_node *node = self.step; checks && node; node = node->next)
        if (status == CAIRN_OK && unfused == CAIRN_OK && node->own_program)
            compare_outputs(&self, position, node);
    cairn_list_clear(&self.recorded, NULL);
    cairn_list_clear(&self.unfused, free);
    cairn_list_clear(&self.inputs, free);
    return status;
}
