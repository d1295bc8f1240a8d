"""Reads the statements of Numba's typed IR, and inlines the functions that they call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numba
import numpy as np
from numba import types
from numba.types import Type

from nbdiff.core.op import ops
from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import FALSE, TRUE, Builder, constant
from nbdiff.njit.ir.statements import Call, Function, Origin, Role, Rule, Temp, Temps
from nbdiff.njit.ir.values import Value, is_scalar, tuple_value
from nbdiff.njit.reader import arrays, calls, iteration, library, numpy_calls, scalars, subscripts, vocabulary
from nbdiff.njit.reader.conversions import convert, definite, foreign, index_of, invoke, literal, pick
from nbdiff.njit.reader.exceptions import caught
from nbdiff.njit.reader.flow import Flow
from nbdiff.njit.reader.frame import Cursor, Frame, Item, Virtual, real
from nbdiff.njit.reader.numpy_calls import references
from nbdiff.njit.reader.sites import Draws, Site
from nbdiff.njit.reader.typed import Callee, Typed, as_numba_does, printing
from nbdiff.runtime import abi
from nbdiff.runtime.abi import numba_ir

_SECOND = Rule(lambda value, slope: ops.positive(slope))


class Recursion(Exception):
    """A function has called itself, so it must be read again as one that is not inlined."""


@dataclass
class Reading:
    """One pass over a function and all that it calls."""

    typed: Callable[[Callee], tuple[Typed, Flow]]
    active: set[Hashable]  # the sites that derivatives pass through
    recursive: set[Callee]
    b: Builder = field(default_factory=Builder)
    stack: list[Callee] = field(default_factory=list)
    functions: dict[Callee, tuple[Function, Type]] = field(default_factory=dict)
    draws: Draws = field(default_factory=Draws)
    tries: int = 0  # how many `try` blocks are open

    def call(self, callee: Callee, args: Sequence[Value], origin: Origin) -> Value:
        typed, flow = self.typed(callee)
        args = [convert(self.b, x, kind) for x, kind in zip(args, callee.arguments, strict=True)]
        if callee in self.recursive:
            function = self._function(callee, typed, flow, origin)
            result = Value.new(typed.result)
            self.b.add(Call(tuple(leaf for x in args for leaf in x.leaves), result.leaves, function))
            return result
        if callee in self.stack:
            self.recursive.add(callee)
            raise Recursion
        self.stack.append(callee)
        result = _FunctionFrame(self, callee, typed, flow, args, origin).run()
        self.stack.pop()
        return result

    def _function(self, callee: Callee, typed: Typed, flow: Flow, origin: Origin) -> Function:
        if callee not in self.functions:
            parameters = [Value.new(kind) for kind in callee.arguments]
            function = Function(tuple(leaf for x in parameters for leaf in x.leaves))
            self.functions[callee] = function, typed.result
            outer, self.b, self.stack = (self.b, self.stack), Builder(), []
            frame = _FunctionFrame(self, callee, typed, flow, parameters, origin._replace(site=callee))
            function.results, function.body = frame.run().leaves, self.b.block
            self.b, self.stack = outer
        return self.functions[callee][0]


@dataclass(eq=False)
class _Method(Virtual):
    name: str
    receiver: Value | Virtual


@dataclass(eq=False)
class _Step(Virtual):
    """What an iterator's `next` gives."""

    item: Item
    is_valid: Temp


class _FunctionFrame(Frame):
    def __init__(
        self, reading: Reading, callee: Callee, typed: Typed, flow: Flow, args: Sequence[Value], caller: Origin
    ) -> None:
        super().__init__(reading.b, typed, flow, args)
        self.reading, self.callee, self.caller = reading, callee, caller
        self._pranges: set[str] = set()
        self._failed = self.b.cell(FALSE) if flow.tried else None

    def read(self, nodes: Sequence[numba_ir.Stmt]) -> None:
        if self._failed is None or (part := self.flow.tried.get(self.label)) is None:
            return super().read(nodes)
        super().read(nodes[: part.start])
        self.reading.tries += 1
        with self.b.nested() as attempt:
            super().read(nodes[part])
        self.reading.tries -= 1
        self.b.set(self._failed, FALSE)
        self.b.add(*caught(attempt, self._failed))
        return super().read(nodes[part.stop :])

    def _site(self, node: numba_ir.Inst, result: Type, what: str) -> Site:
        origin = Origin(what, f"{node.loc.filename}:{node.loc.line}", (self.caller.site, id(node)))
        if not self.callee.is_the_users:
            origin = self.caller._replace(site=origin.site)

        def leave(role: Role, writes: Temps = (), has_effects: bool = False, rule: Rule | None = None) -> Value:
            operation, variables = as_numba_does(self.typed, node, result)
            if rule:  # whose operands are in the order of the arguments, which may repeat
                operation, args = operations.call(site.function, [x.type for x in site.args]), site.args
            else:
                args = [self.value(var) for var in variables]
            return foreign(self.b, operation, args, role, site.origin, writes, has_effects, rule)

        checks = self.reading.tries > 0 and self.typed.checks_division
        inline = lambda callee, args: self.reading.call(callee, args, site.origin)
        site: Site = Site(
            self.b,
            origin,
            result,
            origin.site in self.reading.active,
            self.typed.is_fast,
            checks,
            self.reading.draws,
            leave,
            inline,
        )
        return site

    def statement(self, node: numba_ir.Stmt) -> None:
        b = self.b
        if isinstance(node, numba_ir.Assign):
            self.assign(node.target.name, self._evaluate(node.value, node.target.name))
        elif isinstance(node, numba_ir.SetItem | numba_ir.StaticSetItem):
            site = self._site(node, types.none, "this assignment")
            subscripts.write(site, self.held(node.target), self._index(node), self.value(node.value))
        elif isinstance(node, numba_ir.StaticRaise | numba_ir.StaticTryRaise):
            b.fail(node.exc_class or RuntimeError, *(node.exc_args or ()))
        elif isinstance(node, numba_ir.DynamicRaise | numba_ir.DynamicTryRaise):
            b.fail(node.exc_class, *(x for x in node.exc_args if not isinstance(x, numba_ir.Var)))
        elif isinstance(node, numba_ir.Raise | numba_ir.TryRaise):
            b.fail(RuntimeError, "an @njit function raised an exception that is not a constant")
        elif isinstance(node, numba_ir.Print):
            items = [self.value(var) for var in node.args] + (self.value(node.vararg).items if node.vararg else [])
            foreign(b, printing([types.unliteral(x.type) for x in items]), items, Role.CONSTANT, has_effects=True)
        elif not isinstance(node, numba_ir.Del | numba_ir.PopBlock):
            target, site = self.value(node.target), self._site(node, types.none, "this statement")
            if isinstance(node, numba_ir.DelItem) and isinstance(target.type, types.List):
                invoke(b, operator.delitem, [target, self.value(node.index)], Role.MOVE, target.leaves)
            else:
                site.leave(Role.UNKNOWN, references([target]), has_effects=True)

    def _index(self, node: numba_ir.Inst) -> Value:
        var = node.index if isinstance(node.index, numba_ir.Var) else node.index_var
        return self.value(var) if var else literal(self.b, operations.type_of(node.index), node.index)

    def _evaluate(self, node: numba_ir.Inst, name: str) -> Value | Virtual:
        kind = self.typed.types[name]
        if isinstance(node, numba_ir.Var):
            return self.held(node)
        if isinstance(node, numba_ir.Arg):
            return self.arguments[node.index]
        if not isinstance(node, numba_ir.Expr):
            return literal(self.b, kind, node.value)
        signature = self.typed.signatures.get(node)
        site = self._site(node, signature.return_type if signature else kind, f"this {node.op.replace('_', ' ')}")
        if node.op == "call":
            return self._call(site, node, name)
        if node.op in ("binop", "inplace_binop", "unary"):
            operands = [node.value] if node.op == "unary" else [node.lhs, node.rhs]
            site.function, site.args = node.fn, [self.value(var) for var in operands]
            site.origin = site.origin._replace(what=f"the operator {node.fn.__name__}")
            return self._operator(site)
        if node.op == "typed_getitem":  # in the copy that `literal_unroll` makes of its loop for one type of item
            items = self.value(node.value).items
            fitting = [x for x in items if types.unliteral(x.type) == types.unliteral(node.dtype)]
            items = [x if x in fitting else fitting[0] for x in items]
            return pick(self.b, items, index_of(self.b, self._index(node)), node.dtype)
        if node.op in ("getitem", "static_getitem"):
            target = self.held(node.value)
            if isinstance(target, Value) and isinstance(target.type, types.BaseTuple) and node.op == "static_getitem":
                found = target.items[node.index]
                return found if isinstance(found, Value) else Value.join(kind, found)
            return subscripts.read(site, target, self._index(node))
        if node.op == "getattr":
            return self._attribute(site, node)
        if node.op == "arrayexpr":
            return self._array_expression(site, node.expr)
        return self._structural(site, node)

    def _structural(self, site: Site, node: numba_ir.Expr) -> Value | Virtual:
        b, kind, realise = self.b, site.result, partial(site.leave, Role.UNKNOWN)
        if node.op == "build_tuple":
            return Value.join(kind, [convert(b, self.value(var), part) for var, part in zip(node.items, kind)])
        if node.op == "build_list" and isinstance(kind, types.List):
            return numpy_calls.new_list(site, kind, [self.value(var) for var in node.items])
        if node.op in ("null", "undef"):
            return Value(kind, tuple(constant(0, x.type) for x in Value.new(kind).leaves))
        if node.op not in ("cast", "exhaust_iter", "getiter", "iternext", "pair_first", "pair_second"):
            return site.leave(Role.UNKNOWN)
        x = self.held(node.value)
        if node.op == "cast":
            return x
        if node.op == "exhaust_iter":
            if isinstance(x, Value) and isinstance((x := definite(b, x)).type, types.BaseTuple):
                return x
            if not (over := iteration.iterable(b, x)):
                return realise()
            b.require(
                b.apply(operator.eq, over.count(), constant(node.count)), ValueError, "wrong number of values to unpack"
            )
            return tuple_value([real(over.item(constant(k))) for k in range(node.count)])
        if node.op == "getiter":
            if (cursor := iteration.cursor(b, x, realise)) and node.value.name in self._pranges:
                cursor.over.is_prange = True
            return cursor or realise()
        if isinstance(x, Cursor):
            position, is_valid = iteration.advance(b, x)
            fetch = partial(x.over.item, position)
            return _Step(realise, Item(lambda: real(fetch()), fetch, self.label), is_valid)
        if isinstance(x, _Step):
            return x.item if node.op == "pair_first" else Value.of(x.is_valid)
        if node.op == "iternext":
            return site.leave(Role.UNKNOWN, has_effects=True)
        return real(x).items[node.op == "pair_second"]

    def _attribute(self, site: Site, node: numba_ir.Expr) -> Value | Virtual:
        b, name, kind, held = self.b, node.attr, site.result, self.held(node.value)
        if isinstance(kind, types.BoundFunction):
            return _Method(lambda: Value(kind, convert(b, real(held), kind.this).leaves), name, held)
        if not Value.new(kind).leaves:
            return Value(kind)
        if isinstance((x := real(held)).type, types.Optional):
            x = definite(b, x)
        if isinstance(x.type, types.Module):
            return literal(b, kind, getattr(x.type.pymod, name))
        if isinstance(x.type, types.BaseNamedTuple) and name in x.type.fields:
            return x.items[x.type.fields.index(name)]
        if name in ("real", "imag") and isinstance(getattr(x.type, "dtype", x.type), types.Float):
            return x if name == "real" else site.leave(Role.CONSTANT)
        if name in ("real", "imag") and isinstance(getattr(x.type, "dtype", x.type), types.Complex):
            return Value.of(scalars.part(b, x.temp, name)) if is_scalar(x.type) else site.leave(Role.VIEW)
        site.origin = site.origin._replace(what=f"`.{name}`") if self.callee.is_the_users else site.origin
        if not isinstance(x.type, types.Array):
            return site.leave(Role.UNKNOWN)
        if name in ("shape", "size", "ndim"):
            shape = b.shape(x.temp)
            return Value(kind, {"shape": tuple(shape), "size": (b.size(shape),), "ndim": (constant(len(shape)),)}[name])
        if name == "flat" and arrays.is_array(x.type):
            return iteration.flat(b, x.temp, lambda: site.leave(Role.UNKNOWN, x.leaves))
        if name in ("T", "flags", "strides", "itemsize", "nbytes"):
            return site.leave(Role.VIEW if name == "T" else Role.CONSTANT)
        is_address = name == "ctypes"  # through which anything can be done to the array
        return site.leave(Role.ESCAPE if is_address else Role.UNKNOWN, x.leaves if is_address else ())

    def _array_expression(self, site: Site, tree: object) -> Value:
        """Operators that Numba has fused into one loop."""
        operands: dict[str, Value] = {}

        def evaluator(tree: object) -> Callable[[dict[str, Temp]], Temp]:
            if isinstance(tree, numba_ir.Var):
                name, operands[tree.name] = tree.name, definite(self.b, self.value(tree))
                return lambda elements: elements[name]
            if isinstance(tree, numba_ir.Const):
                value = literal(self.b, operations.type_of(tree.value), tree.value)
                return lambda _: value.temp
            assert isinstance(tree, tuple)
            function, parts = tree[0], list(map(evaluator, tree[1]))
            return lambda elements: scalars.apply(site, function, *(part(elements) for part in parts))

        evaluate, site.checks_division = evaluator(tree), False
        if not arrays.is_array(site.result) or not all(
            arrays.is_array(x.type) or is_scalar(x.type) for x in operands.values()
        ):
            return site.leave(Role.FRESH)
        temps = [x.temp for x in operands.values()]
        return Value.of(arrays.mapped(self.b, site.result, lambda *x: evaluate(dict(zip(operands, x))), temps))

    def _operator(self, site: Site) -> Value:
        b, function, args = self.b, site.function, site.args
        if function in (operator.is_, operator.is_not):
            if types.none not in (args[0].type, args[1].type):
                return site.leave(Role.CONSTANT)
            other = args[args[0].type == types.none]
            is_none = constant(other.type == types.none, types.boolean)
            if isinstance(other.type, types.Optional):
                is_none = b.select(other.items[1].temp, FALSE, TRUE)
            return Value.of(is_none if function is operator.is_ else b.select(is_none, FALSE, TRUE))
        if function not in (operator.eq, operator.ne):
            site.args = args = [definite(b, x) for x in args]
        if function in (operator.add, operator.iadd) and isinstance(site.result, types.BaseTuple):
            return tuple_value([item for x in args for item in x.items])
        found = None if function is operator.contains else scalars.elementwise(site)
        return found or numpy_calls.list_operation(site) or calls.of_library(site, None, ())

    def _call(self, site: Site, node: numba_ir.Expr, name: str) -> Value | Virtual:
        b, kind, callee = self.b, site.result, self.typed.types[node.func.name]
        signature, method = self.typed.signatures[node], self.held(node.func)
        site.held = [*map(self.held, node.args), *(self.value(node.vararg).items if node.vararg else [])]
        site.function = function = getattr(callee, "typing_key", None)
        if isinstance(method, _Method):
            receiver = method.receiver if isinstance(method.receiver, Virtual) else definite(b, method.receiver)
            if isinstance(receiver, iteration.Element) and method.name == "item":
                return Value.of(b.load(receiver.array, receiver.index))
            site.held, on_array = [receiver, *site.held], isinstance(callee.this, types.Array)
            site.function = function = vocabulary.METHODS.get(method.name, method.name) if on_array else method.name
        if self.callee.is_the_users:
            prefix = "np." * vocabulary.is_numpys(function)
            site.origin = site.origin._replace(what=f"`{prefix}{getattr(function, '__name__', function or callee)}`")
        if function in abi.TRY_FUNCTIONS:
            is_check = function is abi.exception_check and self._failed
            return (
                Value.of(b.get(self._failed) if is_check and self._failed else TRUE) if is_scalar(kind) else Value(kind)
            )
        if function in iteration.ITERATORS and not node.kws:
            if cursor := iteration.make_iterator(site, partial(site.leave, Role.UNKNOWN)):
                return cursor
        if function is iter and (cursor := iteration.cursor(b, site.held[0], partial(site.leave, Role.UNKNOWN))):
            return cursor
        if function in abi.LENGTHS_OF_ITERATORS and isinstance(site.held[0], Cursor):
            return Value.of(site.held[0].over.count())
        site.args, site.keywords = list(map(real, site.held)), {key: self.value(var) for key, var in node.kws}
        if function in iteration.RANGES:
            self._pranges.update([name] * (function is numba.prange and self.typed.is_parallel))
            return iteration.make_range(site)
        if isinstance(callee, types.NamedTupleClass):
            items = [*site.args, *(site.keywords[key] for key in kind.fields[len(site.args) :] if key in site.keywords)]
            if len(items) == len(kind):
                return Value.join(kind, [convert(b, *entry) for entry in zip(items, kind)])
        if function is library.with_value:
            value, slope = (x.temp for x in site.args)
            return b.compute(operations.first(value.type, slope.type), [value, slope], function, _SECOND)
        if isinstance(callee, types.Dispatcher | types.RecursiveCall):
            return calls.of_dispatcher(site, callee, signature)
        if isinstance(callee, types.NumberClass) and not site.keywords:
            if is_scalar((x := definite(b, site.args[0])).type):
                return convert(b, x, kind)
            site.function = np.array
        return calls.of_builtin(site, callee, signature)
