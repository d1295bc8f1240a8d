import tracemalloc

import pytest
from hypothesis import HealthCheck, settings

import nbdiff as nd

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    """A decorator that leaves a function as it is, or compiles it."""
    return nd.jit if request.param == "jit" else (lambda f: f)


@pytest.fixture
def peak_bytes():
    """The most memory that a call holds at once, after a first call has compiled what it needs."""

    def measure(call):
        call()
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure
