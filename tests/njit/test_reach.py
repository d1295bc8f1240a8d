"""Constructs and NumPy functions in `@njit` code: the value against Numba's, both modes against finite differences."""

import collections
import math

import numba
import numpy as np
import pytest
from numba import literal_unroll, njit, prange, vectorize
from numba.extending import overload, overload_method, register_jitable
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import nbdiff as nd
from nbdiff.njit.derive import threads
from nbdiff.runtime import cores

X = np.array([0.21, 0.93, 0.64, 0.47, 0.75, 1.18])
Point = collections.namedtuple("Point", "x y")
TABLE = np.array([0.0, 0.5, 2.0])


def softened(x):
    raise NotImplementedError


@overload(softened)
def _softened(x):
    return (lambda x: np.log1p(np.exp(x))) if isinstance(x, numba.types.Array) else lambda x: x * x


@overload_method(numba.types.Array, "energy")
def _energy(a, scale):
    return lambda a, scale: scale * (a * a).sum()


@register_jitable
def scaled(x, by=3.0):
    return x * by


@vectorize
def lazy_ufunc(a, b):
    return a * b if a > b else math.sin(a) - b


@vectorize(["f8(f8)"])
def typed_ufunc(a):
    return a**3


@njit
def total_of(*terms):
    total = 0.0
    for term in terms:
        total += term * term
    return total


@njit
def checked_root(x):
    for _ in range(2):
        if x < 0.5:
            raise ValueError("too small")
    return math.sqrt(x)


@njit
def perhaps(x):
    return x * x if x > 0.5 else None


@njit
def halves(x):
    return x[0] if len(x) == 1 else halves(x[: len(x) // 2]) * math.cos(halves(x[len(x) // 2 :]))


@njit
def doubled(x, n):
    return x if n == 0 else np.sin(doubled(x, n - 1)) * x


def overloads(x):
    return softened(x)[1] * softened(x[0]) + x.energy(x[2]) + scaled(x[3]) * scaled(x[4], by=x[5])


def ufuncs(x):
    return np.sum(lazy_ufunc(x, x[2] + 0.01) * 2 + typed_ufunc(x)) + lazy_ufunc(x[0], x[1])


def inner_functions(x):
    def term(i):
        return x[i] * x[0]

    squares = [v * v for v in x if v > 0.5]
    return term(1) + (lambda y: y * term(2))(x[3]) + sum(squares) + np.array([v**3 for v in x])[4] + max(squares)


def star_arguments(x):
    pair = x[0], x[1]
    return total_of(x[2], *pair) + type(x[3])(0.5) * x[3] + np.array([[1, x[0]], [x[4], 0]]).ravel()[2] * [2, x[5]][1]


def exceptions(x):
    total = 0.0
    for v in x:
        try:
            total += checked_root(v) * v
            total += float(v) / int(v > 0.7)
        except Exception:
            total -= v * v
    return total


def named_tuples(x):
    p = Point(x[0], y=x[1:] * 2)
    a, b, c = x[3:]
    return p.x * p.y[1] + p[0] * (a, b, c)[int(x[5])] + (p.y[:2], x[4:])[int(x[5])][0]


def optionals(x):
    total = 0.0
    for v in x:
        found = perhaps(v)
        if found is not None:
            total += found
    return total


def arrays_without_axes(x):
    cell = np.array(x[0])
    cell[()] *= x[1]
    return cell.item() * np.asarray(x[2])[()] + np.exp(cell)


def recursion(x):
    return halves(x) + doubled(x, 3).sum()


def lists(x):
    items, rows = [x[0]], [x[:2], x[2:4] * 2]
    items.extend(x[1:3])
    items.insert(1, x[4] * x[5])
    items[0] *= items.pop()
    items.reverse()
    rows.append(rows[0] * rows[1])
    rows[1][0] = items[0]
    pairs = [(i, v * v) for i, v in enumerate(items + items[1:])]
    return sum([i * v for i, v in pairs]) + rows[1][0] * rows[-1][1] + sorted(items)[0]


def iterators(x):
    m, total = x.reshape(2, 3), 0.0
    for (i, j), v in np.ndenumerate(m):
        total += v * v * (i + 2 * j)
    for index in np.ndindex(m.shape):
        total *= 1 + m[index] / 9
    for a, b in zip(m.T.flat, x[::-1]):
        total += a * b
        if b < 0.5:
            break
    for k in range(5, -1, -2):
        total = math.sin(total) + x[k]
    return total


def fancy_indices(x):
    m, y = x.reshape(2, 3) * 1, x.copy()
    y[np.array([0, 0, -1])] = x[1:4] ** 2
    y[x > 0.7] *= x[0]
    m[:, np.array([2, 0])] = x[:2]
    return y[np.array([0, 5, 1, 1])].sum() * m[:, np.array([True, False, True])].sum() + np.sum(y[y > 0.2] ** 2)


def overlapping_assignment(x):
    y = x.copy()
    y[1:] = y[:-1]
    y[:2] = x[0], x[5]
    np.multiply(y, x, y)
    np.ascontiguousarray(y[:])[2] *= x[1]
    y.flat[3] = x[4] ** 2
    return np.sum(y * x)


@njit
def by_mode(x, mode="Square"):
    return x * x if mode.lower() == "square" else x


def unrolled_literals(x):
    total = 0.0
    for part in literal_unroll((x[:2], x.reshape(2, 3), x[3:])):
        total += np.sum(part * part)
    return by_mode(total)


@njit
def scale_onwards(y, k, factor):
    y[k] *= factor
    return 0 if k == len(y) - 1 else scale_onwards(y, k + 1, factor)


def only_through_memory(x):
    """No scalar's cotangent enters the reversed loops, which must run all the same."""
    items, y = [0.0], x.copy()
    for v in x:
        items.append(math.sin(v if v > 0.5 else -v))
    for v in x:
        scale_onwards(y, 0, v if v > 0.5 else -v)
    return items[-1] + y.sum()


def rebinding(x):
    u = x
    for _ in range(3):
        new = np.empty_like(u)
        for i in range(len(u)):
            new[i] = u[i - 1] * math.cos(u[i])
        u = new
    return u.sum()


@njit
def spd(x):
    m = x.reshape(2, 3)
    return m @ m.T + np.eye(2)


CONSTRUCTS = [
    overloads, ufuncs, inner_functions, star_arguments, exceptions, named_tuples, optionals, arrays_without_axes,
    recursion, lists, iterators, fancy_indices, overlapping_assignment, unrolled_literals, only_through_memory,
    rebinding,
]  # fmt: skip
FUNCTIONS = {
    "angles": lambda x: np.radians(x) + math.degrees(x[0]) + np.sinc(x) + np.logaddexp2(x, x[1]) + np.fmax(x, 0.5),
    "steps": lambda x: np.divmod(5.3 * x, x[1])[1] * divmod(9 * x[0], x[2])[1] + np.angle(x) + np.imag(x) + x.imag,
    "nan reductions": lambda x: np.nanmean(x) * np.nanstd(x) + np.nansum(x) * np.nanprod(x) + np.nanmax(x),
    "order statistics": lambda x: np.median(x) * np.ptp(x) + np.percentile(x, 30.0) * np.sort(x)[1],
    "convolve": lambda x: np.convolve(x, x[:3])[:4] + np.correlate(x, x[3:]),
    "moves": lambda x: (
        np.roll(np.concatenate((x, TABLE, x[:3] ** 2)), 2).reshape(3, 4)[1:, 1:] * np.triu(np.diag(x[:3]))[:2]
    ),
    "more moves": lambda x: np.stack((x, x * x), axis=1).T.flatten()[3:9] * np.append(x.repeat(2)[:5], x[0]),
    "fills": lambda x: np.full(3, x[0]) * np.linspace(x[1], x[2], 3) + x[:3].astype(np.float64) * np.flip(x)[:3],
    "differences": lambda x: (
        np.diff(x * x)[:3] + np.trapezoid(x, x * x) + np.average(x, weights=x) + np.interp(x[:3], TABLE, x[3:])
    ),
    "products": lambda x: np.outer(x[:3], x[3:])[0] + np.cross(x[:3], x[3:]) + np.trace(np.kron(spd(x), spd(x))),
    "norms": lambda x: np.linalg.norm(x) + np.linalg.norm(x, 3) * np.linalg.norm(x.reshape(2, 3)) + np.vdot(x, x),
    "solve": lambda x: np.linalg.solve(spd(x), x[:2]) + np.linalg.inv(spd(x))[0] * np.linalg.det(spd(x)),
    "cholesky": lambda x: np.linalg.cholesky(spd(x))[1] * np.linalg.slogdet(spd(x))[1],
    "svd": lambda x: np.linalg.norm(x.reshape(2, 3), 2) * np.linalg.cond(spd(x)),
    "lstsq": lambda x: np.linalg.lstsq(x.reshape(3, 2), x[:3] ** 2)[0] * np.linalg.lstsq(x.reshape(3, 2), TABLE)[1],
    "matrix_power": lambda x: np.linalg.matrix_power(spd(x), 3),
    "eigh": lambda x: np.linalg.eigh(spd(x))[1][0] * np.linalg.eigvalsh(spd(x)),
}


def assert_agrees(f, x, *rest, forward=True, second_order=False):
    op, rng = nd.from_numba(f), np.random.default_rng(0)
    expected, direction = f(x.copy(), *rest), rng.normal(size=x.shape)
    weights = rng.normal(size=np.shape(expected))
    slope = np.sum(weights * (f(x + 1e-6 * direction, *rest) - f(x - 1e-6 * direction, *rest))) / 2e-6
    loss = lambda x: nd.sum(weights * op(x, *rest))
    value, gradient = nd.value_and_grad(loss)(x)
    assert_allclose(value, np.sum(weights * expected), 1e-11)
    assert_allclose(np.sum(gradient.numpy() * direction), slope, 1e-6, 1e-8)
    if forward:
        assert_allclose(nd.jvp(loss, (x,), (direction,))[1], slope, 1e-6, 1e-8)
    if second_order:
        nd.check_gradients(loss, (x,), order=2)


@pytest.mark.parametrize("f", CONSTRUCTS, ids=lambda f: f.__name__)
def test_constructs(f):
    assert_agrees(njit(f), X, second_order=f in (recursion, rebinding))


def test_an_index_with_two_axes():
    f = njit(lambda x: x[np.array([[0, 5], [1, 1]])] ** 2)
    try:
        f(X)
    except numba.TypingError:
        pytest.skip("older versions of Numba cannot compile it")
    assert_agrees(f, X)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_functions(name):
    assert_agrees(njit(FUNCTIONS[name]), X, forward=False)


def test_second_derivatives_of_linear_algebra():
    assert_agrees(njit(lambda x: np.tanh(x.reshape(2, 3) @ x[:3])), X, second_order=True)


def pairs(x):
    total, most = 0.0, np.empty(len(x))
    for i in prange(len(x)):
        most[i] = x[i] * x[0]
        inner = 0.0
        for j in prange(i):
            inner += x[i] * x[j]
        total -= math.sin(inner / 9)
    return total + np.sum(most * x)


def diffusion(x):
    now, new = np.outer(x, x), np.zeros((len(x), len(x)))
    for _ in range(3):
        for i in prange(1, len(x) - 1):
            row = new[i]
            for j in range(1, len(x) - 1):
                row[j] = now[i - 1, j] * now[i + 1, j] + x[j] * now[i, j - 1]
        now, new = new, now
    return now.sum()


def flat_indices(x):
    n, pairs = len(x), np.zeros(2 * len(x) ** 2)
    for i in prange(n):
        for j in range(n):
            pairs[2 * (i * n + j)] = x[i] * x[j]
            pairs[2 * (i * n + j) + 1] = math.sin(x[i - 1] * x[j])
    return np.sum(pairs * pairs[::-1])


def shared_rows(x):
    total, windows, same = 0.0, sliding_window_view(x, 3), np.broadcast_to(x, (len(x), len(x)))
    for i in prange(len(x) - 2):
        for j in range(len(x)):
            total += math.sin(windows[i, j % 3] * same[i, j])
    return total


@njit
def overwritten_operand(x, i):
    v = x * x[i]
    product = np.dot(v, v)
    v[0] = product
    return np.sum(v * x)


def products(x):
    total = 0.0
    for i in prange(len(x)):
        total += overwritten_operand(x, i) / 1e3
    return total


def other_reductions(x):
    product, sums = 1.0, np.zeros(2)
    for i in prange(len(x)):
        product *= 1 + x[i] / 50
        sums += x[:2] * x[i]
    return product * sums[1]


def overlapping_rows(x):
    n, out = len(x), np.zeros(len(x) ** 2 + 1)
    for i in prange(n):
        for j in range(n + 1):
            out[i * n + j] = x[i] * j
    return out.sum()


@pytest.mark.parametrize(("f", "loops"), [(pairs, 2), (flat_indices, 2), (overlapping_rows, 0)])
def test_prange_is_parallel_both_ways_where_that_is_safe(f, loops, monkeypatch):
    found = []
    as_tasks = threads._as_tasks
    monkeypatch.setattr(threads, "_as_tasks", lambda *args: found.append(as_tasks(*args)))
    monkeypatch.setattr("nbdiff.runtime.native.cached", lambda key, build: build())
    nd.grad(njit(f, parallel=True))(X)
    assert len(found) == loops


@pytest.mark.parametrize("f", [pairs, diffusion, flat_indices, shared_rows, products, other_reductions])
def test_prange_gives_the_same_bits_on_any_number_of_threads(f):
    f, x = njit(f, parallel=True), np.random.default_rng(0).uniform(0.2, 0.8, 70)
    assert_agrees(f, x)
    gradient = nd.grad(f)(x).numpy()
    cores.limit_threads(1)
    try:
        assert np.array_equal(nd.grad(f)(x), gradient)
    finally:
        cores.limit_threads(cores.MAX_THREADS)


def test_a_callee_may_belong_to_no_module():
    exec("def square(x): return x * x", namespace := {})
    square = njit(namespace["square"])
    assert nd.grad(njit(lambda x: square(x)))(2.0) == 4


def test_changing_part_of_a_filled_ndarray_warns():
    @njit
    def fill(x, out):
        out[:] = 2 * x
        return 0.0

    def f(x):
        nd.from_numba(fill)(x, out := np.zeros(2))
        out[0] = 0.0
        return np.sum(out * x)

    with pytest.warns(UserWarning) as caught:
        nd.grad(f)(np.array([1.0, 3.0]))
    assert any("none of it has a derivative" in str(x.message) for x in caught)


def test_what_raises_just_before_a_try_is_not_caught():
    @njit
    def f(x):
        root = checked_root(x)
        try:
            return root * checked_root(x - 1)
        except Exception:
            return x

    assert nd.grad(f)(0.9) == 1
    with pytest.raises(ValueError):
        nd.grad(f)(-1.0)
