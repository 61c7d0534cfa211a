// A CPU kernel gives each thread an equal range of the elements. It runs each row of that range
// with vector code if the operands' strides allow, and the row's last few elements with scalar
// code, which may round differently. So slices end only where such a loop ends, or after whole
// vectors, and are staged in small tensors whose strides lead the kernel to the same loops.
#include "fallback/pointwise_slices.h"

#include "device/device.h"
#include "device/storage.h"
#include "device/streams.h"
#include "fallback/cpu_kernels.h"
#include "fallback/slices.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>

#include <algorithm>
#include <array>

namespace npu {
namespace {

// Pointwise, though they lack the tag in some or all of their overloads.
constexpr std::string_view kUntagged =
    "fill_ zero_ complex polar masked_fill_ _add_relu _add_relu_ floor_divide floor_divide_ "
    "__lshift__ __rshift__ __ilshift__ __irshift__ eq_ ne_ lt_ le_ gt_ ge_ gelu gelu_ "
    "gelu_backward elu elu_ elu_backward hardtanh hardtanh_ hardtanh_backward hardsigmoid "
    "hardsigmoid_ hardsigmoid_backward hardswish hardswish_ hardswish_backward hardshrink "
    "hardshrink_backward softshrink softshrink_backward softplus softplus_backward leaky_relu "
    "leaky_relu_ leaky_relu_backward mish mish_ mish_backward threshold threshold_ _prelu_kernel "
    "_prelu_kernel_backward fake_quantize_per_tensor_affine_cachemask";

// These look each element up in a table, which every slice gets whole.
constexpr std::string_view kLookUps = "bucketize searchsorted isin";
constexpr std::string_view kTables = "boundaries sorted_sequence sorter test_elements";

// These draw for one element after another, on one thread.
constexpr std::string_view kSerialDraws =
    "cauchy_ geometric_ log_normal_ poisson binomial _standard_gamma normal normal_ uniform_";

// A multiple of the elements that any kernel's vector loop takes at once.
constexpr int64_t kWholeVectors = 1024;

bool is_inexact(at::ScalarType type) {
    return c10::isFloatingType(type) || c10::isComplexType(type);
}

// The elements of one slice: all of the iteration's inner axes, and a range of the next.
struct SliceBox {
    at::DimVector start, sizes; // innermost axis first, as in the iteration
    int64_t count;

    int64_t length() const { return sizes[0]; }
    int64_t rows() const { return count / sizes[0]; }
};

// The largest box from element `first` that has about `most` elements, and at most `left`.
SliceBox box_at(at::IntArrayRef shape, int64_t first, int64_t left, int64_t most) {
    SliceBox box = {{}, {}, 1};
    for (int64_t size : shape) {
        box.start.push_back(first % size);
        first /= size;
    }
    for (size_t axis = 0; axis < shape.size(); axis++) {
        int64_t available = std::min(shape[axis] - box.start[axis], left / box.count);
        bool leaves_few = axis == 0 && available < most + kWholeVectors;
        int64_t size = leaves_few ? available : std::min(available, most / box.count);
        if (size == 0)
            break;
        box.sizes.push_back(size);
        box.count *= size;
        if (size < shape[axis])
            break;
    }
    return box;
}

// A tensor with the same order of axes, and at most two elements along each.
at::Tensor miniature_of(const at::Tensor &tensor, int value) {
    at::DimVector sizes(tensor.sizes());
    for (int64_t &size : sizes)
        size = std::min<int64_t>(size, 2);
    std::vector<int64_t> strides = at::infer_dense_strides(sizes, tensor.strides());
    at::Tensor small = at::detail::empty_strided_cpu(sizes, strides, tensor.scalar_type());
    small.fill_(value);
    for (int64_t axis = 0; axis < tensor.dim(); axis++)
        strides[axis] = tensor.stride(axis) == 0 ? 0 : strides[axis];
    return view_in(small, sizes, strides);
}

struct SlicedOperand {
    size_t place; // among the arguments; or after them, for a result that the kernel allocates
    int access;
    at::Tensor given;
    at::Tensor own = given;     // what is sliced: `given`, or a copy with another dtype or layout
    at::DimVector strides = {}; // of `own`, along the iteration's axes
    bool is_strided = false;    // its elements must not be staged side by side

    bool is_written() const { return (access & CAIRN_WRITE) != 0; }
    bool is_one_value() const {
        return std::ranges::all_of(strides, [](int64_t stride) { return stride == 0; });
    }
};

class PointwiseCall {
public:
    PointwiseCall(const c10::OperatorHandle &op, const torch::jit::Stack &arguments)
        : op_(op), arguments_(arguments), draws_(is_among(base_name(op), kSerialDraws)),
          looks_up_(is_among(base_name(op), kLookUps)) {}

    // Finds the operands, and says whether the call can be cut. It changes nothing.
    bool accepts() {
        if ((draws_ && capturing_stream()) || op_.schema().returns().empty() ||
            !op_.schema().returns()[0].type()->isSubtypeOf(*c10::TensorType::get()))
            return false;
        for (size_t i = 0; i < arguments_.size(); i++)
            if (arguments_[i].isTensor() && arguments_[i].toTensor().defined() && !add_operand(i))
                return false;
        // Elsewhere normal draws in blocks of the result's memory.
        return c10::multiply_integers(sizes_) > 1 &&
               (!base_name(op_).starts_with("normal") || is_flat());
    }

    torch::jit::Stack run() {
        convert_inputs();
        lay_out_results();
        iteration(true);
        convert_outputs();
        find_strides();
        KernelOptions options;
        if (draws_)
            options.generator = at::detail::createCPUGenerator(
                draw_seed(arguments_[*op_.schema().argumentIndexWithName("generator")])
                    .item()
                    .toLong());
        run_slices(options);
        torch::jit::Stack results;
        for (const SlicedOperand &operand : operands_) {
            if (operand.is_written() && !operand.own.is_same(operand.given))
                operand.given.copy_(operand.own);
            if (operand.is_written())
                results.emplace_back(operand.given);
        }
        return results;
    }

private:
    const std::string &name_of(size_t place) const {
        return op_.schema().arguments()[place].name();
    }

    bool add_operand(size_t i) {
        const at::Tensor &tensor = arguments_[i].toTensor();
        if (looks_up_ && is_among(name_of(i), kTables))
            return tensor.dim() == 1 || name_of(i) == "test_elements";
        cairn_access access = access_of(op_, arguments_.data(), i);
        operands_.push_back({i, access, tensor});
        if (access != CAIRN_READ && at::has_internal_overlap(tensor) == at::MemOverlap::Yes)
            return false;
        if (access != CAIRN_WRITE)
            sizes_ = at::infer_size_dimvector(sizes_, tensor.sizes());
        return true;
    }

    // Then the kernel's loop is one row, whatever it converts.
    bool is_flat() const {
        return std::ranges::all_of(operands_, [this](const SlicedOperand &operand) {
            const at::Tensor &own = operand.own;
            return own.dim() == 0 || (operand.access == CAIRN_WRITE && own.numel() == 0) ||
                   (own.is_contiguous() && own.sizes().equals(sizes_));
        });
    }

    // The kernel computes on dense copies of the inputs that have another dtype, so it is their
    // strides that choose its loops.
    void convert_inputs() {
        if (draws_ || looks_up_ || is_flat())
            return;
        at::native::ResultTypeState state;
        for (const SlicedOperand &operand : operands_)
            if (operand.access != CAIRN_WRITE)
                state = at::native::update_result_type_state(operand.given, state);
        common_ = at::native::result_type(state);
        for (SlicedOperand &operand : operands_) {
            if (operand.access != CAIRN_READ || operand.given.numel() == 1 ||
                operand.given.scalar_type() == common_ ||
                is_among(name_of(operand.place), "condition mask"))
                continue;
            check_dtypes();
            operand.own = operand.given.to(common_);
        }
    }

    // Likewise it computes into a new tensor, if an output has another dtype.
    void convert_outputs() {
        for (SlicedOperand &operand : operands_) {
            at::ScalarType type = operand.given.scalar_type();
            if (!operand.is_written() || !is_inexact(common_) || !is_inexact(type) ||
                type == common_)
                continue;
            if (!c10::canCast(common_, type)) { // a real function of complex numbers
                operand.own = new_result(type);
            } else if (operand.place < arguments_.size() &&
                       c10::isComplexType(type) == c10::isComplexType(common_)) {
                check_dtypes();
                operand.own = new_tensor(sizes_, common_);
                if (operand.access & CAIRN_READ)
                    operand.own.copy_(operand.given);
                operand.is_strided =
                    (operand.access & CAIRN_READ) && sizes_.back() > 1 &&
                    at::infer_dense_strides(sizes_, operand.given.strides()).back() > 1;
            }
        }
    }

    // The op's results on miniatures of its operands. It raises if the kernel refuses their dtypes.
    torch::jit::Stack probe() const {
        torch::jit::Stack stack = arguments_;
        for (size_t i = 0; i < stack.size(); i++) {
            const c10::Argument &argument = op_.schema().arguments()[i];
            if (is_generator(stack[i], argument))
                stack[i] = at::detail::createCPUGenerator();
            stack[i] = map_tensors(stack[i], [&](const at::Tensor &tensor) -> at::Tensor {
                if (argument.is_out())
                    return at::detail::empty_cpu({0}, tensor.scalar_type());
                return tensor.is_cpu() ? tensor : miniature_of(tensor, argument.name() != "sorter");
            });
        }
        NoWarnings quiet;
        call_kernel(op_, c10::DispatchKey::CPU, stack);
        return stack;
    }

    // A conversion must not hide dtypes that the kernel refuses.
    void check_dtypes() const { probe(); }

    // A tensor with the strides that PyTorch gives a pointwise op's result.
    at::Tensor new_result(at::ScalarType type) const {
        at::TensorIteratorConfig config;
        config.check_all_same_dtype(false).check_all_same_device(false);
        config.declare_static_dtype_and_device(type, device()).add_owned_output(at::Tensor());
        for (const SlicedOperand &operand : operands_)
            if (operand.access != CAIRN_WRITE)
                config.add_const_input(operand.own);
        return config.build().output();
    }

    // Some kernels choose another order of axes, which their result on miniatures shows.
    at::Tensor new_result_like(const at::Tensor &miniature) const {
        at::Tensor usual = new_result(miniature.scalar_type());
        std::vector<int64_t> strides = at::infer_dense_strides(sizes_, miniature.strides());
        for (size_t axis = 0; axis < sizes_.size(); axis++)
            if (sizes_[axis] > 1 && usual.strides()[axis] != strides[axis])
                return new_tensor(sizes_, strides, miniature.scalar_type());
        return usual;
    }

    void lay_out_results() {
        if (!op_.schema().is_mutable()) {
            torch::jit::Stack results = probe();
            for (size_t k = 0; k < results.size(); k++)
                operands_.push_back(
                    {arguments_.size() + k, CAIRN_WRITE, new_result_like(results[k].toTensor())});
            return;
        }
        size_t k = 0;
        for (const SlicedOperand &operand : operands_) {
            if (operand.access == CAIRN_WRITE && !operand.given.sizes().equals(sizes_))
                lay_out_output(operand.given, sizes_,
                               new_result_like(probe()[k].toTensor()).strides());
            k += operand.is_written();
        }
    }

    // PyTorch's own order and merging of the axes. It refuses the overlaps and the shapes that a
    // kernel would.
    at::TensorIterator iteration(bool as_given) const {
        at::TensorIteratorConfig config;
        config.check_all_same_dtype(false).check_all_same_device(false);
        for (const SlicedOperand &operand : operands_)
            if (operand.is_written())
                config.add_output(as_given ? operand.given : operand.own);
        for (const SlicedOperand &operand : operands_)
            if (operand.access != CAIRN_WRITE)
                config.add_const_input(as_given ? operand.given : operand.own);
        return config.build();
    }

    void find_strides() {
        at::TensorIterator loops = iteration(false);
        shape_ = loops.shape();
        int outputs = 0;
        int inputs = loops.noutputs();
        for (SlicedOperand &operand : operands_) {
            for (int64_t bytes : loops.strides(operand.is_written() ? outputs : inputs))
                operand.strides.push_back(bytes / operand.own.element_size());
            outputs += operand.is_written();
            inputs += operand.access != CAIRN_WRITE;
            operand.is_strided |= operand.strides[0] > 1;
        }
        for (SlicedOperand &operand : operands_)
            if (operand.access == CAIRN_READ)
                put_in_order(operand);
    }

    // Every slice would load every page of a transposed input, so a tiled copy reorders it first.
    void put_in_order(SlicedOperand &operand) const {
        at::DimVector sizes;
        at::DimVector strides;
        for (size_t axis = shape_.size(); axis-- > 0;) {
            if (operand.strides[axis] != 0) {
                sizes.push_back(shape_[axis]);
                strides.push_back(operand.strides[axis]);
            }
        }
        if (std::ranges::is_sorted(strides, std::greater()) || fits_budget({operand.own}))
            return;
        at::Tensor ordered = new_tensor(sizes, operand.own.scalar_type());
        operand.own = ordered.copy_(view_in(operand.own, sizes, strides));
        int64_t own_axis = ordered.dim();
        for (int64_t &stride : operand.strides)
            stride = stride == 0 ? 0 : ordered.stride(--own_axis);
    }

    int64_t slice_elements(int64_t shared_unit) const {
        int64_t widest = 0;
        int64_t count = 0;
        for (const SlicedOperand &operand : operands_) {
            widest = std::max(widest, operand.own.element_size());
            count += operand.is_one_value() ? 0 : 1 + operand.is_strided;
        }
        int64_t most = std::max(slice_bytes() / (widest * count), kWholeVectors);
        return most - most % (most >= shared_unit ? shared_unit : kWholeVectors);
    }

    void run_slices(KernelOptions &options) {
        int64_t total = c10::multiply_integers(shape_);
        int64_t threads = at::get_num_threads();
        int64_t shared_unit = threads * at::internal::GRAIN_SIZE;
        int64_t ranges = std::min(threads, at::divup(total, at::internal::GRAIN_SIZE));
        int64_t range = draws_ || at::in_parallel_region() ? total : at::divup(total, ranges);
        int64_t most = slice_elements(shared_unit);
        for (int64_t first = 0; first < total;) {
            int64_t end = std::min(total, (first / range + 1) * range);
            SliceBox box = box_at(shape_, first, end - first, most);
            // Threads may share a slice only if their ranges, too, end where no loop is cut short.
            options.is_serial = box.rows() == 1
                                    ? box.count % shared_unit != 0
                                    : box.count < shared_unit || box.rows() % threads != 0;
            try {
                run_slice(box, options);
            } catch (const std::exception &) {
                for (const SlicedOperand &operand : operands_)
                    if (first > 0 && operand.is_written())
                        mark_invalid(op_, operand.own);
                throw;
            }
            first += box.count;
        }
    }

    static at::Tensor part_of(const SlicedOperand &operand, const SliceBox &box) {
        std::vector<int64_t> sizes(box.sizes.rbegin(), box.sizes.rend());
        at::DimVector strides;
        for (size_t axis = box.sizes.size(); axis-- > 0;)
            strides.push_back(operand.strides[axis]);
        int64_t shift = 0;
        for (size_t axis = 0; axis < box.start.size(); axis++)
            shift += box.start[axis] * operand.strides[axis];
        return view_in(operand.own, sizes, strides, shift);
    }

    // Kernels treat an operand that is one value throughout in a way of its own, which a column
    // would be in a single row. So such a row is computed twice. A single element would hide all
    // strides, so it is repeated, and ends a row of whole vectors.
    std::array<int64_t, 2> staged_sizes(const SliceBox &box) const {
        if (draws_ || box.rows() > 1)
            return {box.rows(), box.length()};
        bool has_column = std::ranges::any_of(operands_, [](const SlicedOperand &operand) {
            return operand.strides[0] == 0 && !operand.is_one_value();
        });
        return {has_column ? 2 : 1, box.count == 1 ? kWholeVectors + 1 : box.count};
    }

    // A gap after each row keeps the kernel from merging the rows.
    static at::Tensor staged(const SlicedOperand &operand, const SliceBox &box,
                             at::IntArrayRef sizes) {
        const at::Tensor &own = operand.own;
        if (own.dim() == 0)
            return own;
        if (own.numel() == 1)
            return view_in(own, {1, 1}, {1, 1});
        if (operand.is_one_value())
            return view_in(own, sizes, {0, 0});
        bool is_column = operand.strides[0] == 0;
        int64_t step = operand.is_strided ? 2 : 1;
        int64_t length = is_column ? 1 : sizes[1];
        at::Tensor copy =
            new_tensor({sizes[0], length}, {length * step + 1, step}, own.scalar_type());
        if (operand.access & CAIRN_READ) {
            at::Tensor part = part_of(operand, box);
            part = is_column ? slice_of(part, part.dim() - 1, 0, 1) : part;
            if (box.rows() == 1)
                copy.copy_(part.view(-1));
            else
                copy.view(part.sizes()).copy_(part);
        }
        return is_column ? copy.expand(sizes) : copy;
    }

    void run_slice(const SliceBox &box, const KernelOptions &options) const {
        std::array<int64_t, 2> sizes = staged_sizes(box);
        torch::jit::Stack stack = arguments_;
        for (const SlicedOperand &operand : operands_)
            if (operand.place < stack.size())
                stack[operand.place] = staged(operand, box, sizes);
        run_whole(op_, stack, options);
        size_t k = 0;
        for (const SlicedOperand &operand : operands_) {
            if (!operand.is_written())
                continue;
            at::Tensor rows = slice_of(stack[k++].toTensor(), 0, 0, box.rows());
            at::Tensor part = part_of(operand, box);
            part.copy_(slice_of(rows, 1, sizes[1] - box.length(), box.length()).view(part.sizes()));
        }
    }

    const c10::OperatorHandle &op_;
    const torch::jit::Stack &arguments_;
    bool draws_, looks_up_;
    std::vector<SlicedOperand> operands_;
    at::DimVector sizes_;                               // what the inputs broadcast to
    at::DimVector shape_;                               // of the iteration, innermost axis first
    at::ScalarType common_ = at::ScalarType::Undefined; // if conversions may change the loops
};

} // namespace

bool run_pointwise_slices(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
    std::string_view name = base_name(op);
    if (!op.hasTag(at::Tag::pointwise) && !is_among(name, kUntagged) && !is_among(name, kLookUps) &&
        !is_among(name, kSerialDraws))
        return false;
    PointwiseCall call(op, stack);
    if (!call.accepts())
        return false;
    stack = call.run();
    return true;
}

} // namespace npu
