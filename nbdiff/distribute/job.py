"""This process as one rank of an MPI job, which ends as a whole when any rank fails."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
from typing import Any

import numpy as np

from nbdiff.kernels.collective import Summation
from nbdiff.runtime import cores, launcher

_FAREWELL, _ANNOUNCEMENT = 0, 1  # tags
_MESSAGE_BYTES = 1 << 30  # before MPI 4, a count has 32 bits
_STILL_RUNNING = np.iinfo(np.int64).max


class Job:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._world = world = mpi.COMM_WORLD.Dup()  # keeps our messages apart from the user's
        self.rank, self.size = world.rank, world.size
        self._share_cores()
        # A rank that exits says how many exchanges it took part in, so that nobody waits for it in a later one.
        self._exchanges, self._lifetimes = 0, np.full((self.size, 1), _STILL_RUNNING)
        self._others = [other for other in range(self.size) if other != self.rank]
        self._farewells = [world.Irecv(self._lifetimes[other], other, _FAREWELL) for other in self._others]
        atexit.register(self._leave)
        self._summation = Summation(self._sum)
        self.summation_address = ctypes.cast(self._summation, ctypes.c_void_p).value

    def _share_cores(self) -> None:
        ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        machine = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        sharing = sum(bool(ours & theirs) for theirs in machine.allgather(ours))
        cores.limit_threads(int(min(len(ours), cores.quota())) // sharing)
        machine.Free()

    def _leave(self) -> None:
        if not self._mpi.Is_finalized():
            count = np.array([self._exchanges], np.int64)
            sent = [self._world.Isend(count, other, _FAREWELL) for other in self._others]
            self._mpi.Request.Waitall(sent + self._farewells)

    def _wait(self, request: Any) -> None:
        while self._lifetimes.min() >= self._exchanges:
            if self._mpi.Request.Waitany([request, *self._farewells]) == 0:
                return
        raise RuntimeError(
            f"rank {self._lifetimes.argmin()} has exited, and rank {self.rank} is waiting for it. "
            "Every rank must take the same number of steps."
        )

    def _begin(self, action: str, array: np.ndarray) -> None:
        """Check with a neighbour that both are about to do the same, since MPI may hang if they are not."""
        self._exchanges += 1
        ours, theirs = f"{action} {array.size} {array.dtype.char}".encode().ljust(40), bytearray(40)
        previous, following = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        sent = self._world.Isend(ours, following, _ANNOUNCEMENT)
        self._wait(self._world.Irecv(theirs, previous, _ANNOUNCEMENT))
        self._wait(sent)
        if ours != theirs:
            raise RuntimeError(
                f"ranks {previous} and {self.rank} are out of step. Every rank must broadcast and average "
                "in the same order, with the same shapes and dtypes."
            )

    def _sum(self, address: int, length: int, itemsize: int) -> None:
        try:
            array = np.frombuffer(self._mpi.buffer.fromaddress(address, length * itemsize), f"f{itemsize}")
            self._begin("sum", array)
            self._wait(self._world.Iallreduce(self._mpi.IN_PLACE, array))
        except BaseException:  # nothing can be raised through compiled code, and MPI cannot recover
            launcher.abort_on_error()
            sys.excepthook(*sys.exc_info())

    def from_first(self, array: np.ndarray) -> np.ndarray:
        """Rank 0's array, which must have the same shape and dtype as this one."""
        received = np.array(array, order="C")
        self._begin("broadcast", received)
        data = received.reshape(-1).view(np.uint8)
        for start in range(0, len(data), _MESSAGE_BYTES):
            self._wait(self._world.Ibcast(data[start : start + _MESSAGE_BYTES]))
        return received


def join() -> Job | None:
    """The job that a launcher started this process in, if it has other ranks."""
    if not launcher.is_launched():
        return None
    launcher.abort_on_error()  # again, in case the script has set a hook of its own
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError('running under mpiexec needs mpi4py: install nbdiff-numba with its "mpi" extra') from error
    if MPI.COMM_WORLD.size < (launched := launcher.announced_ranks()):
        raise RuntimeError(
            f"mpiexec started {launched} ranks, but MPI sees {MPI.COMM_WORLD.size}. "
            "Use the mpiexec of the MPI library that mpi4py loads."
        )
    return Job(MPI) if MPI.COMM_WORLD.size > 1 else None
