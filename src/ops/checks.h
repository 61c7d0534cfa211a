/* Checks of an operator's arguments. `name` is the operator's, and starts the error message. */
#ifndef CAIRN_OPS_CHECKS_H
#define CAIRN_OPS_CHECKS_H

#include "base/status.h"
#include "ir/validate.h"

/* cairn_check_view for each of a list. The optional form lets NULL pass. */
cairn_status cairn_check_views(const char *name, const cairn_tensor *const *views, size_t count,
                               bool optional);

#define CAIRN_CHECK_LIST(name, optional, ...)                                                      \
    CAIRN_TRY(cairn_check_views(                                                                   \
        name, (const cairn_tensor *const[]){__VA_ARGS__},                                          \
        sizeof((const cairn_tensor *const[]){__VA_ARGS__}) / sizeof(void *), optional))
#define CAIRN_CHECK_TENSORS(name, ...) CAIRN_CHECK_LIST(name, false, __VA_ARGS__)
#define CAIRN_CHECK_OPTIONAL(name, ...) CAIRN_CHECK_LIST(name, true, __VA_ARGS__)

cairn_status cairn_check_axis(const char *name, const cairn_tensor *view, int axis);

/* Both let NULL pass. */
cairn_status cairn_check_float(const char *name, const cairn_tensor *view);
cairn_status cairn_check_shaped(const char *name, const cairn_tensor *view, int rank,
                                const int64_t *shape);

/* Checks that all are valid views of floating tensors, with one shape. */
cairn_status cairn_check_alike(const char *name, const cairn_tensor *const *tensors, int count);

/* Checks a value's tensor, or its number's dtype. */
static inline cairn_status cairn_check_value(const char *name, cairn_value value) {
    if (value.tensor)
        return cairn_check_view(name, value.tensor);
    CAIRN_REQUIRE(cairn_dtype_is_known(value.dtype), "%s: %d is not a dtype", name,
                  (int)value.dtype);
    return CAIRN_OK;
}

#endif
