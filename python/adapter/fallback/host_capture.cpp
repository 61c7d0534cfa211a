// Host calls under capture. The op's results are laid out now, and it runs at each replay.
#include "fallback/host_capture.h"

#include "device/errors.h"
#include "device/storage.h"
#include "device/streams.h"
#include "fallback/cpu_kernels.h"
#include "fallback/statistics.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <vector>

namespace npu {
namespace {

thread_local bool thread_is_exporting = false;

c10::Storage blank_storage(size_t size, c10::DeviceType type) {
    c10::Allocator *allocator =
        type == c10::kCPU ? c10::GetCPUAllocator() : c10::GetAllocator(type);
    return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(size), allocator, true};
}

// Runs the op on zeros or on meta tensors, to learn the layouts of its results.
class ShapeInference {
public:
    ShapeInference(const c10::OperatorHandle &op, torch::jit::Stack arguments, c10::DeviceType type)
        : type_(type), results_(std::move(arguments)) {
        for (size_t i = 0; i < results_.size(); i++)
            results_[i] = stand_in(results_[i], op.schema().arguments()[i]);
        call_kernel(op, type == c10::kCPU ? c10::DispatchKey::CPU : c10::DispatchKey::Meta,
                    results_);
    }

    // Resizes the outputs that the op resized, and gives its results on the device. Each that is
    // new, and no view of an argument, is also added to `made`; the others leave gaps there.
    torch::jit::Stack adopt(std::vector<at::Tensor> &made) const {
        for (const auto &[own, other, access] : stand_ins_.all()) {
            if (own.sizes() == other.sizes())
                continue;
            own.resize_(other.sizes());
            if (other.is_non_overlapping_and_dense())
                own.unsafeGetTensorImpl()->set_sizes_and_strides(other.sizes(), other.strides());
        }
        torch::jit::Stack results;
        for (const c10::IValue &result : results_)
            results.push_back(map_tensors(result, [&](const at::Tensor &other) {
                at::Tensor own = find_argument(other);
                made.push_back(own.defined() ? at::Tensor() : tensor_like(other));
                return own.defined() ? own : made.back();
            }));
        return results;
    }

private:
    c10::IValue stand_in(const c10::IValue &value, const c10::Argument &argument) {
        if (value.isDevice() && value.toDevice().type() == kType)
            return c10::Device(type_);
        if (is_generator(value, argument))
            return type_ == c10::kCPU ? at::detail::createCPUGenerator() : c10::IValue();
        return map_tensors(value, [this](const at::Tensor &own) {
            return own.is_privateuseone() ? stand_in(own) : own;
        });
    }

    // The rest of its storage is never touched, and so takes no RAM.
    at::Tensor stand_in(const at::Tensor &own) {
        at::Tensor other = stand_ins_.add(own, CAIRN_READ, [this](const c10::Storage &storage) {
            return blank_storage(storage.nbytes(), type_);
        });
        if (type_ == c10::kCPU && own.numel() > 0 && own.storage().nbytes() > 0)
            std::memset(
                other.mutable_data_ptr(), 0,
                at::detail::computeStorageNbytes(own.sizes(), own.strides(), own.itemsize()));
        return other;
    }

    at::Tensor find_argument(const at::Tensor &result) const {
        TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided && !result.is_quantized(),
                                    "The npu device has no sparse or quantized tensors");
        at::Tensor same = stand_ins_.find_device_tensor(result);
        c10::Storage storage = stand_ins_.find_device_storage(result.storage());
        return same.defined() || !storage ? same : view_on(storage, result);
    }

    static at::Tensor tensor_like(const at::Tensor &model) {
        at::Tensor tensor = new_tensor(model.sizes(), model.strides(), model.scalar_type());
        tensor._set_conj(model.is_conj());
        tensor._set_neg(model.is_neg());
        return tensor;
    }

    c10::DeviceType type_;
    torch::jit::Stack results_;
    Aliases stand_ins_;
};

[[noreturn]] void refuse_to_capture(const c10::OperatorHandle &op, const std::string &why) {
    refuse_under_capture(
        c10::str("Cannot run ", op.operator_name(), " during NPU graph capture: ", why));
}

bool shape_may_depend_on_data(const c10::OperatorHandle &op) {
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// Meta kernels disagree with the CPU's about some strides, dtypes and empty results, and strides
// affect how later ops round. So PyTorch's own ops run on zeros first. Custom ops may have side
// effects, so they get only meta tensors.
ShapeInference infer_shapes(const c10::OperatorHandle &op, const torch::jit::Stack &arguments) {
    std::exception_ptr cpu_error;
    if (is_pytorchs(op) && !shape_may_depend_on_data(op)) {
        try {
            return {op, arguments, c10::kCPU};
        } catch (const c10::Error &) {
            cpu_error = std::current_exception();
        }
    }
    try {
        return {op, arguments, c10::kMeta};
    } catch (const std::exception &error) {
        if (cpu_error)
            std::rethrow_exception(cpu_error);
        if (shape_may_depend_on_data(op))
            refuse_to_capture(op, "the shape of its result depends on the data");
        const auto *own = dynamic_cast<const c10::Error *>(&error);
        refuse_to_capture(
            op, c10::str("it needs a fake or meta kernel, to give the shape of its result. ",
                         own ? own->what_without_backtrace() : error.what()));
    }
}

// Holds no tensor that Python has seen, so that neither running nor freeing it takes the GIL.
class CapturedCall {
public:
    CapturedCall(const c10::OperatorHandle &op, const torch::jit::Stack &arguments,
                 const std::vector<at::Tensor> &made, bool is_serial)
        : op_(op), is_serial_(is_serial) {
        for (size_t i = 0; i < arguments.size(); i++)
            arguments_.push_back(
                keep(arguments[i], op.schema().arguments()[i], access_of(op, arguments.data(), i)));
        for (const at::Tensor &result : made)
            results_.push_back(result.defined() ? add_operand(result, CAIRN_WRITE) : at::Tensor());
    }

    // The graph takes the call over.
    static void record(std::unique_ptr<CapturedCall> owned) {
        Aliases aliases = std::move(owned->aliases_);
        std::vector<cairn_operand> operands;
        for (const Alias &alias : aliases.all()) {
            std::optional<cairn_operand> operand = aliases.operand_for(alias);
            TORCH_CHECK(operand, "Cannot capture a tensor whose memory the npu does not own");
            operands.push_back(*operand);
            owned->places_[alias.host.unsafeGetTensorImpl()] = owned->layouts_.size();
            owned->layouts_.push_back(alias.host);
            owned->starts_.push_back(place_of(alias.device.storage()).second);
        }
        check(cairn_capture_adopt(
            current_stream(), [](void *call) { delete static_cast<CapturedCall *>(call); },
            owned.get()));
        CapturedCall *call = owned.release();
        check(cairn_host_call(current_stream(), call->op_.schema().name().c_str(), operands.data(),
                              static_cast<int>(operands.size()), replay, call));
    }

private:
    // Gives the meta tensor that stands for the operand.
    at::Tensor add_operand(const at::Tensor &tensor, int access) {
        return aliases_.add(tensor, access,
                            [](const c10::Storage &) { return blank_storage(0, c10::kMeta); });
    }

    c10::IValue keep(const c10::IValue &value, const c10::Argument &argument, cairn_access access) {
        if (value.isDevice() && value.toDevice().type() == kType)
            return c10::Device(c10::kCPU);
        if (is_generator(value, argument)) {
            seeded_.push_back(arguments_.size());
            return add_operand(draw_seed(value), CAIRN_READ);
        }
        return map_tensors(value, [&](const at::Tensor &tensor) {
            if (tensor.is_privateuseone())
                return add_operand(tensor, access);
            at::Tensor copy = view_on(blank_storage(tensor.storage().nbytes(), c10::kCPU), tensor);
            if (copy.storage().nbytes() > 0)
                std::memcpy(copy.storage().mutable_data(), tensor.storage().data(),
                            copy.storage().nbytes());
            if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
                copy.unsafeGetTensorImpl()->set_wrapped_number(true);
            return copy;
        });
    }

    std::vector<at::Tensor> alias(const cairn_operand *operands) const {
        std::vector<at::Tensor> aliases;
        std::map<std::pair<const cairn_buffer *, int64_t>, c10::Storage> storages;
        for (size_t i = 0; i < layouts_.size(); i++) {
            const cairn_buffer *buffer = operands[i].tensor.buffer;
            c10::Storage &storage = storages[{buffer, starts_[i]}];
            char *start = static_cast<char *>(cairn_buffer_address(buffer)) + starts_[i];
            if (!storage)
                storage = c10::Storage(c10::Storage::use_byte_size_t(),
                                       cairn_buffer_size(buffer) - starts_[i],
                                       c10::DataPtr(start, c10::kCPU));
            aliases.push_back(view_on(storage, layouts_[i]));
        }
        return aliases;
    }

    void copy_result(const at::Tensor &to, const at::Tensor &from) const {
        TORCH_CHECK(to.sizes() == from.sizes() && to.dtype() == from.dtype(), "it gave ",
                    from.dtype(), " ", from.sizes(), " where the capture has ", to.dtype(), " ",
                    to.sizes(), ", so the shape of its result depends on the data");
        if (to.strides() != from.strides() || to.is_conj() != from.is_conj() ||
            to.is_neg() != from.is_neg()) {
            torch::jit::Stack stack = {to, from, false};
            call_kernel(copy_op(), c10::DispatchKey::CPU, stack);
        } else if (to.numel() > 0) {
            std::memcpy(to.mutable_data_ptr(), from.const_data_ptr(),
                        at::detail::computeStorageNbytes(to.sizes(), to.strides(), to.itemsize()));
        }
    }

    void run(const cairn_operand *operands) const {
        std::vector<at::Tensor> aliases = alias(operands);
        auto real = [&](const at::Tensor &tensor) {
            auto found = places_.find(tensor.unsafeGetTensorImpl());
            return found == places_.end() ? tensor : aliases[found->second];
        };
        torch::jit::Stack stack;
        for (const c10::IValue &argument : arguments_)
            stack.push_back(map_tensors(argument, real));
        for (size_t i : seeded_)
            stack[i] = at::detail::createCPUGenerator(
                *static_cast<const uint64_t *>(stack[i].toTensor().const_data_ptr()));
        // The intra-op thread count is thread-local, and some kernels' rounding depends on it.
        at::init_num_threads();
        NoWarnings given_at_capture;
        run_recorded(op_, stack, reason_, is_serial_);
        std::vector<at::Tensor> results;
        for (const c10::IValue &result : stack)
            map_tensors(result,
                        [&](const at::Tensor &tensor) { return results.emplace_back(tensor); });
        TORCH_CHECK(results.size() == results_.size(), "it gave ", results.size(),
                    " tensors where the capture has ", results_.size());
        for (size_t i = 0; i < layouts_.size(); i++)
            TORCH_CHECK(aliases[i].sizes() == layouts_[i].sizes(),
                        "it resized an output, so the shape of its result depends on the data");
        for (size_t i = 0; i < results.size(); i++)
            if (results_[i].defined())
                copy_result(real(results_[i]), results[i]);
    }

    static const char *replay(const cairn_operand *operands, int, void *call) {
        thread_local std::string message;
        try {
            static_cast<const CapturedCall *>(call)->run(operands);
            return nullptr;
        } catch (const c10::Error &error) {
            message = error.what_without_backtrace();
        } catch (const std::exception &error) {
            message = error.what();
        } catch (...) {
            message = "its kernel threw something that is not an exception";
        }
        return message.c_str();
    }

    c10::OperatorHandle op_;
    bool is_serial_;
    const char *reason_ = HostCallReason::current();
    torch::jit::Stack arguments_;
    std::vector<size_t> seeded_;      // the arguments that hold a seed in the place of a generator
    std::vector<at::Tensor> layouts_; // one for each operand
    std::vector<int64_t> starts_;     // of each one's storage, in its buffer
    std::vector<at::Tensor> results_; // each result's layout, if it has to be copied
    std::unordered_map<const c10::TensorImpl *, size_t> places_; // of each layout in its list
    Aliases aliases_; // the operands themselves, until the call is recorded
};

bool returns_tensors(const c10::Argument &result) {
    c10::TypePtr type = result.type();
    while (!type->containedTypes().empty())
        type = type->containedTypes()[0];
    return type->kind() == c10::TypeKind::TensorType;
}

[[noreturn]] void refuse_to_export(const c10::OperatorHandle &op, const torch::jit::Stack &stack) {
    std::string reason = HostCallReason::current();
    if (shape_may_depend_on_data(op))
        reason = "the shape of its result may depend on the data";
    else if (reason == "arguments") // which may simply be wrong, and then PyTorch says how
        infer_shapes(op, torch::jit::last(stack, op.schema().arguments().size()).vec());
    refuse_under_capture(c10::str(op.operator_name(), " is a host call (", reason,
                                  "), and a model file can hold only native ops"));
}

} // namespace

bool is_exporting() {
    return thread_is_exporting;
}

void set_exporting(bool is_on) {
    thread_is_exporting = is_on;
}

void capture_host_call(const c10::OperatorHandle &op, torch::jit::Stack &stack, bool is_serial) {
    const c10::FunctionSchema &schema = op.schema();
    if (is_exporting())
        refuse_to_export(op, stack);
    if (!std::ranges::all_of(schema.returns(), returns_tensors))
        refuse_to_capture(op, "it returns a value that depends on the data");
    torch::jit::Stack arguments = torch::jit::pop(stack, schema.arguments().size());
    for (size_t i = 0; i < arguments.size(); i++)
        map_tensors(arguments[i], [&](const at::Tensor &tensor) {
            check_beside_npu(op, schema.arguments()[i], tensor);
            return tensor;
        });
    std::vector<at::Tensor> made;
    if (!schema.returns().empty())
        for (c10::IValue &result : infer_shapes(op, arguments).adopt(made))
            stack.push_back(std::move(result));
    CapturedCall::record(std::make_unique<CapturedCall>(op, arguments, made, is_serial));
}

} // namespace npu
