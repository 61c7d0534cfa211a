#include "device/waits.h"

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace npu {
namespace {

// A handler's exception stays with this thread until `raise` takes it.
bool has_a_signal_handler_raised() {
    pybind11::gil_scoped_acquire gil;
    return PyErr_CheckSignals() != 0;
}

// Python runs its handlers on the main thread alone.
bool may_take_signals() {
    thread_local const bool is_main = gettid() == getpid();
    return is_main && Py_IsInitialized();
}

} // namespace

// This uses no RAII guard: at shutdown, taking the GIL unwinds a daemon thread, and unwinding out
// of a destructor aborts the process.
void without_gil(c10::function_ref<void()> call) {
    if (!PyGILState_Check() || !Py_IsInitialized())
        return call();
    PyThreadState *state = PyEval_SaveThread();
    std::exception_ptr failure;
    try {
        call();
    } catch (const std::exception &) {
        failure = std::current_exception();
    }
    PyEval_RestoreThread(state);
    if (failure)
        std::rethrow_exception(failure);
}

cairn_status status_of_wait(c10::function_ref<cairn_status()> call) {
    cairn_status status = CAIRN_OK;
    cairn_interrupt_check previous =
        cairn_set_interrupt_check(may_take_signals() ? has_a_signal_handler_raised : nullptr);
    without_gil([&] { status = call(); });
    cairn_set_interrupt_check(previous);
    return status;
}

void wait_until(c10::function_ref<bool(std::chrono::milliseconds)> is_over) {
    constexpr std::chrono::milliseconds kSignalPeriod{50};
    wait_for([&] {
        while (!is_over(kSignalPeriod))
            if (may_take_signals() && has_a_signal_handler_raised())
                return CAIRN_INTERRUPTED;
        return CAIRN_OK;
    });
}

void destroy_graph(cairn_graph *graph) {
    if (Py_IsInitialized())
        without_gil([graph] { cairn_graph_destroy(graph); });
}

} // namespace npu
