"""Virtual machines on AMD processors have halted in some tests under AVX-512. See the known gaps in docs/limits.md."""

import pytest

from support import ROOT
from support.processes import HAS_AMD_AVX512, finish, start


@pytest.mark.skipif(not HAS_AMD_AVX512, reason="the marked tests run directly")
def test_the_marked_tests_pass_with_avx2():
    places = ROOT / "tests/nn", ROOT / "tests/integration/test_docs.py"
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    assert "skipped" not in finish(start("-m", "pytest", "-m", "avx2_on_amd", "-pno:cacheprovider", *places, **avx2))
