"""Turns functions of the user's parameters into the callables that SciPy asks for."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from scipy.optimize import BFGS, Bounds, NonlinearConstraint, OptimizeResult

from nbdiff.core.errors import TracingError, name_of, signature_of
from nbdiff.core.tensor import Tensor
from nbdiff.ops.creation import asarray
from nbdiff.scipy.parameters import Parameters
from nbdiff.transforms.functional import hessian, jacobian
from nbdiff.transforms.jit.function import jit
from nbdiff.transforms.trees import ravel_tree
from nbdiff.transforms.wrappers import Function, as_function


def bind(f: Function, args: Any, kwargs: Any = None) -> Function:
    if not callable(f):
        raise TypeError(f"expected a function, not {type(f).__name__}")

    def bound(*leading: Any) -> Any:
        return as_function(f)(*leading, *args, **(kwargs or {}))

    bound.__name__ = name_of(f)
    return bound


def _plain(result: Tensor) -> Any:
    return np.array(result.numpy(), float) if result.ndim else float(result.item())  # SciPy writes to what it is given


def _is_bound(x: Any) -> bool:
    return x is None or np.isscalar(x) or (isinstance(x, Tensor) and not x.ndim)


def _is_one_pair(bounds: Any) -> bool:
    """Whether this is one `(low, high)`, where SciPy takes one for each element."""
    return isinstance(bounds, tuple | list) and len(bounds) == 2 and all(map(_is_bound, bounds))


def _as_object(constraint: Any) -> Any:
    if not isinstance(constraint, dict):
        return constraint
    upper = {"eq": 0, "ineq": np.inf}.get(str(constraint.get("type")).lower())
    if upper is None or "fun" not in constraint:
        raise ValueError(f"a constraint needs a 'fun', and a 'type' of 'eq' or 'ineq', but got {constraint}")
    args = constraint.get("args", ())
    jac = bind(constraint["jac"], args) if constraint.get("jac") else "2-point"
    return NonlinearConstraint(bind(constraint["fun"], args), 0, upper, jac)


class Problem(Parameters):
    """Parameters, with the functions and settings that refer to them translated for SciPy."""

    def __init__(self, x0: Any, compiled: bool) -> None:
        super().__init__(x0)
        self.compiled = compiled

    def scalar(self, f: Function) -> Function:
        """`f` from the vector to a scalar. As in SciPy, any array of one element will do."""
        flat = self.flat(f)

        def objective(vector: Any) -> Tensor:
            value = flat(vector)
            if value is None or isinstance(value, tuple | dict) or (value := asarray(value, float)).size != 1:
                found = f"an array of shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(f"{name_of(f)} must return a scalar, not {found}")
            return value.reshape(())

        return objective

    def vector(self, f: Function) -> Function:
        """`f` from the vector to all its results in a row."""
        flat = self.flat(f)

        def in_a_row(vector: Any) -> Tensor:
            if (results := flat(vector)) is None:  # as an empty structure, it would count as satisfied
                raise ValueError(f"{name_of(f)} must return arrays or numbers, not None")
            return asarray(ravel_tree(results)[0], float)

        return in_a_row

    def for_scipy(self, f: Function) -> Function:
        """A function of tensors as one of plain arrays. Nothing compiles unless SciPy calls it."""
        run = jit(f) if self.compiled else f

        def call(*vectors: Any) -> Any:
            if any(map(np.iscomplexobj, vectors)):
                raise ValueError("nbdiff takes no complex steps. Leave out 'cs', and it gives the exact derivative.")
            try:
                result = run(*(np.array(vector, float) for vector in vectors))
            except TracingError as error:
                if self.compiled:
                    error.args = (f"{error} To run the function eagerly, pass jit=False.",)
                raise
            return tuple(map(_plain, result)) if isinstance(result, tuple) else _plain(result)

        return call

    def own(self, given: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A derivative that the user chose: a function of the parameters, or the name of a scheme."""
        if not callable(given):
            return given
        f = bind(given, args, kwargs)
        return lambda vector, *others: f(self.at(vector), *others)

    def bounds(self, bounds: Any) -> Any:
        """The bounds of `minimize`, where a structure has one `(low, high)` for each leaf."""
        if bounds is None or isinstance(bounds, Bounds) or (self.structure.is_leaf() and not _is_one_pair(bounds)):
            return bounds
        pairs = [(None, None) if pair is None else pair for pair in self.entries(bounds, "bounds")]
        lows = [-np.inf if low is None else low for low, _ in pairs]
        sides = self.spread(lows), self.spread([np.inf if high is None else high for _, high in pairs])
        return list(zip(*sides)) if any(isinstance(x, Tensor) for x in sides) else Bounds(*sides)

    def sides(self, bounds: Any) -> tuple[Any, Any] | None:
        """The lower and upper bounds of `minimize`, which may be tensors."""
        if (bounds := self.bounds(bounds)) is None or isinstance(bounds, Bounds):
            return bounds and (bounds.lb, bounds.ub)
        lows, highs = zip(*bounds)
        return [-np.inf if x is None else x for x in lows], [np.inf if x is None else x for x in highs]

    def two_sides(self, bounds: Any) -> tuple[Any, Any] | None:
        """The same for `least_squares`."""
        low, high = (
            (bounds.lb, bounds.ub)
            if isinstance(bounds, Bounds)
            else (self.per_element(x, "each bound") for x in bounds)
        )
        return None if isinstance(low, float) and isinstance(high, float) and -low == high == np.inf else (low, high)

    def limit(self, given: Any) -> NonlinearConstraint:
        """Any constraint as a differentiable function of the vector."""
        if isinstance(given := _as_object(given), NonlinearConstraint):
            return NonlinearConstraint(self.vector(given.fun), given.lb, given.ub)
        return NonlinearConstraint(lambda x: given.A @ x, given.lb, given.ub)

    def constraint(self, given: Any, second_order: bool) -> Any:
        """A constraint on the vector, with the derivatives that it lacked."""
        if not isinstance(given := _as_object(given), NonlinearConstraint):
            return given
        values, made = self.vector(given.fun), copy.copy(given)
        made.fun = self.for_scipy(values)
        made.jac = self.for_scipy(jacobian(values)) if given.jac == "2-point" else self.own(given.jac)
        if second_order and type(given.hess) is BFGS:  # SciPy's default
            made.hess = self.for_scipy(hessian(lambda x, multipliers: values(x) @ multipliers))
        else:
            made.hess = self.own(given.hess)
        return made

    def callback(self, given: Function | None) -> Function | None:
        """SciPy tells its two kinds of callback apart by the name of their parameter."""
        if given is None:
            return None
        if set(signature_of(given).parameters) == {"intermediate_result"}:
            return lambda intermediate_result: given(intermediate_result=self.result(intermediate_result))
        return lambda vector, *state: given(self.at(vector), *state)

    def result(self, found: OptimizeResult) -> OptimizeResult:
        return OptimizeResult(found, x=self.at(found["x"]))
