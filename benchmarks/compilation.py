"""What a new process waits for: the import, and its first training steps with an empty or a filled cache."""

from pathlib import Path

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
