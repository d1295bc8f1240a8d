"""Writes random programs as lines of Python that run with `xp` as nbdiff or as NumPy.

Each line is run in NumPy as it is written, which tells the next line what shapes and values there are.
`fresh(x)` marks where NumPy must make a C-ordered copy, so that both libraries agree on what is a view of what.
"""

import math
import random
from dataclasses import dataclass, field

import numpy as np

from support.oracles import plain

SMOOTH = [
    *(f"xp.{name}({{0}})" for name in "negative positive square sin cos tanh arctan arcsinh".split()),
    *(f"xp.{name}(xp.tanh({{0}}))" for name in "exp expm1 exp2 sinh cosh tan".split()),
    *(f"xp.{name}({{0}} * {{0}} + 1.5)" for name in "sqrt reciprocal log log1p log2 log10 arccosh".split()),
    *(f"xp.{name}(0.8 * xp.sin({{0}}))" for name in "arcsin arccos arctanh".split()),
    *["{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} * {1} + {2}", "{0} * 0.5", "2 - {0}"] * 6,
    *["{0} / (1 + {1} ** 2)", "(1 + {0} ** 2) ** xp.sin({1})", "{0} ** 3", "xp.logaddexp({0}, {1})"],
    *["xp.hypot({0}, 2 + xp.cos({1}))", "xp.arctan2({0}, 2 + xp.cos({1}))", "{0}.copy()"],
]
# The odd offsets keep values that are equal but for rounding away from the jumps.
ROUGH = [
    *(f"xp.{name}({{0}} + 0.3719) * {{1}}" for name in "floor ceil trunc rint sign".split()),
    *(f"xp.where({{0}} {sign} {{1}} + 0.1237, {{2}}, {{0}})" for sign in ("<", "<=", ">", ">=")),
    *["xp.maximum({0}, {1})", "xp.minimum({0}, {1})", "abs({0})", "xp.clip({0}, -0.613, 0.717)"] * 2,
    *["({0} + 0.1237) % 0.7129", "({0} + 0.1237) // 0.7129", "{0} * (({1} > 0.1237) ^ ~({2} < 0.3719))"],
    *["({0} * 3 + 0.1237).astype('i1').astype({1}.dtype) + {1}", "({0} > 0.1237).sum().astype({1}.dtype) * {1}"],
]
SMALL_EXTENTS = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 33]
MAX_SIZE = 300_000


class ArrayVariable:
    """A Variable for NumPy. Assignments are logged, so that a nudged run can replay them and so stop gradients."""

    def __init__(self, value, replayed=None):
        self.value, self.log, self.replayed = value, [], replayed

    def read_value(self):
        return self.value

    def assign(self, value):
        self.value = np.array(value if self.replayed is None else next(self.replayed), self.value.dtype, order="C")
        self.log.append(self.value)

    def assign_add(self, delta):
        self.assign(self.value + delta)

    def assign_sub(self, delta):
        self.assign(self.value - delta)

    def scatter_add(self, indices, values):
        total = self.value.copy()
        np.add.at(total, indices, values)
        self.assign(total)


def put(array, key, values):
    array = array.copy()
    array[key] = values
    return array


NUMPY_NAMES = {
    "put": put,
    "xp": np,
    "fresh": lambda x: np.array(x, order="C")[()],
    "cond": plain.cond,
    "scan": plain.scan,
    "while_loop": plain.while_loop,
}


@dataclass
class Program:
    """Arrays are named `x` if they are arguments, `v` for Variables, `i` for indices and `t` for the rest."""

    dtype: str
    arrays: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def run(self, names):
        exec("\n".join(self.lines), names)
        return [names[name] for name in self.outputs]

    def __str__(self):
        arrays = [f"# {name}: {x.dtype}{list(x.shape)}, strides {x.strides}" for name, x in self.arrays.items()]
        return "\n".join([*arrays, *self.lines, f"return {', '.join(self.outputs)}"])


class _Writer:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.large = self.random.choice, self.random.random() < 0.45
        self.program = Program(self.pick(["f8", "f8", "f4"]))
        self.names, self.values, self.variables, self.writable = dict(NUMPY_NAMES), [], [], []

    def chance(self, probability):
        return self.random.random() < probability

    def shape(self):
        shape = [self.pick(SMALL_EXTENTS) for _ in range(self.pick([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]))]
        while math.prod(shape) > 2000:
            shape.pop()
        if self.large:
            shape = shape[:3] or [1]
            if len(shape) > 1 and self.chance(0.5):
                shape[-1] = self.random.randint(34, 300)
            axis = self.pick([0, self.random.randrange(len(shape))])
            shape[axis] = max(2, self.random.randint(10_000, 100_000) * shape[axis] // math.prod(shape))
        elif shape and self.chance(0.03):
            shape[self.random.randrange(len(shape))] = 0
        return tuple(shape)

    def array(self, prefix, array):
        name = f"{prefix}{len(self.program.arrays)}"
        self.program.arrays[name] = array
        self.names[name] = ArrayVariable(array) if prefix == "v" else array
        return name

    def argument(self, shape):
        x = self.rng.normal(size=shape).astype(self.program.dtype)
        if shape and self.chance(0.2):
            x = self.pick([np.asfortranarray(x), x[::-1], np.repeat(x, 2, -1)[..., ::2]])
        self.values.append(self.array("x", x))
        return self.values[-1]

    def indices(self, extent, shape):
        return self.array("i", self.rng.integers(-extent, extent, shape).astype(self.pick(["i8", "i4"])))

    def value(self):
        """The name and shape of an earlier value, most often a recent one."""
        name = self.pick(self.values[-3:] if self.chance(0.6) else self.values)
        return name, self.names[name].shape

    def fitting(self, shape, exactly=False):
        """An expression that broadcasts to `shape`, made of earlier values where that is possible."""
        found = []
        for name in self.values:
            own = self.names[name].shape
            if own == shape or (not exactly and len(own) <= len(shape) and all(map(_fits, own[::-1], shape[::-1]))):
                found += [name] * 3
            if own[::-1] == shape and own:
                found.append(f"{name}.T")
            if len(own) == len(shape) and own and all(have >= need for have, need in zip(own, shape)):
                starts = [self.random.randint(0, have - need) for have, need in zip(own, shape)]
                found.append(f"{name}[{', '.join(f'{start}:{start + n}' for start, n in zip(starts, shape))}]")
            if own != shape and math.prod(own) == math.prod(shape):
                found.append(f"{name}.reshape({shape})")
        if found and self.chance(0.85):
            return self.pick(found)
        if not exactly and self.chance(0.6):
            shape = tuple(self.pick([n, n, 1]) for n in shape[self.random.randint(0, len(shape)) :])
        return self.argument(shape)

    def do(self, line):
        exec(line, self.names)
        self.program.lines.append(line)

    def let(self, expression, view_of=None):
        result = np.asarray(eval(expression, self.names))
        if result.size > MAX_SIZE or result.ndim > 5:
            return
        if (peak := np.abs(result).max(initial=0)) > 20:
            expression, view_of = f"({expression}) * {4 / float(peak):.2g}", None
        name, is_view = f"t{len(self.program.lines)}", view_of is not None and result.ndim
        self.do(f"{name} = {expression}" if is_view else f"{name} = fresh({expression})")
        self.values.append(name)
        if result.ndim and (not is_view or view_of in self.writable):
            self.writable.append(name)

    def window(self, shape):
        def entry(n):
            low, high = sorted(self.random.randint(0, n) for _ in range(2))
            slices = [":", ":", ":", "1:", ":-1", "::-1", "::2", "1::3", "::-2", f"{low}:{high + 1}"]
            return self.pick([*slices, str(self.random.randrange(-n, n)), "None, :"] if n > 1 else [":", "::-1"])

        return ", ".join(map(entry, shape)) or "None"

    def lookup(self, shape):
        """An index with one or two integer arrays."""
        axes = self.random.sample(range(len(shape)), min(len(shape), self.pick([1, 1, 2])))
        count = self.pick([(3,), (shape[axes[0]],), (shape[axes[0]],), (2, 5), (1,)])
        return ", ".join(self.indices(n, count) if axis in axes else ":" for axis, n in enumerate(shape))

    def elementwise(self):
        name, shape = self.value()
        rough = self.chance(0.25) and not (self.large and self.program.dtype == "f4")  # or rounding crosses a jump
        template = self.pick(ROUGH if rough else SMOOTH)
        self.let(template.format(name, *(self.fitting(shape) if f"{{{i}}}" in template else "" for i in (1, 2))))

    def view(self):
        name, shape = self.value()
        rank, size = len(shape), math.prod(shape)
        factor = self.pick([n for n in range(1, 40) if size % n == 0])
        options = [f"[{self.window(shape)}]"] * 4 + [f".transpose({self.random.sample(range(rank), rank)})", ".T"]
        options += [f".reshape({factor}, {size // factor})", f".reshape({size // factor}, {factor})", ".reshape(-1)"]
        self.let(name + self.pick(options), view_of=name)

    def broadcast(self):
        name, shape = self.value()
        wide = (*self.pick([(), (2,), (3,)]), *(self.pick([1, 3, 9]) if n == 1 else n for n in shape))
        self.let(f"xp.broadcast_to({name}, {wide})", view_of="")

    def reduce(self):
        name, shape = self.value()
        axes = tuple(sorted(self.random.sample(range(len(shape)), min(len(shape), self.pick([1, 1, 1, 2, 4])))))
        count = math.prod(shape[axis] for axis in axes)
        kind = self.pick(["sum", "sum", "sum", "mean", "max", "min", "var", "prod"]) if count else "sum"
        operand = f"(1 + xp.sin({name}) / {count + 1})" if kind == "prod" and count < 500 else name
        kind = "sum" if kind == "prod" and operand == name else kind
        self.let(f"xp.{kind}({operand}, axis={axes}, keepdims={self.chance(0.6)})")

    def matmul(self):
        name, shape = self.value()
        if not shape:
            return
        n = self.pick(SMALL_EXTENTS + [65, 130, 257] * 2 * self.large)
        n = max(1, min(n, MAX_SIZE // max(1, *shape[-2:], math.prod(shape) // max(1, min(shape[-2:])))))
        batch = shape[:-2] if self.chance(0.4) else ()
        if self.chance(0.7) or len(shape) == 1:
            self.let(f"{name} @ {self.fitting(self.pick([(*batch, shape[-1], n)] * 4 + [shape[-1:]]), True)}")
        else:
            self.let(f"{self.fitting((*batch, n, shape[-2]), True)} @ {name}")

    def gather(self):
        name, shape = self.value()
        if shape and all(shape):
            self.let(f"{name}[{self.lookup(shape)}]")

    def join(self):
        name, shape = self.value()
        if shape:
            axis = self.random.randrange(len(shape))
            other = (*shape[:axis], self.pick([1, 3, shape[axis]]), *shape[axis + 1 :])
            parts = [name, self.fitting(other, True), self.fitting(shape, True)][: self.pick([2, 3])]
            self.let(f"xp.concatenate([{', '.join(self.random.sample(parts, len(parts)))}], {axis})")

    def write(self):
        if not self.writable:
            return
        name = self.pick(self.writable[-4:])
        shape = self.names[name].shape
        target = f"{name}[{self.lookup(shape) if all(shape) and self.chance(0.25) else self.window(shape)}]"
        value = "0.25" if self.chance(0.15) else f"fresh({self.fitting(eval(target, self.names).shape)})"
        self.do(f"{target} {self.pick(['=', '=', '=', '+=', '-=', '*='])} {value}")
        self.values.append(name)

    def body(self, shape, depth):
        """An expression in `a` and `b` for a branch or a loop. It may capture values, and branch or loop itself."""
        if depth and self.chance(0.5):
            return self.pick([self.branch, self.loop])("a", "b", shape, depth - 1)
        return f"xp.sin({self.pick(SMOOTH).format('a', 'b', self.fitting(shape))})"

    def branch(self, a, b, shape, depth):
        if_false = self.body(shape, depth) if self.chance(0.5) else self.pick("ab")
        return f"cond({a}.sum() > 0.1237, lambda a, b: {self.body(shape, depth)}, lambda a, b: {if_false}, {a}, {b})"

    def loop(self, a, b, shape, depth):
        swap = f"(lambda i, a, b: (i + 1, b, {self.body(shape, depth)}))"
        return f"while_loop(lambda s: s[0] < 3, lambda s: {swap}(*s), (0, {a}, {b}))[2]"

    def fold(self, a, b, shape, depth):
        step = f"lambda a, b: (0.3 * {self.body(shape[1:], depth)}, a * b)"
        return f"scan({step}, {b}[0], {a}, reverse={self.chance(0.3)})[{self.pick([0, 1])}]"

    def fill(self, a, b, shape, depth):
        """A loop that writes parts of its carry, in some rounds or in all."""
        axis = self.pick([axis for axis, extent in enumerate(shape) if extent >= 3])
        others = [self.pick(["slice(None)", "slice(-2, None)", "0"]) for _ in shape]
        spread = self.pick(["", "", " - xp.arange(3) // 2"])
        at = lambda i: f"({', '.join([*others[:axis], i + spread, *others[axis + 1 :]])},)"
        step = f"put(a, {at('i')}, xp.sin(a[{at('i - 1')}] + {b}[{at('i')}]))"
        if self.chance(0.4):
            test = self.pick(["i != 1", f"a[{at('i')}].sum() > 0.1237"])
            step = f"cond({test}, lambda a: {step}, lambda a: a, a)"
        if self.chance(0.5):
            return f"scan(lambda a, i: ({step}, None), {a}, xp.arange(3))[0]"
        return f"while_loop(lambda s: s[0] < 3, lambda s: (lambda i, a: (i + 1, {step}))(*s), (0, {a}))[1]"

    def control(self):
        name, shape = self.value()
        kinds = [self.branch, self.loop] + [self.fold] * 2 * bool(shape and 0 < shape[0] < 20)
        kinds += [self.fill] * 3 * (all(shape) and max(shape, default=0) >= 3)
        self.let(self.pick(kinds)(name, self.fitting(shape, True), shape, depth=1))

    def variable(self, shape):
        """A Variable of this shape. There are often several, so that updates can read each other."""
        found = [name for name in self.variables if self.program.arrays[name].shape == shape]
        if len(found) < 2 and (not found or self.chance(0.5)):
            found = [self.array("v", self.rng.normal(size=shape).astype(self.program.dtype))]
            self.variables += found
        return self.pick(found)

    def read(self):
        self.let(f"{self.variable(self.value()[1])}.read_value()", view_of="")

    def assign(self):
        shape = self.program.arrays[self.pick(self.variables)].shape if self.variables else self.value()[1]
        v, w = self.variable(shape), self.variable(shape)
        options = [
            lambda: f"{v}.assign({self.fitting(shape, True)})",
            lambda: f"{v}.assign_add({self.fitting(shape)})",
            lambda: f"{v}.assign_sub(0.5 * {w}.read_value())",
            lambda: f"{v}.assign({w}.read_value() - {v}.read_value().sum() / {math.prod(shape) + 1})",
            lambda: f"old = {v}.read_value(); {v}.assign({w}.read_value()); {w}.assign(old)",
        ]
        if shape and all(shape):
            options += [
                lambda: f"{v}.assign({w}.read_value()[::-1] * 0.5 + {v}.read_value()[..., ::-1])",
                lambda: f"{v}.assign_sub({w}.read_value()[{self.random.randrange(shape[0])}])",
                lambda: f"{v}.assign({w}.read_value()[{self.indices(shape[0], shape[:1])}])",
                lambda: f"{v}.assign({w}.read_value().T.reshape({shape}))",
                lambda: f"{v}.scatter_add({self.indices(shape[0], (3,))}, {self.fitting((3, *shape[1:]))})",
            ]
        if shape and 0 < shape[-1] < 300:
            square = shape[-1:] * 2
            options.append(lambda: f"{v}.assign({w}.read_value() @ {self.fitting(square, True)} / {shape[-1]})")
        self.do(self.pick(options)())


def _fits(extent, wanted):
    return extent in (1, wanted)


def random_program(seed, assigns):
    writer = _Writer(seed)
    writer.argument(writer.shape())
    weights = dict(elementwise=9, view=4, broadcast=1, reduce=4, matmul=2, gather=1, join=1)
    weights |= dict(write=3, read=2, assign=2 * assigns, control=1.5)
    for kind in writer.random.choices(list(weights), list(weights.values()), k=writer.random.randint(3, 20)):
        getattr(writer, kind)()
    outputs = [*writer.values[-writer.pick([1, 2]) :], *writer.random.choices(writer.values, k=writer.pick([0, 1, 4]))]
    writer.program.outputs = outputs
    return writer.program
