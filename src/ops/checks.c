#include "ops/checks.h"

cairn_status cairn_check_views(const char *name, const cairn_tensor *const *views, size_t count,
                               bool optional) {
    for (size_t i = 0; i < count; i++)
        if (views[i] || !optional)
            CAIRN_TRY(cairn_check_view(name, views[i]));
    return CAIRN_OK;
}

cairn_status cairn_check_axis(const char *name, const cairn_tensor *view, int axis) {
    CAIRN_REQUIRE(axis >= 0 && axis < view->rank, "%s: a tensor of shape %s has no axis %d", name,
                  CAIRN_SHAPE_OF(view), axis);
    return CAIRN_OK;
}

cairn_status cairn_check_float(const char *name, const cairn_tensor *view) {
    if (view && !cairn_dtype_is_float(view->dtype))
        return CAIRN_FAIL(CAIRN_UNSUPPORTED, "%s: takes floating tensors, not %s", name,
                          cairn_dtype_name(view->dtype));
    return CAIRN_OK;
}

cairn_status cairn_check_shaped(const char *name, const cairn_tensor *view, int rank,
                                const int64_t *shape) {
    CAIRN_REQUIRE(!view || cairn_view_has_shape(view, rank, shape),
                  "%s: a tensor should have shape %s, not %s", name,
                  cairn_describe_shape(rank, shape).text, CAIRN_SHAPE_OF(view));
    return CAIRN_OK;
}

cairn_status cairn_check_alike(const char *name, const cairn_tensor *const *tensors, int count) {
    for (int i = 0; i < count; i++) {
        CAIRN_TRY(cairn_check_view(name, tensors[i]));
        CAIRN_TRY(cairn_check_float(name, tensors[i]));
        CAIRN_TRY(cairn_check_shaped(name, tensors[i], tensors[0]->rank, tensors[0]->shape));
    }
    return CAIRN_OK;
}
