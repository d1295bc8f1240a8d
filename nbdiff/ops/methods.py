"""Attaches the operators and NumPy's methods to Tensor."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from nbdiff.core.aliasing import consume, view, view_links, write
from nbdiff.core.foreign import takes_precedence
from nbdiff.core.op import Op, ops
from nbdiff.core.spec import BOOL, INT64
from nbdiff.core.tensor import Tensor, TensorLike, operand, snapshot, value_of
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.ops import calls, complex_parts, dispatch, elementwise, indexing, searching, shapes, sparse, standard
from nbdiff.ops.arguments import functions

_ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "power", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift",
}  # fmt: skip
_COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
_COUNTING = ops.add, ops.subtract, ops.multiply, ops.negative
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
# The functions that are methods as well
SHARED = """all any argmax argmin argpartition argsort astype clip conj conjugate cumprod cumsum diagonal dot max
mean min nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var""".split()


def _like_python(op: Callable[..., Tensor], *operands: Any) -> Tensor:
    """An operator on Python scalars, traced or not, gives a Python scalar, and counts with bools."""
    if not all(x.spec.weak if isinstance(x, Tensor) else type(x) in (int, float, bool, complex) for x in operands):
        return op(*operands)
    if op in _COUNTING:
        operands = tuple(ops.weaken(cast(x, INT64)) if x.dtype == BOOL else x for x in map(operand, operands))
    return ops.weaken(op(*operands))


def _is_array_like(x: object) -> bool:
    protocols = "__array__", "__array_interface__", "__array_ufunc__", "__float__", "__complex__"
    return any(hasattr(x, name) for name in protocols) or (isinstance(x, Sequence) and not isinstance(x, str))


def _binary(op: Op, reflected: bool = False) -> Callable[[Tensor, object], Tensor]:
    def in_general(x: Tensor, other: object) -> Tensor:
        operands: tuple[Any, ...] = (other, x) if reflected else (x, other)
        if op is ops.matmul and sparse.is_sparse(other):
            return sparse.product(*operands)
        if isinstance(other, np.matrix):
            if op in (ops.multiply, ops.power):
                raise TypeError("np.matrix means a matrix product by `*`. Write `@`, or convert it with np.asarray.")
            operands = tuple(y.A if y is other and op is ops.matmul else y for y in operands)
        if not _is_array_like(other) or getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        if takes_precedence(type(other)):
            return getattr(np, op.name)(*operands)
        return _like_python(op, *operands) if x.spec.weak else op(*operands)

    return calls.binary_operator(op, in_general, reflected)


def _unary(op: Op) -> Callable[[Tensor], Tensor]:
    return lambda self: _like_python(op, self) if self.spec.weak else op(self)


_general_power = _binary(ops.power)


def _power(self: Tensor, other: Any) -> Tensor:
    if type(other) is int and other == 2 and self.spec.real_floating and not self.spec.weak:  # by far the commonest
        return ops.square(self)
    if type(other) not in (int, float, Tensor):
        return _general_power(self, other)
    return _like_python(elementwise.power, self, other) if self.spec.weak else elementwise.power(self, other)


def _in_place(op: Op, out_of_place: Callable[[Tensor, Any], Any]) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if not self.ndim and not isinstance(self, Variable):
            return out_of_place(self, other)
        result = op.plan(op.admit((self, other := _kept(other))), {}).results[0]
        if result.shape != self.shape:
            raise ValueError(f"an in-place operation cannot change shape {self.shape} to {result.shape}")
        if "biufc".index(result.dtype.kind) > "biufc".index(self.dtype.kind):
            raise TypeError(f"cannot cast the {result.dtype} result of an in-place {op.name} to {self.dtype}")
        reuses = op.elementwise and op is not ops.power
        write(self, lambda old: cast(consume(op, old, other) if reuses else out_of_place(old, other), self.dtype))
        return self

    return method


def _kept(value: Any) -> Any:
    """An operand that keeps its value while a write makes views stale."""
    return snapshot(value_of(value)) if isinstance(value, Tensor) else value


def _reshape(self: Tensor, *shape: Any, order: str = "C", copy: bool | None = None) -> Tensor:
    """As `nd.reshape`. The extents may be separate arguments."""
    return shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)


def _round(self: Tensor, ndigits: int | None = None) -> Any:
    return int(elementwise.round(self)) if ndigits is None else elementwise.round(self, ndigits)


def _sort(self: Tensor, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
    """Sort in place."""
    indexing.set_item(self, ..., searching.sort(self, operator.index(axis), kind, stable=stable))


def _transpose(self: Tensor, *axes: Any) -> Tensor:
    """As `nd.transpose`. The axes may be separate arguments."""
    return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def _copy(self: Tensor, memo: Any = None) -> Tensor:
    return ops.astype(self, dtype=self.dtype)


def _new_handle(self: Tensor, order: str = "C") -> Tensor:
    """A copy that keeps the gradient. It shares memory with this tensor until one of them is written."""
    return ops.alias(self)


def _fill(self: Tensor, value: TensorLike) -> None:
    """Set every element."""
    indexing.set_item(self, ..., value)


def _flatten(self: Tensor, order: str = "C") -> Tensor:
    """A copy with one axis."""
    return shapes.reshape(self, self.size, order, copy=True)


def _contains(self: Tensor, value: TensorLike) -> bool:
    return bool(ops.equal(self, value).any())


def _rdivmod(self: Tensor, other: TensorLike) -> tuple[Tensor, Tensor]:
    return elementwise.divmod(other, self)


def _dlpack_device(self: Tensor) -> tuple[int, int]:
    return standard.DLPACK_CPU


def _flat(self: Tensor) -> Tensor:
    flat = view(ops.reshape, self, shape=(self.size,))
    links = view_links(flat)
    assert links is not None
    links.slices_are_copies = True
    return flat


def _part(take: Callable[[Tensor], Tensor]) -> property:
    return property(take, lambda self, value: indexing.set_item(take(self), ..., value) if self.ndim else _no_part())


def _no_part() -> NoReturn:
    raise AttributeError("the parts of a scalar cannot be assigned")


def members() -> dict[str, Any]:
    found: dict[str, Any] = {name: functions[name] for name in SHARED}
    found |= {f"__{name}__": _binary(getattr(ops, op)) for name, op in (_ARITHMETIC | _COMPARISONS).items()}
    found |= {f"__{name}__": _unary(getattr(ops, op)) for name, op in _UNARY.items()}
    found["__pow__"] = _power
    for name, op in _ARITHMETIC.items():
        found[f"__r{name}__"] = _binary(getattr(ops, op), reflected=True)
        found[f"__i{name}__"] = _in_place(getattr(ops, op), found[f"__{name}__"])
    found |= {
        "__getitem__": indexing.get_item,
        "__setitem__": indexing.set_item,
        "__array__": sparse.as_ndarray,
        "__array_ufunc__": dispatch.array_ufunc,
        "__array_function__": dispatch.array_function,
        "reshape": _reshape,
        "transpose": _transpose,
        "__array_namespace__": standard.array_namespace,
        "__dlpack__": standard.to_dlpack,
        "__dlpack_device__": _dlpack_device,
        "__contains__": _contains,
        "__divmod__": elementwise.divmod,
        "__rdivmod__": _rdivmod,
        "__round__": _round,
        "device": "cpu",
        "to_device": standard.to_device,
        "__copy__": _copy,
        "__deepcopy__": _copy,
        "copy": _new_handle,
        "fill": _fill,
        "sort": _sort,
        "flatten": _flatten,
        "flat": property(_flat),
        "real": _part(complex_parts.real),
        "imag": _part(complex_parts.imag),
        "itemsize": property(lambda self: self.dtype.itemsize),
        "nbytes": property(lambda self: self.spec.nbytes),
        "T": property(shapes.transpose),
        "mT": property(lambda self: shapes.swapaxes(self, -1, -2)),
    }
    return found


def attach() -> None:
    calls.attach()
    for name, member in members().items():
        setattr(Tensor, name, member)
