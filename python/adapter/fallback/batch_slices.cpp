#include "fallback/batch_slices.h"

#include "device/storage.h"
#include "fallback/cpu_kernels.h"
#include "fallback/long_lines.h"
#include "fallback/slices.h"

#include <ATen/ExpandUtils.h>
#include <c10/util/strides.h>

#include <algorithm>

namespace npu {
namespace {

// These work along the axes in `dim`, and every other axis is a batch. An op is listed only if its
// kernel computes a line in one way, whatever lies beside it and however threads share the lines.
constexpr std::string_view kAlongLines =
    "median nanmedian kthvalue mode _cummax_helper _cummin_helper _logcumsumexp cumsum cumprod "
    "sort topk linalg_cross scatter_reduce scatter_reduce_ index_reduce index_reduce_ cumsum_ "
    "cumprod_";

struct BatchedOps {
    std::string_view names;
    std::string_view batched; // the arguments whose first axis is the batch
    int64_t least_rank;       // that the first of those has, if it is a batch
};

constexpr BatchedOps kBatchedOps[] = {
    {"grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward",
     "grad_output input grid", 4},
    {"im2col max_unpool2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa", "self indices", 4},
    {"max_unpool3d", "self indices", 5},
    {"col2im", "self", 3},
    {"searchsorted", "sorted_sequence self sorter", 2},
};

// These update each tensor of their lists by itself, element by element in the order of memory.
constexpr std::string_view kPerTensor = "_fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_ "
                                        "_amp_foreach_non_finite_check_and_unscale_";

// Their kernels' loops take whole cache lines, and this many elements are always whole lines.
constexpr int64_t kWholeLines = 1024;

class BatchedCall {
public:
    explicit BatchedCall(const c10::OperatorHandle &op) : op_(op) {}

    // Finds the batch's axes, and the arguments that have them.
    bool accepts(const torch::jit::Stack &stack) {
        const auto *row = std::ranges::find_if(kBatchedOps, [this](const BatchedOps &ops) {
            return is_among(base_name(op_), ops.names);
        });
        std::optional<int> dim = op_.schema().argumentIndexWithName("dim");
        bool has_lines = dim && stack[*dim].isInt() && is_among(base_name(op_), kAlongLines);
        if (!has_lines && row == std::end(kBatchedOps))
            return false;
        for (size_t i = 0; i < stack.size(); i++)
            if (!tensors_in(stack[i]).empty() && !argument(i).is_out() &&
                (has_lines ? !is_index_of_lines(i) : is_among(argument(i).name(), row->batched)))
                batched_.push_back(i);
        const at::Tensor &first = stack[batched_.at(0)].toTensor();
        if (first.dim() < (has_lines ? 2 : row->least_rank) || first.numel() == 0)
            return false;
        if (has_lines)
            line_ = c10::maybe_wrap_dim(stack[*dim].toInt(), first.dim());
        return std::ranges::all_of(batched_, [&](size_t i) {
            const at::Tensor &other = stack[i].toTensor();
            bool is_alike = other.dim() == first.dim();
            for (int64_t axis = 0; is_alike && axis < first.dim(); axis++)
                is_alike = !is_batch(axis) || other.size(axis) == first.size(axis);
            return is_alike;
        });
    }

    void run(torch::jit::Stack &stack) const {
        int64_t bytes = 0;
        for (size_t i : batched_)
            bytes += stack[i].toTensor().numel() * stack[i].toTensor().element_size();
        at::Tensor first = stack[batched_[0]].toTensor();
        int64_t axis = outermost_axis(first);
        // Results may take several times the inputs' bytes, as int64 indices do.
        int64_t most = slice_bytes() / 2;
        if (axis < 0 && run_along_a_long_line(op_, stack))
            return;
        if (axis < 0 || bytes <= most)
            return run_compacted(op_, stack);
        int64_t size = first.size(axis);
        int64_t step = std::max<int64_t>(most / (bytes / size), 1);
        torch::jit::Stack results;
        for (int64_t start = 0; start < size; start += step) {
            torch::jit::Stack slice =
                slice_arguments(stack, axis, start, std::min(step, size - start));
            run_slice(stack, slice, start == 0);
            for (size_t k = 0; k < slice.size(); k++) {
                const at::Tensor &part = slice[k].toTensor();
                // A result that has lost the line's axis has the later ones one place earlier.
                int64_t own = axis - (part.dim() < first.dim() && line_ >= 0 && line_ < axis);
                if (start == 0)
                    results.emplace_back(whole_result(stack, k, part, own, size));
                if (part.defined() && !is_in_place())
                    slice_of(results[k].toTensor(), own, start, part.size(own)).copy_(part);
            }
        }
        stack = std::move(results);
    }

private:
    const c10::Argument &argument(size_t i) const { return op_.schema().arguments()[i]; }

    bool is_batch(int64_t axis) const { return line_ < 0 ? axis == 0 : axis != line_; }

    bool is_in_place() const { return argument(0).alias_info() != nullptr; }

    // One index serves every line.
    bool is_index_of_lines(size_t i) const {
        return argument(i).name() == "index" && base_name(op_).starts_with("index_");
    }

    void run_slice(const torch::jit::Stack &whole, torch::jit::Stack &slice, bool is_first) const {
        try {
            run(slice);
        } catch (const std::exception &) {
            for (size_t i = 0; !is_first && i < whole.size(); i++)
                if (access_of(op_, whole.data(), i) != CAIRN_READ)
                    mark_invalid(op_, whole[i].toTensor());
            throw;
        }
    }

    // Of the batch's axes that can still be cut; or -1.
    int64_t outermost_axis(const at::Tensor &tensor) const {
        int64_t found = -1;
        for (int64_t axis = 0; axis < tensor.dim(); axis++)
            if (is_batch(axis) && tensor.size(axis) > 1 &&
                (found < 0 || tensor.stride(axis) > tensor.stride(found)))
                found = axis;
        return found;
    }

    // The kernel gives the slice's out= tensors their shapes.
    torch::jit::Stack slice_arguments(torch::jit::Stack stack, int64_t axis, int64_t start,
                                      int64_t length) const {
        for (size_t i : batched_)
            stack[i] = slice_of(stack[i].toTensor(), axis, start, length);
        for (size_t i = 0; i < stack.size(); i++)
            if (argument(i).is_out())
                stack[i] = new_tensor({0}, stack[i].toTensor().scalar_type());
        return stack;
    }

    // Result `k`, of which `part` is the first slice.
    at::Tensor whole_result(const torch::jit::Stack &stack, size_t k, const at::Tensor &part,
                            int64_t axis, int64_t size) const {
        if (!part.defined())
            return {};
        if (is_in_place())
            return stack[0].toTensor();
        at::DimVector sizes(part.sizes());
        sizes[axis] = size;
        // A slice of one item does not show the order of axes that sort takes from its input.
        const at::Tensor &model = base_name(op_) == "sort" ? stack[0].toTensor() : part;
        at::DimVector strides =
            model.is_contiguous()
                ? c10::contiguous_strides(sizes)
                : at::DimVector(at::IntArrayRef(at::infer_dense_strides(sizes, model.strides())));
        if (!op_.schema().is_mutable())
            return new_tensor(sizes, strides, part.scalar_type());
        const at::Tensor &out = stack[stack.size() - op_.schema().returns().size() + k].toTensor();
        lay_out_output(out, sizes, strides);
        return out;
    }

    const c10::OperatorHandle &op_;
    std::vector<size_t> batched_;
    int64_t line_ = -1; // the axis that the op works along; or -1 if only the first is a batch
};

// The kernel gets copies, which lie together, since each view might take two pages.
void run_on_elements(const c10::OperatorHandle &op, torch::jit::Stack stack, int64_t start,
                     int64_t length) {
    std::vector<std::pair<at::Tensor, at::Tensor>> written;
    for (size_t i = 0; i < stack.size(); i++) {
        bool is_written = access_of(op, stack.data(), i) != CAIRN_READ;
        stack[i] = map_tensors(stack[i], [&](const at::Tensor &tensor) {
            if (tensor.numel() == 1)
                return tensor;
            at::Tensor part = view_in(tensor, {length}, {1}, start);
            at::Tensor copy = part.clone();
            if (is_written)
                written.emplace_back(part, copy);
            return copy;
        });
    }
    run_whole(op, stack);
    for (const auto &[part, copy] : written)
        part.copy_(copy);
}

// `stack` has one tensor in each list. Those that are laid out like the first are cut together, and
// the rest, which are step counts, go to every slice.
void run_one_tensor(const c10::OperatorHandle &op, torch::jit::Stack stack) {
    at::Tensor first = stack[0].toListRef()[0].toTensor();
    bool can_cut = first.is_non_overlapping_and_dense() && first.numel() > 1;
    int64_t element_bytes = 0;
    for (const c10::IValue &value : stack) {
        for (const at::Tensor &tensor : tensors_in(value)) {
            element_bytes += tensor.numel() > 1 ? tensor.element_size() : 0;
            can_cut &= tensor.numel() == 1 ||
                       (tensor.numel() == first.numel() && tensor.is_non_overlapping_and_dense());
        }
    }
    if (!can_cut || !is_large(op, stack))
        return run_compacted(op, stack);
    int64_t step = std::max<int64_t>(slice_bytes() / element_bytes / kWholeLines, 1) * kWholeLines;
    for (int64_t start = 0; start < first.numel(); start += step) {
        try {
            run_on_elements(op, stack, start, std::min(step, first.numel() - start));
        } catch (const std::exception &) {
            for (size_t i = 0; start > 0 && i < stack.size(); i++)
                if (stack[i].isTensorList() && access_of(op, stack.data(), i) != CAIRN_READ)
                    for (const at::Tensor &tensor : tensors_in(stack[i]))
                        mark_invalid(op, tensor);
            throw;
        }
    }
}

bool run_per_tensor(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
    size_t count = stack[0].toListRef().size();
    auto has_tensors = [](const c10::IValue &value) {
        return value.isTensorList() && !value.toListRef().empty();
    };
    if (count == 0 || std::ranges::any_of(stack, [&](const c10::IValue &value) {
            return has_tensors(value) && value.toListRef().size() != count;
        }))
        return false;
    for (size_t k = 0; k < count; k++) {
        torch::jit::Stack own = stack;
        for (c10::IValue &value : own)
            if (has_tensors(value))
                value = c10::List<at::Tensor>({value.toListRef()[k].toTensor()});
        run_one_tensor(op, std::move(own));
    }
    stack.clear();
    return true;
}

} // namespace

bool run_batch_slices(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
    if (is_among(base_name(op), kPerTensor))
        return op.schema().returns().empty() && run_per_tensor(op, stack);
    BatchedCall call(op);
    if (!call.accepts(stack))
        return false;
    call.run(stack);
    return true;
}

} // namespace npu
