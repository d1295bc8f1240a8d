"""The root of a scalar function between two points."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbdiff.core.errors import ConvergenceError
from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.implicit.functions import as_root
from nbdiff.implicit.krylov import State
from nbdiff.kernels.on_demand.checks import required
from nbdiff.kernels.toolkit.rule_helpers import cast, common_dtype
from nbdiff.ops.creation import asarray
from nbdiff.ops.elementwise import fmax, fmin
from nbdiff.transforms.closures import closure, compiled
from nbdiff.transforms.control_flow.functions import while_loop
from nbdiff.transforms.wrappers import Function, as_function

_MAX_STEPS = 5000  # bisection alone crosses the whole range of floats in 2,100


def narrowed(f: Callable[[Tensor], Tensor], a: Tensor, b: Tensor, fa: Tensor, fb: Tensor) -> tuple[Tensor, Tensor]:
    """The point where `f` changes sign, to the last digits, and its value there.

    This is Chandrupatla's method (1997): inverse quadratic interpolation where that is safe, and otherwise bisection.
    """
    kind = np.finfo(a.dtype)
    least = lambda a, b: (2 * float(kind.eps) * abs(a) + float(kind.tiny)) / abs(b - a)

    def iterate(state: State) -> State:
        a, b, fa, fb, share, count = state
        x = a + share * (b - a)
        fx = f(x)
        keeps_b = (fx < 0) == (fa < 0)
        c, fc = ops.where(keeps_b, a, b), ops.where(keeps_b, fa, fb)
        a, fa, b, fb = x, fx, ops.where(keeps_b, b, a), ops.where(keeps_b, fb, fa)
        place, rise = (a - b) / (c - b), (fa - fb) / (fc - fb)
        is_safe = (rise * rise < place) & ((1 - rise) * (1 - rise) < 1 - place)
        guess = fa / (fb - fa) * fc / (fb - fc) + (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
        share = ops.minimum(ops.maximum(ops.where(is_safe, guess, 0.5), least(a, b)), 1 - least(a, b))
        return a, b, fa, fb, share, count + 1

    def goes_on(state: State) -> Tensor:
        a, b, fa, fb, _, count = state
        return (abs(fa) > 0) & (abs(fb) > 0) & (least(a, b) < 0.5) & (count < _MAX_STEPS)

    a, b, fa, fb, *_ = while_loop(goes_on, iterate, (a, b, fa, fb, 0.5, 0))
    return ops.where(is_b := abs(fb) < abs(fa), b, a), ops.where(is_b, fb, fa)


def _checked_root(of_vector: Callable[[Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    f = lambda x: of_vector(x[None])[0]
    fa, fb = f(a), f(b)
    changes = ((fa <= 0) & (fb >= 0)) | ((fa >= 0) & (fb <= 0))
    a = required(a, changes, "the function must have different signs at the two ends of the bracket")
    x, fx = narrowed(f, a, b, fa, fb)
    # Near a root, the values fall towards zero. Near a jump or a pole they do not.
    eps, room = float(np.finfo(x.dtype).eps), ops.where(abs(a - x) > abs(b - x), a, b) - x
    nearby = abs(f(x + room * fmin(fmax(eps**0.25, eps**0.5 * abs(x / room)), 1)))
    message = "root_scalar found a jump, a pole or NaN where the sign changes, and no root"
    return required(x, abs(fx) <= nearby / 8, message, ConvergenceError)


def root_scalar(f: Function, bracket: Sequence[TensorLike], args: Any = ()) -> Tensor:
    """An `x` between the two ends of the bracket with `f(x, *args) == 0`. `f` must have different signs there."""
    ends, args = list(map(operand, bracket)), args if isinstance(args, tuple) else (args,)
    if len(ends) != 2 or any(x.ndim or x.spec.is_complex for x in ends):
        raise ValueError("a bracket is two real numbers. For many problems at once, use nd.vmap.")
    dtype = common_dtype(*(x.spec for x in ends))
    a, b = (cast(x, dtype if dtype.kind == "f" else FLOAT64) for x in ends)

    def residual(x: Tensor) -> list[Tensor]:
        if (value := asarray(as_function(f)(x.reshape(()), *args))).size != 1:
            raise ValueError(f"root_scalar needs a scalar function, not one of shape {value.shape}. Use nd.vmap.")
        return [cast(value, x.dtype).reshape(1)]

    traced = closure(residual, a[None])
    return as_root(compiled(_checked_root, traced, a, b)[None], traced).reshape(())
