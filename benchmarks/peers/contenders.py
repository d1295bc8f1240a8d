"""For each library, `(loss, x, *data) -> call`, where `call()` gives the value and the gradient by `x`."""

import functools


class Namespace:
    """A library's NumPy-like module, with a `fold` over the first axis."""

    def __init__(self, module, fold=None, **extras):
        self.module = module
        vars(self).update(extras, fold=fold or (lambda step, state, xs: functools.reduce(step, xs, state)))

    def __getattr__(self, name):
        return getattr(self.module, name)


def scanning(scan):
    return lambda step, state, xs: scan(lambda carry, x: (step(carry, x), None), state, xs)[0]


def nbdiff_eager(loss, *arrays):
    import nbdiff as nd

    return functools.partial(nd.value_and_grad(functools.partial(loss, Namespace(nd))), *map(nd.asarray, arrays))


def nbdiff_jit(loss, *arrays):
    import nbdiff as nd

    both = nd.jit(nd.value_and_grad(functools.partial(loss, Namespace(nd, scanning(nd.scan)))))
    return functools.partial(both, *map(nd.asarray, arrays))


def jax_jit(loss, *arrays):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    both = jax.jit(jax.value_and_grad(functools.partial(loss, Namespace(jax.numpy, scanning(jax.lax.scan)))))
    arrays = [jax.numpy.asarray(x) for x in arrays]

    def call():
        value, gradient = both(*arrays)
        return value, gradient.block_until_ready()

    return call


def pytensor_jit(loss, *arrays):
    import pytensor
    import pytensor.tensor as pt

    def fold(step, state, xs):
        histories = pytensor.scan(lambda x, *carry: step(carry, x), [xs], list(state), return_updates=False)
        return [history[-1] for history in histories]

    symbols = [pt.tensor(dtype=x.dtype, shape=x.shape) for x in arrays]
    with pytensor.config.change_flags(floatX=str(arrays[0].dtype)):
        value = loss(Namespace(pt, fold, amax=pt.max), *symbols)
        return functools.partial(
            pytensor.function(symbols, [value, pt.grad(value, symbols[0])], trust_input=True), *arrays
        )


def torch_eager(loss, *arrays):
    import torch

    (x, *data), xp = map(torch.tensor, arrays), Namespace(torch)
    x.requires_grad_()

    def call():
        value = loss(xp, x, *data)
        return value.detach(), *torch.autograd.grad(value, x)

    return call


def autograd_eager(loss, *arrays):
    import autograd
    import autograd.numpy

    return functools.partial(autograd.value_and_grad(functools.partial(loss, Namespace(autograd.numpy))), *arrays)


MODES = {
    "compiled": {"nbdiff": nbdiff_jit, "jax": jax_jit, "pytensor": pytensor_jit},
    "eager": {"nbdiff": nbdiff_eager, "torch": torch_eager, "autograd": autograd_eager},
    "spectral": {"nbdiff": nbdiff_jit, "jax": jax_jit},
}
