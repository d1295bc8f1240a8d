"""Matrix products in each transposition, and factorisations, both tiny and large."""

from functools import partial

import numpy as np

import nbdiff as nd

from . import normal

PRODUCTS = {"square": (1024, 1024, 1024), "hidden": (1024, 384, 1536), "vocabulary": (256, 768, 50_000)}
FACTORISATIONS = {
    "cholesky": nd.linalg.cholesky,
    "inv": nd.linalg.inv,
    "slogdet": lambda a: nd.linalg.slogdet(a)[1],
    "eigvalsh": nd.linalg.eigvalsh,
}


class Product:
    params = (list(PRODUCTS), ["a b", "a.T b", "a b.T"])
    param_names = ("shape", "form")

    def setup(self, shape, form):
        m, k, n = PRODUCTS[shape]
        a = normal(k, m).T if form.startswith("a.T") else normal(m, k)
        b = normal(n, k).T if form.endswith("b.T") else normal(k, n)
        self.multiply = partial(nd.matmul, a, b)
        self.multiply()

    def time_product(self, *_):
        self.multiply()


class Factorisation:
    """The compiled value and gradient."""

    params = (list(FACTORISATIONS), [(20_000, 3, 3), (2_000, 10, 10), (1_000, 1_000)])
    param_names = ("function", "shape")

    def setup(self, name, shape):
        root, f = normal(*shape, dtype="float64"), FACTORISATIONS[name]
        matrices = root @ root.mT + shape[-1] * np.eye(shape[-1])
        self.call = partial(nd.jit(nd.value_and_grad(lambda a: f(a).sum())), matrices)
        self.call()

    def time_gradient(self, *_):
        self.call()
