"""Reverse mode: what a tape answers, what it saves, and how a lost gradient makes itself heard."""

import copy
import math
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd

X = np.array([0.5, -1.0, 2.0])


def test_gradients_come_in_the_structure_of_the_sources():
    a, b = nd.Variable(3.0), nd.Variable(4.0)
    with nd.GradientTape(persistent=True) as tape:
        y = a * b * b
    assert tape.gradient(y, b) == 24
    assert tape.gradient(y, {"one": b, "more": [a, (b,)]}) == {"one": 24, "more": [16, (24,)]}


def test_repeated_gradients_have_handles_of_their_own():
    x = nd.Variable(X)
    with nd.GradientTape() as tape:
        y = nd.sum(x)
    first, second = tape.gradient(y, [x, x])
    first[0] = 9.0
    assert_array_equal(second, [1, 1, 1])


def test_a_gradient_has_the_shape_and_dtype_of_its_source(mode):
    column = nd.Variable(np.ones((2, 1), "f4"))
    gradient = mode(nd.grad(lambda column: nd.sum(column * X)))(column)
    assert_array_equal(np.asarray(gradient), np.full((2, 1), 1.5, "f4"), strict=True)


def test_an_unconnected_source_gives_none_or_zeros():
    used, idle = nd.Variable(1.0), nd.Variable(np.ones((3, 2), "f4"))
    with nd.GradientTape(persistent=True) as tape:
        y = used * 2
    assert tape.gradient(y, idle) is None
    zeros = tape.gradient(y, idle, unconnected_gradients="zero")
    assert_array_equal(np.asarray(zeros), np.zeros((3, 2), "f4"), strict=True)
    with pytest.raises(ValueError, match="unconnected_gradients"):
        tape.gradient(y, idle, unconnected_gradients="nil")


def test_several_targets_add_up_with_their_weights():
    x = nd.Variable(X)
    with nd.GradientTape(persistent=True) as tape:
        targets = [nd.argmax(x), x * 2, x]
    assert_allclose(tape.gradient(targets, x), 3)
    assert_allclose(tape.gradient(targets, x, output_gradients=[None, X, None]), 2 * X + 1)
    with pytest.raises(ValueError, match=r"shape|float64"):
        tape.gradient(targets[1], x, output_gradients=np.ones(2))


def test_an_intermediate_is_a_source_too():
    x = nd.Variable(3.0)
    with nd.GradientTape() as tape:
        square = x * x
        y = square * square
    assert tape.gradient(y, [square, x]) == [18, 108]


def test_an_ndarray_is_refused_as_a_source():
    with nd.GradientTape() as tape:
        y = nd.Variable(1.0) * X
        with pytest.raises(TypeError, match="ndarray"):
            tape.watch(X)
    with pytest.raises(TypeError, match="ndarray"):
        tape.gradient(y, X)


def test_only_a_persistent_tape_answers_twice():
    x = nd.Variable(1.0)
    with nd.GradientTape() as tape:
        y = x * x
    tape.gradient(y, x)
    with pytest.raises(nd.TapeError, match="persistent"):
        tape.gradient(y, x)


def test_watching_pausing_and_resetting():
    a, b, frozen = nd.Variable(2.0), nd.Variable(3.0), nd.Variable(5.0, trainable=False)
    with nd.GradientTape(persistent=True) as tape:
        forgotten = a * a
        tape.reset()
        y = b * frozen * a
        with tape.stop_recording():
            constant = a * a
        y = y + constant * b + forgotten
    assert [id(v) for v in tape.watched_variables()] == [id(b), id(a)]
    assert tape.gradient(y, [a, b, frozen]) == [15, 14, None]
    with nd.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(frozen)
        y = a * frozen
    assert tape.gradient(y, [a, frozen]) == [None, 2]


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (nd.stop_gradient, "stop_gradient"),
        (lambda x: x.astype(int) * 2.0, "integer"),
        (lambda x: nd.Variable(0.0).assign(x) * 2, "assignment"),
        (lambda x: nd.asarray(x.numpy()) * 2, r"numpy()"),
        (lambda x: nd.asarray(1.0) * 2, "outside the tape"),
        (nd.jit(nd.stop_gradient), "without jit"),
    ],
)
def test_explain_says_what_cut_the_path(f, words):
    x = nd.Variable(1.5)
    with nd.GradientTape() as tape:
        y = f(x)
    assert tape.gradient(y, x) is None
    assert words in tape.explain(y, x)


def test_explain_says_what_is_wrong_with_the_source():
    plain, frozen, count, fine = nd.asarray(1.0), nd.Variable(1.0, trainable=False), nd.Variable(1), nd.Variable(1.0)
    with nd.GradientTape() as tape:
        y = plain * frozen * count * fine
    for source, words in (plain, "not watched"), (frozen, "not trainable"), (count, "int64"), (fine, "is connected"):
        assert words in tape.explain(y, source)


@pytest.mark.parametrize("cut", [lambda x: nd.asarray(x.item()), lambda x: nd.Variable(0.0).assign(x) * 2])
def test_transforms_warn_when_they_are_cut_off(cut):
    with pytest.warns(UserWarning, match="is zero, because"):
        assert nd.grad(cut)(1.0) == 0
    with pytest.warns(UserWarning, match="is zero, because"):
        assert nd.jvp(cut, (1.0,), (1.0,))[1] == 0


@pytest.mark.filterwarnings("error")
def test_transforms_give_zeros_quietly_for_a_constant():
    assert nd.grad(lambda x, y: nd.stop_gradient(x) * 2, (0, 1))(1.0, 2.0) == (0, 0)


@pytest.mark.parametrize("leave", [np.asarray, float, math.exp, lambda t: np.zeros(1).__setitem__(0, t)])
def test_a_tracked_tensor_does_not_leave_by_accident(leave):
    x = nd.Variable(3.0)
    with nd.GradientTape() as tape:
        y = np.square(x)
        with pytest.raises((TypeError, ValueError)) as caught:
            leave(y)
        assert "would drop the gradient" in str(caught.value.__cause__ or caught.value)
        assert (y.item(), y.numpy(), f"{y:.1f}", float(nd.stop_gradient(y))) == (9, 9, "9.0", 9)
    assert float(y) == 9 and tape.gradient(y, x) == 6


def test_later_writes_to_ndarrays_do_not_reach_the_tape():
    x, weights, rows = nd.Variable(X), np.array([2.0, 3.0]), np.array([1, 1])
    with nd.GradientTape() as tape:
        y = nd.sum(x[rows] * weights)
    weights[:], rows[:] = -1, 0
    assert_allclose(tape.gradient(y, x), [0, 5, 0])


def test_a_watched_tensor_cannot_be_written_to():
    x = nd.asarray(X)
    with nd.GradientTape() as tape:
        tape.watch(x)
        for target in x, x[1:]:
            with pytest.raises(nd.TapeError, match="copy"):
                target[0] = 1.0
    assert_array_equal(x, X)


def test_each_tape_sees_the_value_of_its_time(mode):
    x = nd.Variable(2.0)
    slope = nd.grad(lambda x: x * x)

    @mode
    def before_and_after():
        before = slope(x)
        x.assign_add(3.0)
        return before, slope(x)

    assert before_and_after() == (4, 10)
    assert before_and_after() == (10, 16)


def test_a_source_assigned_since_gives_the_recorded_gradient_and_warns(mode):
    x = nd.Variable(2.0, name="bias")

    @mode
    def late():
        with nd.GradientTape() as tape:
            y = x * x
        x.assign(7.0)
        return tape.gradient(y, x)

    with pytest.warns(nd.StaleGradientWarning, match="bias") as caught:
        assert late() == 4
    assert x == 7 and caught[0].filename == __file__


def test_tapes_nest(mode):
    def third(x):
        with nd.GradientTape() as outer:
            outer.watch(x)
            with nd.GradientTape(persistent=True) as inner:
                inner.watch(x)
                first = inner.gradient(x**4, x)  # recorded, as the tape is open and persistent
            second = inner.gradient(first, x)
        return first, second, outer.gradient(second, x)

    assert mode(third)(nd.asarray(3.0)) == (108, 108, 72)


def test_an_exception_closes_the_tape():
    x = nd.Variable(1.0)
    with pytest.raises(KeyError), nd.GradientTape():
        raise KeyError
    assert float(x * 2) == 2


def test_the_backward_walk_does_not_recurse():
    x = nd.Variable(1.0)
    with nd.GradientTape() as tape:
        y = sum([x] * 20_000)
    assert tape.gradient(y, x) == 20_000


@pytest.mark.parametrize("persistent", [False, True])
def test_a_used_or_deleted_tape_holds_nothing(persistent, peak_bytes):
    x = nd.Variable(np.ones(500_000))

    def many():
        kept = []
        for _ in range(20):
            with nd.GradientTape(persistent) as tape:
                y = nd.sum(nd.sin(nd.exp(x)))
            tape.gradient(y, x)
            kept.append((y, None if persistent else tape))
            del tape

    assert peak_bytes(many) < 10 * 4_000_000


def test_only_what_the_rules_read_is_saved(peak_bytes):
    x = nd.Variable(np.ones(500_000))

    def shifts():
        with nd.GradientTape():
            y = x
            for _ in range(30):
                y = y * 2.0 + 1.0

    assert peak_bytes(shifts) < 6 * 4_000_000


@pytest.mark.parametrize("op", [nd.matmul, nd.add, nd.maximum, nd.minimum])
def test_only_the_requested_source_is_differentiated(op, peak_bytes):
    row, matrix = nd.Variable(np.ones((1, 1000))), nd.Variable(np.zeros((1000, 1000)))
    with nd.GradientTape(persistent=True) as tape:
        y = op(row, matrix)
    seed = nd.asarray(np.ones(y.shape))
    assert peak_bytes(lambda: tape.gradient(y, row, seed)) < 2_000_000


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (nd.max, [2.0, 1.0, 2.0], [0.5, 0, 0.5]),
        (lambda x: nd.maximum(x[0], x[1]), [1.0, 1.0], [0.5, 0.5]),
        (lambda x: nd.sum(abs(x)), [0.0, -1.0], [0, -1]),
        (nd.std, [0.1, 0.1, 0.1], [0, 0, 0]),
        (lambda x: nd.sum(nd.where(x > 0, nd.sqrt(x), 0)), [-1.0, 0.0, 4.0], [0, 0, 0.25]),
        (lambda x: nd.sqrt(nd.sum((x - 1) ** 2)), [1.0, 1.0], [0, 0]),
        (lambda x: nd.sum(nd.sqrt(x) ** 2), [0.0], [1]),
    ],
)
def test_conventions_at_singular_points(f, x, expected, mode):
    both = mode(lambda x, basis: (nd.grad(f)(x), [nd.jvp(f, (x,), (unit,))[1] for unit in basis]))
    assert_array_equal(both(np.array(x), np.eye(len(x))), [expected] * 2)


def test_a_zero_cotangent_keeps_its_second_derivative(mode):
    assert mode(nd.grad(nd.grad(lambda x: nd.sin(x) ** 2)))(0.0) == 2


def test_a_view_of_a_variable_that_was_taken_before_the_tape(mode):
    encoder = nd.Variable([[1.0, 2.0]])
    decoder = encoder.T

    @mode
    def step():
        with nd.GradientTape() as tape:
            loss = (decoder * decoder).sum() + encoder.sum()
        gradient = tape.gradient(loss, encoder)
        encoder.assign_add(1.0)
        return gradient

    assert [step().tolist() for _ in range(2)] == [[[3, 5]], [[5, 7]]]


def test_a_view_of_a_variable_as_a_source_and_under_nested_tapes():
    v = nd.Variable([1.0, 2.0])
    part = v[1:]
    for value in 2, 3:
        with nd.GradientTape() as tape:
            tape.watch(part)
            y = part * part + v.sum()
        assert [g.tolist() for g in tape.gradient(y, [part, v])] == [[2 * value], [1, 2 * value + 1]]
        v.assign_add(1.0)
    with nd.GradientTape() as outer:
        tied = v[1:]
        with nd.GradientTape() as inner:
            y = tied**3
        slope = inner.gradient(y, v)
    assert (slope.tolist(), outer.gradient(slope, v).tolist()) == ([0, 48], [0, 24])
    with pytest.raises(nd.TapeError, match="slice"):
        nd.jit(lambda: nd.GradientTape().watch(part))()


def test_a_watched_variable_is_connected_to_itself_and_none_is_no_target():
    v = nd.Variable(2.0)
    with nd.GradientTape(persistent=True) as tape:
        tape.watch(v)
    assert tape.gradient(v, v) == 1
    with pytest.raises(TypeError, match="None"):
        tape.gradient(None, v)


def test_making_a_variable_stops_gradients(mode):
    with warnings.catch_warnings(action="ignore"):
        assert nd.grad(mode(lambda x: nd.Variable(x) * x))(3.0) == 3
    with pytest.warns(UserWarning, match="assignment"):
        nd.grad(lambda x: nd.Variable(x) ** 2)(3.0)
    with pytest.raises(TypeError, match="trainable"):
        nd.Variable([1, 2], np.float32)


def test_copies_keep_the_gradient(mode):
    assert mode(nd.grad(lambda x: copy.copy(x) * copy.deepcopy({"x": x})["x"]))(3.0) == 6
    v = nd.Variable(1.0, name="v")
    copy.deepcopy(v).assign(2.0)
    assert v == 1 and copy.copy(v).name == "v"
