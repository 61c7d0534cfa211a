#include "ops/native_kernel.h"

#include "device/device.h"
#include "device/waits.h"
#include "fallback/statistics.h"
#include "fallback/widening.h"
#include "ops/call.h"
#include "ops/tables.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <sstream>

namespace npu {

namespace {

Form form_of(const c10::FunctionSchema &schema) {
    const std::vector<c10::Argument> &arguments = schema.arguments();
    Form form = {arguments.size(), schema.returns().size(), arguments.size(), false};
    while (form.inputs > 0 && arguments[form.inputs - 1].is_out())
        form.inputs--;
    form.in_place = form.inputs > 0 && schema.is_mutable({c10::SchemaArgType::input, 0});
    return form;
}

// Makes errors from the queue name the op as the user knows it.
class LabelGuard {
public:
    explicit LabelGuard(const char *label) : previous_(cairn_set_op_label(label)) {}
    LabelGuard(const LabelGuard &) = delete;
    LabelGuard &operator=(const LabelGuard &) = delete;
    ~LabelGuard() { cairn_set_op_label(previous_); }

private:
    const char *previous_;
};

class NativeKernel final : public c10::OperatorKernel {
public:
    NativeKernel(const c10::FunctionSchema &schema, const NativeOp &op)
        : name_(schema.name()), form_(form_of(schema)), handler_(op.handler), option_(op.option) {}

    void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet, torch::jit::Stack *stack) {
        OnDevice on(device_among(torch::jit::last(*stack, form_.arguments)));
        Call call(&*(stack->end() - static_cast<ptrdiff_t>(form_.arguments)), form_, option_);
        if (const char *reason = reason_to_decline(call)) {
            fall_back(op, stack, reason);
            return;
        }
        torch::jit::drop(*stack, form_.arguments);
        for (size_t k = 0; k < form_.results; k++)
            stack->push_back(call.take_result(k));
    }

    at::Tensor run(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments) const {
        OnDevice on(device_among(arguments));
        Call call(arguments.data(), form_, option_);
        const char *reason = reason_to_decline(call);
        if (!reason)
            return call.take_result(0).toTensor();
        torch::jit::Stack stack = arguments.vec();
        fall_back(op, &stack, reason);
        return std::move(stack[0]).toTensor();
    }

private:
    // Null if the handler has run the op.
    const char *reason_to_decline(Call &call) const {
        const char *reason = nullptr;
        without_gil([&] {
            try {
                LabelGuard label(name_.c_str());
                handler_(call);
            } catch (const Declined &declined) {
                reason = declined.reason;
            }
        });
        return reason;
    }

    void fall_back(const c10::OperatorHandle &op, torch::jit::Stack *stack,
                   const char *reason) const {
        HostCallReason given(reason_among(torch::jit::last(*stack, form_.arguments), reason));
        widen_or_host_call(op, stack);
    }

    std::string name_;
    Form form_;
    void (*handler_)(Call &);
    int option_;
};

// Borrowed references to arguments. Taking a reference to a tensor that Python has seen would take
// the GIL.
template <size_t Count>
class Borrowed {
public:
    template <class... Arguments>
    explicit Borrowed(const Arguments &...arguments) : values{borrow(arguments)...} {}
    Borrowed(const Borrowed &) = delete;
    Borrowed &operator=(const Borrowed &) = delete;

    ~Borrowed() {
        for (c10::IValue &value : values)
            if (value.isTensor())
                std::move(value).toTensor().unsafeReleaseTensorImpl();
    }

    std::array<c10::IValue, Count> values;

private:
    static c10::IValue borrow(const at::Scalar &scalar) { return scalar; }
    static c10::IValue borrow(const at::Tensor &tensor) {
        return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(
            tensor.unsafeGetTensorImpl()));
    }
};

// A letter for each argument of an op that returns one new tensor: T(ensor), S(calar) or ?.
std::string letters_of(const c10::FunctionSchema &schema) {
    if (schema.is_mutable() || schema.returns().size() != 1 ||
        schema.returns()[0].type()->kind() != c10::TypeKind::TensorType)
        return "?";
    std::string letters;
    for (const c10::Argument &argument : schema.arguments()) {
        c10::TypeKind kind = argument.real_type()->kind();
        letters += kind == c10::TypeKind::TensorType   ? 'T'
                   : kind == c10::TypeKind::NumberType ? 'S'
                                                       : '?';
    }
    return letters;
}

// For the commonest signatures, whose calls are so short that boxing is a noticeable cost.
template <class... Arguments>
torch::CppFunction unboxed(const c10::OperatorHandle &handle, const NativeOp &op) {
    auto kernel = std::make_shared<const NativeKernel>(handle.schema(), op);
    return torch::CppFunction([kernel, handle](const Arguments &...arguments) {
        return kernel->run(handle, Borrowed<sizeof...(Arguments)>(arguments...).values);
    });
}

torch::CppFunction kernel_for(const c10::OperatorHandle &handle, const NativeOp &op) {
    std::string letters = letters_of(handle.schema());
    if (letters == "T")
        return unboxed<at::Tensor>(handle, op);
    if (letters == "TT")
        return unboxed<at::Tensor, at::Tensor>(handle, op);
    if (letters == "TS")
        return unboxed<at::Tensor, at::Scalar>(handle, op);
    if (letters == "TTS")
        return unboxed<at::Tensor, at::Tensor, at::Scalar>(handle, op);
    return torch::CppFunction::makeFromBoxedFunctor(
        std::make_unique<NativeKernel>(handle.schema(), op));
}

void register_overloads(torch::Library &library, const NativeOp &op) {
    std::istringstream overloads(op.overloads);
    for (std::string full; overloads >> full;) {
        size_t dot = std::min(full.find('.'), full.size());
        std::string name = "aten::" + full.substr(0, dot);
        std::string overload = full.substr(std::min(dot + 1, full.size()));
        auto handle =
            c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
        library.impl(full.c_str(), kernel_for(handle, op));
    }
}

} // namespace

void register_native_ops(torch::Library &library) {
    for (auto table :
         {elementwise_ops, activation_ops, loss_ops, mask_ops, weight_norm_ops, layout_ops,
          reduction_ops, index_ops, matmul_ops, convolution_ops, attention_ops, nn_ops,
          channel_norm_ops, pooling_ops, resizing_ops, random_ops, optimizer_ops})
        for (const NativeOp &op : table())
            register_overloads(library, op);
}

} // namespace npu
