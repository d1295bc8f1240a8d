"""Compiled gradients through complex numbers and the FFT."""

import numpy as np

from .peers.contenders import nbdiff_jit
from .peers.problems import SPECTRAL


class Spectral:
    params, param_names = list(SPECTRAL), ["problem"]

    def setup(self, problem):
        self.call = nbdiff_jit(*SPECTRAL[problem](np.random.default_rng(0)))
        self.call()

    def time_value_and_gradient(self, problem):
        self.call()
