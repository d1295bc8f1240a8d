"""Time the value and gradient of two ODE fits against diffrax, at equal error.

Run it as `python benchmarks/peers/odes.py PYTHON`, where that interpreter has diffrax. Each library solves each
problem at a range of tolerances, with each of its suitable methods, in a process of its own with an empty cache.
For an error of the gradient, the table has the fastest run that reaches it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from scipy import integrate

ERRORS = 1e-3, 1e-5, 1e-7
TOLERANCES = [10.0**-digits for digits in range(2, 11)]


def lotka_volterra(y, k):
    return [k[0] * y[0] - k[1] * y[0] * y[1], k[3] * y[0] * y[1] - k[2] * y[1]]


def robertson(y, k):
    a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [c - a, a - b - c, b]


# The slope, start, true rates, times of the data, the size of each unknown, and whether it is stiff
PROBLEMS = {
    "lotka_volterra": (lotka_volterra, [1.0, 1.0], [1.5, 1.0, 3.0, 1.0], np.linspace(0.2, 10, 50), [1.0, 1.0], False),
    "robertson": (robertson, [1.0, 0.0, 0.0], [0.04, 3e7, 1e4], np.logspace(-3, 5, 25), [1.0, 1e-5, 1.0], True),
}


def reference(name):
    """The data, the logarithms of the rates at which to evaluate, and the gradient from the sensitivity equations."""
    f, y0, true, times, sizes, _ = PROBLEMS[name]
    guess, n = np.array(true) * (1 + 0.1 * np.cos(np.arange(len(true)))), len(y0)

    def solved(k):
        def both(t, z):
            y, *tangents = z.reshape(-1, n)
            steps = zip(tangents, np.eye(len(k)))
            return np.r_[f(y, k), *(np.imag(f(y + 1e-30j * v, k * (1 + 1e-30j * e))) * 1e30 for v, e in steps)]

        start, atol = np.r_[y0, np.zeros(n * len(k))], 1e-15 * np.tile(sizes, len(k) + 1)
        found = integrate.solve_ivp(both, (0, times[-1]), start, "LSODA", times, rtol=1e-13, atol=atol)
        return found.y.T.reshape(len(times), -1, n)

    data, found = solved(np.array(true))[:, 0], solved(guess)
    return data, np.log(guess), np.einsum("tn,tkn->k", 2 * (found[:, 0] - data) / np.square(sizes), found[:, 1:])


def with_nbdiff(f, y0, times, sizes, data, method):
    import nbdiff as nd

    def loss(logs, rtol):
        options = {"args": (nd.exp(logs),), "rtol": rtol, "atol": rtol * 1e-2 * sizes}
        found = nd.integrate.solve_ivp(lambda t, y, k: f(y, k), (0, times[-1]), y0, method, times, **options)
        return (((found.y.T - data) / sizes) ** 2).sum()

    return nd.jit(nd.value_and_grad(loss))


def with_diffrax(f, y0, times, sizes, data, method):
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def loss(logs, rtol):
        term = diffrax.ODETerm(lambda t, y, k: jnp.stack(f(y * sizes, k)) / sizes)  # its `atol` is one number
        controller, start = diffrax.PIDController(rtol=rtol, atol=rtol * 1e-2), jnp.array(y0) / sizes
        options = {"saveat": diffrax.SaveAt(ts=times), "stepsize_controller": controller, "throw": False}
        solver = getattr(diffrax, method)()
        found = diffrax.diffeqsolve(term, solver, 0, times[-1], None, start, jnp.exp(logs), **options)
        return ((found.ys - data / sizes) ** 2).sum()

    return jax.jit(jax.value_and_grad(loss))


LIBRARIES = {
    "nbdiff": (with_nbdiff, ["RK45", "DOP853"], ["Radau"]),
    "diffrax": (with_diffrax, ["Tsit5", "Dopri8"], ["Kvaerno5"]),
}


def measure(library, name, method):
    """The seconds of the first call, and for each tolerance the gradient's error and the least time."""
    (f, y0, _, times, sizes, _), (data, logs, exact) = PROBLEMS[name], reference(name)
    both = LIBRARIES[library][0](f, y0, times, np.array(sizes), data, method)

    def timed(rtol):
        start = time.perf_counter()
        gradient = np.asarray(both(logs, rtol)[1])
        return time.perf_counter() - start, float(np.linalg.norm(gradient - exact) / np.linalg.norm(exact))

    return timed(1e-3)[0], [min(timed(rtol) for _ in range(15)) for rtol in TOLERANCES]


def in_own_process(python, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NBDIFF_CACHE_DIR": cache}
        return json.loads(subprocess.check_output([python, __file__, *arguments], env=environment))


def main(peer):
    for name, (*_, is_stiff) in PROBLEMS.items():
        for library, python in ("nbdiff", sys.executable), ("diffrax", peer):
            results = [in_own_process(python, library, name, method) for method in LIBRARIES[library][1 + is_stiff]]
            runs = [run for _, some in results for run in some]
            best = [min((seconds for seconds, error in runs if error <= goal), default=np.nan) for goal in ERRORS]
            cells = [f"{1e6 * seconds:8.0f} us at {goal:.0e}" for seconds, goal in zip(best, ERRORS)]
            print(f"{name:15}{library:8}", *cells, f"  first call {results[0][0]:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else print(json.dumps(measure(*sys.argv[1:])))
