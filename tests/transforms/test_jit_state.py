"""Python state around a `jit` function: a later call gives the eager result, or the first one complains."""

import copy

import numpy as np
import pytest

import nbdiff as nd

GAIN = 2.0


def test_freezing_a_variable_reaches_a_traced_step(mode):
    v, w = nd.Variable(1.0), nd.Variable(1.0)

    @mode
    def step():
        for gradient, variable in nd.implicit_value_and_grad(lambda: v + w)()[1]:
            variable.assign_sub(gradient)

    for v.trainable in True, False, True, False:
        step()
    assert (v.item(), w.item()) == (-1, -3)


def test_the_order_of_keys_counts(mode):
    f = mode(lambda table, **more: nd.stack([*table.values(), *more.values()]))
    assert f({"b": 1.0, "a": 2.0}, y=3.0, x=4.0).tolist() == [1, 2, 3, 4]
    assert f({"a": 2.0, "b": 1.0}, y=3.0, x=4.0).tolist() == [2, 1, 3, 4]
    assert f({"a": 2.0, "b": 1.0}, x=4.0, y=3.0).tolist() == [2, 1, 4, 3]


def test_slices_and_self_as_arguments():
    f = nd.jit(lambda self, part: self[part])
    assert [f(self=np.arange(3.0), part=slice(i, None)).tolist() for i in (1, 2)] == [[1, 2], [2]]


def test_sparse_gradients_stay_sparse(mode):
    w, optimizer = nd.Variable(np.ones(3)), nd.optim.SGD(0.5, weight_decay=1)
    doubled = mode(lambda g: nd.IndexedSlices(g.values * 2, g.indices, g.shape))(nd.IndexedSlices([0.5], [0], (3,)))
    mode(lambda g: optimizer.apply_gradients([(g, w)]))(doubled)
    assert w.tolist() == [0, 1, 1]


def test_traced_floats_count_with_their_comparisons(mode):
    assert float(mode(lambda a: (a > 0) + (a > 1) - (a < 0) + -(a > 1) * 0.5)(2.0)) == 1.5


def test_a_first_call_flag_in_a_closure(mode):
    v, first = nd.Variable(0.0), True

    @mode
    def f(x):
        nonlocal first
        if first:
            v.assign(10 * x)
        first = False
        return v.assign_add(x) * 1

    assert [f(1.0).item() for _ in range(3)] == [11, 12, 13]


def test_a_first_call_flag_in_a_module(mode):
    class Counter(nd.nn.Module):
        def __init__(self):
            self.v, self.ready, self.busy = nd.Variable(0.0), False, False

        def call(self, x):
            calls.append(None)
            self.busy = True
            if not self.ready:
                self.v.assign(10 * x)
            self.ready, self.busy = True, False
            return self.v.assign_add(x) * 1

    f, calls = mode(Counter()), []
    assert [f(1.0).item() for _ in range(4)] == [11, 12, 13, 14]
    assert len(calls) == (2 if mode is nd.jit else 4)


def test_the_globals_of_a_callable_object_select_a_trace(monkeypatch):
    class Scale:
        def __call__(self, x):
            return GAIN * x

    f = nd.jit(Scale())
    assert f(1.0) == 2
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert f(1.0) == 3


def test_state_in_a_name_or_an_attribute_is_refused():
    total, module = nd.ones(()), nd.nn.Module()
    module.total = total

    def in_name(x):
        nonlocal total
        total = total + x

    def in_attribute(x):
        module.total = module.total + x

    for f in nd.jit(in_attribute), nd.jit(in_name):
        f(1.0)
        with pytest.raises(nd.TracingError, match="Variable"):
            f(1.0)


def test_a_module_may_reset_a_tensor_and_swap_one_for_a_while(mode):
    module = nd.nn.Module()
    module.gain = module.state = nd.asarray(2.0)

    @mode
    def f(x):
        gain = module.gain
        module.state = gain * 1
        module.gain = gain * x
        module.state = module.state * module.gain
        module.gain = gain
        return module.state

    assert [f(x).item() for x in (1.0, 2.0, 3.0)] == [4, 8, 12]


@pytest.mark.parametrize("around", [lambda f: f, nd.jit], ids=["outermost", "nested"])
def test_a_slice_that_is_an_argument_sees_assignments(around):
    v = nd.Variable([1.0, 2.0])
    inner = nd.jit(lambda part: (v.assign_add(1.0), part * 1)[1])
    outer = around(lambda: inner(v[1:]) + 10 * inner(v[:1]))
    assert [outer().item() for _ in range(2)] == [33, 55]


def test_drawing_from_a_numpy_generator_warns():
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="same numbers"):
        nd.jit(lambda x: x + rng.normal())(1.0)


@pytest.mark.parametrize("steer", [lambda t, x: t.watch(x), lambda t, x: t.stop_recording().__enter__()])
def test_an_outer_tape_cannot_be_steered_from_inside(steer):
    with nd.GradientTape() as tape, pytest.raises(nd.TracingError, match="outside"):
        nd.jit(lambda x: steer(tape, x))(1.0)


def test_a_variable_that_is_only_overwritten_is_not_watched(mode):
    v, w = nd.Variable(1.0), nd.Variable(3.0)
    ((gradient, variable),) = nd.implicit_value_and_grad(mode(lambda: (v.assign(5.0), w * w)[1]))()[1]
    assert variable is w and gradient == 6 and v == 5


def test_an_assignment_that_cuts_the_result_off_warns(mode):
    v = nd.Variable(0.0)
    with pytest.warns(UserWarning, match="assignment"):
        assert nd.grad(mode(lambda x: v.assign(x * 2) ** 2))(1.0) == 0


def test_a_tape_around_the_call_that_makes_a_weight_warns():
    weights = []

    @nd.jit
    def f(x):
        if not weights:
            weights.append(nd.Variable(x * 2))
        return weights[0] * x

    with nd.GradientTape(), pytest.warns(UserWarning, match="once before"):
        f(1.0)


def test_an_argument_of_grad_that_arrives_through_a_dict(mode):
    holder = {}
    square = mode(lambda: holder["x"] ** 2)

    def f(x):
        holder["x"] = x
        return square()

    assert [nd.grad(f)(x) for x in (2.0, 3.0)] == [4, 6]


def test_a_module_that_is_made_inside_is_traced_once():
    traces, template = [], nd.nn.Module()
    template.activation = None

    @nd.jit
    def f(x):
        traces.append(copy.copy(template))
        traces[-1].activation = nd.tanh
        return x

    f(1.0), f(2.0)
    assert len(traces) == 1
