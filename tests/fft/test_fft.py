"""The transforms against NumPy and SciPy, and their derivatives against finite differences."""

import numpy as np
import pytest
import scipy.fft
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support.oracles import complex_normal
from support.processes import run_script

NORMS = [None, "ortho", "forward"]


def given(name, *shape):
    z = complex_normal(*shape)
    return z.real if name.startswith(("rfft", "ihfft")) else z


def check(ours, theirs, x, mode=lambda f: f, **options):
    found, expected = mode(lambda x: ours(x, **options))(x), theirs(x, **options)
    assert found.dtype == expected.dtype
    assert_allclose(found, expected, atol=50 * np.finfo(found.dtype).eps * abs(expected).max(initial=0))


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_one_axis(name):
    ours, theirs = getattr(nd.fft, name), getattr(np.fft, name)
    for norm in NORMS:
        for shape, axis, n in [((8,), 0, None), ((7,), 0, 7), ((3, 6, 2), 1, 9), ((5, 2), 0, 4), ((2, 3), 1, 1)]:
            check(ours, theirs, x := given(name, *shape), n=n, axis=axis, norm=norm)
            nd.check_gradients(lambda x, options=(n, axis, norm): theirs(nd.asarray(x), *options), (x,), order=1)
    check(ours, theirs, (x := given(name, 1009)).astype("F" if np.iscomplexobj(x) else "f"))
    check(ours, theirs, np.arange(6))
    check(ours, theirs, given(name, 0, 4))


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn", "fft2", "ifft2", "rfft2", "irfft2"])
def test_several_axes(mode, name):
    ours, theirs = getattr(nd.fft, name), getattr(np.fft, name)
    check(ours, theirs, given(name, 3, 4, 5), mode)
    check(ours, theirs, given(name, 3, 4, 5).T, mode, s=(5, -1), axes=(2, 0), norm="ortho")


@pytest.mark.parametrize("shape", [(300, 257), (2, 128, 200), (5000, 6)])
def test_arrays_that_threads_share(mode, shape):
    for name in "fftn", "rfftn", "irfftn":
        check(getattr(nd.fft, name), getattr(np.fft, name), given(name, *shape), mode)
    check(nd.fft.dctn, scipy.fft.dctn, given("rfft", *shape), mode)


@pytest.mark.parametrize("name", ["dct", "idct", "dst", "idst"])
@pytest.mark.parametrize("kind", [1, 2, 3, 4])
def test_cosine_and_sine_transforms(name, kind):
    ours, x = getattr(nd.fft, name), complex_normal(5, 2)
    for options in {}, {"norm": "ortho"}, {"norm": "forward", "n": 6}, {"orthogonalize": True}, {"n": 1 + (kind == 1)}:
        check(ours, getattr(scipy.fft, name), x.real if "orthogonalize" in options else x, type=kind, axis=0, **options)
        nd.check_gradients(lambda x, options=options: ours(x, kind, axis=0, **options), (x.real,), order=1)


def test_frequencies_and_shifts():
    for n in 1, 6, 7:
        assert_array_equal(nd.fft.fftfreq(n, 0.1), np.fft.fftfreq(n, 0.1))
        assert_array_equal(nd.fft.rfftfreq(n), np.fft.rfftfreq(n))
    x = complex_normal(4, 5)
    assert_array_equal(nd.fft.fftshift(x), np.fft.fftshift(x))
    assert_array_equal(nd.fft.ifftshift(x, 1), np.fft.ifftshift(x, 1))


def test_transforms_compose_with_loops_and_batches(mode):
    def propagate(u, dispersion):
        def step(u, _):
            return np.fft.ifft(np.fft.fft(u * np.exp(1j * abs(u) ** 2)) * np.exp(1j * dispersion)), None

        return nd.scan(step, u, length=3)[0]

    u, dispersion = complex_normal(2, 6) / 2, complex_normal(6).real
    expected = u
    for _ in range(3):
        expected = np.fft.ifft(np.fft.fft(expected * np.exp(1j * abs(expected) ** 2)) * np.exp(1j * dispersion))
    batched = mode(nd.vmap(propagate, (0, None)))
    assert_allclose(batched(u, dispersion), expected)
    nd.check_gradients(batched, (u, dispersion), order=1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nd.fft.fft(np.ones(0)), ValueError, "at least one point"),
        (lambda: nd.fft.irfft(np.ones(1)), ValueError, "at least one point"),
        (lambda: nd.fft.fft(np.ones(3), norm="unit"), ValueError, "norm"),
        (lambda: nd.fft.rfft(np.ones(3, complex)), TypeError, "real numbers"),
        (lambda: nd.fft.fftn(np.ones((2, 2)), s=(2,), axes=(0, 1)), ValueError, "lengths"),
        (lambda: nd.fft.dct(np.ones(1), 1), ValueError, "two points"),
        (lambda: nd.fft.dst(np.ones(3), 5), ValueError, "type"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_numpy_loads_the_transforms_and_the_import_does_not():
    script = """
        assert not {"rocket_fft", "nbdiff.fft", "nbdiff.stats", "nbdiff.special.further"} & sys.modules.keys()
        print(nd.grad(lambda x: np.sum(abs(np.fft.rfft(x)) ** 2))(np.ones(2)))
    """
    assert run_script(script) == run_script(script) == "[4. 4.]\n"
