// A function of npu tensors and numbers, with a cache of its plans, one for each call signature.
#pragma once

#include "adapter.h"

#include <pybind11/pybind11.h>

#include <tuple>
#include <vector>

namespace npu {

// The live buffers that this thread's open trace uses: each one's address and size, whether it was
// allocated in the trace, and whether it is written.
std::vector<std::tuple<uintptr_t, size_t, bool, bool>> trace_uses();

// The plans of one function, which the caller traces when it sees fit.
class PlanCache {
public:
    // `exact_offsets` says that the function reads its tensors' storage offsets.
    PlanCache(bool exact_offsets, c10::DeviceIndex index);
    PlanCache(const PlanCache &) = delete;
    PlanCache &operator=(const PlanCache &) = delete;
    ~PlanCache();

    // Calls the function, which returns a tuple, and keeps its ops as a plan without running them.
    // Throws what the function does, or if a tensor is not on the device with this index.
    void trace(const pybind11::function &function, const pybind11::tuple &given);

    // The function's results, or None if there is no plan for such arguments.
    pybind11::object replay(const pybind11::tuple &given);

protected:
    bool exact_offsets_;
    c10::DeviceIndex index_;
    cairn_plan_cache *cache_ = nullptr;
};

// Traces at the first call with each signature.
class Plans : private PlanCache {
public:
    // The function returns a tuple. A call with a tensor that is not on the device runs eagerly.
    Plans(pybind11::function function, bool exact_offsets, c10::DeviceIndex index);

    // Under capture, the function's ops simply join the capture.
    pybind11::tuple run(const pybind11::tuple &given);

private:
    pybind11::tuple run_eagerly(const pybind11::tuple &given) const;

    pybind11::function function_;
};

} // namespace npu
