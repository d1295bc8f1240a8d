"""Einstein summation, as a series of matrix products."""

import functools
import math
import operator
import string
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.spec import Shape, supported
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import cast, reshape
from nbdiff.ops.arguments import numpy_function, tensor
from nbdiff.ops.matrices import diagonal

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
Term = tuple[str, Tensor]  # an array with a letter for each axis


def _from_sublists(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The usual form of `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""

    def spell(axes: Any) -> str:
        if any(axis is not ... and not 0 <= operator.index(axis) < len(_LETTERS) for axis in axes):
            raise ValueError(f"einsum subscripts must be in the range [0, {len(_LETTERS)})")
        return "".join("..." if axis is ... else _LETTERS[axis] for axis in axes)

    output = f"->{spell(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(spell, arguments[1::2])) + output, arguments[:-1:2]


@functools.lru_cache(1024)
def _plan(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str, list[tuple[int, ...]]]:
    """The letters of each operand and of the result, with `...` spelled out, and the order of the products."""
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    blanks = [np.broadcast_to(0.0, shape) for shape in shapes]
    np.einsum(subscripts, *(blank[(slice(0),) * blank.ndim] for blank in blanks))  # raises for bad subscripts
    path = np.einsum_path(subscripts, *blanks, optimize=("greedy", sys.maxsize))[0][1:]
    terms = given.split(",")
    hidden = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes)]
    spare = "".join(letter for letter in _LETTERS if letter not in subscripts)[: max(hidden)]
    if not arrow:
        output = "..." + "".join(letter for letter in _LETTERS if given.count(letter) == 1)
    inputs = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden)]
    return inputs, output.replace("...", spare), path


def _distinct(letters: str, x: Tensor, stretched: set[str]) -> Term:
    """A term with no repeated letter, and no axis of extent 1 that broadcasts."""
    for letter in dict.fromkeys(letters):
        while letters.count(letter) > 1:
            first, last = letters.index(letter), letters.rindex(letter)
            if x.shape[first] != x.shape[last]:
                raise ValueError(f"einsum: the axes named {letter!r} differ in shape {x.shape}")
            x = diagonal(x, 0, first, last)
            letters = letters[:first] + letters[first + 1 : last] + letters[last + 1 :] + letter
    kept = [i for i, letter in enumerate(letters) if x.shape[i] != 1 or letter not in stretched]
    return "".join(letters[i] for i in kept), reshape(x, tuple(x.shape[i] for i in kept))


def _summed(term: Term, needed: str) -> Term:
    letters, x = term
    axes = tuple(i for i, letter in enumerate(letters) if letter not in needed)
    return "".join(letter for letter in letters if letter in needed), x.sum(axes, x.dtype) if axes else x


def _product(first: Term, second: Term, needed: str) -> Term:
    (of_a, a), (of_b, b) = _summed(first, needed + second[0]), _summed(second, needed + first[0])
    extents = dict(zip(of_a + of_b, a.shape + b.shape))
    batch = [letter for letter in of_a if letter in of_b and letter in needed]
    inner = [letter for letter in of_a if letter in of_b and letter not in needed]
    rows = [letter for letter in of_a if letter not in of_b]
    columns = [letter for letter in of_b if letter not in of_a]

    def matrices(letters: str, x: Tensor, *groups: list[str]) -> Tensor:
        x = x.transpose([letters.index(letter) for group in (batch, *groups) for letter in group])
        return reshape(x, x.shape[: len(batch)] + tuple(math.prod(map(extents.__getitem__, g)) for g in groups))

    a, b = matrices(of_a, a, rows, inner), matrices(of_b, b, inner, columns)
    if not inner:
        product = a * b
    else:  # a batch of dot products is quicker as a fused loop
        product = a @ b if rows or columns else (a * b.mT).sum(-1, a.dtype)
    letters = "".join(batch + rows + columns)
    return letters, ops.reshape(product, shape=tuple(extents[letter] for letter in letters))


@numpy_function()
def einsum(subscripts: Any, /, *operands: Any, dtype: DTypeLike | None = None, optimize: Any = True) -> Tensor:
    """Einstein summation. Whatever `optimize` says, it multiplies pairs in the order of NumPy's greedy search."""
    if not isinstance(subscripts, str):
        subscripts, operands = _from_sublists((subscripts, *operands))
    arrays = [tensor(x) for x in operands]
    inputs, output, path = _plan(subscripts, tuple(x.shape for x in arrays))
    dtype = np.result_type(*(x.dtype for x in arrays)) if dtype is None else supported(dtype)
    stretched = {letter for letters, x in zip(inputs, arrays) for letter, n in zip(letters, x.shape) if n != 1}
    terms = [_distinct(letters, cast(x, dtype), stretched) for letters, x in zip(inputs, arrays)]
    for step in path:
        term, *others = (terms.pop(i) for i in sorted(step, reverse=True))
        while others:
            other = others.pop()
            term = _product(other, term, output + "".join(letters for letters, _ in terms + others))
        terms.append(term)
    letters, result = _summed(terms[0], output)
    return result.transpose([letters.index(letter) for letter in output])
