"""The registry's kernels, called from `@njit` code that has let go of the GIL."""

import importlib
import pkgutil
import sys

import numpy as np
import optree
import pytest
from numba import njit
from numba.extending import is_jitted
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from nbdiff.kernels import on_demand
from nbdiff.transforms.staging import stage
from support.records import STRUCTURAL, all_records

RECORDS = {name: record for record in reversed(all_records()) for name in record.covers}
RECORDS |= {record.name: record for record in all_records()}
FOURIER = "fft", "rfft", "irfft", "trigonometric"
# Another operand of these depends on the first, so finite differences in the first alone mean nothing.
TIED = "lu_solve log_determinant pseudo_inverse lower_power matrix_root sylvester_solution".split()
for _module in pkgutil.iter_modules(on_demand.__path__):
    importlib.import_module(f"{on_demand.__name__}.{_module.name}")
OPS = sorted(set(nd.registry) - {*STRUCTURAL, *FOURIER})


def native(kernel):
    """Calls the kernel without the GIL, and fails if any Python code runs meanwhile."""
    caller = njit(nogil=True)(lambda arrays: kernel(*arrays))

    def call(*arrays):
        caller(arrays)
        entered = []
        sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
        try:
            result = caller(arrays)
        finally:
            sys.setprofile(None)
        assert set(entered) <= {"<lambda>", "_numba_unpickle"}  # the caller itself, and how it boxes an array
        return result

    return call


def with_params(op, params):
    return op.forward(**params) if params else op.forward


def assert_backward_agrees_with_differences(op, inputs, params, forward):
    def results(*inputs):
        found = forward(*inputs)
        return [np.asarray(y) for y in (found if op.multiple else [found])]

    rng, outs = np.random.default_rng(0), results(*inputs)
    needed = op.plan([nd.asarray(x) for x in inputs], params).differentiable
    if op.name in ("jv", "yv", "iv", "kv", "scaled_modified"):  # which have no derivative by their order
        needed = (*[False] * (len(needed) - 1), True)
    if not any(needed) or not any(y.dtype.kind == "f" for y in outs):
        return
    cotangents = [np.asarray(rng.normal(size=y.shape), y.dtype) for y in outs]
    gradients = native(op.backward(needed, **params))(*cotangents, *outs, *inputs)
    assert tuple(gradient is not None for gradient in gradients) == needed
    if op.name in TIED:
        _, pull = nd.vjp(lambda a: op(a, *inputs[1:], **params), inputs[0])
        return assert_allclose(gradients[0], pull(tuple(cotangents) if op.multiple else cotangents[0])[0], 1e-9, 1e-12)
    direction = lambda x: rng.normal(size=x.shape) + (1j * rng.normal(size=x.shape) if x.dtype.kind == "c" else 0)
    steps = [1e-6 * direction(x) * (np.abs(x) < 1e300) if wanted else 0 for x, wanted in zip(inputs, needed)]
    ahead, behind = (results(*(np.asarray(x + sign * s, x.dtype) for x, s in zip(inputs, steps))) for sign in (1, -1))
    rise = sum(np.sum(g * (a - b)) for g, a, b in zip(cotangents, ahead, behind)) / 2
    assert_allclose(sum(np.vdot(g, s).real for g, s in zip(gradients, steps) if g is not None), rise, 1e-4, 1e-12)


@pytest.mark.parametrize("name", [name for name in OPS if name in RECORDS])
def test_an_op_does_its_part_of_a_numpy_function(name):
    """Where a record uses the op, in its value or in its derivatives, the kernels stand in for it."""
    record, op, seen = RECORDS[name], nd.registry[name], []
    arrays = record.arguments(record.shapes[0])

    def apply(node, operands):
        if node.op is not op or seen:
            return node.op(*operands, **node.params)
        inputs, forward = [np.array(x) for x in operands], native(with_params(op, node.params))
        seen.append((inputs, node.params, forward))
        found, expected = forward(*inputs), op(*operands, **node.params)
        for y, z in zip(optree.tree_leaves(found), optree.tree_leaves(expected), strict=True):
            assert_allclose(y, z, 1e-12, 1e-14)
            assert np.shape(y) == z.shape
        return optree.tree_map(lambda y, z: nd.asarray(y, z.dtype), found, expected)

    def run(function):
        staged = stage([lambda *x: optree.tree_leaves(function(*x))], [nd.asarray(x).spec for x in arrays])
        return staged.graph.replay([*map(nd.asarray, arrays), *staged.hidden], apply)

    def total(*x):
        return sum(nd.sum(y * y) for y in optree.tree_leaves(record.call(nd, *x)))

    for found, expected in zip(run(lambda *x: record.call(nd, *x)), optree.tree_leaves(record.expected(*arrays))):
        assert_allclose(found, expected, 1e-9, 1e-11)
    for derivative in nd.grad(total), nd.grad(lambda *x: nd.sum(nd.grad(total)(*x) ** 2)):
        if not seen:
            run(derivative)
    assert_backward_agrees_with_differences(op, *seen[0])


X = np.arange(24.0).reshape(2, 3, 4) % 7
ROWS = np.array([[1, -1], [0, 1]])


@pytest.mark.parametrize(
    ("name", "inputs", "params", "expected"),
    [
        ("transpose", [X], {"axes": (2, 0, 1)}, X.transpose(2, 0, 1)),
        ("reshape", [X.T], {"shape": (6, 4)}, X.T.reshape(6, 4)),
        ("gather", [X, ROWS], {"axis": 1}, X[:, ROWS]),
        ("concatenate", [X, X[:, :1]], {"axis": 1}, np.concatenate([X, X[:, :1]], 1)),
        ("window", [X], {"index": (1, None, range(2, -1, -1), range(0, 4, 2))}, X[1, None, ::-1, ::2]),
        ("scatter_set", [np.zeros(3), X[0, 0, 1:], np.array([2, 0, 2])], {"axis": 0}, [2, 0, 3]),
        ("prod", [X], {"axes": (0, 2), "keepdims": True}, X.prod((0, 2), keepdims=True)),
        ("multiply", [X[:, :1], X[0]], {}, X[:, :1] * X[0]),
        ("matmul", [X, X[0, 0]], {}, X @ X[0, 0]),
        ("matmul", [ROWS, ROWS[0]], {}, ROWS @ ROWS[0]),
        ("alias", [X], {}, X),
    ],
)
def test_views_broadcasting_and_repeated_indices(name, inputs, params, expected):
    forward = native(with_params(nd.registry[name], params))
    assert_array_equal(forward(*inputs), expected)
    assert_backward_agrees_with_differences(nd.registry[name], inputs, params, forward)


def test_one_kernel_serves_tall_square_and_wide_matrices():
    qr, rng = nd.registry["qr"], np.random.default_rng(0)
    forward = native(qr.forward(full=False))
    for shape in (2, 5, 3), (1, 4, 4), (3, 2, 6):
        a = rng.normal(size=shape)
        assert_allclose(forward(a)[1], np.linalg.qr(a).R, atol=1e-12)
        assert_backward_agrees_with_differences(qr, [a], {"full": False}, forward)


@pytest.mark.parametrize(
    ("name", "inputs", "params", "error"),
    [
        ("gather", [X, np.array([2])], {"axis": 0}, IndexError),
        ("window", [X[0, 0]], {"index": (range(2, 5),)}, IndexError),
        ("add", [X, X.T], {}, ValueError),
        ("matmul", [X, X], {}, ValueError),
        ("reshape", [X], {"shape": (5, 5)}, ValueError),
        ("cholesky", [X], {}, ValueError),
        ("correlate", [X[0, 0, :2], X[0, 0]], {}, ValueError),
        ("transpose", [X], {}, TypeError),
        ("scan", [X], {}, TypeError),
    ],
)
def test_bad_operands_raise(name, inputs, params, error):
    with pytest.raises(error):
        nd.registry[name].forward(*inputs, **params)


def test_calls_from_python():
    a, b, g = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4), np.ones((2, 4))
    matmul, maximum = nd.registry["matmul"], nd.registry["maximum"]
    assert is_jitted(matmul.forward) and is_jitted(matmul.backward((False, True)))
    assert (maximum.forward(1.0, 2.0), nd.registry["sum"].forward(1.0, 2.0)) == (2, 3)
    assert_allclose(matmul.forward(a.astype(">f8"), b.tolist()), a @ b)
    skipped, of_b = matmul.backward((False, True))(g, a @ b, a, b)
    assert skipped is None
    assert_allclose(of_b, a.T @ g)
    assert maximum.backward((True, False))(3.0, 2.0, 2.0, 2.0) == (1.5, None)
    with pytest.raises(ValueError, match="cotangents"):
        matmul.backward((False, True))(g[:1], g[:1], a, b)
    nd.registry["cumprod"].forward(a[1], out := np.empty(3))
    assert_array_equal(out, [3, 12, 60])


def test_the_backward_kernel_of_a_users_op():
    op = nd.register_op("user_cube", njit(lambda x: x**3), njit(lambda g, out, x: 3 * g * x**2))
    assert_array_equal(native(op.backward((True,)))(np.ones(4), X[0, 0] ** 3, X[0, 0])[0], 3 * X[0, 0] ** 2)


def test_the_fft_points_to_to_numba():
    with pytest.raises(TypeError, match="to_numba"):
        nd.registry["rfft"].forward(forward=True, norm=0)(np.ones((1, 5, 1)))
