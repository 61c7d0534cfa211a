#include "device/placement.h"

#include "device/errors.h"
#include "device/storage.h"
#include "device/waits.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <tuple>
#include <vector>

namespace npu {
namespace {

using Outcome = std::pair<std::string, std::optional<std::string>>;

cairn_buffer *placed_buffer(const at::Tensor &tensor) {
    cairn_buffer *buffer = tensor.has_storage() ? place_of(tensor.storage()).first : nullptr;
    TORCH_CHECK_VALUE(tensor.is_privateuseone() && buffer,
                      "Only a tensor in the npu device's memory has a tier, and this one is on ",
                      tensor.device());
    return buffer;
}

Outcome outcome_of(c10::function_ref<cairn_status(cairn_verdict *)> call) {
    cairn_verdict verdict = CAIRN_VERDICT_OK;
    cairn_status status = status_of_wait([&] { return call(&verdict); });
    if (status == CAIRN_REFUSED)
        return {cairn_verdict_name(verdict), cairn_last_error()};
    check(status);
    return {cairn_verdict_name(verdict), std::nullopt};
}

Outcome move_tensor(const at::Tensor &tensor, int tier, bool demotes) {
    cairn_buffer *buffer = placed_buffer(tensor);
    auto *move = demotes ? cairn_buffer_demote : cairn_buffer_promote;
    return outcome_of([&](cairn_verdict *verdict) {
        return move(buffer, static_cast<cairn_tier>(tier), verdict);
    });
}

Outcome pin_tensor(const at::Tensor &tensor) {
    cairn_buffer *buffer = placed_buffer(tensor);
    return outcome_of(
        [buffer](cairn_verdict *verdict) { return cairn_buffer_pin(buffer, verdict); });
}

Outcome unpin_tensor(const at::Tensor &tensor) {
    cairn_buffer *buffer = placed_buffer(tensor);
    return outcome_of([buffer](cairn_verdict *) { return cairn_buffer_unpin(buffer); });
}

int tier_of(const at::Tensor &tensor) {
    cairn_tier tier = CAIRN_RAM_HOT;
    check(cairn_buffer_tier(placed_buffer(tensor), &tier));
    return tier;
}

std::vector<pybind11::bytes> configure_placement(const std::map<std::string, std::string> &given) {
    using Texts = std::vector<std::string>;
    std::vector<cairn_setting> settings;
    settings.reserve(given.size());
    for (const auto &[name, value] : given)
        settings.push_back({name.c_str(), value.c_str()});
    Texts warnings;
    cairn_status status = status_of_wait([&] {
        return cairn_placement_configure(
            settings.data(), static_cast<int>(settings.size()),
            [](const char *text, void *into) { static_cast<Texts *>(into)->emplace_back(text); },
            &warnings);
    });
    TORCH_CHECK_VALUE(status != CAIRN_BAD_SETTING, cairn_last_error());
    check(status);
    return {warnings.begin(), warnings.end()};
}

std::tuple<uint64_t, uint64_t, uint64_t, uint64_t> tier_figures(int tier) {
    cairn_tier_figures figures;
    wait_for([&] { return cairn_placement_figures(static_cast<cairn_tier>(tier), &figures); });
    return {figures.budget, figures.bytes, figures.count, figures.pressure_q10};
}

std::map<std::string, uint64_t> placement_counts() {
    return {{"bytes_loaded", cairn_placement_count(CAIRN_BYTES_LOADED)},
            {"bytes_stored", cairn_placement_count(CAIRN_BYTES_STORED)},
            {"bytes_prefetched", cairn_placement_count(CAIRN_BYTES_PREFETCHED)},
            {"resident_bytes", cairn_placement_count(CAIRN_RESIDENT_BYTES)},
            {"peak_resident_bytes", cairn_placement_count(CAIRN_PEAK_RESIDENT_BYTES)},
            {"bytes_in_files", cairn_placement_count(CAIRN_BYTES_IN_FILES)},
            {"loading_ns", cairn_placement_count(CAIRN_LOADING_NS)},
            {"storing_ns", cairn_placement_count(CAIRN_STORING_NS)},
            {"waiting_ns", cairn_placement_count(CAIRN_WAITING_NS)}};
}

void release_file(const std::string &path) {
    without_gil([&] { check(cairn_placement_release_file(path.c_str())); });
}

} // namespace

void define_placement(pybind11::module_ &module) {
    module.def("move", torch::wrap_pybind_function(&move_tensor));
    module.def("pin", torch::wrap_pybind_function(&pin_tensor));
    module.def("unpin", torch::wrap_pybind_function(&unpin_tensor));
    module.def("tier_of", torch::wrap_pybind_function(&tier_of));
    module.def("configure_placement", torch::wrap_pybind_function(&configure_placement));
    module.def("release_file", torch::wrap_pybind_function(&release_file));
    module.def("tier_figures", torch::wrap_pybind_function(&tier_figures));
    module.def("placement_counts", torch::wrap_pybind_function(&placement_counts));
}

} // namespace npu
