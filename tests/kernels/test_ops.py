"""Every check, for every record."""

import numpy as np
import optree
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support.records import STRUCTURAL, all_records

RECORDS = all_records()


def each(records):
    return pytest.mark.parametrize("record", list(records), ids=lambda record: record.name)


def leaves(result):
    return [np.asarray(leaf) for leaf in optree.tree_leaves(result)]


def assert_same(found, expected, ulps):
    for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            error = ulps * np.finfo(theirs.dtype).eps
            assert_allclose(ours, theirs, error, error * min(1e3, np.abs(theirs[np.isfinite(theirs)]).max(initial=0)))
        else:
            assert_array_equal(ours, theirs)


def strided(array):
    """The same values in reversed, spaced-out Fortran order."""
    if not array.ndim:
        return array
    spaced = np.zeros((*array.shape[:-1], 2 * array.shape[-1]), array.dtype, order="F")[..., ::-2]
    spaced[...] = array
    return spaced


def both_modes(record, function):
    return [function, nd.jit(function)] if record.traceable else [function]


def by_floats(record, arrays):
    """The record's floating-point results as a function of its floating-point arguments, and those."""
    chosen = [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]

    def function(*values):
        given = dict(zip(chosen, values))
        results = record.call(nd, *(given.get(i, nd.asarray(x)) for i, x in enumerate(arrays)))
        return [x for x in optree.tree_leaves(results) if x.dtype.kind == "f"]

    return function, [arrays[i] for i in chosen]


@each(RECORDS)
def test_values(record):
    cases = [record.arguments(shapes) for shapes in record.shapes] + [record.arguments(record.shapes[0], "f4")]
    expected = [record.expected(*arrays) for arrays in cases]
    for run in both_modes(record, lambda cases: [record.call(nd, *arrays) for arrays in cases]):
        assert_same(run(optree.tree_map(nd.asarray, cases)), expected, record.ulps)
    views = [nd.asarray(strided(x), copy=False) for x in cases[0]]
    assert_same(record.call(nd, *views), expected[0], record.ulps)


@each(record for record in RECORDS if record.points)
def test_values_at_awkward_points(record):
    for point in record.points:
        arrays = [np.asarray(x) for x in point]
        found, expected = record.call(nd, *map(nd.asarray, arrays)), record.expected(*arrays)
        for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert_allclose(ours, theirs, rtol=record.ulps * np.finfo(float).eps)


@each(record for record in RECORDS if record.differentiable)
def test_derivatives_to_second_order_in_every_mix_of_modes(record):
    nd.check_gradients(*by_floats(record, record.arguments(record.shapes[0])), order=2)


@each(record for record in RECORDS if record.differentiable and record.traceable)
def test_compiled_derivatives(record):
    """A gradient, its tangent, and the float32 gradient, against finite differences of the reference."""
    arrays, rng = record.arguments(record.shapes[0]), np.random.default_rng(1)
    function, point = by_floats(record, arrays)
    weights = [rng.normal(size=x.shape) for x in function(*map(nd.asarray, point))]
    direction = [rng.normal(size=x.shape) for x in point]
    gradient = nd.grad(lambda values: sum(nd.sum(w * y) for w, y in zip(weights, function(*values))))

    def moved(step):
        remaining = iter(direction)
        return [x + step * next(remaining) if x.dtype.kind == "f" else x for x in arrays]

    def total(step):
        results = [y for y in leaves(record.expected(*moved(step))) if y.dtype.kind == "f"]
        return sum(np.sum(w * y) for w, y in zip(weights, results))

    compiled = nd.jit(lambda x, v, single: (*nd.jvp(gradient, (x,), (v,)), gradient(single)))
    first, second, single = compiled(point, direction, [x.astype("f4") for x in point])
    along = sum(np.sum(g.numpy() * v) for g, v in zip(first, direction))
    assert_allclose(along, (total(1e-6) - total(-1e-6)) / 2e-6, rtol=1e-5, atol=1e-7)
    ahead, behind = (gradient([x for x in moved(step) if x.dtype.kind == "f"]) for step in (1e-6, -1e-6))
    for found, a, b, narrow, wide in zip(second, ahead, behind, single, first):
        assert_allclose(found, (a.numpy() - b.numpy()) / 2e-6, rtol=1e-5, atol=1e-6)
        assert narrow.dtype == np.float32
        assert_allclose(narrow, wide, rtol=1e-3, atol=1e-4 * (1 + np.abs(wide.numpy()).max(initial=0)))


@each(record for record in RECORDS if record.slopes)
def test_slopes_at_awkward_points(record):
    for point, expected in record.slopes:
        first, *others = map(nd.asarray, point)

        def total(x, others=others):
            return sum(nd.sum(y) for y in optree.tree_leaves(record.call(nd, x, *others)))

        for run in both_modes(record, nd.grad(total)):
            assert_allclose(run(first), expected, rtol=1e-9)
        tangents = [nd.jvp(total, (first,), (v.reshape(first.shape),))[1] for v in np.eye(first.size)]
        assert_allclose(np.reshape(tangents, first.shape), expected, rtol=1e-9)


@each(record for record in RECORDS if record.traceable)
def test_vmap(record):
    examples = [record.arguments(record.shapes[0], seed=seed) for seed in range(3)]
    count = len(examples[0])
    for mapped in {(True,) * count, *(tuple(i == j for j in range(count)) for i in range(count))}:
        rows = [[x if varies else fixed for x, fixed, varies in zip(row, examples[0], mapped)] for row in examples]
        batch = [nd.asarray(np.stack(column) if varies else column[0]) for column, varies in zip(zip(*rows), mapped)]
        found = nd.vmap(lambda *x: record.call(nd, *x), tuple(0 if varies else None for varies in mapped))(*batch)
        expected = [np.stack(column) for column in zip(*(leaves(record.expected(*row)) for row in rows))]
        assert_same(found, expected, record.ulps)


def test_every_op_has_a_record():
    covered = {name for record in RECORDS for name in (record.name, *record.covers)}
    own = {name for name, op in nd.registry.items() if not getattr(op, "foreign", False)}
    assert own - covered - set(STRUCTURAL) == set()
