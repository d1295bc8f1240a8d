"""The examples that train networks."""

import re
import runpy
import sys

import pytest

from support import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def percentages(monkeypatch, capsys):
    """Run an example, and return the figures that it prints by name."""

    def run(name, *options):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *options])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return {label: float(value) for label, value in re.findall(r"(?m)^(.+): ([\d.]+)%", capsys.readouterr().out)}

    return run


def test_digits(percentages):
    assert percentages("digits.py")["held-out accuracy"] >= 96


def test_both_methods_learn_from_noisy_labels(percentages, tmp_path):
    found = percentages("sam_digits.py", "--epochs=5", "--seeds=1", f"--plot={tmp_path / 'curves.png'}")
    assert min(found["SGD held-out accuracy"], found["SAM held-out accuracy"]) > 80
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_data_parallel_example_runs_as_one_rank(capsys):
    runpy.run_path(str(EXAMPLES / "data_parallel.py"), run_name="__main__")
    assert float(re.findall(r"accuracy ([\d.]+)% on 1 rank", capsys.readouterr().out)[0]) > 90
