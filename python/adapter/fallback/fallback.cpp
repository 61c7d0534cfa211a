#include "fallback/fallback.h"

#include "fallback/host_call.h"
#include "fallback/widening.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace npu {
namespace {

// Their default kernels are the CPU's: they use a tensor's address without asking for its device.
// That would overtake queued work, and fault if the tensor were not in RAM.
constexpr const char *kReadAddresses[] = {
    "_sobol_engine_draw",
    "_sobol_engine_ff_",
    "_sobol_engine_scramble_",
    "_sobol_engine_initialize_state_",
    "_grid_sampler_2d_cpu_fallback",
    "_grid_sampler_2d_cpu_fallback_backward",
    "_nnpack_spatial_convolution",
    "_rowwise_prune",
    "_test_parallel_materialize",
    "choose_qparams_optimized",
    "fbgemm_linear_quantize_weight",
    "logspace.Tensor_Tensor_out",
    "logspace.Tensor_Scalar_out",
    "logspace.Scalar_Tensor_out",
    "range.out_",
};

// So do these, and they cannot be host calls: their tensors hold objects of a CPU library, or are
// written though the schema does not say so.
constexpr const char *kOnlyForTheCpu[] = {
    "_saturate_weight_to_fp16",
    "_wrapped_linear_prepack",
    "_wrapped_quantized_linear_prepacked",
    "fbgemm_linear_fp16_weight",
    "fbgemm_linear_fp16_weight.out",
    "fbgemm_linear_fp16_weight_fp32_activation",
    "fbgemm_linear_fp16_weight_fp32_activation.out",
    "fbgemm_linear_int8_weight",
    "fbgemm_linear_int8_weight_fp32_activation",
    "fbgemm_pack_gemm_matrix_fp16",
    "fbgemm_pack_quantized_matrix",
    "fbgemm_pack_quantized_matrix.KN",
    "quantized_gru_cell",
    "quantized_lstm_cell",
    "quantized_rnn_relu_cell",
    "quantized_rnn_tanh_cell",
};

void refuse_off_the_cpu(const c10::OperatorHandle &op, torch::jit::Stack *) {
    TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(), " takes only CPU tensors: use .cpu()");
}

// Its default kernel reads the shape from that tensor's address.
void reshape_from_cpu_tensor(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    stack->back() = stack->back().toTensor().cpu();
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

} // namespace

void register_host_calls(torch::Library &library, torch::Library &fallback) {
    fallback.fallback(torch::CppFunction::makeFromBoxedFunction<&host_call>());
    // These have a default kernel, so the fallback never sees them. On this device that kernel
    // fails, is slow or cannot be captured.
    for (const char *name : {"mode.values", "_linalg_check_errors"})
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<&widen_or_host_call>());
    for (const char *name : kReadAddresses)
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<&host_call>());
    for (const char *name : kOnlyForTheCpu)
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<&refuse_off_the_cpu>());
    for (auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1})
        (new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__))
            ->impl("_reshape_from_tensor",
                   torch::CppFunction::makeFromBoxedFunction<&reshape_from_cpu_tensor>());
}

} // namespace npu
