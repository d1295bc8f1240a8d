import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose

import nbdiff as nd
from nbdiff import sparse
from nbdiff.sparse import superlu
from support.derivatives import assert_same_derivatives

ROWS, COLUMNS = np.array([0, 2, 1, 0, 2, 2]), np.array([3, 0, 1, 3, 2, 1])
DATA, DENSE = np.arange(1.0, 7), np.cos(np.arange(12.0)).reshape(3, 4)
SCIPYS = scipy.sparse.coo_array((DATA, (ROWS, COLUMNS)))


@pytest.mark.parametrize(
    "given",
    [
        (DATA, (ROWS, COLUMNS)),
        (list(DATA), ([0, 2, 1, 0, 2, 2], COLUMNS.astype(">u2"))),
        (DATA, COLUMNS, [0, 2, 2, 6]),
        SCIPYS,
        SCIPYS.tocsc(),
        scipy.sparse.lil_matrix(SCIPYS),
        SCIPYS.toarray(),
        (3, 4),
    ],
)
def test_the_constructors_are_scipys(given):
    found, expected = sparse.csr_array(given), scipy.sparse.csr_array(given)
    assert_allclose(found.toarray(), expected.toarray())
    assert_allclose(pickle.loads(pickle.dumps(found)).to_scipy().toarray(), expected.toarray())


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: xp.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(3, 5)),
        lambda xp: xp.diags_array([DATA[:3], DATA[:4]], offsets=[-1, 0]),
        lambda xp: xp.diags_array(DATA, offsets=2),
        lambda xp: xp.kron(xp.eye_array(2, 3, k=1), SCIPYS),
    ],
)
def test_regular_patterns(make):
    assert_allclose(make(sparse).toarray(), make(scipy.sparse).toarray())


USES = {
    "times a vector": lambda a: a @ DENSE[0],
    "times a batch": lambda a: a @ np.stack([DENSE.T, 1j * DENSE.T]),
    "on the right": lambda a: nd.asarray(DENSE.T) @ a + DENSE[:, 0] @ a,
    "by name": lambda a: nd.matmul(a, DENSE[0]) + nd.dot(DENSE[1], a.T),
    "times itself": lambda a: a.T @ a,
    "times its own data": lambda a: a @ a.sum(0),
    "sums": lambda a: 2 * a - a[::-1] / 3 + -a,
    "plus a dense one": lambda a: DENSE - a,
    "elementwise": lambda a: a * a[:, ::-1] + DENSE[0] * a,
    "parts": lambda a: a[[2, 0]][:, 1:].sum(1) * a[0, 3] + a[1, 0] + a.diagonal(-1),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_arithmetic_is_that_of_the_dense_matrix(mode, use):
    def loss(data, convert):
        result = use(convert(sparse.coo_array((data, (ROWS, COLUMNS)))))
        result = result.toarray() if isinstance(result, sparse.csr_array) else result
        return (nd.sin(abs(result + 0.1)) * np.arange(1, result.size + 1).reshape(result.shape)).sum()

    ours, dense = (nd.value_and_grad(lambda x, f=f: loss(x, f))(DATA) for f in (lambda a: a, lambda a: a.toarray()))
    assert_allclose(ours[0], dense[0])
    assert_allclose(mode(nd.grad(lambda x: loss(x, lambda a: a)))(DATA), dense[1], atol=1e-12)


def test_a_matrix_is_a_structure_and_mixes_with_scipys(mode):
    gradient = mode(nd.grad(lambda a: (SCIPYS.T @ (SCIPYS + a)).sum()))(sparse.csr_array(SCIPYS))
    assert_allclose(gradient.toarray(), (SCIPYS.toarray() != 0) * SCIPYS.sum(1)[:, None])


def test_a_differentiated_zero_is_an_entry(mode):
    assert mode(nd.grad(lambda x: sparse.csr_array(x).sum()))(np.zeros((2, 2))).tolist() == [[1, 1], [1, 1]]


def test_other_indices_select_another_trace():
    f = nd.jit(lambda rows: sparse.coo_array((DATA, (rows, COLUMNS))).toarray())
    for rows in ROWS, ROWS[::-1].copy():
        assert_allclose(f(rows), scipy.sparse.coo_array((DATA, (rows, COLUMNS))).toarray())


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: sparse.coo_array((DATA, (ROWS, COLUMNS)), shape=(2, 4)), "out of range"),
        (lambda: sparse.coo_array((DATA, (-ROWS, COLUMNS))), "out of range"),
        (lambda: sparse.coo_array((DATA[1:], (ROWS, COLUMNS))), "one length"),
        (lambda: sparse.coo_array((DATA, (DATA, COLUMNS))), "integers"),
        (lambda: sparse.csr_array((DATA, COLUMNS, [0, 9])), "indptr"),
        (lambda: sparse.csr_array(SCIPYS) @ DATA, "does not fit"),
        (lambda: sparse.spsolve(SCIPYS, DATA[:3]), "square"),
        (lambda: sparse.spsolve(sparse.diags_array([1.0, 0.0]), DATA[:2]), "Singular"),
        (lambda: nd.grad(lambda x: sparse.diags_array(x).to_scipy().sum())(DATA), "drop the gradient"),
    ],
)
def test_bad_input_is_named(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


def poisson(k, drift=0.0):
    """Linear elements on a line that is held at both ends, assembled with duplicates."""
    i = np.arange(len(k))
    data = nd.concat([k, k, -k + drift, -k])
    return sparse.coo_array((data, (np.r_[i, i + 1, i, i + 1], np.r_[i, i + 1, i + 1, i])))[1:-1, 1:-1]


SOLVERS = {
    "spsolve": (sparse.spsolve, 0.3),
    "cg": (lambda a, b: sparse.cg(a, b, rtol=1e-13)[0], 0.0),
    "cg from a start": (
        lambda a, b: sparse.cg(lambda x: a @ x, b, b, rtol=1e-13, atol=1e-13, M=lambda x: x / a.diagonal())[0],
        0.0,
    ),
    "gmres": (
        lambda a, b: sparse.gmres(a, b, rtol=1e-13, restart=3, maxiter=500, M=sparse.diags_array(1 / a.diagonal()))[0],
        0.3,
    ),
}


@pytest.mark.parametrize("solve, drift", SOLVERS.values(), ids=SOLVERS)
def test_a_poisson_problem(solve, drift):
    loss = lambda solve: lambda k: (solve(poisson(k, drift), nd.sin(k[1:])) ** 2).sum()
    assert_same_derivatives(loss(solve), loss(lambda a, b: nd.linalg.solve(a.toarray(), b)), 1 + DATA / 5)


@pytest.mark.parametrize("name", ["spsolve", "gmres"])
def test_a_complex_system(name):
    loss = lambda solve: lambda k: (solve(poisson(k * (1 + 1j * k), 0.3j), k[1:]) ** 2).sum().imag
    expected = nd.grad(loss(lambda a, b: nd.linalg.solve(a.toarray(), b)))(1 + DATA / 5)
    assert_allclose(nd.grad(loss(SOLVERS[name][0]))(1 + DATA / 5), expected, rtol=1e-8)


def test_cg_has_the_whole_derivative_where_it_ends_in_one_step():
    a = np.diag([1.0, 2.0, 4.0])
    assert_allclose(nd.jacobian(lambda b: sparse.cg(a, b, rtol=1e-12)[0])(np.eye(3)[0]), np.linalg.inv(a), atol=1e-12)


def test_scipys_operators_serve_as_matrix_and_preconditioner(mode):
    a = poisson(1 + DATA, 0.5).to_scipy()
    ilu = scipy.sparse.linalg.LinearOperator(a.shape, scipy.sparse.linalg.spilu(a.tocsc()).solve)
    f = lambda b: sparse.gmres(scipy.sparse.linalg.aslinearoperator(a), b, rtol=1e-12, M=ilu)[0].sum()
    assert_allclose(mode(nd.grad(f))(DATA[1:]), np.linalg.inv(a.toarray()).sum(0))


@pytest.mark.parametrize("solve", [sparse.cg, sparse.gmres])
def test_no_convergence_is_an_error(mode, solve):
    with pytest.raises(nd.ConvergenceError):
        mode(lambda b: solve(poisson(np.ones(200)), b, maxiter=2))(np.ones(199))


@pytest.mark.parametrize("kept, factorisations", [(64, 2), (1, 4)])
def test_derivatives_share_the_factors_unless_those_were_dropped(mode, monkeypatch, kept, factorisations):
    calls = []
    monkeypatch.setattr(superlu, "splu", lambda *a, **k: calls.append(1) or scipy.sparse.linalg.splu(*a, **k))
    monkeypatch.setattr(superlu, "KEPT_FACTORISATIONS", kept)
    twice = lambda solve: lambda k: solve(poisson(k * k), solve(poisson(k), DATA[1:])).sum()
    found = mode(nd.grad(twice(sparse.spsolve)))(DATA)
    assert_allclose(found, nd.grad(twice(lambda a, b: nd.linalg.solve(a.toarray(), b)))(DATA))
    assert 2 <= len(calls) <= factorisations + 1 and (len(calls) == 2) == (kept > 1)
