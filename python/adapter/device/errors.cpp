#include "device/errors.h"

#include <pybind11/pybind11.h>

#include <algorithm>
#include <bit>
#include <string_view>

namespace npu {

namespace {

thread_local uint64_t capture_reports, capture_refusals;

// The length of the UTF-8 character that a text starts with, or 0 if that is not one.
size_t character_length(std::string_view text) {
    auto lead = static_cast<unsigned char>(text[0]);
    auto length = static_cast<size_t>(std::countl_one(lead));
    if (length == 0)
        return 1;
    if (length == 1 || length > std::min<size_t>(text.size(), 4))
        return 0;
    uint32_t code = lead & (0x7FU >> length);
    for (unsigned char next : text.substr(1, length - 1)) {
        if (std::countl_one(next) != 1)
            return 0;
        code = code << 6 | (next & 0x3FU);
    }
    uint32_t least = length == 2 ? 0x80 : 1U << (5 * length - 4);
    return code >= least && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF) ? length : 0;
}

// A file's name may hold any bytes, and Python takes only UTF-8 for an exception's message.
std::string with_stray_bytes_escaped(std::string_view text) {
    constexpr std::string_view kDigits = "0123456789abcdef";
    std::string escaped;
    while (!text.empty()) {
        size_t length = character_length(text);
        auto lead = static_cast<unsigned char>(text[0]);
        if (length == 0)
            escaped += {'\\', 'x', kDigits[lead / 16], kDigits[lead % 16]};
        escaped += text.substr(0, length);
        text.remove_prefix(std::max<size_t>(length, 1));
    }
    return escaped;
}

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
        return with_stray_bytes_escaped(cairn_last_error());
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
