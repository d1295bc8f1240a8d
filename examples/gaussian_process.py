"""Fit a Gaussian process to terrain heights by maximising the marginal likelihood.

The data are one row of the elevation model of the Jacksboro fault, Tennessee, that Matplotlib ships as sample data.
A third of the points are for fitting, and the others show how well the process predicts.
"""

import argparse

import numpy as np
from matplotlib import cbook
from matplotlib.figure import Figure

import nbdiff as nd


def load_transect():
    """Distances in kilometres and heights in metres, from west to east."""
    with np.load(str(cbook.get_sample_data("jacksboro_fault_dem.npz", asfileobj=False))) as terrain:
        heights = terrain["elevation"][len(terrain["elevation"]) // 2].astype(float)
        spacing = terrain["dx"] * 111.3 * np.cos(np.radians((terrain["ymin"] + terrain["ymax"]) / 2))
    return spacing * np.arange(len(heights)), heights


def matern(a, b, amplitude, length):
    """The Matérn covariance of smoothness 3/2. It is plain NumPy code."""
    distance = np.sqrt(3) * np.abs(a[:, None] - b) / length
    return amplitude**2 * (1 + distance) * np.exp(-distance)


def covariance(x, amplitude, length, noise):
    return matern(x, x, amplitude, length) + noise**2 * np.eye(len(x))


def negative_log_likelihood(logarithms, x, y):
    return -nd.stats.multivariate_normal.logpdf(y, cov=covariance(x, *np.exp(logarithms)))


def predict(new, x, y, amplitude, length, noise):
    """The mean and standard deviation of an observation at each new point."""
    factor = nd.linalg.cholesky(covariance(x, amplitude, length, noise))
    between = matern(x, new, amplitude, length)
    weights = nd.linalg.cho_solve((factor, True), between).numpy()
    return y @ weights, np.sqrt(amplitude**2 + noise**2 - np.sum(between * weights, axis=0))


def plot(path, x, heights, seen, mean, deviation):
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(x, mean - 2 * deviation, mean + 2 * deviation, alpha=0.25, label="mean ± 2 standard deviations")
    axes.plot(x, mean, label="posterior mean")
    axes.plot(x[seen], heights[seen], "k.", markersize=5, label="used for the fit")
    axes.plot(x[~seen], heights[~seen], ".", color="C3", markersize=2, label="held out")
    axes.set(xlabel="distance (km)", ylabel="height (m)", title="A transect of the Jacksboro fault")
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save a plot of the fit")
    arguments = parser.parse_args()

    x, heights = load_transect()
    seen = np.random.default_rng(0).random(len(x)) < 1 / 3
    level = heights[seen].mean()
    data = x[seen], heights[seen] - level

    fit = nd.scipy.minimize(negative_log_likelihood, np.log([100.0, 1.0, 10.0]), args=data, method="L-BFGS-B")
    amplitude, length, noise = np.exp(fit.x)
    print(f"amplitude {amplitude:.0f} m, length {length:.2f} km, noise {noise:.1f} m")

    mean, deviation = predict(x, *data, amplitude, length, noise)
    errors = (level + mean - heights)[~seen]
    covered = np.mean(np.abs(errors) < 2 * deviation[~seen])
    print(f"held out: error {np.sqrt(np.mean(errors**2)):.1f} m, {covered:.0%} within two standard deviations")
    if arguments.plot:
        plot(arguments.plot, x, heights, seen, level + mean, deviation)


if __name__ == "__main__":
    main()
