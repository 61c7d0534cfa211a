#include "compile/model_files.h"

#include "device/device.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"
#include "fallback/host_capture.h"

#include <cairn/private_model.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <span>
#include <vector>

namespace npu {
namespace {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// A bad file or argument raises ValueError.
void wait_for_model(c10::function_ref<cairn_status()> call) {
    cairn_status status = status_of_wait(call);
    PyObject *kind = nullptr;
    if (status == CAIRN_INVALID_ARGUMENT || status == CAIRN_UNSUPPORTED ||
        status == CAIRN_INVALID_DATA)
        kind = PyExc_ValueError;
    else if (status == CAIRN_SYSTEM_ERROR)
        kind = PyExc_OSError;
    else
        return check(status);
    if (PyObject *message = PyUnicode_DecodeFSDefault(cairn_last_error()))
        PyErr_SetObject(kind, pybind11::reinterpret_steal<pybind11::object>(message).ptr());
    throw pybind11::error_already_set();
}

// The views borrow their names.
std::vector<cairn_named_tensor> named_views(const NamedTensors &tensors) {
    std::vector<cairn_named_tensor> views;
    for (const auto &[name, tensor] : tensors) {
        TORCH_CHECK_VALUE(name.find('\0') == std::string::npos, "A name holds a null character");
        cairn_named_tensor &view = views.emplace_back(cairn_named_tensor{name.c_str(), {}});
        bool is_described = tensor.numel() == 0 ? describe_layout(tensor, view.tensor)
                                                : describe(tensor, view.tensor);
        TORCH_CHECK_VALUE(is_described, "A model file cannot hold '", name, "', whose dtype is ",
                          tensor.dtype(), " and shape ", tensor.sizes());
    }
    return views;
}

// The ops of one call, for a model file. It is open from its making until `end` or `abandon`.
class PortableTrace {
public:
    PortableTrace() {
        cairn_graph *graph = nullptr;
        check(cairn_graph_create(&graph));
        graph_.reset(graph);
        wait_for([&] { return cairn_graph_begin_trace(graph, stream_); });
        set_exporting(true);
    }

    cairn_graph *graph() const { return graph_.get(); }

    void end(const std::vector<at::Tensor> &parameters) const {
        set_exporting(false);
        std::vector<cairn_buffer *> buffers;
        buffers.reserve(parameters.size());
        std::vector<std::unique_ptr<cairn_buffer, void (*)(cairn_buffer *)>> empties;
        for (const at::Tensor &tensor : parameters) {
            cairn_buffer *&buffer = buffers.emplace_back(buffer_of(tensor.storage().data_ptr()));
            if (buffer)
                continue;
            wait_for([&] { return cairn_buffer_allocate(stream_, 0, &buffer); });
            empties.emplace_back(buffer, cairn_buffer_free);
        }
        wait_for([&] {
            return cairn_graph_end_trace(graph(), buffers.data(), static_cast<int>(buffers.size()));
        });
    }

    void abandon() const {
        set_exporting(false);
        wait_for([&] { return cairn_graph_reset(graph()); });
    }

    void replay() const {
        wait_for([&] { return cairn_graph_replay(graph(), stream_); });
    }

private:
    cairn_stream *stream_ = current_stream();
    std::unique_ptr<cairn_graph, decltype(&destroy_graph)> graph_{nullptr, destroy_graph};
};

// A name, a note, the trace, and its inputs and outputs.
using TracedEntry =
    std::tuple<std::string, std::string, PortableTrace *, NamedTensors, NamedTensors>;

void save_model(const std::string &path, const std::vector<TracedEntry> &entries,
                const NamedTensors &weights) {
    std::vector<std::vector<cairn_named_tensor>> views;
    views.reserve(2 * entries.size());
    std::vector<cairn_traced_entry> traced;
    for (const auto &[name, note, trace, inputs, outputs] : entries) {
        cairn_traced_entry &own = traced.emplace_back();
        own.entry = {name.c_str(), static_cast<int>(inputs.size()),
                     static_cast<int>(outputs.size()),
                     views.emplace_back(named_views(inputs)).data(),
                     views.emplace_back(named_views(outputs)).data()};
        own.graph = trace->graph();
        own.note = note.c_str();
    }
    std::vector<cairn_named_tensor> names = named_views(weights);
    wait_for_model([&, stream = current_stream()] {
        return cairn_model_save(stream, path.c_str(), traced.data(),
                                static_cast<int>(traced.size()), names.data(),
                                static_cast<int>(names.size()));
    });
}

// Like a graph, it waits for its queued calls unless Python is ending.
void close_model(cairn_model *model) {
    if (Py_IsInitialized())
        without_gil([model] { cairn_model_close(model); });
}

pybind11::list layouts_of(const cairn_named_tensor *first, int count) {
    pybind11::list layouts;
    for (const auto &[name, tensor] : std::span(first, count))
        layouts.append(pybind11::make_tuple(name, to_torch(tensor.dtype),
                                            std::vector(tensor.shape, tensor.shape + tensor.rank)));
    return layouts;
}

class ModelFile {
public:
    explicit ModelFile(const std::string &path) {
        cairn_model *model = nullptr;
        wait_for_model([&, stream = current_stream()] {
            return cairn_model_open(stream, path.c_str(), &model);
        });
        model_.reset(model, close_model);
    }

    cairn_model *get() const { return model_.get(); }

    pybind11::list entries() const {
        pybind11::list found;
        for (int i = 0; const cairn_entry *entry = cairn_model_entry(get(), i); i++)
            found.append(pybind11::make_tuple(entry->name, pybind11::bytes(cairn_entry_note(entry)),
                                              layouts_of(entry->inputs, entry->input_count),
                                              layouts_of(entry->outputs, entry->output_count)));
        return found;
    }

private:
    std::shared_ptr<cairn_model> model_;
};

// The caller orders its calls, and makes its device the current one.
class ModelSession {
public:
    ModelSession(ModelFile file, std::optional<uint64_t> seed) : file_(std::move(file)) {
        cairn_session *session = nullptr;
        wait_for([&, stream = current_stream()] {
            return cairn_session_create(file_.get(), stream, &session);
        });
        session_.reset(session);
        if (seed)
            check(cairn_generator_set(nullptr, cairn_session_generator(session), {*seed, 0, 0}));
    }

    std::vector<at::Tensor> call(const std::string &name, const NamedTensors &given) const {
        std::vector<cairn_named_tensor> inputs = named_views(given);
        auto input_count = static_cast<int>(inputs.size());
        const cairn_entry *entry = nullptr;
        std::vector<at::Tensor> results;
        wait_for_model([&] {
            return cairn_model_find(file_.get(), name.c_str(), inputs.data(), input_count, &entry);
        });
        std::vector outputs(entry->outputs, entry->outputs + entry->output_count);
        without_gil([&] {
            for (auto &[_, view] : outputs) {
                at::IntArrayRef sizes(view.shape, static_cast<size_t>(view.rank));
                describe(results.emplace_back(new_tensor(sizes, to_torch(view.dtype))), view);
            }
        });
        wait_for([&, stream = current_stream()] {
            return cairn_session_call(session_.get(), stream, entry, inputs.data(), input_count,
                                      outputs.data(), entry->output_count);
        });
        return results;
    }

private:
    ModelFile file_;
    std::unique_ptr<cairn_session, void (*)(cairn_session *)> session_{nullptr,
                                                                       cairn_session_destroy};
};

} // namespace

void define_model_files(pybind11::module_ &module) {
    auto wrap = [](auto function) { return torch::wrap_pybind_function(std::move(function)); };
    pybind11::class_<PortableTrace>(module, "PortableTrace")
        .def("end", &PortableTrace::end)
        .def("abandon", &PortableTrace::abandon)
        .def("replay", &PortableTrace::replay);
    pybind11::class_<ModelFile>(module, "ModelFile").def("entries", &ModelFile::entries);
    pybind11::class_<ModelSession>(module, "ModelSession")
        .def("call", wrap([](const ModelSession &session, const std::string &name,
                             const NamedTensors &inputs) { return session.call(name, inputs); }));
    module.def("begin_portable_trace", wrap([] { return PortableTrace(); }));
    module.def("save_model", wrap(&save_model));
    module.def("open_model", wrap([](const std::string &path) { return ModelFile(path); }));
    module.def("new_session", wrap([](const ModelFile &file, std::optional<uint64_t> seed) {
                   return ModelSession(file, seed);
               }));
}

} // namespace npu
