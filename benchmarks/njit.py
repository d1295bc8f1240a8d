"""The cost of differentiating `@njit` code, as a multiple of the original call."""

import timeit
import warnings

import numpy as np

import nbdiff as nd

from .njit_loops import PROGRAMS
from .njit_models import models


def problems():
    built = {name: build(np.random.default_rng(0)) for name, build in PROGRAMS.items()}
    return models() | {name: (f, *arguments) for name, (f, arguments) in built.items()}


class ValueAndGradient:
    params = (*models(), *PROGRAMS)
    param_names = ("model",)

    def setup(self, model):
        f, x, *rest = problems()[model]
        warnings.filterwarnings("ignore", "what garch writes")  # its output argument serves as scratch space
        both = nd.jit(nd.value_and_grad(f))
        self.calls = (lambda: both(x, *rest)), (lambda: f(x.copy() if model == "heat" else x, *rest))  # it overwrites
        for call in self.calls:
            call()

    def track_cost(self, model):
        ours, original = (min(timeit.repeat(call, number=5, repeat=20)) for call in self.calls)
        return ours / original

    track_cost.unit = "times the original"
