"""Data-parallel training on MPI. Under `mpiexec`, importing this joins the job. Otherwise there is one rank."""

from nbdiff.distribute.collectives import average, broadcast, rank, set_weight, shard, size
from nbdiff.distribute.optimizer import data_parallel

__all__ = ["average", "broadcast", "data_parallel", "rank", "set_weight", "shard", "size"]
__dir__ = __all__.copy
