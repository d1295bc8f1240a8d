"""One check of a solver's result against a closed form, under every transform."""

import numpy as np
from numpy.testing import assert_allclose

import nbdiff as nd


def assert_same_derivatives(f, reference, x, rtol=1e-8, atol=1e-10, second=True):
    """Both are scalar functions of a vector, and `reference` uses no solver."""
    x = np.asarray(x, float)
    close = lambda ours, theirs: assert_allclose(ours, theirs, rtol=rtol, atol=atol)
    v, batch = np.cos(np.arange(len(x)) + 1.0), np.stack([x, 1.1 * x])
    close(f(x), reference(x))
    close(nd.grad(f)(x), nd.grad(reference)(x))
    close(nd.jvp(f, (x,), (v,)), nd.jvp(reference, (x,), (v,)))
    close(nd.jit(nd.vmap(nd.grad(f)))(batch), nd.vmap(nd.grad(reference))(batch))
    close(nd.grad(lambda x: nd.vmap(f)(x).sum())(batch), nd.vmap(nd.grad(reference))(batch))
    if second:
        close(nd.hvp(f)(x, v), nd.hvp(reference)(x, v))
        close(nd.grad(lambda x: nd.grad(nd.jit(f))(x) @ v)(x), nd.hvp(reference)(x, v))
