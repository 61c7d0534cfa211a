#include "cpu_kernels.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <mutex>

namespace npu {
namespace {

std::mutex counts_lock;
std::map<std::string, int64_t> counts;

} // namespace

at::Tensor view_on(const c10::Storage &storage, const at::Tensor &model) {
    c10::DispatchKeySet keys(c10::computeDispatchKey({}, {}, storage.device()));
    auto tensor =
        at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, model.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                        model.storage_offset());
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
    return tensor;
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

// As on a card, a CPU tensor may stand beside npu ones only as a number, an index or a length.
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
    check(cairn_integers(current_stream(), state_of(generator.toOptional<at::Generator>()).get(),
                         &view, INT64_MIN, INT64_MAX));
    return seed;
}

void call_kernel(const c10::OperatorHandle &op, c10::DispatchKey key, torch::jit::Stack &stack) {
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    op.redispatchBoxed(c10::DispatchKeySet(key), &stack);
}

void count_host_call(const c10::OperatorHandle &op) {
    std::lock_guard<std::mutex> guard(counts_lock);
    counts[op.schema().name()]++;
}

const c10::OperatorHandle &copy_op() {
    static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
    return copy;
}

std::map<std::string, int64_t> host_call_counts() {
    std::lock_guard<std::mutex> guard(counts_lock);
    return counts;
}

} // namespace npu
