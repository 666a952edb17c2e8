"""Training in a process that cannot run generated code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from anygrad_numpy.codegen import object_layout

pytestmark = pytest.mark.backends("numpy")


def run_training(failure, *import_paths):
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("train_without_native_code.py"), failure],
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join([*import_paths, *sys.path]), "ANYGRAD_BACKEND": "numpy"},
        capture_output=True,
        text=True,
    )
    if "PR_SET_MDWE is unsupported" in result.stderr:
        pytest.skip("needs Linux 6.3 or later")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def expected_weights():
    result = run_training("none")
    assert result["warnings"] == []
    return result["weights"]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("denial", "cannot allocate executable memory"),
        ("late denial", "cannot allocate executable memory"),
        ("import", "ModuleNotFoundError"),
        ("broken library", "OSError: no shared object"),
    ],
)
def test_training_falls_back_with_one_warning(tmp_path, expected_weights, failure, cause):
    if failure == "broken library":
        (tmp_path / "llvmlite.py").write_text("raise OSError('no shared object')")
    result = run_training(failure, str(tmp_path))
    (warning,) = result["warnings"]
    assert "native code is unavailable" in warning and cause in warning
    assert result["weights"] == pytest.approx(expected_weights, abs=1e-5)


@pytest.mark.parametrize("field", ["TYPE", "DATA", "RANK", "DTYPE"])
def test_self_test_rejects_another_array_layout(monkeypatch, field):
    monkeypatch.setattr(object_layout, field, getattr(object_layout, field) + 1)
    with pytest.raises(NotImplementedError, match="unknown object layout"):
        object_layout.check_object_layout.__wrapped__()
