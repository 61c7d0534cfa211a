// Native ops. A handler unpacks an op's arguments and calls Cairn. Whatever it cannot express, or
// Cairn refuses, is declined and becomes a host call, so odd cases get PyTorch's own result or
// error.
#pragma once

#include "device/errors.h"
#include "device/streams.h"

#include <array>
#include <vector>

namespace npu {

// `host_call_stats` reports the reason, unless an argument is one that Cairn cannot express.
struct Declined {
    const char *reason = "arguments";
};

inline void accept_if(bool condition, Declined otherwise = {}) {
    if (!condition)
        throw otherwise;
}

// Declines if Cairn refused the arguments, and raises any other failure.
inline void launched(cairn_status status) {
    accept_if(status != CAIRN_INVALID_ARGUMENT);
    accept_if(status != CAIRN_UNSUPPORTED, {"dtype"});
    check(status);
}

// Declines unless the tensor is on the current device and Cairn can express it.
cairn_tensor view_of(const at::Tensor &tensor);
void fill_view(const at::Tensor &tensor, cairn_tensor &view);

// A view that may be left out.
class OptionalView {
public:
    OptionalView() = default;
    explicit OptionalView(const cairn_tensor &view) : view_(view) {}
    explicit OptionalView(const at::Tensor &tensor) {
        if (tensor.defined())
            view_ = view_of(tensor);
    }

    const cairn_tensor *get() const { return view_ ? &*view_ : nullptr; }

private:
    std::optional<cairn_tensor> view_;
};

// Declines a complex number.
cairn_value value_of(const at::Scalar &scalar);

// The same, and declines one that is too large for `type`.
cairn_value value_within(const at::Scalar &scalar, at::ScalarType type);

// Declines a dimension that the view lacks; a negative one counts from the end.
int axis_of(int64_t dim, const cairn_tensor &view);

// One sample with no batch axis, as a batch of one.
cairn_tensor as_batch(cairn_tensor view, bool unbatched);

inline at::IntArrayRef sizes_of(const cairn_tensor &view) {
    return {view.shape, static_cast<size_t>(view.rank)};
}

// Where an overload keeps its results.
struct Form {
    size_t arguments, results;
    size_t inputs; // the arguments before any out= ones
    bool in_place;
};

class Call {
public:
    Call(const c10::IValue *arguments, const Form &form, int option)
        : arguments_(arguments), form_(form), option_(option), stream_(current_stream()) {}

    cairn_stream *stream() const { return stream_; }
    size_t inputs() const { return form_.inputs; }
    bool in_place() const { return form_.in_place; }

    // The `option` in the op's row of its table, which lets several ops share a handler.
    template <class Option>
    Option option() const {
        return static_cast<Option>(option_);
    }

    auto arguments() const { return c10::ArrayRef<c10::IValue>(arguments_, inputs()); }
    const c10::IValue &operator[](size_t i) const { return arguments_[i]; }
    const at::Tensor &tensor(size_t i) const { return arguments_[i].toTensor(); }
    int64_t integer(size_t i) const { return arguments_[i].toInt(); }
    double real(size_t i) const { return arguments_[i].toDouble(); }
    bool flag(size_t i) const { return arguments_[i].toBool(); }
    at::Scalar scalar(size_t i) const { return arguments_[i].toScalar(); }
    cairn_tensor view(size_t i) const { return view_of(tensor(i)); }

    // False for None, an undefined tensor, and an argument that this overload lacks.
    bool has(size_t i) const;

    OptionalView optional_view(size_t i) const {
        return has(i) ? OptionalView(view(i)) : OptionalView();
    }

    // Result `k`: the out= or in-place argument if there is one, and otherwise a new tensor.
    cairn_tensor output(size_t k, at::IntArrayRef sizes, at::ScalarType type,
                        at::IntArrayRef strides = {});

    // The same, laid out like `model` where that is dense.
    cairn_tensor output_like(size_t k, const at::Tensor &model, at::ScalarType type);

    // The out= or in-place argument for result `k`, or null.
    const at::Tensor *given_output(size_t k) const;

    // Makes that argument the result, whatever its shape and dtype.
    cairn_tensor use_given_output(size_t k);

    // A result that is never set is an undefined tensor.
    void set_result(size_t k, c10::IValue value) { results_.at(k) = std::move(value); }
    c10::IValue take_result(size_t k);

    // The same for a tensor that other ops have computed, which is copied to any out= argument.
    void set_output(size_t k, const at::Tensor &result);

private:
    const c10::IValue *arguments_;
    const Form &form_;
    int option_;
    cairn_stream *stream_;
    std::array<c10::IValue, 9> results_;
};

} // namespace npu
