"""Shapes as variables.

Rules are traced for known shapes. To get a graph that serves all of them, we trace with huge extents that stand far
apart. Any integer that the rule derives from them by adding and subtracting then shows which ones went into it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from nbdiff.core.recorder import EAGER, under
from nbdiff.core.spec import Shape, Spec, has_stand_ins, make_spec
from nbdiff.njit.op_kernels.source import Expressions, Source, Value

_SMALLEST, _SPACING = 1 << 36, 8


@contextmanager
def symbolic_shapes() -> Iterator[None]:
    token = has_stand_ins.set(True)
    try:
        with under(EAGER):
            yield
    finally:
        has_stand_ins.reset(token)


class Extents(NamedTuple):
    """Some variables, and the stand-in for each. Two that are known to be equal share one."""

    names: Expressions = ()
    stand_ins: Sequence[int] = ()

    @classmethod
    def of(cls, names: Expressions, first_two: tuple[int, int] = (0, 1)) -> Extents:
        """`first_two` ranks the first two variables by size."""
        return cls(names, [_SMALLEST * _SPACING**rank for rank in (*first_two, *range(2, len(names)))][: len(names)])

    def went_into(self, number: int) -> bool:
        return _SMALLEST // 2 <= abs(number) < max(self.stand_ins, default=0) * _SPACING // 2

    def spell(self, number: int) -> str:
        terms = []
        for stand_in, name in sorted(dict(zip(self.stand_ins, self.names)).items(), reverse=True):
            if times := (number + stand_in // 2) // stand_in:
                assert abs(times) < _SPACING // 2, "a rule multiplies extents"
                terms.append(name if times == 1 else f"{times} * {name}")
                number -= times * stand_in
        terms += [str(number)] * (bool(number) or not terms)
        return terms[0] if len(terms) == 1 else f"({' + '.join(terms)})"

    def spell_all(self, shape: Shape) -> list[str]:
        return list(map(self.spell, shape))


class Cores(NamedTuple):
    """The trailing axes that a function sees of each operand. The others broadcast, and form a batch."""

    shapes: Callable[..., Sequence[Shape]]  # from the free extents
    free: int  # how many there are
    are_compared: bool = False  # whether it matters which of the first two is the greater

    @property
    def ranks(self) -> list[int]:
        return [len(shape) for shape in self.shapes(*Extents.of([""] * self.free).stand_ins)]

    def specs(self, operands: Sequence[Value], extents: Extents) -> list[Spec]:
        return [make_spec(tuple(shape), x.dtype) for shape, x in zip(self.shapes(*extents.stand_ins), operands)]

    def bind(self, source: Source, operands: Sequence[Value], name: str) -> tuple[list[str], list[str]]:
        """The shape of the batch and the free extents, after checking that the operands fit together."""
        message = f"the shapes of the operands do not fit {name}"
        if len(operands) != len(self.ranks) or any(x.ndim < rank for x, rank in zip(operands, self.ranks)):
            raise ValueError(message)
        stand_ins = Extents.of([""] * self.free).stand_ins
        expected = [n for shape in self.shapes(*stand_ins) for n in shape]
        found = [n for x, rank in zip(operands, self.ranks) for n in x.shape[x.ndim - rank :]]
        extents = Extents([found[expected.index(n)] for n in stand_ins], stand_ins)
        source.require_shape(found, extents.spell_all(tuple(expected)), message)
        batch = source.broadcast(*(x.shape[: x.ndim - rank] for x, rank in zip(operands, self.ranks)))
        return batch, list(extents.names)

    def by_cases(
        self, source: Source, names: Expressions, write: Callable[[Source, Extents], Sequence[Value]]
    ) -> Sequence[Value]:
        """Write code for each order of the first two extents, unless it comes out the same."""
        if not self.are_compared or self.free < 2:
            return write(source, Extents.of(names))
        cases: dict[str, tuple[Source, Sequence[Value]]] = {}
        for relation, ranking in ("<", (0, 1)), (">", (1, 0)), ("==", (0, 0)):
            case = Source(source.namespace, source.count)
            try:
                cases[relation] = case, write(case, Extents.of(names, ranking))
            except ValueError:  # as for a filter that is longer than its signal
                case = Source(source.namespace)
                case.fail(ValueError, "the shapes of the operands do not fit together")
                cases[relation] = case, ()
            if relation == ">" and case.lines == cases["<"][0].lines:
                return write(source, Extents.of(names))
        source.count = max(case.count for case, _ in cases.values())
        results = [x._replace(name=source.fresh()) for x in max((found for _, found in cases.values()), key=len)]
        headers = f"if {names[0]} < {names[1]}:", f"elif {names[0]} > {names[1]}:", "else:"
        for header, (case, found) in zip(headers, cases.values()):
            with source.block(header):
                for line in (*case.lines, *(f"{y.name} = {x.name}" for y, x in zip(results, found))):
                    source.line(line)
        return results
