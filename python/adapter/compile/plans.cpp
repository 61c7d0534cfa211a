// What torch.compile runs: a function of npu tensors, traced once for each layout of its arguments.
#include "compile/plans.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/generator.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <cairn/private_trace.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>
#include <cstdlib>
#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

namespace npu {
namespace {

namespace py = pybind11;

constexpr size_t kFewArguments = 16;

int64_t byte_offset(const at::Tensor &tensor) {
    return tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
}

// Null unless the tensor is in memory that Cairn allocated on the current device.
cairn_buffer *device_buffer(const at::Tensor &tensor) {
    return tensor.device() == device() && tensor.has_storage()
               ? buffer_of(tensor.storage().data_ptr())
               : nullptr;
}

class Signature {
public:
    Signature(size_t arguments, bool exact_offsets) {
        check(cairn_signature_create(static_cast<int>(arguments), exact_offsets, &signature_));
    }

    Signature(const Signature &) = delete;
    Signature &operator=(const Signature &) = delete;
    ~Signature() { cairn_signature_destroy(signature_); }

    const cairn_signature *get() const { return signature_; }

    // Gives the buffer's number.
    size_t add_tensor(cairn_buffer *buffer, const at::Tensor &tensor) {
        int64_t type = static_cast<int64_t>(tensor.scalar_type()) * 4 + (tensor.is_conj() ? 2 : 0) +
                       (tensor.is_neg() ? 1 : 0);
        at::IntArrayRef sizes = tensor.sizes();
        cairn_signature_tensor layout = {buffer,       byte_offset(tensor),
                                         type,         static_cast<int>(sizes.size()),
                                         sizes.data(), tensor.strides().data()};
        int number = 0;
        check(cairn_signature_add_tensor(signature_, &layout, &number));
        return number;
    }

    void add_words(std::initializer_list<int64_t> words) {
        check(cairn_signature_add_words(signature_, words.begin(), static_cast<int>(words.size())));
    }

    std::span<cairn_buffer *const> buffers() const {
        int count = 0;
        cairn_buffer *const *first = cairn_signature_buffers(signature_, &count);
        return {first, static_cast<size_t>(count)};
    }

private:
    cairn_signature *signature_ = nullptr;
};

// A model's run leaves none of its weights' records in the cache. Each loop's misses overlap, where
// following one tensor at a time would wait for each of them.
void prefetch_tensors(const py::tuple &given) {
    constexpr size_t kLine = 64;
    std::vector<const c10::TensorImpl *> tensors;
    tensors.reserve(given.size());
    for (py::handle value : given)
        if (THPVariable_CheckExact(value.ptr()))
            tensors.push_back(THPVariable_Unpack(value.ptr()).unsafeGetTensorImpl());
    for (const c10::TensorImpl *tensor : tensors)
        for (size_t at = 0; at < sizeof(c10::TensorImpl); at += kLine)
            __builtin_prefetch(reinterpret_cast<const char *>(tensor) + at);
    for (const c10::TensorImpl *tensor : tensors)
        if (const c10::StorageImpl *storage = tensor->unsafe_storage().unsafeGetStorageImpl())
            for (size_t at = 0; at < sizeof(c10::StorageImpl); at += kLine)
                __builtin_prefetch(reinterpret_cast<const char *>(storage) + at);
}

// A call's Python arguments, unpacked into a signature.
struct Arguments {
    Arguments(const py::tuple &given, bool exact_offsets) : signature(given.size(), exact_offsets) {
        firsts.reserve(given.size());
        if (given.size() > kFewArguments)
            prefetch_tensors(given);
        // A plan's random ops draw from the generator state that they were traced with.
        signature.add_words({reinterpret_cast<intptr_t>(state_of({}).get())});
        for (py::handle value : given) {
            if (THPVariable_Check(value.ptr()))
                add_tensor(THPVariable_Unpack(value.ptr()));
            else
                add_number(value);
        }
    }

    void add_tensor(const at::Tensor &tensor) {
        cairn_buffer *buffer = device_buffer(tensor);
        if (!buffer)
            plannable = false;
        else if (signature.add_tensor(buffer, tensor) == firsts.size())
            firsts.push_back(&tensor);
    }

    void add_number(py::handle value) {
        enum Kind : uint8_t { kReal, kFlag, kInteger, kNone };
        if (PyFloat_Check(value.ptr()))
            signature.add_words({kReal, std::bit_cast<int64_t>(value.cast<double>())});
        else if (PyLong_Check(value.ptr()))
            signature.add_words(
                {PyBool_Check(value.ptr()) ? kFlag : kInteger, value.cast<int64_t>()});
        else if (value.is_none())
            signature.add_words({kNone});
        else
            plannable = false;
    }

    Signature signature;
    bool plannable = true;
    std::vector<const at::Tensor *> firsts; // the first tensor on each of the signature's buffers
};

// A value that is the same at every call, or a view of one of the call's storages.
struct PlanResult {
    py::object constant;
    size_t storage = 0;
    int64_t byte_offset = 0;
    at::DimVector sizes, strides;
    caffe2::TypeMeta dtype;
    bool conj = false, neg = false;
};

// Thrown for a result that is not in the current device's memory, which a plan cannot produce.
struct ResultIsElsewhere {};

// A traced graph, and how to rebuild the function's results from the buffers that it writes.
class Plan {
public:
    // Throws if the function does what cannot be traced.
    Plan(const py::function &function, const py::tuple &given, const Arguments &arguments)
        : parameters_(arguments.firsts.size(), false) {
        for (const at::Tensor *first : arguments.firsts)
            parameters_.add_tensor(device_buffer(*first), *first);
        cairn_graph *graph = nullptr;
        check(cairn_graph_create(&graph));
        graph_.reset(graph);
        cairn_stream *stream = current_stream();
        wait_for([&] { return cairn_graph_begin_trace(graph, stream); });
        py::tuple results = function(*given);
        for (py::handle value : results) {
            PlanResult &result = results_.emplace_back();
            if (!THPVariable_Check(value.ptr())) {
                result.constant = py::reinterpret_borrow<py::object>(value);
                continue;
            }
            const at::Tensor &tensor = THPVariable_Unpack(value.ptr());
            cairn_buffer *buffer = device_buffer(tensor);
            if (!buffer)
                throw ResultIsElsewhere();
            size_t number = parameters_.add_tensor(buffer, tensor);
            if (number == arguments.firsts.size() + output_sizes_.size()) {
                output_sizes_.push_back(tensor.storage().nbytes());
                traced_outputs_.push_back(tensor.storage().getWeakStorageImpl());
            }
            result = {{},
                      number,
                      byte_offset(tensor),
                      at::DimVector(tensor.sizes()),
                      at::DimVector(tensor.strides()),
                      tensor.dtype(),
                      tensor.is_conj(),
                      tensor.is_neg()};
        }
        std::span<cairn_buffer *const> parameters = parameters_.buffers();
        wait_for([&] {
            return cairn_graph_end_trace(graph, parameters.data(),
                                         static_cast<int>(parameters.size()));
        });
    }

    py::tuple run(const Arguments &arguments) {
        std::vector<c10::Storage> outputs;
        size_t inputs = arguments.firsts.size();
        std::vector<cairn_binding> bindings(inputs + output_sizes_.size());
        check(cairn_signature_bind(arguments.signature.get(), parameters_.get(), bindings.data()));
        cairn_stream *stream = current_stream();
        // The first run is the traced call's own, so it fills any result that the function kept.
        for (const auto &traced : std::exchange(traced_outputs_, {}))
            outputs.emplace_back(traced.lock());
        outputs.resize(output_sizes_.size());
        {
            py::gil_scoped_release released;
            for (size_t i = 0; i < outputs.size(); i++) {
                if (!outputs[i])
                    outputs[i] = c10::Storage(c10::Storage::use_byte_size_t(),
                                              static_cast<int64_t>(output_sizes_[i]),
                                              device_allocator(), true);
                bindings[inputs + i] = {buffer_of(outputs[i].data_ptr()), 0};
            }
            check(cairn_graph_call(graph_.get(), stream, bindings.data(),
                                   static_cast<int>(bindings.size())));
        }
        py::tuple results(results_.size());
        for (size_t i = 0; i < results_.size(); i++) {
            const PlanResult &result = results_[i];
            if (result.constant) {
                results[i] = result.constant;
                continue;
            }
            const c10::Storage &storage = result.storage < inputs
                                              ? arguments.firsts[result.storage]->storage()
                                              : outputs[result.storage - inputs];
            results[i] = py::reinterpret_steal<py::object>(
                THPVariable_Wrap(tensor_for(result, storage, bindings[result.storage].shift)));
        }
        return results;
    }

private:
    static at::Tensor tensor_for(const PlanResult &result, const c10::Storage &storage,
                                 int64_t shift) {
        auto tensor = at::detail::make_tensor<c10::TensorImpl>(
            c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
            result.dtype);
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
            result.sizes, result.strides,
            (result.byte_offset + shift) / static_cast<int64_t>(result.dtype.itemsize()));
        tensor._set_conj(result.conj);
        tensor._set_neg(result.neg);
        return tensor;
    }

    std::unique_ptr<cairn_graph, decltype(&destroy_graph)> graph_{nullptr, destroy_graph};
    Signature parameters_; // the traced call's buffers, then those that it made for its results
    std::vector<size_t> output_sizes_;
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> traced_outputs_;
    std::vector<PlanResult> results_;
};

// Null if the function cannot be traced. It then runs eagerly, and raises there if it must.
std::unique_ptr<Plan> trace_plan(const py::function &function, const py::tuple &given,
                                 const Arguments &arguments) {
    uint64_t reports = capture_report_count();
    try {
        at::AutoDispatchBelowADInplaceOrView no_autograd;
        return std::make_unique<Plan>(function, given, arguments);
    } catch (const ResultIsElsewhere &) {
        return nullptr;
    } catch (const py::error_already_set &error) {
        if (!error.matches(PyExc_RuntimeError) || capture_report_count() == reports)
            throw;
        return nullptr;
    }
}

// A plan holds Python objects. Only PlanCache's methods get here, and they hold the GIL.
void delete_plan(void *plan) {
    delete static_cast<Plan *>(plan);
}

// Running a plan releases the GIL, so another thread may evict it meanwhile.
using HeldEntry = std::unique_ptr<cairn_plan_entry, decltype(&cairn_plan_entry_release)>;

} // namespace

std::vector<std::tuple<uintptr_t, size_t, bool, bool>> trace_uses() {
    cairn_buffer_use *first = nullptr;
    int count = 0;
    check(cairn_trace_list_uses(current_stream(), &first, &count));
    std::unique_ptr<cairn_buffer_use, void (*)(void *)> owned(first, std::free);
    decltype(trace_uses()) found;
    for (const cairn_buffer_use &use : std::span(first, count))
        found.emplace_back(reinterpret_cast<uintptr_t>(cairn_buffer_address(use.buffer)),
                           cairn_buffer_size(use.buffer), use.is_new, use.is_written);
    return found;
}

PlanCache::PlanCache(bool exact_offsets, c10::DeviceIndex index)
    : exact_offsets_(exact_offsets), index_(index) {
    check(cairn_plan_cache_create(delete_plan, &cache_));
}

PlanCache::~PlanCache() {
    cairn_plan_cache_destroy(cache_);
}

void PlanCache::trace(const py::function &function, const py::tuple &given) {
    OnDevice on(c10::Device(kType, index_));
    Arguments arguments(given, exact_offsets_);
    TORCH_CHECK(arguments.plannable, "A tensor is not in the memory of ", device());
    std::unique_ptr<Plan> plan;
    try {
        at::AutoDispatchBelowADInplaceOrView no_autograd;
        plan = std::make_unique<Plan>(function, given, arguments);
    } catch (const ResultIsElsewhere &) {
        TORCH_CHECK(false, "A result is not in the memory of ", device());
    }
    cairn_plan_entry *entry = nullptr;
    check(cairn_plan_cache_add(cache_, arguments.signature.get(), plan.release(), &entry));
    cairn_plan_entry_release(entry);
}

py::object PlanCache::replay(const py::tuple &given) {
    OnDevice on(c10::Device(kType, index_));
    Arguments arguments(given, exact_offsets_);
    if (!arguments.plannable)
        return py::none();
    HeldEntry held(cairn_plan_cache_find(cache_, arguments.signature.get()),
                   cairn_plan_entry_release);
    if (!held)
        return py::none();
    return static_cast<Plan *>(cairn_plan_entry_plan(held.get()))->run(arguments);
}

Plans::Plans(py::function function, bool exact_offsets, c10::DeviceIndex index)
    : PlanCache(exact_offsets, index), function_(std::move(function)) {}

py::tuple Plans::run_eagerly(const py::tuple &given) const {
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    return function_(*given);
}

py::tuple Plans::run(const py::tuple &given) {
    OnDevice on(c10::Device(kType, index_));
    Arguments arguments(given, exact_offsets_);
    if (!arguments.plannable || capturing_stream())
        return run_eagerly(given);
    const cairn_signature *signature = arguments.signature.get();
    cairn_plan_entry *entry = cairn_plan_cache_find(cache_, signature);
    if (!entry)
        check(cairn_plan_cache_add(cache_, signature,
                                   trace_plan(function_, given, arguments).release(), &entry));
    HeldEntry held(entry, cairn_plan_entry_release);
    auto *plan = static_cast<Plan *>(cairn_plan_entry_plan(entry));
    return plan ? plan->run(arguments) : run_eagerly(given);
}

} // namespace npu
