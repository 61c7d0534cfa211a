#include "ops/autocast.h"

#include <ATen/autocast_mode.h>

namespace npu {

void register_autocast(torch::Library &library, torch::Library &fallback) {
    // PyTorch's macros need this name, and those of its own namespaces.
    torch::Library &m = library;
    using namespace at;
    using namespace at::autocast;
    fallback.fallback(torch::CppFunction::makeFallthrough());
#define LOWER_PRECISION(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FLOAT32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define FLOAT32_UNLESS_GIVEN(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
#define RECURRENT(name) LOWER_PRECISION(name, input) LOWER_PRECISION(name, data)
    AT_FORALL_LOWER_PRECISION_FP(LOWER_PRECISION);
    RECURRENT(lstm);
    RECURRENT(gru);
    RECURRENT(rnn_tanh);
    RECURRENT(rnn_relu);
    AT_FORALL_FP32(FLOAT32);
    AT_FORALL_FP32_SET_OPT_DTYPE(FLOAT32_UNLESS_GIVEN);
    AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE);
    AT_FORALL_PROMOTE(WIDEST);
}

} // namespace npu
