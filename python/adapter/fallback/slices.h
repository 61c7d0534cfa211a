// What the ways of cutting a host call share: when a call is too large, and views of its operands.
//
// Each way is a function that takes a stack with just the op's arguments. It either leaves the
// results there instead, or gives false and has changed nothing.
#pragma once

#include "fallback/whole_call.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <string_view>
#include <vector>

namespace npu {

bool has_budget();

// Whether the device memory that the tensors span fits the budget with room to spare.
bool fits_budget(c10::ArrayRef<c10::IValue> values);

// Whether a call's operands do not fit so, or its kernel may allocate much beside the budget.
bool is_large(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments);

// How much one slice's operands should take together.
int64_t slice_bytes();

// From a tensor's first element to its last.
int64_t span_of(const at::Tensor &tensor);

// The defined tensors in a value, which may be a list.
std::vector<at::Tensor> tensors_in(const c10::IValue &value);

// Whether `word` is one of `words`, which are separated by spaces.
bool is_among(std::string_view word, std::string_view words);

// The op's name, without its namespace and overload.
std::string_view base_name(const c10::OperatorHandle &op);

// Views that are made without the dispatcher. `shift` counts elements from the tensor's first.
at::Tensor view_in(const at::Tensor &tensor, at::IntArrayRef sizes, at::IntArrayRef strides,
                   int64_t shift = 0);
at::Tensor slice_of(const at::Tensor &tensor, int64_t axis, int64_t start, int64_t length);

// Gives an out= tensor of another shape these sizes and strides, as a kernel would.
void lay_out_output(const at::Tensor &out, at::IntArrayRef sizes, at::IntArrayRef strides);

// For a call that fails after some of its slices were written.
void mark_invalid(const c10::OperatorHandle &op, const at::Tensor &tensor);

// Runs the op in one call. If it does not fit, operands with wide gaps, and out= tensors that are a
// small part of their storage, are first replaced by compact copies.
void run_compacted(const c10::OperatorHandle &op, torch::jit::Stack &stack);

} // namespace npu
