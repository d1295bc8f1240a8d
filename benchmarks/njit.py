"""The cost of differentiating `@njit` code, as a multiple of the original call."""

import timeit
import warnings

import nbdiff as nd

from .njit_models import models


class ValueAndGradient:
    params = tuple(models())
    param_names = ("model",)

    def setup(self, model):
        f, x, *rest = models()[model]
        warnings.filterwarnings("ignore", "what garch writes")  # its output argument serves as scratch space
        both = nd.jit(nd.value_and_grad(f))
        self.calls = (lambda: both(x, *rest)), (lambda: f(x.copy(), *rest))  # one model overwrites its argument
        for call in self.calls:
            call()

    def track_cost(self, model):
        ours, original = (min(timeit.repeat(call, number=5, repeat=20)) for call in self.calls)
        return ours / original

    track_cost.unit = "times the original"
