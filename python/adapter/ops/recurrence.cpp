#include "ops/recurrence.h"

#include "device/storage.h"
#include "device/waits.h"
#include "ops/call.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <numeric>

namespace npu {
namespace {

using PackedRows = StepOrder::Rows;

void append_rows(std::vector<PackedRows> &runs, PackedRows rows) {
    if (!runs.empty() && runs.back().first + runs.back().count == rows.first)
        runs.back().count += rows.count;
    else if (rows.count > 0)
        runs.push_back(rows);
}

at::Tensor joined_rows(const at::Tensor &matrix, const std::vector<PackedRows> &runs) {
    std::vector<at::Tensor> parts;
    parts.reserve(runs.size());
    for (PackedRows run : runs)
        parts.push_back(matrix.narrow(0, run.first, run.count));
    return parts.size() == 1 ? parts[0] : at::cat(parts);
}

// A matrix that may be absent. Steps take Cairn's views of it, which cost far less than PyTorch's.
class StepMatrix {
public:
    explicit StepMatrix(const at::Tensor &tensor) : whole_(tensor) {}

    explicit operator bool() const { return whole_.get() != nullptr; }
    const cairn_tensor *get() const { return whole_.get(); }

    OptionalView rows(int64_t first, int64_t count) const {
        if (!*this)
            return {};
        cairn_tensor view = *get();
        view.offset += first * view.strides[0];
        view.shape[0] = count;
        return OptionalView(view);
    }

private:
    OptionalView whole_;
};

// The histories and packed matrices of one pass, and each one's rows at a step.
struct StepMatrices {
    struct At {
        OptionalView gates, hidden_gates, unprojected, hidden, cell, hidden_before, cell_before;
    };

    StepMatrices(const Activations &own, int64_t sequences)
        : gates(own.gates), hidden_gates(own.hidden_gates), unprojected(own.unprojected),
          hidden(own.hidden), cell(own.cell), initial_rows(sequences) {}

    At at(const StepOrder::Step &step) const {
        auto [first, count] = step.packed;
        return {gates.rows(first, count),
                hidden_gates.rows(first, count),
                unprojected.rows(first, count),
                hidden.rows(initial_rows + first, count),
                cell.rows(initial_rows + first, count),
                hidden.rows(step.before, count),
                cell.rows(step.before, count)};
    }

    StepMatrix gates, hidden_gates, unprojected, hidden, cell;
    int64_t initial_rows;
};

cairn_cell cell_at(cairn_cell_kind kind, const StepMatrices::At &now) {
    return {kind, now.gates.get(), now.hidden_gates.get(),
            (kind == CAIRN_CELL_GRU ? now.hidden_before : now.cell_before).get()};
}

void multiply_step(cairn_stream *stream, const OptionalView &out, const OptionalView &rows,
                   const StepMatrix &weight, const cairn_tensor *added) {
    check(cairn_matmul(stream, out.get(), rows.get(), weight.get(), added, 1, 1));
}

at::Tensor history_from(const at::Tensor &initial, int64_t packed_rows) {
    if (!initial.defined())
        return {};
    at::Tensor history = initial.new_empty({initial.size(0) + packed_rows, initial.size(1)});
    history.narrow(0, 0, initial.size(0)).copy_(initial);
    return history;
}

void add_to_rows(const at::Tensor &history, const std::vector<PackedRows> &runs,
                 const at::Tensor &values) {
    int64_t done = 0;
    for (PackedRows run : runs) {
        history.narrow(0, run.first, run.count).add_(values.narrow(0, done, run.count));
        done += run.count;
    }
}

at::Tensor empty_if_defined(const at::Tensor &model) {
    return model.defined() ? model.new_empty(model.sizes()) : at::Tensor();
}

// Fills in `grads`, whose histories start with what the layer's results give them.
void step_backward(const Recurrence &layer, const Activations &activations,
                   const Activations &grads) {
    cairn_stream *stream = current_stream();
    const StepMatrices values(activations, layer.order.sequences);
    const StepMatrices gradients(grads, layer.order.sequences);
    const StepMatrix weight(layer.weights.hidden);
    const StepMatrix projection(layer.weights.projection);
    for (auto step = layer.order.steps.rbegin(); step != layer.order.steps.rend(); ++step) {
        const StepMatrices::At now = values.at(*step);
        const StepMatrices::At grad = gradients.at(*step);
        if (projection)
            multiply_step(stream, grad.unprojected, grad.hidden, projection, nullptr);
        const cairn_cell cell = cell_at(layer.kind, now);
        check(cairn_cell_backward(
            stream, grad.gates.get(), grad.hidden_gates.get(), grad.cell_before.get(),
            (projection ? grad.unprojected : grad.hidden).get(), grad.cell.get(), &cell));
        multiply_step(stream, grad.hidden_before,
                      gradients.hidden_gates ? grad.hidden_gates : grad.gates, weight,
                      grad.hidden_before.get());
    }
}

void step_forward(const Recurrence &layer, const Activations &activations) {
    cairn_stream *stream = current_stream();
    const RecurrentWeights &weights = layer.weights;
    const StepMatrices values(activations, layer.order.sequences);
    const StepMatrix weight(weights.hidden.t());
    const StepMatrix projection(weights.projection.defined() ? weights.projection.t()
                                                             : at::Tensor());
    const OptionalView bias(weights.hidden_bias);
    for (const StepOrder::Step &step : layer.order.steps) {
        const StepMatrices::At now = values.at(step);
        if (values.hidden_gates)
            multiply_step(stream, now.hidden_gates, now.hidden_before, weight, bias.get());
        else
            multiply_step(stream, now.gates, now.hidden_before, weight, now.gates.get());
        const cairn_cell cell = cell_at(layer.kind, now);
        check(cairn_cell_forward(stream, (projection ? now.unprojected : now.hidden).get(),
                                 now.cell.get(), &cell));
        if (projection)
            multiply_step(stream, now.hidden, now.unprojected, projection, nullptr);
    }
}

} // namespace

StepOrder::StepOrder(at::IntArrayRef batch_sizes, bool is_reversed) : sequences(batch_sizes[0]) {
    const auto times = std::ssize(batch_sizes);
    std::vector<int64_t> starts(times);
    std::exclusive_scan(batch_sizes.begin(), batch_sizes.end(), starts.begin(), int64_t{0});
    auto running = [&](int64_t time) { return time >= 0 && time < times ? batch_sizes[time] : 0; };
    const int64_t ahead = is_reversed ? -1 : 1;
    // At each time some sequences go on from the time before, and the rest start.
    for (int64_t time = 0; time < times; time++) {
        int64_t going_on = std::min(running(time - ahead), running(time));
        if (going_on > 0)
            steps.push_back({{starts[time], going_on}, sequences + starts[time - ahead]});
        if (going_on < running(time))
            steps.push_back({{starts[time] + going_on, running(time) - going_on}, going_on});
    }
    for (const Step &step : steps)
        append_rows(previous, {step.before, step.packed.count});
    if (is_reversed)
        std::ranges::reverse(steps);
    // The longest sequences come first.
    for (int64_t time = times - 1; time >= 0; time--) {
        int64_t going_on = std::min(running(time + ahead), running(time));
        append_rows(last, {sequences + starts[time] + going_on, running(time) - going_on});
    }
}

Activations Recurrence::forward(const RecurrentState &initial) const {
    const int64_t rows = input.size(0);
    Activations own;
    if (!weights.input_bias.defined())
        own.gates = input.mm(weights.input.t());
    else if (kind == CAIRN_CELL_GRU)
        own.gates = weights.input_bias.addmm(input, weights.input.t());
    else
        own.gates = weights.input_bias.add(weights.hidden_bias).addmm(input, weights.input.t());
    if (kind == CAIRN_CELL_GRU)
        own.hidden_gates = empty_if_defined(own.gates);
    if (weights.projection.defined())
        own.unprojected = input.new_empty({rows, weights.projection.size(1)});
    own.hidden = history_from(initial.hidden, rows);
    own.cell = history_from(initial.cell, rows);
    without_gil([&] { step_forward(*this, own); });
    return own;
}

at::Tensor Recurrence::output(const Activations &activations) const {
    return activations.hidden.narrow(0, order.sequences, input.size(0));
}

RecurrentState Recurrence::last_state(const Activations &activations) const {
    return {joined_rows(activations.hidden, order.last),
            activations.cell.defined() ? joined_rows(activations.cell, order.last) : at::Tensor()};
}

RecurrentGradients Recurrence::backward(const Activations &activations,
                                        const at::Tensor &grad_output,
                                        const RecurrentState &grad_last, bool needs_input,
                                        bool needs_weights) const {
    const bool is_gru = kind == CAIRN_CELL_GRU;
    // A GRU has no cell state. That history takes the gradient that passes by its gates.
    const at::Tensor &state = is_gru ? activations.hidden : activations.cell;
    const Activations grads = {
        empty_if_defined(activations.gates), empty_if_defined(activations.hidden_gates),
        empty_if_defined(activations.unprojected), input.new_zeros(activations.hidden.sizes()),
        state.defined() ? input.new_zeros(state.sizes()) : at::Tensor()};
    output(grads).copy_(grad_output);
    add_to_rows(grads.hidden, order.last, grad_last.hidden);
    if (activations.cell.defined())
        add_to_rows(grads.cell, order.last, grad_last.cell);
    without_gil([&] { step_backward(*this, activations, grads); });

    RecurrentGradients result;
    result.initial.hidden = grads.hidden.narrow(0, 0, order.sequences).clone();
    if (is_gru)
        result.initial.hidden.add_(grads.cell.narrow(0, 0, order.sequences));
    else if (state.defined())
        result.initial.cell = grads.cell.narrow(0, 0, order.sequences).clone();
    if (needs_input)
        result.input = grads.gates.mm(weights.input);
    if (!needs_weights)
        return result;
    const at::Tensor &of_hidden = is_gru ? grads.hidden_gates : grads.gates;
    result.weights.input = grads.gates.t().mm(input);
    result.weights.hidden = of_hidden.t().mm(joined_rows(activations.hidden, order.previous));
    if (weights.input_bias.defined()) {
        result.weights.input_bias = grads.gates.sum(0);
        result.weights.hidden_bias = is_gru ? of_hidden.sum(0) : result.weights.input_bias.clone();
    }
    if (weights.projection.defined())
        result.weights.projection = output(grads).t().mm(activations.unprojected);
    return result;
}

} // namespace npu
