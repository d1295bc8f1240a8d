"""Fit the Lotka-Volterra equations to pelt counts, by differentiating through an adaptive ODE solver.

The data are the thousands of hare and lynx pelts that the Hudson's Bay Company collected from 1900 to 1920,
as tabulated in P. Howard's "Modeling Basics" and in the Stan project's example models.
"""

import argparse

import numpy as np

import nbdiff as nd

YEARS = np.arange(1900, 1921)
HARES = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1,
         40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]  # fmt: skip
LYNX = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4,
        8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]  # fmt: skip
PELTS = np.column_stack([HARES, LYNX])
GUESS = {"birth": 0.5, "predation": 0.025, "death": 0.8, "conversion": 0.025, "start": PELTS[0]}


def growth(t, y, p):
    hares, lynx = y
    return [hares * (p["birth"] - p["predation"] * lynx), lynx * (p["conversion"] * hares - p["death"])]


def simulate(p, years):
    """A row of hares and a row of lynx."""
    return nd.integrate.solve_ivp(growth, (YEARS[0], YEARS[-1]), p["start"], t_eval=years, args=(p,), rtol=1e-7).y


def residuals(p):
    """On a log scale, since the errors of counts grow with the counts."""
    return nd.log(simulate(p, YEARS).T / PELTS)


def plot(p, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    years = np.linspace(YEARS[0], YEARS[-1], 201)
    for name, counts, curve in zip(["hare", "lynx"], PELTS.T, simulate(p, years).numpy()):
        (line,) = axes.plot(years, curve, label=f"{name}, fitted")
        axes.plot(YEARS, counts, "o", color=line.get_color(), label=f"{name}, counted")
    axes.set(xlabel="year", ylabel="pelts (thousands)", xticks=YEARS[::5], ylim=(0, 95), title="Hudson's Bay pelts")
    axes.legend(ncols=4, loc="upper center")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    fit = nd.scipy.least_squares(residuals, GUESS, bounds=(0, np.inf), x_scale=GUESS)
    for name in GUESS:
        print(f"{name:<10} = {np.round(fit.x[name], 4)}")
    print(f"rms log error {np.sqrt(np.mean(fit.fun**2)):.4f} after {fit.nfev} evaluations")
    if options.plot:
        plot(fit.x, options.plot)


if __name__ == "__main__":
    main()
