// Handing the device's memory to code that knows nothing of streams or of the pager.
#pragma once

#include "device/device.h"
#include "device/host_access.h"

#include <vector>

namespace npu {

// From `begin` to `end` its tensors' memory is in RAM, and may be touched from any thread.
class Lease {
public:
    Lease() = default;
    Lease(const Lease &) = delete;
    Lease &operator=(const Lease &) = delete;
    ~Lease() { end("a lease", CAIRN_HOST_ACCESSED); }

    // Gives a CPU tensor on the same memory. All must be on one npu device.
    at::Tensor add(const at::Tensor &tensor, cairn_access access);
    std::vector<at::Tensor> add(const std::vector<at::Tensor> &tensors, cairn_access access);

    // The tensors' device, or the current one if there are none.
    c10::Device where() const { return tensors_.empty() ? device() : tensors_[0].device(); }

    // Until it begins.
    std::span<const cairn_operand> operands() const { return operands_; }

    // Waits for that device's current stream.
    void begin();

    // Does nothing unless it has begun.
    void end(const char *name, cairn_host_outcome outcome) noexcept;

private:
    std::vector<at::Tensor> tensors_;
    std::vector<cairn_operand> operands_;
    std::optional<HostAccess> access_;
};

// An npu tensor on the same memory, which is leased for as long as it lives.
at::Tensor lend(const at::Tensor &tensor);

} // namespace npu
