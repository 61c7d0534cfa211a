#include "ops/int8.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/streams.h"
#include "ops/fused.h"

#include <ATen/ExpandUtils.h>
#include <cairn/private_int8.h>

namespace npu {
namespace {

// The view of an argument that may be absent.
class OptionalOperand {
public:
    explicit OptionalOperand(const std::optional<at::Tensor> &tensor) {
        if (tensor)
            view_ = need(*tensor);
    }

    const cairn_tensor *get() const { return view_ ? &*view_ : nullptr; }

private:
    std::optional<cairn_tensor> view_;
};

// _int_mm, with leading axes that broadcast.
at::Tensor int8_matmul(const at::Tensor &a, const at::Tensor &b) {
    OnDevice on(a.device());
    const cairn_tensor views[] = {need(a), need(b)};
    TORCH_CHECK(a.dim() >= 2 && b.dim() >= 2, "int8_matmul: the factors need two axes or more");
    at::DimVector sizes =
        at::infer_size_dimvector(a.sizes().slice(0, a.dim() - 2), b.sizes().slice(0, b.dim() - 2));
    sizes.push_back(a.size(-2));
    sizes.push_back(b.size(-1));
    Made out(sizes, at::kInt);
    check(cairn_matmul(current_stream(), &out.view, &views[0], &views[1], nullptr, 1, 0));
    return out.tensor;
}

at::Tensor rescale(const at::Tensor &x, const std::optional<at::Tensor> &bias,
                   const std::optional<at::Tensor> &scale,
                   const std::optional<at::Tensor> &row_scale,
                   const std::optional<at::Tensor> &shift, at::ScalarType type, int64_t bits,
                   bool divides) {
    OnDevice on(x.device());
    const cairn_tensor input = need(x);
    const OptionalOperand others[] = {OptionalOperand(bias), OptionalOperand(scale),
                                      OptionalOperand(row_scale), OptionalOperand(shift)};
    const cairn_rescaling rescaling = {.input = &input,
                                       .bias = others[0].get(),
                                       .scale = others[1].get(),
                                       .row_scale = others[2].get(),
                                       .shift = others[3].get(),
                                       .divides = divides,
                                       .bits = static_cast<int>(bits)};
    Made out(x.sizes(), type);
    check(cairn_rescale(current_stream(), &out.view, &rescaling));
    return out.tensor;
}

std::tuple<at::Tensor, at::Tensor>
quantize_rows(const at::Tensor &x, const std::optional<at::Tensor> &smoothing, int64_t bits) {
    OnDevice on(x.device());
    TORCH_CHECK(x.dim() > 0, "quantize_rows: the input needs at least one dimension");
    const cairn_tensor input = need(x);
    const OptionalOperand factors(smoothing);
    Made out(x.sizes(), at::kChar);
    Made scales(x.sizes().slice(0, x.dim() - 1), at::kFloat);
    scales.view.shape[scales.view.rank] = 1;
    scales.view.strides[scales.view.rank++] = 1;
    check(cairn_quantize_rows(current_stream(), &out.view, &scales.view, &input, factors.get(),
                              static_cast<int>(bits)));
    return {out.tensor, scales.tensor};
}

} // namespace

void register_int8_ops(torch::Library &library) {
    auto define = [&library](const char *schema, auto function) {
        library.def(schema, torch::dispatch(c10::DispatchKey::PrivateUse1, function));
    };
    define("int8_matmul(Tensor a, Tensor b) -> Tensor", int8_matmul);
    define("rescale(Tensor x, Tensor? bias, Tensor? scale, Tensor? row_scale, Tensor? shift, "
           "ScalarType dtype, int bits, bool divides) -> Tensor",
           rescale);
    define("quantize_rows(Tensor x, Tensor? smoothing, int bits) -> (Tensor, Tensor)",
           quantize_rows);
}

} // namespace npu
