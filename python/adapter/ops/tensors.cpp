#include "ops/tensors.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/host_access.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"
#include "fallback/host_call.h"
#include "fallback/host_capture.h"

#include <ATen/Context.h>
#include <ATen/Dispatch_v2.h>
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>

#include <future>

namespace npu {
namespace {

using OptionalType = std::optional<at::ScalarType>;
using OptionalLayout = std::optional<at::Layout>;
using OptionalDevice = std::optional<at::Device>;

void check_options(OptionalLayout layout, std::optional<bool> pinned) {
    TORCH_CHECK(c10::layout_or_default(layout) == at::kStrided, "npu tensors must be strided");
    TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
}

// PyTorch promises this of torch.empty and resize_ once deterministic algorithms are on.
bool fills_new_memory() {
    return at::globalContext().deterministicAlgorithms() &&
           at::globalContext().deterministicFillUninitializedMemory();
}

at::Tensor filled_if_asked(at::Tensor tensor) {
    if (fills_new_memory())
        at::native::fill_empty_deterministic_(tensor);
    return tensor;
}

at::Tensor empty(at::IntArrayRef sizes, OptionalType type, OptionalLayout layout,
                 OptionalDevice where, std::optional<bool> pinned,
                 std::optional<at::MemoryFormat> format) {
    OnDevice on(where);
    check_options(layout, pinned);
    at::Tensor tensor = new_tensor(sizes, c10::dtype_or_default(type));
    if (format && *format != at::MemoryFormat::Contiguous)
        tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
    return filled_if_asked(std::move(tensor));
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, OptionalType type,
                         OptionalLayout layout, OptionalDevice where, std::optional<bool> pinned) {
    OnDevice on(where);
    check_options(layout, pinned);
    return filled_if_asked(new_tensor(sizes, strides, c10::dtype_or_default(type)));
}

at::Tensor lazy_zeros(at::IntArrayRef sizes, OptionalType type, OptionalLayout,
                      OptionalDevice where, std::optional<bool>) {
    struct Nothing final : c10::Allocator {
        c10::DataPtr allocate(size_t) override { return {nullptr, device()}; }
        void copy_data(void *, const void *, size_t) const override {}
    };
    static auto *nothing = new Nothing();
    OnDevice on(where);
    c10::DispatchKeySet keys({c10::DispatchKey::PrivateUse1, c10::DispatchKey::ZeroTensor});
    return at::detail::empty_generic(sizes, nothing, keys, c10::dtype_or_default(type), {});
}

// The storage grows first, so that running out of memory leaves the tensor as it was.
void lay_out(const at::Tensor &self, const c10::Storage &storage, int64_t offset,
             at::IntArrayRef sizes, at::IntArrayRef strides) {
    at::detail::check_size_nonnegative(sizes);
    size_t needed =
        strides.data() ? at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset)
                       : at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset);
    if (c10::multiply_integers(sizes) > 0 && needed > storage.nbytes())
        resize_storage(storage, needed);
    c10::TensorImpl *impl = self.unsafeGetTensorImpl();
    if (strides.data())
        impl->set_sizes_and_strides(sizes, strides);
    else
        impl->set_sizes_contiguous(sizes);
}

const at::Tensor &resize(const at::Tensor &self, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
    TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format ", *format);
    auto old_size = static_cast<int64_t>(self.storage().nbytes());
    if (self.sizes() != sizes)
        lay_out(self, self.storage(), self.storage_offset(), sizes, {});
    if (format)
        self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
    if (fills_new_memory())
        at::native::fill_resize_deterministic_(self, old_size);
    return self;
}

at::Tensor &set_storage(at::Tensor &self, at::Storage storage, int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
    at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides, false);
    self.unsafeGetTensorImpl()->set_storage_offset(offset);
    lay_out(self, self.storage(), offset, sizes, strides);
    return self;
}

at::Tensor &set_empty(at::Tensor &self) {
    OnDevice on(self.device());
    return set_storage(self, new_tensor({0}, self.scalar_type()).storage(), 0, {0}, {});
}

std::optional<cairn_float8_format> float8_format(const at::Tensor &tensor) {
    switch (tensor.scalar_type()) {
    case at::kFloat8_e4m3fn:
        return CAIRN_FLOAT8_E4M3FN;
    case at::kFloat8_e5m2:
        return CAIRN_FLOAT8_E5M2;
    case at::kFloat8_e4m3fnuz:
        return CAIRN_FLOAT8_E4M3FNUZ;
    case at::kFloat8_e5m2fnuz:
        return CAIRN_FLOAT8_E5M2FNUZ;
    case at::kFloat8_e8m0fnu:
        return CAIRN_FLOAT8_E8M0FNU;
    default:
        return std::nullopt;
    }
}

// One side of a copy. Ordinary CPU memory is lent to Cairn for the call, which makes it blocking.
class CopySide {
public:
    // Cairn takes an 8-bit float's codes as bytes.
    CopySide(const at::Tensor &tensor, bool non_blocking) {
        if (float8_format(tensor) && !tensor.is_neg())
            find(tensor.view(at::kByte), non_blocking);
        else
            find(tensor, non_blocking);
    }

    const cairn_tensor *view() const { return usable_ ? &view_ : nullptr; }

private:
    void find(const at::Tensor &tensor, bool non_blocking) {
        if ((!tensor.is_cpu() || non_blocking) && describe(tensor, view_))
            usable_ = true;
        else if (tensor.is_cpu() && describe_layout(tensor, view_))
            lend(tensor.storage());
    }

    void lend(const c10::Storage &storage) {
        check(
            cairn_buffer_wrap(const_cast<void *>(storage.data()), storage.nbytes(), &view_.buffer));
        lent_.reset(view_.buffer);
        usable_ = true;
    }

    cairn_tensor view_;
    bool usable_ = false;
    std::unique_ptr<cairn_buffer, void (*)(cairn_buffer *)> lent_{nullptr, cairn_buffer_free};
};

at::Tensor bytes_in(const at::Tensor &dense) {
    at::Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(dense.storage()),
        c10::DispatchKeySet(c10::computeDispatchKey({}, {}, dense.device())),
        caffe2::TypeMeta::Make<uint8_t>());
    bytes.unsafeGetTensorImpl()->set_sizes_and_strides(
        at::IntArrayRef{dense.numel() * dense.element_size()}, {1},
        dense.storage_offset() * dense.element_size());
    return bytes;
}

bool are_laid_out_alike(const at::Tensor &a, const at::Tensor &b) {
    return a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides() &&
           a.is_non_overlapping_and_dense() && a.is_conj() == b.is_conj() &&
           a.is_neg() == b.is_neg();
}

// On the device if it can be, where a budget leaves mapped bytes in their file.
at::Tensor aligned_copy(const at::Tensor &from) {
    if (!from.is_non_overlapping_and_dense() || from.is_conj() || from.is_neg())
        return from.clone();
    at::Tensor aligned = new_tensor(from.sizes(), from.strides(), from.scalar_type());
    bytes_in(aligned).copy_(bytes_in(from));
    return aligned;
}

cairn_status convert(cairn_stream *stream, const at::Tensor &to, const cairn_tensor *target,
                     const at::Tensor &from, const cairn_tensor *source) {
    if (auto format = float8_format(to); format && to.dtype() != from.dtype())
        return cairn_float8_encode(stream, *format, target, source);
    if (auto format = float8_format(from); format && to.dtype() != from.dtype())
        return cairn_float8_decode(stream, *format, target, source);
    return cairn_copy(stream, target, source);
}

// A trace records only its own thread's ops, so another thread's copy happens at once.
at::Tensor uploaded_outside_trace(const at::Tensor &from) {
    auto upload = [&from, where = device()] {
        OnDevice on(where);
        at::Tensor constant = new_tensor(from.sizes(), from.scalar_type());
        constant.copy_(from.detach());
        check(cairn_stream_synchronize(current_stream()));
        return constant;
    };
    at::Tensor uploaded;
    without_gil([&] { uploaded = std::async(std::launch::async, upload).get(); });
    return uploaded;
}

at::Tensor copy_here(const at::Tensor &from, const at::Tensor &to, bool non_blocking) {
    at::assert_no_partial_overlap(to, from);
    // As in any other op, a CPU tensor with no axes is a number, which a capture keeps as it is.
    if (from.is_cpu() && from.dim() == 0 && capturing_stream() &&
        !(non_blocking && buffer_of(from.storage().data_ptr())))
        return to.fill_(from.to(to.scalar_type()).item());
    if (from.is_cpu() && is_exporting()) // such as torch.tensor([1, 2]), which becomes a weight
        return copy_here(uploaded_outside_trace(from), to, false);
    // Weights that are mapped from a file may sit at any address, and Cairn's must be aligned.
    if (from.is_cpu() &&
        reinterpret_cast<uintptr_t>(from.const_data_ptr()) % from.itemsize() != 0) {
        if (are_laid_out_alike(from, to))
            copy_here(bytes_in(from), bytes_in(to), false);
        else
            copy_here(aligned_copy(from), to, false);
        return to;
    }
    if (to.is_complex() && to.dtype() == from.dtype() && !to.is_conj() && !from.is_conj()) {
        copy_here(at::native::view_as_real(from), at::native::view_as_real(to), non_blocking);
        return to;
    }
    if (float8_format(to) && float8_format(from) && to.dtype() != from.dtype()) {
        at::Tensor wide = new_tensor(from.sizes(), at::kFloat);
        return copy_here(copy_here(from, wide, non_blocking), to, non_blocking);
    }
    CopySide target(to, non_blocking);
    CopySide source(from, non_blocking);
    cairn_stream *stream = current_stream();
    cairn_status status = CAIRN_UNSUPPORTED;
    // A storage's copy comes with the GIL held, and a replayed custom op may be waiting for that.
    if (target.view() && source.view())
        status =
            status_of_wait([&] { return convert(stream, to, target.view(), from, source.view()); });
    if (status == CAIRN_UNSUPPORTED || status == CAIRN_INVALID_ARGUMENT)
        copy_on_host(to, from);
    else
        check(status);
    return to;
}

void order_after(cairn_stream *later, cairn_stream *earlier) {
    cairn_event *event = nullptr;
    check(cairn_event_create(false, &event));
    std::unique_ptr<cairn_event, void (*)(cairn_event *)> owned(event, cairn_event_destroy);
    wait_for([&] { return cairn_event_record(event, earlier); });
    wait_for([&] { return cairn_stream_wait_event(later, event); });
}

// A copy between devices runs on the source's stream, and is in order on both.
at::Tensor copy_from(const at::Tensor &from, const at::Tensor &to, bool non_blocking) {
    for (const at::Tensor *side : {&from, &to})
        TORCH_CHECK(side->is_cpu() || side->is_privateuseone(), "Cannot copy between npu and ",
                    side->device(), " directly; go through the CPU");
    SanitizerScope scope("aten::copy_");
    OnDevice on_target(to.device());
    if (from.is_cpu() || from.device() == to.device())
        return copy_here(from, to, non_blocking);
    cairn_stream *target = to.is_cpu() ? nullptr : current_stream();
    OnDevice on_source(from.device());
    if (!target)
        return copy_here(from, to, non_blocking);
    if (capturing_stream() || cairn_stream_is_capturing(target))
        refuse_under_capture(c10::str("Cannot copy from ", from.device(), " to ", to.device(),
                                      " during NPU graph capture: a graph has one device"));
    order_after(current_stream(), target);
    copy_here(from, to, non_blocking);
    order_after(target, current_stream());
    return to;
}

at::Scalar item(const at::Tensor &self) {
    TORCH_CHECK(self.numel() > 0, "Cannot read a number from a tensor with no elements");
    OnDevice on(self.device());
    if (capturing_stream())
        refuse_under_capture(
            "Cannot read a tensor's value with item() during NPU graph capture: the stream is "
            "capturing, and its work runs only when the graph is replayed");
    SanitizerScope scope("aten::item");
    std::optional<cairn_operand> operand = operand_of(self, CAIRN_READ);
    HostAccess access(operand ? std::vector{*operand} : std::vector<cairn_operand>());
    return at::native::_local_scalar_dense_cpu(
        at::from_blob(const_cast<void *>(self.const_data_ptr()), {}, self.scalar_type()));
}

// Copy-on-write would replace the storage's deleter, by which `buffer_of` recognises it.
at::Tensor clone_at_once(const at::Tensor &self) {
    return self.clone();
}

void record_tensor(at::Tensor &self, c10::Stream stream) {
    record_stream(self.storage().data_ptr(), stream);
}

// nn.TransformerEncoder asks this before it packs a padded batch into a nested tensor.
bool can_nest(const at::Tensor &, const at::Tensor &) {
    return false;
}

// Lets Module.to swap a parameter's data in place, which keeps tied weights tied.
bool can_swap_data(const at::Tensor &self, const at::Tensor &from) {
    auto is_plain = [](const at::Tensor &tensor) {
        return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
               (tensor.is_cpu() || tensor.is_privateuseone());
    };
    return is_plain(self) && is_plain(from);
}

} // namespace

void register_tensors(torch::Library &library) {
    library.impl("empty.memory_format", TORCH_FN(empty));
    library.impl("empty_strided", TORCH_FN(empty_strided));
    library.impl("_efficientzerotensor", TORCH_FN(lazy_zeros));
    library.impl("resize_", TORCH_FN(resize));
    library.impl("set_", TORCH_FN(set_empty));
    library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
    library.impl("set_.source_Storage", TORCH_FN(at::native::set_));
    library.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
    library.impl("is_set_to", TORCH_FN(at::native::is_set_to));
    library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
    library.impl("view", TORCH_FN(at::native::view));
    library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
    library.impl("unfold", TORCH_FN(at::native::unfold));
    library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
    library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
    library.impl("_copy_from", TORCH_FN(copy_from));
    library.impl("_lazy_clone", TORCH_FN(clone_at_once));
    library.impl("_local_scalar_dense", TORCH_FN(item));
    library.impl("_nested_tensor_from_mask_left_aligned", TORCH_FN(can_nest));
    library.impl("record_stream", TORCH_FN(record_tensor));
    library.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
}

} // namespace npu
