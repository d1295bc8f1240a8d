"""The objects in `data/pickles/`, each with a use whose result must stay the same in every release.

A pickle names the functions and classes of this module, so they keep their names too. To add the pickles of a release,
run `python -m support.pickled COMMIT` in `tests/`, with that release installed.
"""

import pickle
import sys
from functools import partial

import numba
import numpy as np
import optree

import nbdiff as nd
from support import DATA

FOLDER = DATA / "pickles"
X = np.linspace(-1, 2, 12).reshape(4, 3)
OPTIMIZERS = {
    "SGD": partial(nd.optim.SGD, 0.1, momentum=0.9, nesterov=True, clipnorm=1.0),
    "Adam": partial(nd.optim.Adam, nd.optim.schedules.CosineDecay(0.1, 10, warmup_steps=1), amsgrad=True),
    "AdamW": partial(nd.optim.AdamW, 0.1, weight_decay=0.5, skip_nonfinite=True),
    "Adamax": partial(nd.optim.Adamax, nd.optim.schedules.ExponentialDecay(0.1, 2, 0.5)),
    "Adagrad": partial(nd.optim.Adagrad, nd.optim.schedules.PiecewiseConstantDecay([1], [0.2, 0.1]), clipvalue=0.5),
    "RMSprop": partial(nd.optim.RMSprop, momentum=0.5, centered=True, global_clipnorm=2.0),
    "Lion": partial(nd.optim.Lion, nd.optim.schedules.Constant(0.1)),
    "SAM": lambda: nd.optim.SAM(nd.optim.Adam(0.1), rho=0.1, adaptive=True),
    "data_parallel": lambda: nd.distribute.data_parallel(nd.optim.Adam(0.1), []),
}


def total(x):
    return nd.sum(nd.tanh(x) ** 2)


def looped(x):
    result = 0.0
    for value in x:
        result += np.sin(value) * value
    return result


class Network(nd.nn.Module):
    def __init__(self, rng):
        nn = nd.nn
        self.embedding, self.attention = nn.Embedding(4, 3, rng), nn.MultiHeadAttention(3, 2, 2, rng, dropout=0.2)
        self.layers = nn.Sequential(
            nn.Conv1D(3, 4, 2, rng, padding="same", activation="tanh"),
            nn.MaxPool1D(),
            nn.BatchNorm(4),
            nn.LSTM(4, 3, rng),
            nn.LayerNorm(3),
            nn.Dropout(0.3, rng),
            nd.jit(nn.Dense(3, 2, rng, activation=nn.gelu)),
        )

    def call(self, x):
        return self.layers(self.attention(x + self.embedding(np.arange(4)))[None])


def step(optimizer, variables):
    optimizer.minimize(lambda: total(X @ variables[0] + variables[1]), variables)
    return [*(x.numpy() for x in variables), optimizer.iterations.numpy()]


def trained(make_optimizer):
    optimizer, variables = make_optimizer(), [nd.Variable(X[:3]), nd.Variable(X[3], name="bias")]
    getattr(optimizer, "base", optimizer).exclude_from_weight_decay(var_names=["bias"])
    for _ in range(2):
        step(optimizer, variables)
    return optimizer, variables


def advanced_generator():
    rng = nd.random.default_rng(7)
    rng.normal(size=5)
    return rng


def on_rows(f):
    return f(X[1])


# For each name, how to make the object and how to use it.
CASES = {
    "tensor": (lambda: nd.asarray(X, "f4").T, lambda x: [x, x + 1]),
    "variable": (lambda: nd.Variable(X, False, "w"), lambda x: [x.assign_add(1.0), x.trainable, x.name == "w"]),
    "indexed_slices": (lambda: nd.IndexedSlices(X[:2], [2, 0], (4, 3)), lambda x: x.to_dense()),
    "module": (lambda: Network(nd.random.default_rng(0)), lambda model: [model(X), *model.variables]),
    "generator": (advanced_generator, lambda rng: [rng.integers(1000, size=4), rng.random(3)]),
    **{name: (partial(trained, make), lambda pair: step(*pair)) for name, make in OPTIMIZERS.items()},
    **{
        transform.__name__: (partial(transform, total), on_rows)
        for transform in (nd.jit, nd.grad, nd.value_and_grad, nd.jacobian, nd.hessian, nd.vmap, nd.recompute_grad)
    },
    "hvp": (lambda: nd.hvp(total), lambda f: f(X[0], X[1])),
    "nested_transforms": (lambda: nd.jit(nd.vmap(nd.grad(total, argnums=(0,)), in_axes=1)), lambda f: f(X)),
    "from_numba": (lambda: nd.from_numba(numba.njit(looped)), lambda f: nd.value_and_grad(f)(X[1])),
}


def arrays_from(name, thing):
    return [np.array(leaf) for leaf in optree.tree_leaves(CASES[name][1](thing))]


def public_callables():
    """Every public function, op and class, by its dotted name. A pickle holds these by reference."""
    spaces = {"": nd} | {f"{name}.": getattr(nd, name) for name in dir(nd) if isinstance(getattr(nd, name), type(nd))}
    found = {prefix + name: getattr(space, name) for prefix, space in spaces.items() for name in dir(space)}
    return {name: thing for name, thing in found.items() if callable(thing)}


def write(commit):
    (folder := FOLDER / commit).mkdir(parents=True)
    for name, (make, _) in CASES.items():
        pickled = pickle.dumps(thing := make())
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((pickled, arrays_from(name, thing))))
    (folder / "callables.pickle").write_bytes(pickle.dumps(public_callables()))


if __name__ == "__main__":
    from support import pickled  # under this name, and not as `__main__`

    pickled.write(sys.argv[1])
