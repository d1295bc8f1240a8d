"""NumPy's own functions, called on tracked tensors, against the same calls on arrays."""

import inspect

import numpy as np
import optree
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from nbdiff.ops.arguments import functions

_rng = np.random.default_rng(0)
ARRAYS = {"v": _rng.normal(size=4), "m": _rng.normal(size=(3, 4)), "c": _rng.normal(size=(2, 3, 4))}
CONSTANTS = {"np": np, "nan": np.nan, "inf": np.inf, "holes": np.array([0, np.nan, 0, 0]), "w": np.arange(1.0, 5)}

# Expressions, separated by semicolons.
CALLS = {
    "products": """np.dot(c, m.T); np.dot(m, c.mT); np.dot(2, v); v.dot(v); np.inner(c, m); np.vdot(m, m)
        np.outer(m, v)
        np.tensordot(c, m); np.tensordot(c, m, ([2, 1], [1, 0])); np.tensordot(v, v, 0); np.kron(v, m); np.vecdot(c, v)
        np.vecdot(m, m, axis=0); np.cross(m, m[::-1], axis=0); np.cross(m.T, v[:3]); w @ m.T; w * v""",
    "matrices": """np.diag(v, 2); np.diag(v, -1); np.diag(m, 1); np.diagonal(c, -1, 2, 1); np.diagonal(m, 9)
        np.diagonal(m, -9); np.trace(c, 1, 1, 2); m.trace(); np.tril(c, -1); np.triu(m, 1); np.triu(v)
        np.matrix_transpose(c); m[np.triu_indices_from(m)]; m[np.diag_indices_from(m[:, 1:])]; v * np.isreal(v)""",
    "einsum": """np.einsum('ij,kj', m, m); np.einsum('...j,...j', c, m); np.einsum('ii', m[:, 1:]); np.einsum('cBa', c)
        np.einsum('ij,ij,j->i', m, m[:1], v); np.einsum('i,j', v, v); np.einsum(',i...->...', 2.0, c)
        np.einsum(c, [0, ..., 1], v, [1], [..., 0]); np.einsum('iji->j', c[:, :, :2]); np.einsum('ij->', m[:0])
        np.einsum('ij, jk, kl -> il', m, m.T, m, optimize='optimal'); np.einsum('j,j', v[:1], v)""",
    "shapes": """np.reshape(c, (4, 6), order='F'); m.flatten('F'); np.ravel(m, 'F'); m.flat[::5]; np.concat([v, v])
        np.permute_dims(c, (1, 0, 2)); np.atleast_1d(v[0], m); np.atleast_2d(v); np.atleast_3d(v, m, v[0])
        np.hstack([v, 1.0]); np.hstack((m, m)); np.vstack([m, v]); np.dstack([v, v]); np.column_stack([m.T, v])
        np.block([[m, m], [v, v]]); np.append(m, 1); np.delete(m, [0, -1], 1); np.split(v, 2); np.split(m, [1, 9], -1)
        np.array_split(v, 3); np.hsplit(m, 2); np.vsplit(m, 3); np.unstack(c, axis=1); np.fliplr(m); np.flipud(m)
        np.roll(m, 5); np.roll(c, (1, -2), (0, 2)); np.roll(m, 1, (0, 1)); np.roll(m, np.argmax(v), 1); np.tile(m, 2)
        np.tile(v, (2, 0, 1)); np.repeat(m, 2); m.repeat([1, 0, 2], axis=0); np.broadcast_arrays(v, m[:, :1])
        np.meshgrid(v, m[:, 0], v[:2]); np.meshgrid(v, v, indexing='ij', sparse=True); np.meshgrid(v)
        np.pad(m, ((1, 0), (2, 1)), constant_values=((1, 2), (3, 4))); np.pad(v, 6, 'reflect'); np.pad(m, 1, 'edge')
        np.pad(v, (5, 1), mode='symmetric'); np.pad(m, (1, 2), 'wrap'); np.take(v, [7, -9], mode='wrap')
        np.take(v, [7, -9], mode='clip'); np.copy(m, order='K'); np.zeros_like(m, None, 'C'); np.logspace(*v[:2], 3)
        np.linspace(v, 1, 3, False, True); np.linspace(v[0], [v[1], 2], retstep=True); np.full_like(m, [*v[:3], 1])""",
    "elementwise": """np.acos(v / 9); np.atan2(v, w); np.pow(w, v); np.clip(v, a_min=0, a_max=None)
        np.clip(v, 0, 1, None); np.clip(v, max=0.2); v.clip(min=0)
        np.round(m, 1); np.around(99 * v, -1); v.round(); divmod(v, 0.3); np.fabs(v); np.fmax(v + holes, 0)
        np.fmin(0, v + holes); np.heaviside(v, 0.5); np.degrees(v); np.radians(v); np.float_power(w, v); v.real; v.imag
        np.conj(v); np.select([v > 0.3, v > 0], [v, -v], 2); np.nan_to_num(v + [inf, nan, -inf, 0], posinf=3, neginf=2)
        np.isclose(v + [inf, nan, 0, 0], [inf, nan, -inf, 0], atol=1, equal_nan=True); np.allclose(v, v + 1e-3)
        np.array_equal(v, v); np.array_equal(v, m); np.add.outer(v, m); np.add(v, 1, dtype='f8', casting='same_kind')
        np.divide(1, v, out=np.zeros_like(v), where=v > 0); np.where(v > 0)""",
    "reductions": """np.sum(m, 0, None, None, True); np.sum(a=m, where=m > 0); np.mean(m, 1, where=w > 1); np.ptp(m, 0)
        np.max(m, 0, initial=0.2); np.min(m, initial=9, where=m > 0); np.max(v[:0], initial=1); np.var(m, correction=1)
        np.std(m, 0, None, None, 1); np.add.reduce(m); np.maximum.reduce(m, axis=None); np.add.accumulate(m)
        np.multiply.accumulate(m, 1); np.count_nonzero(m > 0, 1); m.cumsum(); np.cumprod(v[0]); np.cumsum(v > 0)
        np.cumulative_sum(m, axis=1, include_initial=True); np.cumulative_prod(v[:0], include_initial=True)
        np.sum(v[0], -1); np.max(v[0], 0, keepdims=True); np.argmin(v[0], -1); np.add.reduce(v[0])""",
    "statistics": """np.average(m); np.average(m, 1, w, True); np.average(c, (2, 1), m.T ** 2)
        np.average(m, 0, None, True)
        np.median(m, 0); np.median(c, (0, 2), keepdims=True); np.median(v + holes); np.quantile(m, [0, 0.4, 1], 1)
        np.percentile(c, 30, keepdims=True); np.quantile(v[:1], 0.5); np.cov(m); np.cov(v); np.cov(v, v * v, bias=True)
        np.cov(m, rowvar=False); np.cov(m, fweights=[1, 2, 1, 3], aweights=w); np.corrcoef(m); np.nansum(m + holes, 0)
        np.nanmean(m + holes, 1); np.nanstd(m + holes, 1, ddof=1); np.nanmin(m + holes); np.bincount([3, 0, 3, 1], v)
        np.bincount(np.argsort(v), minlength=6)""",
    "calculus": """np.diff(m, 2); np.diff(m, axis=0, prepend=0, append=m); np.diff(v > 0); np.gradient(m)
        np.gradient(m, 2)
        np.gradient(m, w * w + v, axis=1, edge_order=2); np.gradient(v, v[0], edge_order=2); np.trapezoid(m, v)
        np.trapezoid(c, m[:, 0], axis=1); np.trapezoid(m, dx=v[0], axis=0); np.trapezoid(m, m * m); np.polyval(v, m)
        np.polyval([1, 2], v); np.interp(3 * m, w, v, left=7); np.interp(9 * m, w, v, period=3.5)
        np.convolve(v, m[0, :2])
        np.convolve(v[:2], v, 'valid'); np.correlate(v[:2], v, 'same'); np.correlate(v, v[:2], 'same')
        np.correlate(v[:3], v, 'full')""",
    "searching": """np.sort(m, None); np.argsort(m + holes, kind='stable'); np.searchsorted(w, 3 * m); np.nonzero(m > 0)
        np.searchsorted(v, v, 'right', np.argsort(v)); np.isin(m, m[1]); np.isin(v, [], invert=True); np.argwhere(m > 0)
        np.flatnonzero(m > 0); np.unique(np.tile(v, 2), True, True, True); np.unique(m[[0, 1, 0]], axis=0)
        np.unique_all(m)[:]; np.unique_counts(v)[:]; np.unique_inverse(m)[:]; np.sort(np.unique_values(v))""",
}


def results(expression, arrays):
    return optree.tree_leaves(eval(expression, CONSTANTS | arrays))


@pytest.mark.parametrize("group", CALLS)
def test_numpy_functions_keep_their_values_and_derivatives(group):
    tensors = optree.tree_map(nd.asarray, ARRAYS)
    direction = optree.tree_map(lambda x: np.cos(9 * x), ARRAYS)
    moved = [optree.tree_map(lambda x, d, h=h: x + h * d, ARRAYS, direction) for h in (1e-6, -1e-6)]
    for expression in map(str.strip, CALLS[group].replace("\n", ";").split(";")):
        with nd.ForwardAccumulator(tensors, direction) as accumulator:
            found = results(expression, tensors)
        for ours, *theirs in zip(found, *(results(expression, x) for x in (ARRAYS, *moved)), strict=True):
            expected, ahead, behind = map(np.asarray, theirs)
            assert isinstance(ours, nd.Tensor), expression
            assert_allclose(ours.numpy(), expected, 1e-12, 1e-13, strict=True, err_msg=expression)
            if expected.dtype.kind == "f" and np.isfinite(expected).all():
                tangent = accumulator.jvp(ours, unconnected_gradients="zero")
                assert_allclose(tangent, (ahead - behind) / 2e-6, 1e-5, 1e-7, err_msg=expression)


BAD_CALLS = """np.tensordot(m, m, 1); np.einsum('ij,jk', m, m); np.einsum('i->j', v); np.einsum('ii', m); np.diag(c)
    np.einsum('ij', v); np.split(v, 3); np.pad(v, -1); np.pad(v, 0.5); np.repeat(v, -1); np.repeat(v, [1, 2])
    np.tile(v, -1); np.convolve(v, []); np.convolve(m, v); np.interp(v, w, v[:2]); np.gradient(v[:1]); np.diff(v[0])
    np.cumulative_sum(m); np.cumsum(m, 2); np.quantile(v, 2); np.bincount([-1, 0, 0, 0], v); np.bincount([1], v)
    np.bincount(v); np.average(m, weights=w); np.searchsorted(m, v); np.vecdot(v, v[:1]); np.max(v, where=v > 0)
    np.block([[v], v]); np.reshape(m.T, 12, copy=False); np.nonzero(v[0]); np.sum(v[0], 1)
    np.clip(v, 0, 1, min=0)"""


def test_bad_arguments_raise_what_numpy_raises():
    for expression in map(str.strip, BAD_CALLS.replace("\n", ";").split(";")):
        with pytest.raises((ValueError, TypeError, IndexError)) as expected:
            results(expression, ARRAYS)
        with nd.GradientTape(), pytest.raises(expected.type):
            results(expression, optree.tree_map(nd.asarray, ARRAYS))


def test_positional_arguments_are_in_numpys_order():
    def positional(function):
        return [p for p in inspect.signature(function).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]

    for name, ours in functions.items():
        theirs = getattr(np, name, None)
        if inspect.isfunction(ours) and inspect.isfunction(inspect.unwrap(theirs)) and name != "astype":
            for mine, numpys in zip(positional(ours), positional(theirs)):
                assert mine.name == numpys.name or mine.kind is mine.POSITIONAL_ONLY or name == "empty_like", name


def test_numpys_keywords_work_on_our_functions_too():
    assert_array_equal(nd.clip([-1, 5], a_min=0, a_max=2), [0, 2])
    points, step = nd.linspace(0, 1, 3, retstep=True)
    assert_array_equal([*points, step], [0, 0.5, 1, 0.5])


def test_a_python_float_is_float64_where_numpy_makes_an_array_of_it(mode):
    single = ARRAYS["v"].astype("f4")
    assert mode(nd.dot)(single, 0.5).dtype == np.dot(single, 0.5).dtype


def test_cov_needs_a_weight_for_each_observation():
    with pytest.raises(ValueError, match="each of 4"):
        nd.cov(ARRAYS["m"], fweights=[2])


@settings(max_examples=40)
@given(st.lists(st.sampled_from([0.0, -0.0, 1.0, 2.0, -np.inf, np.inf, np.nan]), max_size=70))
def test_sorting_is_stable_and_puts_nan_last(values):
    x = np.array(values)
    assert_array_equal(nd.argsort(x), np.argsort(x, stable=True))
    descending = sorted(range(len(x)), key=lambda i: (not np.isnan(x[i]), 0 if np.isnan(x[i]) else -x[i]))
    assert_array_equal(nd.argsort(x, descending=True), descending)
    for side in "left", "right":
        assert_array_equal(nd.searchsorted(np.sort(x), x, side), np.searchsorted(np.sort(x), x, side))


def test_cumprod_has_its_second_derivatives_at_zeros(mode):
    hessian = mode(nd.hessian(lambda x: nd.cumprod(x).sum()))(nd.asarray([0.0, 5.0, 0.0]))
    assert_allclose(hessian, [[0, 1, 5], [1, 0, 0], [5, 0, 0]])


def test_a_float32_cumsum_does_not_drift():
    assert_allclose(nd.cumsum(np.full(1_000_000, 1 / 255, "f4"))[-1], 1e6 / 255, rtol=1e-6)


@pytest.mark.parametrize("function", [nd.nonzero, nd.unique, nd.bincount, lambda x: x[x > 0], lambda x: x.repeat(x)])
def test_a_shape_that_depends_on_traced_values_points_to_where(function):
    with pytest.raises(nd.TracingError, match="where"):
        nd.jit(function)(np.arange(3))


def test_a_traced_bincount_raises_beyond_its_bins():
    with pytest.raises(IndexError):
        nd.jit(lambda x: nd.bincount(x, minlength=2))(np.arange(3))
