// Random ops. The generator is always the last input.
#include "device/device.h"
#include "device/errors.h"
#include "device/generator.h"
#include "device/storage.h"
#include "device/streams.h"
#include "ops/call.h"
#include "ops/tables.h"

#include <ATen/Dispatch.h>

#include <cmath>

namespace npu {
namespace {

std::shared_ptr<cairn_generator> generator_of(const Call &call) {
    return state_of(call[call.inputs() - 1].toOptional<at::Generator>());
}

void uniform(Call &call) {
    cairn_tensor out = call.use_given_output(0);
    launched(
        cairn_uniform(call.stream(), generator_of(call).get(), &out, call.real(1), call.real(2)));
}

void normal(Call &call) {
    cairn_tensor out = call.use_given_output(0);
    launched(
        cairn_normal(call.stream(), generator_of(call).get(), &out, call.real(1), call.real(2)));
}

void exponential(Call &call) {
    cairn_tensor out = call.use_given_output(0);
    launched(cairn_exponential(call.stream(), generator_of(call).get(), &out, call.real(1)));
}

// The end of the range that random_ uses when it is given none.
int64_t largest_draw(at::ScalarType type) {
    if (type == at::kBool)
        return 1;
    return AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, type, "random_", [] {
        using Limits = std::numeric_limits<scalar_t>;
        if constexpr (Limits::is_integer)
            return static_cast<int64_t>(Limits::max());
        else
            return int64_t{1} << Limits::digits;
    });
}

// random_(), random_(to) and random_(from, to).
void integers(Call &call) {
    cairn_tensor out = call.use_given_output(0);
    size_t to = call.inputs() - 2;
    bool bounded = to > 0 && call.has(to);
    int64_t low = to == 2 ? call.integer(1) : 0;
    accept_if(!bounded || low < call.integer(to));
    int64_t high = bounded ? call.integer(to) - 1 : largest_draw(to_torch(out.dtype));
    launched(cairn_integers(call.stream(), generator_of(call).get(), &out, low, high));
}

void bernoulli(Call &call) {
    cairn_tensor out = call.use_given_output(0);
    OptionalView chances = call[1].isTensor() ? call.optional_view(1) : OptionalView();
    cairn_value chance =
        chances.get() ? cairn_tensor_value(chances.get()) : cairn_real_value(call.real(1));
    launched(cairn_bernoulli(call.stream(), generator_of(call).get(), &out, chance));
}

void bernoulli_out(Call &call) {
    cairn_tensor chances = call.view(0);
    cairn_tensor out = call.output(0, sizes_of(chances), call.given_output(0)->scalar_type());
    launched(cairn_bernoulli(call.stream(), generator_of(call).get(), &out,
                             cairn_tensor_value(&chances)));
}

// This op takes no generator, so as a host call it would draw from the CPU's. It never declines.
void dropout(Call &call) {
    const at::Tensor &input = call.tensor(0);
    double probability = call.has(2) && !call.flag(2) ? 0 : call.real(1);
    cairn_tensor view;
    if (probability != 0 && input.is_floating_point() && describe(input, view)) {
        cairn_tensor out = call.output_like(0, input, input.scalar_type());
        cairn_tensor mask = call.output_like(1, input, at::kBool);
        check(cairn_dropout(call.stream(), state_of({}).get(), &out, &mask, &view, probability));
        return;
    }
    at::Tensor mask = new_tensor(input.sizes(), at::kBool);
    if (probability == 0) {
        call.set_result(0, input.clone());
        mask.fill_(true);
    } else {
        mask.bernoulli_(1 - probability);
        call.set_result(0, input.mul(mask).mul_(probability < 1 ? 1 / (1 - probability) : 0));
    }
    call.set_result(1, mask);
}

void permutation(Call &call) {
    accept_if(call.integer(0) >= 0);
    cairn_tensor out = call.output(0, {call.integer(0)}, call.given_output(0)->scalar_type());
    accept_if(out.dtype != CAIRN_BOOL);
    launched(cairn_permutation(call.stream(), generator_of(call).get(), &out));
}

void multinomial(Call &call) {
    cairn_tensor weights = call.view(0);
    accept_if((weights.rank == 1 || weights.rank == 2) && call.integer(1) > 0);
    at::DimVector sizes(sizes_of(weights));
    sizes.back() = call.integer(1);
    cairn_tensor out = as_batch(call.output(0, sizes, at::kLong), weights.rank == 1);
    weights = as_batch(weights, weights.rank == 1);
    launched(
        cairn_multinomial(call.stream(), generator_of(call).get(), &out, &weights, call.flag(2)));
}

at::Tensor draw_seeded(int64_t kind, at::IntArrayRef sizes, const at::Tensor &seed) {
    OnDevice on(seed.device());
    at::Tensor drawn = new_tensor(sizes, kind == CAIRN_SEEDED_BITS ? at::kLong : at::kFloat);
    cairn_tensor out;
    cairn_tensor from;
    TORCH_CHECK(describe(drawn, out) && describe(seed, from), "Cannot draw ", sizes, " on npu");
    check(cairn_draw_seeded(current_stream(), static_cast<cairn_seeded_kind>(kind), &out, &from));
    return drawn;
}

} // namespace

void register_seeded_draw(torch::Library &library) {
    library.def("draw_seeded(int kind, int[] size, Tensor seed) -> Tensor",
                torch::dispatch(c10::DispatchKey::PrivateUse1, draw_seeded));
}

NativeOps random_ops() {
    return {
        {"uniform_", uniform},
        {"normal_", normal},
        {"exponential_", exponential},
        {"random_ random_.to random_.from", integers},
        {"bernoulli_.float bernoulli_.Tensor", bernoulli},
        {"bernoulli.out", bernoulli_out},
        {"native_dropout", dropout},
        {"randperm.generator_out", permutation},
        {"multinomial multinomial.out", multinomial},
    };
}

} // namespace npu
