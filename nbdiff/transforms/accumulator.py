"""Forward mode, as users see it."""

from __future__ import annotations

from typing import Any, Self

from nbdiff.autodiff.tangents import Tangents
from nbdiff.core.aliasing import make_sources
from nbdiff.core.interrupts import Exit
from nbdiff.kernels.toolkit.rule_helpers import zeros
from nbdiff.transforms.trees import tensors_of, unconnected, vectors_for


class ForwardAccumulator:
    """Carries tangents along with the ops that run while it is open. It may be entered more than once."""

    def __init__(self, primals: Any, tangents: Any) -> None:
        handles, structure = tensors_of(primals, "a primal")
        make_sources(handles)
        self._tangents = Tangents(handles, vectors_for(structure, tangents, [x.spec for x in handles], "tangent"))

    def __enter__(self) -> Self:
        self._tangents.__enter__()
        return self

    __exit__ = Exit("_tangents")

    def jvp(self, y: Any, unconnected_gradients: str = "none") -> Any:
        """The tangent of each tensor in `y`: None, or zeros if so asked, where it does not depend on the primals."""
        wants_zeros, (handles, structure) = unconnected(unconnected_gradients), tensors_of(y, "what jvp is asked for")
        found = map(self._tangents.of, handles)
        return structure.unflatten([zeros(x.spec) if t is None and wants_zeros else t for x, t in zip(handles, found)])
