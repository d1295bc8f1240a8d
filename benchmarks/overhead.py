"""The fixed cost of a call. Each benchmark makes 1,000, so milliseconds read as microseconds per call."""

import nbdiff as nd

from . import call_often, normal


class Overhead:
    def setup(self):
        self.x, self.compiled = normal(4), nd.jit(lambda x: x * x)
        self.time_tape_and_gradient()
        self.time_backward_walk()
        self.time_jit_call()

    def time_op(self):
        x = self.x
        for _ in range(1000):
            x * x

    def time_taped_op(self):
        with nd.GradientTape() as tape:
            tape.watch(self.x)
            self.time_op()

    def time_backward_walk(self):
        with nd.GradientTape() as tape:
            tape.watch(y := self.x)
            for _ in range(1000):
                y = y + self.x
        tape.gradient(y, self.x)

    def time_tape_and_gradient(self):
        call_often(self._differentiate, 1000)

    def time_jit_call(self):
        x, compiled = self.x, self.compiled
        for _ in range(1000):
            compiled(x)

    def _differentiate(self):
        with nd.GradientTape() as tape:
            tape.watch(self.x)
            y = self.x * self.x
        tape.gradient(y, self.x)
