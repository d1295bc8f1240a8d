"""Tensors in other libraries' hands: NumPy's protocols, the array API standard, SciPy and matplotlib."""

import operator
import os
import pickle
import subprocess
import sys

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd

STANDARD = """abs acos acosh add all any arange argmax argmin argsort asarray asin asinh astype atan atan2 atanh
bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor bool broadcast_arrays
broadcast_shapes broadcast_to can_cast ceil clip concat conj copysign cos cosh count_nonzero cumulative_prod
cumulative_sum diff divide e empty empty_like equal exp expand_dims expm1 eye finfo flip float32 float64 floor
floor_divide from_dlpack full full_like greater greater_equal hypot iinfo imag inf int16 int32 int64 int8 isdtype
isfinite isin isinf isnan less less_equal linspace log log10 log1p log2 logaddexp logical_and logical_not logical_or
logical_xor matmul matrix_transpose max maximum mean meshgrid min minimum moveaxis multiply nan negative newaxis
nextafter nonzero not_equal ones ones_like permute_dims pi positive pow prod real reciprocal remainder repeat reshape
result_type roll round searchsorted sign signbit sin sinh sort sqrt square squeeze stack std subtract sum take
take_along_axis tan tanh tensordot tile tril triu trunc uint16 uint32 uint64 uint8 unique_all unique_counts
unique_inverse unique_values unstack var vecdot where zeros zeros_like"""

SCIPY = """
import numpy as np, scipy.integrate, scipy.special, scipy.stats
import nbdiff as nd

x, weights = np.array([0.3, -1.2, 2.0, 0.7]), np.arange(4.0)
for f in scipy.special.logsumexp, scipy.stats.zscore, scipy.integrate.trapezoid:
    value, gradient = nd.value_and_grad(lambda x: nd.sum(f(x) * weights))(x)
    np.testing.assert_allclose(value, np.sum(f(x) * weights))
    differences = [np.sum((f(x + h) - f(x - h)) * weights) / 2e-6 for h in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(gradient, differences, rtol=1e-6)
"""


def test_the_namespace_follows_the_standard():
    x = nd.ones(2, dtype=nd.float32, device="cpu")
    xp, info = x.__array_namespace__(api_version="2025.12"), nd.__array_namespace_info__()
    assert xp is nd and xp.__array_api_version__ == "2025.12"
    assert [name for name in STANDARD.split() if not hasattr(xp, name)] == []
    assert x.to_device(info.default_device()).device in info.devices()
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    assert xp.result_type(x, 1.0) == xp.float32 and xp.finfo(x).bits == 32 and xp.iinfo(xp.int8).max == 127
    assert xp.can_cast(x, xp.float64) and xp.isdtype(x.dtype, "numeric")
    with pytest.raises(ValueError, match="cuda"):
        xp.zeros(2, device="cuda")
    with pytest.raises(ValueError, match="2019"):
        x.__array_namespace__(api_version="2019.01")


def test_scipy_differentiates_through_the_standard():
    pytest.importorskip("scipy", minversion="1.17", reason="older versions convert to ndarrays")
    subprocess.run([sys.executable, "-c", SCIPY], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True)


def test_dlpack_changes_nothing_behind_a_tensor():
    array = np.arange(3.0)
    x = nd.from_dlpack(array)
    array[0] = 7
    assert_array_equal(np.from_dlpack(x), [0, 1, 2])
    assert not np.shares_memory(np.from_dlpack(x), x.numpy())


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (np.trim_zeros, "trim_zeros"),
        (np.sort_complex, "sort_complex"),
        (np.spacing, "spacing"),
        (np.from_dlpack, "DLPack"),
        (lambda x: np.quantile(x, 0.5, method="lower"), "quantile"),
        (lambda x: operator.iadd(np.zeros(2), x), r"array \+= tensor"),
        (lambda x: np.exp(x, out=np.zeros(2)), "out="),
        (lambda x: np.cumsum(x, 0, None, np.zeros(2)), "out="),
        (lambda x: np.add.at(np.zeros(2), [0, 0], x), "add.at"),
        (lambda x: np.copyto(np.zeros(2), x), "copyto"),
        (lambda x: np.fill_diagonal(np.zeros((2, 2)), x), "gradient"),
        (lambda x: np.array([x, x]), "ndarray"),
    ],
)
def test_a_gradient_is_never_dropped(use, named):
    with pytest.raises(TypeError, match=named):
        nd.grad(lambda x: nd.sum(use(x)))(np.ones(2))


def test_a_foreign_ufunc_is_not_taken_for_scipys_of_the_same_name():
    @numba.vectorize(["f8(f8)"])
    def logit(x):
        return 2 * x

    assert_array_equal(logit(nd.asarray([0.25])), [0.5])
    with pytest.raises(TypeError, match="logit"):
        nd.grad(logit)(0.25)


def written_by_numpy(x):
    y = np.outer(x, x)
    np.fill_diagonal(y, x)
    np.multiply(y, x, out=y)
    np.add.at(y, ([0, 0], [1, 1]), x)
    np.cumsum(x, 0, None, y[1])
    np.nan_to_num(y, copy=False)
    return y


def test_numpy_writes_into_a_tensor_and_keeps_the_gradient(mode):
    x, function = np.array([2.0, 3.0]), mode(written_by_numpy)
    assert_allclose(nd.jvp(function, (x,), (np.array([1.0, 0.0]),)), [written_by_numpy(x), [[4, 10], [1, 1]]])


def test_writes_reach_a_tensor_outside_any_recorder_or_raise():
    x = nd.asarray([[np.nan, 1.0], [2.0, 3.0]])
    np.nan_to_num(x, copy=False)
    np.dot(np.eye(2), x[0], x[1])
    assert_array_equal(x, [[0, 1], [0, 1]])
    with pytest.raises(TypeError, match="put"):
        np.put(x, 0, 1)
    with pytest.raises(TypeError, match="copyto"):
        np.copyto(dst=x, src=1.0)


def test_a_tensor_behaves_as_an_array_does():
    from matplotlib.figure import Figure

    x, total = nd.asarray([3.0, 1.5]), np.zeros(2)
    total += x
    assert_array_equal(total, pickle.loads(pickle.dumps(x)))
    assert type(np.trim_zeros(x)) is type(np.sort(x)) is np.ndarray
    assert (f"{x[1]:.2f}", str(x), round(x[1]), 3 in x, x.nbytes) == ("1.50", "[3.  1.5]", 2, True, 16)
    assert_array_equal(Figure().subplots().plot(x, x * 2)[0].get_xydata(), [[3, 6], [1.5, 3]])
    x.sort()
    assert [float(element) for element in x] == [1.5, 3]
