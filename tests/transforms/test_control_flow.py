"""`cond`, `while_loop` and `scan` against Python's own control flow."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support import oracles

POINTS = np.array([[0.9, 0.4, 1.3], [-0.7, 1.1, 0.6], [3.0, 2.5, 2.0]])  # both branches; many, few and no trips
DIRECTION = np.array([0.5, -1.0, 2.0])


def branch(xp, x):
    return xp.sum(xp.cond(x[0] > 0, lambda v: xp.sqrt(v) * x[1], lambda v: xp.sin(v) * v, x))


def branch_with_a_constant_side(xp, x):
    a, b = xp.cond(x[0] > 0, lambda: (x[1] * x[2], 2.0), lambda: (1.0, x[0] * x[0]))
    return a * b * x[1]


def loop(xp, x):
    return xp.sum(xp.while_loop(lambda v: xp.sum(v * v) < 15, lambda v: v * 1.2 + 0.1 * xp.sin(v * x[1]), x))


def loop_whose_carries_join_in_late(xp, x):
    def body(state):
        i, a, b, c = state
        return i + 1, b * 0.5 + a, xp.sin(c) + b, c * x[0] + x[1]

    return xp.while_loop(lambda state: state[0] < 4, body, (0, 1.0, 0.5, 0.25))[1]


def fold(xp, x):
    last, ys = xp.scan(lambda c, row: (xp.tanh(c * row + x[0]), c * c * row), 0.5, x)
    return last + xp.sum(ys * x)


def fold_backwards(xp, x):
    last, ys = xp.scan(lambda c, row: (c * row + xp.sin(c), c), x, x, reverse=True)
    return xp.sum(last) + xp.sum(ys * x) + ys[0, 1]


def fold_that_swaps_and_repeats(xp, x):
    def step(carry, _):
        a, b, c = carry
        product = xp.sin(a * b)
        return (b, a, product), product + c

    (a, b, c), ys = xp.scan(step, (x[0], x[1], x[2]), length=3)
    return a + 2 * b * c + xp.sum(ys * x)


def branch_in_fold(xp, x):
    def step(c, row):
        return xp.cond(row > 0.8, lambda: c * row, lambda: xp.sin(c) + row), c

    return xp.scan(step, x[1], x)[0]


def loop_in_fold(xp, x):
    def step(c, row):
        return xp.while_loop(lambda v: v < 2.2, lambda v: v * 1.3 + 0.1 * row * row, c) * 0.5, c

    last, ys = xp.scan(step, x[1], x)
    return last * xp.sum(ys)


def fold_in_loop(xp, x):
    def body(v):
        return v + 0.4 + 0.1 * xp.scan(lambda c, row: (xp.sin(c * row), c), v, x)[0]

    return xp.while_loop(lambda v: v < 1.9, body, x[2])


def loop_in_loop(xp, x):
    def body(v):
        return v + 0.3 * xp.while_loop(lambda u: u < 2, lambda u: u * u + x[1], v)

    return xp.while_loop(lambda v: v < 1.9, body, x[2])


def fold_in_fold(xp, x):
    def step(c, row):
        return xp.scan(lambda d, other: (xp.sin(d * row + other), d), c, x)

    last, ys = xp.scan(step, 0.3, x)
    return last + xp.sum(ys * ys)


def loops_in_branch(xp, x):
    return xp.cond(x[0] > 0, partial(loop, xp), partial(fold, xp), x)


def recomputed_fold(xp, x):
    return xp.scan(xp.recompute_grad(lambda c, row: (xp.sin(c * row) * x[0], c)), x[1], x)[0]


every_program = pytest.mark.parametrize(
    "program",
    [
        branch,
        branch_with_a_constant_side,
        loop,
        loop_whose_carries_join_in_late,
        fold,
        fold_backwards,
        fold_that_swaps_and_repeats,
        branch_in_fold,
        loop_in_fold,
        fold_in_loop,
        loop_in_loop,
        fold_in_fold,
        loops_in_branch,
        recomputed_fold,
    ],
)


def along(f):
    return lambda x: nd.jvp(f, (x,), (DIRECTION,))[1]


@every_program
def test_value_and_first_derivatives(program, mode):
    ours, theirs = partial(program, nd), partial(program, oracles.plain)
    run = mode(lambda x: (*nd.value_and_grad(ours)(x), along(ours)(x)))
    for x in POINTS:
        value, gradient, slope = run(x)
        expected = oracles.gradient(theirs, x)
        assert_allclose(value, theirs(x), rtol=1e-12)
        assert_allclose(gradient, expected, rtol=1e-10)
        assert_allclose(slope, expected @ DIRECTION, rtol=1e-10)


@every_program
def test_the_four_second_derivatives(program):
    ours, theirs = partial(program, nd), partial(program, oracles.plain)
    mixes = along(nd.grad(ours)), nd.grad(along(ours)), nd.grad(lambda x: nd.sum(nd.grad(ours)(x) * DIRECTION))
    run = nd.jit(lambda x: ([mix(x) for mix in mixes], along(along(ours))(x)))
    for x in POINTS:
        products, curvature = run(x)
        expected = oracles.hessian(theirs, x) @ DIRECTION
        assert_allclose(products, [expected] * 3, rtol=1e-6, atol=1e-8)
        assert_allclose(curvature, expected @ DIRECTION, rtol=1e-6, atol=1e-8)


@every_program
def test_examples_of_a_batch_go_their_own_ways(program):
    ours, theirs = partial(program, nd), partial(program, oracles.plain)

    @nd.jit
    def run(xs):
        return nd.vmap(ours)(xs), nd.vmap(nd.grad(ours))(xs), nd.grad(lambda xs: nd.sum(nd.vmap(ours)(xs)))(xs)

    values, *gradients = run(POINTS)
    assert_allclose(values, [theirs(x) for x in POINTS], rtol=1e-12)
    assert_allclose(gradients, [[oracles.gradient(theirs, x) for x in POINTS]] * 2, rtol=1e-10)


@pytest.mark.parametrize("program", [branch, loop, fold])
def test_hessian_from_outside_a_compiled_function(program):
    found = nd.hessian(nd.jit(partial(program, nd)))(POINTS[0])
    assert_allclose(found, oracles.hessian(partial(program, oracles.plain), POINTS[0]), rtol=1e-6, atol=1e-8)


def test_third_derivative_of_a_loop_of_unknown_length():
    eighth_power = lambda x: nd.while_loop(lambda v: v < 100, lambda v: v * v, x)
    assert_allclose(nd.jit(nd.grad(nd.grad(nd.grad(eighth_power))))(2.0), 8 * 7 * 6 * 2**5)


def test_the_history_of_a_loop_grows_as_needed():
    slope = nd.jit(nd.grad(lambda x, n: nd.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * x), (0, 1.0))[1]))
    for n in 0, 1, 100_000, 3:
        assert_allclose(slope(1.00001, np.array(n)), n * 1.00001 ** (n - 1), rtol=1e-9)


def test_a_body_is_traced_a_fixed_number_of_times():
    calls = []

    def step(c, _):
        calls.append(None)
        return c + 1, None

    assert nd.jit(lambda c: nd.scan(step, c, length=1_000_000))(np.array(0.0)) == (1_000_000, None)
    assert len(calls) == 1


def test_a_scan_of_no_rounds(mode):
    def run(c, xs):
        last, ys = nd.scan(lambda c, row: (c * nd.sum(row), row * c), c, xs)
        return last * 3 + nd.sum(ys), ys

    (of_carry, of_rows), ys = mode(nd.grad(run, (0, 1), has_aux=True))(2.0, np.zeros((0, 2)))
    assert (of_carry, of_rows.shape, ys.shape) == (3, (0, 2), (0, 2))


def test_structures_pass_through(mode):
    def step(state, row):
        return {"sum": state["sum"] + row[0], "count": state["count"] + 1}, {"both": row[0] * row[1], "none": None}

    state, ys = mode(lambda a, b: nd.scan(step, {"sum": 0.0, "count": 0}, (a, b)))(np.arange(3.0), np.arange(3))
    assert state == {"sum": 3, "count": 3} and ys["none"] is None
    assert_array_equal(ys["both"], [0, 1, 4])


def test_python_scalars_never_widen_float32(mode):
    def run(x):
        return (
            nd.scan(lambda c, row: (c + row, c), 0.0, x),
            nd.while_loop(lambda c: c < 5, lambda c: c + x[1], 0),
            nd.while_loop(lambda c: c < 5, lambda c: c + x[1], 7.0),
            nd.cond(x[0] > 0, lambda: 1.0, lambda: x[2]),
        )

    (total, partial_sums), counted, skipped, chosen = mode(run)(np.arange(3, dtype="f4"))
    assert (total, counted, skipped, chosen) == (3, 5, 7, 2)
    assert_array_equal(np.asarray(partial_sums), np.array([0, 0, 1], "f4"), strict=True)
    assert total.dtype == counted.dtype == chosen.dtype == np.float32


def test_a_python_scalar_that_counts_time_leaves_a_float32_state_alone(mode):
    def step(carry, _):
        t, y = carry
        return (t + 0.5, y + t * y), t

    (t, y), times = mode(lambda y: nd.scan(step, (0.0, y), length=3))(np.ones(2, "f4"))
    assert t == 1.5
    assert_array_equal(times, [0, 0.5, 1])
    assert_array_equal(np.asarray(y), np.full(2, 3, "f4"), strict=True)


def test_a_python_scalar_stays_weak_under_vmap_and_grad():
    def run(y):
        step = lambda carry, _: ((carry[0] + 0.5, carry[1] + carry[0] * carry[1]), None)
        (_, y), _ = nd.scan(step, (0.0, y), length=3)
        return nd.while_loop(lambda c: c[1] < 4, lambda c: step(c, None)[0], (1.5, y))[1]

    found = nd.vmap(nd.value_and_grad(run))(np.array([1, 2], "f4"))
    assert_array_equal(np.asarray(found), np.array([[7.5, 6], [7.5, 3]], "f4"), strict=True)


def test_a_body_may_write_to_its_carry(mode):
    def powers(x):
        def body(state):
            i, table = state
            table[i] = table[i - 1] * x
            i += 1
            return i, table

        start = nd.ones(4)
        return nd.sum(nd.while_loop(lambda state: state[0] < 4, body, (1, start))[1]) + nd.sum(start)

    assert mode(nd.value_and_grad(powers))(2.0) == (19, 17)


@pytest.mark.parametrize(
    "body",
    [
        lambda a, b: (a.T, b + a),
        lambda a, b: (a[::-1] - a[0], a),
        lambda a, b: (a @ a, b @ a),
        lambda a, b: (a * b,) * 2,
        lambda a, b: (a[[1, 2, 0]], np.concatenate([b[1:], a[:1]])),
    ],
    ids=["transposed", "flipped", "multiplied", "twice", "shifted"],
)
def test_a_round_never_reads_what_it_has_overwritten(body):
    def run(xp, pair):
        scanned, _ = xp.scan(lambda pair, _: (body(*pair), 0), pair, length=3)
        return *scanned, *xp.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, *body(*s[1:])), (0, *pair))[1:]

    assert_allclose(nd.jit(partial(run, nd))((POINTS, POINTS.T)), run(oracles.plain, (POINTS, POINTS.T)))


def test_the_branch_not_taken_is_harmless_under_vmap():
    f = nd.vmap(lambda x: nd.cond(x > 0, nd.log, lambda x: 2 * x, x))
    assert_array_equal(nd.grad(lambda x: nd.sum(f(x)))(np.array([-1.0, 0.0, 4.0])), [2, 2, 0.25])


def test_variables_are_written_in_program_order(mode):
    total, calls = nd.Variable(0.0), nd.Variable(0)

    def step(c, row):
        total.assign_add(row)
        nd.cond(row > 1, lambda: calls.assign_add(1), lambda: calls)
        return c, total

    @mode
    def run(xs):
        total.assign(10.0)
        _, seen = nd.scan(step, None, xs)
        nd.while_loop(lambda _: total < 20, lambda _: (total.assign_add(3.0), None)[1], None)
        return seen, total * 1

    for count in 2, 4:
        seen, last = run(np.array([1.0, 2.0, 3.0]))
        assert_array_equal(seen, [11, 13, 16])
        assert (last, total, calls) == (22, 22, count)


def test_only_the_branch_taken_writes_or_fails(mode):
    hits = nd.Variable(np.zeros(2))

    def note(table, i):
        hits.assign_add([1.0, 0.0])
        return table[i]

    def miss(table, i):
        hits.assign_add([0.0, 1.0])
        return -1.0

    lookup = mode(lambda table, i: nd.cond(i < 3, note, miss, table, i))
    assert [lookup(np.arange(3.0), np.array(i)) for i in (2, 7, 9)] == [2, -1, -1]
    assert_array_equal(hits, [1, 2])
    with pytest.raises(IndexError):
        lookup(np.arange(3.0), np.array(-9))


def test_a_guard_still_guards_under_vmap():
    table = nd.asarray([5.0, 6.0])
    assert_array_equal(nd.vmap(lambda i: nd.cond(i < 2, lambda: table[i], lambda: 0.0))(np.array([1, 9])), [6, 0])


@pytest.mark.parametrize("inside", [False, True])
def test_gradient_of_a_variable_that_a_body_reads(mode, inside):
    w = nd.Variable(2.0)

    def loss():
        cube = nd.scan(lambda c, _: (c * w, None), 1.0, length=3)[0]
        return nd.cond(w > 0, lambda: cube + w, lambda: cube) + nd.while_loop(lambda c: c < 3, lambda c: c * w, 1.0)

    run = mode(nd.implicit_value_and_grad(loss)) if inside else nd.implicit_value_and_grad(mode(loss))
    value, [(gradient, variable)] = run()
    assert (value, gradient) == (14, 17) and variable is w


@pytest.mark.filterwarnings("ignore::nbdiff.StaleGradientWarning")
def test_assignment_in_a_body_stops_gradients(mode):
    state = nd.Variable(1.0)

    def loss(x):
        def step(c, _):
            c = c + state * x
            state.assign(c)
            return c, None

        state.assign(1.0)
        return nd.scan(step, 0.0, length=3)[0]

    assert mode(nd.grad(loss))(2.0) == 1 + 2 + 6
    assert mode(lambda x: nd.jvp(loss, (x,), (1.0,))[1])(2.0) == 1 + 2 + 6


@pytest.mark.filterwarnings("ignore::nbdiff.StaleGradientWarning")
def test_every_read_of_a_variable_that_a_body_assigns_counts_towards_its_gradient(mode):
    w = nd.Variable(1.0)

    def step(c, _):
        c = c + w * w
        w.assign_add(1.0)
        return c, None

    def loss():
        w.assign(1.0)
        return nd.scan(step, 0.0, length=3)[0]

    assert mode(nd.implicit_value_and_grad(loss))()[1][0][0] == 2 + 4 + 6
    assert mode(lambda: nd.jvp(lambda _: loss(), (w,), (1.0,))[1])() == 2 + 4 + 6


def test_a_whole_training_loop_in_one_scan(mode):
    w, optimizer = nd.Variable(np.zeros(2)), nd.optim.SGD(0.25, momentum=0.5)

    def step(_, target):
        loss, pairs = nd.implicit_value_and_grad(lambda: nd.sum((w - target) ** 2))()
        optimizer.apply_gradients(pairs)
        return None, loss

    targets, expected, velocity = np.arange(8.0).reshape(4, 2), np.zeros(2), np.zeros(2)
    train = mode(lambda targets: nd.scan(step, None, targets)[1])
    for _ in range(2):
        for loss, target in zip(train(targets), targets):
            assert_allclose(loss, np.sum((expected - target) ** 2))
            velocity = 0.5 * velocity + 2 * (expected - target)
            expected = expected - 0.25 * velocity
    assert_allclose(w, expected)


def test_a_variable_in_the_carry_is_read_at_the_start(mode):
    w = nd.Variable(1.0)
    assert mode(lambda: nd.while_loop(lambda c: c < 3, lambda c: c + 1, w))() == 3
    assert w == 1


@pytest.mark.parametrize(
    ("run", "error", "words"),
    [
        (lambda x: nd.cond(x > 0, lambda: 1, lambda: 2), TypeError, "scalar"),
        (lambda x: nd.while_loop(lambda v: v < 3, lambda v: v + 1, x), TypeError, "scalar"),
        (lambda x: nd.while_loop(lambda v: v[0] < 3, lambda v: v[:1] + 1, x), TypeError, "same shapes"),
        (lambda x: nd.while_loop(lambda v: v[0] < 3, lambda v: (v + 1, v), x), TypeError, "same structure"),
        (lambda x: nd.scan(lambda c, row: (c + row, c), nd.asarray(0), x), TypeError, "dtypes"),
        (lambda x: nd.scan(lambda c, row: c + row, 0.0, x), TypeError, "pair"),
        (lambda x: nd.scan(lambda c, row: (c, c), 0.0, x, length=5), ValueError, "one length"),
        (lambda x: nd.scan(lambda c, row: (c, c), 0.0), ValueError, "one length"),
        (lambda x: nd.scan(lambda c, row: (c, c), 0.0, x[0]), ValueError, "one length"),
    ],
)
def test_misuse_is_named(mode, run, error, words):
    with pytest.raises(error, match=words):
        mode(run)(nd.ones(2))


@pytest.mark.parametrize("other", [lambda x: x[:1], lambda x: (x, x), lambda x: x.astype("f4")])
def test_traced_branches_must_agree(other):
    with pytest.raises(TypeError, match="cond's branches"):
        nd.jit(lambda x: nd.cond(x[0] > 0, lambda x: x, other, x))(np.ones(2))


def test_a_traced_condition_cannot_assign():
    count = nd.Variable(0)
    with pytest.raises(nd.TracingError, match="condition"):
        nd.jit(lambda: nd.while_loop(lambda v: count.assign_add(1) < 3, lambda v: v, 0.0))()


def test_a_python_float_in_the_carry_does_not_widen_the_rows(mode):
    assert mode(lambda xs: nd.scan(lambda c, x: (c + x, nd.sin(c)), 0.1, xs)[1])(np.ones(3, "f4")).dtype == "f4"


def test_a_length_that_would_wrap_is_refused():
    with pytest.raises(ValueError, match="length"):
        nd.jit(lambda: nd.scan(lambda c, _: (c + 1, None), 1.0, length=2**64 + 2))()
