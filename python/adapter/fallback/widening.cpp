#include "fallback/widening.h"

#include "fallback/host_call.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/TypeProperties.h>

#include <algorithm>
#include <sstream>
#include <unordered_map>
#include <vector>

namespace npu {
namespace {

enum NarrowTypes : unsigned { kBools = 1, kHalves = 2, kBFloats = 4, kComplexHalves = 8 };

// PyTorch's Fourier transforms are composite, and refuse 16 bits on a device that they do not know.
// bfloat16 has no complex twin there, so its results stay wide, as CUDA's do.
constexpr unsigned kFourier = 16;

// The CPU's kernel takes 16-bit floats, but rounds a running sum to them after each addition.
constexpr unsigned kRunningSums = 32;

struct WidenedOps {
    const char *names; // separated by spaces; each stands for all its overloads, in place too
    unsigned types;
};

constexpr WidenedOps kWidenedOps[] = {
    {"abs", kBools},
    {"trace", kBools | kComplexHalves},
    {"acos acosh angle asin asinh atan atanh cos cosh cumprod div exp lerp log logaddexp pow prod "
     "rsqrt "
     "sigmoid sigmoid_backward sin sinh sqrt sum tan tanh tanh_backward",
     kComplexHalves},
    {"polygamma round rrelu_with_noise", kHalves},
    {"avg_pool3d avg_pool3d_backward multi_margin_loss multi_margin_loss_backward "
     "multilabel_margin_loss_forward multilabel_margin_loss_backward _upsample_bilinear2d_aa "
     "_upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward",
     kHalves | kBFloats},
    {"_standard_gamma _standard_gamma_grad _sample_dirichlet binomial", kHalves | kBFloats},
    {"index_add index_reduce _index_put_impl_ put_ scatter_reduce segment_reduce "
     "embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward "
     "unfold_backward col2im convolution _convolution convolution_backward "
     "fractional_max_pool2d_backward fractional_max_pool3d_backward "
     "grid_sampler_2d_backward grid_sampler_3d_backward",
     kHalves | kBFloats | kRunningSums},
    {"fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2 fft_rfftn "
     "fft_irfft fft_irfft2 fft_irfftn fft_hfft fft_hfft2 fft_hfftn fft_ihfft fft_ihfft2 fft_ihfftn "
     "stft istft",
     kHalves | kBFloats | kComplexHalves | kFourier},
};

// The table's entry for a qualified name, or 0.
unsigned widened_types(const std::string &name) {
    static const auto *by_name = [] {
        auto *all = new std::unordered_map<std::string, unsigned>();
        for (const auto &[names, types] : kWidenedOps) {
            std::istringstream words(names);
            for (std::string word; words >> word;)
                (*all)["aten::" + word] = (*all)["aten::" + word + "_"] = types;
        }
        return all;
    }();
    auto found = by_name->find(name);
    return found == by_name->end() ? 0 : found->second;
}

unsigned bit_for(at::ScalarType type) {
    switch (type) {
    case at::kBool:
        return kBools;
    case at::kHalf:
        return kHalves;
    case at::kBFloat16:
        return kBFloats;
    case at::kComplexHalf:
        return kComplexHalves;
    default:
        return 0;
    }
}

bool is_dtype(const c10::IValue &value, const c10::Argument &argument) {
    return argument.name() == "dtype" && value.isInt();
}

bool is_defined_tensor(const c10::IValue &value) {
    return value.isTensor() && value.toTensor().defined();
}

class WidenedCall {
public:
    WidenedCall(const c10::OperatorHandle &op, torch::jit::Stack &stack)
        : op_(op), stack_(stack), first_(stack.size() - op.schema().arguments().size()),
          types_(widened_types(op.schema().name())) {}

    bool is_needed() {
        if (types_ == 0 || ((types_ & kRunningSums) && !has_running_sums()))
            return false;
        at::native::ResultTypeState promoted;
        unsigned seen = 0;
        for (size_t i = first_; i < stack_.size(); i++) {
            const c10::IValue &value = stack_[i];
            if (is_dtype(value, argument(i))) {
                common_ = value.toScalarType();
            } else if (is_defined_tensor(value)) {
                seen |= bit_for(value.toTensor().scalar_type());
                if (!argument(i).is_out())
                    promoted = at::native::update_result_type_state(value.toTensor(), promoted);
            } else if (value.isComplexDouble()) {
                promoted = at::native::update_result_type_state(value.toScalar(), promoted);
            }
        }
        if (common_ == at::ScalarType::Undefined)
            common_ = at::native::result_type(promoted);
        return ((seen | bit_for(common_)) & types_) != 0;
    }

    void run(c10::function_ref<void()> kernel) {
        for (size_t i = first_; i < stack_.size(); i++)
            stack_[i] = widen(stack_[i], argument(i));
        kernel();
        for (const auto &[own, wide] : written_) {
            if (own.sym_sizes() != wide.sym_sizes())
                own.resize__symint(wide.sym_sizes());
            own.copy_(wide);
        }
        for (size_t i = first_; i < stack_.size(); i++)
            if (is_defined_tensor(stack_[i]))
                stack_[i] = narrow(stack_[i].toTensor());
    }

private:
    const c10::Argument &argument(size_t i) const { return op_.schema().arguments()[i - first_]; }

    // False for the forms that add nothing up, and for mixed dtypes, which the kernel must refuse.
    bool has_running_sums() const {
        std::optional<at::ScalarType> type;
        for (size_t i = first_; i < stack_.size(); i++) {
            const c10::IValue &value = stack_[i];
            const std::string &name = argument(i).name();
            bool must_be_set = name == "accumulate" ||
                               (name == "transposed" && !op_.schema().name().ends_with("backward"));
            if ((must_be_set && !value.toBool()) ||
                (name == "reduce" &&
                 (value.toStringView().ends_with("max") || value.toStringView().ends_with("min"))))
                return false;
            if (!is_defined_tensor(value) || !value.toTensor().is_floating_point())
                continue;
            if (type && *type != value.toTensor().scalar_type())
                return false;
            type = value.toTensor().scalar_type();
        }
        return true;
    }

    at::ScalarType wider(at::ScalarType type) const {
        if (type == at::kBool)
            return types_ & kBools ? at::kByte : type;
        return bit_for(type) ? c10::promoteTypes(type, at::kFloat) : type;
    }

    c10::IValue widen(const c10::IValue &value, const c10::Argument &given) {
        if (is_dtype(value, given))
            return wider(value.toScalarType());
        if (!is_defined_tensor(value))
            return value;
        const at::Tensor &own = value.toTensor();
        at::ScalarType type = wider(own.scalar_type());
        if (type == own.scalar_type())
            return own;
        at::Tensor wide =
            given.is_out() ? own.new_empty_symint(own.sym_sizes(), type) : own.to(type);
        if (given.alias_info() && given.alias_info()->isWrite())
            written_.emplace_back(own, wide);
        return wide;
    }

    at::Tensor narrow(const at::Tensor &result) const {
        for (const auto &[own, wide] : written_)
            if (wide.is_same(result))
                return own;
        bool stays_wide = (types_ & kFourier) && common_ == at::kBFloat16;
        bool is_argument =
            !op_.schema().returns().empty() && op_.schema().returns()[0].alias_info();
        if (wider(common_) == common_ || stays_wide || is_argument)
            return result;
        at::ScalarType real = c10::toRealValueType(common_);
        if (result.scalar_type() == wider(real))
            return result.to(real);
        return result.scalar_type() == at::kComplexFloat ? result.to(at::kComplexHalf) : result;
    }

    const c10::OperatorHandle &op_;
    torch::jit::Stack &stack_;
    size_t first_;
    unsigned types_;
    at::ScalarType common_ = at::ScalarType::Undefined;      // what the inputs promote to
    std::vector<std::pair<at::Tensor, at::Tensor>> written_; // an argument, and its wider copy
};

void widen_if_needed(const c10::OperatorHandle &op, torch::jit::Stack *stack,
                     c10::function_ref<void()> kernel) {
    WidenedCall call(op, *stack);
    if (call.is_needed())
        call.run(kernel);
    else
        kernel();
}

// Autograd follows the conversions, as it does the ops that the kernel is made of.
void widen_composite(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    widen_if_needed(op, stack, [&] {
        op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    });
}

} // namespace

void widen_or_host_call(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    widen_if_needed(op, stack, [&] { host_call(op, stack); });
}

void register_widening(torch::Library &library, torch::Library &autograd) {
    using c10::DispatchKey;
    for (const c10::OperatorName &name : c10::Dispatcher::singleton().getAllOpNames()) {
        unsigned types = widened_types(name.name);
        std::optional<c10::OperatorHandle> op =
            types ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt;
        if (!op || op->hasKernelForDispatchKey(DispatchKey::PrivateUse1))
            continue;
        std::string full = c10::toString(name);
        if (types & kFourier) {
            if (op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
                for (torch::Library *level : {&library, &autograd})
                    level->impl(full.c_str(),
                                torch::CppFunction::makeFromBoxedFunction<&widen_composite>());
            continue;
        }
        // Overloads of this kind allocate their result on the device, and call the out= one.
        bool delegates =
            op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
        if (op->hasKernelForDispatchKey(DispatchKey::CPU) && !delegates)
            library.impl(full.c_str(),
                         torch::CppFunction::makeFromBoxedFunction<&widen_or_host_call>());
    }
}

} // namespace npu
