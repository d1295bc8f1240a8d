"""The elementary functions against mpmath over their whole range, and against NumPy at special values."""

import mpmath
import numpy as np
import pytest
import scipy.special

import nbdiff as nd
from nbdiff.compiler.cpu.front_end import scalar_code
from nbdiff.core.tracer import trace


def evaluate(name, *arrays):
    return nd.registry[name](*arrays).numpy()


MAX_ULP = 4
EXPONENTIAL = ["exp", "exp2", "expm1", "sinh", "cosh", "tanh", "sigmoid"]
LOGARITHMS = ["log", "log2", "log10", "log1p"]
PERIODIC = ["sin", "cos", "tan"]
INVERSES = ["arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh", "cbrt"]
NAMES = [*EXPONENTIAL, *LOGARITHMS, *PERIODIC, *INVERSES]
BINARY = ["arctan2", "hypot", "power"]
SMALL_EXPONENTS = [-16, -6, -3, -2, -1.5, -0.5, 0, 1, 1.5, 3, 4.5, 15]
NOT_IN_MPMATH = {
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
}

every_function = pytest.mark.parametrize("name", NAMES)
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def exact(name, *point):
    if name in EXPONENTIAL:
        point = [min(max(point[0], -1e4), 1e4)]  # No result changes past this, and mpmath slows down.
    return (NOT_IN_MPMATH.get(name) or getattr(mpmath, name.replace("arc", "a")))(*map(mpmath.mpf, point))


def expected_by_numpy(name, *arrays):
    with np.errstate(all="ignore"):
        return scipy.special.expit(*arrays) if name == "sigmoid" else getattr(np, name)(*arrays)


def neighbours(points, dtype, count):
    """Each nonzero point, and `count` floats on either side of it."""
    bits = np.array(points, dtype).view(f"i{np.dtype(dtype).itemsize}")
    return (bits[:, None] + np.arange(-count, count + 1, dtype=bits.dtype)).view(dtype).ravel()


def sample(name, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    smallest, normal, largest = float(info.smallest_subnormal), float(info.smallest_normal), float(info.max)

    def log_spaced(low, high, count):
        magnitudes = np.exp(rng.uniform(np.log(low), np.log(high), count))
        return np.concatenate([magnitudes, -magnitudes])

    parts = [
        log_spaced(smallest, largest, 400),
        log_spaced(smallest, normal, 50),
        log_spaced(info.eps / 8, 1, 200),
        rng.uniform(-1, 1, 1000),
        rng.uniform(-40, 40, 1000),
        [smallest, -smallest, largest, -largest],
        neighbours([normal, -normal], dtype, 2),
    ]
    if name in LOGARITHMS:
        one = 0 if name == "log1p" else 1
        parts += [
            one + log_spaced(info.eps, 0.5, 300),
            one - 1 + log_spaced(info.eps / 2, 0.5, 300),
            neighbours(2.0 ** np.arange(-4, 5) * np.sqrt(2) + one - 1, dtype, 10),
            neighbours([-1, 1], dtype, 10),
            largest * rng.uniform(0.1, 1, 100),
        ]
    elif name in PERIODIC:
        # The last four multiples come unusually close to a float32 or a float64.
        multiples = [*range(1, 100), *rng.integers(100, 6366, 200), *rng.integers(6366, 636619, 200)]
        multiples += [29, 161, 204551, 409102]
        parts += [
            neighbours([float(int(k) * mpmath.pi / 2) for k in multiples], dtype, 1),
            log_spaced(1, 1e8, 500),
            neighbours([1e4, 1e6], dtype, 2),
        ]
    elif name in INVERSES:
        parts += [1 + log_spaced(info.eps, 0.6, 300), neighbours([-1, -0.5, 0.5, 1, 1e18], dtype, 10)]
    else:
        inverse = np.log2 if name == "exp2" else np.log
        zero, low = inverse(smallest) - inverse(2), inverse(normal)
        high = inverse(largest) + (inverse(2) if name in ("sinh", "cosh") else 0)
        parts += [
            rng.uniform(zero, high, 500),
            rng.uniform(zero - 2, low + 2, 500),
            high + rng.uniform(-2, 2, 100),
            neighbours([zero, low, high], dtype, 10),
            neighbours(np.log(2) / 4 * np.r_[-8:0, 1:9], dtype, 10),
        ]
    x = np.concatenate(parts).astype(dtype)
    return x[~np.isnan(expected_by_numpy(name, x))]


def sample_pairs(name, dtype):
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    if name != "power":
        x = sample("arctan", dtype)[::2]
        alike = x * rng.uniform(-1, 1, x.size).astype(dtype)
        return np.concatenate([x, x, alike]), np.concatenate([rng.permutation(x), alike, x])
    # Exponents that spread the results over the whole range, where the logarithm's error counts most.
    x = sample("log", dtype)[::2]
    x = x[x != 1]
    y = (rng.uniform(np.log(info.smallest_subnormal) - 2, np.log(info.max) + 2, x.size) / np.log(x)).astype(dtype)
    return np.concatenate([x, -x]), np.concatenate([y, np.rint(y)])


def edges(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, info.smallest_subnormal, 0.5, 1, 2, 3, 2**info.nmant + 1, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def assert_same_special_values(result, expected):
    """NaN, infinities, zeros and ones are where they are expected, and every number has the right sign."""
    special = ~np.isfinite(expected) | np.isin(expected, [-1, 0, 1])
    np.testing.assert_array_equal(result[special], expected[special], strict=True)
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=np.finfo(result.dtype).smallest_normal)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(result[numbers]), np.signbit(expected[numbers]))


def assert_accurate(name, arrays, results, limit=MAX_ULP):
    points = list(zip(*(x.tolist() for x in arrays), strict=True))
    with mpmath.workprec(120), np.errstate(over="ignore", invalid="ignore"):
        expected = [exact(name, *point) for point in points]
        rounded = np.array([float(x) for x in expected]).astype(results.dtype)
        size = abs(rounded)
        ulp = np.where(size > 1, np.spacing(size / 2) * 2, np.spacing(size))  # Finite at the top too.
        errors = [float(abs(x - y) / unit) for x, y, unit in zip(results.tolist(), expected, ulp.tolist(), strict=True)]
    errors = np.where(np.isinf(rounded) & (results == rounded), 0, errors)
    assert errors.max() <= limit, f"at {points[errors.argmax()]}"


@pytest.mark.parametrize("name", NAMES + BINARY)
@every_dtype
def test_is_accurate_over_the_whole_range(name, dtype):
    arrays = sample_pairs(name, dtype) if name in BINARY else [sample(name, dtype)]
    assert_accurate(name, arrays, evaluate(name, *arrays))


@pytest.mark.parametrize("name", NAMES + BINARY)
@every_dtype
def test_special_values_match_numpy(name, dtype):
    arrays = [x.ravel() for x in np.meshgrid(*[edges(dtype)] * (2 if name in BINARY else 1))]
    assert_same_special_values(evaluate(name, *arrays), expected_by_numpy(name, *arrays))


@pytest.mark.parametrize("name", NAMES + BINARY)
@every_dtype
def test_calls_libm_only_for_rare_lanes(name, dtype):
    op, dtype = nd.registry[name], np.dtype(dtype)
    instructions = scalar_code(op.kernel, (dtype,) * len(op.rules), dtype).instructions
    masks = [x.operands[0] for x in instructions if x.action == "each"]
    assert masks and ("i1", "true") not in masks if name in PERIODIC else not masks


@every_dtype
def test_exact_results_are_exact(dtype):
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    np.testing.assert_array_equal(evaluate("exp2", twos.astype(dtype)), np.ldexp(dtype(1), twos))
    np.testing.assert_array_equal(evaluate("log2", np.ldexp(dtype(1), twos)), twos)
    tens = range(int(np.log10(info.smallest_normal)), int(np.log10(info.max)) + 1)
    np.testing.assert_array_equal(evaluate("log10", np.array([f"1e{k}" for k in tens], dtype)), tens)
    whole = [(x, y, x**y) for x in range(-200, 200) for y in range(54) if abs(x**y) <= 2 ** (info.nmant + 1)]
    x, y, powers = np.array(whole, dtype).T
    np.testing.assert_array_equal(evaluate("power", x, y), powers)
    roots = np.arange(-256, 257, dtype=dtype)
    np.testing.assert_array_equal(evaluate("cbrt", roots * roots * roots), roots)
    assert evaluate("hypot", *np.array([[3, 5], [4, 12]], dtype)).tolist() == [5, 13]
    assert evaluate("arctan", np.ones(1, dtype)) == dtype(np.pi / 4)


@pytest.mark.parametrize("exponent", SMALL_EXPONENTS)
@every_dtype
def test_small_constant_powers(exponent, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    low, high = np.log(info.smallest_normal) + 1e-3, np.log(info.max) - 1e-3  # The results that are normal.
    logarithms = np.concatenate([rng.uniform(low, high, 200), low + rng.random(50), high - rng.random(50)])
    x = np.exp((logarithms / (exponent or 1)).clip(low, high)).astype(dtype)
    x = x if exponent % 1 else x * rng.choice([-1, 1], x.size).astype(dtype)
    assert_accurate("power", [x, np.full_like(x, exponent)], (nd.asarray(x) ** exponent).numpy(), abs(exponent) + 4)
    x = edges(dtype)
    expected = expected_by_numpy("power", x, np.full_like(x, exponent))
    assert_same_special_values((nd.asarray(x) ** exponent).numpy(), expected)


def test_a_small_constant_power_is_one_op():
    graph = trace(lambda x: [x**-1.5], [nd.ones(3).spec])
    assert [node.op.name for node in graph.nodes] == ["constant_power"]


def test_slopes_of_constant_powers_at_zero():
    slopes = nd.grad(lambda x: x[0] ** 0 + x[1] ** 1 + x[2] ** 1.5 + x[3] ** 3 + x[4] ** -2)
    for run in slopes, nd.jit(slopes):
        assert run(np.zeros(5)).numpy().tolist() == [0, 1, 0, 0, -np.inf]


@every_function
@every_dtype
def test_nan_with_a_payload_stays_nan(name, dtype):
    # The kernels shift low bits into the exponent, where a payload could turn into a number.
    bits = np.array([np.nan, -np.nan], dtype).view(f"u{np.dtype(dtype).itemsize}")
    x = (bits[:, None] + np.arange(0, 4096, 37, dtype=bits.dtype)).view(dtype).ravel()
    assert np.isnan(evaluate(name, x)).all()


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "sigmoid"])
@every_dtype
def test_bounded_functions_never_exceed_one(name, dtype):
    rng = np.random.default_rng(0)
    peaks = np.pi / 2 * rng.integers(-4, 5, 10_000) + np.sqrt(np.finfo(dtype).eps) * rng.uniform(-1, 1, 10_000)
    x = np.concatenate([peaks, rng.uniform(5, 45, 10_000)]).astype(dtype)
    assert np.abs(evaluate(name, x)).max() == 1
