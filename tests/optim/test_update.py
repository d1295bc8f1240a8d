"""Optimizers as pure functions, and groups of parameters."""

import math
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from nbdiff import nn
from nbdiff.optim import SAM, SGD, Adagrad, Adam, Adamax, AdamW, Lion, RMSprop

MAKERS = {
    "nesterov": lambda: SGD(0.1, momentum=0.9, nesterov=True, clipvalue=0.5),
    "amsgrad": lambda: Adam(0.1, amsgrad=True, clipnorm=0.5),
    "adamw": lambda: AdamW(nd.optim.schedules.ExponentialDecay(0.1, 1, 0.5), global_clipnorm=0.5),
    "adamax": lambda: Adamax(0.1, skip_nonfinite=True),
    "rmsprop": lambda: RMSprop(0.1, momentum=0.5, centered=True),
    "adagrad": lambda: Adagrad(0.1, weight_decay=0.1),
    "lion": lambda: Lion(0.1),
}


@pytest.mark.parametrize("name", MAKERS)
def test_update_takes_the_steps_of_apply_gradients(name, mode):
    rng, pure, assigning = np.random.default_rng(0), MAKERS[name](), MAKERS[name]()
    params = {"w": rng.normal(size=(2, 3)), "b": [rng.normal(size=3).astype("f4")]}
    variables, state = [nd.Variable(params["w"]), nd.Variable(params["b"][0])], pure.init(params)
    update = mode(pure.update)
    for _ in range(3):
        gradients = rng.normal(size=(2, 3)), rng.normal(size=3).astype("f4")
        params, state = update({"w": gradients[0], "b": [gradients[1]]}, state, params)
        assigning.apply_gradients(zip(gradients, variables))
    assert_allclose(params["w"], variables[0], rtol=1e-12, strict=True)
    assert_allclose(params["b"][0], variables[1], rtol=1e-6, strict=True)
    assert (state.iterations.item(), pure.iterations.item()) == (3, 0)


@pytest.mark.parametrize("make", [lambda rate: SGD(rate, momentum=0.9), Adam, RMSprop, Adagrad, Adamax])
def test_derivatives_pass_through_steps_to_the_start_and_the_rate(make, mode):
    def loss(w):
        return nd.sum(nd.sin(w) * w)

    def final(x):
        w, optimizer = x[1:], make(x[0])
        state = optimizer.init(w)
        for _ in range(2):
            w, state = optimizer.update(nd.grad(loss)(w), state, w)
        return loss(w)

    x = np.array([0.05, 0.7, -1.3])
    differences = [(final(x + h) - final(x - h)).item() / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_allclose(mode(nd.grad(final))(x), differences, rtol=1e-6)


def test_a_zero_gradient_leaves_adams_derivative_finite():
    def moved(g):
        optimizer, w = Adam(0.1), np.ones(2)
        return optimizer.update(g, optimizer.init(w), w)[0].sum()

    assert_allclose(nd.grad(moved)(np.array([0.0, 1.0])), [-0.1 / 1e-8, -0.1 * 1e-8], rtol=1e-5)


def test_update_skips_what_is_not_finite_and_what_is_none(mode):
    optimizer, params = SGD(1.0, momentum=0.5, skip_nonfinite=True), (np.ones(2), np.ones(2))
    params, state = mode(optimizer.update)((np.array([np.nan, 1]), None), optimizer.init(params), params)
    params, state = mode(optimizer.update)((np.array([3.0, 4]), None), state, params)
    assert_array_equal(params, [[-2, -3], [1, 1]])
    assert [x.item() for x in state[:3]] == [1, 1, 5]


def test_update_takes_sparse_gradients():
    optimizer, table = SGD(0.5, momentum=0.9), np.zeros((4, 2))
    table, _ = optimizer.update(nd.IndexedSlices(np.ones((3, 2)), [1, 3, 1], (4, 2)), optimizer.init(table), table)
    assert table[:, 0].tolist() == [0, -1, 0, -0.5]


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda o, w: o.update(w, w, o.init(w)), TypeError, r"\(gradients, state, params\)"),
        (lambda o, w: o.update({"a": w}, o.init({"b": w}), {"b": w}), ValueError, "structure"),
        (lambda o, w: o.update(w, SGD().init(w), w), ValueError, "slots"),
        (lambda o, w: o.update(w, o.init(w[:1]), w), ValueError, "another shape"),
        (lambda o, w: o.update(w[:1], o.init(w), w), ValueError, "shape"),
        (lambda o, w: o.init({"count": 3}), TypeError, "'count'"),
        (lambda o, w: o.init(nn.LayerNorm(2)), TypeError, "named_variables"),
        (lambda o, w: o.gradient_norm, AttributeError, "global_clipnorm"),
        (lambda o, w: o.add_group([]), ValueError, "at least one"),
        (lambda o, w: [o.add_group([x]) for x in [nd.Variable(w)] * 2], ValueError, "in a group already"),
        (lambda o, w: setattr(o.add_group([nd.Variable(w)]), "beta_1", 0.5), AttributeError, "on the optimizer"),
    ],
)
def test_mistakes_are_named(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(Adam(), np.ones(2))


def test_groups_have_their_own_rates_and_one_norm(mode):
    a, b, optimizer = nd.Variable(1.0), nd.Variable(1.0), SGD(1.0, weight_decay=0.5, global_clipnorm=1.0)
    group = optimizer.add_group([b], learning_rate=0.1, weight_decay=0)
    step = mode(lambda: optimizer.apply_gradients([(3.0, a), (4.0, b)]))
    step()
    assert_allclose([a, b, optimizer.gradient_norm], [0.5 - 0.6, 1 - 0.08, 5])
    group.learning_rate = 1.0
    step()
    assert_allclose(b, 0.92 - 0.8)
    group.weight_decay = 1.0
    step()
    assert_allclose(b, -0.8)


def test_the_norm_can_be_read_without_clipping():
    w, optimizer = nd.Variable([0.0, 0.0]), SGD(1.0, global_clipnorm=math.inf)
    optimizer.apply_gradients([([3.0, 4.0], w)])
    assert (w.tolist(), optimizer.gradient_norm.item()) == ([-3, -4], 5)


def test_groups_carry_over_to_update_to_pickles_and_to_checkpoints(tmp_path):
    def build(rate):
        run = {"w": [nd.Variable(0.0), nd.Variable(0.0)], "optimizer": SGD(1.0)}
        run["optimizer"].add_group(run["w"][1:], learning_rate=rate)
        return run

    nd.save(tmp_path / "run", saved := build(0.25))
    nd.restore(tmp_path / "run", restored := build(7.0))
    for run in saved, restored, pickle.loads(pickle.dumps(saved)):
        w, optimizer = run.values()
        assert_array_equal(optimizer.update([1.0, 1.0], optimizer.init(w), w)[0], [-1, -0.25])
        optimizer.apply_gradients(zip([1.0, 1.0], w))
        assert_array_equal(w, [-1, -0.25])


def test_patterns_match_paths_and_one_that_matches_nothing_warns(mode):
    model = nn.Module()
    model.first, model.second = nn.LayerNorm(1), nn.LayerNorm(1)
    optimizer = SGD(0.5, weight_decay=1)
    optimizer.exclude_from_weight_decay(var_names=[r"^second\.", "LayerNorm.weight"])
    step = mode(lambda: optimizer.apply_gradients((nd.zeros(1), x) for x in model.variables))
    with pytest.warns(UserWarning, match=r"\['LayerNorm.weight'\] match no variable"):
        step()
    with warnings.catch_warnings(action="error"):
        step()
    assert (model.first.gamma.item(), model.second.gamma.item()) == (0.25, 1)


@pytest.mark.parametrize("wrap", [lambda x: x, SAM], ids=["plain", "sam"])
def test_a_skipped_step_leaves_running_statistics_alone(mode, wrap):
    layer, optimizer = nn.BatchNorm(1, momentum=0.5), wrap(SGD(0.1, skip_nonfinite=True))
    step = mode(lambda x: optimizer.minimize(lambda: nd.sum(layer(x) ** 3), layer.trainable_variables))
    for batch, mean in ([1, 3], 1), ([np.inf, 0], 1), ([2, 4], 2):
        step(np.array(batch, "f4")[:, None])
        assert layer.moving_mean.item() == mean


def test_a_skipped_step_undoes_all_the_passes_that_it_adds_up(mode):
    layer, optimizer = nn.BatchNorm(1, momentum=0.5), SGD(0.1, skip_nonfinite=True)

    @mode
    def step(*batches):
        total = 0
        for x in batches:
            with nd.GradientTape() as tape:
                loss = nd.sum(layer(x) ** 3)
            total += tape.gradient(loss, layer.gamma)
        optimizer.apply_gradients([(total, layer.gamma)])

    step(np.array([[1.0], [3.0]]), np.array([[np.nan], [0.0]]))
    assert (layer.moving_mean.item(), layer.moving_variance.item()) == (0, 1)


def test_a_tape_around_a_step_says_where_the_gradient_stops():
    w, rate = nd.Variable(3.0), nd.Variable(0.25)
    with nd.GradientTape(persistent=True) as tape:
        SGD(rate).minimize(lambda: w * w, [w])
        after = w * w
    assert tape.gradient(after, rate) is None
    assert "assignment" in tape.explain(after, rate)
    with pytest.warns(nd.StaleGradientWarning, match="does not pass through the assignment"):
        assert tape.gradient(after, w).item() == 2 * 1.5
