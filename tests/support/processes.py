"""Runs scripts in interpreters of their own, for tests that need a fresh process or could crash one."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import nbdiff as nd
from nbdiff.runtime.native import target

PRELUDE = "import os, sys, time, numpy as np, nbdiff as nd\n"
PATIENCE = 600  # seconds; only a hang takes this long
FULL_SIZE = bool(os.environ.get("NBDIFF_TEST_FULL_SIZE"))
HAS_AMD_AVX512 = target().has("avx512f") and target().cpu.startswith("znver")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or file permissions")


def start(*arguments, **environment):
    search = os.pathsep.join([str(Path(nd.__file__).parent.parent), str(Path(__file__).parent.parent)])
    variables = os.environ | {"PYTHONPATH": search} | {name: str(value) for name, value in environment.items()}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen([sys.executable, "-P", "-X", "faulthandler", *arguments], env=variables, **pipes)


def start_script(script, **environment):
    return start("-c", PRELUDE + textwrap.dedent(script), **environment)


def finish(process):
    """What a process printed. It must succeed."""
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def run_script(script, **environment):
    return finish(start_script(script, **environment))


def written(folder):
    """The files in a folder, in a form that changes when one is written again."""
    return {(path.name, path.stat().st_mtime_ns) for path in Path(folder).iterdir()}
