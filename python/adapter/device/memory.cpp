#include "device/memory.h"

#include "device/errors.h"
#include "device/waits.h"

#include <cairn/private_memory.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include <bit>
#include <span>

namespace npu {
namespace {

class UserPool {
public:
    explicit UserPool(uint64_t number) { check(cairn_user_pool_create(number, &pool_)); }
    UserPool(const UserPool &) = delete;
    UserPool &operator=(const UserPool &) = delete;

    ~UserPool() {
        without_gil([this] { cairn_user_pool_destroy(pool_); });
    }

    cairn_user_pool *get() const { return pool_; }

private:
    cairn_user_pool *pool_ = nullptr;
};

void select_user_pool(int index, const UserPool *pool) {
    check(cairn_user_pool_select(index, pool ? pool->get() : nullptr));
}

// For each block: what it says of itself, and then of its segment if it is the first there.
pybind11::list memory_blocks() {
    cairn_block_info *blocks = nullptr;
    int count = 0;
    without_gil([&] { check(cairn_memory_list_blocks(&blocks, &count)); });
    const std::unique_ptr<cairn_block_info, void (*)(void *)> owner(blocks, std::free);
    pybind11::list rows;
    for (const cairn_block_info &block : std::span(blocks, count)) {
        pybind11::object segment = pybind11::none();
        if (block.starts_segment)
            segment = pybind11::make_tuple(block.device, std::bit_cast<uintptr_t>(block.stream),
                                           block.pool, block.is_large);
        rows.append(pybind11::make_tuple(std::bit_cast<uintptr_t>(block.address), block.size,
                                         block.requested_size, static_cast<int>(block.state),
                                         segment));
    }
    return rows;
}

std::map<std::string, std::map<std::string, int64_t>> pinned_gauges() {
    auto figures = [](cairn_gauge_kind kind) -> std::map<std::string, int64_t> {
        const cairn_gauge gauge = cairn_memory_gauge(CAIRN_ALL_DEVICES, kind);
        return {{"current", gauge.current},
                {"peak", gauge.peak},
                {"allocated", gauge.added},
                {"freed", gauge.removed}};
    };
    return {{"active_bytes", figures(CAIRN_PINNED_BYTES)},
            {"active_requests", figures(CAIRN_PINNED_ALLOCATIONS)},
            {"allocated_bytes", figures(CAIRN_PINNED_RESERVED_BYTES)},
            {"allocations", figures(CAIRN_PINNED_SEGMENTS)}};
}

void empty_pinned_cache() {
    wait_for([] { return cairn_memory_empty_pinned_cache(); });
}

} // namespace

void define_memory(pybind11::module_ &module) {
    pybind11::class_<UserPool>(module, "UserPool").def(pybind11::init<uint64_t>());
    module.def("select_user_pool", torch::wrap_pybind_function(&select_user_pool));
    module.def("memory_blocks", torch::wrap_pybind_function(&memory_blocks));
    module.def("pinned_gauges", &pinned_gauges);
    module.def("empty_pinned_cache", torch::wrap_pybind_function(&empty_pinned_cache));
    module.def("reset_pinned_peaks", [] { cairn_memory_reset_peaks(CAIRN_ALL_DEVICES); });
    module.def("reset_pinned_totals", [] { cairn_memory_reset_totals(CAIRN_ALL_DEVICES); });
}

} // namespace npu
