// torch.accelerator.Graph, which torch.npu.NPUGraph is built on too.
#include "adapter.h"

#include <ATen/core/GraphImplInterface.h>

namespace npu {
namespace {

void (*before_capture)() = nullptr;

cairn_capture_mode mode_of(at::GraphCaptureMode mode) {
    if (mode == at::GraphCaptureMode::ThreadLocal)
        return CAIRN_CAPTURE_THREAD_LOCAL;
    return mode == at::GraphCaptureMode::Relaxed ? CAIRN_CAPTURE_RELAXED : CAIRN_CAPTURE_GLOBAL;
}

class Graph final : public at::GraphImplInterface {
public:
    Graph() { check(cairn_graph_create(&graph_)); }
    Graph(const Graph &) = delete;
    Graph &operator=(const Graph &) = delete;

    ~Graph() override {
        without_gil([this] { cairn_graph_destroy(graph_); });
    }

    void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode mode) override {
        TORCH_CHECK(pool.first == 0, "That is not the handle of an npu graph pool");
        before_capture();
        cairn_stream *stream = current_stream();
        wait_for([&] { return cairn_graph_begin(graph_, stream, pool.second, mode_of(mode)); });
        device_ = device();
    }

    void capture_end() override {
        cairn_stream *stream = current_stream();
        wait_for([&] { return cairn_graph_end(graph_, stream); });
    }

    // The end of a capture has done all there is to do, so this only checks that there was one.
    void instantiate() override { pool(); }

    void replay() override {
        OnDevice on(device_);
        cairn_stream *stream = current_stream();
        wait_for([&] { return cairn_graph_replay(graph_, stream); });
    }

    void reset() override {
        wait_for([this] { return cairn_graph_reset(graph_); });
    }

    c10::MempoolId_t pool() const override {
        uint64_t number = 0;
        wait_for([&] { return cairn_graph_pool(graph_, &number); });
        return {0, number};
    }

    // A graph can always be dumped.
    void enable_debug_mode() override {}

    void debug_dump(const std::string &path) override {
        bool picture = path.ends_with(".dot") || path.ends_with(".gv");
        wait_for([&] {
            return cairn_graph_dump(graph_, picture ? CAIRN_DUMP_GRAPHVIZ : CAIRN_DUMP_JSON,
                                    path.c_str());
        });
    }

private:
    cairn_graph *graph_ = nullptr;
    std::optional<c10::Device> device_;
};

} // namespace

void register_graphs(void (*hook)()) {
    before_capture = hook;
    at::GraphImplRegistry()->Register(c10::DeviceTypeName(kType, false),
                                      [](at::GraphImplArgs) { return std::make_unique<Graph>(); });
}

} // namespace npu
