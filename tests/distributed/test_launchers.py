"""Launcher variables that contradict MPI, and missing MPI packages."""

import builtins
import os
import sys

import pytest

from anygrad import distributed as dist
from anygrad.distributed.launchers import check_world_size

pytestmark = pytest.mark.backends("numpy")

SBATCH = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SRUN = SBATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        (SRUN, "SLURM_STEP_NUM_TASKS"),
        (SBATCH | {"SLURM_STEP_ID": "0"}, "SLURM_NTASKS"),
        (SBATCH | {"SLURM_PROCID": "2"}, "SLURM_PROCID"),
        ({"WORLD_SIZE": "4", "RANK": "0"}, "WORLD_SIZE"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "OMPI_COMM_WORLD_SIZE"),
        ({"MV2_COMM_WORLD_SIZE": "4"}, "MV2_COMM_WORLD_SIZE"),
        ({"FLUX_JOB_SIZE": "4"}, "FLUX_JOB_SIZE"),
        ({"PMIX_RANK": "1"}, "PMIX_RANK"),
    ],
)
def test_unconnected_tasks_are_rejected(monkeypatch, variables, name):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        with pytest.raises(dist.DistError, match=f"{name} is {variables[name]}, but MPI sees 1"):
            check_world_size(1)


@pytest.mark.parametrize(
    ("variables", "mpi_size"),
    [
        pytest.param(SBATCH, 1, id="python in a batch script"),
        pytest.param(SBATCH | {"SLURM_STEP_ID": "4294967290"}, 1, id="salloc shell"),
        pytest.param(SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, 1, id="srun -n 1"),
        pytest.param(SRUN, 4, id="srun with PMIx"),
        pytest.param(SRUN | {"PMI_SIZE": "16"}, 16, id="mpiexec with a proxy per node"),
        pytest.param(SRUN | {"WORLD_SIZE": "1"}, 1, id="independent tasks"),
    ],
)
def test_consistent_launch_is_accepted(monkeypatch, variables, mpi_size):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        assert check_world_size(mpi_size) is None


@pytest.mark.parametrize(("platform", "library"), [("linux", "mpich"), ("win32", "impi-rt")])
@pytest.mark.parametrize(
    ("package", "error"),
    [
        ("mpi4py", RuntimeError("cannot load MPI library")),
        ("mpi4py", ModuleNotFoundError()),
        ("threadpoolctl", ModuleNotFoundError()),
    ],
)
def test_missing_package_error_includes_install_command(
    monkeypatch, package, error, platform, library
):
    pytest.importorskip("threadpoolctl")
    import_module = builtins.__import__

    def import_or_raise(name, *args):
        if name == package:
            raise error
        return import_module(name, *args)

    with monkeypatch.context() as patch:
        patch.setattr(builtins, "__import__", import_or_raise)
        patch.setattr(sys, "platform", platform)
        with pytest.raises(ImportError, match=f"pip install mpi4py threadpoolctl {library}$"):
            dist.init_process_group()
    assert not dist.is_initialized()
