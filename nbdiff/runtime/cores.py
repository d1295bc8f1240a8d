"""How many threads nbdiff may use."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

import numba
import threadpoolctl

from nbdiff.core.version import __version__

MAX_THREADS = 256


def quota(groups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The cores' worth of time that Linux's control groups allow. Threads beyond it would spend it on spinning."""
    limits = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1 or 2
        for folder in (own := Path(group.lstrip("/"))), *own.parents:
            with suppress(OSError, ValueError):  # without a limit there is no file, or it says "max"
                time, period = " ".join((groups / controllers / folder / x).read_text() for x in files).split()
                limits += [int(time) / int(period)] * (int(time) > 0)
    return min(limits)


_allowed = MAX_THREADS if "NUMBA_NUM_THREADS" in os.environ else math.ceil(min(quota(), MAX_THREADS))
MOST = min(numba.config.NUMBA_NUM_THREADS, _allowed)
limit = ctypes.c_int64(MOST)  # the pool reads this at the start of each job


def thread_count() -> int:
    return limit.value


def limit_threads(count: int) -> None:
    """Use at most so many threads from the next job on."""
    limit.value = max(1, min(count, MOST))


class _Controller(threadpoolctl.LibController):
    """threadpoolctl finds a pool by the library that holds it. Ours is in code that llvmlite has loaded."""

    user_api = internal_api = "nbdiff"
    filename_prefixes = "libllvmlite", "llvmlite"
    get_num_threads, set_num_threads = staticmethod(thread_count), staticmethod(limit_threads)

    def get_version(self) -> str:
        return __version__


threadpoolctl.register(_Controller)
