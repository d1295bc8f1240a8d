"""Two real ranks on one machine, and the same code as a single rank."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support import ranks


def launch(*arguments):
    """mpiexec ends its own ranks when the time is up."""
    if os.name == "nt":
        pytest.skip("MPICH has no wheel for Windows")
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, ranks.__file__, *arguments]
    environment = {**os.environ, "MPIEXEC_TIMEOUT": "300"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=330)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    job = launch("succeed", folder)
    assert job.returncode == 0, job.stderr
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("how", ["eager", "jit"])
@pytest.mark.parametrize("name", ranks.OPTIMIZERS)
def test_two_ranks_train_like_one_process_on_the_whole_batch(found, name, how):
    (first, exchanges), (second, _) = (results[name, how] for results in found)
    assert_allclose(first, ranks.train(name, ranks.eager, distributed=False), rtol=0, atol=1e-12)
    assert_array_equal(first, second)
    broadcasts = 5 * (2 if name == "sam outside" else 1)  # a fingerprint and four variables for each wrapping
    assert exchanges - broadcasts == len(ranks.BATCHES) * (1 if name == "sgd" else 2)


def test_gradients_may_differ_in_kind_and_dtype(found):
    for results in found:
        assert [x.dtype for x in results["kinds"]] == ["f4", "f8", "f8", "f8"]
        assert_allclose(results["kinds"], [[-0.5, -0.5], [1, -0.5], [0.25, -0.75], [1, 1]], rtol=1e-15)


def test_compiled_code_keeps_every_exchange(found):
    assert [results["compiled"] for results in found] == [[0, 4.5], [1.5, 4.5]]


def test_shard_broadcast_and_average(found):
    assert [results["shard"]["x"].tolist() for results in found] == [[0, 1, 2], [3, 4]]
    assert [results["shard"]["y"].tolist() for results in found] == [[5, 6, 7], [8, 9]]
    for rank, results in enumerate(found):
        assert (results["order"], results["draw"]) == ([0, 1], nd.random.default_rng(rank).random().item())
        assert_array_equal(results["kernel"], nd.nn.Dense(2, 2, rng=nd.random.default_rng(0)).kernel)
        assert results["average"]["count"] == 0.5
        assert_array_equal(results["average"]["single"].numpy(), np.full(2, 0.5, "f4"), strict=True)


def test_missing_weights_are_an_error(found):
    for results in found:
        assert "set_weight" in results["no weight"]
        assert "every rank has a weight of zero" in results["zero weight"]


def test_ranks_share_the_cores(found):
    share = max(1, numba.config.NUMBA_DEFAULT_NUM_THREADS // 2)
    assert [results["threads"] for results in found] == [min(share, numba.config.NUMBA_NUM_THREADS)] * 2


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "a bad batch"),
        ("before joining", "no such file"),
        ("exit", "rank 1 has exited"),
        ("shapes", "differ from those of rank 0"),
        ("lengths", "same shapes"),
        ("kinds", "None or sparse on this rank"),
    ],
)
def test_a_failing_rank_ends_the_job(how, message):
    job = launch("fail", how)
    assert job.returncode != 0
    assert message in job.stderr
    assert "timed out" not in (job.stdout + job.stderr).lower()


@pytest.mark.parametrize("name", ["tape", "sam inside"])
def test_one_rank_is_the_plain_optimizer(name):
    assert (nd.distribute.rank(), nd.distribute.size()) == (0, 1)
    assert_array_equal(ranks.train(name, ranks.eager, True), ranks.train(name, ranks.eager, False))


@pytest.mark.parametrize(("launched", "output"), [({}, "1"), ({"PMI_SIZE": "2"}, '"mpi" extra')])
def test_only_a_launched_job_needs_mpi4py(launched, output):
    script = "import sys; sys.modules['mpi4py'] = None; import nbdiff as nd; print(nd.distribute.size())"
    run = subprocess.run([sys.executable, "-c", script], env=os.environ | launched, capture_output=True, text=True)
    assert bool(run.returncode) == bool(launched)
    assert output in (run.stderr if launched else run.stdout)


def test_a_wrapped_optimizer_keeps_its_settings_and_state(tmp_path):
    def fresh():
        w = nd.Variable([1.0, 2.0])
        return {"w": w, "optimizer": nd.distribute.data_parallel(nd.optim.Adam(0.1), w)}

    def step(state):
        state["optimizer"].minimize(lambda: nd.sum(state["w"] ** 4), [state["w"]])
        return state["w"].numpy()

    state, restored = fresh(), fresh()
    step(state)
    state["optimizer"].learning_rate = 0.3
    assert (state["optimizer"].base.learning_rate, state["optimizer"].iterations) == (0.3, 1)
    nd.save(tmp_path / "run.safetensors", state)
    nd.restore(tmp_path / "run.safetensors", restored)
    copied = pickle.loads(pickle.dumps(state))
    assert_array_equal([step(restored), step(copied)], [step(state)] * 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nd.distribute.shard((np.ones(2), np.ones(3))), ValueError, "one number of rows"),
        (lambda: nd.distribute.shard(1.0), ValueError, "one number of rows"),
        (lambda: nd.distribute.set_weight(-1), ValueError, "not negative"),
        (lambda: nd.distribute.set_weight(np.nan), ValueError, "finite"),
        (lambda: nd.distribute.set_weight([1, 2]), ValueError, "one finite number"),
        (lambda: nd.distribute.broadcast([np.ones(2)]), TypeError, "not a ndarray"),
        (lambda: nd.jit(nd.distribute.broadcast)([]), nd.TracingError, "outside of jit"),
        (lambda: nd.distribute.data_parallel(nd.optim.SGD, []), TypeError, "wraps an optimizer"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
