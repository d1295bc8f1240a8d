"""What a process waits for: the import, first training steps with an empty or a filled cache, and new shapes."""

from pathlib import Path

import nbdiff as nd

from . import MODES

PREPARE = f"""
import os, sys, tempfile
sys.path.insert(0, {str(Path(__file__).parent.parent)!r})
folder = tempfile.TemporaryDirectory()
os.environ["NBDIFF_CACHE_DIR"] = folder.name
from benchmarks.training import training_step
"""
TRAIN = "step = training_step('small', {mode!r}); step(); step()"
FILL = """
import subprocess
program = "from benchmarks.training import training_step; " + {train!r}
subprocess.run([sys.executable, "-c", f"import sys; sys.path = {{sys.path}}; {{program}}"], check=True)
"""


def timeraw_import():
    return "import nbdiff"


class FirstSteps:
    params = (list(MODES), ["empty", "filled"])
    param_names = ("mode", "cache")
    number, repeat, rounds = 1, 3, 1

    def timeraw_training(self, mode, cache):
        train = TRAIN.format(mode=mode)
        return train, PREPARE + (FILL.format(train=train) if cache == "filled" else "")


MINILM = "from benchmarks.models import prepared; step, (ids, labels) = prepared('minilm', 'jit')"


class LargeModel:
    number, repeat, rounds, timeout = 1, 2, 1, 300

    def timeraw_empty_cache(self):
        return MINILM, PREPARE

    def timeraw_filled_cache(self):
        return MINILM, PREPARE + FILL.format(train=MINILM)

    def timeraw_third_length(self):
        return "step(ids[:, :40], labels)", f"{PREPARE}{MINILM}; step(ids[:, :50], labels)"


class EagerShapes:
    """A hundred shapes that the op has not met. Each round is a new process."""

    number, repeat, rounds, warmup_time = 1, 1, 5, 0

    def setup(self):
        self.inputs = [nd.zeros((rows, 40)) for rows in range(110, 210)]
        for rows in range(100, 104):
            nd.tanh(nd.zeros((rows, 40)))

    def time_new_shapes(self):
        for x in self.inputs:
            nd.tanh(x)
