"""Train a small network to read handwritten digits.

The data is the UCI Optical Recognition of Handwritten Digits set (E. Alpaydin and C. Kaynak), as scikit-learn ships it.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import nbdiff as nd

BATCH = 64


def load():
    """1,347 images to train on and 450 held out, each of shape (8, 8, 1), with their labels."""
    pixels, digits = map(np.asarray, load_digits(return_X_y=True))
    order = np.random.default_rng(0).permutation(len(digits))
    images, labels = (pixels[order].reshape(-1, 8, 8, 1) / 16).astype(np.float32), digits[order]
    return (images[450:], labels[450:]), (images[:450], labels[:450])


def batches(images, labels, rng):
    """One shuffled epoch. The last, smaller batch is left out, so that the step is compiled for one shape."""
    order = rng.permutation(len(labels)).numpy()
    for rows in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
        yield images[rows], labels[rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    epochs = parser.parse_args().epochs

    train, (test_images, test_labels) = load()
    rng = nd.random.default_rng(0)
    model = nd.nn.Sequential(nd.nn.Flatten(), nd.nn.Dense(64, 128, rng), nd.nn.relu, nd.nn.Dense(128, 10, rng))
    optimizer = nd.optim.AdamW(5e-3, weight_decay=1e-2)

    @nd.jit
    def step(images, labels):
        with nd.GradientTape() as tape:
            loss = nd.nn.cross_entropy(model(images), labels)
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return loss

    for _ in (progress := trange(epochs, unit="epoch")):
        losses = [step(*batch).item() for batch in batches(*train, rng)]
        progress.set_postfix(loss=f"{np.mean(losses):.4f}", refresh=False)

    predicted = nd.jit(model.eval())(test_images).numpy().argmax(axis=-1)
    print(f"held-out accuracy: {np.mean(predicted == test_labels):.1%}")


if __name__ == "__main__":
    main()
