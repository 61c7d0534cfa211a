"""Keeps a float argument that has become a constant of a graph out of AOTAutograd's cache.

A changing float arrives as a tensor. If only some of its uses can take one, PyTorch fixes its value
in the others. The cache's key misses that, and would serve the graph for any later value.
"""

from torch._dynamo.exc import ShortenTraceback, TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext
from torch.utils._sympy.symbol import SymT, symbol_is_type


class _Restart(ShortenTraceback, TensorifyScalarRestartAnalysis):
    """Inductor lets the first kind through, and Dynamo acts on the second."""


def restart_if_any_is_fixed() -> None:
    """Dynamo then traces again with the float as a plain constant, which the key does hold."""
    context = TracingContext.try_get()
    shapes = context.fake_mode.shape_env if context and context.fake_mode else None
    fixed = {
        str(symbol)
        for guard in (shapes.guards if shapes else ())
        if guard.expr.is_Equality
        for symbol in guard.expr.free_symbols
        if symbol_is_type(symbol, SymT.FLOAT) and not TensorifyState.should_specialize(str(symbol))
    }
    for name in fixed:
        TensorifyState.specialize(name)
    if fixed:
        raise _Restart(first_useful_frame=None)
