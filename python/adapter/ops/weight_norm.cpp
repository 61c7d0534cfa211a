// Weight normalisation, w = v g / |v|, in other native ops. 16-bit weights are worked on in
// float32.
#include "ops/call.h"
#include "ops/tables.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/linalg_vector_norm.h>

namespace npu {
namespace {

// The axes that a norm covers, for v in argument `first`, g after it, and the kept axis last.
at::DimVector weight_norm_axes(const Call &call, size_t first) {
    cairn_tensor v = call.view(first);
    cairn_tensor g = call.view(first + 1);
    int64_t kept = call.integer(call.inputs() - 1);
    accept_if(call.tensor(first).is_floating_point() && g.dtype == v.dtype, {"dtype"});
    accept_if(v.rank > 1 && g.rank == v.rank && (kept == 0 || kept == v.rank - 1) &&
              call.tensor(first).numel() > 0);
    at::DimVector axes;
    for (int axis = 0; axis < v.rank; axis++) {
        accept_if(g.shape[axis] == (axis == kept ? v.shape[axis] : 1));
        if (axis != kept)
            axes.push_back(axis);
    }
    return axes;
}

void weight_norm(Call &call) {
    at::DimVector axes = weight_norm_axes(call, 0);
    at::ScalarType type = call.tensor(0).scalar_type();
    at::Tensor norms =
        at::linalg_vector_norm(call.tensor(0), 2, axes, true, at::toOpMathType(type));
    call.set_result(0, call.tensor(0).mul(call.tensor(1).div(norms)).to(type));
    call.set_result(1, norms);
}

void weight_norm_backward(Call &call) {
    at::DimVector axes = weight_norm_axes(call, 1);
    const at::Tensor &v = call.tensor(1);
    const at::Tensor &g = call.tensor(2);
    const at::Tensor &norms = call.tensor(3);
    accept_if(sizes_of(call.view(0)) == v.sizes() && sizes_of(call.view(3)) == g.sizes());
    at::Tensor grad = call.tensor(0).to(at::toOpMathType(v.scalar_type()));
    at::Tensor grad_g = grad.mul(v).sum(axes, true).div_(norms);
    at::Tensor grad_v = grad.addcmul(v, grad_g.div(norms), -1).mul_(g.div(norms));
    call.set_result(0, grad_v.to(v.scalar_type()));
    call.set_result(1, grad_g.to(g.scalar_type()));
}

} // namespace

NativeOps weight_norm_ops() {
    return {
        {"_weight_norm_interface", weight_norm},
        {"_weight_norm_interface_backward", weight_norm_backward},
    };
}

} // namespace npu
