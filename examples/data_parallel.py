"""Train a small network on two interleaved spirals, with each batch divided among the ranks.

    mpiexec -n 2 python examples/data_parallel.py

Without mpiexec it runs as one rank, and learns the same weights, to rounding.
"""

import numpy as np

import nbdiff as nd


def spirals(rng, count):
    labels, angle = rng.integers(2, size=count), rng.uniform(1, 8, count)
    turned = angle + np.pi * labels
    points = angle[:, None] * np.column_stack([np.cos(turned), np.sin(turned)]) + rng.normal(0, 0.3, (count, 2))
    return (points / 4).astype(np.float32), labels


def main():
    data, rng = np.random.default_rng(0), nd.random.default_rng(0)  # every rank draws the same batches
    model = nd.nn.Sequential([nd.nn.Dense(2, 64, rng=rng), nd.tanh, nd.nn.Dense(64, 2, rng=rng)])
    optimizer = nd.distribute.data_parallel(nd.optim.SAM(nd.optim.AdamW(2e-2), rho=0.02), model)

    @nd.jit
    def step(x, labels):
        nd.distribute.set_weight(len(x))
        return optimizer.minimize(lambda: nd.nn.cross_entropy(model(x), labels), model.trainable_variables)

    for i in range(1, 3001):
        loss = step(*nd.distribute.shard(spirals(data, 255)))
        if i % 500 == 0 and nd.distribute.rank() == 0:
            print(f"step {i:4}  loss {loss:.4f}")

    x, labels = nd.distribute.shard(spirals(data, 2000))
    nd.distribute.set_weight(len(x))
    accuracy = nd.distribute.average(nd.mean(nd.argmax(model(x), axis=1) == labels))
    if nd.distribute.rank() == 0:
        print(f"accuracy {accuracy:.1%} on {nd.distribute.size()} rank(s)")


if __name__ == "__main__":
    main()
