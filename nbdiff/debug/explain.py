"""A look at what `jit` makes of a function."""

from collections.abc import Callable

from nbdiff.compiler.dump import dump
from nbdiff.compiler.executable import Schedule
from nbdiff.core.recorder import EAGER, under
from nbdiff.transforms.jit.function import Trace
from nbdiff.transforms.jit.signature import Signature
from nbdiff.transforms.wrappers import as_function


def explain_jit(f: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    """Print the graph of `jit(f)` for these arguments, its fused loops and its buffers. The program does not run.

    The text is for people, and its form may change.
    """
    with under(EAGER):
        trace = Trace(as_function(f), Signature(args, kwargs, originals=True), created_are_local=False)
    print(dump(Schedule(trace.graph, trace.graph.input_specs, len(trace.written))))
