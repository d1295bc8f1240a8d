"""The derivatives of functions of whole arrays, such as `np.dot`, as calls of Numba code written from their rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress

import optree
from numba import types
from numba.types import Type

from nbdiff.autodiff.derived import or_zeros, pull_back, push_forward
from nbdiff.core.masks import mask_of, present, spread
from nbdiff.core.op import Mask
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.njit.generated import define, internal, numbered, tuple_of
from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import Builder
from nbdiff.njit.ir.statements import Foreign, Role, Rule, Temp, Temps
from nbdiff.njit.ir.values import leaf_types
from nbdiff.njit.op_kernels.extents import Cores, Extents, symbolic_shapes
from nbdiff.njit.op_kernels.graphs import write_graph
from nbdiff.njit.op_kernels.source import Source, Value
from nbdiff.runtime.abi import Dispatcher, as_dtype


def _results(rule: Rule, operands: Sequence[Tensor]) -> list[Tensor]:
    return optree.tree_leaves(rule.function(*operands, **dict(rule.params)))


@dataclass(frozen=True)
class _Tangent:
    """From `(*operands, *tangents)`, the tangents of the wanted results."""

    rule: Rule
    given: Mask
    wanted: Mask

    def __call__(self, *values: Tensor) -> list[Tensor]:
        operands, tangents = values[: len(self.given)], spread(self.given, values[len(self.given) :])
        outs, found = push_forward(lambda x: _results(self.rule, x), operands, tangents)
        return or_zeros(found, [y.spec for y in outs], self.wanted)


@dataclass(frozen=True)
class _Gradient:
    """From `(*operands, *cotangents)`, the needed gradients."""

    rule: Rule
    given: Mask
    needed: Mask

    def __call__(self, *values: Tensor) -> list[Tensor]:
        operands, cotangents = values[: len(self.needed)], spread(self.given, values[len(self.needed) :])
        _, found = pull_back(lambda x: _results(self.rule, x), operands, self.needed, cotangents)
        return or_zeros(found, [x.spec for x in operands], self.needed)


@cache
def _kernel(derivative: _Tangent | _Gradient, kinds: tuple[Type, ...]) -> Dispatcher:
    rule, source = derivative.rule, Source()
    names = numbered("x", len(kinds))
    values = [Value(x, as_dtype(getattr(t, "dtype", t)), getattr(t, "ndim", 0)) for x, t in zip(names, kinds)]
    letters, operands = list(dict.fromkeys("".join(rule.shapes))), values[: len(rule.shapes)]
    shapes: Callable[..., list[tuple[int, ...]]] = lambda *n: [
        tuple(n[letters.index(k)] for k in x) for x in rule.shapes
    ]
    cores = Cores(shapes, len(letters), are_compared=True)

    def write(source: Source, extents: Extents) -> list[Value]:
        specs = cores.specs(operands, extents)
        vectors = specs if isinstance(derivative, _Tangent) else trace(lambda *x: _results(rule, x), specs).output_specs
        specs += [make_spec(x.shape, x.dtype) for x in compress(vectors, derivative.given)]
        return write_graph(source, trace(derivative, specs), values, extents)

    with symbolic_shapes():
        results = cores.by_cases(source, cores.bind(source, operands, "a function of matrices")[1], write)
    source.line(f"return {tuple_of(y.name for y in results)}")
    return internal(define(names, source.lines, **source.namespace))


def _call(b: Builder, derivative: _Tangent | _Gradient, args: Temps, rule: Rule | None) -> Temps:
    kinds = tuple(x.type.copy(readonly=False) if isinstance(x.type, types.Array) else x.type for x in args)
    operation = operations.call(_kernel(derivative, kinds), kinds)
    outs = tuple(map(Temp, leaf_types(operation.result)))
    b.add(Foreign(args, outs, operation, Role.FRESH, rule=rule))
    return outs


def push(b: Builder, statement: Foreign, tangents: Sequence[Temp | None], wanted: Mask) -> list[Temp | None]:
    rule = statement.rule
    assert rule is not None
    derivative = _Tangent(rule, mask_of(tangents), wanted)
    own = Rule(derivative, shapes=(*rule.shapes, *compress(rule.shapes, derivative.given)))
    return spread(wanted, _call(b, derivative, (*statement.args, *present(tangents)), own))


def pull(b: Builder, rule: Rule, operands: Temps, needed: Mask, cotangents: Sequence[Temp | None]) -> list[Temp | None]:
    return spread(
        needed, _call(b, _Gradient(rule, mask_of(cotangents), needed), (*operands, *present(cotangents)), None)
    )
