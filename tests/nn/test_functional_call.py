"""Modules under `grad` and `vmap`, with their weights as arguments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from nbdiff import nn

X = np.random.default_rng(0).normal(size=(6, 3))


def network(seed, *more):
    rng = nd.random.default_rng(seed)
    return nn.Sequential(nn.Dense(3, 4, rng, activation="tanh", dtype=float), *more, nn.Dense(4, 1, rng, dtype=float))


def by_hand(weights, x):
    (w1, b1, w2, b2) = map(np.asarray, weights.values())
    return np.tanh(x @ w1 + b1) @ w2 + b2


def test_other_weights_serve_one_call_and_get_the_gradient(mode):
    model, other = network(0), {path: x.numpy() for path, x in network(1).named_variables().items()}
    y, gradients = mode(nd.value_and_grad(lambda w: nn.functional_call(model, w, X).sum()))(other)
    assert_allclose(y, by_hand(other, X).sum())
    assert_allclose(gradients["layers.1.kernel"][:, 0], np.tanh(X @ other["layers.0.kernel"]).sum(0))
    assert_allclose(model(X), by_hand(network(0).named_variables(), X))


def test_a_compiled_module_and_a_method_see_the_given_weights():
    model, other = network(0), network(1).named_variables()
    for f in nd.jit(model), model.call:
        f(X)
        assert_allclose(nn.functional_call(f, other, X), by_hand(other, X))
        assert_allclose(nn.functional_call(f, {k: x.numpy() for k, x in other.items()}, X), by_hand(other, X))
        assert_allclose(f(X), by_hand(model.named_variables(), X))


def test_second_order_meta_gradients_match_finite_differences(mode):
    model, inner = network(0), nd.optim.SGD(0.3)

    def meta_loss():
        loss, weights = lambda w, x: nd.mean(nn.functional_call(model, w, x) ** 2), model.named_variables()
        return loss(inner.update(nd.grad(loss)(weights, X[:3]), inner.init(weights), weights)[0], X[3:])

    @mode
    def gradient():
        with nd.GradientTape() as tape:
            value = meta_loss()
        return tape.gradient(value, kernel)

    def at(step):
        kernel.assign(start + step * direction)
        return meta_loss().item()

    kernel, direction = model.layers[0].kernel, np.cos(np.arange(12.0)).reshape(3, 4)
    start, found = kernel.numpy().copy(), gradient()
    assert_allclose(nd.sum(found * direction), (at(1e-6) - at(-1e-6)) / 2e-6, rtol=1e-7)


def test_an_ensemble_trains_under_vmap_as_its_members_do_alone(mode):
    members, optimizer = [network(seed) for seed in range(3)], nd.optim.Adam(0.1, global_clipnorm=0.5)
    stacked = {path: nd.stack([m.named_variables()[path] for m in members]) for path in members[0].named_variables()}

    def step(weights, state):
        return optimizer.update(nd.grad(lambda w: nn.functional_call(members[0], w, X).var())(weights), state, weights)

    state, steps = nd.vmap(optimizer.init)(stacked), mode(nd.vmap(step))
    stacked, _ = steps(*steps(stacked, state))
    alone, last = nd.optim.Adam(0.1, global_clipnorm=0.5), members[2]
    for _ in range(2):
        alone.minimize(lambda: last(X).var(), last.trainable_variables)
    assert_allclose(stacked["layers.0.kernel"][2], last.layers[0].kernel)


def test_each_example_has_its_own_dropout_mask_forward_and_backward(mode):
    rng = nd.random.default_rng(0)
    model = nn.Sequential(nn.Dropout(0.5, rng), nn.Dense(40, 1, rng, dtype=float))
    weights = model.named_variables(trainable_only=True)
    each = mode(nd.vmap(nd.value_and_grad(lambda w, x: nn.functional_call(model, w, x)[0]), (None, 0)))
    (y, gradients), (again, _) = (each(weights, np.ones((5, 40))) for _ in range(2))
    masks = gradients["layers.1.kernel"].numpy()[..., 0]
    assert set(masks.flat) == {0, 2} and len(np.unique(masks, axis=0)) == 5
    assert_allclose(y, masks @ weights["layers.1.kernel"].numpy()[:, 0])
    assert not np.allclose(y, again)


def test_new_statistics_are_returned_or_their_loss_is_announced(mode):
    layer = nn.BatchNorm(3, momentum=0.5, dtype=float)
    given = {"moving_mean": np.ones(3), "moving_variance": np.ones(3)}
    _, after = mode(lambda given: nn.functional_call(layer, given, X, return_variables=True))(given)
    assert_allclose(after["moving_mean"], (1 + X.mean(0)) / 2)
    with pytest.warns(UserWarning, match="return_variables"):
        nn.functional_call(layer, given, X)
    assert_array_equal(layer.moving_mean, np.zeros(3))


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        ({"layers.0.weight": 0}, ValueError, r"no Variable at \['layers.0.weight'\]"),
        ({"layers.0.bias": np.zeros(1)}, ValueError, r"'layers.0.bias' has shape \(4,\)"),
        ([np.zeros(4)], TypeError, "maps paths"),
    ],
)
def test_mistakes_are_named(variables, error, message):
    with pytest.raises(error, match=message):
        nn.functional_call(network(0), variables, X)
