"""Recover the conductivity of a plate from its steady temperatures, by differentiating through a sparse solve.

The plate is heated at nine places in turn, with its rim kept cold. Every third node has a thermometer, with 1% noise.
"""

import argparse

import numpy as np

import nbdiff as nd

SIDE, NOISE, SMOOTHNESS = 40, 0.01, 30.0
X, Y = np.meshgrid(*[np.linspace(0, 1, SIDE)] * 2)
NODES = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
FROM, TO = np.r_[NODES[1:].ravel(), NODES[:, 1:].ravel()], np.r_[NODES[:-1].ravel(), NODES[:, :-1].ravel()]
RIM, THERMOMETERS = np.r_[NODES[0], NODES[-1], NODES[:, 0], NODES[:, -1]], NODES[1::3, 1::3].ravel()


def blob(x, y, width):
    return np.exp(-((X - x) ** 2 + (Y - y) ** 2) / (2 * width**2))


TRUTH = 1.2 * blob(0.3, 0.65, 0.11) - blob(0.68, 0.32, 0.13)  # the logarithm of the conductivity
HEATERS = np.stack([blob(x, y, 0.04).ravel() for x in (0.2, 0.5, 0.8) for y in (0.2, 0.5, 0.8)], axis=1)


def readings(logarithm):
    """Each edge adds four entries to the matrix, and those that meet add up."""
    k = nd.exp(logarithm).ravel()
    edges = 2 / (1 / k[FROM] + 1 / k[TO])
    rows, columns = np.r_[FROM, TO, FROM, TO, RIM], np.r_[FROM, TO, TO, FROM, RIM]
    matrix = nd.sparse.coo_array((nd.concat([edges, edges, -edges, -edges, k[RIM]]), (rows, columns)))
    return nd.sparse.spsolve(matrix, HEATERS)[THERMOMETERS]


def misfit(logarithm, measured):
    roughness = nd.sum(nd.diff(logarithm, axis=0) ** 2) + nd.sum(nd.diff(logarithm, axis=1) ** 2)
    return nd.sum((nd.log(readings(logarithm) / measured) / NOISE) ** 2) + SMOOTHNESS * roughness


def plot(found, path):
    import matplotlib.pyplot as plt

    figure, both = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    for axes, field, title in zip(both, (TRUTH, found), ("true", "recovered")):
        axes.imshow(field, origin="lower", extent=(0, 1, 0, 1), cmap="RdBu_r", vmin=-1.2, vmax=1.2)
        axes.set(title=title, xlabel="x", ylabel="y")
    both[1].plot(X.ravel()[THERMOMETERS], Y.ravel()[THERMOMETERS], "k.", markersize=2)
    figure.colorbar(both[1].images[0], ax=both, label="log conductivity")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    exact = readings(TRUTH).numpy()
    measured = exact * np.exp(NOISE * np.random.default_rng(0).standard_normal(exact.shape))
    fit = nd.scipy.minimize(misfit, np.zeros_like(TRUTH), args=(measured,), method="L-BFGS-B", tol=1e-6)
    print(f"relative error {np.linalg.norm(fit.x - TRUTH) / np.linalg.norm(TRUTH):.3f} after {fit.nfev} evaluations")
    if options.plot:
        plot(fit.x, options.plot)


if __name__ == "__main__":
    main()
