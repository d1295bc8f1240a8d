"""Bytecode whose calls, operators, subscripts and attributes go through hooks. It needs no source, and keeps its lines.

CPython calls a method with the function and `self` in two slots of the stack, and any other callable with NULL in one
of them. We put the hook and the callable in those two slots, so each call instruction stays as it is.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from bytecode import BinaryOp, Bytecode, Instr

Step = tuple[Any, ...]  # an instruction's name, and its argument if it has one
SPREAD = object()  # as a last argument, it says that those before are `*args` and perhaps `**kwargs`
_NULL_COMES_FIRST = sys.version_info < (3, 13)
_CALLED_WITHOUT_NULL = "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"
_OPERATORS = {
    "ADD": "add", "AND": "and", "FLOOR_DIVIDE": "floordiv", "LSHIFT": "lshift", "MATRIX_MULTIPLY": "matmul",
    "MULTIPLY": "mul", "REMAINDER": "mod", "OR": "or", "POWER": "pow", "RSHIFT": "rshift", "SUBTRACT": "sub",
    "TRUE_DIVIDE": "truediv", "XOR": "xor",
}  # fmt: skip


class Operator(NamedTuple):
    name: str  # such as "add", also for `+=`
    is_in_place: bool
    apply: Callable[[Any, Any], Any]


class Hooks(NamedTuple):
    """Those of several operands get them as one tuple, in the order of the stack."""

    call: Callable[..., object]  # (function, *args, **kwargs)
    load: Callable[[object], object]  # a variable's value
    iterated: Callable[[object], object]  # what a loop is about to run over
    attribute: Callable[[str, object], object]
    binary: Callable[[Operator, tuple[Any, Any]], object]
    get_item: Callable[[tuple[Any, Any]], object]
    set_item: Callable[[tuple[Any, Any, Any]], None]  # (value, container, key)
    set_attribute: Callable[[str, tuple[Any, Any]], None]  # (value, holder)


def _calling(count: int) -> list[Step]:
    return [*[("PRECALL", count)] * (sys.version_info < (3, 12)), ("CALL", count)]


def _through(hook: Callable[..., object], operands: int = 1) -> list[Step]:
    """Replace the top of the stack with what a hook makes of it."""
    return [*[("BUILD_TUPLE", operands)] * (operands > 1), ("LOAD_CONST", hook), ("SWAP", 2), *_calling(0)]


def _operator(number: int) -> Operator:
    word = BinaryOp(number).name
    name, is_in_place = _OPERATORS[word.removeprefix("INPLACE_")], word.startswith("INPLACE_")
    return Operator(name, is_in_place, getattr(operator, f"__{'i' * is_in_place}{name}__"))


def _replaced(name: str, argument: Any, following: str, hooks: Hooks) -> list[Step] | None:
    as_callable: list[Step] = [("LOAD_CONST", hooks.call), ("SWAP", 2)]
    match name:
        case "PUSH_NULL" if _NULL_COMES_FIRST:
            return [("LOAD_CONST", hooks.call)]
        case "PUSH_NULL":  # from 3.14, it also stands for absent `**kwargs`
            return [("BUILD_MAP", 0)] if following == "CALL_FUNCTION_EX" else as_callable
        case "CALL_FUNCTION_EX":
            return [("LOAD_CONST", SPREAD), *_calling(3 if sys.version_info >= (3, 14) or argument & 1 else 2)]
        case "LOAD_GLOBAL":
            return [(name, (False, argument[1])), *_through(hooks.load), *as_callable * argument[0]]
        case "LOAD_ATTR" | "LOAD_METHOD":
            is_method, attribute = argument if isinstance(argument, tuple) else (name == "LOAD_METHOD", argument)
            return [*_through(partial(hooks.attribute, attribute)), *as_callable * is_method]
        case "STORE_ATTR":
            return [*_through(partial(hooks.set_attribute, argument), 2), ("POP_TOP",)]
        case "LOAD_SUPER_ATTR":
            return [(name, (False, *argument[1:])), *as_callable * argument[0]]
        case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_FAST_BORROW" | "LOAD_DEREF":
            return [(name.removesuffix("_BORROW"), argument), *_through(hooks.load)]
        case "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW":
            return [step for variable in argument for step in (("LOAD_FAST", variable), *_through(hooks.load))]
        case "GET_ITER":
            return [*_through(hooks.iterated), (name,)]
        case "STORE_FAST_LOAD_FAST":
            return [(name, argument), *_through(hooks.load)]
        case "BINARY_OP" if BinaryOp(argument).name != "SUBSCR":
            return _through(partial(hooks.binary, _operator(argument)), 2)
        case "BINARY_OP" | "BINARY_SUBSCR" | "BINARY_SLICE":
            return [*[("BUILD_SLICE", 2)] * (name == "BINARY_SLICE"), *_through(hooks.get_item, 2)]
        case "STORE_SUBSCR" | "STORE_SLICE":
            return [*[("BUILD_SLICE", 2)] * (name == "STORE_SLICE"), *_through(hooks.set_item, 3), ("POP_TOP",)]
        case "LOAD_CONST" if isinstance(argument, CodeType) and argument.co_name in _CALLED_WITHOUT_NULL:
            return [(name, rewritten(argument, hooks))]
    return None


def _instructions(original: Bytecode, hooks: Hooks) -> Iterator[Any]:
    for x, following in zip(original, [*original[1:], None]):
        if isinstance(x, Instr) and (steps := _replaced(x.name, x.arg, getattr(following, "name", ""), hooks)):
            yield from (Instr(*step, location=x.location) for step in steps)
        else:
            yield x


def rewritten(code: CodeType, hooks: Hooks) -> CodeType:
    """The functions that it defines stay as they are until they are called, so Numba can still compile them."""
    program = Bytecode.from_code(code)
    program[:] = list(_instructions(program, hooks))
    return program.to_code()
