"""Complex numbers in each transform, and in optimizers, checkpoints and Numba code."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support.oracles import complex_normal

Z = complex_normal(3)


def test_the_gradient_of_a_real_loss_points_uphill(mode):
    assert mode(nd.grad(lambda z: abs(z) ** 2))(3 + 4j) == 6 + 8j
    assert mode(nd.grad(lambda x: (x * (1 + 2j)).imag))(3.0) == 2
    assert_allclose(nd.hvp(mode(lambda z: np.sum(abs(z) ** 2)))(0 * Z, Z), 2 * Z)


def test_a_complex_result_needs_a_promise(mode):
    cube = lambda z: z**3
    for derivative in nd.grad, nd.jacobian:
        with pytest.raises(TypeError, match="holomorphic"):
            derivative(cube)(1j)
        with pytest.raises(TypeError, match="must be complex"):
            derivative(cube, holomorphic=True)(1.0)
        assert mode(derivative(cube, holomorphic=True))(1 + 1j) == 6j
    assert mode(nd.hessian(cube, holomorphic=True))(1 + 1j) == 6 + 6j
    with nd.GradientTape() as tape:
        y = cube(v := nd.Variable(1j))
    with pytest.raises(TypeError, match="output_gradients"):
        tape.gradient(y, v)


@pytest.mark.parametrize("rows", [2, 5])
def test_jacobians_in_both_modes(mode, rows):
    a = complex_normal(rows, 3)
    assert_allclose(mode(nd.jacobian(lambda x: a @ x))(Z.real), a)
    assert_allclose(mode(nd.jacobian(lambda z: (a @ z).real))(Z), a.conj())
    assert_allclose(mode(nd.jacobian(lambda z: a @ z, holomorphic=True))(Z), a)


def test_control_flow_writes_and_custom_rules(mode):
    square = nd.custom_gradient(lambda z: (z * z, lambda g: g * (2 * z).conj()))

    def f(z, xp):
        y = z.copy()
        y[0], y[1:] = 2j, y[1:] * z[0]
        y.imag[2] += 1
        y.real = y.real * 2
        np.add.at(y, [0, 0], z[:2])
        if xp is np:
            return (y * 0.5j * 0.5j if abs(y[0]) > 0 else y) ** 2 + z.sum()
        y = nd.while_loop(
            lambda s: s[1] < 2,
            lambda s: (nd.cond(abs(s[0][0]) > 0, lambda: s[0] * 0.5j, lambda: s[0]), s[1] + 1),
            (y, 0),
        )[0]
        return square(y) + nd.scan(lambda total, x: (total + x, None), 0.0, z)[0]

    assert_allclose(mode(f)(nd.asarray(Z), nd), f(Z, np))
    nd.check_gradients(mode(lambda z: f(z, nd)), (Z,), order=2)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("shape", [(), (7,), (40, 3), (300, 301)])
def test_layouts_and_sizes(mode, shape, dtype):
    z = complex_normal(2, *shape).astype(dtype)
    f = lambda a, b: (a * b.conj() + np.exp(1j * a.real), np.sum(a * b), np.where(a.real > 0, a, 2j).T, np.dot(a.T, b))
    for a, b in z, np.asfortranarray(z), np.flip(z), z.astype(z.dtype.newbyteorder()):
        for ours, theirs in zip(mode(f)(nd.asarray(a), nd.asarray(b)), f(a, b)):
            assert ours.dtype == dtype
            assert_allclose(ours, theirs, atol=20 * np.finfo(dtype).eps * np.max(abs(theirs)))
    views = [nd.asarray(np.flip(z), copy=False)[i].T for i in (0, 1)]
    assert_allclose(views[0] * views[1], (np.flip(z)[0] * np.flip(z)[1]).T, 1e-6)


def test_an_imaginary_part_is_never_dropped_silently():
    with pytest.warns(np.exceptions.ComplexWarning):
        assert_array_equal(nd.asarray(Z).astype(float), Z.real)
    for lose in (
        lambda: nd.zeros(3).__setitem__(..., Z),
        lambda: nd.zeros(3).__iadd__(Z),
        lambda: nd.jvp(nd.sin, (1.0,), (1j,)),
        lambda: nd.special.erf(Z),
        lambda: nd.nn.softmax(Z),
        lambda: nd.optim.SGD().apply_gradients([(1j, nd.Variable(1.0))]),
    ):
        with pytest.raises(TypeError, match="complex"):
            lose()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nd.optim.Adam(0.1, amsgrad=True, global_clipnorm=1.0),
        lambda: nd.optim.Lion(0.1, clipvalue=0.5),
        lambda: nd.optim.SAM(nd.optim.RMSprop(0.1), adaptive=True),
    ],
)
def test_an_optimizer_moves_the_two_parts_as_two_weights(mode, make, tmp_path):
    loss = lambda z: np.sum(abs(z**2 - 1j) ** 2)
    z, parts, optimizer, other = nd.Variable(Z), nd.Variable([Z.real, Z.imag]), make(), make()
    step = mode(lambda: optimizer.minimize(lambda: loss(z), [z]))
    for _ in range(3):
        step(), other.minimize(lambda: loss(parts[0] + 1j * parts[1]), [parts])
    assert_allclose(z, parts[0] + 1j * parts[1])
    nd.save(tmp_path / "z", [z, optimizer, nd.Variable(np.complex64(1j))])
    nd.restore(tmp_path / "z", fresh := [nd.Variable(0 * Z), make(), nd.Variable(0j)])
    step(), fresh[1].minimize(lambda: loss(fresh[0]), [fresh[0]])
    assert_allclose(fresh[0], z)
    assert fresh[2] == 1j


def test_to_numba():
    gradient = nd.to_numba(nd.value_and_grad(lambda z, w: np.sum(abs(np.fft.fft(z * w)) ** 2)), Z, 1j)
    value, found = numba.njit(lambda z: gradient(z, 2j))(Z)
    assert_allclose(value, 12 * np.sum(abs(Z) ** 2))
    assert_allclose(found, 24 * Z)
