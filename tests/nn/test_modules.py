import copy
import pickle
from collections import deque
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbdiff as nd
from nbdiff import nn
from nbdiff.random import default_rng


class Scale(nn.Module):
    def __init__(self, factor=2.0):
        self.factor = factor

    def call(self, x):
        return x * self.factor if self.training else x


def test_variables_are_found_once_under_their_first_path():
    rng, model = default_rng(0), nn.Module()
    shared = nn.Dense(2, 2, rng)
    model.blocks = [shared, {"norm": (nn.BatchNorm(2, center=False),), "again": shared}, nn.Dropout(0.5, rng)]
    model.tied, model.itself, model.constant = shared.kernel, model, nd.ones(2)
    norm = [f"blocks.1.norm.0.{name}" for name in ("gamma", "moving_mean", "moving_variance")]
    names = ["blocks.0.kernel", "blocks.0.bias", *norm, "blocks.2.rng.key", "blocks.2.rng.counter"]
    assert list(model.named_variables()) == names
    assert [v.name for v in model.trainable_variables] == ["kernel", "bias", "gamma"]
    assert not model.eval().blocks[1]["norm"][0].training
    assert model.train().blocks[2].training


@dataclass
class Record:
    part: object


@dataclass(slots=True)
class Slotted(nn.Module):
    part: object


@pytest.mark.parametrize(
    ("hold", "path"),
    [
        (nd.jit, ""),
        (lambda layer: nd.jit(nd.recompute_grad(layer)), ""),
        (lambda layer: nd.vmap(layer.call), ""),
        (partial, ""),
        (lambda layer: partial(print, layer), "0."),
        (lambda layer: deque([layer]), "0."),
        (lambda layer: SimpleNamespace(part=layer), "part."),
        (Record, "part."),
        (Slotted, "part."),
    ],
)
def test_a_layer_is_found_however_it_is_held(hold, path):
    model, layer = nn.Module(), nn.Dense(2, 2, default_rng(0))
    model.held = hold(layer)
    assert list(model.named_variables()) == [f"held.{path}kernel", f"held.{path}bias"]
    model.eval()
    assert not layer.training


def test_freezing_a_variable_reaches_a_traced_step(mode):
    model, optimizer = nn.Module(), nd.optim.SGD(1.0)
    model.a, model.b = nd.Variable(0.0), nd.Variable(0.0)
    step = mode(lambda: optimizer.minimize(lambda: model.a + model.b, model.trainable_variables))
    for model.a.trainable in True, False, False, True:
        step()
    assert (model.a.item(), model.b.item()) == (-2, -4)


def test_two_variables_cannot_share_a_path():
    model = nn.Module()
    model.table = {1: nd.Variable(0.0), "1": nd.Variable(0.0)}
    with pytest.raises(ValueError, match=r"table\.1"):
        model.named_variables()


def test_sequential_takes_modules_and_functions():
    assert nn.Sequential(Scale(), nd.negative)(3.0) == nn.Sequential([Scale(), nd.negative])(3.0) == -6


def test_toggling_the_mode_reuses_two_traces():
    model, traces = nn.Sequential(Scale()), []
    run = nd.jit(lambda x: (traces.append(0), model(x))[1])
    for _ in range(3):
        model.train()
        assert run(1.0) == 2
        model.eval()
        assert run(1.0) == 1
    assert len(traces) == 2


def test_rebinding_an_attribute_selects_a_new_trace():
    model = nn.Sequential(Scale())
    called, read = (
        nd.jit(model),
        nd.jit(lambda x: nd.scan(lambda x, _: (x * model.layers[0].factor, ()), x, length=1)[0]),
    )
    assert called(1.0) == read(1.0) == 2
    model.layers[0].factor = 3.0
    assert called(1.0) == read(1.0) == 3
    model.layers = (Scale(nd.Variable(4.0)),)
    assert called(1.0) == read(1.0) == 4
    del model.layers[0].factor
    with pytest.raises(AttributeError):
        read(1.0)


def test_traced_code_may_switch_the_mode():
    model, traces = Scale(), []

    @nd.jit
    def evaluate(x):
        traces.append(0)
        was_training = model.training
        y = model.eval()(x)
        model.train(was_training)
        return y

    assert [evaluate(1.0), evaluate(1.0), len(traces)] == [1, 1, 1]
    once = nd.jit(lambda x: (model(x), model.eval())[0])
    assert [once(1.0), once(1.0)] == [2, 1]


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: pickle.loads(pickle.dumps(x, 0))]
)
def test_a_copy_has_the_same_state_and_is_independent(clone):
    rng, x = default_rng(0), np.ones((4, 2))
    dense = nn.Dense(2, 2, rng, activation="tanh")
    model = nn.Sequential(dense, nn.relu, dense, nn.Dropout(0.5, rng), Scale().eval())
    twin = clone(model)
    assert twin.layers[0] is twin.layers[2] is not dense
    assert_array_equal(twin(x), model(x))
    scale = nd.jit(twin.layers[-1])
    assert scale(1.0) == 1
    twin.train()
    assert scale(1.0) == 2


@pytest.mark.parametrize("name", ["nn", "nn.initializers", "optim", "optim.schedules", "random", "scipy", "distribute"])
def test_a_namespace_lists_only_what_it_exports(name):
    namespace = import_module(f"nbdiff.{name}")
    assert dir(namespace) == sorted(namespace.__all__)


def test_a_callback_to_the_parent_does_not_make_it_a_member():
    parent = nd.nn.Sequential(nd.nn.LayerNorm(2), nd.nn.LayerNorm(2))
    child = parent.layers[0]
    child.callback = parent.call
    assert len(child.eval().variables) == 2 and parent.training


def small_model():
    rng = nd.random.default_rng(0)
    return nn.Sequential(nn.Dense(3, 4, rng), nn.relu, nn.BatchNorm(4), nn.Dropout(0.5, rng), nn.Dense(4, 50, rng))


def test_a_model_prints_as_a_tree():
    model = small_model()
    model.layers[0].trainable = False
    assert str(model).splitlines() == [
        "Sequential, 274 weights, 258 trainable",
        "  layers.0: Dense, 16 weights, 0 trainable",
        "    kernel: float32 (3, 4), frozen",
        "    bias: float32 (4,), frozen",
        "  layers.1: relu",
        "  layers.2: BatchNorm, 8 weights",
        "    gamma: float32 (4,)",
        "    beta: float32 (4,)",
        "    moving_mean: float32 (4,), state",
        "    moving_variance: float32 (4,), state",
        "  layers.3: Dropout",
        "  layers.4: Dense, 250 weights",
        "    kernel: float32 (4, 50)",
        "    bias: float32 (50,)",
    ]


def test_a_frozen_layer_stands_still_in_a_step_that_is_already_traced(mode):
    model, optimizer, x = small_model(), nd.optim.SGD(0.1, weight_decay=1), np.eye(3)
    step = mode(lambda: optimizer.minimize(lambda: nd.sum(model(x)), model.trainable_variables))
    for flag in True, False, True:
        model.layers[0].trainable, before = flag, model.layers[0].kernel.tolist()
        step()
        assert (model.layers[0].kernel.tolist() != before) == flag


def test_thawing_leaves_statistics_and_generators_untrainable():
    model = small_model()
    weights = list(model.named_variables(trainable_only=True))
    model.trainable = False
    assert not model.trainable_variables and not model.layers[2].trainable
    model.trainable = True
    assert list(model.named_variables(trainable_only=True)) == weights and len(weights) == 6


@pytest.mark.parametrize("wrap", [lambda x: x, nd.jit], ids=["plain", "jit"])
def test_clones_share_no_weight_and_no_random_stream(wrap):
    model, x = nn.Sequential(wrap(small_model())), np.eye(3)
    model(x)
    models = model, model.clone(), model.clone()
    assert len({str(m(x).tolist()) for m in models}) == 3
    assert len({str(m.eval()(x).tolist()) for m in models}) == 1
    models[1].trainable_variables[-1].assign_add(1)
    np.testing.assert_allclose(models[1](x), model(x) + 1, atol=1e-6)
