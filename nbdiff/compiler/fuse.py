"""Merges loops over the same space, so that values pass between them in registers, and orders the steps.

Each step gets a level, above all that it reads from memory. Only loops of one level merge, so no cycle can form.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nbdiff.compiler.expr import Buffer, Expr
from nbdiff.compiler.steps import Loop, Step
from nbdiff.tuning import MAX_LOOP_BUFFERS, MAX_LOOP_COST, TINY_LOOP


class _Group:
    def __init__(self, step: Step, position: int) -> None:
        self.members = {position: step}
        self.level = 0
        # A loop that fills its buffer by several writes is long, and its result too large to make early.
        is_free = isinstance(step, Loop) and not step.starts_from and len(set(step.writes)) == len(step.writes)
        self.shape = step.shape if isinstance(step, Loop) and is_free else None
        self.exprs = set(step.exprs) if isinstance(step, Loop) else set()
        self.reads = step.needs
        self.merged_into: _Group | None = None

    @property
    def steps(self) -> Iterable[Step]:
        return self.members.values()

    @property
    def root(self) -> _Group:
        while self.merged_into is not None:
            self = self.merged_into
        return self


def _merge(groups: Sequence[_Group]) -> bool:
    """Merge into the first group, unless the loop would grow too long."""
    first, *others = groups
    exprs = first.exprs.union(*(group.exprs for group in others))
    reads = first.reads.union(*(group.reads for group in others))
    internal = {buffer for group in groups for step in group.members.values() for buffer in step.writes}
    if sum(expr.cost for expr in exprs) > MAX_LOOP_COST or (first.shape and len(reads - internal) > MAX_LOOP_BUFFERS):
        return False
    first.exprs, first.reads = exprs, reads
    for group in others:
        first.members.update(group.members)
        group.merged_into = first
    return True


def _forwards(producer: Step, consumer: Step) -> bool:
    """Whether the consumer reads each element at just the point where the producer computes it."""
    if not (isinstance(producer, Loop) and isinstance(consumer, Loop) and producer.shape == consumer.shape):
        return False
    targets, written = {write.target for write in producer.statements}, set(producer.writes)
    if producer.starts_from or consumer.starts_from or any(write.reduction for write in producer.statements):
        return False
    is_whole = all(producer.size == buffer.size for buffer in written)
    return is_whole and all(x.access in targets and not x.args for x in consumer.loads if x.access.buffer in written)


def _roots(groups: Iterable[_Group]) -> list[_Group]:
    return list(dict.fromkeys(group.root for group in groups))


def fuse(steps: Sequence[Step], results: set[Buffer], late: Mapping[Buffer, Buffer]) -> list[Step]:
    """`late` has the results that are to overwrite an input, each with that input."""
    steps = _live(steps, results)
    groups = [_Group(step, position) for position, step in enumerate(steps)]
    writers: dict[Buffer, list[int]] = defaultdict(list)
    consumers: list[list[tuple[int, bool]]] = [[] for _ in steps]
    for position, (step, group) in enumerate(zip(steps, groups)):
        producers = sorted({writer for buffer in group.reads for writer in writers[buffer]})
        edges = [(writer, _forwards(steps[writer], step)) for writer in producers]
        group.level = max((groups[writer].root.level + (not direct) for writer, direct in edges), default=0)
        beside = _roots(groups[writer] for writer, _ in edges if groups[writer].root.level == group.level)
        if beside and not _merge([*beside, group]):
            group.level += 1
        for writer, direct in edges:
            consumers[writer].append((position, direct))
        for buffer in step.writes:
            writers[buffer].append(position)
    _merge_into_consumers(groups, consumers)
    _merge_siblings(_roots(groups))
    return _as_steps(_ordered(groups, consumers, late), results)


def _live(steps: Sequence[Step], results: set[Buffer]) -> list[Step]:
    wanted, kept = set(results), []
    for step in reversed(steps):
        if wanted.intersection(step.writes):
            wanted |= step.needs
            kept.append(step)
    return kept[::-1]


def _merge_into_consumers(groups: list[_Group], consumers: list[list[tuple[int, bool]]]) -> None:
    """Delay a loop until its first use, if it can run there."""
    for group in sorted(_roots(groups), key=lambda group: -group.level):
        if group.merged_into:
            continue
        uses = [(groups[user].root, direct) for position in group.members for user, direct in consumers[position]]
        uses = [(user, direct) for user, direct in uses if user is not group]
        level = min((user.level for user, _ in uses), default=None)
        nearest = [(user, direct) for user, direct in uses if user.level == level]
        if nearest and all(direct for _, direct in nearest):
            _merge([*_roots(user for user, _ in nearest), group])


def _merge_siblings(groups: list[_Group]) -> None:
    """Merge independent loops that read the same array, and all scalar code of one level."""
    first_reader: dict[object, _Group] = {}
    for group in groups:
        if group.shape is None:
            continue
        shared = sorted((buffer.number for buffer in group.reads if buffer.size > 1) if group.shape else [0])
        for key in [(group.level, group.shape, number) for number in shared]:
            other = first_reader.setdefault(key, group).root
            if other is not group.root and not _merge([other, group.root]):
                first_reader[key] = group


def _ordered(
    groups: list[_Group], consumers: list[list[tuple[int, bool]]], late: Mapping[Buffer, Buffer]
) -> list[_Group]:
    """Mostly in program order. A step that overwrites an input waits until that has been read and nothing can fail.

    It then runs at once, so a weight's update follows the product that gives its gradient, and can share its band.
    """
    users: dict[_Group, set[_Group]] = {group: set() for group in _roots(groups)}
    waiting = dict.fromkeys(users, 0)
    for group, uses in zip(groups, consumers):
        for user in {groups[position].root for position, _ in uses} - {group.root} - users[group.root]:
            users[group.root].add(user)
            waiting[user] += 1

    overwritten = {group: {late[x] for step in group.steps for x in step.writes if x in late} for group in users}
    fallible = {group for group in users if any(step.fallible for step in group.steps)}
    for group in _before(fallible, users):  # these cannot wait, so their results are copied afterwards
        overwritten[group] = set()

    def priority(group: _Group) -> tuple[int, int]:
        # Tiny steps and checks of indices go early, out of the way of bands and updates.
        is_early = all(_is_slight(step, group in fallible and bool(late)) for step in group.steps)
        return 2 if overwritten[group] else 0 if is_early else 1, max(group.members)

    readers: dict[Buffer, set[_Group]] = defaultdict(set)  # those that have not run yet
    for group in users:
        for buffer in group.reads:
            readers[buffer].add(group)

    def awaited(group: _Group) -> Buffer | None:
        """An array that it updates and another group has yet to read. Going first would force a copy."""
        bases = (base for step in group.steps for base in step.starts_from.values())
        return next((base for base in bases if len(readers[base]) > 1), None)

    ready: list[tuple[int, int]] = []
    order: dict[_Group, None] = {}
    held: dict[_Group, Buffer] = {}
    overwriters: dict[Buffer, set[_Group]] = defaultdict(set)
    for group, inputs in overwritten.items():
        for buffer in inputs:
            overwriters[buffer].add(group)

    def hasten(candidates: Iterable[_Group]) -> None:
        for group in candidates:
            is_ready = overwritten[group] and not (waiting[group] or fallible or group in order)
            if is_ready and all(readers[buffer] <= {group} for buffer in overwritten[group]):
                heapq.heappush(ready, (-1, max(group.members)))

    for group in (group for group, count in waiting.items() if not count):
        heapq.heappush(ready, priority(group))
    while ready or held:
        if not ready:
            del held[group := min(held, key=priority)]
        elif (group := groups[heapq.heappop(ready)[1]].root) in order:
            continue
        elif base := awaited(group):
            held[group] = base
            continue
        order[group] = None
        held.pop(group, None)
        for buffer in group.reads:
            readers[buffer].discard(group)
        for user in users[group]:
            waiting[user] -= 1
        released = [other for other, base in held.items() if len(readers[base]) == 1]
        for other in *released, *(user for user in users[group] if not waiting[user]):
            held.pop(other, None)
            heapq.heappush(ready, priority(other))
        if group in fallible:
            fallible.remove(group)
            hasten(() if fallible else users)
        hasten([*users[group], *(other for buffer in group.reads for other in overwriters.get(buffer, ()))])
    return list(order)


def _before(targets: set[_Group], users: Mapping[_Group, set[_Group]]) -> set[_Group]:
    """The groups that some target waits for."""
    producers: dict[_Group, list[_Group]] = defaultdict(list)
    for group, some in users.items():
        for user in some:
            producers[user].append(group)
    found: set[_Group] = set()
    frontier = list(targets)
    while frontier:
        new = set(producers[frontier.pop()]) - found
        found |= new
        frontier += new
    return found


def _is_slight(step: Step, is_check: bool) -> bool:
    if not isinstance(step, Loop) or step.starts_from:
        return False
    return step.size <= TINY_LOOP or (is_check and all(buffer.dtype.kind in "iu" for buffer in step.writes))


def _as_steps(groups: list[_Group], results: set[Buffer]) -> list[Step]:
    wanted, steps = set(results), []
    for group in reversed(groups):
        members = [group.members[position] for position in sorted(group.members)]
        step = members[0] if len(members) == 1 else _as_loop(members, wanted)  # type: ignore[arg-type]
        wanted |= step.needs
        step.source = members[-1].source
        steps.append(step)
    return steps[::-1]


def _as_loop(loops: list[Loop], wanted: set[Buffer]) -> Loop:
    writes = [write for loop in loops for write in loop.statements]
    computed = {write.target: write.value for write in writes}
    forwarded: dict[Expr, Expr] = {
        load: load.part_of(computed[load.access]) for loop in loops for load in loop.loads if load.access in computed
    }
    labels = list(dict.fromkeys(label for loop in loops for label in loop.labels))
    return Loop(loops[0].shape, [write for write in writes if write.target.buffer in wanted], labels, forwarded)
