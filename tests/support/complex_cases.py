"""Functions of a complex matrix that run in nbdiff and in PyTorch, and the derivatives that are compared."""

from support.oracles import complex_normal


def hermitian(z):
    return z @ z.mT.conj()


def projectors(vectors):
    return vectors[0] * vectors.conj()


CASES = {
    **{
        name: lambda xp, z, name=name: getattr(xp, name)(z)
        for name in "exp log log1p sqrt sin tan tanh asin acos atan asinh acosh atanh abs angle conj real imag".split()
    },
    "arithmetic": lambda xp, z: (z * z.mT - 2j) / (z + 3) ** 2 + z**z.mT + z**1.7,
    "reductions": lambda xp, z: z.prod(0) + z.cumsum(1) + z.cumprod(0).mean(),
    "matmul": lambda xp, z: z @ z.conj() @ z[0],
    "solve": lambda xp, z: xp.linalg.solve(z, z.mT) + xp.linalg.inv(z) * xp.linalg.det(z),
    "slogdet": lambda xp, z: xp.linalg.slogdet(z)[0] + xp.linalg.slogdet(z)[1],
    "norm": lambda xp, z: xp.linalg.norm(z) + xp.linalg.norm(z, "nuc"),
    "cholesky": lambda xp, z: xp.linalg.cholesky(hermitian(z)),
    "eigh": lambda xp, z: projectors(xp.linalg.eigh(hermitian(z))[1]) * xp.linalg.eigvalsh(hermitian(z)),
    "eig": lambda xp, z: (projectors(xp.linalg.eig(z)[1]) * xp.linalg.eig(z)[0]).sum(1),
    "svd": lambda xp, z: xp.matmul(*xp.linalg.svd(z)[::2]),
    "qr": lambda xp, z: xp.linalg.qr(z)[0] + xp.linalg.qr(z)[1],
    "pinv": lambda xp, z: xp.linalg.pinv(z[:2]),
    "fft": lambda xp, z: xp.fft.fft2(z) * xp.fft.ifft(z, norm="ortho"),
    "rfft": lambda xp, z: xp.fft.rfft(xp.fft.irfft(z, 4) ** 2, 5),
}


def derivatives(name, xp, convert, grad, jvp):
    """A tangent, the gradient of a real loss, and the product of its Hessian with a vector."""
    f, z, v = lambda z: CASES[name](xp, z), convert(complex_normal(3, 3)), convert(complex_normal(3, 3, seed=1))
    weights = convert(complex_normal(*f(z).shape, seed=2))
    gradient = grad(lambda z: (weights * f(z) ** 2).real.sum())
    return {"tangent": jvp(f, (z,), (v,))[1], "gradient": gradient(z), "curvature": jvp(gradient, (z,), (v,))[1]}
