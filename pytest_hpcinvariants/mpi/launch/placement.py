"""What launchers and schedulers tell a process through its environment.

The keeper imports this module without the package, so it uses the standard library alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

#: Marks a rank of one of our pools. It lists descriptors: briefing, channel, traces.
RANK_VARIABLE = "HPCINVARIANTS_RANK"

# Rank, size and local rank. An mpiexec inside a Slurm step knows better than Slurm does.
_LAUNCHERS = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("PMIX_RANK", "PMIX_SIZE", "PMIX_LOCAL_RANK"),
]
_ALLOCATIONS = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE", "FLUX_URI"]
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # the batch script and the interactive shell


class Placement(NamedTuple):
    rank: int
    size: int | None
    local_rank: int | None


def placement(environ: Mapping[str, str]) -> Placement | None:
    """This process's place in a job, or None if no launcher started it."""

    def number(name: str) -> int | None:
        return int(environ[name]) if environ.get(name, "").isdecimal() else None

    step = number("SLURM_STEP_ID")
    in_slurm_step = step is not None and step < _FIRST_SPECIAL_SLURM_STEP
    for rank_name, size_name, local_name in _LAUNCHERS:
        rank = number(rank_name)
        if rank is not None and (in_slurm_step or rank_name != "SLURM_PROCID"):
            local_rank = number(local_name)
            if local_rank is None and in_slurm_step:
                local_rank = number("SLURM_LOCALID")
            return Placement(rank, number(size_name), local_rank)
    return None


def in_allocation(environ: Mapping[str, str]) -> bool:
    """True inside a scheduler's job, where slots are counted and may lie on other hosts."""
    return any(name in environ for name in _ALLOCATIONS)


def without_placement(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment to launch from, in which our own place cannot pass for a new rank's."""
    stale = {name for names in _LAUNCHERS for name in names} | {"PMI_FD", "PMI_PORT"}
    return {name: value for name, value in environ.items() if name not in stale}
