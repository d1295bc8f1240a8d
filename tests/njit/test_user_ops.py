"""Ops made of users' own Numba kernels."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbdiff as nd

X, Y = np.array([0.5, -1.0, 2.0]), np.array([3.0, 1.0, -2.0])


@numba.njit
def times(x, y):
    return x * y


@numba.njit
def times_by_x(g, out, x, y):
    return g * y


@numba.njit
def times_by_y(g, out, x, y):
    return g * x


@numba.njit
def fails(g, out, x, y):
    if len(g):
        raise ValueError("this kernel ran")
    return g


@pytest.fixture(scope="module")
def product():
    return nd.register_op("user_product", times, [times_by_x, times_by_y], jvp=[times_by_x, times_by_y])


def test_values_and_both_modes(product, mode):
    @mode
    def run(x, y):
        return (
            product(x, y),
            *nd.grad(lambda x, y: nd.sum(product(x, y)), (0, 1))(x, y),
            nd.jvp(product, (x, y), (x, y))[1],
        )

    assert_allclose(run(X, Y), [X * Y, Y, X, 2 * X * Y])
    assert nd.registry["user_product"] is product and product.forward is times


def test_under_vmap_and_on_views(product):
    rows = np.arange(6.0).reshape(3, 2).T
    assert_allclose(nd.vmap(product, (0, None))(rows, Y), rows * Y)
    assert_allclose(product(nd.asarray(X)[::-1], list(Y)), X[::-1] * Y)


def test_jacobian(product):
    assert_allclose(nd.jacobian(product)(X, Y), np.diag(Y))


def test_a_derivative_that_it_cannot_supply_raises(product, mode):
    slope = nd.grad(lambda x: nd.sum(product(x, x)))
    with pytest.raises(nd.GradientError, match="user_product"):
        mode(nd.grad(lambda x: nd.sum(slope(x))))(X)
    half = nd.register_op("user_half", times, [times_by_x, None])
    with pytest.raises(nd.GradientError, match=r"user_half.*input 1"):
        mode(nd.grad(lambda y: nd.sum(half(X, y))))(Y)
    with pytest.raises(nd.GradientError, match=r"user_half.*forward mode"):
        mode(lambda x: nd.jvp(half, (x, x), (x, x)))(X)


def test_only_the_kernels_needed_run(mode):
    op, x, y = nd.register_op("user_pruned", times, [times_by_x, fails]), nd.Variable(X), nd.Variable(Y)

    def slope(source):
        with nd.GradientTape() as tape:
            total = nd.sum(op(x, y))
        return tape.gradient(total, source)

    assert_allclose(mode(slope)(x), Y)
    with pytest.raises(ValueError, match="this kernel ran"):
        mode(slope)(y)


def test_a_joint_kernel_is_told_what_is_needed():
    @numba.njit
    def joint(g, out, x, y, needed):
        count = needed[0] + 10 * needed[1]
        return g * count, g * count

    op = nd.register_op("user_joint", times, joint)
    total = lambda x, y: nd.sum(op(x, y))
    assert_allclose(nd.grad(total, 1)(X, Y), 10)
    assert_allclose(nd.jit(nd.grad(total, (0, 1)))(X, Y), 11)


def test_scalars_integers_and_a_shape_rule():
    @numba.njit
    def pick(x, i, scale):
        return x[i] * scale

    @numba.njit
    def pick_by_scale(g, out, x, i, scale):
        return g * x[i]

    op = nd.register_op("user_pick", pick, [None, None, pick_by_scale], shape=lambda *shapes: ())
    assert nd.value_and_grad(lambda scale: op(X, 2, scale))(3.0) == (6, 2)


@pytest.mark.parametrize("shape", [None, lambda x: x])
def test_kernels_with_explicit_signatures(shape):
    same = numba.njit("f8[:](f8[:])")(lambda x: x)
    passed_on = numba.njit("f8[:](f8[:], f8[:], f8[:])")(lambda g, out, x: g)
    op = nd.register_op("user_declared", same, passed_on, shape=shape)
    value, pullback = nd.vjp(op, X)
    assert_allclose([value, *pullback(Y)], [X, Y])


def test_a_kernel_runs_only_on_what_it_is_given(mode):
    op = nd.register_op("user_pole", numba.njit(lambda x: 1 / (x - 1)))
    assert mode(op)(3.0) == 0.5


def test_a_result_of_the_wrong_shape_raises():
    op = nd.register_op("user_misshapen", times, shape=lambda x, y: (7,))
    with pytest.raises(ValueError, match="shape"):
        op(X, Y)


def test_an_edited_kernel_never_runs_stale_code(mode):
    def scaled_by(factor):
        helper = numba.njit(lambda x: x * factor)
        return nd.register_op("user_edited", numba.njit(lambda x: helper(x)))

    assert [mode(scaled_by(factor))(1.0) for factor in (2.0, 3.0)] == [2, 3]


def test_misuse_is_named(product):
    with pytest.raises(TypeError, match="njit"):
        nd.register_op("user_plain", lambda x: x)
    with pytest.raises(ValueError, match="2 inputs"):
        nd.register_op("user_short", times, [times_by_x])
    with pytest.raises(ValueError, match="already registered"):
        nd.register_op("add", times)
    with pytest.raises(TypeError, match="takes 2"):
        product(X)
