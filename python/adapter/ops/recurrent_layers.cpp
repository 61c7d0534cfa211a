#include "ops/recurrent_layers.h"

#include "device/device.h"
#include "device/storage.h"
#include "ops/recurrence.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <numeric>

namespace npu {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Its tensors come in one list: the packed input, one or two states, and each direction's weights.
struct LayerForm : torch::CustomClassHolder {
    size_t states() const { return kind == CAIRN_CELL_LSTM ? 2 : 1; }
    size_t weights() const { return 2 + (has_biases ? 2 : 0) + (has_projection ? 1 : 0); }
    size_t first_weight(int64_t direction) const { return 1 + states() + direction * weights(); }

    Recurrence recurrence(at::TensorList tensors, int64_t direction) const {
        at::TensorList own = tensors.slice(first_weight(direction), weights());
        const at::Tensor none;
        return {kind,
                StepOrder(batch_sizes, direction == 1),
                tensors[0],
                {own[0], own[1], has_biases ? own[2] : none, has_biases ? own[3] : none,
                 has_projection ? own.back() : none}};
    }

    // From the layer's tensors, its results or their gradients.
    RecurrentState state(at::TensorList tensors, int64_t direction) const {
        return {tensors[1][direction], states() == 2 ? tensors[2][direction] : at::Tensor()};
    }

    cairn_cell_kind kind = CAIRN_CELL_LSTM;
    bool has_biases = false, has_projection = false;
    int64_t directions = 1;
    std::vector<int64_t> batch_sizes;
};

const char *const kRecurrentOps[] = {"aten::rnn_tanh", "aten::rnn_relu", "aten::gru", "aten::lstm"};

// PyTorch's own kernel, whose plain ops anything can follow.
void run_plain_ops(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
}

// The layer again in plain ops, for gradients that have gradients of their own or are batched.
variable_list differentiable_gradients(const LayerForm &form, at::TensorList given,
                                       const variable_list &grads) {
    const bool creates_graph = at::GradMode::is_enabled();
    const at::AutoGradMode recording(true);
    // Each use gets its own gradient, even where one tensor is given twice or comes from another.
    variable_list tensors;
    variable_list wanted;
    for (const at::Tensor &tensor : given) {
        tensors.push_back(tensor.alias());
        if (tensor.requires_grad())
            wanted.push_back(tensors.back());
    }
    const at::TensorList list(tensors);
    torch::jit::Stack stack;
    torch::jit::push(stack, list[0], at::tensor(form.batch_sizes, at::kLong),
                     form.states() == 2 ? c10::IValue(list.slice(1, 2)) : c10::IValue(list[1]),
                     list.slice(form.first_weight(0)), form.has_biases, int64_t{1}, 0.0, false,
                     form.directions == 2);
    run_plain_ops(c10::Dispatcher::singleton().findSchemaOrThrow(kRecurrentOps[form.kind], "data"),
                  stack);
    variable_list results;
    variable_list pulls;
    for (size_t i = 0; i < stack.size(); i++) {
        if (stack[i].toTensor().requires_grad()) {
            results.push_back(stack[i].toTensor());
            pulls.push_back(grads[i]);
        }
    }
    const variable_list found =
        torch::autograd::grad(results, wanted, pulls, true, creates_graph, true);
    auto next = found.begin();
    variable_list all;
    for (const at::Tensor &tensor : given)
        all.push_back(tensor.requires_grad() ? *next++ : at::Tensor());
    return all;
}

void append_stacked(variable_list &list, const std::vector<RecurrentState> &directions) {
    for (auto part : {&RecurrentState::hidden, &RecurrentState::cell}) {
        variable_list parts;
        for (const RecurrentState &state : directions)
            parts.push_back(state.*part);
        if (parts[0].defined())
            list.push_back(at::stack(parts));
    }
}

// Gives the packed output and the last states.
struct RecurrentLayer : torch::autograd::Function<RecurrentLayer> {
    static constexpr size_t kSavedEach = 5;

    static variable_list forward(AutogradContext *context, at::TensorList tensors,
                                 const c10::intrusive_ptr<LayerForm> &form) {
        const at::AutoDispatchBelowADInplaceOrView untracked;
        variable_list saved = tensors.vec();
        variable_list outputs;
        std::vector<RecurrentState> last;
        for (int64_t direction = 0; direction < form->directions; direction++) {
            const Recurrence recurrence = form->recurrence(tensors, direction);
            const Activations own = recurrence.forward(form->state(tensors, direction));
            saved.insert(saved.end(),
                         {own.gates, own.hidden_gates, own.unprojected, own.hidden, own.cell});
            outputs.push_back(recurrence.output(own));
            last.push_back(recurrence.last_state(own));
        }
        context->save_for_backward(saved);
        context->saved_data["form"] = c10::IValue::make_capsule(form);
        variable_list results = {at::cat(outputs, 1)};
        append_stacked(results, last);
        return results;
    }

    static variable_list backward(AutogradContext *context, const variable_list &grads) {
        const auto capsule = context->saved_data["form"].toCapsule();
        const auto &form = static_cast<const LayerForm &>(*capsule);
        const variable_list saved = context->get_saved_variables();
        const size_t count = form.first_weight(form.directions);
        const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
        variable_list result =
            at::GradMode::is_enabled() || at::areAnyTensorSubclassLike(grads)
                ? differentiable_gradients(form, at::TensorList(saved).slice(0, count), grads)
                : gradients(*context, form, saved, grads);
        result.resize(count + 1); // the form has none
        return result;
    }

    static variable_list gradients(const AutogradContext &context, const LayerForm &form,
                                   const variable_list &saved, const variable_list &grads) {
        const OnDevice on(saved[0].device());
        const at::AutoDispatchBelowADInplaceOrView untracked;
        const variable_list grad_outputs = grads[0].chunk(form.directions, 1);
        at::Tensor grad_input;
        variable_list grad_weights;
        std::vector<RecurrentState> grad_initial;
        for (int64_t direction = 0; direction < form.directions; direction++) {
            bool needs_weights = false;
            for (size_t i = 0; i < form.weights(); i++)
                needs_weights |= context.needs_input_grad(form.first_weight(direction) + i);
            const at::Tensor *kept =
                &saved[form.first_weight(form.directions) + direction * kSavedEach];
            const auto [input, initial, weights] =
                form.recurrence(saved, direction)
                    .backward({kept[0], kept[1], kept[2], kept[3], kept[4]},
                              grad_outputs[direction], form.state(grads, direction),
                              context.needs_input_grad(0), needs_weights);
            grad_input = grad_input.defined() ? grad_input.add_(input) : input;
            grad_initial.push_back(initial);
            grad_weights.insert(grad_weights.end(), {weights.input, weights.hidden});
            if (form.has_biases)
                grad_weights.insert(grad_weights.end(), {weights.input_bias, weights.hidden_bias});
            if (form.has_projection)
                grad_weights.push_back(weights.projection);
        }
        variable_list result = {grad_input};
        append_stacked(result, grad_initial);
        result.insert(result.end(), grad_weights.begin(), grad_weights.end());
        return result;
    }
};

// A call of one of the ops, whose "data" overloads take a packed input and its batch sizes.
class RecurrentCall {
public:
    RecurrentCall(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments)
        : is_packed_(op.schema().overload_name() == "data"), input_(arguments[0].toTensor()) {
        form_->kind = static_cast<cairn_cell_kind>(
            std::ranges::find(kRecurrentOps, op.schema().name()) - kRecurrentOps);
        if (is_packed_)
            batch_sizes_ = arguments[1].toTensor();
        const c10::IValue *rest = &arguments[is_packed_ ? 2 : 1];
        states_ = rest[0].isTensor() ? variable_list{rest[0].toTensor()} : rest[0].toTensorVector();
        weights_ = rest[1].toTensorVector();
        form_->has_biases = rest[2].toBool();
        layers_ = rest[3].toInt();
        dropout_ = rest[4].toDouble();
        is_training_ = rest[5].toBool();
        form_->directions = rest[6].toBool() ? 2 : 1;
        is_batch_first_ = !is_packed_ && rest[7].toBool();
    }

    // False if only PyTorch's own kernel can give the result, or the error.
    bool accept() {
        auto is_plain = [&](const at::Tensor &tensor) {
            cairn_tensor view;
            return tensor.defined() && !at::isTensorSubclassLike(tensor) &&
                   tensor.device() == input_.device() && tensor.dtype() == input_.dtype() &&
                   !tensor._fw_grad(0).defined() && tensor.numel() > 0 && describe(tensor, view);
        };
        return is_plain(input_) && std::ranges::all_of(states_, is_plain) &&
               std::ranges::all_of(weights_, is_plain) && input_.is_floating_point() &&
               input_.scalar_type() != at::kDouble && read_batch_sizes() && read_shapes();
    }

    variable_list run() const {
        const OnDevice on(input_.device());
        const at::Tensor by_time = is_batch_first_ ? input_.transpose(0, 1) : input_;
        at::Tensor x = by_time.flatten(0, -2);
        std::vector<variable_list> last(states_.size());
        const size_t each = form_->directions * form_->weights();
        for (int64_t layer = 0; layer < layers_; layer++) {
            const bool drops = layer > 0 && is_training_ && dropout_ != 0;
            variable_list tensors = {drops ? at::dropout(x, dropout_, true) : x};
            for (const at::Tensor &state : states_)
                tensors.push_back(state.narrow(0, layer * form_->directions, form_->directions));
            const at::TensorList own = at::TensorList(weights_).slice(layer * each, each);
            tensors.insert(tensors.end(), own.begin(), own.end());
            const variable_list results = RecurrentLayer::apply(at::TensorList(tensors), form_);
            x = results[0];
            for (size_t i = 0; i < last.size(); i++)
                last[i].push_back(results[1 + i]);
        }
        if (!is_packed_)
            x = at::_unsafe_view(x, {by_time.size(0), by_time.size(1), x.size(1)});
        variable_list results = {is_batch_first_ ? x.transpose(0, 1) : x};
        for (const variable_list &layers : last)
            results.push_back(layers.size() == 1 ? layers[0] : at::cat(layers));
        return results;
    }

private:
    bool read_batch_sizes() {
        std::vector<int64_t> &sizes = form_->batch_sizes;
        if (input_.dim() != (is_packed_ ? 2 : 3))
            return false;
        if (!is_packed_) {
            sizes.assign(input_.size(is_batch_first_ ? 1 : 0),
                         input_.size(is_batch_first_ ? 0 : 1));
            return true;
        }
        if (at::isTensorSubclassLike(batch_sizes_) || !batch_sizes_.is_cpu() ||
            batch_sizes_.scalar_type() != at::kLong || batch_sizes_.dim() != 1 ||
            !batch_sizes_.is_contiguous() || batch_sizes_.numel() == 0)
            return false;
        const int64_t *first = batch_sizes_.const_data_ptr<int64_t>();
        sizes.assign(first, first + batch_sizes_.numel());
        return std::ranges::is_sorted(sizes, std::greater()) && sizes.back() > 0 &&
               sizes[0] <= input_.size(0) &&
               std::reduce(sizes.begin(), sizes.end()) == input_.size(0);
    }

    bool read_shapes() {
        LayerForm &form = *form_;
        auto has_every_layer = [&](const at::Tensor &state) {
            return state.dim() == 3 && state.size(0) % form.directions == 0 &&
                   state.size(0) / form.directions == layers_ &&
                   state.size(1) == form.batch_sizes[0];
        };
        if (states_.size() != form.states() || !std::ranges::all_of(states_, has_every_layer))
            return false;
        const int64_t width = states_[0].size(2);
        const int64_t unprojected = states_.back().size(2);
        const int64_t gates_of_kind[] = {1, 1, 3, 4};
        const int64_t gates = gates_of_kind[form.kind] * unprojected;
        form.has_projection = width != unprojected;
        std::vector<at::DimVector> shapes;
        for (int64_t i = 0; i < layers_ * form.directions; i++) {
            shapes.push_back(
                {gates, i < form.directions ? input_.size(-1) : width * form.directions});
            shapes.push_back({gates, width});
            shapes.insert(shapes.end(), form.has_biases ? 2 : 0, at::DimVector{gates});
            if (form.has_projection)
                shapes.push_back({width, unprojected});
        }
        return std::ranges::equal(weights_, shapes, [](const auto &weight, const auto &shape) {
            return weight.sizes().equals(shape);
        });
    }

    c10::intrusive_ptr<LayerForm> form_ = c10::make_intrusive<LayerForm>();
    bool is_packed_, is_batch_first_ = false, is_training_ = false;
    at::Tensor input_, batch_sizes_;
    variable_list states_, weights_;
    int64_t layers_ = 0;
    double dropout_ = 0;
};

void run_recurrent_layers(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    const size_t count = op.schema().arguments().size();
    // PyTorch's own loop would read a packed sequence's batch sizes from their address.
    if (c10::IValue &sizes = torch::jit::peek(*stack, 1, count);
        op.schema().overload_name() == "data" && sizes.toTensor().is_privateuseone())
        sizes = sizes.toTensor().cpu();
    RecurrentCall call(op, torch::jit::last(*stack, count));
    if (!call.accept())
        return run_plain_ops(op, *stack);
    const variable_list results = call.run();
    torch::jit::drop(*stack, count);
    stack->insert(stack->end(), results.begin(), results.end());
}

} // namespace

void register_recurrent_layers(torch::Library &library) {
    for (const std::string name : kRecurrentOps)
        for (const char *overload : {".input", ".data"})
            library.impl((name + overload).c_str(),
                         torch::CppFunction::makeFromBoxedFunction<run_recurrent_layers>());
}

} // namespace npu
