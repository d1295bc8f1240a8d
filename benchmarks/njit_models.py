"""Six models as a Numba user would write them, each with arguments. The first argument is differentiated."""

import math

import numpy as np
from numba import njit, prange


@njit
def garch(params, returns, variances):
    omega, alpha, beta = params[0], params[1], params[2]
    variances[0] = np.var(returns)
    total = 0.0
    for t in range(len(returns)):
        if t > 0:
            variances[t] = omega + alpha * returns[t - 1] ** 2 + beta * variances[t - 1]
        variances[t] = min(max(variances[t], 0.6), 1.6)
        total += 0.5 * (math.log(2 * math.pi * variances[t]) + returns[t] ** 2 / variances[t])
    return total


@njit
def lennard_jones(positions, cutoff):
    energy = 0.0
    for i in prange(positions.shape[0]):
        for j in range(i + 1, positions.shape[0]):
            r2 = 0.0
            for k in range(3):
                r2 += (positions[i, k] - positions[j, k]) ** 2
            if r2 > cutoff * cutoff:
                continue
            inverse6 = 1.0 / r2**3
            energy += 4.0 * inverse6 * (inverse6 - 1.0)
    return energy


@njit
def heat(u, rate, steps):
    following = np.empty_like(u)
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            following[i] = u[i] + rate * (u[i + 1] - 2.0 * u[i] + u[i - 1])
        u[1:-1] = following[1:-1]
    return np.sum(u * u)


@njit
def kalman(params, observations):
    transition = np.array([[1.0, params[0]], [0.0, params[1]]])
    process, noise = np.eye(2) * params[2], np.eye(2) * params[3]
    mean, covariance, total = np.zeros(2), np.eye(2), 0.0
    for y in observations:
        mean = transition @ mean
        covariance = transition @ covariance @ transition.T + process
        spread = covariance + noise
        precision = np.linalg.inv(spread)
        residual, gain = y - mean, np.dot(covariance, precision)
        total -= 0.5 * (np.dot(residual, precision @ residual) + np.log(np.linalg.det(spread)))
        mean += gain @ residual
        covariance = covariance - gain @ covariance
    return total


@njit
def _kepler(anomaly, eccentricity):
    x = anomaly
    while True:
        step = (x - eccentricity * np.sin(x) - anomaly) / (1.0 - eccentricity * np.cos(x))
        x -= step
        if abs(step) < 1e-13:
            return x


@njit
def newton(anomalies, eccentricity):
    total = 0.0
    for anomaly in anomalies:
        total += _kepler(anomaly, eccentricity) ** 2
    return total


@njit
def _soft_minimum(a, b, c, gamma):
    least = min(a, b, c)
    return least - gamma * math.log(
        math.exp((least - a) / gamma) + math.exp((least - b) / gamma) + math.exp((least - c) / gamma)
    )


@njit
def soft_dtw(x, y, gamma):
    cost = np.full((len(x) + 1, len(y) + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(1, len(x) + 1):
        for j in range(1, len(y) + 1):
            cost[i, j] = (x[i - 1] - y[j - 1]) ** 2 + _soft_minimum(
                cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1], gamma
            )
    return cost[-1, -1]


def models():
    rng = np.random.default_rng(0)
    lattice = np.stack(np.meshgrid(*[np.arange(6.0)] * 3), -1).reshape(-1, 3)
    return {
        "garch": (garch, np.array([0.1, 0.2, 0.7]), rng.normal(size=5000), np.empty(5000)),
        "lennard_jones": (lennard_jones, 1.1 * lattice + 0.03 * rng.normal(size=lattice.shape), 2.5),
        "heat": (heat, rng.normal(size=500), 0.2, 200),
        "kalman": (kalman, np.array([0.1, 0.9, 0.2, 0.5]), rng.normal(size=(300, 2))),
        "newton": (newton, rng.uniform(0, 3, 2000), 0.5),
        "soft_dtw": (soft_dtw, rng.normal(size=100), rng.normal(size=120), 0.5),
    }
