#include "ops/recurrent.h"

namespace npu {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

at::Tensor biased(const at::Tensor &gates, const OptionalTensor &bias) {
    return bias && bias->defined() ? gates.add(*bias) : gates;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor>
lstm_cell(const at::Tensor &input_gates, const at::Tensor &hidden_gates, const at::Tensor &cell,
          const OptionalTensor &input_bias, const OptionalTensor &hidden_bias) {
    enum Gate { kInput, kForget, kCandidate, kOutput };
    auto gates = biased(input_gates, input_bias).add(biased(hidden_gates, hidden_bias)).chunk(4, 1);
    at::Tensor next = gates[kForget].sigmoid().mul(cell).addcmul(gates[kInput].sigmoid(),
                                                                 gates[kCandidate].tanh());
    return {gates[kOutput].sigmoid().mul(next.tanh()), next, next.new_empty({0})};
}

std::tuple<at::Tensor, at::Tensor>
gru_cell(const at::Tensor &input_gates, const at::Tensor &hidden_gates, const at::Tensor &hidden,
         const OptionalTensor &input_bias, const OptionalTensor &hidden_bias) {
    enum Gate { kReset, kUpdate, kCandidate };
    auto from_input = biased(input_gates, input_bias).chunk(3, 1);
    auto from_hidden = biased(hidden_gates, hidden_bias).chunk(3, 1);
    at::Tensor reset = from_input[kReset].add(from_hidden[kReset]).sigmoid();
    at::Tensor update = from_input[kUpdate].add(from_hidden[kUpdate]).sigmoid();
    at::Tensor candidate = from_input[kCandidate].addcmul(reset, from_hidden[kCandidate]).tanh();
    return {candidate.lerp(hidden, update), hidden.new_empty({0})};
}

} // namespace

void register_recurrent_cells(torch::Library &library) {
    library.impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    library.impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
}

} // namespace npu
