#include "ops/call.h"

#include "device/device.h"
#include "device/storage.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include <cmath>

namespace npu {

void fill_view(const at::Tensor &tensor, cairn_tensor &view) {
    accept_if(tensor.defined() && tensor.device() == device() && describe(tensor, view));
}

cairn_tensor view_of(const at::Tensor &tensor) {
    cairn_tensor view;
    fill_view(tensor, view);
    return view;
}

cairn_value value_of(const at::Scalar &scalar) {
    accept_if(!scalar.isComplex() && scalar.type() != at::kUInt64);
    if (scalar.isFloatingPoint()) {
        std::optional<cairn_dtype> usual = to_cairn(c10::get_default_dtype_as_scalartype());
        return {nullptr, usual.value_or(CAIRN_FLOAT32), scalar.toDouble(), 0};
    }
    return {nullptr, scalar.isBoolean() ? CAIRN_BOOL : CAIRN_INT64, 0, scalar.toLong()};
}

cairn_value value_within(const at::Scalar &scalar, at::ScalarType type) {
    cairn_value value = value_of(scalar);
    double number = scalar.toDouble();
    switch (type) {
#define ACCEPT_IF_IT_FITS(Type, name)                                                              \
    case at::ScalarType::name:                                                                     \
        accept_if(!(scalar.isFloatingPoint() ? c10::overflows<Type>(number)                        \
                                             : c10::overflows<Type>(value.integer)));              \
        break;
        AT_FORALL_SCALAR_TYPES_AND2(Half, BFloat16, ACCEPT_IF_IT_FITS)
#undef ACCEPT_IF_IT_FITS
    default:
        break;
    }
    return value;
}

int axis_of(int64_t dim, const cairn_tensor &view) {
    accept_if(dim >= -view.rank && dim < view.rank);
    return static_cast<int>(dim < 0 ? dim + view.rank : dim);
}

cairn_tensor as_batch(cairn_tensor view, bool unbatched) {
    if (!unbatched)
        return view;
    accept_if(view.rank <= 1);
    view.shape[1] = view.shape[0];
    view.strides[1] = view.strides[0];
    view.shape[0] = 1;
    view.strides[0] = 0;
    view.rank++;
    return view;
}

bool Call::has(size_t i) const {
    return i < form_.inputs && !arguments_[i].isNone() &&
           (!arguments_[i].isTensor() || tensor(i).defined());
}

const at::Tensor *Call::given_output(size_t k) const {
    if (form_.in_place)
        return k == 0 ? &tensor(0) : nullptr;
    return form_.inputs + k < form_.arguments ? &tensor(form_.inputs + k) : nullptr;
}

cairn_tensor Call::use_given_output(size_t k) {
    const at::Tensor &given = *given_output(k);
    // Cairn would cope, but PyTorch refuses this on every device, and programs should hear of it.
    for (size_t i = 0; i < form_.inputs; i++)
        accept_if(!arguments_[i].isTensor() || !has(i) || !given.is_alias_of(tensor(i)) ||
                  at::get_overlap_status(given, tensor(i)) != at::MemOverlapStatus::Partial);
    cairn_tensor own = view_of(given);
    results_.at(k) = given;
    return own;
}

cairn_tensor Call::output(size_t k, at::IntArrayRef sizes, at::ScalarType type,
                          at::IntArrayRef strides) {
    if (const at::Tensor *given = given_output(k)) {
        accept_if(given->scalar_type() == type && given->device() == device());
        if (given->sizes() != sizes) {
            accept_if(given->numel() == 0 && !form_.in_place);
            given->resize_(sizes);
            if (!strides.empty())
                given->unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
        }
        return use_given_output(k);
    }
    at::Tensor made = strides.empty() ? new_tensor(sizes, type) : new_tensor(sizes, strides, type);
    cairn_tensor own = view_of(made);
    results_.at(k) = std::move(made);
    return own;
}

cairn_tensor Call::output_like(size_t k, const at::Tensor &model, at::ScalarType type) {
    if (model.is_non_overlapping_and_dense())
        return output(k, model.sizes(), type, model.strides());
    return output(k, model.sizes(), type, at::infer_dense_strides(model.sizes(), model.strides()));
}

void Call::set_output(size_t k, const at::Tensor &result) {
    const at::Tensor *given = given_output(k);
    if (given) {
        if (given->device() != result.device())
            refuse_two_devices(result.device(), given->device());
        at::native::resize_output(*given, result.sizes());
        given->copy_(result);
    }
    set_result(k, given ? *given : result);
}

c10::IValue Call::take_result(size_t k) {
    return results_.at(k).isNone() ? c10::IValue(at::Tensor()) : std::move(results_[k]);
}

} // namespace npu
