"""Replacements for those of NumPy's functions that its protocols do not hand to us."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from itertools import count
from operator import getitem
from typing import Any

import numpy as np

from nbdiff.core.aliasing import freeze, lineage
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, operand
from nbdiff.ops import creation, shapes
from nbdiff.ops.arguments import functions, tensor
from nbdiff.python.numpy_calls import as_operand
from nbdiff.python.replacements import replaces
from nbdiff.python.shadows import promoted
from nbdiff.python.values import as_array, is_live, kind_of, known, laid_out, like_numpy, mapped, stand_in, tensors_in


@replaces("numpy")
def _array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = None, ndmin: int = 0, **_: object
) -> Any:
    if dtype is not None and np.dtype(dtype).kind == "O":
        held = np.empty(np.shape(mapped(stand_in, object)), np.dtype("O"))
        for index in np.ndindex(held.shape):
            held[index] = reduce(getitem, index, object)
        return held
    x = object.tolist() if type(object) is np.ndarray else object
    if not isinstance(x, Tensor):  # NumPy makes each number an array first, so a Python float widens float32
        x = operand(mapped(tensor, x))
    if not x.spec.has_derivative and not is_live(x):
        return np.array(known(x), dtype, ndmin=ndmin)
    keeps = (
        getattr(copy, "name", copy) not in (True, "ALWAYS")
        and kind_of(x) is np.ndarray
        and (dtype is None or dtype == x.dtype)
    )
    return as_array(creation.array(x, dtype, copy=False if keeps else None, ndmin=ndmin))


@replaces("numpy", "asarray", "asanyarray")
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None, **_: object) -> Any:
    return _array(a, dtype, copy=copy)


@replaces("numpy")
def _require(a: Any, dtype: Any = None, requirements: Any = None, *, ndmin: int = 0, **_: object) -> Any:
    """It copies where NumPy would, so that a later write reaches `a` in just the same cases."""
    stands_in = laid_out(a)[2] if isinstance(a, Tensor) else None
    fits = stands_in is not None and np.require(stands_in, None, requirements) is stands_in
    return _array(a, dtype, copy=None if fits else True, ndmin=ndmin)


replaces("numpy", "ascontiguousarray")(lambda a, dtype=None, **_: _require(a, dtype, "C", ndmin=1))
replaces("numpy", "asfortranarray")(lambda a, dtype=None, **_: _require(a, dtype, "F", ndmin=1))
replaces("numpy", "fromiter")(lambda iter, dtype, count=-1: _array(list(iter)[: None if count < 0 else count], dtype))
replaces("numpy", "full")(lambda shape, fill_value, dtype=None, order="C", **_: creation.full(shape, fill_value, dtype))
replaces("numpy", "full_like")(
    lambda a, fill_value, dtype=None, order="K", subok=True, shape=None, **_: creation.full_like(
        a, fill_value, dtype, shape=shape
    )
)
for _name in "float32 float64 complex64 complex128".split():
    replaces("numpy", _name)(partial(creation.asarray, dtype=_name))


@replaces("numpy")
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, **_: object) -> Any:
    start, stop, step = mapped(like_numpy, (0, start, step) if stop is None else (start, stop, step))
    if not tensors_in((start, stop, step)):
        return np.arange(start, stop, step, dtype=dtype)
    count = known(creation.asarray(ops.ceil((stop - start) / tensor(step)), int)).item()
    return creation.asarray(start + tensor(step) * np.arange(max(count, 0)), dtype)


def _of_the_kind(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return f(*mapped(stand_in, args), **mapped(stand_in, kwargs))


for _name in "isscalar iterable shape ndim size result_type common_type can_cast iscomplexobj isrealobj".split():
    replaces("numpy", _name)(partial(_of_the_kind, getattr(np, _name)))


def _blank_like(f: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    """An ndarray costs less than a tensor until one is written into it, and a trace may still branch on it."""
    return f(mapped(stand_in, a), *args, **kwargs)


for _name in "zeros_like ones_like empty_like".split():
    replaces("numpy", _name)(partial(_blank_like, getattr(np, _name)))


@replaces("numpy", "may_share_memory", "shares_memory")
def _share_memory(a: Any, b: Any, *_: object, **__: object) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and lineage(a)[0] is lineage(b)[0]


@replaces("numpy.lib.stride_tricks")
def _as_strided(x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Any:
    owner, whole, part = laid_out(x := tensor(x))
    shape = x.shape if shape is None else tuple(shape)
    own = np.empty(shape, x.dtype).strides if part.flags.c_contiguous else part.strides
    steps = own if strides is None else strides
    offsets = sum(
        (step * i for step, i in zip(steps, np.indices(shape, sparse=True))), part.ctypes.data - whole.ctypes.data
    )
    if x.dtype != owner.dtype or np.any((offsets < 0) | (offsets >= whole.nbytes) | (offsets % x.itemsize != 0)):
        raise ValueError("these strides lead outside the array, or between its elements")
    return freeze(owner.take(offsets // x.itemsize), "from_python gives a copy for as_strided")


@replaces("numpy._core._multiarray_umath", "_array_converter")
class _Converter(list[Any]):
    """What NumPy's Python functions convert their arguments with."""

    def __init__(self, *given: Any) -> None:
        super().__init__(_asarray(x) if tensors_in(x) else np.asanyarray(x) for x in given)
        self._given, self.scalar_input = given, tuple(not x.ndim for x in self)

    def as_arrays(self, subok: bool = True, pyscalars: str = "convert_if_no_array") -> tuple[Any, ...]:
        return tuple(x if pyscalars != "convert" and type(x) in (int, float) else y for x, y in zip(self._given, self))

    def result_type(self, extra_dtype: Any = None, ensure_inexact: bool = False) -> Any:
        others = [extra_dtype] * (extra_dtype is not None) + [0.0] * ensure_inexact
        return np.result_type(*map(stand_in, self.as_arrays()), *others)

    def wrap(self, result: Any, to_scalar: bool | None = None) -> Any:
        return result


def _written(target: Any, values: Any) -> Any:
    """The target, if NumPy cannot do the write itself."""
    return (
        promoted(target)
        if isinstance(target, Tensor) or any(x.spec.has_derivative for x in tensors_in(values))
        else None
    )


@replaces("numpy")
def _place(arr: Any, mask: Any, vals: Any) -> Any:
    if (target := _written(arr, vals)) is None:
        return np.place(arr, *mapped(like_numpy, (mask, vals)))
    positions = np.flatnonzero(like_numpy(mask))
    return _put(target, positions, vals)


@replaces("numpy")
def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> Any:
    if (target := _written(a, v)) is None:
        return np.put(*mapped(like_numpy, (a, ind, v, mode)))
    positions = np.arange(target.size).take(np.ravel(like_numpy(ind)), mode=mode)  # type: ignore[call-overload]
    if positions.size:
        values = tensor(v).take(np.arange(positions.size), mode="wrap")
        target[np.unravel_index(positions, target.shape) if target.ndim else ...] = (
            values if target.ndim else values[-1]
        )
    return None


@replaces("numpy")
def _putmask(a: Any, mask: Any, values: Any) -> Any:
    repeated = tensor(values).take(np.arange(np.size(a)), mode="wrap").reshape(a.shape)
    return _copyto(a, repeated, where=tensor(mask).reshape(a.shape))


@replaces("numpy")
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> Any:
    if not isinstance(target := promoted(dst), Tensor):
        return np.copyto(dst, *mapped(like_numpy, (src, casting, where)))
    target[...] = ops.where(where, src, target)
    return None


@replaces("numpy")
def _choose(a: Any, choices: Any, out: None = None, mode: str = "raise") -> Any:
    index, *arrays = functions["broadcast_arrays"](a, *choices)
    return functions["take_along_axis"](
        shapes.stack(arrays), creation.arange(len(arrays)).take(index[None], mode=mode), 0
    )[0]


@replaces("numpy")
def _compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    return functions["take"](a, np.flatnonzero(like_numpy(tensor(condition) != 0)), axis)


@replaces("numpy", "vectorize.__call__")
def _vectorized(self: np.vectorize, *args: Any, **kwargs: Any) -> Any:
    from nbdiff.python.calls import call

    if self.signature:
        return NotImplemented
    given = {key: x for key, x in (*enumerate(args), *kwargs.items()) if key not in self.excluded}
    shape = np.broadcast_shapes(*(np.shape(mapped(stand_in, x)) for x in given.values()))
    arrays = {key: np.broadcast_to(as_operand(x), shape) for key, x in given.items()}

    def element(index: tuple[int, ...]) -> Any:
        own: dict[Any, Any] = {
            key: arrays[key][index] if key in arrays else x for key, x in (*enumerate(args), *kwargs.items())
        }
        return call(self.pyfunc, *(own.pop(i) for i in range(len(args))), **own)

    results = [element(index) for index in np.ndindex(shape)]
    join = lambda column, k=0: _array(list(column), self.otypes[k] if self.otypes else None).reshape(shape)
    return tuple(map(join, zip(*results), count())) if results and isinstance(results[0], tuple) else join(results)
