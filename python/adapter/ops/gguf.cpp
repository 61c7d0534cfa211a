#include "ops/gguf.h"

#include "device/device.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"

#include <cairn/private_gguf.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace npu {
namespace {

using GgufSource = std::tuple<std::string, int, int64_t, int64_t>;
using Three = std::array<int64_t, 3>;

// A packable type's scales are always float16, which is the scale type 1.
std::optional<std::array<int, 5>> gguf_format(int type) {
    cairn_weight_format format;
    if (!cairn_gguf_packed_format(type, &format))
        return std::nullopt;
    return {{format.bits, format.group, format.subgroup, 1, format.has_offsets ? 1 : 0}};
}

// The arguments are the fields of cairn_gguf_tensor. With a `group` the tensor is packed.
void load_gguf(const at::Tensor &out, const std::string &path,
               const std::vector<GgufSource> &sources, const Three &shape,
               const std::vector<Three> &runs, const std::optional<std::vector<int64_t>> &columns,
               bool must_be_finite, std::optional<int> group) {
    OnDevice on(out.device());
    cairn_tensor view;
    TORCH_CHECK(out.is_privateuseone() && describe(out, view), "Expected a plain npu tensor");
    TORCH_CHECK(!columns || std::ssize(*columns) == shape[2], "Expected a place for each column");
    std::vector<cairn_gguf_source> own_sources;
    own_sources.reserve(sources.size());
    for (const auto &[name, type, start, rows] : sources)
        own_sources.push_back({name.c_str(), type, start, rows});
    std::vector<cairn_gguf_run> own_runs;
    own_runs.reserve(runs.size());
    for (const auto &[first, number, step] : runs)
        own_runs.push_back({first, number, step});
    const cairn_gguf_tensor tensor = {.path = path.c_str(),
                                      .sources = own_sources.data(),
                                      .source_count = static_cast<int>(own_sources.size()),
                                      .matrices = shape[0],
                                      .rows = shape[1],
                                      .columns = shape[2],
                                      .runs = own_runs.data(),
                                      .run_count = std::ssize(own_runs),
                                      .column_order = columns ? columns->data() : nullptr,
                                      .must_be_finite = must_be_finite};
    cairn_status status = status_of_wait([&, stream = current_stream()] {
        return group ? cairn_gguf_load_packed(stream, &view, &tensor, *group)
                     : cairn_gguf_load_widened(stream, &view, &tensor);
    });
    TORCH_CHECK_VALUE(status != CAIRN_INVALID_DATA && status != CAIRN_INVALID_ARGUMENT,
                      cairn_last_error());
    check(status);
}

} // namespace

void define_gguf(pybind11::module_ &module) {
    module.def("gguf_can_widen", &cairn_gguf_can_widen);
    module.def("gguf_format", &gguf_format);
    module.def("load_gguf", torch::wrap_pybind_function(&load_gguf));
}

} // namespace npu
