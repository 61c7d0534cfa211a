// torch_cairn._C: registration, and what Python cannot reach through PyTorch's own bindings.
#include "compile/call_state.h"
#include "compile/model_files.h"
#include "compile/plans.h"
#include "compile/snapshot.h"
#include "compile/step_numbers.h"
#include "device/autograd.h"
#include "device/builtin_types.h"
#include "device/device.h"
#include "device/errors.h"
#include "device/generator.h"
#include "device/graph.h"
#include "device/hooks.h"
#include "device/lease.h"
#include "device/memory.h"
#include "device/placement.h"
#include "device/profiler.h"
#include "device/sanitizer.h"
#include "device/saving.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/task_groups.h"
#include "device/timing.h"
#include "device/waits.h"
#include "distributed/hccl.h"
#include "distributed/pending.h"
#include "fallback/fallback.h"
#include "fallback/statistics.h"
#include "fallback/widening.h"
#include "ops/autocast.h"
#include "ops/fused.h"
#include "ops/gguf.h"
#include "ops/int8.h"
#include "ops/mixed_matmul.h"
#include "ops/native_kernel.h"
#include "ops/paged_attention.h"
#include "ops/pooling.h"
#include "ops/quantized.h"
#include "ops/recurrent.h"
#include "ops/recurrent_layers.h"
#include "ops/tables.h"
#include "ops/tensors.h"
#include "triton/kernel.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>

#include <bit>

namespace npu {
namespace {

torch::Library &lasting_library(const char *space, c10::DispatchKey key) {
    return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

bool is_capturing() {
    return report_capture(capturing_stream() != nullptr);
}

// Importing the module changes nothing in PyTorch until this is called.
void register_all() {
    torch::Library &library = lasting_library("aten", c10::DispatchKey::PrivateUse1);
    register_device(wait_for_collectives);
    add_missing_autograd_threads();
    register_allocators();
    register_graphs();
    register_profiler();
    register_sanitizer();
    register_tensors(library);
    // A copy applies these bits itself. PyTorch's fallback would resolve them with another copy,
    // and recurse for ever.
    for (c10::DispatchKey key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})
        lasting_library("aten", key).impl("_copy_from", torch::CppFunction::makeFallthrough());
    register_native_ops(library);
    register_host_calls(library, lasting_library("_", c10::DispatchKey::PrivateUse1));
    register_autocast(lasting_library("aten", c10::DispatchKey::AutocastPrivateUse1),
                      lasting_library("_", c10::DispatchKey::AutocastPrivateUse1));
    auto *own = new torch::Library(torch::Library::DEF, "cairn", {}, __FILE__, __LINE__);
    register_seeded_draw(*own);
    register_fused_ops(*own);
    register_quantized_ops(*own);
    register_int8_ops(*own);
    register_paged_attention(*own);
    register_recurrent_cells(library);
    register_recurrent_layers(library);
    torch::Library &autograd = lasting_library("aten", c10::DispatchKey::AutogradPrivateUse1);
    register_recurrent_cells(autograd);
    register_recurrent_layers(autograd);
    register_matmul_gradients(autograd);
    register_max_pooling(autograd);
    register_widening(library, autograd);
}

void start() {
    current_stream();
}

c10::StreamId current_stream_id(c10::DeviceIndex index) {
    return current_stream_of(check_device({kType, index})).id();
}

int get_queue_mode() {
    int mode = 0;
    check(cairn_get_queue_mode(&mode));
    return mode;
}

void set_queue_mode(int mode) {
    check(cairn_set_queue_mode(mode));
}
void set_deterministic_level(int level) {
    check(cairn_set_deterministic_level(level));
}

std::map<std::string, uint64_t> runtime_counts() {
    return {{"launches", cairn_count(CAIRN_COUNT_LAUNCHES)},
            {"compiled_launches", cairn_count(CAIRN_COUNT_COMPILED_LAUNCHES)},
            {"host_calls", cairn_count(CAIRN_COUNT_HOST_CALLS)},
            {"compilations", cairn_count(CAIRN_COUNT_COMPILATIONS)}};
}

std::map<std::string, std::string> runtime_info() {
    using Facts = std::map<std::string, std::string>;
    Facts facts;
    check(cairn_visit_info([](const char *name, const char *value,
                              void *into) { (*static_cast<Facts *>(into))[name] = value; },
                           &facts));
    return facts;
}

// None while the check is off.
pybind11::object accuracy_tolerances() {
    cairn_accuracy_check found;
    check(cairn_get_accuracy_check(&found));
    if (!found.is_on)
        return pybind11::none();
    return pybind11::make_tuple(
        pybind11::make_tuple(found.rtol, found.rtol_float16, found.rtol_bfloat16), found.atol,
        pybind11::reinterpret_steal<pybind11::str>(PyUnicode_DecodeFSDefault(found.folder)));
}

uint64_t stamp(const c10::Storage &storage) {
    cairn_buffer *buffer = place_of(storage).first;
    TORCH_CHECK(buffer, "Expected a storage in npu memory");
    return cairn_buffer_stamp(buffer);
}

// A storage that does not own its memory, such as one from DLPack, is left as it is.
void allow_packing(const c10::Storage &storage) {
    if (cairn_buffer *buffer = buffer_of(storage.data_ptr()))
        wait_for([buffer] { return cairn_buffer_allow_packing(buffer); });
}

pybind11::tuple run_plans(Plans &plans, const pybind11::args &given) {
    return plans.run(given);
}

void trace_plan_into(PlanCache &cache, const pybind11::function &function,
                     const pybind11::tuple &given) {
    cache.trace(function, given);
}

pybind11::object replay_plan(PlanCache &cache, const pybind11::tuple &given) {
    return cache.replay(given);
}

uintptr_t start_profile(const std::string &path) {
    cairn_profile *profile = nullptr;
    check(cairn_profile_start(path.c_str(), &profile));
    return std::bit_cast<uintptr_t>(profile);
}

void stop_profile(uintptr_t profile) {
    check(cairn_profile_stop(std::bit_cast<cairn_profile *>(profile)));
}

pybind11::object wrapped_default_generator(c10::DeviceIndex index) {
    OnDevice on(c10::Device(kType, index));
    return pybind11::reinterpret_steal<pybind11::object>(THPGenerator_Wrap(default_generator()));
}

} // namespace
} // namespace npu

PYBIND11_MODULE(_C, module) {
    // The wrapper turns PyTorch's C++ exceptions into the matching Python ones.
    auto define = [&module](const char *name, auto function) {
        module.def(name, torch::wrap_pybind_function(std::move(function)));
    };
    module.attr("version") = cairn_version();
    define("device_count", &npu::device_count);
    define(
        "current_device", +[] { return npu::device().index(); });
    define("current_stream_id", &npu::current_stream_id);
    define(
        "check_device", +[](int index) { npu::check(cairn_check_device(index)); });
    define("wait_for_autograd", &npu::wait_for_autograd);
    define(
        "synchronize_streams", +[] { npu::wait_for([] { return cairn_synchronize(); }); });
    define("register", &npu::register_all);
    define("start", &npu::start);
    define("is_forked_child", &cairn_is_forked_child);
    define("get_queue_mode", &npu::get_queue_mode);
    define("set_queue_mode", &npu::set_queue_mode);
    define("get_deterministic_level", &cairn_get_deterministic_level);
    define("set_deterministic_level", &npu::set_deterministic_level);
    define("switch_sanitizer", &cairn_sanitizer_switch);
    define("memory_total", &cairn_memory_total);
    define("memory_limit", &cairn_memory_limit);
    define("set_memory_limit", &cairn_memory_set_limit);
    define("is_capturing", &npu::is_capturing);
    define("set_optimizing", &cairn_set_optimizing);
    define("capture_refusal_count", &npu::capture_refusal_count);
    define("trace_uses", &npu::trace_uses);
    define("new_graph_pool", &cairn_graph_new_pool);
    define("accuracy_tolerances", &npu::accuracy_tolerances);
    pybind11::class_<npu::Plans>(module, "Plans")
        .def(pybind11::init<pybind11::function, bool, c10::DeviceIndex>())
        .def("run", torch::wrap_pybind_function(&npu::run_plans));
    pybind11::class_<npu::PlanCache>(module, "PlanCache")
        .def(pybind11::init<bool, c10::DeviceIndex>())
        .def("trace", torch::wrap_pybind_function(&npu::trace_plan_into))
        .def("replay", torch::wrap_pybind_function(&npu::replay_plan));
    pybind11::class_<npu::Snapshot>(module, "Snapshot")
        .def(pybind11::init<pybind11::list, pybind11::list, pybind11::list>())
        .def("read", &npu::Snapshot::read);
    npu::define_call_state(module);
    npu::define_step_numbers(module);
    npu::define_graphs(module);
    npu::define_task_groups(module);
    npu::define_placement(module);
    npu::define_memory(module);
    npu::define_timing(module);
    npu::define_builtin_types(module);
    npu::define_saving(module);
    npu::define_gguf(module);
    npu::define_model_files(module);
    npu::define_hccl(module);
    npu::define_triton(module);
    define("lend", &npu::lend);
    define("allow_packing", &npu::allow_packing);
    define("stamp", &npu::stamp);
    define("start_profile", &npu::start_profile);
    define("stop_profile", &npu::stop_profile);
    define("runtime_counts", &npu::runtime_counts);
    define("host_call_totals", &npu::host_call_totals);
    define("info", &npu::runtime_info);
    define("default_generator", &npu::wrapped_default_generator);
}
