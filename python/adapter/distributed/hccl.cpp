// Gloo runs each collective on CPU aliases of the device's memory, once the stream has reached it.
#include "distributed/hccl.h"

#include "device/errors.h"
#include "device/streams.h"
#include "distributed/collective.h"
#include "distributed/pending.h"
#include "distributed/reduction.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

namespace npu {
namespace {

using TensorLists = std::vector<Tensors>;
using Strand = std::unique_ptr<cairn_strand, decltype(&cairn_strand_destroy)>;

template <class Item, class Change>
auto each_of(const std::vector<Item> &items, const Change &change) {
    std::vector<std::invoke_result_t<Change, const Item &>> changed;
    changed.reserve(items.size());
    for (const Item &item : items)
        changed.push_back(change(item));
    return changed;
}

Tensors flattened(const Tensors &tensors) {
    return each_of(tensors, [](const at::Tensor &tensor) { return tensor.view(-1); });
}

// What is only moved travels as bytes, since Gloo knows few dtypes. They make a new last axis.
Tensors as_bytes(const Tensors &tensors) {
    c10::InferenceMode other_threads_may_write(false);
    return each_of(tensors,
                   [](const at::Tensor &own) { return own.unsqueeze(-1).view(at::kByte); });
}

// Gloo sees only bytes, so it cannot check the dtypes itself.
void check_one_dtype(const Tensors &models, const TensorLists &lists) {
    for (const Tensors &list : lists)
        for (const at::Tensor &tensor : list)
            TORCH_CHECK_VALUE(models.empty() || tensor.dtype() == models[0].dtype(),
                              "All tensors must have one dtype, but there are ", models[0].dtype(),
                              " and ", tensor.dtype());
}

Tensors terms_of(const GlooReduction &how, const Tensors &inputs) {
    return each_of(inputs, [&](const at::Tensor &input) { return how.term(input); });
}

// Stores `totals` in `outputs` once Gloo is done. Returns `totals`.
Tensors store_later(Collective &work, const GlooReduction &how, const Tensors &outputs,
                    Tensors totals) {
    work.then([=] {
        for (size_t i = 0; i < outputs.size(); i++)
            how.store(outputs[i], totals[i]);
    });
    return totals;
}

Tensors totals_for(Collective &work, const GlooReduction &how, const Tensors &outputs) {
    return store_later(work, how, outputs, each_of(outputs, [&](const at::Tensor &own) {
                           return how.buffer_for(own);
                       }));
}

void copy_later(Collective &work, const Tensors &to, const Tensors &from) {
    work.then([=] {
        for (size_t i = 0; i < to.size(); i++)
            to[i].copy_(from[i]);
    });
}

Tensors receive_buffers(Collective &work, const Tensors &tensors) {
    if (!work.must_stage())
        return tensors;
    Tensors staged = each_of(tensors, [](const at::Tensor &own) { return at::empty_like(own); });
    copy_later(work, tensors, staged);
    return staged;
}

// A launch may run after its call has returned, so it takes copies, and only then reads the memory.
class Hccl final : public c10d::Backend {
public:
    explicit Hccl(c10::intrusive_ptr<c10d::Backend> gloo)
        : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}
    Hccl(const Hccl &) = delete;
    Hccl &operator=(const Hccl &) = delete;
    // NOLINTNEXTLINE(bugprone-exception-escape): the check cannot tell that `may_throw` is false
    ~Hccl() override { Pending::all().close(gloo_.get(), false); }

    const std::string getBackendName() const override { return "hccl"; }
    uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }
    void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }

    void shutdown() override {
        Pending::all().close(gloo_.get(), true);
        collectives_.reset();
        transfers_.reset();
    }

    WorkPointer broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override {
        auto work = make(c10d::OpType::BROADCAST);
        bool is_root = options.rootRank == rank_;
        Tensors own = as_bytes(work->writes(tensors, is_root ? CAIRN_READ : CAIRN_WRITE));
        return start(work, [=](Backend &gloo, Collective &self) {
            // Ranks may lay a tensor out differently, so its elements travel in row-major order.
            Tensors straight = each_of(own, [](const at::Tensor &t) { return t.contiguous(); });
            if (!is_root)
                copy_later(self, own, straight);
            return gloo.broadcast(straight, options);
        });
    }

    WorkPointer allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override {
        auto work = make(c10d::OpType::ALLREDUCE);
        Tensors own = work->writes(tensors, CAIRN_READ_WRITE);
        GlooReduction how(options.reduceOp, size_, own);
        return start(work, [=, options = how.for_gloo(options)](Backend &gloo, Collective &self) {
            Tensors totals = store_later(self, how, own, terms_of(how, own));
            return gloo.allreduce(totals, options);
        });
    }

    WorkPointer allreduce_coalesced(Tensors &tensors,
                                    const c10d::AllreduceCoalescedOptions &options) override {
        auto work = make(c10d::OpType::ALLREDUCE_COALESCED);
        Tensors own = work->writes(tensors, CAIRN_READ_WRITE);
        GlooReduction how(options.reduceOp, size_, own);
        return start(work, [=, options = how.for_gloo(options)](Backend &gloo, Collective &self) {
            Tensors totals = store_later(self, how, own, terms_of(how, own));
            return gloo.allreduce_coalesced(totals, options);
        });
    }

    // Gloo would leave partial sums in the other ranks' tensors.
    WorkPointer reduce(Tensors &tensors, const c10d::ReduceOptions &options) override {
        auto work = make(c10d::OpType::REDUCE);
        bool is_root = options.rootRank == rank_;
        Tensors own = work->writes(tensors, is_root ? CAIRN_READ_WRITE : CAIRN_READ);
        GlooReduction how(options.reduceOp, size_, own);
        return start(work, [=, options = how.for_gloo(options)](Backend &gloo, Collective &self) {
            Tensors terms = terms_of(how, own);
            Tensors totals = is_root
                                 ? store_later(self, how, own, terms)
                                 : each_of(terms, [](const at::Tensor &t) { return t.clone(); });
            return gloo.reduce(totals, options);
        });
    }

    WorkPointer allgather(TensorLists &outputs, Tensors &inputs,
                          const c10d::AllgatherOptions &options) override {
        check_one_dtype(inputs, outputs);
        return collect(c10d::OpType::ALLGATHER, &Backend::allgather, outputs, inputs, options);
    }

    WorkPointer allgather_coalesced(TensorLists &outputs, Tensors &inputs,
                                    const c10d::AllgatherOptions &options) override {
        for (const Tensors &list : outputs)
            for (size_t i = 0; i < std::min(list.size(), inputs.size()); i++)
                check_one_dtype({inputs[i]}, {{list[i]}});
        return collect(c10d::OpType::ALLGATHER_COALESCED, &Backend::allgather_coalesced, outputs,
                       inputs, options);
    }

    WorkPointer gather(TensorLists &outputs, Tensors &inputs,
                       const c10d::GatherOptions &options) override {
        check_one_dtype(inputs, outputs);
        return collect(c10d::OpType::GATHER, &Backend::gather, outputs, inputs, options);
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
        Tensors from = flattened(as_bytes(work->reads(inputs)));
        Tensors to = flattened(as_bytes(work->writes(outputs)));
        check_shares(outputs, inputs);
        return start(work, [=](Backend &gloo, Collective &) mutable {
            return gloo.allgather_into_tensor_coalesced(to, from, options);
        });
    }

    WorkPointer scatter(Tensors &outputs, TensorLists &inputs,
                        const c10d::ScatterOptions &options) override {
        check_one_dtype(outputs, inputs);
        auto work = make(c10d::OpType::SCATTER);
        Tensors to = as_bytes(work->writes(outputs));
        TensorLists from = each_of(inputs, [&](auto &list) { return as_bytes(work->reads(list)); });
        return start(work, [=](Backend &gloo, Collective &) mutable {
            return gloo.scatter(to, from, options);
        });
    }

    WorkPointer reduce_scatter(Tensors &outputs, TensorLists &inputs,
                               const c10d::ReduceScatterOptions &options) override {
        check_one_dtype(outputs, inputs);
        auto work = make(c10d::OpType::REDUCE_SCATTER);
        Tensors to = work->writes(outputs);
        TensorLists from = each_of(inputs, [&](auto &list) { return work->reads(list); });
        GlooReduction how(options.reduceOp, size_, to);
        return start(work, [=, options = how.for_gloo(options)](Backend &gloo, Collective &self) {
            TensorLists terms = each_of(from, [&](auto &list) { return terms_of(how, list); });
            Tensors totals = totals_for(self, how, to);
            return gloo.reduce_scatter(totals, terms, options);
        });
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
        Tensors from = flattened(work->reads(inputs));
        Tensors to = flattened(work->writes(outputs));
        check_shares(from, to);
        GlooReduction how(options.reduceOp, size_, to);
        return start(work, [=, options = how.for_gloo(options)](Backend &gloo, Collective &self) {
            Tensors terms = terms_of(how, from);
            Tensors totals = totals_for(self, how, to);
            return gloo.reduce_scatter_tensor_coalesced(totals, terms, options);
        });
    }

    WorkPointer alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &taken,
                              std::vector<int64_t> &given,
                              const c10d::AllToAllOptions &options) override {
        check_one_dtype({output}, {{input}});
        TORCH_CHECK_VALUE(output.dim() > 0 && input.dim() > 0,
                          "all_to_all_single needs an axis to split");
        auto work = make(c10d::OpType::ALLTOALL_BASE);
        Tensors from = as_bytes(work->reads({input}));
        Tensors to = as_bytes(work->writes({output}));
        return start(work, [=](Backend &gloo, Collective &) mutable {
            return gloo.alltoall_base(to[0], from[0], taken, given, options);
        });
    }

    // Gloo's own takes only tensors of one size.
    WorkPointer alltoall(Tensors &outputs, Tensors &inputs,
                         const c10d::AllToAllOptions &options) override {
        TORCH_CHECK_VALUE(
            std::cmp_equal(outputs.size(), size_) && std::cmp_equal(inputs.size(), size_),
            "all_to_all needs an input and an output for each of the ", size_, " ranks");
        check_one_dtype(inputs, {inputs, outputs});
        auto work = make(c10d::OpType::ALLTOALL);
        Tensors from = flattened(as_bytes(work->reads(inputs)));
        Tensors to = flattened(as_bytes(work->writes(outputs)));
        return start(work, [=](Backend &gloo, Collective &self) {
            std::vector<int64_t> given = each_of(from, [](auto &tensor) { return tensor.numel(); });
            std::vector<int64_t> taken = each_of(to, [](auto &tensor) { return tensor.numel(); });
            at::Tensor sent = at::cat(from);
            at::Tensor received = at::empty({c10::sum_integers(taken)}, to[0].options());
            copy_later(self, to, received.split_with_sizes(taken));
            return gloo.alltoall_base(received, sent, taken, given, options);
        });
    }

    WorkPointer send(Tensors &tensors, int to, int tag) override {
        auto work = make(c10d::OpType::SEND, to);
        Tensors own = work->writes(tensors, CAIRN_READ);
        return start(work,
                     [=](Backend &gloo, Collective &) mutable { return gloo.send(own, to, tag); });
    }

    WorkPointer recv(Tensors &tensors, int from, int tag) override {
        auto work = make(c10d::OpType::RECV);
        Tensors own = work->writes(tensors);
        return start(work, [=](Backend &gloo, Collective &self) {
            Tensors to = receive_buffers(self, own);
            return gloo.recv(to, from, tag);
        });
    }

    WorkPointer recvAnysource(Tensors &tensors, int tag) override {
        auto work = make(c10d::OpType::RECVANYSOURCE);
        Tensors own = work->writes(tensors);
        return start(work, [=](Backend &gloo, Collective &self) {
            Tensors to = receive_buffers(self, own);
            return gloo.recvAnysource(to, tag);
        });
    }

    WorkPointer barrier(const c10d::BarrierOptions &options) override {
        return start(make(c10d::OpType::BARRIER),
                     [=](Backend &gloo, Collective &) { return gloo.barrier(options); });
    }

    // The calls of a batch start as they come, and one work stands for them all.
    void startCoalescing() override {
        CollectivePointer batch = make(c10d::OpType::COALESCED);
        std::lock_guard<std::mutex> guard(batch_lock_);
        batch_.swap(batch);
    }

    WorkPointer endCoalescing() override {
        CollectivePointer batch;
        {
            std::lock_guard<std::mutex> guard(batch_lock_);
            batch_.swap(batch);
        }
        TORCH_CHECK(batch, "No batch of collectives has been started");
        return start(batch, [](Backend &, Collective &) { return WorkPointer(); });
    }

private:
    template <class Options>
    WorkPointer collect(c10d::OpType type,
                        WorkPointer (Backend::*call)(TensorLists &, Tensors &, const Options &),
                        const TensorLists &outputs, const Tensors &inputs, const Options &options) {
        auto work = make(type);
        Tensors from = as_bytes(work->reads(inputs));
        TensorLists to = each_of(outputs, [&](auto &list) { return as_bytes(work->writes(list)); });
        return start(work, [=](Backend &gloo, Collective &) mutable {
            return (gloo.*call)(to, from, options);
        });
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

    CollectivePointer make(c10d::OpType type, int peer = -1) const {
        if (capturing_stream())
            refuse_under_capture("Cannot run an hccl collective during NPU graph capture");
        Pending::all().drop_ended();
        return c10::make_intrusive<Collective>(Pending::all(), gloo_.get(), rank_, type, peer);
    }

    // On a card, sends and receives have a stream of their own, unless they are in a batch.
    cairn_strand *strand_for(const Collective &work) {
        std::lock_guard<std::mutex> guard(batch_lock_);
        return (work.is_point_to_point() && !batch_ ? transfers_ : collectives_).get();
    }

    WorkPointer start(const CollectivePointer &work,
                      std::function<WorkPointer(Backend &, Collective &)> launch) {
        Collective::Launch bound = [gloo = gloo_.get(), launch = std::move(launch)](
                                       Collective &self) { return launch(*gloo, self); };
        work->take_memory(strand_for(*work));
        Pending::all().add(gloo_, work);
        work->start(std::move(bound));
        std::lock_guard<std::mutex> guard(batch_lock_);
        if (batch_)
            batch_->include(*work);
        return work;
    }

    c10::intrusive_ptr<c10d::Backend> gloo_;
    Strand collectives_{cairn_strand_create(), cairn_strand_destroy};
    Strand transfers_{cairn_strand_create(), cairn_strand_destroy};
    std::mutex batch_lock_;
    CollectivePointer batch_;
};

c10::intrusive_ptr<c10d::Backend> over_gloo(c10::intrusive_ptr<c10d::Backend> gloo) {
    return c10::make_intrusive<Hccl>(std::move(gloo));
}

} // namespace

void define_hccl(pybind11::module_ &module) {
    module.def("over_gloo", torch::wrap_pybind_function(&over_gloo));
}

} // namespace npu
