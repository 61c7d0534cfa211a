#include "ops/map.h"

#include "device/storage.h"

#include <ATen/ops/_local_scalar_dense_native.h>

namespace npu {
namespace {

void require_one_dtype(const Call &call) {
    const at::Tensor *given = call.given_output(0);
    at::ScalarType type = call.tensor(0).scalar_type();
    accept_if(!given || given->scalar_type() == type, {"dtype"});
    for (size_t i = 1; i < call.inputs(); i++)
        accept_if(!call[i].isTensor() || !call.has(i) || call.tensor(i).scalar_type() == type,
                  {"dtype"});
}

} // namespace

MapInputs &MapInputs::add(size_t i) {
    if (!call_[i].isTensor())
        return add(value_of(call_.scalar(i)));
    const at::Tensor &tensor = call_.tensor(i);
    if (tensor.defined() && tensor.is_cpu() && tensor.dim() == 0)
        return add_cpu_number(tensor);
    fill_view(tensor, views_.at(count_));
    has_float_ |= tensor.is_floating_point();
    return add(cairn_tensor_value(&views_[count_]));
}

MapInputs &MapInputs::add(const cairn_tensor &view) {
    views_.at(count_) = view;
    has_float_ |= c10::isFloatingType(to_torch(view.dtype));
    return add(cairn_tensor_value(&views_[count_]));
}

void MapInputs::run(cairn_function function, size_t k) {
    cairn_tensor out;
    launched(cairn_map_describe(function, values_.data(), count_, &out));
    // Cairn knows nothing of the default dtype, nor of numbers that promote as tensors do.
    accept_if(has_float_ || out.dtype != CAIRN_FLOAT32 ||
                  c10::get_default_dtype_as_scalartype() == at::kFloat,
              {"dtype"});
    for (int i = 0; typed_number_ && out.rank == 0 && i < count_; i++)
        accept_if(!values_[i].tensor || values_[i].tensor->dtype == *typed_number_ ||
                      values_[i].tensor->dtype == CAIRN_BOOL,
                  {"dtype"});
    const at::Tensor *given = call_.given_output(k);
    if (given && given->sizes() == sizes_of(out))
        out = call_.use_given_output(k);
    else
        out = call_.output(k, sizes_of(out), to_torch(out.dtype),
                           {out.strides, static_cast<size_t>(out.rank)});
    run_into(function, out);
}

MapInputs &MapInputs::add_cpu_number(const at::Tensor &tensor) {
    std::optional<cairn_dtype> dtype = to_cairn(tensor.scalar_type());
    accept_if(dtype.has_value() && !tensor._is_zerotensor(), {"dtype"});
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number() && *dtype == CAIRN_FLOAT64)
        return add(value_of(*tensor.const_data_ptr<double>()));
    cairn_value value = value_of(at::native::_local_scalar_dense_cpu(tensor));
    value.dtype = *dtype;
    if (!tensor.unsafeGetTensorImpl()->is_wrapped_number())
        typed_number_ = *dtype;
    return add(value);
}

void map_plain(Call &call) {
    MapInputs inputs(call);
    for (size_t i = 0; i < call.inputs(); i++)
        inputs.add(i);
    inputs.run(function_of(call));
}

void map_strict(Call &call) {
    require_one_dtype(call);
    map_plain(call);
}

void require_floats_alike(const Call &call) {
    at::ScalarType type = call.tensor(0).scalar_type();
    accept_if(c10::isFloatingType(type) && to_cairn(type), {"dtype"});
    require_one_dtype(call);
}

} // namespace npu
