// What torch.compile runs: a function of npu tensors, traced once for each layout of its arguments.
#include "plans.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>
#include <list>

namespace npu {
namespace {

namespace py = pybind11;

// Enough for the shapes that a server meets again and again. A miss costs one eager call.
constexpr size_t kMaxPlans = 32;

// A copy may move small elements several at a time, so plans are kept apart by this much alignment.
constexpr int64_t kAlignment = 8;

using Key = std::vector<int64_t>;

int64_t byte_offset(const at::Tensor &tensor) {
    return tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
}

} // namespace

// A call's tensors, with each storage numbered once, and all that a plan for them depends on.
struct Arguments {
    Arguments(const py::tuple &given, bool exact_offsets) {
        key.reserve(8 * given.size() + 2);
        numbers.reserve(given.size());
        key.push_back(cairn_get_deterministic_level());
        key.push_back(reinterpret_cast<intptr_t>(state_of({}).get()));
        for (py::handle value : given) {
            if (THPVariable_Check(value.ptr()))
                add_tensor(THPVariable_Unpack(value.ptr()), exact_offsets);
            else
                add_number(value);
        }
    }

    void add_tensor(const at::Tensor &tensor, bool exact_offsets) {
        cairn_buffer *buffer = tensor.device() == device() && tensor.has_storage()
                                   ? buffer_of(tensor.storage().data_ptr())
                                   : nullptr;
        plannable &= buffer != nullptr;
        if (!buffer)
            return;
        auto [place, is_new] = numbers.emplace(buffer, buffers.size());
        if (is_new) {
            buffers.push_back(buffer);
            firsts.push_back(&tensor);
        }
        int64_t base = byte_offset(*firsts[place->second]);
        key.insert(key.end(),
                   {tensor.dim(), static_cast<int64_t>(place->second),
                    static_cast<int64_t>(tensor.scalar_type()) * 4 + (tensor.is_conj() ? 2 : 0) +
                        (tensor.is_neg() ? 1 : 0),
                    byte_offset(tensor) - base, exact_offsets ? base : base % kAlignment});
        key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
        key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
    }

    void add_number(py::handle value) {
        if (PyFloat_Check(value.ptr()))
            key.insert(key.end(), {-1, std::bit_cast<int64_t>(value.cast<double>())});
        else if (PyLong_Check(value.ptr()))
            key.insert(key.end(), {PyBool_Check(value.ptr()) ? -2 : -3, value.cast<int64_t>()});
        else if (value.is_none())
            key.push_back(-4);
        else
            plannable = false;
    }

    Key key;
    bool plannable = true;
    std::vector<cairn_buffer *> buffers;
    std::vector<const at::Tensor *> firsts; // the first tensor on each
    ska::flat_hash_map<cairn_buffer *, size_t> numbers;
};

// A value that is the same at every call, or a view of one of the call's storages.
struct Result {
    py::object constant;
    size_t storage = 0;
    int64_t byte_offset = 0;
    at::DimVector sizes, strides;
    caffe2::TypeMeta dtype;
    bool conj = false, neg = false;
};

struct ResultIsElsewhere {};

class Plan {
public:
    // Throws if the function does what cannot be traced.
    Plan(const py::function &function, const py::tuple &given, const Arguments &arguments) {
        cairn_graph *graph = nullptr;
        check(cairn_graph_create(&graph));
        graph_.reset(graph);
        cairn_stream *stream = current_stream();
        wait_for([&] { return cairn_graph_begin_trace(graph, stream); });
        py::tuple results = function(*given);
        auto numbers = arguments.numbers;
        std::vector<cairn_buffer *> parameters = arguments.buffers;
        for (const at::Tensor *first : arguments.firsts)
            bases_.push_back(byte_offset(*first));
        for (py::handle value : results) {
            Result &result = results_.emplace_back();
            if (!THPVariable_Check(value.ptr())) {
                result.constant = py::reinterpret_borrow<py::object>(value);
                continue;
            }
            const at::Tensor &tensor = THPVariable_Unpack(value.ptr());
            cairn_buffer *buffer = buffer_of(tensor.storage().data_ptr());
            if (!buffer || tensor.device() != device())
                throw ResultIsElsewhere();
            auto [place, is_new] = numbers.emplace(buffer, parameters.size());
            if (is_new) {
                parameters.push_back(buffer);
                output_sizes_.push_back(tensor.storage().nbytes());
            }
            result = {{},
                      place->second,
                      byte_offset(tensor),
                      at::DimVector(tensor.sizes()),
                      at::DimVector(tensor.strides()),
                      tensor.dtype(),
                      tensor.is_conj(),
                      tensor.is_neg()};
        }
        wait_for([&] {
            return cairn_graph_end_trace(graph, parameters.data(),
                                         static_cast<int>(parameters.size()));
        });
    }

    py::tuple run(const Arguments &arguments) const {
        std::vector<c10::Storage> outputs;
        std::vector<cairn_binding> bindings;
        bindings.reserve(bases_.size() + output_sizes_.size());
        for (size_t i = 0; i < bases_.size(); i++)
            bindings.push_back(
                {arguments.buffers[i], byte_offset(*arguments.firsts[i]) - bases_[i]});
        cairn_stream *stream = current_stream();
        {
            py::gil_scoped_release released;
            for (size_t size : output_sizes_) {
                outputs.emplace_back(c10::Storage::use_byte_size_t(), size, device_allocator(),
                                     true);
                bindings.push_back({buffer_of(outputs.back().data_ptr()), 0});
            }
            check(cairn_graph_call(graph_.get(), stream, bindings.data(),
                                   static_cast<int>(bindings.size())));
        }
        py::tuple results(results_.size());
        for (size_t i = 0; i < results_.size(); i++) {
            const Result &result = results_[i];
            if (result.constant) {
                results[i] = result.constant;
                continue;
            }
            const c10::Storage &storage = result.storage < bases_.size()
                                              ? arguments.firsts[result.storage]->storage()
                                              : outputs[result.storage - bases_.size()];
            results[i] = py::reinterpret_steal<py::object>(
                THPVariable_Wrap(tensor_for(result, storage, bindings[result.storage].shift)));
        }
        return results;
    }

private:
    static at::Tensor tensor_for(const Result &result, const c10::Storage &storage, int64_t shift) {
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
    std::vector<int64_t> bases_; // where each argument storage's first tensor started, when traced
    std::vector<size_t> output_sizes_;
    std::vector<Result> results_;
};

py::tuple Plans::run_eagerly(const py::tuple &given) const {
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    return function_(*given);
}

// Null if the function cannot be traced. It then runs eagerly, and raises there if it must.
std::shared_ptr<Plan> Plans::trace(const py::tuple &given, const Arguments &arguments) const {
    try {
        at::AutoDispatchBelowADInplaceOrView no_autograd;
        return std::make_shared<Plan>(function_, given, arguments);
    } catch (const ResultIsElsewhere &) {
        return nullptr;
    } catch (const py::error_already_set &error) {
        if (!error.matches(PyExc_RuntimeError) ||
            std::string_view(error.what()).find("graph capture") == std::string_view::npos)
            throw;
        return nullptr;
    }
}

// The GIL guards the list. Tracing lets it go, and another thread may drop a plan that is in use.
py::tuple Plans::run(const py::tuple &given) {
    OnDevice on(c10::Device(kType, index_));
    Arguments arguments(given, exact_offsets_);
    if (!arguments.plannable || capturing_stream())
        return run_eagerly(given);
    auto found = std::ranges::find(recent_, arguments.key, &Entry::first);
    if (found == recent_.end()) {
        std::shared_ptr<Plan> traced = trace(given, arguments);
        recent_.emplace_front(arguments.key, std::move(traced));
    } else {
        recent_.splice(recent_.begin(), recent_, found);
    }
    std::shared_ptr<Plan> plan = recent_.front().second;
    if (recent_.size() > kMaxPlans) {
        std::shared_ptr<Plan> oldest = std::move(recent_.back().second);
        recent_.pop_back();
    }
    return plan ? plan->run(arguments) : run_eagerly(given);
}

} // namespace npu
