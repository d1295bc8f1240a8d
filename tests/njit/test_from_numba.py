import importlib.util
import inspect
import itertools
import math
import os
import pickle
import random

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from benchmarks import njit_models
from support import loop_programs

MODELS = njit_models.models()


def slope(f, x, direction, *rest, step=1e-6):
    return (f(x + step * direction, *rest) - f(x - step * direction, *rest)) / (2 * step)


def random_like(x):
    return np.random.default_rng(1).normal(size=np.shape(x))


def assert_both_modes(f, x, *rest, step=1e-6):
    direction, before = random_like(x), x.copy()
    value, gradient = nd.value_and_grad(f)(x, *rest)
    tangent = nd.jvp(lambda x: nd.from_numba(f)(x.copy(), *rest), (x,), (direction,))[1]
    assert_array_equal(x, before)
    assert_allclose(value, f(before, *rest), rtol=1e-11, atol=1e-13)
    expected = slope(f, x, direction, *rest, step=step)
    assert_allclose([np.sum(gradient.numpy() * direction), tangent], expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_with_finite_differences_in_both_modes(name):
    assert_both_modes(*MODELS[name], step=1e-7)


@pytest.mark.parametrize("name", ["garch", "lennard_jones"])
def test_hessian_vector_products(name):
    f, x, *rest = MODELS[name]
    expected = slope(lambda *args: nd.grad(f)(*args).numpy(), x, random_like(x), *rest, step=1e-8)
    assert_allclose(nd.hvp(f)(x, random_like(x), *rest), expected, rtol=1e-4, atol=1e-3)


@njit
def rotate(x, angle, out):
    out[0] = x[0] * math.cos(angle) - x[1] * math.sin(angle)
    out[1:] += x[1:] ** 2 * angle
    return np.exp(out) * x, angle * x[0]


def test_all_four_second_order_mixes_with_several_results_and_an_output_argument():
    def f(x, angle):
        out = nd.ones(2) * angle
        return nd.from_numba(rotate)(x, angle, out), out

    nd.check_gradients(f, (np.array([0.3, 0.7]), 0.4), order=2)


@njit
def cube(x):
    return x * x * x


def test_a_third_derivative_raises(mode):
    assert_allclose(mode(nd.grad(nd.grad(cube)))(2.0), 12)
    with pytest.raises(nd.GradientError, match="beyond the second"):
        mode(nd.grad(nd.grad(nd.grad(cube))))(2.0)


def test_it_is_an_op_like_any_other():
    x, variable = np.array([1.0, 2.0]), nd.Variable(np.float32(2))
    with nd.GradientTape() as tape:
        y = 2 * nd.from_numba(cube)(variable)
    gradient = tape.gradient(y, variable)
    assert (gradient.item(), gradient.dtype) == (24, np.float32)
    assert_allclose(nd.jit(cube)(x), x**3)
    nd.check_gradients(cube, (2.0,), order=1)
    assert_allclose(nd.vmap(nd.grad(cube))(x), 3 * x**2)
    assert_allclose(nd.jacobian(cube)(x), np.diag(3 * x**2))
    assert_allclose(nd.grad(nd.jit(cube))(2.0), 12)
    assert_allclose(pickle.loads(pickle.dumps(nd.from_numba(cube)))(2.0), 8)
    compiled = nd.to_numba(nd.grad(cube), 0.0)
    assert njit(lambda: compiled(3.0))() == 27


def test_an_output_argument_is_filled():
    f, params, returns, _ = MODELS["garch"]
    expected, filled, scratch = np.empty(5000), np.empty(5000), np.empty(5000)
    f(params, returns, expected)
    gradient = nd.grad(f)(params, returns, filled)
    assert_allclose(filled, expected)
    with pytest.warns(UserWarning, match="`variances` does not reach"):
        assert_allclose(nd.jit(nd.grad(f))(params, returns, scratch), gradient)


@njit
def square_into(x, out):
    for i in range(len(x)):
        out[i] = x[i] * x[i]


@njit
def doubles_into(x, out):
    out[0] = 2 * x
    return x


@pytest.mark.parametrize("make", [np.zeros, nd.zeros])
def test_an_output_argument_that_jit_cannot_fill_warns(make):
    op, out = nd.from_numba(doubles_into), make(1)
    for call in lambda: nd.jit(op)(1.0, out), lambda: nd.jit(lambda x: op(x, out))(1.0):
        with pytest.warns(UserWarning, match="`out` does not reach"):
            call()


@pytest.mark.filterwarnings("error")
def test_jit_fills_a_variable_and_takes_its_own_scratch_space():
    op, out = nd.from_numba(doubles_into), nd.Variable([0.0])
    nd.jit(op)(3.0, out)
    assert out.item() == 6
    assert nd.jit(lambda x: op(x, nd.zeros(1)))(3.0) == 3


def test_a_result_that_would_land_in_an_ndarray_raises():
    def total(x, out):
        nd.from_numba(square_into)(x, out)
        return nd.sum(out)

    assert_allclose(nd.grad(lambda x: total(x, nd.zeros(2)))(np.array([1.0, 2.0])), [2, 4])
    with pytest.raises(TypeError, match=r"nd\.zeros"):
        nd.grad(total)(np.ones(2), np.zeros(2))
    with pytest.raises(ValueError, match="shares memory"):
        nd.grad(lambda x: total(x, x))(np.ones(2))


@njit
def power(x, n):
    return 1.0 if n == 0 else x * power(x, n - 1)


@njit
def statements(x, order, pair, scale=2.0):
    low, high = pair
    work, total, count = np.zeros((2, len(x))), 0, 0
    row = work[1]
    for i, k in enumerate(order):
        if i == 3:
            break
        row[i] = x[k] if x[k] > low else -x[k] * high
        count += k // 2
    a, b = x[0], x[1]
    a, b = b, a * b
    row *= scale
    work[0, ::2] = x[::2] / (1 + abs(a))
    while total < 5 and count:
        total += 2 + np.tanh(b) % 0.3
    return sum(x, total) + work.sum() + max(a, b, 0.1) + float(int(x[2] * 3)) * x[2] + power(x[3], 3) + np.floor(x[0])


@njit
def arrays(x):
    m = x.reshape(2, 3)
    square = m @ m.T + np.eye(2)
    parts = (
        np.sum(m, axis=0) * np.where(m[0] > 0.5, m[1], 1.0) + np.cumsum(x)[3:] + np.concatenate((x[:1], np.diff(m[1])))
    )
    first = np.linalg.solve(square, m[:, 0].copy()) + np.diag(np.linalg.cholesky(square)) + m.sum(axis=1)
    second = np.linalg.slogdet(square)[1] + np.trace(np.outer(x, x)) + np.linalg.norm(x) + x.std() + np.prod(x)
    return (
        np.dot(first, first)
        + second
        + parts.max()
        + np.mean(np.clip(x, 0.3, 0.8))
        + np.sum(np.sum(x.reshape(1, 2, 3), axis=1) ** 2)
    )


@njit
def curves(x):
    grid = np.linspace(0, x[2], 3)
    return (
        np.interp(0.5, grid, x) + np.clip(x, 0.0, None)[1] + np.cumprod(x)[2] + np.cross(x, grid)[0] + math.gamma(x[1])
    )


def test_more_array_functions():
    x = np.array([0.3, -0.7, 0.9])
    expected = [slope(curves.py_func, x, direction) for direction in np.eye(3)]
    assert_allclose(nd.grad(curves)(x), expected, rtol=1e-7)


def test_statements():
    assert_both_modes(statements, np.array([0.3, 0.8, 0.45, -0.6]), np.array([3, 1, 2, 0]), (0.0, 1.5))


def test_array_functions():
    assert_both_modes(arrays, np.array([0.2, 0.9, 0.6, 0.4, 0.7, 1.1]))


@njit
def distance(x):
    return math.sqrt(x[0] * x[0] + x[1] * x[1]) + max(x[0], x[1])


def test_kinks_follow_the_conventions():
    assert_array_equal(nd.grad(distance)(np.zeros(2)), [0.5, 0.5])


@pytest.mark.parametrize("form", [list, np.float32, lambda x: x.astype(">f8"), lambda x: np.repeat(x, 2)[::2]])
def test_arrays_in_any_form(form):
    assert_allclose(nd.grad(distance)(nd.asarray(form(np.array([3.0, 4.0])))), [0.6, 1.8], rtol=1e-6)
    assert_allclose(nd.from_numba(distance)(form(np.array([3.0, 4.0]))), 9)


def test_an_index_out_of_range_raises():
    with pytest.raises(IndexError):
        nd.grad(distance)(np.ones(1))


@njit
def element(x, i):
    return x[i]


@njit
def looks_up(x, i, j):
    return element(x[0], i) + x.flat[j]


def test_bounds_are_checked_in_helpers_and_in_flat():
    x = np.arange(4.0).reshape(2, 2)
    assert nd.from_numba(looks_up)(x, 1, -2) == 3
    assert_array_equal(nd.grad(looks_up)(x, 1, -2), [[0, 1], [1, 0]])
    for f, indices in itertools.product([nd.from_numba(looks_up), nd.grad(looks_up)], [(2, 0), (0, 4), (0, -5)]):
        with pytest.raises(IndexError):
            f(x, *indices)


@njit
def writes_slyly(a, b, c):
    a.flat[0] = 1
    np.ascontiguousarray(b)[0] = 1
    np.fill_diagonal(c, 1.0)


def test_no_write_changes_a_value_that_others_hold():
    arguments = nd.zeros(1), nd.zeros(1), nd.zeros((1, 1))
    before = [x.numpy() for x in arguments]
    nd.from_numba(writes_slyly)(*arguments)
    assert [x.item() for x in (*before, *arguments)] == [0, 0, 0, 1, 1, 1]


@njit
def decay(y, rate):
    return -rate * y


@njit
def euler(rate, y, derivative, method="euler"):
    for _ in range(2):
        y = y + derivative(y, rate) if method == "euler" else y
    return y[0]


def test_a_constant_start_and_arguments_that_are_functions_or_strings():
    assert_allclose(nd.value_and_grad(euler)(0.25, np.array([2.0]), decay), [2 * 0.75**2, -4 * 0.75])


def test_signatures_convert_as_in_numba():
    reciprocal = njit("f8(f8)")(_reciprocal)
    truncated = njit("i8(f8[:])")(_first)

    @njit(fastmath=True)
    def f(x, n):
        return x[0] * (reciprocal(n) + truncated(x))

    x = np.array([2.5])
    x.flags.writeable = False  # which the signature alone would refuse
    assert_allclose(nd.from_numba(f)(x, 4), 2.5 * 2.25)
    assert_allclose(nd.grad(f)(x, 4), [2.25])


def _reciprocal(x):
    return x**-1


def _first(x):
    return x[0]


@njit
def bumped(counter):
    counter[0] += 1
    return counter[0] - 1


@njit
def has_effects(x):
    counter, totals = np.zeros(1, np.int64), [0.0] * 3
    totals[bumped(counter)] += x
    return totals[0] * (counter[0] + bumped(counter) + counter[0]), x > 0


def test_calls_with_effects_run_once_and_in_order():
    (value, flag), gradient = nd.value_and_grad(has_effects, has_aux=True)(0.5)
    assert (value, flag, gradient) == (2, True, 4)


@njit
def noisy(x, seed):
    np.random.seed(seed)
    return x * np.random.rand(), 1.0


def test_seeded_draws_repeat():
    assert_allclose(nd.grad(lambda x: nd.from_numba(noisy)(x, 3)[0])(2.0), np.random.RandomState(3).rand())


@njit
def steps(duration):
    return np.zeros(int(duration))


def test_the_shape_of_a_result_may_depend_on_a_float():
    op = nd.from_numba(steps)
    assert [op(2.5).shape, op(3.5).shape, nd.jit(lambda: op(4.5))().shape] == [(2,), (3,), (4,)]
    compiled = nd.jit(op)
    assert compiled(5.5).shape == (5,)
    with pytest.raises(ValueError, match="shape"):
        compiled(6.5)


@njit
def partial_sums(ratios):
    terms = [1.0]
    while terms[-1] > 1e-3:  # which never ends for ratios of 1
        terms.append(terms[-1] * ratios[0])
    return np.cumsum(np.array(terms))


def test_a_function_never_runs_on_invented_inputs():
    op, ratios = nd.from_numba(partial_sums), np.full((3, 1), 0.5)
    expected = partial_sums(ratios[0])
    assert_allclose(nd.jit(lambda x: op(x / 2))(2 * ratios[0]), expected)
    assert_allclose(nd.jit(nd.vmap(op))(ratios), [expected] * 3)
    assert_allclose(nd.jit(lambda x: nd.scan(lambda _, row: (None, op(row)), None, x)[1])(ratios), [expected] * 3)
    assert_allclose(nd.jit(nd.register_op("user_partial_sums", partial_sums))(ratios[0]), expected)


@njit
def eigenvalues(x):
    return np.linalg.eigvals(np.diag(x))[0].real


@njit
def reads_bits(x):
    return x[0] * x.view(np.int64)[0]


@njit
def draws(x):
    return x[0] * random.random()


@pytest.mark.parametrize(
    ("f", "what"),
    [
        (eigenvalues, "eigvals"),
        (reads_bits, "view"),
        (draws, "random.seed"),
    ],
)
def test_what_cannot_be_handled_raises_with_its_line(f, what):
    line = inspect.getsourcelines(f.py_func)[1] + 2
    with pytest.raises(nd.GradientError, match=f"(?:{what}).*test_from_numba.py:{line}"):
        nd.grad(f)(np.ones(2))


_numbers = itertools.count()


def imported(path):
    spec = importlib.util.spec_from_file_location(f"program{next(_numbers)}", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_file_that_was_edited_after_its_import_does_not_mislead(tmp_path):
    path, text = tmp_path / "edited.py", "import numba\n@numba.njit\ndef f(x):\n return x {} 2\n"
    path.write_text(text.format("*"))
    f = imported(path).f
    path.write_text(text.format("**"))
    assert nd.grad(f)(3.0) == 2


def test_the_users_module_is_left_alone():
    before = dict(vars(njit_models))
    nd.grad(njit_models.newton)(np.ones(2), 0.5)
    assert vars(njit_models) == before


@pytest.mark.parametrize("seed", range(int(os.environ.get("NBDIFF_TEST_LOOPS", 4))))
def test_random_loop_programs(seed):
    if not loop_programs.check(seed):
        pytest.skip("the input is too close to a kink")


@njit
def bisect(a):
    low, high = 0.0, 10.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if middle * middle > a else (middle, high)
    return low


def test_a_result_that_only_branches_reach_warns():
    with pytest.warns(UserWarning, match="custom_root"):
        assert nd.grad(bisect)(4.0) == 0


def test_an_ndarray_that_is_filled_keeps_its_derivative_in_ops():
    def f(x, part):
        with pytest.warns(UserWarning, match="NumPy alone"):
            nd.from_numba(doubles_into)(x, out := np.zeros(1))
        return np.sum(part(out) * x)

    assert nd.grad(f)(3.0, lambda out: out) == 12
    with pytest.raises(nd.GradientError, match="view"):
        nd.grad(f)(3.0, lambda out: out[:1])


def test_a_tensor_is_an_array_to_numba_unless_it_is_tracked():
    assert_array_equal(cube(nd.asarray([1.0, 2.0])), [1, 8])
    assert element(nd.Variable([1.0, 2.0]), 1) == 2
    for transform in nd.grad, nd.jit:
        with pytest.raises(nd.TracingError, match=r"nd\.from_numba"):
            transform(lambda x: element(x, 0))(np.ones(2))


@njit
def nested(x, n):
    return x if n == 0 else math.sin(nested(x, n - 1))


def test_recursion_that_would_overflow_the_stack_raises():
    assert_allclose(nd.grad(nested)(0.5, 2), math.cos(0.5) * math.cos(math.sin(0.5)))
    with pytest.raises(RecursionError):
        nd.grad(nested)(0.5, 10**8)


@njit
def keeps_numbas_semantics(x, data):
    a, items, best = x.copy(), [x[0]], -np.inf
    a[1:] += a[:-1]  # which Numba runs in order, unlike NumPy
    same = items
    items += [x[1]]
    np.asarray(a, np.float32)[0] = 0
    for value in data:
        best = max(best, value * x[2])
    return a[0] * a[-1] + sum(same) * best + x[0] * (data[0] == np.float32(0.1))


def test_the_function_is_the_one_that_numba_runs():
    assert_both_modes(keeps_numbas_semantics, np.array([1.0, 2.0, 4.0]), np.array([0.1, np.nan, 2.0], "f4"))
