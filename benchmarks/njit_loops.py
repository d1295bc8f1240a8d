"""Plain `@njit` programs. Each builder returns the function and its arguments, of which the first is differentiated.

The first seven restate problems of the GradBench suite, at sizes from its ranges.
"""

import math

import numpy as np
from numba import njit, prange

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


@njit
def log_sum_exp(x):
    top = x[0]
    for value in x:
        top = max(top, value)
    total = 0.0
    for value in x:
        total += math.exp(value - top)
    return top + math.log(total)


@program
def lse(rng):
    return log_sum_exp, (rng.uniform(-100, 100, 640_000),)


@njit
def polynomial_misfit(coefficients, points):
    total = 0.0
    for i in range(points):
        t = 2 * i / (points - 1) - 1
        residual, power = np.sign(t), 1.0
        for c in coefficients:
            residual -= c * power
            power *= t
        total += residual**2
    return total / 2


@program
def llsq(rng):
    return polynomial_misfit, (rng.random(128), 4096)


@njit
def chain_rates(x, y, out):
    out[0] = x[0]
    for i in range(1, len(x)):
        out[i] = x[i] * y[i - 1]


@njit
def chain_ode(x, steps):
    n, h = len(x), 2.0 / steps
    y, trial, k = np.zeros(n), np.empty(n), np.empty((4, n))
    for _ in range(steps):
        chain_rates(x, y, k[0])
        for stage in range(1, 4):
            reach = h if stage == 3 else h / 2
            for i in range(n):
                trial[i] = y[i] + reach * k[stage - 1, i]
            chain_rates(x, trial, k[stage])
        for i in range(n):
            y[i] += h / 6 * (k[0, i] + 2 * (k[1, i] + k[2, i]) + k[3, i])
    return y.sum()


@program
def ode(rng):
    return chain_ode, (rng.random(10_000), 100)


@njit
def nearest_cost(centres, points):
    total = 0.0
    for p in range(len(points)):
        best = np.inf
        for c in range(len(centres)):
            distance = 0.0
            for j in range(points.shape[1]):
                distance += (points[p, j] - centres[c, j]) ** 2
            if distance < best:
                best = distance
        total += best
    return total


@program
def kmeans(rng):
    return nearest_cost, (rng.random((100, 16)), rng.random((1000, 16)))


@njit
def mixture_loglik(theta, x):
    (n, d), k = x.shape, len(theta)
    scores, centred, total = np.empty(k), np.empty(d), 0.0
    scales = np.exp(theta[:, 1 + d : 1 + 2 * d])
    for i in range(n):
        for c in range(k):
            score, below = theta[c, 0], 1 + 2 * d
            for a in range(d):
                centred[a] = x[i, a] - theta[c, 1 + a]
                z = scales[c, a] * centred[a]
                for b in range(a):
                    z += theta[c, below + b] * centred[b]
                below += a
                score += theta[c, 1 + d + a] - z * z / 2
            scores[c] = score
        total += log_sum_exp(scores)
    return total - n * log_sum_exp(theta[:, 0])


@program
def gmm(rng, d=20):
    return mixture_loglik, (rng.normal(size=(25, 1 + 2 * d + d * (d - 1) // 2)) / 5, rng.normal(size=(1000, d)))


@njit
def logistic(x):
    return 1 / (1 + math.exp(-x))


@njit
def diagonal_lstm(weights, sequence):
    layers, width = weights.shape[0], weights.shape[2]
    hidden, cell, loss = np.zeros((layers, width)), np.zeros((layers, width)), 0.0
    for t in range(len(sequence) - 1):
        x = sequence[t].copy()
        for layer in range(layers):
            w = weights[layer]
            for j in range(width):
                forget, admit = logistic(x[j] * w[0, j] + w[4, j]), logistic(hidden[layer, j] * w[1, j] + w[5, j])
                emit, change = logistic(x[j] * w[2, j] + w[6, j]), math.tanh(hidden[layer, j] * w[3, j] + w[7, j])
                cell[layer, j] = cell[layer, j] * forget + admit * change
                x[j] = hidden[layer, j] = emit * math.tanh(cell[layer, j])
        loss -= np.sum(sequence[t + 1] * (x - log_sum_exp(x)))
    return loss


@program
def lstm(rng):
    return diagonal_lstm, (rng.normal(size=(4, 8, 14)), rng.integers(2, size=(1024, 14)).astype(float))


@njit
def minor(a, row, taken):
    if row == len(a):
        return 1.0
    total, sign = 0.0, 1.0
    for column in range(len(a)):
        if not taken[column]:
            taken[column] = True
            total += sign * a[row, column] * minor(a, row + 1, taken)
            taken[column], sign = False, -sign
    return total


@njit
def determinant_by_minors(a):
    return minor(a, 0, np.zeros(len(a), np.bool_))


@program
def det(rng):
    return determinant_by_minors, (rng.normal(size=(8, 8)),)


@njit(fastmath=True)
def wave_misfit(speed, seen):
    """A seismic inversion: a linear stencil whose coefficients are the unknowns."""
    n = len(speed)
    old, now, new, misfit = np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n)), 0.0
    for t in range(len(seen)):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                curvature = now[i - 1, j] + now[i + 1, j] + now[i, j - 1] + now[i, j + 1] - 4 * now[i, j]
                new[i, j] = 2 * now[i, j] - old[i, j] + speed[i, j] * curvature
        new[n // 2, n // 2] += math.sin(t / 5)
        for j in range(n):
            misfit += (new[n // 3, j] - seen[t, j]) ** 2
        old, now, new = now, new, old
    return misfit


@program
def wave(rng):
    return wave_misfit, (rng.uniform(0.2, 0.3, (200, 200)), rng.normal(size=(300, 200)) / 10)


@njit(parallel=True, fastmath=True)
def gravity(x, mass):
    energy = 0.0
    for i in prange(len(x)):
        for j in range(len(x)):
            dx, dy, dz = x[i, 0] - x[j, 0], x[i, 1] - x[j, 1], x[i, 2] - x[j, 2]
            energy -= mass[i] * mass[j] / math.sqrt(dx * dx + dy * dy + dz * dz + 0.01)
    return energy / 2


@program
def n_body(rng):
    return gravity, (rng.normal(size=(1500, 3)), rng.random(1500))


@njit
def dense_network(w, x):
    """Whole-array statements, which Numba hands to BLAS."""
    for layer in range(len(w)):
        x = np.tanh(x @ w[layer])
    return np.sum(x * x)


@program
def arrays(rng):
    return dense_network, (rng.normal(size=(3, 128, 128)) / 12, rng.normal(size=(64, 128)))
