// Gloo runs each collective on CPU aliases of the device's memory, once the stream has reached it.
#include "hccl.h"

#include "collective.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

namespace npu {
namespace {

class Hccl final : public c10d::Backend {
public:
    explicit Hccl(c10::intrusive_ptr<c10d::Backend> gloo)
        : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}
    Hccl(const Hccl &) = delete;
    Hccl &operator=(const Hccl &) = delete;
    ~Hccl() override { end_pending(); }

    const std::string getBackendName() const override { return "hccl"; }
    uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }
    void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }
    void shutdown() override { end_pending(); }

    WorkPointer broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override {
        auto work = make(c10d::OpType::BROADCAST);
        Tensors own = work->writes(tensors, options.rootRank == rank_ ? CAIRN_READ : CAIRN_WRITE);
        return start(work, [&] {
            work->straighten(own);
            return gloo_->broadcast(own, options);
        });
    }

    WorkPointer allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override {
        auto work = make(c10d::OpType::ALLREDUCE);
        Tensors own = work->writes(tensors, CAIRN_READ_WRITE);
        return start(work, [&] {
            work->straighten(own);
            return gloo_->allreduce(own, summing(options, *work, own));
        });
    }

    WorkPointer allreduce_coalesced(Tensors &tensors,
                                    const c10d::AllreduceCoalescedOptions &options) override {
        auto work = make(c10d::OpType::ALLREDUCE_COALESCED);
        Tensors own = work->writes(tensors, CAIRN_READ_WRITE);
        return start(work,
                     [&] { return gloo_->allreduce_coalesced(own, summing(options, *work, own)); });
    }

    // Gloo would leave partial sums in the other ranks' tensors.
    WorkPointer reduce(Tensors &tensors, const c10d::ReduceOptions &options) override {
        auto work = make(c10d::OpType::REDUCE);
        bool is_root = options.rootRank == rank_;
        Tensors own = work->writes(tensors, is_root ? CAIRN_READ_WRITE : CAIRN_READ);
        return start(work, [&] {
            for (at::Tensor &tensor : own)
                tensor = is_root ? tensor : tensor.clone();
            return gloo_->reduce(own, summing(options, *work, own));
        });
    }

    WorkPointer allgather(std::vector<Tensors> &outputs, Tensors &inputs,
                          const c10d::AllgatherOptions &options) override {
        auto work = make(c10d::OpType::ALLGATHER);
        Tensors from = work->reads(inputs);
        std::vector<Tensors> to = each(outputs, [&](auto &list) { return work->writes(list); });
        return start(work, [&] { return gloo_->allgather(to, from, options); });
    }

    WorkPointer _allgather_base(at::Tensor &output, at::Tensor &input,
                                const c10d::AllgatherOptions &options) override {
        Tensors outputs = {output};
        Tensors inputs = {input};
        return allgather_into_tensor_coalesced(outputs, inputs, options);
    }

    WorkPointer allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                                const c10d::AllgatherOptions &options) override {
        auto work = make(c10d::OpType::_ALLGATHER_BASE);
        Tensors from = flat(work->reads(inputs));
        Tensors to = flat(work->writes(outputs));
        check_shares(to, from);
        return start(work,
                     [&] { return gloo_->allgather_into_tensor_coalesced(to, from, options); });
    }

    WorkPointer gather(std::vector<Tensors> &outputs, Tensors &inputs,
                       const c10d::GatherOptions &options) override {
        auto work = make(c10d::OpType::GATHER);
        Tensors from = work->reads(inputs);
        std::vector<Tensors> to = each(outputs, [&](auto &list) { return work->writes(list); });
        return start(work, [&] { return gloo_->gather(to, from, options); });
    }

    WorkPointer scatter(Tensors &outputs, std::vector<Tensors> &inputs,
                        const c10d::ScatterOptions &options) override {
        auto work = make(c10d::OpType::SCATTER);
        Tensors to = work->writes(outputs);
        std::vector<Tensors> from = each(inputs, [&](auto &list) { return work->reads(list); });
        return start(work, [&] { return gloo_->scatter(to, from, options); });
    }

    WorkPointer reduce_scatter(Tensors &outputs, std::vector<Tensors> &inputs,
                               const c10d::ReduceScatterOptions &options) override {
        auto work = make(c10d::OpType::REDUCE_SCATTER);
        Tensors to = work->writes(outputs);
        std::vector<Tensors> from = each(inputs, [&](auto &list) { return work->reads(list); });
        return start(work,
                     [&] { return gloo_->reduce_scatter(to, from, summing(options, *work, to)); });
    }

    WorkPointer _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                     const c10d::ReduceScatterOptions &options) override {
        Tensors outputs = {output};
        Tensors inputs = {input};
        return reduce_scatter_tensor_coalesced(outputs, inputs, options);
    }

    WorkPointer
    reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                    const c10d::ReduceScatterOptions &options) override {
        auto work = make(c10d::OpType::_REDUCE_SCATTER_BASE);
        Tensors from = flat(work->reads(inputs));
        Tensors to = flat(work->writes(outputs));
        check_shares(from, to);
        return start(work, [&] {
            return gloo_->reduce_scatter_tensor_coalesced(to, from, summing(options, *work, to));
        });
    }

    WorkPointer alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &taken,
                              std::vector<int64_t> &given,
                              const c10d::AllToAllOptions &options) override {
        auto work = make(c10d::OpType::ALLTOALL_BASE);
        Tensors from = work->reads({input});
        Tensors to = work->writes({output});
        return start(work,
                     [&] { return gloo_->alltoall_base(to[0], from[0], taken, given, options); });
    }

    // Gloo's own takes only tensors of one size.
    WorkPointer alltoall(Tensors &outputs, Tensors &inputs,
                         const c10d::AllToAllOptions &options) override {
        TORCH_CHECK_VALUE(
            std::cmp_equal(outputs.size(), size_) && std::cmp_equal(inputs.size(), size_),
            "all_to_all needs an input and an output for each of the ", size_, " ranks");
        auto work = make(c10d::OpType::ALLTOALL);
        Tensors from = flat(work->reads(inputs));
        Tensors to = flat(work->writes(outputs));
        std::vector<int64_t> given = each(from, [](auto &tensor) { return tensor.numel(); });
        std::vector<int64_t> taken = each(to, [](auto &tensor) { return tensor.numel(); });
        return start(work, [&] {
            at::Tensor sent = at::cat(from);
            at::Tensor received = at::empty({c10::sum_integers(taken)}, to[0].options());
            work->then([to, taken, received] {
                Tensors parts = received.split_with_sizes(taken);
                for (size_t i = 0; i < to.size(); i++)
                    to[i].copy_(parts[i]);
            });
            return gloo_->alltoall_base(received, sent, taken, given, options);
        });
    }

    WorkPointer send(Tensors &tensors, int to, int tag) override {
        auto work = make(c10d::OpType::SEND);
        Tensors own = work->writes(tensors, CAIRN_READ);
        return start(work, [&] { return gloo_->send(own, to, tag); });
    }

    WorkPointer recv(Tensors &tensors, int from, int tag) override {
        auto work = make(c10d::OpType::RECV);
        Tensors own = work->writes(tensors);
        return start(work, [&] { return gloo_->recv(own, from, tag); });
    }

    WorkPointer recvAnysource(Tensors &tensors, int tag) override {
        auto work = make(c10d::OpType::RECVANYSOURCE);
        Tensors own = work->writes(tensors);
        return start(work, [&] { return gloo_->recvAnysource(own, tag); });
    }

    WorkPointer barrier(const c10d::BarrierOptions &options) override {
        return start(make(c10d::OpType::BARRIER), [&] { return gloo_->barrier(options); });
    }

private:
    template <class Item, class Change>
    static auto each(const std::vector<Item> &items, const Change &change)
        -> std::vector<std::invoke_result_t<Change, const Item &>> {
        std::vector<std::invoke_result_t<Change, const Item &>> changed;
        changed.reserve(items.size());
        for (const Item &item : items)
            changed.push_back(change(item));
        return changed;
    }

    static Tensors flat(const Tensors &tensors) {
        return each(tensors, [](const at::Tensor &tensor) { return tensor.view(-1); });
    }

    void check_shares(const Tensors &wholes, const Tensors &shares) const {
        TORCH_CHECK_VALUE(wholes.size() == shares.size(), "There must be an output for each input");
        for (size_t i = 0; i < wholes.size(); i++)
            TORCH_CHECK_VALUE(wholes[i].numel() == shares[i].numel() * size_ &&
                                  wholes[i].dtype() == shares[i].dtype(),
                              "One tensor must have the other's dtype, and ", size_,
                              " times its elements, but they have ", wholes[i].numel(), " and ",
                              shares[i].numel());
    }

    // Gloo has no average.
    template <class Options>
    Options summing(Options options, Collective &work, const Tensors &sums) const {
        if (options.reduceOp != c10d::ReduceOp::AVG)
            return options;
        options.reduceOp = c10d::ReduceOp::SUM;
        work.then([sums, ranks = size_] {
            for (const at::Tensor &sum : sums)
                c10::isIntegralType(sum.scalar_type(), true) ? sum.div_(ranks, "trunc")
                                                             : sum.div_(ranks);
        });
        return options;
    }

    CollectivePointer make(c10d::OpType type) const {
        TORCH_CHECK(!capturing_stream(), "Cannot run an hccl collective during NPU graph capture");
        Pending::all().take();
        return c10::make_intrusive<Collective>(rank_, type);
    }

    WorkPointer start(const CollectivePointer &work, c10::function_ref<WorkPointer()> launch) {
        c10::InferenceMode other_threads_may_write(false);
        work->start(launch);
        Pending::all().add(this, work);
        return work;
    }

    void end_pending() {
        for (const CollectivePointer &work : Pending::all().take(this)) {
            work->give_up_receiving();
            work->join();
        }
    }

    c10::intrusive_ptr<c10d::Backend> gloo_;
};

c10::intrusive_ptr<c10d::Backend> over_gloo(c10::intrusive_ptr<c10d::Backend> gloo) {
    return c10::make_intrusive<Hccl>(std::move(gloo));
}

} // namespace

void define_hccl(pybind11::module_ &module) {
    module.def("over_gloo", torch::wrap_pybind_function(&over_gloo));
}

} // namespace npu
