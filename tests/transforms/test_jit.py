"""`jit`: what is live, what selects a trace, and how Variables and errors behave."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd

X = np.array([0.5, -1.0, 2.0])
GAIN = 2.0


def counted(f):
    traces = []
    return nd.jit(lambda *args, **kwargs: (traces.append(None), f(*args, **kwargs))[1]), traces


def test_arrays_floats_and_variables_are_live():
    w = nd.Variable(1.0)
    f, traces = counted(lambda x, rate, *, shift: x * rate * w + shift["by"])
    for x, rate in (X, 0.5), (nd.asarray(X + 1), 0.25), (X[::-1], -0.0):
        w.assign_add(1.0)
        assert_array_equal(f(x, rate, shift={"by": rate}), np.asarray(x) * rate * w.item() + rate)
    assert len(traces) == 1


def test_all_else_selects_a_trace():
    f, traces = counted(lambda x, option: x * 2 if option in (1, "twice") else x)
    calls = [(X, 1), (X, 2), (X, True), (X, "twice"), (X, None), (X[:2], 1), (X.astype("f4"), 1)]
    for x, option in calls * 2:
        assert_array_equal(f(x, option), x * 2 if option in (1, "twice") else x)
    assert len(traces) == len(calls)


def test_too_many_traces_warn_and_name_the_argument():
    f = nd.jit(lambda x, step: x)
    with pytest.warns(nd.RetraceWarning, match="'step'"):
        for step in range(40):
            f(X, step)


def test_an_unhashable_argument_is_named():
    with pytest.raises(TypeError, match="set"):
        nd.jit(lambda x: 1)({1})


def test_results_keep_their_structure_and_are_tensors():
    found = nd.jit(lambda x: {"same": [x, x], "label": "a", "none": None, "constant": 1.5})(X)
    assert (found["label"], found["none"], type(found["constant"])) == ("a", None, nd.Tensor)
    found["same"][0][0] = 9.0
    assert_array_equal([found["same"][1], X], [[0.5, -1, 2]] * 2)


def test_a_later_call_never_overwrites_a_result():
    w = nd.Variable(X)
    step = nd.jit(lambda: (w.read_value(), w.assign_add(1.0) * 1, w[1:]))
    first = step()
    step()
    assert_array_equal(np.concatenate(first), np.concatenate([X, X + 1, X[1:] + 1]))


def test_rebinding_a_name_that_the_function_reads_is_noticed(monkeypatch):
    shift = 1.0
    slope = nd.jit(nd.grad(lambda x: (GAIN + shift) * x))
    assert slope(1.0) == 3
    shift = 2.0
    assert slope(1.0) == 4
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    assert slope(1.0) == 7


def test_a_name_that_only_a_callee_reads_selects_a_trace():
    shift = 1.0
    helper = lambda x: x + shift
    f = nd.jit(lambda x: helper(x))
    assert f(1.0) == 2
    shift = 2.0
    assert f(1.0) == 3


def test_writes_to_captured_arrays_are_seen():
    array, tensor = X.copy(), nd.asarray(X)
    f = nd.jit(lambda x: (x * array, x * tensor))
    f(1.0)
    array[0] = tensor[0] = 9.0
    assert_array_equal(f(1.0), [[9, -1, 2]] * 2)


def test_a_captured_view_sees_writes_to_its_base():
    base = nd.asarray(X)
    tail = base[1:]
    f = nd.jit(lambda: tail * 2)
    f()
    base[2] = 9.0
    assert_array_equal(f(), [-2, 18])


def test_a_captured_tensor_is_differentiable():
    f = lambda x: nd.jit(lambda y: x * x * y)(5.0)
    assert nd.grad(f)(3.0) == nd.jvp(f, (3.0,), (1.0,))[1] == 30


@pytest.mark.parametrize("target", ["argument", "captured"])
def test_writing_to_a_tensor_from_outside_raises(target):
    outside = nd.asarray(X)

    def overwrite(x):
        (x if target == "argument" else outside)[1:][0] = 9.0

    with pytest.raises((ValueError, nd.TracingError), match="copy"):
        nd.jit(overwrite)(outside)
    assert_array_equal(outside, X)


def test_reads_and_writes_keep_program_order(mode):
    a, b = nd.Variable(X), nd.Variable(-X)

    @mode
    def shuffle(given):
        old = a.read_value()
        a.assign(b[::-1])
        b.assign(old + given)
        return a + b

    assert_array_equal(shuffle(a), X - 2 * X[::-1])
    assert_array_equal([a, b], [-X[::-1], X - X[::-1]])


def test_an_argument_that_is_the_old_value_of_a_variable(mode):
    w = nd.Variable(X)
    step = mode(lambda old: w.assign_add(old[::-1]) * old)
    assert_array_equal(step(w.numpy()), (X + X[::-1]) * X)


def test_variables_made_once_persist_and_those_made_each_call_are_local(mode):
    state = {}

    @mode
    def accumulate(x):
        if not state:
            state.update(zero=nd.Variable(0.0), seeded=nd.Variable(x * 10))
        local = nd.Variable(1.0)
        return [v.assign_add(x) * 1 for v in (state["zero"], state["seeded"], local)]

    assert [accumulate(x) for x in (1.0, 2.0, 3.0)] == [[1, 11, 2], [3, 13, 3], [6, 16, 4]]


def test_an_error_names_the_line_and_leaves_variables_alone():
    w = nd.Variable(X)

    @nd.jit
    def step(rows):
        w.assign_add(1.0)
        return nd.take(w, rows)

    with pytest.raises(IndexError, match=f"test_jit.py.*{inspect.currentframe().f_lineno - 2}"):
        step(np.array([0, 3]))
    assert_array_equal(w, X)
    assert_array_equal(step(np.array([0, 2])), [1.5, 3])


def test_an_error_in_a_loop_leaves_variables_alone():
    w, table = nd.Variable(0.0), nd.asarray(X)
    run = nd.jit(lambda rows: nd.scan(lambda _, row: (None, w.assign_add(table[row])), None, rows))
    with pytest.raises(IndexError):
        run(np.array([0, 5]))
    assert w == 0


@pytest.mark.parametrize("use", [bool, float, np.asarray, nd.Tensor.item, lambda x: max(x, 0)])
def test_python_cannot_see_a_traced_value(use):
    with pytest.raises(nd.TracingError, match=r"nd\.cond"):
        nd.jit(use)(1.0)


def test_a_traced_tensor_that_escapes_raises_when_used():
    kept = []
    nd.jit(lambda x: kept.append(x * 2))(X)
    for use in nd.sin, np.asarray, nd.jit(nd.sin), lambda x: nd.jit(lambda: x + 1)():
        with pytest.raises(nd.TracingError, match="after its trace"):
            use(kept[0])


def test_methods_and_pickling():
    class Counter:
        def __init__(self):
            self.count = nd.Variable(0)

        @nd.jit
        def tick(self):
            return self.count.assign_add(1) * 1

    a, b = Counter(), Counter()
    assert [a.tick(), a.tick(), b.tick()] == [1, 2, 1]
    assert pickle.loads(pickle.dumps(nd.jit(nd.sum)))(X) == 1.5


def test_threads_share_no_tape_or_workspace(mode):
    curvature = mode(nd.grad(lambda x: nd.sum(nd.grad(lambda y: nd.sum(y * y * y))(x))))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: curvature(np.full(100_000, float(k))).mean().item(), range(24)))
    assert_allclose(found, 6 * np.arange(24))


@pytest.mark.parametrize("method", ["BFGS", "CG", "L-BFGS-B", "SLSQP", "TNC", "trust-constr"])
def test_scipy_takes_the_results_as_they_are(method):
    objective = nd.jit(nd.value_and_grad(lambda x: nd.sum((x - X) ** 2)))
    found = scipy.optimize.minimize(objective, np.zeros(3), jac=True, method=method).x
    assert type(found) is np.ndarray
    assert_allclose(found, X, rtol=1e-4)


def test_a_gradient_runs_inside_numba():
    slope = nd.to_numba(nd.grad(lambda x: nd.sum(x * x * x)), X)
    assert_allclose(numba.njit(lambda x: slope(slope(x)))(X), 27 * X**4)


def test_random_draws_advance_as_in_eager_code():
    eager, traced = nd.random.default_rng(3), nd.random.default_rng(3)
    draw = nd.jit(lambda: traced.normal(size=2))
    first, second = draw(), draw()
    assert_allclose([first, second], [eager.normal(size=2), eager.normal(size=2)])
    assert nd.all(first != second)


def test_a_tensor_passed_twice_is_one_tensor(mode):
    @mode
    def slope(a, b):
        with nd.GradientTape() as tape:
            tape.watch(a)
            product = a * b
        return tape.gradient(product, a)

    x, y = nd.asarray(3.0), nd.asarray(3.0)
    assert [slope(*pair).item() for pair in [(x, y), (x, x), (x, y)]] == [3, 6, 3]


def test_a_shared_eager_kernel_names_no_earlier_line():
    with pytest.raises(ZeroDivisionError, match=r"zero$"):
        nd.asarray([1, 2]) // 0


def test_plain_arguments_find_their_trace_by_the_short_key(monkeypatch):
    f, arguments = nd.jit(lambda *x: x[0]), (nd.ones(2), np.ones(3, "f4"), 0.5, 3, True, "mode")
    f(*arguments)
    monkeypatch.setattr(type(f), "_call", None)
    assert f(*arguments).tolist() == [1, 1]
