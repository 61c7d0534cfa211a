#include "triton/translate.h"

#include <string.h>

#include "base/arith.h"
#include "triton/analysis.h"
#include "triton/emit/emit.h"
#include "triton/import/import.h"
#include "triton/import/syntax.h"

enum { PLACE_SIZE = 200, USUAL_ROUNDS = 8 };

typedef struct translation {
    tt_arena arena;
    tt_module module;
    tt_source sources[2];
} translation;

/* Most of what a translation allocates is not kept, so the kernel takes copies. */
static const char *kept(tt_kernel *kernel, const char *text) {
    return text ? cairn_tt_format(&kernel->arena, "%s", text) : NULL;
}

static void keep_site(const translation *self, tt_kernel *kernel, const tt_node *node) {
    char place[PLACE_SIZE];
    cairn_tt_describe_location(&self->arena, node->location, place, sizeof place);
    tt_origin *origins =
        cairn_tt_allocate(&kernel->arena, (size_t)node->origins.count * sizeof *origins);
    for (int i = 0; i < node->origins.count; i++) {
        const tt_node *parameter = tt_at(node->origins, i);
        origins[i] = (tt_origin){(int)parameter->number, kept(kernel, parameter->text)};
    }
    kernel->sites[node->site] = (tt_site){.kind = node->kind,
                                          .type = node->type,
                                          .format = (tt_print_format)node->number,
                                          .place = kept(kernel, place),
                                          .text = kept(kernel, node->text),
                                          .origins = origins,
                                          .origin_count = node->origins.count,
                                          .may_use_table = node->may_use_table};
    kernel->outside.has_pointer_tables |= node->may_use_table;
    kernel->outside.writes_through_tables |= node->may_use_table && tt_writes(node);
}

static void keep_parameters(const tt_module *module, tt_kernel *kernel) {
    const int count = module->parameters.count;
    cairn_triton_parameter *parameters =
        cairn_tt_allocate(&kernel->arena, (size_t)count * sizeof *parameters);
    for (int i = 0; i < count; i++) {
        const tt_node *node = tt_at(module->parameters, i);
        const cairn_parameter_kind kind = node->kind == TT_POINTER_PARAMETER
                                              ? CAIRN_PARAMETER_POINTER
                                          : node->type.element == TT_F64 ? CAIRN_PARAMETER_FLOAT
                                                                         : CAIRN_PARAMETER_INTEGER;
        parameters[i] = (cairn_triton_parameter){kept(kernel, node->text), kind,
                                                 node->is_written ? CAIRN_READ_WRITE : CAIRN_READ};
    }
    kernel->outside.parameters = parameters;
    kernel->outside.parameter_count = count;
}

/* At some 40 operations, or multiplications of a dot, in a nanosecond. */
static double guess_nanoseconds(const tt_module *module) {
    double operations = 0;
    bool has_loop = false;
    for (const tt_node *node = module->first; node; node = node->next) {
        const tt_type *factor = node->kind == TT_DOT ? &tt_operand(node, 0)->type : NULL;
        if (node->kind != TT_VIEW && !node->schedule.is_index)
            operations +=
                (double)tt_count(&node->type) * (factor ? factor->shape[factor->rank - 1] : 2);
        has_loop |=
            node->kind == TT_JUMP && node->label->schedule.position < node->schedule.position;
    }
    return 20 + operations / 40 * (has_loop ? USUAL_ROUNDS : 1);
}

static cairn_status keep_kernel(const translation *self, const char *ttir, tt_kernel *kernel) {
    const tt_module *module = &self->module;
    if (setjmp(kernel->arena.start))
        return kernel->arena.status;
    kernel->ttir = kept(kernel, ttir);
    kernel->sites =
        cairn_tt_allocate(&kernel->arena, (size_t)module->sites.count * sizeof(tt_site));
    for (int i = 0; i < module->sites.count; i++)
        keep_site(self, kernel, tt_at(module->sites, i));
    keep_parameters(module, kernel);
    kernel->outside.routine =
        (cairn_dispatch_routine){.name = kept(kernel, module->name),
                                 .context = kernel,
                                 .scratch_size = (size_t)cairn_max(self->sources[0].scratch_size,
                                                                   self->sources[1].scratch_size),
                                 .nanoseconds = guess_nanoseconds(module),
                                 .in_order = module->is_in_order};
    for (int overlaps = 0; overlaps < 2; overlaps++)
        CAIRN_TRY(cairn_jit_routine(self->sources[overlaps].text, &kernel->routines[overlaps]));
    kernel->outside.source = kernel->routines[0]->text;
    return CAIRN_OK;
}

static cairn_status run_passes(translation *self, const char *ttir) {
    tt_module *module = &self->module;
    if (setjmp(self->arena.start)) {
        char place[PLACE_SIZE];
        cairn_tt_describe_location(&self->arena, module->location, place, sizeof place);
        return CAIRN_FAIL(self->arena.status, "Triton kernel %s, at %s: %s",
                          module->name ? module->name : "", place, cairn_last_error());
    }
    module->arena = &self->arena;
    cairn_tt_import(module, ttir);
    cairn_tt_merge_offsets(module);
    cairn_tt_carry_offsets(module);
    cairn_tt_remove_dead_code(module);
    cairn_tt_find_sites(module);
    for (int overlaps = 0; overlaps < 2; overlaps++)
        self->sources[overlaps] = cairn_tt_emit(module, overlaps);
    return CAIRN_OK;
}

void cairn_tt_free_kernel(tt_kernel *kernel) {
    if (kernel)
        cairn_tt_free(&kernel->arena);
    free(kernel);
}

cairn_status cairn_tt_translate(const char *ttir, tt_kernel **out) {
    translation self = {0};
    tt_kernel *kernel = calloc(1, sizeof *kernel);
    cairn_status status = kernel ? run_passes(&self, ttir) : CAIRN_NO_HEAP("a Triton kernel");
    if (status == CAIRN_OK)
        status = keep_kernel(&self, ttir, kernel);
    cairn_tt_free(&self.arena);
    if (status == CAIRN_OK)
        *out = kernel;
    else
        cairn_tt_free_kernel(kernel);
    return status;
}
