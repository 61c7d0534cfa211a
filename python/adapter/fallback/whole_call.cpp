#include "fallback/whole_call.h"

#include "device/device.h"
#include "device/generator.h"
#include "device/host_access.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"
#include "fallback/cpu_kernels.h"
#include "fallback/host_capture.h"
#include "fallback/host_failure.h"
#include "fallback/statistics.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/InferenceMode.h>

#include <cstring>
#include <unordered_map>
#include <vector>

namespace npu {
namespace {

// A large result may exceed the RAM budget, so it goes through Cairn's copy, which is tiled.
void fill(const c10::DataPtr &data, const void *bytes) {
    constexpr size_t kLarge = 4 << 20;
    cairn_operand whole = whole_operand(buffer_of(data), CAIRN_WRITE);
    size_t size = cairn_buffer_size(whole.tensor.buffer);
    if (size > kLarge) {
        cairn_stream *stream = current_stream();
        wait_for([&] { return cairn_tensor_write(stream, &whole.tensor, bytes, size); });
    } else if (size > 0) {
        // This waits, since a recycled block may still be in use by another thread's queued ops.
        HostAccess access({whole});
        std::memcpy(data.get(), bytes, size);
        access.end("a result");
    }
}

// A new device block that a CPU kernel is writing.
struct GrownBlock {
    explicit GrownBlock(size_t size)
        : data(device_allocator()->allocate(size)),
          access({whole_operand(buffer_of(data), CAIRN_WRITE)}) {}

    static void destroy(void *block) { delete static_cast<GrownBlock *>(block); }

    c10::DataPtr data;
    HostAccess access;
};

// Lets a CPU kernel that resizes an output grow it straight into a device block.
struct AliasAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        auto *block = new GrownBlock(size);
        return {block->data.get(), block, GrownBlock::destroy, c10::kCPU};
    }

    void copy_data(void *to, const void *from, size_t size) const override {
        default_copy_data(to, from, size);
    }
};

c10::Storage on_the_host(const c10::Storage &storage) {
    static auto *allocator = new AliasAllocator();
    return {c10::Storage::use_byte_size_t(), storage.nbytes(),
            c10::DataPtr(storage.mutable_data(), c10::kCPU), allocator, storage.resizable()};
}

// Seeds a CPU generator from the npu one, whose state is rolled back unless `keep` is called.
class SeededGenerator {
public:
    SeededGenerator() = default;
    SeededGenerator(const SeededGenerator &) = delete;
    SeededGenerator &operator=(const SeededGenerator &) = delete;

    ~SeededGenerator() {
        // Another thread may have drawn since, and must not get the same numbers again.
        if (source_ && state().offset == after_.offset && state().seed == after_.seed)
            cairn_generator_set(nullptr, source_.get(), before_);
    }

    at::Generator draw(const c10::IValue &generator) {
        source_ = state_of(generator.toOptional<at::Generator>());
        before_ = after_ = state();
        at::Tensor seed = draw_seed(generator);
        after_ = state();
        return at::detail::createCPUGenerator(seed.item().toLong());
    }

    void keep() { source_.reset(); }

private:
    cairn_generator_state state() const {
        cairn_generator_state found = {};
        cairn_generator_get(nullptr, source_.get(), &found);
        return found;
    }

    std::shared_ptr<cairn_generator> source_;
    cairn_generator_state before_ = {}, after_ = {};
};

class HostCall {
public:
    HostCall(const c10::OperatorHandle &op, KernelOptions options)
        : op_(op), name_(c10::toString(op.operator_name())), options_(std::move(options)) {}

    void run(torch::jit::Stack &stack) {
        const std::vector<c10::Argument> &schema = op_.schema().arguments();
        torch::jit::Stack given = torch::jit::pop(stack, schema.size());
        torch::jit::Stack own;
        for (size_t i = 0; i < given.size(); i++)
            own.push_back(to_host(given[i], schema[i], access_of(op_, given.data(), i)));
        run_kernel(own);
        generator_.keep();
        for (const c10::IValue &result : own)
            stack.push_back(
                map_tensors(result, [this](const at::Tensor &t) { return to_device(t); }));
    }

    // Either side may be on the CPU.
    void copy(const at::Tensor &to, const at::Tensor &from) {
        torch::jit::Stack stack = {to.is_cpu() ? to : alias(to, CAIRN_WRITE),
                                   from.is_cpu() ? from : alias(from, CAIRN_READ), false};
        run_kernel(stack);
    }

private:
    void run_kernel(torch::jit::Stack &stack) {
        std::vector<cairn_operand> operands;
        for (const Alias &alias : aliases_.all())
            operands.push_back(
                aliases_.operand_for(alias).value_or(whole_operand(nullptr, CAIRN_READ)));
        torch::jit::Stack arguments = writes_ ? stack : torch::jit::Stack();
        HostAccess access(std::move(operands), resizable_);
        try {
            run_recorded(op_, stack, HostCallReason::current(), options_.is_serial);
        } catch (const std::exception &) {
            std::vector<bool> written =
                writes_ ? written_before_failure(op_, arguments, aliases_) : std::vector<bool>();
            for (size_t i = 0; i < written.size(); i++)
                if (!written[i])
                    access.spare(i);
            access.end(name_.c_str(), CAIRN_HOST_FAILED);
            throw;
        }
        access.end(name_.c_str(), CAIRN_HOST_COMPUTED);
        for (const Alias &alias : aliases_.all())
            adopt_changes(alias);
    }

    c10::IValue to_host(const c10::IValue &value, const c10::Argument &argument,
                        cairn_access access) {
        if (value.isDevice() && value.toDevice().type() == kType) {
            check_device(value.toDevice());
            return c10::Device(c10::kCPU);
        }
        if (is_generator(value, argument))
            return options_.generator ? *options_.generator : generator_.draw(value);
        return map_tensors(value, [&](const at::Tensor &tensor) {
            check_beside_npu(op_, argument, tensor);
            if (!tensor.is_privateuseone())
                return tensor;
            // A kernel that resizes an output may touch any of its storage.
            if (cairn_buffer *buffer = buffer_of(tensor.storage().data_ptr());
                buffer && argument.is_out())
                resizable_.push_back(buffer);
            return alias(tensor, access);
        });
    }

    at::Tensor alias(const at::Tensor &tensor, int access) {
        std::optional<c10::InferenceMode> counts_versions;
        if (!is_pytorchs(op_))
            counts_versions.emplace(false);
        writes_ |= (access & CAIRN_WRITE) != 0;
        return aliases_.add(tensor, access, on_the_host);
    }

    static void adopt_grown(const c10::Storage &own, const c10::Storage &host) {
        auto *grown = host.data_ptr().cast_context<GrownBlock>(GrownBlock::destroy);
        if (!grown || !own)
            return;
        grown->access.end("a result");
        own.set_data_ptr_noswap(std::move(grown->data));
        own.set_nbytes(host.nbytes());
        host.set_data_ptr_noswap(c10::DataPtr(own.mutable_data(), c10::kCPU));
    }

    void adopt_changes(const Alias &alias) {
        const auto &[own, host, access] = alias;
        adopt_grown(aliases_.find_device_storage(host.storage()), host.storage());
        if (!(access & CAIRN_WRITE))
            return;
        c10::Storage storage = to_device(host.storage());
        if (!storage.is_alias_of(own.storage()))
            own.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
        own._set_conj(host.is_conj());
        own._set_neg(host.is_neg());
        if (own.sizes() == host.sizes() && own.strides() == host.strides() &&
            own.storage_offset() == host.storage_offset())
            return;
        own.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                         host.storage_offset());
        // It is the new elements that have been overwritten, and so are valid.
        std::optional<cairn_operand> written = operand_of(own, CAIRN_WRITE);
        if (written && access == CAIRN_WRITE && written->access == CAIRN_WRITE)
            HostAccess({*written}).end("a result");
    }

    // What the kernel allocated for itself moves into a block: the CPU allocator's memory would
    // escape the limit, and would not be freed in stream order.
    c10::Storage to_device(const c10::Storage &host) {
        if (c10::Storage known = aliases_.find_device_storage(host))
            return known;
        auto &[kept, own] = made_[host.unsafeGetStorageImpl()];
        if (!own) {
            kept = host;
            own = c10::Storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(host.nbytes()),
                               device_allocator(), true);
            fill(own.data_ptr(), host.data());
        }
        return own;
    }

    // A custom op's kernel may have made its result on the device, which may be the default one.
    at::Tensor to_device(const at::Tensor &host) {
        if (at::Tensor known = aliases_.find_device_tensor(host); known.defined())
            return known;
        TORCH_CHECK_NOT_IMPLEMENTED(
            host.layout() == at::kStrided && !host.is_quantized() && !host.is_nested(), name_,
            " gives a sparse, quantized or nested tensor, which the "
            "npu device does not have");
        return host.is_privateuseone() ? host : view_on(to_device(host.storage()), host);
    }

    const c10::OperatorHandle &op_;
    std::string name_;
    KernelOptions options_;
    SeededGenerator generator_;
    Aliases aliases_;
    bool writes_ = false;
    std::vector<cairn_buffer *> resizable_;
    // The storages that the kernel made, each with its copy on the device.
    std::unordered_map<const c10::StorageImpl *, std::pair<c10::Storage, c10::Storage>> made_;
};

} // namespace

void run_whole(const c10::OperatorHandle &op, torch::jit::Stack &stack,
               const KernelOptions &options) {
    if (capturing_stream())
        capture_host_call(op, stack, options.is_serial);
    else
        HostCall(op, options).run(stack);
}

void copy_whole(const at::Tensor &to, const at::Tensor &from) {
    torch::jit::Stack stack = {to, from, false};
    if (capturing_stream() && !to.is_cpu() && !from.is_cpu())
        capture_host_call(copy_op(), stack, false);
    else
        HostCall(copy_op(), {}).copy(to, from);
}

} // namespace npu
