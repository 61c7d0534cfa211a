// The collectives in flight, of all groups, in the order of their calls.
#pragma once

#include "distributed/collective.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <list>
#include <mutex>

namespace npu {

// Keeps each collective, with its Gloo group, until it has ended, even if its caller drops it. One
// that failed stays until its group's failure has been reported to a caller. Safe from any thread.
class Pending final : public CollectiveOwner {
public:
    static Pending &all();

    // Also orders it after the others.
    void add(c10::intrusive_ptr<c10d::Backend> gloo, const CollectivePointer &work);

    void drop_ended() override;
    void note_reported(const void *group) override;

    // Waits for the device's collectives, and gives the first failure that is not yet reported.
    std::exception_ptr await_device(c10::Device where);

    // Waits for the group's collectives, but gives up its receives. If Ctrl-C has interrupted a
    // wait for one of them, it leaves them all to end by themselves.
    void close(const void *group, bool may_throw);

private:
    struct Entry {
        c10::intrusive_ptr<c10d::Backend> gloo;
        CollectivePointer work;
        bool is_reported = false;
    };
    using Filter = c10::function_ref<bool(const Entry &)>;

    std::vector<CollectivePointer> find(Filter filter);
    void drop(Filter filter);

    std::mutex lock_;
    std::list<Entry> entries_;
};

// Pending::await_device for the device with this index. A forked child has nothing to wait for.
std::exception_ptr wait_for_collectives(c10::DeviceIndex index);

} // namespace npu
