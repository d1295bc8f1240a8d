"""Complex numbers: every record that NumPy can run on them, special values, and PyTorch's derivatives."""

import itertools
import warnings

import mpmath
import numpy as np
import optree
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support import DATA
from support.complex_cases import CASES, derivatives
from support.oracles import complex_normal
from support.records import all_records


def complex_arguments(record, dtype=complex):
    real, imaginary = (record.arguments(record.shapes[0], seed=seed) for seed in (0, 1))
    return [(x + 0.3j * y).astype(dtype) if x.dtype.kind == "f" else x for x, y in zip(real, imaginary)]


def takes_complex(record):
    arrays = complex_arguments(record)
    if record.name in REAL_ONLY or (record.reference and record.name not in WITH_REFERENCES):
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            return any(x.dtype.kind == "c" for x in arrays) and record.expected(*arrays) is not None
        except (TypeError, np.exceptions.ComplexWarning):
            return False


REAL_ONLY = set()
WITH_REFERENCES = set(
    "solve_triangular cho_solve expm sqrtm logm polar solve_sylvester solve_banded convolve lfilter".split()
)
RECORDS = list(filter(takes_complex, all_records()))


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_values_and_derivatives(record):
    arrays = complex_arguments(record)
    function = lambda *arrays: optree.tree_leaves(record.call(nd, *map(nd.asarray, arrays)))
    expected = list(map(np.asarray, optree.tree_leaves(record.expected(*arrays))))
    for run in [function, nd.jit(function)][: 1 + record.traceable]:
        for ours, theirs in zip(run(*arrays), expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert_allclose(ours, theirs, 1e-12, 1e-13 * abs(theirs).max(initial=0))
    if record.differentiable:
        nd.check_gradients(function, arrays, order=1)


SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.3, 2, -3.5, 1e-8, -1e-30, 1e10, -1e30, 100, -710, np.inf, -np.inf, np.nan]
UNARY = "exp exp2 log log2 log10 sqrt reciprocal sign absolute sin cos tan sinh cosh tanh".split()
UNARY += "arcsin arccos arctan arcsinh arccosh arctanh".split()


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("name", UNARY)
def test_branch_cuts_signed_zeros_and_infinities(name, dtype):
    z = np.array(list(itertools.starmap(complex, itertools.product(SPECIAL, SPECIAL))), dtype)
    with np.errstate(all="ignore"):
        found, expected = getattr(nd, name)(z).numpy(), getattr(np, name)(z)
        slack = 30 * np.finfo(dtype).eps * np.nan_to_num(abs(expected), posinf=0) + np.finfo(dtype).tiny
    if name == "arccosh":  # C17 gives this case a value, which older builds of NumPy lack
        expected.imag[(z.real == 0) & np.isnan(z.imag)] = np.pi / 2
    for ours, theirs in (found.real, expected.real), (found.imag, expected.imag):
        is_free = ~np.isfinite(z) & (np.isnan(z) | np.isnan(expected) | (theirs == 0))  # C leaves these signs open
        assert np.isclose(abs(ours), abs(theirs), 30 * np.finfo(dtype).eps, slack, equal_nan=True).all()
        assert_array_equal(*(np.signbit(x[~is_free & ~np.isnan(theirs)]) for x in (ours, theirs)))


@pytest.mark.parametrize("name", ["log1p", "expm1"])
def test_small_arguments_keep_their_digits(name):
    z = np.array([1e-9 + 2e-9j, -3e-20j, 0.2 - 0.1j, -3 + 1j])
    assert_allclose(getattr(nd, name)(z), [complex(getattr(mpmath, name)(complex(x))) for x in z], 1e-15)


@pytest.mark.parametrize(("name", "cut"), [("sqrt", -2), ("log", -2), ("arcsin", 2), ("arccos", -2), ("arccosh", 0.5)])
def test_the_slope_on_a_cut_is_that_of_its_side(name, cut):
    slope = nd.grad(getattr(nd, name), holomorphic=True)
    for side in 1.0, -1.0:
        assert_allclose(slope(complex(cut, side * 0.0)), slope(complex(cut, side * 1e-12)), 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_those_of_pytorch(mode, name):
    """`data/make_complex.py` writes the references."""
    with np.load(DATA / "complex.npz") as stored:
        for key, found in derivatives(name, nd, nd.asarray, lambda f: mode(nd.grad(f)), nd.jvp).items():
            assert_allclose(found, stored[f"{name}/{key}"], 1e-10, 1e-10)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("eigh", (3, 3)),
        ("eig", (3, 3)),
        ("svd", (3, 3)),
        ("svd", (2, 3)),
        ("svd", (9, 2)),
        ("qr", (3, 2)),
        ("qr", (2, 3)),
    ],
)
def test_the_phases_that_lapack_chooses_have_derivatives_too(name, shape):
    options = {"svd": [False], "eigh": ["U"]}.get(name, [])
    f = lambda a: [*getattr(nd.linalg, name)(a, *options), *(nd.linalg.eigh(a) if name == "eigh" else ())]
    a = complex_normal(*shape)
    for ours, theirs in zip(f(a), getattr(np.linalg, name)(a, *options)):
        assert_allclose(ours, theirs, atol=1e-13)
    nd.check_gradients(f, (a,), order=2)


def test_eig_of_a_real_matrix_with_complex_eigenvalues():
    a = np.array([[0.3, -2, 0.5], [1.5, 0.1, 0.2], [0.4, 0.3, 2]])
    for ours, theirs in zip(nd.linalg.eig(a), np.linalg.eig(a)):
        assert_allclose(ours, theirs, atol=1e-14)
    nd.check_gradients(nd.linalg.eig, (a,), order=2)


def test_eigenvalues_may_repeat_but_not_be_defective(mode):
    slope = mode(nd.grad(lambda a: np.sum(np.linalg.eigvals(a) ** 2).real))
    assert_allclose(slope(np.eye(2)), 2 * np.eye(2))
    with pytest.raises(nd.GradientError):
        slope(np.array([[1.0, 1], [0, 1]]))
