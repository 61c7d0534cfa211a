// A function of npu tensors and numbers, with its plans for the layouts that it has met lately.
#pragma once

#include "adapter.h"

#include <pybind11/pybind11.h>

#include <list>
#include <vector>

namespace npu {

class Plan;
struct Arguments;

class Plans {
public:
    // The function returns a tuple. `exact_offsets` says that it reads its tensors' storage
    // offsets. It gets plans only where it keeps to the device with this index.
    Plans(pybind11::function function, bool exact_offsets, c10::DeviceIndex index)
        : function_(std::move(function)), exact_offsets_(exact_offsets), index_(index) {}

    // Under capture, the function's ops simply join the capture.
    pybind11::tuple run(const pybind11::tuple &given);

private:
    using Entry = std::pair<std::vector<int64_t>, std::shared_ptr<Plan>>;

    pybind11::tuple run_eagerly(const pybind11::tuple &given) const;
    std::shared_ptr<Plan> trace(const pybind11::tuple &given, const Arguments &arguments) const;

    pybind11::function function_;
    bool exact_offsets_;
    c10::DeviceIndex index_;
    std::list<Entry> recent_; // the latest first
};

} // namespace npu
