"""The elementary functions against mpmath over their whole range, and against NumPy at special values."""

import mpmath
import numpy as np
import pytest
import scipy.special

import nbdiff as nd


def evaluate(name, array):
    return nd.registry[name](array).numpy()


MAX_ULP = 4
NAMES = ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos"]

every_function = pytest.mark.parametrize("name", NAMES)
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def exact(name, x):
    if name in ("exp", "expm1", "tanh", "sigmoid"):
        x = min(max(x, -1e4), 1e4)  # No result changes past this, and mpmath slows down.
    return getattr(mpmath, name)(mpmath.mpf(x))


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
    if name in ("log", "log1p"):
        one = 1 if name == "log" else 0
        parts += [
            one + log_spaced(info.eps, 0.5, 300),
            one - 1 + log_spaced(info.eps / 2, 0.5, 300),
            neighbours(2.0 ** np.arange(-4, 5) * np.sqrt(2) + one - 1, dtype, 10),
            neighbours([-1, 1], dtype, 10),
            largest * rng.uniform(0.1, 1, 100),
        ]
    elif name in ("sin", "cos"):
        # The last four multiples come unusually close to a float32 or a float64.
        multiples = [*range(1, 100), *rng.integers(100, 6366, 200), *rng.integers(6366, 636619, 200)]
        multiples += [29, 161, 204551, 409102]
        parts += [
            neighbours([float(int(k) * mpmath.pi / 2) for k in multiples], dtype, 1),
            log_spaced(1, 1e8, 500),
            neighbours([1e4, 1e6], dtype, 2),
        ]
    else:
        zero = np.log(smallest) - np.log(2)
        parts += [
            rng.uniform(zero, np.log(largest), 500),
            rng.uniform(zero - 2, np.log(normal) + 2, 500),
            np.log(largest) + rng.uniform(-2, 2, 100),
            neighbours([zero, np.log(normal), np.log(largest)], dtype, 10),
            neighbours(np.log(2) / 4 * np.r_[-8:0, 1:9], dtype, 10),
        ]
    x = np.concatenate(parts).astype(dtype)
    return x[x > {"log": 0, "log1p": -1}.get(name, -np.inf)]


def ulp_error(result, expected, dtype):
    with np.errstate(over="ignore"):
        rounded = dtype(float(expected))
    if not np.isfinite(rounded) or not np.isfinite(result):
        return 0.0 if result == rounded else np.inf
    ulp = np.spacing(abs(rounded) / 2) * 2 if abs(rounded) > 1 else np.spacing(abs(rounded))  # Finite at the top too.
    return float(abs(result - expected) / float(ulp))


@every_function
@every_dtype
def test_is_accurate_over_the_whole_range(name, dtype):
    with mpmath.workprec(120):
        x = sample(name, dtype)
        pairs = zip(x.tolist(), evaluate(name, x).tolist(), strict=True)
        errors = [ulp_error(result, exact(name, point), dtype) for point, result in pairs]
    assert max(errors) <= MAX_ULP, f"at {x[np.argmax(errors)]!r}"


@every_function
@every_dtype
def test_special_values_match_numpy(name, dtype):
    largest = np.finfo(dtype).max
    saturated = [1e9, -1e9, largest, -largest]
    extra = {"log": [1, -1, -1e-40, -largest], "log1p": [-1, -1.0001, -2, -largest], "sin": [], "cos": []}
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, *extra.get(name, saturated)], dtype)
    with np.errstate(all="ignore"):
        expected = scipy.special.expit(x) if name == "sigmoid" else getattr(np, name)(x)
        result = evaluate(name, x)
    np.testing.assert_array_equal(result, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(result[numbers]), np.signbit(expected[numbers]))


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
