"""What the ranks of `test_distribute.py` run. The same training runs in the test's own process give the reference."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np

import nbdiff as nd

DATA = np.random.default_rng(0)
X, Y, TOKENS = DATA.normal(size=(7, 3)), DATA.normal(size=7), np.array([0, 0, 1, 2, 4, 4, 2])
BATCHES = [slice(0, 7), slice(4, 5), slice(0, 7), slice(3, 4)]  # uneven shards, and empty ones
OPTIMIZERS = {
    "sgd": lambda wrap: wrap(nd.optim.SGD(0.1, momentum=0.9, global_clipnorm=1.0)),
    "tape": lambda wrap: wrap(nd.optim.AdamW(0.1)),
    "sam inside": lambda wrap: wrap(nd.optim.SAM(nd.optim.AdamW(0.1), rho=0.1)),
    "sam outside": lambda wrap: nd.optim.SAM(wrap(wrap(nd.optim.AdamW(0.1))), rho=0.1),
}


def train(name, mode, distributed):
    """The losses and last weights of a model with a dense, a sparse, a scalar and a missing gradient."""
    rng = np.random.default_rng(nd.distribute.rank())  # only the broadcast makes the ranks agree
    w, table, bias, unused = variables = [nd.Variable(rng.normal(size=shape)) for shape in [3, (6, 2), (), 2]]
    optimizer = OPTIMIZERS[name](lambda x: nd.distribute.data_parallel(x, variables) if distributed else x)

    @mode
    def step(x, y, tokens):
        def loss():
            return nd.mean((nd.tanh(x @ w) + nd.sum(table[tokens], axis=1) + bias - y) ** 2)

        nd.distribute.set_weight(len(x))
        if name != "tape":
            return optimizer.minimize(loss, variables)
        with nd.GradientTape() as tape:
            value = loss()
        optimizer.apply_gradients(zip(tape.gradient(value, variables), variables))
        return nd.distribute.average(value)

    losses = []
    for rows in BATCHES:
        losses.append(step(*nd.distribute.shard((X[rows], Y[rows], TOKENS[rows]))))
        optimizer.learning_rate = 0.05
    return np.concatenate([np.ravel(x) for x in (*losses, w, table, bias, unused)])


def eager(f):
    return f


def counted(run):
    job = nd.distribute.collectives._job
    before = job._exchanges
    return run(), job._exchanges - before


def refusal(run):
    try:
        run()
    except ValueError as error:
        return str(error)


def different_kinds(rank):
    """Gradients that are None, sparse or dense depending on the rank, and of two dtypes."""
    variables = [nd.Variable(np.ones(2, dtype)) for dtype in ("f4", "f8", "f8", "f8")]
    row = nd.IndexedSlices([4.0], [1], (2,))
    gradients = [[np.full(2, 4.0), row, row, None], [None, None, np.full(2, 1 / 3), None]][rank]
    optimizer = nd.distribute.data_parallel(nd.optim.SGD(1.0, weight_decay=0.5), variables)
    nd.distribute.set_weight([1, 3][rank])
    optimizer.apply_gradients(zip(gradients, variables))
    return [x.numpy() for x in variables]


def averages_in_compiled_code(rank):
    @nd.jit
    def run(x):
        nd.distribute.set_weight(1)
        if rank == 0:  # an unused result must not drop the exchange that the other rank waits for
            nd.distribute.average(x)
        kept = nd.distribute.average(x) if rank else 0.0
        return kept, nd.scan(lambda total, _: (nd.distribute.average(total + x), None), 0.0, length=3)[0]

    return [x.item() for x in run(np.float64(rank + 1))]


def succeed(folder):
    from nbdiff.runtime import cores

    rank, found = nd.distribute.rank(), {}
    found["shard"] = nd.distribute.shard({"x": np.arange(5), "y": [5, 6, 7, 8, 9]})
    found["no weight"] = refusal(lambda: nd.distribute.average(1.0))
    nd.distribute.set_weight(0)
    found["zero weight"] = refusal(lambda: nd.distribute.average(1.0))
    for name in OPTIMIZERS:
        for mode in eager, nd.jit:
            found[name, mode.__name__] = counted(lambda name=name, mode=mode: train(name, mode, distributed=True))
    found["kinds"], found["compiled"] = different_kinds(rank), averages_in_compiled_code(rank)
    layer = nd.nn.Dense(2, 2, rng=nd.random.default_rng(rank))
    layer.order, layer.rng = nd.Variable([rank, 1 - rank], trainable=False), nd.random.default_rng(rank)
    nd.distribute.broadcast({"model": layer})
    found["order"], found["draw"] = layer.order.tolist(), layer.rng.random().item()
    found["kernel"], found["threads"] = layer.kernel.numpy(), cores.thread_count()
    found["average"] = nd.distribute.average({"count": rank, "single": np.full(2, rank, "f4")})
    Path(folder, str(rank)).write_bytes(pickle.dumps(found))


def fail(how):
    if how == "before joining" and os.environ["PMI_RANK"] == "1":
        raise KeyError("no such file")
    rank = nd.distribute.rank()
    variables = [nd.Variable(np.ones(3 + (rank if how == "shapes" else 0))), nd.Variable(1.0)]
    optimizer = nd.distribute.data_parallel(nd.optim.SGD(0.1), variables)
    if rank == 1 and how == "raise":
        raise KeyError("a bad batch")
    if rank == 1 and how == "exit":
        sys.exit()
    if how == "lengths":
        nd.distribute.average(np.ones(1 + 50_000 * rank))
    gradients = [np.ones(3), None if rank and how == "kinds" else 1.0]
    nd.jit(lambda: optimizer.apply_gradients(zip(gradients, variables)))()


if __name__ == "__main__":
    {"succeed": succeed, "fail": fail}[sys.argv[1]](sys.argv[2])
