"""Hamiltonian Monte Carlo on the eight-schools model. The sampler is plain Numba; nbdiff supplies the gradient.

The data are the effects of coaching on test scores, from Rubin (1981), "Estimation in parallel randomized experiments".
"""

import argparse

import numba
import numpy as np

import nbdiff as nd

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SIZE = 2 + len(EFFECTS)


def unpack(q):
    """The mean effect, the spread between schools, and each school's effect. Every q is about standard normal."""
    mu, tau = 5 * q[..., :1], np.exp(q[..., 1:2])
    return mu, tau, mu + tau * q[..., 2:]


def log_density(q):
    """mu ~ Normal(0, 5), tau ~ HalfCauchy(5), theta ~ Normal(mu, tau), effect ~ Normal(theta, error)."""
    _, tau, theta = unpack(q)
    prior = -0.5 * (q[0] ** 2 + nd.sum(q[2:] ** 2)) - nd.log1p((tau[0] / 5) ** 2) + q[1]
    return prior - 0.5 * nd.sum(((EFFECTS - theta) / ERRORS) ** 2)


density_and_slope = nd.to_numba(nd.value_and_grad(log_density), np.zeros(SIZE))


@numba.njit
def transition(rng, q, step, leaps):
    """One trajectory. Returns the next state, and the probability with which its end was accepted."""
    p = rng.standard_normal(SIZE)
    density, slope = density_and_slope(q)
    start, end = density - 0.5 * np.sum(p * p), q
    for _ in range(leaps):
        p = p + 0.5 * step * slope
        end = end + step * p
        density, slope = density_and_slope(end)
        p = p + 0.5 * step * slope
    gain = density - 0.5 * np.sum(p * p) - start
    acceptance = np.exp(min(gain, 0.0)) if np.isfinite(gain) else 0.0
    return end if rng.random() < acceptance else q, acceptance


@numba.njit
def sample(rng, draws, warmup=1000):
    q, step, accepted = np.zeros(SIZE), 0.1, 0.0
    for i in range(warmup):  # tune the step until nine trajectories in ten are accepted
        q, acceptance = transition(rng, q, step, 10)
        step *= np.exp((acceptance - 0.9) / np.sqrt(i + 10))
    chain = np.empty((draws, SIZE))
    for i in range(draws):
        q, acceptance = transition(rng, q, step, 5 + int(10 * rng.random()))
        for j in range(SIZE):
            chain[i, j] = q[j]
        accepted += acceptance
    return chain, accepted / draws


def plot(mu, tau, theta, path):
    import matplotlib.pyplot as plt

    figure, (joint, schools) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    *_, image = joint.hist2d(mu, tau, bins=30, range=[(-8, 17), (0, 15)], density=True, cmap="Blues")
    figure.colorbar(image)
    joint.set(xlabel="mean effect, mu", ylabel="spread between schools, tau", title="Posterior density")
    low, middle, high = np.percentile(theta, [16, 50, 84], axis=0)
    places = np.arange(len(EFFECTS))
    schools.errorbar(places - 0.12, EFFECTS, ERRORS, fmt="s", color="gray", label="measured, with standard error")
    schools.errorbar(places + 0.12, middle, [middle - low, high - middle], fmt="o", label="posterior, central 68%")
    schools.axhline(mu.mean(), color="C0", linestyle=":", label="mean effect, mu")
    schools.set_xticks(places, "ABCDEFGH")
    schools.set(xlabel="school", ylabel="effect of coaching (points)", title="Effects shrink towards the mean")
    schools.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=50_000)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    chain, acceptance = sample(np.random.default_rng(0), options.draws)
    mu, tau, theta = unpack(chain)
    print(f"{options.draws} draws, {acceptance:.0%} accepted")
    print(f"mu  = {mu.mean():.2f} +- {mu.std():.2f}\ntau = {tau.mean():.2f} +- {tau.std():.2f}")
    if options.plot:
        plot(mu[:, 0], tau[:, 0], theta, options.plot)


if __name__ == "__main__":
    main()
