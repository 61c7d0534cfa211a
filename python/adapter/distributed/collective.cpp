#include "distributed/collective.h"

#include "device/waits.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cctype>

namespace npu {
namespace {

// Such a thread runs a future's callbacks, which may call and wait for collectives themselves.
thread_local bool is_collective_thread = false;

template <class Value>
bool is_reached(const std::shared_future<Value> &milestone,
                std::chrono::milliseconds patience = {}) {
    return milestone.wait_for(patience) == std::future_status::ready;
}

// Such as "hccl allreduce".
std::string collective_name(c10d::OpType type) {
    std::string name = "hccl " + c10d::opTypeToString(type);
    std::ranges::transform(name, name.begin(), [](unsigned char own) { return std::tolower(own); });
    return name;
}

} // namespace

Collective::Collective(CollectiveOwner &owner, const void *group, int rank, c10d::OpType type,
                       int peer)
    : Work(rank, type), owner_(owner), group_(group), peer_(peer),
      was_called_back_(is_collective_thread) {}

Collective::~Collective() {
    join();
    cairn_vector_clock_clear(&end_);
}

Tensors Collective::writes(const Tensors &tensors, cairn_access access) {
    results_.insert(results_.end(), tensors.begin(), tensors.end());
    return borrow(tensors, access);
}

// Gloo goes by a tensor's address and size, and not by its strides.
Tensors Collective::borrow(const Tensors &tensors, cairn_access access) {
    bool keeps_layout = opType_ == c10d::OpType::ALLREDUCE || opType_ == c10d::OpType::BROADCAST ||
                        opType_ == c10d::OpType::ALLREDUCE_COALESCED;
    Tensors aliases = lease_.add(tensors, access);
    device_ = lease_.where();
    for (const at::Tensor &alias : aliases) {
        TORCH_CHECK_VALUE(
            (keeps_layout ? alias.is_non_overlapping_and_dense() : alias.is_contiguous()) &&
                !alias.is_conj() && !alias.is_neg(),
            "Tensors must be contiguous");
        auto begin = reinterpret_cast<uintptr_t>(alias.const_data_ptr());
        touched_.push_back({begin, begin + alias.nbytes(), (access & CAIRN_WRITE) != 0});
    }
    return aliases;
}

void Collective::take_memory(cairn_strand *strand) {
    future_ =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_});
    const std::string name = cairn_sanitizer_is_on() ? collective_name(opType_) : "";
    SanitizerScope scope(name.c_str());
    if (scope) {
        OnDevice on(device_);
        cairn_stream *stream = current_stream();
        std::span<const cairn_operand> operands = lease_.operands();
        wait_for([&] {
            return cairn_sanitizer_check_collective(strand, stream, operands.data(),
                                                    static_cast<int>(operands.size()), &end_);
        });
        scope->is_async = scope->is_checked = true;
    }
    lease_.begin();
}

bool Collective::is_receive() const {
    return opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE;
}

bool Collective::is_collective() const {
    return !is_point_to_point() && opType_ != c10d::OpType::COALESCED;
}

bool Collective::conflicts_with(const Collective &other) const {
    return std::ranges::any_of(touched_, [&](const Bytes &own) {
        return std::ranges::any_of(other.touched_, [&](const Bytes &theirs) {
            return (own.are_written || theirs.are_written) &&
                   std::max(own.begin, theirs.begin) < std::min(own.end, theirs.end);
        });
    });
}

// Sends and receives are not ordered with a group's collectives: two ranks that both send first, or
// a receive that is answered after a barrier, would wait for each other for ever. They follow only
// work on the same memory. A receive is still posted at once, since the send that it follows may be
// waiting for the other rank's receive; and sends to one rank are posted in order.
void Collective::keep_order_with(const Collective &earlier) {
    if (is_reached(earlier.done_))
        return;
    bool shares_group = group_ == earlier.group_;
    if (shares_group && is_collective() && earlier.is_collective()) {
        // A group's collectives run in order, so waiting for the latest waits for all.
        predecessor_ = earlier.done_;
    } else if (conflicts_with(earlier)) {
        (is_receive() ? before_steps_ : before_launch_).push_back(earlier.done_);
    } else if (shares_group && opType_ == c10d::OpType::SEND && peer_ == earlier.peer_ &&
               !is_reached(earlier.launched_)) {
        before_launch_.push_back(earlier.launched_);
    }
}

// Waits for all, and then throws the failure of any that may have left its results half written.
void Collective::pass(const std::vector<Milestone> &milestones) const {
    for (const Milestone &milestone : milestones)
        milestone.wait();
    for (const Milestone &milestone : milestones) {
        const Outcome &outcome = milestone.get();
        if (outcome.failure && (!outcome.was_refused || opType_ == c10d::OpType::COALESCED))
            std::rethrow_exception(outcome.failure);
    }
}

Collective::Outcome Collective::launch() {
    Outcome outcome;
    Launch own = std::exchange(launch_, nullptr);
    try {
        pass(before_launch_);
        outcome.was_refused = true;
        c10::InferenceMode other_threads_may_write(false);
        inner_ = own(*this);
    } catch (const c10::Error &) {
        outcome.failure = std::current_exception();
    } catch (...) {
        outcome = {std::current_exception()};
    }
    on_launch_.set_value({});
    return outcome;
}

Collective::Outcome Collective::run() {
    if (launch_)
        if (Outcome outcome = launch(); outcome.failure)
            return outcome;
    try {
        TORCH_CHECK_WITH(DistBackendError, !inner_ || inner_->wait(),
                         "The hccl operation was aborted");
        pass(before_steps_);
        for (const std::function<void()> &step : last_steps_)
            step();
    } catch (...) {
        return {std::current_exception()};
    }
    return {};
}

void Collective::settle(const Outcome &outcome) {
    last_steps_.clear();
    lease_.end("an hccl collective", !outcome.failure      ? CAIRN_HOST_ACCESSED
                                     : outcome.was_refused ? CAIRN_HOST_REFUSED
                                                           : CAIRN_HOST_FAILED);
    finish(outcome.failure);
    on_done_.set_value(outcome);
    // The future records events, which its waits and callbacks follow.
    SanitizerScope scope;
    if (scope)
        scope->after = &end_;
    try {
        if (outcome.failure)
            future_->setError(outcome.failure);
        else
            future_->markCompleted(results_);
    } catch (...) {
        future_->setErrorIfNeeded(std::current_exception());
    }
    on_end_.set_value(outcome);
}

void Collective::start(Launch launch) {
    launch_ = std::move(launch);
    if (predecessor_.valid())
        before_launch_.push_back(predecessor_);
    if (before_launch_.empty()) {
        if (Outcome outcome = this->launch(); outcome.failure) {
            settle(outcome);
            owner_.note_reported(group_);
            std::rethrow_exception(outcome.failure);
        }
    }
    try {
        std::lock_guard<std::mutex> guard(join_lock_);
        waiter_ = std::thread([this] {
            is_collective_thread = true;
            settle(run());
        });
    } catch (const std::system_error &) { // there is no thread to be had
        Outcome outcome;
        without_gil([&] { outcome = run(); });
        settle(outcome);
    }
}

bool Collective::has_ended() const {
    return is_reached(ended_);
}

bool Collective::is_over() const {
    return is_reached(is_collective_thread ? done_ : ended_);
}

std::exception_ptr Collective::failure() const {
    return is_reached(done_) ? done_.get().failure : nullptr;
}

bool Collective::await(std::optional<std::chrono::steady_clock::time_point> deadline) {
    const Milestone &milestone = is_collective_thread ? done_ : ended_;
    try {
        wait_until([&](std::chrono::milliseconds patience) {
            if (deadline)
                patience = std::min(patience, std::chrono::ceil<std::chrono::milliseconds>(
                                                  *deadline - std::chrono::steady_clock::now()));
            return is_reached(milestone, patience) || patience.count() <= 0;
        });
    } catch (...) {
        was_interrupted_ = true;
        throw;
    }
    return is_reached(done_);
}

void Collective::join() {
    without_gil([this] {
        std::lock_guard<std::mutex> guard(join_lock_);
        if (waiter_.joinable())
            waiter_.join();
    });
}

void Collective::give_up_receiving() {
    if (is_receive() && is_reached(launched_) && !is_reached(done_) && inner_)
        inner_->abort();
}

bool Collective::wait(std::chrono::milliseconds timeout) {
    TORCH_CHECK(timeout == kNoTimeout ? await() : await(std::chrono::steady_clock::now() + timeout),
                "Operation timed out!");
    // On a card only the current stream waits, unless this is a barrier or has a time-out.
    if (cairn_sanitizer_is_on()) {
        OnDevice on(device_);
        bool blocks = opType_ == c10d::OpType::BARRIER || timeout != kNoTimeout;
        cairn_sanitizer_wait(blocks ? nullptr : current_stream(), &end_);
    }
    if (failure())
        owner_.note_reported(group_);
    if (!is_collective_thread)
        owner_.drop_ended();
    return Work::wait(kNoTimeout);
}

bool Collective::isCompleted() {
    bool is_completed = Work::isCompleted();
    if (is_completed)
        cairn_sanitizer_wait(nullptr, &end_);
    return is_completed;
}

} // namespace npu
