"""Functions of many ops that run as one program when they are eager and large. So do their derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from nbdiff.core import hooks
from nbdiff.core.graph import Graph
from nbdiff.core.recorder import current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, operand
from nbdiff.core.tracer import trace
from nbdiff.tuning import FUSED_SHAPES, FUSED_SIZE

Composite = TypeVar("Composite", bound=Callable[..., Any])


def in_one_pass(function: Composite) -> Composite:
    """For a function whose cost follows the size of its first operand. It returns a tensor, or a tuple of several.

    Keywords select a graph. A number that depends on a shape should be an operand, so that all shapes share their code.
    """

    @functools.lru_cache(FUSED_SHAPES)
    def traced(specs: tuple[Spec, ...], **settings: Hashable) -> Graph:
        def results(*operands: Tensor) -> tuple[Tensor, ...]:
            found = function(*operands, **settings)
            return found if isinstance(found, tuple) else (found,)

        return trace(results, specs)

    @functools.wraps(function)
    def run(*given: Any, **settings: Hashable) -> Any:
        if given[0].size < FUSED_SIZE or current().tracer or current().inspecting:
            return function(*given, **settings)
        operands = [operand(x) for x in given]
        graph = traced(tuple([x.spec.traced for x in operands]), **settings)
        results = hooks.fused_call(function.__name__.strip("_"))(*operands, graph=graph)
        return results if len(results) > 1 else results[0]

    return cast(Composite, run)
