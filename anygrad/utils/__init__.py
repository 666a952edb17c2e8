"""Data loading and activation checkpointing, at PyTorch's module paths."""

from anygrad.utils import checkpoint, data
