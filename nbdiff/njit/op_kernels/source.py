"""Numba source for array code, built line by line. Dtypes and ranks are known here, and extents are expressions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from nbdiff.core.spec import DType
from nbdiff.njit.generated import scalar_type, tuple_of

Expressions = Sequence[str]  # a shape or an index


class Value(NamedTuple):
    """A variable that holds an array or, if it has no axes, a scalar."""

    name: str
    dtype: DType
    ndim: int

    @property
    def shape(self) -> list[str]:
        return [f"{self.name}.shape[{axis}]" for axis in range(self.ndim)]

    def at(self, index: Expressions) -> str:
        return f"{self.name}[{tuple_of(index)}]" if index else self.name

    def spread(self, index: Expressions, core_rank: int = 0) -> list[str]:
        """The index into this array's leading axes, when those are broadcast to the shape that `index` runs over."""
        count = self.ndim - core_rank
        return [f"{i} * ({n} != 1)" for i, n in zip(index[len(index) - count :], self.shape)]


class Buffer(Value):
    """An array that is being filled. Even without axes it is no scalar."""

    def at(self, index: Expressions) -> str:
        return f"{self.name}[{tuple_of(index)}]"

    def part(self, index: Expressions) -> str:
        """A view, for a kernel to write to."""
        if index and len(index) == self.ndim:  # Numba would give a scalar
            return f"{self.name}[{', '.join(index)} : {index[-1]} + 1].reshape(())"
        return super().at(index)

    @property
    def value(self) -> Value:
        return Value(self.name if self.ndim else self.at([]), self.dtype, self.ndim)


class Source:
    def __init__(self, namespace: dict[str, object] | None = None, count: int = 0) -> None:
        self.lines: list[str] = []
        self.namespace = {} if namespace is None else namespace
        self.count, self._depth = count, 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def let(self, expression: str) -> str:
        self.line(f"{(name := self.fresh())} = {expression}")
        return name

    def refer(self, thing: object) -> str:
        """The name of a function or a constant."""
        name = next((name for name, known in self.namespace.items() if known is thing), f"k{len(self.namespace)}")
        self.namespace[name] = thing
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def loops(self, shape: Expressions, backwards: bool = False) -> Iterator[list[str]]:
        index = [self.fresh() for _ in shape]
        with ExitStack() as nest:
            for i, n in zip(index, shape):
                nest.enter_context(self.block(f"for {i} in range({f'{n} - 1, -1, -1' if backwards else n}):"))
            yield index

    def fail(self, exception: type[Exception], message: str) -> None:
        self.line(f"raise {self.refer(exception)}({message!r})")

    def require(self, conditions: Expressions, message: str, exception: type[Exception] = ValueError) -> None:
        if conditions:
            with self.block(f"if not ({' and '.join(conditions)}):"):
                self.fail(exception, message)

    def require_shape(self, found: Expressions, expected: Expressions, message: str) -> None:
        if len(found) != len(expected):
            raise ValueError(message)
        self.require([f"{a} == {b}" for a, b in zip(found, expected) if a != b], message)

    def require_broadcasts(self, x: Value, shape: Expressions) -> None:
        message = "an array could not be broadcast to the shape that it must fill"
        if x.ndim > len(shape):
            raise ValueError(message)
        self.require([f"({n} == 1 or {n} == {m})" for n, m in zip(x.shape[::-1], shape[::-1])], message)

    def broadcast(self, *shapes: Expressions) -> list[str]:
        result = []
        for axis in range(-max(map(len, shapes), default=0), 0):
            extent, *others = (shape[axis] for shape in shapes if len(shape) >= -axis)
            for other in others:
                self.require([f"{extent} == {other} or {extent} == 1 or {other} == 1"], "shapes do not broadcast")
                extent = self.let(f"{other} if {extent} == 1 else {extent}")
            result.append(extent)
        return result

    def buffer(self, dtype: DType, shape: Expressions, fill: str = "") -> Buffer:
        buffer = Buffer(self.let(f"np.empty({tuple_of(shape)}, {scalar_type(dtype)})"), dtype, len(shape))
        if fill:
            with self.loops(shape) as index:
                self.line(f"{buffer.at(index)} = {fill}")
        return buffer

    def reshaped(self, x: Value, shape: Expressions) -> Value:
        array = f"np.ascontiguousarray({x.name})" if x.ndim else f"np.full(1, {x.name})"
        result = Buffer(self.let(f"{array}.reshape({tuple_of(shape or ['1'])})"), x.dtype, len(shape))
        return result.value if shape else Value(self.let(result.at(["0"])), x.dtype, 0)
