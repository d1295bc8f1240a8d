"""The product of a matrix in compressed sparse rows, or of its transpose, with a dense one."""

import numpy as np

from nbdiff.core.op import Gradients
from nbdiff.core.spec import Shape, Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.rule_helpers import total


def _shape(starts: Spec, indices: Spec, values: Spec, x: Spec, *, columns: int, transposed: bool) -> Spec:
    return make_spec((columns if transposed else starts.size - 1, x.shape[1]), x.dtype)


def _cores(starts: int, indices: int, values: int, width: int, *, columns: int, transposed: bool) -> list[Shape]:
    return [(starts,), (indices,), (values,), (starts - 1 if transposed else columns, width)]


def _rule(g: Tensor, out: Tensor, *inputs: Tensor, columns: int, transposed: bool) -> Tensor:
    return sparse_product(*inputs[:3], g, columns=columns, transposed=not transposed)


def _rule_of_values(g: Tensor, out: Tensor, *inputs: Tensor, columns: int, transposed: bool) -> Tensor:
    return sampled_product(*inputs[:3], *((inputs[3], g) if transposed else (g, inputs[3])))


def _tangent(tangents: Gradients, out: Tensor, *inputs: Tensor, **params: object) -> Tensor | None:
    (starts, indices, values, x), (of_values, of_x) = inputs, tangents[2:]
    pairs = [(a, b) for a, b in ((of_values, x), (values, of_x)) if a is not None and b is not None]
    return total(sparse_product(starts, indices, *pair, **params) for pair in pairs)


@opaque(_shape, None, None, _rule_of_values, _rule, cores=_cores, jvp=_tangent, holomorphic=True)
def sparse_product(
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    columns: int,
    transposed: int,
) -> None:
    """SciPy hardly checks the index arrays, and they are free to change, so every index is checked as it is used."""
    rows, width = len(starts) - 1, x.shape[1]
    out.fill(0)
    for row in range(rows):
        start, stop = starts[row], starts[row + 1]
        if start < 0 or stop < start or stop > len(indices) or stop > len(values):
            raise ValueError("the row pointers of the sparse matrix are out of order or out of range")
        for entry in range(np.uintp(start), np.uintp(stop)):
            column, value = np.uintp(np.intp(indices[entry])), values[entry]
            if column >= np.uintp(columns):
                raise ValueError("an index of the sparse matrix is out of range")
            source, target = (np.uintp(row), column) if transposed else (column, np.uintp(row))
            if width == 1:  # spares a vector the set-up of the loop below
                out[target, 0] += value * x[source, 0]
            else:
                for k in range(width):
                    out[target, k] += value * x[source, k]


@opaque(
    lambda starts, indices, values, left, right: values,
    None,
    None,
    None,
    lambda g, out, starts, indices, _, left, right: sparse_product(
        starts, indices, g, right, columns=right.shape[-2], transposed=False
    ),
    lambda g, out, starts, indices, _, left, right: sparse_product(
        starts, indices, g, left, columns=right.shape[-2], transposed=True
    ),
    cores=lambda starts, indices, values, width, columns: [
        (starts,),
        (indices,),
        (values,),
        (starts - 1, width),
        (columns, width),
    ],
    holomorphic=True,
    register=False,
)
def sampled_product(
    starts: np.ndarray, indices: np.ndarray, values: np.ndarray, left: np.ndarray, right: np.ndarray, out: np.ndarray
) -> None:
    """`left @ right.T` at the entries of a sparse matrix, whose `values` give only the length."""
    out.fill(0)
    for row in range(len(starts) - 1):
        for entry in range(max(starts[row], 0), min(starts[row + 1], len(indices), len(out))):
            if not 0 <= indices[entry] < len(right):
                raise ValueError("an index of the sparse matrix is out of range")
            for k in range(left.shape[1]):
                out[entry] += left[row, k] * right[indices[entry], k]


sampled_product.is_unique = True
