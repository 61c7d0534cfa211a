// Ops that fill, join or rearrange.
#include "device/storage.h"
#include "ops/call.h"
#include "ops/tables.h"

#include <ATen/ops/roll_native.h>

#include <cmath>

namespace npu {
namespace {

void fill(Call &call) {
    cairn_tensor out = call.use_given_output(0);
    cairn_tensor source;
    cairn_value value = cairn_integer_value(0);
    if (call.has(1) && call[1].isTensor()) {
        accept_if(call.tensor(1).dim() == 0);
        if (call.tensor(1).is_cpu()) {
            value = value_within(call.tensor(1).item(), to_torch(out.dtype));
        } else {
            source = call.view(1);
            value = cairn_tensor_value(&source);
        }
    } else if (call.has(1)) {
        value = value_within(call.scalar(1), to_torch(out.dtype));
    }
    launched(cairn_fill(call.stream(), &out, value));
}

void concatenate(Call &call) {
    std::vector<cairn_tensor> parts;
    at::ScalarType type = at::kBool;
    std::optional<at::MemoryFormat> format;
    for (const c10::IValue &element : call[0].toListRef()) {
        const at::Tensor &tensor = element.toTensor();
        cairn_tensor part = view_of(tensor);
        type = c10::promoteTypes(type, tensor.scalar_type());
        at::MemoryFormat own = tensor.suggest_memory_format();
        format = !format || format == own ? own : at::MemoryFormat::Contiguous;
        // PyTorch lets an empty vector stand beside tensors of any shape.
        if (part.rank != 1 || part.shape[0] != 0)
            parts.push_back(part);
    }
    accept_if(!parts.empty());
    int axis = axis_of(call.integer(1), parts[0]);
    at::DimVector sizes(sizes_of(parts[0]));
    for (size_t i = 1; i < parts.size(); i++) {
        accept_if(parts[i].rank == parts[0].rank);
        sizes[axis] += parts[i].shape[axis];
    }
    std::vector<int64_t> strides;
    if (format == at::MemoryFormat::ChannelsLast)
        strides = c10::get_channels_last_strides_2d(sizes);
    else if (format == at::MemoryFormat::ChannelsLast3d)
        strides = c10::get_channels_last_strides_3d(sizes);
    cairn_tensor out = call.output(0, sizes, type, strides);
    launched(cairn_concat(call.stream(), &out, parts.data(), static_cast<int>(parts.size()), axis));
}

void arange(Call &call) {
    at::ScalarType type = call.given_output(0)->scalar_type();
    bool whole = c10::isIntegralType(type, false);
    accept_if(type != at::kBool);
    std::array<cairn_value, 3> given;
    for (size_t i = 0; i < given.size(); i++) {
        given[i] = value_of(call.scalar(i));
        // Within this bound, doubles count whole numbers exactly.
        accept_if(std::abs(call.scalar(i).toDouble()) < 0x1p48 &&
                  !(whole && call.scalar(i).isFloatingPoint()));
    }
    double steps =
        (call.scalar(1).toDouble() - call.scalar(0).toDouble()) / call.scalar(2).toDouble();
    accept_if(steps >= 0 && steps < 0x1p48);
    cairn_tensor out = call.output(0, {static_cast<int64_t>(std::ceil(steps))}, type);
    launched(cairn_arange(call.stream(), &out, given[0], given[2]));
}

void triangle(Call &call) {
    cairn_tensor input = call.view(0);
    cairn_tensor out = call.output(0, sizes_of(input), to_torch(input.dtype));
    launched(cairn_triangle(call.stream(), &out, &input, call.option<bool>(), call.integer(1)));
}

void flip(Call &call) {
    cairn_tensor input = call.view(0);
    uint32_t flipped = 0;
    for (int64_t dim : call[1].toDimVector()) {
        int axis = axis_of(dim, input);
        accept_if(!(flipped >> axis & 1));
        flipped |= 1U << axis;
        input.offset += (input.shape[axis] - 1) * input.strides[axis];
        input.strides[axis] = -input.strides[axis];
    }
    cairn_tensor out = call.output_like(0, call.tensor(0), to_torch(input.dtype));
    launched(cairn_copy(call.stream(), &out, &input));
}

// The CPU's kernel only slices and joins, so it serves any device.
void roll_along(Call &call) {
    call.view(0);
    call.set_result(0,
                    at::native::roll(call.tensor(0), call[1].toDimVector(), call[2].toDimVector()));
}

void identity_matrix(Call &call) {
    int64_t rows = call.integer(0);
    int64_t columns = call.integer(call.inputs() - 1);
    accept_if(rows >= 0 && columns >= 0);
    cairn_tensor out = call.output(0, {rows, columns}, call.given_output(0)->scalar_type());
    cairn_tensor diagonal = {out.buffer,
                             out.offset,
                             out.dtype,
                             1,
                             {std::min(rows, columns)},
                             {out.strides[0] + out.strides[1]}};
    launched(cairn_fill(call.stream(), &out, cairn_integer_value(0)));
    launched(cairn_fill(call.stream(), &diagonal, cairn_integer_value(1)));
}

// Each half counts from its own end, so that both ends are exact.
void evenly_spaced(Call &call) {
    at::ScalarType type = call.given_output(0)->scalar_type();
    int64_t steps = call.integer(2);
    accept_if(c10::isFloatingType(type), {"dtype"});
    for (size_t i : {0, 1})
        value_within(call.scalar(i), type);
    double start = call.scalar(0).toDouble();
    double end = call.scalar(1).toDouble();
    accept_if(steps >= 2);
    double step = (end - start) / static_cast<double>(steps - 1);
    // Schedules and sampling grids are often truncated, so float32 has the CPU's very roundings.
    if (type == at::kFloat) {
        start = static_cast<float>(start);
        end = static_cast<float>(end);
        step = static_cast<float>(end - start) / static_cast<float>(steps - 1);
    }
    accept_if(std::isfinite(step));
    cairn_tensor rising = call.output(0, {steps}, type);
    cairn_tensor falling = rising;
    rising.shape[0] = steps / 2;
    falling.shape[0] -= rising.shape[0];
    falling.offset += (steps - 1) * falling.strides[0];
    falling.strides[0] = -falling.strides[0];
    launched(cairn_arange(call.stream(), &rising, cairn_real_value(start), cairn_real_value(step)));
    launched(cairn_arange(call.stream(), &falling, cairn_real_value(end), cairn_real_value(-step)));
}

} // namespace

NativeOps layout_ops() {
    return {
        {"fill_.Scalar fill_.Tensor zero_", fill},
        {"cat cat.out", concatenate},
        {"arange.start_out", arange},
        {with_variants("tril"), triangle, false},
        {with_variants("triu"), triangle, true},
        {"flip", flip},
        {"roll", roll_along},
        {"eye.out eye.m_out", identity_matrix},
        {"linspace.out", evenly_spaced},
    };
}

} // namespace npu
