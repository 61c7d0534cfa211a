// PyTorch's storages on Cairn's buffers, and its tensors as Cairn's views.
#pragma once

#include "adapter.h"

namespace npu {

void register_allocators();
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

// A tensor laid out like `model`, on another storage.
at::Tensor view_on(const c10::Storage &storage, const at::Tensor &model);

} // namespace npu
