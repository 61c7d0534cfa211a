#include "fallback/cpu_kernels.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/generator.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace npu {

const at::Tensor &Aliases::add(const at::Tensor &tensor, int access,
                               c10::function_ref<c10::Storage(const c10::Storage &)> stand_in) {
    if (!places_.contains(tensor.storage().unsafeGetStorageImpl())) {
        c10::Storage host = stand_in(tensor.storage());
        places_[tensor.storage().unsafeGetStorageImpl()] = storages_.size();
        places_[host.unsafeGetStorageImpl()] = storages_.size();
        storages_.push_back({tensor.storage(), std::move(host)});
    }
    SharedStorage &storage = storages_[places_[tensor.storage().unsafeGetStorageImpl()]];
    if (!places_.contains(tensor.unsafeGetTensorImpl())) {
        at::Tensor host = view_on(storage.host, tensor);
        places_[tensor.unsafeGetTensorImpl()] = tensors_.size();
        places_[host.unsafeGetTensorImpl()] = tensors_.size();
        tensors_.push_back({tensor, std::move(host)});
    }
    Alias &alias = tensors_[places_[tensor.unsafeGetTensorImpl()]];
    storage.access |= access;
    alias.access |= access;
    return alias.host;
}

int Aliases::storage_access(const at::Tensor &tensor) const {
    return storages_[places_.at(tensor.storage().unsafeGetStorageImpl())].access;
}

std::optional<cairn_operand> Aliases::operand_for(const Alias &alias) const {
    int access = alias.access == CAIRN_WRITE ? storage_access(alias.device) : alias.access;
    return operand_of(alias.device, static_cast<cairn_access>(access));
}

at::Tensor Aliases::find_device_tensor(const at::Tensor &host) const {
    auto found = places_.find(host.unsafeGetTensorImpl());
    return found == places_.end() ? at::Tensor() : tensors_[found->second].device;
}

c10::Storage Aliases::find_device_storage(const c10::Storage &host) const {
    auto found = places_.find(host.unsafeGetStorageImpl());
    return found == places_.end() ? c10::Storage() : storages_[found->second].device;
}

cairn_access access_of(const c10::OperatorHandle &op, const c10::IValue *arguments, size_t i) {
    const c10::FunctionSchema &schema = op.schema();
    const c10::Argument &argument = schema.arguments()[i];
    if (argument.is_out())
        return CAIRN_WRITE;
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    // Batch norm updates its running statistics, though its schemas do not say so.
    if (argument.name().starts_with("running_") && !schema.name().ends_with("backward") &&
        !schema.name().ends_with("no_training") && !schema.name().ends_with("no_update")) {
        std::optional<int> training = schema.argumentIndexWithName("training");
        written |= !training || arguments[*training].toBool();
    }
    return written ? CAIRN_READ_WRITE : CAIRN_READ;
}

// As on CUDA, an op may mix a CPU tensor with npu ones only as a number, an index or a length.
void check_beside_npu(const c10::OperatorHandle &op, const c10::Argument &argument,
                      const at::Tensor &tensor) {
    const std::string &name = argument.name();
    bool may_stay = tensor.is_cpu() &&
                    !(argument.alias_info() && argument.alias_info()->isWrite()) &&
                    (tensor.dim() == 0 || name.ends_with("lengths") ||
                     (name == "indices" && op.schema().name().find("index") != std::string::npos));
    if (tensor.device() != device() && !may_stay)
        refuse_two_devices(
            device(), tensor.device(),
            c10::str(" (when checking argument '", name, "' of ", op.operator_name(), ")"));
}

bool is_generator(const c10::IValue &value, const c10::Argument &argument) {
    return value.isGenerator() || (value.isNone() && argument.name() == "generator");
}

at::Tensor draw_seed(const c10::IValue &generator) {
    at::Tensor seed = new_tensor({}, at::kLong);
    cairn_tensor view;
    describe(seed, view);
    std::shared_ptr<cairn_generator> state = state_of(generator.toOptional<at::Generator>());
    without_gil(
        [&] { check(cairn_integers(current_stream(), state.get(), &view, INT64_MIN, INT64_MAX)); });
    return seed;
}

void call_kernel(const c10::OperatorHandle &op, c10::DispatchKey key, torch::jit::Stack &stack) {
    c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    keys.excluded_ = keys.excluded_ | c10::autocast_dispatch_keyset |
                     c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                     c10::DispatchKeySet(c10::DispatchKey::Tracer);
    // A custom op's in-place ops count their tensors' versions, which tells what it has written.
    if (!is_pytorchs(op))
        keys.excluded_ = keys.excluded_.remove(c10::DispatchKey::ADInplaceOrView);
    c10::impl::ForceDispatchKeyGuard guard(keys);
    op.redispatchBoxed(c10::DispatchKeySet(key), &stack);
}

// PyTorch's thread count is the whole process's, but a kernel that starts inside a parallel loop
// stays on its thread. So this is such a loop, whose first item falls to the caller.
void on_one_thread(c10::function_ref<void()> work) {
    at::TensorBase items = at::detail::empty_cpu({2}, at::kByte);
    at::TensorIterator loop = at::TensorIterator::borrowing_nullary_op(items);
    loop.for_each(
        [&](char **data, const int64_t *, int64_t, int64_t) {
            if (data[0] == items.const_data_ptr())
                work();
        },
        1);
}

const c10::OperatorHandle &copy_op() {
    static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
    return copy;
}

} // namespace npu
