"""Every kind of index, read and written, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd

SHAPES = npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)


@st.composite
def indices(draw, shape):
    """A valid index that mixes integers, slices, new axes, an ellipsis, integer arrays and masks."""
    entries, axis, count = [], 0, draw(st.integers(1, 3))
    while axis < len(shape):
        extent, kind = shape[axis], draw(st.sampled_from(["slice", "int", "array", "mask", "new", "...", "true"]))
        if kind in ("new", "true"):
            entries.append(None if kind == "new" else True)
        elif kind == "..." and not any(entry is ... for entry in entries):
            entries.append(...)
            axis += draw(st.integers(0, len(shape) - axis))
        elif kind == "mask":
            covered = shape[axis : axis + draw(st.integers(1, 2))]
            entries.append(draw(npst.arrays(bool, covered)))
            axis += len(covered)
        else:
            positions = st.integers(-extent, extent - 1) if extent else None
            if kind == "array" and extent:
                array = draw(npst.arrays(int, st.sampled_from([(), (count,), (2, 1)]), elements=positions))
                entries.append(array.tolist() if draw(st.booleans()) else array)
            else:
                entries.append(draw(positions if kind == "int" and extent else st.slices(extent)))
            axis += 1
    if not any(entry is ... for entry in entries):
        entries = entries[: draw(st.integers(0, len(entries)))] if draw(st.booleans()) else entries
    return entries[0] if len(entries) == 1 else tuple(entries)


def numbered(shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=float).reshape(shape)


@settings(max_examples=200)
@given(st.data(), SHAPES, st.booleans())
def test_reads_and_writes_and_their_gradients(data, shape, one_value):
    array, key = numbered(shape), data.draw(indices(shape))
    try:
        picked = np.asarray(array[key])
    except IndexError:  # masks and arrays that do not broadcast
        with pytest.raises(IndexError):
            nd.asarray(array)[key]
        return
    values = numbered(() if one_value else picked.shape, array.size)
    changed = array.copy()
    changed[key] = values

    def program(x, v):
        y = x.copy()
        y[key] = v
        return x[key], y

    found, pullback = nd.vjp(program, array, values)
    weights = [numbered(y.shape, 1) for y in found]
    assert_array_equal(found[0], picked, strict=True)
    assert_array_equal(found[1], changed, strict=True)
    origins, amounts = (np.concatenate([np.ravel(x) for x in pair]) for pair in ((picked, changed), weights))
    expected = np.bincount(origins.astype(int), amounts, array.size + values.size)  # an element is its own position
    assert_allclose(np.concatenate([g.numpy().ravel() for g in pullback(tuple(weights))]), expected)


VIEWS = [lambda x: x.T, lambda x: x.reshape(-1), lambda x: x.ravel(), lambda x: x.flatten(), lambda x: x[None]]


@settings(max_examples=200)
@given(st.data())
def test_views_write_through_and_see_later_writes(data):
    pairs = [(numbered((2, 3, 2)), nd.asarray(numbered((2, 3, 2))))]
    for step in range(6):
        array, tensor = data.draw(st.sampled_from(pairs))
        key = data.draw(npst.basic_indices(array.shape, min_dims=1, allow_newaxis=True))
        action = data.draw(st.sampled_from(["slice", "view", "set", "add", "overlap"]))
        if action in ("slice", "view"):
            take = data.draw(st.sampled_from(VIEWS)) if action == "view" else lambda x, key=key: x[key]
            pairs.append((take(array), take(tensor)))
        for x in array, tensor:
            if action == "set":
                x[key] = -step
            elif action == "add":
                x[key] += 100
            elif action == "overlap":
                x[key] = x[key][::-1]
    for array, tensor in pairs:
        assert_array_equal(tensor, array, strict=True)


@pytest.mark.parametrize(
    "key", [3, (0, 0, 0), 1.0, "a", [0.5], [9], [True], (..., ...), ([0, 1], [0, 1, 2]), (0, [-4])]
)
def test_a_bad_index_raises_and_changes_nothing(key):
    x = nd.ones((3, 3))
    with pytest.raises(IndexError):
        x[key]
    with pytest.raises(IndexError):
        x[key] = 0
    assert_array_equal(x, np.ones((3, 3)))


def test_a_mask_among_slices_can_be_filled_while_tracing(mode):
    def filled(x):
        y = x.copy()
        y[1:, x[0] > 0] = -1
        y[..., x[0] > 1] = -2
        return y

    assert_array_equal(mode(filled)(nd.asarray(numbered((2, 3)))), filled(numbered((2, 3))))


def test_a_write_to_a_captured_mask_selects_a_new_trace():
    mask = nd.asarray([True, False])
    picked = nd.jit(lambda x: x[mask])
    assert_array_equal(picked(np.arange(2.0)), [0])
    mask[1] = True
    assert_array_equal(picked(np.arange(2.0)), [0, 1])


def test_a_diagonal_is_a_read_only_view():
    x = nd.zeros((2, 2))
    diagonal = x.diagonal()
    x.flat[::3] += 1
    assert_array_equal(diagonal, [1, 1])
    with pytest.raises(ValueError, match="read-only"):
        diagonal[0] = 2


def test_a_loop_over_elements_shares_its_plans():
    def filtered(p, y):
        v = nd.zeros((2, len(y)))
        for i in range(1, len(y)):
            v[1, i] = p[0] * v[1, i - 1] + p[-1] * y[i]
        return v.sum()

    y, powers = np.linspace(0, 1, 300), np.arange(299)
    nd.grad(filtered)(np.array([0.5, 2.0]), nd.asarray(y[:5]))
    before = sum(len(op.plans) for op in nd.registry.values())
    found = nd.grad(filtered)(np.array([0.5, 2.0]), nd.asarray(y))
    assert sum(len(op.plans) for op in nd.registry.values()) - before < 20
    reach = np.cumsum(y[1:])[::-1]  # the terms that each power of p[0] multiplies
    assert_allclose(found, [2 * (powers * 0.5 ** (powers - 1.0)) @ reach, 0.5**powers @ reach])


@pytest.mark.parametrize("key", [1, slice(1, 3), [1, 1]], ids=["element", "slice", "array"])
def test_the_backward_pass_overwrites_no_gradient_that_is_shared(key):
    x, seed = nd.Variable(np.ones(4)), nd.asarray([1.0, 2.0, 3.0, 4.0])
    with nd.GradientTape(persistent=True) as tape:
        y = x * 2
        part, whole = y[key].sum(), y + 0.0
        z = y.copy()
        z[key] = 0.0
        total = z + whole
    cleared, counts = seed.numpy().copy(), np.zeros(4)
    cleared[key] = 0
    np.add.at(counts, key, 1)
    for _ in range(2):
        of_z, of_x = tape.gradient([total, part], [z, x], [seed, None])
        assert_array_equal(of_z, [1, 2, 3, 4])
        assert_array_equal(of_x, 2 * (cleared + np.arange(1, 5) + counts))


def test_a_chain_of_views_far_deeper_than_pythons_stack():
    x = root = nd.asarray([1.0, 2.0, 3.0])
    for _ in range(1501):
        x = x[::-1].reshape(3, 1).reshape(3)
    x[0] = 7.0
    assert (root.tolist(), x.tolist()) == ([1, 2, 7], [7, 2, 1])


def test_flat_writes_through_and_reads_copies():
    matrix = nd.eye(2)
    diagonal = matrix.flat[::3]
    matrix.flat[::3] += 1
    assert (diagonal.tolist(), matrix.tolist()) == ([1, 1], [[2, 0], [0, 2]])
    np.add.at(matrix.flat, [1, 1], 1.0)
    assert matrix[0, 1] == 2
    assert nd.grad(lambda x: np.sum(x.flat) + x.flat[1])(matrix).tolist() == [[1, 2], [1, 1]]


def test_an_integer_between_an_ellipsis_and_a_mask():
    array = np.arange(60.0).reshape(10, 2, 3)
    for key in (..., 7, array[0] > 1), (..., 2, True):
        assert_array_equal(nd.asarray(array)[key], array[key])


def test_stepping_through_rows_copies_rows_and_not_the_array(peak_bytes):
    def simulate(rate):
        u = nd.ones((100, 500))
        for t in range(1, len(u)):
            u[t] = rate * u[t - 1]
            u[t] *= rate
        return u[-1].sum()

    assert_allclose(nd.grad(simulate)(1.0), 500 * 2 * 99)
    assert peak_bytes(lambda: nd.grad(simulate)(1.0)) < 8 * nd.ones((100, 500)).nbytes
