"""The examples that train networks."""

import re
import runpy
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import nbdiff as nd
from support import ROOT, examples

EXAMPLES = ROOT / "examples"
MINILM_FEATURES = [-0.420068, 0.079965, 0.091161, -0.066424]  # the mean over the tokens of transformers' BertModel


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


def test_meta_learning_makes_one_step_enough(monkeypatch, capsys, tmp_path):
    examples.run("maml.py", monkeypatch, "--steps=4000", f"--plot={tmp_path / 'maml.png'}")
    from_random, from_learned = map(float, re.findall(r"weights: ([\d.]+)", capsys.readouterr().out))
    assert from_learned < from_random / 3
    assert (tmp_path / "maml.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.downloads
def test_fine_tuning_resumes_as_if_it_had_not_stopped(monkeypatch, capsys, tmp_path):
    def after(steps, name):
        examples.run(
            "fine_tune.py", monkeypatch, f"--steps={steps}", "--held-out=50", f"--checkpoint={tmp_path / name}"
        )
        return nd.load(tmp_path / name)

    halfway, resumed, straight = after(2, "stopped"), after(4, "stopped"), after(4, "straight")
    assert "resuming at step 2" in capsys.readouterr().out
    assert_equal(resumed, straight)
    changed = {name for name in halfway if not np.array_equal(halfway[name], resumed[name])}
    assert "model.blocks.0.up.kernel" in changed and "model.words.embeddings" not in changed


@pytest.mark.downloads
def test_the_pretrained_encoder_gives_pytorchs_numbers():
    example = runpy.run_path(str(EXAMPLES / "fine_tune.py"))
    model = example["Classifier"](2, nd.random.default_rng(0)).eval()
    skipped = example["load_pretrained"](model)
    assert [name for name in skipped.missing if ".rng." not in name] == ["head.bias", "head.kernel"]
    tokens = np.array([[101, 2307, 5572, 999, 102, 0, 0]])  # "Great tea!"
    assert_allclose(model.encode(tokens)[0, :4], MINILM_FEATURES, atol=1e-5)
