"""Each pass of the compiler, by what `explain_jit` prints."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbdiff as nd

X = np.ones(1000)


@pytest.fixture
def explain(capsys):
    def parts(f, *args):
        nd.explain_jit(f, *args)
        _, *texts = re.split(r"^\w+\n", capsys.readouterr().out, flags=re.MULTILINE)
        return dict(zip(["graph", "steps", "buffers"], ([line.strip() for line in x.splitlines()] for x in texts)))

    return parts


def ops_in(parts):
    return re.findall(r"= (\w+)\(", "\n".join(parts["graph"]))


def test_simplify_drops_dead_and_repeated_ops(explain):
    assert ops_in(explain(lambda x: (np.cos(x), np.sin(x) * np.sin(x) * 1)[1], X)) == ["sin", "multiply"]


def test_the_tangent_of_a_gram_matrix_takes_one_product(explain):
    m, direction = np.random.default_rng(0).normal(size=(2, 40, 50))
    tangent = lambda m, direction: nd.jvp(lambda m: m @ m.T, (m,), (direction,))[1]
    assert ops_in(explain(tangent, m, direction)).count("matmul") == 1
    assert_allclose(nd.jit(tangent)(m, direction), direction @ m.T + m @ direction.T, atol=1e-12)


def test_lowering_makes_views_index_arithmetic(explain):
    parts = explain(lambda x: x.reshape(10, 100).T[::-2] + 1, X)
    assert len(parts["steps"]) == 1 and parts["buffers"][-1] == "workspace: 0 bytes"


def test_fusion_merges_loops_over_one_space(explain):
    (step,) = explain(lambda x: (np.sin(x), np.sum(x * x)), X)["steps"]
    assert all(name in step for name in ("sin", "sum"))


def test_placement_updates_a_variable_in_place_unless_its_old_value_is_read_elsewhere(explain):
    v = nd.Variable(X)
    assert explain(lambda x: v.assign(2 * v + x), X)["steps"] == ["loop [1000] of multiply, add: b0, b1 -> b0"]
    assert len(explain(lambda x: v.assign(v[::-1] + x), X)["steps"]) == 2
    assert_allclose(v, X)  # nothing has run


def test_temporaries_share_the_workspace(explain):
    parts = explain(lambda x: x.cumsum().cumsum().cumsum().cumsum().cumsum(), X)
    assert parts["buffers"][-1] == f"workspace: {2 * X.nbytes} bytes"


def test_regions_show_their_bodies(explain):
    parts = explain(lambda x: nd.scan(lambda c, row: (nd.cond(c > 0, np.sin, np.cos, c) * row, c), x[0], x), X)
    assert {"scan", "cond", "sin", "cos"} <= set(ops_in(parts))
    assert "repeat 1000 times:" in parts["steps"]


def test_a_band_makes_softmax_one_pass_as_the_manual_shows(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    code, printed = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", manual, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == printed


def is_shared(parts):
    return any("chunks:" in step for step in parts["steps"])


def test_work_that_is_done_ahead_of_a_loop_is_no_reason_for_threads(explain):
    x = np.ones(4000)
    assert is_shared(explain(lambda x, a: x * a**x, x, np.float64(2)))
    assert not is_shared(explain(lambda x, a: x * a**a, x, np.float64(2)))


def test_a_small_result_stays_on_the_core_that_reads_it(explain):
    x = np.ones(8000)
    assert is_shared(explain(nd.exp, x))
    assert not is_shared(explain(lambda x: ((y := nd.exp(x)), y[::-1] + 1), x))
