"""How many executors to start when the program does not say."""

from dataservice import cgroups, linux

_SMALL_HOST_CORES = 8
_LEAST_CORES_PER_RANK = 4
_BYTES_PER_EXECUTOR = 512 << 20  # half for the executor and its batches, and half for the rest of the program


def that_fit_in_memory() -> float:
    """How many executors the container's memory limit leaves room for. Infinite without a limit."""
    return cgroups.memory_limit() / _BYTES_PER_EXECUTOR


def _of_cores(cores: int, ranks: int) -> int:
    """On a large host, each rank keeps a core for its loop. On a small one, that would cost too much of the rest."""
    is_large = cores > _SMALL_HOST_CORES and cores >= _LEAST_CORES_PER_RANK * ranks
    return max(1, int(min(cores - ranks * is_large, that_fit_in_memory())))


def for_machine(ranks: int) -> int:
    """For one pool that feeds all `ranks` of this machine."""
    return _of_cores(linux.usable_cores(), ranks)


def for_one_rank(ranks: int) -> int:
    """For executors that feed only one of this machine's `ranks`. A launcher may have bound that to some cores."""
    share = _of_cores(linux.usable_cores(with_parent=ranks > 1), ranks) // ranks
    return max(1, min(share, linux.usable_cores()))
