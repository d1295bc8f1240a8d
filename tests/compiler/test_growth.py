"""Reading or writing part of an array costs that part. Work is counted in the schedule, not timed."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbdiff as nd
from nbdiff.compiler.executable import Schedule
from nbdiff.compiler.steps import Band, History, Loop, Repeat
from nbdiff.transforms.jit.function import Trace
from nbdiff.transforms.jit.signature import Signature
from support.oracles import plain


def work(f, *args, rounds):
    """The elements that a compiled function touches, if each while loop has so many rounds."""

    def of(step):
        if isinstance(step, Loop | History):
            return step.size if isinstance(step, Loop) else sum(buffer.size for buffer in step.buffers)
        inner = step.steps if isinstance(step, Band) else [x for block in step.blocks for x in block]
        return sum(map(of, inner)) * (step.count or rounds if isinstance(step, Repeat) else 1)

    trace = Trace(f, Signature(args, {}), created_are_local=False)
    return sum(map(of, Schedule(trace.graph, trace.graph.input_specs, len(trace.written)).steps))


def element(xp, b, i, a):
    b[i] = np.sin(b[i - 1] * a)
    return b


def part_of_a_column(xp, b, i, a):
    b[1:3, i] = np.sin(b[2:, i - 1] * a)
    return b


def repeated_indices(xp, b, i, a):
    at = i - np.arange(40) // 2
    b[at] = np.sin(b[at - 1] * a) * np.linspace(0.5, 1, 40)
    return b


def twice(xp, b, i, a):
    first = b[0]
    b[i] = np.sin(b[i - 1] * a)
    b[i - 2] += b[i] * b[i - 3] * first / 9
    return b


def in_a_branch(xp, b, i, a):
    return xp.cond(i % 3 > 0, lambda b: element(xp, b.copy(), i, a), lambda b: b, b)


def read_in_a_branch(xp, b, i, a):
    b[i] = xp.cond(i % 3 > 0, lambda b: np.sin(b[i - 1] * a), lambda b: b[i - 2] * b[i - 1] / 2, b)
    return b


def part_of_a_row(xp, b, i, a):
    b[i, 1:] = np.sin(b[i - 1, :-1] * a)
    return b


STEPS = {
    element: lambda n: n,
    part_of_a_row: lambda n: (n, 4),
    part_of_a_column: lambda n: (4, n),
    repeated_indices: lambda n: n,
    twice: lambda n: n,
    in_a_branch: lambda n: n,
    read_in_a_branch: lambda n: n,
}


def by_scan(xp, step, b, n):
    return lambda a: xp.scan(lambda b, i: (step(xp, b, i, a), None), b * a, np.arange(n))[0]


def by_while(xp, step, b, n):
    return lambda a: xp.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, step(xp, s[1], s[0], a)), (0, b * a))[1]


def loss(xp, loop, step, n):
    b = np.random.default_rng(0).uniform(0.5, 1, STEPS[step](n))
    return lambda a: (loop(xp, step, b, n)(a) * b).sum()


@pytest.mark.parametrize("loop", [by_scan, by_while])
@pytest.mark.parametrize("step", STEPS)
def test_indexing_in_a_loop_costs_the_part(loop, step):
    forward = lambda f: lambda a: nd.jvp(f, (a,), (1.0,))[1]
    for transform, a in (nd.grad, 0.9), (forward, 0.9), (lambda f: nd.vmap(nd.grad(f)), np.array([0.9, 0.8])):
        small, large = (work(transform(loss(nd, loop, step, n)), a, rounds=n) for n in (400, 4000))
        assert large < 12 * small
    reference = loss(plain, loop, step, 400)
    assert_allclose(nd.jit(nd.grad(loss(nd, loop, step, 400)))(0.9), reference(0.9 + 1e-20j).imag / 1e-20, 1e-9)


@pytest.mark.parametrize("loop", [by_scan, by_while])
def test_second_derivatives_of_indexing_in_a_branch(loop):
    nd.check_gradients(nd.jit(loss(nd, loop, in_a_branch, 100)), (0.9,), order=2)


def test_a_row_written_to_a_variable_costs_the_row_and_waits_for_the_checks():
    v = nd.Variable(np.zeros((10_000, 8)))

    def f(i, j, x):
        v[i] = x
        v[i + 1] += x
        return v[j].sum()

    assert work(f, np.array(3), np.array(4), np.ones(8), rounds=1) < 100
    with pytest.raises(IndexError):
        nd.jit(f)(np.array(3), np.array(10_000), np.ones(8))
    assert not v.numpy().any() and nd.jit(f)(np.array(3), np.array(4), np.ones(8)) == 8


@pytest.mark.parametrize(
    "key",
    [np.s_[[3, 3, -1], 1:3], np.s_[2:4, [0, 0], None], np.s_[5, 9:2:-3, [1, 2]], np.s_[1:3, [[1], [2]], ::9]],
    ids=str,
)
def test_a_small_part_with_slices_and_arrays_is_numpys(mode, key):
    x = np.random.default_rng(0).normal(size=(30, 20, 10))
    values, expected = np.random.default_rng(1).normal(size=x[key].shape), x.copy()
    expected[key] = values

    def f(x):
        y = x.copy()
        y[key] = values
        return x[key], y

    part, whole = mode(f)(nd.asarray(x))
    assert np.array_equal(part, x[key]) and np.array_equal(whole, expected)


def test_a_tall_jacobian_of_a_tape_needs_no_tall_basis(peak_bytes):
    times, p = np.linspace(0, 1, 5000), nd.Variable([2.0, 0.5])

    def jacobian():
        with nd.GradientTape() as tape:
            y = p[0] * nd.exp(p[1] * times)
        return tape.jacobian(y, p)

    assert_allclose(jacobian(), np.stack([np.exp(times / 2), 2 * times * np.exp(times / 2)], 1))
    assert peak_bytes(jacobian) < 50 * times.nbytes


def test_a_constant_matrix_is_kept_once_but_a_change_to_it_counts(mode, peak_bytes):
    matrix = np.eye(300)

    def f(x):
        for _ in range(20):
            x = nd.sin(matrix @ x)
        return x.sum()

    assert peak_bytes(lambda: mode(nd.grad(f))(np.ones(300))) < 4 * matrix.nbytes

    def changing(x):
        first = (matrix @ x)[7]
        matrix[7, 8] += 5
        return first + (matrix @ x)[7]

    assert nd.grad(changing)(np.ones(300))[7:9].tolist() == [2, 5]


def test_the_hessian_of_a_linear_model_takes_no_product_for_each_column():
    data = np.random.default_rng(0).normal(size=(500, 20))
    hessian = nd.hessian(lambda w: nd.nn.softplus(data @ w).sum())
    assert_allclose(hessian(np.zeros(20)), data.T @ data / 4, atol=1e-10)
    assert work(hessian, np.zeros(20), rounds=1) < 5 * data.size  # so the rest is in matrix products


def test_writes_in_eager_forward_mode_copy_nothing():
    a, extra = nd.asarray(0.5), []
    with nd.ForwardAccumulator(a, 1.0) as outer, nd.ForwardAccumulator(a, 1.0) as inner:
        y = nd.ones((50_000, 2)) * a
        before = y.copy()
        for i in range(1, 6):
            tracemalloc.start()
            y[i] = y[i - 1] * a
            y[i, 0] = 3.0
            extra.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert extra[-1] < y.nbytes / 4
    assert inner.jvp(y)[2].tolist() == [0, 0.75] and outer.jvp(inner.jvp(y))[2].tolist() == [0, 3]
    assert inner.jvp(before)[2].tolist() == [1, 1]


def test_a_constant_table_is_built_outside_its_loop():
    def f(n, count):
        table = nd.ones(n)
        return nd.while_loop(lambda x: x[1] < count, lambda x: (x[0] + table[x[1]], x[1] + 1), (0.0, 0))

    small, large = (work(lambda count, n=n: f(n, count), np.array(5), rounds=1000) for n in (1000, 10_000))
    assert large - small <= 20_000


def test_an_odes_outputs_cost_nothing_in_the_steps_between_them():
    def extra(count):
        f = lambda a: nd.integrate.solve_ivp(
            lambda t, y: -a * y, (0, 1), [1.0], t_eval=np.linspace(0, 1, count)
        ).y.sum()
        return work(nd.value_and_grad(f), 1.0, rounds=100)

    assert extra(20_000) - extra(10_000) <= 30 * 10_000
