#include "call.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>

#include <cmath>
#include <sstream>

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

std::string family(const std::string &name, const std::string &overload,
                   const std::string &out_overload) {
    std::string suffix = overload.empty() ? "" : "." + overload;
    return name + suffix + " " + name + "_" + suffix + " " + name + "." + out_overload + " ";
}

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
        if (!accepts(call)) {
            widen_or_host_call(op, stack);
            return;
        }
        torch::jit::drop(*stack, form_.arguments);
        for (size_t k = 0; k < form_.results; k++)
            stack->push_back(call.take_result(k));
    }

    at::Tensor run(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments) const {
        OnDevice on(device_among(arguments));
        Call call(arguments.data(), form_, option_);
        if (accepts(call))
            return call.take_result(0).toTensor();
        torch::jit::Stack stack = arguments.vec();
        widen_or_host_call(op, &stack);
        return std::move(stack[0]).toTensor();
    }

private:
    bool accepts(Call &call) const {
        bool accepted = true;
        without_gil([&] {
            try {
                LabelGuard label(name_.c_str());
                handler_(call);
            } catch (const Declined &) {
                accepted = false;
            }
        });
        return accepted;
    }

    std::string name_;
    Form form_;
    void (*handler_)(Call &);
    int option_;
};

// Arguments on loan. Taking a reference to a tensor that Python has seen would take the GIL.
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

// For the commonest signatures, whose calls are so short that building a stack shows.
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
    for (auto table : {elementwise_ops, layout_ops, reduction_ops, index_ops, matmul_ops,
                       attention_ops, nn_ops, random_ops, optimizer_ops})
        for (const NativeOp &op : table())
            register_overloads(library, op);
}

} // namespace npu
