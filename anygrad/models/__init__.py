"""Predefined models."""

from anygrad.models.feedforward import DynamicFFN

__all__ = ["DynamicFFN"]
