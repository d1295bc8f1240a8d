import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose

import nbdiff as nd
from support.records.sparse import DENSE

X, Y = np.array([1.0, -2.0, 3.0]), np.array([0.5, 1.0, 2.0, -1.0])
FORMATS = "bsr coo csc csr dia dok lil".split()


@pytest.mark.parametrize("kind", [f"{name}_{kind}" for name in FORMATS for kind in ("array", "matrix")])
def test_every_format_and_spelling_keeps_the_gradient(kind):
    a = getattr(scipy.sparse, kind)(DENSE)
    products = [lambda x: a @ x, lambda x: x @ a.T, lambda x: nd.matmul(a, x), lambda x: np.dot(x, a.T)]
    if not kind.startswith("coo"):
        products.append(a.dot)
    for product in products:
        value, gradient = nd.value_and_grad(lambda x, product=product: Y @ product(x))(X)
        assert_allclose(value, Y @ DENSE @ X)
        assert_allclose(gradient, Y @ DENSE)


def test_a_matrix_too_large_to_be_dense(mode):
    a = scipy.sparse.eye_array(500_000, k=1, format="csr")
    gradient = mode(nd.grad(lambda x: nd.sum(a @ x)))(np.ones(500_000))
    assert_allclose(gradient, np.arange(500_000) > 0)


def test_a_sparse_vector():
    row = scipy.sparse.coo_array(X)
    assert_allclose(row @ nd.asarray(DENSE.T), DENSE @ X)
    assert_allclose(nd.asarray(DENSE) @ row, DENSE @ X)


def test_a_later_change_to_the_matrix_does_not_reach_the_tape():
    a, x = scipy.sparse.csr_array(DENSE.astype(float)), nd.Variable(X)
    with nd.GradientTape() as tape:
        y = Y @ (a @ x)
    a.data[:] = 0
    assert_allclose(tape.gradient(y, x), Y @ DENSE)


@pytest.mark.parametrize(("part", "value"), [("indices", 3), ("indices", -1), ("indptr", 99), ("indptr", -1)])
def test_a_corrupt_matrix_is_refused(part, value):
    a = scipy.sparse.csr_array(DENSE)
    getattr(a, part)[1] = value
    for product in lambda: a @ nd.asarray(X), lambda: nd.asarray(Y) @ a:
        with pytest.raises(ValueError, match="out of range"):
            product()


def test_what_cannot_be_done_raises():
    a = scipy.sparse.csr_matrix(DENSE)
    with pytest.raises(ValueError, match="inner dimensions"):
        a @ nd.asarray(Y)
    with pytest.raises(TypeError, match="would drop the gradient"):
        nd.grad(lambda x: (a * x).sum())(X)
    with pytest.raises(TypeError, match="would drop the gradient"):
        nd.grad(lambda x: (scipy.sparse.linalg.aslinearoperator(a) @ x).sum())(X)
