"""Compiled functions and modules travel to other processes."""

import multiprocessing
import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support.processes import finish, start

X = np.linspace(-1, 1, 90_000).reshape(-1, 3)  # large enough for the thread pool
SLOPE = 1 - np.tanh(X) ** 2


def total(x):
    return nd.sum(nd.tanh(x))


@nd.jit
def decorated(x):
    return nd.grad(total)(x)


@nd.jit
def train(model, optimizer, x):
    optimizer.minimize(lambda: nd.mean(model(x) ** 2), model.trainable_variables)
    return model(x)


def apply(f, *args):
    return f(*args)


def work():
    """Calls that have run here already, so that there are traces, threads and optimizer state to leave or take."""
    model, optimizer = nd.nn.Dense(3, 2, rng=nd.random.default_rng(0)), nd.optim.Adam(0.1)
    calls = [(decorated, X), (nd.jit(nd.grad(total)), X), (nd.jit(model), X[:4]), (train, model, optimizer, X[:4])]
    for call in calls:
        apply(*call)
    return calls


def check(found, calls):
    assert all(type(result) is nd.Tensor for result in found)
    assert_allclose(found[:2], [SLOPE, SLOPE], rtol=1e-13)
    for result, call in zip(found[2:], calls[2:], strict=True):
        assert_array_equal(result, apply(*call))


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_multiprocessing(method):
    calls = work()
    with multiprocessing.get_context(method).Pool(1) as pool:
        check(pool.starmap_async(apply, calls, chunksize=1).get(timeout=120), calls)


def test_joblib_also_takes_closures():
    calls, scale = work(), nd.Variable(3.0)
    closure = nd.jit(nd.grad(lambda x: scale * total(x)))
    closure(X)
    jobs = [joblib.delayed(f)(*args) for f, *args in [*calls, (closure, X)]]
    *found, scaled = joblib.Parallel(2, timeout=120)(jobs)
    check(found, calls)
    assert_allclose(scaled, 3 * SLOPE, rtol=1e-13)


def test_a_function_for_numba_says_that_it_cannot_travel():
    with pytest.raises(TypeError, match="call to_numba in the worker"):
        pickle.dumps(nd.to_numba(total, X[0]))


SCRIPT = """
import multiprocessing, joblib, nbdiff as nd

@nd.jit
@nd.grad
def slope(x):
    return x * x

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.map(slope, [1.0]), *joblib.Parallel(2)([joblib.delayed(slope)(2.0)]))
"""


def test_a_function_decorated_in_the_main_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert finish(start(tmp_path / "script.py")).split() == ["2.0", "4.0"]


@pytest.mark.parametrize(
    "transform", [nd.grad, nd.value_and_grad, nd.jacobian, nd.hessian, nd.vmap, nd.recompute_grad, nd.hvp]
)
def test_transforms_of_a_named_function_pickle(transform):
    f, args = transform(total), (X[0], X[1]) if transform is nd.hvp else (X[0],)
    assert_array_equal(nd.ravel_tree(pickle.loads(pickle.dumps(f))(*args))[0], nd.ravel_tree(f(*args))[0])
