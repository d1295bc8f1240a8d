"""Under `mpiexec`, an uncaught exception must end every rank, or the others would wait for this one for ever."""

import os
import signal
import sys
import time
from typing import Any

_SIZES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
_SLURM_SIZE = "SLURM_STEP_NUM_TASKS"


def announced_ranks() -> int:
    """How many ranks the launcher says that it started. Those that speak PMIx do not say."""
    return max(int(os.environ.get(name) or 0) for name in _SIZES)


def is_launched() -> bool:
    may_have_others = "PMIX_RANK" in os.environ and not announced_ranks() and os.environ.get(_SLURM_SIZE) != "1"
    if announced_ranks() <= 1 and not may_have_others:
        return False
    import multiprocessing

    return multiprocessing.current_process().name == "MainProcess"  # a worker inherits its rank's environment


class _Abort:
    def __init__(self, report: Any) -> None:
        self.report = report

    def __call__(self, *exception: Any) -> None:
        if sys.flags.inspect or hasattr(sys, "ps1"):  # at a prompt, the rank lives on
            self.report(*exception)
            return
        try:
            self.report(*exception)
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.2)  # the launcher drops output that it has not yet passed on
        finally:
            if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized() and not mpi.Is_finalized():
                mpi.COMM_WORLD.Abort(1)
            os.kill(os.getpid(), signal.SIGTERM)  # before MPI has started, MPICH overlooks a mere exit status


def abort_on_error() -> None:
    if is_launched() and not isinstance(sys.excepthook, _Abort):
        sys.excepthook = _Abort(sys.excepthook)
