"""Other libraries' arrays, and corners of NumPy's behaviour."""

import collections
import operator

import numpy as np
import pandas as pd
import pytest

import nbdiff as nd


class Metres:
    units = "m"

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return ufunc.__name__

    def __array_function__(self, function, types, args, kwargs):
        return function.__name__


def test_an_array_with_its_own_protocols_serves_the_call():
    t = nd.ones(2)
    found = t + Metres(), t ** Metres(), np.multiply(t, Metres()), np.concatenate([t, Metres()])
    assert found == ("add", "power", "multiply", "concatenate")
    assert isinstance(t * pd.Series([1.0, 2.0]), nd.Tensor)
    with pytest.warns(UserWarning, match="units"):
        nd.add(t, Metres())


def test_an_operand_that_is_no_array_gets_its_turn():
    class Other:
        def __radd__(self, other):
            return "mine"

    assert nd.ones(2) + Other() == "mine" and (nd.ones(2) == object()) is False


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_never_changes_its_meaning_in_silence():
    m, t = np.asmatrix([[1.0, 2.0], [3.0, 4.0]]), nd.ones((2, 2))
    assert (t @ m).tolist() == [[4, 6]] * 2 and nd.jit(lambda m: (m * m).A)(m).tolist() == (m * m).tolist()
    with pytest.raises(TypeError, match="@"):
        m * t
    with pytest.warns(UserWarning, match="np.matrix"):
        nd.grad(lambda m: (m * m).sum())(m)


@pytest.mark.parametrize("compare", [operator.lt, operator.ge, operator.eq])
def test_integers_compare_exactly(mode, compare):
    signed, unsigned = np.array([-1, 5, 2**63 - 1]), np.array([2**64 - 1, 5, 2**63], "u8")
    others = -1, 2**63, 2**64, -(2**70)

    def f(a, b):
        return [compare(a, b), compare(b, a), *(compare(x, n) for x in (a, b) for n in others)]

    assert [x.tolist() for x in mode(f)(nd.asarray(signed), nd.asarray(unsigned))] == [
        x.tolist() for x in f(signed, unsigned)
    ]


def test_a_huge_python_integer_is_refused_beside_integers():
    with pytest.raises(OverflowError):
        nd.ones(2, "i1") + 2**70
    assert (nd.ones(1, "i1") / 2**70).item() == 2.0**-70


@pytest.mark.parametrize("k", [2**63 - 1, -(2**70)])
def test_a_diagonal_far_outside(k):
    assert not nd.eye(3, k=k).any() and nd.tril(nd.ones((2, 2)), k).sum() == 4 * (k > 0)


def test_an_empty_mask_fits_any_axis():
    t = nd.ones((3, 2))
    t[np.zeros(0, bool)] = 5.0
    assert t[:, np.zeros(0, bool)].shape == (3, 0) and t.sum() == 6


def test_updates_through_a_mask(mode):
    def f(x):
        y, positive = x.copy(), x > 0
        y[positive] *= 2
        y[positive] += x[positive]
        y[y[:, 0] < 0] -= np.array([1.0, 2.0])
        return y

    x = np.array([[1.0, -2.0], [-3.0, 4.0]])
    assert mode(f)(nd.asarray(x)).tolist() == f(x).tolist()
    assert mode(nd.grad(lambda x: f(x).sum()))(x).tolist() == [[3, 1], [1, 3]]


def test_tensors_in_any_sequence_can_be_joined():
    assert np.concatenate(collections.UserList([nd.ones(1), nd.zeros(1)])).tolist() == [1, 0]


def test_a_transpose_converts_without_a_copy():
    t = nd.ones((2, 3))
    assert np.shares_memory(np.asarray(t.T, copy=False), t.numpy())


def test_complex_steps_are_refused():
    with pytest.raises(ValueError, match="complex"):
        nd.scipy.least_squares(lambda x: x**2 - 4, np.ones(1), jac="cs")


def test_corners_in_which_a_dtype_or_an_infinity_decides():
    np.subtract.at(total := nd.zeros(2), [0], np.array([1], np.uint8))
    assert total.tolist() == [-1, 0]
    assert nd.quantile([-np.inf, 1.0], 1.0) == 1
    assert nd.arange(5, step=1.0).dtype == np.float64
