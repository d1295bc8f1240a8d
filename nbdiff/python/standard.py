"""Replacements for Python's builtins, `math` and `cmath`."""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

from nbdiff import special
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, is_concrete, operand
from nbdiff.ops.arguments import functions
from nbdiff.ops.creation import asarray
from nbdiff.python.replacements import replaces
from nbdiff.python.values import as_python, kind_of, stand_in


@replaces("builtins")
def _isinstance(x: object, kinds: Any) -> Any:
    return isinstance(x, kinds) or isinstance(stand_in(x), kinds)


@replaces("builtins")
def _type(*args: Any) -> Any:
    return kind_of(args[0]) if len(args) == 1 and isinstance(args[0], Tensor) else NotImplemented


@replaces("builtins")
def _hasattr(x: object, name: str) -> Any:
    return hasattr(stand_in(x), name) or (not name.startswith("_") and hasattr(x, name))


@replaces("builtins")
def _float(x: Any) -> Any:
    if isinstance(x, Tensor) and x.spec.is_complex:
        raise TypeError("float() takes a real number, not a complex one")
    return as_python(asarray(x, float)) if isinstance(x, Tensor) else NotImplemented


@replaces("builtins")
def _complex(real: Any = 0, imag: Any = 0) -> Any:
    re, im = operand(real), operand(imag)
    return as_python(re + 1j * im if re.spec.is_complex or im.spec.is_complex else ops.pair(_float(re), _float(im)))


@replaces("builtins")
def _int(x: object) -> Any:
    return as_python(asarray(x, int)) if isinstance(x, Tensor) and not is_concrete(x) else NotImplemented


@replaces("builtins")
def _round(x: object, ndigits: int | None = None) -> Any:
    return as_python(asarray(ops.rint(x), int)) if isinstance(x, Tensor) and ndigits is None else NotImplemented


def _extreme(is_better: Callable[[Any, Any], Any], *args: Any, **options: Any) -> Any:
    """Of scalars, with no branch for a trace to depend on."""
    items = list(args[0] if len(args) == 1 else args)
    if options or not items or not all(isinstance(x, int | float) or getattr(x, "ndim", None) == 0 for x in items):
        return NotImplemented
    if all(is_concrete(x) for x in items if isinstance(x, Tensor)):
        return NotImplemented
    best = reduce(lambda best, x: ops.where(is_better(x, best), x, best), items)
    return ops.weaken(best) if all(operand(x).spec.weak for x in items) else best


replaces("builtins", "max")(partial(_extreme, operator.gt))
replaces("builtins", "min")(partial(_extreme, operator.lt))


def _of_numbers(original: Callable[..., Any], ours: Callable[..., Tensor], dtype: type, *args: Any) -> Any:
    numbers = [asarray(x, dtype).reshape(()) for x in args]
    if all(map(is_concrete, numbers)):
        original(*(x.payload.item() for x in numbers))  # which raises outside its domain
    return as_python(ours(*numbers))


_SHARED = "acos acosh asin asinh atan atanh cos cosh exp log10 sin sinh sqrt tan tanh isfinite isinf isnan".split()
_LOGARITHM = {"log": lambda x, base=None: ops.log(x) if base is None else ops.log(x) / ops.log(base)}
_REAL: dict[str, Callable[..., Tensor]] = {
    **{name: functions[name] for name in (*_SHARED, *"atan2 cbrt copysign degrees exp2 expm1 fabs fmod".split())},
    **{name: functions[name] for name in ("log1p", "log2", "pow", "radians")},
    **{name: lambda x, name=name: asarray(functions[name](x), int) for name in ("ceil", "floor", "trunc")},
    **_LOGARITHM,
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.gammaln,
    "gamma": lambda x: special.gamma(x),
    "hypot": lambda *sides: reduce(ops.hypot, sides, operand(0.0)),
}
_COMPLEX: dict[str, Callable[..., Tensor]] = {name: functions[name] for name in _SHARED}
for _module, _table, _dtype in (
    (math, _REAL, float),
    (cmath, _COMPLEX | _LOGARITHM | {"phase": functions["angle"]}, complex),
):
    for _name, _ours in _table.items():
        replaces(_module.__name__, _name)(partial(_of_numbers, getattr(_module, _name), _ours, _dtype))


@replaces("math")
def _fsum(terms: Iterable[Any]) -> Any:
    return _float(sum(terms))


@replaces("math")
def _isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    return bool(
        (a == b) | (abs(a - b) <= ops.maximum(rel_tol * ops.maximum(abs(a), abs(b)), abs_tol)) & ops.isfinite(a - b)
    )


replaces("math", "dist")(lambda p, q: as_python(functions["linalg.norm"](operand(p) - operand(q))))
replaces("cmath", "rect")(lambda r, phi: _complex(r * ops.cos(phi), r * ops.sin(phi)))
replaces("cmath", "polar")(lambda z: (as_python(abs(z)), as_python(functions["angle"](z))))
