"""Fit a GARCH(1, 1) model by maximum likelihood. The likelihood is plain Numba code, and nbdiff differentiates it."""

import argparse
import math

import numba
import numpy as np

import nbdiff as nd

TRUE = np.array([0.05, 0.1, 0.85])


@numba.njit
def negative_log_likelihood(params, returns, variances):
    omega, alpha, beta = params[0], params[1], params[2]
    variance, total = np.var(returns), 0.0
    for t in range(len(returns)):
        variances[t] = variance = max(variance, 1e-8)
        total += 0.5 * (math.log(2 * math.pi * variance) + returns[t] ** 2 / variance)
        variance = omega + alpha * returns[t] ** 2 + beta * variance
    return total


def simulate(omega, alpha, beta, days):
    returns, variance = np.random.default_rng(0).normal(size=days), omega / (1 - alpha - beta)
    for t in range(days):
        returns[t] *= math.sqrt(variance)
        variance = omega + alpha * returns[t] ** 2 + beta * variance
    return returns


def plot(path, returns, variances):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(9, 3.5), layout="constrained")
    days, band = np.arange(len(returns))[-1000:], 2 * np.sqrt(variances[-1000:])
    axes.plot(days, returns[-1000:], color="0.3", linewidth=0.5, label="simulated return")
    axes.fill_between(days, -band, band, alpha=0.3, label="fitted: two standard deviations")
    axes.set(xlabel="day", ylabel="return", title="GARCH(1, 1): the last 1,000 days")
    figure.legend(ncols=2, loc="outside lower center", frameon=False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save a plot of the fit")
    arguments = parser.parse_args()

    returns, variances = simulate(*TRUE, days=5000), np.empty(5000)
    bounds = [(1e-6, None), (0, 1), (0, 1)]
    likelihood = nd.from_numba(negative_log_likelihood)  # compiled code fills no ndarray, so it gets scratch space
    fit = nd.scipy.minimize(lambda x: likelihood(x, returns, nd.zeros(5000)), [0.2, 0.2, 0.5], bounds=bounds)
    information = nd.hessian(negative_log_likelihood)(fit.x, returns, variances)
    errors = np.sqrt(np.diag(np.linalg.inv(information)))
    for name, estimate, error, true in zip(["omega", "alpha", "beta"], fit.x, errors, TRUE):
        print(f"{name:>5} = {estimate:.3f} +- {error:.3f} (true {true})")
    if arguments.plot:
        negative_log_likelihood(fit.x, returns, variances)  # fills in the variances of the fitted model
        plot(arguments.plot, returns, variances)


if __name__ == "__main__":
    main()
