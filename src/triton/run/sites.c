#include "triton/run/sites.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/process.h"

/* Takes what the steps use from the room on their side, and gives how many fit. */
static int32_t steps_within(int32_t count, int64_t step, uint64_t *below, uint64_t *above) {
    uint64_t *room = step < 0 ? below : above;
    const uint64_t size = step < 0 ? 0 - (uint64_t)step : (uint64_t)step;
    if (count > 1 && size > 0) {
        const uint64_t most = size == 1 ? *room : *room / size;
        count = most < (uint64_t)count ? (int32_t)most + 1 : count;
        *room -= size * (uint64_t)(count - 1);
    }
    return count;
}

/* A slanting edge, such as a causal mask's, is followed by rows, which vectorise. */
tt_box cairn_tt_narrow(tt_box box, int64_t down, int64_t across, uint64_t below, uint64_t above) {
    const int32_t columns = steps_within(box.columns, across, &below, &above);
    const bool slants = columns < box.columns && down != 0;
    return (tt_box){slants ? 1 : steps_within(box.rows, down, &below, &above), columns};
}

static int by_address(const void *address, const void *item) {
    const cairn_byte_range *range = item;
    const uint64_t at = *(const uint64_t *)address;
    return at < (uintptr_t)range->data ? -1 : at - (uintptr_t)range->data >= range->size;
}

static const cairn_byte_range *find_in_table(const cairn_instance *instance, uint64_t at) {
    const cairn_reachable_memory *memory =
        (const void *)tt_address((int64_t)instance->scalars[instance->scalar_count - 1]);
    return memory->count
               ? bsearch(&at, memory->ranges, memory->count, sizeof *memory->ranges, by_address)
               : NULL;
}

/* The origin that lies nearest is most likely the one that was meant. */
static void describe_stray(const tt_run *run, const tt_site *site, int64_t at, char *out,
                           size_t size) {
    const int bytes = tt_info(site->type.element).size;
    uint64_t nearest = UINT64_MAX;
    snprintf(out, size, "every npu tensor, through an address that it loaded");
    for (int i = 0; i < site->origin_count; i++) {
        const cairn_byte_range *range = &run->instance->ranges[site->origins[i].operand];
        const int64_t offset = (int64_t)((uint64_t)at - (uintptr_t)range->data);
        const uint64_t distance =
            offset < 0 ? 0 - (uint64_t)offset : (uint64_t)offset - range->size + 8;
        if (distance > nearest)
            continue;
        nearest = distance;
        snprintf(out, size, "argument '%.80s' (element %" PRId64 ", where it spans %zu)",
                 site->origins[i].name, offset / bytes, range->size / (size_t)bytes);
    }
}

static void warn_of_read(const tt_run *run, const tt_site *site, int64_t at) {
    char stray[CAIRN_MESSAGE_SIZE / 2];
    if (atomic_load(run->has_warned))
        return;
    describe_stray(run, site, at, stray, sizeof stray);
    cairn_warn_once(run->has_warned, "%s reads out of bounds of %s, at %s; such reads give 0",
                    run->kernel, stray, site->place);
}

tt_clipped cairn_tt_clip(tt_frame *frame, int site, tt_box box, int64_t at, int64_t down,
                         int64_t across) {
    tt_run *run = (tt_run *)frame;
    const tt_site *access = &run->sites[site < 0 ? ~site : site];
    const uint64_t bytes = (uint64_t)tt_info(access->type.element).size;
    uint64_t below = access->may_use_table ? 0 : UINT64_MAX / 2;
    uint64_t above = below;
    for (int i = 0; i < access->origin_count + access->may_use_table; i++) {
        const cairn_byte_range *range = i < access->origin_count
                                            ? &run->instance->ranges[access->origins[i].operand]
                                            : find_in_table(run->instance, (uint64_t)at);
        if (!range || range->size < bytes)
            continue;
        const uint64_t offset = (uint64_t)at - (uintptr_t)range->data;
        const uint64_t last = range->size - bytes;
        if (offset <= last)
            return (tt_clipped){cairn_tt_narrow(box, down, across, offset, last - offset), true};
        below = offset - last - 1 < below ? offset - last - 1 : below;
        above = ~offset < above ? ~offset : above;
    }
    if (access->kind == TT_LOAD && site >= 0)
        warn_of_read(run, access, at);
    run->stray = at;
    return (tt_clipped){cairn_tt_narrow(box, down, across, below, above), false};
}

static void print_value(const tt_site *site, const void *values, int64_t i) {
    if (site->format == TT_PRINT_FLOAT)
        printf("%f", ((const double *)values)[i]);
    else if (site->format == TT_PRINT_SIGNED)
        printf("%" PRId64, ((const int64_t *)values)[i]);
    else
        printf(site->format == TT_PRINT_HEX ? "0x%" PRIx64 : "%" PRIu64,
               ((const uint64_t *)values)[i]);
}

void cairn_tt_print(tt_frame *frame, int site, const void *values) {
    const tt_site *print = &((const tt_run *)frame)->sites[site];
    const tt_type *type = &print->type;
    for (int64_t i = 0; i < tt_count(type); i++) {
        printf("pid (%d, %d, %d) idx (", frame->index[0], frame->index[1], frame->index[2]);
        for (int axis = 0; axis < type->rank; axis++)
            printf("%s%" PRId64, axis ? ", " : "",
                   i / tt_count_from(type, axis + 1) % type->shape[axis]);
        printf(")%s", print->text);
        if (values)
            print_value(print, values, i);
        putchar('\n');
    }
    fflush(stdout);
}

const char *cairn_tt_explain(const tt_run *run, int site) {
    static _Thread_local char message[CAIRN_MESSAGE_SIZE];
    const tt_site *failed = &run->sites[site];
    char stray[CAIRN_MESSAGE_SIZE / 2];
    if (failed->kind == TT_ASSERT) {
        snprintf(message, sizeof message, "assertion failed at %s: %s", failed->place,
                 failed->text);
    } else if (failed->kind == TT_JUMP) {
        snprintf(message, sizeof message,
                 "the loop at %s would never end: programs run one after another, so none can wait "
                 "for a later one",
                 failed->place);
    } else {
        describe_stray(run, failed, run->stray, stray, sizeof stray);
        snprintf(message, sizeof message, "a write is out of bounds of %s, at %s", stray,
                 failed->place);
    }
    return message;
}
