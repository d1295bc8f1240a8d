import copy
import pickle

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
    assert list(model._named_variables()) == names
    assert [v.name for v in model.trainable_variables] == ["kernel", "bias", "gamma"]
    assert not model.eval().blocks[1]["norm"][0].training
    assert model.train().blocks[2].training


def test_two_variables_cannot_share_a_path():
    model = nn.Module()
    model.table = {1: nd.Variable(0.0), "1": nd.Variable(0.0)}
    with pytest.raises(ValueError, match=r"table\.1"):
        model._named_variables()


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
