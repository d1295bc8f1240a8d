"""Recover a complex image from the intensities of its diffraction patterns, which have lost all phases.

The light passes one of several known random masks before each pattern is taken, as in Candes, Li and Soltanolkotabi,
"Phase retrieval from coded diffraction patterns" (2015). The image is made up: a Siemens star, with rings in its phase.
"""

import argparse

import numpy as np

import nbdiff as nd

SIZE, MASKS, STEPS = 128, 8, 400


def specimen():
    y, x = np.meshgrid(*[np.linspace(-1, 1, SIZE)] * 2, indexing="ij")
    radius, angle = np.hypot(x, y), np.arctan2(y, x)
    star = (np.sin(12 * angle) > 0) & (radius < 0.9)
    return np.where(star, 1.0, 0.4) * np.exp(1j * np.cos(9 * radius))


def amplitudes(image, masks):
    return np.abs(np.fft.fft2(masks * image, norm="ortho"))


def recover(masks, seen, rng):
    image = nd.Variable(rng.normal(size=(SIZE, SIZE)) + 1j * rng.normal(size=(SIZE, SIZE)))
    optimizer = nd.optim.SGD(0.5 / MASKS, momentum=0.8)
    step = nd.jit(lambda: optimizer.minimize(lambda: np.sum((amplitudes(image, masks) - seen) ** 2), [image]))
    for _ in range(STEPS):
        step()
    return image.numpy()


def plot(truth, pattern, found, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplot_mosaic("abp;cdp", figsize=(10, 5.4), width_ratios=[1, 1, 2], layout="constrained")
    for name, image, (top, bottom) in ("true", truth, "ac"), ("recovered", found, "bd"):
        panels[top].imshow(abs(image), cmap="gray", vmin=0, vmax=1)
        panels[bottom].imshow(np.angle(image), cmap="twilight", vmin=-np.pi, vmax=np.pi)
        panels[top].set_title(f"{name} amplitude")
        panels[bottom].set_title(f"{name} phase")
    panels["p"].imshow(np.fft.fftshift(pattern), cmap="magma")
    panels["p"].set_title(f"one of the {MASKS} measured patterns")
    for axes in panels.values():
        axes.set_axis_off()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    rng, truth = np.random.default_rng(0), specimen()
    masks = np.exp(2j * np.pi * rng.random((MASKS, SIZE, SIZE)))
    seen = amplitudes(truth, masks)
    found = recover(nd.asarray(masks), nd.asarray(seen), rng)
    found = found * np.exp(1j * np.angle(np.vdot(found, truth)))  # no intensity can tell the overall phase
    print(f"relative error = {np.linalg.norm(found - truth) / np.linalg.norm(truth):.1e}")
    if options.plot:
        plot(truth, seen[0], found, options.plot)


if __name__ == "__main__":
    main()
