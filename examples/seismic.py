"""Recover the ground's wave speed from recorded waves, through an `@njit` solver that knows nothing of nbdiff.

`--plot FILE` draws the true and the recovered speed, with Matplotlib.
"""

import argparse
import math

import numpy as np
from numba import njit
from scipy import optimize

import nbdiff as nd

SIZE, STEPS = 40, 170
SOURCES = np.array([[3, 10], [3, 30], [36, 10], [36, 30], [20, 3], [20, 36]])


@njit(fastmath=True)
def record(speed, sources, steps):
    """What receivers along the four edges hear of each source. `speed` is in cells per step."""
    n = len(speed)
    heard = np.zeros((len(sources), steps, 4, n))
    for shot in range(len(sources)):
        old, now = np.zeros((n, n)), np.zeros((n, n))
        for t in range(steps):
            for i in range(1, n - 1):
                for j in range(1, n - 1):
                    curvature = now[i - 1, j] + now[i + 1, j] + now[i, j - 1] + now[i, j + 1] - 4 * now[i, j]
                    old[i, j] = 2 * now[i, j] - old[i, j] + speed[i, j] ** 2 * curvature
            phase = ((t - 24) / 7) ** 2
            old[sources[shot, 0], sources[shot, 1]] += (1 - 2 * phase) * math.exp(-phase)
            old, now = now, old
            for k in range(n):
                heard[shot, t, 0, k], heard[shot, t, 1, k] = now[2, k], now[n - 3, k]
                heard[shot, t, 2, k], heard[shot, t, 3, k] = now[k, 2], now[k, n - 3]
    return heard


def invert(iterations=150):
    rows, columns = np.mgrid[:SIZE, :SIZE]
    truth = 0.5 + 0.06 * np.exp(-((rows - 15) ** 2 + (columns - 24) ** 2) / 30)
    truth -= 0.05 * np.exp(-((rows - 26) ** 2 + (columns - 14) ** 2) / 20)
    start, observed = np.full(truth.shape, 0.5), record(truth, SOURCES, STEPS)

    @nd.jit
    @nd.value_and_grad
    def misfit(speed):
        return np.sum((nd.from_numba(record)(speed.reshape(truth.shape), SOURCES, STEPS) - observed) ** 2)

    bounds = optimize.Bounds(0.3, 0.7)  # above 0.707 the scheme is unstable
    found = optimize.minimize(
        lambda x: tuple(part.numpy() for part in misfit(x)),
        start.ravel(),
        jac=True,
        bounds=bounds,
        options={"maxiter": iterations},
    ).x.reshape(truth.shape)
    left = np.linalg.norm(found - truth) / np.linalg.norm(start - truth)
    print(f"error left, as a share of the starting model's = {left:.3f}")
    return truth, found


def plot(truth, found, path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 4))
    for panel, speed, title in zip(panels, (truth, found), ("True speed", "Recovered")):
        panel.imshow(speed, vmin=0.44, vmax=0.56, cmap="RdBu_r")
        panel.plot(SOURCES[:, 1], SOURCES[:, 0], "k*")
        panel.set_title(title)
    figure.colorbar(panels[1].images[0], ax=panels, label="cells per step")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    path, speeds = parser.parse_args().plot, invert()
    if path:
        plot(*speeds, path)
