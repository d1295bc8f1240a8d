"""What the records leave out: errors, degenerate matrices, the composites, and LAPACK's threads."""

import threading

import numpy as np
import optree
import pytest
import scipy.linalg
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd

RNG = np.random.default_rng(0)
A, TALL, B = RNG.normal(size=(3, 3)), RNG.normal(size=(4, 2)), RNG.normal(size=4)
DEFINITE = A @ A.T + np.eye(3)
SINGULAR = np.array([[1.0, 2.0, 3.0], [2.0, 4.0, 6.0], [1.0, 0.0, 1.0]])

CALLS = {
    "inv": lambda linalg, a: linalg.inv(a),
    "eigvalsh": lambda linalg, a: linalg.eigvalsh(a, "U"),
    "cholesky": lambda linalg, a: linalg.cholesky(a @ a.T, upper=True),
    "svd": lambda linalg, a: (linalg.svd(a[:2]).S, linalg.svd(a, compute_uv=False)),
    "qr": lambda linalg, a: (linalg.qr(a[:, :2], "complete").Q[:, :2], linalg.qr(a, "r")),
    "lstsq": lambda linalg, a: linalg.lstsq(a[:, :2], a[:, 2])[:2],
    "cut": lambda linalg, a: (linalg.pinv(a[:2], rcond=0.99), linalg.lstsq(a, a[0], rcond=0.6)[0]),
    "matrix_power": lambda linalg, a: [linalg.matrix_power(a, n) for n in (-1, 0, 5)],
    "norms": lambda linalg, a: (linalg.matrix_norm(a, ord=np.inf), linalg.vector_norm(a, axis=(0, 1), ord=-1)),
    "products": lambda linalg, a: (linalg.outer(a[0], a[1]), linalg.cross(a, a[0]), linalg.trace(a, offset=1)),
}


@pytest.mark.parametrize("name", CALLS)
def test_numpy_reaches_ours(name):
    def total(a):
        return sum(np.sum(np.sin(x)) for x in optree.tree_leaves(CALLS[name](np.linalg, a)))

    value, gradient = nd.value_and_grad(total)(A)
    assert_allclose(value, total(A))
    assert_allclose(
        np.sum(gradient.numpy() * DEFINITE), (total(A + 1e-7 * DEFINITE) - total(A - 1e-7 * DEFINITE)) / 2e-7, 1e-5
    )


def test_results_are_numpys_named_tuples():
    for name in "eigh", "svd", "qr", "slogdet":
        assert type(getattr(nd.linalg, name)(A)) is type(getattr(np.linalg, name)(A))


def test_ranks():
    assert_array_equal(nd.linalg.matrix_rank(np.stack([A, SINGULAR, 0 * A])), [3, 2, 0])
    x, _, rank, _ = nd.linalg.lstsq(SINGULAR, B[:3])
    assert rank == 2
    assert_allclose(x, np.linalg.lstsq(SINGULAR, B[:3])[0])


def test_lstsq_fits_a_badly_conditioned_system(mode):
    points = np.linspace(0, 1, 60)
    powers, values = np.vander(points, 17), np.exp(points)  # the condition number is nearly 1e12
    coefficients = mode(nd.linalg.lstsq)(powers, values)[0]
    assert_allclose(powers @ coefficients.numpy(), values, rtol=1e-12)


@pytest.mark.parametrize("lower", [False, True])
def test_cho_solve(lower):
    factor = scipy.linalg.cho_factor(DEFINITE, lower)
    assert_allclose(nd.linalg.cho_solve(factor, B[:3], check_finite=False), np.linalg.solve(DEFINITE, B[:3]))


def test_a_singular_or_indefinite_matrix_raises(mode):
    for function, a, message in [
        (nd.linalg.inv, np.stack([A, SINGULAR]), "Singular"),
        (lambda a: nd.linalg.solve_triangular(a, B[:3]), np.triu(A, 1), "Singular"),
        (nd.grad(lambda a: nd.linalg.slogdet(a).logabsdet), SINGULAR, "Singular"),
        (nd.linalg.cholesky, -DEFINITE, "not positive definite"),
        (nd.linalg.det, TALL, "square"),
        (nd.linalg.qr, B, "two-dimensional"),
    ]:
        with pytest.raises(np.linalg.LinAlgError, match=message):
            mode(function)(a)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", "inv det slogdet cholesky eigh svd qr pinv".split())
def test_a_matrix_that_is_not_finite_spoils_only_its_own_result(name, bad):
    found = getattr(nd.linalg, name)(np.stack([np.full((3, 3), bad), DEFINITE]))
    for batch, alone in zip(optree.tree_leaves(found), optree.tree_leaves(getattr(nd.linalg, name)(DEFINITE))):
        assert np.isnan(batch[0].numpy()).any()
        assert_allclose(batch[1], alone)


@pytest.mark.parametrize("a", [SINGULAR, np.ones((3, 3)), np.zeros((3, 3))])
def test_the_hessian_of_det_at_a_singular_matrix(a):
    levi_civita = np.cross(np.eye(3)[:, None], np.eye(3))
    expected = np.einsum("ikm,jln,mn->ijkl", levi_civita, levi_civita, a)
    assert_allclose(nd.hessian(nd.linalg.det)(a), expected, atol=1e-14)


@pytest.mark.parametrize(
    ("function", "scale"),
    [
        (lambda a: nd.linalg.eigh(a)[0].sum(), 1),
        (lambda a: nd.linalg.svd(a).S.sum(), 1),
        (lambda a: nd.trace(nd.linalg.pinv(a)), -1),
        (lambda a: nd.trace(nd.linalg.pinv(a, rtol=0.1)), -1),
    ],
)
def test_derivatives_at_the_identity(function, scale, mode):
    gradient, (_, tangent) = mode(lambda a: (nd.grad(function)(a), nd.jvp(function, (a,), (A,))))(np.eye(3))
    assert_allclose(gradient, scale * np.eye(3), atol=1e-15)
    assert_allclose(tangent, scale * np.trace(A))


def test_a_cutoff_that_drops_only_zeros_leaves_the_second_derivatives():
    a, direction = np.ones((3, 2)), np.sin(np.arange(6)).reshape(3, 2)
    totals = [lambda a, r=rtol: nd.linalg.pinv(a, rtol=r).sum() for rtol in (None, 0.1)]
    for product in nd.hvp, lambda f: lambda a, v: nd.vjp(nd.grad(f), a)[1](v)[0]:
        assert_allclose(*(product(f)(a, direction) for f in totals), equal_nan=False)


@pytest.mark.parametrize("basis", [lambda a: nd.linalg.svd(a).U, lambda a: nd.linalg.qr(a, "complete").Q])
def test_vectors_that_only_complete_a_basis_have_no_derivative(basis):
    assert np.isnan(nd.grad(lambda a: basis(a)[0, -1])(TALL).numpy()).all()
    tangent = nd.jvp(basis, (TALL,), (TALL[::-1],))[1].numpy()
    assert_array_equal(np.isnan(tangent), [[False, False, True, True]] * 4)


def test_results_ignore_the_blas_thread_count_and_leave_it_as_it_was():
    a, results = RNG.normal(size=(300, 300)), []
    expected = nd.linalg.inv(a).numpy()
    with threadpoolctl.threadpool_limits(3, "blas"):
        threads = [threading.Thread(target=lambda: results.append(nd.linalg.inv(a).numpy())) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert {blas["num_threads"] for blas in threadpoolctl.threadpool_info() if blas["user_api"] == "blas"} == {3}
    assert_array_equal(results, [expected] * 4)
