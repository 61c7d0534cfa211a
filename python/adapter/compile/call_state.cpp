#include "compile/call_state.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/streams.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace npu {
namespace {

// Whether a capture, a dispatch mode, TorchScript's tracer or torch.func wants to see each op.
bool ops_are_watched() {
    const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
    return report_capture(capturing_stream() != nullptr) ||
           c10::impl::TorchDispatchModeTLS::stack_len() > 0 ||
           included.has(c10::DispatchKey::Tracer) ||
           included.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
           included.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

// The settings that decide which ops a model launches, a byte for each.
int64_t op_settings() {
    const bool casts = at::autocast::is_autocast_enabled(kType);
    const int settings[] = {c10::GradMode::is_enabled(),
                            c10::InferenceMode::is_enabled(),
                            casts ? 1 + static_cast<int>(at::autocast::get_autocast_dtype(kType))
                                  : 0,
                            static_cast<int>(c10::get_default_dtype_as_scalartype()),
                            at::globalContext().userEnabledOverrideableSDP(),
                            at::globalContext().deterministicAlgorithms()};
    int64_t packed = 0;
    for (const int own : settings)
        packed = packed << 8 | own;
    return packed;
}

bool has_hooks(pybind11::handle tensor) {
    const auto *own = reinterpret_cast<const THPVariable *>(tensor.ptr());
    auto holds_any = [](PyObject *hooks) { return hooks && PyObject_IsTrue(hooks) > 0; };
    return holds_any(own->backward_hooks) || holds_any(own->post_accumulate_grad_hooks);
}

// Gives a letter for each tensor, and the gradients that they have. The letter is 'i' if it is no
// leaf, 'h' if it has a hook, and otherwise 'g' or 'n', for a gradient or none. Those two are
// capitals if it requires a gradient.
pybind11::tuple gradient_state(const pybind11::tuple &tensors) {
    std::string letters;
    pybind11::list grads;
    for (pybind11::handle value : tensors) {
        TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), "Expected a tensor");
        const at::Tensor &tensor = THPVariable_Unpack(value.ptr());
        const bool is_required = tensor.requires_grad();
        if (is_required && (!tensor.is_leaf() || has_hooks(value))) {
            letters += tensor.is_leaf() ? 'h' : 'i';
            continue;
        }
        const at::Tensor &grad = tensor.grad();
        letters += (is_required ? "NG" : "ng")[grad.defined() ? 1 : 0];
        if (grad.defined())
            grads.append(pybind11::reinterpret_steal<pybind11::object>(THPVariable_Wrap(grad)));
    }
    return pybind11::make_tuple(letters, grads);
}

} // namespace

void define_call_state(pybind11::module_ &module) {
    module.def("ops_are_watched", torch::wrap_pybind_function(ops_are_watched));
    module.def("op_settings", op_settings);
    module.def("gradient_state", torch::wrap_pybind_function(gradient_state));
}

} // namespace npu
