"""Control flow and derivatives in plain NumPy, to compare ours with."""

from types import SimpleNamespace

import numpy as np


def _while_loop(test, body, value):
    while test(value):
        value = body(value)
    return value


def _scan(f, carry, xs=None, length=None, reverse=False):
    rows = [None] * length if xs is None else list(xs)
    order = slice(None, None, -1 if reverse else 1)
    ys = []
    for row in rows[order]:
        carry, y = f(carry, row)
        ys.append(y)
    return carry, np.array(ys[order])


plain = SimpleNamespace(
    cond=lambda flag, yes, no, *operands: (yes if flag else no)(*operands),
    while_loop=_while_loop,
    scan=_scan,
    recompute_grad=lambda f: f,
    **{name: getattr(np, name) for name in ("sin", "cos", "tanh", "sqrt", "sum", "zeros", "stack")},
)


def gradient(f, x):
    """By the complex step, which is exact to rounding."""
    return np.array([np.imag(f(x + 1e-30j * unit)) * 1e30 for unit in np.eye(len(x))])


def hessian(f, x, step=1e-5):
    """By fourth-order central differences of the gradient."""
    across = lambda unit: gradient(f, x + step * unit) - gradient(f, x - step * unit)
    return np.array([8 * across(unit) - across(2 * unit) for unit in np.eye(len(x))]) / (12 * step)


def complex_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=(*shape, 2)).view(complex)[..., 0]
