"""NumPy code as people write it, against its own values and finite differences."""

import abc
import cmath
import contextlib
import copy
import dataclasses
import functools
import math
import pickle
import threading
import traceback

import numba
import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.signal
import scipy.sparse.linalg
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import distance

import nbdiff as nd

X = np.array([0.3, -0.7, 1.2, 0.5])
TABLE = np.arange(12.0).reshape(3, 4) / 5
CASES = {}


def case(f):
    return CASES.setdefault(f.__name__, f)


@case
def conversions(x):
    assert isinstance(x, np.ndarray) and type(x) is np.ndarray and not np.isscalar(x) and x.flags.c_contiguous
    assert isinstance(x[0], float) and np.isscalar(x[0]) and not hasattr(x[0], "__len__")
    a, b, *rest = np.asarray(x, dtype=float).tolist()
    return np.array([[a, float(b)], [1, x.item(2)]]) @ np.ascontiguousarray(rest) + np.sum([a, b]) + np.r_[x[:1], 2]


@case
def scalars(x):
    z = cmath.exp(complex(x[0], x[1]))
    total = math.fsum(math.sin(y) for y in x) + max(y * y for y in x) + min(x[0], 1.0) + math.hypot(*x)
    return total + math.log(x[2], 3) * math.gamma(x[3]) + math.floor(x[2]) * z.imag + round(x[2]) + int(x[2])


@case
def filled_arrays(x):
    out, scaled, matrix = np.zeros(4), np.exp(TABLE), np.eye(3, order="F")
    tail, backwards, column = out[1:], scaled.T[::-1], matrix[:, 1]
    for i in range(3):
        tail[i] = x[i] * out[i] + 1
    out += x
    scaled[1, ::2] *= x[:2]
    matrix.flat[::4] += x[:3]
    np.multiply(matrix, x[0], out=matrix)
    parts = [out, column, backwards.ravel()]
    return np.concatenate(parts) ** 2


@case
def changed_in_a_loop(x):
    a, b = np.arange(4.0), np.ones(4)
    for i, old in enumerate(a):
        a[i] = old * x[i]
    for old in b:
        b[-1] += old * x[0]
    return a + b + copy.deepcopy(x)


def fill(target, values):
    target[:] = values**2


@case
def filled_by_callees(x):
    a, b, c, d = np.empty(4), np.ones(4), np.zeros_like(x), np.zeros(2, complex)
    fill(a[::-1], x)
    np.place(b, TABLE[0] > 0.3, x)
    np.copyto(c, x, where=x > 0)
    np.add.at(c, [0, 0], x[:2])
    part = d.imag
    d[:] = x[:2] * (1 + 2j)
    return a + b * c + part.sum() + TABLE.dot(x).sum()


@case
def own_argument(x):
    x -= x.mean()
    x[0] = x[1] ** 2
    return x * x


@case
def masks_and_branches(x):
    if np.any(np.isnan(x)):
        raise ValueError("not a number")
    y = np.zeros(len(x))
    y[x > 0] = np.log(x[x > 0])
    while y[0] < 3:
        y = y + x**2 + 1
    return y * TABLE[np.argmax(x) % 3] if x[0] > x[1] else -y


class Shape(abc.ABC):
    def __init__(self, size):
        self.size = size

    @property
    def size(self):
        return math.exp(self._log_size)

    @size.setter
    def size(self, value):
        self._log_size = math.log(value)

    @abc.abstractmethod
    def area(self):
        return self.size**2

    def __add__(self, other):
        return type(self)(math.sqrt(self.area() + other.area()))

    def __getitem__(self, power):
        return math.pow(self.size, power)

    def __call__(self, *, times):
        return times * float(self.size)


class Disc(Shape):
    def area(self):
        return math.pi * math.fabs(super().area())


@dataclasses.dataclass
class Point:
    position: object

    def __post_init__(self):
        self.position = np.asarray(self.position)

    @functools.cached_property
    def length(self):
        return math.sqrt(self.position @ self.position)

    @classmethod
    def doubled(cls, x):
        return cls([2 * y for y in x])


@case
def objects(x):
    disc = Disc(x[0]) + Disc(x[2])
    return disc[3] + disc(times=2) + Point.doubled(x).length


def decorated(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        with contextlib.suppress(KeyError), np.errstate(all="ignore"):
            return f(*map(np.asarray, args), **kwargs)

    return wrapper


@case
def functions_as_values(x):
    scale = x[0]

    @decorated
    @functools.cache
    def inner(y, shift=0.0):
        return math.tanh(y * scale + shift)

    def generated():
        yield from (math.cos(y) for y in x)

    ordered = sorted(x, key=lambda y: math.fabs(y))
    table = {i: functools.partial(inner, shift=y) for i, y in enumerate(ordered)}
    first = functools.reduce(lambda a, b: math.atan2(a, b), map(math.exp, x))
    return first + sum(generated()) + eval("scale * 2") + np.vectorize(lambda y: math.erf(y))(x) * len(table)


@numba.njit
def squares_into(out, x):
    for i in range(len(x)):
        out[i] = x[i] ** 2 * x[0]


@case
def numba_kernels(x):
    out = np.empty(len(x))
    squares_into(out, np.ascontiguousarray(x, dtype=np.float64))
    return np.cumsum(out)


@case
def numpy_in_python(x):
    windows = np.lib.stride_tricks.sliding_window_view(x, 2)
    return np.polyfit(np.arange(4), x, 2) + np.apply_along_axis(np.prod, 1, windows) + np.polynomial.Polynomial(x)(0.3)


@case
def scipy_functions(x):
    a = scipy.linalg.toeplitz(x) + 4 * np.eye(4)
    solved = scipy.linalg.solve(a + np.tril(a, -1), x, assume_a="pos") + scipy.linalg.cho_solve(
        scipy.linalg.cho_factor(a), x
    )
    smooth = scipy.ndimage.gaussian_filter1d(x, 1.0) + scipy.signal.sosfilt([[1, 0.5, 0.2, 1, 0.1, 0.3]], x)
    spread = distance.squareform(distance.pdist(x[:, None] * TABLE.T))[0] + distance.cdist([x], TABLE, "cosine").sum()
    return solved + smooth + spread + scipy.optimize.rosen(x) + scipy.special.logsumexp(x)


@case
def distributions(x):
    frozen = scipy.stats.gamma(x[2], scale=x[3])
    return frozen.logsf(TABLE[1]) + scipy.stats.gumbel_r.logpdf(x, x[0]) + scipy.stats.entropy(x**2)


@case
def scipys_short_ufuncs(x):
    one = [getattr(scipy.special, name)(x**2) for name in "exp10 cosm1 sindg cosdg exprel loggamma log1p cbrt".split()]
    two = [getattr(scipy.special, name)(x**2 + 1, x**2) for name in "boxcox boxcox1p huber pseudo_huber binom".split()]
    tails = [getattr(scipy.special, name)(x + 3, x**2) for name in ("stdtr", "chdtr", "chdtrc")]
    return np.array([*one, *two, *tails, scipy.special.fdtr(3, x + 4, x**2), 2 * scipy.special.fdtrc(3, x + 4, x**2)])


def differences(f, x):
    return np.stack([(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(len(x))], -1)


@pytest.mark.parametrize("f", CASES.values(), ids=CASES)
def test_values_and_derivatives(mode, f):
    followed, expected = nd.from_python(f), differences(f, X)
    assert_allclose(mode(followed)(nd.asarray(X)), f(X.copy()), 1e-12)
    assert_allclose(followed(X.copy()), f(X.copy()), 0)
    assert_allclose(mode(nd.grad(lambda x: followed(x).sum()))(X), expected.reshape(-1, 4).sum(0), 1e-6, 1e-7)
    assert_allclose(mode(lambda x: nd.jvp(followed, (x,), (X,))[1])(X), expected @ X, 1e-6, 1e-7)


def test_batches_loops_modules_and_second_derivatives():
    class Layer(nd.nn.Module):
        def call(self, x):
            return np.array([math.sin(y) for y in x])

    f, rows = nd.from_python(filled_arrays), np.stack([X, 2 * X])
    assert_allclose(nd.vmap(f)(rows), [filled_arrays(row) for row in rows])
    nd.check_gradients(nd.from_python(objects), (X,), order=2)
    looped = nd.from_python(lambda x: nd.scan(lambda y, _: (nd.nn.Sequential(Layer())(y), None), x, length=2)[0])
    assert_allclose(nd.jit(nd.jacobian(looped))(X), np.diag(np.cos(np.sin(X)) * np.cos(X)))
    assert_allclose(nd.from_python(lambda x: nd.grad(math.exp)(x) + nd.grad(lambda y: math.exp(y))(x))(1.0), 2 * math.e)


def test_each_branch_gets_a_trace_of_its_own():
    def ramp(x):
        traces.append(None)
        return 0.0 if x < 0 else math.exp(x)

    traces, slope = [], nd.jit(nd.grad(nd.from_python(ramp)))
    assert [slope(x).item() for x in (-1.0, 0.0, -2.0, 0.0)] == [0, 1, 0, 1]
    assert len(traces) == 2
    compiled = nd.jit(nd.from_python(ramp))
    assert [nd.grad(compiled)(x).item() for x in (-1.0, 0.0)] == [0, 1]
    with pytest.raises(nd.TracingError, match=r"(?s)examples of vmap.*test_from_python\.py"):
        nd.vmap(nd.from_python(ramp))(np.array([1.0, -1.0]))
    with pytest.raises(nd.TracingError, match="unknown while tracing"):
        nd.jit(lambda x: nd.scan(lambda y, _: (nd.from_python(ramp)(y), None), x, length=2))(1.0)


def test_a_check_of_the_arguments_still_raises_under_jit():
    f = nd.jit(nd.from_python(masks_and_branches))
    f(X)
    with pytest.raises(ValueError, match="not a number"):
        f(X * np.nan)


def test_compiled_code_is_named_with_the_line():
    def spectrum(x):
        return scipy.special.struve(0, x)

    with pytest.raises(TypeError, match=rf"cannot enter .*struve.*:{spectrum.__code__.co_firstlineno + 1}\b"):
        nd.grad(nd.from_python(spectrum))(1.0)
    assert nd.from_python(spectrum)(nd.asarray(1.0)) == spectrum(1.0)


def test_tracebacks_show_the_users_lines_and_errors_point_here():
    def fails(x):
        return math.log(x - 2)

    with pytest.raises(ValueError) as caught:
        nd.grad(nd.from_python(fails))(1.0)
    assert "return math.log(x - 2)" in [frame.line for frame in traceback.extract_tb(caught.tb)]
    for f in fails, np.asarray, scipy.special.dawsn:
        with pytest.raises(TypeError, match="from_python"):
            nd.grad(f)(3.0)


def test_no_source_is_needed_and_nothing_is_patched():
    namespace, seen = {"np": np, "look": lambda: seen.append(np.asarray), "threading": threading}, []
    exec("def f(x):\n t = threading.Thread(target=look); t.start(); t.join()\n return np.asarray(x) ** 2", namespace)
    code = namespace["f"].__code__
    assert nd.grad(nd.from_python(namespace["f"]))(3.0) == 6
    assert seen == [np.asarray] and namespace["f"].__code__ is code
    assert_allclose(pickle.loads(pickle.dumps(nd.from_python(objects)))(X), objects(X))


def test_an_array_that_outlives_the_call_keeps_real_values():
    work = np.ones(4)

    def f(x):
        work[:2] = x[:2] ** 2
        return work.sum()

    with pytest.warns(UserWarning, match="no derivative"):
        assert_allclose(nd.grad(nd.from_python(f))(X), [0.6, -1.4, 0, 0])
    assert_array_equal(work, [*X[:2] ** 2, 1, 1])
    with pytest.warns(UserWarning, match="outlives"):
        assert_allclose(nd.jit(nd.from_python(f))(2 * X), 2 + 4 * X[:2] @ X[:2])
    assert_array_equal(work, [*X[:2] ** 2, 1, 1])


def test_a_write_to_an_argument_reaches_the_code_that_follows():
    def loss(x):
        nd.from_python(fill)(x, x)
        return x.sum()

    assert_allclose(nd.grad(loss)(X), 2 * X)


def test_python_floats_do_not_widen_single_precision():
    f = lambda x: x * math.exp(x[0]) * float(x[1])
    assert nd.vjp(nd.from_python(f), X.astype("f4"))[0].dtype == f(X.astype("f4")).dtype == np.float32


def test_a_returned_object_keeps_the_derivatives_of_its_arrays(recwarn):
    class Grid:
        def __init__(self, x):
            self.cells = np.zeros(4)
            self.cells[1:] = x[1:] ** 2

    assert_allclose(nd.grad(lambda x: nd.from_python(Grid)(x).cells.sum())(X), [0, *2 * X[1:]])
    assert not recwarn


def test_a_refusal_cannot_be_swallowed():
    def forgiving(x):
        try:
            return scipy.special.struve(0, x)
        except Exception:
            return 1e10

    with pytest.raises(TypeError, match="struve"):
        nd.grad(nd.from_python(forgiving))(1.0)


def test_compiled_code_that_has_kept_an_ndarray_is_noticed():
    state = np.zeros(2)
    read = memoryview(state).tolist  # as a Cython object holds its views

    def f(x):
        state[:] = x
        return sum(read())

    with pytest.raises(TypeError, match="compiled code"), pytest.warns(UserWarning, match="outlives"):
        nd.grad(nd.from_python(f))(np.ones(2))


@pytest.mark.parametrize("solver", ["spsolve", "cg"])
def test_scipys_sparse_solvers_become_ours(mode, solver):
    from scipy.sparse import diags_array, linalg

    def f(k):
        matrix = diags_array([-k[1:], 3 * k, -k[1:]], offsets=[-1, 0, 1], format="csr")
        return np.sum(linalg.spsolve(matrix, np.ones(3)) if solver == "spsolve" else linalg.cg(matrix, np.ones(3))[0])

    k = np.array([1.0, 1.5, 2.0])
    assert_allclose(mode(nd.grad(nd.from_python(f)))(k), [(f(k + d) - f(k - d)) / 2e-6 for d in 1e-6 * np.eye(3)], 1e-6)


def test_following_scipys_ode_solver_points_to_ours():
    from scipy.integrate import solve_ivp

    f = nd.from_python(lambda y0: solve_ivp(lambda t, y: -y, (0, 1), y0).y[0, -1])
    with pytest.warns(UserWarning, match=r"nd\.integrate"):
        assert_allclose(nd.grad(f)(np.ones(1)), np.exp(-1), rtol=1e-2)


def written_through(convert):
    def f(x):
        a = np.outer(x, x + 1)
        convert(a)[0, 1] = 0.0
        return a.sum()

    return f


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.compress([True, False, True]).sum(),
        lambda x: (scipy.sparse.linalg.spsolve(scipy.sparse.eye_array(3, format="csr"), x[:, None]) * x).sum(),
        lambda x: np.lib.stride_tricks.as_strided(x[::2], shape=(2,)).prod(),
        lambda x: (np.vectorize(lambda v: v * 1.5, otypes=[int])(x) * x).sum(),
        *(written_through(lambda a, g=g: g(a.T)) for g in (np.ascontiguousarray, np.asfortranarray)),
        *(written_through(lambda a, flags=flags: np.require(a, requirements=flags)) for flags in ("C", "F")),
    ],
)
def test_stand_ins_keep_the_corners_of_their_originals(f):
    x = np.array([1.1, 2.3, 3.7])
    value, gradient = nd.value_and_grad(nd.from_python(f))(x)
    assert_allclose(value, f(x))
    assert_allclose(gradient, [(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(3)], atol=1e-6)
