"""Tensors and Variables: promotion, the forms that input takes, and writes."""

import copy
import operator
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd

X = np.array([0.5, -1.0, 2.0])
GRID = np.arange(12.0).reshape(3, 4)


def assert_same(ours, theirs):
    assert isinstance(ours, nd.Tensor)
    assert_array_equal(np.asarray(ours), theirs, strict=True)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i8", "f4"])
def test_promotion_is_numpys(dtype):
    x = np.array([1, 0, 3], dtype)
    others = [2, 2.5, True, np.float64(2), np.float32(2), np.array([1, 2, 3], "i2"), np.array(2, "u8"), [1, 2, 3]]
    combine = lambda x: [f(x, other) for other in others for f in (operator.mul, operator.truediv)]
    for ours, theirs in zip(nd.jit(combine)(x), combine(x)):
        assert_same(ours, theirs)


def test_defaults_and_python_scalars(mode):
    assert nd.asarray(1.0).dtype == nd.zeros(1).dtype == nd.Variable(1.0).dtype == np.float64
    assert_same(mode(lambda x, rate: 1 - x * (rate / 2))(nd.asarray(X, "f4"), 0.5), 1 - X.astype("f4") * 0.25)


def test_a_python_integer_that_does_not_fit_raises():
    with pytest.raises(OverflowError):
        nd.asarray(np.ones(1, "u1")) + 300


@pytest.mark.parametrize("value", [np.ones(1, "f2"), np.array(["a"]), np.array([None])])
def test_other_dtypes_are_refused_by_name(value):
    for enter in nd.asarray, nd.sin, nd.Variable:
        with pytest.raises(TypeError, match=np.asarray(value).dtype.name):
            enter(value)


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "list": GRID.tolist(),
    "rows": list(GRID),
    "fortran": np.asfortranarray(GRID),
    "strided": np.repeat(GRID, 2, axis=1)[:, ::2],
    "reversed": GRID[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only(GRID.copy()),
    "swapped": read_only(GRID.astype(GRID.dtype.newbyteorder())),
    "unaligned": np.frombuffer(b"\0" + GRID.tobytes(), offset=1).reshape(3, 4),
    "table": pd.DataFrame(GRID),
    "variable": nd.Variable(GRID),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input_gives_the_same_result(form, mode):
    f = mode(lambda x: nd.sum(nd.multiply(x, x), axis=0))
    for x in GRID, FORMS[form]:
        assert_same(f(x), np.sum(GRID * GRID, axis=0))


def test_a_mask_is_not_dropped_silently(mode):
    with pytest.raises(TypeError, match="mask"):
        mode(nd.sum)(np.ma.masked_less(X, 0))


def test_arrays_come_in_and_go_out_as_copies():
    source = X.copy()
    t, shared = nd.asarray(source), nd.asarray(source, copy=False)
    assert np.shares_memory(shared.numpy(), source)
    source[0], view = 9, t.numpy()
    np.asarray(t)[1] = 9
    t[2] = shared[2] = 7.0
    assert not view.flags.writeable
    assert_array_equal([view, t, source], [X, [0.5, -1, 7], [9, -1, 2]])


@pytest.mark.parametrize("f", [nd.transpose, nd.ravel, lambda x: nd.reshape(x, (4, 3)), nd.stop_gradient, nd.positive])
def test_no_result_shares_memory_with_an_ndarray(f, mode):
    source = GRID.copy()
    assert not np.shares_memory(mode(f)(source).numpy(), source)


def test_numpys_functions_reach_ours_only_under_a_recorder():
    t = nd.asarray(X)
    assert type(np.exp(t)) is type(X * t) is nd.Tensor
    assert type(np.concatenate([t, t])) is np.ndarray
    assert_allclose(nd.grad(lambda x: np.sum(np.concatenate([x, X * x])))(X), 1 + X)


def shift_and_alias(x):
    x[1:] += x[:-1]
    row, same = x[1], x
    same *= 2
    row[0] = -1.0
    return x, row


def write_through_views_of_views(x):
    column = x.T[1]
    flat = x.reshape(-1)
    column[::2] = flat[-2:] ** 2
    flat[5] *= 3
    return x, column, flat


def write_to_copies(x):
    picked, flat, copied, element = x[[0, 2]], x.T.reshape(-1), x.copy(), x[0, 1]
    picked[0] = flat[0] = copied[1] = 50.0
    x[0, 1] = 60.0
    element += 1
    return x, picked, flat, copied, element


def write_by_mask_and_index(x):
    x[x > 8] = 0.0
    x[[0, 0, 1], [1, 1, 2]] = x[1, :3]
    x[[2, 2]] += x[:2]
    x[..., None, -1] = 4
    return (x,)


def swap_rows(x):
    x[0], x[1] = x[1], x[0]  # as in NumPy, the second is a view of what the first has overwritten
    for row in x:
        row -= row[0]
    return (x,)


@pytest.mark.parametrize(
    "program", [shift_and_alias, write_through_views_of_views, write_to_copies, write_by_mask_and_index, swap_rows]
)
def test_writes_do_what_they_do_in_numpy(program, mode):
    def energy(x):
        results = program(x * 1.0)
        return sum((result * result).sum() for result in results), results

    gradient, results = mode(nd.grad(energy, has_aux=True))(GRID + 0.5)
    untaped = program(nd.asarray(GRID + 0.5))
    for ours, plain, theirs in zip(results, untaped, energy(GRID + 0.5)[1]):
        assert_array_equal([ours, plain], [theirs, theirs])
    steps = np.eye(12).reshape(12, 3, 4) * 1e-5
    slopes = [(energy(GRID + 0.5 + step)[0] - energy(GRID + 0.5 - step)[0]) / 2e-5 for step in steps]
    assert_allclose(gradient.ravel(), slopes, rtol=1e-6, atol=1e-5)


def test_a_write_reuses_a_buffer_that_nothing_else_holds():
    address = lambda t: t.numpy().ctypes.data
    t, v = nd.asarray(X), nd.Variable(X)
    before = address(t), address(v)
    t[0] = 1.0
    t += 1
    v.assign_sub(t)
    assert (address(t), address(v)) == before


def test_a_failed_write_loses_nothing():
    t = nd.asarray([1, 2, 3])
    with pytest.raises(IndexError):
        t[[0, 5]] = 9
    with pytest.raises(ValueError, match="shape"):
        t[:2] = [7, 8, 9]
    with pytest.raises(TypeError):
        t += 0.5
    assert_array_equal(t, [1, 2, 3])


def test_float32_sums_are_as_accurate_as_pairwise_ones(mode):
    x = np.full((1_000_000, 2), 0.1, "f4")
    sums = mode(lambda x: (x.sum() / 2, x.sum(0)[0], nd.grad(lambda b: nd.sum(x * b))(nd.ones(2, "f4"))[0]))
    sums = sums(nd.asarray(x))
    assert_allclose(sums, 1e5, rtol=1e-6)


def test_a_variable_updates_in_place_and_spares_earlier_readers(mode):
    v = nd.Variable(X)
    view, value = v.numpy(), v.read_value()

    @mode
    def update(v):
        v += 1
        v.assign_sub([1, 0, 0])
        v[1] = 5
        v.scatter_add([2, 2], [1.0, 2.0])
        v.scatter_sub([0], 0.25)

    update(v)
    assert_array_equal([v, view, value], [[0.25, 5, 6], X, X])


def test_a_variable_shares_nothing_with_what_it_was_given():
    t = nd.asarray(X)
    a, b = nd.Variable(t), nd.Variable(np.zeros(3))
    b.assign(a)
    a.assign_add(1.0)
    nd.jit(lambda: b.assign_add(2.0))()
    assert_array_equal([t, a, b], [X, X + 1, X + 2])


def test_a_slice_of_a_variable_writes_through_and_sees_later_assignments(mode):
    v = nd.Variable(X)

    def run():
        head, tail = v[:2], v[1:]
        head[1] = 9.0
        return head * 1, tail * 1

    assert_array_equal(mode(run)(), [[0.5, 9], [9, 2]])
    assert_array_equal(v, [0.5, 9, 2])
    last = v[2:]
    mode(lambda: v.assign_add(1.0))()
    assert (last.item(), str(last)) == (3, "[3.]")


def test_a_variable_keeps_its_shape_and_dtype():
    v = nd.Variable(np.zeros(2, "i4"), name="counts")
    with pytest.raises(ValueError, match="counts"):
        v.assign([1, 2, 3])
    with pytest.raises(TypeError, match="counts"):
        v.assign([0.5, 1.5])
    with pytest.raises(IndexError):
        v.scatter_add([0, 2], 1)
    assert_same(v.assign_add([1, 2]), np.array([1, 2], "i4"))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(duplicate):
    for original in nd.asarray(X), nd.Variable(X, trainable=False, name="w"):
        twin = duplicate(original)
        twin[0] = 9.0
        assert type(twin) is type(original)
        assert_array_equal([original, twin], [X, [9, -1, 2]])
    assert (twin.name, twin.trainable) == ("w", False)


def test_clip_takes_limits_beyond_an_integer_dtype(mode):
    pixels = np.array([0, 7, 255], "u1")
    for low, high, expected in (-1, 9, [0, 7, 9]), (3, 300, [3, 7, 255]), (-1, 300, [0, 7, 255]):
        clipped = mode(nd.clip)(pixels, low, high)
        assert clipped.dtype == "u1" and clipped.tolist() == expected
