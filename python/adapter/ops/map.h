// What the handlers that call cairn_map share.
#pragma once

#include "ops/call.h"

namespace npu {

class MapInputs {
public:
    explicit MapInputs(Call &call) : call_(call) {}

    // A tensor or a Scalar argument.
    MapInputs &add(size_t i);
    MapInputs &add(const cairn_tensor &view);

    MapInputs &add(cairn_value value) {
        values_.at(count_++) = value;
        return *this;
    }

    // Gives the op's result `k`.
    void run(cairn_function function, size_t k = 0);

    // Writes a view that the handler has laid out.
    void run_into(cairn_function function, const cairn_tensor &out) const {
        launched(cairn_map(call_.stream(), function, &out, values_.data(), count_));
    }

private:
    MapInputs &add_cpu_number(const at::Tensor &tensor);

    Call &call_;
    std::array<cairn_tensor, 5> views_;
    std::array<cairn_value, 5> values_;
    int count_ = 0;
    bool has_float_ = false;
    std::optional<cairn_dtype> typed_number_;
};

inline cairn_function function_of(const Call &call) {
    return call.option<cairn_function>();
}

// The op's arguments are the function's inputs, in order.
void map_plain(Call &call);

// For ops that PyTorch gives no type promotion, even to their outputs.
void map_strict(Call &call);

// Declines unless all tensors, given outputs included, have one floating dtype.
void require_floats_alike(const Call &call);

} // namespace npu
