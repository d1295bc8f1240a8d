"""Discrete cosine and sine transforms, with SciPy's arguments. `overwrite_x` and `workers` have no effect."""

from collections.abc import Callable

from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.fft.arguments import Integers, Norm, along_axis, halves, lengths_and_axes
from nbdiff.kernels.on_demand import fourier
from nbdiff.kernels.toolkit.rule_helpers import by_parts
from nbdiff.ops.arguments import inexact


def _pair(name: str, doc: str, sine: bool, inverse: bool) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """A transform along one axis, and along several."""

    def several(
        x: TensorLike,
        type: int = 2,
        s: Integers = None,
        axes: Integers = None,
        norm: Norm = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> Tensor:
        if type not in (1, 2, 3, 4):
            raise ValueError(f"the type of {name} must be 1, 2, 3 or 4, not {type!r}")
        orthogonal = norm == "ortho" if orthogonalize is None else bool(orthogonalize)
        kind = {2: 3, 3: 2}.get(type, type) if inverse else type

        def of_real(y: Tensor) -> Tensor:
            for n, axis in lengths_and_axes(y, s, axes):
                if type == 1 and not sine and (n or y.shape[axis]) == 1:
                    raise ValueError("the DCT of type 1 needs at least two points")
                options = {"sine": sine, "kind": kind, "orthogonal": orthogonal, "norm": halves(norm, inverse)}
                y = along_axis(fourier.trigonometric, y, n, axis, **options)
            return y

        return by_parts(of_real, inexact(x))

    def one(
        x: TensorLike,
        type: int = 2,
        n: int | None = None,
        axis: int = -1,
        norm: Norm = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> Tensor:
        return several(x, type, n, axis, norm, orthogonalize=orthogonalize)

    one.__name__ = one.__qualname__ = name
    several.__name__ = several.__qualname__ = f"{name}n"
    one.__doc__, several.__doc__ = doc, f"`{name}` along several axes, or all."
    return one, several


dct, dctn = _pair("dct", "The discrete cosine transform of type 1, 2, 3 or 4.", sine=False, inverse=False)
idct, idctn = _pair("idct", "The inverse of `dct`.", sine=False, inverse=True)
dst, dstn = _pair("dst", "The discrete sine transform of type 1, 2, 3 or 4.", sine=True, inverse=False)
idst, idstn = _pair("idst", "The inverse of `dst`.", sine=True, inverse=True)
