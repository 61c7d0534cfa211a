// Ops with no native kernel: PyTorch's CPU kernel runs on aliases of the device's memory.
#include "cpu_kernels.h"
#include "host_capture.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace npu {
namespace {

// Waits too, since a recycled block may still be in use by ops that another thread has queued.
void open_whole(const c10::DataPtr &data) {
    cairn_operand whole = whole_operand(buffer_of(data), CAIRN_WRITE);
    cairn_stream *stream = current_stream();
    wait_for([&] { return cairn_host_begin(stream, &whole, 1); });
}

// A large result may not fit a RAM budget at once, and Cairn's own copy works through it.
void fill(const c10::DataPtr &data, const void *bytes) {
    constexpr size_t kLarge = 4 << 20;
    cairn_operand whole = whole_operand(buffer_of(data), CAIRN_WRITE);
    size_t size = cairn_buffer_size(whole.tensor.buffer);
    if (size > kLarge) {
        cairn_stream *stream = current_stream();
        wait_for([&] { return cairn_tensor_write(stream, &whole.tensor, bytes, size); });
    } else if (size > 0) {
        open_whole(data);
        std::memcpy(data.get(), bytes, size);
        check(cairn_host_end("a result", &whole, 1, CAIRN_HOST_ACCESSED));
    }
}

// Lets a CPU kernel that resizes an output grow it straight into a device block.
struct AliasAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        c10::DataPtr data = device_allocator()->allocate(size);
        open_whole(data);
        data.unsafe_set_device(c10::kCPU);
        return data;
    }

    void copy_data(void *to, const void *from, size_t size) const override {
        default_copy_data(to, from, size);
    }
};

// CPU kernels check their arguments before they write, but meet a bad index, a zero divisor or a
// singular matrix on the way. Only the message tells the two apart.
bool is_about_data(const std::exception &error) {
    const auto *own = dynamic_cast<const c10::Error *>(&error);
    std::string_view text = own ? own->what_without_backtrace() : error.what();
    auto has = [text](const char *words) { return text.find(words) != std::string_view::npos; };
    if (has("Dimension out of range"))
        return false;
    return has("out of bounds") || has("out of range") || has("ZeroDivisionError") ||
           dynamic_cast<const c10::LinAlgError *>(&error);
}

class HostCall {
public:
    explicit HostCall(const c10::OperatorHandle &op)
        : op_(op), name_(c10::toString(op.operator_name())) {}

    void run(torch::jit::Stack &stack) {
        const c10::FunctionSchema &schema = op_.schema();
        size_t first = stack.size() - schema.arguments().size();
        for (size_t i = first; i < stack.size(); i++)
            stack[i] = to_host(stack[i], schema.arguments()[i - first],
                               access_of(op_, &stack[first], i - first));
        run_kernel(stack);
        for (size_t i = first; i < stack.size(); i++)
            stack[i] = map_tensors(stack[i], [this](const at::Tensor &t) { return to_device(t); });
    }

    // Either side may be on the CPU.
    void copy(const at::Tensor &to, const at::Tensor &from) {
        torch::jit::Stack stack = {to.is_cpu() ? to : alias(to, CAIRN_WRITE),
                                   from.is_cpu() ? from : alias(from, CAIRN_READ), false};
        run_kernel(stack);
    }

private:
    struct TensorPair {
        at::Tensor device, host;
        int access;
        bool may_resize;
    };

    struct StoragePair {
        c10::Storage device, host;
    };

    void run_kernel(torch::jit::Stack &stack) {
        std::vector<cairn_operand> before = operands(CAIRN_WRITE);
        cairn_stream *stream = current_stream();
        wait_for([&] {
            return cairn_host_begin(stream, before.data(), static_cast<int>(before.size()));
        });
        try {
            call_kernel(op_, c10::DispatchKey::CPU, stack);
        } catch (const std::exception &error) {
            end(operands(CAIRN_READ),
                is_about_data(error) ? CAIRN_HOST_FAILED : CAIRN_HOST_REFUSED);
            throw;
        }
        adopt_resized();
        end(operands(CAIRN_READ), CAIRN_HOST_COMPUTED);
    }

    c10::IValue to_host(const c10::IValue &value, const c10::Argument &argument,
                        cairn_access access) {
        if (value.isDevice() && value.toDevice().type() == kType) {
            check_device(value.toDevice());
            return c10::Device(c10::kCPU);
        }
        if (is_generator(value, argument))
            return at::detail::createCPUGenerator(draw_seed(value).item().toLong());
        return map_tensors(value, [&](const at::Tensor &tensor) {
            check_beside_npu(op_, argument, tensor);
            return tensor.is_privateuseone() ? alias(tensor, access, argument.is_out()) : tensor;
        });
    }

    // Each tensor and each storage is aliased once, so the kernel sees the overlaps that there are.
    at::Tensor alias(const at::Tensor &tensor, int access, bool may_resize = false) {
        for (TensorPair &pair : tensors_) {
            if (pair.device.is_same(tensor)) {
                pair.access |= access;
                pair.may_resize |= may_resize;
                return pair.host;
            }
        }
        tensors_.push_back({tensor, view_on(alias(tensor.storage()), tensor), access, may_resize});
        return tensors_.back().host;
    }

    c10::Storage alias(const c10::Storage &storage) {
        static auto *allocator = new AliasAllocator();
        for (const StoragePair &pair : storages_)
            if (pair.device.is_alias_of(storage))
                return pair.host;
        c10::Storage host(c10::Storage::use_byte_size_t(), storage.nbytes(),
                          c10::DataPtr(storage.mutable_data(), c10::kCPU), allocator,
                          storage.resizable());
        storages_.push_back({storage, host});
        return host;
    }

    // A kernel that resizes an output may touch any of its storage, so all of that must be in RAM.
    // It goes in as written and out as read, which neither checks nor changes what is valid.
    std::vector<cairn_operand> operands(cairn_access for_storages) const {
        std::vector<cairn_operand> all;
        for (const TensorPair &pair : tensors_) {
            int access = pair.access;
            for (const TensorPair &other : tensors_)
                if (access == CAIRN_WRITE && other.device.is_alias_of(pair.device))
                    access |= other.access;
            if (auto operand = operand_of(pair.device, static_cast<cairn_access>(access)))
                all.push_back(*operand);
            cairn_buffer *buffer = buffer_of(pair.device.storage().data_ptr());
            if (pair.may_resize && buffer)
                all.push_back(whole_operand(buffer, for_storages));
        }
        return all;
    }

    void end(const std::vector<cairn_operand> &used, cairn_host_outcome outcome) const {
        check(cairn_host_end(name_.c_str(), used.data(), static_cast<int>(used.size()), outcome));
        count_host_call(op_);
    }

    void adopt_resized() {
        for (const StoragePair &pair : storages_) {
            if (pair.host.data() == pair.device.data())
                continue;
            c10::DataPtr data =
                pair.host.set_data_ptr(c10::DataPtr(pair.host.mutable_data(), c10::kCPU));
            data.unsafe_set_device(device());
            pair.device.set_data_ptr_noswap(std::move(data));
            pair.device.set_nbytes(pair.host.nbytes());
        }
        for (const auto &[own, host, access, may_resize] : tensors_) {
            if (!(access & CAIRN_WRITE))
                continue;
            c10::Storage storage = to_device(host.storage());
            if (!storage.is_alias_of(own.storage()))
                own.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
            if (own.sizes() != host.sizes() || own.strides() != host.strides() ||
                own.storage_offset() != host.storage_offset())
                own.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                                 host.storage_offset());
            own._set_conj(host.is_conj());
            own._set_neg(host.is_neg());
        }
    }

    // What the kernel allocated for itself moves into a block: the CPU allocator's memory would
    // escape the limit, and would not be freed in stream order.
    c10::Storage to_device(const c10::Storage &host) {
        for (const StoragePair &pair : storages_)
            if (pair.host.is_alias_of(host))
                return pair.device;
        c10::Storage own(c10::Storage::use_byte_size_t(), static_cast<int64_t>(host.nbytes()),
                         device_allocator(), true);
        fill(own.data_ptr(), host.data());
        storages_.push_back({own, host});
        return own;
    }

    at::Tensor to_device(const at::Tensor &host) {
        for (const TensorPair &pair : tensors_)
            if (pair.host.is_same(host))
                return pair.device;
        TORCH_CHECK_NOT_IMPLEMENTED(
            host.layout() == at::kStrided && !host.is_quantized() && !host.is_nested(), name_,
            " gives a sparse, quantized or nested tensor, which the "
            "npu device does not have");
        return view_on(to_device(host.storage()), host);
    }

    const c10::OperatorHandle &op_;
    std::string name_;
    std::vector<TensorPair> tensors_;
    std::vector<StoragePair> storages_;
};

} // namespace

void host_call(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    OnDevice on(device_among(torch::jit::last(*stack, op.schema().arguments().size())));
    if (capturing_stream())
        capture_host_call(op, *stack);
    else
        HostCall(op).run(*stack);
}

void copy_on_host(const at::Tensor &to, const at::Tensor &from) {
    torch::jit::Stack stack = {to, from, false};
    if (capturing_stream() && !to.is_cpu() && !from.is_cpu())
        capture_host_call(copy_op(), stack);
    else
        HostCall(copy_op()).copy(to, from);
}

void register_host_calls(torch::Library &library, torch::Library &fallback) {
    fallback.fallback(torch::CppFunction::makeFromBoxedFunction<&host_call>());
    // These have a kernel for every device, which fails or is slow on one that it does not know,
    // or cannot be captured.
    for (const char *name : {"convolution", "_convolution", "convolution_backward",
                             "native_group_norm", "mode.values", "_linalg_check_errors"})
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<&host_call>());
}

} // namespace npu
