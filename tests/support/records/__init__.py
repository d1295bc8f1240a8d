"""One record per op or function. `test_ops.py` runs every check on each; the modules here only list them."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

INF, NAN = np.inf, np.nan
AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 1e-30, -1e30, INF, -INF, NAN]
UNARY = [[(2, 3)], [()], [(0, 2)], [(131,)]]
BINARY = [[(2, 3), (3,)], [(), ()], [(0, 2), (1, 2)], [(2, 1, 67), (3, 1)]]


def normal(rng, shape):
    return rng.normal(size=shape)


def positive(rng, shape):
    return rng.uniform(0.5, 2, shape)


def within_one(rng, shape):
    return rng.uniform(-0.8, 0.8, shape)


def small_integers(rng, shape):
    return rng.integers(1, 6, shape)


def booleans(rng, shape):
    return rng.random(shape) < 0.5


@dataclass
class Record:
    """`call(xp, *arrays)` runs with `xp` as nbdiff, and as NumPy unless there is a `reference(*arrays)`.

    `shapes` has one list of argument shapes per case. Values are checked in every case, and derivatives in the first.
    `draw(rng, shape)`, or one such function per argument, keeps clear of kinks. `points` are lists of arguments at
    which only values are compared, and `slopes` pairs such a list with the gradient of the sum by the first argument.
    `covers` names the primitives that the record exercises, where that is not just its name.
    """

    name: str
    call: Callable
    shapes: Sequence
    draw: Callable | Sequence = normal
    reference: Callable | None = None
    points: Sequence = ()
    slopes: Sequence = ()
    covers: Sequence = ()
    differentiable: bool = True
    traceable: bool = True
    ulps: float = 50  # the error allowed, in units of the precision times the largest result

    def arguments(self, shapes, dtype="f8", seed=0):
        rng = np.random.default_rng(seed)
        draws = [self.draw] * len(shapes) if callable(self.draw) else self.draw
        arrays = [np.asarray(draw(rng, shape)) for draw, shape in zip(draws, shapes, strict=True)]
        return [x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays]

    def expected(self, *arrays):
        with np.errstate(all="ignore"):
            return self.reference(*arrays) if self.reference else self.call(np, *arrays)


def ufunc(name, draw=normal, arity=1, **options):
    """The record of an elementwise function with NumPy's name, tried at all awkward values."""
    grid = [x.ravel() for x in np.meshgrid(*[AWKWARD] * arity)]
    options.setdefault("points", [grid] if draw not in (small_integers, booleans) else [])
    return Record(name, lambda xp, *x: getattr(xp, name)(*x), UNARY if arity == 1 else BINARY, draw, **options)


# These have no values of their own. The tests of jit, control flow and custom derivatives cover them.
STRUCTURAL = (
    "alias weaken barrier reassigned call recompute cond scan while while_vjp custom opaque_to_derivatives".split()
    + ["smoothed", "defined", "assumed"]
)


def all_records():
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [record for module in modules for record in module.RECORDS]
