#include "triton/kernel.h"

#include "device/waits.h"
#include "triton/launcher.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include <array>
#include <span>

namespace npu {
namespace {

// Cairn never frees a kernel.
struct TritonKernel {
    const cairn_triton_kernel *loaded = nullptr;
};

TritonKernel load_triton_kernel(const std::string &ttir) {
    TritonKernel kernel;
    without_gil([&] { check(cairn_triton_load(ttir.c_str(), &kernel.loaded)); });
    return kernel;
}

void build_triton_kernels(const std::vector<TritonKernel> &kernels) {
    std::vector<const cairn_triton_kernel *> loaded;
    loaded.reserve(kernels.size());
    for (const TritonKernel &kernel : kernels)
        loaded.push_back(kernel.loaded);
    without_gil([&] { check(cairn_triton_build(loaded.data(), static_cast<int>(loaded.size()))); });
}

pybind11::list triton_parameters(const TritonKernel &kernel) {
    constexpr std::array kKinds = {"pointer", "integer", "float"}; // as in cairn_parameter_kind
    pybind11::list parameters;
    for (const cairn_triton_parameter &parameter :
         std::span(kernel.loaded->parameters, kernel.loaded->parameter_count)) {
        bool is_written =
            parameter.kind == CAIRN_PARAMETER_POINTER && (parameter.access & CAIRN_WRITE) != 0;
        parameters.append(
            pybind11::make_tuple(parameter.name, kKinds.at(parameter.kind), is_written));
    }
    return parameters;
}

pybind11::object triton_launcher(const TritonKernel &kernel, const std::vector<TritonSlot> &slots,
                                 const std::vector<int> &written_only, bool with_hooks) {
    return make_triton_launcher(*kernel.loaded, slots, written_only, with_hooks);
}

} // namespace

void define_triton(pybind11::module_ &module) {
    using pybind11::arg;
    pybind11::class_<TritonKernel>(module, "TritonKernel")
        .def(pybind11::init(torch::wrap_pybind_function(&load_triton_kernel)))
        .def_property_readonly("name",
                               [](const TritonKernel &self) { return self.loaded->routine.name; })
        .def_property_readonly("source",
                               [](const TritonKernel &self) { return self.loaded->source; })
        .def_property_readonly(
            "has_pointer_tables",
            [](const TritonKernel &self) { return self.loaded->has_pointer_tables; })
        .def_property_readonly("parameters", &triton_parameters)
        .def("launcher", torch::wrap_pybind_function(&triton_launcher), arg("slots"),
             arg("written_only") = std::vector<int>(), arg("with_hooks") = false);
    module.def("build_triton_kernels", torch::wrap_pybind_function(&build_triton_kernels));
}

} // namespace npu
