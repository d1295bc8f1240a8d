"""nbdiff's functions called from Numba code."""

import gc

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import nbdiff as nd

POINTS = np.random.default_rng(0).normal(size=(64, 4))


@pytest.fixture(scope="module")
def slope():
    def rosenbrock(x):
        return nd.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return nd.to_numba(nd.grad(rosenbrock), np.zeros(4))


@numba.njit
def call(f, *args):
    return f(*args)


@pytest.fixture(params=["python", "numba"])
def caller(request):
    return call if request.param == "numba" else call.py_func


def test_descent_inside_njit():
    slope = nd.to_numba(nd.grad(lambda x: nd.sum((x - 3) ** 2)), np.zeros(4))

    @numba.njit(nogil=True)
    def descend(x):
        for _ in range(60):
            x = x - 0.25 * slope(x)
        return x

    assert_allclose(descend(np.zeros(4)), 3, rtol=1e-15)


def test_results_are_fresh_plain_arrays(slope, caller):
    first, second = caller(slope, POINTS[0]), caller(slope, POINTS[1])
    assert type(first) is np.ndarray
    assert first.flags.writeable
    assert_allclose([first, second], [optimize.rosen_der(x) for x in POINTS[:2]], rtol=1e-13)


def test_a_result_is_never_an_argument_or_a_constant():
    held, x = nd.asarray([1.0, 2.0]), np.zeros(2)
    f = nd.to_numba(lambda x: (x, x, held), x)
    for result in f(x):
        result += 5
        assert result[0] in (5, 6)
    assert_array_equal([*f(x), x], [[0, 0], [0, 0], [1, 2], [0, 0]])


@pytest.mark.parametrize("size", [3, 150], ids=["small", "with workspace and threads"])
def test_prange(size):
    rng = np.random.default_rng(1)
    w, xs = rng.normal(size=(size, size)) / size, rng.normal(size=(16, size, size))
    gradient = nd.to_numba(nd.grad(lambda x: nd.sum(nd.tanh(x @ w))), xs[0])

    @numba.njit(parallel=True)
    def gradients(xs):
        found = np.empty_like(xs)
        for i in numba.prange(len(xs)):
            found[i] = gradient(xs[i])
        return found

    assert_allclose(gradients(xs), (1 - np.tanh(xs @ w) ** 2) @ w.T, atol=1e-13)


def test_scalars_and_tuples_in_and_out(caller):
    def f(pair, scale, index, flag):
        x, y = pair
        value, (of_x, of_y) = nd.value_and_grad(lambda x, y: scale * nd.sum(x * y), (0, 1))(x, y)
        return value, (of_x, of_y, None), x[index], index + 1, nd.logical_not(flag)

    compiled = nd.to_numba(f, (np.zeros(2), 0.0), 0.0, 0, False)
    value, (of_x, of_y, nothing), picked, following, negated = caller(compiled, (np.array([1.0, 2]), 3.0), 10, 1, True)
    assert (value, of_y, nothing, picked, following, negated) == (90, 30, None, 2, 2, False)
    assert (type(value), type(following), type(negated)) == (float, int, bool)
    assert_array_equal(of_x, [30, 30])


def test_dtypes_and_empty_arrays(caller):
    single, flags, empty = np.array([1, 2], "f4"), np.array([True, False]), np.zeros((0, 3))
    f = nd.to_numba(lambda x, rate, flags, empty: (x * rate, ~flags, empty.T, nd.sum(empty)), single, 1.0, flags, empty)
    scaled, negated, turned, total = caller(f, single, 0.5, flags, empty)
    assert (scaled.dtype, turned.shape, total) == (np.float32, (3, 0), 0)
    assert_array_equal([scaled, negated], [[0.5, 1], [False, True]])


def test_no_arguments():
    assert nd.to_numba(lambda: nd.sum(nd.ones(3)))() == 3


@pytest.mark.parametrize("example", [np.zeros((3, 4)), np.zeros((4, 3)).T], ids=["C example", "Fortran example"])
def test_layouts(caller, example):
    f, x = nd.to_numba(lambda x: x[:, 1:].T * 2, example), np.arange(12.0).reshape(3, 4)
    spaced = np.repeat(x[::-1], 2, axis=1)[::-1, ::2]
    for given in x, np.asfortranarray(x), spaced, np.broadcast_to(x[0], (3, 4)), x.astype("i4"):
        assert_array_equal(caller(f, given), given[:, 1:].T * 2)


def test_python_may_pass_anything_array_like(slope):
    x, swapped = POINTS[0].copy(), POINTS[0].astype(">f8")
    x.flags.writeable = swapped.flags.writeable = False
    for given in x, swapped, x.tolist(), nd.asarray(x):
        assert_allclose(slope(given), optimize.rosen_der(x), rtol=1e-13)


@pytest.mark.parametrize("given", [np.zeros(5), np.zeros(0), np.zeros((4, 1)), 1.0], ids=np.shape)
def test_another_shape_raises(slope, caller, given):
    with pytest.raises(ValueError, match=r"rosenbrock was compiled for .* shape \(4,\)"):
        caller(slope, given)


def test_a_dtype_that_would_lose_something_raises(caller):
    f = nd.to_numba(lambda x, n: x * n, np.zeros(2, "f4"), 0)
    with pytest.raises(TypeError, match="dtype float32"):
        caller(f, np.zeros(2), 1)
    with pytest.raises(TypeError, match="dtype int64"):
        caller(f, np.zeros(2, "f4"), 1.5)


def test_a_tuple_of_another_length_raises():
    f = nd.to_numba(lambda pair: pair[0] + pair[1], (0.0, 0.0))
    for given in (1.0,), (1.0, 2.0, 3.0):
        with pytest.raises((numba.TypingError, TypeError, ValueError)):
            f(given)


def test_what_is_captured_is_a_snapshot():
    w, data = nd.Variable([1.0, 2.0]), np.array([10.0, 20.0])
    f = nd.to_numba(lambda x, w=w, data=data: x * w + data, np.zeros(2))
    w.assign_add(1.0)
    data[:] = 0
    del w, data
    gc.collect()
    assert_array_equal(f(np.ones(2)), [11, 22])


def test_control_flow():
    def root(a):
        return nd.while_loop(lambda x: nd.abs(x * x - a) > 1e-14, lambda x: (x + a / x) / 2, a)

    def f(a):
        return nd.cond(a > 0, root, lambda a: nd.scan(lambda y, _: (y * a, None), a, length=2)[0], a)

    both = nd.to_numba(nd.value_and_grad(f), 1.0)
    assert_allclose([call(both, 4.0), call(both, -2.0)], [(2, 0.25), (-8, 12)])


def test_an_error_inside_comes_out_and_can_be_caught(caller):
    pick = nd.to_numba(lambda x, i: x[i], np.zeros(3), 0)
    with pytest.raises(IndexError, match=r"test_to_numba\.py"):
        caller(pick, np.zeros(3), 3)

    @numba.njit
    def pick_or_zero(x, i):
        try:
            return pick(x, i)
        except Exception:
            return 0.0

    assert [pick_or_zero(np.arange(1.0, 4), i) for i in (7, -1)] == [0, 3]


def test_an_error_from_a_kernel_keeps_its_type(caller):
    solve = nd.to_numba(nd.linalg.cholesky, np.eye(2))
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        caller(solve, -np.eye(2))
    assert_allclose(caller(solve, 4 * np.eye(2)), 2 * np.eye(2))


def test_side_effects_are_refused():
    count, rng = nd.Variable(0.0), nd.random.default_rng(0)
    with pytest.raises(nd.TracingError, match="writes to a Variable"):
        nd.to_numba(lambda x: count.assign_add(x), 1.0)
    with pytest.raises(nd.TracingError, match="random numbers"):
        nd.to_numba(lambda x: x + rng.normal(), 1.0)
    assert count.item() == 0


def test_what_numba_cannot_hold_is_refused():
    with pytest.raises(TypeError, match=r"results .* not in a dict"):
        nd.to_numba(lambda x: {"x": x}, 1.0)
    with pytest.raises(TypeError, match=r"arguments .* not in a dict"):
        nd.to_numba(lambda p: p["x"], {"x": 1.0})
    with pytest.raises(nd.TracingError, match=r"nd\.cond"):
        nd.to_numba(lambda x: x if x > 0 else -x, 1.0)
