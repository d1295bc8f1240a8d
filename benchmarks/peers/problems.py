"""Losses whose value and gradient are timed. Each returns `(loss(xp, x, *data), x, *data)`, for any NumPy-like `xp`."""

import numpy as np

SMALL, LARGE, SPECTRAL = {}, {}, {}


def problem(group):
    return lambda make: group.setdefault(make.__name__, make)


def log_sum_exp(xp, scores, axis):
    peak = xp.amax(scores, axis=axis, keepdims=True)
    return peak + xp.log(xp.sum(xp.exp(scores - peak), axis=axis, keepdims=True))


@problem(SMALL)
def poisson_regression(rng):
    """500 rows, 12 coefficients."""

    def loss(xp, beta, design, counts):
        eta = design @ beta
        return xp.sum(xp.exp(eta) - counts * eta)

    return loss, rng.normal(size=12) / 10, rng.normal(size=(500, 12)), rng.poisson(2, 500).astype(float)


@problem(SMALL)
def paired_comparisons(rng):
    """The strengths of 60 players, gathered for 2,000 games."""

    def loss(xp, strength, winner, loser):
        return xp.sum(xp.log1p(xp.exp(strength[loser] - strength[winner]))) + 0.1 * xp.sum(strength**2)

    return loss, rng.normal(size=60), *rng.integers(60, size=(2, 2000))


@problem(SMALL)
def smoothing(rng):
    """A second-difference penalty on 2,000 points."""

    def loss(xp, curve, seen):
        return xp.sum((curve - seen) ** 2) + 50 * xp.sum((curve[2:] - 2 * curve[1:-1] + curve[:-2]) ** 2)

    return loss, *rng.normal(size=(2, 2000))


@problem(SMALL)
def recurrence(rng):
    """A variance filter over 300 steps."""

    def loss(xp, p, returns):
        floor, gain, memory = p[0], p[1], p[2]

        def step(state, value):
            variance, total = state
            return floor + gain * value**2 + memory * variance, total + xp.log(variance) + value**2 / variance

        return xp.fold(step, (floor + 1, floor * 0), returns)[1]

    return loss, np.array([0.1, 0.1, 0.8]), rng.normal(size=300)


def network(rng, batch, width, depth):
    def loss(xp, weights, x, targets):
        for layer in range(depth):
            x = xp.tanh(x @ weights[layer])
        return xp.mean(log_sum_exp(xp, x, 1)) - xp.mean(x * targets)

    weights = rng.normal(size=(depth, width, width)) / np.sqrt(width)
    return loss, *(x.astype("f4") for x in (weights, *rng.normal(size=(2, batch, width))))


@problem(SMALL)
def small_network(rng):
    """3 layers of 24, batch 20, float32."""
    return network(rng, 20, 24, 3)


@problem(LARGE)
def large_network(rng):
    """3 layers of 384, batch 256, float32."""
    return network(rng, 256, 384, 3)


@problem(LARGE)
def stencil(rng):
    """A five-point residual on a 600 x 600 grid."""

    def loss(xp, u):
        centre = u[1:-1, 1:-1]
        return xp.sum((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * centre + centre**3) ** 2)

    return loss, rng.normal(size=(600, 600))


@problem(LARGE)
def pair_potential(rng):
    """Lennard-Jones between 400 particles in three dimensions."""

    def loss(xp, x, diagonal):
        inverse = 1 / (xp.sum((x[:, None] - x[None]) ** 2, axis=2) + diagonal) ** 3
        return xp.sum(inverse * (inverse - 1))

    return loss, 20 * rng.random((400, 3)), np.eye(400) + 0.5


@problem(LARGE)
def clustering(rng):
    """Soft k-means: 5,000 points, 20 centres, 8 dimensions."""

    def loss(xp, centres, points):
        return -xp.sum(log_sum_exp(xp, -xp.sum((points[:, None] - centres[None]) ** 2, axis=2), 1))

    return loss, rng.normal(size=(20, 8)), rng.normal(size=(5000, 8))


@problem(LARGE)
def factorisation(rng):
    """Rank-16 factors of 3,000 users and items, gathered for 50,000 ratings, float32."""

    def loss(xp, factors, user, item, rating):
        return xp.sum((xp.sum(factors[user] * factors[item], axis=1) - rating) ** 2)

    factors, rating = rng.normal(size=(3000, 16)).astype("f4"), rng.normal(size=50_000).astype("f4")
    return loss, factors, *rng.integers(3000, size=(2, 50_000)), rating


@problem(LARGE)
def odd_products(rng):
    """3,001 x 67 by 67 x 13, and back."""

    def loss(xp, w, x):
        return xp.sum((xp.tanh(x @ w) @ w.T - x) ** 2)

    return loss, rng.normal(size=(67, 13)) / 8, rng.normal(size=(3001, 67))


@problem(SPECTRAL)
def phase_retrieval(rng):
    """The phases of a 256 x 256 pupil, from the sizes of its Fourier transform."""

    def loss(xp, phase, aperture, seen):
        return xp.sum((xp.abs(xp.fft.fft2(aperture * xp.exp(1j * phase))) - seen) ** 2)

    return loss, rng.normal(size=(256, 256)), *rng.random((2, 256, 256))


@problem(SPECTRAL)
def split_step(rng):
    """100 rounds of the nonlinear Schrodinger equation on 4,096 points, by the first wave's height."""

    def loss(xp, height, dispersion, strengths):
        def advance(state, strength):
            u = state[0] * xp.exp(1j * strength * (state[0].real ** 2 + state[0].imag ** 2))
            return (xp.fft.ifft(xp.fft.fft(u) * dispersion),)

        return xp.sum(xp.abs(xp.fold(advance, (height + 0j,), strengths)[0]) ** 4)

    frequencies = np.fft.fftfreq(4096, 0.01)
    return loss, 1 / np.cosh(np.linspace(-20, 20, 4096)), np.exp(-0.2j * frequencies**2), np.full(100, 0.01)
