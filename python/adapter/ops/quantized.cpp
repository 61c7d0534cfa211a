#include "ops/quantized.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

namespace npu {
namespace {

using MaybeTensor = std::optional<at::Tensor>;

// [bits, group, subgroup, scale type, has offsets, is rotated], which is also how a format is
// stored. The last may be left out, for 0.
cairn_weight_format format_of(at::IntArrayRef numbers) {
    constexpr std::array scale_dtypes = {CAIRN_FLOAT32, CAIRN_FLOAT16, CAIRN_BFLOAT16};
    auto is_int = [](int64_t number) { return std::in_range<int>(number); };
    auto is_flag = [](int64_t number) { return number == 0 || number == 1; };
    TORCH_CHECK((numbers.size() == 5 || numbers.size() == 6) &&
                    std::ranges::all_of(numbers, is_int) && numbers[3] >= 0 && numbers[3] <= 2 &&
                    std::ranges::all_of(numbers.slice(4), is_flag),
                "A weight's format is [bits, group, subgroup, scale type from 0 to 2, has offsets, "
                "is rotated], not ",
                numbers);
    return {static_cast<int>(numbers[0]),
            static_cast<int>(numbers[1]),
            static_cast<int>(numbers[2]),
            scale_dtypes.at(numbers[3]),
            numbers[4] == 1,
            numbers.size() == 6 && numbers[5] == 1};
}

std::vector<int64_t> packed_size(at::IntArrayRef numbers, int64_t rows, int64_t columns) {
    const cairn_weight_format format = format_of(numbers);
    std::vector<int64_t> size(2);
    check(cairn_packed_shape(&format, rows, columns, size.data()));
    return size;
}

// One call's tensors, which are all on the device of the first. Cairn works on the CPU's in place,
// so that a quantised model also runs before it is moved.
class QuantizedCall {
public:
    explicit QuantizedCall(const at::Tensor &first) : device_(first.device()) {
        if (!device_.is_cpu())
            on_.emplace(device_);
    }

    const cairn_tensor *view(const MaybeTensor &tensor) {
        if (!tensor || !tensor->defined())
            return nullptr;
        if (tensor->device() != device_)
            refuse_two_devices(device_, tensor->device());
        cairn_tensor &view = views_.at(used_++);
        TORCH_CHECK(on_ ? describe(*tensor, view) : describe_layout(*tensor, view),
                    "Quantised ops do not take a ", tensor->dtype(), " tensor of shape ",
                    tensor->sizes());
        if (!on_) {
            const c10::Storage &storage = tensor->storage();
            check(cairn_buffer_wrap(const_cast<void *>(storage.data()), storage.nbytes(),
                                    &view.buffer));
            wrapped_.emplace_back(view.buffer, cairn_buffer_free);
        }
        return &view;
    }

    cairn_quantized weight(const at::Tensor &packed, at::IntArrayRef format, int64_t rows,
                           int64_t columns) {
        return {*view(packed), format_of(format), rows, columns};
    }

    cairn_stream *stream() const {
        if (!on_ && capturing_stream())
            refuse_under_capture("A quantised layer on the CPU cannot run during graph capture");
        return current_stream();
    }

    void finish(cairn_status status) const {
        check(status);
        if (!on_)
            wait_for([own = stream()] { return cairn_stream_synchronize(own); });
    }

private:
    c10::Device device_;
    std::optional<OnDevice> on_;
    std::array<cairn_tensor, 6> views_;
    size_t used_ = 0;
    std::vector<std::unique_ptr<cairn_buffer, void (*)(cairn_buffer *)>> wrapped_;
};

// A weight's size is never symbolic in a way that matters, so this may specialise it.
at::Tensor empty_packed(const at::Tensor &weight, at::IntArrayRef format) {
    TORCH_CHECK(weight.dim() == 2, "A weight to quantise should be a matrix, not ",
                weight.sym_sizes());
    return weight.new_empty(packed_size(format, weight.sym_size(0).guard_int(__FILE__, __LINE__),
                                        weight.sym_size(1).guard_int(__FILE__, __LINE__)),
                            at::kByte);
}

at::Tensor empty_pack(const at::Tensor &codes, const at::Tensor & /*scales*/,
                      const MaybeTensor & /*offsets*/, const MaybeTensor & /*subscales*/,
                      const MaybeTensor & /*suboffsets*/, at::IntArrayRef format) {
    return empty_packed(codes, format);
}

at::Tensor quantize(const at::Tensor &weight, at::IntArrayRef format) {
    QuantizedCall call(weight);
    at::Tensor packed = empty_packed(weight, format);
    const cairn_quantized out = call.weight(packed, format, weight.size(0), weight.size(1));
    call.finish(cairn_quantize(call.stream(), &out, call.view(weight)));
    return packed;
}

at::Tensor pack(const at::Tensor &codes, const at::Tensor &scales, const MaybeTensor &offsets,
                const MaybeTensor &subscales, const MaybeTensor &suboffsets,
                at::IntArrayRef format) {
    QuantizedCall call(codes);
    at::Tensor packed = empty_packed(codes, format);
    const cairn_quantized out = call.weight(packed, format, codes.size(0), codes.size(1));
    const cairn_weight_codes given = {call.view(codes), call.view(scales), call.view(offsets),
                                      call.view(subscales), call.view(suboffsets)};
    call.finish(cairn_pack_codes(call.stream(), &out, &given));
    return packed;
}

at::Tensor empty_dequantized(const at::Tensor &packed, at::IntArrayRef /*format*/, int64_t rows,
                             int64_t columns, const MaybeTensor &indices, at::ScalarType type) {
    std::vector<c10::SymInt> sizes =
        indices ? indices->sym_sizes().vec() : std::vector<c10::SymInt>{rows};
    sizes.emplace_back(columns);
    return packed.new_empty_symint(sizes, type);
}

at::Tensor dequantize(const at::Tensor &packed, at::IntArrayRef format, int64_t rows,
                      int64_t columns, const MaybeTensor &indices, at::ScalarType type) {
    QuantizedCall call(packed);
    const cairn_quantized weight = call.weight(packed, format, rows, columns);
    const MaybeTensor list = indices ? MaybeTensor(indices->reshape(-1)) : std::nullopt;
    at::Tensor out = empty_dequantized(packed, format, rows, columns, indices, type);
    call.finish(cairn_dequantize(call.stream(),
                                 call.view(out.view({list ? list->numel() : rows, columns})),
                                 &weight, call.view(list)));
    return out;
}

// The result of a product of `x`, whose last axis becomes `width` long.
at::Tensor empty_product(const at::Tensor &x, int64_t width) {
    TORCH_CHECK(x.dim() > 0, "The input of a quantised layer needs at least one dimension");
    std::vector<c10::SymInt> sizes = x.sym_sizes().vec();
    sizes.back() = width;
    return x.new_empty_symint(sizes);
}

at::Tensor as_matrix(const at::Tensor &x) {
    return x.dim() == 2
               ? x
               : x.reshape({c10::multiply_integers(x.sizes().slice(0, x.dim() - 1)), x.size(-1)});
}

at::Tensor empty_linear(const at::Tensor &x, const at::Tensor & /*packed*/,
                        at::IntArrayRef /*format*/, int64_t rows, const MaybeTensor & /*bias*/,
                        const MaybeTensor & /*ends*/) {
    return empty_product(x, rows);
}

at::Tensor quantized_linear(const at::Tensor &x, const at::Tensor &packed, at::IntArrayRef format,
                            int64_t rows, const MaybeTensor &bias, const MaybeTensor &ends) {
    QuantizedCall call(x);
    at::Tensor out = empty_product(x, rows);
    const at::Tensor matrix = as_matrix(x);
    const cairn_quantized weight = call.weight(packed, format, rows, x.size(-1));
    call.finish(cairn_quantized_matmul(call.stream(), call.view(as_matrix(out)), call.view(matrix),
                                       &weight, call.view(bias), call.view(ends)));
    return out;
}

at::Tensor empty_gradient(const at::Tensor &grad, const at::Tensor & /*packed*/,
                          at::IntArrayRef /*format*/, int64_t columns,
                          const MaybeTensor & /*ends*/) {
    return empty_product(grad, columns);
}

at::Tensor input_gradient(const at::Tensor &grad, const at::Tensor &packed, at::IntArrayRef format,
                          int64_t columns, const MaybeTensor &ends) {
    QuantizedCall call(grad);
    at::Tensor out = empty_product(grad, columns);
    const at::Tensor matrix = as_matrix(grad);
    const cairn_quantized weight = call.weight(packed, format, grad.size(-1), columns);
    call.finish(cairn_quantized_matmul_backward(call.stream(), call.view(as_matrix(out)),
                                                call.view(matrix), &weight, call.view(ends)));
    return out;
}

template <class Signature>
auto own_op(const char *name) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

const auto &linear_op() {
    static const auto op = own_op<decltype(quantized_linear)>("cairn::quantized_linear");
    return op;
}

const auto &gradient_op() {
    static const auto op = own_op<decltype(input_gradient)>("cairn::quantized_linear_backward");
    return op;
}

// The product with W^T and the product with W are each other's derivative.
struct QuantizedProduct : torch::autograd::Function<QuantizedProduct> {
    static at::Tensor forward(torch::autograd::AutogradContext *context, const at::Tensor &x,
                              const MaybeTensor &bias, const at::Tensor &packed,
                              const MaybeTensor &ends, at::IntArrayRef format, int64_t width,
                              bool is_linear) {
        at::AutoDispatchBelowADInplaceOrView below;
        at::Tensor out = is_linear ? linear_op().call(x, packed, format, width, bias, ends)
                                   : gradient_op().call(x, packed, format, width, ends);
        context->save_for_backward({packed, ends.value_or(at::Tensor())});
        context->saved_data["format"] = format.vec();
        context->saved_data["width"] = x.sym_size(-1).guard_int(__FILE__, __LINE__);
        context->saved_data["is_linear"] = is_linear;
        context->saved_data["has_bias"] = bias.has_value();
        return out;
    }

    static torch::autograd::variable_list backward(torch::autograd::AutogradContext *context,
                                                   const torch::autograd::variable_list &grads) {
        const torch::autograd::variable_list saved = context->get_saved_variables();
        const MaybeTensor ends = saved[1].defined() ? MaybeTensor(saved[1]) : std::nullopt;
        const std::vector<int64_t> format = context->saved_data["format"].toIntVector();
        const int64_t width = context->saved_data["width"].toInt();
        const at::Tensor &grad = grads[0];
        torch::autograd::variable_list out(7);
        if (context->needs_input_grad(0))
            out[0] = context->saved_data["is_linear"].toBool()
                         ? gradient_op().call(grad, saved[0], format, width, ends)
                         : linear_op().call(grad, saved[0], format, width, std::nullopt, ends);
        if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(1))
            out[1] = grad.sum_to_size_symint({grad.sym_size(-1)});
        return out;
    }
};

bool is_tracked(const MaybeTensor &tensor) {
    return tensor && tensor->defined() &&
           ((c10::GradMode::is_enabled() && tensor->requires_grad()) ||
            tensor->_fw_grad(0).defined());
}

at::Tensor track_linear(const at::Tensor &x, const at::Tensor &packed, at::IntArrayRef format,
                        int64_t rows, const MaybeTensor &bias, const MaybeTensor &ends) {
    if (is_tracked(x) || is_tracked(bias))
        return QuantizedProduct::apply(x, bias, packed, ends, format, rows, true);
    at::AutoDispatchBelowADInplaceOrView below;
    return linear_op().call(x, packed, format, rows, bias, ends);
}

at::Tensor track_gradient(const at::Tensor &grad, const at::Tensor &packed, at::IntArrayRef format,
                          int64_t columns, const MaybeTensor &ends) {
    return QuantizedProduct::apply(grad, MaybeTensor(), packed, ends, format, columns, false);
}

// Under autocast it works in the same dtype as the linear layer that it replaces.
at::Tensor cast_linear(const at::Tensor &x, const at::Tensor &packed, at::IntArrayRef format,
                       int64_t rows, const MaybeTensor &bias, const MaybeTensor &ends) {
    const c10::DeviceType device = x.device().type();
    const at::ScalarType type = at::autocast::get_autocast_dtype(device);
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return linear_op().call(at::autocast::cached_cast(type, x, device), packed, format, rows,
                            at::autocast::cached_cast(type, bias, device), ends);
}

} // namespace

void register_quantized_ops(torch::Library &library) {
    using enum c10::DispatchKey;
    auto define = [&library](const std::string &name, const char *signature, auto run, auto empty) {
        library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
        for (c10::DispatchKey key : {PrivateUse1, CPU})
            library.impl(name.c_str(), torch::dispatch(key, run));
        library.impl(name.c_str(), torch::dispatch(Meta, empty));
    };
    library.def("packed_size(int[] format, int rows, int columns) -> int[]", packed_size);
    define("quantize", "(Tensor weight, int[] format) -> Tensor", quantize, empty_packed);
    define("pack",
           "(Tensor codes, Tensor scales, Tensor? offsets, Tensor? subscales, Tensor? suboffsets, "
           "int[] format) -> Tensor",
           pack, empty_pack);
    define("dequantize",
           "(Tensor packed, int[] format, int rows, int columns, Tensor? indices, ScalarType dtype)"
           " -> Tensor",
           dequantize, empty_dequantized);
    define("quantized_linear",
           "(Tensor x, Tensor packed, int[] format, int rows, Tensor? bias=None, Tensor? ends=None)"
           " -> Tensor",
           quantized_linear, empty_linear);
    define("quantized_linear_backward",
           "(Tensor grad, Tensor packed, int[] format, int columns, Tensor? ends) -> Tensor",
           input_gradient, empty_gradient);
    library.impl("quantized_linear", torch::dispatch(Autograd, track_linear));
    library.impl("quantized_linear_backward", torch::dispatch(Autograd, track_gradient));
    for (c10::DispatchKey key : {AutocastPrivateUse1, AutocastCPU})
        library.impl("quantized_linear", torch::dispatch(key, cast_linear));
}

} // namespace npu
