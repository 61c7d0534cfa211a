// One collective in flight: its lease on the device's memory, and who waits for it.
#pragma once

#include "lease.h"

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <list>
#include <thread>

namespace npu {

using Tensors = std::vector<at::Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

inline thread_local bool is_waiter = false;

// A thread of its own waits for Gloo, since not all of Gloo's work has a future. That thread owns
// no tensor: letting go of one may take the GIL, which would abort a process that is exiting.
class Collective final : public c10d::Work {
public:
    Collective(int rank, c10d::OpType type) : Work(rank, type) {}
    Collective(const Collective &) = delete;
    Collective &operator=(const Collective &) = delete;
    ~Collective() override { join(); }

    // These give the aliases. Gloo goes by a tensor's address and size, and not by its strides.
    Tensors reads(const Tensors &tensors) { return lease_.add(dense(tensors), CAIRN_READ); }

    Tensors writes(const Tensors &tensors, cairn_access access = CAIRN_WRITE) {
        results_.insert(results_.end(), tensors.begin(), tensors.end());
        return lease_.add(dense(tensors), access);
    }

    // The steps run once Gloo is done, the one that was added last first.
    void then(std::function<void()> step) { last_steps_.push_back(std::move(step)); }

    // Ranks may lay a tensor out differently, so its elements travel in row-major order.
    void straighten(Tensors &aliases) {
        for (at::Tensor &alias : aliases) {
            if (alias.is_contiguous())
                continue;
            at::Tensor straight = alias.contiguous();
            then([alias, straight] { alias.copy_(straight); });
            alias = straight;
        }
    }

    void start(c10::function_ref<WorkPointer()> launch) {
        future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector{lease_.where()});
        lease_.begin();
        inner_ = launch();
        waiter_ = std::thread([this] { see_through(); });
    }

    bool has_ended() const { return has_ended_; }

    void join() {
        without_gil([this] {
            std::lock_guard<std::mutex> guard(join_lock_);
            if (waiter_.joinable())
                waiter_.join();
        });
    }

    // A receive that nothing answers would keep its thread for ever.
    void give_up_receiving() {
        if (!has_ended_ &&
            (opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE))
            inner_->abort();
    }

    bool wait(std::chrono::milliseconds timeout) override;
    int sourceRank() const override { return inner_->sourceRank(); }
    Tensors result() override { return results_; }
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

private:
    const Tensors &dense(const Tensors &tensors) const {
        bool keeps_layout =
            opType_ == c10d::OpType::ALLREDUCE || opType_ == c10d::OpType::BROADCAST;
        for (const at::Tensor &tensor : tensors)
            TORCH_CHECK_VALUE(
                (keeps_layout ? tensor.is_non_overlapping_and_dense() : tensor.is_contiguous()) &&
                    !tensor.is_conj() && !tensor.is_neg(),
                "Tensors must be contiguous");
        return tensors;
    }

    void see_through() {
        is_waiter = true;
        std::exception_ptr failure;
        try {
            TORCH_CHECK_WITH(DistBackendError, inner_->wait(), "The hccl operation was aborted");
            for (size_t i = last_steps_.size(); i-- > 0;)
                last_steps_[i]();
        } catch (...) {
            failure = std::current_exception();
        }
        lease_.end("an hccl collective", failure ? CAIRN_HOST_FAILED : CAIRN_HOST_ACCESSED);
        finish(failure);
        try {
            if (failure)
                future_->setError(failure);
            else
                future_->markCompleted(results_);
        } catch (...) {
            future_->setErrorIfNeeded(std::current_exception());
        }
        has_ended_ = true;
    }

    Lease lease_;
    Tensors results_;
    std::vector<std::function<void()>> last_steps_;
    WorkPointer inner_;
    c10::intrusive_ptr<c10::ivalue::Future> future_;
    std::mutex join_lock_;
    std::thread waiter_;
    std::atomic<bool> has_ended_ = false;
};

using CollectivePointer = c10::intrusive_ptr<Collective>;

// Keeps each collective, with its backend, until it has ended, even if its caller drops it.
class Pending {
public:
    static Pending &all() {
        static auto *pending = new Pending();
        return *pending;
    }

    void add(const void *backend, CollectivePointer work) {
        std::lock_guard<std::mutex> guard(lock_);
        entries_.emplace_back(backend, std::move(work));
    }

    // Takes out those that have ended, and all of this backend's. Their ends come outside the lock.
    std::vector<CollectivePointer> take(const void *backend = nullptr) {
        std::vector<CollectivePointer> taken;
        std::lock_guard<std::mutex> guard(lock_);
        entries_.remove_if([&](auto &entry) {
            if (entry.first == backend || entry.second->has_ended())
                taken.push_back(std::move(entry.second));
            return !entry.second;
        });
        return taken;
    }

private:
    std::mutex lock_;
    std::list<std::pair<const void *, CollectivePointer>> entries_;
};

inline bool Collective::wait(std::chrono::milliseconds timeout) {
    bool done = Work::wait(timeout);
    if (!is_waiter) { // a future's callback runs on one, and may wait too
        join();
        Pending::all().take();
    }
    return done;
}

} // namespace npu
