#include "device/graph.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/streams.h"
#include "device/waits.h"

#include <ATen/record_function.h>
#include <c10/core/Allocator.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

// PyTorch 2.11 has no torch.accelerator.Graph.
#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#define HAS_ACCELERATOR_GRAPH
#endif

namespace npu {
namespace {

// Calls a function that needs a captured graph. `method` is PyTorch's name for it.
void use_captured(const char *method, c10::function_ref<cairn_status()> call) {
    cairn_status status = status_of_wait(call);
    TORCH_CHECK(reason_for(status) != CAIRN_REASON_GRAPH_IS_EMPTY, "Called NPUGraph::", method,
                " without a preceding successful capture.");
    check(status);
}

class Graph {
public:
    Graph() { check(cairn_graph_create(&graph_)); }
    Graph(const Graph &) = delete;
    Graph &operator=(const Graph &) = delete;

    ~Graph() {
        destroy_graph(graph_);
        note_end();
    }

    void begin(c10::MempoolId_t pool, int mode) {
        TORCH_CHECK(pool.first == 0, "That is not the handle of an npu graph pool");
        {
            pybind11::gil_scoped_acquire gil;
            pybind11::module_::import("torch_cairn._capture_hooks").attr("before_capture")();
        }
        begin_capture([&](cairn_stream *stream) {
            return cairn_graph_begin(graph_, stream, pool.second,
                                     static_cast<cairn_capture_mode>(mode));
        });
        device_ = device();
        may_be_capturing_ = true;
    }

    void end() {
        cairn_stream *stream = current_stream();
        end_with([&] { return cairn_graph_end(graph_, stream); });
    }

    void replay() {
        RECORD_FUNCTION("NPUGraph::replay", c10::ArrayRef<const c10::IValue>());
        OnDevice on(device_);
        cairn_stream *stream = current_stream();
        use_captured("replay", [&] { return cairn_graph_replay(graph_, stream); });
    }

    void reset() {
        end_with([this] { return cairn_graph_reset(graph_); });
    }

    c10::MempoolId_t pool() const {
        uint64_t number = 0;
        use_captured("pool()", [&] { return cairn_graph_pool(graph_, &number); });
        return {0, number};
    }

    void dump(const std::string &path) {
        bool is_graphviz = path.ends_with(".dot") || path.ends_with(".gv");
        use_captured("debug_dump", [&] {
            return cairn_graph_dump(graph_, is_graphviz ? CAIRN_DUMP_GRAPHVIZ : CAIRN_DUMP_JSON,
                                    path.c_str());
        });
    }

private:
    void note_end() const {
        if (may_be_capturing_)
            finish_capture();
    }

    // A call that fails may have ended the capture too.
    void end_with(c10::function_ref<cairn_status()> call) {
        cairn_status status = status_of_wait(call);
        note_end();
        may_be_capturing_ &= status != CAIRN_OK;
        check(status);
    }

    cairn_graph *graph_ = nullptr;
    bool may_be_capturing_ = false;
    std::optional<c10::Device> device_;
};

#ifdef HAS_ACCELERATOR_GRAPH
cairn_capture_mode mode_of(at::GraphCaptureMode mode) {
    if (mode == at::GraphCaptureMode::ThreadLocal)
        return CAIRN_CAPTURE_THREAD_LOCAL;
    return mode == at::GraphCaptureMode::Relaxed ? CAIRN_CAPTURE_RELAXED : CAIRN_CAPTURE_GLOBAL;
}

class AcceleratorGraph final : public at::GraphImplInterface {
public:
    void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode mode) override {
        graph_.begin(pool, mode_of(mode));
    }

    void capture_end() override { graph_.end(); }
    void replay() override { graph_.replay(); }
    void reset() override { graph_.reset(); }
    c10::MempoolId_t pool() const override { return graph_.pool(); }
    void debug_dump(const std::string &path) override { graph_.dump(path); }

    // The end of a capture has done all there is to do, so this only checks that there was one.
    void instantiate() override { pool(); }

    // A graph can always be dumped.
    void enable_debug_mode() override {}

private:
    Graph graph_;
};
#endif

// A method as a function that raises PyTorch's exceptions.
template <class Result, class... Arguments>
auto bound(Result (Graph::*method)(Arguments...)) {
    return torch::wrap_pybind_function(
        [method](Graph &self, Arguments... arguments) { return (self.*method)(arguments...); });
}

} // namespace

void register_graphs() {
#ifdef HAS_ACCELERATOR_GRAPH
    at::GraphImplRegistry()->Register(c10::DeviceTypeName(kType, false), [](at::GraphImplArgs) {
        return std::make_unique<AcceleratorGraph>();
    });
#endif
}

void define_graphs(pybind11::module_ &module) {
    pybind11::class_<Graph>(module, "Graph")
        .def(pybind11::init<>())
        .def("begin", bound(&Graph::begin))
        .def("end", bound(&Graph::end))
        .def("replay", bound(&Graph::replay))
        .def("reset", bound(&Graph::reset))
        .def("dump", bound(&Graph::dump))
        .def("pool", torch::wrap_pybind_function([](const Graph &self) { return self.pool(); }));
}

} // namespace npu
