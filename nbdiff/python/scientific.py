"""Replacements for SciPy's compiled functions. Where ours lacks an argument, SciPy's code is followed instead."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nbdiff import linalg
from nbdiff.core.errors import warn
from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import adjoint, cast, move_axis, squared_size
from nbdiff.ops.arguments import functions, inexact
from nbdiff.python.replacements import ALWAYS, replaces
from nbdiff.python.shadows import promoted

_IDLE = "check_finite", "overwrite_a", "overwrite_b", "overwrite_x", "workers", "lapack_driver", "driver"


def _if_it_fits(ours: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs = {key: x for key, x in kwargs.items() if key not in _IDLE}
    try:
        inspect.signature(ours).bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    return ours(*args, **kwargs)


def _by_name(module: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _if_it_fits(getattr(importlib.import_module(f"nbdiff.{module}"), name), *args, **kwargs)


def adapts(module: str, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(adapter: Callable[..., Any]) -> Callable[..., Any]:
        replaces(f"scipy.{module}", *names or [adapter.__name__.lstrip("_")])(partial(_if_it_fits, adapter))
        return adapter

    return register


_FOURIER = " ".join(f"{x}fft{y}" for x in ("", "i", "r", "ir") for y in ("", "2", "n"))
_ALIKE = {
    ("special", "special"): "lambertw log_softmax logsumexp multigammaln polygamma softmax",
    ("linalg", "linalg"): "block_diag cho_solve det expm inv logm norm polar solve_banded solve_sylvester "
    "solve_triangular sqrtm svd svdvals",
    ("fft", "fft"): f"{_FOURIER} hfft ihfft dct dctn dst dstn idct idctn idst idstn",
    ("fftpack", "fft"): "fft ifft dct dst",
    ("signal", "signal"): "convolve correlate fftconvolve lfilter",
    ("interpolate", "interpolate"): "CubicSpline",
    ("ndimage", "interpolate"): "map_coordinates",
    ("sparse", "sparse"): "coo_array csr_array diags_array kron",
    ("sparse.linalg", "sparse"): "cg factorized gmres",
}
for (_theirs, _ours), _names in _ALIKE.items():
    for _name in _names.split():
        replaces(f"scipy.{_theirs}", _name)(partial(_by_name, _ours, _name))
replaces("scipy.signal", "oaconvolve")(partial(_by_name, "signal", "fftconvolve"))
adapts("signal", "convolve2d")(lambda in1, in2, mode="full": _by_name("signal", "convolve", in1, in2, mode))


@adapts("sparse.linalg")
def _spsolve(A: Any, b: Any) -> Any:
    x = _by_name("sparse", "spsolve", A, b)
    return x[:, 0] if x.shape[1:] == (1,) else x  # SciPy flattens a single column


@replaces("scipy.integrate", "solve_ivp")
def _solve_ivp(*args: Any, **kwargs: Any) -> Any:
    """Ours gives other times and needs a function that can be traced, so it cannot stand in."""
    warn(
        "from_python differentiates the steps of SciPy's solve_ivp, which are chosen for the solution alone. For "
        "derivatives that are as accurate, call nd.integrate.solve_ivp."
    )
    return NotImplemented


_PADDINGS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


@adapts("ndimage")
def _correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    x, taps = (functions["asarray"](y) for y in (input, weights))
    before = len(taps) // 2 + origin
    if mode not in _PADDINGS or not (x.spec.real_floating and 0 <= before < len(taps)):
        return NotImplemented
    padded = functions["pad"](
        move_axis(x, axis, -1), {-1: (before, len(taps) - 1 - before)}, _PADDINGS[mode], constant_values=cval
    )
    result = move_axis(ops.correlate(cast(padded, FLOAT64), cast(taps, FLOAT64)), -1, axis)
    if not isinstance(target := promoted(output), Tensor):
        return functions["asarray"](result, output or x.dtype)
    target[...] = result
    return target


@adapts("signal")
def _sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    states = []
    for i, section in enumerate(functions["atleast_2d"](sos)):
        x = _by_name("signal", "lfilter", section[:3], section[3:], x, axis, None if zi is None else zi[i])
        if zi is not None:
            x, state = x
            states.append(state)
    return x if zi is None else (x, functions["stack"](states))


# Linear algebra


@adapts("linalg")
def _solve(a: Any, b: Any, lower: bool = False, *, assume_a: str | None = None, transposed: bool = False) -> Any:
    a = inexact(a)
    if assume_a in ("sym", "symmetric", "her", "hermitian", "pos", "positive definite"):  # one triangle is read
        half = functions["tril"](a, -1) if lower else functions["triu"](a, 1)
        a = (functions["tril"] if lower else functions["triu"])(a) + (half.mT if "sym" in assume_a else adjoint(half))
    elif assume_a not in (None, "gen", "general"):
        return NotImplemented
    return linalg.solve(a.mT if transposed else a, b)


@adapts("linalg")
def _cholesky(a: Any, lower: bool = False) -> Tensor:
    return linalg.cholesky(a, upper=not lower)


@adapts("linalg")
def _eigh(a: Any, *, lower: bool = True, eigvals_only: bool = False) -> Any:
    found = linalg.eigh(a, "L" if lower else "U")
    return found.eigenvalues if eigvals_only else tuple(found)


@adapts("linalg")
def _qr(a: Any, *, mode: str = "full") -> Any:
    q, r = linalg.qr(a, "reduced" if mode == "economic" else "complete")
    return NotImplemented if mode == "raw" else (r,) if mode == "r" else (q, r)


@adapts("linalg")
def _lstsq(a: Any, b: Any, cond: float | None = None) -> Any:
    x, residuals, rank, s = linalg.lstsq(a, b, cond)
    return x, residuals[0] if np.ndim(b) == 1 and residuals.size else residuals, rank, s


adapts("linalg", "cho_factor")(lambda a, lower=False: (_cholesky(a, lower), lower))
adapts("linalg", "eigvalsh")(lambda a, *, lower=True: _eigh(a, lower=lower, eigvals_only=True))
adapts("linalg", "eig")(lambda a: tuple(linalg.eig(a)))
adapts("linalg", "solve_continuous_lyapunov")(lambda a, q: linalg.solve_sylvester(a, adjoint(inexact(a)), q))
adapts("linalg", "eigvals")(linalg.eigvals)
adapts("linalg", "pinv")(lambda a, *, rtol=None: linalg.pinv(a, rtol=rtol))


# Distances


def _distances(a: Tensor, b: Tensor, metric: Any, p: float) -> Any:
    """Between the vectors along the last axes."""
    orders = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf, "minkowski": p}
    if metric in ("cosine", "correlation"):
        a, b = (x - x.mean(-1, keepdims=True) if metric == "correlation" else x for x in (a, b))
        return 1 - (a * b).sum(-1) / ops.sqrt(squared_size(a).sum(-1) * squared_size(b).sum(-1))
    if metric == "sqeuclidean":
        return squared_size(a - b).sum(-1)
    return linalg.vector_norm(a - b, axis=-1, ord=orders[metric]) if metric in orders else NotImplemented


def _points(x: Any) -> Tensor:
    if (x := functions["asarray"](x, float)).ndim != 2:
        raise ValueError(f"the points must be the rows of a matrix, not an array of shape {x.shape}")
    return x


@adapts("spatial.distance")
def _cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, p: float = 2) -> Any:
    a, b = _points(XA), _points(XB)
    return _distances(a[:, None], b, metric, p) if a.shape[1] == b.shape[1] else NotImplemented


@adapts("spatial.distance")
def _pdist(X: Any, metric: Any = "euclidean", *, p: float = 2) -> Any:
    x = _points(X)
    first, second = np.triu_indices(len(x), 1)
    return _distances(x[first], x[second], metric, p)


@adapts("spatial.distance")
def _squareform(X: Any, force: str = "no", checks: bool = True) -> Any:
    from scipy.spatial.distance import squareform

    if (x := inexact(X)).ndim == 2:
        return x[np.triu_indices(len(x), 1)]
    return functions["pad"](x, (1, 0))[squareform(np.arange(1, x.size + 1), force)]


# Distributions


def _of_distribution(method: str, self: Any, *args: Any, **kwargs: Any) -> Any:
    import scipy.stats

    ours = getattr(importlib.import_module("nbdiff.stats"), str(self.name), None)
    is_scipys = ours is not None and type(self) is type(getattr(scipy.stats, self.name))
    return _if_it_fits(getattr(ours, method), *args, **kwargs) if is_scipys else NotImplemented


for _kind, _density in ("rv_continuous", "pdf"), ("rv_discrete", "pmf"):
    for _name in _density, f"log{_density}", "cdf", "logcdf", "sf", "logsf":
        replaces("scipy.stats", f"{_kind}.{_name}")(partial(_of_distribution, _name))


def _of_vectors(name: str, method: str, self: object, *args: Any, **kwargs: Any) -> Any:
    result = _if_it_fits(getattr(getattr(importlib.import_module("nbdiff.stats"), name), method), *args, **kwargs)
    return result if result is NotImplemented else result.squeeze()


for _name in "multivariate_normal", "dirichlet":
    for _method in "logpdf", "pdf":
        replaces("scipy.stats", f"{_name}.__class__.{_method}")(partial(_of_vectors, _name, _method))
replaces("scipy.stats", "multivariate_normal.__class__.__call__")(
    lambda self, *args, **kwargs: _by_name("stats", "multivariate_normal", *args, **kwargs)
)


@replaces("scipy.spatial.transform._rotation", "select_backend")
def _rotations_in_python(*_: object, **__: object) -> Any:
    """From SciPy 1.17, rotations have a second implementation, for other libraries' arrays."""
    return sys.modules["scipy.spatial.transform._rotation_xp"]


ALWAYS.add(_rotations_in_python)
