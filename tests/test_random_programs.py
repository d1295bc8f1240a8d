"""Random programs against NumPy and finite differences. NBDIFF_TEST_PROGRAMS sets how many are run."""

import os
import warnings
from dataclasses import replace

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nbdiff as nd
from processes import run_script
from random_programs import NUMPY_NAMES, ArrayVariable, random_program

COUNT = int(os.environ.get("NBDIFF_TEST_PROGRAMS", 9))
TOLERANCE = {"f8": 1e-10, "f4": 2e-4}
STEP = np.finfo(np.longdouble).eps ** 0.55  # so short that it seldom crosses a kink, even in a large array
NBDIFF_NAMES = {"xp": nd, "fresh": lambda x: x, "cond": nd.cond, "scan": nd.scan, "while_loop": nd.while_loop}


def eager(f):
    return f


WAYS = {  # what wraps the program, whether a tape surrounds that, and what wraps the whole
    "eager": (eager, False, eager),
    "jit": (eager, False, nd.jit),
    "tape": (eager, True, eager),
    "tape inside jit": (eager, True, nd.jit),
    "jit under a tape": (nd.jit, True, eager),
}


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

        def run(arguments, weights):
            if not differentiate:
                return evaluate(arguments), []
            sources = [(arguments | variables)[name] for name in self.sources]
            with nd.GradientTape() as tape:
                tape.watch(sources)
                outputs = inside(evaluate)(arguments)
                loss = sum((out * weight).sum() for out, weight in zip(outputs, weights))
            return outputs, tape.gradient(loss, sources, unconnected_gradients="zero")

        with warnings.catch_warnings(action="ignore", category=nd.StaleGradientWarning):
            outputs, gradients = outside(run)(arguments, self.weights)
        for name, got, want in zip([*program.outputs, *variables], [*outputs, *variables.values()], self.values):
            assert (got.shape, got.dtype) == (np.shape(want), program.dtype), name
            scale = float(np.abs(want).max(initial=1))
            np.testing.assert_allclose(got.numpy(), np.asarray(want, "f8"), 0, tolerance * scale, err_msg=name)
        noise = 1e3 * np.finfo(np.longdouble).eps / STEP * sum(np.size(weight) for weight in self.weights) ** 0.5
        for name, gradient in zip(self.sources, gradients):
            assert (gradient.shape, gradient.dtype) == (program.arrays[name].shape, program.dtype), name
            terms, (right, left) = np.asarray(gradient) * self.directions[name], self.slopes[name]
            allowed = noise + abs(right - left) + 10 * tolerance * (1 + np.linalg.norm(terms.ravel()))
            assert abs(terms.sum() - (right + left) / 2) <= allowed, f"slope by {name}: {terms.sum()}, not {right}"


def failure(program):
    """The first way of running a program that goes wrong, and its exception."""
    reference = Reference(program)
    for way in WAYS:
        try:
            reference.check(way)
        except Exception as error:
            return way, error
    return None


def minimised(program, found):
    """The program without the outputs and lines that its failure does not need."""
    for part in "outputs", "lines":
        for position in reversed(range(len(getattr(program, part)))):
            kept = [x for i, x in enumerate(getattr(program, part)) if i != position]
            shorter = replace(program, **{part: kept})
            try:
                again = failure(shorter) if kept else None
            except (NameError, KeyError):  # a later line needs this one
                continue
            if again and type(again[1]) is type(found[1]):
                program, found = shorter, again
    return program, found


# A smaller seed is no smaller a program, so `minimised` does the shrinking.
@settings(max_examples=COUNT, phases=[Phase.generate], derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_random_program_agrees_with_numpy(seed):
    program = random_program(seed)
    if found := failure(program):
        program, (way, error) = minimised(program, found)
        raise AssertionError(f"{way}:\n{program}") from error


def test_random_programs_stay_inside_their_buffers():
    script = "import test_random_programs as tests; tests.test_random_program_agrees_with_numpy()"
    run_script(script, NBDIFF_GUARD_BYTES=1, NBDIFF_TEST_PROGRAMS=COUNT // 4 + 1, NUMBA_NUM_THREADS=2)
