// One collective, send or receive in flight: its lease on the device's memory, what it must follow,
// and who waits for it.
#pragma once

#include "device/device.h"
#include "device/lease.h"

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace npu {

using Tensors = std::vector<at::Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// Whoever keeps collectives alive while they are in flight.
class CollectiveOwner {
public:
    virtual ~CollectiveOwner() = default;

    // A caller has now seen the group's failure.
    virtual void note_reported(const void *group) = 0;

    // Drops the collectives that have ended, except for failures that no caller has seen.
    virtual void drop_ended() = 0;
};

// Each has a thread, which waits for earlier work and then for Gloo; some Gloo work has no future.
// That thread owns no npu tensor: letting go of one may take the GIL, which would abort a process
// that is exiting.
class Collective final : public c10d::Work {
public:
    // Hands the work to Gloo, and gives what to wait for, if anything. It may run on another thread
    // after the call has returned.
    using Launch = std::function<WorkPointer(Collective &)>;

    // `group` only tells groups apart. `peer` is where a send goes.
    Collective(CollectiveOwner &owner, const void *group, int rank, c10d::OpType type,
               int peer = -1);
    Collective(const Collective &) = delete;
    Collective &operator=(const Collective &) = delete;
    ~Collective() override;

    // These give CPU aliases. The tensors of `writes` are the work's result.
    Tensors reads(const Tensors &tensors) { return borrow(tensors, CAIRN_READ); }
    Tensors writes(const Tensors &tensors, cairn_access access = CAIRN_WRITE);

    // Waits for the current stream. From then on the aliases' memory stays in RAM. To the
    // sanitizer, it is queued on `strand` instead, behind the stream's work.
    void take_memory(cairn_strand *strand);

    // Makes this wait for work that was called earlier, where their order matters.
    void keep_order_with(const Collective &earlier);

    // Makes this the work of a coalesced batch, which ends with its members and fails with them.
    void include(const Collective &member) { before_launch_.push_back(member.done_); }

    // With nothing to wait for, it launches at once, and throws if Gloo refuses the arguments.
    void start(Launch launch);

    // For a launch: a step to run once Gloo is done.
    void then(std::function<void()> step) { last_steps_.push_back(std::move(step)); }

    // For a receive's launch: whether earlier work still uses its tensor.
    bool must_stage() const { return !before_steps_.empty(); }

    const void *group() const { return group_; }
    c10::Device where() const { return device_; }
    bool is_receive() const;
    bool is_point_to_point() const { return is_receive() || opType_ == c10d::OpType::SEND; }
    bool was_called_back() const { return was_called_back_; }

    // It has ended once its future's callbacks have run too.
    bool has_ended() const;
    std::exception_ptr failure() const;

    // Whether it has ended; for a caller that is itself a callback, whether it has completed.
    bool is_over() const;

    // Waits until it is over, which Ctrl-C may interrupt. False if it has not completed in time.
    bool await(std::optional<std::chrono::steady_clock::time_point> deadline = {});
    bool was_interrupted() const { return was_interrupted_; }
    void join();

    // A receive that nothing answers would keep its thread for ever.
    void give_up_receiving();

    bool wait(std::chrono::milliseconds timeout) override;
    bool isCompleted() override;
    int sourceRank() const override {
        return is_receive() ? inner_->sourceRank() : Work::sourceRank();
    }
    Tensors result() override { return results_; }
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

private:
    struct Outcome {
        std::exception_ptr failure;
        bool was_refused = false; // by Gloo, before it sent or wrote anything
    };
    using Milestone = std::shared_future<Outcome>;

    struct Bytes {
        uintptr_t begin, end;
        bool are_written;
    };

    Tensors borrow(const Tensors &tensors, cairn_access access);
    bool is_collective() const;
    bool conflicts_with(const Collective &other) const;
    void pass(const std::vector<Milestone> &milestones) const;
    Outcome launch();
    Outcome run();
    void settle(const Outcome &outcome);

    CollectiveOwner &owner_;
    const void *group_;
    int peer_;
    bool was_called_back_;
    c10::Device device_ = device();
    Lease lease_;
    std::vector<Bytes> touched_;
    Tensors results_;
    cairn_vector_clock end_ = {}; // the sanitizer's

    Milestone predecessor_; // the end of the group's previous collective, if that was in flight
    std::vector<Milestone> before_launch_, before_steps_;
    Launch launch_; // empty once it has run
    WorkPointer inner_;
    std::vector<std::function<void()>> last_steps_;

    std::promise<Outcome> on_launch_, on_done_, on_end_;
    Milestone launched_ = on_launch_.get_future();
    Milestone done_ = on_done_.get_future();
    Milestone ended_ = on_end_.get_future();
    c10::intrusive_ptr<c10::ivalue::Future> future_;
    std::atomic<bool> was_interrupted_ = false;
    std::mutex join_lock_;
    std::thread waiter_;
};

using CollectivePointer = c10::intrusive_ptr<Collective>;

} // namespace npu
