"""A training step of the networks in `peers/networks.py`."""

import numpy as np

from . import MODES, call_often
from .peers import nbdiff_layers
from .peers.networks import NETWORKS


def prepared(name, mode):
    network, batch = NETWORKS[name](nbdiff_layers, np.random.default_rng(0))
    step, _ = nbdiff_layers.training_step(network, compiled=mode == "jit")
    call_often(lambda: step(*batch), 2)
    return step, batch


class Step:
    params = (list(NETWORKS), list(MODES))
    param_names = ("network", "mode")
    repeat, rounds, timeout = 3, 1, 300

    def setup(self, name, mode):
        self.step, self.batch = prepared(name, mode)

    def time_step(self, *_):
        self.step(*self.batch)

    def peakmem_step(self, *_):
        self.step(*self.batch)
