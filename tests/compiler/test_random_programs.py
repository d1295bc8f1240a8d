"""Random programs against NumPy and finite differences. NBDIFF_TEST_PROGRAMS sets how many are run."""

import os
import warnings
from dataclasses import replace

import numpy as np
import pytest

import nbdiff as nd
from support.processes import run_script
from support.random_programs import NUMPY_NAMES, ArrayVariable, put, random_program

COUNT = int(os.environ.get("NBDIFF_TEST_PROGRAMS", 9))
TOLERANCE = {"f8": 1e-10, "f4": 2e-4}
STEP = np.finfo(np.longdouble).eps ** 0.55  # so short that it seldom crosses a kink, even in a large array
NBDIFF_NAMES = {
    "xp": nd,
    "fresh": lambda x: x,
    "cond": nd.cond,
    "scan": nd.scan,
    "while_loop": nd.while_loop,
    "put": put,
}


def eager(f):
    return f


def batched(evaluate):
    """Runs a program as the middle one of three examples, which share every second argument."""

    def run(arguments):
        varying = {name: nd.stack([nd.flip(x), x, nd.zeros_like(x)]) for name, x in list(arguments.items())[::2]}
        return [out[1] for out in nd.vmap(lambda example: evaluate(arguments | example))(varying)]

    return run


def captured(evaluate):
    """Compiles a program for other values of the arrays that it captures. They are then overwritten or replaced."""

    def run(arguments):
        held = {name: nd.zeros_like(x) for name, x in arguments.items()}
        (f := nd.jit(lambda: evaluate(held)))()
        for k, (name, x) in enumerate(arguments.items()):
            if k % 4 == 3:
                held[name] = x
            else:
                held[name][...] = x
        return f()

    return run


def no_slopes(measure, sources, directions):
    return measure()[0], {}


def slopes_by_tape(measure, sources, directions):
    with nd.GradientTape() as tape:
        tape.watch(sources)
        outputs, loss = measure()
    gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
    assert all((g.shape, g.dtype) == (sources[name].shape, sources[name].dtype) for name, g in gradients.items())
    return outputs, {(name,): g * directions[name] for name, g in gradients.items()}


def slopes_by_accumulator(measure, sources, directions):
    with nd.ForwardAccumulator(sources, directions) as accumulator:
        outputs, loss = measure()
    return outputs, {tuple(sources): accumulator.jvp(loss, unconnected_gradients="zero")}


# What wraps the program, what differentiates that, and what wraps the whole. The second gives the outputs and, by
# the names of some sources, terms that sum to the slope along their directions.
WAYS = {
    "eager": (eager, no_slopes, eager),
    "jit": (eager, no_slopes, nd.jit),
    "tape": (eager, slopes_by_tape, eager),
    "tape inside jit": (eager, slopes_by_tape, nd.jit),
    "jit under a tape": (nd.jit, slopes_by_tape, eager),
    "accumulator": (eager, slopes_by_accumulator, eager),
    "accumulator inside jit": (eager, slopes_by_accumulator, nd.jit),
    "jit under an accumulator": (nd.jit, slopes_by_accumulator, eager),
    "captured by jit, under a tape": (captured, slopes_by_tape, eager),
    "vmap under a tape": (batched, slopes_by_tape, eager),
    "vmap and tape inside jit": (batched, slopes_by_tape, nd.jit),
    "vmap and accumulator inside jit": (batched, slopes_by_accumulator, nd.jit),
}
WAYS_PER_PROGRAM = 4


class Reference:
    """What NumPy makes of a program, in extended precision."""

    def __init__(self, program):
        self.program, rng = program, np.random.default_rng(0)
        self.sources = [name for name in program.arrays if name[0] in "xv"]
        self.variables = [name for name in self.sources if name[0] == "v"]
        outputs, names = self._run({})
        self.logs = {name: names[name].log for name in self.variables}
        self.values = [*outputs, *(names[name].value for name in self.variables)]
        self.weights = [rng.normal(size=np.shape(out)).astype(program.dtype) for out in outputs]
        self.directions = {name: rng.normal(size=program.arrays[name].shape) for name in self.sources}
        self.slopes = {name: [self._slope(name, step) for step in (STEP, -STEP)] for name in self.sources}

    def _run(self, nudges):
        names = NUMPY_NAMES | self.program.arrays
        for name in self.sources:
            nudge = nudges.get(name, 0)
            names[name] = names[name].astype(np.longdouble) + nudge
            if name in self.variables:  # reads after an assignment count towards the Variable's gradient too
                replayed = iter([value + nudge for value in self.logs[name]]) if nudges else None
                names[name] = ArrayVariable(names[name], replayed)
        return self.program.run(names), names

    def _slope(self, name, step):
        outputs, _ = self._run({name: step * self.directions[name].astype(np.longdouble)})
        return sum(np.sum((out - old) * w) for out, old, w in zip(outputs, self.values, self.weights)) / step

    def check(self, way):
        program, tolerance = self.program, TOLERANCE[self.program.dtype]
        variables = {name: nd.Variable(program.arrays[name]) for name in self.variables}
        arguments = {name: nd.asarray(x, copy=False) for name, x in program.arrays.items() if name not in variables}
        inside, differentiate, outside = WAYS[way]

        def evaluate(arguments):
            return program.run(NBDIFF_NAMES | arguments | variables)

        def run(arguments, weights, directions):
            def measure():
                outputs = inside(evaluate)(arguments)
                return outputs, sum((out * weight).sum() for out, weight in zip(outputs, weights))

            return differentiate(measure, {name: (arguments | variables)[name] for name in self.sources}, directions)

        with warnings.catch_warnings(action="ignore", category=nd.StaleGradientWarning):
            outputs, slopes = outside(run)(arguments, self.weights, self.directions)
        for name, got, want in zip([*program.outputs, *variables], [*outputs, *variables.values()], self.values):
            assert (got.shape, got.dtype) == (np.shape(want), program.dtype), name
            scale = float(np.abs(want).max(initial=1))
            np.testing.assert_allclose(got.numpy(), np.asarray(want, "f8"), 0, tolerance * scale, err_msg=name)
        for names, terms in slopes.items():
            self._check_slope(names, np.asarray(terms, "f8"), tolerance)

    def _check_slope(self, names, terms, tolerance):
        right, left = np.sum([self.slopes[name] for name in names], axis=0)
        noise = 1e3 * np.finfo(np.longdouble).eps / STEP * sum(np.size(weight) for weight in self.weights) ** 0.5
        allowed = noise * len(names) + abs(right - left) + 10 * tolerance * (1 + np.linalg.norm(terms.ravel()))
        assert abs(terms.sum() - (right + left) / 2) <= allowed, f"slope by {names}: {terms.sum()}, not {right}"


def failure(program, way):
    """The exception, if running a program this way goes wrong."""
    reference = Reference(program)
    try:
        reference.check(way)
    except Exception as error:
        return error
    return None


def minimised(program, way, error):
    """The program without the outputs and lines that its failure does not need."""
    for part in "outputs", "lines":
        for position in reversed(range(len(getattr(program, part)))):
            kept = [x for i, x in enumerate(getattr(program, part)) if i != position]
            shorter = replace(program, **{part: kept})
            try:
                again = failure(shorter, way) if kept else None
            except (NameError, KeyError):  # a later line needs this one
                continue
            if type(again) is type(error):
                program, error = shorter, again
    return program, error


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_program_agrees_with_numpy(seed):
    ways = [list(WAYS)[(seed * WAYS_PER_PROGRAM + i) % len(WAYS)] for i in range(WAYS_PER_PROGRAM)]
    for way in ways:
        program = random_program(seed, assigns=WAYS[way][0] in (eager, nd.jit))  # the others refuse or repeat them
        if error := failure(program, way):
            program, error = minimised(program, way, error)
            raise AssertionError(f"{way}:\n{program}") from error


def test_random_programs_stay_inside_their_buffers():
    script = f"""
        from compiler.test_random_programs import test_random_program_agrees_with_numpy as check

        for seed in range({COUNT}, {COUNT + COUNT // 4 + 1}):
            check(seed)
    """
    run_script(script, NBDIFF_GUARD_BYTES=1, NUMBA_NUM_THREADS=2)
