"""Train a small CNN on digits of which 30% have a wrong label, with sharpness-aware minimization and without.

The data is that of `digits.py`. The held-out labels are left as they are.
"""

import argparse
from typing import Any

import numpy as np
from digits import batches, load
from tqdm import tqdm

import nbdiff as nd
from nbdiff import nn

FLIPPED, RHO = 0.3, 0.1
MEASURES = "held-out accuracy", "wrong labels memorised"


def train(data, seed, sharpness_aware, epochs):
    """The two measures after each epoch. A seed gives both methods the same labels, weights and batches."""
    (images, truth), (test_images, test_labels) = data
    rng = nd.random.default_rng(seed)
    wrong = rng.permutation(len(truth)).numpy()[: round(FLIPPED * len(truth))]
    labels = truth.copy()
    labels[wrong] = (truth[wrong] + rng.integers(1, 10, len(wrong)).numpy()) % 10

    hidden: dict[str, Any] = {"activation": "relu", "kernel_initializer": "he_uniform"}
    model = nn.Sequential(
        lambda pixels: pixels - 0.3,  # about their mean
        nn.Conv2D(1, 8, 3, rng, padding="same", **hidden),
        nn.Conv2D(8, 16, 3, rng, padding="same", **hidden),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Dense(4 * 4 * 16, 128, rng, **hidden),
        nn.Dense(128, 10, rng),
    )
    optimizer = nd.optim.SGD(0.03, momentum=0.9)
    if sharpness_aware:
        optimizer = nd.optim.SAM(optimizer, rho=RHO)

    @nd.jit
    def step(images, labels):
        return optimizer.minimize(lambda: nn.cross_entropy(model(images), labels), model.trainable_variables)

    @nd.jit
    def agreement(images, labels):
        return nd.mean(nd.argmax(model(images), axis=-1) == labels)

    history = []
    for _ in tqdm(range(epochs), f"{'SAM' if sharpness_aware else 'SGD'}, seed {seed}", unit="epoch", leave=False):
        for batch in batches(images, labels, rng):
            step(*batch)
        history.append([agreement(test_images, test_labels).item(), agreement(images[wrong], labels[wrong]).item()])
    return history


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{FLIPPED:.0%} of the training labels flipped: mean and range over the seeds")
    for i, axes in enumerate(figure.subplots(1, 2)):
        for name, runs in results.items():
            percent, epochs = 100 * runs[..., i], np.arange(runs.shape[1]) + 1
            axes.plot(epochs, percent.mean(0), label=name)
            axes.fill_between(epochs, percent.min(0), percent.max(0), alpha=0.2)
        axes.set(xlabel="epoch", ylabel=f"{MEASURES[i]} (%)")
        axes.legend()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE", help="save the learning curves")
    options = parser.parse_args()
    if min(options.epochs, options.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")

    data, results = load(), {}
    for name in "SGD", "SAM":
        results[name] = np.array([train(data, seed, name == "SAM", options.epochs) for seed in range(options.seeds)])
        for measure, last in zip(MEASURES, results[name][:, -1].T):
            print(f"{name} {measure}: {last.mean():.1%} (from {last.min():.1%} to {last.max():.1%})")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
