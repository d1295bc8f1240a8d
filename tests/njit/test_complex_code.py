"""Complex numbers in `@njit` code, against Numba's values and finite differences."""

import cmath

import numpy as np
import pytest
from numba import njit, prange
from numpy.testing import assert_allclose

import nbdiff as nd
from support.oracles import complex_normal


def scalars(z, x):
    total = 0j
    for i in range(len(z)):
        w = z[i] * complex(x[i], x[0]) / (z[i].conjugate() + 2) - 1j * x[i]
        total = 0.5 * total + cmath.exp(w) * abs(w) + w**2 + w.real * w.imag + cmath.sqrt(w) * np.tanh(w)
        total += (
            cmath.rect(x[i], cmath.phase(w)) + np.conj(w) ** x[i] if w.real > 0 else np.complex128(x[i]) * np.log(w)
        )
    return total


def transfer_matrix(z, x):
    state = np.ones(2, np.complex128)
    for i in range(len(x)):
        phase = np.exp(1j * x[i])
        state[0], state[1] = phase * state[0] + z[i] * state[1], state[1] / phase - z[i].conjugate() * state[0]
    return np.abs(state) ** 2


def parts_of_arrays(z, x):
    w = z * x
    w.imag[1:] *= z.real[:-1]
    w[::-1] += np.real(z) * np.imag(w) + np.angle(z)
    kept = [w[0], z[1]]
    return np.concatenate((w, np.cumsum(z), np.where(x > 0, z, x).astype(np.complex128))) * kept[0] * kept[1]


def reductions(z, x):
    return np.sum(z * x) + np.prod(z) + z.mean() * np.var(z) + np.linalg.norm(z) + np.vdot(z, z * x) + np.dot(z, z)


def matrices(z, x):
    a = np.outer(z, z.conj()) + np.diag(x + 4j)
    return np.linalg.solve(a, z) @ a.T


def in_parallel(z, x):
    total, out = 0j, np.empty_like(z)
    for i in prange(len(z)):
        out[i] = z[i] * z[0] * x[i]
        total += out[i] * out[i]
    return out * total


@pytest.mark.parametrize("f", [scalars, transfer_matrix, parts_of_arrays, reductions, matrices, in_parallel])
def test_values_and_derivatives(f):
    compiled, arguments = njit(f, parallel=f is in_parallel), (complex_normal(3), complex_normal(3, seed=1).real.copy())
    assert_allclose(nd.vjp(compiled, *arguments)[0], compiled(*arguments), 1e-13)
    nd.check_gradients(compiled, arguments, order=2 if f in (scalars, transfer_matrix) else 1)


def test_single_precision():
    f, z = njit(lambda z: np.sum(np.abs(z * z + np.float32(1)))), complex_normal(40)
    found = nd.grad(f)(z.astype("c8"))
    assert found.dtype == "c8"
    assert_allclose(found, 2 * z.conj() * (z * z + 1) / abs(z * z + 1), 1e-5)


def test_roll_has_a_derivative_although_rocket_fft_overloads_it():
    assert nd.grad(njit(lambda x: np.roll(x, 1)[0] * x[0]))(np.array([2.0, 3, 5])).tolist() == [5, 0, 2]
