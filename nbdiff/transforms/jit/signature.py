"""How `jit` reads a call: which arguments are live, and which select a trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import numpy as np
import optree
from optree import PyTreeSpec

from nbdiff.autodiff.slices import IndexedSlices
from nbdiff.core.aliasing import freeze, lineage, viewed_variable
from nbdiff.core.foreign import takes_precedence
from nbdiff.core.graph import Var
from nbdiff.core.spec import Spec, array_spec
from nbdiff.core.tensor import WEAK_FLOAT, Tensor, operand, snapshot
from nbdiff.core.variable import Variable
from nbdiff.runtime import objects
from nbdiff.runtime.ir import Value
from nbdiff.transforms import structures
from nbdiff.transforms.jit.stand_ins import StandIn, digest_of, means_more

# In the trees that cross a jit boundary, sparse gradients stay sparse.
optree.register_pytree_node(
    IndexedSlices,
    lambda slices: ((slices.values, slices.indices), slices.dense_shape),
    lambda shape, parts: IndexedSlices(parts[0], parts[1], shape),
    namespace=structures.ORDERED,
)


def _is_setting(node: object) -> bool:
    """A dataclass that can be hashed selects a trace, so Python code can still branch on its floats."""
    if type(node) not in structures.adopted_dataclasses:
        return False
    try:
        hash(node)
    except TypeError:
        return False
    return not any(isinstance(x, Tensor) and type(x.payload) is Var for x in structures.flatten(node)[0])


def flatten(tree: object) -> tuple[list[Any], PyTreeSpec]:
    if not structures.adopted_dataclasses:  # then the test of each node can be spared
        found = structures.flatten(tree, namespace=structures.ORDERED)
        if not structures.adopted_dataclasses:
            return found
    return structures.flatten(tree, _is_setting, namespace=structures.ORDERED)


class _Same:
    """A key that matches only this very object."""

    __slots__ = ("thing",)

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.thing is self.thing


def is_live(leaf: Any) -> bool:
    """Whether a leaf's value is passed at each call, as opposed to selecting a trace."""
    if isinstance(leaf, Tensor):
        return not isinstance(leaf, Variable)
    is_array = hasattr(leaf, "__array__") and not isinstance(leaf, type | str)
    return is_array or isinstance(leaf, float | complex)


def _static_key(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Same(leaf)
    if isinstance(leaf, slice):
        return slice, *map(_static_key, (leaf.start, leaf.stop, leaf.step))
    if type(leaf).__hash__ is None:
        raise TypeError(
            f"jit cannot take an argument of type {type(leaf).__name__}: it is no array, and is not hashable. "
            "Hold arrays in a tuple, a list, a dict, a NamedTuple, a dataclass or an nd.nn.Module."
        )
    return type(leaf), leaf


def _needs_original(leaf: object, always: bool) -> bool:
    return means_more(leaf) and (always or isinstance(leaf, np.matrix) or takes_precedence(type(leaf)))


class Signature:
    """One call's arguments, split into live values and a key.

    A view of a Variable is a live value, unless it must see assignments and so is taken by reference.
    With `originals`, objects such as pandas columns select a trace by their content, and are passed as they are.
    """

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], views_by_reference: bool = False, originals: bool = False
    ) -> None:
        self.leaves, self.structure = flatten((args, kwargs))
        self.live: list[Tensor] = []
        self.specs: list[Spec] = []
        self.places: list[int | None] = []  # of each leaf among the live values
        self.viewed: list[Tensor] = []  # the Variables that arguments are views of
        seen: dict[int, int] = {}  # a Tensor that is passed twice is one tensor inside too, as a tape can tell
        parts: list[Any] = []
        for leaf in self.leaves:
            place, value = None, leaf
            if type(leaf) is not Tensor and not is_live(leaf):
                parts.append(_static_key(leaf))
            elif type(leaf) is not Tensor and _needs_original(leaf, originals):
                parts.append((type(leaf), digest_of(leaf)))
            elif views_by_reference and viewed_variable(leaf) is not None:
                variable, plans = lineage(leaf)
                parts.append((_Same(variable), *plans))
            elif (place := seen.get(id(leaf))) is not None:
                parts.append(place)
            else:
                place = len(self.live)
                if isinstance(leaf, Tensor):
                    seen[id(leaf)] = place
                if type(leaf) is not Tensor:
                    value = operand(leaf, borrow=True)
                    if (viewed := viewed_variable(leaf)) is not None:
                        self.viewed.append(viewed)
                spec = value.spec if value.spec.contiguous else value.spec.dense
                parts.append(spec if type(leaf) is Tensor or not means_more(leaf) else (type(leaf), spec))
                self.live.append(value)
                self.specs.append(spec)
            self.places.append(place)
        is_flat = not kwargs and len(args) == len(parts) and all(map(is_, self.leaves, args))
        self.key = tuple(parts) if is_flat else (*parts, self.structure)

    @property
    def static(self) -> list[object]:
        return [leaf for leaf, place in zip(self.leaves, self.places) if place is None]

    def call(self, f: Callable[..., Any], live: Sequence[Tensor]) -> Any:
        """Call `f` with these values for the live arguments."""
        given = [freeze(snapshot(x), "it is an argument of a jit function; write to a copy") for x in live]
        leaves = [leaf if place is None else given[place] for leaf, place in zip(self.leaves, self.places)]
        for i, (leaf, place) in enumerate(zip(self.leaves, self.places)):
            if place is not None and (type(leaf) is StandIn or means_more(leaf)):
                leaves[i] = StandIn(given[place].payload, given[place].spec, given[place].serial)
        args, kwargs = self.structure.unflatten(leaves)
        return f(*args, **kwargs)


def write_plain_signature(
    py: objects.Frame, args: objects.Objects, give_up: Callable[[], None]
) -> tuple[Value, objects.Objects]:
    """`Signature.key` and the live arguments as native code, for tensors, arrays, numbers and strings."""
    f = py.f
    live, count = f.allocate(f"[{objects.FEW} x ptr]"), f.cell(0)
    with f.when(args.count > objects.FEW):
        give_up()

    def part(x: Value) -> Value:
        found = f.cell(0, "ptr")
        with f.when(py.has_type(x, Tensor)):
            with f.count(0, count.get()) as i, f.when(f.field(live, i, "ptr") == x):
                give_up()
            found.set(py.get(x, "spec", Tensor))
        with f.when(py.has_type(x, np.ndarray)):
            found.set(py.call(py.constant(array_spec), *(py.get(x, name) for name in ("shape", "dtype", "strides"))))
        with f.when(py.has_type(x, float)):
            found.set(py.constant(WEAK_FLOAT))
        with f.when(found.get() != 0) as otherwise:
            f.store(x, f.at(live, count.get()))
            count.set(count.get() + 1)
            otherwise()
            with f.when(~(py.has_type(x, int) | py.has_type(x, bool) | py.has_type(x, str))):
                give_up()
            found.set(py.pack(py.join(py.type_of(x), x)))
        return found.get()

    return py.pack(args, part), objects.Objects(live, count.get())
