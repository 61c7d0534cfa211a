/* Cairn: an accelerator runtime for CPUs. This header includes the whole public API.
 *
 * Unless a function says otherwise, it is safe from any thread, and a failure changes nothing. A
 * function that takes a stream queues its work there and may return before that work has run; its
 * arguments need not outlive the call. Outputs come first, and the caller allocates them. */
#ifndef CAIRN_CAIRN_H
#define CAIRN_CAIRN_H

#include "cairn/attention.h"
#include "cairn/convolution.h"
#include "cairn/dispatch.h"
#include "cairn/elementwise.h"
#include "cairn/graph.h"
#include "cairn/host.h"
#include "cairn/image.h"
#include "cairn/index.h"
#include "cairn/matmul.h"
#include "cairn/memory.h"
#include "cairn/model.h"
#include "cairn/nn.h"
#include "cairn/optim.h"
#include "cairn/placement.h"
#include "cairn/profile.h"
#include "cairn/quantized.h"
#include "cairn/random.h"
#include "cairn/recurrent.h"
#include "cairn/reduce.h"
#include "cairn/registry.h"
#include "cairn/runtime.h"
#include "cairn/status.h"
#include "cairn/stream.h"
#include "cairn/tensor.h"

#endif
