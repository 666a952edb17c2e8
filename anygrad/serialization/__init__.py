"""Saving and loading of nested state as safetensors files."""

from anygrad.serialization.checkpoints import load, save
from anygrad.serialization.safetensors_io import CheckpointError

__all__ = ["load", "save"]
