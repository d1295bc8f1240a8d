"""The examples that use Numba and SciPy, against answers found without nbdiff."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

from support.examples import run


def printed(capsys, name_count):
    """The first number after each equals sign."""
    lines = [line.split("=")[1] for line in capsys.readouterr().out.splitlines() if "=" in line]
    return [float(line.split()[0]) for line in lines[:name_count]]


def test_hmc_agrees_with_quadrature(monkeypatch, capsys, tmp_path):
    example = run("hmc.py", monkeypatch, "--plot", tmp_path / "hmc.png")
    mu, tau = np.meshgrid(np.linspace(-15, 25, 200), np.arange(0.05, 80, 0.1))
    likelihood = stats.norm.pdf(example["EFFECTS"], mu[..., None], np.hypot(example["ERRORS"], tau[..., None]))
    density = likelihood.prod(-1) * stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5)
    assert_allclose(printed(capsys, 2), [np.average(x, weights=density) for x in (mu, tau)], atol=0.1)
    assert (tmp_path / "hmc.png").stat().st_size


def test_fit_ode_agrees_with_scipy_alone(monkeypatch, capsys, tmp_path):
    pelts = run("fit_ode.py", monkeypatch, "--plot", tmp_path / "fit.png")["PELTS"]

    def residuals(p):
        def growth(y, _):
            return y * [p[0] - p[1] * y[1], p[3] * y[0] - p[2]]

        return np.log(integrate.odeint(growth, p[4:], np.arange(21), rtol=1e-11) / pelts).ravel()

    expected = optimize.least_squares(residuals, [0.5, 0.025, 0.8, 0.025, 30, 4], x_scale="jac", diff_step=1e-5).x
    assert_allclose(printed(capsys, 4), expected[:4], atol=1e-4)
    assert (tmp_path / "fit.png").stat().st_size


def test_garch_recovers_the_parameters_that_it_simulated(monkeypatch, capsys, tmp_path):
    example = run("garch.py", monkeypatch, "--plot", tmp_path / "fit.png")
    assert_allclose(printed(capsys, 3), example["TRUE"], atol=0.03)


def test_seismic_recovers_the_speed(monkeypatch, tmp_path):
    truth, found = run("seismic.py", monkeypatch, "--plot", tmp_path / "speed.png")["speeds"]
    assert np.linalg.norm(found - truth) < 0.1 * np.linalg.norm(0.5 - truth)
    assert (tmp_path / "speed.png").stat().st_size


def test_phase_retrieval_recovers_its_image(monkeypatch, capsys, tmp_path):
    run("phase_retrieval.py", monkeypatch, "--plot", tmp_path / "image.png")
    assert printed(capsys, 1)[0] < 1e-3
    assert (tmp_path / "image.png").stat().st_size


def test_inverse_heat_recovers_its_conductivity(monkeypatch, capsys, tmp_path):
    run("inverse_heat.py", monkeypatch, "--plot", tmp_path / "plate.png")
    assert float(capsys.readouterr().out.split()[2]) < 0.15
    assert (tmp_path / "plate.png").stat().st_size
