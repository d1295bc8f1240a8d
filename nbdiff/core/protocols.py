"""What the compiler may ask of an op, by family.

`kernels/` implements these classes and `compiler/` has one lowering for each, so neither imports the other, and mypy
checks both sides. A family's docstring names the parameters that its ops take.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from nbdiff.core.graph import Graph
from nbdiff.core.op import Mask, Op, Params, Plan
from nbdiff.core.spec import DType, Shape, Spec

if TYPE_CHECKING:
    from numba.types import Type

    from nbdiff.runtime.abi import Dispatcher


class ScalarFunction(Protocol):
    """What a loop can call for each element."""

    kernel: Dispatcher
    cost: int  # roughly, in vector instructions


@dataclass(eq=False)
class Check:
    """A condition on an elementwise op's operands, for the dtype kinds in `kinds`. Where it fails, the op raises."""

    kernel: Dispatcher
    kinds: str
    exception: type[Exception]
    message: str
    cost: int = 1

    def error(self, detail: int | None) -> Exception:
        return self.exception(self.message)


class DTypes(NamedTuple):
    """What a scalar kernel takes and returns, after promotion."""

    operands: Sequence[DType]
    result: DType


class ElementwiseOp(Op, ABC):
    """Maps a scalar kernel over broadcast operands."""

    elementwise = True
    kernel: Dispatcher
    cost: int
    short_cut: Dispatcher | None = None  # a quicker kernel, which gives the same unless it gives NaN
    only_casts = False  # the promotion is all that it does, so no kernel need be called

    @abstractmethod
    def dtypes(self, *specs: Spec, **params: object) -> DTypes: ...

    @abstractmethod
    def check_for(self, dtypes: Sequence[DType]) -> Check | None: ...


class PartOp(ElementwiseOp):
    """The real or the imaginary part. Besides `PairOp`, it is the only complex arithmetic that `simplify` leaves."""

    part: int  # 0 or 1


class PairOp(ElementwiseOp):
    """The complex number with two given parts."""


class MapOp(Op):
    """The outputs of `graph`, whose ops are real, elementwise and cannot fail. All its arrays have one shape."""

    multiple = True


class ReductionOp(Op, ABC):
    """Folds an associative scalar kernel over `axes`, which stay with extent 1 if `keepdims`."""

    kernel: Dispatcher
    cost: int

    @abstractmethod
    def identity(self, dtype: DType) -> float: ...

    @abstractmethod
    def accumulator(self, dtype: DType) -> DType:
        """The dtype of the running total."""


class Position(NamedTuple):
    """Where an operand's axis is for an element of a view: `offset`, plus `step` times the view's index on `axis`."""

    offset: int = 0
    axis: int | None = None  # None if the position is fixed
    step: int = 1


class ViewOp(Op, ABC):
    """Shows elements of its operand through an affine map of the index."""

    @abstractmethod
    def positions(self, shape: Shape, /, *_: Any, **params: Any) -> list[Position]:
        """One for each axis of an operand of this shape."""


class ReshapeOp(Op):
    """The same elements in C order, in another `shape`."""


class BarrierOp(Op):
    """A copy that the compiler does not see through."""


class IotaOp(Op):
    """`arange(size)`."""


class ConcatenateOp(Op):
    """Joins its operands along `axis`."""


class MatmulOp(Op):
    """NumPy's `matmul`."""


NEST_LEVELS = 3
Nest = tuple[tuple[int, int], ...]  # up to so many loops, as extents and strides, with the innermost last


class NestedProductOp(Op):
    """From `(x, right)`, a batch of products whose left operands are picked from the elements of `x` in C order.

    Their rows and columns are the nests `rows` and `depth`, and they are `strides` apart along the batch axes of
    `right`. Only `simplify` makes this op, so it has no rules.
    """


class Sweep(NamedTuple):
    """Along one axis, tap `t` of position `i` meets pixel `(i * stride + t * dilation - padding) / spread`, if any."""

    extent: int  # of the image
    positions: int
    size: int  # of the kernel
    stride: int
    dilation: int
    padding: int
    spread: int
    part: int  # so many taps are summed, and the next ones give another result

    @property
    def parts(self) -> int:
        return -(-self.size // self.part)

    @property
    def steps(self) -> tuple[int, int]:
        """From a tap that meets a pixel to the next one that does, and from the one's pixel to the other's."""
        common = math.gcd(self.spread, self.dilation)
        return self.spread // common, self.dilation // common


class NarrowOp(Op):
    """From `(images, kernel)`, sums over two `sweeps` of pixels times taps. Only `simplify` makes this op.

    The channels fill a vector at least, and come in groups of `group`, which divides it. `kernel[:, :, k, c]` leads
    from channel c to filter k of its group. If `apart`, each image has a kernel, which is by filters as the image is by
    channels, and the result is by `k` and `c`. Its axes are the images, the sweeps' parts, their positions, k and c.
    """


Matrix = tuple[tuple[float, ...], ...]


class SandwichOp(Op):
    """`matrix @ x @ matrix.T` over the first two axes, for a small constant matrix. Only `simplify` makes this op.

    With `from_image` or `to_image`, the operand or the result is channels-last images, and those axes span a tile.
    """

    step = 2  # from one tile to the next

    def tiles(self, image: Shape, side: int) -> Shape:
        """The other axes: images, rows and columns of tiles, and channels."""
        return image[0], *((extent - side) // self.step + 1 for extent in image[1:3]), image[3]


class GatherOp(Op):
    """From `(table, *indices)`, picks `table[:, ..., :, *indices]`, where the indices start at `axis`."""


class UpdateOp(Op, ABC):
    """From `(base, values, ...)`, a copy of `base` in which a part is changed by `values`, which broadcast to it."""

    updates = True
    reduction: ReductionOp | None  # combines the old elements with the new; without one, they are replaced

    @abstractmethod
    def part_shape(self, *specs: Any, **params: Any) -> Shape: ...


class ScatterOp(UpdateOp):
    """Its part is what a `GatherOp` picks with the further operands as indices."""


class WindowUpdateOp(UpdateOp):
    """Its part is a view."""

    @abstractmethod
    def positions(self, shape: Shape, /, *_: Any, **params: Any) -> list[Position]:
        """As for a `ViewOp`."""


class KernelOp(Op, ABC):
    """Calls `kernel(*inputs, *outputs, *integers)` on the trailing axes of its arrays. The others form a batch."""

    foreign = False  # the kernel is a user's, so its cost is unknown and its code is never cached
    error: Callable[[int | None], Exception] | None = None  # gives its exception, if Numba has not raised that

    @abstractmethod
    def core_ranks(self, specs: Sequence[Spec], params: Params) -> Sequence[int]:
        """How many trailing axes of each input the kernel sees."""

    @abstractmethod
    def batch_shape(self, specs: Sequence[Spec], params: Params) -> Shape: ...

    @abstractmethod
    def integers(self, params: Params) -> list[int]: ...

    def shares(self, specs: Sequence[Spec], params: Params) -> int:
        """If not 0, the kernel is called so often on the whole arrays. It then takes first `[its number, shares]`."""
        return 0

    @abstractmethod
    def kernel_for(self, specs: Sequence[Spec]) -> Dispatcher: ...

    def address(self, specs: Sequence[Spec], argument_types: tuple[Type, ...], load: Callable[..., int]) -> int:
        """Of the kernel's native code. `load(kernel, argument_types)` is the compiler's way, through the cache."""
        return load(self.kernel_for(specs), argument_types)


class RegionOp(Op, ABC):
    """Holds graphs among its parameters."""

    multiple = specialised = True

    @abstractmethod
    def inner_graphs(self, plan: Plan, varies: Mask) -> list[tuple[Graph, Mask]]:
        """Each graph, with which of its inputs depend on the operands that vary."""


class CondOp(RegionOp):
    """From `(predicate, *inputs)`, `branches[0](*inputs) if predicate else branches[1](*inputs)`."""


class ScanOp(RegionOp):
    """Runs `body` `length` times, backwards if `reverse`.

    The operands are so many `carries`, so many `scanned` sequences, and then constants. The body takes the same, with
    one row of each sequence, and gives new carries and then rows, which the op stacks.
    """


class WhileOp(RegionOp):
    """From `(*carries, *constants)`, replaces the carries with the results of `body` for as long as `test` holds."""


class WhileVjpOp(RegionOp):
    """Runs a `WhileOp`'s `test` and `step`, and then `back` for each iteration in reverse.

    The operands are the loop's, and then the first totals; the other totals start at zero. `step` is the loop's
    `body` with some more results. `back` maps an iteration's inputs, the totals and those results to new totals.
    """
