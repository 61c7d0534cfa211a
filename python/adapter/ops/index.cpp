// Indexing, gathering and scattering.
#include "device/device.h"
#include "device/storage.h"
#include "device/streams.h"
#include "ops/map.h"
#include "ops/tables.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>

namespace npu {
namespace {

// The sizes that cairn_take gives.
at::DimVector taken_sizes(const cairn_tensor &table, int axis, size_t count,
                          at::IntArrayRef picks) {
    at::DimVector sizes(table.shape, table.shape + axis);
    sizes.append(picks.begin(), picks.end());
    sizes.append(table.shape + axis + count, table.shape + table.rank);
    return sizes;
}

// tensor[...] with integer tensors. Indexed axes that are not side by side move to the front.
class AdvancedIndex {
public:
    AdvancedIndex(const cairn_tensor &whole, at::ArrayRef<c10::IValue> list) : table(whole) {
        accept_if(std::ssize(list) <= whole.rank);
        std::vector<int> indexed;
        std::vector<int> others;
        for (int own = 0; own < whole.rank; own++) {
            bool given =
                own < std::ssize(list) && list[own].isTensor() && list[own].toTensor().defined();
            (given ? indexed : others).push_back(own);
            if (given)
                add(list[own].toTensor());
        }
        accept_if(!indexed.empty());
        if (indexed.back() - indexed.front() + 1 == count()) {
            axis = indexed.front();
            return;
        }
        indexed.insert(indexed.end(), others.begin(), others.end());
        for (int own = 0; own < whole.rank; own++) {
            table.shape[own] = whole.shape[indexed[own]];
            table.strides[own] = whole.strides[indexed[own]];
        }
    }

    int count() const { return static_cast<int>(indices.size()); }

    cairn_tensor table;
    int axis = 0;
    std::vector<cairn_tensor> indices;
    at::DimVector picks;

private:
    void add(const at::Tensor &index) {
        accept_if(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt);
        accept_if(at::are_expandable(picks, index.sizes()));
        picks = at::infer_size_dimvector(picks, index.sizes());
        held_.push_back(index.is_cpu() ? index.to(device()) : index);
        indices.push_back(view_of(held_.back()));
    }

    std::vector<at::Tensor> held_;
};

bool is_given(const c10::IValue &index) {
    return index.isTensor() && index.toTensor().defined();
}

bool is_mask(const c10::IValue &index) {
    return is_given(index) && index.toTensor().scalar_type() == at::kBool;
}

// Declines unless the mask has the shape of the table's axes from `axis` on.
void require_mask_fits(const at::Tensor &mask, const cairn_tensor &table, int64_t axis) {
    accept_if(mask.dim() > 0 && axis + mask.dim() <= table.rank &&
              mask.sizes() == sizes_of(table).slice(axis, mask.dim()));
}

// Each mask becomes the positions that it picks, which waits for the device.
std::vector<c10::IValue> without_masks(const cairn_tensor &table, at::ArrayRef<c10::IValue> list) {
    std::vector<c10::IValue> indices;
    for (const c10::IValue &index : list) {
        if (!is_mask(index)) {
            indices.push_back(index);
            continue;
        }
        accept_if(!capturing_stream(), {"capture"});
        require_mask_fits(index.toTensor(), table, std::ssize(indices));
        for (const at::Tensor &positions : index.toTensor().nonzero().unbind(1))
            indices.emplace_back(positions);
    }
    return indices;
}

AdvancedIndex index_for(const cairn_tensor &table, at::ArrayRef<c10::IValue> list) {
    return std::ranges::any_of(list, is_mask) ? AdvancedIndex(table, without_masks(table, list))
                                              : AdvancedIndex(table, list);
}

void index_read(Call &call) {
    AdvancedIndex index = index_for(call.view(0), call[1].toListRef());
    cairn_tensor out =
        call.output(0, taken_sizes(index.table, index.axis, index.count(), index.picks),
                    to_torch(index.table.dtype));
    launched(cairn_take(call.stream(), &out, &index.table, index.axis, index.indices.data(),
                        index.count(), CAIRN_INDEX_WRAP));
}

// Where one mask on the device picks places that all get the same values, nothing need be counted.
// That is a pass over the whole table, so for more than one value only a capture prefers it.
bool fill_through_mask(Call &call, const cairn_tensor &table) {
    at::ArrayRef<c10::IValue> list = call[1].toListRef();
    const at::Tensor &given = call.tensor(2);
    const auto *found = std::ranges::find_if(list, is_mask);
    if (call.flag(3) || found == list.end() || std::ranges::count_if(list, is_given) != 1 ||
        found->toTensor().is_cpu() || (given.numel() != 1 && !capturing_stream()))
        return false;
    int64_t before = found - list.begin();
    require_mask_fits(found->toTensor(), table, before);
    cairn_tensor mask = view_of(found->toTensor());
    int64_t after = table.rank - before - mask.rank;
    accept_if(given.scalar_type() == to_torch(table.dtype), {"dtype"});
    accept_if(std::ssize(list) <= before + 1 + after && given.dim() <= before + 1 + after);
    if (given.dim() > after &&
        c10::multiply_integers(given.sizes().slice(0, given.dim() - after)) != 1)
        return false;
    for (int64_t i = 0; i < after; i++) {
        mask.shape[mask.rank] = 1;
        mask.strides[mask.rank++] = 0;
    }
    MapInputs(call).add(mask).add(2).add(table).run_into(CAIRN_WHERE, table);
    return true;
}

void index_write(Call &call) {
    cairn_tensor table = call.use_given_output(0);
    if (fill_through_mask(call, table))
        return;
    AdvancedIndex index = index_for(table, call[1].toListRef());
    const at::Tensor &given = call.tensor(2);
    at::Tensor held = given.is_cpu() && given.dim() == 0 ? given.to(device()) : given;
    cairn_tensor values = view_of(held);
    launched(cairn_put(call.stream(), &index.table, &values, index.axis, index.indices.data(),
                       index.count(),
                       CAIRN_INDEX_WRAP | (call.flag(3) ? CAIRN_INDEX_ACCUMULATE : 0)));
}

void take_slices(Call &call, const cairn_tensor &table, int axis, const cairn_tensor &index) {
    cairn_tensor out =
        call.output(0, taken_sizes(table, axis, 1, sizes_of(index)), to_torch(table.dtype));
    launched(cairn_take(call.stream(), &out, &table, axis, &index, 1, 0));
}

cairn_tensor index_vector(const Call &call, size_t i) {
    cairn_tensor index = call.view(i);
    accept_if(index.rank <= 1);
    return index.rank == 1 ? index
                           : cairn_tensor{index.buffer, index.offset, index.dtype, 1, {1}, {1}};
}

void index_select(Call &call) {
    cairn_tensor table = call.view(0);
    take_slices(call, table, axis_of(call.integer(1), table), index_vector(call, 2));
}

void embedding(Call &call) {
    cairn_tensor table = call.view(0);
    accept_if(table.rank == 2);
    take_slices(call, table, 0, call.view(1));
}

void embedding_backward(Call &call) {
    cairn_tensor grad = call.view(0);
    cairn_tensor index = call.view(1);
    int64_t padding = call.integer(3);
    accept_if(!call.flag(4) && grad.rank == index.rank + 1 && padding < call.integer(2));
    cairn_tensor table =
        call.output(0, {call.integer(2), grad.shape[index.rank]}, to_torch(grad.dtype));
    launched(cairn_fill(call.stream(), &table, cairn_integer_value(0)));
    launched(cairn_put(call.stream(), &table, &grad, 0, &index, 1, CAIRN_INDEX_ACCUMULATE));
    if (padding >= 0) {
        launched(cairn_tensor_slice(&table, 0, padding, 1, &table));
        launched(cairn_fill(call.stream(), &table, cairn_integer_value(0)));
    }
}

void gather(Call &call) {
    cairn_tensor table = call.view(0);
    cairn_tensor index = call.view(2);
    int axis = axis_of(call.integer(1), table);
    cairn_tensor out = call.output(0, sizes_of(index), to_torch(table.dtype));
    launched(cairn_gather(call.stream(), &out, &table, axis, &index, 0));
}

// The result of an op that writes into `self`, or into a copy of it.
cairn_tensor target_of(Call &call) {
    cairn_tensor self = call.view(0);
    cairn_tensor target = call.output_like(0, call.tensor(0), to_torch(self.dtype));
    // The copy would overwrite an index or a source that is also the out= tensor.
    for (size_t i = 2; i <= 3 && !call.in_place() && call.given_output(0); i++)
        accept_if(!call[i].isTensor() || !call.given_output(0)->is_alias_of(call.tensor(i)));
    if (!call.in_place())
        launched(cairn_copy(call.stream(), &target, &self));
    return target;
}

// A table with at most this many elements for each value is simply widened whole.
constexpr int64_t kElementsPerValue = 8;

enum Reducer { kIndexReduce, kScatterReduce, kIndexAdd };

// For updates of a 16-bit table that Cairn has no scatter for. The op runs on a float32 copy of
// what the index picks. An element may be picked several times, so its values all accumulate in its
// last occurrence, which wins when the copy is written back.
void reduce_picked(Call &call, Reducer reducer) {
    const at::Tensor &table = call.tensor(0);
    const at::Tensor &index = call.tensor(2);
    const at::Tensor &values = call.tensor(3);
    bool by_slices = reducer != kScatterReduce;
    accept_if(at::isReducedFloatingType(table.scalar_type()) && values.dtype() == table.dtype());
    accept_if(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt);
    accept_if(index.dim() == (by_slices ? 1 : table.dim()) && !values.is_alias_of(table));
    accept_if(index.numel() > 0 &&
              table.numel() > kElementsPerValue * (by_slices ? values : index).numel());
    int axis = axis_of(call.integer(1), call.use_given_output(0));
    cairn_tensor keys = call.view(2);
    at::Tensor picked = by_slices ? table.index_select(axis, index) : table.gather(axis, index);
    at::Tensor lasts = new_tensor(index.sizes(), at::kLong);
    cairn_tensor lasts_view = view_of(lasts);
    launched(cairn_last_occurrences(call.stream(), &lasts_view, &keys, by_slices ? 0 : axis));
    at::Tensor sums = picked.to(at::kFloat);
    at::Tensor terms = values.to(at::kFloat);
    if (reducer == kIndexAdd)
        sums.index_add_(axis, lasts, terms, call.scalar(4));
    else if (reducer == kIndexReduce)
        sums.index_reduce_(axis, lasts, terms, call[4].toStringView(), call.flag(5));
    else
        sums.scatter_reduce_(axis, lasts, terms, call[4].toStringView(), call.flag(5));
    picked.copy_(sums);
    if (by_slices)
        table.index_copy_(axis, index.to(at::kLong), picked);
    else
        table.scatter_(axis, index, picked);
}

void scatter(Call &call) {
    cairn_tensor index = call.view(2);
    int axis = axis_of(call.integer(1), call.view(0));
    at::Tensor number;
    cairn_tensor values;
    if (call[3].isTensor()) {
        values = call.view(3);
        accept_if(values.rank == index.rank);
        for (int own = 0; own < index.rank; own++)
            launched(cairn_tensor_slice(&values, own, 0, index.shape[own], &values));
    } else {
        number = new_tensor({}, call.tensor(0).scalar_type());
        values = view_of(number);
        launched(
            cairn_fill(call.stream(), &values, value_within(call.scalar(3), number.scalar_type())));
    }
    cairn_tensor target = target_of(call);
    launched(cairn_scatter(call.stream(), &target, &values, axis, &index, call.option<unsigned>()));
}

void scatter_reducing(Call &call) {
    std::string_view reduce = call[4].toStringView();
    bool has_start = call.inputs() > 5; // scatter_reduce, which may leave out the table's own value
    if (has_start ? reduce == "sum" && call.flag(5) : reduce == "add") {
        scatter(call);
        return;
    }
    accept_if(has_start && call.in_place());
    reduce_picked(call, kScatterReduce);
}

void put_slices(Call &call) {
    if (call.in_place() && call.has(4) && !call.scalar(4).equal(1)) {
        reduce_picked(call, kIndexAdd);
        return;
    }
    cairn_tensor self = call.view(0);
    cairn_tensor index = index_vector(call, 2);
    cairn_tensor values = call.view(3);
    int axis = axis_of(call.integer(1), self);
    accept_if(call.has(4) ? call.scalar(4).equal(1) : index.dtype == CAIRN_INT64);
    accept_if(sizes_of(values).equals(taken_sizes(self, axis, 1, sizes_of(index))));
    cairn_tensor target = target_of(call);
    launched(cairn_put(call.stream(), &target, &values, axis, &index, 1, call.option<unsigned>()));
}

// put_ counts the table's elements in row-major order. Floor division keeps a negative index
// negative, and one that is out of range out of range, along the first axis.
void add_at_flat_index(Call &call) {
    const at::Tensor &given = call.tensor(0);
    at::Tensor rest = call.tensor(1);
    accept_if(call.flag(3) && at::isReducedFloatingType(given.scalar_type()) && given.numel() > 0);
    accept_if(rest.scalar_type() == at::kLong && rest.numel() == call.tensor(2).numel() &&
              !call.tensor(2).is_alias_of(given));
    cairn_tensor table = call.use_given_output(0);
    if (given.is_contiguous())
        table = view_of(given.view(-1));
    at::Tensor values = call.tensor(2).reshape(rest.sizes());
    std::vector<at::Tensor> held;
    std::vector<cairn_tensor> indices(table.rank);
    for (int axis = table.rank - 1; axis > 0; axis--) {
        indices[axis] = view_of(held.emplace_back(rest.remainder(table.shape[axis])));
        rest = rest.div(table.shape[axis], "floor");
    }
    indices[0] = view_of(rest);
    cairn_tensor list = view_of(values);
    launched(cairn_put(call.stream(), &table, &list, 0, indices.data(), table.rank,
                       CAIRN_INDEX_WRAP | CAIRN_INDEX_ACCUMULATE));
}

} // namespace

NativeOps index_ops() {
    return {
        {"index.Tensor index.Tensor_out", index_read},
        {"_index_put_impl_", index_write},
        {"index_select index_select.out", index_select},
        {"embedding", embedding},
        {"embedding_dense_backward", embedding_backward},
        {"gather gather.out", gather},
        {with_variants("scatter", "src", "src_out") +
             with_variants("scatter", "value", "value_out"),
         scatter},
        {with_variants("scatter_add"), scatter, CAIRN_INDEX_ACCUMULATE},
        {with_variants("scatter", "reduce", "reduce_out") +
             with_variants("scatter", "value_reduce", "value_reduce_out") +
             with_variants("scatter_reduce", "two", "two_out"),
         scatter_reducing, CAIRN_INDEX_ACCUMULATE},
        {"index_reduce_", [](Call &call) { reduce_picked(call, kIndexReduce); }},
        {"put_", add_at_flat_index},
        {with_variants("index_copy"), put_slices},
        {with_variants("index_add"), put_slices, CAIRN_INDEX_ACCUMULATE},
    };
}

} // namespace npu
