import copy
import gc
import json
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from nbdiff.optim import SGD, Adagrad, Adam, Adamax, AdamW, Lion, RMSprop, schedules
from support import DATA

REFERENCE = json.loads((DATA / "optimizers.json").read_text())


def stepper(mode, optimizer, *variables):
    return mode(lambda *gradients: optimizer.apply_gradients(zip(gradients, variables)))


def counted(function):
    calls = []
    return nd.jit(lambda: (calls.append(None), function())[1]), calls


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: "-".join([case["name"], *case["arguments"]]))
def test_a_hundred_steps_match_pytorch(mode, case):
    optimizer, w = getattr(nd.optim, case["name"])(**case["arguments"]), nd.Variable(REFERENCE["start"])
    step = stepper(mode, optimizer, w)
    for i in range(REFERENCE["steps"]):
        step(w.numpy() ** 3 + np.cos(w.numpy() + 0.7 * i))
    assert_allclose(w.numpy(), case["end"], rtol=1e-10)
    assert optimizer.iterations.item() == REFERENCE["steps"]


def test_lion_follows_its_paper(mode):
    expected, mean, w = np.ones(5), np.zeros(5), nd.Variable(np.ones(5))
    step = stepper(mode, Lion(0.01, weight_decay=0.5), w)
    for g in np.random.default_rng(0).normal(size=(100, 5)):
        step(g)
        expected -= 0.01 * (np.sign(0.9 * mean + 0.1 * g) + 0.5 * expected)
        mean = 0.99 * mean + 0.01 * g
    assert_allclose(w.numpy(), expected, rtol=1e-10)


def test_a_new_optimizer_is_one_rule(mode):
    class Harmonic(nd.optim.Optimizer):
        slots, power = ("total",), 1.0

        @staticmethod
        def rule(g, total, *, learning_rate, step, power):
            return learning_rate * (total + g) / step**power, total + g

    w = nd.Variable(np.float32(0))
    step = stepper(mode, Harmonic(1.0, clipvalue=3), w)
    step(1.0), step(5.0)
    assert (w.item(), w.dtype) == (-1 - 4 / 2, np.float32)


def optimizer_with(rule, *slots):
    return type("Custom", (nd.optim.Optimizer,), {"rule": rule, "slots": slots})(0.5)


RULES = {
    "elementwise": lambda xp, g, old, rate: (rate * (g + xp.tanh(old)), old + g * g),
    "keeps the gradient": lambda xp, g, old, rate: (rate * (g - old), g),
    "keeps its slot": lambda xp, g, old, rate: (rate * g, old),
    "moves all by one amount": lambda xp, g, old, rate: (rate * 2, old + g),
    "reduces": lambda xp, g, old, rate: (rate * g / xp.sqrt(xp.sum(g * g)), old + g),
}


@pytest.mark.parametrize("name", RULES)
def test_two_traced_steps_of_any_rule(name):
    optimizer = optimizer_with(
        staticmethod(lambda g, old, *, learning_rate: RULES[name](nd, g, old, learning_rate)), "old"
    )
    rng = np.random.default_rng(0)
    starts = [rng.normal(size=shape) for shape in [(), (5,), (70, 70), (70, 70), (300, 300)]]
    variables = list(map(nd.Variable, starts))

    @nd.jit
    def steps():
        for _ in range(2):
            optimizer.apply_gradients((nd.sin(x.T), x) for x in variables)

    steps(), steps()
    for x, variable in zip(starts, variables):
        old = np.zeros_like(x)
        for _ in range(4):
            move, old = RULES[name](np, np.sin(x.T), old, 0.5)
            x = x - move
        assert_allclose(variable.numpy(), x, rtol=1e-12, atol=1e-13)


def test_a_traced_rule_may_read_a_variable():
    scale, w = nd.Variable(2.0, trainable=False), nd.Variable(np.zeros(3))
    optimizer = optimizer_with(staticmethod(lambda g, *, learning_rate: learning_rate * scale * g))
    step = nd.jit(lambda: optimizer.apply_gradients([(nd.ones(3), w)]))
    step(), scale.assign(4.0), step()
    assert_array_equal(w.numpy(), [-3, -3, -3])


def test_a_trace_runs_the_rule_once_for_each_shape():
    met = []
    optimizer = optimizer_with(staticmethod(lambda g, *, learning_rate: (met.append(g.shape), learning_rate * g)[1]))
    variables = [nd.Variable(np.zeros(n)) for n in (3, 4) * 10]
    nd.jit(lambda: optimizer.apply_gradients((x + 1, x) for x in variables))()
    assert met == [(3,), (4,)]
    assert_array_equal(np.concatenate([x.numpy() for x in variables]), -0.5)


def test_a_rule_without_slots_may_return_the_bare_amount(mode):
    optimizer = optimizer_with(staticmethod(lambda g, *, learning_rate: learning_rate * g))
    stepper(mode, optimizer, w := nd.Variable([0.0, 0.0]))(np.array([2.0, 4.0]))
    assert w.tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (staticmethod(lambda g, mean, *, learning_rate: g), r"slots \['mean'\]"),
        (staticmethod(lambda g, mean, *, learning_rate: (g, nd.sum(g))), r"shape \(2,\)"),
        (lambda self, g, mean, *, learning_rate: (g, mean), "static method"),
    ],
)
def test_a_faulty_rule_is_named(mode, rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stepper(mode, optimizer_with(rule, "mean"), nd.Variable([0.0, 0.0]))(np.ones(2))


def test_minimize_returns_the_loss_and_decay_stays_out_of_the_gradients(mode):
    a, b, optimizer = nd.Variable(2.0), nd.Variable(3.0, trainable=False), SGD(0.25, weight_decay=2)
    with pytest.warns(UserWarning, match="trainable"):
        assert mode(lambda: optimizer.minimize(lambda: a * b, {"a": a, "b": b}))().item() == 6
    assert (a.item(), b.item()) == (1 - 0.75, 1.5 - 0.5)


def test_variables_can_be_excluded_from_decay_at_any_time(mode):
    variables = [nd.Variable(1.0, name=name) for name in ("kernel", "dense/bias", None)]
    step = stepper(mode, optimizer := SGD(0.5, weight_decay=1), *variables)
    step(0.0, 0.0, 0.0)
    optimizer.exclude_from_weight_decay(variables[2:], var_names=["bias$"])
    step(0.0, 0.0, 0.0)
    assert [x.item() for x in variables] == [0.25, 0.5, 0.5]


@pytest.mark.parametrize("given", [1.0, nd.Variable(np.float32(1))], ids=["float", "Variable"])
def test_a_new_learning_rate_needs_no_new_trace(given):
    optimizer, w = SGD(given, momentum=0.5), nd.Variable(0.0)
    step, calls = counted(lambda: optimizer.apply_gradients([(1.0, w)]))
    step()
    optimizer.learning_rate = 0.25
    step()
    optimizer.learning_rate *= 2
    step()
    assert (w.item(), len(calls)) == (-1 - 0.25 * 1.5 - 0.5 * 1.75, 1)


def test_other_settings_reach_a_traced_step(mode):
    step = stepper(mode, optimizer := SGD(1.0), w := nd.Variable(0.0))
    step(1.0)
    optimizer.momentum = 0.5
    step(1.0), step(1.0)
    optimizer.learning_rate = schedules.Constant(4.0)
    step(0.0)
    assert w.item() == -1 - 1 - 1.5 - 4 * 0.75


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.ExponentialDecay(8, 2, 0.25), [8, 4, 2, 1, 0.5]),
        (schedules.ExponentialDecay(8, 2, 0.25, staircase=True), [8, 8, 2, 2, 0.5]),
        (schedules.PiecewiseConstantDecay([0, 2], [3, 2, 1]), [3, 2, 2, 1, 1]),
        (schedules.CosineDecay(4, 2, alpha=0.25), [4, 2.5, 1, 1, 1]),
        (schedules.CosineDecay(4, 2, warmup_steps=2), [0, 2, 4, 2, 0]),
        (schedules.CosineDecay(2, 2, warmup_target=4, warmup_steps=2), [2, 3, 4, 2, 0]),
        (lambda step: 1 / (1 + step), [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]),
    ],
)
def test_iterations_drive_schedules_in_eager_and_compiled_steps_alike(schedule, rates):
    optimizer, w = SGD(schedule), nd.Variable(0.0)
    eager = lambda: optimizer.apply_gradients([(-1.0, w)])
    compiled, calls = counted(eager)
    path = [(step(), w.item())[1] for step in (compiled, eager, compiled, compiled, eager)]
    assert_allclose(path, np.cumsum(rates), atol=1e-14)
    assert len(calls) == 1


def test_nothing_from_a_trace_stays_in_the_optimizer():
    shared, kept = Adam(0.5), nd.Variable(0.0)

    def step():
        local = nd.Variable(0.0)
        shared.apply_gradients([(1.0, local)])
        shared.apply_gradients([(-1.0, local)])
        SGD(1.0, momentum=0.5).apply_gradients([(1.0, kept)])
        return local.read_value()

    compiled = nd.jit(step)
    assert_allclose([f().item() for f in (compiled, step, compiled, compiled)], -0.5 + 0.5 / 19)
    assert (kept.item(), shared.iterations.item()) == (-4, 8)


def test_steps_run_inside_a_compiled_loop():
    optimizer, w = Adam(0.1), nd.Variable(0.0)
    nd.jit(lambda xs: nd.scan(lambda c, g: (c, optimizer.apply_gradients([(g, w)])), 0.0, xs))(np.ones(7))
    assert_allclose(w.item(), -0.7)


def test_bias_correction_counts_the_steps_of_each_variable():
    optimizer, first, second = Adamax(0.1), nd.Variable(0.0), nd.Variable(0.0)
    for late in None, None, None, 2.0:
        optimizer.apply_gradients([(1.0, first), (late, second)])
    assert_allclose([first.item(), second.item()], [-0.4, -0.1])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"clipvalue": 3.5}, [3, -3.5, 3.5]),
        ({"clipnorm": 10}, [3, -4, 10]),
        ({"global_clipnorm": 6.5}, [1.5, -2, 6]),
        ({"global_clipnorm": 14}, [3, -4, 12]),
    ],
)
def test_clipping(mode, options, expected):
    a, b, still = nd.Variable(np.zeros(2)), nd.Variable(np.zeros((), "f4")), nd.Variable(np.zeros(2))
    stepper(mode, SGD(1.0, **options), a, b, still)(np.array([3.0, -4.0]), np.float32(12), np.zeros(2))
    assert_allclose([*a.numpy(), b.item(), *still.numpy()], [*-np.array(expected), 0, 0], rtol=1e-7)


@pytest.mark.parametrize("kind", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_norm_never_overflows(mode, kind, dtype):
    step = stepper(mode, SGD(1.0, skip_nonfinite=True, **{kind: 1}), w := nd.Variable(np.zeros(2, dtype)))
    for scale in 1e20, np.finfo(dtype).max / 4, *[2.0**450 / 3.5] * (dtype == "f8"):
        w.assign([0, 0])
        step(np.array([3 * scale, 4 * scale], dtype))
        assert_allclose(w.numpy(), [-0.6, -0.8], rtol=8 * np.finfo(dtype).eps)


def test_a_nonfinite_step_changes_no_state_and_is_counted(mode):
    def run(*middle):
        optimizer, a, b = AdamW(0.1, skip_nonfinite=True), nd.Variable(np.ones(2)), nd.Variable(np.ones(3))
        step = mode(lambda g, h: optimizer.apply_gradients([(g, a), (nd.IndexedSlices(h, [0, 2], (3,)), b)]))
        for g, h in [([1.0, 2.0], [3.0, 4.0]), *middle, ([2.0, -1.0], [0.5, 1.0])]:
            step(np.array(g), np.array(h))
        return [*a.numpy(), *b.numpy(), optimizer.iterations.item()], optimizer.skipped_steps.item()

    assert run(([np.nan, 1.0], [1.0, 1.0]), ([1.0, 1.0], [1.0, -np.inf])) == (run()[0], 2)


@pytest.mark.parametrize(
    "make", [lambda: Adagrad(0.1, global_clipnorm=1), lambda: AdamW(0.1, clipvalue=0.5), lambda: RMSprop(momentum=0.5)]
)
def test_sparse_steps_are_dense_steps_on_the_rows_touched(mode, make):
    table, rows, indices = nd.Variable(np.ones((6, 2))), nd.Variable(np.ones((3, 2))), np.array([4, 1, -2, 5, 4])
    sparse, dense = make(), make()
    step = mode(lambda g, i: sparse.apply_gradients([(nd.IndexedSlices(g, i, (6, 2)), table)]))
    for g in np.random.default_rng(0).normal(size=(3, 5, 2)):
        step(g, indices)
        dense.apply_gradients([(np.array([g[1], g[0] + g[2] + g[4], g[3]]), rows)])
    assert_allclose(table.numpy()[[1, 4, 5]], rows.numpy(), rtol=1e-13)
    assert_array_equal(table.numpy()[[0, 2, 3]], 1)


def test_a_sparse_gradient_may_be_empty(mode):
    optimizer, w = Adam(), nd.Variable(np.ones((3, 2)))
    mode(lambda: optimizer.apply_gradients([(nd.IndexedSlices(np.zeros((0, 2)), [], (3, 2)), w)]))()
    assert_array_equal(w.numpy(), 1)


@pytest.mark.parametrize("make", [Adam, lambda: nd.optim.SAM(SGD(0.1, 0.9, clipnorm=1))], ids=["Adam", "SAM"])
def test_a_sparse_step_never_copies_a_table(mode, peak_bytes, make):
    optimizer, tables = make(), [nd.Variable(np.ones((100_000, 4))) for _ in range(2)]
    lookup = lambda indices: sum(nd.sum(nd.registry["gather_rows"](x, indices, axis=0) ** 2) for x in tables)
    step = mode(lambda indices: optimizer.minimize(lambda: lookup(indices), tables))
    assert peak_bytes(lambda: step(np.array([7, 99_999, 7]))) < 100_000
    assert np.count_nonzero(tables[1].numpy() < 1) == 8


@pytest.mark.parametrize("index", [3, -4, 2**62])
def test_a_bad_row_changes_nothing(mode, index):
    optimizer, dense, table = Adam(), nd.Variable(1.0), nd.Variable(np.ones(3))
    step = mode(lambda i: optimizer.apply_gradients([(1.0, dense), (nd.IndexedSlices([1.0, 1.0], i, (3,)), table)]))
    with pytest.raises(IndexError, match="out of bounds"):
        step(np.array([0, index]))
    assert (dense.item(), table.tolist(), optimizer.iterations.item()) == (1, [1, 1, 1], 0)


@pytest.mark.parametrize(
    ("pair", "error", "message"),
    [
        (lambda w: (np.ones(3), nd.Variable(np.ones(2), name="bias")), ValueError, "does not fit Variable 'bias'"),
        (lambda w: (None, w), ValueError, "listed twice"),
        (lambda w: (w, nd.ones(2)), TypeError, "gradient, Variable"),
        (lambda w: (nd.asarray(1), nd.Variable(1)), TypeError, "int64"),
        (lambda w: (1j, nd.Variable(1.0)), TypeError, "complex"),
    ],
)
def test_all_pairs_are_checked_first(pair, error, message):
    optimizer, w = SGD(1.0), nd.Variable(np.ones(2))
    with pytest.raises(error, match=message):
        optimizer.apply_gradients([(np.ones(2), w), pair(w)])
    assert (w.tolist(), optimizer.iterations.item()) == ([1, 1], 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SGD().apply_gradients([(None, nd.Variable(1.0))]), "every gradient is None"),
        (lambda: SGD().apply_gradients([]), "no variables"),
        (lambda: SGD().minimize(nd.asarray(1.0), []), "takes a function"),
        (lambda: SGD().minimize(lambda: (w, 2 * w), w := nd.Variable(1.0)), "one Tensor, not a tuple"),
        (lambda: SGD().minimize(lambda: 0, nd.nn.Flatten()), "trainable_variables"),
        (lambda: SGD(-1), "learning_rate must be"),
        (lambda: SGD(np.float32("nan")), "learning_rate must be"),
        (lambda: SGD([0.1]), "must be a number"),
        (lambda: SGD(nd.Variable([0.1])), "scalar"),
        (lambda: SGD(nesterov=True), "momentum"),
        (lambda: SGD(clipnorm=0), "positive"),
        (lambda: SGD(clipnorm=1, clipvalue=1), "only one"),
        (lambda: Adam(beta_2=1), "below 1"),
        (lambda: Adam(lr=1), "lr"),
        (lambda: schedules.PiecewiseConstantDecay([1], [1]), "one more"),
        (lambda: schedules.PiecewiseConstantDecay([2, 1], [1, 2, 3]), "increase"),
        (lambda: schedules.CosineDecay(1, 0), "decay_steps"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_gradients_may_be_held_in_any_form():
    g = np.arange(6.0).reshape(2, 3)
    for given in g.tolist(), np.asfortranarray(g), g.astype(">f8"), g.astype(int), nd.asarray(g.T).T, nd.Variable(g):
        SGD(1.0).apply_gradients([(given, w := nd.Variable(np.zeros((2, 3), "f4")))])
        assert_array_equal(w.numpy(), -g.astype("f4"), strict=True)


def test_a_gradient_may_be_another_variable_of_the_same_step(mode):
    optimizer, a, b = SGD(1.0), nd.Variable([1.0, 2.0]), nd.Variable([10.0, 20.0])
    mode(lambda: optimizer.apply_gradients([(b, a), (a[::-1], b)]))()
    assert (a.tolist(), b.tolist()) == ([-9, -18], [8, 19])


def test_an_update_allocates_nothing_even_under_a_tape(mode, peak_bytes):
    optimizer, w, g = AdamW(global_clipnorm=1), nd.Variable(np.ones(200_000, "f4")), nd.asarray(np.ones(200_000, "f4"))
    before = w.read_value()

    def step():
        with nd.GradientTape():
            optimizer.apply_gradients([(g, w)])

    assert peak_bytes(mode(step)) < 100_000
    assert before.numpy().min() == 1 > w.numpy().max()


def test_a_tape_knows_that_an_update_stops_gradients():
    w, g = nd.Variable(1.0), nd.asarray(2.0)
    with nd.GradientTape() as tape:
        tape.watch(g)
        SGD(1.0).apply_gradients([(g, w)])
        result = w * w
    assert "assign" in tape.explain(result, g)


def test_state_goes_with_its_variable_or_its_optimizer():
    for doomed in range(2):
        owners = [Adam(), nd.Variable(np.ones(3))]
        owners[0].apply_gradients([(np.ones(3), owners[1])])
        state = weakref.ref(owners[0]._records[id(owners[1])].state["mean"])
        del owners[doomed]
        gc.collect()
        assert state() is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_alone(duplicate):
    optimizer, w = SGD(1.0, momentum=0.5), nd.Variable(0.0)
    optimizer.apply_gradients([(1.0, w)])
    for each, variable in duplicate((optimizer, w)), (optimizer, w):
        each.apply_gradients([(1.0, variable)])
        assert (variable.item(), each.iterations.item()) == (-2.5, 2)
