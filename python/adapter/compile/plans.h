// A function of npu tensors and numbers, with a cache of its plans, one for each call signature.
#pragma once

#include "adapter.h"

#include <pybind11/pybind11.h>

namespace npu {

class Plans {
public:
    // The function returns a tuple. `exact_offsets` says that it reads its tensors' storage
    // offsets. A call with a tensor that is not on the device with this index runs eagerly.
    Plans(pybind11::function function, bool exact_offsets, c10::DeviceIndex index);
    Plans(const Plans &) = delete;
    Plans &operator=(const Plans &) = delete;
    ~Plans();

    // Under capture, the function's ops simply join the capture.
    pybind11::tuple run(const pybind11::tuple &given);

private:
    pybind11::tuple run_eagerly(const pybind11::tuple &given) const;

    pybind11::function function_;
    bool exact_offsets_;
    c10::DeviceIndex index_;
    cairn_plan_cache *cache_ = nullptr;
};

} // namespace npu
