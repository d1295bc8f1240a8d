import functools
import itertools
import os
import pickle
import subprocess
import sys
import zlib

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from nbdiff.random import default_rng


def test_threefry_gives_the_published_answers():
    keys = np.array([0, 2**64 - 1, 0x0370734413198A2E], "u8")
    counters = np.array([0, 2**64 - 1, 0x85A308D3243F6A88], "u8")
    assert nd.registry["threefry"](keys, counters).tolist() == [
        0x99BA4EFE6B200159,
        0xBB002BE71CB996FC,
        0x483DF7A0C4923A9C,
    ]


def draws(rng):
    return (
        rng.random((2, 3), "f4"),
        rng.uniform(-1, 2, 5),
        rng.normal(size=3),
        rng.integers(9, size=7),
        rng.permutation(6),
    )


def test_compiled_draws_advance_the_same_stream():
    eager, traced = default_rng(1), default_rng(1)
    compiled = nd.jit(lambda: draws(traced))
    for found in compiled(), draws(traced), compiled():
        for ours, theirs in zip(found, draws(eager)):
            assert ours.dtype == theirs.dtype
            assert_allclose(ours, theirs, rtol=1e-14)


def test_a_loop_draws_anew_in_each_round(mode):
    rng = default_rng(2)
    rows = mode(lambda: nd.scan(lambda carry, _: (carry, rng.random(3)), 0.0, length=4)[1])()
    assert_array_equal(rows, default_rng(2).random((4, 3)))


def test_the_stream_is_the_same_for_any_number_of_threads():
    code = "from nbdiff import jit, random; import zlib; rng = random.default_rng(3)\n"
    code += "print(zlib.crc32(jit(lambda: rng.random(300_000))().numpy()))"
    environment = {**os.environ, "NUMBA_NUM_THREADS": "3"}
    printed = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stdout
    rng = default_rng(3)
    assert int(printed) == zlib.crc32(np.concatenate([rng.random(1000).numpy() for _ in range(300)]))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_continuous_distributions(dtype):
    rng = default_rng(0)
    for sample, law in [
        (rng.random(50_000, dtype), scipy.stats.uniform()),
        (rng.uniform(-2, 3, 50_000, dtype=dtype), scipy.stats.uniform(-2, 5)),
        (rng.normal(1, 3, 50_000, dtype=dtype), scipy.stats.norm(1, 3)),
    ]:
        values = sample.numpy()
        assert values.dtype == dtype
        assert scipy.stats.kstest(values, law.cdf).pvalue > 1e-3
        assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.02


def test_integers_are_uniform_over_any_range():
    rng = default_rng(0)
    assert scipy.stats.chisquare(np.bincount(rng.integers(-3, 4, 20_000).numpy() + 3, minlength=7)).pvalue > 1e-3
    huge = rng.integers(3 * 2**62, size=20_000, dtype="u8").numpy()
    assert scipy.stats.chisquare(np.bincount((huge >> 62).astype(int))).pvalue > 1e-3
    assert scipy.stats.chisquare(np.bincount((huge % 3).astype(int))).pvalue > 1e-3
    assert set(rng.integers(-128, 127, 5000, "i1", endpoint=True).tolist()) == set(range(-128, 128))
    assert rng.integers(2**64, size=99, dtype="u8").numpy().max() > 2**63
    assert set(rng.integers(2, size=99, dtype=bool).tolist()) == {False, True}
    assert rng.integers([1, 5], [2, 6]).tolist() == [1, 5]


def test_bounds_may_be_tensors(mode):
    rng = default_rng(0)
    draw = mode(lambda high: rng.integers(-1, high, 200, "i1"))
    assert set(draw(nd.asarray(2)).tolist()) == {-1, 0, 1}
    for high in -1, 129:
        with pytest.raises(ValueError, match="low >= high"):
            draw(nd.asarray(high))


def test_permutations_are_equally_likely():
    rng = default_rng(0)
    seen = [tuple(rng.permutation(3).tolist()) for _ in range(1200)]
    assert scipy.stats.chisquare([seen.count(order) for order in itertools.permutations(range(3))]).pvalue > 1e-3
    table = np.arange(12.0).reshape(2, 6)
    assert_array_equal(default_rng(5).permutation(table, axis=1), table[:, default_rng(5).permutation(6).numpy()])


def test_draws_are_differentiable_in_their_parameters():
    of_loc, of_scale = nd.grad(lambda loc, scale: nd.sum(default_rng(4).normal(loc, scale)), (0, 1))(0.0, np.ones(3))
    assert of_loc == 3
    assert_allclose(of_scale, default_rng(4).normal(size=3))


def test_seeds():
    rng = default_rng(7)
    assert default_rng(rng) is rng
    firsts = [default_rng(seed).random().item() for seed in (0, 1, 2**70, [1, 2], None, None, np.random.default_rng(0))]
    assert len(set(firsts)) == len(firsts)
    assert default_rng(np.int32(1)).random() == default_rng(np.random.SeedSequence(1)).random() == firsts[1]


def test_a_bit_generator_is_a_seed():
    assert default_rng(np.random.PCG64(0)).random() == default_rng(np.random.default_rng(0)).random()


def test_fresh_entropy_is_never_frozen_into_a_trace():
    with pytest.raises(nd.TracingError, match="same numbers"):
        nd.jit(lambda: default_rng().random())()
    made_once = functools.cache(default_rng)
    draw = nd.jit(lambda: made_once().random())
    assert len({draw().item() for _ in range(3)}) == 3


def test_a_pickled_generator_carries_on():
    rng = default_rng(0)
    rng.random(5)
    assert_array_equal(pickle.loads(pickle.dumps(rng)).random(3), rng.random(3))


@pytest.mark.parametrize(
    ("draw", "error"),
    [
        (lambda rng: rng.random(-1), ValueError),
        (lambda rng: rng.random(2, int), TypeError),
        (lambda rng: rng.normal(0, -1), ValueError),
        (lambda rng: rng.uniform(np.zeros((2, 3)), size=3), ValueError),
        (lambda rng: rng.integers(0), ValueError),
        (lambda rng: rng.integers(257, dtype="u1"), ValueError),
        (lambda rng: rng.integers(2.5), TypeError),
        (lambda rng: rng.permutation(np.ones(3), axis=1), np.exceptions.AxisError),
    ],
)
def test_bad_arguments_raise_and_draw_nothing(draw, error):
    rng = default_rng(0)
    with pytest.raises(error):
        draw(rng)
    assert rng.random() == default_rng(0).random()


def fits(draws, probabilities):
    counts, possible = np.bincount(np.ravel(draws.numpy()), minlength=len(probabilities)), np.array(probabilities) > 0
    expected = counts.sum() * np.array(probabilities)
    return not counts[~possible].any() and scipy.stats.chisquare(counts[possible], expected[possible]).pvalue > 1e-3


def test_choice_and_categorical_follow_their_probabilities(mode):
    rng, p = default_rng(0), np.array([0, 0.1, 0.6, 0, 0.3, 0])
    assert fits(mode(lambda: rng.choice(4, 4000))(), [0.25] * 4)
    assert fits(mode(lambda p: rng.choice(6, (40, 100), p=p))(p), p)
    drawn = mode(lambda p: rng.categorical(1000 + nd.log(p), axis=0, size=(4000, 2)))(np.stack([p, p[::-1]], 1))
    assert fits(drawn[:, 0], p) and fits(drawn[:, 1], p[::-1])


def test_choice_without_replacement_draws_in_turn():
    rng, p = default_rng(0), np.array([0.2, 0.5, 0.3])
    pairs = nd.vmap(lambda _: rng.choice(3, 2, replace=False, p=p))(np.arange(6000))
    assert fits(3 * pairs[:, 0] + pairs[:, 1], ((1 - np.eye(3)) * np.outer(p / (1 - p), p)).ravel())
    assert sorted(rng.choice([[5, 6, 7]], 3, replace=False, axis=1)[0].tolist()) == [5, 6, 7]


@pytest.mark.parametrize(
    "attempt",
    [
        lambda rng: rng.choice(2, 3, replace=False),
        lambda rng: rng.choice(0),
        lambda rng: rng.choice(2, p=[0.5, 0.6]),
        lambda rng: rng.choice(2, p=[1.5, -0.5]),
        lambda rng: rng.choice(2, p=[1.0]),
        lambda rng: rng.choice(2, 2, replace=False, p=[1.0, 0.0]),
        lambda rng: rng.categorical([np.nan, 0.0]),
        lambda rng: rng.categorical([-np.inf, -np.inf]),
    ],
)
def test_an_impossible_choice_raises(attempt, mode):
    rng = default_rng(0)
    with pytest.raises(ValueError):
        mode(lambda: attempt(rng))()


def test_every_example_of_every_call_has_a_stream_of_its_own():
    def calls(mode):
        rng = default_rng(0)
        draw = mode(nd.vmap(nd.vmap(lambda _: nd.concatenate([rng.random(5), rng.random(5)]))))
        return np.concatenate([draw(np.zeros((20, 10))).numpy().ravel() for _ in range(2)] + [rng.random(50).numpy()])

    numbers = calls(lambda f: f)
    assert len(set(numbers)) == len(numbers) and scipy.stats.kstest(numbers, "uniform").pvalue > 1e-3
    assert_array_equal(calls(nd.jit), numbers)


def test_spawned_generators_differ_and_leave_their_parent_alone():
    rng = default_rng(0)
    assert len({child.random().item() for child in [*rng.spawn(2), *rng.spawn(2), default_rng(0)]}) == 5
    assert rng.random().item() == default_rng(0).random().item()
