import os
import subprocess
import sys
from pathlib import Path
from shutil import which

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def launch(backend):
    """A function that runs a script on `rank_count` local ranks; 0 runs it without mpiexec."""
    pytest.importorskip("mpi4py")
    mpiexec = which("mpiexec", path=Path(sys.executable).parent) or which("mpiexec")
    if mpiexec is None:
        pytest.skip("needs mpiexec")

    def run_script(rank_count, script, *arguments, **variables):
        paths = os.pathsep.join(str(ROOT / directory) for directory in (".", "backends"))
        environment = {"PYTHONPATH": paths, "ANYGRAD_BACKEND": backend, "OMP_NUM_THREADS": "1"}
        launcher = [mpiexec, "-n", str(rank_count)] if rank_count else []
        return subprocess.run(
            [*launcher, sys.executable, str(Path(__file__).parent / script), *arguments],
            env=os.environ | environment | {"MPIEXEC_TIMEOUT": "150"} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )

    return run_script
