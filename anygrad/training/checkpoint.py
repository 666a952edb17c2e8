"""The checkpoint file of `fit`. docs/training.md specifies its format."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anygrad.serialization import CheckpointError, load, save
from anygrad.training.run_fingerprint import describe_contents, describe_inputs, describe_objects
from anygrad.training.trainer import Trainer

FORMAT_NAME = "anygrad.fit"
FORMAT_VERSION = 2
_COMPONENT_NAMES_KEY = "parts with a state"  # Stored in checkpoints; do not change.
_REQUIRED_KEYS = ("inputs", "started", "reached", "state")

_MAX_DIFFERENCES_SHOWN = 4
_MAX_VALUE_LENGTH = 120


class Checkpoint:
    """Saves and resumes one run. It never overwrites a file that belongs to another run."""

    def __init__(
        self, path: str | os.PathLike[str], trainer: Trainer, settings: Mapping[str, Any]
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a file path, got {type(path).__name__}")
        self._path, self._trainer = Path(path).absolute(), trainer
        self._settings = {**settings, _COMPONENT_NAMES_KEY: [*trainer.get_stateful_components()]}
        self._input_fingerprint = describe_inputs(trainer, self._settings) | describe_contents(
            trainer
        )
        self._initial_fingerprint = describe_objects(trainer)

    def resume_training(self, epochs: int) -> None:
        """Load the trainer's state from the file, if it exists. On error, nothing is modified."""
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(self._path.parent, os.W_OK):
                raise PermissionError(
                    f"the checkpoint directory {self._path.parent} is not writable; change its "
                    "permissions, or pass another checkpoint path"
                )
            return
        saved, inputs = self._read_file(), self._input_fingerprint
        if saved["version"] == 1:
            inputs = describe_inputs(self._trainer, self._settings, is_version_1=True)
            for key in ("started", "reached"):
                saved[key] = _upgrade_statistics_dtypes(saved[key], self._initial_fingerprint)
        # The objects may be newly created, or in the state that an interrupted call left them in.
        differences = _list_differences(
            self._initial_fingerprint, saved["started"], saved["reached"]
        )
        if differences := differences or _list_differences(inputs, saved["inputs"]):
            summary = "; ".join(differences[:_MAX_DIFFERENCES_SHOWN])
            raise self._make_resume_error(f"it belongs to a different run: {summary}")
        if (completed_epochs := len(saved["state"]["history"]["loss"])) > epochs:
            raise self._make_resume_error(
                f"it has completed {completed_epochs} epochs, more than epochs={epochs}"
            )
        self._trainer.load_state_dict(saved["state"])
        self._initial_fingerprint = saved["started"]

    def save_state(self) -> None:
        content = {
            "kind": FORMAT_NAME,
            "version": FORMAT_VERSION,
            "inputs": self._input_fingerprint,
            "started": self._initial_fingerprint,
            "reached": describe_objects(self._trainer),
            "state": self._trainer.state_dict(),
        }
        save(content, self._path)

    def _read_file(self) -> Any:
        if not self._path.is_file():
            raise self._make_resume_error("the path is not a regular file")
        try:
            saved = load(self._path, "cpu")
        except CheckpointError as error:
            raise self._make_resume_error(
                f"the file is corrupt or not a fit checkpoint ({error})"
            ) from error
        format_name = saved.get("kind") if isinstance(saved, dict) else None
        if not isinstance(format_name, str) or format_name != FORMAT_NAME:
            raise self._make_resume_error("the file is not a fit checkpoint")
        if (version := saved.get("version")) not in (1, FORMAT_VERSION):
            raise self._make_resume_error(
                f"it has format version {version}, but only versions 1 and {FORMAT_VERSION} are "
                "supported"
            )
        if missing_keys := [key for key in _REQUIRED_KEYS if key not in saved]:
            raise self._make_resume_error(
                f"it has format version {version}, but lacks the keys {missing_keys}"
            )
        return saved

    def _make_resume_error(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"cannot resume from {self._path}: {reason}. The file was not modified; to start a "
            "new run, delete it or pass another checkpoint path"
        )


def _upgrade_statistics_dtypes(saved: dict[str, str], current: Mapping[str, str]) -> dict[str, str]:
    """Convert the dtype of running statistics, which version 1 kept in half precision."""
    return saved | {
        name: upgraded
        for name, text in saved.items()
        if name.endswith(("running_mean", "running_var"))
        and (upgraded := re.sub("b?float16", "float32", text)) == current.get(name)
    }


def _list_differences(current: Mapping[str, str], *accepted: Mapping[str, str]) -> list[str]:
    def truncate_text(text: str | None) -> str:
        if text is None:
            return "absent"
        return text if len(text) <= _MAX_VALUE_LENGTH else text[:_MAX_VALUE_LENGTH] + "..."

    return [
        f"the {name} was {truncate_text(accepted[0].get(name))} and is now "
        f"{truncate_text(current.get(name))}"
        for name in {**current, **accepted[0]}
        if all(current.get(name) != fingerprint.get(name) for fingerprint in accepted)
    ]
