#include "model/ports.h"

#include <stdio.h>
#include <string.h>

#include "ir/view.h"

enum { LIST_SIZE = 256 };

const cairn_tensor *cairn_tensor_named(const cairn_named_tensor *tensors, int count,
                                       const char *name) {
    for (int i = 0; i < count; i++)
        if (strcmp(tensors[i].name, name) == 0)
            return &tensors[i].tensor;
    return NULL;
}

/* A list that is too long is cut. */
static void append(char list[LIST_SIZE], const char *item) {
    const size_t used = strlen(list);
    if (snprintf(list + used, LIST_SIZE - used, "%s%s", used ? ", " : "", item) >=
        (int)(LIST_SIZE - used))
        memcpy(list + LIST_SIZE - sizeof "...", "...", sizeof "...");
}

static cairn_status fail_unknown(const cairn_entry *entry, const char *role, const char *name,
                                 const cairn_named_tensor *ports, int count) {
    char known[LIST_SIZE] = "";
    for (int i = 0; i < count; i++)
        append(known, ports[i].name);
    return CAIRN_FAIL(CAIRN_INVALID_ARGUMENT, "%s has no %s \"%s\". It has: %s", entry->name, role,
                      name, count ? known : "none");
}

cairn_status cairn_check_ports(const cairn_entry *entry, bool are_outputs,
                               const cairn_named_tensor *tensors, int count) {
    const char *role = are_outputs ? "output" : "input";
    const cairn_named_tensor *ports = are_outputs ? entry->outputs : entry->inputs;
    const int port_count = are_outputs ? entry->output_count : entry->input_count;
    CAIRN_REQUIRE(count == 0 || (count > 0 && tensors), "%s: the %ss are missing", entry->name,
                  role);
    for (int i = 0; i < count; i++) {
        const char *name = tensors[i].name;
        const cairn_tensor *given = &tensors[i].tensor;
        CAIRN_REQUIRE(name, "%s: an %s's name is NULL", entry->name, role);
        const cairn_tensor *port = cairn_tensor_named(ports, port_count, name);
        if (!port)
            return fail_unknown(entry, role, name, ports, port_count);
        CAIRN_REQUIRE(!cairn_tensor_named(tensors, i, name), "%s: the %s \"%s\" is given twice",
                      entry->name, role, name);
        CAIRN_TRY(cairn_check_shape(name, given->rank, given->shape));
        CAIRN_REQUIRE(given->dtype == port->dtype && cairn_same_shape(given, port),
                      "%s: the %s \"%s\" should be %s %s, not %s %s", entry->name, role, name,
                      cairn_dtype_name(port->dtype), CAIRN_SHAPE_OF(port),
                      cairn_dtype_name(given->dtype), CAIRN_SHAPE_OF(given));
    }
    for (int i = 0; !are_outputs && i < port_count; i++)
        CAIRN_REQUIRE(cairn_tensor_named(tensors, count, ports[i].name),
                      "%s: the input \"%s\" is missing", entry->name, ports[i].name);
    return CAIRN_OK;
}

static cairn_status fail_without_entry(const cairn_model *model, const char *name) {
    char known[LIST_SIZE] = "";
    const cairn_entry *last = NULL;
    const cairn_entry *entry = NULL;
    for (int i = 0; (entry = cairn_model_entry(model, i)) != NULL; i++, last = entry)
        if (!last || strcmp(last->name, entry->name) != 0)
            append(known, entry->name);
    return CAIRN_FAIL(CAIRN_INVALID_ARGUMENT, "the model has no entry point \"%s\". It has: %s",
                      name, known);
}

cairn_status cairn_model_find(const cairn_model *model, const char *name,
                              const cairn_named_tensor *inputs, int count,
                              const cairn_entry **out) {
    CAIRN_REQUIRE_POINTER(model);
    CAIRN_REQUIRE_POINTER(out);
    name = name ? name : cairn_model_entry(model, 0)->name;
    char shapes[LIST_SIZE] = "";
    const cairn_entry *first = NULL;
    const cairn_entry *entry = NULL;
    int variants = 0;
    for (int i = 0; (entry = cairn_model_entry(model, i)) != NULL; i++) {
        if (strcmp(entry->name, name) != 0)
            continue;
        if (cairn_check_ports(entry, false, inputs, count) == CAIRN_OK) {
            *out = entry;
            return CAIRN_OK;
        }
        first = variants++ ? first : entry;
        append(shapes, entry->input_count ? CAIRN_SHAPE_OF(&entry->inputs->tensor) : "none");
    }
    if (!first)
        return fail_without_entry(model, name);
    cairn_status status = cairn_check_ports(first, false, inputs, count);
    return variants == 1
               ? status
               : CAIRN_FAIL(status, "%s. None of its %d variants fits; their first inputs are: %s",
                            cairn_last_error(), variants, shapes);
}
