"""Calling an op, by name or as an operator. Every eager op comes through here, so it is native code."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nbdiff.core.op import Op, Plan
from nbdiff.core.recorder import EAGER, innermost
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, literal, nonzero_literal, operand
from nbdiff.runtime import objects
from nbdiff.runtime.ir import Value
from nbdiff.runtime.objects import Frame, Objects


def _new_plan(op: Op, operands: Sequence[Tensor], *params: tuple[str, Hashable]) -> Plan:
    try:
        hash(params)
    except TypeError:
        raise TypeError(f"{op.name}() takes no array or list by keyword, but got {list(dict(params))}") from None
    return op.plan(operands, dict(params))


def _apply(py: Frame, op: Value, plans: Value, starts_form: Value, operands: Objects, params: Objects) -> None:
    """Find the plan, hand it to the innermost recorder, and return. `params` are pairs of a name and a value."""
    f, specs = py.f, py.pack(operands, lambda x: py.get(x, "spec", Tensor))
    key = f.cell(specs)
    with f.when(params.count > 0):
        key.set(py.pack(py.join(py.items(specs), params)))
    plan = f.cell(py.lookup(plans, key.get(), catching=(TypeError,)))
    with f.when(plan.get() == 0, rarely=True):
        plan.set(py.call(py.constant(_new_plan), op, py.pack(operands), params))
    with f.when(py.is_(recorder := py.value_of(innermost), EAGER)):
        py.ret(py.call(py.get(plan.get(), "run", Plan), operands))
    result = py.call_method(recorder, "apply", plan.get(), py.pack(operands))

    follows = f.cell(py.is_(starts_form, True))
    with f.count(0, operands.count) as i:
        with f.when(~py.is_(links := py.get(py.item(operands, i), "_links", Tensor), None)):
            follows.set(follows.get() | ~py.is_(py.get(links, "origin"), None))
    with f.when(follows.get()), f.when(~py.is_(follow := py.get(op, "follow"), None)):
        keywords = f.cell(0, "ptr")
        with f.when(params.count > 0):
            keywords.set(py.call(py.constant(dict), py.pack(params)))
        py.ret(py.api("PyObject_VectorcallDict", follow, *py.join(result, operands), keywords.get()))
    py.ret(result)


def _write_call(py: Frame) -> None:
    """`op(*operands, **params)`."""
    f, op, given = py.f, py.item(py.arguments, 0), py.after_self()
    first, count, are_tensors = f.cell(given.first), f.cell(given.count), f.cell(True, "i1")
    with f.count(0, given.count) as i:
        are_tensors.set(are_tensors.get() & py.has_type(py.item(given, i), Tensor))
    with f.when(~are_tensors.get()):
        admitted = py.items(py.call_method(op, "admit", py.pack(given)))
        first.set(admitted.first)
        count.set(admitted.count)
    operands = Objects(first.get(), count.get())
    _apply(py, op, py.get(op, "plans"), py.get(op, "starts_form"), operands, py.keyword_items())


def _write_operator(py: Frame) -> None:
    f, given = py.f, py.parameters(2)
    op, plans, starts_form, otherwise, reflected = py.unpack(py.items(py.closure), 5)
    self, other = f.cell(given[0]), f.cell(given[1])
    with f.when(~py.has_type(given[0], Tensor)):
        self.set(py.call_method(given[0], "_read"))
    spec = py.get(self.get(), "spec", Tensor)
    with f.when(~py.has_type(given[1], Tensor)):
        is_whole = py.has_type(given[1], int) & py.flag(spec, "real_floating", Spec)
        with f.when(py.has_type(given[1], float) | is_whole) as if_not:
            is_zero = py.do("PyObject_Not", given[1]) != 0
            other.set(py.call(f.select(is_zero, py.constant(literal), py.constant(nonzero_literal)), given[1]))
            if_not()
            is_tensor = py.do("PyObject_IsInstance", given[1], py.constant(Tensor)) != 0
            with f.when(~(is_tensor | py.has_type(given[1], np.ndarray))):
                py.ret(py.call(otherwise, self.get(), given[1]))
            other.set(py.call(py.constant(operand), given[1], py.constant(True)))
    with f.when(py.flag(spec, "weak", Spec)):
        py.ret(py.call(otherwise, self.get(), other.get()))
    swaps, a, b = py.is_(reflected, True), self.get(), other.get()
    _apply(py, op, plans, starts_form, py.join(f.select(swaps, b, a), f.select(swaps, a, b)), py.join())


def binary_operator(op: Op, otherwise: Callable[[Tensor, Any], Tensor], reflected: bool = False) -> objects.method:
    """It leaves to `otherwise` a `self` that is a Python scalar, and an `other` that is no array or plain number."""
    return objects.method(_write_operator, op, op.plans, op.starts_form, otherwise, reflected, like=otherwise)


def attach() -> None:
    signature = inspect.signature(lambda *operands, **params: None)
    objects.make_callable(Op, _write_call, lambda op: signature)
