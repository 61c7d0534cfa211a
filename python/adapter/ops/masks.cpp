// Ops whose work depends on which elements are true. Those that must count them wait for the
// stream.
#include "device/storage.h"
#include "device/waits.h"
#include "ops/call.h"
#include "ops/tables.h"

#include <ATen/ExpandUtils.h>
#include <cairn/private_budget.h>

namespace npu {
namespace {

// The host call that takes the op's place is either captured, or refused with the reason.
void require_no_capture() {
    accept_if(!capturing_stream(), {"capture"});
}

// Each axis's coordinates are contiguous, as on the CPU.
void nonzero(Call &call) {
    require_no_capture();
    cairn_tensor input = call.view(0);
    const at::Tensor *given = call.given_output(0);
    accept_if(!given || !given->is_alias_of(call.tensor(0)));
    struct Request {
        Call &call;
        int64_t rank;
        std::exception_ptr failure;
    } request = {call, input.rank, nullptr};
    auto provide = [](void *context, int64_t rows, cairn_tensor *out) {
        auto &[own, rank, failure] = *static_cast<Request *>(context);
        try {
            *out = own.output(0, {rows, rank}, at::kLong, {1, rows});
            return CAIRN_OK;
        } catch (...) {
            failure = std::current_exception();
            return CAIRN_INVALID_ARGUMENT;
        }
    };
    cairn_status status =
        status_of_wait([&] { return cairn_nonzero(call.stream(), provide, &request, &input); });
    if (request.failure)
        std::rethrow_exception(request.failure);
    launched(status);
}

void count_nonzero(Call &call) {
    call.view(0);
    call.set_result(0, call.tensor(0).to(at::kBool).sum(call[1].toDimVector()));
}

// Argument 1, if it is a mask on the device.
const at::Tensor &mask_of(const Call &call) {
    accept_if(call.view(1).dtype == CAIRN_BOOL, {"dtype"});
    return call.tensor(1);
}

void masked_select(Call &call) {
    require_no_capture();
    const at::Tensor &self = call.tensor(0);
    const at::Tensor &mask = mask_of(call);
    call.view(0);
    accept_if(at::are_expandable(self.sizes(), mask.sizes()));
    if (const at::Tensor *given = call.given_output(0))
        accept_if(!given->is_alias_of(self) && !given->is_alias_of(mask));
    at::DimVector sizes = at::infer_size_dimvector(self.sizes(), mask.sizes());
    at::Tensor positions = mask.expand(sizes).reshape(-1).nonzero().view(-1);
    at::Tensor line = self.expand(sizes).reshape(-1);
    cairn_tensor table = view_of(line);
    cairn_tensor index = view_of(positions);
    cairn_tensor out = call.output(0, positions.sizes(), self.scalar_type());
    launched(cairn_take(call.stream(), &out, &table, 0, &index, 1, 0));
}

// A capture cannot wait for the count, so each element finds its own place in the source. Too short
// a source then fails as a bad index does.
void scatter_without_counting(const at::Tensor &self, const at::Tensor &mask,
                              const at::Tensor &source) {
    at::Tensor places = mask.reshape(-1).cumsum(0).sub_(1).clamp_min_(0);
    self.copy_(source.index_select(0, places).view(self.sizes()).where(mask, self));
}

void masked_scatter(Call &call) {
    const at::Tensor &self = call.tensor(0);
    cairn_tensor target = call.use_given_output(0);
    accept_if(call.view(2).dtype == target.dtype, {"dtype"});
    accept_if(at::is_expandable_to(mask_of(call).sizes(), self.sizes()) && self.dim() > 0 &&
              !self.is_alias_of(call.tensor(2)));
    at::Tensor mask = call.tensor(1).expand(self.sizes());
    at::Tensor source = call.tensor(2).reshape(-1);
    if (capturing_stream()) {
        accept_if(source.numel() > 0, {"capture"});
        scatter_without_counting(self, mask, source);
        return;
    }
    if (self.is_contiguous()) {
        target = view_of(self.view(-1));
        mask = mask.reshape(-1);
    }
    at::Tensor coordinates = mask.nonzero();
    accept_if(coordinates.size(0) <= source.numel());
    cairn_tensor values = view_of(source.narrow(0, 0, coordinates.size(0)));
    std::vector<cairn_tensor> indices;
    for (const at::Tensor &column : coordinates.unbind(1))
        indices.push_back(view_of(column));
    launched(cairn_put(call.stream(), &target, &values, 0, indices.data(), target.rank, 0));
}

// Halves along the outermost axis until the mask is small beside the RAM budget, so that it is not
// spilled. A half of a tensor that is laid out otherwise would lie in all of its pages.
bool differ(const at::Tensor &a, const at::Tensor &b) {
    constexpr uint64_t kLeastMask = 1 << 20;
    if (std::cmp_less_equal(a.numel(), std::max(cairn_budget_room() / 16, kLeastMask)) ||
        a.strides() != b.strides())
        return a.ne(b).any().item().toBool();
    int64_t outer = -1;
    for (int64_t axis = 0; axis < a.dim(); axis++)
        if (a.size(axis) > 1 && (outer < 0 || a.stride(axis) > a.stride(outer)))
            outer = axis;
    std::vector<at::Tensor> own = a.chunk(2, outer);
    std::vector<at::Tensor> other = b.chunk(2, outer);
    return differ(own[0], other[0]) || differ(own[1], other[1]);
}

// Tensors that differ mostly do so from the start, so a large pair's start is compared first.
void equal(Call &call) {
    constexpr int64_t kStart = 1 << 12;
    constexpr int64_t kLarge = 1 << 17;
    require_no_capture();
    cairn_tensor first = call.view(0);
    cairn_tensor second = call.view(1);
    at::Tensor a = call.tensor(0);
    at::Tensor b = call.tensor(1);
    bool is_equal = sizes_of(first) == sizes_of(second);
    for (int axis = 0; is_equal && call.tensor(0).numel() > kLarge && a.numel() > kStart; axis++) {
        int64_t length = std::max<int64_t>(kStart * a.size(axis) / a.numel(), 1);
        a = a.narrow(axis, 0, length);
        b = b.narrow(axis, 0, length);
    }
    is_equal = is_equal && !differ(a, b) &&
               (a.is_same(call.tensor(0)) || !differ(call.tensor(0), call.tensor(1)));
    call.set_result(0, is_equal);
}

} // namespace

NativeOps mask_ops() {
    return {
        {"nonzero nonzero.out", nonzero},
        {"count_nonzero.dim_IntList", count_nonzero},
        {"masked_select masked_select.out", masked_select},
        {"masked_scatter_", masked_scatter},
        {"equal", equal},
    };
}

} // namespace npu
