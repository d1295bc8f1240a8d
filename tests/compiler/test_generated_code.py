"""What the compiler promises beyond right values, and programs at the edges of its loops and tiles."""

import itertools

import numpy as np
import pytest

import nbdiff as nd
from nbdiff.compiler.cpu.front_end import scalar_code
from support.processes import finish, run_script, start_script, written

rng = np.random.default_rng(0)


def test_results_are_bit_equal_for_any_number_of_threads():
    script = """
        import hashlib
        rng = np.random.default_rng(0)
        x, w = (nd.asarray(rng.normal(size=shape).astype("f4")) for shape in [(1031, 131), (131, 259)])
        rows = rng.integers(0, 1031, 5000)

        def f(x, w):
            h = nd.tanh(x @ w)
            gradients = nd.grad(lambda x, w: nd.sin(x[rows] @ w).sum(), argnums=(0, 1))(x, w)
            return h.sum(), h.sum(0), h.sum(1), h.T @ x, *gradients

        for result in *f(x, w), *nd.jit(f)(x, w):
            print(hashlib.sha1(result.numpy().tobytes()).hexdigest())
    """
    one, two, three = map(finish, [start_script(script, NUMBA_NUM_THREADS=count) for count in (1, 2, 3)])
    assert one == two == three and len(one.split()) == 12


@pytest.mark.parametrize(
    "shape, axis", [((3_000_001,), 0), ((1_000_003, 3), 0), ((3, 1_000_003), 1), ((1001, 3, 1001), (0, 2))]
)
def test_float32_sums_do_not_drift(mode, shape, axis):
    x = np.full(shape, 0.1, "f4")  # adding these one by one is off by a percent
    exact = x.sum(axis, dtype="f8", keepdims=True)
    total = mode(lambda x: nd.sum(x, axis, keepdims=True))(x)
    slope = mode(nd.grad(lambda bias, x: ((x + bias) * x).sum()))(np.zeros(exact.shape, "f4"), x)
    np.testing.assert_allclose([total.numpy(), slope.numpy()], [exact, exact], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape, axis", [((67, 3), 1), ((5, 37), 0), ((301, 131), 1), ((301, 131), None)])
def test_a_recomputed_value_equals_its_maximum(mode, dtype, shape, axis):
    @mode
    def hits(a, b, c):
        values = a * b + c, nd.exp(a * b - c) * a + b * c, (a * b).T.T / 3 + nd.tanh(c)
        return [(x == x.max(axis, keepdims=True)).sum(axis) for x in values]

    for _ in range(5):
        assert np.min([found.numpy() for found in hits(*nd.asarray(rng.normal(size=(3, *shape)), dtype))]) >= 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_matmul_at_the_edges_of_tiles_panels_and_chunks(dtype, orders):
    small = itertools.product([1, 2, 5, 6, 7, 13], [1, 4, 5, 9], [1, 3, 8, 15, 17, 33, 65])
    large = [(97, 257, 129), (163, 513, 31), (7, 300, 263), (331, 129, 17), (1, 1031, 67), (515, 261, 1), (5, 0, 3)]
    for m, k, n in [*small, *large]:
        # Small integers add up exactly in any order.
        a, b = (np.asarray(rng.integers(-4, 5, s), dtype, order=o) for s, o in zip([(m, k), (k, n)], orders))
        left, right = nd.asarray(a, copy=False), nd.asarray(b, copy=False)
        np.testing.assert_array_equal((left @ right).numpy(), a @ b, err_msg=str((m, k, n)))
        if (m, k, n) in large:
            np.testing.assert_array_equal((left[::-1, ::2] @ right[::2, ::-1]).numpy(), a[::-1, ::2] @ b[::2, ::-1])


def test_a_second_process_and_a_new_eager_shape_compile_nothing(tmp_path):
    script = """
        def loss(x, w):
            return nd.tanh(x @ w + 1).sum()

        nd.jit(nd.grad(loss))(np.ones((9, 20)), np.ones((20, 30)))
        for m, k, n in {}:
            nd.grad(loss, argnums=(0, 1))(np.ones((m, k)), np.ones((k, n)))
    """
    run_script(script.format([(9, 20, 30)]), NBDIFF_CACHE_DIR=tmp_path, PYTHONHASHSEED=1)
    first = written(tmp_path)
    run_script(script.format([(9, 20, 30), (11, 23, 37), (300, 170, 90)]), NBDIFF_CACHE_DIR=tmp_path, PYTHONHASHSEED=2)
    assert first and written(tmp_path) == first


@pytest.mark.parametrize("count", [3, 70])
def test_repeated_indices_into_an_axis_of_extent_one_add_up(mode, count):
    slope = mode(nd.grad(lambda x, i: (x[:, i] * nd.arange(count)).sum()))(np.ones((2, 1)), np.zeros(count, int))
    assert slope.numpy().tolist() == [[sum(range(count))]] * 2


def test_a_chain_of_layers_reuses_each_products_memory(peak_bytes):
    x, w = nd.asarray(rng.normal(size=(2000, 256))), nd.asarray(rng.normal(size=(256, 256)) / 16)
    w = w / 4
    gradient = nd.jit(nd.grad(lambda w: nd.sum(nd.exp(nd.exp(x @ w) @ w))))  # whose rule reads just the result
    first = np.exp(x.numpy() @ w.numpy())
    late = np.exp(first @ w.numpy())
    expected = first.T @ late + x.numpy().T @ (late @ w.numpy().T * first)
    np.testing.assert_allclose(gradient(w), expected, atol=1e-9)
    assert peak_bytes(lambda: gradient(w)) < 3.5 * first.nbytes


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", "add divide chain sqrt floor absolute exp log tanh sigmoid sin maximum erf".split())
def test_common_kernels_vectorise(name, dtype):
    op, dtype = nd.registry[name], np.dtype(dtype)
    assert not scalar_code(op.kernel, (dtype,) * len(op.rules), dtype).imports  # one called lane by lane has some


@pytest.mark.parametrize("vector_bytes", [16, 64], ids=["NEON", "AVX-512"])
def test_other_vector_widths(vector_bytes, tmp_path):
    """LLVM splits or joins the vectors to fit the host, so the loops for other processors can run here."""
    script = f"""
        from nbdiff.runtime.native import Target
        Target.vector_bytes, Target.vector_registers = {vector_bytes}, 32
        rng = np.random.default_rng(0)
        for m, k, n in (7, 300, 131), (50, 9, 32), (13, 70, 17):
            a, b = rng.normal(size=(m, k)).astype("f4"), rng.normal(size=(n, k)).astype("f4")
            for right in b.T, b.T.copy():
                np.testing.assert_allclose(nd.matmul(a, right), a @ right, atol=1e-3)
        steps = lambda x: np.sum(np.tanh(x[:, 1:] - x[:, :-1]) ** 2, axis=1)
        x = rng.normal(size=(5, 203))
        slope = 2 * np.tanh(np.diff(x)) / np.cosh(np.diff(x)) ** 2
        for wrap in nd.jit, lambda f: f:
            gradient = wrap(nd.grad(lambda x: np.sum(steps(x))))(x)
            np.testing.assert_allclose(gradient, -np.diff(slope, prepend=0, append=0), atol=1e-12)
    """
    run_script(script, NBDIFF_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("length", [2, 3, 13])
def test_many_short_rows(length, dtype):
    a, b = (rng.integers(-4, 5, (n, length)).astype(dtype) for n in (301, 37))  # these add up exactly in any order
    rows, d = rng.integers(37, size=4000), a[:, None] - b

    def f(a, b):
        return nd.sum(nd.sum((a[:, None] - b) ** 2, axis=2) * 2) + nd.sum(nd.max(b[rows] + nd.arange(length) * 9, 1))

    value, (of_a, of_b) = nd.value_and_grad(f, (0, 1))(a, b)
    last = np.zeros_like(b)
    last[:, -1] = np.bincount(rows, minlength=37)
    assert value == 2 * (d * d).sum() + (b[rows, -1] + 9 * (length - 1)).sum()
    np.testing.assert_array_equal(of_a, 4 * d.sum(1))
    np.testing.assert_array_equal(of_b, last - 4 * d.sum(0))
