"""`ForwardAccumulator` and `jvp`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd

X = np.array([0.5, -1.0, 2.0])


def test_an_accumulator_can_be_entered_again():
    w = nd.Variable(3.0)
    accumulator = nd.ForwardAccumulator(w, 2.0)
    with accumulator:
        square = w * w
    unseen = square * w
    with accumulator:
        cube = square * w
    assert accumulator.jvp({"seen": [w, square, cube], "not": unseen}) == {"seen": [2, 12, 54], "not": None}
    assert accumulator.jvp(unseen, unconnected_gradients="zero") == 0


def test_a_tangent_has_the_shape_and_dtype_of_its_value(mode):
    f = mode(lambda x: (x + np.zeros((2, 3)), x > 0, nd.ones(2, "f4")))
    _, tangents = nd.jvp(f, (np.float32(1),), (np.float32(2),))
    assert_array_equal(np.asarray(tangents[0]), np.full((2, 3), 2.0), strict=True)
    assert not tangents[1]
    assert_array_equal(np.asarray(tangents[2]), np.zeros(2, "f4"), strict=True)


def test_bad_tangents_are_refused():
    x = nd.asarray(X)
    with pytest.raises(ValueError, match="tangent"):
        nd.ForwardAccumulator(x, np.ones(2))
    with pytest.raises(ValueError, match="tangent"):
        nd.ForwardAccumulator([x], [X, X])
    with pytest.raises(ValueError, match="twice"):
        nd.ForwardAccumulator([x, x], [X, X])
    with pytest.raises(TypeError, match="int64"):
        nd.jvp(nd.sin, (1,), (1,))


def test_one_tensor_in_two_places_has_two_tangents():
    x = nd.asarray(3.0)
    assert nd.jvp(lambda a, b: a * b, (x, x), (1.0, 10.0))[1] == 33


def test_later_writes_do_not_change_a_tangent():
    x, direction = nd.asarray(X), nd.ones(3)
    with nd.ForwardAccumulator(x, direction) as accumulator:
        direction[0] = 9.0
        y = x + 1
        accumulator.jvp(y)[1] = 9.0
        with pytest.raises(nd.TapeError, match="primal"):
            x[0] = 9.0
    assert_array_equal(accumulator.jvp(y), [1, 1, 1])


def test_accumulators_and_tapes_see_those_inside_them(mode):
    def curvatures(x):
        with nd.GradientTape() as outer_tape, nd.ForwardAccumulator(x, 1.0) as outer:
            outer_tape.watch(x)
            with nd.ForwardAccumulator(x, 1.0) as inner, nd.GradientTape() as inner_tape:
                inner_tape.watch(x)
                y = x * x * x
            slopes = inner.jvp(y), inner_tape.gradient(y, x)
        return *outer.jvp(slopes), outer_tape.gradient(slopes[0], x), inner.jvp(slopes[0])

    assert mode(curvatures)(nd.asarray(3.0)) == (18, 18, 18, None)


@pytest.mark.parametrize("slope", [lambda f, x: nd.jvp(f, (x,), (1.0,))[1], lambda f, x: nd.grad(f)(x)])
def test_nested_perturbations_stay_apart(slope, mode):
    assert mode(lambda x: slope(lambda x: x * slope(lambda y: x + y, x), x))(2.0) == 1
    assert mode(lambda x: slope(lambda x: x * slope(lambda y: x * y, x), x))(2.0) == 4


def test_a_compiled_function_with_captured_variables():
    w, calls = nd.Variable(X), nd.Variable(0)

    @nd.jit
    def f(x):
        calls.assign_add(1)
        return nd.sum(w * w * x)

    with nd.ForwardAccumulator(w, np.ones(3)) as accumulator, nd.GradientTape() as tape:
        y = f(3.0)
    assert (accumulator.jvp(y), calls) == (9, 1)
    assert_allclose(tape.gradient(y, w), 6 * X)


def test_assignment_stops_tangents(mode):
    store = nd.Variable(0.0)
    f = mode(lambda x: store.assign(x * x) * x)
    assert nd.jvp(f, (3.0,), (1.0,)) == (27, 9)
    assert nd.grad(f)(3.0) == 9


def test_memory_does_not_grow_with_depth(mode, peak_bytes):
    @mode
    def deep(x):
        for _ in range(30):
            x = nd.sin(x)
        return x

    x = nd.asarray(np.ones(250_000))
    assert peak_bytes(lambda: nd.jvp(deep, (x,), (x,))) < 10 * 2_000_000
