"""The Tensor, and how arrays become tensors and tensors arrays.

The other packages know a tensor by three attributes, `spec`, `serial` and `payload`, and by the functions of this
module. None of these is API.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nbdiff.core import hooks
from nbdiff.core.copies import private_copy
from nbdiff.core.errors import GradientError, TracingError, warn
from nbdiff.core.foreign import warn_of_lost_meaning
from nbdiff.core.recorder import EAGER, current, under
from nbdiff.core.spec import BOOL, COMPLEX128, FLOAT64, INT64, DType, Shape, Spec, array_spec, make_spec, supported

if TYPE_CHECKING:
    from nbdiff.core._methods import Methods
    from nbdiff.core.aliasing import Origin, OwnerLinks, ViewLinks
    from nbdiff.core.graph import Var
else:
    Methods = object  # `nbdiff.ops.methods` attaches the operators, and NumPy's methods

serials = itertools.count(1)
# Under `from_python`, the errors of values that had no way through. There, Python may also look at traced flags.
refusals: ContextVar[list[Exception] | None] = ContextVar("nbdiff_refusals", default=None)
INTERNAL = "payload", "serial", "spec"
WEAK_FLOAT, WEAK_INT = make_spec((), FLOAT64, None, True), make_spec((), INT64, None, True)
WEAK_COMPLEX = make_spec((), COMPLEX128, None, True)

_USE_CONTROL_FLOW = "Branch with nd.cond or nd.where, loop with nd.while_loop or nd.scan, or return the tensor."
_BUILD_TENSORS = "Or build arrays with nd.array, nd.stack or nd.zeros, and index nd.asarray(table)."
_AVOID_FLOATS = "Or use nbdiff's functions in place of those in `math`, and write into an array from nd.zeros."
_INDEX_WITH_ARRAYS = "Pass an axis or a size as a Python int, and write x[i : i + n] as x[i + nd.arange(n)]."


class Tensor(Methods):
    """A handle on an immutable array. Make one with `nbdiff.asarray`."""

    __slots__ = ("__weakref__", "_links", "payload", "serial", "spec")
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 100.0
    __pandas_priority__ = 5000  # above a DataFrame's, so that `column - tensor` is our op
    _is_variable = False

    def __init__(self, payload: np.ndarray | Var | None, spec: Spec, serial: int = 0) -> None:
        self.payload: Any = payload  # an ndarray, a graph's Var while tracing, or None where a rule needs only the spec
        self.spec = spec
        self.serial = serial or next(serials)  # names the value, for recorders; id() would be reused
        self._links: ViewLinks | OwnerLinks | Origin | None = None

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in INTERNAL]

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def size(self) -> int:
        return self.spec.size

    def numpy(self) -> np.ndarray:
        """A read-only view that never changes. No gradient flows through it."""
        tensor = self._read()
        current().note_exit(tensor)
        view = concrete(tensor, "numpy()").view()
        view.flags.writeable = False
        return view

    def item(self, *index: SupportsIndex) -> Any:
        """One element as a Python scalar. No gradient flows through it."""
        return self.numpy().item(*index)

    def tolist(self) -> Any:
        """The elements as nested lists of Python scalars. No gradient flows through them."""
        return self.numpy().tolist()

    def _read(self) -> Tensor:
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        data = untracked(self, "converting to an ndarray", _BUILD_TENSORS)
        return np.array(
            self.numpy() if copy is False else data, dtype, copy=copy is not False, order="K" if copy is False else "C"
        )

    def __float__(self) -> float:
        return float(_only_element(untracked(self, "float()", _AVOID_FLOATS)))

    def __complex__(self) -> complex:
        return complex(_only_element(untracked(self, "complex()", _AVOID_FLOATS)))

    def __int__(self) -> int:
        return int(_only_element(concrete(self._read(), "int()")))

    def __index__(self) -> int:
        return concrete(self._read(), "a Python index or size", _INDEX_WITH_ARRAYS).__index__()

    def __bool__(self) -> bool:
        flag = self != 0 if is_followed() and self.spec.has_derivative else self
        return bool(concrete(flag._read(), "a Python `if`, `while`, `and`, `or` or `not`"))

    def __len__(self) -> int:
        if not self.spec.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.spec.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def _shown(self) -> np.ndarray | Var:
        with under(current().tracer or EAGER):  # looking is no read, as far as a tape is concerned
            return self._read().payload

    def __repr__(self) -> str:
        name, data = "Tensor" if type(self).__name__.startswith("_") else type(self).__name__, self._shown()
        if type(data) is not np.ndarray:
            return f"{name}(traced {self.spec})"
        return f"{name}({np.array2string(data, separator=', ', prefix=name + '(')}, dtype={self.dtype})"

    def __str__(self) -> str:
        data = self._shown()
        return str(data) if type(data) is np.ndarray else repr(self)

    def __format__(self, format_spec: str) -> str:
        return format(concrete(self._read(), "formatting"), format_spec) if format_spec else str(self)

    def __reduce__(self) -> tuple[object, ...]:
        return from_array, (untracked(self, "pickling").copy(),)


TensorLike: TypeAlias = "Tensor | ArrayLike | Sequence[TensorLike]"  # what an op takes


def value_of(handle: Tensor) -> Tensor:
    """The value that an op should see. For a Variable, or a view of one, the open recorders learn of the read."""
    return handle._read()


def snapshot(handle: Tensor) -> Tensor:
    """A second handle on the same value, which later writes to the first leave alone."""
    if tracer := current().tracer:
        tracer.meet(handle)
    return Tensor(handle.payload, handle.spec, handle.serial)


def is_concrete(tensor: Tensor) -> bool:
    """Whether the elements are known, as they are outside a trace."""
    return type(tensor.payload) is np.ndarray


def is_followed() -> bool:
    return refusals.get() is not None


def refusal(error: Exception) -> Exception:
    """Note an error that NumPy would not have raised, so that followed code cannot catch it and go another way."""
    if (noted := refusals.get()) is not None:
        noted.append(error)
    return error


def concrete(tensor: Tensor, use: str, advice: str = "") -> np.ndarray:
    """The elements, which nobody may change. If they are unknown, the error says that `use` needs them."""
    if type(tensor.payload) is np.ndarray:
        if tracer := current().tracer:
            tracer.depend_on_value(tensor)
        return tensor.payload
    if not tensor.payload.scope.is_open:
        raise escaped()
    if is_followed() and not tensor.spec.has_derivative and (tracer := current().tracer):
        if (value := tracer.assume(tensor)) is not None:
            return value
    problem = f"{use} needs the value of a {tensor.spec} tensor, which is unknown while tracing."
    raise refusal(TracingError(" ".join(filter(None, [problem, advice, _USE_CONTROL_FLOW]))))


def untracked(handle: Tensor, use: str, advice: str = "Or use nbdiff's functions on it.") -> np.ndarray:
    """Like `concrete`, for elements that leave nbdiff. It raises if a derivative would be lost."""
    tensor = handle._read()
    advice = "from_python does not follow this." if is_followed() else f"Wrap the function in nd.from_python. {advice}"
    data = concrete(tensor, use, advice)
    if current().tracks(tensor):
        problem = f"{use} would drop the gradient of a tracked tensor."
        raise refusal(TypeError(f"{problem} {advice} To take the value out on purpose, use numpy() or item()."))
    return data


def escaped() -> TracingError:
    return TracingError(
        "a traced tensor was used after its trace ended. It left in a list, a global or an object's attribute: "
        "return it from the traced function, in a tuple, list or dict, or assign it to a Variable."
    )


def _only_element(data: np.ndarray) -> float:
    if data.size != 1:
        raise TypeError(f"only a tensor of one element converts to a Python scalar, not one of shape {data.shape}")
    return data.item()


def from_array(array: np.ndarray) -> Tensor:
    """Wrap an ndarray that nobody will write to. One that kernels would misread is copied."""
    spec = array_spec(array.shape, array.dtype, array.strides)
    if spec is None or not array.flags.aligned:
        if array.dtype == object and array.size:
            raise TypeError(f"nbdiff computes with numbers, not objects such as a {type(array.flat[0]).__name__}")
        return from_array(np.array(array, supported(array.dtype), order="C"))
    return Tensor(array, spec)


def to_array(value: object, dtype: DTypeLike | None = None, copy: bool | None = True) -> np.ndarray:
    """Anything array-like as a plain ndarray. A copy is in C order."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("nbdiff would ignore the mask of a masked array: pass `array.filled(value)` instead")
    return np.array(value, dtype, copy=copy, order="C" if copy else "K")


@lru_cache(1024, typed=True)
def nonzero_literal(value: float) -> Tensor:
    """The cache takes -0.0 for 0.0."""
    if isinstance(value, bool):
        return Tensor(np.array(value), make_spec((), BOOL, None, True))
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return Tensor(np.array(value, INT64), WEAK_INT)
    if isinstance(value, int) and 0 <= value < 2**64:
        return Tensor(np.array(value, np.uint64), make_spec((), np.dtype("u8"), None, True))
    return Tensor(np.array(float(value)), WEAK_FLOAT)


_NEGATIVE_ZERO = Tensor(np.array(-0.0), WEAK_FLOAT)


def literal(value: float) -> Tensor:
    """A Python scalar as an operand. The tensor is shared, so it must never reach a user."""
    return nonzero_literal(value) if value or math.copysign(1, value) > 0 else _NEGATIVE_ZERO


filled_arrays: dict[int, tuple[weakref.ref[np.ndarray], Tensor]] = {}


def fill_array(array: np.ndarray, value: Tensor) -> None:
    """Copy a value into an ndarray. While the value is tracked, an op that is given the array sees the value."""
    array[...], key = value.payload, id(array)
    filled_arrays.pop(key, None)
    if current().tracks(value):
        filled_arrays[key] = weakref.ref(array, lambda _: filled_arrays.pop(key, None)), value


def _still_holds(array: np.ndarray) -> Tensor | None:
    for reference, value in list(filled_arrays.values()):
        if (filled := reference()) is None or not current().tracks(value):
            continue
        if filled is array and np.array_equal(array, value.payload, equal_nan=True):
            return snapshot(value)
        if filled is array and (array == value.payload).any():
            warn(
                "this ndarray has changed since an @njit function filled it with differentiated values, so none of it "
                "has a derivative. Make it with nd.zeros."
            )
        if filled is not array and np.shares_memory(array, filled):
            raise GradientError(
                "this is a view of an ndarray that an @njit function has filled with differentiated values. "
                "Make that array with nd.zeros."
            )
    return None


def operand(value: object, borrow: bool = False) -> Tensor:
    """What an op sees of any argument. `borrow` says that the op keeps no view of it."""
    if isinstance(value, Tensor):
        return value._read()
    if type(value) is np.ndarray:
        if filled_arrays and (tracked := _still_holds(value)) is not None:
            return tracked
        return from_array(value if borrow and current() is EAGER else _kept(value))
    if type(value) is float or type(value) is int or type(value) is bool:
        return literal(value)
    if type(value) is complex:
        return Tensor(np.array(value), WEAK_COMPLEX)
    if isinstance(value, list | tuple) and holds_tensor(value):
        return hooks.stack(value)
    warn_of_lost_meaning(value)
    array = to_array(value, copy=None)
    return from_array(array if borrow and current() is EAGER else _kept(array))


def _kept(array: np.ndarray) -> np.ndarray:
    """A user's array as an op may keep it."""
    if (recorder := current()) is EAGER:
        return array.copy()
    if recorder.tracer:
        recorder.tracer.copied(array)
    return private_copy(array)


def holds_tensor(items: Sequence[object]) -> bool:
    kinds = set(map(type, items))
    if any(issubclass(kind, Tensor) for kind in kinds):
        return True
    nested = any(issubclass(kind, list | tuple) for kind in kinds)
    return nested and any(isinstance(item, list | tuple) and holds_tensor(item) for item in items)
