"""Matrix functions where eigenvalues repeat, nearly repeat, or lack vectors."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import nbdiff as nd
from support.oracles import complex_normal

TURN = np.linalg.qr(complex_normal(3, 3).real)[0]
SYMMETRIC = {
    "identity": np.eye(3),
    "repeated": TURN * [1, 2, 2] @ TURN.T,
    **{f"a gap of {gap}": TURN * [1, 2, 2 + gap] @ TURN.T for gap in (1e-11, 1e-8, 1e-6, 1e-4)},
}
JORDAN = np.array([[2.0, 1, 0], [0, 2, 1], [0, 0, 2]])
E = complex_normal(3, 3, seed=1).real


def through_blocks(f, a, e):
    """The first and second derivatives along `e`, from the function of a block matrix."""
    blocks = f(np.kron(np.eye(3), a) + np.kron(np.eye(3, k=1), e))
    return blocks[:3, :3], blocks[:3, 3:6], 2 * blocks[:3, 6:]


def along(f, a, e):
    (value, first), (_, second) = nd.jvp(lambda a: nd.jvp(f, (a,), (e,)), (a,), (e,))
    return value, first, second


@pytest.mark.parametrize("a", [*SYMMETRIC.values(), JORDAN], ids=[*SYMMETRIC, "defective"])
@pytest.mark.parametrize("name", ["expm", "logm", "sqrtm"])
def test_general_matrices(name, a):
    ours, expected = getattr(nd.linalg, name), through_blocks(getattr(scipy.linalg, name), a, E)
    assert_allclose(along(ours, a, E), expected, atol=1e-11)
    assert_allclose(np.sum(nd.grad(lambda a: np.sum(TURN * ours(a)))(a) * E), np.sum(TURN * expected[1]), 1e-11)


@pytest.mark.parametrize("a", SYMMETRIC.values(), ids=SYMMETRIC)
def test_a_function_of_the_eigenvalues(a):
    f, e = lambda a: nd.linalg.funm(a, np.log), E + E.T
    for found, expected, error in zip(along(f, a, e), through_blocks(scipy.linalg.logm, a, e), (1e-14, 1e-9, 1e-6)):
        assert_allclose(found, expected, atol=error)
    nd.check_gradients(lambda a: nd.linalg.polar(TURN @ a), (a,), order=2)


def test_the_function_may_be_complex_and_capture_parameters(mode):
    evolve = mode(lambda h, time: nd.linalg.funm(h + h.mT.conj(), lambda energy: np.exp(-1j * time * energy)))
    h = np.stack([np.eye(3), complex_normal(3, 3)])
    assert_allclose(evolve(h, 0.4), scipy.linalg.expm(-0.4j * (h + h.mT.conj())), atol=1e-13)
    nd.check_gradients(evolve, (h, 0.4), order=2)


def test_batches_of_very_different_sizes(mode):
    a = np.stack([np.zeros((3, 3)), E, -30 * E @ E.T, JORDAN * [1, 1e8, 1] * np.triu(np.ones(3), 1)])
    expected = np.array(list(map(scipy.linalg.expm, a)))
    assert_allclose(mode(nd.linalg.expm)(a), expected, 1e-11, 1e-14)
    b = np.stack([np.eye(3), TURN * [1e-6, 1, 1e3] @ TURN.T, expected[1]])
    assert_allclose(mode(nd.linalg.logm)(b), list(map(scipy.linalg.logm, b)), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nd.linalg.sqrtm(-np.eye(2)), np.linalg.LinAlgError, "complex"),
        (lambda: nd.linalg.sqrtm(np.eye(2, k=1)), np.linalg.LinAlgError, "no square root"),
        (lambda: nd.linalg.funm(JORDAN, np.exp), ValueError, "Hermitian"),
        (lambda: nd.linalg.solve_sylvester(np.eye(2), -np.eye(2), np.eye(2)), np.linalg.LinAlgError, "Singular"),
        (lambda: nd.linalg.solve_banded((1, 1), np.ones((2, 3)), np.ones(3)), ValueError, "band"),
        (lambda: nd.check_gradients(lambda a: nd.linalg.funm(a, np.exp), (np.eye(2),), 3), nd.GradientError, "second"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_singular_and_negative_matrices():
    v = TURN[:, :1]
    assert_allclose(nd.linalg.sqrtm(4 * v @ v.T), 2 * v @ v.T, atol=1e-7)
    assert_allclose(nd.linalg.sqrtm(-4 * np.eye(2, dtype=complex)), 2j * np.eye(2))
    assert np.isnan(nd.linalg.logm(np.diag([1.0, 0]))).all()
