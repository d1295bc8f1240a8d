"""Reverse mode, as users see it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from nbdiff.autodiff.explain import explain
from nbdiff.autodiff.recording import Recording
from nbdiff.core.aliasing import make_sources
from nbdiff.core.errors import TracingError
from nbdiff.core.interrupts import Exit
from nbdiff.core.op import Gradients
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, value_of
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import unit, zeros
from nbdiff.transforms import jacobians
from nbdiff.transforms.trees import tensors_of, unconnected, vectors_for


def _note_steering() -> None:
    for recorder in current().stack():
        recorder.steerings += 1


class GradientTape:
    """Records ops on watched tensors, so that `gradient` can run them backwards.

    Trainable Variables are watched when they are read, unless `watch_accessed_variables` is False.
    A tape answers once, and frees what it saved as it does, unless it is `persistent`.
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._recording = Recording((), persistent, watch_accessed_variables)

    def __enter__(self) -> Self:
        self._recording.__enter__()
        return self

    __exit__ = Exit("_recording")

    def watch(self, tensors: Any) -> None:
        """Follow these tensors from now on. Integer ones have no gradient."""
        handles = tensors_of(tensors, "what a tape watches")[0]
        make_sources(handles)
        self._steered("watch").watch(handles)

    def watched_variables(self) -> tuple[Variable, ...]:
        """The Variables that the tape watches, in the order in which it met them."""
        return self._recording.variables()

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Leave the ops in this block off the tape."""
        recording = self._steered("stop_recording")
        paused = recording.paused
        recording.pause(True)
        try:
            yield
        finally:
            recording.pause(paused)
            _note_steering()

    def reset(self) -> None:
        """Forget all that was watched and recorded."""
        self._steered("reset").reset()

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: str = "none"
    ) -> Any:
        """The gradient of the sum of `target`, weighted by `output_gradients`, in the structure of `sources`.

        It is None, or zeros if so asked, for a source that the target is not connected to. `explain` says why.
        """
        recording, wants_zeros = self._recording, unconnected(unconnected_gradients)
        if target is None:
            raise TypeError("the target of a gradient is None. Did a function not return its result?")
        (targets, layout), (handles, structure) = tensors_of(target, "a target"), tensors_of(sources, "a source")
        seeds: Gradients = [None] * len(targets)
        if output_gradients is not None:
            seeds = vectors_for(layout, output_gradients, [x.spec for x in targets], "output gradient")
        if any(x.spec.is_complex and seed is None for x, seed in zip(targets, seeds)):
            raise TypeError("a complex target needs `output_gradients`. Or take its real part, or its abs.")
        seeds = [unit(x.spec) if seed is None else seed for x, seed in zip(targets, seeds)]
        targets = [self._value_of(x) for x in targets]
        recording.begin_answer(handles)
        gradients = recording.backward(targets, seeds, handles, release=not recording.persistent, sparse=True)
        if wants_zeros:
            gradients = [zeros(x.spec) if g is None else g for x, g in zip(handles, gradients)]
        return structure.unflatten(gradients)

    def jacobian(self, target: Tensor, sources: Any, unconnected_gradients: str = "none") -> Any:
        """The derivative of each element of `target`, with shape `target.shape + source.shape`."""
        return self._jacobian(target, sources, unconnected_gradients, per_example=False)

    def batch_jacobian(self, target: Tensor, source: Tensor, unconnected_gradients: str = "none") -> Any:
        """The Jacobian of each `target[i]` by `source[i]`, where examples do not depend on each other."""
        return self._jacobian(target, source, unconnected_gradients, per_example=True)

    def explain(self, target: Any, source: Tensor) -> str:
        """Why the gradient of `target` by `source` is None, or that it is not."""
        if len(sources := tensors_of(source, "a source")[0]) != 1:
            raise TypeError(f"explain takes one source, not {len(sources)}")
        return explain(self._recording, tensors_of(target, "a target")[0], sources[0])

    def _jacobian(self, target: Tensor, sources: Any, unconnected_gradients: str, per_example: bool) -> Any:
        wants_zeros, (handles, structure) = unconnected(unconnected_gradients), tensors_of(sources, "a source")
        if not isinstance(target, Tensor):
            raise TypeError(f"the target of a Jacobian must be one Tensor, not {type(target).__name__}")
        blocks = jacobians.of_recording(self._recording, self._value_of(target), handles, wants_zeros, per_example)
        return structure.unflatten(blocks)

    def _value_of(self, target: Tensor) -> Tensor:
        """A watched Variable is connected to itself, even if no op read it."""
        if not isinstance(target, Variable):
            return target
        value = value_of(target)
        if watched := self._recording.watched.get(id(target)):
            self._recording.track(watched, value)
        return value

    def _steered(self, method: str) -> Recording:
        if self._recording.is_open and self._recording.tracer is not current().tracer:
            raise TracingError(
                f"{method}() was called inside a traced function, on a tape that is open outside it. "
                "That tape sees the function as one op. Call it outside, or use nd.stop_gradient."
            )
        _note_steering()
        return self._recording
