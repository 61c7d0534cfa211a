// The collectives in flight, of all groups, in the order of their calls.
#pragma once

#include "collective.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <list>
#include <mutex>

namespace npu {

// Keeps each collective, with its Gloo group, until it has ended, even if its caller drops it. One
// that failed stays until some caller has heard of its group's failure. Safe from any thread.
class Pending {
public:
    static Pending &all();

    // Also orders it after the others.
    void add(c10::intrusive_ptr<c10d::Backend> gloo, const CollectivePointer &work);

    void drop_ended();
    void note_reported(const void *group);

    // Waits for the device's collectives, and gives the first failure that nobody has heard of.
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

} // namespace npu
