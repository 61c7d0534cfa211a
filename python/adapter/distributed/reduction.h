// The reductions of an accelerator's collectives, in terms of the fewer that Gloo has.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <optional>
#include <vector>

namespace npu {

// Gloo has no average and no PREMUL_SUM, and lacks some dtypes. All tensors here are CPU ones.
class GlooReduction {
public:
    // Throws unless the op is defined for the dtypes of `outputs`.
    GlooReduction(const c10d::ReduceOp &op, int ranks, const std::vector<at::Tensor> &outputs);

    template <class Options>
    Options for_gloo(Options options) const {
        if (is_average_ || factor_)
            options.reduceOp = c10d::ReduceOp::SUM;
        return options;
    }

    // What Gloo reduces in the place of `input`, which may be the same memory. Ranks may lay a
    // tensor out differently, so it is row-major.
    at::Tensor term(const at::Tensor &input) const;

    // Where Gloo may write the total for `output`, which may be the same memory.
    at::Tensor buffer_for(const at::Tensor &output) const;

    // Finishes Gloo's total, and writes it to `output`.
    void store(const at::Tensor &output, const at::Tensor &total) const;

private:
    at::ScalarType working_type(at::ScalarType type) const;

    int ranks_;
    bool is_average_;
    std::optional<at::Scalar> factor_;
};

} // namespace npu
