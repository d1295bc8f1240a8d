"""Learn weights from which a few gradient steps fit any sine wave, given ten of its points.

This is model-agnostic meta-learning (C. Finn, P. Abbeel and S. Levine, 2017), with its second-order terms: the outer
gradient goes through the inner optimizer's step.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from tqdm import trange

import nbdiff as nd
from nbdiff import nn

TASKS, SHOTS = 25, 10

rng = nd.random.default_rng(0)
model = nn.Sequential(nn.Dense(1, 40, rng), nn.relu, nn.Dense(40, 40, rng), nn.relu, nn.Dense(40, 1, rng))
inner, outer = nd.optim.SGD(0.01), nd.optim.Adam(1e-3)


def random_wave():
    amplitude, phase = rng.uniform(0.1, 5), rng.uniform(0, np.pi)
    return lambda x: amplitude * np.sin(x - phase)


def random_points(wave, count=SHOTS):
    x = rng.uniform(-5, 5, (count, 1))
    return x, wave(x)


def error(weights, x, y):
    return np.mean((nn.functional_call(model, weights, x) - y) ** 2)


def adapted(x, y, steps):
    """The model's weights after so many steps on these points. The model itself stays as it is."""
    weights = model.named_variables()
    state = inner.init(weights)
    for _ in range(steps):
        weights, state = inner.update(nd.grad(error)(weights, x, y), state, weights)
    return weights


def error_on_new_tasks(steps, count=TASKS):
    def one_task(_):  # under vmap, each task draws numbers of its own
        wave = random_wave()
        return error(adapted(*random_points(wave), steps), *random_points(wave))

    return nd.vmap(one_task)(np.arange(count)).mean()


def plot(path, errors):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    wave, grid = (lambda x: 3.5 * np.sin(x - 2)), np.linspace(-5, 5, 200)[:, None]
    x, y = random_points(wave)
    left.plot(grid, wave(grid), color="0.7", linewidth=4, label="a new wave")
    for steps, style in (0, ":"), (1, "--"), (10, "-"):
        fitted = nn.functional_call(model, adapted(x, y, steps), grid)
        left.plot(grid, fitted.numpy(), style, label=f"after {steps} step{'s' * (steps != 1)}")
    left.plot(x.numpy(), y.numpy(), "ko", label=f"its {SHOTS} known points")
    left.set(xlabel="x", ylabel="y", title="Adapting to one wave")
    for label, curve in errors.items():
        right.plot(list(curve), list(curve.values()), "o-", label=label)
    right.set(xlabel="gradient steps", ylabel="mean squared error", title="Adapting to 200 waves")
    left.legend(fontsize="small", ncols=3, loc="upper center")
    left.set_ylim(-4.5, 6.5)
    right.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--plot", default="maml.png")
    options = parser.parse_args()

    def learning_curve():
        return {steps: error_on_new_tasks(steps, 200).item() for steps in (0, 1, 2, 5)}

    errors = {"from random weights": learning_curve()}
    step = nd.jit(lambda: outer.minimize(lambda: error_on_new_tasks(1), model.trainable_variables))
    for _ in trange(options.steps, unit="step"):
        step()
    errors["from learned weights"] = learning_curve()
    for label, curve in errors.items():
        print(f"error after one step {label}: {curve[1]:.2f}")
    plot(options.plot, errors)


if __name__ == "__main__":
    main()
