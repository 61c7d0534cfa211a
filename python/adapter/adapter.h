// What the adapter's files share: errors, streams, storage and generators in Cairn's terms.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <cairn/cairn.h>
#include <cairn/private.h>
#include <torch/library.h>

#include <chrono>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace npu {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

// This thread's current device. Streams, new tensors and the default generator are that one's.
c10::Device device();
c10::DeviceIndex device_count();

// Makes a device current while it lasts. Any that is not an npu changes nothing.
class OnDevice {
public:
    explicit OnDevice(std::optional<c10::Device> wanted);
    OnDevice(const OnDevice &) = delete;
    OnDevice &operator=(const OnDevice &) = delete;
    ~OnDevice();

private:
    std::optional<c10::DeviceIndex> previous_;
};

// The first npu device among an op's arguments, unless there is only one to choose from.
std::optional<c10::Device> device_among(c10::ArrayRef<c10::IValue> arguments);

// Throws the exception that matches the status.
[[noreturn]] void raise(cairn_status status);

inline void check(cairn_status status) {
    if (status != CAIRN_OK)
        raise(status);
}

// Gives its index, which is the current one's if it has none.
c10::DeviceIndex check_device(c10::Device given);

[[noreturn]] void refuse_two_devices(c10::Device first, c10::Device second,
                                     const std::string &note = "");

// Lets go of the GIL meanwhile, if this thread holds it. Whatever may wait for queued work must, as
// launches and allocations may: a replayed op that is written in Python needs the GIL to end.
void without_gil(c10::function_ref<void()> call);

// The same for a call that waits, which Ctrl-C may interrupt. CAIRN_INTERRUPTED must reach `raise`.
cairn_status status_of_wait(c10::function_ref<cairn_status()> call);

inline void wait_for(c10::function_ref<cairn_status()> call) {
    check(status_of_wait(call));
}

// Asks again and again, with how long it may wait each time, until it says true or Ctrl-C comes.
void wait_until(c10::function_ref<bool(std::chrono::milliseconds)> is_over);

// Waits for the device's collectives, and gives a failure of theirs that nobody has heard of yet.
std::exception_ptr wait_for_collectives(c10::DeviceIndex index);

// Waits for the graph's replays, unless Python is ending: after Ctrl-C there may be hours of them.
void destroy_graph(cairn_graph *graph);

bool autograd_has_run();
// Waits, for a few seconds at most, until autograd's device threads have no more need of Python.
void wait_for_autograd();

cairn_stream *current_stream();
// The current stream if it is being captured, and otherwise null. It never starts the runtime.
cairn_stream *capturing_stream();
cairn_stream *stream_of(const c10::Stream &stream);

c10::Allocator *device_allocator();
c10::Allocator *pinned_allocator();

// The buffer behind device or pinned memory; null for memory that Cairn did not allocate.
cairn_buffer *buffer_of(const c10::DataPtr &data);
void record_stream(const c10::DataPtr &data, const c10::Stream &stream);

// Keeps the contents that still fit.
void resize_storage(const c10::Storage &storage, size_t size);

std::optional<cairn_dtype> to_cairn(at::ScalarType type);
at::ScalarType to_torch(cairn_dtype dtype);

// Fills in all but the buffer. False if Cairn cannot express the dtype or rank, or if the tensor's
// values are not simply what its memory holds.
bool describe_layout(const at::Tensor &tensor, cairn_tensor &view);

// The same, with the buffer. False too if the memory is not Cairn's, or cannot be found.
bool describe(const at::Tensor &tensor, cairn_tensor &view);

// The buffer that a storage lies in, and the byte that it starts at. This also finds one that was
// made from a bare address, as pickling and DLPack make them.
std::pair<cairn_buffer *, int64_t> place_of(const c10::Storage &storage);

cairn_operand whole_operand(cairn_buffer *buffer, cairn_access access);

// Any tensor's bytes as an operand. Empty if the memory is not Cairn's.
std::optional<cairn_operand> operand_of(const at::Tensor &tensor, cairn_access access);

at::Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType type);
at::Tensor new_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type);

const at::Generator &default_generator();
at::Generator new_generator();

// The default generator's state when none is given.
std::shared_ptr<cairn_generator> state_of(const std::optional<at::Generator> &generator);

// Runs the op with PyTorch's CPU kernel, on aliases of the device's memory.
void host_call(const c10::OperatorHandle &op, torch::jit::Stack *stack);
void copy_on_host(const at::Tensor &to, const at::Tensor &from);

// A host call, in a wider dtype if accelerators take this one and the CPU kernel does not.
void widen_or_host_call(const c10::OperatorHandle &op, torch::jit::Stack *stack);

// How often each op has been a host call.
std::map<std::string, int64_t> host_call_counts();

// Importing the module changes nothing in PyTorch until these are called.
void register_device();
void register_allocators();
void register_autocast(torch::Library &library, torch::Library &fallback);
void register_seeded_draw(torch::Library &library);
void register_fused_ops(torch::Library &library);
void register_graphs();
void register_profiler();
void register_tensors(torch::Library &library);
void register_host_calls(torch::Library &library, torch::Library &fallback);
void register_recurrent_cells(torch::Library &library);
void register_native_ops(torch::Library &library);
void register_product_gradients(torch::Library &autograd);
// It leaves out the overloads that have a kernel by then.
void register_widening(torch::Library &library, torch::Library &autograd);

} // namespace npu
