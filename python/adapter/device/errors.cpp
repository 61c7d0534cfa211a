#include "device/errors.h"

#include <pybind11/pybind11.h>

namespace npu {

namespace {

thread_local uint64_t capture_reports, capture_refusals;

// The runtime's own message, unless PyTorch's users know the error by the name of a class.
std::string message_for(cairn_reason reason) {
    switch (reason) {
    case CAIRN_REASON_GRAPH_IS_CAPTURED:
        return "This NPUGraph instance already owns a captured graph. To capture another, reset it "
               "or make a new one.";
    case CAIRN_REASON_NEW_SEED_UNDER_CAPTURE:
        return "NPUGeneratorImpl::set_current_seed can be called during stream capture only if new "
               "seed is the same as the original seed.";
    default:
        return cairn_last_error();
    }
}

} // namespace

cairn_reason reason_for(cairn_status status) {
    return status == CAIRN_BAD_STATE ? cairn_last_reason() : CAIRN_REASON_OTHER;
}

void raise(cairn_status status) {
    if (status == CAIRN_INTERRUPTED) {
        pybind11::gil_scoped_acquire gil;
        throw pybind11::error_already_set();
    }
    cairn_reason reason = reason_for(status);
    std::string message = message_for(reason);
    if (reason == CAIRN_REASON_UNDER_CAPTURE)
        refuse_under_capture(message);
    TORCH_CHECK_WITH(OutOfMemoryError, status != CAIRN_OUT_OF_MEMORY, message);
    TORCH_CHECK_INDEX(status != CAIRN_OUT_OF_RANGE, message);
    TORCH_CHECK(false, message);
}

void refuse_under_capture(const std::string &message) {
    capture_reports++;
    capture_refusals++;
    TORCH_CHECK(false, message);
}

bool report_capture(bool is_capturing) {
    if (is_capturing)
        capture_reports++;
    return is_capturing;
}

uint64_t capture_refusal_count() {
    return capture_refusals;
}

uint64_t capture_report_count() {
    return capture_reports;
}

} // namespace npu
