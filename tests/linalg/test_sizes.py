"""A factorisation takes another route at each size: unrolled, plain loops, LAPACK, or blocks on the pool."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from nbdiff.kernels.matmul import Matmul

SIZES = [1, 2, 3, 4, 5, 12, 13, 192, 193, 401]


def matrices(n, dtype=float, batch=()):
    rng = np.random.default_rng(n)
    a = rng.normal(size=(*batch, n, n))
    return a + 1j * rng.normal(size=a.shape) if dtype is complex else a


def definite(a):
    return a @ a.conj().swapaxes(-1, -2) / a.shape[-1] + np.eye(a.shape[-1])


def everything(linalg, a, positive, b):
    return linalg.solve(a, b), linalg.inv(a), *linalg.slogdet(a), linalg.det(positive / 2), linalg.cholesky(positive)


@pytest.mark.parametrize("n, dtype", [*((n, float) for n in SIZES), *((n, complex) for n in (3, 7, 200))])
def test_values_are_numpys(n, dtype, mode):
    a = matrices(n, dtype, batch=(5,) if n < 20 else ())
    arguments = a, definite(a), a[..., :3].real + 1
    found = mode(lambda *arguments: everything(nd.linalg, *arguments))(*arguments)
    for ours, theirs in zip(found, everything(np.linalg, *arguments), strict=True):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11 * np.abs(theirs).max())


@pytest.mark.parametrize("n, count", [(13, 2), (33, 17), (150, 300), (401, 530)])
@pytest.mark.parametrize("lower, trans", [(True, 0), (True, 1), (False, 0), (False, 1)])
def test_triangular_systems_are_scipys(n, count, lower, trans):
    a, b = definite(matrices(n)), np.random.default_rng(0).normal(size=(n, count))
    expected = scipy.linalg.solve_triangular(a, b, trans=trans, lower=lower)
    assert_allclose(nd.linalg.solve_triangular(a, b, trans=trans, lower=lower), expected, atol=1e-12)


@pytest.mark.parametrize("n", [2, 3, 4, 9, 250])
def test_gradients_have_their_closed_forms(n, mode):
    a = matrices(n)
    positive, b = definite(a), a[0]

    def gaussian(k):
        factor = nd.linalg.cholesky(k)
        return (nd.linalg.solve_triangular(factor, b, lower=True) ** 2).sum() + 2 * nd.log(nd.diagonal(factor)).sum()

    inverse = np.linalg.inv(positive)
    found = mode(nd.grad(lambda k: gaussian((k + k.T) / 2)))(positive)
    assert_allclose(found, inverse - np.outer(inverse @ b, inverse @ b), atol=1e-11)
    by_eigenvalues = nd.grad(lambda k: nd.log(nd.linalg.eigvalsh(k)).sum())
    assert_allclose(mode(by_eigenvalues)(positive), np.tril(inverse) + np.tril(inverse, -1), atol=1e-11)
    assert_allclose(mode(nd.grad(lambda a: nd.linalg.slogdet(a)[1]))(a), np.linalg.inv(a).T, atol=1e-9)
    assert_allclose(mode(nd.grad(nd.linalg.det))(positive) / np.linalg.det(positive), inverse, atol=1e-11)


@pytest.mark.parametrize("n", [2, 4, 9, 250])
def test_one_bad_matrix_in_a_batch_raises(n, mode):
    a = definite(matrices(n, batch=(3,)))
    a[1, -1] = a[1, :, -1] = 0
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        mode(nd.linalg.inv)(a)
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        mode(nd.linalg.cholesky)(a)
    assert_array_equal([x[1] for x in mode(nd.linalg.slogdet)(a)], [0, -np.inf])


@pytest.mark.parametrize("n", [3, 9, 250])
def test_a_nan_spoils_only_its_own_matrix(n, mode):
    a = definite(matrices(n, batch=(2,)))
    a[0, -1, 0] = np.nan
    for name in "inv", "cholesky", "det":
        found = mode(getattr(nd.linalg, name))(a).numpy()
        assert np.isnan(found[0]).any()
        assert_allclose(found[1], getattr(np.linalg, name)(a[1]), atol=1e-12)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("n", [1, 2, 25, 26, 49, 50, 143, 144, 401])
def test_eigenvectors_have_numpys_signs(n, dtype):
    a = matrices(n, complex if dtype == "c16" else float).astype(dtype)  # with a triangle that must not be read
    tolerance = 100 * n * np.finfo(dtype).eps
    for triangle in "LU":
        values, vectors = nd.linalg.eigh(a, triangle)
        expected = np.linalg.eigh(a, triangle)
        assert_allclose(values, expected[0], atol=tolerance)
        signs = np.sign(np.sum(vectors.numpy() * expected[1], 0)) if dtype == "f4" else 1  # NumPy works in float64
        assert_allclose(vectors * signs, expected[1], atol=tolerance)


@pytest.mark.parametrize("n", [3, 150])
@pytest.mark.parametrize("scale", [np.float32(1e-35), np.float32(1e35), 1e-300, 1e300, 0.0])
def test_eigenvalues_of_extreme_sizes(n, scale):
    a = definite(matrices(n)).astype(type(scale))
    assert_allclose(nd.linalg.eigh(a * scale)[0], np.linalg.eigvalsh(a) * scale, rtol=100 * np.finfo(a.dtype).eps)


def test_a_small_determinant_overflows_only_if_its_value_does(mode):
    assert_allclose(mode(nd.linalg.det)(np.diag([1e200, 1e200, 1e-250, -1e-100])), -1e50)


GRAMS = {
    "rows": (lambda m: m @ m.mT, lambda m, t: t @ m.mT + m @ t.mT, lambda m, g: (g + g.mT) @ m),
    "columns": (lambda m: m.mT @ m, lambda m, t: t.mT @ m + m.mT @ t, lambda m, g: m @ (g + g.mT)),
}


@pytest.mark.parametrize("shape", [(20, 30), (3, 20, 30)])
@pytest.mark.parametrize("name", GRAMS)
def test_a_gram_matrix_has_derivatives_of_one_product(name, shape, capsys):
    (gram, tangent, cotangent), rng = GRAMS[name], np.random.default_rng(0)
    m, t = rng.normal(size=(2, *shape))
    g = rng.normal(size=gram(m).shape)
    forward, backward = lambda m, t: nd.jvp(gram, (m,), (t,))[1], nd.grad(lambda m, g: (gram(m) * g).sum())
    for f, other, expected in (forward, t, tangent(m, t)), (backward, g, cotangent(m, g)):
        assert_allclose(nd.jit(f)(m, other), expected, atol=1e-12)
        nd.explain_jit(f, m, other)
        assert capsys.readouterr().out.count("matmul(") == 1


def test_products_that_only_resemble_a_gram_matrix_are_left_alone():
    a, b, c = np.random.default_rng(0).normal(size=(3, 9, 9))
    f = lambda a, b, c: ((g := a @ b) + g.T, a @ b.T + a.T @ b, a @ c + a.T @ b, c @ a + c @ a.T, a @ a.T + a @ a.T)
    for ours, theirs in zip(nd.jit(f)(a, b, c), f(a, b, c)):
        assert_allclose(ours, theirs, atol=1e-13)


@pytest.mark.parametrize("shape", [(130, 130), (3, 80, 70), (1, 1 << 20)])
def test_an_eager_gram_tangent_takes_one_product_only_if_it_is_one(shape, monkeypatch):
    m, t, u = np.random.default_rng(0).normal(size=(3, *shape))
    turned, products = lambda x: x.swapaxes(-1, -2), []
    monkeypatch.setattr(Matmul, "jvp", lambda *x, jvp=Matmul.jvp: (products.append(2), jvp(*x))[1])
    gram = lambda m, t: nd.jvp(lambda m: m @ turned(m), (m,), (t,))
    value, tangent = gram(m, t)
    assert not products
    assert_allclose(value, m @ turned(m), rtol=1e-11, atol=1e-11)
    assert_allclose(tangent, t @ turned(m) + m @ turned(t), rtol=1e-11, atol=1e-11)

    same = nd.asarray(m)
    apart = nd.jvp(lambda a, b: a @ turned(b), (same, same), (t, u))[1]
    assert_allclose(apart, t @ turned(m) + m @ turned(u), rtol=1e-11, atol=1e-11)

    def by_one_side(m):  # the two sides have the same elements, and only one has a derivative
        pushed = nd.jvp(lambda a, b: a @ turned(b), (m, nd.stop_gradient(m)), (direction, direction))[1]
        return (pushed * value).sum()

    direction = nd.asarray(t)
    assert_allclose(nd.grad(by_one_side)(m), value.numpy() @ t, rtol=1e-10, atol=1e-9)
