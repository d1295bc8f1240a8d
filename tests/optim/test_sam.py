import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from nbdiff.optim import SAM, SGD


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_steps_follow_the_papers(mode, adaptive, sparse):
    expected, uses, velocity = np.array([0.5, -1.5, 2.0, 0.7]), np.array([2, 0, 1, 1]), 0
    table, other, unused = nd.Variable(expected[:3]), nd.Variable(expected[3]), nd.Variable(1.0)
    sam, lookup = SAM(SGD(0.05, momentum=0.5), 0.3, adaptive), nd.registry["gather_rows" if sparse else "gather"]
    loss = lambda: (nd.sum(lookup(table, np.array([0, 2, 0]), axis=0) ** 4) + other**4) / 4
    step = mode(lambda: sam.minimize(loss, [table, other, unused]))
    for _ in range(3):
        assert_allclose(step().item(), np.sum(uses * expected**4) / 4, rtol=1e-12)
        g, scale = uses * expected**3, np.abs(expected) if adaptive else 1
        velocity = 0.5 * velocity + uses * (expected + 0.3 * scale**2 * g / np.linalg.norm(scale * g)) ** 3
        expected = expected - 0.05 * velocity
    assert_allclose([*table.numpy(), other.item()], expected, rtol=1e-12)
    assert (sam.iterations.item(), unused.item()) == (3, 1)


@pytest.mark.parametrize("slope", [0.0, 1e-30, 1e30])
def test_the_distance_uphill_is_rho_or_nothing_and_the_way_back_is_exact(mode, slope):
    start = np.array([0.1, -0.3], "f4")
    w, seen, sam = nd.Variable(start), nd.Variable(start), SAM(SGD(0.0), rho=0.5)

    def loss(g):
        seen.assign(w)
        return nd.sum(w * g)

    mode(lambda g: sam.minimize(lambda: loss(g), w))(np.array([3 * slope, 4 * slope], "f4"))
    assert_allclose(seen.numpy(), start + np.array([0.3, 0.4]) * bool(slope), rtol=1e-6)
    assert_array_equal(w.numpy(), start)


def test_running_statistics_advance_once_from_the_weights_at_rest(mode):
    w, mean, bins = nd.Variable(2.0), nd.Variable(0.0, trainable=False), nd.Variable(np.zeros(2), trainable=False)
    draws, sam = nd.Variable(0, trainable=False), SAM(SGD(0.0), rho=1)

    def loss():
        mean.assign(0.5 * mean + 0.5 * w)
        bins.scatter_add([1], [1.0])
        draws.assign_add(1)
        return w * w

    step = mode(lambda: sam.minimize(loss, [w]))
    step(), step()
    assert (mean.item(), bins.tolist(), draws.item()) == (1.5, [0, 2], 4)


def test_an_exception_in_the_second_pass_leaves_the_weights_as_they_were():
    w, sam = nd.Variable([0.1, 0.7]), SAM(SGD(0.1), rho=0.3)

    def loss():
        if w.numpy()[0] != 0.1:
            raise KeyboardInterrupt
        return nd.sum(w * w)

    with pytest.raises(KeyboardInterrupt):
        sam.minimize(loss, [w])
    assert (w.tolist(), sam.iterations.item()) == ([0.1, 0.7], 0)


def test_a_nonfinite_gradient_is_skipped_if_the_base_skips(mode):
    w, sam = nd.Variable(1.0), SAM(SGD(0.1, skip_nonfinite=True))
    mode(lambda x: sam.minimize(lambda: w * w * x, [w]))(np.inf)
    assert (w.item(), sam.skipped_steps.item()) == (1, 1)


def test_rho_and_the_rate_can_change(mode):
    w, sam = nd.Variable(1.0), SAM(SGD(0.0), rho=1)
    step = mode(lambda: sam.minimize(lambda: w * w / 2, [w]))
    step()
    sam.rho, sam.learning_rate = 3, 0.5
    step()
    assert w.item() == 1 - 0.5 * 4


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="minimize"):
        SAM(SGD()).apply_gradients([(1.0, nd.Variable(1.0))])
    with pytest.raises(TypeError, match="wraps an optimizer"):
        SAM(SGD)
    with pytest.raises(ValueError, match="rho"):
        SAM(SGD(), -1)


def test_batch_norm_advances_as_under_the_base_alone(mode):
    def trained(optimizer):
        rng = nd.random.default_rng(0)
        model = nd.nn.Sequential(nd.nn.Embedding(5, 2, sparse=True, rng=rng), nd.nn.BatchNorm(2))
        forward = mode(model)  # eager steps must also see the writes of a compiled model
        optimizer.minimize(lambda: nd.sum(forward(np.array([0, 3, 3, 4])) ** 3), model.trainable_variables)
        return [x.tolist() for x in model.variables if not x.trainable]

    assert trained(SAM(SGD(0.1), rho=0.5)) == trained(SGD(0.1))


def test_a_setting_of_the_base_is_never_ignored():
    sam = SAM(nd.optim.RMSprop())
    with pytest.raises(AttributeError, match="base"):
        sam.weight_decay = 0.1
    sam.rho = 0.5
    assert (sam.rho, sam.base.rho) == (0.5, 0.99)
