// One direction of one recurrent layer, forward and backward. The inputs of all time steps take one
// product, as does each weight's gradient. A step takes one product and one of Cairn's cells.
//
// Inputs and outputs are packed: a row for each sequence that is running, time after time. A
// history holds the initial state's rows and then the packed ones, so a step always finds the state
// before it in the same matrix.
#pragma once

#include "adapter.h"

#include <vector>

namespace npu {

// The order in which one direction visits the packed rows.
struct StepOrder {
    struct Rows {
        int64_t first, count;
    };
    struct Step {
        Rows packed;
        int64_t before; // the history's row that has the first of their states
    };

    // `batch_sizes` has the number of sequences at each time, which is positive and never grows.
    StepOrder(at::IntArrayRef batch_sizes, bool is_reversed);

    int64_t sequences;
    std::vector<Step> steps;
    // The history's rows with the state before each packed row, and with each sequence's last one.
    std::vector<Rows> previous, last;
};

// Any tensor that the layer lacks is undefined, in these structs and in their gradients.
struct RecurrentWeights {
    at::Tensor input, hidden, input_bias, hidden_bias, projection;
};

struct RecurrentState {
    at::Tensor hidden, cell;
};

// What the forward pass leaves for the backward one. The states are histories.
struct Activations {
    at::Tensor gates, hidden_gates, unprojected, hidden, cell;
};

struct RecurrentGradients {
    at::Tensor input;
    RecurrentState initial;
    RecurrentWeights weights;
};

// The tensors are on the current device, with one of Cairn's 16- or 32-bit floating dtypes and
// shapes that fit. Autograd sees none of this.
struct Recurrence {
    Activations forward(const RecurrentState &initial) const;
    at::Tensor output(const Activations &activations) const;
    RecurrentState last_state(const Activations &activations) const;

    RecurrentGradients backward(const Activations &activations, const at::Tensor &grad_output,
                                const RecurrentState &grad_last, bool needs_input,
                                bool needs_weights) const;

    cairn_cell_kind kind;
    StepOrder order;
    at::Tensor input;
    RecurrentWeights weights;
};

} // namespace npu
