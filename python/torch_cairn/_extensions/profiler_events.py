"""A profiler's table sorts by `self_cuda_time_total` and its kin. These are the same for npu."""

from operator import attrgetter

from torch.autograd.profiler_util import FunctionEvent, FunctionEventAvg

_FIGURES = (
    "{}_time",
    "{}_time_total",
    "self_{}_time_total",
    "{}_memory_usage",
    "self_{}_memory_usage",
)


def name_figures() -> None:
    for kind in (FunctionEvent, FunctionEventAvg):
        for figure in _FIGURES:
            setattr(kind, figure.format("npu"), property(attrgetter(figure.format("device"))))
