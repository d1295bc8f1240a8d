"""`sparse_jacobian` and `sparse_hessian`."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbdiff.autodiff.derived import or_zeros, pull_back
from nbdiff.core.errors import GradientError, name_of
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.implicit.krylov import linearised
from nbdiff.kernels.on_demand.checks import required
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.ops.creation import asarray
from nbdiff.sparse.arrays import csr_array, is_matrix, on_pattern, pattern_of
from nbdiff.sparse.colouring import column_colours, long_rows, seeds
from nbdiff.sparse.dependence import TooDense
from nbdiff.sparse.linearised import found_pattern
from nbdiff.sparse.pattern import Pattern, index_tensor
from nbdiff.transforms.closures import Closure, closure
from nbdiff.transforms.functional import grad
from nbdiff.transforms.jit.function import jit
from nbdiff.transforms.trees import ravel_tree
from nbdiff.transforms.vmap import map_vectors
from nbdiff.transforms.wrappers import Function, transform


def given_pattern(sparsity: Any) -> Pattern:
    if isinstance(sparsity, csr_array):
        return pattern_of(sparsity)
    return Pattern.of_matrix(sparsity if is_matrix(sparsity) else np.asarray(sparsity) != 0)


def _entries(f: Closure, x: Tensor, pattern: Pattern) -> Tensor:
    """Short rows come from products in forward mode, and long ones from products in reverse."""
    (m, n), (out,) = pattern.shape, f.graph.output_specs
    in_reverse = long_rows(pattern)[pattern.rows]
    pull = lambda g: or_zeros(pull_back(lambda x: f(*x), [x], (True,), [g])[1], [x.spec], [True])[0]
    sides = [
        (~in_reverse, pattern.rows, pattern.indices, (m, n), linearised(lambda x: f(x)[0], x), x.dtype),
        (in_reverse, pattern.indices, pattern.rows, (n, m), pull, out.dtype),
    ]
    places, products = np.empty(len(pattern), np.intp), [cast(x[:0], out.dtype)]
    for chosen, rows, columns, shape, product, dtype in sides:
        if chosen.any():
            colours = column_colours(Pattern.of_coordinates(rows[chosen], columns[chosen], shape)[0])
            places[chosen] = sum(map(len, products)) + colours[columns[chosen]] * shape[0] + rows[chosen]
            products.append(cast(map_vectors(product)(cast(asarray(seeds(colours)), dtype)).reshape(-1), out.dtype))
    return (products[1] if len(products) == 2 else ops.concatenate(*products, axis=0))[index_tensor(places)]


def _checked(matrix: csr_array, f: Closure, x: Tensor) -> csr_array:
    """An entry that the pattern lacks would spoil others. One more product, in a random direction, shows it."""
    direction = asarray(np.random.default_rng(0).uniform(1, 2, len(x)), x.dtype)
    error = abs(matrix @ direction - linearised(lambda x: f(x)[0], x)(direction))
    sizes, eps = on_pattern(pattern_of(matrix), abs(matrix.data)) @ direction, float(np.finfo(x.dtype).eps)
    is_wrong = (error > eps**0.5 * sizes + eps**0.75 * sizes.max(initial=0)).any()
    data = required(matrix.data, ~is_wrong, "the derivative has entries that `sparsity` lacks", GradientError)
    return on_pattern(pattern_of(matrix), data)


@transform
def sparse_jacobian(f: Function, argnums: int = 0, *, sparsity: Any = None) -> Function:
    """A compiled function that returns the Jacobian of `f` as a `csr_array`, from a few products with it.

    Rows and columns are in the order of `ravel_tree`. The pattern is found from the ops of `f`, and holds for all
    values. `sparsity` gives it instead, as any matrix; an entry that it lacks is an error.
    """
    given = None if sparsity is None else given_pattern(sparsity)

    def jacobian(*args: Any, **kwargs: Any) -> csr_array:
        (x, unravel), others = ravel_tree(args[argnums]), list(args)

        def flat(x: Tensor) -> list[Tensor]:
            others[argnums] = unravel(x)
            return [ravel_tree(f(*others, **kwargs))[0]]

        traced = closure(flat, x)
        (out,), name = traced.graph.output_specs, name_of(f)
        if not (x.spec.real_floating and out.real_floating):
            raise TypeError(f"a sparse derivative needs real floats, but {name} maps {x.dtype} to {out.dtype}")
        if given is not None and given.shape != (out.size, x.size):
            raise ValueError(f"sparsity has shape {given.shape}, but the derivative of {name} has {(out.size, x.size)}")
        try:
            pattern = Pattern.of_matrix(found_pattern(traced, 0)) if given is None else given
        except TooDense as error:
            error.add_note(f"If the derivative of {name} is sparse all the same, give its pattern as sparsity=.")
            raise
        matrix = on_pattern(pattern, _entries(traced, x, pattern))
        return matrix if given is None else _checked(matrix, traced, x)

    return jit(jacobian)


def sparse_hessian(f: Function, argnums: int = 0, *, sparsity: Any = None) -> Function:
    """Like `sparse_jacobian`, for the second derivatives of a scalar function."""
    return sparse_jacobian(grad(f, argnums), argnums, sparsity=sparsity)
