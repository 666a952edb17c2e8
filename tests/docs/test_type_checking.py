import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = Path(__file__).with_name("typed_program.py")


def test_typed_program_runs():
    assert runpy.run_path(str(PROGRAM))["predictions"].shape == (8, 3)


@pytest.mark.backends("numpy")
def test_mypy_accepts_typed_program_and_all_public_names(tmp_path):
    pytest.importorskip("mypy")
    listing = runpy.run_path(str(ROOT / "docs" / "list_names.py"))
    names = [
        ".".join(filter(None, ["anygrad", path, name]))
        for path in (*listing["NAMESPACES"], *listing["UNLISTED"])
        for name in listing["get_offered_names"](path)
    ]
    (tmp_path / "names.py").write_text("\n".join(["import anygrad, anygrad.tuning", *names]))
    # mypy treats packages on PYTHONPATH as installed, so it requires `py.typed`, as for a user.
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--config-file=", PROGRAM, "names.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
