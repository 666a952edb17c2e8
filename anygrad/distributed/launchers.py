"""Consistency checks between a launcher's environment variables and MPI's world size."""

from __future__ import annotations

import os

from anygrad.distributed.errors import DistError

# Set by torchrun, MPICH or Intel MPI, Open MPI, and MVAPICH, in that order.
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
# A scheduler may have started `mpiexec` rather than the ranks, so its count can differ from MPI's.
_TASK_COUNT_VARIABLES = (
    "SLURM_STEP_NUM_TASKS", "FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE", "PALS_LOCAL_SIZE",
)  # fmt: skip
_TASK_INDEX_VARIABLES = ("SLURM_PROCID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
_FIRST_RESERVED_SLURM_STEP_ID = 0xFFFFFFF0  # The batch script and the interactive shell.


def has_peer_processes() -> bool:
    """Return whether a launcher started this process together with others."""
    sizes = _get_world_sizes()
    return any(size != "1" for size in sizes.values()) or _find_scheduler_variable() is not None


def check_world_size(mpi_size: int) -> None:
    """Raise `DistError` if MPI has not connected the processes that the launcher started."""
    for name, size in _get_world_sizes().items():
        if size != str(mpi_size):
            raise DistError(
                f"{name} is {size}, but MPI sees {mpi_size} process(es); launch with "
                f"`mpiexec -n {size} python ...`, from the MPI library that mpi4py loads"
            )
    if mpi_size == 1 and (variable := _find_scheduler_variable()):
        raise DistError(
            f"{variable} is {os.environ[variable]}, but MPI sees 1 process, so the tasks are "
            "not connected; launch with `mpiexec`, `srun --mpi=pmi2` (MPICH) or `srun --mpi=pmix` "
            "(Open MPI), or set WORLD_SIZE=1 to run them independently"
        )


def _get_world_sizes() -> dict[str, str]:
    return {name: size for name in _WORLD_SIZE_VARIABLES if (size := os.environ.get(name))}


def _find_scheduler_variable() -> str | None:
    """Return a variable that shows several tasks, unless a world size overrides the scheduler."""
    if _get_world_sizes():
        return None
    count_variables = list(_TASK_COUNT_VARIABLES)
    # SLURM_NTASKS is also set in a batch script, where plain `python` is a single process.
    step_id = max(_get_integer("SLURM_STEP_ID"), _get_integer("SLURM_STEPID"))
    if 0 <= step_id < _FIRST_RESERVED_SLURM_STEP_ID and "SLURM_STEP_NUM_TASKS" not in os.environ:
        count_variables.append("SLURM_NTASKS")
    names = [name for name in count_variables if _get_integer(name) > 1]
    names += [name for name in _TASK_INDEX_VARIABLES if _get_integer(name) > 0]
    return names[0] if names else None


def _get_integer(name: str) -> int:
    """Return the variable's value, or -1 if it is not a non-negative integer."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else -1
