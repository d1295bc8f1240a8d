"""Which elements of a graph's results can depend on which of its input, whatever the values.

Each value gets a boolean matrix, with a row for each of its elements and a column for each of the input's. An op that
we know nothing of makes all its results depend on all its operands, so a pattern is never too small.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, reduce
from itertools import compress, pairwise
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array, eye_array, kron, vstack

from nbdiff.core.errors import GradientError
from nbdiff.core.graph import Graph, Node, Var
from nbdiff.core.op import ops
from nbdiff.core.protocols import CondOp, GatherOp, KernelOp, MatmulOp, ReductionOp, ScanOp, UpdateOp
from nbdiff.core.recorder import EAGER, under
from nbdiff.core.spec import FLOAT64, Shape, Spec, make_spec
from nbdiff.core.tensor import Tensor, from_array
from nbdiff.kernels.on_demand.convolution import Convolution
from nbdiff.kernels.on_demand.sliding import Slides, sliding_max
from nbdiff.kernels.sparse import sampled_product
from nbdiff.kernels.views import NumPyView, Reassigned
from nbdiff.transforms.control_flow.regions import Call
from nbdiff.transforms.custom.op import Custom
from nbdiff.tuning import MAX_PATTERN

Rows: TypeAlias = csr_array | None  # None where nothing depends on the input
Value = Callable[[], np.ndarray | None]  # gives the elements, if they are the same for all inputs


class TooDense(GradientError):
    """A pattern has too many entries to hold."""


def _numbers(shape: Shape, start: int = 0) -> np.ndarray:
    return np.arange(start, start + math.prod(shape)).reshape(shape)


def _union(parts: Iterable[Rows]) -> Rows:
    distinct = list({id(x): x for x in parts if x is not None}.values())
    return reduce(operator.add, distinct) if distinct else None


def _check_size(count: int) -> None:
    if count > MAX_PATTERN:
        raise TooDense(f"a pattern would have {count:,} entries")


def _picked(rows: Rows, numbers: np.ndarray) -> Rows:
    if rows is None:
        return None
    _check_size(int(np.diff(rows.indptr)[numbers].sum()))
    return rows[numbers.ravel()]


def _linked(rows: Rows, sources: np.ndarray, targets: np.ndarray, count: int) -> Rows:
    """So many new rows, where each target depends on what its source does. A negative number is none."""
    if rows is None:
        return None
    sources, targets = (x.ravel() for x in np.broadcast_arrays(sources, targets))
    are_both = (sources >= 0) & (targets >= 0)
    sources, targets = sources[are_both], targets[are_both]
    return csr_array((np.ones(len(sources), bool), (targets, sources)), (count, rows.shape[0])) @ rows


def _broadcast(rows: Rows, shape: Shape, wider: Shape) -> Rows:
    return rows if math.prod(shape) == math.prod(wider) else _picked(rows, np.broadcast_to(_numbers(shape), wider))


def _merged(rows: Rows, shape: Shape, axes: Sequence[int]) -> tuple[Rows, Shape]:
    """The union along some axes, which stay with extent 1."""
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
    return _linked(rows, _numbers(shape), _numbers(kept), math.prod(kept)), kept


def _stacked(parts: Sequence[Rows], sizes: Sequence[int]) -> Rows:
    if (some := next((x for x in parts if x is not None), None)) is None:
        return None
    return vstack([csr_array((n, some.shape[1]), dtype=bool) if x is None else x for x, n in zip(parts, sizes)], "csr")


def _windows(shape: Shape, slides: Slides) -> np.ndarray:
    """The numbers of an image's elements, as (n, down, across, *window, channels). Padding is -1."""
    visits = [np.add.outer(np.arange(s.count) * s.stride, np.arange(s.size) * s.dilation) - s.padding for s in slides]
    down, across = (np.where((0 <= at) & (at < s.extent), at, -1) for at, s in zip(visits, slides))
    framed = np.pad(_numbers(shape), [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=-1)
    return framed[:, down[:, None, :, None], across[:, None, :]]


def _counted(spec: Spec, start: int = 1) -> Tensor:
    return from_array(_numbers(spec.shape, start).astype(float))


class _Step:
    """One node, with its operands' rows and values. Each method is a rule, and gives the rows of the results."""

    def __init__(self, node: Node, rows: Sequence[Rows], values: Sequence[Value]) -> None:
        self.op, self.params, self.rows, self.values = node.op, node.params, rows, values
        self.specs, self.results = [x.spec for x in node.inputs], [x.spec for x in node.outputs]

    def _indices(self, first: int) -> list[Tensor] | None:
        arrays = [value() for value in self.values[first:]]
        return None if any(x is None for x in arrays) else [from_array(np.asarray(x)) for x in arrays]

    def _eagerly(self, function: Callable[..., Any], *arguments: object) -> Any:
        with under(EAGER):
            return function(*arguments, **self.params)

    def elementwise(self) -> list[Rows]:
        return [_union(_broadcast(x, spec.shape, self.results[0].shape) for x, spec in zip(self.rows, self.specs))]

    def in_batches(self, batch: Shape = (), ranks: Sequence[int] | None = None) -> list[Rows]:
        """Each result depends on all of the operands at its place in the batch."""
        parts = []
        for x, spec, rank in zip(self.rows, self.specs, ranks or [spec.ndim for spec in self.specs]):
            lead = spec.ndim - rank
            parts.append(_broadcast(_merged(x, spec.shape, range(lead, spec.ndim))[0], spec.shape[:lead], batch))
        rows = _union(parts)
        return [_broadcast(rows, batch + (1,) * (spec.ndim - len(batch)), spec.shape) for spec in self.results]

    def reduction(self) -> list[Rows]:
        return [_merged(self.rows[0], self.specs[0].shape, self.params["axes"])[0]]

    def matmul(self) -> list[Rows]:
        a, b = (x.shape for x in self.specs)
        a, b = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
        shape = *np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]
        sides = _merged(self.rows[0], a, [len(a) - 1]), _merged(self.rows[1], b, [len(b) - 2])
        return [_union(_broadcast(*side, shape) for side in sides)]

    def moving(self, count: int) -> list[Rows]:
        """Each element of the result is one of the first operands', or zero. Running the op on numbers shows which."""
        if (indices := self._indices(count)) is None:
            return self.in_batches()
        sizes = [1, *(spec.size for spec in self.specs[:count])]
        numbered = map(_counted, self.specs[:count], np.cumsum(sizes).tolist())
        found = self._eagerly(self.op, *numbered, *indices).payload.astype(np.intp)
        return [_picked(_stacked([None, *self.rows[:count]], sizes), found)]

    def adding(self, source: int, shape: Shape) -> list[Rows]:
        """Each element of an operand, broadcast to `shape`, goes to one of the result. The transpose shows which."""
        base, out = self.rows[0] if source else None, self.results[0]
        if (indices := self._indices(source + 1)) is None:
            everything = _merged(self.rows[source], self.specs[source].shape, range(self.specs[source].ndim))
            return [_union([base, _broadcast(everything[0], (), out.shape)])]
        operands = [*[Tensor(None, make_spec(out.shape, FLOAT64))] * source, Tensor(None, make_spec(shape, FLOAT64))]
        needed = tuple(i == source for i in range(len(self.specs)))
        targets = self._eagerly(self.op.vjp, needed, _counted(out), None, *operands, *indices)[source].payload
        sources = _numbers(self.specs[source].shape)
        return [_union([base, _linked(self.rows[source], sources, targets.astype(np.intp) - 1, out.size)])]

    def sparse_product(self) -> list[Rows]:
        """Also its sampled twin. Each term has an entry, an element for its row, and one for its column."""
        starts, columns = self.values[0](), self.values[1]()
        if starts is None or columns is None or starts.ndim + columns.ndim > 2:
            return self.in_batches()
        rows, out = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), self.results[0]
        entries = lambda spec: _numbers(spec.shape)[..., : len(rows), None]
        at = lambda spec, indices: _numbers(spec.shape)[..., indices[: len(rows)], :]
        if self.op is sampled_product:
            sources, targets = [at(self.specs[3], rows), at(self.specs[4], columns)], entries(out)
        else:
            read, written = (rows, columns) if self.params["transposed"] else (columns, rows)
            sources, targets = [entries(self.specs[2]), at(self.specs[3], read)], at(out, written)
        return [_union(_linked(x, numbers, targets, out.size) for x, numbers in zip(self.rows[-2:], sources))]

    def correlate(self) -> list[Rows]:
        (signal, taps), out = (x.shape for x in self.specs), self.results[0]
        by_taps = _broadcast(*_merged(self.rows[1], taps, [len(taps) - 1]), out.shape)
        if self.rows[0] is None:
            return [by_taps]
        _check_size(out.size * taps[-1])
        stretches = np.lib.stride_tricks.sliding_window_view(_numbers(signal), taps[-1], -1)
        return [_union([by_taps, _linked(self.rows[0], stretches, _numbers(out.shape)[..., None], out.size)])]

    def convolution(self, op: Convolution) -> list[Rows]:
        """Each term joins an element of the image, one of the kernel, and one of the result."""
        specs = dict(zip([*op.operand_roles, op.role], [*self.specs, *self.results]))
        (image, kernel, result), groups = (specs[role].shape for role in range(3)), self.params["groups"]
        _check_size(math.prod(result) * math.prod(kernel[:3]))
        windows, each, filters = _windows(image, self.params["slides"]), kernel[2], kernel[3] // groups
        terms = (  # along (n, down, across, *window, group, channel, filter)
            windows.reshape(*windows.shape[:5], groups, each, 1),
            _numbers(kernel).reshape(*kernel[:3], groups, filters).swapaxes(2, 3),
            _numbers(result).reshape(*result[:3], 1, 1, groups, 1, filters),
        )
        sources, count = zip(self.rows, op.operand_roles), self.results[0].size
        return [_union(_linked(rows, terms[role], terms[op.role], count) for rows, role in sources)]

    def pooling(self) -> list[Rows]:
        windows, out = _windows(self.specs[0].shape, self.params["slides"]), self.results[0]
        return [_linked(self.rows[0], windows, _numbers(out.shape)[:, :, :, None, None], out.size)]

    def scan(self) -> list[Rows]:
        body, carries, scanned, length = (self.params[name] for name in ("body", "carries", "scanned", "length"))
        sizes, end = [x.size for x in body.input_specs], carries + scanned
        if not carries:  # the iterations are alike, unless they index by what they are given
            inner = jacobian_rows(body, [x is not None for x in self.rows], [*[_unknown] * end, *self.values[end:]])
            return [_union(self._each_iteration(x, sizes, end, length)) if x is not None else None for x in inner]
        state = list(self.rows[:carries])
        rounds: list[list[Rows]] = []
        for i in range(length)[:: -1 if self.params["reverse"] else 1]:
            rows = [x if x is None else x[i * n : (i + 1) * n] for x, n in zip(self.rows[carries:end], sizes[carries:])]
            values: list[Value] = [
                *[_unknown] * carries,
                *(partial(_row, x, i) for x in self.values[carries:end]),
                *self.values[end:],
            ]
            outs = propagate(body, [*state, *rows, *self.rows[end:]], values)
            state = outs[:carries]
            rounds.append(outs[carries:])
        rounds = rounds[:: -1 if self.params["reverse"] else 1]
        extents = [x.size for x in body.output_specs[carries:]]
        return [*state, *(_stacked([outs[j] for outs in rounds], [n] * length) for j, n in enumerate(extents))]

    def _each_iteration(self, inner: csr_array, sizes: Sequence[int], scanned: int, length: int) -> Iterable[Rows]:
        start = 0
        for i, (rows, size) in enumerate(zip(self.rows, sizes)):
            if rows is not None:
                _check_size(inner.nnz * length)
                spread = eye_array(length, dtype=bool) if i < scanned else np.ones((length, 1), bool)
                yield csr_array(kron(spread, inner[:, start : start + size], "csr"), dtype=bool) @ rows
                start += size

    def custom(self) -> list[Rows]:
        """A user's rule decides what the derivative touches."""
        rule = self.params["rule"]
        if rule.traced is None:
            return self.in_batches()
        (graph, found), end = rule.traced, rule.results + rule.inputs
        inputs, count = self.rows[rule.results : end], rule.inputs if rule.forward else rule.results
        values = [*[_unknown] * count, *self.values[end + rule.closed :]]
        blocks = jacobian_rows(graph, [i < count for i in range(len(values))], values)
        if rule.forward:
            stacked = _stacked(inputs, [spec.size for spec in self.specs[rule.results : end]])
            remaining = (None if x is None or stacked is None else x @ stacked for x in blocks)
            return [next(remaining) if has_one else None for has_one in found]
        whole = _union(
            x.T.tocsr() @ y for x, y in zip(blocks, compress(inputs, found)) if x is not None and y is not None
        )
        ends = np.cumsum([0, *(spec.size for spec in self.results)])
        return [None if whole is None else whole[a:b] for a, b in pairwise(ends)]

    def result_rows(self) -> list[Rows]:
        op = self.op
        if op.elementwise or isinstance(op, Reassigned):
            return self.elementwise()
        if isinstance(op, ReductionOp):
            return self.reduction()
        if isinstance(op, MatmulOp):
            return self.matmul()
        if isinstance(op, NumPyView | GatherOp) or op in (ops.roll, ops.patches):
            return self.moving(1)
        if op is ops.concatenate:
            return self.moving(len(self.specs))
        if isinstance(op, UpdateOp):
            is_known = op.overwrites and self._indices(2) is not None
            return self.moving(2) if is_known else self.adding(1, op.part_shape(*self.specs, **self.params))
        if op is ops.fold_patches:
            return self.adding(0, self.specs[0].shape)
        if isinstance(op, Convolution):
            return self.convolution(op)
        if op is sliding_max:
            return self.pooling()
        if op is ops.correlate:
            return self.correlate()
        if op in (ops.sparse_product, sampled_product):
            return self.sparse_product()
        if isinstance(op, KernelOp):
            return self.in_batches(op.batch_shape(self.specs, self.params), op.core_ranks(self.specs, self.params))
        if isinstance(op, Call):
            return propagate(self.params["graph"], self.rows, self.values)
        if isinstance(op, CondOp):
            return list(
                map(_union, zip(*(propagate(x, self.rows[1:], self.values[1:]) for x in self.params["branches"])))
            )
        if isinstance(op, ScanOp):
            return self.scan()
        return self.custom() if isinstance(op, Custom) else self.in_batches()


def _unknown() -> None:
    return None


def _row(value: Value, i: int) -> np.ndarray | None:
    return None if (array := value()) is None else array[i, ...]


def _value(graph: Graph, inputs: Sequence[Value], var: Var) -> np.ndarray | None:
    part, operands = Graph(graph.inputs, [var]), []
    for given, value in zip(graph.inputs, inputs):
        array = value() if given in part.used else None
        if array is None and given in part.used:
            return None
        operands.append(Tensor(array, given.spec) if array is None or given.spec.weak else from_array(array))
    with under(EAGER):
        return part.replay(operands)[0].payload


def propagate(graph: Graph, rows: Sequence[Rows], values: Sequence[Value]) -> list[Rows]:
    """The rows of the outputs, from those of the inputs."""
    value = cache(partial(_value, graph, values))

    def apply(node: Node, operands: list[Any]) -> Any:
        plan = node.plan()
        given = [x if passes and isinstance(x, csr_array) else None for x, passes in zip(operands, plan.differentiable)]
        flows = node.op.flows(plan, tuple(x is not None for x in given))
        if not any(flows):
            return plan.pack([None] * len(flows))
        try:
            found = _Step(node, given, [partial(value, var) for var in node.inputs]).result_rows()
        except TooDense as error:
            error.add_note(f"It comes from {node.op.name}, at {node.source or 'a step of the function'}.")
            raise
        return plan.pack([x if has_derivative else None for x, has_derivative in zip(found, flows)])

    return [x if isinstance(x, csr_array) else None for x in graph.replay(rows, apply)]


def jacobian_rows(graph: Graph, chosen: Sequence[bool], values: Sequence[Value]) -> list[Rows]:
    """For each output, the pattern of its Jacobian by the chosen inputs, side by side."""
    sizes = [spec.size * is_chosen for spec, is_chosen in zip(graph.input_specs, chosen)]
    identity, ends = eye_array(sum(sizes), dtype=bool, format="csr"), np.cumsum([0, *sizes])
    return propagate(graph, [identity[a:b] if a < b else None for a, b in pairwise(ends)], values)
