"""Where each basic block goes, when jumps become nested loops and branches.

A block that one jump leads to is written at that jump. Any other follows the block that dominates it, or the loop that
it leaves, and runs if a flag says that it was jumped to. So `break`, `continue` and `return` only leave flags unset.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from nbdiff.runtime.abi import compute_cfg_from_blocks, exception_check, mark_try_block, numba_ir

_RAISES = numba_ir.Raise, numba_ir.StaticRaise, numba_ir.DynamicRaise
_HEADER_OPERATIONS = "iternext", "pair_first", "pair_second"


def variables_read(statement: numba_ir.Stmt) -> list[str]:
    if not isinstance(statement, numba_ir.Assign):
        return [var.name for var in statement.list_vars()]
    value = statement.value
    read = [value] if isinstance(value, numba_ir.Var) else value.list_vars() if isinstance(value, numba_ir.Expr) else []
    return [var.name for var in read]


def _position_of(function: object, block: numba_ir.Block) -> int | None:
    for position, statement in enumerate(block.body):
        is_global = isinstance(statement, numba_ir.Assign) and isinstance(statement.value, numba_ir.Global)
        if is_global and statement.value.value is function:
            return position
    return None


class Flow:
    def __init__(self, blocks: Mapping[int, numba_ir.Block]) -> None:
        graph = compute_cfg_from_blocks(blocks)
        self.blocks, self.entry, self.order = blocks, graph.entry_point(), graph.topo_order()
        self.loops: dict[int, set[int]] = {header: loop.body for header, loop in graph.loops().items()}
        self._dominators, self.dominator = graph.dominators(), graph.immediate_dominators()
        self.dead_ends: set[int] = set()  # from which every path raises. They are written again at each jump.
        for label in reversed(self.order):
            targets = self.successors(label)
            if isinstance(blocks[label].terminator, _RAISES) or (targets and self.dead_ends.issuperset(targets)):
                self.dead_ends.add(label)
        self.entries = Counter(
            to for at in self.order for to in self.successors(at) if at not in self.loops.get(to, ())
        )
        self.tried = self._tried()
        self.changing = self._changing()

    def _tried(self) -> dict[int, slice]:
        """The statements of each block that are inside `try`. Numba ends such a block by asking if it has raised."""
        ends = {at: end for at in self.order if (end := _position_of(exception_check, self.blocks[at])) is not None}
        continued = {to for at in ends for to in self.successors(at)}  # the others may have a part before the `try`
        starts = {at: _position_of(mark_try_block, self.blocks[at]) for at in ends.keys() - continued}
        return {at: slice(starts.get(at) or 0, end) for at, end in ends.items()}

    def successors(self, label: int) -> list[int]:
        return list(self.blocks[label].terminator.get_targets())

    def assignments(self, label: int) -> Iterator[numba_ir.Assign]:
        return self.blocks[label].find_insts(numba_ir.Assign)

    def iterator_of(self, header: int) -> str | None:
        """The variable that a loop runs over, if nothing but its end leaves the loop."""
        body, block = self.loops[header], self.blocks[header]
        if any(to not in body and to not in self.dead_ends for at in body - {header} for to in self.successors(at)):
            return None
        if not all(isinstance(statement, numba_ir.Assign) for statement in block.body[:-1]):
            return None
        expressions = [x.value for x in self.assignments(header) if isinstance(x.value, numba_ir.Expr)]
        return expressions[0].value.name if tuple(x.op for x in expressions) == _HEADER_OPERATIONS else None

    def uses(self, name: str) -> list[numba_ir.Inst]:
        statements = (x for block in self.blocks.values() for x in block.body if name in variables_read(x))
        return [x.value if isinstance(x, numba_ir.Assign) else x for x in statements]

    def followers(self, label: int) -> list[int]:
        """The blocks that come after this one and its arms, inside all the loops that hold it."""
        return [x for x in self._dominated({label}) if self.entries[x] > 1 and not self._leaves_loop(label, x)]

    def exits(self, header: int) -> list[int]:
        """The blocks that come after a loop, inside the loops around it."""
        body = self.loops[header]
        around = [outer for outer in self.loops.values() if body < outer]
        return [x for x in self._dominated(body) if x not in body and all(x in outer for outer in around)]

    def _dominated(self, labels: set[int]) -> list[int]:
        return [x for x in self.order if x != self.entry and self.dominator[x] in labels and x not in self.dead_ends]

    def _leaves_loop(self, source: int, target: int) -> bool:
        return any(source in body and target not in body for body in self.loops.values())

    def always_reaches(self, start: int, target: int) -> bool:
        """Whether every path from `start` that does not raise comes to `target`, in this pass through `start`."""
        seen, frontier = {start, target} | self.dead_ends, [start]
        while frontier:
            if not (targets := self.successors(frontier.pop())):
                return False
            if start in targets and target in self.loops[start]:
                return False
            for label in set(targets) - seen:
                if start not in self._dominators[label]:
                    return False
                seen.add(label)
                frontier.append(label)
        return True

    def _changing(self) -> set[str]:
        """The variables that need cells, as they are assigned twice or read outside the loop that assigns them."""
        homes = defaultdict(list)
        for label in self.order:
            for assignment in self.assignments(label):
                homes[assignment.target.name].append(label)
        changing = {name for name, labels in homes.items() if len(labels) > 1}
        for label, part in self.tried.items():  # what a block inside `try` assigns may be needed after it has failed
            attempt = {x.target.name for x in self.blocks[label].body[part] if isinstance(x, numba_ir.Assign)}
            others = [x for at in self.order for x in self.blocks[at].body[part.stop * (at == label) :]]
            changing.update(attempt.intersection(name for x in others for name in variables_read(x)))
        for label in set(self.order) - self.dead_ends:
            names = {name for statement in self.blocks[label].body for name in variables_read(statement)}
            changing.update(name for name in names if homes[name] and self._leaves_loop(homes[name][0], label))
        return changing
