#include "device/lease.h"

#include "device/device.h"
#include "device/storage.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

namespace npu {

at::Tensor Lease::add(const at::Tensor &tensor, cairn_access access) {
    TORCH_CHECK(tensor.is_privateuseone() && tensor.layout() == at::kStrided,
                "Expected a dense npu tensor, but got one on ", tensor.device());
    if (!tensors_.empty() && tensor.device() != where())
        refuse_two_devices(where(), tensor.device());
    tensors_.push_back(tensor);
    if (std::optional<cairn_operand> operand = operand_of(tensor, access))
        operands_.push_back(*operand);
    c10::InferenceMode other_threads_may_write(false);
    const c10::Storage &storage = tensor.storage();
    return view_on({c10::Storage::use_byte_size_t(), storage.nbytes(),
                    c10::DataPtr(storage.mutable_data(), c10::kCPU)},
                   tensor);
}

std::vector<at::Tensor> Lease::add(const std::vector<at::Tensor> &tensors, cairn_access access) {
    std::vector<at::Tensor> aliases;
    aliases.reserve(tensors.size());
    for (const at::Tensor &tensor : tensors)
        aliases.push_back(add(tensor, access));
    return aliases;
}

void Lease::begin() {
    OnDevice on(where());
    access_.emplace(std::move(operands_));
}

void Lease::end(const char *name, cairn_host_outcome outcome) noexcept {
    if (access_)
        access_->end(name, outcome);
}

at::Tensor lend(const at::Tensor &tensor) {
    auto lease = std::make_shared<Lease>();
    lease->add(tensor, CAIRN_READ_WRITE);
    // The consumer may only read.
    SanitizerScope scope("a DLPack export");
    if (scope) {
        OnDevice on(tensor.device());
        cairn_operand read =
            operand_of(tensor, CAIRN_READ).value_or(whole_operand(nullptr, CAIRN_READ));
        scope.check_only({&read, 1});
    }
    lease->begin();
    return at::from_blob(
        tensor.mutable_data_ptr(), tensor.sizes(), tensor.strides(), [lease](void *) {},
        tensor.options(), tensor.device());
}

} // namespace npu
