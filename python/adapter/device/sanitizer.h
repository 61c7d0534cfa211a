// What the stream sanitizer cannot tell from Cairn's calls: the Python lines, and what a card
// would have done in their place.
#pragma once

#include "adapter.h"

#include <cairn/private_sanitizer.h>

#include <span>

namespace npu {

// Lets reports quote Python's stack.
void register_sanitizer();

// Describes this thread's calls while it lasts. It does nothing while the sanitizer is off.
class SanitizerScope {
public:
    // An outer scope's name stays, since that is the op which the user called.
    explicit SanitizerScope(const char *name = nullptr)
        : scope_(cairn_sanitizer_is_on() ? cairn_sanitizer_thread_scope() : nullptr) {
        if (scope_) {
            outer_ = *scope_;
            scope_->name = outer_.name ? outer_.name : name;
        }
    }
    SanitizerScope(const SanitizerScope &) = delete;
    SanitizerScope &operator=(const SanitizerScope &) = delete;

    ~SanitizerScope() {
        if (scope_)
            *scope_ = outer_;
    }

    explicit operator bool() const { return scope_ != nullptr; }

    // For these, see cairn_sanitizer_scope.
    cairn_sanitizer_scope *operator->() const { return scope_; }

    // Checks these uses on the current stream, in the place of those that the calls name.
    void check_only(std::span<const cairn_operand> operands);

private:
    cairn_sanitizer_scope *scope_;
    cairn_sanitizer_scope outer_ = {};
};

} // namespace npu
