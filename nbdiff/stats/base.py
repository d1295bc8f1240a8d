"""From a distribution's formulas in its standard form to its public functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from inspect import Parameter, Signature
from typing import Any, ClassVar, Protocol

from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.rule_helpers import cast, common_dtype

Function = Callable[..., Tensor]
Formula = Any  # a function of as many tensors as its distribution has shapes, which is called on the class
_MEANINGS = {
    "logpdf": "The logarithm of the density.",
    "pdf": "The density.",
    "logpmf": "The logarithm of the probability of a count.",
    "pmf": "The probability of a count.",
    "cdf": "The probability of a value up to this one.",
    "logcdf": "The logarithm of `cdf`.",
    "sf": "`1 - cdf`, accurate in the upper tail.",
    "logsf": "The logarithm of `sf`.",
}


class Published(Protocol):
    def __call__(self, *args: TensorLike, **kwargs: TensorLike) -> Tensor: ...


def promoted(*arguments: TensorLike) -> list[Tensor]:
    """In one floating dtype, so that the logarithm of a Python scalar does not widen float32."""
    tensors = [operand(x) for x in arguments]
    dtype = common_dtype(*(x.spec for x in tensors))
    return [cast(x, dtype if dtype.kind == "f" else FLOAT64) for x in tensors]


def if_valid(value: Tensor, valid: Tensor) -> Tensor:
    """Invalid parameters multiply the value by NaN, which then shows in the gradient too."""
    return value * cast(ops.where(valid, 1.0, math.nan), value.dtype)


class Distribution:
    """The class has the public functions. An instance is frozen: it adds its own arguments after those of a call."""

    _functions: ClassVar[tuple[str, ...]]

    def __init__(self, *args: TensorLike, **kwargs: TensorLike) -> None:
        self._args, self._kwargs = args, kwargs
        for name in self._functions:
            setattr(self, name, partial(self._frozen, getattr(type(self), name)))

    def _frozen(self, function: Function, /, *args: TensorLike, **kwargs: TensorLike) -> Tensor:
        return function(*args, *self._args, **kwargs, **self._kwargs)


class Univariate(Distribution):
    """A subclass names its `_shapes`, and gives formulas that take the standard variate `z` and then those.

    They are `_log_density`, `_cdf` and `_sf`, and where the logarithm of a tail needs care, `_logcdf` and `_logsf`.
    """

    cdf: ClassVar[Published]
    logcdf: ClassVar[Published]
    sf: ClassVar[Published]
    logsf: ClassVar[Published]
    _shapes: ClassVar[tuple[str, ...]] = ()
    _variate: ClassVar[str]
    _placing: ClassVar[dict[str, int]]
    _log_density: Formula
    _cdf: Formula
    _sf: Formula
    _support: Formula = lambda *shapes: (-math.inf, math.inf)
    _is_valid: Formula = lambda *shapes: reduce(ops.logical_and, (x > 0 for x in shapes))
    _logcdf: Formula = None
    _logsf: Formula = None

    def __init_subclass__(cls) -> None:
        for name in cls._functions if "_log_density" in vars(cls) else ():
            setattr(cls, name, staticmethod(cls._published(name)))

    @classmethod
    def _published(cls, name: str) -> Function:
        parameter = partial(Parameter, kind=Parameter.POSITIONAL_OR_KEYWORD)
        optional = [parameter(key, default=value) for key, value in cls._placing.items()]
        signature = Signature([*map(parameter, (cls._variate, *cls._shapes)), *optional])

        def function(*args: TensorLike, **kwargs: TensorLike) -> Tensor:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return cls._evaluate(name, *promoted(*bound.args))

        function.__dict__["__signature__"], function.__doc__ = signature, _MEANINGS[name]
        function.__module__, function.__name__, function.__qualname__ = cls.__module__, name, f"{cls.__name__}.{name}"
        return function

    @classmethod
    def _evaluate(cls, name: str, x: Tensor, *parameters: Tensor) -> Tensor:
        raise NotImplementedError

    @classmethod
    def _probability(cls, name: str, z: Tensor, *shapes: Tensor) -> Tensor:
        if formula := getattr(cls, f"_{name}"):
            return formula(z, *shapes)
        own, rest = (cls._probability(side, z, *shapes) for side in (name[3:], "sf" if name == "logcdf" else "cdf"))
        return ops.where(own < 0.5, ops.log(own), ops.log1p(-rest))

    @classmethod
    def _tail(cls, name: str, z: Tensor, *shapes: Tensor) -> Tensor:
        (low, high), ends = cls._support(*shapes), (-math.inf, 0.0) if name.startswith("log") else (0.0, 1.0)
        before, after = ends if name.endswith("cdf") else ends[::-1]
        value = cls._probability(name, z, *shapes)
        return ops.where((z < low) | (z == -math.inf), before, ops.where(z >= high, after, value))


class Continuous(Univariate):
    _functions = "logpdf", "pdf", "cdf", "logcdf", "sf", "logsf"
    logpdf: ClassVar[Published]
    pdf: ClassVar[Published]
    _variate, _placing = "x", {"loc": 0, "scale": 1}

    @classmethod
    def _evaluate(cls, name: str, x: Tensor, *parameters: Tensor) -> Tensor:
        *shapes, loc, scale = parameters
        z, (low, high) = (x - loc) / scale, cls._support(*shapes)
        if name.endswith("pdf"):
            value = cls._log_density(z, *shapes) - ops.log(scale)
            if low != -math.inf:
                value = ops.where((z < low) | (z > high) | (z == math.inf), -math.inf, value)
            value = value if name == "logpdf" else ops.exp(value)
        else:
            value = cls._tail(name, z, *shapes)
        return if_valid(value, cls._is_valid(*shapes) & (scale > 0) if shapes else scale > 0)


class Discrete(Univariate):
    _functions = "logpmf", "pmf", "cdf", "logcdf", "sf", "logsf"
    logpmf: ClassVar[Published]
    pmf: ClassVar[Published]
    _variate, _placing = "k", {"loc": 0}

    @classmethod
    def _evaluate(cls, name: str, x: Tensor, *parameters: Tensor) -> Tensor:
        *shapes, loc = parameters
        k, (low, high) = ops.stop_gradient(x - loc), cls._support(*shapes)
        if name.endswith("pmf"):
            value = ops.where((k < low) | (k > high) | (ops.floor(k) < k), -math.inf, cls._log_density(k, *shapes))
            value = value if name == "logpmf" else ops.exp(value)
        else:
            value = cls._tail(name, ops.floor(k), *shapes)
        return if_valid(value, cls._is_valid(*shapes))
