"""What a trace assumes about the world outside its function."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from nbdiff.core.errors import name_of, warn
from nbdiff.core.graph import Var
from nbdiff.core.recorder import STALE, Observer
from nbdiff.core.tensor import Tensor
from nbdiff.runtime import objects
from nbdiff.runtime.ir import Value
from nbdiff.transforms.jit.reach import Link, links_from

WATCHED_BYTES = 32 << 10  # a captured ndarray up to this size is compared whole at each call
WATCHED_SAMPLE = 128  # so many elements of a larger one are


def _same(a: object, b: object) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return a == b if type(a) in (int, str) else isinstance(a, float | complex) and repr(a) == repr(b)


def _is_traced(value: object) -> bool:
    return type(value) is Tensor and type(value.payload) is Var


def _is_known_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | float | complex) and not _is_traced(value)


def _sample(array: np.ndarray) -> np.ndarray:
    """A view of elements from all over an array."""
    if array.nbytes <= WATCHED_BYTES:
        return array
    if array.flags.forc:
        step = array.size // WATCHED_SAMPLE
        while math.gcd(step, array.size) > 1:  # so that it does not keep to a few columns
            step += 1
        return array.ravel("K")[::step]
    count = math.ceil(WATCHED_SAMPLE ** (1 / array.ndim))
    return array[tuple(slice(None, None, math.ceil(extent / count)) for extent in array.shape)]


def _comparer(array: np.ndarray) -> Callable[[], bool]:
    """A function that tells whether an array still holds what it does now."""
    part = _sample(array.view(np.ndarray))
    if part.flags.forc:
        return partial(part.tobytes("A").startswith, part.ravel("K").data)  # which compares without a copy
    content = part.tobytes()
    return lambda: part.tobytes() == content


def _comparers(values: Iterable[object]) -> dict[int, Callable[[], bool]]:
    return {id(x): _comparer(x) for x in values if isinstance(x, np.ndarray) and x.dtype.kind in "biufc"}


def _leading_to(links: Sequence[Link], used: Iterable[object]) -> list[Link]:
    """The links that the code names, and those on the way to something that the trace has used."""
    targets = set(map(id, used))
    for link in reversed(links):
        if id(link.value) in targets:
            targets.add(id(link.holder))
    return [link for link in links if link.is_named or id(link.value) in targets]


def _has_grown(link: Link) -> bool:
    """Whether this is the length of a list that the function appends to."""
    return type(link.holder) is list and link.observe == link.holder.__len__ and link.value != len(link.holder)


class Guards:
    """Made before `f` is traced, and settled afterwards."""

    __slots__ = ("__dict__", "_expected")

    def __init__(self, f: object, static_arguments: Sequence[object]) -> None:
        self._function = name_of(f)
        self._reached = links_from([f, *static_arguments])
        named = [link.value for link in self._reached if link.is_named]
        self._arrays = _comparers(named)
        self._generators = [x for x in named if isinstance(x, np.random.Generator | np.random.RandomState)]
        self._random_states = pickle.dumps(self._generators)
        self._expected: Sequence[tuple[Observer, object]] = ()

    def settle(self, dependencies: Sequence[Observer], used: Sequence[object], is_kept: bool) -> None:
        """Expect what is so now. What the function itself rebinds is left out if it is, say, a counter.

        A trace that changes a flag or an ndarray, or replaces an array with a traced one, serves only this call.
        """
        expected: list[tuple[Observer, object]] = []
        links = _leading_to(self._reached, used)
        logs = {id(link.holder) for link in links if _has_grown(link)}
        for before, observe, *_ in (link for link in links if id(link.holder) not in logs):
            if observe and _same(now := _observed(observe), before):
                expected.append((observe, now))
            elif observe and (isinstance(before, bool | None) or (_is_traced(now) and _is_known_array(before))):
                expected.append((lambda: STALE, None))
        for observe in dependencies:
            expected.append((observe, None if (now := observe()) is STALE else now))
        self._arrays = _comparers(used) | self._arrays
        self._expected = (*expected, *[(is_unchanged, True) for is_unchanged in self._arrays.values()])
        if is_kept and pickle.dumps(self._generators) != self._random_states:
            warn(
                f"{self._function} draws from a NumPy generator, so under jit every call gets the same numbers. "
                "Use nd.random.default_rng, or pass the numbers in."
            )
        del self._reached, self._generators

    def hold(self) -> bool:
        try:
            for observe, value in self._expected:
                if observe() is not value and not _same(observe(), value):
                    return False
        except (ValueError, IndexError):  # a closure's name was deleted, or a list has shrunk
            return False
        return True

    def is_outdated(self) -> bool:
        """Whether an ndarray has been changed. The trace holds a copy of it, which is unlikely to serve again."""
        return not all(is_unchanged() for is_unchanged in self._arrays.values())


def write_hold(py: objects.Frame, guards: Value) -> Value:
    """`guards.hold()` as native code, which asks Python only if an observer does not give the very same object."""
    f, expected = py.f, py.items(py.get(guards, "_expected", Guards))
    holds = f.cell(True, "i1")
    with f.count(0, expected.count) as i, f.when(holds.get()):
        observe, value = py.unpack(py.items(py.item(expected, i)), 2)
        holds.set(py.call(observe, catching=(ValueError, IndexError)) == value)
    with f.when(~holds.get()):
        holds.set(py.is_(py.call_method(guards, "hold"), True))
    return holds.get()


def _observed(observe: Observer) -> object:
    try:
        return observe()
    except (ValueError, IndexError):
        return STALE
