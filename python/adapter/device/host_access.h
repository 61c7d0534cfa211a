// A guard for the host's direct access to device memory: cairn_host_begin to cairn_host_end.
#pragma once

#include "device/sanitizer.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"

#include <vector>

namespace npu {

// Waits for the current stream, and keeps the operands in RAM while it lasts. Unless `end` is
// called, such as when an exception passes, they count as untouched.
class HostAccess {
public:
    // `extra` buffers are kept in RAM too, but their validity is neither checked nor changed.
    explicit HostAccess(std::vector<cairn_operand> operands,
                        const std::vector<cairn_buffer *> &extra = {})
        : operands_(std::move(operands)) {
        size_t used = operands_.size();
        SanitizerScope scope;
        if (!extra.empty())
            scope.check_only(operands_);
        for (cairn_buffer *buffer : extra)
            operands_.push_back(whole_operand(buffer, CAIRN_WRITE));
        cairn_stream *stream = current_stream();
        wait_for([&] { return cairn_host_begin(stream, operands_.data(), count()); });
        count_as_read(used);
    }

    HostAccess(const HostAccess &) = delete;
    HostAccess &operator=(const HostAccess &) = delete;

    ~HostAccess() {
        count_as_read(0);
        end("an access");
    }

    // The operand has not been written after all.
    void spare(size_t i) { operands_[i].access = CAIRN_READ; }

    // cairn_host_end fails only in a forked child, which has no memory to release.
    void end(const char *name, cairn_host_outcome outcome = CAIRN_HOST_ACCESSED) noexcept {
        if (std::exchange(is_open_, false))
            cairn_host_end(name, operands_.data(), count(), outcome);
    }

private:
    int count() const { return static_cast<int>(operands_.size()); }

    void count_as_read(size_t first) {
        for (size_t i = first; i < operands_.size(); i++)
            spare(i);
    }

    std::vector<cairn_operand> operands_;
    bool is_open_ = true;
};

} // namespace npu
