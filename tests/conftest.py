import tracemalloc

import pytest
from hypothesis import HealthCheck, settings

import nbdiff as nd
from support.processes import HAS_AMD_AVX512

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if HAS_AMD_AVX512 and item.get_closest_marker("avx2_on_amd"):
        pytest.skip("tests/nn/test_with_avx2.py runs it")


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
