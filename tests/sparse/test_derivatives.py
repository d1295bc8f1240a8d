import numba
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import nbdiff as nd
from nbdiff.sparse import derivatives

X, PICKS = 1.5 + np.sin(np.arange(12.0)), np.array([3, 3, 0, -1, 7])
BAND = scipy.sparse.diags_array([1.0, 2.0], offsets=[0, 2], shape=(12, 12)).tocsr()
LAYER = nd.nn.Conv1D(2, 1, 2, nd.random.default_rng(0), dtype=float)
GROUPED = nd.nn.Conv2D(2, 4, 2, nd.random.default_rng(0), strides=(2, 1), padding="same", groups=2, dtype=float)


def written(x):
    y = x * x
    y[2:5] = x[0]
    y[PICKS] = x[5:10]
    np.add.at(y, PICKS, x[:5] ** 3)
    y[::3] += x[1]
    return y


@nd.custom_gradient
def shifted_by_its_rule(x):
    return x, lambda g: nd.roll(g, 1)


EXACT = {
    "stencil": lambda x: x[2:] - 2 * x[1:-1] ** 2 + nd.roll(x, 3)[2:],
    "lookups": lambda x: nd.concat([x[PICKS] * x[PICKS // 2], nd.pad(x[:2], 1)]),
    "writes": written,
    "reductions": lambda x: (x.reshape(3, 4).T.prod(1), nd.exp(x.reshape(2, 6)).sum(0)),
    "products": lambda x: x[:6].reshape(3, 2) @ x[6:].reshape(2, 3),
    "small solves": lambda x: nd.linalg.solve(x.reshape(3, 2, 2) + 3 * np.eye(2), np.ones(2)),
    "sparse products": lambda x: (BAND @ x**2) @ nd.sparse.diags_array(x[1:], offsets=-1),
    "their gradient": nd.grad(lambda x: ((nd.sparse.diags_array(x[1:], offsets=1) @ x) ** 2).sum()),
    "a scan": lambda x: nd.scan(lambda last, row: (row, last * row), x[:2], x.reshape(6, 2), reverse=True),
    "a loop over rows": lambda x: nd.scan(lambda _, row: (None, row[::-1] * x[0]), None, x.reshape(6, 2))[1],
    "a filter": lambda x: np.convolve(x[3:], x[:3], "valid"),
    "a convolution": lambda x: LAYER(x.reshape(1, 6, 2)),
    "its gradient": nd.grad(lambda x: (LAYER(x.reshape(1, 6, 2)) ** 3).sum()),
    "groups and padding": lambda x: GROUPED(x.reshape(1, 3, 2, 2)),
    "their gradient too": nd.grad(lambda x: (GROUPED(x.reshape(1, 3, 2, 2)) ** 3).sum()),
    "an arrow": lambda x: nd.concat([x * x[0], (x * x).sum()[None]]),
    "a rule": shifted_by_its_rule,
    "a constant": lambda x: nd.ones(3),
}
SAFE = {
    "branches": lambda x: nd.where(x > 1.5, x, x[::-1]) * nd.cond(x[0] > 1, lambda: x[1], lambda: x[2]),
    "indices from values": lambda x: x[nd.argsort(x)] + nd.cumsum(x),
    "a while loop": lambda x: nd.while_loop(lambda y: y.sum() < 99, lambda y: y + nd.roll(y, 1), x),
    "pooling": lambda x: nd.nn.MaxPool2D(2, strides=1, padding="same")(x.reshape(1, 3, 2, 2)),
    "njit": numba.njit(lambda x: x[1:] * x[:-1]),
}


@pytest.mark.parametrize("name", EXACT | SAFE)
def test_a_sparse_jacobian_is_the_dense_one(name):
    f = (EXACT | SAFE)[name]
    sparse, dense = nd.sparse_jacobian(f), nd.jacobian(lambda x: nd.ravel_tree(nd.jit(f)(x))[0])
    for x in X, 3 - X:
        assert_allclose(sparse(x).to_scipy().toarray(), dense(x), atol=1e-13)
    assert name in SAFE or sparse(X).nnz == np.count_nonzero(dense(X))


def test_a_hessian_with_a_full_row_takes_few_products(monkeypatch):
    counts, seeds = [], derivatives.seeds
    monkeypatch.setattr(derivatives, "seeds", lambda colours: counts.append(colours.max() + 1) or seeds(colours))
    f = lambda p: ((p["x"][1:] - p["x"][:-1] ** 2) ** 2).sum() * 100 + (nd.exp(p["a"] * p["x"])).sum()
    flat, unravel = nd.ravel_tree({"a": 0.3, "x": np.sin(np.arange(60.0))})
    assert_allclose(
        nd.sparse_hessian(f)(unravel(flat)).toarray(), nd.hessian(lambda x: f(unravel(x)))(flat), atol=1e-12
    )
    assert sum(counts) <= 6


def test_indices_that_are_arguments_give_their_own_pattern():
    jacobian = nd.sparse_jacobian(lambda picks, x: x[picks] ** 2, argnums=1)
    for picks in PICKS, PICKS[::-1] - 1:
        assert jacobian(picks, X).nnz == 5
        assert_allclose(jacobian(picks, X).toarray(), np.diag(2 * X)[picks])


def test_the_entries_are_differentiable():
    f = lambda jacobian: lambda x: (jacobian(written)(x) @ x).prod()
    assert_allclose(nd.grad(f(nd.sparse_jacobian))(X), nd.grad(f(nd.jacobian))(X))


def test_a_given_pattern_is_used_and_checked():
    f = lambda x: BAND @ x**2
    assert_allclose(nd.sparse_jacobian(f, sparsity=BAND)(X).toarray(), BAND.toarray() * 2 * X)
    with pytest.raises(nd.GradientError, match="lacks"):
        nd.sparse_jacobian(f, sparsity=np.eye(12))(X)
    with pytest.raises(ValueError, match="shape"):
        nd.sparse_jacobian(f, sparsity=np.eye(3))(X)


def test_a_pattern_too_large_to_hold_is_refused():
    with pytest.raises(nd.GradientError, match="sparsity="):
        nd.sparse_jacobian(lambda x: x - x.mean())(np.ones(100_000))
